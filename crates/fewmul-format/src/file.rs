//! The order of a file's parts. Each ends in a checksum, and is trusted only once that is verified.

use std::io::{Read, Write};

use fewmul_ir::Budget;

use crate::{
    Compiled, Failure, FormatError, VERSION, error::invalid, header::Header, stream::Stream,
    tensors, version,
};

/// How a compiled file begins.
pub const MAGIC: [u8; 8] = *b"\x89FEWMUL\n";

const MAX_HEADER_BYTES: u64 = 1 << 30;

/// How much larger than its text a parsed header can be: three bytes make an empty string, in a list
/// that may have twice the room that it needs.
const HEADER_GROWTH: usize = 16;

/// Whether a file that begins with `start` is a compiled one, even if it is cut short there or has
/// a wrong byte.
pub fn is_compiled(start: &[u8]) -> bool {
    let matching = start.iter().zip(MAGIC).filter(|&(&found, wanted)| found == wanted).count();
    matching + 1 >= MAGIC.len() || !start.is_empty() && matching == start.len()
}

/// Reads a whole file, and pays for its tensors from `budget`.
pub fn read(source: impl Read, budget: &mut Budget) -> Result<Compiled, Failure> {
    let mut stream = Stream::new(source);
    if stream.read_array()? != MAGIC {
        return Err(FormatError::Damaged("its first bytes are wrong").into());
    }
    // A later version is free to change all that follows, its checksums too.
    match u32::from_le_bytes(stream.read_array()?) {
        0 => return Err(FormatError::Damaged("its version is 0").into()),
        1..=VERSION => {}
        version => return Err(FormatError::Newer { version }.into()),
    }
    let length = u64::from_le_bytes(stream.read_array()?);
    stream.verify_checksum("the checksum of its first bytes is wrong")?;

    let length = check_header_length(length)?;
    budget.allow(length.saturating_mul(1 + HEADER_GROWTH))?;
    let text = stream.read_values(length, |[byte]| byte)?;
    stream.verify_checksum("the checksum of its header is wrong")?;
    let header: Header = serde_json::from_slice(&text).map_err(invalid)?;
    drop(text);
    header.graph.check_limits()?;

    let types = header.tensors.iter().map(tensors::Entry::checked_type);
    let types = types.collect::<Result<Vec<_>, _>>()?;
    budget.spend(types.iter().map(|ty| ty.bytes()).fold(0, usize::saturating_add))?;
    let stored = header.tensors.iter().zip(types).map(|(entry, ty)| entry.read(&mut stream, ty));
    let stored = stored.collect::<Result<Vec<_>, _>>()?;
    stream.verify_checksum("the checksum of its weights is wrong")?;
    stream.verify_end()?;
    let mut values = Vec::new();
    for (entry, tensor) in header.tensors.iter().zip(stored) {
        values.push(entry.resolve(tensor, &values)?);
    }
    Ok(header.resolve(&values)?)
}

/// Writes a whole file, unless it would be over the limits that [`read`] has.
pub fn write(sink: impl Write, compiled: Compiled) -> Result<(), Failure> {
    let version = version::of_model(&compiled.model);
    let (header, values) = Header::new(compiled);
    let version = version.max(if header.has_quantized_weights() { 2 } else { 1 });
    header.graph.check_limits()?;
    let text = serde_json::to_vec(&header).map_err(invalid)?;
    check_header_length(text.len() as u64)?;

    let mut stream = Stream::new(sink);
    stream.write(&MAGIC)?;
    stream.write(&version.to_le_bytes())?;
    stream.write(&(text.len() as u64).to_le_bytes())?;
    stream.write_checksum()?;
    stream.write(&text)?;
    stream.write_checksum()?;
    for (entry, tensor) in header.tensors.iter().zip(&values) {
        entry.write(&mut stream, tensor)?;
    }
    stream.write_checksum()?;
    stream.flush()
}

fn check_header_length(length: u64) -> Result<usize, FormatError> {
    let problem = || format!("the header is over the limit of {} GiB", MAX_HEADER_BYTES >> 30);
    if length <= MAX_HEADER_BYTES { Ok(length as usize) } else { Err(invalid(problem())) }
}
