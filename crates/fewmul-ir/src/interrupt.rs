//! Lets a caller stop a long job. The state is the calling thread's, so that no signature has to
//! carry it from the session down to an operator's loop.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use scoped_tls_hkt::scoped_thread_local;

use crate::Fault;

const INTERVAL: Duration = Duration::from_millis(10);

/// The caller's `should_stop`.
type Callback<'a> = &'a dyn Fn() -> bool;

#[derive(Clone, Copy)]
struct Watch<'a> {
    should_stop: Callback<'a>,
    /// `None` once the job is to stop.
    next_poll: &'a Cell<Option<Instant>>,
}

scoped_thread_local!(static WATCH: for<'a> Watch<'a>);

/// Runs `work`. While it loads or runs a model on this thread, `should_stop` is called on this
/// thread about every 10 ms. Once that returns true, the job ends with an error.
pub fn interruptible<T>(should_stop: impl FnMut() -> bool, work: impl FnOnce() -> T) -> T {
    let should_stop = RefCell::new(should_stop);
    // It may run a model itself, and is not called again from there.
    let should_stop = &|| should_stop.try_borrow_mut().is_ok_and(|mut callback| callback());
    let next_poll = &Cell::new(Some(Instant::now() + INTERVAL));
    WATCH.set(Watch { should_stop, next_poll }, work)
}

/// Runs `work`, during which this thread's `should_stop` is called through `wrapper`. That lets a
/// kernel put back the thread's own state before the caller's code runs.
pub fn with_wrapped_callback<T>(wrapper: impl Fn(Callback) -> bool, work: impl FnOnce() -> T) -> T {
    if !WATCH.is_set() {
        return work();
    }
    WATCH.with(|Watch { should_stop, next_poll }| {
        WATCH.set(Watch { should_stop: &|| wrapper(should_stop), next_poll }, work)
    })
}

/// Whether this thread's job should stop. Once true, it stays so.
pub fn requested() -> bool {
    let poll = |Watch { should_stop, next_poll }: Watch| {
        if next_poll.get().is_some_and(|due| Instant::now() >= due) {
            next_poll.set((!should_stop()).then(|| Instant::now() + INTERVAL));
        }
        next_poll.get().is_none()
    };
    WATCH.is_set() && WATCH.with(poll)
}

/// Fails if this thread's job should stop.
pub(crate) fn check() -> Result<(), Fault> {
    if requested() { Err(Fault::Interrupted) } else { Ok(()) }
}

/// Spaces out the checks of a loop whose steps may be far cheaper than reading the clock.
#[derive(Default)]
pub(crate) struct Throttle(usize);

impl Throttle {
    /// Counts scalar `operations`, and calls [`check`] after every few thousand.
    #[inline]
    pub fn count(&mut self, operations: usize) -> Result<(), Fault> {
        self.0 += operations;
        if self.0 >= 1 << 14 {
            check()?;
            self.0 = 0;
        }
        Ok(())
    }
}

/// `items`, cut short by an interrupt. Whatever is made of them needs a [`check`] before it is used,
/// which [`crate::reference::compute`] makes for every operator.
pub(crate) fn until_stopped<I: Iterator>(items: I) -> impl Iterator<Item = I::Item> {
    let mut throttle = Throttle::default();
    items.take_while(move |_| throttle.count(1).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait_for_request() {
        while !requested() {
            std::thread::sleep(INTERVAL);
        }
    }

    #[test]
    fn a_closure_may_borrow_and_is_not_called_once_it_has_stopped_the_job() {
        let mut calls = 0;
        let third_call = || {
            calls += 1;
            calls == 3
        };
        interruptible(third_call, || (0..2).for_each(|_| wait_for_request()));
        assert_eq!(calls, 3);
        assert!(!requested());
    }

    #[test]
    fn a_function_pointer_and_an_explicit_result_type_are_accepted() {
        let always: fn() -> bool = || true;
        let work = || {
            wait_for_request();
            check()
        };
        assert_eq!(interruptible::<Result<(), Fault>>(always, work), Err(Fault::Interrupted));
    }

    #[test]
    fn the_callback_may_poll_too() {
        let work = || {
            wait_for_request();
            assert_eq!(check(), Err(Fault::Interrupted));
        };
        interruptible(|| !requested(), work);
    }
}
