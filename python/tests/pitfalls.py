"""Small models, one for each fault that users of other engines have reported.

`CASES` maps a name to a function that returns the model and its feeds. Where ONNX's reference
evaluator or ONNX Runtime is wrong, `TWINS` holds the same function, spelled so that both are right.
"""

import numpy as np
import onnx
from onnx import helper

from builder import F32, Net

CASES, TWINS = {}, {}


def case(opset=17, ir=8, twin=False):
    def register(build):
        name = build.__name__
        CASES[name] = lambda: build(Net(name, opset, ir))
        if twin:
            TWINS[name] = lambda: build(Net(name, opset, ir), plain=True)
        return build

    return register


def bipolar(net, x):
    """+1 for x >= 0, else -1."""
    return net.op("Where", net.op("GreaterOrEqual", x, net.const(0)), net.const(1), net.const(-1))


# Convolution geometry.


@case(twin=True)
def conv_auto_pad_with_dilation(net, plain=False):
    x = net.input(1, 16, 18, 23)
    upper = dict(pads=[2, 2, 2, 2]) if plain else dict(auto_pad="SAME_UPPER")
    lower = dict(pads=[2, 2, 1, 2]) if plain else dict(auto_pad="SAME_LOWER")
    return net.done(
        net.conv(x, 16, 24, dilations=[2, 2], **upper),
        net.conv(x, 16, 24, dilations=[2, 2], strides=[2, 2], **lower),
    )


@case()
def conv_four_different_pads(net):
    return net.done(net.conv(net.input(2, 24, 13, 18), 24, 20, pads=[0, 3, 2, 1]))


@case()
def conv_dilation_near_and_past_map_size(net):
    x = net.input(1, 24, 15, 19)
    return net.done(*[net.conv(x, 24, 16, dilations=[d, d], pads=[d] * 4) for d in (4, 6, 16, 24)])


@case()
def depthwise_dilated(net):
    return net.done(
        net.conv(net.input(1, 24, 14, 17), 24, 24, group=24, dilations=[2, 2], pads=[2] * 4)
    )


@case()
def winograd_leftover_tiles(net):
    sizes = [(1, 1), (2, 7), (5, 5), (7, 13), (13, 19), (25, 6)]
    return net.done(*[net.same(net.input(1, 19, h, w), 19, 37) for h, w in sizes])


@case()
def conv_subnormal_weights(net):
    w = net.kernel(32, 32, 3, 3)
    w[:, 4:] *= F32(1e-39)
    return net.done(net.op("Conv", net.input(1, 32, 28, 28), net.const(w), pads=[1] * 4))


# Transposed convolution.


@case()
def deconv_output_padding(net):
    x = net.input(1, 24, 7, 9)
    return net.done(net.deconv(x, 24, 16, strides=[2, 2], pads=[1] * 4, output_padding=[1, 0]))


@case(twin=True)
def deconv_output_shape_sets_pads(net, plain=False):
    """Full size 16x18, cut to 13x16: the odd row comes off the top."""
    crop = dict(pads=[2, 1, 1, 1]) if plain else dict(output_shape=[13, 16])
    return net.done(net.deconv(net.input(1, 16, 7, 8), 16, 20, k=4, strides=[2, 2], **crop))


@case()
def deconv_auto_pad(net):
    x = net.input(1, 16, 6, 7)
    return net.done(
        *[net.deconv(x, 16, 24, strides=[2, 2], auto_pad=p) for p in ("SAME_UPPER", "SAME_LOWER")]
    )


# Pooling.


@case(opset=22, ir=10)
def maxpool_ceil_window_starts_in_padding(net):
    """9x11 gives 5x6, not 6x7."""
    y = net.same(net.input(1, 16, 9, 11), 16, 16)
    return net.done(
        net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    )


@case(opset=19, ir=9, twin=True)
def avgpool_ceil_overhang_not_counted(net, plain=False):
    """The divisor counts declared padding but not what ceil_mode adds."""
    x, window = net.input(1, 16, 10, 12), dict(kernel_shape=[3, 3], strides=[2, 2])
    if plain:
        x = net.op("Pad", x, net.ints(0, 0, 1, 1, 0, 0, 1, 1))
        return net.done(net.op("AveragePool", x, pads=[0, 0, 1, 1], **window))
    return net.done(
        net.op("AveragePool", x, pads=[1] * 4, ceil_mode=1, count_include_pad=1, **window)
    )


# Resizing and rearranging.


@case()
def resize_nearest_floor_half_pixel(net):
    """The first source coordinate is negative and must be clamped."""
    return net.done(
        net.op(
            "Resize",
            net.input(1, 16, 5, 7),
            "",
            net.const([1, 1, 2, 4]),
            mode="nearest",
            coordinate_transformation_mode="half_pixel",
            nearest_mode="floor",
        )
    )


@case()
def resize_linear_shrink_and_grow(net):
    x, size = net.input(1, 16, 11, 6), net.ints(1, 16, 4, 15)
    modes = "pytorch_half_pixel", "align_corners", "asymmetric"
    return net.done(
        *[
            net.op("Resize", x, "", "", size, mode="linear", coordinate_transformation_mode=m)
            for m in modes
        ]
    )


