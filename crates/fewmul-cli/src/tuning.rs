//! Shows how `--tune` goes: a bar on a terminal, and a few plain lines elsewhere.

use std::sync::{Mutex, PoisonError};

use fewmul::Progress;
use indicatif::ProgressBar;

use crate::console;

/// Without a terminal, a line comes at the start and after each of this many parts of the work.
const PARTS: usize = 4;

/// The timing of one segment's candidates.
struct Round {
    bar: ProgressBar,
    parts_reported: Option<usize>,
}

/// The callback for [`fewmul::Options::on_progress`].
pub fn listener() -> impl Fn(Progress) + Send + Sync {
    let current = Mutex::new(None);
    move |Progress { done, total, .. }| {
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        // The end may be reported more than once.
        if current.is_none() && done >= total {
            return;
        }
        let round = current.get_or_insert_with(|| Round {
            bar: console::bar(total).with_message("tuning"),
            parts_reported: None,
        });
        round.bar.set_position(done as u64);
        let parts = Some(done * PARTS / total.max(1));
        if round.bar.is_hidden() && parts > round.parts_reported {
            round.parts_reported = parts;
            console::note(format_args!("tuning: {done} of {total} candidates"));
        }
        if done >= total {
            *current = None;
        }
    }
}
