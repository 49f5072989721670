//! The floating-point mode that kernels run in.

use std::marker::PhantomData;

/// Treats subnormal numbers as zero on this thread until it is dropped.
///
/// Trained weights often hold some, and many processors take a hundred cycles over each.
pub struct FlushSubnormals {
    saved: u64,
    _this_thread: PhantomData<*const ()>,
}

impl FlushSubnormals {
    pub fn new() -> Self {
        let saved = mode::get();
        mode::set(saved | mode::FLUSH);
        Self { saved, _this_thread: PhantomData }
    }
}

impl Drop for FlushSubnormals {
    fn drop(&mut self) {
        mode::set(self.saved);
    }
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
