//! A convolution or a matrix product of bits.
//!
//! A group of pixels at a time is gathered into rows, multiplied with each panel of filters, corrected
//! for zeros and padding, and finished, all in the first-level cache.

#![allow(unsafe_code)]

use std::ops::Range;

use fewmul_compiler::{geometry::Geometry, lowering::Bits, view::View};
use fewmul_macros::simd;

use super::{
    im2col::{BitPlane, im2col},
    output::{BinaryOutput, Bound},
    weights,
};
use crate::{
    bits::{Rows, assert_bits, pixel_words, read_planes},
    gemm::{
        Split,
        xnor::{BitGemm, BitSimd, PANEL, WORD},
    },
    isa::{LINE, Simd, with_simd},
    runtime::{Address, Frame, Kernel, assert_flat, share},
};

/// The most pixels that go through together. It is a multiple of every kernel's rows.
const GROUP: usize = 36;

/// A layer, apart from its operands.
#[derive(Clone, Copy, Debug)]
pub struct BitPlan {
    pub geometry: Geometry,
    /// The ISA's [`BitSimd::spread`].
    pub spread: usize,
    /// Runs of pixels, and parts of the filters.
    pub split: Split,
}

impl BitPlan {
    /// Cuts up a layer that takes one thread this many cycles.
    pub fn new(geometry: Geometry, spread: usize, threads: usize, cycles: f64) -> Self {
        // Handing a task to another thread takes about this long.
        const LEAST_CYCLES: f64 = 6000.0;
        let tasks =
            ((cycles / LEAST_CYCLES) as usize).clamp(1, if threads == 1 { 1 } else { 8 * threads });
        let pixels = geometry.output_pixels();
        // With few pixels, each thread should read only a part of the weights.
        let is_short = pixels < 2 * GROUP * threads;
        // Each part gathers the rows anew, which takes a fifth as long as a panel.
        let panels = geometry.filters.div_ceil(PANEL);
        let parts = (panels / 8 / threads).max(1) * threads;
        let parts = if is_short { parts.min(panels).min(tasks) } else { 1 };
        let most_groups = pixels.div_ceil(GROUP).next_multiple_of(threads);
        let groups = if parts >= threads { 1 } else { (tasks / parts).min(most_groups) };
        let groups = if groups > threads { groups / threads * threads } else { groups };
        Self { geometry, spread, split: Split { groups: groups.min(pixels), parts } }
    }

    /// The words in a row of the GEMM, which is one pixel's window.
    fn words(&self) -> usize {
        weights::words(self.geometry.channels, self.geometry.taps())
    }

    /// The words from one row to the next. An odd number of lines spreads the rows over the cache.
    fn stride(&self) -> usize {
        ((self.words().div_ceil(LINE) + 1) | 1) * LINE
    }

    /// The words of scratch memory for the rows, the spread rows and the sums. Each pixel may have two rows.
    fn scratch_sizes(&self) -> [usize; 3] {
        let (row, count) = (self.stride(), 2 * GROUP.min(self.geometry.output_pixels()));
        [row, if self.spread == 2 { 2 * row } else { 0 }, PANEL].map(|stride| count * stride)
    }

    /// The scratch memory that each worker needs.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_sizes().iter().sum::<usize>() * size_of::<u32>()
    }
}

/// A [`BitPlan`] with its operands.
pub struct BitLayer {
    plan: BitPlan,
    input: Bits,
    weights: View,
    output: BinaryOutput,
}

impl BitLayer {
    pub fn new(plan: BitPlan, input: Bits, weights: View, mut output: BinaryOutput) -> Self {
        let g = &plan.geometry;
        let size = weights::packed_size(g.filters, g.channels, g.taps(), plan.spread);
        assert_bits(&input, g.input_pixels(), g.channels);
        assert!(g.groups == 1 && !g.transposed);
        assert_flat(&weights, size);
        output.assert_size(g.output_pixels(), g.filters);
        Self { plan, input, weights, output }
    }
}

impl Kernel for BitLayer {
    fn views(&self) -> Vec<&View> {
        self.input.planes.iter().chain([&self.weights]).chain(self.output.views()).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes()
    }

    fn run(&self, frame: &Frame) {
        let input = read_planes(frame, &self.input);
        let (weights, bound) = (frame.read(&self.weights), &self.output.bind(frame));
        let (scratch, isa, BitPlan { geometry, split, .. }) =
            (frame.scratch(self), frame.isa, &self.plan);
        frame.team.run(split.groups * split.parts, |index, worker| {
            let (own, [rows, spread, _]) = (scratch.of(worker), self.plan.scratch_sizes());
            let mut task = Task {
                layer: self,
                input: input.map(|start| BitPlane {
                    geometry,
                    start,
                    width: pixel_words(&self.input),
                }),
                weights,
                bound,
                panels: share(geometry.filters.div_ceil(PANEL), split.parts, index % split.parts),
                scratch: [0, rows, rows + spread].map(|at| own.at(at)),
                outside: Vec::new(),
                doubled: Vec::new(),
            };
            let pixels = share(geometry.output_pixels(), split.groups, index / split.parts);
            for first in pixels.clone().step_by(GROUP) {
                let group = first..pixels.end.min(first + GROUP);
                // SAFETY: `new` has asserted the sizes, and tasks differ in pixels or in panels.
                with_simd!(isa, simd => unsafe { task.run(simd, group) });
            }
        });
    }
}

