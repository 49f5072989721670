//! Runs a graph's stages, and plans each as its inputs become known.

use std::{
    cell::Cell,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState},
    process,
    sync::atomic::Ordering::Relaxed,
};

use fewmul_compiler::{Failure, Segment, Sequence, Stage, Targets};
use fewmul_ir::{
    Budget, Fault, Graph, Loop, Node, Op, Stack, Tensor, TensorList, TensorView, Value, index,
    interrupt,
    ops::{Generator, Random, join},
};

use crate::{cache::PlanCache, planner::Planner};

pub type Stages = Sequence<Stage<PlanCache>>;

/// What to do with a segment, its inputs, and the caller's memory for its outputs.
pub type RunSegment<'a> =
    dyn FnMut(&Segment, &[TensorView], Targets) -> Result<Vec<Tensor>, Failure> + 'a;

/// The stages of a session's own graph, with the numbers by which a compiled file knows them.
pub fn numbered(graph: Graph) -> Stages {
    let next = Cell::new(0);
    let cache = |stage| PlanCache::new(stage, Some(next.replace(next.get() + 1)));
    fewmul_compiler::stages(&graph.with_distinct_results(), &cache)
}

/// The stages of a graph that no saved choices are for.
pub fn unnumbered(graph: Graph) -> Stages {
    fewmul_compiler::stages(&graph.with_distinct_results(), &|stage| PlanCache::new(stage, None))
}

/// One run of a model.
pub struct Runner<'a, 'b> {
    pub planner: &'a Planner,
    /// What the loops that are under way have left of the memory limit.
    pub budget: Budget,
    pub run_segment: &'a mut RunSegment<'b>,
}

impl Runner<'_, '_> {
    /// Runs `stages` in order.
    pub fn run<'v>(
        &mut self,
        stages: &Stages,
        inputs: Vec<Value<'v>>,
        targets: Targets,
    ) -> Result<Vec<Value<'v>>, Failure> {
        stages.run(inputs, targets, |stage, mut inputs, targets| {
            let pick = |all: Vec<Value<'v>>, wanted: &[usize]| {
                wanted.iter().map(|&i| all[i].clone()).collect()
            };
            match stage {
                Stage::Static(cache) => {
                    let views = views(&inputs).map_err(|fault| {
                        cache
                            .stage
                            .graph
                            .operations()
                            .next()
                            .expect("a stage has an operation")
                            .1
                            .error(fault)
                    })?;
                    let plan = &cache.plan_for(&views, self.planner)?.plan;
                    let outputs =
                        plan.segments.run_on_tensors(&views, targets, &mut *self.run_segment)?;
                    Ok(outputs.into_iter().map(Value::from).collect())
                }
                Stage::Branch { node, branches, outputs, latest } => {
                    let branch = usize::from(!condition(node, &inputs.remove(0))?);
                    latest.store(branch, Relaxed);
                    Ok(pick(self.run(&branches[branch], inputs, &mut [])?, outputs))
                }
                Stage::Loop { node, body, outputs } => {
                    Ok(pick(self.repeat(node, body, inputs)?, outputs))
                }
                Stage::Collection(node) => {
                    let Op::Collection(op) = node.op else {
                        unreachable!("the stage has such a node")
                    };
                    Ok(vec![op.apply(inputs, self.budget).map_err(|fault| node.error(fault))?])
                }
                Stage::Random(node, state) => {
                    let Op::Random(op) = &node.op else {
                        unreachable!("the stage has such a node")
                    };
                    let mut state = state.lock();
                    let generator = state.get_or_insert_with(|| self.generator(op));
                    let drawn =
                        views(&inputs).and_then(|views| op.draw(&views, generator, self.budget));
                    Ok(vec![drawn.map_err(|fault| node.error(fault))?.into()])
                }
            }
        })
    }

    /// Runs a Loop, and gives all its results.
    fn repeat<'v>(
        &mut self,
        node: &Node,
        body: &Stages,
        mut state: Vec<Value<'v>>,
    ) -> Result<Vec<Value<'v>>, Failure> {
        let Op::Loop(Loop { carried, stacks, .. }) = &node.op else { unreachable!("it is a loop") };
        let (captured, outer) = (state.split_off(2 + carried), self.budget);
        let count = match state.remove(0).view().and_then(TensorView::integers).as_deref() {
            Ok(&[count]) => count,
            _ => {
                return Err(node
                    .error(Fault::Shape("the count must be one integer".to_owned()))
                    .into());
            }
        };
        let mut lists = vec![TensorList::default(); stacks.len()];
        for iteration in 0..count {
            if !condition(node, &state[0])? {
                break;
            }
            if interrupt::requested() {
                return Err(Fault::Interrupted.into());
            }
            state.insert(0, Tensor::scalar(iteration).into());
            state.extend(captured.iter().cloned());
            state = self.run(body, state, &mut [])?;
            let mut keep = || {
                for (list, item) in lists.iter_mut().zip(state.drain(1 + carried..)) {
                    list.insert(list.len(), item.into_tensor()?)?;
                }
                // A stack is there twice while it is joined.
                self.budget = outer;
                self.budget.spend(lists.iter().map(|list| 2 * list.bytes()).sum())?;
                self.budget.allow(state.iter().map(Value::bytes).sum())
            };
            keep().map_err(|fault| node.error(fault))?;
        }
        self.budget = outer;
        state.remove(0);
        for (list, stack) in lists.into_iter().zip(stacks) {
            state.push(stacked(list.into_vec(), stack).map_err(|fault| node.error(fault))?.into());
        }
        Ok(state)
    }

    fn generator(&self, op: &Random) -> Generator {
        Generator::new(match (op.seed, self.planner.options.seed) {
            (Some(own), _) => own as i64 as u32,
            (None, Some(seed)) => {
                let number = self.planner.seeded.fetch_add(1, Relaxed);
                BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, number)) as u32
            }
            // A forked child inherits the state that hashers get their keys from.
            (None, None) => RandomState::new().hash_one(process::id()) as u32,
        })
    }
}

