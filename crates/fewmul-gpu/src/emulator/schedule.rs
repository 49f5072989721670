//! Runs a launch: blocks, the waves between two barriers, and a wave's lanes, each in a random order.

use std::{mem, slice};

use corosensei::{Coroutine, CoroutineResult, stack::DefaultStack};
use fastrand::Rng;

use super::{
    Counts,
    block::Block,
    calls::{BLOCK, Pause, YIELDER},
    instructions::Instruction,
    shared::{Checked, Shared},
};
use crate::{
    Target,
    driver::{Address, Launch},
};

/// One thread of a kernel, given its struct of arguments.
pub type Entry = unsafe extern "C" fn(*const Address);

const STACK_BYTES: usize = 256 << 10;

/// Keeps the threads' stacks from one launch to the next.
#[derive(Default)]
pub struct Scheduler {
    stacks: Vec<DefaultStack>,
}

/// The threads of a block. They give their stacks back however it ends.
struct Threads<'a> {
    coroutines: Vec<Coroutine<(), Pause, ()>>,
    stacks: &'a mut Vec<DefaultStack>,
    target: &'a Target,
}

impl Drop for Threads<'_> {
    fn drop(&mut self) {
        for mut coroutine in self.coroutines.drain(..) {
            // SAFETY: no destructor that soundness needs is skipped. A paused thread's stack has only
            // the kernel's frames and those of `calls`, which ends its borrow of the block before it
            // pauses.
            unsafe { coroutine.force_reset() };
            self.stacks.push(coroutine.into_stack());
        }
    }
}

impl Scheduler {
    /// # Safety
    /// The launch's module stays loaded, and nothing else touches its arguments, which are allocated.
    pub unsafe fn run(
        &mut self,
        launch: &Launch,
        target: &Target,
        seed: u64,
        is_counting: bool,
    ) -> Checked<Counts> {
        let Launch { blocks, threads, .. } = *launch;
        if !threads.is_multiple_of(target.wave) || threads > 1024 || blocks == 0 {
            return Err(format!("{blocks} blocks of {threads} threads are no launch"));
        }
        while self.stacks.len() < threads {
            self.stacks.push(DefaultStack::new(STACK_BYTES).map_err(|cause| cause.to_string())?);
        }
        let mut block = Block::default();
        block.arguments = launch.arguments.to_vec();
        block.shared = Shared::new(launch.shared_bytes, if is_counting { threads } else { 0 });
        BLOCK.set(block);

        // SAFETY: `Emulator::load` has made the number from an `Entry`, whose module the caller keeps loaded.
        let entry = unsafe { mem::transmute::<usize, Entry>(launch.handle.function) };
        let addresses = Vec::from_iter(launch.arguments.iter().map(|argument| argument.address));
        let (arguments, mut random) = (addresses.as_ptr(), Rng::with_seed(seed));
        for index in shuffled(launch.blocks, &mut random) {
            BLOCK.with_borrow_mut(|block| block.begin(index, threads));
            let start = |stack| {
                Coroutine::with_stack(stack, move |yielder, ()| {
                    YIELDER.set(yielder);
                    // SAFETY: `addresses` outlives the threads, and `emulator.h` has the block check
                    // every access.
                    unsafe { entry(arguments) }
                })
            };
            let coroutines = self.stacks.drain(..threads).map(start).collect();
            let mut threads = Threads { coroutines, stacks: &mut self.stacks, target };
            threads.run(&mut random).map_err(|fault| format!("block {index}: {fault}"))?;
        }
        Ok(Counts { launches: 1, ..BLOCK.take().counts })
    }
}

fn shuffled(count: usize, random: &mut Rng) -> Vec<usize> {
    let mut order = Vec::from_iter(0..count);
    random.shuffle(&mut order);
    order
}

impl Threads<'_> {
    fn run(&mut self, random: &mut Rng) -> Checked<()> {
        let (threads, wave) = (self.coroutines.len(), self.target.wave);
        loop {
            let (lanes, mut waiting) = (shuffled(wave, random), 0);
            for index in shuffled(threads / wave, random) {
                waiting += self.run_wave(index * wave, &lanes)?;
            }
            BLOCK.with_borrow_mut(|block| {
                block.counts.bank_conflicts += block.shared.next_interval(wave)
            });
            match waiting {
                0 => return Ok(()),
                _ if waiting < threads => {
                    return Err(format!("only {waiting} threads reach a barrier"));
                }
                _ => {}
            }
        }
    }

    /// Runs a wave until each lane has ended or is at a barrier, and counts the latter.
    fn run_wave(&mut self, first: usize, lanes: &[usize]) -> Checked<usize> {
        let mut operands = vec![std::ptr::null_mut(); lanes.len()];
        loop {
            let (mut waiting, mut agreeing, mut common) = (0, 0, None);
            for &lane in lanes {
                BLOCK.with_borrow_mut(|block| block.thread = first + lane);
                match self.coroutines[first + lane].resume(()) {
                    CoroutineResult::Return(()) => {}
                    CoroutineResult::Yield(Pause::Barrier) => waiting += 1,
                    CoroutineResult::Yield(Pause::Together(which, registers)) => {
                        agreeing += usize::from(*common.get_or_insert(which) == which);
                        operands[lane] = registers;
                    }
                    CoroutineResult::Yield(Pause::Fault(fault)) => {
                        return Err(format!("thread {} {fault}", first + lane));
                    }
                }
            }
            let Some((number, parameter)) = common else { return Ok(waiting) };
            let instruction = Instruction::from_repr(number).ok_or("an instruction is unknown")?;
            if agreeing < lanes.len() {
                return Err(format!("only {agreeing} lanes of a wave reach {instruction:?}"));
            }
            // SAFETY: `emulator.h` passes an array of that many registers, on the stack of the lane's
            // own thread. Every lane is paused at this instruction, so the arrays are alive and apart.
            let as_slice = |&at| unsafe { slice::from_raw_parts_mut(at, instruction.registers()) };
            let mut registers = Vec::from_iter(operands.iter().map(as_slice));
            instruction.execute(parameter, &mut registers, self.target)?;
            if instruction == Instruction::PermuteQuad {
                BLOCK.with_borrow_mut(|block| block.counts.lane_bytes += 4 * lanes.len() as u64);
            }
        }
    }
}
