//! Launches that are captured once and replayed, as CUDA and HIP both have them.

#![allow(unsafe_code)]

use std::ffi::c_int;

use super::{Context, Opaque, STREAM_NON_BLOCKING};
use crate::{Outcome, driver::Stream, library::checked};

/// Other threads may go on allocating during such a capture. It has the same value in CUDA and HIP.
const CAPTURE_MODE_THREAD_LOCAL: c_int = 1;

/// A graph that is ready to be launched.
pub struct Graph<'a, C> {
    context: &'a C,
    executable: Opaque,
}

impl<C: Context> Graph<'_, C> {
    /// Captures what `work` launches, and lends that to `user`. The device has to be current.
    pub fn with_captured<T>(
        context: &C,
        work: &mut dyn FnMut(Option<Stream>) -> Outcome<()>,
        user: impl FnOnce(&Graph<C>) -> Outcome<T>,
    ) -> Outcome<T> {
        let (api, [mut stream, mut graph, mut executable]) = (context.common(), [0; 3]);
        // SAFETY: the pointers are to the three locals. This block uses each handle only once it is made, and
        // destroys it after its last use. A graph that is still running is freed when it ends.
        unsafe {
            // On the device's own stream, the launches of other threads would be captured too.
            checked!(context, api.create_stream, &mut stream, STREAM_NON_BLOCKING)?;
            let capture = || {
                checked!(context, api.begin_capture, stream, CAPTURE_MODE_THREAD_LOCAL)?;
                work(Some(stream)).and(checked!(context, api.end_capture, stream, &mut graph))?;
                checked!(context, api.instantiate, &mut executable, graph, 0)?;
                user(&Graph { context, executable })
            };
            let mut outcome = capture();
            let destructors = [&api.destroy_executable, &api.destroy_graph, &api.destroy_stream];
            let made = [executable, graph, stream].into_iter().zip(destructors);
            for (handle, destroy) in made.filter(|(handle, _)| *handle != 0) {
                let destroyed = checked!(context, destroy, handle);
                outcome = outcome.and_then(|value| destroyed.map(|()| value));
            }
            outcome
        }
    }

    /// Starts a replay on one of the device's streams.
    pub fn launch(&self, stream: Stream) -> Outcome<()> {
        // SAFETY: `with_captured` keeps the graph while it lends `self`, and its `work` borrows the kernels
        // and the memory for as long.
        unsafe {
            checked!(self.context, self.context.common().launch_graph, self.executable, stream)
        }
    }
}
