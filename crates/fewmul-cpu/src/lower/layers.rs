//! Lowers convolutions, matrix products and pooling.

use std::sync::Arc;

use fewmul_compiler::Failure;
use fewmul_ir::{NodeId, Op, ops::Statistic};

use super::{Lowering, builder::copy_kernel};
use crate::{
    backend::Algorithm,
    buffer::Buffer,
    geometry::Geometry,
    kernels::{
        Kernel, Memory,
        direct::{Direct, DirectPlan},
        epilogue::Epilogue,
        multiply::Panels,
        pack::Pack,
        sliding::{Combine, Sliding},
        winograd::{Winograd, WinogradPlan},
    },
    layer::{self, Fused},
    view::{Layout, Pixels, View},
    weights::{self, Form, Packed},
};

impl Lowering<'_> {
    pub(super) fn layer(
        &mut self,
        nodes: &[NodeId],
        fused: Fused,
        algorithm: Algorithm,
    ) -> Result<View, Failure> {
        let (graph, head, last) = (self.graph, nodes[0], nodes[nodes.len() - 1]);
        let node = &graph[head];
        let geometry = layer::geometry(graph, head).expect("only layers get such a choice");
        let panels = Panels::new(geometry.filters, self.cpu.runtime.level.registers());

        // A matrix product's rows are its pixels.
        let is_matrix = matches!(node.op, Op::MatMul(_));
        let result =
            self.result_view(last, if is_matrix { Layout::Plain } else { Layout::ChannelsLast });
        let pixels = |lowering: &mut Self, mut view: View| {
            if is_matrix {
                view = lowering.builder.reshape(&view, &layer::as_matrix(&view.shape));
            }
            Pixels::new(lowering.builder.convert(&view, Layout::ChannelsLast))
        };
        let residual = fused.residual.map(|id| self.value(id).broadcast(graph.shape(head)));
        let epilogue = Epilogue {
            bias: node.inputs.get(2).map(|&id| self.value_in(id, Layout::Plain)),
            residual: residual.map(|view| pixels(self, view)),
            activation: fused.activation,
            output: pixels(self, result.clone()),
        };
        let input = self.value(node.inputs[0]);
        let mut input = pixels(self, input);

        let kernel: Box<dyn Kernel> = match algorithm {
            Algorithm::Direct(split) => {
                if geometry.merges_taps() && input.stride != geometry.channels {
                    input = Pixels::new(self.builder.compact(&input.view, Layout::ChannelsLast));
                }
                let weights = self.packed(head, &geometry, panels, Form::Direct)?;
                Box::new(Direct::new(
                    DirectPlan::new(geometry, panels, split),
                    input,
                    weights,
                    epilogue,
                ))
            }
            Algorithm::Winograd(schedule) => {
                let weights =
                    self.packed(head, &geometry, panels, Form::Winograd(schedule.tile))?;
                let plan = WinogradPlan::new(geometry, panels, schedule, fused.pools);
                Box::new(Winograd::new(plan, input, weights, epilogue))
            }
            Algorithm::Depthwise => {
                let weights = self.packed(head, &geometry, panels, Form::Depthwise)?;
                Box::new(Sliding::new(geometry, input, Combine::Filter(weights), epilogue))
            }
            Algorithm::Pool { statistic, count_padding } => {
                let combine = match statistic {
                    Statistic::Max => Combine::Max,
                    Statistic::Mean => Combine::Mean { count_padding },
                };
                Box::new(Sliding::new(geometry, input, combine, epilogue))
            }
        };
        self.builder.emit(kernel);
        Ok(result)
    }

    /// A layer's weights in `form`. Constants are packed now, or were for an earlier plan. Weights
    /// that are inputs or results are packed on every run.
    fn packed(
        &mut self,
        id: NodeId,
        geometry: &Geometry,
        panels: Panels,
        form: Form,
    ) -> Result<View, Failure> {
        let node = &self.graph[id];
        let plain = self.value_in(node.inputs[1], Layout::Plain);
        let source = layer::filter_view(&node.op, geometry, plain.buffer, plain.offset);
        let shape = [form.size(geometry, panels)];
        let packer = |target: &View| -> Box<dyn Kernel> {
            let tile = match form {
                Form::Direct => None,
                Form::Winograd(tile) => Some(tile),
                Form::Depthwise => {
                    let source = source.permute(&[3, 0, 1, 2]);
                    return copy_kernel(
                        &source,
                        &target.reshape(&source.shape).expect("it is plain"),
                    );
                }
            };
            Box::new(Pack::new(source.clone(), panels, tile, target.clone()))
        };

        let Some(tensor) = self.graph.constant(node.inputs[1]) else {
            let target = self.builder.allocate(&shape, Layout::Plain);
            self.builder.emit(packer(&target));
            return Ok(target);
        };
        let reading = weights::reading(&source);
        if let Some(packed) =
            self.cpu.weights.forms(tensor, &reading).into_iter().find(|p| p.form == form)
        {
            return Ok(self.builder.packed(packed));
        }
        let packed = Arc::new(Packed {
            buffer: Buffer::zeroed(shape[0])?,
            form,
            source: (tensor.clone(), reading),
        });
        let target = self.builder.packed(Arc::clone(&packed));
        let runtime = &self.cpu.runtime;
        let memory = Memory { buffers: &self.builder.buffers, ..Memory::default() };
        packer(&target).run(&runtime.frame(&runtime.pool.team(), memory));
        self.cpu.weights.insert(&packed);
        Ok(target)
    }
}
