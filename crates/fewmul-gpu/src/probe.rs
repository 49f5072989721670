//! A microbenchmark of the bit MMA against the stride of its loads, which is why BTC-BNN has its format.

use std::time::Duration;

use fewmul_compiler::{AlgorithmId, DeviceError, Failure};
use fewmul_ir::{Budget, DType};

use crate::{Gpu, algorithm::BitPath, lower::Builder, program::Program, source::body};

/// The blocks of 128 bits in a row. All 64 rows stay in the first-level cache.
const WIDTH: usize = 48;
/// The strides to measure, in blocks. Each divides a row's width.
pub const STRIDES: [usize; 9] = [1, 2, 3, 4, 6, 8, 12, 16, 48];
const THREADS: usize = 256;

/// One stride on one path.
pub struct Measurement {
    /// The binary layers' algorithm that counts this way.
    pub path: AlgorithmId,
    /// The one-bit products.
    pub products: u64,
    /// What they came to, which shows that all were made.
    pub ones: u64,
    /// The shortest run, by the device's clock.
    pub time: Duration,
}

/// Multiplies `blocks` blocks of 128 bits in each wave of a full device, on each path that it has.
/// Half the products are ones.
pub fn bit_stride(gpu: &Gpu, stride: usize, blocks: usize) -> Result<Vec<Measurement>, Failure> {
    if !STRIDES.contains(&stride) || !blocks.is_multiple_of(2) {
        let problem =
            format!("the probe needs a stride in {STRIDES:?} and an even count of blocks");
        return Err(DeviceError::Failed(problem).into());
    }
    let (device, hardware) = (&gpu.device, &gpu.device.hardware);
    let groups = if device.is_real() { 8 * hardware.multiprocessors } else { 1 };
    // The filters' half is all ones, so that xor finds as many as AND.
    let word = |i| if i % 2 == 0 || i >= 32 * WIDTH * 4 { u32::MAX } else { 0 };
    let words = Vec::from_iter((0..64 * WIDTH * 4).map(word));
    let (bits, result) =
        (device.allocate(4 * words.len())?, device.allocate(4 * groups * THREADS)?);
    device.driver()?.upload(bits.address, bytemuck::cast_slice(&words))?;
    let measure = |path: BitPath| {
        let mut builder = Builder::new(gpu);
        let input = builder.lent(0, DType::U32, words.len());
        let output = builder.lent(1, DType::U32, groups * THREADS);
        let kernel = (builder.writer().counting(path))
            .size("STRIDE", stride)
            .size("WIDTH", WIDTH)
            .size("BLOCKS", blocks)
            .flat("bits", input, false)
            .flat("result", output, true)
            .finish(body!("bit_stride"), groups, THREADS, 0);
        builder.emit(kernel);
        let program = Program::new(gpu, builder.into(), &mut { Budget::UNLIMITED })?;
        let times = program.graph_on(&[bits.address, result.address])?.time(5)?;
        let time = times.into_iter().min().unwrap_or_default();
        let mut totals = vec![0u32; groups * THREADS];
        device.driver()?.download(result.address, bytemuck::cast_slice_mut(&mut totals))?;
        let products = (groups * THREADS / hardware.target.wave * 32 * 32 * 128 * blocks) as u64;
        let ones = totals.into_iter().map(u64::from).sum();
        Ok(Measurement { path: path.id(), products, ones, time })
    };
    BitPath::all(&hardware.target).into_iter().map(measure).collect()
}
