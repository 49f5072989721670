//! Instructions as text: a line each, with `name=value` for the fields that are not 0.

use std::fmt;

use strum::VariantNames;

use super::{
    Engine, Engines, Field, Instruction, Kind, OPCODES, Operation, fields_of,
    translation::translate,
};

/// What is wrong with a line of assembly. Its message shows the word.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}, at '{word:.40}': {problem}")]
#[non_exhaustive]
pub struct AssemblyError {
    /// The line's number, from 1.
    pub line: usize,
    /// The column of the first character at fault, from 1.
    pub column: usize,
    /// What is wrong there.
    pub problem: String,
    word: String,
}

/// An instruction, and where the text has it.
#[derive(Clone, Debug)]
pub struct Line {
    /// The line's number, from 1.
    pub number: usize,
    /// What it says.
    pub instruction: Instruction,
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (position, numbers) = self.operation.numbers();
        f.write_str(OPCODES[position].0)?;
        for (name, set) in [("wait", self.wait), ("signal", self.signal)] {
            if set != Engines::default() {
                let engines = Vec::from_iter(set.iter().map(|engine| Engine::VARIANTS[engine]));
                write!(f, " {name}={}", engines.join(","))?;
            }
        }
        fields_of(position).zip(numbers).try_for_each(|(field, number)| match field.kind {
            Kind::Named(names) => write!(f, " {}={}", field.name, names[number as usize]),
            _ if number == 0 => Ok(()),
            _ => write!(f, " {}={number}", field.name),
        })
    }
}

/// Reads assembly, and translates that of an earlier version. A `;` starts a comment.
pub fn parse(text: &str) -> Result<Vec<Line>, AssemblyError> {
    let mut lines = Vec::new();
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        let mut words = line.split(';').next().unwrap_or_default().split_whitespace();
        let Some(name) = words.next() else { continue };
        let instruction = instruction(name, words).map_err(|(word, problem)| {
            let before = &line[..word.as_ptr().addr() - line.as_ptr().addr()];
            let column = before.chars().count() + 1;
            AssemblyError { line: number, column, problem, word: word.into() }
        })?;
        lines.push(Line { number, instruction });
    }
    translate(lines.iter_mut().map(|line| &mut line.instruction));
    Ok(lines)
}

/// Reads one instruction. An error has the word at fault, and what is wrong with it.
fn instruction<'a>(
    name: &'a str,
    words: impl Iterator<Item = &'a str>,
) -> Result<Instruction, (&'a str, String)> {
    let position =
        one_of(name, &OPCODES.map(|(name, _)| name)).map_err(|problem| (name, problem))?;
    let fields = Vec::from_iter(fields_of(position));
    let keys = Vec::from_iter(fields.iter().map(|field| field.name).chain(["wait", "signal"]));
    let mut values = vec![None; keys.len()];
    for word in words {
        let mut read = || {
            let (key, value) = word.split_once('=').ok_or("expected name=value")?;
            let at = one_of(key, &keys)?;
            let number =
                fields.get(at).map_or_else(|| engines(value), |field| number(field, value))?;
            values[at].replace(number).map_or(Ok(()), |_| Err(format!("{key} is given twice")))
        };
        read().map_err(|problem| (word, problem))?;
    }
    let mut numbers = Vec::from_iter(values.into_iter().map(Option::unwrap_or_default));
    let [signal, wait] = [(); 2].map(|()| Engines(numbers.pop().unwrap_or(0) as u8));
    Ok(Instruction { operation: Operation::from_numbers(position, numbers), wait, signal })
}

fn one_of(name: &str, names: &[&str]) -> Result<usize, String> {
    let unknown = || format!("expected one of {}", names.join(", "));
    names.iter().position(|&own| own == name).ok_or_else(unknown)
}

fn engines(list: &str) -> Result<i64, String> {
    list.split(',').try_fold(0, |set, name| Ok(set | 1 << one_of(name, Engine::VARIANTS)?))
}

fn number(field: &Field, text: &str) -> Result<i64, String> {
    if let Kind::Named(names) = field.kind {
        return one_of(text, names).map(|position| position as i64);
    }
    let (range, hexadecimal) = (field.range(), text.strip_prefix("0x"));
    let number = hexadecimal.map_or_else(|| text.parse(), |digits| i64::from_str_radix(digits, 16));
    let expected = || format!("expected a number from {} to {}", range.start(), range.end());
    number.ok().filter(|number| range.contains(number)).ok_or_else(expected)
}
