//! How many blocks of a kernel fit on a multiprocessor together.
//!
//! Candidates are ranked before any is compiled, so their registers are estimates. The tests of the
//! machine code hold them to the compilers' counts.

use crate::{
    Format, Hardware, Target, Vendor,
    algorithm::{
        BitBlockShape, BitPath, BlockShape, Exchange, PATCH_FILTERS, PATCH_PIXELS, ROW_BYTES,
    },
};

/// A multiprocessor's registers are divided among this many schedulers, each with waves of its own.
pub(crate) const SCHEDULERS: usize = 4;
/// A thread's registers are allocated in multiples of this.
const REGISTER_GRANULE: usize = 8;
const MOST_REGISTERS: usize = 255;

/// What one block takes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// A whole number of waves.
    pub threads: usize,
    /// The registers of each thread.
    pub registers: usize,
    /// Its shared memory.
    pub shared_bytes: usize,
}

impl Hardware {
    /// How many such blocks a multiprocessor runs at once. It is at least 1.
    pub fn resident_blocks(&self, block: Footprint) -> usize {
        let (capacity, wave) = (self.capacity, self.target.wave);
        let wave_registers = wave * block.registers.next_multiple_of(REGISTER_GRANULE);
        let waves = capacity.registers / SCHEDULERS / wave_registers * SCHEDULERS;
        let by_shared =
            capacity.shared_bytes / (block.shared_bytes + capacity.reserved_bytes).max(1);
        (capacity.threads.min(waves * wave) / block.threads).min(by_shared).max(1)
    }
}

/// A thread's accumulators, if its wave has this many patches.
fn accumulators(patches: usize, target: &Target) -> usize {
    patches * PATCH_PIXELS * PATCH_FILTERS / target.wave
}

/// The registers of a thread whose wave has this many patches. The operands of a step come to about
/// half the accumulators, and the rest does not grow with them.
fn registers(patches: usize, target: &Target, format: Format) -> usize {
    let rest = if format.uses_matrix_units() { 44 } else { 64 };
    (accumulators(patches, target) * 3 / 2 + rest).min(MOST_REGISTERS)
}

impl Footprint {
    /// A block of the GEMM in `product.cu`.
    pub(crate) fn gemm(blocks: BlockShape, target: &Target, format: Format) -> Self {
        let [pixels, filters] = blocks.size();
        Self {
            threads: blocks.waves[0] * blocks.waves[1] * target.wave,
            registers: registers(blocks.patches[0] * blocks.patches[1], target, format),
            shared_bytes: BlockShape::stages(target) * (pixels + filters) * ROW_BYTES,
        }
    }

    /// `winograd_fused.cu`, which needs the same registers in TF32 as in fp16. Inputs that are copied
    /// asynchronously have a second buffer.
    pub(crate) fn fused(tile: usize, target: &Target) -> Self {
        let (blocks, side) = (BlockShape::fused(tile), tile + 2);
        let buffers = 1 + usize::from(target.copies_async);
        Self {
            threads: side * blocks.waves[1] * target.wave,
            registers: registers(side * blocks.patches[0], target, Format::Fp16),
            shared_bytes: buffers * side * side * blocks.size()[0] * ROW_BYTES,
        }
    }

    /// A block of `winograd_lanes.cu`.
    pub(crate) fn quads(exchange: Exchange, target: &Target) -> Self {
        // The tiles, each stage of weights, and the trades. The kernel asserts the sum.
        let stages = 1 + usize::from(target.copies_async);
        let kibibytes = 16 + 32 * stages + 16 * usize::from(exchange == Exchange::Shared);
        Self { threads: 256, registers: MOST_REGISTERS, shared_bytes: kibibytes << 10 }
    }

    /// `bit_layer.cu`, with this many blocks of 128 bits in a step. Each wave's vote follows the stages.
    pub(crate) fn binary(
        BitBlockShape { path, tile: blocks }: BitBlockShape,
        step_blocks: usize,
        target: &Target,
    ) -> Self {
        let ([pixels, filters], waves) = (blocks.size(), blocks.waves[0] * blocks.waves[1]);
        let accumulators = accumulators(blocks.patches[0] * blocks.patches[1], target);
        // A population count has whole blocks of its operands in each lane, and NVIDIA's compiler
        // works far ahead of that slow instruction.
        let rest = match (path, target.vendor) {
            (BitPath::Popcount, Vendor::Nvidia) => 144,
            (BitPath::Popcount, Vendor::Amd) => 96,
            _ => 64,
        };
        Self {
            threads: waves * target.wave,
            registers: (accumulators * 3 / 2 + rest).min(MOST_REGISTERS),
            shared_bytes: BlockShape::stages(target) * (pixels + filters) * 16 * step_blocks
                + 8 * waves,
        }
    }

    /// `winrs.cu`, where each point has the waves of `blocks`, and panels of so many `rows` in all. Its
    /// transforms take as many registers in any format as fp32's fragments do.
    pub(crate) fn winrs(points: usize, blocks: BlockShape, rows: usize, target: &Target) -> Self {
        Self {
            threads: points * blocks.waves[0] * blocks.waves[1] * target.wave,
            registers: registers(blocks.patches[0] * blocks.patches[1], target, Format::Fp32),
            shared_bytes: points * rows * ROW_BYTES,
        }
    }
}
