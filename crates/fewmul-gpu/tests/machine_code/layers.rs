//! Layers of real sizes, for the tests to compile.

use fewmul_compiler::{
    geometry::Geometry,
    view::{BufferId, Layout, View},
};
use fewmul_gpu::{
    Format,
    gradient::{Operand, Request},
};
use fewmul_ir::ops::{Activation, Axis, Binary, Conv, Padding, Window};
use fewmul_testing::{Net, SignPattern};

/// A dilated layer of a real size, with a shortcut. Its loops are long, and so its registers are under
/// more pressure than those of the self-test's cases.
pub fn large_layer() -> Net {
    let mut net = Net::default();
    let operands =
        [net.input(&[2, 256, 60, 76]), net.weights(&[256, 256, 3, 3], true), net.constant(&[256])];
    let window = Window { dilations: vec![2; 2], padding: Padding::SameUpper, ..Window::default() };
    let y = net.op(Conv { window, groups: 1 }, &operands);
    let y = net.op(Binary::Add, &[y, operands[0]]);
    let y = net.op(Activation::RELU, &[y]);
    net.output(y);
    net
}

/// The first layer of a ResNet.
pub fn stem() -> Net {
    let mut net = Net::default();
    let operands = [net.input(&[2, 3, 224, 224]), net.weights(&[64, 3, 7, 7], true)];
    let window = Window { strides: vec![2; 2], padding: Padding::SameUpper, ..Window::default() };
    let y = net.op(Conv { window, groups: 1 }, &operands);
    net.output(y);
    net
}

pub fn binary_layer() -> Net {
    let mut net = Net::default();
    let x = net.coarse_input(&[2, 256, 28, 28]);
    let x = net.sign(x, SignPattern::Sign);
    let y = net.binary_conv(
        x,
        &[256, 256, 3, 3],
        Window { padding: Padding::SameUpper, ..Window::default() },
    );
    net.output(y);
    net
}

/// A filter of `taps` on square feature maps that are in the format already. With 3×3 and 56 it is a layer of
/// VGG-16.
pub fn large_gradient(format: Format, taps: [usize; 2], side: usize) -> Request {
    let map = [64, 256, side, side];
    let axis = |kernel| Axis {
        size: side,
        windows: side,
        kernel,
        pads: [kernel as isize / 2; 2],
        ..Axis::UNIT
    };
    let [view, result] = [map, [256, 256, taps[0], taps[1]]]
        .map(|shape| View::dense(BufferId(0), &shape, Layout::Nhwc));
    let operands = [view.clone(), view].map(|view| Operand { view, format });
    Request {
        layer: Geometry::new(&map, &map, 1, &taps.map(axis)),
        operands,
        result,
        may_transform: true,
    }
}
