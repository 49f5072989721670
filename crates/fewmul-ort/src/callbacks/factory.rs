//! The library's entry points, and the factory that makes a provider for each session.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
    sync::Arc,
};

use ort_sys::{
    OrtAllocator, OrtApiBase, OrtCompiledModelCompatibility, OrtEpDevice, OrtErrorCode,
    OrtHardwareDevice, OrtHardwareDeviceType, OrtKeyValuePairs, OrtLogger, OrtMemoryInfo,
    OrtSessionOptions, OrtStatusPtr,
};

use super::{NAME, dispose, ep::Ep, guarded};
use crate::{
    ort::{
        Api, Ref,
        abi::{API_VERSION, OrtEp, OrtEpApi, OrtEpFactory},
        required, text,
    },
    provider::Provider,
    release::Release,
};

const VERSION: &CStr =
    match CStr::from_bytes_with_nul(concat!(env!("CARGO_PKG_VERSION"), "\0").as_bytes()) {
        Ok(version) => version,
        Err(_) => panic!("a version has no NUL"),
    };

/// It lives in an `Arc`, of which each provider has a count too. ONNX Runtime calls `release_ep` through it even if
/// the library was unregistered before the session's end.
#[repr(C)]
struct Factory {
    table: OrtEpFactory,
    api: Api,
    release: Release,
}

/// Called when the library is registered.
///
/// # Safety
/// `base` is ONNX Runtime's, and `factories` has room for `capacity` items.
#[unsafe(no_mangle)]
unsafe extern "system" fn CreateEpFactories(
    _name: *const c_char,
    base: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut OrtEpFactory,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the tables are static. Every release has version 1, which begins with `CreateStatus`.
    let api = unsafe {
        let Some(api) = ((*base).GetApi)(API_VERSION).as_ref() else {
            let create_status = (*((*base).GetApi)(1)).CreateStatus;
            return create_status(
                OrtErrorCode::ORT_FAIL,
                c"fewmul needs ONNX Runtime 1.23 or later".as_ptr(),
            );
        };
        api
    };
    // SAFETY: it is a static C string.
    let release = Release::parse(&unsafe { text(((*base).GetVersionString)()) });
    let table = OrtEpFactory {
        version: API_VERSION,
        get_name,
        get_vendor,
        get_supported_devices,
        create_ep,
        release_ep,
        get_vendor_id,
        get_version,
        validate_compiled_model,
        create_allocator,
        release_allocator,
        create_data_transfer,
        is_stream_aware,
        create_sync_stream,
        spare: Default::default(),
    };
    // SAFETY: a factory is written only if there is room for one.
    unsafe {
        *count = capacity.min(1);
        if capacity > 0 {
            *factories = Arc::into_raw(Arc::new(Factory { table, api, release })).cast_mut().cast();
        }
    }
    OrtStatusPtr::default()
}

/// Called when the library is unregistered.
///
/// # Safety
/// `this` is from `CreateEpFactories`, and is released once.
#[unsafe(no_mangle)]
unsafe extern "system" fn ReleaseEpFactory(this: *mut OrtEpFactory) -> OrtStatusPtr {
    // SAFETY: this is the count that `CreateEpFactories` has left.
    dispose(unsafe { Arc::from_raw(this.cast::<Factory>()) });
    OrtStatusPtr::default()
}

extern "system" fn get_name(_: *const OrtEpFactory) -> *const c_char {
    NAME.as_ptr()
}

extern "system" fn get_vendor(_: *const OrtEpFactory) -> *const c_char {
    c"fewmul".as_ptr()
}

/// We are no maker of hardware, and have no PCI number.
extern "system" fn get_vendor_id(_: *const OrtEpFactory) -> u32 {
    0
}

extern "system" fn get_version(_: *const OrtEpFactory) -> *const c_char {
    VERSION.as_ptr()
}

