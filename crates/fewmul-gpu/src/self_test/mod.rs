//! Tries a device's kernels against the reference, on small seeded cases.
//!
//! The emulator shows that a kernel is right on our model of the instructions. This shows it on the
//! chip and the compiler at hand: each algorithm's first case runs before its first use in a process.

mod gradient;
mod net;

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, DeviceError, Failure, Family, Goal, Grouping, Plan, view::Layout,
};
use fewmul_ir::{
    Budget, Graph, Tensor, TypedGraph,
    ops::{
        Activation, Binary, ConvTranspose, Edge, MatMul, Operand, Pad, Reduce, ReduceAxes, Softmax,
        Standardize, Statistic,
    },
    reference,
};

use self::{
    gradient::Layer,
    net::{Net, sample, window},
};
use crate::{
    Device, Format, Gpu, Overrides, Target,
    algorithm::{BitBlockShape, BitPath, BlockShape},
};

/// A small graph that takes one algorithm.
pub struct Case {
    /// The name of its algorithm, which `selftest` shows and takes.
    pub algorithm: &'static str,
    /// The format that its layers multiply in.
    pub format: Format,
    /// What sets it apart from the algorithm's other cases.
    pub description: String,
    overrides: Overrides,
    job: Job,
}

enum Job {
    Graph(Net),
    Gradient(Layer),
}

/// Every case for a format. Those of one algorithm follow one another.
pub fn cases(target: &Target, format: Format) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |algorithm, description: &str, overrides, job| {
        cases.push(Case { algorithm, format, description: description.to_owned(), overrides, job });
    };
    let usual = Overrides::default();
    let shape = |number| Overrides { blocks: Some(number), ..usual };
    for number in 0..BlockShape::shapes(target, format).len() {
        let net = Net::conv(1, [136, 24, 3], 1, 1);
        add("direct", &format!("3x3, block shape {number}"), shape(number), Job::Graph(net));
    }
    let (stem, grouped) = (Net::conv(1, [40, 3, 7], 2, 1), Net::conv(3, [8, 8, 1], 1, 1));
    add("direct", "7x7 on a picture, stride 2", shape(2), Job::Graph(stem));
    let deep = Net::conv(1, [40, 64, 3], 1, 1);
    add("direct", "several steps to a tap, split-K", shape(3), Job::Graph(deep));
    let wide = Overrides { wide_indices: true, ..usual };
    add("direct", "groups, 64-bit indices", wide, Job::Graph(grouped));
    for (algorithm, description, net) in nets(format) {
        add(algorithm, description, usual, Job::Graph(net));
    }
    let (chunks, dilated) =
        (Overrides { chunk_tiles: Some(7), ..usual }, Net::conv(1, [40, 24, 3], 1, 2));
    add(
        "winograd-f4-unfused",
        "dilation 2, in chunks",
        chunks,
        Job::Graph(dilated.with_quiet_rows()),
    );
    for path in BitPath::all(target) {
        let name = ["binary-xor", "binary-and", "binary-popcount"][path as usize];
        for number in 0..BitBlockShape::COUNT {
            let description = format!("zeros, padding, pooling, block shape {number}");
            add(name, &description, shape(number), Job::Graph(Net::binary()));
        }
    }
    let layer = |kernel, stride, outputs, layout| Layer { kernel, stride, outputs, layout };
    for (algorithm, description, layer) in [
        ("winrs", "3x3, two kernels, NHWC", layer(3, 1, 66, Layout::Nhwc)),
        ("winrs", "3x3, NCHW", layer(3, 1, 12, Layout::Nchw)),
        ("winrs", "3x5, NHWC", layer(5, 1, 12, Layout::Nhwc)),
        ("winrs-direct", "3x3, stride 2, NCHW", layer(3, 2, 7, Layout::Nchw)),
        ("winrs-direct", "3x3, stride 2, NHWC", layer(3, 2, 7, Layout::Nhwc)),
    ] {
        add(algorithm, description, Overrides { segments: Some(3), ..usual }, Job::Gradient(layer));
    }
    let order = Vec::from_iter(cases.iter().map(|case| case.algorithm));
    cases.sort_by_key(|case| order.iter().position(|&first| first == case.algorithm));
    cases
}

