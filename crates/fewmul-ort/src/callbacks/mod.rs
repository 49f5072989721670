//! The functions that ONNX Runtime calls. Each of its objects is the first field of one of ours, so a pointer to
//! the one is a pointer to the other.
//!
//! Every function here relies on the plugin interface: `this` is an object that we have made and that has not been
//! released, other objects live until the call returns, and arrays and results have the room that is stated.

#![allow(unsafe_code)]

mod compute;
mod ep;
mod factory;

use std::{
    ffi::CStr,
    panic::{self, AssertUnwindSafe},
};

use ort_sys::OrtStatusPtr;

use crate::{
    error::{Error, Result},
    ort::{self, Api},
    settings,
};

const NAME: &CStr = settings::PROVIDER_NAME;

/// Runs a callback's body, and turns its error or its panic into a status.
fn guarded(api: Api, body: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    ort::status(
        api,
        outcome.unwrap_or_else(|bug| {
            Err(Error::Panic(fewmul::internal::panic_text(&*bug).to_owned()))
        }),
    )
}

/// Drops what a callback releases. It has no way to report a panic, but the panic's message has been printed.
fn dispose<T>(object: T) {
    _ = panic::catch_unwind(AssertUnwindSafe(|| drop(object)));
}

#[cfg(test)]
mod tests {
    use std::ffi::{CString, c_char};

    use ort_sys::{OrtApi, OrtErrorCode};

    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        unsafe extern "system" fn create_status(
            _: OrtErrorCode,
            message: *const c_char,
        ) -> OrtStatusPtr {
            // SAFETY: `ort::status` passes a C string.
            OrtStatusPtr(unsafe { CStr::from_ptr(message) }.to_owned().into_raw().cast())
        }
        let api =
            Box::leak(Box::new(OrtApi { CreateStatus: create_status, ..ort_sys::stub::api() }));
        assert!(guarded(api, || Ok(())).0.is_null());
        let status = guarded(api, || panic!("a \0bug"));
        // SAFETY: `create_status` has made it from a `CString`.
        let message = unsafe { CString::from_raw(status.0.cast()) };
        assert_eq!(&*message, c"fewmul: internal error: a bug");
    }
}
