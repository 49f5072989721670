//! Numbers, names and steps as people read them.

use fewmul::StepReport;
use itertools::Itertools;

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} us", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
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

/// "1 run" or "2 runs". `noun` must take an s in the plural.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Formats a figure, or gives a dash if there is none.
pub fn or_dash(value: Option<f64>, format: impl FnOnce(f64) -> String) -> String {
    value.map_or_else(|| "-".to_owned(), format)
}

/// Whether a character could break a line, drive a terminal, or reorder the text around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the [unprintable](is_unprintable) characters, which any name of a node or file may hold.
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

pub fn shape(sizes: &[usize]) -> String {
    match sizes {
        [] => "scalar".to_owned(),
        _ => sizes.iter().join("x"),
    }
}

/// The cells that say which step a row is about: its number from 1, operators, algorithm and shape.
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
