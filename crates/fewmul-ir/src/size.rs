//! Sizes of memory as people read and type them. Each unit is 1024 times the last, in both
//! directions, so that a size from a message can be given back as a memory limit.

use bytesize::ByteSize;

/// Reads a size such as `4096`, `512M`, `1.5G` or `2 GiB`.
pub fn parse(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    // `bytesize` would take `M` and `MB` for powers of 1000, so they are respelt as `Mi`.
    let stem = text.strip_suffix('B').unwrap_or(&text);
    let is_decimal = stem.ends_with(['K', 'M', 'G', 'T', 'P', 'E']);
    match if is_decimal { format!("{stem}i") } else { text }.parse() {
        Ok(ByteSize(bytes @ 1..)) => Ok(bytes.try_into().unwrap_or(usize::MAX)),
        _ => Err("expected a size such as 512M or 2G"),
    }
}

/// A size to one decimal place, such as `1.5 MiB`.
pub fn format(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

/// The end of a message about a refused job: "2.1 GiB, which is over the memory limit of 2.0 GiB".
///
/// The need is rounded up, so that it suffices as a limit. Sizes that would look equal are in bytes.
pub fn over_limit(needed: usize, limit: usize) -> String {
    let unit = 1024u128.pow(needed.max(1).ilog(1024));
    let rounded_up = (10 * needed as u128).div_ceil(unit) * unit / 10;
    let mut sizes = [rounded_up.try_into().unwrap_or(usize::MAX), limit].map(format);
    if sizes[0] == sizes[1] {
        sizes = [needed, limit].map(|bytes| format!("{bytes} B"));
    }
    sizes.join(", which is over the memory limit of ")
}
