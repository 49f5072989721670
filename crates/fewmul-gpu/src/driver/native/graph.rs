//! Graphs of kernels, as CUDA and HIP both have them.
//!
//! They are built node by node. Capturing a stream would be shorter, but for as long as that lasts, a
//! wait for the whole device fails in every other thread of the process.

#![allow(unsafe_code)]

use std::{
    ffi::{c_uint, c_void},
    ptr,
};

use fewmul_compiler::DeviceError;

use super::{Context, Opaque};
use crate::{Outcome, driver::Launch, library::checked};

/// A [`Launch`] in the drivers' types.
#[derive(Clone, Copy)]
pub struct RawLaunch {
    pub function: Opaque,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    /// The kernel's one parameter, which is a struct of addresses.
    pub parameters: *mut *mut c_void,
}

impl RawLaunch {
    /// Lends it to `work`, since its parameters live no longer.
    pub fn with<T>(launch: &Launch, work: impl FnOnce(Self) -> Outcome<T>) -> Outcome<T> {
        let too_large = |_| DeviceError::Failed(format!("{} blocks are too many", launch.blocks));
        let mut addresses =
            Vec::from_iter(launch.arguments.iter().map(|argument| argument.address));
        let mut parameters = [addresses.as_mut_ptr().cast::<c_void>()];
        work(Self {
            function: launch.handle.function,
            grid: [c_uint::try_from(launch.blocks).map_err(too_large)?, 1, 1],
            block: [launch.threads as c_uint, 1, 1],
            shared_bytes: launch.shared_bytes as c_uint,
            parameters: parameters.as_mut_ptr(),
        })
    }
}

/// An executable graph in which each of `launches` follows the one before. The device has to be current.
pub fn build<C: Context>(context: &C, launches: &[Launch]) -> Outcome<Opaque> {
    let (api, mut graph, mut executable) = (context.common(), 0, 0);
    // SAFETY: the only pointer is to the local `graph`.
    unsafe { checked!(context, api.create_graph, &mut graph, 0) }?;
    let append = |last: Option<Opaque>, launch| {
        RawLaunch::with(launch, |raw| {
            let (mut node, kernel) = (0, C::kernel_node(raw));
            let before = last.as_ref().map_or(ptr::null(), ptr::from_ref);
            let (count, kernel) = (usize::from(last.is_some()), ptr::from_ref(&kernel).cast());
            // SAFETY: `kernel` has this vendor's layout, and the call copies it and the parameters that it
            // points to. `before` has `count` nodes of this graph.
            unsafe { checked!(context, api.add_kernel, &mut node, graph, before, count, kernel) }?;
            Ok(Some(node))
        })
    };
    let built = launches.iter().try_fold(None, append).and_then(|_| {
        // SAFETY: the graph has been made above, and the only pointer is to the local `executable`.
        unsafe { checked!(context, api.instantiate, &mut executable, graph, 0) }
    });
    // SAFETY: nothing uses the graph from here on, since an executable is a copy of it.
    let destroyed = unsafe { checked!(context, api.destroy_graph, graph) };
    if built.is_ok() && destroyed.is_err() {
        // SAFETY: the executable has just been made, and no caller gets it.
        return destroyed
            .and(unsafe { checked!(context, api.destroy_executable, executable) })
            .map(|()| 0);
    }
    built.map(|()| executable)
}
