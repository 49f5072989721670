//! Fusion templates.

use fewmul_ir::Op;

/// Recognises one operator of a [`Template`].
pub type OpPredicate = fn(&Op) -> bool;

/// A pattern of operators that a back end may run as one step.
#[derive(Clone, Debug)]
pub struct Template {
    name: &'static str,
    vertices: Vec<Vertex>,
    /// Whether the operand of its last operator leaves the step too.
    pub(crate) is_tapped: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Vertex {
    pub accepts: OpPredicate,
    starts_chain: bool,
    pub is_optional: bool,
}

impl Template {
    /// A pattern of one operator. `name` appears in reports.
    pub fn new(name: &'static str, head: OpPredicate) -> Self {
        Self { name, vertices: Vec::new(), is_tapped: false }.beside(head)
    }

    /// Adds an operator that takes the previous one's result, which then stays inside the step.
    pub fn then(self, accepts: OpPredicate) -> Self {
        self.with(Vertex { accepts, starts_chain: false, is_optional: false })
    }

    /// As [`Self::then`], but a match may leave it out.
    pub fn maybe(self, accepts: OpPredicate) -> Self {
        self.with(Vertex { accepts, starts_chain: false, is_optional: true })
    }

    /// Ends a template of one chain with an operator that takes the previous one's result, which others may use too.
    pub fn tap(self, accepts: OpPredicate) -> Self {
        Self { is_tapped: true, ..self.then(accepts) }
    }

    /// Starts another chain, with an operator that has the same first operand as the head.
    pub fn beside(self, accepts: OpPredicate) -> Self {
        self.with(Vertex { accepts, starts_chain: true, is_optional: false })
    }

    /// What reports call it.
    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    /// The chains, each of which starts with a vertex that is not optional.
    pub(crate) fn chains(&self) -> Vec<&[Vertex]> {
        self.vertices.chunk_by(|_, next| !next.starts_chain).collect()
    }

    fn with(mut self, vertex: Vertex) -> Self {
        self.vertices.push(vertex);
        self
    }
}
