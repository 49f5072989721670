//! Writes compositions of nodes as nested expressions.
//!
//! The importer knows no shapes, and not even ranks or element types. A translation that needs them
//! computes them in the graph, and planning evaluates that arithmetic once for each set of shapes.

use fewmul_ir::{
    DType, NodeId, Op,
    ops::{
        Binary, Cast, Check, Concat, CumSum, Range, Reduce, ReduceAxes, Reshape, Shape, Slice,
        Statistic, Transpose,
    },
};

use super::Translation;

/// An operand: a node, or a constant that is yet to be added.
pub enum Operand {
    Node(NodeId),
    /// An int64 without axes.
    Integer(i64),
    /// A list of int64.
    Integers(Vec<i64>),
    /// A number of the same type as the last operand that is a node.
    Number(f64),
}

impl From<NodeId> for Operand {
    fn from(node: NodeId) -> Self {
        Self::Node(node)
    }
}

impl From<i64> for Operand {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

impl<const N: usize> From<[i64; N]> for Operand {
    fn from(values: [i64; N]) -> Self {
        Self::Integers(values.into())
    }
}

impl From<f64> for Operand {
    fn from(value: f64) -> Self {
        Self::Number(value)
    }
}

/// `node!(t, op, a, b)` adds `op` on any [`Operand`]s, which may themselves add nodes.
macro_rules! node {
    ($t:ident, $op:expr, $($operand:expr),+) => {{
        let operands = vec![$($crate::operators::build::Operand::from($operand)),+];
        $t.add_on($op.into(), operands)
    }};
}
pub(super) use node;

/// `list!(t, a, b)` joins integers and lists of them into one list.
macro_rules! list {
    ($t:ident, $($part:expr),+) => {{
        let parts = vec![$($crate::operators::build::Operand::from($part)),+];
        $t.join(parts)
    }};
}
pub(super) use list;

/// `reshape!(t, x, a, b)` gives `x` the shape `list!(t, a, b)`.
macro_rules! reshape {
    ($t:ident, $x:expr, $($part:expr),+) => {
        $crate::operators::build::node!(
            $t,
            fewmul_ir::ops::Reshape::To { zero_copies: false },
            $x,
            $crate::operators::build::list!($t, $($part),+)
        )
    };
}
pub(super) use reshape;

/// Stands for the end of a shape or of an axis.
pub const END: i64 = i64::MAX;

/// The bound that follows `axis`, which may count from the end.
pub fn after(axis: i64) -> i64 {
    if axis == -1 { END } else { axis.saturating_add(1) }
}

impl Translation<'_> {
    pub(super) fn add_on(&mut self, op: Op, operands: Vec<Operand>) -> NodeId {
        let node = |own: &Operand| if let Operand::Node(id) = own { Some(*id) } else { None };
        let like = operands.iter().rev().find_map(node);
        let add = |operand| match operand {
            Operand::Node(id) => id,
            Operand::Integer(value) => self.scalar(value),
            Operand::Integers(values) => self.integers(&values),
            Operand::Number(value) => self.number(value, like.expect("a number needs a node")),
        };
        let inputs = Vec::from_iter(operands.into_iter().map(add));
        self.add(op, &inputs)
    }

    pub(super) fn join(&mut self, parts: Vec<Operand>) -> NodeId {
        let listed = |part| if let Operand::Integer(one) = part { [one].into() } else { part };
        self.add_on(Concat(0).into(), parts.into_iter().map(listed).collect())
    }

    /// A constant of the same type as `like`, whatever that is.
    pub(super) fn number(&mut self, value: f64, like: NodeId) -> NodeId {
        node!(self, Cast::Like, self.scalar(value), like)
    }

    /// `value`, which should be small, unless some of `holds` is false. Then `rule` is the error.
    pub(super) fn checked(&mut self, value: NodeId, holds: NodeId, rule: &str) -> NodeId {
        node!(self, Check(rule.to_owned()), value, holds)
    }

