//! The forward pass and the input's gradient, on the kernels that run networks.

use fewmul_ir::ops::{Axis, Span};

use super::{Lowering, Nesting};
use crate::{
    applicable, cost,
    geometry::Geometry,
    kernels::{
        epilogue::Epilogue,
        gradient::DepthwiseInputGradient,
        unpacked::{Origin, Unpacked},
    },
    lower::packing::packer,
    method::Method,
    view::{Layout, Pixels, View},
    weights::Form,
};

impl Lowering<'_> {
    pub(super) fn forward(&mut self, operands: &[View], result: &View) {
        let geometry = self.geometry(&operands[0], result);
        let weights = self.builder.reshape(
            &operands[1],
            &[geometry.groups, geometry.filters, geometry.channels, geometry.taps()],
        );
        let bias = operands.get(2).map(|bias| self.builder.convert(bias, Layout::Plain));
        self.layer(geometry, &operands[0], &weights, bias, result);
    }

    /// With a stride of 1 this is a convolution with the filter turned round, which Winograd can do.
    /// Otherwise it is a transposed one.
    pub(super) fn backward_data(&mut self, gradient: &View, weights: &View, result: &View) {
        let forward = self.geometry(result, gradient);
        let Geometry { groups, channels, filters, .. } = forward;
        let weights = self
            .builder
            .reshape(weights, &[groups, filters, channels, forward.taps()])
            .permute(&[0, 2, 1, 3]);
        let transposed =
            Geometry { channels: filters, filters: channels, transposed: true, ..forward };
        let turn = |axis: Axis| Axis {
            size: axis.windows,
            windows: axis.size,
            pads: axis.pads.map(|pad| axis.span() as isize - 1 - pad),
            ..axis
        };
        let turned = Geometry { axes: forward.axes.map(turn), transposed: false, ..transposed };
        if turned.axes.iter().all(|axis| axis.stride == 1 && axis.pads.iter().all(|&pad| pad >= 0))
        {
            let reversed = weights
                .slice(3, Span { start: forward.taps() - 1, step: -1, count: forward.taps() });
            self.layer(turned, gradient, &reversed, None, result);
        } else if forward.is_depthwise() {
            let packed = self.pack(&weights, &forward, Form::Depthwise);
            let (gradient, output) = (self.channels_last(gradient, false), self.output_for(result));
            let kernel = DepthwiseInputGradient::new(
                forward,
                Pixels::new(gradient),
                packed,
                Pixels::new(output.clone()),
            );
            (self.report.algorithm, self.report.tasks) =
                ("depthwise-transposed".to_owned(), kernel.tasks());
            self.builder.emit(Box::new(kernel));
            self.builder.copy(&output, result);
        } else {
            self.layer(transposed, gradient, &weights, None, result);
        }
    }

    /// `weights` is `[group, filter, channel, tap]`.
    fn layer(
        &mut self,
        geometry: Geometry,
        input: &View,
        weights: &View,
        bias: Option<View>,
        result: &View,
    ) {
        let machine = &self.cpu.machine;
        let mut methods =
            applicable::methods(&geometry, input.shape.len(), || None, &mut Vec::new());
        methods.retain(|method| self.request.nesting != Nesting::Direct || method.tile().is_none());
        let priced = methods.into_iter().map(|method| {
            let (blueprint, seconds) = cost::schedule(machine, &geometry, method, false);
            (blueprint, seconds + cost::packing_seconds(machine, &geometry, method))
        });
        let (blueprint, _) = priced.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a method");
        let method = blueprint.method;
        let packed =
            self.pack(weights, &geometry, method.form().expect("a convolution has weights"));
        let input = match method {
            Method::Planar(_) => input.clone(),
            _ => self.channels_last(input, method.needs_no_gaps(&geometry)),
        };
        let output = self.output_for(result);
        let epilogue = Epilogue {
            bias,
            residual: None,
            activation: None,
            output: Pixels::new(output.clone()),
        };
        let unpacked =
            method.tile().map(|_| Unpacked { view: weights.clone(), origin: Origin::Inspected });
        self.has_tile = unpacked.is_some();
        self.builder.emit(blueprint.kernel(input, Some(packed), unpacked, epilogue));
        self.builder.copy(&output, result);
        (self.report.algorithm, self.report.tasks) = (method.name(&geometry), blueprint.tasks());
    }

    fn pack(&mut self, weights: &View, geometry: &Geometry, form: Form) -> View {
        let panels = self.cpu.machine.panels(geometry);
        let packed = self.workspace(form.size(geometry, panels));
        self.builder.emit(packer(weights, panels, form, &packed));
        packed
    }

    /// Where a kernel can store `result`.
    fn output_for(&mut self, result: &View) -> View {
        if result.has(Layout::ChannelsLast) {
            return result.clone();
        }
        self.report.copy_bytes += result.elements() * size_of::<f32>();
        self.builder.allocate(&result.shape, Layout::ChannelsLast)
    }
}
