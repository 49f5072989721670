//! How a caller hands jobs to workers, whoever's threads those are.

use std::{
    cell::UnsafeCell,
    env, hint, mem,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use fewmul_ir::interrupt;

use super::OpenMp;
use crate::runtime::{Subnormals, share};

/// How long a waiting thread keeps its core. This spans the gap between two layers.
const SPIN: Duration = Duration::from_micros(50);
/// How long an idle worker goes on offering its core to others before it sleeps. On a shared
/// machine, the environment can make it shorter.
pub fn linger() -> Duration {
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
pub struct Job<'a> {
    pub task: &'a Task<'a>,
    pub subnormals: Subnormals,
}

impl Job<'_> {
    /// Runs the tasks on this thread, as worker 0.
    pub fn run_alone(self, tasks: usize) {
        self.subnormals.during(|| {
            (0..tasks)
                .take_while(|_| !interrupt::requested())
                .for_each(|index| (self.task)(index, 0))
        })
    }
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

/// What a caller and its workers share.
pub struct Shared {
    state: AtomicU64,
    job: UnsafeCell<Job<'static>>,
    shares: Box<[Share]>,
    sleepers: AtomicUsize,
    /// The threads that have begun to serve, to wake them.
    servers: Mutex<Vec<Thread>>,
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
    /// `count` includes the caller, who is worker 0.
    pub fn new(count: usize) -> Self {
        Self {
            state: AtomicU64::new(0),
            job: UnsafeCell::new(Job { task: &|_, _| (), subnormals: Subnormals::Kept }),
            shares: (0..count).map(|_| Share::default()).collect(),
            sleepers: AtomicUsize::new(0),
            servers: Mutex::default(),
            linger: linger(),
            panicked: AtomicBool::new(false),
            cancelled: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        }
    }

    /// Workers' indices are below this.
    pub fn count(&self) -> usize {
        self.shares.len()
    }

    /// Runs a job on OpenMP's threads, or else on those that [serve](Self::serve).
    ///
    /// # Safety
    /// No other job is running, on this thread or another.
    pub unsafe fn run(&self, tasks: usize, job: Job, openmp: Option<OpenMp>) {
        self.cancelled.store(false, Relaxed);
        for (i, own) in self.shares.iter().enumerate() {
            own.set(share(tasks, self.count(), i));
        }
        if let Some(openmp) = openmp {
            // The runtime may start threads here, which inherit the mode. It is still the caller's.
            openmp.parallel(self.count(), &|worker| self.work(job, worker));
        } else {
            // SAFETY: no job is open. The borrow ends in time, because nothing below unwinds or returns until
            // every worker has left the job.
            unsafe { *self.job.get() = mem::transmute::<Job<'_>, Job<'static>>(job) };
            self.open_and_join(job);
        }
        assert!(!self.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    fn open_and_join(&self, job: Job) {
        self.state.fetch_add(NEXT_JOB | OPEN, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        self.work(job, 0);
        let waiting_since = Instant::now();
        self.state.fetch_and(!OPEN, SeqCst);
        while self.state.load(SeqCst) & JOINED != 0 {
            self.guarded(|| self.cancel_if_interrupted());
            pause(waiting_since);
        }
    }

    fn wake(&self) {
        self.servers.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(Thread::unpark);
    }

    /// Makes every call of [`Self::serve`] return, later ones too.
    pub fn stop(&self) {
        self.stop.store(true, SeqCst);
        self.wake();
    }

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

    /// Joins each job until it is [stopped](Self::stop).
    ///
    /// # Safety
    /// No other thread has the number `worker`, and it is not 0. Tasks find their scratch memory by it.
    pub unsafe fn serve(&self, worker: usize) {
        self.servers.lock().unwrap_or_else(PoisonError::into_inner).push(thread::current());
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
