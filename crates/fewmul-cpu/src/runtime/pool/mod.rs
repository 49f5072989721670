//! A fork-join pool for jobs that last microseconds.
//!
//! The caller works too. Each worker starts on its own contiguous share of the tasks, so that
//! consecutive layers find their data in the same core's cache, and then helps the others. A job
//! never waits for a worker that has not joined it, so a sleeping or preempted one costs only speed.

mod borrowed;
mod jobs;
mod openmp;

use std::{
    cell::Cell,
    mem, process,
    sync::{Arc, MutexGuard},
    thread::{self, JoinHandle},
};

use fewmul_compiler::CacheLock;

use self::jobs::{Job, Shared};
pub use self::{
    borrowed::{with_borrowed_threads, without_threads},
    openmp::OpenMp,
};
use super::Subnormals;

struct Workers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// If it is there, its threads work in place of ours.
    openmp: Option<OpenMp>,
    /// A forked child inherits this structure, but not the threads.
    process: u32,
}

impl Workers {
    fn spawn(count: usize, openmp: Option<OpenMp>) -> Self {
        let shared = Arc::new(Shared::new(count));
        // If the system refuses a thread, the others take over its share.
        let spawn = |worker| {
            let shared = Arc::clone(&shared);
            let builder = thread::Builder::new().name(format!("fewmul-{worker}"));
            // SAFETY: each thread has another number, from 1 on.
            builder.spawn(move || unsafe { shared.serve(worker) }).ok()
        };
        let threads = (1..if openmp.is_some() { 1 } else { count }).map_while(spawn).collect();
        Self { threads, openmp, shared, process: process::id() }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.process != process::id() {
            // Even detaching a thread that this process never had can crash.
            return mem::forget(mem::take(&mut self.threads));
        }
        self.shared.stop();
        for handle in self.threads.drain(..) {
            // Tasks' panics are caught and reported by `run`, so there is no error to pass on.
            let _ = handle.join();
        }
    }
}

/// Threads that serve one caller at a time.
pub struct Pool {
    /// The worker threads, which start with the first job that has no borrowed ones.
    workers: CacheLock<Option<Workers>>,
    threads: usize,
    openmp: Option<OpenMp>,
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize, openmp: Option<OpenMp>) -> Self {
        assert!(threads > 0, "the caller is a worker too, and needs scratch memory");
        Self { workers: CacheLock::default(), threads, openmp }
    }

    /// Workers' indices are below this.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Takes the workers. If another caller has them, the team is the caller alone: the cores are
    /// busy then, and waiting would gain nothing.
    pub fn team(&self) -> Team<'_> {
        let subnormals = Cell::new(Subnormals::Flushed);
        if borrowed::has_threads() {
            return Team { members: Members::Borrowed { most: self.threads }, subnormals };
        }
        let mut workers = self.workers.try_lock();
        if let Some(slot) = workers.as_deref_mut()
            && slot.as_ref().is_none_or(|workers| workers.process != process::id())
        {
            *slot = Some(Workers::spawn(self.threads, self.openmp));
        }
        Team { members: workers.map_or(Members::None, Members::Own), subnormals }
    }
}

/// Who works beside the calling thread.
enum Members<'a> {
    None,
    Own(MutexGuard<'a, Option<Workers>>),
    /// The threads that the caller has borrowed. There is scratch memory for `most`.
    Borrowed {
        most: usize,
    },
}

/// The calling thread and the workers that it holds.
pub struct Team<'a> {
    members: Members<'a>,
    /// The cell also makes a team `!Sync`: no other thread, and no task, can start a job while one is open.
    subnormals: Cell<Subnormals>,
}

