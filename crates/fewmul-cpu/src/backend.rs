//! What the CPU offers the compiler.

use std::sync::{Arc, LazyLock};

use fewmul_compiler::{
    Alternative, Backend, Candidate, Executable, Failure, Link, Offer, Peak, Step, Template,
};
use fewmul_ir::{
    Budget, NodeId, Op, TypedGraph,
    ops::{Binary, Statistic},
};

use crate::{
    Level,
    cost::{self, Machine},
    kernels::{
        tasks::Split,
        winograd::{Tile, WinogradSchedule},
    },
    layer::{self, Fused},
    lower::lower,
    program::Runtime,
    support,
    view::{BufferId, Layout, View},
    weights::{self, Form, WeightCache},
};

/// A further form has to pay for its packing within this many runs.
const RUNS_TO_REPAY: f64 = 50.0;

const ADD: Link = |op| *op == Op::Binary(Binary::Add);
const ACTIVATION: Link = |op| matches!(op, Op::Activation(_));
const POOL: Link = |op| matches!(op, Op::Pool(_));

/// Element-wise in its first operand, or in either for a binary one.
const CHAINS: Link = |op| {
    matches!(
        op,
        Op::Activation(_) | Op::BatchNorm(_) | Op::Binary(_) | Op::Dequantize(_) | Op::Quantize(_)
    )
};
const ARITHMETIC: Link = |op| CHAINS(op) || matches!(op, Op::Where(_));

static TEMPLATES: LazyLock<Vec<Template>> = LazyLock::new(|| {
    let other_layer: Link = |op| matches!(op, Op::ConvTranspose(_) | Op::MatMul(_) | Op::Resize(_));
    vec![
        Template::new("convolution", |op| matches!(op, Op::Conv(_)))
            .maybe(ADD)
            .maybe(ACTIVATION)
            .maybe(POOL),
        Template::new("layer", other_layer).maybe(ADD).maybe(ACTIVATION),
        Template::new("pooling", POOL).then(ACTIVATION),
        Template::new("element-wise", ARITHMETIC)
            .then(CHAINS)
            .maybe(CHAINS)
            .maybe(CHAINS)
            .maybe(CHAINS),
    ]
});

/// How a step runs.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    Layer(Algorithm),
    Arithmetic,
    Lanes,
    Movement,
    Recurrent,
    Resize,
}

/// The kernel of a convolution, a matrix product or a pooling.
#[derive(Clone, Copy, Debug)]
pub enum Algorithm {
    Direct(Split),
    Winograd(WinogradSchedule),
    Depthwise,
    Pool { statistic: Statistic, count_padding: bool },
}

impl Algorithm {
    pub fn form(self) -> Option<Form> {
        match self {
            Self::Direct(_) => Some(Form::Direct),
            Self::Winograd(schedule) => Some(Form::Winograd(schedule.tile)),
            Self::Depthwise => Some(Form::Depthwise),
            Self::Pool { .. } => None,
        }
    }
}

/// The CPU, with its threads and the weights that its plans have packed.
pub struct Cpu {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) weights: WeightCache,
    machine: Machine,
}

impl Cpu {
    /// `threads` counts the caller, and is at least 1.
    pub fn new(level: Level, threads: usize) -> Self {
        let machine = Machine::new(level.registers(), threads);
        Self {
            runtime: Arc::new(Runtime::new(level, threads)),
            weights: WeightCache::default(),
            machine,
        }
    }

    /// The vector level of the kernels.
    pub fn level(&self) -> Level {
        self.runtime.level
    }

    /// All that the costs assume about this machine. Choices carry over where it is the same.
    pub fn hardware(&self) -> String {
        let Machine { threads, private_cache, .. } = self.machine;
        format!(
            "{}, {threads} threads, {} KiB of private cache",
            self.level().name(),
            private_cache / 1024.0
        )
    }

    /// Measures what the threads can do together.
    pub fn measure_peak(&self) -> Result<Peak, Failure> {
        crate::kernels::peak::measure(&self.runtime)
    }

    /// Charges each candidate for the packing that it needs. `held` has the forms that the weights
    /// are in already, unless they are not constant.
    fn price_packing(&self, offer: &mut Offer<Choice>, held: Option<&[Form]>) {
        for candidate in &mut offer.candidates {
            let packing = cost::packing_seconds(&self.machine, candidate.weight_bytes);
            match held {
                None => candidate.seconds += packing,
                Some(held)
                    if held.is_empty() || form(candidate).is_some_and(|f| held.contains(&f)) => {}
                Some(_) => candidate.seconds += packing / RUNS_TO_REPAY,
            }
        }
    }
}

