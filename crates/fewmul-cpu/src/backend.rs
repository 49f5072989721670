//! What the CPU offers the compiler.

use std::sync::Arc;

use fewmul_compiler::{
    Alternative, Backend, Candidate, Executable, Failure, Link, Offer, Step, Template,
};
use fewmul_ir::{
    DType, NodeId, Op, TypedGraph,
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
    view::BufferId,
    weights::{self, Form, WeightCache},
};

/// A further form has to pay for its packing within this many runs.
const RUNS_TO_REPAY: f64 = 50.0;

const ADD: Link = |op| *op == Op::Binary(Binary::Add);
const ACTIVATION: Link = |op| matches!(op, Op::Activation(_));
const POOL: Link = |op| matches!(op, Op::Pool(_));

const TEMPLATES: [Template; 3] = [
    Template { head: |op| matches!(op, Op::Conv(_)), tail: &[ADD, ACTIVATION, POOL] },
    Template {
        head: |op| matches!(op, Op::ConvTranspose(_) | Op::MatMul(_)),
        tail: &[ADD, ACTIVATION],
    },
    Template {
        head: |op| matches!(op, Op::Binary(_) | Op::BatchNorm(_) | Op::Pool(_)),
        tail: &[ACTIVATION],
    },
];

/// How a step runs.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    Layer(Algorithm),
    Glue,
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
        let node = &graph[id];
        let mut data = [id, node.inputs[0]].into_iter();
        if let Some(other) = data.find(|&id| graph.ty(id).dtype != DType::F32) {
            return Some(format!("no kernel for {} data", graph.ty(other).dtype));
        }
        let is_empty =
            |&id: &NodeId| graph.ty(id).dtype == DType::F32 && graph.ty(id).elements() == 0;
        let is_constant = |&id: &NodeId| graph.constant(id).is_some();
        let reason = match &node.op {
            _ if node.inputs.iter().chain([&id]).any(is_empty) => "a tensor is empty",
            Op::BatchNorm(_) if !node.inputs[1..].iter().all(is_constant) => {
                "its statistics are not constant"
            }
            Op::Gather(_)
                if !is_constant(&node.inputs[1]) || graph.ty(node.inputs[1]).elements() != 1 =>
            {
                "a kernel exists only for one constant index"
            }
            Op::Gather(gather)
                if graph.with_operands(node, |inputs| gather.positions(inputs)).is_err() =>
            {
                "its index is out of range"
            }
            Op::Reduce(reduce) => {
                let reduced = graph.with_operands(node, |inputs| reduce.reduced(inputs)).ok()?;
                if reduced.len() > 2
                    && reduced.iter().enumerate().all(|(axis, &is)| is == (axis >= 2))
                {
                    return None;
                }
                "a kernel exists only for reducing the spatial axes"
            }
            Op::Softmax(_) => "no kernel for this operator",
            _ => return None,
        };
        Some(reason.to_owned())
    }

    fn templates(&self) -> &[Template] {
        &TEMPLATES
    }

    fn offer(&self, graph: &TypedGraph, nodes: &[NodeId]) -> Offer<Choice> {
        let Some(fused) = Fused::of(graph, nodes) else { return Offer::default() };
        let (head, op) = (nodes[0], &graph[nodes[0]].op);
        let Some(geometry) = layer::geometry(graph, head) else {
            return cost::glue(&self.machine, graph, head);
        };
        let mut offer = cost::layer(&self.machine, op, &geometry, fused);
        if let Some(&weights) = graph[head].inputs.get(1) {
            let reading = weights::reading(&layer::filter_view(op, &geometry, BufferId(0), 0));
            let held: Option<Vec<_>> = graph.constant(weights).map(|tensor| {
                self.weights.forms(tensor, &reading).iter().map(|packed| packed.form).collect()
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
    ) -> Result<Box<dyn Executable>, Failure> {
        self.weights.forget_unused();
        Ok(Box::new(lower(self, graph, steps)?))
    }
}
