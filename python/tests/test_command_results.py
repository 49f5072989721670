"""How `fewmul run` turns a result into a picture: its levels, its depth and its alpha."""

import os

import numpy as np
import onnx
import pytest
from PIL import Image

from builder import F32, Net
from command import call, echo_model, fed, refusal

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def mapper(finish, channels=3, **metadata):
    """Saves a model that applies `finish` to a picture of any size."""
    net = Net()
    x = net.input(1, channels, 16, 16, dims=[1, channels, "height", "width"])
    metadata = {f"fewmul.{key}": value for key, value in ({"std": "1"} | metadata).items()}
    return net.save("model.onnx", finish(net, x), metadata=metadata)


def red(net, x, gain=1, bias=0):
    return net.op("Conv", x, net.const(np.reshape([gain, 0, 0], (1, 3, 1, 1))), net.const([bias]))


def written(model, pixels, *flags, name="out.png"):
    Image.fromarray(pixels).save("in.png")
    call("run", model, "in.png", "-o", name, *flags)
    return np.asarray(Image.open(name))


@pytest.mark.parametrize(("gain", "bias"), [(0.5, 0), (40, -20), (1, -9), (1, 9)])
def test_a_map_runs_from_0_to_1_unless_it_is_stretched(gain, bias):
    model = mapper(lambda net, x: red(net, x, gain, bias))
    expected = np.clip(RAMP * float(gain) + 255 * bias, 0, 255)
    np.testing.assert_allclose(written(model, RAMP), expected, atol=0.51)
    assert ("--stretch" in call("run", model, "in.png").stderr) == (bias != 0)
    np.testing.assert_array_equal(written(model, RAMP, "--stretch"), RAMP)


def test_a_grey_pictures_logits_are_clipped_with_a_note():
    model = mapper(lambda net, x: net.op("Sub", x, net.const(9)), channels=1)
    assert not written(model, RAMP).any()
    assert "are clipped" in call("run", model, "in.png").stderr


MASKS = {
    "sigmoid": lambda net, p: p,
    "logarithm": lambda net, p: net.op("Log", p),
    "levels": lambda net, p: net.op("Mul", p, net.const(255)),
    "int8": lambda net, p: net.op(
        "QuantizeLinear", p, net.const(1 / 255), net.const(-128, np.int8)
    ),
}


@pytest.mark.parametrize("form", MASKS)
def test_a_probability_is_not_denormalised(form):
    def finish(net, x):
        return MASKS[form](net, net.op("Sigmoid", net.op("Mul", x, net.const(8))))

    model = mapper(finish, channels=1, mean="0.5", std="0.5")
    expected = 255 / (1 + np.exp(-8 * (RAMP / 127.5 - 1)))
    np.testing.assert_allclose(written(model, RAMP), expected, atol=0.51)


@pytest.mark.parametrize("dtype", ["BOOL", "INT64", "FLOAT"])
def test_a_truth_value_is_black_or_white(dtype):
    def finish(net, x):
        is_high = net.op("Greater", red(net, x), net.const(0.5))
        return net.op("Cast", is_high, to=getattr(onnx.TensorProto, dtype))

    np.testing.assert_array_equal(written(mapper(finish), RAMP), 255 * (RAMP > 127))


@pytest.mark.parametrize("dtype", ["INT64", "UINT8", "FLOAT"])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_class_is_its_own_level_in_every_picture(dtype, keepdims):
    def finish(net, x):
        classes = net.op("ArgMax", x, axis=1, keepdims=keepdims)
        return net.op("Cast", classes, to=getattr(onnx.TensorProto, dtype))

    for present in [1], [1, 0], [1, 0, 2], [1, 2]:
        classes = np.resize(present, (12, 12))
        pixels = 255 * np.eye(3, dtype=np.uint8)[classes]
        np.testing.assert_array_equal(written(mapper(finish), pixels), classes)


def test_classes_over_255_get_16_bits_or_are_refused():
    classes = 100 * RAMP.astype(np.int64)
    np.save("in.npy", classes)
    model = echo_model(16, 16, dtype=np.int64)
    call("run", model, "in.npy", "-o", "out.png")
    np.testing.assert_array_equal(Image.open("out.png"), classes)
    assert "from 0 to 25500" in refusal("run", model, "in.npy", "-o", "out.bmp")
    np.save("in.npy", classes - 1)
    assert "from -1 to 25499" in refusal("run", model, "in.npy", "-o", "out.png")


