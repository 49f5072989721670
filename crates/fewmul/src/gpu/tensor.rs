//! Tensors in a GPU's memory, which outlive runs and pass between libraries.

use std::{
    any::Any,
    process,
    sync::{Arc, LazyLock},
};

use fewmul_compiler::{
    CacheLock, Failure,
    view::{BufferId, Layout, View},
};
use fewmul_gpu::Region;
use fewmul_ir::{DType, Fault, Tensor, TensorView, Type, index, with_element};

use crate::{Device, Error, Options, device::gpu};

/// The memory of one GPU, which all sessions on it share.
#[derive(Clone)]
pub struct GpuMemory {
    device: Device,
    open: Arc<fewmul_gpu::Device>,
}

/// Where another library's tensor lies.
pub struct Foreign<'a> {
    /// That of its first element.
    pub address: u64,
    /// Its element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: &'a [usize],
    /// In elements. Without them it is row-major.
    pub strides: Option<&'a [i64]>,
    /// Whether outputs may go there.
    pub is_writable: bool,
    /// It is dropped with the last tensor that has this memory.
    pub owner: Arc<dyn Any + Send + Sync>,
}

impl GpuMemory {
    /// Opens the options' GPU.
    pub fn open(options: &Options) -> Result<Self, Error> {
        type Opened = Option<(u32, Arc<fewmul_gpu::Device>)>;
        /// An emulator takes a process to open, so tensors share one. A forked child opens its own.
        static EMULATOR: LazyLock<CacheLock<Opened>> = LazyLock::new(CacheLock::default);
        let device = options.device;
        if device != Device::GpuEmulator {
            return Ok(Self { device, open: gpu::open(options)?.0 });
        }
        let mut kept = EMULATOR.lock();
        let open = match kept.clone().filter(|(owner, _)| *owner == process::id()) {
            Some((_, open)) => open,
            None => Arc::clone(&kept.insert((process::id(), gpu::open(options)?.0)).1),
        };
        Ok(Self { device, open })
    }

    /// Which GPU it is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The `CUstream` or `hipStream_t` that all fewmul's work there goes to. The emulator has none.
    pub fn stream(&self) -> Result<Option<usize>, Error> {
        Ok(self.open.stream()?)
    }

    /// Waits for all that any library has given the GPU to do.
    pub fn synchronize(&self) -> Result<(), Error> {
        Ok(self.open.synchronize()?)
    }

    /// Lets later sessions use the GPU unchecked. It is for tests with a driver that runs no kernel.
    pub fn waive_checks(&self) {
        self.open.waive_checks();
    }

    /// A row-major tensor with arbitrary contents.
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<DeviceTensor, Error> {
        Ok(self.allocate_for(Type::new(dtype, shape)?)?)
    }

    pub(super) fn allocate_for(&self, ty: Type) -> Result<DeviceTensor, Failure> {
        let region = Region::allocate(&self.open, ty.bytes())?;
        Ok(DeviceTensor { memory: self.clone(), region, ty, strided: None, is_writable: true })
    }

    /// Shares another library's tensor.
    ///
    /// # Safety
    /// All from its lowest element to its highest is this GPU's memory, or the host's for the emulator, for
    /// as long as its owner lives. Or else the tensor is only asked [whether it is](DeviceTensor::is_mapped).
    #[allow(unsafe_code)]
    pub unsafe fn share(&self, tensor: Foreign) -> Result<DeviceTensor, Error> {
        let Foreign { address, dtype, shape, strides, is_writable, owner } = tensor;
        let ty = Type::new(dtype, shape)?;
        let strided = match strides.filter(|_| ty.elements() > 0) {
            Some(strides) => {
                Some(view_from_lowest(shape, strides)?).filter(|own| !own.has(Layout::Nchw))
            }
            None => None,
        };
        let (before, elements) = match &strided {
            Some(view) => (view.position(&vec![0; shape.len()]), view.extent().len()),
            None => (0, ty.elements()),
        };
        let lowest = address.wrapping_sub((before * dtype.bytes()) as u64);
        // SAFETY: the region runs from the lowest element to the highest, which the caller vouches for.
        let region =
            unsafe { Region::borrowed(&self.open, lowest, elements * dtype.bytes(), owner) };
        Ok(DeviceTensor { memory: self.clone(), region, ty, strided, is_writable })
    }
}

