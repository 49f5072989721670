//! One description for every convolution, pooling and dense layer.

use std::ops::Range;

use fewmul_ir::{
    NodeId, Op, TypedGraph,
    ops::{Axis, Product, QLinear},
};

use crate::{
    CHECKED,
    view::{BufferId, Layout, View},
};

/// A layer's sizes, lifted to three spatial axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry {
    /// The images, or the rows of a matrix.
    pub batch: usize,
    /// The groups, or the matrices of a batched MatMul.
    pub groups: usize,
    /// The input channels of one group.
    pub channels: usize,
    /// The output channels of one group.
    pub filters: usize,
    /// The spatial axes. Those that the layer lacks come first, with a size of 1.
    pub axes: [Axis; 3],
    /// Whether the input has the windows and the output the positions.
    pub transposed: bool,
}

impl Geometry {
    /// `input` and `output` are the shapes `[N, C, ...]` and `[N, K, ...]`.
    pub fn new(input: &[usize], output: &[usize], groups: usize, axes: &[Axis]) -> Self {
        let mut lifted = [Axis::UNIT; 3];
        lifted[3 - axes.len()..].copy_from_slice(axes);
        let (channels, filters) = (input[1] / groups, output[1] / groups);
        Self { batch: input[0], groups, channels, filters, axes: lifted, transposed: false }
    }

    /// The taps in a window.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// The shape of the weights, as `[group, filter, channel, tap]`.
    pub fn filter_shape(&self) -> [usize; 4] {
        [self.groups, self.filters, self.channels, self.taps()]
    }

    /// The input's size on each spatial axis.
    pub fn input_sizes(&self) -> [usize; 3] {
        self.axes.map(|axis| if self.transposed { axis.windows } else { axis.size })
    }

    /// The output's size on each spatial axis.
    pub fn output_sizes(&self) -> [usize; 3] {
        self.axes.map(|axis| if self.transposed { axis.size } else { axis.windows })
    }

    /// The input's pixels, over the whole batch.
    pub fn input_pixels(&self) -> usize {
        self.batch * self.input_sizes().iter().product::<usize>()
    }

    /// The output's pixels, over the whole batch.
    pub fn output_pixels(&self) -> usize {
        self.batch * self.output_sizes().iter().product::<usize>()
    }

    /// The ordinary convolutions that it splits into. A transposed layer has one for each output
    /// position modulo the stride.
    pub fn phases(&self) -> usize {
        match self.transposed {
            true => self.axes.iter().map(|axis| axis.stride.min(axis.size)).product(),
            false => 1,
        }
    }

    /// The share of all the windows' taps that do not lie in the padding.
    pub fn share_inside(&self) -> f64 {
        let share = |axis: &Axis| {
            let inside: usize = (0..axis.kernel).map(|tap| windows_with(axis, tap).len()).sum();
            inside as f64 / axis.kernel as f64 / axis.windows as f64
        };
        self.axes.iter().map(share).product()
    }

    /// Whether each channel has a filter of its own.
    pub fn is_depthwise(&self) -> bool {
        !self.transposed && self.groups > 1 && self.channels == 1 && self.filters == 1
    }

    /// Whether output pixel `i` reads input pixel `i` and no other.
    pub fn is_pointwise(&self) -> bool {
        let is_identity =
            |a: &Axis| (a.kernel, a.stride, a.pads) == (1, 1, [0; 2]) && a.size == a.windows;
        self.axes.iter().all(is_identity)
    }
}

/// The windows for which `tap` does not lie in the padding.
pub fn windows_with(axis: &Axis, tap: usize) -> Range<usize> {
    let reaching = |position: isize| {
        ((position - axis.position(0, tap)).max(0) as usize).div_ceil(axis.stride).min(axis.windows)
    };
    reaching(0)..reaching(axis.size as isize)
}

