//! The lowering that the CPU and the GPU share: from chosen steps to kernels on strided views.
//!
//! [`lower`] goes through the steps and keeps track of where each tensor lies. A back end emits its own
//! kernels for layers, and leaves the rest to [`Lowering`]'s methods, which need only those of [`Emit`].

mod code;
mod concat;
mod elementwise;
mod emit;
mod epilogue;
mod movement;
mod rearrangement;
mod reduction;
mod signs;
pub mod support;
mod value;

use std::collections::HashMap;

use fewmul_ir::{DType, NodeId, TypedGraph};

pub use self::{
    code::{Buffer, Code, Lifetime, LoweredStep, Storage},
    concat::parts as concatenated_parts,
    emit::{Boundary, Emit},
    epilogue::{PostOp, change_operands},
    movement::samplings,
    value::{Bits, Value},
};
use crate::{
    Failure, Step,
    geometry::{Geometry, filter_view},
    view::{Layout, View},
};

/// Emits the code of `steps` into `builder`. `lower_step` emits the kernels of one, and says where each
/// of its [results](Step::results) lies.
pub fn lower<B: Emit, C>(
    graph: &TypedGraph,
    steps: &[Step<C>],
    mut builder: B,
    mut lower_step: impl FnMut(&mut Lowering<B>, &Step<C>) -> Result<Vec<Value>, Failure>,
) -> Result<B, Failure> {
    let mut bind = |id: NodeId, boundary| {
        let storage = builder.storage_of(boundary);
        let dtype = B::outer_type(graph.ty(id).dtype);
        let buffer = builder.code().add_buffer(storage, dtype, graph.ty(id).elements());
        (id, View::dense(buffer, graph.shape(id), Layout::Nchw))
    };
    let inputs =
        Vec::from_iter(graph.inputs().zip(0..).map(|(id, i)| bind(id, Boundary::Input(i))));
    let outputs =
        graph.outputs().iter().zip(0..).map(|(own, i)| bind(own.node, Boundary::Output(i)));
    let outputs = Vec::from_iter(outputs);
    builder.code().inputs.extend(inputs.iter().map(|(_, view)| view.clone()));
    builder.code().outputs.extend(outputs.iter().map(|(_, view)| view.clone()));

    let (outputs, dtypes) = (HashMap::from_iter(outputs), builder.storage_types(graph));
    let mut assigned = outputs.clone();
    concat::assign_buffers(graph, &mut assigned, |id| {
        builder.allocate(graph.shape(id), Layout::Nhwc, dtypes[id.index()])
    });
    let (views, bits) = (HashMap::from_iter(inputs), HashMap::new());
    let mut lowering = Lowering { graph, builder, views, bits, assigned, dtypes };

    for step in steps {
        let values = lower_step(&mut lowering, step)?;
        let mut results = Vec::new();
        for (&id, value) in step.results.iter().zip(values) {
            match value.clone() {
                Value::Strided(view) => _ = lowering.views.insert(id, view),
                Value::Bits(bits) => _ = lowering.bits.insert(id, bits),
            }
            if let Some(output) = outputs.get(&id) {
                let view = lowering.value(id);
                lowering.builder.copy(&view, output);
            }
            results.push((value, graph.ty(id).clone()));
        }
        lowering.builder.code().end_step(results);
    }
    Ok(lowering.builder)
}

/// A segment that is being lowered.
pub struct Lowering<'a, B> {
    /// The segment.
    pub graph: &'a TypedGraph,
    /// The back end's builder.
    pub builder: B,
    /// Where each node's result lies.
    pub views: HashMap<NodeId, View>,
    /// The results that are held as bits. A result may have a view as well.
    pub bits: HashMap<NodeId, Bits>,
    /// The buffer assignment that is made ahead of time: an output, or a part of a concatenation. A
    /// kernel that can write its result there saves a copy.
    pub assigned: HashMap<NodeId, View>,
    /// See [`Emit::storage_types`].
    dtypes: Vec<DType>,
}

impl<B: Emit> Lowering<'_, B> {
    /// Where an operand lies. One that exists only as bits is unpacked, and a constant gets its
    /// [outer type](Emit::outer_type).
    pub fn value(&mut self, id: NodeId) -> View {
        let Self { graph, builder, views, bits, .. } = self;
        let materialise = || match bits.get(&id) {
            Some(bits) => {
                let floats = builder.allocate(&bits.shape, Layout::Nhwc, DType::F32);
                builder.unpack_bits(bits.clone(), &floats);
                builder.reshape(&floats, graph.shape(id))
            }
            None => {
                let constant = graph.constant(id).expect("steps come in order");
                builder.constant(constant.cast(B::outer_type(constant.dtype())))
            }
        };
        views.entry(id).or_insert_with(materialise).clone()
    }

    /// An operand in `layout`, copied if it has another.
    pub fn value_in(&mut self, id: NodeId, layout: Layout) -> View {
        let view = self.value(id);
        self.builder.in_layout(&view, layout)
    }

    /// An operand under another shape, copied if strides cannot express it.
    pub fn value_as(&mut self, id: NodeId, shape: &[usize]) -> View {
        let view = self.value(id);
        self.builder.reshape(&view, shape)
    }

    /// The weights of the layer `id`, as `[group, filter, channel, tap]`.
    pub fn filters(&mut self, id: NodeId, geometry: &Geometry) -> View {
        let weights = self.value(self.graph[id].inputs[1]);
        self.filters_in(id, geometry, &weights)
    }

    /// As [`Self::filters`], for weights that lie in `weights`.
    pub fn filters_in(&mut self, id: NodeId, geometry: &Geometry, weights: &View) -> View {
        let reshape = |view: &View, shape: &[usize]| Some(self.builder.reshape(view, shape));
        filter_view(self.graph, id, geometry, weights, reshape).expect("it may copy")
    }

    /// Memory for a result whose kernel prefers the axes in `order`.
    pub fn result(&mut self, id: NodeId, order: &[usize]) -> View {
        let assigned = self.assigned.get(&id).filter(|view| self.builder.can_store(view, order));
        assigned.cloned().unwrap_or_else(|| self.allocate(id, order))
    }

    /// Memory for a result: what is assigned to it if the kernel `accepts` that, or a new buffer in `layout`.
    pub fn result_if(
        &mut self,
        id: NodeId,
        layout: Layout,
        accepts: impl Fn(&View) -> bool,
    ) -> View {
        let assigned = self.assigned.get(&id).filter(|view| accepts(view)).cloned();
        assigned.unwrap_or_else(|| self.allocate(id, &layout.order(self.graph.shape(id).len())))
    }

    /// Memory for a result that has to be in `layout`.
    pub fn result_in(&mut self, id: NodeId, layout: Layout) -> View {
        self.result_if(id, layout, |view| view.has(layout))
    }

    fn allocate(&mut self, id: NodeId, order: &[usize]) -> View {
        self.builder.allocate_in_order(self.graph.shape(id), order, self.dtypes[id.index()])
    }
}
