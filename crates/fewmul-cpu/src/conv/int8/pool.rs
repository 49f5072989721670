//! Max pooling and means on bytes, with vectors along the channels.

#![allow(unsafe_code)]

use std::ops::Range;

use fewmul_compiler::{AlgorithmId, Family, geometry::Geometry, view::View};
use fewmul_ir::ops::{Axis, QLinearMean, Rescaling};
use fewmul_macros::simd;

use crate::{
    IntegerIsa, Isa,
    conv::{Config, ConvAlgorithm, Operands},
    cost::Machine,
    epilogue::{Narrowing, copy_bytes},
    gemm::{Panels, Split},
    isa::{LINE_BYTES, Simd, with_simd},
    runtime::{Address, AnyLayout, ByteSource, Frame, Kernel, NhwcView, TASK_ELEMENTS, share},
};

/// A maximum, or a mean.
#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    isa: Isa,
    /// A mean's scales, and whether its padding counts.
    mean: Option<(Rescaling, bool)>,
}

impl Pooling {
    pub fn new(isa: IntegerIsa, mean: Option<&QLinearMean>) -> Self {
        Self { isa: isa.isa(), mean: mean.map(|mean| (mean.rescaling, mean.count_padding)) }
    }
}

/// The parts of the output's rows and of its channels that make the tasks.
fn cut(geometry: &Geometry) -> [usize; 2] {
    let tasks = (geometry.output_pixels() * geometry.groups)
        .saturating_mul(geometry.taps())
        .div_ceil(4 * TASK_ELEMENTS);
    let rows = tasks.min(geometry.output_pixels() / geometry.axes[2].windows);
    [rows, tasks.div_ceil(rows).min(geometry.groups.div_ceil(LINE_BYTES))]
}

impl ConvAlgorithm for Pooling {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        AlgorithmId::variant(Family::Pool, "int8")
    }

    fn weight_layout(&self, _: Panels) -> Option<AnyLayout> {
        None
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        let (tasks, vectors) = (
            cut(geometry).iter().product(),
            geometry.groups.div_ceil(4 * self.isa.registers().lanes),
        );
        let [each_tap, to_store] = if self.mean.is_some() { [3.0, 25.0] } else { [1.0, 6.0] };
        let cycles = geometry.output_pixels() as f64
            * vectors as f64
            * (geometry.taps() as f64 * each_tap + to_store);
        (
            Split { groups: tasks, parts: 1 },
            machine.join() + cycles * machine.cycle() * machine.busiest_share(tasks),
        )
    }

    fn scratch_bytes(&self, _: &Config) -> usize {
        0
    }

    fn build(&self, config: &Config, Operands { input, output, .. }: Operands) -> Box<dyn Kernel> {
        let (geometry, input, output) =
            (config.geometry, NhwcView::new(input), NhwcView::new(output.bytes()));
        input.assert_size(geometry.input_pixels(), geometry.groups);
        output.assert_size(geometry.output_pixels(), geometry.groups);
        let count_padding = self.mean.is_some_and(|(_, counts)| counts);
        let windows = geometry
            .axes
            .map(|axis| (0..axis.windows).map(|i| Window::new(&axis, i, count_padding)).collect());
        Box::new(PoolKernel { pooling: *self, geometry, windows, input, output })
    }

    fn products(&self, _: &Geometry) -> f64 {
        0.0
    }
}

/// A window on one axis.
#[derive(Clone, Copy)]
struct Window {
    /// The position of its first tap that is not in the padding, and the number of those.
    first: usize,
    taps: usize,
    /// The taps that count towards a mean.
    counted: usize,
}

impl Window {
    fn new(axis: &Axis, index: usize, count_padding: bool) -> Self {
        let first = axis.taps_inside(index).next().map_or(0, |(_, position)| position);
        Self {
            first,
            taps: axis.counted_taps(index, false),
            counted: axis.counted_taps(index, count_padding),
        }
    }
}

struct PoolKernel {
    pooling: Pooling,
    geometry: Geometry,
    windows: [Vec<Window>; 3],
    input: NhwcView,
    output: NhwcView,
}

impl Kernel for PoolKernel {
    fn views(&self) -> Vec<&View> {
        vec![&self.input.view, &self.output.view]
    }

