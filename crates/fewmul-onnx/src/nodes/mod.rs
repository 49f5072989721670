//! Walks nodes, into inner graphs and functions, and collects everything that stops them from running.

mod control;

use fewmul_ir::{Budget, Graph, Node, NodeId, Op, Tensor, interrupt};

use self::control::Control;
use crate::{
    ImportError, OPSETS, Unsupported,
    attributes::Attributes,
    error::{Refusal, Result},
    external::External,
    limits::{Functions, check_nodes},
    operators::{Notes, OPERATORS, QONNX_DOMAINS, Translation},
    order, proto,
    scope::Scope,
    tensor,
};

/// Exporters may name an old opset for a model whose operators have not changed since.
const AGELESS: [&str; 5] = ["Constant", "Identity", "Not", "Shape", "Size"];

const MACHINE_SPECIFIC: &str =
    "a file that ONNX Runtime has optimised for one machine (use the original file)";

pub struct Importer<'a> {
    pub graph: Graph,
    pub notes: Notes,
    functions: Functions<'a>,
    external: External<'a>,
    budget: &'a mut Budget,
    unsupported: Vec<Unsupported>,
    /// Weights that cannot be decoded. They matter only if something uses them.
    unreadable: Vec<(NodeId, Unsupported)>,
    /// What branches and bodies return, which no node of `graph` uses.
    returned: Vec<NodeId>,
    nodes: usize,
}

impl<'a> Importer<'a> {
    pub fn new(functions: Functions<'a>, external: External<'a>, budget: &'a mut Budget) -> Self {
        Self {
            graph: Graph::default(),
            notes: Notes::default(),
            functions,
            external,
            budget,
            unsupported: Vec::new(),
            unreadable: Vec::new(),
            returned: Vec::new(),
            nodes: 0,
        }
    }

    pub fn finish(mut self) -> Result<Graph> {
        let mut uses = self.graph.use_counts();
        self.returned.iter().for_each(|id| uses[id.index()] += 1);
        let used = self.unreadable.iter().filter(|(id, _)| uses[id.index()] > 0);
        self.unsupported.extend(used.map(|(_, part)| part.clone()));
        if !self.unsupported.is_empty() {
            return Err(ImportError::Unsupported(self.unsupported));
        }
        self.graph.verify()?;
        Ok(self.graph.prune())
    }