    /// `x` plus input `i`, if there is one.
    pub(super) fn plus_input(&mut self, x: NodeId, i: usize) -> NodeId {
        self.optional(i).map_or(x, |other| node!(self, Binary::Add, x, other))
    }

    pub(super) fn cast(&mut self, x: NodeId, dtype: DType) -> NodeId {
        node!(self, Cast::To(dtype), x)
    }

    /// The sizes of a range of axes, as a list.
    pub(super) fn sizes(&mut self, x: NodeId, start: i64, end: i64) -> NodeId {
        node!(self, Shape { start, end }, x)
    }

    /// The size of one axis, as a list of one.
    pub(super) fn size(&mut self, x: NodeId, axis: i64) -> NodeId {
        self.sizes(x, axis, after(axis))
    }

    /// The number of axes, as a list of one.
    pub(super) fn rank(&mut self, x: NodeId) -> NodeId {
        let shape = self.sizes(x, 0, END);
        self.size(shape, 0)
    }

    /// A statistic of all the elements. A list gives a list of one.
    pub(super) fn total(&mut self, statistic: Statistic, x: NodeId) -> NodeId {
        node!(self, Reduce { statistic, keep_axes: true, default_axes: ReduceAxes::From(0) }, x)
    }

    /// The number of elements on a range of axes, as a list of one.
    pub(super) fn elements(&mut self, x: NodeId, start: i64, end: i64) -> NodeId {
        let sizes = self.sizes(x, start, end);
        self.total(Statistic::Product, sizes)
    }

    /// A statistic along one axis, which stays.
    pub(super) fn along(&mut self, statistic: Statistic, x: NodeId, axis: i64) -> NodeId {
        node!(
            self,
            Reduce { statistic, keep_axes: true, default_axes: ReduceAxes::None },
            x,
            [axis]
        )
    }

    /// The integers from 0 up to `count`.
    pub(super) fn count_to(&mut self, count: NodeId) -> NodeId {
        node!(self, Range, 0, self.only(count), 1)
    }

    /// The one element of `x`, without axes.
    pub(super) fn only(&mut self, x: NodeId) -> NodeId {
        node!(self, Reshape::To { zero_copies: false }, x, [])
    }

    /// A list as long as `list`, with `value` throughout.
    pub(super) fn filled(&mut self, list: NodeId, value: i64) -> NodeId {
        node!(self, Binary::Add, node!(self, Binary::Mul, list, 0), value)
    }

    /// The list `values`, shaped to broadcast along `axis` of `like`.
    pub(super) fn on_axis(&mut self, values: NodeId, like: NodeId, axis: i64) -> NodeId {
        let later = self.sizes(like, after(axis), END);
        reshape!(self, values, -1, self.filled(later, 1))
    }

    /// Each element's position on `axis`, shaped to broadcast to `x`.
    pub(super) fn positions(&mut self, x: NodeId, axis: i64) -> NodeId {
        let size = self.size(x, axis);
        let positions = self.count_to(size);
        self.on_axis(positions, x, axis)
    }

    /// The row-major strides of a shape.
    pub(super) fn strides(&mut self, sizes: NodeId) -> NodeId {
        node!(self, CumSum { exclusive: true, reverse: true, product: true }, sizes, 0)
    }

    /// A row for each element of a shape, with its position on each axis.
    pub(super) fn coordinates(&mut self, sizes: NodeId) -> NodeId {
        let count = self.total(Statistic::Product, sizes);
        let offsets = node!(self, Reshape::Unsqueeze, self.count_to(count), [1]);
        node!(self, Binary::Mod, node!(self, Binary::Div, offsets, self.strides(sizes)), sizes)
    }

    pub(super) fn transpose(&mut self, x: NodeId, order: &[i64]) -> NodeId {
        node!(self, Transpose(Some(order.to_vec())), x)
    }

    /// `x` with one axis reversed.
    pub(super) fn reversed(&mut self, x: NodeId, axis: i64) -> NodeId {
        node!(self, Slice, x, [-1], [i64::MIN], [axis], [-1])
    }
}