    fn run(&self, frame: &Frame) {
        let (source, output) =
            (ByteSource::new(frame, &self.input), frame.write(&self.output.view));
        let (geometry, [row_parts, channel_parts]) = (&self.geometry, cut(&self.geometry));
        frame.team.run(row_parts * channel_parts, |index, _| {
            let lines = share(geometry.groups.div_ceil(LINE_BYTES), channel_parts, index % channel_parts);
            let channels = lines.start * LINE_BYTES..geometry.groups.min(lines.end * LINE_BYTES);
            for row in share(geometry.output_pixels() / geometry.axes[2].windows, row_parts, index / channel_parts) {
                // SAFETY: `build` has asserted the sizes, and each task has rows and channels of its own.
                with_simd!(self.pooling.isa, simd => unsafe { pool_row(simd, self, source, output, row, channels.clone()) });
            }
        });
    }
}

/// # Safety
/// `source` and `output` must be those of the kernel's views, and the output must have `row` and `channels`.
#[simd]
unsafe fn pool_row<S: Simd>(
    simd: S,
    kernel: &PoolKernel,
    source: ByteSource,
    output: Address<u8>,
    row: usize,
    channels: Range<usize>,
) {
    let [deep, down, across] = kernel.geometry.axes;
    let (plane, y) = (row / down.windows, kernel.windows[1][row % down.windows]);
    let (image, z) = (plane / deep.windows, kernel.windows[0][plane % deep.windows]);
    let steps =
        [deep.dilation * down.size * across.size, down.dilation * across.size, across.dilation]
            .map(|pixels| pixels.wrapping_mul(source.stride));
    let first_line = (image * deep.size + z.first) * down.size + y.first;
    let mut spare = [0; LINE_BYTES];
    for (column, x) in kernel.windows[2].iter().enumerate() {
        let (first, to) = (
            source.pixel(first_line * across.size + x.first),
            output.at((row * across.windows + column) * kernel.output.stride),
        );
        // Runs the body with the address of each tap's channels from `at`.
        macro_rules! each_tap {
            ($at:expr, |$from:ident| $body:block) => {
                for i in 0..z.taps {
                    for j in 0..y.taps {
                        let mut $from = first.wrapping_add($at + i * steps[0] + j * steps[1]);
                        for _ in 0..x.taps {
                            $body
                            $from = simd.opaque_address($from.wrapping_add(steps[2]));
                        }
                    }
                }
            };
        }
        let mut at = channels.start;
        // SAFETY: every tap lies within the input, and a load that would pass the channels goes through `readable`.
        unsafe {
            // The loops over the taps cost more than one vector's maximum.
            while kernel.pooling.mean.is_none() && at + 2 * S::BYTES <= channels.end {
                let mut largest = [simd.splat32(0); 2];
                each_tap!(at, |from| {
                    largest = [
                        simd.max_u8(largest[0], simd.load_ints(from)),
                        simd.max_u8(largest[1], simd.load_ints(from.add(S::BYTES))),
                    ];
                });
                simd.store_ints(to.add(at), largest[0]);
                simd.store_ints(to.add(at + S::BYTES), largest[1]);
                at += 2 * S::BYTES;
            }
            while at < channels.end {
                let (count, mut bytes) = (S::BYTES.min(channels.end - at), simd.splat32(0));
                if let Some((Rescaling { zero, ratio, output_stage }, _)) = kernel.pooling.mean {
                    let mut sums = [simd.splat32(-zero * (z.taps * y.taps * x.taps) as i32); 4];
                    each_tap!(at, |from| {
                        let from = source.readable(from, count, S::BYTES, &mut spare);
                        for (i, sum) in sums.iter_mut().enumerate() {
                            *sum = simd.add32(*sum, simd.load_u8_as_32(from.add(i * S::LANES)));
                        }
                    });
                    for sum in &mut sums {
                        *sum = simd.round(
                            simd.to_floats(*sum) * ratio
                                / (z.counted * y.counted * x.counted) as f32,
                        );
                    }
                    bytes = Narrowing::new(simd, output_stage).apply(simd, sums);
                } else {
                    each_tap!(at, |from| {
                        bytes = simd.max_u8(
                            bytes,
                            simd.load_ints(source.readable(from, count, S::BYTES, &mut spare)),
                        );
                    });
                }
                copy_bytes(to.add(at), (&raw const bytes).cast(), count);
                at += S::BYTES;
            }
        }
    }
}
