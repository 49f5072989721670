//! A node in the accelerator's terms, in which every value is signed.

use std::{ops::Range, sync::Arc};

use fewmul_ir::{
    DType, Fault, NodeId, Op, TypedGraph,
    ops::{
        Addend, Arithmetic, Integer, IntegerAvgPool, IntegerConv, IntegerProduct, Interpolation,
        OutputStage, Resize, Span, Statistic, Table,
    },
};

use super::{
    filter::Filter,
    layout::{BlockedLayout, spatial_sizes},
    steps::MOST_KERNEL,
    sweep::{Run, both_axes},
};
use crate::isa::Core;

/// The limits that the widths of a window's fields set.
const MOST_STRIDE: usize = 255;
const MOST_POSITIONS: i64 = 1 << 18;

pub enum Kind {
    Filter(Filter),
    /// Max pooling. With windows of one tap, it resamples.
    Max,
    /// Average pooling, with the operand's zero point.
    Mean(IntegerAvgPool, i32),
    Sum(Vec<Addend>),
    Product(IntegerProduct),
    /// Some words of each of its operands, one after another. No instruction is needed.
    View(Vec<Range<usize>>),
}

pub struct Layer {
    pub kind: Kind,
    pub operands: Vec<NodeId>,
    /// The runs that the rows and the columns of its result are cut into.
    pub runs: [Vec<Run>; 2],
    pub output_stage: OutputStage,
    /// The activation of a filter.
    pub table: Option<Table>,
    /// Where the values of its result lie.
    pub layout: BlockedLayout,
}

/// What is taken off a value of this type to make it signed.
pub fn excess(dtype: DType) -> i32 {
    if dtype == DType::U8 { 128 } else { 0 }
}

/// The weights and the windows of an integer convolution or dense layer.
pub fn integer_conv(op: &Op) -> Option<&IntegerConv> {
    let Op::Integer(Integer { arithmetic, .. }) = op else { return None };
    if let Arithmetic::Filter(layer) = arithmetic { Some(layer) } else { None }
}

/// Whether an operator only looks its operand up in a table.
pub fn is_table(op: &Op) -> bool {
    matches!(op, Op::Integer(Integer { arithmetic: Arithmetic::Identity, .. }))
}

/// The operands of a node that hold its data.
pub fn data_operands(graph: &TypedGraph, id: NodeId) -> &[NodeId] {
    let inputs = &graph[id].inputs;
    if matches!(graph[id].op, Op::Integer(_) | Op::Concat(_)) { inputs } else { &inputs[..1] }
}

/// Why a node's operator or types rule it out, whatever its operands' layouts are.
pub fn check_types(graph: &TypedGraph, id: NodeId) -> Result<(), String> {
    match &graph[id].op {
        Op::Integer(_) | Op::Concat(_) | Op::Reshape(_) | Op::Slice(_) | Op::Split(_) => {}
        Op::Resize(Resize { interpolation: Interpolation::Nearest(_), .. }) => {}
        Op::Pool(pool) if pool.statistic == Statistic::Max => {}
        Op::Quantize(_) | Op::Dequantize(_) => return Err("it converts floats".to_owned()),
        op if graph.ty(id).dtype == DType::F32 => {
            return Err(format!("this {} is not part of an 8-bit layer", op.name()));
        }
        op => return Err(format!("no engine computes {}", op.name())),
    }
    for &tensor in data_operands(graph, id).iter().chain([&id]) {
        let ty = graph.ty(tensor);
        if !matches!(ty.dtype, DType::I8 | DType::U8) {
            return Err(format!("it works on {}, and not on 8-bit integers", ty.dtype));
        } else if spatial_sizes(&ty.shape).is_none() || ty.elements() == 0 {
            return Err(format!("{ty} is not a batch of vectors, rows or maps"));
        } else if graph.constant(tensor).is_some() {
            return Err("an operand is a constant".to_owned());
        } else if ty.shape[0] != graph.shape(id)[0] {
            return Err("it mixes the images of a batch".to_owned());
        }
    }
    Ok(())
}

