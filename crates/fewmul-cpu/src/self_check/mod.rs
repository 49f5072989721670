//! Tries a vector level's kernels against the reference before they are trusted.
//!
//! No one machine can run every level, so the tests that a release has passed need not have covered
//! this one. The check takes a few milliseconds, once in a process.

mod cases;

use std::{io::Write, sync::OnceLock};

use fewmul_compiler::Failure;
use fewmul_ir::interrupt;

use self::cases::{worst_error, worst_gradient_error};
use crate::Level;

const TOLERANCE: f64 = 1e-4;

/// One for each level that a machine can have.
type Verdicts = [OnceLock<bool>; 3];
/// Gives the largest error at a level.
type Check = fn(Level) -> Result<f64, Failure>;

impl Level {
    /// The fastest level that is no faster than this one and whose kernels give right answers here.
    /// Each level that fails is reported on standard error.
    pub fn checked(self) -> Self {
        static SOUND: Verdicts = [const { OnceLock::new() }; 3];
        self.checked_by(&SOUND, worst_error)
    }

    /// As [`Self::checked`], for the kernels that only training needs as well.
    pub fn checked_for_training(self) -> Self {
        static SOUND: Verdicts = [const { OnceLock::new() }; 3];
        self.checked().checked_by(&SOUND, worst_gradient_error)
    }

    /// The largest error of each group of kernels on the check's cases.
    pub fn errors(self) -> [(&'static str, Result<f64, Failure>); 2] {
        [("inference", worst_error(self)), ("training", worst_gradient_error(self))]
    }

    fn checked_by(self, verdicts: &Verdicts, error: Check) -> Self {
        step_down(self, |rank, level| {
            *verdicts[rank].get_or_init(|| warn_unless(is_sound(level, error), level))
        })
    }
}

fn warn_unless(sound: bool, level: Level) -> bool {
    if !sound {
        let name = level.name();
        // A closed standard error is no reason to fail.
        let _ = writeln!(
            std::io::stderr(),
            "fewmul: warning: the {name} kernels give wrong results on this machine, so slower ones are used"
        );
    }
    sound
}

/// `is_sound` also gets the level's place in [`Level::available`]. The last level runs on every
/// machine, so the tests always cover it and it is not checked.
fn step_down(fastest: Level, is_sound: impl Fn(usize, Level) -> bool) -> Level {
    let mut levels = Level::available();
    let portable = levels.pop().expect("the portable level is always there");
    let mut allowed =
        levels.into_iter().enumerate().skip_while(|(_, level)| level.name() != fastest.name());
    allowed.find(|&(rank, level)| is_sound(rank, level)).map_or(portable, |(_, level)| level)
}

fn is_sound(level: Level, worst_error: Check) -> bool {
    // An interrupt would pass for a fault, and the verdict is kept for good.
    interrupt::interruptible(|| false, || worst_error(level).is_ok_and(|error| error <= TOLERANCE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_here_passes() {
        for level in Level::available() {
            for check in [worst_error, worst_gradient_error] {
                assert!(is_sound(level, check), "{}: {:?}", level.name(), check(level));
            }
            assert_eq!(level.checked_for_training().name(), level.name());
        }
    }

    #[test]
    fn a_wrong_level_gives_way_to_the_next() {
        let levels = Level::available();
        for wrong in 0..levels.len() {
            assert_eq!(step_down(levels[0], |rank, _| rank >= wrong).name(), levels[wrong].name());
        }
        assert_eq!(step_down(levels[0], |_, _| false).name(), "portable");
    }
}
