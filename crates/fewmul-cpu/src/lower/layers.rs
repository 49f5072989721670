//! Lowers convolutions, matrix products and pooling.

use std::sync::Arc;

use fewmul_compiler::Failure;
use fewmul_ir::{NodeId, ops::Statistic};

use super::{CHECKED, Lowering, builder::copy_kernel};
use crate::{
    backend::Algorithm,
    buffer::Buffer,
    geometry::Geometry,
    kernels::{
        Kernel, Storage,
        direct::{Direct, DirectPlan},
        epilogue::Epilogue,
        multiply::Panels,
        pack::Pack,
        sliding::{Combine, Sliding},
        winograd::{Winograd, WinogradPlan},
    },
    layer::{self, Fused, Product},
    view::{Layout, Pixels, View},
    weights::{self, Form, Packed},
};

impl Lowering<'_> {
    pub(super) fn layer(
        &mut self,
        nodes: &[NodeId],
        algorithm: Algorithm,
    ) -> Result<View, Failure> {
        let (graph, head, last) = (self.graph, nodes[0], nodes[nodes.len() - 1]);
        let (node, fused) = (&graph[head], Fused::of(graph, nodes).expect(CHECKED));
        let geometry = layer::geometry(graph, head).expect("only layers get such a choice");
        let panels = Panels::new(geometry.filters, self.cpu.runtime.level.registers());

        let product = Product::of(graph, head);
        let result = match &product {
            Some(product) if !product.batch.is_empty() => {
                let shape = [&product.batch[..], &[product.sizes[0], product.sizes[2]]].concat();
                let result = self.builder.allocate_in_order(&shape, &product.pixel_order());
                self.builder.reshape(&result, graph.shape(last))
            }
            Some(_) => self.result_view(last, Layout::Plain),
            None => self.result_view(last, Layout::ChannelsLast),
        };
        let pixels = |lowering: &mut Self, mut view: View| {
            if let Some(product @ Product { batch, sizes: [rows, ..], .. }) = &product {
                let channels = view.elements() / rows;
                let shape = [&batch[..], &[*rows, channels / geometry.groups]].concat();
                view = lowering.builder.reshape(&view, &shape).permute(&product.pixel_order());
                view = lowering.builder.reshape(&view, &[*rows, channels]);
            }
            Pixels::new(lowering.builder.convert(&view, Layout::ChannelsLast))
        };
        let residual = fused.residual.map(|id| self.value(id).broadcast(graph.shape(head)));
        let epilogue = Epilogue {
            bias: node.inputs.get(2).map(|&id| self.value_in(id, Layout::Plain)),
            residual: residual.map(|view| pixels(self, view)),
            activation: fused.activation,
            output: pixels(self, result.clone()),
        };
        let input = self.value(node.inputs[0]);
        let mut input = pixels(
            self,
            product.as_ref().map_or(input.clone(), |product| product.operand(0, &input)),
        );

        let kernel: Box<dyn Kernel> = match algorithm {
            Algorithm::Direct(split) => {
                if geometry.merges_taps() && input.stride != geometry.channels {
                    input = Pixels::new(self.builder.compact(&input.view, Layout::ChannelsLast));
                }
                let weights = self.packed(head, &geometry, panels, Form::Direct)?;
                Box::new(Direct::new(
                    DirectPlan::new(geometry, panels, split),
                    input,
                    weights,
                    epilogue,
                ))
            }
            Algorithm::Winograd(schedule) => {
                let weights =
                    self.packed(head, &geometry, panels, Form::Winograd(schedule.tile))?;
                let plan = WinogradPlan::new(geometry, panels, schedule, fused.pools);
                Box::new(Winograd::new(plan, input, weights, epilogue))
            }
            Algorithm::Depthwise => {
                let weights = self.packed(head, &geometry, panels, Form::Depthwise)?;
                Box::new(Sliding::new(geometry, input, Combine::Filter(weights), epilogue))
            }
            Algorithm::Pool { statistic, count_padding } => {
                let combine = match statistic {
                    Statistic::Max => Combine::Max,
                    Statistic::Mean => Combine::Mean { count_padding },
                    _ => Combine::Sum,
                };
                Box::new(Sliding::new(geometry, input, combine, epilogue))
            }
        };
        self.builder.emit(kernel);
        Ok(result)
    }

    /// A layer's weights in `form`. Constants are packed once, for this plan or an earlier one. Weights
    /// that are inputs or results are packed on every run.
    fn packed(
        &mut self,
        id: NodeId,
        geometry: &Geometry,
        panels: Panels,
        form: Form,
    ) -> Result<View, Failure> {
        let weights = self.value(self.graph[id].inputs[1]);
        let reshape = |view: &View, shape: &[usize]| Some(self.builder.reshape(view, shape));
        let source =
            layer::filter_view(self.graph, id, geometry, &weights, reshape).expect("it may copy");
        let shape = [form.size(geometry, panels)];
        let packer = |target: &View| -> Box<dyn Kernel> {
            let tile = match form {
                Form::Direct => None,
                Form::Winograd(tile) => Some(tile),
                Form::Depthwise => {
                    let source = source.permute(&[3, 0, 1, 2]);
                    return copy_kernel(
                        &source,
                        &target.reshape(&source.shape).expect("it is plain"),
                    );
                }
            };
            Box::new(Pack::new(source.clone(), panels, tile, target.clone()))
        };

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
}
