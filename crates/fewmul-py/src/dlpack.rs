//! DLPack, for tensors on a GPU. NumPy speaks it for those on the host.

#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use dlpark::{
    DlpackFlags, Managed, ManagedTensorBase,
    ffi::{
        DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor,
        DLManagedTensorVersioned, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION,
    },
    metadata::Dynamic,
    python::{ExportAbi, from_dlpack},
};
use fewmul::{
    DType, Device,
    internal::{DeviceTensor, Foreign},
};
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    intern,
    prelude::*,
    types::{PyCapsule, PyDict},
};

use crate::{devices, error::classified};

/// DLPack leaves this type of device to anyone's use, so the number sets the emulator apart.
const EMULATOR: DLDevice =
    DLDevice { device_type: DLDeviceType::EXTDEV, device_id: i32::from_be_bytes(*b"fewm") };

/// DLPack's name for a GPU.
pub fn device_code(device: Device) -> DLDevice {
    let (device_type, number) = match device {
        Device::Cuda(number) => (DLDeviceType::CUDA, number),
        Device::Rocm(number) => (DLDeviceType::ROCM, number),
        _ => return EMULATOR,
    };
    DLDevice { device_type, device_id: number as i32 }
}

fn gpu_of(code: DLDevice) -> Option<Device> {
    let number = usize::try_from(code.device_id).ok()?;
    [Device::Cuda(number), Device::Rocm(number), Device::GpuEmulator]
        .into_iter()
        .find(|&device| device_code(device) == code)
}

fn type_code(dtype: DType) -> DLDataType {
    let code = match dtype {
        DType::Bool => DLDataTypeCode::BOOL,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => DLDataTypeCode::UINT,
        _ if dtype.is_float() => DLDataTypeCode::FLOAT,
        _ => DLDataTypeCode::INT,
    };
    DLDataType::scalar(code, 8 * dtype.bytes() as u8)
}

/// The GPU that a producer's or a capsule's tensor is on. A capsule stays unused.
fn gpu_holding(value: &Bound<PyAny>) -> Option<Device> {
    let Ok(capsule) = value.cast::<PyCapsule>() else {
        let tell = value.getattr_opt(intern!(value.py(), "__dlpack_device__")).ok()??;
        let (kind, device_id) = tell.call0().ok()?.extract().ok()?;
        return gpu_of(DLDevice { device_type: DLDeviceType(kind), device_id });
    };
    if let Ok(legacy) = capsule.pointer_checked(Some(c"dltensor")) {
        // SAFETY: a capsule of this name holds such a struct, which lives until a consumer renames it.
        return gpu_of(unsafe { legacy.cast::<DLManagedTensor>().as_ref() }.dl_tensor.device);
    }
    let managed = capsule.pointer_checked(Some(c"dltensor_versioned")).ok()?;
    let managed = managed.cast::<DLManagedTensorVersioned>().as_ptr();
    // SAFETY: a capsule of this name holds a struct that starts with its version, and that has this layout
    // if the major version is ours.
    let code = unsafe {
        ((*managed).version.major == DLPACK_MAJOR_VERSION).then(|| (*managed).dl_tensor.device)
    };
    gpu_of(code?)
}

/// Whether `value` is a DLPack producer or capsule whose tensor is on a GPU.
#[pyfunction]
pub fn is_on_gpu(value: &Bound<PyAny>) -> bool {
    gpu_holding(value).is_some()
}