@pytest.mark.parametrize("name", ["out.png", "out.tiff"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_come_back(name, channels):
    deep = np.random.default_rng(0).integers(0, 65536, (9, 7), np.uint16)
    written(mapper(lambda net, x: net.op("Relu", x), channels), deep, name=name)
    # Pillow reads colour with 8 bits.
    again = fed(echo_model(1, 3, None, None), name)
    np.testing.assert_array_equal(np.round(again[0] * 65535.0), [deep] * 3)


def test_a_mask_keeps_16_bits_and_a_format_without_them_is_named():
    deep = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    np.testing.assert_array_equal(written(mapper(red), deep), deep)
    assert "has 16 bits" in call("run", "model.onnx", "in.png", "-o", "out.bmp").stderr
    np.testing.assert_allclose(Image.open("out.bmp").convert("L"), deep / 257, atol=0.51)


@pytest.fixture
def erased():
    """Random colours, whose alpha is 0 in the upper half and 200 in the lower."""
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
    pixels[:8, :, 3], pixels[8:, :, 3] = 0, 200
    return pixels


@pytest.mark.parametrize("name", ["out.png", "out.tiff", "out.webp", "out.bmp"])
def test_alpha_comes_back(erased, name):
    np.testing.assert_array_equal(written(mapper(lambda net, x: x), erased, name=name), erased)
    mask = written(mapper(red), erased, name=name)
    np.testing.assert_array_equal(mask[..., [0, -1]], erased[..., [0, 3]])


def test_a_transparent_colour_of_a_palette_comes_back():
    Image.fromarray(RAMP).convert("P").save("in.png", transparency=0)
    call("run", mapper(lambda net, x: x), "in.png", "-o", "out.png")
    np.testing.assert_array_equal(Image.open("out.png"), Image.open("in.png").convert("RGBA"))


def test_alpha_follows_cropping_and_upscaling(erased):
    def upscale(net, x):
        return net.op("Resize", x, "", net.const([1, 1, 2, 2]))

    wide = np.pad(erased, [(0, 0), (8, 8), (0, 0)], constant_values=255)
    alpha = written(mapper(upscale), wide, "--shape", "1,3,16,16", "--fit", "crop")[..., 3]
    assert alpha.shape == (32, 32) and (alpha[:15] == 0).all() and (alpha[17:] == 200).all()


def test_a_jpeg_shows_no_transparent_pixels(erased):
    Image.fromarray(erased).save("in.png")
    model = mapper(lambda net, x: x)
    assert "transparent pixels" in refusal("run", model, "in.png", "-o", "out.jpg")
    assert not os.path.exists("out.jpg")
    erased[..., 3] = 255
    assert written(model, erased, name="out.jpg").shape == (16, 16, 3)


@pytest.mark.parametrize(
    "shape", [(1, 12, 1024), (1, 2048, 6), (1, 96, 128), (1, 1, 3072, 4), (1, 4096, 3), (768, 16)]
)
def test_a_raw_tensor_is_no_picture(shape):
    model = mapper(lambda net, x: net.op("Reshape", x, net.ints(*shape)))
    Image.new("RGB", (64, 64)).save("in.png")
    np.save("in.npy", np.zeros((1, 3, 64, 64), F32))
    for source in "in.png", "in.npy":
        assert "write it to .npy or .npz" in refusal("run", model, source, "-o", "d.png", status=2)
    assert not os.path.exists("d.png")


def test_the_output_kind_overrules_the_shape():
    model = mapper(lambda net, x: net.op("Reshape", x, net.ints(1, 4, -1)))
    assert written(model, RAMP, "--output-kind", "picture").shape == (4, 192)
    model = mapper(lambda net, x: x, output="tensor")
    assert "is a tensor" in refusal("run", model, "in.png", "-o", "out.png", status=2)


def test_a_mask_is_found_behind_a_detectors_boxes():
    net = Net()
    x = net.input(1, 3, 32, 32)
    mask = net.op("MaxPool", red(net, x), kernel_shape=[2, 2], strides=[2, 2])
    outputs = net.op("Reshape", x, net.ints(1, 6, -1)), net.op("Squeeze", mask, net.ints(1))
    model = net.save("model.onnx", *outputs)
    np.testing.assert_array_equal(written(model, RAMP.repeat(2, 0).repeat(2, 1)), RAMP)
