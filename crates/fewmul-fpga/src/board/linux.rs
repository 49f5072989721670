//! Finds the cores and their buffer in sysfs, by the name that the device tree gives them.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    ops::Range,
    path::Path,
    time::Duration,
};

use fewmul_compiler::DeviceError;
use memmap2::{MmapOptions, MmapRaw};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    Owner, System,
    buffer::Buffer,
    files::{invalid, open, unavailable},
};
use crate::{device::Outcome, isa::PAGE};

const NAME: &str = "fewmul";

struct Core {
    file: File,
    registers: MmapRaw,
}

pub struct Linux {
    cores: Vec<Core>,
    buffer: Buffer,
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
        let buffer = Buffer::open(&root.join("dev").join(NAME), &attributes)?;
        let core = |name| {
            let path = root.join("dev").join(name);
            let file = open(&path)?;
            let registers = MmapOptions::new().len(PAGE).map_raw(&file);
            Ok(Core { registers: registers.map_err(|cause| unavailable(&path, cause))?, file })
        };
        let cores = names.iter().take(count).map(core).collect::<Outcome<_>>()?;
        Ok(Self { cores, buffer })
    }

    fn core(&self, core: usize) -> io::Result<&Core> {
        self.cores.get(core).ok_or_else(|| invalid(format!("there is no core {core}")))
    }

    fn register(&self, core: usize, offset: usize) -> io::Result<*mut u32> {
        if offset >= PAGE || !offset.is_multiple_of(4) {
            return Err(invalid(format!("there is no register at offset {offset}")));
        }
        Ok(self.core(core)?.registers.as_mut_ptr().wrapping_add(offset).cast())
    }
}

#[expect(unsafe_code, reason = "registers have to be accessed as whole words, once each")]
impl System for Linux {
    fn load(&mut self, core: usize, offset: usize) -> io::Result<u32> {
        let register = self.register(core, offset)?;
        // SAFETY: `register` has checked that the word is aligned and in the page that `self` keeps mapped.
        Ok(unsafe { register.read_volatile() })
    }

    fn store(&mut self, core: usize, offset: usize, value: u32) -> io::Result<()> {
        let register = self.register(core, offset)?;
        // SAFETY: `register` has checked that the word is aligned and in the page that `self` keeps mapped.
        // `open` maps it writable, and no reference into it is ever made.
        unsafe { register.write_volatile(value) };
        Ok(())
    }

    fn unmask(&mut self, core: usize) -> io::Result<()> {
        (&self.core(core)?.file).write_all(&1u32.to_ne_bytes())
    }

