//! The instructions that a wave executes together, from the layouts that NVIDIA's PTX manual and AMD's
//! ISA guides give for their operands. They know nothing of how the kernels use them.

use std::array;

use Instruction::*;
use fewmul_ir::f16;

use super::shared::Checked;
use crate::Target;

/// In the order of the enum in `emulator.h`.
#[derive(Clone, Copy, Debug, PartialEq, strum::FromRepr)]
#[repr(i32)]
pub enum Instruction {
    PermuteQuad,
    Ldmatrix,
    LdmatrixTransposed,
    MmaK8,
    MmaK16,
    MmaTf32,
    Mfma,
    Wmma,
    Ballot,
    BmmaXor,
    BmmaAnd,
}

/// Each lane's registers. For an MMA, those of C, then A, then B.
type Lanes<'a, 'b> = &'a mut [&'b mut [u32]];

impl Instruction {
    /// The registers that each lane gives it.
    pub fn registers(self) -> usize {
        match self {
            PermuteQuad => 1,
            Ldmatrix | LdmatrixTransposed => 4,
            MmaK8 => 4 + 2 + 1,
            MmaK16 | MmaTf32 => 4 + 4 + 2,
            Mfma => 4 + 2 + 2,
            Wmma => 8 + 8 + 8,
            Ballot => 2,
            BmmaXor => 2 + 1 + 1,
            BmmaAnd => 4 + 4 + 2,
        }
    }

    pub fn execute(self, parameter: i32, lanes: Lanes, target: &Target) -> Checked<()> {
        if self == Mfma && target.flushes_subnormals() {
            let normal =
                |pair: u32, half: u32| if pair & half & 0x7c00_7c00 == 0 { 0 } else { pair & half };
            for pair in lanes.iter_mut().flat_map(|lane| &mut lane[4..]) {
                *pair = normal(*pair, 0xffff) | normal(*pair, 0xffff_0000);
            }
        }
        match (self, lanes.len()) {
            (PermuteQuad, _) => permute_quads(parameter, lanes),
            (Ldmatrix, 32) => spread_matrices(lanes),
            (LdmatrixTransposed, 32) => spread_transposed(lanes),
            // A lane is in group `lane / 4`, at place `lane % 4`.
            (MmaK8 | MmaK16, 32) => multiply(
                lanes,
                half,
                if self == MmaK8 { [4, 4, 2] } else { [4, 8, 4] },
                |lane, i| [lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2],
                |lane, i| [lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8],
                |lane, i| [lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4],
            ),
            (MmaTf32, 32) => multiply(
                lanes,
                tf32,
                [4, 4, 2],
                |lane, i| [lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2],
                |lane, i| [lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4],
                |lane, i| [lane % 4 + i * 4, lane / 4],
            ),
            (Mfma, 64) => multiply(
                lanes,
                half,
                [4, 4, 4],
                |lane, i| [lane / 16 * 4 + i, lane % 16],
                |lane, i| [lane % 16, lane / 16 * 4 + i],
                |lane, i| [lane / 16 * 4 + i, lane % 16],
            ),
            (Wmma, 32) if (0..16).any(|lane| lanes[lane][8..] != lanes[lane + 16][8..]) => {
                return Err("the halves of a wave give WMMA different operands".to_owned());
            }
            (Wmma, 32) => multiply(
                lanes,
                half,
                [8, 16, 16],
                |lane, i| [2 * i + lane / 16, lane % 16],
                |lane, i| [lane % 16, i],
                |lane, i| [i, lane % 16],
            ),
            (Ballot, _) => {
                let votes =
                    lanes.iter().rev().fold(0, |votes, lane| votes << 1 | u64::from(lane[0]));
                let words = [votes as u32, (votes >> 32) as u32];
                lanes.iter_mut().for_each(|lane| lane.copy_from_slice(&words));
            }
            (BmmaXor, 32) => count_bits(lanes, [2, 1, 1], |a, b| a ^ b),
            (BmmaAnd, 32) => count_bits(lanes, [4, 4, 2], |a, b| a & b),
            (_, width) => return Err(format!("there is no {self:?} for {width} lanes")),
        }
        Ok(())
    }
}

