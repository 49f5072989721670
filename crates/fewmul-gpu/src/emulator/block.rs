//! What the threads of a running block can reach.

use std::mem;

use super::{
    Counts,
    shared::{Checked, Shared, Site},
};
use crate::driver::{Address, Argument, Role};

/// The 16 bytes that an asynchronous copy brings, which is the widest access.
pub type Chunk = [u32; 4];

/// An asynchronous copy. It lands as late as it may: when its thread waits for it.
#[derive(Clone)]
struct Copy {
    group: usize,
    offset: u32,
    site: Site,
    chunk: Chunk,
}

#[derive(Default)]
pub struct Block {
    pub index: usize,
    /// The thread that is running.
    pub thread: usize,
    pub arguments: Vec<Argument>,
    pub shared: Shared,
    pub counts: Counts,
    /// For each thread, the groups that it has closed and the copies that are under way.
    copies: Vec<(usize, Vec<Copy>)>,
}

impl Block {
    pub fn begin(&mut self, index: usize, threads: usize) {
        self.index = index;
        self.shared.clear();
        self.copies.resize(threads, Default::default());
        self.copies.iter_mut().for_each(|(_, copies)| copies.clear());
    }

    /// An access has to stay within the very argument that it starts from.
    fn locate(&self, buffer: Address, offset: i64, bytes: usize, writes: bool) -> Checked<Address> {
        let is_it = |own: &&Argument| own.address == buffer && (own.role != Role::Reads) == writes;
        let verb = if writes { "writes" } else { "reads" };
        let Some(argument) = self.arguments.iter().find(is_it) else {
            return Err(format!("{verb} a buffer that it was not given for that"));
        };
        let size = argument.bytes;
        if offset < 0 || offset as usize + bytes > size {
            return Err(format!("{verb} {bytes} bytes at {offset}, outside a buffer of {size}"));
        }
        let address = buffer + offset as Address;
        match address & (bytes as Address - 1) {
            0 => Ok(address),
            _ => Err(format!("{verb} {bytes} bytes at {offset}, which is not aligned")),
        }
    }

    pub fn global(
        &mut self,
        buffer: Address,
        offset: i64,
        bytes: usize,
        writes: bool,
    ) -> Checked<Address> {
        let Counts { global_read_bytes, global_written_bytes, .. } = &mut self.counts;
        *(if writes { global_written_bytes } else { global_read_bytes }) += bytes as u64;
        self.locate(buffer, offset, bytes, writes)
    }

    /// A float of a buffer that the kernel writes.
    pub fn reload(&mut self, buffer: Address, offset: i64) -> Checked<Address> {
        self.counts.global_read_bytes += size_of::<f32>() as u64;
        self.locate(buffer, offset, size_of::<f32>(), true)
    }

    pub fn shared(&mut self, offset: u32, site: Site) -> Checked<&mut [u32]> {
        self.counts.shared_bytes += site.bytes as u64;
        self.shared.note(self.thread, offset, site);
        self.shared.access(self.thread, offset, site)
    }

    pub fn start_copy(&mut self, offset: u32, chunk: Chunk, line: i32) -> Checked<()> {
        let site = Site { line, bytes: size_of::<Chunk>(), writes: true };
        self.shared(offset, site)?;
        self.shared.set_arriving(offset, site, true);
        let (group, copies) = &mut self.copies[self.thread];
        copies.push(Copy { group: *group, offset, site, chunk });
        Ok(())
    }

    pub fn commit_copies(&mut self) {
        self.copies[self.thread].0 += 1;
    }

    pub fn await_copies(&mut self, left: usize) -> Checked<()> {
        let (closed, mut copies) = mem::take(&mut self.copies[self.thread]);
        for copy in copies.extract_if(.., |copy| copy.group + left < closed) {
            self.shared.set_arriving(copy.offset, copy.site, false);
            self.shared.access(self.thread, copy.offset, copy.site)?.copy_from_slice(&copy.chunk);
        }
        self.copies[self.thread] = (closed, copies);
        Ok(())
    }
}
