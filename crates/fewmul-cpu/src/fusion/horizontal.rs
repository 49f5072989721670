//! Horizontal fusion: 1×1 layers that differ only in their filters share one pass over their input.

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, Alternative, Failure, Family, Request, Schedule, lowering::Value,
};
use fewmul_ir::NodeId;

use crate::{
    Cpu,
    builder::Lowering,
    conv::{
        Algorithm, InputLayout, Layer,
        direct::{Branch, Direct, DirectKernel, DirectPlan, ONE_BY_ONE, cost::best_split},
        step, viable,
    },
    cost::Machine,
    gemm::{Panels, Split},
    runtime::NhwcView,
    step::{Candidate, Candidates, StepPlan},
};

#[derive(Debug)]
struct Horizontal {
    layers: Vec<Layer>,
    split: Split,
}

/// Adds the candidate for layers that read the same tensor, if they can be fused.
pub fn add_candidate(cpu: &Cpu, request: Request, layers: Vec<Layer>, all: &mut Candidates) {
    let (machine, first) = (&cpu.machine, layers[0].geometry);
    let is_alike = |Layer { geometry, .. }: &Layer| {
        geometry.taps() == 1 && geometry.groups == 1 && geometry.axes == first.axes
    };
    if !layers.iter().all(is_alike) {
        let reason = "only 1×1 layers with the same stride and one group merge";
        return all.declined.push(Alternative::new("siblings", reason));
    }
    let packing = |layer| {
        let mut own = viable(cpu, request, layer, &mut all.declined).into_iter();
        Some(own.find(|own| own.id == ONE_BY_ONE)?.packing_seconds)
    };
    let Some(packing) = layers.iter().map(packing).sum::<Option<f64>>() else { return };
    let (split, seconds) = best_split(machine, &first, &panels(machine, &layers), false);
    let bytes = layers[0].input_bytes() + layers.iter().map(Layer::output_bytes).sum::<f64>();
    let seconds = seconds + machine.map_traffic(bytes) + packing;
    all.viable.push(Candidate { seconds, ..Horizontal { layers, split }.candidate(machine) });
}

fn direct() -> Algorithm {
    Arc::new(Direct { skips_padding: false })
}

fn panels(machine: &Machine, layers: &[Layer]) -> Vec<Panels> {
    layers.iter().map(|layer| Panels::new(layer.geometry.filters, machine.registers)).collect()
}

impl Horizontal {
    /// Its candidate, apart from the time.
    fn candidate(self, machine: &Machine) -> Candidate {
        let alone = |layer| step::layer_candidate(machine, layer, &direct(), self.split);
        let each = Vec::from_iter(self.layers.iter().map(alone));
        Candidate {
            algorithm: AlgorithmId::variant(Family::Direct, "1x1-siblings").into(),
            schedule: self.split.into(),
            tasks: each.iter().map(|own| own.tasks).sum(),
            multiplications: each.iter().map(|own| own.multiplications).sum(),
            seconds: 0.0,
            workspace_bytes: each.iter().map(|own| own.workspace_bytes).max().unwrap_or(0),
            weight_bytes: each.iter().map(|own| own.weight_bytes).sum(),
            choice: Arc::new(self),
        }
    }
}

impl StepPlan for Horizontal {
    fn lower(&self, ctx: &mut Lowering, _: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let Self { layers, split } = self;
        let input = NhwcView::new(step::input(ctx, &layers[0], InputLayout::Nhwc));
        let (mut branches, mut results) = (Vec::new(), Vec::new());
        for (layer, panels) in layers.iter().zip(panels(&ctx.builder.cpu.machine, layers)) {
            let (result, output) = step::output(ctx, layer);
            let weights =
                step::weights(ctx, layer, &direct())?.0.expect("a convolution has weights");
            branches.push(Branch { panels, weights, epilogue: output.floats() });
            results.push((layer.last, result));
        }
        let widest = branches.iter().map(|branch| branch.panels.widest()).max().unwrap_or(0);
        let plan = DirectPlan::new(layers[0].geometry, widest, *split, false);
        ctx.builder.emit(DirectKernel::new(plan, input, branches));
        results.sort_by_key(|(id, _)| *id);
        Ok(results.into_iter().map(|(_, view)| Value::Strided(view)).collect())
    }

    fn reschedule(&self, machine: &Machine, schedule: Schedule) -> Option<Candidate> {
        let count = panels(machine, &self.layers).iter().map(|own| own.count).sum();
        let finest = Split::finest(self.layers[0].geometry.output_pixels(), count, machine.threads);
        let split = Split::within(schedule, finest)?;
        Some(Self { layers: self.layers.clone(), split }.candidate(machine))
    }
}
