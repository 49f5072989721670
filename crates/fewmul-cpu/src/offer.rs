//! The candidates for a match of layers: one alone, several in strips, or siblings.

use fewmul_compiler::{Alternative, Offer};
use fewmul_ir::{NodeId, Op, TypedGraph};

use crate::{
    Cpu, applicable,
    backend::Choice,
    cost::{self, Way},
    kernels::{
        strips::Link,
        winograd::{Tile, WinogradPlan},
    },
    layer::{self, Layer},
    method::Method,
    view::{BufferId, Layout, View},
    weights::{self, Form},
};

/// A further form has to pay for its packing within this many runs.
const RUNS_TO_REPAY: f64 = 50.0;

/// What a match is offered for.
pub struct Request<'a> {
    pub cpu: &'a Cpu,
    pub graph: &'a TypedGraph,
    pub nodes: &'a [NodeId],
    pub preferred: Option<&'a str>,
}

impl Request<'_> {
    /// The offer for a match that starts with a layer, and runs on floats.
    pub fn offer(&self) -> Offer<Choice> {
        let (Self { graph, nodes, .. }, mut offer) = (self, Offer::default());
        if let Some(layers) = Layer::siblings(graph, nodes) {
            self.siblings(layers, &mut offer);
            return offer;
        }
        let has_pooling = nodes[1..].iter().any(|&id| matches!(graph[id].op, Op::Pool(_)));
        for fuses_pooling in [true, false].into_iter().filter(|&fuses| has_pooling || fuses) {
            match Layer::chain(graph, nodes, fuses_pooling).as_deref() {
                Some([layer]) => {
                    let ways = self.ways(layer, &mut offer.declined);
                    offer
                        .candidates
                        .extend(ways.iter().map(|way| cost::layer(&self.cpu.machine, layer, way)));
                }
                Some(layers) => self.strips(layers, &mut offer),
                None => {}
            }
        }
        offer
    }

    fn strips(&self, layers: &[Layer], offer: &mut Offer<Choice>) {
        let other_rank = (self.graph.shape(layers[0].head).len() != 4)
            .then_some("strips need maps with two axes");
        if let Some(reason) =
            other_rank.or_else(|| layers.iter().find_map(|layer| Link::obstacle(&layer.geometry)))
        {
            return offer.declined.push(Alternative::new("strips", reason));
        }
        if layers[..layers.len() - 1].iter().any(|layer| layer.fused.residual.is_some()) {
            return offer
                .declined
                .push(Alternative::new("strips", "only their last layer can add a residual"));
        }
        let ways: Vec<_> =
            layers.iter().map(|layer| self.ways(layer, &mut offer.declined)).collect();
        offer.declined.dedup();
        offer.candidates.extend(cost::strips(&self.cpu.machine, layers, &ways));
    }

    fn siblings(&self, layers: Vec<Layer>, offer: &mut Offer<Choice>) {
        let is_alike = |layer: &Layer| {
            layer.geometry.taps() == 1
                && layer.geometry.groups == 1
                && layer.geometry.axes == layers[0].geometry.axes
        };
        if !layers.iter().all(is_alike) {
            let reason = "only 1×1 layers with the same stride and one group merge";
            return offer.declined.push(Alternative::new("siblings", reason));
        }
        let way = |layer| self.ways(layer, &mut offer.declined).pop();
        if let Some(ways) = layers.iter().map(way).collect::<Option<Vec<_>>>() {
            offer.candidates.push(cost::siblings(&self.cpu.machine, layers, &ways));
        }
    }

    /// The kernels that a layer may have here. The others are added to `declined`.
    fn ways(&self, layer: &Layer, declined: &mut Vec<Alternative>) -> Vec<Way> {
        let op = &self.graph[layer.head].op;
        let name = |method: Method| {
            if let Op::MatMul(_) = op { "dense".to_owned() } else { method.name(&layer.geometry) }
        };
        let way = |method: Method| Way { method, name: name(method), packing: 0.0 };
        let mut ways: Vec<_> = self.methods(layer, declined).into_iter().map(way).collect();
        let mut keep = |ways: &mut Vec<Way>, is_kept: &dyn Fn(&Way) -> bool, reason: &str| {
            declined.extend(
                ways.extract_if(.., |way| !is_kept(way))
                    .map(|way| Alternative::new(way.name, reason)),
            );
        };
        if let Some(name) =
            self.preferred.filter(|name| ways.iter().any(|way| way.name.starts_with(name)))
        {
            keep(&mut ways, &|way| way.name.starts_with(name), &format!("{name} was asked for"));
        }
        if layer.fused.pools {
            ways.retain(|way| matches!(way.method, Method::Winograd(tile) if WinogradPlan::can_pool(&layer.geometry, &tile)));
        }
        if matches!(op, Op::Pool(_)) {
            return ways;
        }

        let held = self.held_forms(layer);
        for way in &mut ways {
            let packing = cost::packing_seconds(&self.cpu.machine, &layer.geometry, way.method);
            way.packing = match &held {
                None => packing,
                Some(held)
                    if held.is_empty() || way.method.form().is_some_and(|f| held.contains(&f)) =>
                {
                    0.0
                }
                Some(_) => packing / RUNS_TO_REPAY,
            };
        }
        let held = held.unwrap_or_default();
        let is_allowed = |way: &Way| way.method.form().is_none_or(|form| may_add(&held, form));
        // A layer that shares its weights with others may be able to use none of their forms.
        if self.nodes.len() > 1 || ways.iter().any(is_allowed) {
            keep(&mut ways, &is_allowed, "the weights are packed in other forms already");
        }
        ways
    }

    /// The kernels that give a layer's result, and accurately enough.
    fn methods(&self, layer: &Layer, declined: &mut Vec<Alternative>) -> Vec<Method> {
        let (node, geometry) = (&self.graph[layer.head], &layer.geometry);
        if let Op::Pool(pool) = &node.op {
            return vec![Method::Pool {
                statistic: pool.statistic,
                count_padding: pool.count_padding,
            }];
        }
        declined.extend(self.why_not_bits(layer.head));
        let is_finite = || Some(self.cpu.weights.is_finite(self.graph.constant(node.inputs[1])?));
        let rank = self.graph.shape(layer.head).len();
        let mut methods = applicable::methods(geometry, rank, is_finite, declined);
        if methods.len() > 1
            && let Some(reason) = self.why_not_winograd(layer)
        {
            declined.push(Alternative::new("winograd", reason));
            methods.truncate(1);
        }
        methods
    }

    /// Weights that are not constant are inspected on each run instead.
    fn why_not_winograd(&self, &Layer { head, geometry, .. }: &Layer) -> Option<&'static str> {
        if self.graph.is_rounded_later(head) && self.preferred.is_none() {
            return Some("its error could change the signs or the rounding that follow");
        }
        let weights = self.graph.constant(self.graph[head].inputs[1])?;
        let traits = self.cpu.weights.filters.traits(weights, geometry.groups);
        traits.decline_reason()
    }

    /// The forms that a layer's weights are in already, unless they are packed on every run.
    fn held_forms(&self, layer: &Layer) -> Option<Vec<Form>> {
        let tensor = self.graph.constant(self.graph[layer.head].inputs[1])?;
        let whole = View::dense(BufferId(0), tensor.shape(), Layout::Plain);
        let view =
            layer::filter_view(self.graph, layer.head, &layer.geometry, &whole, View::reshape)?;
        let held = self.cpu.weights.forms(tensor, &weights::reading(&view));
        Some(held.iter().map(|packed| packed.form).collect())
    }
}

/// Keeps weights to two packed forms, however many input sizes a session meets. One of the two is a
/// large tile, so that a few small inputs cannot leave the large ones with a slow algorithm.
fn may_add(held: &[Form], form: Form) -> bool {
    let is_large =
        |form: Form| matches!(form, Form::Winograd(tile) if tile.width() > Tile::POINTS[0]);
    match *held {
        [] => true,
        [first] => form == first || is_large(first) || is_large(form),
        _ => held.contains(&form),
    }
}