impl Layer {
    /// For a node that [`check_types`] accepts, whose data operands have these `layouts`. `stem` stands in
    /// for the node's own filters.
    pub fn new(
        graph: &TypedGraph,
        id: NodeId,
        layouts: &[&BlockedLayout],
        stem: Option<Arc<IntegerConv>>,
        core: &Core,
    ) -> Result<Self, String> {
        let (node, shape, source) = (&graph[id], graph.shape(id), layouts[0]);
        let sizes = spatial_sizes(shape).expect("the types are checked");
        let mut layer = Self {
            kind: Kind::View(layouts.iter().map(|layout| 0..layout.words()).collect()),
            operands: data_operands(graph, id).to_vec(),
            runs: sizes.map(|size| vec![Run::identity(size)]),
            // This suits max pooling, whose taps are counted from the least value.
            output_stage: OutputStage { zero: -128, low: -128, high: 127 },
            table: None,
            layout: source.resized(sizes),
        };
        match &node.op {
            Op::Reshape(_) if shape[1] == source.slots.len() => {}
            Op::Reshape(_) if sizes == [1, 1] => layer.layout = source.flattened(),
            Op::Reshape(_) => return Err("it moves values between channels and pixels".to_owned()),
            Op::Concat(concat) if concat.0.rem_euclid(shape.len() as i64) == 1 => {
                layer.layout =
                    layouts[1..].iter().copied().fold(layer.layout, BlockedLayout::joined);
            }
            Op::Slice(slice) => layer.slice(
                graph.with_operands(node, |inputs| slice.spans(inputs)),
                graph,
                source,
            )?,
            Op::Split(split) => layer.slice(
                graph.with_operands(node, |inputs| split.spans(inputs)),
                graph,
                source,
            )?,
            Op::Resize(resize) => {
                let samplings = graph.with_operands(node, |inputs| resize.samplings(inputs));
                let samplings = samplings.map_err(|fault| fault.to_string())?;
                if samplings[..2].iter().any(Option::is_some) {
                    return Err("it resamples the images or the channels".to_owned());
                }
                for (runs, sampling) in layer.runs.iter_mut().rev().zip(samplings[2..].iter().rev())
                {
                    let Some(sampling) = sampling else { continue };
                    *runs = Run::nearest(sampling).ok_or("its pixels follow no simple pattern")?;
                }
                layer.kind = Kind::Max;
            }
            Op::Pool(pool) => {
                let axes = graph.with_operands(node, |inputs| pool.axes(inputs));
                let axes = both_axes(&axes.map_err(|fault| fault.to_string())?);
                (layer.kind, layer.runs) = (Kind::Max, axes.map(|axis| vec![Run::sliding(&axis)]));
            }
            Op::Integer(integer) => layer.compute(integer, graph, layouts, stem, core.channels)?,
            _ => return Err("it joins along another axis than the channels".to_owned()),
        }
        layer.check_fields()?;
        if layer.filter().is_some_and(|filter| filter.is_depthwise) {
            let [down, across] = &mut layer.runs;
            across.iter_mut().for_each(|run| run.make_depthwise(down[0].kernel(), core));
        }
        Ok(layer)
    }

    /// Makes it the layer that computes `integer`.
    fn compute(
        &mut self,
        integer: &Integer,
        graph: &TypedGraph,
        layouts: &[&BlockedLayout],
        stem: Option<Arc<IntegerConv>>,
        word: usize,
    ) -> Result<(), String> {
        let (Integer { arithmetic, output_stage, table, ty }, source, operands) =
            (integer, layouts[0], &self.operands);
        if layouts.iter().any(|other| other.slots != source.slots) {
            return Err(
                "its operands' channels are flattened, joined or split differently".to_owned()
            );
        }
        (self.output_stage, self.table) = (output_stage.shifted(-excess(ty.dtype)), table.clone());
        let signed = |zero: i32, operand: usize| zero - excess(graph.ty(operands[operand]).dtype);
        self.kind = match arithmetic {
            Arithmetic::Filter(own) => {
                let own = stem.unwrap_or_else(|| Arc::clone(own));
                self.runs = both_axes(&own.axes).map(|axis| match own.is_transposed {
                    true => Run::phases(&axis),
                    false => vec![Run::sliding(&axis)],
                });
                self.layout = BlockedLayout::in_order(ty.shape[1], self.layout.sizes, word);
                Kind::Filter(Filter::new(signed(own.zero, 0), own, source, word))
            }
            Arithmetic::Mean(own) => {
                let cut = |axis| Run::by_divisor(&axis, own.count_padding);
                self.runs = both_axes(&own.axes).map(cut);
                Kind::Mean(own.clone(), signed(own.zero, 0))
            }
            Arithmetic::Sum(terms) => {
                let mut terms = terms.clone();
                for (operand, term) in terms.iter_mut().enumerate() {
                    term.zero = signed(term.zero, operand);
                }
                Kind::Sum(terms)
            }
            Arithmetic::Product(own) => Kind::Product(IntegerProduct {
                zeros: [0, 1].map(|i| signed(own.zeros[i], i)),
                ..*own
            }),
            Arithmetic::Identity => Kind::Filter(Filter::identity(source.planes, word)),
        };
        Ok(())
    }

