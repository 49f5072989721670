//! A session's options and its log.

use std::{ptr, slice};

use ort_sys::{OrtLogger, OrtLoggingLevel, OrtSessionOptions, os_char};

use super::{Ref, c_text, check, text};
use crate::error::Result;

pub type SessionOptions<'a> = Ref<'a, OrtSessionOptions>;
pub type Logger<'a> = Ref<'a, OrtLogger>;

impl SessionOptions<'_> {
    /// Each configuration entry's key and value.
    pub fn entries(self) -> Result<Vec<(String, String)>> {
        let pairs =
            self.make(self.api.GetSessionOptionsConfigEntries, self.api.ReleaseKeyValuePairs)?;
        let (mut keys, mut values, mut count) = (ptr::null(), ptr::null(), 0);
        // SAFETY: `pairs` owns two arrays of `count` C strings, which are null only if they are empty.
        unsafe {
            (self.api.GetKeyValuePairs)(pairs.borrow().raw(), &mut keys, &mut values, &mut count);
            if count == 0 {
                return Ok(Vec::new());
            }
            let [keys, values] = [keys, values].map(|list| slice::from_raw_parts(list, count));
            Ok(keys.iter().zip(values).map(|(&key, &value)| (text(key), text(value))).collect())
        }
    }
}

impl Logger<'_> {
    /// Logs under the name of the `stage` that has something to say.
    pub fn log(self, level: OrtLoggingLevel, stage: &str, message: &str) -> Result<()> {
        let file = Vec::from_iter(b"fewmul\0".iter().map(|&byte| byte as os_char));
        let (message, stage) = (c_text(message), c_text(stage));
        let log = self.api.Logger_LogMessage;
        // SAFETY: all three texts end with a NUL, and are not kept.
        check(self.api, unsafe {
            log(self.raw(), level, message.as_ptr(), file.as_ptr(), 0, stage.as_ptr())
        })
    }
}