fn views<'a>(values: &'a [Value]) -> Result<Vec<TensorView<'a>>, Fault> {
    values.iter().map(Value::view).collect()
}

fn condition(node: &Node, value: &Value) -> Result<bool, Failure> {
    let view = value.view().map_err(|fault| node.error(fault))?;
    match view.values::<bool>() {
        Ok(&[is_true]) => Ok(is_true),
        _ => Err(node
            .error(Fault::Shape(format!("the condition must be one bool, not {view:?}")))
            .into()),
    }
}

/// Joins what each iteration has given.
fn stacked(mut items: Vec<Tensor>, stack: &Stack) -> Result<Tensor, Fault> {
    if items.is_empty() {
        let mut shape = stack.declared.shape.clone();
        shape.insert(index::axis(stack.axis, shape.len() + 1).unwrap_or(0), 0);
        return Tensor::sample(stack.declared.dtype, &shape, 0);
    }
    if stack.reverse {
        items.reverse();
    }
    join(&items, stack.axis, true)
}

/// The static stages in order. Of an If, only the branch that ran last counts.
pub fn latest_path(stages: &Stages) -> Vec<&PlanCache> {
    caches(stages, |branch, latest| branch == latest)
}

/// The static stages in order, with both branches of each If.
pub fn all_caches(stages: &Stages) -> Vec<&PlanCache> {
    caches(stages, |_, _| true)
}

fn caches(stages: &Stages, counts: fn(branch: usize, latest: usize) -> bool) -> Vec<&PlanCache> {
    let mut found = Vec::new();
    for stage in stages.parts() {
        match stage {
            Stage::Static(cache) => found.push(cache),
            Stage::Branch { branches, latest, .. } => {
                let latest = latest.load(Relaxed);
                let wanted = (0..branches.len()).filter(|&branch| counts(branch, latest));
                found.extend(wanted.flat_map(|branch| caches(&branches[branch], counts)));
            }
            Stage::Loop { body, .. } => found.extend(caches(body, counts)),
            Stage::Collection(_) | Stage::Random(..) => {}
        }
    }
    found
}