fn permute_quads(sources: i32, lanes: Lanes) {
    for quad in lanes.chunks_mut(4) {
        let values: [u32; 4] = array::from_fn(|i| quad[(sources >> (2 * i) & 3) as usize][0]);
        quad.iter_mut().zip(values).for_each(|(lane, value)| lane[0] = value);
    }
}

/// Lane `8m + r` has read row `r` of matrix `m`. Lane `4r + i` ends with word `i` of row `r` of each.
fn spread_matrices(lanes: Lanes) {
    let rows: [[u32; 4]; 32] = array::from_fn(|lane| array::from_fn(|i| lanes[lane][i]));
    for (lane, registers) in lanes.iter_mut().enumerate() {
        (0..4).for_each(|matrix| registers[matrix] = rows[8 * matrix + lane / 4][lane % 4]);
    }
}

/// As [`spread_matrices`], but lane `4c + i` ends with rows `2i` and `2i + 1` of column `c` of each.
fn spread_transposed(lanes: Lanes) {
    let rows: [[u32; 4]; 32] = array::from_fn(|lane| array::from_fn(|i| lanes[lane][i]));
    for (lane, registers) in lanes.iter_mut().enumerate() {
        let (column, first_row) = (lane / 4, lane % 4 * 2);
        for (matrix, register) in registers.iter_mut().enumerate() {
            let of = |row: usize| rows[8 * matrix + row][column / 2] >> (column % 2 * 16) & 0xffff;
            *register = of(first_row + 1) << 16 | of(first_row);
        }
    }
}

/// Element `i` of registers that hold pairs of halves.
fn half(registers: &[u32], i: usize) -> f32 {
    f16::from_bits((registers[i / 2] >> (i % 2 * 16)) as u16).to_f32()
}

/// Element `i` of registers that hold floats, of which the tensor cores ignore the last 13 bits.
fn tf32(registers: &[u32], i: usize) -> f32 {
    f32::from_bits(registers[i] & !0x1fff)
}

/// C += A·B. A lane has `counts` elements of C, A and B, and the functions give their rows and columns.
fn multiply(
    lanes: Lanes,
    element: impl Fn(&[u32], usize) -> f32,
    [in_c, in_a, in_b]: [usize; 3],
    c_at: impl Fn(usize, usize) -> [usize; 2],
    a_at: impl Fn(usize, usize) -> [usize; 2],
    b_at: impl Fn(usize, usize) -> [usize; 2],
) {
    let [mut a, mut b, mut product] = [[[0f32; 16]; 16]; 3];
    for (lane, registers) in lanes.iter().enumerate() {
        let operand = |i: usize| element(&registers[in_c..], i);
        for i in 0..in_a {
            let [row, k] = a_at(lane, i);
            a[row][k] = operand(i);
        }
        for i in 0..in_b {
            let [k, column] = b_at(lane, i);
            b[k][column] = operand(in_a + i);
        }
    }
    for (sums, factors) in product.iter_mut().zip(a) {
        for (factor, terms) in factors.into_iter().zip(&b) {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
        }
    }
    for (lane, registers) in lanes.iter_mut().enumerate() {
        for (i, register) in registers[..in_c].iter_mut().enumerate() {
            let [row, column] = c_at(lane, i);
            *register = (f32::from_bits(*register) + product[row][column]).to_bits();
        }
    }
}

/// C += the ones in `combine` of A's rows and B's columns. A lane has `counts` registers of C, A and B,
/// laid out as for fp16 with a word in the place of each pair.
fn count_bits(lanes: Lanes, [in_c, in_a, in_b]: [usize; 3], combine: fn(u32, u32) -> u32) {
    let [mut a, mut b] = [[[0; 8]; 16]; 2];
    for (lane, registers) in lanes.iter().enumerate() {
        (0..in_a).for_each(|i| a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = registers[in_c + i]);
        (0..in_b).for_each(|i| b[lane / 4][lane % 4 + i * 4] = registers[in_c + in_a + i]);
    }
    for (lane, registers) in lanes.iter_mut().enumerate() {
        for (i, sum) in registers[..in_c].iter_mut().enumerate() {
            let pairs = a[lane / 4 + i / 2 * 8].iter().zip(b[lane % 4 * 2 + i % 2]);
            *sum = pairs.fold(*sum, |sum, (&a, b)| sum.wrapping_add(combine(a, b).count_ones()));
        }
    }
}
