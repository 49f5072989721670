//! Safe views of ONNX Runtime's objects, through its table of C functions.

#![allow(unsafe_code)]

pub mod abi;
mod attribute;
mod graph;
mod kernel;
mod session;
mod tensor;
mod value;

use std::{
    ffi::{CStr, c_char},
    marker::PhantomData,
    ptr::{self, NonNull},
};

use ort_sys::{OrtApi, OrtStatusPtr};

pub use self::{
    attribute::{Attribute, AttributeValue},
    graph::{Graph, Node, Support},
    kernel::{Kernel, KernelContext},
    session::{Logger, SessionOptions},
    tensor::TensorType,
    value::{Value, ValueType},
};
use crate::error::{Error, Result};

/// The functions of the ONNX Runtime that has loaded us. They stay for as long as it can call us.
pub type Api = &'static OrtApi;

/// An object that ONNX Runtime owns, and keeps unchanged for `'a`.
pub struct Ref<'a, T> {
    api: Api,
    pointer: NonNull<T>,
    lifetime: PhantomData<&'a T>,
}

impl<T> Clone for Ref<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ref<'_, T> {}

/// One of the table's functions that writes a property of a `T`.
type Getter<T, V> = unsafe extern "system" fn(*const T, *mut V) -> OrtStatusPtr;
/// One that fills an array of a given length.
type ListGetter<T, V> = unsafe extern "system" fn(*const T, *mut V, usize) -> OrtStatusPtr;

impl<'a, T> Ref<'a, T> {
    /// # Safety
    /// `pointer` is null, or one of `api`'s objects that lives for `'a`.
    pub unsafe fn new(api: Api, pointer: *const T) -> Option<Self> {
        Some(Self { api, pointer: NonNull::new(pointer.cast_mut())?, lifetime: PhantomData })
    }

    fn raw(self) -> *mut T {
        self.pointer.as_ptr()
    }

    fn get<V: Default>(self, getter: Getter<T, V>) -> Result<V> {
        let mut value = V::default();
        // SAFETY: the object is alive, and a getter writes one `V`.
        check(self.api, unsafe { getter(self.raw(), &mut value) }).map(|()| value)
    }

    /// A property that is a C enum, as its number. A later ONNX Runtime may have more values than `E`.
    fn code<E>(self, getter: Getter<T, E>) -> Result<i32> {
        const { assert!(size_of::<E>() == size_of::<i32>()) };
        let mut code = 0;
        // SAFETY: the object is alive, and the getter writes one `E`, which is as large as `code`.
        check(self.api, unsafe { getter(self.raw(), (&raw mut code).cast()) }).map(|()| code)
    }

    fn text(self, getter: Getter<T, *const c_char>) -> Result<String> {
        // SAFETY: these getters give null or a C string that the object owns.
        self.get(getter).map(|pointer| unsafe { text(pointer) })
    }

    /// An object that this one owns, or that lives as long.
    fn part<U>(self, getter: Getter<T, *const U>) -> Result<Option<Ref<'a, U>>> {
        // SAFETY: getters that write a constant pointer lend what it points to.
        self.get(getter).map(|pointer| unsafe { Ref::new(self.api, pointer) })
    }

    fn list<V: Default + Clone>(
        self,
        count: Getter<T, usize>,
        fill: ListGetter<T, V>,
    ) -> Result<Vec<V>> {
        let mut items = vec![V::default(); self.get(count)?];
        // SAFETY: the object is alive, and `fill` writes no more items than it is told there are.
        check(self.api, unsafe { fill(self.raw(), items.as_mut_ptr(), items.len()) })
            .map(|()| items)
    }

    /// As [`Self::part`], for a list.
    fn parts<U>(
        self,
        count: Getter<T, usize>,
        fill: ListGetter<T, *const U>,
    ) -> Result<Vec<Option<Ref<'a, U>>>> {
        // SAFETY: getters that write constant pointers lend what they point to.
        let lent = |pointer| unsafe { Ref::new(self.api, pointer) };
        Ok(self.list(count, fill)?.into_iter().map(lent).collect())
    }

    /// An object that `getter` makes for us.
    fn make<U>(self, getter: Getter<T, *mut U>, release: Destructor<U>) -> Result<Owned<U>> {
        let pointer = required(NonNull::new(self.get(getter)?))?;
        Ok(Owned { api: self.api, pointer, release })
    }
}

type Destructor<T> = unsafe extern "system" fn(*mut T);

/// An object of ONNX Runtime's that we have to release.
struct Owned<T> {
    api: Api,
    pointer: NonNull<T>,
    release: Destructor<T>,
}

impl<T> Owned<T> {
    fn borrow(&self) -> Ref<'_, T> {
        Ref { api: self.api, pointer: self.pointer, lifetime: PhantomData }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and no `Ref` to it is left.
        unsafe { (self.release)(self.pointer.as_ptr()) }
    }
}

/// An object that the interface promises.
pub fn required<T>(object: Option<T>) -> Result<T> {
    object.ok_or_else(|| Error::Ort("ONNX Runtime has left out an object".to_owned()))
}

/// Releases what a call of `api` has just returned, and gives its error.
fn check(api: Api, OrtStatusPtr(status): OrtStatusPtr) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the status is ours, and its message is copied before it is released.
    unsafe {
        let message = text((api.GetErrorMessage)(status));
        (api.ReleaseStatus)(status);
        Err(Error::Ort(message))
    }
}

/// A status for ONNX Runtime to own.
pub fn status(api: Api, outcome: Result<()>) -> OrtStatusPtr {
    let Err(error) = outcome else { return OrtStatusPtr(ptr::null_mut()) };
    let message = c_text(&format!("fewmul: {error}"));
    // SAFETY: the message is a C string, which the function copies.
    unsafe { (api.CreateStatus)(error.code(), message.as_ptr()) }
}

fn c_text(text: &str) -> std::ffi::CString {
    std::ffi::CString::new(text.replace('\0', "")).expect("it has no NUL")
}

/// Copies a name. ONNX Runtime takes any bytes, so those that are not UTF-8 are escaped, which keeps them distinct.
///
/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: it is not null, so it is a C string.
    let bytes = unsafe { CStr::from_ptr(pointer) }.to_bytes();
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), str::to_owned)
}
