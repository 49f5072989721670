//! Leaves in float whatever one scale would destroy.
//!
//! A scale is suspect if some of the values that share it are dwarfed by others: an operand of a join,
//! or a slice of one tensor. That alone proves little, because trained networks are full of nearly
//! dead channels that nothing depends on. So unless a whole operand would be wiped out, a
//! [trial] decides.

use std::collections::{BTreeMap, HashMap, HashSet};

use fewmul_ir::{NodeId, Op, Tensor};

use crate::{
    Runner,
    layers::Layer,
    meter::{Meter, Reading},
    probe::Probe,
    report::FloatReason,
    scheme::{Basis, Exclusions, Scheme},
    screen::{Screen, Spans},
    sets::Sets,
    trial,
};

/// An operand with this rounding error is lost, whatever reads it.
const WIPED_OUT: f64 = 0.25;
/// The error of an output's part that one scale may cause.
const MOST_DAMAGE: f64 = 0.04;
/// Damage that is not this many times the rounding error of the tensor as a whole is the usual price
/// of 8 bits, and not that of sharing.
const LEAST_AMPLIFICATION: f64 = 3.0;
/// Each trial runs the whole model, so a bound keeps the time linear in its depth.
const MOST_TRIALS: usize = 256;

/// The tensors that share one scale, in order.
type Group = Vec<NodeId>;

struct Guard<'a, R: Runner> {
    basis: Basis<'a>,
    runner: &'a R,
    samples: &'a [Vec<Tensor>],
    screen: Screen<'a>,
    /// The tensors whose error a trial measures.
    targets: Vec<NodeId>,
    /// Measures the targets. It is made for the first trial.
    meter: Option<Meter<'a, R>>,
    trials: usize,
    /// The groups that have passed a trial, each with the bits of its scale then.
    cleared: HashSet<(Group, u32)>,
    /// The operands of poolings and clamps that no longer share their scale, because little of their
    /// range reaches the result. That little may be too coarse under their own scale too.
    narrowed: HashSet<NodeId>,
}

/// Adds to `exclusions` until no scale destroys anything. `float` watches the tensors of all layers.
pub fn protect<R: Runner>(
    basis: Basis,
    runner: &R,
    float: &Probe<R>,
    samples: &[Vec<Tensor>],
    exclusions: &mut Exclusions,
) -> Result<(), R::Error> {
    let mut guard = Guard {
        basis,
        runner,
        samples,
        screen: Screen::new(basis.statistics, runner, float, samples)?,
        targets: trial::targets(basis.graph, basis.layers),
        meter: None,
        trials: 0,
        cleared: HashSet::new(),
        narrowed: HashSet::new(),
    };
    // Each exclusion changes the scales and the factors around it.
    loop {
        let scheme = basis.scheme(exclusions);
        let (mut harmful, others): (Vec<_>, _) =
            groups(&scheme).into_iter().partition(|group| guard.wipes_out(&scheme, group));
        if harmful.is_empty() {
            harmful = guard.harmful(&scheme, others)?;
        }
        if harmful.is_empty() {
            return Ok(());
        }
        guard.exclude(&scheme, &harmful, exclusions);
        guard.spread(&scheme, exclusions);
    }
}

fn groups(scheme: &Scheme) -> Vec<Group> {
    let mut sets = Sets::joined_by(scheme.layers.iter().copied().filter(|own| own.shares_scale()));
    let mut tensors: Vec<_> = scheme.quant_params.keys().copied().collect();
    tensors.sort_unstable();
    let mut groups: BTreeMap<_, Group> = BTreeMap::new();
    for id in tensors.into_iter().filter(|id| !scheme.unrounded.contains(id)) {
        groups.entry(sets.root(id)).or_default().push(id);
    }
    groups.into_values().collect()
}

