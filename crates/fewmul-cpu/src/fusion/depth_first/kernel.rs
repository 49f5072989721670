//! Runs a chain of layers a few rows at a time, so that the feature maps between them never exist whole.
//!
//! A worker takes one strip through every layer, with ordinary kernels that were built for those
//! rows. The rows in between lie in its scratch memory, and so in its cache. Where windows overlap,
//! the next strip needs the last few of them again: a worker that goes on to that strip keeps them,
//! and one that starts there computes them.

#![allow(unsafe_code)]

use std::ops::Range;

use fewmul_compiler::{
    geometry::Geometry,
    view::{Layout, View},
};
use fewmul_ir::DType;

use super::{
    mean::sum_pixels,
    rows::{LayerRows, Part, parts},
};
use crate::{
    isa::{LINE_BYTES, with_simd},
    runtime::{Address, Frame, Kernel, Region, Strip, TAG_BYTES, TaggedScratch, Team},
};

/// The windows of a strip's kernels, for [`Binding::Window`](crate::runtime::Binding::Window).
pub const INPUT: usize = 0;
pub const OUTPUT: usize = 1;
pub const RESIDUAL: usize = 2;

/// One layer's part, and which kernel does it unless there is nothing to do.
type Call = (Part, Option<usize>);

/// A chain of layers, with a kernel for each kind of strip that one has.
pub struct DepthFirstKernel {
    chain: Vec<LayerRows>,
    /// For each strip of an image: the calls to start there, and those to carry on.
    strips: Vec<[Vec<Call>; 2]>,
    kernels: Vec<Box<dyn Kernel>>,
    /// The size of an element of any of the feature maps.
    element_bytes: usize,
    /// Each inner feature map's bytes in a worker's scratch memory. Its newest row is always at the end.
    buffers: Vec<Range<usize>>,
    input: View,
    residual: Option<View>,
    output: View,
    /// Each strip's share of the mean of each channel of the output, as `[image, strip, channel]`.
    shares: Option<View>,
}

impl DepthFirstKernel {
    /// Cuts the last layer into strips of `height` stored rows. `build` makes the kernel for one layer
    /// and some of its rows, which works on the windows. Only the last layer can have a residual.
    pub fn new(
        chain: Vec<LayerRows>,
        height: usize,
        dtype: DType,
        (input, residual, output): (View, Option<View>, View),
        mut build: impl FnMut(usize, Geometry) -> Box<dyn Kernel>,
    ) -> Self {
        assert!(chain.iter().all(|layer| LayerRows::decline_reason(&layer.geometry).is_none()));
        assert!(height.is_multiple_of(chain[chain.len() - 1].unit()), "strips must not overlap");
        assert!([&input, &output].into_iter().chain(&residual).all(|map| map.shape.len() == 4));
        let (mut built, mut kernels) = (Vec::new(), Vec::new());
        let mut call = |(layer, part): (usize, Part)| {
            let kernel = (!part.stored.is_empty()).then(|| {
                let key = (layer, chain[layer].cut(&part));
                built.iter().position(|known| *known == key).unwrap_or_else(|| {
                    built.push(key);
                    kernels.push(build(layer, key.1));
                    kernels.len() - 1
                })
            });
            (part, kernel)
        };
        let total = chain[chain.len() - 1].stored_sizes()[0];
        let strip = |first: usize| {
            [false, first > 0].map(|carries_on| {
                let parts = parts(&chain, first..total.min(first + height), carries_on);
                Vec::from_iter(parts.into_iter().enumerate().map(&mut call))
            })
        };
        let strips: Vec<_> = (0..total).step_by(height).map(strip).collect();

        let (mut end, element_bytes) = (0, dtype.bytes());
        let buffer = |layer: usize| {
            let held = |calls: &Vec<Call>| held_rows(&calls[layer].0, &calls[layer + 1].0);
            let rows = strips.iter().flatten().map(held).max();
            let start = end;
            end += (rows.unwrap_or(0) * chain[layer].row_length() * element_bytes)
                .next_multiple_of(LINE_BYTES);
            start..end
        };
        let buffers = (0..chain.len() - 1).map(buffer).collect();
        Self {
            chain,
            strips,
            kernels,
            element_bytes,
            buffers,
            input,
            residual,
            output,
            shares: None,
        }
    }

    /// Has each strip store its share of the output's mean in `shares`.
    pub fn with_mean(self, shares: View) -> Self {
        assert_eq!(shares.shape, [self.output.shape[0], self.strips.len(), self.output.shape[1]]);
        assert!(shares.has(Layout::Nchw) && self.output.has(Layout::Nhwc));
        Self { shares: Some(shares), ..self }
    }

    /// Where the kernels' own scratch memory starts.
    fn inner_scratch(&self) -> usize {
        self.buffers.last().map_or(0, |buffer| buffer.end)
    }

