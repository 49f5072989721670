//! The nodes that have graphs of their own: If, and Loop, Scan and SequenceMap, which all become loops.

use fewmul_ir::{
    DType, Dim, Graph, If, NodeId, Op, Outcome, Stack, Tensor, Type,
    ops::{Binary, Check, Collection, Gather, Reshape, Shape},
};

use super::Importer;
use crate::{
    ImportError,
    attributes::{Attributes, required},
    declarations,
    error::{Refusal, Result},
    loops::Body,
    proto,
    scope::Scope,
    tensor::widened,
};

/// What such a node says, with its inputs checked against its graphs.
pub enum Control<'a> {
    If {
        condition: NodeId,
        branches: [&'a proto::Graph; 2],
    },
    Loop {
        count: Option<NodeId>,
        condition: Option<NodeId>,
        carried: Vec<NodeId>,
        body: &'a proto::Graph,
    },
    Scan {
        carried: Vec<NodeId>,
        scanned: Vec<(NodeId, Way)>,
        stacks: Vec<Way>,
        body: &'a proto::Graph,
    },
    Map {
        operands: Vec<NodeId>,
        body: &'a proto::Graph,
    },
}

/// An axis, and whether a Scan goes along it backwards.
type Way = (i64, bool);

impl<'a> Control<'a> {
    pub const OPERATORS: [&'static str; 4] = ["If", "Loop", "Scan", "SequenceMap"];

    pub fn read(
        operator: &str,
        opset: i64,
        inputs: &[Option<NodeId>],
        a: &mut Attributes<'a>,
    ) -> Result<Self, Refusal> {
        let invalid = |problem: &str| Refusal::Invalid(problem.to_owned());
        let all = |inputs: &[Option<NodeId>]| {
            inputs
                .iter()
                .copied()
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| invalid("an input is missing"))
        };
        if operator == "If" {
            let [Some(condition)] = *inputs else { return Err(invalid("it needs one input")) };
            let mut branch = |name| required(name, a.graph(name)?);
            let branches = [branch("then_branch")?, branch("else_branch")?];
            return a.finish().map(|()| Self::If { condition, branches });
        }
        let body = required("body", a.graph("body")?)?;
        let given = |i: usize| inputs.get(i).copied().flatten();
        let (takes, gives_at_least, control) = match operator {
            "Loop" => {
                let carried = all(inputs.get(2..).unwrap_or_default())?;
                (
                    2 + carried.len(),
                    1 + carried.len(),
                    Self::Loop { count: given(0), condition: given(1), carried, body },
                )
            }
            "Scan" if opset < 9 => {
                return Err(Refusal::Unsupported("this operator before opset 9".to_owned()));
            }
            "Scan" => {
                let count = required("num_scan_inputs", a.size("num_scan_inputs")?)?;
                let states = inputs.len().checked_sub(count).filter(|_| count > 0);
                let states = states.ok_or_else(|| {
                    invalid("attribute 'num_scan_inputs' does not suit its inputs")
                })?;
                let mut ways = |side: &str, count: usize| {
                    let [axes, directions] = ["axes", "directions"].map(|name| {
                        let list =
                            a.ints(&format!("scan_{side}_{name}"))?.unwrap_or(vec![0; count]);
                        let problem =
                            format!("attribute 'scan_{side}_{name}' needs {count} values");
                        if list.len() == count { Ok(list) } else { Err(invalid(&problem)) }
                    });
                    Ok(Vec::from_iter(
                        axes?.into_iter().zip(directions?.into_iter().map(|own| own != 0)),
                    ))
                };
                let scanned =
                    all(&inputs[states..])?.into_iter().zip(ways("input", count)?).collect();
                let stacks = ways("output", body.outputs.len().saturating_sub(states))?;
                (
                    inputs.len(),
                    states,
                    Self::Scan { carried: all(&inputs[..states])?, scanned, stacks, body },
                )
            }
            _ if inputs.is_empty() => return Err(invalid("an input is missing")),
            _ => (inputs.len(), 0, Self::Map { operands: all(inputs)?, body }),
        };
        if body.fed_inputs().count() != takes || body.outputs.len() < gives_at_least {
            return Err(invalid(&format!(
                "its body must take {takes} inputs, and give at least {gives_at_least} outputs"
            )));
        }
        a.finish().map(|()| control)
    }
}

/// A stack of the outputs that `info` declares.
fn stack(info: &proto::ValueInfo, (axis, reverse): Way) -> Stack {
    let size = |dim| if let Dim::Fixed(size) = dim { size } else { 0 };
    let declared = declarations::port(info).ok().map(|port| Type {
        dtype: widened(port.dtype),
        shape: port.shape.unwrap_or_default().into_iter().map(size).collect(),
    });
    Stack { axis, reverse, declared }
}

/// The number of steps, which all the inputs of a Scan must agree on.
fn scan_length(graph: &mut Graph, name: &str, scanned: &[(NodeId, Way)]) -> NodeId {
    let lengths = Vec::from_iter(scanned.iter().map(|&(x, (axis, _))| {
        let shape = graph.add(name, Shape { start: 0, end: i64::MAX }, &[x]);
        let axis = graph.add_constant(Tensor::scalar(axis));
        graph.add(name, Gather(0), &[shape, axis])
    }));
    lengths[1..].iter().fold(lengths[0], |count, &own| {
        let agrees = graph.add(name, Binary::Equal, &[count, own]);
        graph.add(name, Check("the scanned inputs differ in length".to_owned()), &[count, agrees])
    })
}

