//! Launches that are captured once and replayed, as CUDA and HIP both have them.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulonglong};

use super::{Context, Opaque, STREAM_NON_BLOCKING};
use crate::{
    Outcome,
    driver::Stream,
    library::{checked, functions},
};

/// Other threads may go on allocating during such a capture. It has the same value in both.
const CAPTURE_MODE_THREAD_LOCAL: c_int = 1;

functions!(Graphs {
    begin_capture(Opaque, c_int);
    end_capture(Opaque, *mut Opaque);
    destroy_stream(Opaque);
    instantiate(*mut Opaque, Opaque, c_ulonglong);
    destroy(Opaque);
    launch(Opaque, Opaque);
    destroy_executable(Opaque);
});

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
        let (api, [mut stream, mut graph, mut executable]) = (context.graphs(), [0; 3]);
        // SAFETY: the calls write the three locals. Each handle is used only once it has been made, and
        // destroyed after its last use. A graph that is still running is freed when it ends.
        unsafe {
            // On the device's own stream, the launches of other threads would be captured too.
            checked!(context, context.common().create_stream, &mut stream, STREAM_NON_BLOCKING)?;
            let mut outcome =
                checked!(context, api.begin_capture, stream, CAPTURE_MODE_THREAD_LOCAL)
                    .and_then(|()| {
                        work(Some(stream)).and(checked!(
                            context,
                            api.end_capture,
                            stream,
                            &mut graph
                        ))
                    })
                    .and_then(|()| checked!(context, api.instantiate, &mut executable, graph, 0))
                    .and_then(|()| user(&Graph { context, executable }));
            let made = [
                (executable, &api.destroy_executable),
                (graph, &api.destroy),
                (stream, &api.destroy_stream),
            ];
            for (handle, destroy) in made.into_iter().filter(|(handle, _)| *handle != 0) {
                let destroyed = checked!(context, destroy, handle);
                outcome = outcome.and_then(|value| destroyed.map(|()| value));
            }
            outcome
        }
    }

    /// Starts a replay on one of the device's streams.
    pub fn launch(&self, stream: Stream) -> Outcome<()> {
        // SAFETY: the graph lives as long as `self`, and so do the kernels and the memory that `work` borrows.
        unsafe { checked!(self.context, self.context.graphs().launch, self.executable, stream) }
    }
}
