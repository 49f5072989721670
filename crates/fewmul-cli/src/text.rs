//! Numbers and tensors as people read them.

use fewmul::{DType, StepReport, Tensor};

use crate::arrays;

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} us", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

pub fn bytes(count: usize) -> String {
    match count {
        ..1_000 => format!("{count} B"),
        1_000..1_000_000 => format!("{:.1} kB", count as f64 / 1e3),
        _ => format!("{:.1} MB", count as f64 / 1e6),
    }
}

/// A large count, to three digits or so: 1.81 G.
pub fn count(value: u64) -> String {
    match value {
        ..1_000 => value.to_string(),
        1_000..1_000_000 => format!("{:.1} k", value as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} M", value as f64 / 1e6),
        _ => format!("{:.2} G", value as f64 / 1e9),
    }
}

/// `noun` must take an s in the plural.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// A dash stands for a figure that there is none of.
pub fn or_dash(value: Option<f64>, format: impl FnOnce(f64) -> String) -> String {
    value.map_or_else(|| "-".to_owned(), format)
}

/// Whether a character could break a line, drive a terminal, or reorder the text around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out such characters, which the names in a model and those of files may hold.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match is_unprintable(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// As [`printable`], for a text whose line breaks are its own.
pub fn printable_lines(text: &str) -> String {
    Vec::from_iter(text.split('\n').map(printable)).join("\n")
}

pub fn shape(sizes: &[usize]) -> String {
    match sizes {
        [] => "scalar".to_owned(),
        _ => sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x"),
    }
}

/// The titles of [`step_cells`], for a table.
pub const STEP_COLUMNS: [&str; 4] = [">#", "operators", "algorithm", "shape"];

/// The cells that say which step a row is about. Steps count from 1.
pub fn step_cells(index: usize, step: &StepReport) -> [String; 4] {
    [(index + 1).to_string(), step.operators.join("+"), step.algorithm.clone(), shape(&step.shape)]
}

/// The first of a step's nodes and the number of the others, where there is room for one name.
pub fn first_node(step: &StepReport) -> String {
    match &step.nodes[..] {
        [] => String::new(),
        [only] => only.clone(),
        [first, others @ ..] => format!("{first} (+{})", others.len()),
    }
}

/// One line on a tensor: its values if they are few, and otherwise their range.
pub fn summary(name: &str, tensor: &Tensor) -> String {
    const FEW: usize = 8;
    let head = format!("{name}: {}{:?}", tensor.dtype(), tensor.shape());
    let values = arrays::widen(tensor);
    let number = |value: f64| match tensor.dtype() {
        DType::F16 | DType::F32 => format!("{:?}", value as f32),
        _ => value.to_string(),
    };
    if values.len() <= FEW {
        return format!(
            "{head} = [{}]",
            values.into_iter().map(number).collect::<Vec<_>>().join(", ")
        );
    }
    let (min, max) = arrays::range(values.iter().copied());
    let mean = (values.iter().sum::<f64>() / values.len() as f64) as f32;
    format!("{head}  min {}  max {}  mean {mean:?}", number(min), number(max))
}
