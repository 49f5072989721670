//! Device memory that callers hold, so that tensors can stay there between runs and libraries.

use std::{any::Any, sync::Arc};

use fewmul_compiler::{DeviceError, Failure};
use fewmul_ir::{DType, Element, Tensor, TensorView, with_element};

use crate::{
    Device, Outcome,
    driver::{Address, Location, Transfer},
};

/// Some bytes of a device's memory. Clones share them.
///
/// Each method starts after the work that the device's default stream has been given, which is where
/// other libraries put theirs unless they are told otherwise. Each is done when it returns.
#[derive(Clone)]
pub struct Region {
    device: Arc<Device>,
    address: Address,
    bytes: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl Region {
    /// New memory, with arbitrary contents.
    pub fn allocate(device: &Arc<Device>, bytes: usize) -> Outcome<Self> {
        device.take_late_failure()?;
        let memory = Arc::new(device.allocate(bytes)?);
        Ok(Self { device: Arc::clone(device), address: memory.address, bytes, _owner: memory })
    }

    /// Another library's memory.
    ///
    /// # Safety
    /// The bytes are `device`'s, or the host's for the emulator, for as long as `owner` lives.
    #[allow(unsafe_code)]
    pub unsafe fn borrowed(
        device: &Arc<Device>,
        address: Address,
        bytes: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { device: Arc::clone(device), address, bytes, _owner: owner }
    }

    /// Where it starts.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether `device` can copy it without the host. All emulators have the same memory, the host's.
    pub fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.device, device) || !(self.device.is_real() || device.is_real())
    }

    /// Whether the driver knows its first and its last byte as the device's.
    pub fn is_mapped(&self) -> Outcome<bool> {
        let (driver, Some(last)) = (self.device.driver()?, self.bytes.checked_sub(1)) else {
            return Ok(true);
        };
        let Some(end) = self.address.checked_add(last as Address) else { return Ok(false) };
        Ok(self.address != 0 && driver.holds(self.address)? && driver.holds(end)?)
    }

    /// Whether the two have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |own: &Self| own.address.saturating_add(own.bytes as Address);
        self.is_on(&other.device) && self.address.max(other.address) < end(self).min(end(other))
    }

    /// Its contents, as a tensor with one axis.
    pub fn download(&self, dtype: DType) -> Result<Tensor, Failure> {
        // Other libraries allow any byte in a bool, and Rust only 0 and 1.
        if dtype == DType::Bool {
            return Ok(Tensor::vector(self.values::<u8>()?.iter().map(|&own| own != 0).collect()));
        }
        with_element!(dtype, T => self.values::<T>().map(Tensor::vector))
    }

    /// Any bytes have to be a valid `T`.
    fn values<T: Element>(&self) -> Result<Vec<T>, Failure> {
        let (mut values, count) = (Vec::new(), self.bytes / size_of::<T>());
        values.try_reserve_exact(count).map_err(|_| Failure::OutOfMemory(self.bytes))?;
        values.resize(count, T::default());
        let bytes = size_of_val(&values[..]);
        self.transfer(self.location(), Location::of_mut(&mut values), bytes)?;
        Ok(values)
    }

    /// Replaces its contents with those of a tensor of as many bytes.
    pub fn upload(&self, tensor: TensorView) -> Result<(), Failure> {
        with_element!(tensor.dtype(), T => {
            let values = tensor.values::<T>()?;
            self.check_size(size_of_val(values))?;
            Ok(self.transfer(Location::of(values), self.location(), self.bytes)?)
        })
    }

    /// Replaces its contents with those of a region of as many bytes, on any device.
    pub fn copy_from(&self, source: &Self) -> Result<(), Failure> {
        self.check_size(source.bytes)?;
        // The drivers' copies are undefined where the two sides overlap.
        if source.is_on(&self.device) && !self.overlaps(source) {
            return Ok(self.transfer(source.location(), self.location(), self.bytes)?);
        }
        self.upload(source.download(DType::U8)?.view())
    }

    /// Waits for the work that a producer has put before ours, so that any stream may use the memory.
    pub fn await_producers(&self) -> Outcome<()> {
        self.transfer(self.location(), self.location(), 0)
    }

    pub(crate) fn location(&self) -> Location {
        Location::Shared(self.address)
    }

    pub(crate) fn check_size(&self, bytes: usize) -> Outcome<()> {
        let problem = || format!("{bytes} bytes do not fit device memory of {}", self.bytes);
        if bytes == self.bytes { Ok(()) } else { Err(DeviceError::Failed(problem())) }
    }

    fn transfer(&self, from: Location, to: Location, bytes: usize) -> Outcome<()> {
        let driver = self.device.driver()?;
        driver.follow_default_stream()?;
        let queued = if bytes > 0 { driver.copy(&Transfer { from, to, bytes }) } else { Ok(()) };
        queued.and(driver.wait())
    }
}
