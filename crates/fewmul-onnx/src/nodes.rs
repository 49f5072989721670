//! Walks nodes, into branches and functions, and collects everything that stops them from running.

use std::path::Path;

use fewmul_ir::{Budget, Graph, If, Node, NodeId, Op, Outcome, Tensor, interrupt};

use crate::{
    ImportError, OPSETS, Unsupported,
    attributes::{Attributes, required},
    error::{Refusal, Result},
    limits::{Functions, check_nodes},
    operators::{OPERATORS, QONNX_DOMAINS, Translation},
    order, proto,
    scope::Scope,
    tensor,
};

/// Exporters may name an old opset for a model whose operators have not changed since.
const AGELESS: [&str; 5] = ["Constant", "Identity", "Not", "Shape", "Size"];

pub struct Importer<'a> {
    pub graph: Graph,
    /// The constants whose values have decided a translation, so that no run may replace them.
    pub built_in: Vec<NodeId>,
    functions: Functions<'a>,
    file: Option<&'a Path>,
    budget: &'a mut Budget,
    unsupported: Vec<Unsupported>,
    /// Weights that cannot be decoded. They matter only if something uses them.
    unreadable: Vec<(NodeId, Unsupported)>,
    /// What the branches of each If return, which no node of `graph` uses.
    returned: Vec<NodeId>,
    nodes: usize,
}

impl<'a> Importer<'a> {
    pub fn new(functions: Functions<'a>, file: Option<&'a Path>, budget: &'a mut Budget) -> Self {
        Self {
            graph: Graph::default(),
            built_in: Vec::new(),
            functions,
            file,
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
            let weight = tensor::weight(stored, self.file);
            let node = match weight.map_err(|refusal| refusal.about(subject)) {
                Ok(value) => {
                    // Only the outermost weights can be replaced by name.
                    let names = Vec::from_iter((scope.depth == 0).then(|| stored.name.clone()));
                    self.graph.push(Node { names, op: Op::Constant(value), inputs: Vec::new() })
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
        let subject = match domain {
            "" => format!("node '{name}' ({}, opset {})", node.op_type, scope.opset),
            _ => format!("node '{name}' ({domain}.{}, opset {})", node.op_type, scope.opset),
        };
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
            (None, Some(_)) if node.op_type == "If" => match if_parts(&inputs, &mut attributes) {
                Ok((condition, branches)) => Ok(self.add_if(&name, condition, branches, scope)?),
                Err(refusal) => Err(refusal),
            },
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
                    file: self.file,
                    output_count: if is_split { node.outputs.len() } else { output_count },
                    further_outputs: Vec::new(),
                    built_in: &mut self.built_in,
                };
                translation.translate(operator)
            }
            (None, None) => Err(Refusal::Unsupported("this operator".to_owned())),
        };
        let results = results.and_then(|results| match results.len() {
            count if count < output_count => {
                Err(Refusal::Invalid(format!("it lists {output_count} outputs, but has {count}")))
            }
            _ => Ok(results),
        });
        Ok(self.accept(subject, results)?.unwrap_or_default())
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

    fn add_if(
        &mut self,
        name: &str,
        condition: NodeId,
        branches: [&'a proto::Graph; 2],
        outer: &Scope<'a, '_>,
    ) -> Result<Vec<NodeId>> {
        let first = self.graph.nodes().len();
        let mut add_branch = |branch: &'a proto::Graph| -> Result<Vec<NodeId>> {
            let mut scope = Scope::of_branch(outer)?;
            self.add_weights(branch, &mut scope)?;
            self.add_nodes(&branch.nodes, &mut scope)?;
            let user = format!("a branch of node '{name}'");
            branch.outputs.iter().map(|output| scope.lookup(&output.name, &user)).collect()
        };
        let outputs = [add_branch(branches[0])?, add_branch(branches[1])?];
        if outputs[0].len() != outputs[1].len() {
            let problem =
                format!("the branches of node '{name}' differ in their number of outputs");
            return Err(ImportError::Invalid(problem));
        }
        self.returned.extend(outputs.iter().flatten());
        let (op, captured) = If::enclose(&self.graph, first, [&outputs[0], &outputs[1]]);
        let node = self.graph.add(name, op, &[&[condition], &captured[..]].concat());
        Ok((0..outputs[0].len()).map(|i| self.graph.add(name, Outcome(i), &[node])).collect())
    }
}

/// An If's condition and its two branches.
fn if_parts<'a>(
    inputs: &[Option<NodeId>],
    attributes: &mut Attributes<'a>,
) -> Result<(NodeId, [&'a proto::Graph; 2]), Refusal> {
    let [Some(condition)] = *inputs else {
        return Err(Refusal::Invalid("it needs one input".to_owned()));
    };
    let mut branch = |name| required(name, attributes.graph(name)?);
    let branches = [branch("then_branch")?, branch("else_branch")?];
    attributes.finish().map(|()| (condition, branches))
}