    /// Makes it the view of these `spans` of its operand.
    fn slice(
        &mut self,
        spans: Result<Vec<Span>, Fault>,
        graph: &TypedGraph,
        source: &BlockedLayout,
    ) -> Result<(), String> {
        let (spans, sizes) =
            (spans.map_err(|fault| fault.to_string())?, graph.shape(self.operands[0]));
        let is_whole = |axis: usize| spans[axis] == Span { start: 0, step: 1, count: sizes[axis] };
        if !(0..sizes.len()).all(|axis| axis == 1 || is_whole(axis)) {
            return Err("it cuts along another axis than the channels".to_owned());
        }
        let Span { start, step, count } = spans[1];
        let channels = (0..count as isize).map(|i| start.wrapping_add_signed(i * step));
        let (layout, planes) = source.sliced(channels).ok_or("its operand is flattened")?;
        // Later layers would work on all the gaps, and a Concat of such parts could double them again and again.
        if planes.len() > layout.least_planes() * 5 / 4 + 1 {
            return Err("its channels lie far apart".to_owned());
        }
        let words = planes.start * source.pixels()..planes.end * source.pixels();
        (self.kind, self.layout) = (Kind::View(vec![words]), layout);
        Ok(())
    }

    fn check_fields(&self) -> Result<(), String> {
        for run in self.runs.iter().flatten() {
            let Range { start, end } = run.span();
            if run.stride.max(run.pitch) > MOST_STRIDE {
                return Err(format!("its stride is over {MOST_STRIDE}"));
            } else if run.kernel().max(run.dilation) > MOST_KERNEL {
                return Err(format!("its kernel's side or its dilation is over {MOST_KERNEL}"));
            } else if start < -MOST_POSITIONS || end > MOST_POSITIONS {
                return Err(format!("a side of its map is over {MOST_POSITIONS}"));
            }
        }
        let taps: usize = self.runs.iter().map(|runs| runs[0].kernel()).product();
        if matches!(self.kind, Kind::Max) && taps > fewmul_compiler::integer::MOST_POOL_TAPS {
            return Err("its window is too large".to_owned());
        }
        Ok(())
    }

    pub fn filter(&self) -> Option<&Filter> {
        if let Kind::Filter(filter) = &self.kind { Some(filter) } else { None }
    }

    /// Whether each result depends only on the operand's pixel in its own place.
    pub fn is_pointwise(&self, source: &BlockedLayout) -> bool {
        let is_in_place = |run: &Run| run.origin == 0 && run.kernel() * run.stride * run.pitch == 1;
        source.sizes == self.layout.sizes && self.runs.iter().flatten().all(is_in_place)
    }

    /// Pairs each run of the rows with each run of the columns. Each pair takes its own instructions.
    pub fn phases(&self) -> impl Iterator<Item = [&Run; 2]> {
        self.runs[0].iter().flat_map(|down| self.runs[1].iter().map(move |across| [down, across]))
    }

    /// The planes of the operands that these `planes` of the result need.
    pub fn sources(&self, planes: Range<usize>) -> Range<usize> {
        self.filter().map_or(planes.clone(), |filter| filter.sources(planes))
    }
}
