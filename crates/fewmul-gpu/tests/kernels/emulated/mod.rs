//! The tests that need the emulator itself, whatever device has been chosen for the others.

#[cfg(unix)]
mod fork;
mod planning;
mod targets;
mod warm_runs;
mod watched;
