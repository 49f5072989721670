//! Sorts a layer's outputs into sets that have the same taps, each of which is one GEMM.

use std::ops::Range;

use fewmul_compiler::geometry::{Geometry, windows_with};
use fewmul_ir::ops::Axis;

/// The outputs on one axis that have the same taps.
#[derive(Clone, Debug)]
pub struct Side {
    /// The input's size, and the output's.
    pub sizes: [usize; 2],
    /// Output `i` of `count` lies at `first + i * step`.
    pub first: usize,
    pub step: usize,
    pub count: usize,
    /// The distance between the inputs of neighbouring outputs.
    pub input_step: usize,
    pub taps: Vec<Tap>,
}

#[derive(Clone, Debug)]
pub struct Tap {
    index: usize,
    /// Where it reads for the first output.
    offset: isize,
    /// The outputs for which that is not in the padding.
    pub inside: Range<usize>,
}

impl Side {
    /// One for each position within the stride of a transposed axis.
    fn transposed(axis: &Axis) -> Vec<Self> {
        let side = |first: usize| {
            let count = (axis.size - first).div_ceil(axis.stride);
            Self::new(
                [axis.windows, axis.size],
                [first, axis.stride, count, 1],
                axis.readers(first),
            )
        };
        (0..axis.stride.min(axis.size)).map(side).collect()
    }

    /// One for the whole of an ordinary axis. If it `skips_padding`, one for each stretch of it in which the same
    /// taps are inside.
    fn ordinary(axis: &Axis, skips_padding: bool) -> Vec<Self> {
        let mut bounds = vec![0, axis.windows];
        if skips_padding {
            bounds.extend(
                (0..axis.kernel)
                    .map(|tap| windows_with(axis, tap))
                    .flat_map(|own| [own.start, own.end]),
            );
        }
        bounds.sort_unstable();
        bounds.dedup();
        let side = |&[first, end]: &[usize; 2]| {
            let taps =
                (0..axis.kernel).filter(|&tap| !skips_padding || axis.inside(first, tap).is_some());
            let taps = taps.map(|tap| (tap, axis.position(first, tap)));
            Self::new([axis.size, axis.windows], [first, 1, end - first, axis.stride], taps)
        };
        bounds.array_windows().map(side).collect()
    }

    fn new(
        sizes: [usize; 2],
        [first, step, count, input_step]: [usize; 4],
        taps: impl Iterator<Item = (usize, isize)>,
    ) -> Self {
        let tap = |(index, offset): (usize, isize)| {
            let reaching = |position: isize| {
                ((position - offset).max(0) as usize).div_ceil(input_step).min(count)
            };
            Tap { index, offset, inside: reaching(0)..reaching(sizes[0] as isize) }
        };
        Self { sizes, first, step, count, input_step, taps: taps.map(tap).collect() }
    }

    /// Where `tap` reads for output `i`, which must be inside.
    #[inline(always)]
    pub fn input(&self, tap: &Tap, i: usize) -> usize {
        (i * self.input_step).wrapping_add_signed(tap.offset)
    }
}

/// The outputs of a layer that have the same taps. That is all of them, unless it is transposed or skips its padding.
#[derive(Clone, Debug)]
pub struct Phase {
    batch: usize,
    pub sides: [Side; 3],
    /// The outputs of a row whose taps all read neighbouring pixels, and no padding.
    pub unbroken: Range<usize>,
}

impl Phase {
    pub fn all(geometry: &Geometry, skips_padding: bool) -> Vec<Self> {
        let (mut batch, mut axes) = (geometry.batch, geometry.axes);
        if geometry.is_pointwise() {
            // All the pixels make one long row.
            let size = geometry.input_pixels();
            (batch, axes) =
                (1, [Axis::UNIT, Axis::UNIT, Axis { size, windows: size, ..Axis::UNIT }]);
        }
        let [deep, down, across] = axes.map(|axis| match geometry.transposed {
            true => Side::transposed(&axis),
            false => Side::ordinary(&axis, skips_padding),
        });
        let phase = |index: usize| {
            let (plane, x) = (index / across.len(), &across[index % across.len()]);
            let is_run = x.taps.array_windows().all(|[a, b]| b.offset == a.offset + 1);
            let unbroken = match (x.taps.first(), x.taps.last()) {
                (Some(first), Some(last)) if is_run => first.inside.start..last.inside.end,
                _ => 0..0,
            };
            let sides = [&deep[plane / down.len()], &down[plane % down.len()], x].map(Side::clone);
            Self { batch, sides, unbroken }
        };
        (0..deep.len() * down.len() * across.len()).map(phase).collect()
    }

    /// Its taps in the order of a gathered row, as row-major indices into the kernel.
    pub fn taps(&self, geometry: &Geometry) -> Vec<usize> {
        self.sides.iter().zip(geometry.axes).fold(vec![0], |outer, (side, axis)| {
            outer
                .into_iter()
                .flat_map(|outer| side.taps.iter().map(move |tap| outer * axis.kernel + tap.index))
                .collect()
        })
    }

    /// The rows of its GEMM.
    pub fn rows(&self) -> usize {
        self.batch * self.sides.iter().map(|side| side.count).product::<usize>()
    }
}