/// Offers the first CPU. A session runs on all sockets anyway.
unsafe extern "system" fn get_supported_devices(
    this: *mut OrtEpFactory,
    devices: *const *const OrtHardwareDevice,
    device_count: usize,
    offered: *mut *mut OrtEpDevice,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: `this` is a `Factory`, `devices` has `device_count` live ones, and `offered` is written only if it has room.
    unsafe {
        let api = (*this.cast::<Factory>()).api;
        let is_cpu = |&device: &_| {
            (api.HardwareDevice_Type)(device) == OrtHardwareDeviceType::OrtHardwareDeviceType_CPU
        };
        let cpu =
            (0..device_count).map(|at| *devices.add(at)).find(is_cpu).filter(|_| capacity > 0);
        let create = OrtEpApi::of(api).create_ep_device;
        let status = cpu.map(|cpu| create(this, cpu, ptr::null(), ptr::null(), offered));
        *count = status.is_some_and(|status| status.0.is_null()).into();
        status.unwrap_or_default()
    }
}

unsafe extern "system" fn create_ep(
    this: *mut OrtEpFactory,
    _devices: *const *const OrtHardwareDevice,
    _metadata: *const *const OrtKeyValuePairs,
    _device_count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    created: *mut *mut OrtEp,
) -> OrtStatusPtr {
    // SAFETY: `this` is a `Factory`.
    let Factory { api, release, .. } = unsafe { &*this.cast::<Factory>() };
    guarded(api, || {
        // SAFETY: the options live until we return, and the logger as long as its session, which owns the provider.
        let (options, logger) =
            unsafe { (required(Ref::new(api, options))?, required(Ref::new(api, logger))?) };
        let ep = Ep::new(api, Provider::new(options, logger, *release)?);
        // SAFETY: the factory is in an `Arc`, and `created` has room for a pointer.
        unsafe {
            Arc::increment_strong_count(this.cast::<Factory>());
            *created = Box::into_raw(Box::new(ep)).cast();
        }
        Ok(())
    })
}

unsafe extern "system" fn release_ep(this: *mut OrtEpFactory, ep: *mut OrtEp) {
    // SAFETY: `create_ep` has made this box and this count, and each provider is released once.
    dispose(unsafe { (Box::from_raw(ep.cast::<Ep>()), Arc::from_raw(this.cast::<Factory>())) });
}

/// We write no compiled models.
unsafe extern "system" fn validate_compiled_model(
    _: *mut OrtEpFactory,
    _devices: *const *const OrtHardwareDevice,
    _device_count: usize,
    _description: *const c_char,
    verdict: *mut OrtCompiledModelCompatibility,
) -> OrtStatusPtr {
    // SAFETY: `verdict` has room for one.
    unsafe { verdict.write(OrtCompiledModelCompatibility::EP_NOT_APPLICABLE) };
    OrtStatusPtr::default()
}

/// Answers with no object. Our tensors are in the CPU's memory, for which ONNX Runtime has its own.
///
/// # Safety
/// `created` has room for a pointer.
unsafe fn create_none<T>(created: *mut *mut T) -> OrtStatusPtr {
    // SAFETY: it has room for a pointer.
    unsafe { created.write(ptr::null_mut()) };
    OrtStatusPtr::default()
}

unsafe extern "system" fn create_allocator(
    _: *mut OrtEpFactory,
    _memory: *const OrtMemoryInfo,
    _options: *const OrtKeyValuePairs,
    created: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    // SAFETY: `created` is the call's result.
    unsafe { create_none(created) }
}

extern "system" fn release_allocator(_: *mut OrtEpFactory, _: *mut OrtAllocator) {}

unsafe extern "system" fn create_data_transfer(
    _: *mut OrtEpFactory,
    created: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: `created` is the call's result.
    unsafe { create_none(created) }
}

extern "system" fn is_stream_aware(_: *const OrtEpFactory) -> bool {
    false
}

unsafe extern "system" fn create_sync_stream(
    _: *mut OrtEpFactory,
    _device: *const c_void,
    _options: *const OrtKeyValuePairs,
    created: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: `created` is the call's result.
    unsafe { create_none(created) }
}