impl<'a> Importer<'a> {
    /// Adds the node `name`, and gives what stands for its outputs.
    pub(super) fn add_control(
        &mut self,
        name: &str,
        control: Control<'a>,
        outer: &Scope<'a, '_>,
    ) -> Result<Vec<NodeId>> {
        let always = self.graph.add_constant(Tensor::scalar(true));
        match control {
            Control::If { condition, branches } => self.add_if(name, condition, branches, outer),
            Control::Loop { count, condition, carried, body: source } => {
                let count =
                    count.unwrap_or_else(|| self.graph.add_constant(Tensor::scalar(i64::MAX)));
                let operands = [&[count, condition.unwrap_or(always)], &carried[..]].concat();
                let body = Body::start(&mut self.graph, name, carried.len());
                let mut arguments = body.parameters.clone();
                // A body may declare its counter and its condition as lists of one.
                for (argument, info) in arguments.iter_mut().zip(&source.inputs).take(2) {
                    if declarations::port(info)
                        .is_ok_and(|port| port.shape.is_some_and(|dims| dims.len() == 1))
                    {
                        let shape = self.graph.add_constant(Tensor::vector(vec![1i64]));
                        *argument = self.graph.add(
                            name,
                            Reshape::To { zero_copies: false },
                            &[*argument, shape],
                        );
                    }
                }
                let outputs = self.add_inner(name, source, &arguments, outer)?;
                let stacks =
                    source.outputs[1 + carried.len()..].iter().map(|info| stack(info, (0, false)));
                Ok(body.finish(&mut self.graph, name, &operands, &outputs, stacks.collect()))
            }
            Control::Scan { carried, scanned, stacks, body: source } => {
                let graph = &mut self.graph;
                let (count, last) =
                    (scan_length(graph, name, &scanned), graph.add_constant(Tensor::scalar(-1i64)));
                let body = Body::start(graph, name, carried.len());
                let (step, mut arguments) = (body.parameters[0], body.parameters[2..].to_vec());
                let from_end = graph.add(name, Binary::Sub, &[last, step]);
                for (x, (axis, is_backwards)) in scanned {
                    let at = if is_backwards { from_end } else { step };
                    arguments.push(graph.add(name, Gather(axis), &[x, at]));
                }
                let outputs =
                    [vec![always], self.add_inner(name, source, &arguments, outer)?].concat();
                let stacks = source.outputs[carried.len()..].iter().zip(stacks);
                let stacks = stacks.map(|(info, way)| stack(info, way)).collect();
                let operands = [&[count, always], &carried[..]].concat();
                Ok(body.finish(&mut self.graph, name, &operands, &outputs, stacks))
            }
            Control::Map { operands, body: source } => {
                let graph = &mut self.graph;
                let mut first = vec![graph.add(name, Collection::Length, &operands[..1]), always];
                for info in &source.outputs {
                    let dtype = stack(info, (0, false)).declared.map_or(DType::F32, |ty| ty.dtype);
                    let example = graph.add_constant(Tensor::scalar(0f32).cast(dtype));
                    first.push(graph.add(name, Collection::Empty, &[example]));
                }
                let body = Body::start(graph, name, source.outputs.len());
                let item =
                    |&x: &NodeId| graph.add(name, Collection::Each, &[x, body.parameters[0]]);
                let arguments = Vec::from_iter(operands.iter().map(item));
                let items = self.add_inner(name, source, &arguments, outer)?;
                let append =
                    |(&list, item)| self.graph.add(name, Collection::Insert, &[list, item]);
                let lists = body.parameters[2..].iter().zip(items).map(append);
                let outputs = Vec::from_iter([always].into_iter().chain(lists));
                Ok(body.finish(&mut self.graph, name, &first, &outputs, Vec::new()))
            }
        }
    }

    /// Adds the nodes of a branch or a body, whose inputs are `arguments`, and gives its outputs.
    fn add_inner(
        &mut self,
        name: &str,
        inner: &'a proto::Graph,
        arguments: &[NodeId],
        outer: &Scope<'a, '_>,
    ) -> Result<Vec<NodeId>> {
        let mut scope = Scope::of_inner(outer)?;
        self.add_weights(inner, &mut scope)?;
        inner.fed_inputs().zip(arguments).try_for_each(|(own, &id)| scope.define(&own.name, id))?;
        self.add_nodes(&inner.nodes, &mut scope)?;
        let user = format!("a graph of node '{name}'");
        let outputs = inner.outputs.iter().map(|output| scope.lookup(&output.name, &user));
        outputs.collect::<Result<Vec<_>>>().inspect(|outputs| self.returned.extend(outputs))
    }

    fn add_if(
        &mut self,
        name: &str,
        condition: NodeId,
        branches: [&'a proto::Graph; 2],
        outer: &Scope<'a, '_>,
    ) -> Result<Vec<NodeId>> {
        let first = self.graph.nodes().len();
        let mut add = |i: usize| self.add_inner(name, branches[i], &[], outer);
        let outputs = [add(0)?, add(1)?];
        if outputs[0].len() != outputs[1].len() {
            let problem =
                format!("the branches of node '{name}' differ in their number of outputs");
            return Err(ImportError::Invalid(problem));
        }
        let (op, captured) = If::enclose(&self.graph, first, [&outputs[0], &outputs[1]]);
        let node = self.graph.add(name, Op::If(op), &[&[condition], &captured[..]].concat());
        Ok((0..outputs[0].len()).map(|i| self.graph.add(name, Outcome(i), &[node])).collect())
    }
}
