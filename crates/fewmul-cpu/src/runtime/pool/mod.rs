//! A fork-join pool for jobs that last microseconds.
//!
//! The caller works too. Each worker starts on its own contiguous share of the tasks, so that
//! consecutive layers find their data in the same core's cache, and then helps the others. A job
//! never waits for a worker that has not joined it, so a sleeping or preempted one costs only speed.

mod openmp;

use std::{
    cell::{Cell, UnsafeCell},
    env, hint, mem,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    process,
    sync::{
        Arc, MutexGuard,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use fewmul_compiler::CacheLock;
use fewmul_ir::interrupt;

pub use self::openmp::OpenMp;
use super::{Subnormals, share};

/// How long a waiting thread keeps its core. This spans the gap between two layers.
const SPIN: Duration = Duration::from_micros(50);
/// How long an idle worker goes on offering its core to others before it sleeps. On a shared
/// machine, the environment can make it shorter.
fn linger() -> Duration {
    let setting = env::var("FEWMUL_IDLE_MICROSECONDS").ok().and_then(|text| text.parse().ok());
    Duration::from_micros(setting.unwrap_or(1000))
}

// The state word holds the job's number, whether workers may join it, and how many have.
const NEXT_JOB: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const JOINED: u64 = OPEN - 1;

/// Takes a task's index and the index of the worker that runs it.
type Task<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The tasks of one call, and the floating-point mode that every thread runs them in.
#[derive(Clone, Copy)]
struct Job<'a> {
    task: &'a Task<'a>,
    subnormals: Subnormals,
}

/// The tasks that are left of one worker's share, on a cache line of its own. The first is in the
/// low half of the word, and the end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Share(AtomicU64);

impl Share {
    fn set(&self, tasks: Range<usize>) {
        let end = u32::try_from(tasks.end).expect("no tensor has as many elements");
        self.0.store(u64::from(end) << 32 | tasks.start as u64, Relaxed);
    }

    /// The owner takes from the front and helpers from the back, so both stay with their own data.
    fn take(&self, is_owner: bool) -> Option<usize> {
        let bounds = |word: u64| (word as u32 as usize, (word >> 32) as usize);
        let rest = |word: u64| {
            let (first, end) = bounds(word);
            (first < end).then(|| if is_owner { word + 1 } else { word - (1 << 32) })
        };
        let (first, end) = bounds(self.0.fetch_update(Relaxed, Relaxed, rest).ok()?);
        Some(if is_owner { first } else { end - 1 })
    }
}

struct Shared {
    state: AtomicU64,
    job: UnsafeCell<Job<'static>>,
    shares: Box<[Share]>,
    sleepers: AtomicUsize,
    linger: Duration,
    panicked: AtomicBool,
    /// Whether the caller of the current job has been interrupted.
    cancelled: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `job` is written only while no job is open and no worker has joined one, and is read only
// by those that have joined.
unsafe impl Sync for Shared {}

impl Shared {
    fn work(&self, Job { task, subnormals }: Job, worker: usize) {
        let (before, after) = self.shares.split_at(worker);
        let take_tasks = || {
            for (i, share) in after.iter().chain(before).enumerate() {
                while let Some(index) = share.take(i == 0) {
                    task(index, worker);
                    if worker == 0 {
                        self.cancel_if_interrupted();
                    }
                }
            }
        };
        self.guarded(|| subnormals.during(take_tasks));
    }

    /// Notes a panic for the caller to report, since nothing may unwind while a job is open.
    fn guarded(&self, work: impl FnOnce()) {
        if panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    /// Drops the tasks that are left. Only the calling thread, worker 0, hears of an interrupt.
    fn cancel_if_interrupted(&self) {
        if interrupt::requested() {
            self.shares.iter().for_each(|share| share.set(0..0));
            self.cancelled.store(true, Relaxed);
        }
    }

    fn serve(&self, worker: usize) {
        let mut served = 0;
        let mut idle_since = Instant::now();
        while !self.stop.load(SeqCst) {
            let state = self.state.load(SeqCst);
            if state & OPEN != 0 && state / NEXT_JOB != served {
                if self.state.compare_exchange(state, state + 1, SeqCst, Relaxed).is_ok() {
                    // SAFETY: we have joined the open job, whose caller waits until we leave it.
                    let job = unsafe { *self.job.get() };
                    // A long task polls for an interrupt, and hears of the caller's this way.
                    let is_cancelled = || self.cancelled.load(Relaxed);
                    interrupt::interruptible(is_cancelled, || self.work(job, worker));
                    self.state.fetch_sub(1, SeqCst);
                    (served, idle_since) = (state / NEXT_JOB, Instant::now());
                }
            } else if idle_since.elapsed() < self.linger {
                pause(idle_since);
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                if self.state.load(SeqCst) == state {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle_since = Instant::now();
            }
        }
    }
}

fn pause(waiting_since: Instant) {
    if waiting_since.elapsed() < SPIN { hint::spin_loop() } else { thread::yield_now() }
}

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
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: UnsafeCell::new(Job { task: &|_, _| (), subnormals: Subnormals::Kept }),
            shares: (0..count).map(|_| Share::default()).collect(),
            sleepers: AtomicUsize::new(0),
            linger: linger(),
            panicked: AtomicBool::new(false),
            cancelled: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        // If the system refuses a thread, the others take over its share.
        let spawn = |worker| {
            let shared = Arc::clone(&shared);
            let builder = thread::Builder::new().name(format!("fewmul-{worker}"));
            builder.spawn(move || shared.serve(worker)).ok()
        };
        let threads = (1..if openmp.is_some() { 1 } else { count }).map_while(spawn).collect();
        Self { threads, openmp, shared, process: process::id() }
    }

    fn wake(&self) {
        self.threads.iter().for_each(|handle| handle.thread().unpark());
    }

    fn run(&self, tasks: usize, job: Job) {
        let shared = &*self.shared;
        shared.cancelled.store(false, Relaxed);
        for (i, own) in shared.shares.iter().enumerate() {
            own.set(share(tasks, shared.shares.len(), i));
        }
        match self.openmp {
            // The runtime may start threads here, which inherit the mode. It is still the caller's.
            Some(openmp) => {
                openmp.parallel(shared.shares.len(), &|worker| shared.work(job, worker))
            }
            None => self.run_on_own_threads(job),
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    fn run_on_own_threads(&self, job: Job) {
        let shared = &*self.shared;
        // SAFETY: no job is open, since a `Team` is neither shared nor re-entered. The borrow ends
        // in time, because nothing below unwinds or returns until every worker has left the job.
        unsafe { *shared.job.get() = mem::transmute::<Job<'_>, Job<'static>>(job) };
        shared.state.fetch_add(NEXT_JOB | OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        shared.work(job, 0);
        let waiting_since = Instant::now();
        shared.state.fetch_and(!OPEN, SeqCst);
        while shared.state.load(SeqCst) & JOINED != 0 {
            shared.guarded(|| shared.cancel_if_interrupted());
            pause(waiting_since);
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.process != process::id() {
            // Even detaching a thread that this process never had can crash.
            return mem::forget(mem::take(&mut self.threads));
        }
        self.shared.stop.store(true, SeqCst);
        self.wake();
        for handle in self.threads.drain(..) {
            // Tasks' panics are caught and reported by `run`, so there is no error to pass on.
            let _ = handle.join();
        }
    }
}

/// Threads that serve one caller at a time.
pub struct Pool {
    /// The worker threads, which start with the first job.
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
        let mut workers = self.workers.try_lock();
        if let Some(slot) = workers.as_deref_mut()
            && slot.as_ref().is_none_or(|workers| workers.process != process::id())
        {
            *slot = Some(Workers::spawn(self.threads, self.openmp));
        }
        Team { workers, subnormals: Cell::new(Subnormals::Flushed) }
    }
}

/// The calling thread and the workers that it holds.
pub struct Team<'a> {
    workers: Option<MutexGuard<'a, Option<Workers>>>,
    /// The cell also makes a team `!Sync`: no other thread, and no task, can start a job while one is open.
    subnormals: Cell<Subnormals>,
}

impl Team<'_> {
    /// The calling thread alone, for a job within a task and in that task's mode.
    pub fn alone() -> Self {
        Self { workers: None, subnormals: Cell::new(Subnormals::current()) }
    }

    /// Sets the mode of later jobs. A pool's team starts out flushing.
    pub fn set_subnormals(&self, subnormals: Subnormals) {
        self.subnormals.set(subnormals);
    }

    /// Calls `task(index, worker)` for every index below `tasks`. Calls that overlap in time have
    /// different workers. Only they run in the team's floating-point mode. An interrupt drops the tasks
    /// that are left, so the caller has to ask for one before it uses their results.
    pub fn run(&self, tasks: usize, task: impl Fn(usize, usize) + Sync) {
        let subnormals = self.subnormals.get();
        match self.workers.as_deref() {
            Some(Some(workers))
                if tasks > 1 && (!workers.threads.is_empty() || workers.openmp.is_some()) =>
            {
                workers.run(tasks, Job { task: &task, subnormals })
            }
            _ => subnormals.during(|| {
                (0..tasks).take_while(|_| !interrupt::requested()).for_each(|index| task(index, 0))
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
