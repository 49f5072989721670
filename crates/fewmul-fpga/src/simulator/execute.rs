//! What each instruction computes.

use fewmul_ir::ops::{Addend, FixedPointScale};

use crate::isa::{Buffer, Core, Filters, Operation, Pooling, Sum, Target, Transfer, Window};

/// A core's memories.
pub struct Chip {
    channels: usize,
    buffers: [Vec<u8>; 3],
    /// The accumulators that the array holds, for each pixel and filter.
    held: Vec<i32>,
}

/// Each pixel of a target: its plane, row and column.
fn pixels(target: &Target) -> impl Iterator<Item = [usize; 3]> + use<> {
    let Target { planes, rows, columns, .. } = *target;
    let row = move |y| (0..columns).flat_map(move |x| (0..planes).map(move |plane| [plane, y, x]));
    (0..rows).flat_map(row)
}

impl Chip {
    /// The buffers start with noise, as a real core's would.
    pub fn new(core: &Core) -> Self {
        let noise = |buffer| {
            let mut bytes = vec![0; core.words(buffer) * core.channels];
            fastrand::Rng::with_seed(buffer as u64).fill(&mut bytes);
            bytes
        };
        let buffers = [Buffer::Features, Buffer::Weights, Buffer::Biases].map(noise);
        Self { channels: core.channels, buffers, held: vec![0; core.pixels * core.channels] }
    }

    /// Executes an operation whose accesses are in range. `region` is that of a transfer.
    pub fn execute(&mut self, operation: &Operation, region: &mut [u8]) {
        match operation {
            Operation::Begin(..) | Operation::End => {}
            Operation::Load(own) => self.transfer(own, region, |to, from| to.copy_from_slice(from)),
            Operation::Save(own) => self.transfer(own, region, |from, to| to.copy_from_slice(from)),
            Operation::Conv(target, window, filters) => self.convolve(target, window, filters),
            Operation::Pool(target, window, pooling) => self.pool(target, window, pooling),
            Operation::Eltwise(target, sum) => self.add(target, sum),
        }
    }

    /// Calls `copy` on each row's bytes in the buffer and in DDR.
    fn transfer(&mut self, own: &Transfer, region: &mut [u8], copy: fn(&mut [u8], &mut [u8])) {
        let size = self.channels;
        let local =
            self.buffers[own.buffer as usize][own.place * size..].chunks_mut(own.words * size);
        for (row, local) in own.block().rows().zip(local) {
            copy(local, &mut region[row.start * size..row.end * size]);
        }
    }

    fn words(&self, buffer: Buffer, address: usize, count: usize) -> &[u8] {
        &self.buffers[buffer as usize][address * self.channels..][..count * self.channels]
    }

    fn store(&mut self, target: &Target, [plane, y, x]: [usize; 3], values: &[i64]) {
        let row = target.target + plane * target.plane_pitch + y * target.row_pitch;
        let address = row + x * target.column_pitch;
        let word = &mut self.buffers[Buffer::Features as usize][address * self.channels..];
        for (byte, value) in word.iter_mut().zip(values) {
            *byte = *value.clamp(&target.low, &target.high) as u8;
        }
    }

    /// Appends the words under one window.
    fn gather(&self, window: &Window, [plane, y, x]: [usize; 3], patch: &mut Vec<i16>) {
        let inside = |first: i64, offset: usize, size: usize| {
            usize::try_from(first + offset as i64).ok().filter(|&at| at < size)
        };
        for tap_y in 0..window.kernel_y {
            let row =
                inside(window.top, y * window.stride_y + tap_y * window.dilation_y, window.height);
            for tap_x in 0..window.kernel_x {
                let offset = x * window.stride_x + tap_x * window.dilation_x;
                match row.zip(inside(window.left, offset, window.width)) {
                    None => patch.resize(patch.len() + self.channels, window.pad as i16),
                    Some((row, column)) => {
                        let at = window.source + plane * window.source_pitch + row * window.width;
                        let word = self.words(Buffer::Features, at + column, 1);
                        patch.extend(word.iter().map(|&byte| i16::from(byte as i8)));
                    }
                }
            }
        }
    }

