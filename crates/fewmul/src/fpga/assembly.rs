//! Between the text of the accelerator's programs and their bytes.

use fewmul_fpga::{Problem, isa, verify};

/// What is wrong with a program's text or bytes. The message names the line or the instruction.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ProgramError(String);

/// The bytes of a program, which the verifier has passed. One of an earlier version is translated.
pub fn assemble(text: &str) -> Result<Vec<u8>, ProgramError> {
    let lines = isa::parse(text).map_err(|error| ProgramError(error.to_string()))?;
    let program = Vec::from_iter(lines.iter().map(|line| line.instruction));
    verify(&program).map_err(|flaw| {
        let line = lines.get(flaw.index).map(|line| format!("line {}, ", line.number));
        let other = match flaw.problem {
            Problem::Hazard { other } => format!("; that is on line {}", lines[other].number),
            _ => String::new(),
        };
        ProgramError(format!("{}{flaw}{other}", line.unwrap_or_default()))
    })?;
    Ok(isa::encode(&program))
}

/// The text that assembles to these bytes, or to their translation if they are of an earlier version. They are
/// not verified, so that a faulty program can be read.
pub fn disassemble(bytes: &[u8]) -> Result<String, ProgramError> {
    let program = isa::decode(bytes).map_err(|error| ProgramError(error.to_string()))?;
    let line = |(index, instruction)| format!("{instruction} ; {index}\n");
    Ok(program.iter().enumerate().map(line).collect())
}