/// Whether each node of a chain works on the previous one's result, element for element.
fn is_one_pass(graph: &TypedGraph, nodes: &[NodeId]) -> bool {
    nodes.array_windows().all(|&[previous, id]| {
        let is_data = matches!(graph[id].op, Op::Binary(_)) || graph[id].inputs[0] == previous;
        is_data && graph.shape(id) == graph.shape(previous)
    })
}

fn form(candidate: &Candidate<Choice>) -> Option<Form> {
    if let Choice::Layer(algorithm) = candidate.choice { algorithm.form() } else { None }
}

/// Keeps weights to two packed forms, however many input sizes a session meets. One of the two is a
/// large tile, so that a few small inputs cannot leave the large ones with a slow algorithm.
///
/// The exception is a layer that can use neither, because it shares its weights with others.
fn limit_forms(offer: &mut Offer<Choice>, held: &[Form], is_alone: bool) {
    let is_large = |form: Form| matches!(form, Form::Winograd(tile) if tile > Tile::F2);
    let allowed = |candidate: &Candidate<Choice>| {
        form(candidate).is_none_or(|form| match *held {
            [] => true,
            [first] => form == first || is_large(first) || is_large(form),
            _ => held.contains(&form),
        })
    };
    if is_alone && !offer.candidates.iter().any(allowed) {
        return;
    }
    for dropped in offer.candidates.extract_if(.., |candidate| !allowed(candidate)) {
        let reason = "the weights are packed in other forms already";
        offer.declined.push(Alternative::new(dropped.algorithm, reason));
    }
}

impl Backend for Cpu {
    type Choice = Choice;

    fn device(&self) -> &'static str {
        "cpu"
    }

    fn declines(&self, graph: &TypedGraph, id: NodeId) -> Option<String> {
        support::objection(graph, id)
    }

    fn templates(&self) -> &[Template] {
        &TEMPLATES
    }

    fn offer(
        &self,
        graph: &TypedGraph,
        nodes: &[NodeId],
        preferred: Option<&str>,
    ) -> Offer<Choice> {
        let (head, op) = (nodes[0], &graph[nodes[0]].op);
        let glue = |choice| cost::glue(&self.machine, graph, nodes, choice);
        if ARITHMETIC(op) {
            return if is_one_pass(graph, nodes) {
                glue(Choice::Arithmetic)
            } else {
                Offer::default()
            };
        }
        let Some(fused) = Fused::of(graph, nodes) else { return Offer::default() };
        let Some(geometry) = layer::geometry(graph, head) else {
            return glue(match op {
                Op::Reduce(_) | Op::Softmax(_) | Op::Standardize(_) => Choice::Lanes,
                Op::Recurrent(_) => Choice::Recurrent,
                Op::Resize(_) => Choice::Resize,
                _ => Choice::Movement,
            });
        };
        // The depthwise kernel skips the padding, whose zeros times an infinite weight would be NaN.
        let is_finite = |&id: &NodeId| {
            graph
                .constant(id)
                .and_then(|w| w.values::<f32>().ok())
                .is_none_or(|w| w.iter().all(|w| w.is_finite()))
        };
        let is_depthwise =
            geometry.is_depthwise() && graph[head].inputs.get(1).is_none_or(is_finite);
        let mut offer = cost::layer(&self.machine, op, &geometry, fused, is_depthwise);
        if let Some(name) = preferred {
            let alone = cost::layer(&self.machine, op, &geometry, Fused::default(), is_depthwise);
            if alone.candidates.iter().any(|c| c.algorithm.starts_with(name)) {
                offer.candidates.retain(|c| c.algorithm.starts_with(name));
            }
        }
        if let Some(&weights) = graph[head].inputs.get(1) {
            let held = graph.constant(weights).and_then(|tensor| {
                let whole = View::dense(BufferId(0), tensor.shape(), Layout::Plain);
                let reading = weights::reading(&layer::filter_view(
                    graph,
                    head,
                    &geometry,
                    &whole,
                    View::reshape,
                )?);
                Some(Vec::from_iter(
                    self.weights.forms(tensor, &reading).iter().map(|packed| packed.form),
                ))
            });
            self.price_packing(&mut offer, held.as_deref());
            limit_forms(&mut offer, &held.unwrap_or_default(), nodes.len() == 1);
        }
        offer
    }

    fn lower(
        &self,
        graph: &TypedGraph,
        steps: &[Step<Choice>],
        budget: &mut Budget,
    ) -> Result<Box<dyn Executable>, Failure> {
        self.weights.forget_unused();
        Ok(Box::new(lower(self, graph, steps, budget)?))
    }
}
