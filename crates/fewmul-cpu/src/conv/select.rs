//! Narrows a layer's algorithms down to those that the user, the weights and the session's memory allow.

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, Alternative, Family, Request, binary::BinaryLayer, geometry::constant_filter_view,
};
use fewmul_ir::{
    Op, TypedGraph,
    ops::{Axis, Product},
};

use super::{
    Algorithm, Conv, Declined, candidates,
    depthwise::Pooling,
    direct::{self, Staged},
    int8,
    layer::Layer,
};
use crate::{
    Cpu,
    gemm::int16::{Balance, Int16, find_balance},
    runtime::AnyLayout,
};

/// A further layout of a layer's weights has to pay for its packing within this many runs.
const RUNS_TO_REPAY: f64 = 50.0;

const DENSE_PAIRED: AlgorithmId = AlgorithmId::variant(Family::Dense, "paired");

const SPOILS_ROUNDING: &str = "its error could change the signs or the rounding that follow";

/// An algorithm that a layer may have in this plan.
#[derive(Clone, Debug)]
pub struct Viable {
    pub algorithm: Algorithm,
    pub id: AlgorithmId,
    /// What a run is charged for packing the weights.
    pub packing_seconds: f64,
}

/// The algorithms that a layer of the match may have. The others are added to `declined`.
pub fn viable(cpu: &Cpu, request: Request, layer: &Layer, declined: &mut Declined) -> Vec<Viable> {
    let (machine, geometry, op) = (&cpu.machine, &layer.geometry, &request.graph[layer.head].op);
    let describe = |algorithm: Algorithm| {
        let id = algorithm.id(geometry);
        let id = if let Some(Product::MatMul(_)) = op.product() { as_dense(id) } else { id };
        Viable { algorithm, id, packing_seconds: 0.0 }
    };
    let all = match op {
        _ if layer.is_int8() => int8::candidates(cpu, request.graph, layer, declined),
        Op::Pool(pool) => {
            vec![Arc::new(Pooling { statistic: pool.statistic, count_padding: pool.count_padding })
                as _]
        }
        _ => accurate(cpu, request, layer, declined),
    };
    let mut all = Vec::from_iter(all.into_iter().map(describe));
    if op.product().is_none() {
        return all;
    }
    let mut keep = |all: &mut Vec<Viable>, is_kept: &dyn Fn(&Viable) -> bool, reason: &str| {
        let dropped = all.extract_if(.., |own| !is_kept(own));
        declined.extend(dropped.map(|own| Alternative::new(own.id, reason)));
    };
    if let Some(wanted) = request.preferred {
        let is_wanted =
            |own: &Viable| own.id == wanted || !cpu.is_preference_exact && own.id.satisfies(wanted);
        if all.iter().any(is_wanted) {
            keep(&mut all, &is_wanted, &format!("{wanted} was asked for"));
        }
    }
    all.retain(|own| !layer.fused.pools || own.algorithm.can_pool(geometry));

    let layout =
        |own: &Viable| own.algorithm.layout_on(machine, geometry).expect("a layer has weights");
    let held = held_layouts(cpu, request.graph, layer);
    for own in &mut all {
        let seconds = own.algorithm.packing_seconds(machine, geometry);
        own.packing_seconds = match &held {
            None => seconds,
            Some(held) if held.is_empty() || held.contains(&layout(own)) => 0.0,
            Some(_) => seconds / RUNS_TO_REPAY,
        };
    }
    let held = held.unwrap_or_default();
    let is_allowed = |own: &Viable| may_add(&held, &layout(own));
    // A layer that shares its weights with others may be able to use none of their layouts.
    if request.nodes.len() > 1 || all.iter().any(is_allowed) {
        keep(&mut all, &is_allowed, "the weights are packed in other forms already");
    }
    all
}

/// What an algorithm is called for a matrix product: `direct-1x1` is `dense`, and `direct-x` is `dense-x`.
fn as_dense(mut id: AlgorithmId) -> AlgorithmId {
    match id {
        direct::ONE_BY_ONE => Family::Dense.into(),
        direct::PAIRED => DENSE_PAIRED,
        direct::int16::ONE_BY_ONE => AlgorithmId::variant(Family::Dense, "int16"),
        _ => {
            id.family = Family::Dense;
            id
        }
    }
}