/// The algorithm, the description and the graph of each case that needs no block shape.
fn nets(format: Format) -> Vec<(&'static str, &'static str, Net)> {
    let (output_padding, output_sizes) = (vec![1, 0], Vec::new());
    let transposed =
        ConvTranspose { window: window(2, 1), groups: 1, output_padding, output_sizes };
    let (matmul, weights) = (MatMul { transposed: [false, true] }, sample(&[136, 520], 1));
    let mut nets = vec![
        ("direct-transposed", "3x3, stride 2", Net::layer(40, [40, 24, 3, 3], transposed)),
        ("dense", "3 rows", Net::new(&[3, 520]).then(matmul, vec![weights])),
    ];
    let fused: &[_] = match format {
        Format::Tf32 | Format::Fp16 => &["winograd-f2-fused", "winograd-f4-fused"],
        Format::Fp32 => &["winograd-f2-lanes", "winograd-f2-shared", "winograd-f2-private"],
    };
    let quiet = |sizes, dilation| Net::conv(1, sizes, 1, dilation).with_quiet_rows();
    for &algorithm in fused.iter().chain(&["winograd-f2-unfused", "winograd-f4-unfused"]) {
        nets.push((algorithm, "dilation 2", quiet([72, 72, 3], 2)));
        nets.push((algorithm, "odd channels, pooling", quiet([35, 11, 3], 1).halved()));
    }
    let map = || Net::new(&[2, 24, 9, 11]);
    let pads = Tensor::vector(vec![0i64, 0, 2, 1, 0, 0, 1, 3]);
    let mean =
        Reduce { statistic: Statistic::Mean, keep_axes: true, default_axes: ReduceAxes::From(2) };
    let scaled = map().then(Binary::Mul, vec![sample(&[24, 1, 1], 1)]);
    nets.extend([
        ("depthwise", "3x3, stride 2", Net::conv(24, [1, 1, 3], 2, 1)),
        ("pool", "maximum", map().pool(Statistic::Max, 3, window(2, 1))),
        ("pool", "mean", map().pool(Statistic::Mean, 3, window(1, 1))),
        ("resample", "reflection", map().then(Pad(Edge::Reflect), vec![pads])),
        ("reduce", "mean", map().unary(mean)),
        ("normalize", "softmax", map().unary(Softmax { axis: 1, through_last: false, log: false })),
        ("normalize", "groups", map().unary(Standardize { axis: 1, groups: 4, epsilon: 1e-5 })),
        ("elementwise", "a product and Gelu", scaled.unary(Activation::Gelu)),
    ]);
    nets
}

impl Case {
    fn gpu(&self, device: &Arc<Device>) -> Result<Gpu, Failure> {
        Ok(Gpu::unchecked(Arc::clone(device), self.format, false)?.with_overrides(self.overrides))
    }

    /// The algorithm that its name stands for.
    pub fn id(&self) -> AlgorithmId {
        self.algorithm.parse().expect("a case is named after its algorithm")
    }

    fn plan(&self, net: &Net, gpu: &Gpu) -> Result<(Graph, Plan), Failure> {
        let mut graph = net.graph.clone();
        graph.add_output("y", net.last);
        let input = Operand { ty: &net.input.view().into(), value: None };
        let typed = TypedGraph::infer(&graph, &[input], Budget::UNLIMITED)?;
        let goal =
            Goal { preferred: Some(self.id()), grouping: Grouping::Greedy, ..Goal::default() };
        let plan = Plan::build(gpu, &typed, &goal, Budget::UNLIMITED)?;
        let is_taken = plan.steps().any(|step| step.algorithm == self.algorithm);
        assert!(is_taken, "a case takes its algorithm");
        Ok((graph, plan))
    }

    /// Has `device` compile and load its kernels.
    pub fn compile(&self, device: &Arc<Device>) -> Result<(), Failure> {
        match &self.job {
            Job::Graph(net) => self.plan(net, &self.gpu(device)?).map(drop),
            Job::Gradient(layer) => layer.compile(&self.gpu(device)?).map(drop),
        }
    }

    /// The relative L2 error on `device`.
    pub fn error(&self, device: &Arc<Device>) -> Result<f64, Failure> {
        let (net, gpu) = match (&self.job, self.gpu(device)?) {
            (Job::Graph(net), gpu) => (net, gpu),
            (Job::Gradient(layer), gpu) => return layer.error(&gpu),
        };
        let ((graph, plan), inputs) = (self.plan(net, &gpu)?, [net.input.view()]);
        let (found, expected) = (plan.run(&inputs)?, reference::run(&graph, &inputs)?);
        Ok(reference::relative_error(found[0].view(), expected[0].view()))
    }

    /// The most that the error may be. Sums of bits are exact.
    pub fn tolerance(&self) -> f64 {
        if self.id().family == Family::Binary { 0.0 } else { self.format.tolerance() }
    }
}

/// Checks those of `algorithms` that have not passed on the device yet.
pub(crate) fn before_first_use(
    device: &Arc<Device>,
    format: Format,
    algorithms: &[AlgorithmId],
) -> Result<(), Failure> {
    // The case that has the kernels of a step without one of its own.
    let has_own_case =
        |id| BitPath::all(&device.hardware.target).iter().any(|path| path.id() == id);
    let covering = |&id: &AlgorithmId| match id.family {
        Family::Concat | Family::Copy | Family::View => Family::Elementwise.into(),
        Family::Threshold | Family::Binary if !has_own_case(id) => BitPath::Popcount.id(),
        _ => id,
    };
    let mut untried = Vec::from_iter(algorithms.iter().map(covering));
    untried.retain(|&id| !device.trusted.lock().contains(&(id, format)));
    if untried.is_empty() {
        return Ok(());
    }
    let mut cases = cases(&device.hardware.target, format);
    cases.dedup_by_key(|case| case.algorithm);
    for case in cases.iter().filter(|case| untried.contains(&case.id())) {
        let error = case.error(device)?;
        if error.is_nan() || error > case.tolerance() {
            return Err(DeviceError::WrongResult(format!(
                "the {} kernel gives wrong results in {} on the {} (a relative error of {error:.1e}); \
                 `fewmul selftest --device {}` tries them all",
                case.algorithm, format.name(), device.hardware.name, device.name
            )).into());
        }
        device.trusted.lock().insert((case.id(), format));
    }
    Ok(())
}
