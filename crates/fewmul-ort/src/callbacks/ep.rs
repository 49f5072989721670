//! The execution provider of one session.

use std::ffi::c_char;

use ort_sys::{OrtGraph, OrtNode, OrtStatusPtr};

use super::{NAME, compute::ComputeInfo, dispose, guarded};
use crate::{
    error::Result,
    ort::{
        Api, Ref,
        abi::{API_VERSION, OrtEp, OrtEpGraphSupportInfo, OrtNodeComputeInfo},
        required,
    },
    provider::Provider,
};

#[repr(C)]
pub struct Ep {
    table: OrtEp,
    api: Api,
    /// Its logger lives as long as the session, which releases the provider first.
    provider: Provider<'static>,
}

impl Ep {
    pub fn new(api: Api, provider: Provider<'static>) -> Self {
        let (version, optional, spare) = (API_VERSION, Default::default(), Default::default());
        let table = OrtEp {
            version,
            get_name,
            get_capability,
            compile,
            release_node_compute_infos,
            optional,
            spare,
        };
        Self { table, api, provider }
    }
}

extern "system" fn get_name(_: *const OrtEp) -> *const c_char {
    NAME.as_ptr()
}

unsafe extern "system" fn get_capability(
    this: *mut OrtEp,
    graph: *const OrtGraph,
    support: *mut OrtEpGraphSupportInfo,
) -> OrtStatusPtr {
    // SAFETY: `this` is an `Ep`, which a session's loading uses from one thread.
    let Ep { api, provider, .. } = unsafe { &mut *this.cast::<Ep>() };
    let api = *api;
    guarded(api, || {
        // SAFETY: both live until we return.
        let (graph, support) = unsafe { (Ref::new(api, graph), Ref::new(api, support)) };
        provider.claim(required(graph)?, required(support)?)
    })
}

unsafe extern "system" fn compile(
    this: *mut OrtEp,
    graphs: *const *const OrtGraph,
    fused_nodes: *const *const OrtNode,
    count: usize,
    infos: *mut *mut OrtNodeComputeInfo,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    // SAFETY: `this` is an `Ep`, which a session's loading uses from one thread.
    let Ep { api, provider, .. } = unsafe { &mut *this.cast::<Ep>() };
    let api = *api;
    guarded(api, || {
        // SAFETY: both arrays have `count` objects, which live until we return.
        let fused = |at| unsafe {
            Ok((
                required(Ref::new(api, *graphs.add(at)))?,
                required(Ref::new(api, *fused_nodes.add(at)))?,
            ))
        };
        let groups = provider.compile(&(0..count).map(fused).collect::<Result<Vec<_>>>()?)?;
        for (at, group) in (0..count).zip(groups) {
            // SAFETY: the array has room for `count` pointers.
            unsafe {
                *infos.add(at) = Box::into_raw(Box::new(ComputeInfo::new(api, group))).cast()
            };
        }
        Ok(())
    })
}

unsafe extern "system" fn release_node_compute_infos(
    _: *mut OrtEp,
    infos: *mut *mut OrtNodeComputeInfo,
    count: usize,
) {
    for at in 0..count {
        // SAFETY: the array has `count` items. Each is released once, and is a box from `compile` unless that failed.
        dispose(unsafe {
            (*infos.add(at)).cast::<ComputeInfo>().as_mut().map(|info| Box::from_raw(info))
        });
    }
}
