//! A least-recently-used cache with a default, which a `CacheLock` needs to start afresh after a fork.

use std::{hash::Hash, num::NonZero};

use lru::LruCache;

pub struct Recent<K, V, const CAPACITY: usize>(pub LruCache<K, V>);

impl<K: Hash + Eq, V, const CAPACITY: usize> Default for Recent<K, V, CAPACITY> {
    fn default() -> Self {
        Self(LruCache::sparse(const { NonZero::new(CAPACITY).unwrap() }))
    }
}