/// The geometry of a convolution, a pooling or a matrix product.
pub fn geometry(graph: &TypedGraph, id: NodeId) -> Option<Geometry> {
    if let Some(MatMulShape { batch, sizes: [rows, depth, columns], .. }) =
        MatMulShape::of(graph, id)
    {
        let groups: usize = batch.iter().product();
        let [input, output] = [depth, columns].map(|width| [rows, groups * width]);
        return Some(Geometry::new(&input, &output, groups, &[]));
    }
    let node = &graph[id];
    let (input, output) = (graph.shape(node.inputs[0]), graph.shape(id));
    let product = node.op.product();
    let (groups, axes) = graph.with_operands(node, |inputs| match (&product, &node.op) {
        (Some(Product::Conv(conv)), _) => Some((conv.groups, conv.axes(inputs))),
        (Some(Product::ConvTranspose(conv)), _) => Some((conv.groups, conv.axes(inputs))),
        (_, Op::Pool(pool)) => Some((input[1], pool.axes(inputs))),
        (_, Op::QLinear(QLinear::Mean(mean))) => Some((input[1], Ok(mean.axes.clone()))),
        _ => None,
    })?;
    let transposed = matches!(product, Some(Product::ConvTranspose(_)));
    Some(Geometry { transposed, ..Geometry::new(input, output, groups, &axes.expect(CHECKED)) })
}

/// A matrix product as a 1×1 layer. Its rows are the pixels, and each pair of matrices is a group.
#[derive(Clone, Debug)]
pub struct MatMulShape {
    /// The axes that the second operand varies along. If it does not, they are counted as rows.
    pub batch: Vec<usize>,
    /// The GEMM's M, K and N.
    pub sizes: [usize; 3],
    transposed: [bool; 2],
}

impl MatMulShape {
    /// `None` unless the node is a MatMul.
    pub fn of(graph: &TypedGraph, id: NodeId) -> Option<Self> {
        let Some(Product::MatMul(op)) = graph[id].op.product() else { return None };
        let (mut batch, mut sizes) =
            graph.with_operands(&graph[id], |inputs| op.sizes(inputs)).expect(CHECKED);
        if graph.ty(graph[id].inputs[1]).elements() == sizes[1] * sizes[2] {
            sizes[0] *= batch.drain(..).product::<usize>();
        }
        Some(Self { batch, sizes, transposed: op.transposed })
    }

    /// Operand `i` with its matrices the right way round, and repeated to fill the batch.
    pub fn operand(&self, i: usize, view: &View) -> View {
        let rank = view.shape.len();
        let mut order: Vec<_> = (0..rank).collect();
        if self.transposed[i] && rank > 1 {
            order.swap(rank - 2, rank - 1);
        }
        let view = view.permute(&order);
        let shape = [&self.batch, &self.sizes[i..i + 2]].concat();
        if self.batch.is_empty() { view } else { view.broadcast(&shape) }
    }

    /// The order of `[batch.., row, column]` in which a row's groups lie side by side.
    pub fn pixel_order(&self) -> Vec<usize> {
        let rank = self.batch.len();
        [rank].into_iter().chain(0..rank).chain([rank + 1]).collect()
    }
}

/// A layer's weights as `[group, filter, channel, tap]`. `reshape` may copy them, or give up.
pub fn filter_view(
    graph: &TypedGraph,
    id: NodeId,
    geometry: &Geometry,
    weights: &View,
    reshape: impl FnOnce(&View, &[usize]) -> Option<View>,
) -> Option<View> {
    let Geometry { groups, filters, channels, .. } = *geometry;
    let (view, channels_first) = match MatMulShape::of(graph, id) {
        // A MatMul of a flattened feature map.
        Some(product) if geometry.taps() > 1 => {
            (product.operand(1, weights).permute(&[1, 0]), false)
        }
        Some(product) => (product.operand(1, weights), true),
        None => (weights.clone(), geometry.transposed),
    };
    match channels_first {
        true => reshape(&view, &[groups, channels, filters, geometry.taps()])
            .map(|v| v.permute(&[0, 2, 1, 3])),
        false => reshape(&view, &[groups, filters, channels, geometry.taps()]),
    }
}

/// [`filter_view`] of a layer's constant weights, unless that would take a copy.
pub fn constant_filter_view(graph: &TypedGraph, id: NodeId, geometry: &Geometry) -> Option<View> {
    let whole = View::dense(BufferId(0), graph.shape(graph[id].inputs[1]), Layout::Nchw);
    filter_view(graph, id, geometry, &whole, View::reshape)
}
