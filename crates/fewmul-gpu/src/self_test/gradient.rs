//! The filter's gradient in the self-test. The reference interpreter has none, so it is summed here.

use fewmul_compiler::{
    Failure,
    geometry::Geometry,
    view::{BufferId, Layout, View},
};
use fewmul_ir::{Tensor, index, ops::Axis, reference::relative_error};

use super::net::sample;
use crate::{
    Format, Gpu,
    gradient::{Gradient, Operand, Request},
};

/// Two images through a padded filter of 3 rows.
pub struct Layer {
    pub kernel: usize,
    pub stride: usize,
    /// The outputs in a row. With 64 or a few more they fill a strip, and the kernel slides down the image.
    pub outputs: usize,
    /// In NHWC the operands have the GPU's format, and so are copied by whole vectors. NCHW is gathered from fp32.
    pub layout: Layout,
}

impl Layer {
    fn request(&self, gpu: &Gpu) -> Request {
        let axis = |kernel, stride, windows| {
            let size = (windows - 1) * stride + kernel - 2;
            Axis { size, windows, kernel, stride, dilation: 1, pads: [1; 2] }
        };
        let axes = [axis(3, 1, 16), axis(self.kernel, self.stride, self.outputs)];
        let shapes = [
            [2, 24, axes[0].size, axes[1].size],
            [2, 40, axes[0].windows, axes[1].windows],
            [40, 24, 3, self.kernel],
        ];
        let [input, gradient, result] =
            shapes.map(|shape| View::dense(BufferId(0), &shape, self.layout));
        let format = if self.layout == Layout::Nhwc { gpu.format } else { Format::Fp32 };
        let operands = [input, gradient].map(|view| Operand { view, format });
        let layer = Geometry::new(&shapes[0], &shapes[1], 1, &axes);
        Request { layer, operands, result, may_transform: true }
    }

    pub fn compile(&self, gpu: &Gpu) -> Result<Gradient, Failure> {
        let gradient = Gradient::new(gpu, &self.request(gpu))?;
        let is_direct = gradient.report.algorithm == "direct";
        assert_eq!(is_direct, self.stride > 1, "a case takes its algorithm");
        Ok(gradient)
    }

    pub fn error(&self, gpu: &Gpu) -> Result<f64, Failure> {
        let Request { layer, operands, result, .. } = self.request(gpu);
        let Geometry { axes: [_, down, across], batch, .. } = layer;
        let tensors = [0, 1].map(|i| sample(&operands[i].view.shape, i as u64));
        let values = [tensors[0].values::<f32>()?, tensors[1].values::<f32>()?];
        let [x, dy] = [0, 1].map(|i| operands[i].stored(values[i]));
        let mut found = vec![0.0; result.elements()];
        self.compile(gpu)?.run([&x, &dy], &mut found)?;
        let found = index::map_indices(&result.shape, |at| found[result.position(at)]);

        let value = |i: usize, at: [usize; 4]| f64::from(values[i][operands[i].view.position(&at)]);
        let weight = |at: &[usize]| {
            let mut sum = 0.0;
            for (n, row) in (0..batch).flat_map(|n| (0..down.windows).map(move |row| (n, row))) {
                let Some(y) = down.inside(row, at[2]) else { continue };
                let term = |column| {
                    let input = value(0, [n, at[1], y, across.inside(column, at[3])?]);
                    Some(input * value(1, [n, at[0], row, column]))
                };
                sum += (0..across.windows).filter_map(term).sum::<f64>();
            }
            sum as f32
        };
        let [found, expected] =
            [found, index::map_indices(&result.shape, weight)].map(Tensor::vector);
        Ok(relative_error(found.view(), expected.view()))
    }
}
