//! A program's kernels as one graph, which the host starts with one call.

use std::{sync::Arc, time::Duration};

use fewmul_compiler::DeviceError;

use super::{Call, Frame, Program};
use crate::{Device, Outcome, device::Allocation, driver::GraphHandle};

/// It has its kernels and their addresses built in, so its user keeps those alive while it runs.
pub struct Graph {
    device: Arc<Device>,
    handle: GraphHandle,
}

impl Graph {
    pub(super) fn new<'a>(
        device: &Arc<Device>,
        calls: impl Iterator<Item = &'a Call>,
        frame: Frame,
    ) -> Outcome<Self> {
        let calls = Vec::from_iter(calls.map(|call| (call, call.arguments_in(frame))));
        let launches = calls.iter().map(|(call, arguments)| call.with(arguments, None));
        let handle = device.driver()?.build_graph(&Vec::from_iter(launches))?;
        Ok(Self { device: Arc::clone(device), handle })
    }

    pub fn launch(&self) -> Outcome<()> {
        self.device.driver()?.launch_graph(self.handle)
    }

    /// The times of `count` runs by the device's clock, without the host's part in a launch.
    pub fn time(&self, count: usize) -> Outcome<Vec<Duration>> {
        let timed = |_| {
            // This keeps the device busy while the host queues the events and the timed run.
            if self.device.is_real() {
                self.launch()?;
            }
            self.device.driver()?.time(&mut || self.launch())
        };
        (0..count).map(timed).collect()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.device.give_back(|driver| driver.destroy_graph(self.handle));
    }
}

/// A program's graph for one block of the arena.
pub struct ArenaGraph {
    /// That block's [`Allocation::serial`].
    block: u64,
    /// `None` if the device had no memory for it.
    graph: Option<Graph>,
}

impl Program {
    /// Starts all the kernels as a graph, which is built again whenever the arena has moved. Returns false
    /// if there is no room for one.
    pub(super) fn launch_graph(&self, arena: &Allocation) -> Outcome<bool> {
        let mut kept = self.graph.lock();
        kept.take_if(|own| own.block != arena.serial);
        if kept.is_none() {
            let graph = match Graph::new(&self.device, self.calls(), Frame::of(arena)) {
                Err(DeviceError::OutOfMemory { .. }) => None,
                outcome => Some(outcome?),
            };
            *kept = Some(ArenaGraph { block: arena.serial, graph });
        }
        let graph = kept.as_ref().and_then(|own| own.graph.as_ref());
        graph.map_or(Ok(false), |graph| graph.launch().map(|()| true))
    }
}
