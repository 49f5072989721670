//! Results go to standard output, and all else to standard error.
//!
//! `println!` and `eprintln!` are not used, because they panic on a closed pipe.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::error::{Error, Result};

/// Writes a line of results.
pub fn print(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(Error::Stdout)
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).map_err(|cause| Error::Stdout(cause.into()))?)
}

/// Writes a line to standard error. If that fails, there is nowhere left to say so.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn report(error: &Error) {
    note(format_args!("error: {error}"));
}

/// A bar that shows only on a terminal, and goes away when it is dropped.
pub fn bar(length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {eta} left  {wide_msg}");
    let bar = ProgressBar::new(length as u64).with_style(style.expect("the template is valid"));
    bar.with_finish(ProgressFinish::AndClear)
}

/// A bar on a terminal, and a plain line for each item elsewhere. One item alone shows nothing.
pub struct Progress {
    bar: ProgressBar,
    plain_lines: bool,
}

impl Progress {
    pub fn new(items: usize) -> Self {
        let bar = if items > 1 { bar(items) } else { ProgressBar::hidden() };
        Self { bar, plain_lines: items > 1 && !io::stderr().is_terminal() }
    }

    /// Counts an item as done.
    pub fn advance(&self, item: impl Display) {
        self.bar.set_message(item.to_string());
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
