//! The forward pass and the input's gradient, on the kernels that run networks.

use std::sync::Arc;

use fewmul_compiler::{
    filters::FilterTraits,
    geometry::Geometry,
    lowering::Emit,
    view::{Layout, View},
};
use fewmul_ir::{
    Tensor,
    ops::{Axis, Span},
};

use super::{DeclineReason, Nesting, PassBuilder, kernels::DepthwiseInputGradient};
use crate::{
    conv::{
        Config, Conv, InputLayout, Operands, Unpacked, candidates, depthwise::TapMajor,
        direct::Staged,
    },
    epilogue::{Epilogue, LayerOutput},
    runtime::{NhwcView, WeightLayout},
};

impl PassBuilder<'_> {
    pub(super) fn forward(&mut self, operands: &[View], result: &View) {
        let geometry = self.geometry(&operands[0], result);
        let weights = self.builder.reshape(&operands[1], &geometry.filter_shape());
        let bias = operands.get(2).map(|bias| self.builder.in_layout(bias, Layout::Nchw));
        self.layer(geometry, &operands[0], &weights, bias, result);
    }

    /// With a stride of 1 this is a convolution with the filter turned round, which Winograd can do.
    /// Otherwise it is a transposed one.
    pub(super) fn backward_data(&mut self, gradient: &View, weights: &View, result: &View) {
        let forward = self.geometry(result, gradient);
        let Geometry { channels, filters, .. } = forward;
        let weights = self.builder.reshape(weights, &forward.filter_shape()).permute(&[0, 2, 1, 3]);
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
        } else if forward.axes.iter().all(|axis| axis.kernel == 1 && axis.pads == [0; 2]) {
            // Most of the input's pixels were never read, so it is cheaper to spread a pointwise layer's result.
            let axes = forward.axes.map(|axis| Axis { size: axis.windows, stride: 1, ..axis });
            let shape = [&result.shape[..2], &gradient.shape[2..]].concat();
            let (dense, zero) =
                (self.room_for_copy(&shape), self.builder.constant(Tensor::scalar(0f32)));
            self.layer(Geometry { axes, ..turned }, gradient, &weights, None, &dense);
            let read =
                self.request.axes.iter().zip(2..).fold(result.clone(), |view, (axis, at)| {
                    view.slice(
                        at,
                        Span { start: 0, step: axis.stride as isize, count: axis.windows },
                    )
                });
            self.builder.copy(&zero.broadcast(&result.shape), result);
            self.builder.copy(&dense, &read);
        } else if forward.is_depthwise() {
            let packed = self.pack(&weights, &TapMajor);
            let (gradient, output) = (self.in_nhwc(gradient, false), self.output_for(result));
            let [from, to] = [gradient, output.clone()].map(NhwcView::new);
            let kernel = DepthwiseInputGradient::new(forward, from, packed, to);
            (self.report.algorithm, self.report.tasks) =
                ("depthwise-transposed".to_owned(), kernel.tasks());
            self.builder.emit(kernel);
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
        let (machine, conv) = (
            &self.cpu.machine,
            Conv {
                geometry,
                rank: input.shape.len(),
                lanes: self.cpu.machine.registers.lanes,
                is_finite: &|| None,
                int16: None,
            },
        );
        let mut algorithms = candidates(&conv, &mut Vec::new());
        let paired = Staged::paired(&geometry).filter(|_| machine.gains_by_pairing());
        algorithms.extend(paired.map(|own| Arc::new(own) as _));
        algorithms.retain(|own| self.request.nesting != Nesting::Direct || !own.needs_unpacked());
        let priced = algorithms.into_iter().map(|algorithm| {
            let (split, seconds) = algorithm.estimate(machine, &geometry);
            (seconds + algorithm.packing_seconds(machine, &geometry), algorithm, split)
        });
        let (_, algorithm, split) =
            priced.min_by(|a, b| a.0.total_cmp(&b.0)).expect("one always applies");
        let config = Config::new(machine, &geometry, split, false);
        let packed =
            self.pack(weights, &*algorithm.layout_on(machine, &geometry).expect("it has weights"));
        let input = match algorithm.input_layout(&geometry) {
            InputLayout::Strided => input.clone(),
            layout => self.in_nhwc(input, layout == InputLayout::DenseNhwc),
        };
        let stored = self.output_for(result);
        let output = LayerOutput {
            epilogue: Epilogue::Floats { bias, post_ops: Vec::new() },
            result: stored.clone(),
        };
        let unpacked = algorithm.needs_unpacked().then(|| Unpacked::inspected(weights));
        self.decline_reason = unpacked.as_ref().map(|_| match algorithm.tile() {
            Some(_) => FilterTraits::decline_reason as DeclineReason,
            None => FilterTraits::pairing_decline_reason,
        });
        let operands = Operands { input, weights: Some(packed), unpacked, output };
        self.builder.push(algorithm.build(&config, operands));
        self.builder.copy(&stored, result);
        (self.report.algorithm, self.report.tasks) =
            (algorithm.id(&geometry).to_string(), algorithm.tasks(&config));
    }

    fn pack(&mut self, weights: &View, layout: &dyn WeightLayout) -> View {
        let packed = self.builder.pack_each_run(weights, layout);
        self.report.workspace_bytes += self.bytes_of(&packed);
        packed
    }

    /// Where a kernel can store `result`.
    fn output_for(&mut self, result: &View) -> View {
        if result.has(Layout::Nhwc) { result.clone() } else { self.room_for_copy(&result.shape) }
    }
}