/// Shares the tensor of a producer or a capsule, if that is on a GPU. A producer is given fewmul's stream,
/// and has that wait for whatever is still computing the tensor.
pub fn import(value: &Bound<PyAny>) -> PyResult<Option<DeviceTensor>> {
    let (py, Some(device)) = (value.py(), gpu_holding(value)) else { return Ok(None) };
    let memory = devices::memory(py, device)?;
    let capsule = match value.is_instance_of::<PyCapsule>() {
        true => value.clone(),
        false => ask_for_capsule(value, memory.stream().map_err(classified)?)?,
    };
    let imported = from_dlpack(capsule.as_borrowed(), None, None)?;
    let tensor = imported.validate().map_err(|cause| PyBufferError::new_err(cause.to_string()))?;
    if gpu_of(tensor.device()) != Some(device) {
        return Err(PyBufferError::new_err(format!(
            "its capsule is not on {device}, as it has said"
        )));
    }
    let found = tensor.dtype();
    let dtype =
        DType::ALL.iter().copied().find(|&own| type_code(own).matches(found)).ok_or_else(|| {
            let name = if found.code == DLDataTypeCode::BFLOAT {
                "bfloat".to_owned()
            } else {
                format!("DLPack's code {} in ", found.code.0)
            };
            PyBufferError::new_err(format!("fewmul lacks its element type, {name}{}", found.bits))
        })?;
    let shape = &Vec::from_iter(tensor.shape().iter().map(|&size| size as usize));
    let strides = tensor.strides().map(<[i64]>::to_vec);
    let address = (tensor.data_ptr().expose_provenance() as u64).wrapping_add(tensor.byte_offset());
    let is_writable = !imported.flags().contains(DlpackFlags::READ_ONLY);
    let (strides, owner) = (strides.as_deref(), Arc::new(imported));
    // SAFETY: DLPack has the producer keep the tensor on that device until its deleter is called, which
    // dropping `owner` does.
    let shared =
        unsafe { memory.share(Foreign { address, dtype, shape, strides, is_writable, owner }) };
    shared.map(Some).map_err(classified)
}

fn ask_for_capsule<'py>(
    producer: &Bound<'py, PyAny>,
    stream: Option<usize>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, keywords) = (producer.py(), PyDict::new(producer.py()));
    let ask = || producer.call_method(intern!(py, "__dlpack__"), (), Some(&keywords));
    keywords.set_item("stream", stream)?;
    keywords.set_item("max_version", (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION))?;
    match ask() {
        // A producer from before DLPack 1.0 does not know that keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item("max_version").and_then(|()| ask())
        }
        outcome => outcome,
    }
}

/// A capsule that shares a dense tensor. One that `is_copy` has no other user.
pub fn export(
    py: Python<'_>,
    tensor: DeviceTensor,
    abi: ExportAbi,
    is_copy: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let mut flags = DlpackFlags::empty();
    flags.set(DlpackFlags::READ_ONLY, !tensor.is_writable());
    flags.set(DlpackFlags::IS_COPIED, is_copy);
    match abi {
        ExportAbi::Versioned => {
            managed::<DLManagedTensorVersioned>(tensor, flags)?.into_pyobject(py)
        }
        ExportAbi::Legacy if tensor.is_writable() => {
            managed::<DLManagedTensor>(tensor, flags)?.into_pyobject(py)
        }
        ExportAbi::Legacy => {
            Err(PyBufferError::new_err("a read-only tensor needs DLPack 1.0 or later"))
        }
    }
}

fn managed<M: ManagedTensorBase>(tensor: DeviceTensor, flags: DlpackFlags) -> PyResult<Managed<M>> {
    let (device, dtype) = (device_code(tensor.memory().device()), type_code(tensor.dtype()));
    let data = ptr::with_exposed_provenance_mut(tensor.address() as usize);
    let described = Dynamic::compact(tensor.shape().to_vec()).initialize_as::<M>(Box::new(tensor));
    let mut described = described.map_err(|cause| PyBufferError::new_err(cause.to_string()))?;
    described.set_data(data).set_device(device).set_dtype(dtype);
    // SAFETY: the struct owns the tensor, which keeps its memory alive and is dense as described. `export`
    // sets the flags from what the tensor allows and from whether it is a fresh copy.
    unsafe {
        described.set_flags_unchecked(flags);
        Ok(described.finish())
    }
}
