//! Loads the parts of one model, when another runtime runs the nodes between them.

use fewmul_onnx::InMemory;

use crate::{Error, Options, Session, load, planner::Planner};

/// Makes sessions that share their threads, their arena and their memory limit.
pub struct PartLoader(Planner);

impl PartLoader {
    /// Opens the options' device.
    pub fn new(options: &Options) -> Result<Self, Error> {
        Planner::new(options).map(Self)
    }

    /// How many threads the sessions plan for.
    pub fn threads(&self) -> usize {
        self.0.describe().threads
    }

    /// A session for each part. All are imported before any is planned, so that each plan leaves room for the
    /// others' weights.
    pub fn load(&mut self, parts: &[InMemory]) -> Result<Vec<Session>, Error> {
        let sources = parts.iter().map(|part| load::from_memory(part, &mut self.0.budget));
        let sources = sources.collect::<Result<Vec<_>, _>>()?;
        sources
            .into_iter()
            .map(|source| Session::with_planner(self.0.sibling(), None, source))
            .collect()
    }
}
