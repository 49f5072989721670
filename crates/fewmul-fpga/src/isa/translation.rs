//! Translates programs of earlier versions, as they are read from text or from bytes.
//!
//! A version only appends fields to an instruction, so an earlier one reads as today's with zeros in them.

use fewmul_ir::ops::Addend;

use super::{Instruction, Operation, VERSION};

/// Makes each program of version 1, from its `begin` on, one of today's that gives the same bytes.
pub fn translate<'a>(instructions: impl IntoIterator<Item = &'a mut Instruction>) {
    let mut is_first_version = false;
    for instruction in instructions {
        match &mut instruction.operation {
            Operation::Begin(core, _) => {
                is_first_version = core.version == 1;
                if is_first_version {
                    core.version = VERSION;
                }
            }
            _ if !is_first_version => {}
            Operation::Conv(_, _, filters) => filters.halves_up = true,
            Operation::Pool(_, _, pooling) => pooling.halves_up = true,
            Operation::Eltwise(_, terms) => {
                // Version 1 rounded down, which is rounding half a step less. No operands bring a sum with
                // the least offset near the range of a byte, so it can stay the least.
                const LEAST_OFFSET: i64 = -(1 << 35);
                terms.offset = (terms.offset - (1 << (Addend::FRACTION - 1))).max(LEAST_OFFSET);
                terms.halves_up = true;
            }
            Operation::Load(_) | Operation::Save(_) | Operation::End => {}
        }
    }
}
