//! Holds the matcher and the search to brute force, with a back end whose costs are arbitrary.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
};

use fewmul_ir::{
    Budget, DType, Graph, NodeId, Op, Tensor, TensorView, Type, TypedGraph,
    ops::{Activation, Binary, Operand},
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{compile, order, path, space::Space};
use crate::{
    AlgorithmId, Backend, Built, Candidate, Candidates, Executable, Failure, Family, Goal,
    Grouping, Observer, OpPredicate, Request, Step, Template,
    matcher::{DeclineReason, Matcher},
};

// Element-wise operators stand in for layers, so that every graph is well typed.
const LAYER: OpPredicate = |op| *op == Op::Activation(Activation::Exp);
const RELU: OpPredicate = |op| *op == Op::Activation(Activation::RELU);
const ADD: OpPredicate = |op| *op == Op::Binary(Binary::Add);

struct Mock {
    templates: Vec<Template>,
    seed: u64,
}

impl Mock {
    fn new(seed: u64) -> Self {
        let templates = vec![
            Template::new("epilogue", LAYER).maybe(ADD).maybe(RELU),
            Template::new("pair", LAYER).maybe(RELU).then(LAYER).maybe(ADD),
            Template::new("siblings", LAYER).maybe(RELU).beside(LAYER).maybe(RELU),
        ];
        Self { templates, seed }
    }
}

struct Nothing;

impl Executable for Nothing {
    fn run(&self, _: &[TensorView], _: Observer) -> Result<Vec<Tensor>, Failure> {
        unreachable!("these tests only plan")
    }

    fn arena_bytes(&self) -> usize {
        0
    }

    fn weights(&self) -> HashMap<usize, usize> {
        HashMap::new()
    }
}

impl Backend for Mock {
    type Choice = ();

    fn device(&self) -> &'static str {
        "mock"
    }

    fn decline_reason(&self, _: &TypedGraph, _: NodeId) -> Option<String> {
        None
    }

    fn templates(&self, _: &TypedGraph) -> &[Template] {
        &self.templates
    }

    fn candidates(&self, Request { graph, nodes, .. }: Request) -> Candidates<()> {
        let candidate = |number: usize| {
            let mut hasher = DefaultHasher::new();
            (self.seed, nodes, number).hash(&mut hasher);
            let [time, weights, workspace, ..] = hasher.finish().to_le_bytes().map(usize::from);
            let algorithm = AlgorithmId::variant(Family::Direct, &number.to_string());
            let seconds = ((time + 128) * nodes.len()) as f64;
            Candidate {
                workspace_bytes: workspace,
                weight_bytes: weights,
                ..Candidate::new(algorithm, 1, seconds, ())
            }
        };
        let count = if LAYER(&graph[nodes[0]].op) { 2 } else { 1 };
        (0..count).map(candidate).collect()
    }

    fn lower(&self, _: &TypedGraph, steps: &[Step<()>], budget: &mut Budget) -> Built {
        budget.spend(steps.iter().map(|step| step.candidate.weight_bytes).sum())?;
        Ok(Box::new(Nothing))
    }
}

/// Each entry is a kind of node, and how far back its operands lie. Unused results are outputs.
fn graph_of(drawn: &[(u8, usize, usize)]) -> TypedGraph {
    let mut graph = Graph::default();
    let mut ids = vec![graph.add_input("x")];
    for &(kind, a, b) in drawn {
        let [a, b] = [a, b].map(|back| ids[ids.len() - 1 - back % ids.len()]);
        let name = format!("n{}", ids.len());
        ids.push(match kind {
            0 => graph.add(&name, Binary::Add, &[a, b]),
            1 => graph.add(&name, Activation::RELU, &[a]),
            _ => graph.add(&name, Activation::Exp, &[a]),
        });
    }
    let uses = graph.use_counts();
    ids.into_iter().filter(|id| uses[id.index()] == 0).for_each(|id| graph.add_output("y", id));
    let ty = Type::new(DType::F32, vec![16]).unwrap();
    TypedGraph::infer(&graph, &[Operand { ty: &ty, value: None }], Budget::UNLIMITED).unwrap()
}

fn graphs() -> impl Strategy<Value = TypedGraph> {
    let back = || prop_oneof![2 => Just(0), 1 => 0..4usize];
    prop::collection::vec((0..4u8, back(), back()), 1..10).prop_map(|drawn| graph_of(&drawn))
}

/// The seconds and the bytes of every cover that can run.
fn every_cover(space: &Space<Mock>, candidates: &mut Vec<usize>, found: &mut Vec<(f64, usize)>) {
    let nodes = |index: usize| &space.fusion_of(index).found.nodes;
    let done: Vec<_> = candidates.iter().flat_map(|&index| nodes(index).clone()).collect();
    let Some((next, _)) = space.graph.operations().find(|(id, _)| !done.contains(id)) else {
        return found
            .extend(order::executable(space, candidates).map(|cover| measure(space, &cover)));
    };
    for index in 0..space.candidates.len() {
        if nodes(index).contains(&next) && !nodes(index).iter().any(|id| done.contains(id)) {
            candidates.push(index);
            every_cover(space, candidates, found);
            candidates.pop();
        }
    }
}

fn measure(space: &Space<Mock>, cover: &Vec<usize>) -> (f64, usize) {
    (cover.iter().map(|&index| space.candidates[index].seconds).sum(), space.bytes(cover))
}

