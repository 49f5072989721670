//! What becomes of a layer's sums: bits again, or floats after an epilogue.

#![allow(unsafe_code)]

use fewmul_compiler::{
    lowering::{Bits, PostOp},
    view::View,
};
use fewmul_ir::ops::Binary;
use fewmul_macros::simd;

use self::FusedOperand::*;
use crate::{
    bits::{Comparisons, Planes, Rows, compare, write_planes},
    epilogue::{Runs, activate},
    gemm::xnor::{BitSimd, WORD},
    isa::{Floats, Mask, Simd, prefetch},
    runtime::{Address, Frame, NhwcView},
};

/// An operand of a binary layer's epilogue.
#[derive(Clone, Debug)]
pub enum FusedOperand<T = NhwcView> {
    /// A value for each filter, and ones up to the end of a word.
    PerChannel(Vec<f32>),
    FeatureMap(T),
}

impl<T> FusedOperand<T> {
    pub fn per_channel(values: impl Iterator<Item = f32>) -> Self {
        let mut list = Vec::from_iter(values);
        list.resize(list.len().next_multiple_of(WORD), 1.0);
        Self::PerChannel(list)
    }
}

/// What a layer stores, and where.
pub enum BinaryOutput {
    Bits(Comparisons, Bits),
    Floats(Vec<PostOp<FusedOperand>>, NhwcView),
}

/// The addresses of a result's planes, or of the result and then of each feature map that is added.
pub enum Bound {
    Bits(Planes),
    Floats(Vec<Address>),
}

/// The feature map that `post_op` reads, if any.
fn feature_map(post_op: &PostOp<FusedOperand>) -> Option<&NhwcView> {
    if let PostOp::Binary { operand: FeatureMap(map), .. } = post_op { Some(map) } else { None }
}

impl BinaryOutput {
    /// The result and the operands, if it is in floats.
    fn maps(&self) -> impl Iterator<Item = &NhwcView> {
        let (epilogue, result) = match self {
            Self::Bits(..) => (&[][..], None),
            Self::Floats(epilogue, result) => (&epilogue[..], Some(result)),
        };
        result.into_iter().chain(epilogue.iter().filter_map(feature_map))
    }

    pub fn assert_size(&mut self, pixels: usize, filters: usize) {
        self.maps().for_each(|map| map.assert_size(pixels, filters));
        let is_short = |operand: &mut FusedOperand| matches!(operand, PerChannel(list) if list.len() < filters.next_multiple_of(WORD));
        match self {
            Self::Bits(comparisons, result) => comparisons.assert_size(result, pixels, filters),
            Self::Floats(epilogue, _) => {
                assert!(!epilogue.iter_mut().flat_map(PostOp::operands).any(is_short))
            }
        }
    }

    pub fn views(&self) -> Vec<&View> {
        match self {
            Self::Bits(_, result) => result.planes.iter().collect(),
            Self::Floats(..) => self.maps().map(|map| &map.view).collect(),
        }
    }

    pub fn bind(&self, frame: &Frame) -> Bound {
        match self {
            Self::Bits(_, result) => Bound::Bits(write_planes(frame, result)),
            Self::Floats(_, result) => {
                let added = self.maps().skip(1).map(|map| frame.read(&map.view));
                Bound::Floats([frame.write(&result.view)].into_iter().chain(added).collect())
            }
        }
    }

    /// Asks for the floats that finishing `rows` will touch.
    pub fn prefetch(&self, bound: &Bound, rows: &Rows) {
        let Bound::Floats(starts) = bound else { return };
        for (map, start) in self.maps().zip(starts) {
            for pixel in rows.pixels.clone() {
                let lines = rows.channels.clone().step_by(WORD / 2);
                lines.for_each(|channel| prefetch(start.at(pixel * map.stride + channel)));
            }
        }
    }

    /// # Safety
    /// `rows` must hold the sums in whole vectors, which it may change. Their place in the result must be
    /// the caller's to write.
    pub unsafe fn store<S: BitSimd>(&self, simd: S, bound: &Bound, rows: &Rows) {
        // SAFETY: `bind` has checked the views, and the rows' place in the result is this task's.
        unsafe {
            match (self, bound) {
                (Self::Bits(comparisons, _), &Bound::Bits(planes)) => {
                    compare(simd, comparisons, rows, planes)
                }
                (Self::Floats(epilogue, result), Bound::Floats(starts)) => {
                    store_floats(simd, epilogue, result, starts, rows)
                }
                _ => unreachable!("the addresses are another output's"),
            }
        }
    }
}

