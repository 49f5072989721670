//! The floating-point mode that kernels run in.

use fewmul_ir::interrupt;

/// What arithmetic makes of subnormal numbers. [`crate::underflow`] chooses for each step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subnormals {
    /// They count as zero, as operands and as results. Many processors take a hundred cycles over one.
    Flushed,
    /// Gradual underflow, as IEEE 754 has it.
    Kept,
}

impl Subnormals {
    /// This thread's mode.
    pub fn current() -> Self {
        if mode::get() & mode::FLUSH == 0 { Self::Kept } else { Self::Flushed }
    }

    /// Runs `work` in this mode, and then puts the thread's own back. So does each call of the
    /// interrupt's callback. `work` must start no thread, since that would inherit the mode.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        let own = mode::get();
        let wanted = if self == Self::Flushed { own | mode::FLUSH } else { own & !mode::FLUSH };
        if wanted == own {
            return work();
        }
        let work = || in_mode(wanted, work);
        interrupt::with_wrapped_callback(|callback| in_mode(own, callback), work)
    }
}

/// Runs `work` with `register` in the control register, which is restored after a panic too.
fn in_mode<T>(register: u64, work: impl FnOnce() -> T) -> T {
    struct Restore(u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            mode::set(self.0);
        }
    }
    let _restore = Restore(mode::get());
    mode::set(register);
    work()
}

#[cfg(target_arch = "x86_64")]
mod mode {
    use std::arch::asm;

    /// MXCSR's flush-to-zero and denormals-are-zero bits.
    pub const FLUSH: u64 = 0x8040;

    pub fn get() -> u64 {
        let mut mode = 0u32;
        // SAFETY: this writes the four bytes of `mode` and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack)) };
        mode.into()
    }

    pub fn set(mode: u64) {
        // SAFETY: callers change only the handling of subnormals, on which no address depends.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(mode as u32), options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod mode {
    use std::arch::asm;

    /// FPCR's flush-to-zero bit.
    pub const FLUSH: u64 = 1 << 24;

    pub fn get() -> u64 {
        let mode;
        // SAFETY: reading the register has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack)) };
        mode
    }

    pub fn set(mode: u64) {
        // SAFETY: callers change only the handling of subnormals, on which no address depends.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod mode {
    pub const FLUSH: u64 = 0;

    pub fn get() -> u64 {
        0
    }

    pub fn set(_: u64) {}
}