/// # Safety
/// For every method: the addresses must be the layer's, and the pixels at most a group, and this task's.
struct Task<'a> {
    layer: &'a BitLayer,
    input: [BitPlane<'a>; 2],
    weights: Address<u32>,
    bound: &'a Bound,
    panels: Range<usize>,
    /// The rows, the spread rows and the sums, with the sizes in [`BitPlan::scratch_sizes`].
    scratch: [*mut u32; 3],
    /// The rows and the taps that lie in the padding.
    outside: Vec<[usize; 2]>,
    /// The rows that hold a zero. Each has a second row, after those of the group.
    doubled: Vec<usize>,
}

impl Task<'_> {
    unsafe fn run<S: BitSimd>(&mut self, simd: S, pixels: Range<usize>) {
        let (plan, [rows, spread, sums]) = (&self.layer.plan, self.scratch);
        let sums = sums.cast::<f32>();
        let (g, words, stride) = (&plan.geometry, plan.words(), plan.stride());
        assert_eq!(plan.spread, simd.spread());
        let [tap_sums, subpanel_stride] = weights::subpanel(g.channels, g.taps(), plan.spread);
        // SAFETY: the scratch memory has room for a group, and `BitLayer::new` has asserted the other sizes.
        unsafe {
            im2col(simd, self.input[0], pixels.clone(), rows, stride, &mut self.outside);
            self.doubled.clear();
            if self.layer.input.planes.len() > 1 {
                self.double_rows(simd, &pixels);
            }
            let count = pixels.len() + self.doubled.len();
            let mut operands = BitGemm {
                rows,
                row_stride: stride,
                count,
                words,
                weights: std::ptr::null(),
                subpanel_stride,
                subpanels: 0,
                k: (g.channels * g.taps()) as f32,
                sums,
            };
            if plan.spread > 1 {
                simd.spread_rows(&operands, spread);
                operands.rows = spread;
            }
            for first in self.panels.clone().map(|panel| panel * PANEL) {
                let channels = first..g.filters.min(first + PANEL);
                let done = Rows { start: sums, stride: PANEL, pixels: pixels.clone(), channels };
                let weights = self.weights.at(first / WORD * subpanel_stride);
                (operands.weights, operands.subpanels) =
                    (weights, done.channels.len().div_ceil(WORD));
                self.layer.output.prefetch(self.bound, &done);
                simd.gemm(&operands);
                correct(simd, self, &operands, weights.add(tap_sums).cast());
                self.layer.output.store(simd, self.bound, &done);
            }
        }
    }

    /// The first plane reads a zero as −1. Rows that have one are gathered again with +1 in its place.
    unsafe fn double_rows<S: Simd>(&mut self, simd: S, pixels: &Range<usize>) {
        let (words, stride, rows) =
            (self.layer.plan.words(), self.layer.plan.stride(), self.scratch[0]);
        // SAFETY: `reach` lies inside both planes, the scratch memory has two rows for each pixel, and no
        // task writes these words meanwhile.
        unsafe {
            let slice = |start: *mut u32, len| std::slice::from_raw_parts(start, len);
            let reach = self.input[0].reach(pixels);
            let words_of = |plane: BitPlane| slice(plane.start.at(reach.start), reach.len());
            if words_of(self.input[0]) == words_of(self.input[1]) {
                return;
            }
            let second = rows.add(pixels.len() * stride);
            im2col(simd, self.input[1], pixels.clone(), second, stride, &mut self.outside);
            for row in 0..pixels.len() {
                if slice(rows.add(row * stride), words) != slice(second.add(row * stride), words) {
                    let kept = second.add(self.doubled.len() * stride);
                    kept.copy_from(second.add(row * stride), words);
                    self.doubled.push(row);
                }
            }
        }
    }
}

/// Averages each doubled row with its twin, and takes back the −1 that the padding was read as.
///
/// # Safety
/// The GEMM must have run, and `tap_sums` must be those of its first subpanel.
#[simd]
unsafe fn correct<S: Simd>(simd: S, task: &Task, operands: &BitGemm, tap_sums: *const f32) {
    let sums = |row: usize| operands.sums.wrapping_add(row * PANEL);
    for subpanel in 0..operands.subpanels {
        let vectors = (0..WORD / S::LANES).map(|vector| vector * S::LANES);
        // SAFETY: the GEMM has stored every row's sums, and each subpanel has sums for every tap.
        unsafe {
            for (twin, &row) in (operands.count - task.doubled.len()..).zip(&task.doubled) {
                for at in vectors.clone().map(|at| subpanel * WORD + at) {
                    let (place, other) = (sums(row).add(at), sums(twin).add(at));
                    simd.store(place, (simd.load(place) + simd.load(other)) * 0.5);
                }
            }
            for &[row, tap] in &task.outside {
                for at in vectors.clone() {
                    let place = sums(row).add(subpanel * WORD + at);
                    let missing =
                        tap_sums.add(subpanel * operands.subpanel_stride + tap * WORD + at);
                    simd.store(place, simd.load(place) + simd.load(missing));
                }
            }
        }
    }
}
