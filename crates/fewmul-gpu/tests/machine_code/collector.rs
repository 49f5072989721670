//! A device that has a vendor's compiler, and runs nothing.

use std::{
    mem,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use fewmul_gpu::{
    Device, Driver, Emulator, Footprint, Hardware, Libraries, Outcome, Target, Vendor,
    driver::{Address, GraphHandle, Handle, Launch, Transfer},
    toolchain::{Cache, Image, Rtc},
};

use crate::listing::Listing;

/// A driver that only keeps the code that it is given, and notes the launches.
#[derive(Default)]
pub struct Collector {
    /// Each loaded image, with the size of a block's shared memory.
    pub images: Mutex<Vec<(Vec<u8>, usize)>>,
    /// The family, the blocks and the threads of each launch.
    pub launches: Mutex<Vec<(&'static str, usize, usize)>>,
}

impl Collector {
    /// The largest kernel of `family` that has been loaded and launched since the last call.
    pub fn take(&self, device: &Device, family: &str) -> (Listing, Footprint) {
        let images = mem::take(&mut *self.images.lock().unwrap());
        let launches = mem::take(&mut *self.launches.lock().unwrap());
        let name = format!("fewmul_{family}\0").into_bytes();
        let own =
            images.iter().filter(|(code, _)| code.windows(name.len()).any(|text| text == name));
        let (code, shared_bytes) = own.max_by_key(|(_, shared_bytes)| shared_bytes).unwrap();
        let threads = launches.iter().find(|launch| launch.0 == family).unwrap().2;
        let listing = Listing::of(device.hardware.target.vendor, code);
        let block =
            Footprint { threads, registers: listing.registers, shared_bytes: *shared_bytes };
        (listing, block)
    }
}

impl Driver for Collector {
    fn free_bytes(&self) -> Outcome<usize> {
        Ok(usize::MAX / 2)
    }

    fn allocate(&self, _: usize) -> Outcome<Address> {
        Ok(0)
    }

    fn free(&self, _: Address) -> Outcome<()> {
        Ok(())
    }

    fn upload(&self, _: Address, _: &[u8]) -> Outcome<()> {
        Ok(())
    }

    fn download(&self, _: Address, _: &mut [u8]) -> Outcome<()> {
        Ok(())
    }

    fn load(&self, image: &Arc<Image>, shared_bytes: usize) -> Outcome<Handle> {
        self.images.lock().unwrap().push((image.code().to_vec(), shared_bytes));
        Ok(Handle::default())
    }

    fn unload(&self, _: Handle) -> Outcome<()> {
        Ok(())
    }

    fn launch(&self, launch: &Launch) -> Outcome<()> {
        self.launches.lock().unwrap().push((launch.family, launch.blocks, launch.threads));
        Ok(())
    }

    fn time(&self, work: &mut dyn FnMut() -> Outcome<()>) -> Outcome<Duration> {
        work().map(|()| Duration::ZERO)
    }

    fn allocate_pinned(&self, bytes: usize) -> Outcome<Address> {
        Err(fewmul_compiler::DeviceError::OutOfMemory { bytes: Some(bytes) })
    }

    fn free_pinned(&self, _: Address) -> Outcome<()> {
        Ok(())
    }

    fn copy(&self, _: &Transfer) -> Outcome<()> {
        Ok(())
    }

    fn wait(&self) -> Outcome<()> {
        Ok(())
    }

    fn build_graph(&self, launches: &[Launch]) -> Outcome<GraphHandle> {
        launches.iter().try_for_each(|launch| self.launch(launch)).map(|()| GraphHandle::default())
    }

    fn launch_graph(&self, _: GraphHandle) -> Outcome<()> {
        Ok(())
    }

    fn destroy_graph(&self, _: GraphHandle) -> Outcome<()> {
        Ok(())
    }
}

pub fn output_of(program: &str, flags: &[&str], image: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, image).unwrap();
    let output = Command::new(program).args(flags).arg(file.path()).output().expect(program);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn compiling_for(name: &str) -> (Arc<Device>, Arc<Collector>) {
    let (target, collector) = (Target::named(name).unwrap(), Arc::new(Collector::default()));
    let toolchain = match target.vendor {
        Vendor::Nvidia => Rtc::nvidia(&Libraries::default(), 13),
        Vendor::Amd => Rtc::amd(&Libraries::default()),
    };
    let cache = Cache::new(Some(concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels").into()));
    let (hardware, toolchain) = (Hardware::typical(target), Box::new(toolchain.unwrap()));
    // Under the emulator's name, it is not asked to prove itself.
    (Device::new(Emulator::NAME, hardware, collector.clone(), toolchain, cache), collector)
}