    /// The window on the last `rows` of an inner feature map.
    fn last_rows(&self, layer: usize, scratch: Address<u8>, rows: usize) -> Region {
        let (buffer, len) =
            (&self.buffers[layer], rows * self.chain[layer].row_length() * self.element_bytes);
        assert!(len <= buffer.len(), "the buffer holds any strip's rows");
        (Address(scratch.at(buffer.end - len)), len)
    }

    /// The window on `map`, which lies in `whole`, from one row of one image to its end.
    fn window(&self, map: &View, (start, bytes): Region, image: usize, row: usize) -> Region {
        let offset =
            usize::try_from(map.distance(&[image, 0, row])).expect("the map runs forwards");
        let offset = offset * self.element_bytes;
        (Address(start.at(offset)), bytes.saturating_sub(offset))
    }
}

/// The rows of an inner feature map that are in its buffer once `part` is done, for `next` to read.
fn held_rows(part: &Part, next: &Part) -> usize {
    let first = part.stored.start.min(next.inputs.start);
    if next.inputs.is_empty() { 0 } else { part.stored.end - first }
}

impl Kernel for DepthFirstKernel {
    fn views(&self) -> Vec<&View> {
        let maps =
            [Some(&self.input), self.residual.as_ref(), Some(&self.output), self.shares.as_ref()];
        let inner = self.kernels.iter().flat_map(|kernel| kernel.views());
        inner.chain(maps.into_iter().flatten()).collect()
    }

    fn scratch_bytes(&self) -> usize {
        let of_kernels = self.kernels.iter().map(|kernel| kernel.scratch_bytes()).max();
        TAG_BYTES + self.inner_scratch() + of_kernels.unwrap_or(0)
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        Some([self.residual.as_ref()?, &self.output])
    }

    fn run(&self, frame: &Frame) {
        let (input, output) = (frame.locate(&self.input), frame.locate_writable(&self.output));
        let residual = self.residual.as_ref().map(|map| (map, frame.locate(map)));
        let (scratch, isa, memory) = (TaggedScratch::new(frame, self), frame.isa, frame.memory);
        let stride = self.shares.as_ref().and_then(|_| self.output.pixel_stride());
        let mean = self
            .shares
            .as_ref()
            .map(|shares| (frame.read::<f32>(&self.output), frame.write::<f32>(shares)));
        frame.team.run(self.chain[0].geometry.batch * self.strips.len(), |index, worker| {
            // SAFETY: this task runs on that worker.
            let carries_on =
                unsafe { scratch.replace(worker, index) }.is_some_and(|i| i + 1 == index);
            let image = index / self.strips.len();
            let calls = &self.strips[index % self.strips.len()][usize::from(carries_on)];
            let (own, team, inner) = (scratch.of(worker), Team::alone(), self.inner_scratch());
            for (layer, (part, kernel)) in calls.iter().enumerate() {
                let Some(kernel) = kernel else { continue };
                let first = part.inputs.start;
                let source = match layer {
                    0 => self.window(&self.input, input, image, first),
                    _ => self.last_rows(layer - 1, own, calls[layer - 1].0.stored.end - first),
                };
                let mut windows =
                    [source, self.window(&self.output, output, image, part.stored.start), (own, 0)];
                if let Some((next, _)) = calls.get(layer + 1) {
                    let held = held_rows(part, next);
                    let (from, len) = self.last_rows(layer, own, held - part.stored.len());
                    let (to, _) = self.last_rows(layer, own, held);
                    // SAFETY: `last_rows` has checked that both lie in this worker's buffer.
                    unsafe { to.at(0).copy_from(from.at(0), len) };
                    windows[OUTPUT] = self.last_rows(layer, own, part.stored.len());
                } else if let Some((map, start)) = residual {
                    windows[RESIDUAL] = self.window(map, start, image, part.outputs.start);
                }
                let strip = Some(Strip {
                    windows,
                    scratch: (Address(own.at(inner)), memory.scratch_bytes - TAG_BYTES - inner),
                    is_inner: layer + 1 < calls.len(),
                });
                self.kernels[*kernel].run(&Frame { isa, team: &team, threads: 1, memory, strip });
            }
            if let Some(((output, shares), stride)) = mean.zip(stride) {
                let (&[_, channels, height, width], rows) = (&self.output.shape[..], &calls[calls.len() - 1].0.stored) else {
                    unreachable!("the output has two spatial axes")
                };
                let from = (output.at((image * height + rows.start) * width * stride).cast_const(), stride);
                let (factor, to) = (((height * width) as f32).recip(), shares.at(index * channels));
                // SAFETY: this task has just stored those rows, and `with_mean` has asserted that it has a share.
                with_simd!(isa, simd => unsafe { sum_pixels(simd, from, rows.len() * width, channels, factor, to) });
            }
        });
    }
}