    fn convolve(&mut self, target: &Target, window: &Window, filters: &Filters) {
        let (size, steps) = (self.channels, filters.depth * window.taps());
        // Each filter's weights side by side, so that a sum is one long dot product.
        let mut weights = Vec::with_capacity(target.planes * steps * size * size);
        for (plane, filter) in (0..target.planes * size).map(|k| (k / size, k % size)) {
            let first = filters.weights + plane * filters.weight_pitch;
            for row in first..first + steps {
                let word = self.words(Buffer::Weights, row * size + filter, 1);
                weights.extend(word.iter().map(|&byte| i16::from(byte as i8)));
            }
        }
        let (mut patch, mut results) = (Vec::new(), Vec::new());
        for at @ [plane, y, x] in pixels(target) {
            if plane == 0 || filters.grouped {
                patch.clear();
                let sources = plane * filters.depth..(plane + 1) * filters.depth;
                sources.for_each(|source| self.gather(window, [source, y, x], &mut patch));
            }
            results.clear();
            let own = weights.chunks(patch.len()).skip(plane * size).take(size);
            for (filter, weights) in own.enumerate() {
                let first = if filters.resume { self.held[x * size + filter] } else { 0 };
                let sum = first.wrapping_add(dot(&patch, weights));
                if filters.hold {
                    self.held[x * size + filter] = sum;
                    continue;
                }
                let address = (filters.biases + plane) * Core::BIAS_WORDS;
                let entries = self.words(Buffer::Biases, address, Core::BIAS_WORDS);
                let [b0, b1, b2, b3, m0, m1, shift, _] = entries.as_chunks().0[filter];
                let multiplier = u16::from_le_bytes([m0, m1]);
                let scaling = FixedPointScale { multiplier, shift: shift % 64 };
                let biased = sum.wrapping_add(i32::from_le_bytes([b0, b1, b2, b3]));
                results.push(scaling.apply(biased) + window.zero);
            }
            if !filters.hold {
                self.store(target, at, &results);
            }
        }
    }

    fn pool(&mut self, target: &Target, window: &Window, pooling: &Pooling) {
        let scaling =
            FixedPointScale { multiplier: pooling.multiplier as u16, shift: pooling.shift as u8 };
        let (mut patch, mut results) = (Vec::new(), Vec::new());
        for at in pixels(target) {
            patch.clear();
            self.gather(window, at, &mut patch);
            results.clear();
            results.extend((0..self.channels).map(|channel| {
                let taps = patch[channel..].iter().step_by(self.channels);
                let taps = taps.map(|&x| i32::from(x) - window.pad as i32);
                scaling.apply(if pooling.sums { taps.sum() } else { taps.max().unwrap_or(0) })
                    + window.zero
            }));
            self.store(target, at, &results);
        }
    }

    fn add(&mut self, target: &Target, sum: &Sum) {
        let mut results = Vec::new();
        for at @ [plane, y, x] in pixels(target) {
            let operand = |start: usize, plane_pitch: usize, row_pitch: usize, factor: usize| {
                let address = start + plane * plane_pitch + y * row_pitch + x;
                let word = self.words(Buffer::Features, address, 1);
                word.iter().map(move |&byte| i64::from(byte as i8) * factor as i64)
            };
            let a = operand(sum.a, sum.a_plane_pitch, sum.a_row_pitch, sum.a_multiplier);
            let b = operand(sum.b, sum.b_plane_pitch, sum.b_row_pitch, sum.b_multiplier);
            results.clear();
            results.extend(a.zip(b).map(|(a, b)| (a + b + sum.offset) >> Addend::FRACTION));
            self.store(target, at, &results);
        }
    }
}

fn dot(a: &[i16], b: &[i16]) -> i32 {
    let products = a.iter().zip(b).map(|(&a, &b)| i32::from(a).wrapping_mul(i32::from(b)));
    products.fold(0, i32::wrapping_add)
}
