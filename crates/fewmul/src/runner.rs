//! Runs a graph's stages, and plans each as its inputs become known.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState},
    process,
    sync::atomic::Ordering::Relaxed,
};

use fewmul_compiler::{Failure, Segment, Stage, Targets};
use fewmul_ir::{
    Budget, Fault, Loop, Node, Op, Stack, Tensor, TensorList, TensorView, Type, Value, index,
    interrupt,
    ops::{Generator, Random, join},
    reference,
};

use crate::{cache::PlanCache, planner::Planner, stages::Stages};

/// What to do with a segment, its inputs, and the caller's memory for its outputs.
pub type RunSegment<'a> =
    dyn FnMut(&Segment, &[TensorView], Targets) -> Result<Vec<Tensor>, Failure> + 'a;

/// One run of a model.
pub struct Runner<'a, 'b> {
    pub planner: &'a Planner,
    /// What the values between stages have left of the memory limit.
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
        let outer = self.budget;
        let outputs = stages.run(inputs, targets, |stage, inputs, targets, held| {
            self.budget = outer;
            self.budget.spend(held).map_err(Failure::Plan)?;
            self.run_stage(stage, inputs, targets)
        });
        self.budget = outer;
        outputs
    }

    /// Runs one stage within the budget as it stands.
    pub fn run_stage<'v>(
        &mut self,
        stage: &Stage<PlanCache>,
        mut inputs: Vec<Value<'v>>,
        targets: Targets,
    ) -> Result<Vec<Value<'v>>, Failure> {
        let pick = |all: Vec<Value<'v>>, wanted: &[usize]| {
            wanted.iter().map(|&i| all[i].clone()).collect()
        };
        match stage {
            Stage::Static(cache) => {
                let first = || cache.stage.graph.operations().next().expect("it has a node").1;
                let views = views(&inputs).map_err(|fault| first().error(fault))?;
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
                let Op::Collection(op) = node.op else { unreachable!("the stage has such a node") };
                Ok(vec![op.apply(inputs, self.budget).map_err(|fault| node.error(fault))?])
            }
            Stage::Slice(node) => {
                let views = views(&inputs).map_err(|fault| node.error(fault))?;
                Ok(vec![reference::evaluate(node, &views)?.into()])
            }
            Stage::Random(node, state) => {
                let Op::Random(op) = &node.op else { unreachable!("the stage has such a node") };
                let mut state = state.lock();
                let generator = state.get_or_insert_with(|| self.generator(op));
                let drawn =
                    views(&inputs).and_then(|views| op.draw(&views, generator, self.budget));
                Ok(vec![drawn.map_err(|fault| node.error(fault))?.into()])
            }
        }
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
        let dtype = |value: &Value| value.view().ok().map(TensorView::dtype);
        let first_types = Vec::from_iter(state.iter().map(dtype));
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
                for (first, now) in first_types.iter().zip(state.iter().map(dtype)) {
                    if let (Some(expected), Some(found)) = (*first, now)
                        && expected != found
                    {
                        return Err(Fault::ElementType { expected, found });
                    }
                }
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
        let mut types = Vec::from_iter(stacks.iter().map(|stack| stack.declared.clone()));
        if lists.iter().any(|list| list.is_empty()) && types.contains(&None) {
            // Only a trial tells what type the items would have had.
            let inputs = [&[Tensor::scalar(0i64).into()], &state[..], &captured].concat();
            let items = self.run(body, inputs, &mut [])?.split_off(1 + carried);
            for (ty, item) in types.iter_mut().zip(items).filter(|(ty, _)| ty.is_none()) {
                *ty = Some(item.view().map_err(|fault| node.error(fault))?.into());
            }
        }
        state.remove(0);
        for ((list, stack), ty) in lists.into_iter().zip(stacks).zip(types) {
            let joined = match ty.filter(|_| list.is_empty()) {
                Some(item) => empty_stack(item, stack.axis),
                None => stacked(list.into_vec(), stack),
            };
            state.push(joined.map_err(|fault| node.error(fault))?.into());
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

fn empty_stack(Type { dtype, mut shape }: Type, axis: i64) -> Result<Tensor, Fault> {
    shape.insert(index::axis(axis, shape.len() + 1).unwrap_or(0), 0);
    Tensor::sample(dtype, &shape, 0)
}

/// Joins what each iteration has given.
fn stacked(mut items: Vec<Tensor>, stack: &Stack) -> Result<Tensor, Fault> {
    if stack.reverse {
        items.reverse();
    }
    join(&items, stack.axis, true)
}
