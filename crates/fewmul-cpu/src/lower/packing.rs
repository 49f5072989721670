//! Finds or makes the packed form of a layer's weights.

use std::sync::Arc;

use fewmul_compiler::Failure;
use fewmul_ir::NodeId;

use super::{Lowering, builder::copy_kernel};
use crate::{
    buffer::Buffer,
    geometry::Geometry,
    kernels::{
        Kernel, Storage,
        binary::PackSigns,
        multiply::Panels,
        pack::Pack,
        unpacked::{Inspect, Origin, Unpacked},
    },
    layer::{self, Layer},
    method::Method,
    view::{Layout, View},
    weights::{self, Form, Packed},
};

impl Lowering<'_> {
    /// A layer's weights in `form`. Constants are packed once, for this plan or an earlier one. Weights
    /// that are inputs or results are packed on every run.
    pub(super) fn packed(
        &mut self,
        id: NodeId,
        geometry: &Geometry,
        form: Form,
    ) -> Result<View, Failure> {
        let panels = self.cpu.machine.panels(geometry);
        let source = self.filters(id, geometry);
        let shape = [form.size(geometry, panels)];
        let packer = |target: &View| packer(&source, panels, form, target);

        let Storage::Constant(tensor) = self.builder.buffers[source.buffer.0].clone() else {
            let target = self.builder.allocate(&shape, Layout::Plain);
            self.builder.emit(packer(&target));
            return Ok(target);
        };
        let reading = weights::reading(&source);
        let pending = self
            .packing
            .get(&tensor.address())
            .into_iter()
            .flatten()
            .map(|(packed, _)| Arc::clone(packed));
        let mut held = self.cpu.weights.forms(&tensor, &reading).into_iter().chain(pending);
        if let Some(packed) = held.find(|packed| packed.form == form && packed.source.1 == reading)
        {
            return Ok(self.builder.packed(packed));
        }
        // Untouched memory costs nothing yet, but the system may refuse far too much of it.
        self.budget.allow(shape[0] * size_of::<f32>())?;
        let packed = Arc::new(Packed {
            buffer: Buffer::zeroed(shape[0])?,
            form,
            source: (tensor.clone(), reading),
        });
        let target = self.builder.packed(Arc::clone(&packed));
        self.packing.entry(tensor.address()).or_default().push((packed, packer(&target)));
        Ok(target)
    }

    /// The weights that a layer with a tile mends outputs with.
    pub(super) fn unpacked(&mut self, layer: &Layer, method: Method) -> Option<Unpacked> {
        method.tile()?;
        let view = self.filters(layer.head, &layer.geometry);
        if let Storage::Constant(_) = self.builder.buffers[view.buffer.0] {
            return Some(Unpacked { view, origin: Origin::Constant });
        }
        let verdict = self.builder.allocate(&[1], Layout::Plain);
        self.builder.emit(Box::new(Inspect::new(view.clone(), verdict.clone())));
        Some(Unpacked { view, origin: Origin::Computed(verdict) })
    }

    /// A layer's weights as `[group, filter, channel, tap]`.
    fn filters(&mut self, id: NodeId, geometry: &Geometry) -> View {
        let weights = self.value(self.graph[id].inputs[1]);
        let reshape = |view: &View, shape: &[usize]| Some(self.builder.reshape(view, shape));
        layer::filter_view(self.graph, id, geometry, &weights, reshape).expect("it may copy")
    }
}

/// The kernel that brings `source`, which is `[group, filter, channel, tap]`, into `form`.
pub fn packer(source: &View, panels: Panels, form: Form, target: &View) -> Box<dyn Kernel> {
    let tile = match form {
        Form::Direct => None,
        Form::Winograd(tile) => Some(tile),
        Form::Signs { spread } => {
            return Box::new(PackSigns::new(source.clone(), spread, target.clone()));
        }
        Form::Depthwise => {
            let source = source.permute(&[3, 0, 1, 2]);
            return copy_kernel(&source, &target.reshape(&source.shape).expect("it is plain"));
        }
    };
    Box::new(Pack::new(source.clone(), panels, tile, target.clone()))
}
