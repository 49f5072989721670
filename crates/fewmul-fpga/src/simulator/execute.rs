//! What each instruction computes.

use fewmul_ir::ops::{IntegerProduct, round_to_even};

use crate::isa::{
    Buffer, Core, ENTRIES_IN_WORD, Filters, Operation, Pooling, STEP_BYTES, TABLE_WORDS, Target,
    Terms, Transfer, Window,
};

/// A core's memories.
pub struct Chip {
    channels: usize,
    buffers: [Vec<u8>; 4],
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
        let buffers =
            [Buffer::Features, Buffer::Weights, Buffer::Biases, Buffer::Tables].map(noise);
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
            Operation::Eltwise(target, terms) => self.combine(target, terms),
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
        word.iter_mut().zip(values).for_each(|(byte, &value)| *byte = value as u8);
    }

    /// Appends the words under one window, each with the same tap of the next windows: `neighbours` in all.
    fn gather(
        &self,
        window: &Window,
        [plane, y, x]: [usize; 3],
        neighbours: usize,
        patch: &mut Vec<i16>,
    ) {
        let inside = |first: i64, offset: usize, size: usize| {
            usize::try_from(first + offset as i64).ok().filter(|&at| at < size)
        };
        for tap_y in 0..window.kernel_y {
            let row =
                inside(window.top, y * window.stride_y + tap_y * window.dilation_y, window.height);
            let windows = |tap_x| (x..x + neighbours).map(move |x| (tap_x, x));
            for (tap_x, x) in (0..window.kernel_x).flat_map(windows) {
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

    /// For each plane of results and each filter, the weights of all its steps side by side, so that a sum is
    /// one long dot product.
    fn weights(&self, target: &Target, window: &Window, filters: &Filters) -> Vec<i16> {
        let (size, steps) = (self.channels, filters.depth * window.taps());
        let in_row = Filters::steps_in_row(filters.depthwise, size);
        let length = if filters.depthwise > 0 { filters.depthwise } else { size };
        let mut weights = Vec::with_capacity(target.planes * size * steps * length);
        for (plane, filter) in (0..target.planes * size).map(|k| (k / size, k % size)) {
            for step in 0..steps {
                let row = filters.weights + plane * filters.weight_pitch + step / in_row;
                let word = self.words(Buffer::Weights, row * size + filter, 1);
                let own = &word[step % in_row * STEP_BYTES..][..length];
                weights.extend(own.iter().map(|&byte| i16::from(byte as i8)));
            }
        }
        weights
    }

    fn convolve(&mut self, target: &Target, window: &Window, filters: &Filters) {
        let (size, weights) = (self.channels, self.weights(target, window, filters));
        let (length, neighbours) = (weights.len() / target.planes / size, filters.depthwise.max(1));
        let (mut patch, mut results) = (Vec::new(), Vec::new());
        for at @ [plane, y, x] in pixels(target) {
            if plane == 0 || filters.grouped {
                patch.clear();
                for source in plane * filters.depth..(plane + 1) * filters.depth {
                    self.gather(window, [source, y, x], neighbours, &mut patch);
                }
            }
            results.clear();
            for (filter, weights) in
                weights.chunks(length).skip(plane * size).take(size).enumerate()
            {
                let products = match filters.depthwise {
                    0 => dot(&patch, weights),
                    _ => dot(patch[filter..].iter().step_by(size), weights),
                };
                let first = if filters.resume { self.held[x * size + filter] } else { 0 };
                let sum = first.wrapping_add(products);
                if filters.hold {
                    self.held[x * size + filter] = sum;
                    continue;
                }
                let address = (filters.biases + plane) * Core::BIAS_WORDS;
                let entries = self.words(Buffer::Biases, address, Core::BIAS_WORDS);
                let [b0, b1, b2, b3, m0, m1, shift, _] = entries.as_chunks().0[filter];
                let biased = sum.wrapping_add(i32::from_le_bytes([b0, b1, b2, b3]));
                let product = i64::from(biased) * i64::from(u16::from_le_bytes([m0, m1]));
                let result = round(product, u32::from(shift % 64), filters.halves_up) + window.zero;
                let result = result.clamp(target.low, target.high);
                results.push(if filters.looks_up {
                    self.entry(filters.lookup, result)
                } else {
                    result
                });
            }
            if !filters.hold {
                self.store(target, at, &results);
            }
        }
    }

    /// What a table has for a signed byte.
    fn entry(&self, table: usize, value: i64) -> i64 {
        let at = (value + 128) as usize;
        let word = self.words(Buffer::Tables, table * TABLE_WORDS + at / ENTRIES_IN_WORD, 1);
        i64::from(word[at % ENTRIES_IN_WORD] as i8)
    }

    fn pool(&mut self, target: &Target, window: &Window, pooling: &Pooling) {
        let (mut patch, mut results) = (Vec::new(), Vec::new());
        for at in pixels(target) {
            patch.clear();
            self.gather(window, at, 1, &mut patch);
            results.clear();
            results.extend((0..self.channels).map(|channel| {
                let taps = patch[channel..].iter().step_by(self.channels);
                let taps = taps.map(|&x| i64::from(x) - window.pad);
                let total = if pooling.sums { taps.sum() } else { taps.max().unwrap_or(0) };
                let product = total * pooling.multiplier as i64;
                let result = round(product, pooling.shift as u32, pooling.halves_up) + window.zero;
                result.clamp(target.low, target.high)
            }));
            self.store(target, at, &results);
        }
    }

    fn combine(&mut self, target: &Target, terms: &Terms) {
        let (mut results, fraction) = (Vec::new(), IntegerProduct::FRACTIONS[terms.finer]);
        let [a_multiplier, b_multiplier] =
            [terms.a_multiplier, terms.b_multiplier].map(|own| own as i64);
        for at @ [plane, y, x] in pixels(target) {
            let operand = |address: usize, zero: i64| {
                let word = self.words(Buffer::Features, address, 1);
                word.iter().map(move |&byte| i64::from(byte as i8) - zero)
            };
            let b_column = if terms.broadcasts { 0 } else { x };
            let a = terms.a + plane * terms.a_plane_pitch + y * terms.a_row_pitch + x;
            let b = terms.b + plane * terms.b_plane_pitch + y * terms.b_row_pitch + b_column;
            results.clear();
            results.extend(operand(a, terms.a_zero).zip(operand(b, terms.b_zero)).map(|(a, b)| {
                let first = a * a_multiplier;
                let total = if terms.multiplies { first * b } else { first + b * b_multiplier };
                let result = round(total + terms.offset, fraction, terms.halves_up) + terms.zero;
                result.clamp(target.low, target.high)
            }));
            self.store(target, at, &results);
        }
    }
}

/// The integer that is nearest to `value / 2^shift`.
fn round(value: i64, shift: u32, halves_up: bool) -> i64 {
    if halves_up { (((2 * value) >> shift) + 1) >> 1 } else { round_to_even(value, shift) }
}

fn dot<'a>(a: impl IntoIterator<Item = &'a i16>, b: &[i16]) -> i32 {
    let products = a.into_iter().zip(b).map(|(&a, &b)| i32::from(a).wrapping_mul(i32::from(b)));
    products.fold(0, i32::wrapping_add)
}
