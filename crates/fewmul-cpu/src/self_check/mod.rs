//! Tries an ISA's kernels against the reference before they are trusted.
//!
//! No one machine can run every ISA, so the tests that a release has passed need not have covered
//! this one. The check takes a few milliseconds, once in a process.

mod cases;

use std::{io::Write, sync::OnceLock};

use fewmul_compiler::Failure;
use fewmul_ir::interrupt;

use self::cases::{worst_error, worst_gradient_error, worst_int8_error, worst_int16_error};
use crate::{IntegerIsa, Isa};

const TOLERANCE: f64 = 1e-4;
const INT16_TOLERANCE: f64 = 2e-3;

/// Whether each ISA that a machine can have has passed, once that is known.
type Outcomes = [OnceLock<bool>; 3];
/// Gives the largest error at an ISA.
type Check = fn(Isa) -> Result<f64, Failure>;

impl Isa {
    /// The fastest ISA that is no faster than this one and whose kernels give right answers here.
    /// Each ISA that fails is reported on standard error.
    pub fn checked(self) -> Self {
        static SOUND: Outcomes = [const { OnceLock::new() }; 3];
        self.checked_by(&SOUND, worst_error)
    }

    /// As [`Self::checked`], for the kernels that only training needs as well.
    pub fn checked_for_training(self) -> Self {
        static SOUND: Outcomes = [const { OnceLock::new() }; 3];
        self.checked().checked_by(&SOUND, worst_gradient_error)
    }

    /// The largest error of each group of kernels on the check's cases.
    pub fn errors(self) -> [(&'static str, Result<f64, Failure>); 2] {
        [("inference", worst_error(self)), ("training", worst_gradient_error(self))]
    }

    fn checked_by(self, outcomes: &Outcomes, error: Check) -> Self {
        step_down(self, |rank, isa| {
            *outcomes[rank].get_or_init(|| warn_unless(is_sound(isa, error), isa.name()))
        })
    }
}

impl IntegerIsa {
    /// As [`Isa::checked`], for the int8 kernels, which have to give the reference's very bytes. If they fail
    /// with the dot products, they are tried without.
    pub fn checked(self) -> Self {
        static SOUND: [Outcomes; 2] = [const { [const { OnceLock::new() }; 3] }; 2];
        let is_exact = |rank: usize, form: Self| {
            *SOUND[usize::from(form.has_dot_products())][rank].get_or_init(|| {
                let error = interrupt::interruptible(|| false, || form.error());
                warn_unless(error.is_ok_and(|error| error == 0.0), &format!("int8 {}", form.name()))
            })
        };
        let (isas, portable) = fallbacks(self.isa());
        let forms = isas
            .flat_map(|(rank, isa)| isa.integer_forms().into_iter().map(move |form| (rank, form)));
        let mut allowed =
            forms.filter(|(_, form)| self.has_dot_products() || !form.has_dot_products());
        allowed
            .find(|&(rank, form)| is_exact(rank, form))
            .map_or(portable.integer_forms()[0], |(_, form)| form)
    }

    /// The largest error of the int8 kernels on the check's cases.
    pub fn error(self) -> Result<f64, Failure> {
        worst_int8_error(self)
    }

    /// This form or the one without dot products, whichever is the first whose int16 kernels give right answers.
    /// They share the ISA of the fp32 kernels, so there is no other to step down to.
    pub fn checked_for_int16(self) -> Option<Self> {
        static SOUND: [Outcomes; 2] = [const { [const { OnceLock::new() }; 3] }; 2];
        let Some((rank, _)) = fallbacks(self.isa()).0.next() else { return Some(self) };
        [self, self.without_dot_products()].into_iter().find(|form| {
            *SOUND[usize::from(form.has_dot_products())][rank].get_or_init(|| {
                let error = interrupt::interruptible(|| false, || form.int16_error());
                let is_sound = error.is_ok_and(|error| error <= INT16_TOLERANCE);
                warn_unless(is_sound, &format!("int16 {}", form.name()))
            })
        })
    }

    /// The largest error of the int16 kernels on the check's cases.
    pub fn int16_error(self) -> Result<f64, Failure> {
        worst_int16_error(self)
    }
}

fn warn_unless(sound: bool, name: &str) -> bool {
    if !sound {
        // A closed standard error is no reason to fail.
        let _ = writeln!(
            std::io::stderr(),
            "fewmul: warning: the {name} kernels give wrong results on this machine, so slower ones are used"
        );
    }
    sound
}

/// The ISAs from `fastest` down, each with its place in [`Isa::available`], and the portable one
/// separately. That one runs on every machine, so the tests always cover it and it is not checked.
fn fallbacks(fastest: Isa) -> (impl Iterator<Item = (usize, Isa)>, Isa) {
    let mut all = Isa::available();
    let portable = all.pop().expect("the portable ISA is always there");
    (all.into_iter().enumerate().skip_while(move |(_, isa)| isa.name() != fastest.name()), portable)
}

/// The first of the [`fallbacks`] that `is_sound`.
fn step_down(fastest: Isa, is_sound: impl Fn(usize, Isa) -> bool) -> Isa {
    let (mut allowed, portable) = fallbacks(fastest);
    allowed.find(|&(rank, isa)| is_sound(rank, isa)).map_or(portable, |(_, isa)| isa)
}

fn is_sound(isa: Isa, worst_error: Check) -> bool {
    // An interrupt would pass for a fault, and the outcome is kept for good.
    interrupt::interruptible(|| false, || worst_error(isa).is_ok_and(|error| error <= TOLERANCE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_isa_here_passes() {
        for isa in Isa::available() {
            for check in [worst_error, worst_gradient_error] {
                assert!(is_sound(isa, check), "{}: {:?}", isa.name(), check(isa));
            }
            assert_eq!(isa.checked_for_training().name(), isa.name());
            for form in isa.integer_forms() {
                assert_eq!(form.error().unwrap(), 0.0, "{}", form.name());
                assert!((1e-5..1e-3).contains(&form.int16_error().unwrap()), "{}", form.name());
                assert_eq!(form.checked_for_int16().unwrap().name(), form.name());
            }
            assert_eq!(isa.integer_forms()[0].checked().name(), isa.integer_forms()[0].name());
        }
    }

    #[test]
    fn a_wrong_isa_gives_way_to_the_next() {
        let all = Isa::available();
        for wrong in 0..all.len() {
            assert_eq!(step_down(all[0], |rank, _| rank >= wrong).name(), all[wrong].name());
        }
        assert_eq!(step_down(all[0], |_, _| false).name(), "portable");
    }
}
