//! What the plugin does while a session loads: it claims groups of nodes, and then compiles them.

use std::sync::Arc;

use fewmul::internal::{PartLoader, without_threads};
use ort_sys::OrtLoggingLevel::{
    ORT_LOGGING_LEVEL_INFO as INFO, ORT_LOGGING_LEVEL_WARNING as WARNING,
};

use crate::{
    capability::Capability,
    error::Result,
    group::Group,
    ort::{Graph, Logger, Node, SessionOptions, Support},
    settings::Settings,
    threads::Threads,
    translate::{Operands, Translator},
};

/// It puts copies between its own nodes and a plugin's, and then fails the session because it has no kernel for them.
const RELEASE_WITHOUT_SPLITS: &str = "1.23.0";

pub struct Provider<'session> {
    loader: PartLoader,
    logger: Logger<'session>,
    threads: Arc<Threads>,
    can_split: bool,
}

impl<'session> Provider<'session> {
    /// `release` is ONNX Runtime's.
    pub fn new(options: SessionOptions, logger: Logger<'session>, release: &str) -> Result<Self> {
        let Settings { options, threads } = Settings::parse(&options.entries()?)?;
        let loader = PartLoader::new(&options)?;
        let threads = Arc::new(Threads::new(loader.threads(), threads > 0));
        Ok(Self { loader, logger, threads, can_split: release != RELEASE_WITHOUT_SPLITS })
    }

    /// Tells ONNX Runtime which nodes of `graph` we run, and logs why we do not run the others.
    pub fn claim<'g>(&self, graph: Graph<'g>, support: Support<'g>) -> Result<()> {
        let Capability { mut groups, refusals } = Capability::of(graph)?;
        let log = |level, message: String| self.logger.log(level, "GetCapability", &message);
        for (node, reason) in refusals {
            log(
                INFO,
                format!("fewmul leaves node '{}' ({}): {reason}", node.name()?, node.op_type()?),
            )?;
        }
        let all = graph.nodes()?.len();
        if !self.can_split && groups.iter().any(|group| group.len() < all) {
            groups.clear();
            log(
                WARNING,
                "fewmul takes no nodes, since only ONNX Runtime 1.23.1 and later can split a graph"
                    .to_owned(),
            )?;
        }
        let (taken, noun) =
            (groups.concat().len(), if groups.len() == 1 { "group" } else { "groups" });
        log(INFO, format!("fewmul takes {taken} of {all} nodes, in {} {noun}", groups.len()))?;
        groups.iter().try_for_each(|group| support.fuse(group))
    }

    /// Takes each group as a graph, with the node that it was fused into.
    pub fn compile(&mut self, fused: &[(Graph, Node)]) -> Result<Vec<Group>> {
        let (mut models, mut inputs) = (Vec::new(), Vec::new());
        for &(graph, node) in fused {
            let nodes = graph.nodes()?;
            let operands = Operands::of(&nodes)?;
            let outputs = Vec::from_iter(node.outputs()?.into_iter().flatten());
            models.push(Translator::new(graph)?.model(&nodes, &operands, &outputs)?);
            inputs.push(operands.fed);
        }
        // ONNX Runtime lends its threads only to a run.
        without_threads(|| {
            let sessions = self.loader.load(&models)?.into_iter().zip(fused).zip(inputs);
            sessions
                .map(|((session, &(_, node)), inputs)| {
                    Group::new(session, node, &inputs, Arc::clone(&self.threads))
                })
                .collect()
        })
    }
}
