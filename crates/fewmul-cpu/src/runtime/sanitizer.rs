//! Shows AddressSanitizer the buffers inside the arena, which it would take for one allocation.
//! Only `scripts/sanitize` builds this.

use fewmul_compiler::{lowering::Storage, view::View};

use super::{Address, Binding, Frame, Kernel, Region};

unsafe extern "C" {
    // They change only the sanitizer's own records.
    safe fn __asan_poison_memory_region(start: *const u8, bytes: usize);
    safe fn __asan_unpoison_memory_region(start: *const u8, bytes: usize);
}

/// Runs `kernel` with nothing of the arena accessible but its views and the scratch memory that it asked
/// for, and with nothing after its packed weights.
pub fn run_guarded(kernel: &dyn Kernel, frame: &Frame) {
    let Some(arena) = frame.memory.arena else { return kernel.run(frame) };
    let scratch = |worker| {
        (Address(arena.start().at(worker * frame.memory.scratch_bytes)), kernel.scratch_bytes())
    };
    let mut allowed: Vec<Region> = (0..frame.threads).map(scratch).collect();
    let mut forbidden = vec![arena.mapping()];
    for view in kernel.views() {
        match &frame.memory.buffers[view.buffer.0].storage {
            Storage::Arena => {}
            Storage::External(Binding::Packed(packed)) => forbidden.push(packed.memory.mapping()),
            _ => continue,
        }
        // A negative stride reaches back from the first element.
        let lowest = view.extent().start as usize;
        let shape = vec![view.extent().len()];
        allowed.push(frame.locate(&View { offset: lowest, shape, strides: vec![1], ..*view }));
    }
    forbidden.iter().for_each(|&(start, bytes)| __asan_poison_memory_region(start.0, bytes));
    allowed.iter().for_each(|&(start, bytes)| __asan_unpoison_memory_region(start.0, bytes));
    kernel.run(frame);
    forbidden.iter().for_each(|&(start, bytes)| __asan_unpoison_memory_region(start.0, bytes));
}
