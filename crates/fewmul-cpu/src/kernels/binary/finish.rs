//! What becomes of a layer's sums: bits again, or floats after a few element-wise stages.

use fewmul_ir::ops::Activation;
use fewmul_macros::simd;

use super::{
    Bits, Comparisons, WORD,
    compare::{Rows, compare},
    count::BitIsa,
};
use crate::{
    kernels::{
        Address, Frame,
        activation::{Runs, activate},
        simd::{Floats, Isa, Mask, prefetch},
    },
    view::{Pixels, View},
};

/// A step on the way. The lists have an entry for each filter, and go on to the end of a word.
#[derive(Clone, Debug)]
pub enum Stage {
    Affine { factors: Vec<f32>, offsets: Vec<f32> },
    Divide(Vec<f32>),
    PRelu(Vec<f32>),
    Activation(Activation),
    Add(Pixels),
}

/// What a layer stores, and where.
pub enum Finish {
    Bits(Comparisons, Bits),
    Floats(Vec<Stage>, Pixels),
}

/// The addresses of a result's planes, or of the result and then of each map that is added.
pub type Bound = Vec<Address>;

impl Finish {
    fn maps(&self) -> impl Iterator<Item = &Pixels> {
        let (stages, result) = match self {
            Self::Bits(..) => (&[][..], None),
            Self::Floats(stages, result) => (&stages[..], Some(result)),
        };
        result.into_iter().chain(
            stages
                .iter()
                .filter_map(|stage| if let Stage::Add(map) = stage { Some(map) } else { None }),
        )
    }

    pub(super) fn assert_size(&self, pixels: usize, filters: usize) {
        self.maps().for_each(|map| map.assert_size(pixels, filters));
        match self {
            Self::Bits(comparisons, result) => comparisons.assert_size(result, pixels, filters),
            Self::Floats(stages, _) => assert!(stages.iter().all(|stage| match stage {
                Stage::Affine { factors, offsets } =>
                    factors.len().min(offsets.len()) >= filters.next_multiple_of(WORD),
                Stage::Divide(list) | Stage::PRelu(list) =>
                    list.len() >= filters.next_multiple_of(WORD),
                Stage::Activation(_) | Stage::Add(_) => true,
            })),
        }
    }

    pub(super) fn views(&self) -> Vec<&View> {
        match self {
            Self::Bits(_, result) => result.planes.iter().collect(),
            Self::Floats(..) => self.maps().map(|map| &map.view).collect(),
        }
    }

    pub(super) fn bind(&self, frame: &Frame) -> Bound {
        match self {
            Self::Bits(_, result) => result.bind(|plane| frame.write(plane)).into(),
            Self::Floats(..) => self
                .maps()
                .enumerate()
                .map(|(i, map)| if i == 0 { frame.write(&map.view) } else { frame.read(&map.view) })
                .collect(),
        }
    }

    /// Asks for the floats that finishing `rows` will touch.
    pub(super) fn prefetch(&self, bound: &Bound, rows: &Rows) {
        for (map, start) in self.maps().zip(bound) {
            for pixel in rows.pixels.clone() {
                rows.channels
                    .clone()
                    .step_by(WORD / 2)
                    .for_each(|channel| prefetch(start.at(pixel * map.stride + channel)));
            }
        }
    }

    /// # Safety
    /// `rows` must hold the sums in whole vectors, which it may change. Their place in the result must be
    /// the caller's to write.
    pub(super) unsafe fn store<S: BitIsa>(&self, simd: S, bound: &Bound, rows: &Rows) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Bits(comparisons, _) => {
                    compare(simd, comparisons, rows, [bound[0], bound[1]])
                }
                Self::Floats(stages, result) => store_floats(simd, stages, result, bound, rows),
            }
        }
    }
}

/// # Safety
/// As for [`Finish::store`].
#[simd]
#[inline(never)]
unsafe fn store_floats<S: Isa>(
    simd: S,
    stages: &[Stage],
    result: &Pixels,
    bound: &Bound,
    rows: &Rows,
) {
    let mut added = &bound[1..];
    let mut runs = stages.split_inclusive(|stage| matches!(stage, Stage::Activation(_)));
    // An activation works on stored values, and the stages between two in registers.
    loop {
        let (stages, activation) = match runs.next().unwrap_or_default() {
            [before @ .., Stage::Activation(activation)] => (before, Some(*activation)),
            stages => (stages, None),
        };
        for channel in rows.channels.clone().step_by(WORD) {
            let (sums, count) = (
                rows.start.wrapping_add(channel - rows.channels.start),
                rows.channels.end - channel,
            );
            let to = match activation {
                Some(_) => (sums, rows.stride),
                None => (bound[0].at(rows.pixels.start * result.stride + channel), result.stride),
            };
            let strand = Rows {
                start: sums,
                channels: channel..channel + count.min(WORD),
                pixels: rows.pixels.clone(),
                ..*rows
            };
            // SAFETY: the caller's promise.
            unsafe {
                match count {
                    WORD.. => apply(simd, stages, added, &strand, to, WORD),
                    _ => apply(simd, stages, added, &strand, to, count),
                }
            }
        }
        let Some(activation) = activation else { return };
        added = &added[stages.iter().filter(|stage| matches!(stage, Stage::Add(_))).count()..];
        let runs =
            Runs { count: rows.pixels.len(), length: rows.channels.len(), stride: rows.stride };
        // SAFETY: the caller's promise.
        unsafe { activate(simd, activation, rows.start, rows.start, runs) };
    }
}

/// Takes `count` channels, at most a word's worth, through `stages`, and stores them with a stride.
///
/// # Safety
/// As for [`Finish::store`], and `added` must have the address of each map that the stages add.
#[inline(always)]
unsafe fn apply<S: Isa>(
    simd: S,
    stages: &[Stage],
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
                    // SAFETY: the caller's promise, and the sizes that the layer has asserted.
                    unsafe { $action };
                }
            }
        };
    }
    for (row, pixel) in rows.pixels.clone().enumerate() {
        let (mut added, own) = (added.iter(), |list: &[f32]| list.as_ptr().wrapping_add(channel));
        each!(|sum, at| *sum = simd.load(rows.start.add(row * rows.stride + at)));
        for stage in stages {
            match stage {
                Stage::Affine { factors, offsets } => each!(|sum, at| *sum =
                    sum.mul_add(simd.load(own(factors).add(at)), simd.load(own(offsets).add(at)))),
                Stage::Divide(divisors) => {
                    each!(|sum, at| *sum = *sum / simd.load(own(divisors).add(at)))
                }
                Stage::PRelu(slopes) => each!(|sum, at| *sum =
                    sum.simd_lt(0.0).select(*sum * simd.load(own(slopes).add(at)), *sum)),
                Stage::Add(map) => {
                    let from =
                        added.next().expect("each map is bound").at(pixel * map.stride + channel);
                    each!(|sum, at| *sum += simd.load_up_to(from.add(at), count - at));
                }
                Stage::Activation(_) => unreachable!("it ends the stages"),
            }
        }
        each!(|sum, at| simd.store_up_to(to.add(row * stride + at), count - at, *sum));
    }
}
