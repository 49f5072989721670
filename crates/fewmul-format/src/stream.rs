//! Bytes in and out, with a running checksum. Nothing seeks, so a pipe will do.

use std::io::{ErrorKind, Read, Write};

use crc32fast::Hasher;
use fewmul_ir::{Fault, interrupt};

use crate::{Failure, FormatError};

/// Each tensor starts at a multiple of this.
const ALIGNMENT: usize = 64;

/// Long stretches go through a buffer of this size, which stays in the cache.
pub const CHUNK_BYTES: usize = 1 << 17;

/// An empty list with room for `count` values. A file may ask for more than the system can give.
pub fn reserve<T>(count: usize) -> Result<Vec<T>, Failure> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|_| Failure::OutOfMemory(count * size_of::<T>()))?;
    Ok(values)
}

pub struct Stream<T> {
    inner: T,
    checksum: Hasher,
    /// The position, modulo the alignment.
    offset: usize,
}

impl<T> Stream<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, checksum: Hasher::new(), offset: 0 }
    }

    fn advance(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.checksum.update(bytes);
        self.offset = (self.offset + bytes.len()) % ALIGNMENT;
        if interrupt::requested() { Err(Fault::Interrupted.into()) } else { Ok(()) }
    }

    /// Passes over a checksum. Were it part of the next, it would cancel all that came before it.
    fn advance_over_checksum(&mut self) -> [u8; 4] {
        self.offset = (self.offset + size_of::<u32>()) % ALIGNMENT;
        self.checksum.clone().finalize().to_le_bytes()
    }

    fn padding(&self) -> usize {
        (ALIGNMENT - self.offset) % ALIGNMENT
    }
}

impl<R: Read> Stream<R> {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Failure> {
        self.inner.read_exact(bytes).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => FormatError::Truncated.into(),
            _ => cause.into(),
        })
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N], Failure> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        self.advance(&bytes).map(|()| bytes)
    }

    /// Reads `count` values of `N` bytes. Their memory is touched only as the bytes arrive.
    pub fn read_values<T, const N: usize>(
        &mut self,
        count: usize,
        parse: impl Fn([u8; N]) -> T,
    ) -> Result<Vec<T>, Failure> {
        let mut values = reserve(count)?;
        let mut buffer = vec![[0; N]; count.min(CHUNK_BYTES / N)];
        while values.len() < count {
            let length = buffer.len().min(count - values.len());
            self.fill(buffer[..length].as_flattened_mut())?;
            self.advance(buffer[..length].as_flattened())?;
            values.extend(buffer[..length].iter().copied().map(&parse));
        }
        Ok(values)
    }

    pub fn skip_padding(&mut self) -> Result<(), Failure> {
        self.read_values(self.padding(), |[_]| ()).map(drop)
    }

    pub fn verify_checksum(&mut self, complaint: &'static str) -> Result<(), Failure> {
        let mut stored = [0; 4];
        self.fill(&mut stored)?;
        let is_right = stored == self.advance_over_checksum();
        if is_right { Ok(()) } else { Err(FormatError::Damaged(complaint).into()) }
    }

    pub fn verify_end(self) -> Result<(), Failure> {
        match self.inner.take(1).read_to_end(&mut Vec::new())? {
            0 => Ok(()),
            _ => Err(FormatError::Damaged("more bytes follow its end").into()),
        }
    }
}

impl<W: Write> Stream<W> {
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.inner.write_all(bytes)?;
        self.advance(bytes)
    }

    pub fn write_values<T: Copy, const N: usize>(
        &mut self,
        values: &[T],
        encode: impl Fn(T) -> [u8; N],
    ) -> Result<(), Failure> {
        let encoded = |chunk: &[T]| Vec::from_iter(chunk.iter().copied().map(&encode));
        values.chunks(CHUNK_BYTES / N).try_for_each(|own| self.write(encoded(own).as_flattened()))
    }

    pub fn write_padding(&mut self) -> Result<(), Failure> {
        self.write(&[0; ALIGNMENT][..self.padding()])
    }

    pub fn write_checksum(&mut self) -> Result<(), Failure> {
        let checksum = self.advance_over_checksum();
        Ok(self.inner.write_all(&checksum)?)
    }

    pub fn flush(mut self) -> Result<(), Failure> {
        Ok(self.inner.flush()?)
    }
}
