//! The forward pass and the input's gradient, on the kernels that run networks.

use fewmul_ir::ops::{Axis, Span};

use super::{Lowering, Nesting};
use crate::{
    cost,
    geometry::Geometry,
    kernels::{epilogue::Epilogue, planar::PlanarPlan},
    lower::packing::packer,
    method::Method,
    view::{Layout, Pixels, View},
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
        let priced = self.methods(&geometry, input).into_iter().map(|method| {
            let (blueprint, seconds) = cost::schedule(machine, &geometry, method, false);
            (blueprint, seconds + cost::packing_seconds(machine, &geometry, method))
        });
        let (blueprint, _) = priced.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a method");
        let (method, panels) = (blueprint.method, blueprint.panels);
        let form = method.form().expect("a convolution has weights");
        let packed = self.workspace(form.size(&geometry, panels));
        self.builder.emit(packer(weights, panels, form, &packed));

        let input = match method {
            Method::Planar(_) => input.clone(),
            Method::Direct { .. } => self.channels_last(input, geometry.merges_taps()),
            _ => self.channels_last(input, false),
        };
        let mut output = result.clone();
        if !result.has(Layout::ChannelsLast) {
            self.report.copy_bytes += result.elements() * size_of::<f32>();
            output = self.builder.allocate(&result.shape, Layout::ChannelsLast);
        }
        let epilogue = Epilogue {
            bias,
            residual: None,
            activation: None,
            output: Pixels::new(output.clone()),
        };
        self.builder.emit(blueprint.kernel(input, Some(packed), epilogue));
        self.builder.copy(&output, result);
        (self.report.algorithm, self.report.tasks) = (method.name(&geometry), blueprint.tasks());
    }

    fn methods(&self, geometry: &Geometry, input: &View) -> Vec<Method> {
        if geometry.is_depthwise() {
            return vec![Method::Depthwise];
        }
        let is_picture = input.shape.len() == 4 && PlanarPlan::suits(geometry);
        let mut methods = vec![if is_picture {
            Method::Planar(None)
        } else {
            Method::Direct { skips_padding: false }
        }];
        if self.request.nesting != Nesting::Direct && !geometry.transposed {
            methods.extend(cost::winograd::methods(geometry, is_picture, &mut Vec::new()));
        }
        methods
    }
}