impl<R: Runner> Guard<'_, R> {
    /// Whether the group's scale is so coarse that one of its tensors is lost as a whole.
    fn wipes_out(&self, scheme: &Scheme, group: &Group) -> bool {
        let all = self.screen.spans(scheme, group);
        group.iter().any(|&id| {
            let (error, weight) = self.screen.rounding_error(scheme, id);
            self.screen.spans(scheme, &[id]).are_dwarfed_by(all) && error * weight > WIPED_OUT
        })
    }

    /// For each tensor of a group, masks of the values that its scale may be too coarse for.
    fn suspect_values(&self, scheme: &Scheme, group: &Group) -> Vec<(NodeId, Vec<Tensor>)> {
        let all = self.screen.spans(scheme, group);
        let masks = |id: NodeId| {
            if self.narrowed.contains(&id) || self.screen.spans(scheme, &[id]).are_dwarfed_by(all) {
                return vec![Tensor::scalar(true)];
            }
            self.screen.dwarfed_slices(scheme, id)
        };
        group.iter().map(|&id| (id, masks(id))).filter(|(_, masks)| !masks.is_empty()).collect()
    }

    /// The groups whose scale does harm. The suspects are tried together, and then by halves.
    fn harmful(&mut self, scheme: &Scheme, mut groups: Vec<Group>) -> Result<Vec<Group>, R::Error> {
        let key = |group: &Group| (group.clone(), scheme.quant_params[&group[0]].scale.to_bits());
        groups.retain(|group| {
            !self.cleared.contains(&key(group)) && !self.suspect_values(scheme, group).is_empty()
        });
        let (mut untried, mut open, mut harmful) = (vec![&groups[..]], Vec::new(), Vec::new());
        while self.trials < MOST_TRIALS {
            for batch in untried.drain(..).filter(|batch| !batch.is_empty()) {
                let damage = self.damage(scheme, batch)?;
                match batch {
                    _ if damage <= self.tolerance(scheme, batch) => {
                        self.cleared.extend(batch.iter().map(key));
                    }
                    [group] => harmful.push(group.clone()),
                    _ => open.push((damage, batch)),
                }
            }
            // The worst comes first, in case the trials run out.
            open.sort_by(|a, b| a.0.total_cmp(&b.0));
            let Some((_, batch)) = open.pop() else { break };
            untried.extend(<[_; 2]>::from(batch.split_at(batch.len() / 2)));
        }
        Ok(harmful)
    }

    /// The damage that would clear each of the groups.
    fn tolerance(&self, scheme: &Scheme, groups: &[Group]) -> f64 {
        let errors = groups.iter().flatten().map(|&id| self.screen.rounding_error(scheme, id).0);
        let least = errors.filter(|&error| error > 0.0).fold(1.0, f64::min);
        (least * LEAST_AMPLIFICATION).clamp(MOST_DAMAGE, WIPED_OUT)
    }

    /// The error that rounding `groups` causes in the targets. Only the suspect values are rounded,
    /// because some networks amplify any error in an early layer.
    fn damage(&mut self, scheme: &Scheme, groups: &[Group]) -> Result<f64, R::Error> {
        let graph = self.basis.graph;
        let masks = groups.iter().flat_map(|group| self.suspect_values(scheme, group)).collect();
        let meter = match &mut self.meter {
            Some(meter) => meter,
            none => none.insert(Meter::new(self.runner, graph, &self.targets, self.samples)?),
        };
        self.trials += 1;
        let readings = meter.measure(&trial::graph(graph, scheme, &masks, &self.targets))?;
        Ok(readings.iter().map(Reading::damage).fold(0.0, f64::max))
    }

    /// Cuts each group at the layers that make it uneven. Where there are none, the small values lie
    /// within its tensors, and those are not rounded at all.
    fn exclude(&mut self, scheme: &Scheme, harmful: &[Group], exclusions: &mut Exclusions) {
        let members: HashSet<_> = harmful.iter().flatten().copied().collect();
        let mut spans: HashMap<_, _> =
            members.iter().map(|&id| (id, self.screen.spans(scheme, &[id]))).collect();
        let (mut sets, mut cut) = (Sets::default(), HashSet::new());
        let is_inside = |layer: &&&Layer| layer.shares_scale() && members.contains(&layer.result());
        for &layer in scheme.layers.iter().filter(is_inside) {
            let result = layer.result();
            let merged =
                layer.tensors().map(|id| spans[&sets.root(id)]).fold(Spans::NONE, Spans::join);
            if !merged.are_uneven() {
                sets.join(layer);
                spans.insert(sets.root(result), merged);
                continue;
            }
            cut.insert(result);
            exclusions.layers.insert(layer.number, FloatReason::SharedScale);
            if !layer.is_join(self.basis.graph) {
                self.narrowed.extend(&layer.operands);
            } else if self.screen.spans(scheme, &layer.operands).are_uneven() {
                exclusions.tensors.insert(result, layer.nodes[0]);
            }
        }
        for group in harmful.iter().filter(|group| !group.iter().any(|id| cut.contains(id))) {
            let has_dwarfed = |&id: &NodeId| !self.screen.dwarfed_slices(scheme, id).is_empty();
            let odd = Vec::from_iter(group.iter().copied().filter(has_dwarfed));
            let tensors = if odd.is_empty() { group } else { &odd };
            let producer = scheme.layers.iter().find(|layer| layer.result() == tensors[0]);
            let cause = producer.map_or(tensors[0], |layer| layer.nodes[0]);
            exclusions.tensors.extend(tensors.iter().map(|&id| (id, cause)));
        }
    }

    /// Excludes what follows a join that stays in float, for as long as its parts lie side by side.
    fn spread(&self, scheme: &Scheme, exclusions: &mut Exclusions) {
        let graph = self.basis.graph;
        // For each node that has the parts, their join, and whether weights have mixed the channels.
        let mut followers: HashMap<NodeId, (NodeId, bool)> = HashMap::new();
        for (id, node) in graph.operations() {
            let own = exclusions.tensors.get(&id).copied();
            let own = own.filter(|&cause| matches!(graph[cause].op, Op::Concat(_)));
            // A clamp may come between a join and its layer's result.
            if let Some(join) = own.filter(|&join| id == join || node.inputs == [join]) {
                followers.insert(id, (join, false));
                continue;
            }
            let inherited = node.read_operands().find_map(|id| followers.get(&id).copied());
            let Some((join, was_mixed)) = inherited else { continue };
            let is_mixed = was_mixed || node.op.is_layer();
            if let Some(slices) = self.screen.slices.get(&id) {
                let has_parts = matches!(node.op, Op::Reshape(_)) && !was_mixed
                    || !slices.dwarfed_positions().is_empty()
                    || !is_mixed && !slices.dwarfed_channels(scheme.factors.of(id)).is_empty();
                if !has_parts {
                    continue;
                }
                exclusions.tensors.entry(id).or_insert(join);
            }
            followers.insert(id, (join, is_mixed));
        }
    }
}
