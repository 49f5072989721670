//! Finds the cores and their buffer in sysfs, by the name that the device tree gives them.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use fewmul_compiler::DeviceError;
use memmap2::{MmapOptions, MmapRaw};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Owner, System};
use crate::{device::Outcome, file_lock::Unlocking, isa::PAGE};

const NAME: &str = "fewmul";

struct Core {
    file: File,
    registers: MmapRaw,
}

pub struct Linux {
    cores: Vec<Core>,
    /// The memory that the cores share with the host. Its lock keeps other sessions away.
    buffer: Unlocking,
    addresses: Range<u64>,
    /// The buffer's folder in sysfs.
    attributes: PathBuf,
}

fn unavailable(path: &Path, cause: io::Error) -> DeviceError {
    DeviceError::Unavailable(format!("cannot use '{}': {cause}", path.display()))
}

fn open(path: &Path) -> Outcome<File> {
    File::options().read(true).write(true).open(path).map_err(|cause| unavailable(path, cause))
}

fn number(path: &Path) -> Outcome<u64> {
    let parse = |text: String| match text.trim().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).map_err(io::Error::other),
        None => text.trim().parse().map_err(io::Error::other),
    };
    fs::read_to_string(path).and_then(parse).map_err(|cause| unavailable(path, cause))
}

impl Linux {
    /// `root` has the folders `sys` and `dev`.
    pub fn open(root: &Path, count: usize) -> Outcome<Self> {
        let is_ours = |entry: &fs::DirEntry| {
            let name = fs::read_to_string(entry.path().join("name"));
            name.is_ok_and(|name| name.trim().split('@').next() == Some(NAME))
        };
        let entries = fs::read_dir(root.join("sys/class/uio")).into_iter().flatten().flatten();
        let mut names = Vec::from_iter(entries.filter(is_ours).map(|entry| entry.file_name()));
        names.sort();
        if names.len() < count {
            return Err(DeviceError::Unavailable(format!(
                "found {} of {count} UIO devices named {NAME}; load the core and its device tree overlay",
                names.len()
            )));
        }
        let attributes = root.join("sys/class/u-dma-buf").join(NAME);
        if !attributes.is_dir() {
            return Err(DeviceError::Unavailable(format!(
                "there is no u-dma-buf named {NAME}; load that module and the device tree overlay"
            )));
        }
        let start = number(&attributes.join("phys_addr"))?;
        let size = number(&attributes.join("size"))?;
        let buffer = Unlocking::from(open(&root.join("dev").join(NAME))?);
        if let Err(TryLockError::WouldBlock) = buffer.file.try_lock() {
            let problem = "another session is using the accelerator";
            return Err(DeviceError::Unavailable(problem.to_owned()));
        }
        let core = |name| {
            let path = root.join("dev").join(name);
            let file = open(&path)?;
            let registers = MmapOptions::new().len(PAGE).map_raw(&file);
            Ok(Core { registers: registers.map_err(|cause| unavailable(&path, cause))?, file })
        };
        let cores = names.iter().take(count).map(core).collect::<Outcome<_>>()?;
        Ok(Self { cores, buffer, addresses: start..start.saturating_add(size), attributes })
    }

    fn register(&self, core: usize, offset: usize) -> *mut u32 {
        assert!(offset < PAGE && offset.is_multiple_of(4));
        self.cores[core].registers.as_mut_ptr().wrapping_add(offset).cast()
    }
}

#[expect(unsafe_code, reason = "registers have to be accessed as whole words, once each")]
impl System for Linux {
    fn load(&mut self, core: usize, offset: usize) -> io::Result<u32> {
        // SAFETY: `register` asserts that the word is aligned and in the page that `self` keeps mapped.
        Ok(unsafe { self.register(core, offset).read_volatile() })
    }

    fn store(&mut self, core: usize, offset: usize, value: u32) -> io::Result<()> {
        // SAFETY: `register` asserts that the word is aligned and in the page that `self` keeps mapped.
        // `open` maps it writable, and no reference into it is ever made.
        unsafe { self.register(core, offset).write_volatile(value) };
        Ok(())
    }

    fn unmask(&mut self, core: usize) -> io::Result<()> {
        self.cores[core].file.write_all(&1u32.to_ne_bytes())
    }

    fn sleep(&mut self, core: usize, timeout: Duration) -> io::Result<()> {
        let file = &mut self.cores[core].file;
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(rustix::io::Errno::INTR) => Ok(()),
            // Reading the count of interrupts marks them as seen.
            Ok(_) => file.read_exact(&mut [0; 4]),
            Err(cause) => Err(cause.into()),
        }
    }

    fn buffer(&self) -> Range<u64> {
        self.addresses.clone()
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.buffer.file.write_all_at(bytes, offset)
    }

    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.buffer.file.read_exact_at(bytes, offset)
    }

    fn synchronise(&mut self, offsets: Range<u64>, owner: Owner) -> io::Result<()> {
        let (direction, command) = match owner {
            Owner::Cores => (1, "sync_for_device"),
            Owner::Host => (2, "sync_for_cpu"),
        };
        let (offset, size) = (offsets.start, offsets.end - offsets.start);
        [("sync_offset", offset), ("sync_size", size), ("sync_direction", direction), (command, 1)]
            .into_iter()
            .try_for_each(|(name, value)| fs::write(self.attributes.join(name), value.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_says_what_is_missing_and_then_uses_the_files() {
        let root = tempfile::tempdir().unwrap();
        let put = |name: &str, content: &[u8]| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        };
        let problem = || Linux::open(root.path(), 1).err().unwrap().to_string();
        put("sys/class/uio/uio0/name", b"axi-pmon\n");
        assert!(problem().starts_with("found 0 of 1 UIO devices"));
        put("sys/class/uio/uio4/name", b"fewmul@a0000000\n");
        assert!(problem().starts_with("there is no u-dma-buf"));
        put("sys/class/u-dma-buf/fewmul/phys_addr", b"0x0000000070000000\n");
        put("sys/class/u-dma-buf/fewmul/size", b"8192\n");
        put("dev/fewmul", &[0; 8192]);
        assert!(problem().contains("dev/uio4"));
        put("dev/uio4", &[0; PAGE]);

        let mut system = Linux::open(root.path(), 1).unwrap();
        assert_eq!(problem(), "another session is using the accelerator");
        assert_eq!(system.buffer(), 0x7000_0000..0x7000_2000);
        system.store(0, 8, 0x0403_0201).unwrap();
        system.write(300, b"abc").unwrap();
        system.synchronise(256..384, Owner::Cores).unwrap();
        let get = |name: &str| fs::read(root.path().join(name)).unwrap();
        assert_eq!(get("dev/uio4")[8..12], 0x0403_0201u32.to_ne_bytes());
        assert_eq!(&get("dev/fewmul")[300..303], b"abc");
        let attribute = |name| get(&format!("sys/class/u-dma-buf/fewmul/sync_{name}"));
        let attributes = ["offset", "size", "direction", "for_device"].map(attribute);
        assert_eq!(attributes.join(&b' '), b"256 128 1 1");
    }
}
