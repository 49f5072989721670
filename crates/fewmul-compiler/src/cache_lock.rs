//! A lock for caches that survives `fork`.
//!
//! A child inherits locks but not the threads that hold them, so an ordinary one may never open.

use std::{
    mem, process,
    sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError},
};

/// A mutex around something that can be made again. A forked child gets a mutex of its own, with the
/// parent's value if no thread was using that, and the default otherwise.
///
/// A panic does not poison it: a cache is whole at every point where one could leave it.
pub struct CacheLock<T: Default> {
    value: Mutex<T>,
    process: u32,
    in_child: OnceLock<Box<Self>>,
}

impl<T: Default> Default for CacheLock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Default> CacheLock<T> {
    fn new(value: T) -> Self {
        Self { value: Mutex::new(value), process: process::id(), in_child: OnceLock::new() }
    }

    fn own(&self) -> &Mutex<T> {
        if self.process == process::id() {
            return &self.value;
        }
        let inherit = || open(&self.value).map(|mut value| mem::take(&mut *value));
        self.in_child.get_or_init(|| Box::new(Self::new(inherit().unwrap_or_default()))).own()
    }

    /// Waits for the lock.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.own().lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the lock if it is free.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        open(self.own())
    }
}

impl<T: Default> Drop for CacheLock<T> {
    fn drop(&mut self) {
        // A value that a parent's thread was changing must not even be dropped.
        if self.process != process::id() && open(&self.value).is_none() {
            mem::forget(mem::take(&mut self.value));
        }
    }
}

fn open<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
