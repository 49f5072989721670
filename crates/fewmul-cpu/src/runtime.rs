//! The threads and the working memory of a session.

use std::sync::{Arc, Weak};

use fewmul_compiler::{CacheLock, Failure};

use crate::{
    Level,
    buffer::Buffer,
    kernels::{Frame, Memory},
    pool::{Pool, Team},
};

/// What all the programs of a session share.
pub struct Runtime {
    pub level: Level,
    pub pool: Pool,
    /// One for each run that has overlapped with others, as large as the largest plan that used it.
    arenas: CacheLock<Vec<Buffer>>,
    /// The length of arena that each living program needs.
    claims: CacheLock<Vec<Weak<usize>>>,
}

impl Runtime {
    pub fn new(level: Level, pool: Pool) -> Self {
        Self { level, pool, arenas: CacheLock::default(), claims: CacheLock::default() }
    }

    /// What a program's kernels run with.
    pub fn frame<'a>(&self, team: &'a Team, memory: Memory<'a>) -> Frame<'a> {
        Frame { level: self.level, team, threads: self.pool.threads(), memory, strip: None }
    }

    /// Notes that a program needs an arena of `len`, for as long as it keeps the result.
    pub fn claim(&self, len: usize) -> Arc<usize> {
        let (claim, mut claims) = (Arc::new(len), self.claims.lock());
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        claim
    }

    /// The bytes of an arena that suits every living program. Larger ones are given back.
    pub fn arena_bytes(&self) -> usize {
        let claims = self.claims.lock();
        let len = claims.iter().filter_map(Weak::upgrade).map(|claim| *claim).max().unwrap_or(0);
        self.arenas.lock().retain(|arena| arena.len() <= len);
        len.saturating_mul(size_of::<f32>())
    }

    /// An arena of at least `len` floats, with arbitrary contents.
    pub fn take_arena(&self, len: usize) -> Result<Buffer, Failure> {
        let spare = self.arenas.lock().pop().filter(|arena| arena.len() >= len);
        spare.map_or_else(|| Buffer::for_reuse(len), Ok)
    }

    /// Keeps an arena for a later run.
    pub fn return_arena(&self, arena: Buffer) {
        self.arenas.lock().push(arena);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_claims_of_dead_programs_do_not_pile_up() {
        let runtime = Runtime::new(Level::portable(), Pool::new(1, None));
        let _living = runtime.claim(5);
        (0..100).for_each(|len| drop(runtime.claim(len)));
        assert_eq!(runtime.claims.lock().len(), 2);
        assert_eq!(runtime.arena_bytes(), 5 * size_of::<f32>());
    }
}
