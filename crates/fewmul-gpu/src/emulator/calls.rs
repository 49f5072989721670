//! The functions that a kernel calls. `Calls` in `kernels/platform/emulator.h` lists the same ones.

use std::{
    cell::{Cell, RefCell},
    ffi::{c_int, c_void},
    ptr,
};

use corosensei::Yielder;
use fewmul_ir::f16;

use super::{
    block::{Block, Chunk},
    shared::{Checked, Site},
};

/// Why a thread hands control back.
pub enum Pause {
    Barrier,
    /// It is at an instruction of the whole wave, with a parameter, and its operands lie at the pointer.
    Together((c_int, c_int), *mut u32),
    /// It is never resumed.
    Fault(String),
}

thread_local! {
    pub static BLOCK: RefCell<Block> = RefCell::default();
    /// The yielder of the coroutine that is running.
    pub static YIELDER: Cell<*const Yielder<(), Pause>> = const { Cell::new(ptr::null()) };
}

fn pause(reason: Pause) {
    let yielder = YIELDER.get();
    // SAFETY: the pointer is to the running coroutine's yielder. Kernels run only in coroutines, and
    // `Scheduler::run` sets it when one starts, as the next line does when one goes on.
    unsafe { (*yielder).suspend(reason) };
    YIELDER.set(yielder);
}

fn checked<T>(action: impl FnOnce(&mut Block) -> Checked<T>) -> T {
    BLOCK.with_borrow_mut(action).unwrap_or_else(|fault| {
        pause(Pause::Fault(fault));
        unreachable!("a thread with a fault is not resumed")
    })
}

#[repr(C)]
pub struct Calls {
    thread_index: extern "C" fn() -> c_int,
    block_index: extern "C" fn() -> i64,
    global: extern "C" fn(usize, i64, c_int, bool) -> *mut c_void,
    reload: extern "C" fn(usize, i64) -> *const f32,
    shared: extern "C" fn(c_int, c_int, bool, c_int) -> *mut c_void,
    copy_async: extern "C" fn(c_int, usize, i64, bool, c_int),
    commit_copies: extern "C" fn(),
    await_copies: extern "C" fn(c_int),
    barrier: extern "C" fn(),
    together: extern "C" fn(c_int, c_int, *mut u32),
    widen: extern "C" fn(u32, &mut [f32; 2]),
    narrow: extern "C" fn(f32, f32) -> u32,
    fma_halves: extern "C" fn(u32, u32, u32) -> u32,
}

pub static CALLS: Calls = Calls {
    thread_index,
    block_index,
    global,
    reload,
    shared,
    copy_async,
    commit_copies,
    await_copies,
    barrier,
    together,
    widen,
    narrow,
    fma_halves,
};

extern "C" fn thread_index() -> c_int {
    BLOCK.with_borrow(|block| block.thread as c_int)
}

extern "C" fn block_index() -> i64 {
    BLOCK.with_borrow(|block| block.index as i64)
}

extern "C" fn global(buffer: usize, offset: i64, bytes: c_int, writes: bool) -> *mut c_void {
    let address = checked(|block| block.global(buffer as u64, offset, bytes as usize, writes));
    ptr::with_exposed_provenance_mut(address as usize)
}

extern "C" fn reload(buffer: usize, offset: i64) -> *const f32 {
    ptr::with_exposed_provenance(checked(|block| block.reload(buffer as u64, offset)) as usize)
}

extern "C" fn shared(offset: c_int, bytes: c_int, writes: bool, line: c_int) -> *mut c_void {
    let site = Site { line, bytes: bytes as usize, writes };
    checked(|block| block.shared(offset as u32, site).map(|words| words.as_mut_ptr().cast()))
}

extern "C" fn copy_async(offset: c_int, buffer: usize, from: i64, is_there: bool, line: c_int) {
    checked(|block| {
        let read = || block.global(buffer as u64, from, size_of::<Chunk>(), false);
        let source = is_there.then(read).transpose()?;
        // SAFETY: `global` has checked that the chunk is aligned and inside an argument, which the
        // caller of `Scheduler::run` keeps allocated.
        let chunk = source.map(|at| unsafe { *ptr::with_exposed_provenance::<Chunk>(at as usize) });
        block.start_copy(offset as u32, chunk.unwrap_or_default(), line)
    });
}

extern "C" fn commit_copies() {
    BLOCK.with_borrow_mut(Block::commit_copies);
}

extern "C" fn await_copies(left: c_int) {
    checked(|block| block.await_copies(left as usize));
}

extern "C" fn barrier() {
    pause(Pause::Barrier);
}

extern "C" fn together(instruction: c_int, parameter: c_int, registers: *mut u32) {
    pause(Pause::Together((instruction, parameter), registers));
}

extern "C" fn widen(pair: u32, values: &mut [f32; 2]) {
    *values = [pair, pair >> 16].map(|bits| f16::from_bits(bits as u16).to_f32());
}

extern "C" fn narrow(low: f32, high: f32) -> u32 {
    let [low, high] = [low, high].map(|value| u32::from(f16::from_f32(value).to_bits()));
    high << 16 | low
}

extern "C" fn fma_halves(a: u32, b: u32, c: u32) -> u32 {
    let [low, high] = [0, 16].map(|shift| {
        let [a, b, c] = [a, b, c].map(|pair| f16::from_bits((pair >> shift) as u16).to_f32());
        // The product of two halves is exact in fp32.
        a * b + c
    });
    narrow(low, high)
}
