//! Instructions as bytes: the opcode, the two sets of engines and then the fields, from the lowest bit on.

use super::{
    ENGINES, Engines, Instruction, Kind, OPCODES, Operation, fields_of, translation::translate,
};

/// The size of every instruction.
pub const BYTES: usize = 64;

/// The width of an instruction's first field.
pub const OPCODE_BITS: u32 = 6;

/// Why bytes are no instructions.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("instruction {index}, at byte {}: {problem}", index * BYTES)]
pub struct DecodeError {
    /// The position of the instruction at fault.
    pub index: usize,
    /// What is wrong with it.
    pub problem: String,
}

impl Instruction {
    /// The instruction's bytes. Each value has to fit its field, as it does once it is parsed, decoded or verified.
    pub fn encode(&self) -> [u8; BYTES] {
        debug_assert_eq!(self.check_fields(), Ok(()));
        let (position, numbers) = self.operation.numbers();
        let masks = [self.wait, self.signal].map(|set| (ENGINES as u32, i64::from(set.0)));
        let head = [(OPCODE_BITS, position as i64 + 1)].into_iter().chain(masks);
        let fields = head.chain(fields_of(position).map(|field| field.bits).zip(numbers));
        let bits = fields.flat_map(|(bits, number)| (0..bits).map(move |bit| number >> bit & 1));
        let mut bytes = [0; BYTES];
        bits.enumerate().for_each(|(at, bit)| bytes[at / 8] |= (bit as u8) << (at % 8));
        bytes
    }

    /// The instruction that has exactly these bytes.
    pub fn decode(bytes: &[u8; BYTES]) -> Result<Self, String> {
        let mut bits = (0..8 * BYTES).map(|at| i64::from(bytes[at / 8] >> (at % 8) & 1));
        let mut take = |count: u32| (0..count).zip(&mut bits).map(|(i, bit)| bit << i).sum::<i64>();
        let opcode = take(OPCODE_BITS) as usize;
        if !(1..=OPCODES.len()).contains(&opcode) {
            return Err(format!("there is no opcode {opcode}"));
        }
        let [wait, signal] = [(); 2].map(|()| Engines(take(ENGINES as u32) as u8));
        let mut numbers = Vec::new();
        for field in fields_of(opcode - 1) {
            let (number, spare) = (take(field.bits), 64 - field.bits);
            let number = if field.kind == Kind::Signed { number << spare >> spare } else { number };
            if !field.range().contains(&number) {
                return Err(format!("there is no {} {number}", field.name));
            }
            numbers.push(number);
        }
        if bits.any(|bit| bit != 0) {
            return Err("a bit after its last field is set".to_owned());
        }
        Ok(Self { operation: Operation::from_numbers(opcode - 1, numbers), wait, signal })
    }
}

/// The bytes of a program.
pub fn encode(program: &[Instruction]) -> Vec<u8> {
    program.iter().flat_map(Instruction::encode).collect()
}

/// The instructions that have these bytes, translated if they are of an earlier version.
pub fn decode(bytes: &[u8]) -> Result<Vec<Instruction>, DecodeError> {
    let (whole, rest) = bytes.as_chunks();
    let one = |(index, bytes)| {
        Instruction::decode(bytes).map_err(|problem| DecodeError { index, problem })
    };
    let mut program: Vec<_> = whole.iter().enumerate().map(one).collect::<Result<_, _>>()?;
    if !rest.is_empty() {
        let problem = format!("it has {} of {BYTES} bytes", rest.len());
        return Err(DecodeError { index: whole.len(), problem });
    }
    translate(&mut program);
    Ok(program)
}