    fn sleep(&mut self, core: usize, timeout: Duration) -> io::Result<()> {
        let mut file = &self.core(core)?.file;
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(rustix::io::Errno::INTR) => Ok(()),
            // Reading the count of interrupts marks them as seen.
            Ok(_) => file.read_exact(&mut [0; 4]),
            Err(cause) => Err(cause.into()),
        }
    }

    fn buffer(&self) -> Range<u64> {
        self.buffer.addresses()
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.buffer.write(offset, bytes)
    }

    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.buffer.read(offset, bytes)
    }

    fn synchronise(&mut self, offsets: Range<u64>, owner: Owner) -> io::Result<()> {
        self.buffer.synchronise(offsets, owner)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use tempfile::TempDir;

    use super::*;

    const ATTRIBUTES: &str = "sys/class/u-dma-buf/fewmul";

    fn put(root: &TempDir, name: &str, content: &[u8]) {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn get(root: &TempDir, name: &str) -> Vec<u8> {
        fs::read(root.path().join(name)).unwrap()
    }

    /// Plain files in the place of a board's, with one core and two pages and a bit of buffer.
    fn board() -> TempDir {
        let root = tempfile::tempdir().unwrap();
        put(&root, "sys/class/uio/uio0/name", b"axi-pmon\n");
        put(&root, "sys/class/uio/uio4/name", b"fewmul@a0000000\n");
        put(&root, "dev/uio4", &[0; PAGE]);
        put(&root, "dev/fewmul", &[0; 8200]);
        for (name, text) in [
            ("phys_addr", "0x0000000070000000\n"),
            ("size", "8200\n"),
            ("sync_mode", "1\n"),
            ("sync_for_cpu", "0\n"),
            ("sync_for_device", "0\n"),
        ] {
            put(&root, &format!("{ATTRIBUTES}/{name}"), text.as_bytes());
        }
        root
    }

    fn problem(root: &TempDir) -> String {
        Linux::open(root.path(), 1).err().unwrap().to_string()
    }

    #[test]
    fn it_says_what_is_missing() {
        for (missing, expected) in [
            ("sys/class/uio/uio4", "found 0 of 1 UIO devices"),
            (ATTRIBUTES, "there is no u-dma-buf"),
            ("dev/uio4", "dev/uio4"),
            ("dev/fewmul", "dev/fewmul"),
            (&format!("{ATTRIBUTES}/sync_for_cpu"), "sync_for_cpu"),
        ] {
            let root = board();
            fs::rename(root.path().join(missing), root.path().join("elsewhere")).unwrap();
            assert!(problem(&root).contains(expected), "{}", problem(&root));
        }
    }

    #[test]
    fn it_refuses_an_uncached_buffer() {
        let root = board();
        put(&root, &format!("{ATTRIBUTES}/sync_mode"), b"5\n");
        assert!(
            problem(&root).ends_with("sync_mode': it is 5, which turns the cache off; set it to 1")
        );
    }

    #[test]
    fn one_session_at_a_time_has_the_board() {
        let root = board();
        let first = Linux::open(root.path(), 1).unwrap();
        assert_eq!(problem(&root), "another session is using the accelerator");
        drop(first);
        Linux::open(root.path(), 1).unwrap();
    }

    #[test]
    fn it_shares_the_registers_and_the_buffer_through_mappings() {
        let root = board();
        let mut system = Linux::open(root.path(), 1).unwrap();
        assert_eq!(system.buffer(), 0x7000_0000..0x7000_2000);
        let path = root.path().join("dev/fewmul").canonicalize().unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let mapping = maps.lines().find(|line| line.ends_with(path.to_str().unwrap())).unwrap();
        assert!(mapping.contains(" rw-s "), "{mapping}");

        system.store(0, 8, 0x0403_0201).unwrap();
        assert_eq!(get(&root, "dev/uio4")[8..12], 0x0403_0201u32.to_ne_bytes());
        assert_eq!(system.load(0, 8).unwrap(), 0x0403_0201);
        system.write(4095, b"abc").unwrap();
        assert_eq!(&get(&root, "dev/fewmul")[4094..4099], b"\0abc\0");
        open(&path).unwrap().write_all_at(b"xyz", 8189).unwrap();
        let mut bytes = [1; 4];
        system.read(8188, &mut bytes).unwrap();
        assert_eq!(&bytes, b"\0xyz");
    }

    #[test]
    fn it_cleans_the_whole_buffer_first_and_then_what_it_is_told() {
        let root = board();
        let mut system = Linux::open(root.path(), 1).unwrap();
        let command = |side| get(&root, &format!("{ATTRIBUTES}/sync_for_{side}"));
        assert_eq!(command("device"), b"0x0000000000002005");
        system.synchronise(0x100..0x180, Owner::Cores).unwrap();
        system.synchronise(0x1000..0x2000, Owner::Host).unwrap();
        assert_eq!(command("device"), b"0x0000010000000085");
        assert_eq!(command("cpu"), b"0x0000100000001009");
    }

    #[test]
    fn what_lies_outside_the_mappings_is_an_error() {
        let root = board();
        let mut system = Linux::open(root.path(), 1).unwrap();
        for outcome in [
            system.write(8190, b"abc"),
            system.write(u64::MAX, b"abc"),
            system.read(8192, &mut [0]),
            system.synchronise(8064..8320, Owner::Host),
            system.synchronise(0..100, Owner::Cores),
            system.store(0, PAGE, 1),
            system.store(0, 2, 1),
            system.load(1, 0).map(drop),
            system.unmask(1),
        ] {
            assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::InvalidInput);
        }
        assert_eq!(get(&root, "dev/fewmul"), [0; 8200]);
    }
}
