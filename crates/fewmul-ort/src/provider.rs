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
    release::Release,
    settings::Settings,
    threads::Threads,
    translate::{Operands, Translator},
};

pub struct Provider<'session> {
    loader: PartLoader,
    logger: Logger<'session>,
    threads: Arc<Threads>,
    release: Release,
    /// Whether the last claim was for every node.
    is_whole_graph: bool,
    has_compiled: bool,
}

impl<'session> Provider<'session> {
    pub fn new(
        options: SessionOptions,
        logger: Logger<'session>,
        release: Release,
    ) -> Result<Self> {
        let Settings { options, threads } = Settings::parse(&options.entries()?)?;
        let loader = PartLoader::new(&options)?;
        let threads = Arc::new(Threads::new(loader.threads(), threads > 0));
        Ok(Self { loader, logger, threads, release, is_whole_graph: false, has_compiled: false })
    }

    /// Tells ONNX Runtime which nodes of `graph` we run, and logs why we do not run the others.
    pub fn claim<'g>(&mut self, graph: Graph<'g>, support: Support<'g>) -> Result<()> {
        // A branch or a body is offered before the graph around it. We take it with its node or not at all, since
        // ONNX Runtime may copy it later, which breaks a fused node.
        if graph.is_nested()? {
            return Ok(());
        }
        // The graph is offered again after ONNX Runtime has inlined what nobody took. Release 1.23 would give new
        // groups the names of the old ones, and fail.
        if self.has_compiled {
            return Ok(());
        }
        let Capability { mut groups, refusals } = Capability::of(graph, self.release)?;
        let log = |level, message: String| self.logger.log(level, "GetCapability", &message);
        for (node, reason) in refusals {
            if !node.provider()?.is_empty() {
                continue;
            }
            log(
                INFO,
                format!("fewmul leaves node '{}' ({}): {reason}", node.name()?, node.op_type()?),
            )?;
        }
        let all = graph.nodes()?.len();
        if !self.release.can_split() && groups.iter().any(|group| group.len() < all) {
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
        self.is_whole_graph = taken == all;
        groups.iter().try_for_each(|group| support.fuse(group))
    }

    /// Takes each group as a graph, with the node that it was fused into.
    pub fn compile(&mut self, fused: &[(Graph, Node)]) -> Result<Vec<Group>> {
        self.has_compiled = true;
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
                    let group = Group::new(session, node, Arc::clone(&self.threads))?;
                    group.prepare(&inputs, self.is_whole_graph).map(|()| group)
                })
                .collect()
        })
    }
}