/// The algorithms that give a layer's result, and accurately enough.
fn accurate(cpu: &Cpu, request: Request, layer: &Layer, declined: &mut Declined) -> Vec<Algorithm> {
    let (graph, &Layer { head, geometry, .. }) = (request.graph, layer);
    declined.extend(BinaryLayer::declined(request, head, &cpu.facts));
    let is_finite = &|| Some(cpu.facts.is_finite(graph.constant(graph[head].inputs[1])?));
    let int16 = in_int16(cpu, graph, layer, declined);
    let mut all = candidates(
        &Conv {
            geometry,
            rank: graph.shape(head).len(),
            lanes: cpu.machine.registers.lanes,
            is_finite,
            int16,
        },
        declined,
    );

    // Weights that are not constant are inspected on each run instead.
    let winograd_decline_reason =
        || match graph.is_rounded_later(head) && request.preferred.is_none() {
            true => Some(SPOILS_ROUNDING),
            false => cpu.facts.winograd_decline_reason(graph, head, geometry.groups),
        };
    if all.iter().any(|own| own.tile().is_some())
        && let Some(reason) = winograd_decline_reason()
    {
        declined.push(Alternative::new(Family::Winograd, reason));
        all.retain(|own| own.tile().is_none());
    }
    // Whoever asks for another algorithm gets every product of the definition where that one does not apply.
    let may_pair = match request.preferred {
        Some(wanted) => wanted == direct::PAIRED || wanted == DENSE_PAIRED,
        None => cpu.machine.gains_by_pairing(),
    };
    if let Some(paired) = Staged::paired(&geometry).filter(|_| may_pair) {
        match pairing_decline_reason(cpu, graph, layer) {
            Some(reason) => declined.push(Alternative::new("paired", reason)),
            None => all.push(Arc::new(paired)),
        }
    }
    all
}

/// Why the paired GEMM would spoil a layer, or find too many outliers in it.
fn pairing_decline_reason(
    cpu: &Cpu,
    graph: &TypedGraph,
    Layer { head, geometry, .. }: &Layer,
) -> Option<&'static str> {
    if graph.is_rounded_later(*head) {
        return Some(SPOILS_ROUNDING);
    }
    let weights = graph.constant(graph[*head].inputs[1]);
    let Some((weights, view)) = weights.zip(constant_filter_view(graph, *head, geometry)) else {
        return Some("its weights would have to be balanced on every run");
    };
    cpu.facts.traits(weights, view).pairing_decline_reason()
}

/// What a layer needs to multiply in 16-bit fixed point, if the user has asked for that and it may.
fn in_int16(
    cpu: &Cpu,
    graph: &TypedGraph,
    layer: &Layer,
    declined: &mut Declined,
) -> Option<Int16> {
    let isa = cpu.int16.filter(|_| !layer.geometry.is_depthwise())?;
    let balance = balance(cpu, graph, layer);
    declined.extend(balance.as_ref().err().map(|&reason| Alternative::new("int16", reason)));
    Some(Int16 { isa, balance: balance.ok()? })
}

/// The balance of a layer's channels, or why it has to stay in fp32.
fn balance(
    cpu: &Cpu,
    graph: &TypedGraph,
    Layer { head, geometry, .. }: &Layer,
) -> Result<Balance, &'static str> {
    if graph.is_rounded_later(*head) {
        return Err(SPOILS_ROUNDING);
    }
    let (weights, view) = (graph.constant(graph[*head].inputs[1]))
        .zip(constant_filter_view(graph, *head, geometry))
        .ok_or("its weights would have to be quantised on every run")?;
    if let Some(reason) = cpu.facts.traits(weights, view.clone()).int16_decline_reason() {
        return Err(reason);
    }
    // A tap meets only some of the inputs if the windows skip the others, or if there is only one.
    let skips = |axis: &Axis| {
        axis.kernel > 1 && (axis.stride > 1 || axis.windows == 1 && axis.pads == [0; 2])
    };
    let taps_have_own_inputs = !geometry.transposed && geometry.axes.iter().any(skips);
    let values = weights.values().expect("the weights are fp32");
    let find = || find_balance(&cpu.runtime, (values, &view), taps_have_own_inputs);
    // After an interrupt, the plan is dropped.
    cpu.balances
        .try_get(weights, (view.clone(), taps_have_own_inputs), find)
        .unwrap_or(Err("it was interrupted"))
}

/// The layouts that a layer's weights are in already, unless they are packed on every run.
fn held_layouts(cpu: &Cpu, graph: &TypedGraph, layer: &Layer) -> Option<Vec<AnyLayout>> {
    let copies = cpu.weights.copies(graph.constant(graph[layer.head].inputs[1])?);
    let source = constant_filter_view(graph, layer.head, &layer.geometry)?;
    let read_alike = copies.iter().map(|packed| &packed.layout).filter(|own| own.source == source);
    Some(read_alike.map(|own| Arc::clone(&own.layout)).collect())
}

/// Keeps weights to two layouts, however many input sizes a session meets. One of the two is for
/// large inputs, so that a few small ones cannot leave the large ones with a slow algorithm.
fn may_add(held: &[AnyLayout], layout: &AnyLayout) -> bool {
    match held {
        [] => true,
        [first] if first.is_for_large_inputs() || layout.is_for_large_inputs() => true,
        _ => held.contains(layout),
    }
}