/// # Safety
/// As for [`BinaryOutput::store`].
#[simd]
#[inline(never)]
unsafe fn store_floats<S: Simd>(
    simd: S,
    post_ops: &[PostOp<FusedOperand>],
    result: &NhwcView,
    bound: &[Address],
    rows: &Rows,
) {
    let mut added = &bound[1..];
    let mut runs = post_ops.split_inclusive(|post_op| matches!(post_op, PostOp::Activation(_)));
    // An activation works on stored values, and the post-ops between two in registers.
    loop {
        let (post_ops, activation) = match runs.next().unwrap_or_default() {
            [before @ .., PostOp::Activation(activation)] => (before, Some(*activation)),
            post_ops => (post_ops, None),
        };
        for channel in rows.channels.clone().step_by(WORD) {
            let sums = rows.start.wrapping_add(channel - rows.channels.start);
            let count = rows.channels.end - channel;
            let to = match activation {
                Some(_) => (sums, rows.stride),
                None => (bound[0].at(rows.pixels.start * result.stride + channel), result.stride),
            };
            let channels = channel..channel + count.min(WORD);
            let word = Rows { start: sums, channels, pixels: rows.pixels.clone(), ..*rows };
            // SAFETY: `rows` holds these channels in whole vectors, and `BinaryOutput::assert_size` has
            // covered the rest.
            unsafe {
                match count {
                    WORD.. => apply(simd, post_ops, added, &word, to, WORD),
                    _ => apply(simd, post_ops, added, &word, to, count),
                }
            }
        }
        let Some(activation) = activation else { return };
        added = &added[post_ops.iter().filter_map(feature_map).count()..];
        let runs =
            Runs { count: rows.pixels.len(), length: rows.channels.len(), stride: rows.stride };
        // SAFETY: these are the sums of `rows`, in this worker's scratch memory.
        unsafe { activate(simd, activation, rows.start, rows.start, runs) };
    }
}

/// Takes `count` channels, at most a word's worth, through `post_ops`, and stores them with a stride.
///
/// # Safety
/// As for [`BinaryOutput::store`], and `added` must have the address of each feature map that is added.
#[inline(always)]
unsafe fn apply<S: Simd>(
    simd: S,
    post_ops: &[PostOp<FusedOperand>],
    added: &[Address],
    rows: &Rows,
    (to, stride): (*mut f32, usize),
    count: usize,
) {
    const MOST_VECTORS: usize = WORD / 4;
    let (channel, mut sums) = (rows.channels.start, [simd.splat(0.0); MOST_VECTORS]);
    macro_rules! each {
        (|$sum:ident, $at:ident| $action:expr) => {
            for v in 0..WORD / S::LANES {
                let ($sum, $at) = (&mut sums[v], v * S::LANES);
                if $at < count {
                    // SAFETY: `at` is below `count`, the sums are whole vectors, and the layer has asserted
                    // the other sizes.
                    unsafe { $action };
                }
            }
        };
    }
    for (row, pixel) in rows.pixels.clone().enumerate() {
        let (mut added, own) = (added.iter(), |list: &[f32]| list.as_ptr().wrapping_add(channel));
        each!(|sum, at| *sum = simd.load(rows.start.add(row * rows.stride + at)));
        for post_op in post_ops {
            match post_op {
                PostOp::MulAdd([PerChannel(factors), PerChannel(offsets)]) => {
                    each!(|sum, at| *sum = sum
                        .mul_add(simd.load(own(factors).add(at)), simd.load(own(offsets).add(at))))
                }
                PostOp::Binary { op: Binary::Div, operand: PerChannel(divisors), .. } => {
                    each!(|sum, at| *sum = *sum / simd.load(own(divisors).add(at)))
                }
                PostOp::Binary { op: Binary::PRelu, operand: PerChannel(slopes), .. } => {
                    each!(|sum, at| *sum =
                        sum.simd_lt(0.0).select(*sum * simd.load(own(slopes).add(at)), *sum))
                }
                PostOp::Binary { op: Binary::Add, operand: FeatureMap(map), .. } => {
                    let from =
                        added.next().expect("each map is bound").at(pixel * map.stride + channel);
                    each!(|sum, at| *sum += simd.load_up_to(from.add(at), count - at));
                }
                _ => unreachable!("an activation ends the run, and nothing else is fused"),
            }
        }
        each!(|sum, at| simd.store_up_to(to.add(row * stride + at), count - at, *sum));
    }
}
