//! The kernel of one fused node.

use std::{ffi::c_void, ptr};

use ort_sys::{OrtKernelContext, OrtStatusPtr};

use super::guarded;
use crate::{
    group::Group,
    ort::{
        Api, Kernel, Ref,
        abi::{API_VERSION, OrtNodeComputeInfo},
        required,
    },
};

#[repr(C)]
pub struct ComputeInfo {
    table: OrtNodeComputeInfo,
    api: Api,
    group: Group,
}

impl ComputeInfo {
    pub fn new(api: Api, group: Group) -> Self {
        let (version, spare) = (API_VERSION, Default::default());
        Self {
            table: OrtNodeComputeInfo { version, create_state, compute, release_state, spare },
            api,
            group,
        }
    }
}

/// The group holds all that a run needs, so there is no further state.
unsafe extern "system" fn create_state(
    _: *mut OrtNodeComputeInfo,
    _context: *mut c_void,
    state: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: `state` has room for a pointer.
    unsafe { state.write(ptr::null_mut()) };
    OrtStatusPtr::default()
}

extern "system" fn release_state(_: *mut OrtNodeComputeInfo, _state: *mut c_void) {}

unsafe extern "system" fn compute(
    this: *mut OrtNodeComputeInfo,
    _state: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    fn shared<T: Sync>(object: &T) -> &T {
        object
    }
    // SAFETY: `this` is a `ComputeInfo`. Runs may overlap, so the group has to be `Sync`.
    let ComputeInfo { api, group, .. } = unsafe { &*this.cast::<ComputeInfo>() };
    guarded(api, || {
        // SAFETY: the context lives until we return, and this is its one kernel.
        shared(group).run(unsafe { Kernel::new(required(Ref::new(api, context))?) })
    })
}
