//! Results go to standard output, and all else to standard error. Control characters are escaped,
//! so that no name in a model or of a file can drive the terminal.
//!
//! `println!` and `eprintln!` are not used, because they panic on a closed pipe.

use std::{
    collections::BTreeSet,
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};
use itertools::Itertools;
use serde::Serialize;

use crate::{
    Error, Result,
    text::{is_unprintable, printable},
};

/// The lines that [`note_once`] has written.
static NOTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// The bar of the latest [`Progress`], which [`note_once`] has to write above.
static SHOWN: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Writes lines of results. A name among them has to be [`printable`] already, or it could add a line.
pub fn print(lines: impl Display) -> Result<()> {
    let lines = lines.to_string().split('\n').map(printable).join("\n");
    writeln!(io::stdout(), "{lines}").map_err(Error::Stdout)
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value).map_err(|cause| Error::Stdout(cause.into()))?;
    // JSON has to escape only ASCII's control characters, but may escape any.
    let escape = |character: char| match character != '\n' && is_unprintable(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.to_string(),
    };
    print(json.chars().map(escape).collect::<String>())
}

/// Writes a line to standard error. If that fails, there is nowhere left to say so.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

/// Writes a note unless it was written before, since each of many inputs may give cause for it.
/// It takes the progress bar's lock, so it must not be called within [`Progress::suspend`].
pub fn note_once(line: impl Display) {
    if NOTED.lock().unwrap_or_else(PoisonError::into_inner).insert(line.to_string()) {
        let shown = SHOWN.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let bar = shown.and_then(|bar| bar.upgrade()).unwrap_or_else(ProgressBar::hidden);
        bar.suspend(|| note(format_args!("note: {line}")));
    }
}

/// Notes that flags are ignored, for the reason `why`. Each comes with whether it was given.
pub fn note_ignored(flags: &[(&str, bool)], why: impl Display) {
    for (flag, _) in flags.iter().filter(|(_, is_given)| *is_given) {
        note_once(format_args!("{flag} has no effect {why}"));
    }
}

/// Writes an error to standard error.
pub fn report(error: &Error) {
    for (at, line) in error.lines().iter().enumerate() {
        note(format_args!("{}{line}", if at == 0 { "error: " } else { "" }));
    }
}

/// A bar that shows only on a terminal, and goes away when it is dropped.
pub fn bar(length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {eta} left  {wide_msg}");
    let bar = ProgressBar::new(length as u64).with_style(style.expect("the template is valid"));
    bar.with_finish(ProgressFinish::AndClear)
}

/// Progress through several items: a bar on a terminal, and a line for each item elsewhere.
pub struct Progress {
    bar: ProgressBar,
    plain_lines: bool,
}

impl Progress {
    pub fn new(items: usize) -> Self {
        let bar = if items > 1 { bar(items) } else { ProgressBar::hidden() };
        *SHOWN.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.downgrade());
        Self { bar, plain_lines: items > 1 && !io::stderr().is_terminal() }
    }

    /// Counts an item as done.
    pub fn advance(&self, item: impl Display) {
        self.bar.set_message(printable(&item.to_string()));
        self.bar.inc(1);
        if self.plain_lines {
            let done = self.bar.position();
            note(format_args!("[{done}/{}] {item}", self.bar.length().unwrap_or(0).max(done)));
        }
    }

    /// Takes the bar off the screen while `write` runs.
    pub fn suspend<T>(&self, write: impl FnOnce() -> T) -> T {
        self.bar.suspend(write)
    }
}