impl Team<'_> {
    /// The calling thread alone, for a job within a task and in that task's mode.
    pub fn alone() -> Self {
        Self { members: Members::None, subnormals: Cell::new(Subnormals::current()) }
    }

    /// Sets the mode of later jobs. A pool's team starts out flushing.
    pub fn set_subnormals(&self, subnormals: Subnormals) {
        self.subnormals.set(subnormals);
    }

    /// Calls `task(index, worker)` for every index below `tasks`. Calls that overlap in time have
    /// different workers. Only they run in the team's floating-point mode. An interrupt drops the tasks
    /// that are left, so the caller has to ask for one before it uses their results.
    pub fn run(&self, tasks: usize, task: impl Fn(usize, usize) + Sync) {
        let job = Job { task: &task, subnormals: self.subnormals.get() };
        match &self.members {
            Members::Own(workers) if tasks > 1 => match &**workers {
                // SAFETY: the team holds the workers' lock, and is neither shared nor re-entered.
                Some(own) if !own.threads.is_empty() || own.openmp.is_some() => unsafe {
                    own.shared.run(tasks, job, own.openmp)
                },
                _ => job.run_alone(tasks),
            },
            &Members::Borrowed { most } if tasks > 1 => borrowed::run(tasks, job, most),
            _ => job.run_alone(tasks),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        hint,
        panic::{self, AssertUnwindSafe},
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use fewmul_ir::interrupt;

    use super::{jobs::linger, *};

    #[test]
    fn every_task_runs_once_whoever_calls() {
        let pool = Pool::new(3, None);
        let caller = || {
            for tasks in (0..200).chain([5000]) {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.team().run(tasks, |index, worker| {
                    assert!(worker < 3);
                    runs[index].fetch_add(1, Relaxed);
                });
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| {
            [scope.spawn(caller), scope.spawn(caller)].map(|t| t.join().unwrap())
        });
    }

    #[test]
    fn sleeping_workers_wake_up() {
        let pool = Pool::new(2, None);
        drop(pool.team());
        thread::sleep(20 * linger());
        let both = std::sync::Barrier::new(2);
        let workers = AtomicUsize::new(0);
        pool.team().run(2, |_, worker| {
            both.wait();
            workers.fetch_or(1 << worker, Relaxed);
        });
        assert_eq!(workers.load(Relaxed), 0b11);
    }

    /// Lends threads as another library would.
    fn lend(count: usize, work: &(dyn Fn() + Sync)) {
        thread::scope(|scope| (0..count).for_each(|_| _ = scope.spawn(work)));
    }

    #[test]
    fn borrowed_threads_all_work_even_after_sleeping_and_none_of_ours_starts() {
        let (pool, all) = (Pool::new(3, None), std::sync::Barrier::new(3));
        let workers = with_borrowed_threads(3, lend, || {
            thread::sleep(20 * linger());
            let workers = AtomicUsize::new(0);
            pool.team().run(3, |_, worker| {
                all.wait();
                workers.fetch_or(1 << worker, Relaxed);
            });
            workers.into_inner()
        });
        assert_eq!(workers, 0b111);
        without_threads(|| pool.team().run(3, |_, worker| assert_eq!(worker, 0)));
        assert!(pool.workers.lock().is_none());
    }

    #[test]
    fn callers_that_overlap_each_have_the_threads_that_they_have_borrowed() {
        let (pool, all) = (Pool::new(2, None), std::sync::Barrier::new(4));
        lend(2, &|| with_borrowed_threads(2, lend, || pool.team().run(2, |_, _| _ = all.wait())));
    }

    #[test]
    fn a_lender_may_have_fewer_threads_or_more_and_gets_them_back_after_a_panic() {
        let pool = Pool::new(3, None);
        for lent in [0, 1, 2, 5] {
            let (count, lend) =
                (AtomicUsize::new(0), |_, work: &(dyn Fn() + Sync)| lend(lent, work));
            let task = |_, worker| {
                assert!(worker < 3);
                count.fetch_add(1, Relaxed);
            };
            with_borrowed_threads(3, lend, || pool.team().run(500, task));
            assert_eq!(count.load(Relaxed), 500);
            let faulty = || {
                with_borrowed_threads(3, lend, || {
                    pool.team().run(8, |index, _| assert_ne!(index, 7))
                })
            };
            assert!(panic::catch_unwind(AssertUnwindSafe(faulty)).is_err());
        }
    }

    /// Whether this thread's arithmetic loses a subnormal.
    fn flushes() -> bool {
        (hint::black_box(1e-40f32) * hint::black_box(2.0)).to_bits() == 0
    }

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn each_job_has_its_own_mode_whatever_the_threads_had() {
        use Subnormals::{Flushed, Kept};
        for (callers, jobs) in [(Kept, Flushed), (Flushed, Kept)] {
            callers.during(|| {
                let (pool, both) = (Pool::new(2, None), std::sync::Barrier::new(2));
                let team = pool.team();
                team.set_subnormals(jobs);
                team.run(2, |_, _| {
                    both.wait();
                    Team::alone().run(1, |_, _| assert_eq!(flushes(), jobs == Flushed));
                });
                assert_eq!(flushes(), callers == Flushed);
            });
        }
    }

    #[test]
    fn an_interrupt_is_polled_in_the_callers_mode_and_ends_every_workers_task() {
        let (pool, both) = (Pool::new(2, None), std::sync::Barrier::new(2));
        for endless in [[true, true], [false, true]] {
            let mut modes = Vec::new();
            let should_stop = || {
                modes.push(flushes());
                true
            };
            let task = |_, worker: usize| {
                both.wait();
                while endless[worker] && !interrupt::requested() {
                    thread::yield_now();
                }
            };
            interrupt::interruptible(should_stop, || pool.team().run(2, task));
            assert_eq!(modes, [false]);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(2, None);
        let faulty = || pool.team().run(8, |index, _| assert_ne!(index, 7));
        assert!(panic::catch_unwind(AssertUnwindSafe(faulty)).is_err());
        let count = AtomicUsize::new(0);
        pool.team().run(8, |_, _| _ = count.fetch_add(1, Relaxed));
        assert_eq!(count.load(Relaxed), 8);
    }
}
