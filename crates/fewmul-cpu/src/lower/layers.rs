//! Lowers convolutions, matrix products and pooling.

use fewmul_compiler::Failure;
use fewmul_ir::NodeId;

use super::Lowering;
use crate::{
    blueprint::Blueprint,
    cost,
    geometry::Geometry,
    kernels::{
        Storage,
        direct::{Direct, DirectPlan, Head},
        epilogue::Epilogue,
        strips::{self, Strips},
        tasks::Split,
    },
    layer::{Layer, Product},
    method::Method,
    view::{Layout, Pixels, View},
    weights::Form,
};

impl Lowering<'_> {
    pub(super) fn layer(
        &mut self,
        layer: &Layer,
        method: Method,
        split: Split,
    ) -> Result<View, Failure> {
        let (result, epilogue) = self.epilogue(layer);
        let input = self.input(layer, method);
        let (weights, unpacked) = (self.weights(layer, method)?, self.unpacked(layer, method));
        let (geometry, pools) = (layer.geometry, layer.fused.pools);
        let blueprint = Blueprint {
            method,
            geometry,
            panels: self.cpu.machine.panels(&geometry),
            split,
            pools,
        };
        self.builder.emit(blueprint.kernel(input, weights, unpacked, epilogue));
        Ok(result)
    }

    pub(super) fn siblings(
        &mut self,
        layers: &[Layer],
        split: Split,
    ) -> Result<Vec<(NodeId, View)>, Failure> {
        let input = self.input(&layers[0], Method::Direct { skips_padding: false });
        let (mut heads, mut results) = (Vec::new(), Vec::new());
        for layer in layers {
            let (result, epilogue) = self.epilogue(layer);
            let panels = self.cpu.machine.panels(&layer.geometry);
            let weights = self.packed(layer.head, &layer.geometry, Form::Direct)?;
            heads.push(Head { panels, weights, epilogue });
            results.push((layer.last, result));
        }
        let widest = heads.iter().map(|head| head.panels.widest()).max().unwrap_or(0);
        let plan = DirectPlan::new(layers[0].geometry, widest, split, false);
        self.builder.emit(Box::new(Direct::new(plan, Pixels::new(input), heads)));
        Ok(results)
    }

    pub(super) fn strips(
        &mut self,
        chain: &[(Layer, Method)],
        height: usize,
    ) -> Result<View, Failure> {
        let (result, end) = self.epilogue(&chain[chain.len() - 1].0);
        let input = self.input(&chain[0].0, chain[0].1);
        let mut operands = Vec::new();
        for (layer, method) in chain {
            let weights = self.weights(layer, *method)?;
            operands.push((weights, self.unpacked(layer, *method), self.bias(layer.head)));
        }
        let core = cost::inside_strip(&self.cpu.machine, chain, height);
        let windows = [strips::INPUT, strips::OUTPUT, strips::RESIDUAL]
            .map(|i| self.builder.external(Storage::Window(i), &[]).buffer);
        let build = |i: usize, geometry: Geometry| {
            let ((layer, method), (weights, unpacked, bias)) = (chain[i], operands[i].clone());
            // The maps between the layers have no gaps.
            let window = |index: usize,
                          channels: usize,
                          [_, rows, columns]: [usize; 3],
                          outer: Option<&View>| {
                let dense = View::dense(
                    windows[index],
                    &[1, channels, rows, columns],
                    Layout::ChannelsLast,
                );
                View { strides: outer.unwrap_or(&dense).strides.clone(), ..dense }
            };
            let (is_last, pools) = (i + 1 == chain.len(), layer.fused.pools);
            let (filters, sizes) = (geometry.groups * geometry.filters, geometry.output_sizes());
            let residual = end.residual.as_ref().filter(|_| is_last);
            let epilogue = Epilogue {
                bias,
                residual: residual.map(|map| {
                    Pixels::new(window(strips::RESIDUAL, filters, sizes, Some(&map.view)))
                }),
                activation: layer.fused.activation,
                output: Pixels::new(window(
                    strips::OUTPUT,
                    filters,
                    sizes.map(|size| size >> u8::from(pools)),
                    is_last.then_some(&end.output.view),
                )),
            };
            let source = window(
                strips::INPUT,
                geometry.groups * geometry.channels,
                geometry.input_sizes(),
                (i == 0).then_some(&input),
            );
            cost::schedule(&core, &geometry, method, pools)
                .0
                .kernel(source, weights, unpacked, epilogue)
        };
        let links = chain.iter().map(|(layer, method)| layer.link(*method)).collect();
        let maps = (
            input.clone(),
            end.residual.as_ref().map(|map| map.view.clone()),
            end.output.view.clone(),
        );
        self.builder.emit(Box::new(Strips::new(links, height, maps, build)));
        Ok(result)
    }

    pub(super) fn bias(&mut self, head: NodeId) -> Option<View> {
        self.graph[head].inputs.get(2).map(|&id| self.value_in(id, Layout::Plain))
    }

    /// Gives a layer's result its memory.
    fn epilogue(&mut self, layer: &Layer) -> (View, Epilogue) {
        let (graph, &Layer { head, last, fused, .. }) = (self.graph, layer);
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
        let residual = fused.residual.map(|id| self.value(id).broadcast(graph.shape(head)));
        let epilogue = Epilogue {
            bias: self.bias(head),
            residual: residual.map(|view| self.pixels(layer, view)),
            activation: fused.activation,
            output: self.pixels(layer, result.clone()),
        };
        (result, epilogue)
    }

    fn input(&mut self, layer: &Layer, method: Method) -> View {
        let view = self.value(self.graph[layer.head].inputs[0]);
        if matches!(method, Method::Planar(_)) && view.strides.iter().all(|&stride| stride >= 0) {
            return view;
        }
        let view =
            Product::of(self.graph, layer.head).map_or(view.clone(), |p| p.operand(0, &view));
        let (input, geometry) = (self.pixels(layer, view), &layer.geometry);
        match method.needs_no_gaps(geometry) && input.stride != geometry.channels {
            true => self.builder.compact(&input.view, Layout::ChannelsLast),
            false => input.view,
        }
    }

    /// An operand or the result of a layer, as its kernel sees it. It is copied if it has to be.
    fn pixels(&mut self, layer: &Layer, mut view: View) -> Pixels {
        if let Some(product @ Product { batch, sizes: [rows, ..], .. }) =
            &Product::of(self.graph, layer.head)
        {
            let channels = view.elements() / rows;
            let shape = [&batch[..], &[*rows, channels / layer.geometry.groups]].concat();
            view = self.builder.reshape(&view, &shape).permute(&product.pixel_order());
            view = self.builder.reshape(&view, &[*rows, channels]);
        }
        Pixels::new(self.builder.convert(&view, Layout::ChannelsLast))
    }

    fn weights(&mut self, layer: &Layer, method: Method) -> Result<Option<View>, Failure> {
        method.form().map(|form| self.packed(layer.head, &layer.geometry, form)).transpose()
    }
}
