//! Shared memory, which finds races whatever the order of the threads, and counts bank conflicts.

use std::{collections::HashMap, ops::Range};

/// Says what a thread has done wrong.
pub type Checked<T> = Result<T, String>;

/// Races are found by cells of this many bytes, which is the narrowest store that kernels make.
const CELL: usize = 8;
const WORD: usize = size_of::<u32>();

/// What the 32 banks give in a cycle.
const LINE: usize = 128;

/// Who touched a cell, and between which two barriers.
#[derive(Clone, Copy, Default)]
struct Touch {
    interval: u32,
    /// `None` if there were several.
    thread: Option<u16>,
}

#[derive(Clone, Copy, Default)]
struct History {
    read: Touch,
    written: Touch,
    is_arriving: bool,
}

/// An instruction of the kernel.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    pub line: i32,
    pub bytes: usize,
    pub writes: bool,
}

#[derive(Default)]
pub struct Shared {
    words: Vec<u32>,
    histories: Vec<History>,
    /// It starts at 1, so 0 means never.
    interval: u32,
    /// Each thread's offsets since the last barrier, if conflicts are counted.
    logs: Vec<Vec<(Site, usize)>>,
}

fn cells_of(offset: u32, site: Site) -> Range<usize> {
    offset as usize / CELL..(offset as usize + site.bytes).div_ceil(CELL)
}

impl Shared {
    pub fn new(bytes: usize, logged_threads: usize) -> Self {
        let (words, histories) = (vec![0; bytes / WORD], vec![History::default(); bytes / CELL]);
        Self { words, histories, interval: 1, logs: vec![Vec::new(); logged_threads] }
    }

    pub fn clear(&mut self) {
        self.histories.fill(History::default());
        self.interval = 1;
    }

    /// Between two barriers, a cell that one thread writes is no other's. Not even the lanes of a
    /// wave may count on moving in step.
    pub fn access(&mut self, thread: usize, offset: u32, site: Site) -> Checked<&mut [u32]> {
        let (own, writes) =
            (Touch { interval: self.interval, thread: Some(thread as u16) }, site.writes);
        let is_foreign =
            |touch: Touch| touch.interval == own.interval && touch.thread != own.thread;
        let verb = if writes { "writes" } else { "reads" };
        let fault = |problem| Err(format!("{verb} shared memory at {offset}, {problem}"));
        if site.bytes < if writes { CELL } else { WORD } || offset as usize & (site.bytes - 1) != 0
        {
            return fault("which is not aligned");
        }
        let Some(histories) = self.histories.get_mut(cells_of(offset, site)) else {
            return fault("which is out of bounds");
        };
        for history in histories {
            if history.is_arriving {
                return fault("where a copy is still under way");
            } else if is_foreign(history.written) || writes && is_foreign(history.read) {
                return fault("in a race with another thread");
            } else if writes {
                history.written = own;
            } else if history.written.interval == 0 {
                return fault("which was never written");
            } else {
                history.read =
                    Touch { thread: own.thread.filter(|_| !is_foreign(history.read)), ..own };
            }
        }
        Ok(&mut self.words[offset as usize / WORD..][..site.bytes / WORD])
    }

    /// Marks whether an asynchronous copy is under way to cells that [`Self::access`] has accepted.
    pub fn set_arriving(&mut self, offset: u32, site: Site, is_arriving: bool) {
        let histories = &mut self.histories[cells_of(offset, site)];
        histories.iter_mut().for_each(|history| history.is_arriving = is_arriving);
    }

    pub fn note(&mut self, thread: usize, offset: u32, site: Site) {
        if let Some(log) = self.logs.get_mut(thread) {
            log.push((site, offset as usize));
        }
    }

    /// Passes a barrier, and gives the conflicts since the last one.
    pub fn next_interval(&mut self, wave: usize) -> u64 {
        self.interval += 1;
        self.logs.chunks_mut(wave).map(conflicts).sum()
    }
}

/// As many lanes as ask for a line's bytes are served in a cycle, unless they want different words from
/// one bank. The nth visits of a wave's lanes to a site are taken to be one instruction.
fn conflicts(lanes: &mut [Vec<(Site, usize)>]) -> u64 {
    let wave = lanes.len();
    let mut cycles: HashMap<(Site, usize), Vec<Vec<usize>>> = HashMap::new();
    for (lane, log) in lanes.iter_mut().enumerate() {
        log.sort_by_key(|(site, _)| *site);
        for visits in log.chunk_by(|a, b| a.0 == b.0) {
            let site = visits[0].0;
            let instructions = cycles.entry((site, phase(lane, wave, site))).or_default();
            instructions.resize(instructions.len().max(visits.len()), Vec::new());
            instructions.iter_mut().zip(visits).for_each(|(offsets, visit)| offsets.push(visit.1));
        }
        log.clear();
    }
    let lost = |mut offsets: Vec<usize>| {
        offsets.sort_unstable();
        offsets.dedup();
        let on_its_banks =
            |own: &usize| offsets.iter().filter(|&other| other % LINE == own % LINE).count() as u64;
        offsets.iter().map(on_its_banks).max().unwrap_or(1) - 1
    };
    cycles.into_values().flatten().map(lost).sum()
}

/// The group that a lane is served in. They are neighbours, except that CDNA reads 16 bytes for lanes
/// 0–3 with 20–23, 4–7 with 16–19, 8–11 with 28–31, and 12–15 with 24–27.
fn phase(lane: usize, wave: usize, site: Site) -> usize {
    match (wave, site.bytes, site.writes) {
        (64, 16, false) => lane / 32 * 4 + ((lane / 4 % 4) ^ (lane / 16 % 2)),
        _ => lane * site.bytes / LINE,
    }
}
