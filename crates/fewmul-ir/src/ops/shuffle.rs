//! Blocks of pixels, and tiling.

use super::{Operands, Operator, Signature};
use crate::{Fault, Tensor, Type, error::require, index};

/// Operators that split axes, reorder or repeat them, and join them again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shuffle {
    /// Spreads channels over blocks of pixels, or gathers them from there.
    Blocks {
        /// A block's side.
        side: usize,
        /// Whether this is DepthToSpace rather than SpaceToDepth.
        to_space: bool,
        /// Whether a block's values are in neighbouring channels: ONNX's CRD.
        adjacent: bool,
    },
    /// Repeats each axis as often as the second operand says.
    Tile,
}

/// What a [`Shuffle`] does: reshape to `split`, transpose by `order`, broadcast to `spread`, and
/// reshape to `joined`.
#[derive(Clone, Debug)]
pub struct Pattern {
    /// The operand's shape, with axes cut in two.
    pub split: Vec<usize>,
    /// For each axis of `spread`, the axis of `split` that it comes from.
    pub order: Vec<usize>,
    /// The shape after the transposition and the broadcast.
    pub spread: Vec<usize>,
    /// The result's shape.
    pub joined: Vec<usize>,
}

impl Shuffle {
    /// The reshapes, the transposition and the broadcast that it is for these operands.
    pub fn pattern(&self, inputs: Operands) -> Result<Pattern, Fault> {
        let Self::Blocks { side, to_space, adjacent } = *self else {
            let (x, repeats) = (inputs.shape(0), super::generate::sizes(inputs, 1)?);
            require!(repeats.len() == x.len(), Shape, "the repeats {repeats:?} do not suit {x:?}");
            let pairs = || repeats.iter().zip(x);
            return Ok(Pattern {
                split: x.iter().flat_map(|&size| [1, size]).collect(),
                order: (0..2 * x.len()).collect(),
                spread: pairs().flat_map(|(&repeats, &size)| [repeats, size]).collect(),
                joined: pairs().map(|(repeats, &size)| repeats.saturating_mul(size)).collect(),
            });
        };
        let [n, c, h, w] = inputs.sizes(0)?;
        let area = side.saturating_mul(side);
        let divides = match to_space {
            true => c.is_multiple_of(area),
            false => h.is_multiple_of(side) && w.is_multiple_of(side),
        };
        let fits = (1..1 << 16).contains(&side) && divides;
        require!(fits, Shape, "blocks of {side} do not suit a shape of {:?}", inputs.shape(0));
        let (split, order) = match (to_space, adjacent) {
            (true, true) => ([n, c / area, side, side, h, w], [0, 1, 4, 2, 5, 3]),
            (true, false) => ([n, side, side, c / area, h, w], [0, 3, 4, 1, 5, 2]),
            (false, true) => ([n, c, h / side, side, w / side, side], [0, 1, 3, 5, 2, 4]),
            (false, false) => ([n, c, h / side, side, w / side, side], [0, 3, 5, 1, 2, 4]),
        };
        let joined = match to_space {
            true => vec![n, c / area, h * side, w * side],
            false => vec![n, c * area, h / side, w / side],
        };
        let spread = order.map(|axis| split[axis]).to_vec();
        Ok(Pattern { split: split.to_vec(), order: order.to_vec(), spread, joined })
    }
}

impl Operator for Shuffle {
    fn signature(&self) -> Signature {
        let (name, arity) = match self {
            Self::Blocks { to_space: true, .. } => ("DepthToSpace", 1..=1),
            Self::Blocks { .. } => ("SpaceToDepth", 1..=1),
            Self::Tile => ("Tile", 2..=2),
        };
        Signature::new(name, arity).shaped_by(&[1])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(inputs.dtype(0), self.pattern(inputs)?.joined)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let Pattern { split, order, spread, .. } = self.pattern(inputs)?;
        let strides = index::strides(&split);
        let strides =
            order.iter().map(|&axis| if split[axis] == 1 { 0 } else { strides[axis] as isize });
        inputs.value(0)?.take(&ty.shape, &mut index::walk(&spread, strides.collect(), 0))
    }
}
