//! The structs of `onnxruntime_ep_c_api.h` at API version 23, which `ort-sys` does not declare.
//!
//! Later versions only add slots at their ends, and go by `version` to know which a plugin has.

use std::ffi::{c_char, c_void};

use ort_sys::{
    OrtAllocator, OrtCompiledModelCompatibility, OrtEpDevice, OrtGraph, OrtHardwareDevice,
    OrtKernelContext, OrtKeyValuePairs, OrtLogger, OrtMemoryInfo, OrtNode, OrtSessionOptions,
    OrtStatusPtr,
};

pub const API_VERSION: u32 = 23;

/// Null slots after those of our version, in case a later ONNX Runtime reads one without asking for the version.
pub type Spare = [usize; 32];

#[repr(C)]
pub struct OrtEpGraphSupportInfo([u8; 0]);

#[repr(C)]
pub struct OrtEpFactory {
    pub version: u32,
    pub get_name: unsafe extern "system" fn(*const Self) -> *const c_char,
    pub get_vendor: unsafe extern "system" fn(*const Self) -> *const c_char,
    pub get_supported_devices: unsafe extern "system" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        usize,
        *mut *mut OrtEpDevice,
        usize,
        *mut usize,
    ) -> OrtStatusPtr,
    pub create_ep: unsafe extern "system" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        *const *const OrtKeyValuePairs,
        usize,
        *const OrtSessionOptions,
        *const OrtLogger,
        *mut *mut OrtEp,
    ) -> OrtStatusPtr,
    pub release_ep: unsafe extern "system" fn(*mut Self, *mut OrtEp),
    pub get_vendor_id: unsafe extern "system" fn(*const Self) -> u32,
    pub get_version: unsafe extern "system" fn(*const Self) -> *const c_char,
    pub validate_compiled_model: unsafe extern "system" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        usize,
        *const c_char,
        *mut OrtCompiledModelCompatibility,
    ) -> OrtStatusPtr,
    pub create_allocator: unsafe extern "system" fn(
        *mut Self,
        *const OrtMemoryInfo,
        *const OrtKeyValuePairs,
        *mut *mut OrtAllocator,
    ) -> OrtStatusPtr,
    pub release_allocator: unsafe extern "system" fn(*mut Self, *mut OrtAllocator),
    pub create_data_transfer:
        unsafe extern "system" fn(*mut Self, *mut *mut c_void) -> OrtStatusPtr,
    pub is_stream_aware: unsafe extern "system" fn(*const Self) -> bool,
    pub create_sync_stream: unsafe extern "system" fn(
        *mut Self,
        *const c_void,
        *const OrtKeyValuePairs,
        *mut *mut c_void,
    ) -> OrtStatusPtr,
    pub spare: Spare,
}

#[repr(C)]
pub struct OrtEp {
    pub version: u32,
    pub get_name: unsafe extern "system" fn(*const Self) -> *const c_char,
    pub get_capability: unsafe extern "system" fn(
        *mut Self,
        *const OrtGraph,
        *mut OrtEpGraphSupportInfo,
    ) -> OrtStatusPtr,
    pub compile: unsafe extern "system" fn(
        *mut Self,
        *const *const OrtGraph,
        *const *const OrtNode,
        usize,
        *mut *mut OrtNodeComputeInfo,
        *mut *mut OrtNode,
    ) -> OrtStatusPtr,
    pub release_node_compute_infos:
        unsafe extern "system" fn(*mut Self, *mut *mut OrtNodeComputeInfo, usize),
    /// For layouts, dynamic options, the start and end of a run, allocators, streams and compiled models.
    pub optional: [usize; 8],
    pub spare: Spare,
}

#[repr(C)]
pub struct OrtNodeComputeInfo {
    pub version: u32,
    pub create_state:
        unsafe extern "system" fn(*mut Self, *mut c_void, *mut *mut c_void) -> OrtStatusPtr,
    pub compute:
        unsafe extern "system" fn(*mut Self, *mut c_void, *mut OrtKernelContext) -> OrtStatusPtr,
    pub release_state: unsafe extern "system" fn(*mut Self, *mut c_void),
    pub spare: Spare,
}

#[repr(C)]
pub struct OrtNodeFusionOptions {
    pub version: u32,
    pub drop_constant_initializers: bool,
}

/// The start of the table that `GetEpApi` gives.
#[repr(C)]
pub struct OrtEpApi {
    pub create_ep_device: unsafe extern "system" fn(
        *mut OrtEpFactory,
        *const OrtHardwareDevice,
        *const OrtKeyValuePairs,
        *const OrtKeyValuePairs,
        *mut *mut OrtEpDevice,
    ) -> OrtStatusPtr,
    pub release_ep_device: unsafe extern "system" fn(*mut OrtEpDevice),
    pub add_nodes_to_fuse: unsafe extern "system" fn(
        *mut OrtEpGraphSupportInfo,
        *const *const OrtNode,
        usize,
        *const OrtNodeFusionOptions,
    ) -> OrtStatusPtr,
}

impl OrtEpApi {
    pub fn of(api: &ort_sys::OrtApi) -> &Self {
        // SAFETY: the table is static, and has begun with these slots since version 23.
        unsafe { &*(api.GetEpApi)().cast() }
    }
}