    /// Notes what is unsupported and goes on, so that one message can list it all.
    pub fn accept<T>(&mut self, subject: String, result: Result<T, Refusal>) -> Result<Option<T>> {
        match result.map_err(|refusal| refusal.about(subject)) {
            Ok(value) => return Ok(Some(value)),
            Err(ImportError::Unsupported(parts)) => self.unsupported.extend(parts),
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    pub fn add_weights(&mut self, from: &'a proto::Graph, scope: &mut Scope<'a, '_>) -> Result<()> {
        for stored in &from.initializers {
            let subject = format!("tensor '{}'", stored.name);
            self.budget.spend(tensor::held_bytes(stored)).map_err(ImportError::Memory)?;
            let weight = tensor::weight(stored, self.external);
            let node = match weight.map_err(|refusal| refusal.about(subject)) {
                Ok(value) => {
                    // Only the outermost weights can be replaced by name.
                    let names = Vec::from_iter((scope.depth == 0).then(|| stored.name.clone()));
                    let id = self.graph.push(Node {
                        names,
                        op: Op::Constant(value),
                        inputs: Vec::new(),
                    });
                    self.notes.declare(id, stored.data_type);
                    id
                }
                Err(ImportError::Unsupported(parts)) => {
                    let placeholder = self.placeholder();
                    self.unreadable.extend(parts.into_iter().map(|part| (placeholder, part)));
                    placeholder
                }
                Err(error) => return Err(error),
            };
            scope.define(&stored.name, node)?;
        }
        Ok(())
    }

    /// Stands for a tensor that cannot be imported, so that its users are still examined.
    fn placeholder(&mut self) -> NodeId {
        self.graph.add_constant(Tensor::vector::<i64>(Vec::new()))
    }

    pub fn add_nodes(&mut self, nodes: &'a [proto::Node], scope: &mut Scope<'a, '_>) -> Result<()> {
        // A branch that a function takes as an argument escapes the count beforehand.
        self.nodes = check_nodes(self.nodes + nodes.len())?;
        for node in order::sorted(nodes)? {
            if interrupt::requested() {
                return Err(ImportError::Interrupted);
            }
            let mut results = self.add_node(node, scope)?.into_iter();
            for name in &node.outputs {
                let result = results.next().unwrap_or_else(|| self.placeholder());
                if !name.is_empty() {
                    scope.define(name, result)?;
                }
            }
        }
        Ok(())
    }

    /// What stands for the node's outputs, or nothing if it is unsupported.
    fn add_node(&mut self, node: &'a proto::Node, scope: &Scope<'a, '_>) -> Result<Vec<NodeId>> {
        let name = format!("{}{}", scope.prefix, node.label());
        let domain = if proto::is_standard(&node.domain) { "" } else { &node.domain };
        let subject = format!("node '{name}' ({}, opset {})", node.operator(), scope.opset);
        let inputs = node.inputs.iter().map(|input| scope.optional(input, &subject));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let mut attributes = Attributes::of(node, &scope.arguments);
        let last_named = node.outputs.iter().rposition(|output| !output.is_empty());
        let output_count = last_named.map_or(0, |last| last + 1);
        let domain = if QONNX_DOMAINS.contains(&domain) { QONNX_DOMAINS[0] } else { domain };
        let operator =
            OPERATORS.iter().find(|own| own.domain == domain && own.name == node.op_type);
        let is_too_old = scope.opset < *OPSETS.start() && !AGELESS.contains(&&*node.op_type);

        let results = match (self.functions.get(&node.callee()), operator) {
            (Some(&function), _) => Ok(self.call(function, &name, inputs, attributes, scope)?),
            (None, Some(_)) if is_too_old => {
                Err(Refusal::Unsupported(format!("this operator before opset {}", OPSETS.start())))
            }
            (None, Some(own)) if Control::OPERATORS.contains(&own.name) => {
                match Control::read(own.name, scope.opset, &inputs, &mut attributes) {
                    Ok(control) => {
                        let first = self.returned.len();
                        let results = self.add_control(&name, control, scope)?;
                        // Notes on nodes do not follow values into a graph, or out of it.
                        let mut passed = inputs.iter().flatten().chain(&self.returned[first..]);
                        match passed.any(|id| self.notes.packed.contains_key(id)) {
                            true => Err(Refusal::Unsupported(
                                "passing integers of under 8 bits".to_owned(),
                            )),
                            false => Ok(results),
                        }
                    }
                    Err(refusal) => Err(refusal),
                }
            }
            (None, Some(operator)) => {
                self.budget.spend(attributes.weight_bytes()).map_err(ImportError::Memory)?;
                // A part that nobody names still takes its share of a Split.
                let is_split = operator.name == "Split";
                let translation = Translation {
                    graph: &mut self.graph,
                    name: &name,
                    opset: scope.opset,
                    inputs,
                    attributes,
                    external: self.external,
                    output_count: if is_split { node.outputs.len() } else { output_count },
                    further_outputs: Vec::new(),
                    notes: &mut self.notes,
                };
                translation.translate(operator)
            }
            (None, None) if domain == "com.microsoft.nchwc" || node.op_type == "EPContext" => {
                Err(Refusal::Unsupported(MACHINE_SPECIFIC.to_owned()))
            }
            (None, None) => Err(Refusal::Unsupported("this operator".to_owned())),
        };
        let results = results.and_then(|results| match results.len() {
            count if count < output_count => {
                Err(Refusal::Invalid(format!("it lists {output_count} outputs, but has {count}")))
            }
            _ => Ok(results),
        });
        let earlier = self.unsupported.len();
        let results = self.accept(subject, results)?;
        self.unsupported[earlier..]
            .iter_mut()
            .for_each(|part| part.operator = Some(node.operator()));
        Ok(results.unwrap_or_default())
    }

    /// Inlines a function of the model's own.
    fn call(
        &mut self,
        function: &'a proto::Function,
        name: &str,
        inputs: Vec<Option<NodeId>>,
        arguments: Attributes<'a>,
        caller: &Scope<'a, '_>,
    ) -> Result<Vec<NodeId>> {
        let mut scope = Scope::of_call(function, name, inputs, arguments, caller)?;
        self.add_nodes(&function.nodes, &mut scope)?;
        let user = format!("function '{}'", function.name);
        function.outputs.iter().map(|output| scope.lookup(output, &user)).collect()
    }
}