/// Whether each step has its operands, and each node runs once.
fn can_run(graph: &TypedGraph, steps: &[Step<()>]) -> bool {
    let mut known: Vec<_> = graph.inputs().collect();
    let has_operands = steps.iter().all(|step| {
        let mut operands = step.nodes.iter().flat_map(|&id| &graph[id].inputs);
        let has_operands = operands.all(|id| known.contains(id) || step.nodes.contains(id));
        known.extend(&step.results);
        has_operands
    });
    has_operands
        && graph.outputs().iter().all(|output| known.contains(&output.node))
        && steps.iter().map(|step| step.nodes.len()).sum::<usize>() == graph.operations().count()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_matcher_finds_what_trying_every_tuple_finds(graph in graphs()) {
        let ids = |link: OpPredicate| Vec::from_iter(graph.operations().filter(|(_, node)| link(&node.op)).map(|(id, _)| id));
        let mut expected = BTreeSet::new();
        for (a, b) in ids(LAYER).into_iter().flat_map(|a| ids(ADD).into_iter().map(move |b| (a, b))) {
            let feeds = |from, to: NodeId| graph[to].inputs.contains(&from);
            expected.extend(feeds(a, b).then(|| vec![a, b]));
            expected.extend(ids(RELU).into_iter().filter(|&r| feeds(a, r) && feeds(r, b)).map(|r| vec![a, r, b]));
        }
        let found = Matcher::new(&graph).find(&[Template::new("", LAYER).maybe(RELU).then(ADD)]);
        prop_assert_eq!(found.len(), expected.len());
        prop_assert_eq!(BTreeSet::from_iter(found.into_iter().map(|found| found.nodes)), expected);
    }

    #[test]
    fn the_search_finds_the_optimum_under_any_memory_limit(graph in graphs(), seed: u64) {
        let backend = Mock::new(seed);
        let space = Space::new(&backend, &graph, &Goal::default()).unwrap();
        let mut all = Vec::new();
        every_cover(&space, &mut Vec::new(), &mut all);
        let best = |covers: &[(f64, usize)], limit| {
            covers.iter().filter(|cover| cover.1 <= limit).map(|cover| cover.0).fold(f64::MAX, f64::min)
        };
        let cheapest = measure(&space, &path::cheapest(&space, &|own| own.seconds).unwrap());
        prop_assert_eq!(cheapest.0, best(&all, usize::MAX));
        prop_assert!(cheapest.0 <= measure(&space, &path::greedy(&space)).0);
        let front = Vec::from_iter(path::trade_offs(&space).unwrap().iter().map(|cover| measure(&space, cover)));
        for &(_, limit) in all.iter().step_by(all.len().div_ceil(50)) {
            prop_assert_eq!(best(&front, limit), best(&all, limit));
        }
    }

    #[test]
    fn every_grouping_gives_steps_that_can_run(graph in graphs(), seed: u64, limit in 300..3000usize) {
        for grouping in [Grouping::Separate, Grouping::Greedy, Grouping::Cheapest] {
            let goal = Goal { grouping, ..Goal::default() };
            let (steps, _) = compile(&Mock::new(seed), &graph, &goal, &[], &mut { Budget::UNLIMITED }).unwrap();
            prop_assert!(can_run(&graph, &steps));
            prop_assert!(grouping != Grouping::Separate || steps.len() == graph.operations().count());
            if let Ok((steps, _)) = compile(&Mock::new(seed), &graph, &goal, &[], &mut Budget::new(limit)) {
                prop_assert!(can_run(&graph, &steps));
                prop_assert!(steps.iter().map(|step| step.candidate.weight_bytes).sum::<usize>() <= limit);
            }
        }
    }
}

#[test]
fn a_match_that_loses_a_tensor_or_forms_a_cycle_is_declined() {
    // n1 and n2 are siblings. n3 = relu(n1), and n4 = n2 + n3.
    let graph = graph_of(&[(2, 0, 0), (2, 1, 0), (1, 1, 0), (0, 1, 0)]);
    let matcher = Matcher::new(&graph);
    let found = matcher.find(&[Template::new("", LAYER).beside(LAYER).then(ADD)]);
    assert!(
        matches!(matcher.decline_reason(&found[0]), Some(DeclineReason::Cycle(id)) if graph[id].label() == "n4")
    );

    // n2 = relu(n1), and n3 = n2 + n1.
    let graph = graph_of(&[(2, 0, 0), (1, 0, 0), (0, 0, 1)]);
    let (steps, _) =
        compile(&Mock::new(0), &graph, &Goal::default(), &[], &mut { Budget::UNLIMITED }).unwrap();
    let reason = "the result of 'n1' is needed elsewhere";
    assert!(
        steps[0].declined.iter().any(|d| d.algorithm == "fusion: epilogue" && d.reason == reason)
    );
}

#[test]
fn siblings_that_wait_for_each_other_are_not_both_merged() {
    // Two tensors have two layers each, and one layer of each adds the result of one of the other's.
    let drawn = [(1, 0, 0), (2, 1, 0), (2, 1, 0), (2, 3, 0), (2, 3, 0), (0, 1, 2), (0, 1, 4)];
    let graph = graph_of(&drawn);
    let backend =
        Mock { templates: vec![Template::new("", LAYER).beside(LAYER).then(ADD)], seed: 0 };
    let goal = Goal { grouping: Grouping::Greedy, ..Goal::default() };
    let (steps, _) = compile(&backend, &graph, &goal, &[], &mut { Budget::UNLIMITED }).unwrap();
    assert!(can_run(&graph, &steps));
    assert_eq!(steps.iter().filter(|step| step.results.len() > 1).count(), 1);
}

#[test]
fn a_thousand_siblings_are_planned() {
    let graph = graph_of(&Vec::from_iter((0..1000).map(|back| (2, back, 0))));
    let (steps, _) =
        compile(&Mock::new(0), &graph, &Goal::default(), &[], &mut { Budget::UNLIMITED }).unwrap();
    assert!(can_run(&graph, &steps) && steps.len() < 1000);
}