@case(opset=11, ir=6)
def resize_empty_scales_computed_sizes(net):
    big = net.feed(net.normal(1, 16, 13, 18), ["N", 16, "H", "W"])
    small = net.conv(big, 16, 16, strides=[2, 2], pads=[1] * 4)
    up = net.op(
        "Resize",
        small,
        net.const([]),
        net.const([]),
        net.op("Shape", big),
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    return net.done(net.op("Add", up, big))


@case()
def depth_to_space_both_orders(net):
    y = net.same(net.input(1, 16, 6, 7), 16, 36)
    return net.done(*[net.op("DepthToSpace", y, blocksize=3, mode=m) for m in ("CRD", "DCR")])


# Fusions that must not happen, or not blindly.


@case()
def conv_feeds_relu_and_skip(net):
    y = net.same(net.input(1, 24, 12, 14), 24, 24)
    return net.done(net.op("Add", net.same(net.op("Relu", y), 24, 24), y))


@case()
def fused_intermediates_are_outputs(net):
    y = net.same(net.input(1, 16, 12, 14), 16, 32)
    z = net.norm(y, 32)
    return net.done(net.op("Relu", z), y, z)


@case()
def batchnorm_after_relu(net):
    y = net.norm(net.op("Relu", net.same(net.input(1, 16, 12, 14), 16, 24)), 24)
    return net.done(net.same(y, 24, 16))


@case()
def conv_then_other_elementwise(net):
    x = net.input(1, 16, 10, 11)
    skip = net.input(1, 16, 10, 11)
    return net.done(*[net.op(kind, skip, net.same(x, 16, 16)) for kind in ("Sub", "Mul", "Max")])


@case()
def zero_pad_then_maxpool(net):
    y = net.op("Pad", net.same(net.input(1, 16, 12, 14), 16, 24), net.ints(0, 0, 1, 1, 0, 0, 1, 1))
    return net.done(net.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2]))


@case()
def zero_pad_then_avgpool(net):
    y = net.op("Pad", net.input(1, 16, 9, 10), net.ints(0, 0, 1, 1, 0, 0, 1, 1))
    return net.done(net.op("AveragePool", y, kernel_shape=[3, 3], pads=[1] * 4))


@case()
def clip_bounds_as_inputs(net):
    x = net.input(1, 16, 9, 10)
    bounds = [(net.const(-0.5), net.const(1.5)), ("", net.const(0.25)), (net.const(0.5),)]
    return net.done(*[net.op("Clip", net.same(x, 16, 16), *b) for b in bounds])


# Files, opsets and arrays.


@case(opset=9, ir=3)
def opset9_attributes_not_inputs(net):
    y = net.op("Clip", net.same(net.input(1, 16, 8, 9), 16, 24), min=0.0, max=1.0)
    y = net.op(
        "Unsqueeze", net.op("Squeeze", net.op("GlobalAveragePool", y), axes=[2, 3]), axes=[1]
    )
    net.inputs += [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in net.weights]
    return net.done(y)


@case(opset=11, ir=6)
def initializers_listed_as_inputs(net):
    """Weights come first in the input list, are not fed, and should still get the fast path."""
    y = net.op("Relu", net.same(net.input(1, 32, 12, 14), 32, 32))
    net.inputs[:0] = [
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in net.weights
    ]
    return net.done(y)


@case()
def external_weights(net):
    """The test moves its weights to one file beside the model, with offsets."""
    return net.done(net.same(net.op("Relu", net.same(net.input(1, 16, 10, 11), 16, 24)), 24, 16))


@case()
def fp16_weights_in_int32_field(net):
    w = net.kernel(24, 16, 3, 3).astype(np.float16)
    net.weights.append(
        onnx.TensorProto(
            name="w",
            data_type=onnx.TensorProto.FLOAT16,
            dims=w.shape,
            int32_data=w.view(np.uint16).ravel().tolist(),
        )
    )
    return net.done(
        net.op("Conv", net.feed(net.normal(1, 16, 10, 11).astype(np.float16)), "w", pads=[1] * 4)
    )


@case()
def fp16_large_activations(net):
    """Inputs and outputs fit in fp16; Winograd-transformed tiles would not."""
    x = net.feed((net.normal(1, 16, 16, 16) * 4000).astype(np.float16))
    return net.done(
        net.op("Conv", x, net.const(net.kernel(16, 16, 3, 3) / 8, np.float16), pads=[1] * 4)
    )


@case()
def non_contiguous_feeds(net):
    views = [
        net.normal(1, 9, 11, 16).transpose(0, 3, 1, 2),
        np.asfortranarray(net.normal(1, 16, 9, 11)),
        net.normal(1, 16, 18, 11)[:, ::-1, ::2],
    ]
    return net.done(*[net.same(net.feed(v), 16, 16) for v in views])


@case()
def dynamic_size_with_computed_flatten(net):
    x = net.feed(net.normal(3, 16, 9, 21), ["N", 16, "H", "W"])
    y = net.op("GlobalAveragePool", net.op("Relu", net.same(x, 16, 40)))
    batch = net.op(
        "Unsqueeze", net.op("Gather", net.op("Shape", y), net.const(0, np.int64)), net.ints(0)
    )
    y = net.op("Reshape", y, net.op("Concat", batch, net.ints(-1), axis=0))
    return net.done(net.op("Gemm", y, net.const(net.kernel(10, 40)), transB=1))


# Binary networks (results are integers and must match exactly).


@case()
def binary_conv_zero_padding(net):
    x = bipolar(net, net.input(1, 40, 9, 10))
    return net.done(net.op("Conv", x, net.const(net.signs(24, 40, 3, 3)), pads=[1] * 4))


@case()
def binary_conv_input_exactly_zero(net):
    """Sign gives 0 for both zeros; the comparison form gives +1 for both."""
    a = net.normal(1, 33, 8, 9)
    a[np.abs(a) < 0.3] *= 0
    x, w = net.feed(a), net.const(net.signs(16, 33, 3, 3))
    return net.done(net.op("Conv", net.op("Sign", x), w), net.op("Conv", bipolar(net, x), w))