/// A tensor that is not empty, as a view of memory that starts at its lowest element.
fn view_from_lowest(shape: &[usize], strides: &[i64]) -> Result<View, Fault> {
    let reaches =
        || shape.iter().zip(strides).map(|(&size, &own)| (size as i128 - 1) * own as i128);
    if strides.len() != shape.len() || reaches().map(i128::abs).sum::<i128>() > 1 << 48 {
        return Err(Fault::Shape(format!("{shape:?} with strides {strides:?} is no tensor")));
    }
    let offset = -reaches().filter(|&reach| reach < 0).sum::<i128>();
    let strides = strides.iter().map(|&stride| stride as isize).collect();
    Ok(View { buffer: BufferId(0), offset: offset as _, shape: shape.to_vec(), strides })
}

/// A tensor in a GPU's memory. Clones share its elements.
#[derive(Clone)]
pub struct DeviceTensor {
    memory: GpuMemory,
    pub(super) region: Region,
    pub(super) ty: Type,
    /// Where its elements lie in the region, unless they fill it in row-major order.
    strided: Option<View>,
    is_writable: bool,
}

impl DeviceTensor {
    /// Where it lies.
    pub fn memory(&self) -> &GpuMemory {
        &self.memory
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// That of its lowest element.
    pub fn address(&self) -> u64 {
        self.region.address()
    }

    /// Whether it is row-major and has no gaps.
    pub fn is_dense(&self) -> bool {
        self.strided.is_none()
    }

    /// Whether it is dense, and its owner lets it be written.
    pub fn is_writable(&self) -> bool {
        self.is_writable && self.is_dense()
    }

    /// Whether the driver knows its memory as this GPU's.
    pub fn is_mapped(&self) -> Result<bool, Error> {
        Ok(self.region.is_mapped()?)
    }

    /// Waits until any stream may use it.
    pub fn await_producers(&self) -> Result<(), Error> {
        Ok(self.region.await_producers()?)
    }

    /// A copy on the host.
    pub fn download(&self) -> Result<Tensor, Error> {
        Ok(self.to_host()?)
    }

    pub(super) fn to_host(&self) -> Result<Tensor, Failure> {
        let whole = self.region.download(self.dtype())?;
        let Some(view) = &self.strided else { return Ok(whole.reshape(self.shape())?) };
        with_element!(self.dtype(), T => {
            let values = whole.values::<T>()?;
            // A broadcast view may be far larger than its memory.
            let (mut picked, count) = (Vec::new(), view.elements());
            let bytes = count.saturating_mul(size_of::<T>());
            picked.try_reserve_exact(count).map_err(|_| Failure::OutOfMemory(bytes))?;
            index::map_indices(self.shape(), |at| picked.push(values[view.position(at)]));
            Ok(Tensor::new(self.shape(), picked)?)
        })
    }

    /// A dense copy on the same GPU.
    pub fn duplicate(&self) -> Result<Self, Error> {
        Ok(self.to_new()?)
    }

    pub(super) fn to_new(&self) -> Result<Self, Failure> {
        let copy = self.memory.allocate_for(self.ty.clone())?;
        copy.take_from(self).map(|()| copy)
    }

    /// Copies in as many values of the same type from the host.
    pub fn upload(&self, source: TensorView) -> Result<(), Error> {
        self.check_takes(&source.into())?;
        Ok(self.region.upload(source)?)
    }

    /// Copies in as many values of the same type from any GPU.
    pub fn copy_from(&self, source: &Self) -> Result<(), Error> {
        self.check_takes(&source.ty)?;
        Ok(self.take_from(source)?)
    }

    fn take_from(&self, source: &Self) -> Result<(), Failure> {
        match source.is_dense() {
            true => self.region.copy_from(&source.region),
            false => self.region.upload(source.to_host()?.view()),
        }
    }

    fn check_takes(&self, source: &Type) -> Result<(), Fault> {
        let own = &self.ty;
        if (source.dtype, source.elements()) != (own.dtype, own.elements()) {
            Err(Fault::Shape(format!("{source} cannot be written to {own}")))
        } else if !self.is_writable() {
            Err(Fault::Value(format!("{own} is read-only or not contiguous")))
        } else {
            Ok(())
        }
    }
}
