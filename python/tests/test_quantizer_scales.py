"""No scale is shared where that destroys values, and the report cannot hide a part that is lost."""

import numpy as np
import pytest

import fewmul
from builder import F32, Net, relative_error
from oracle import expected_outputs
from qdq import assert_layout, checked, optimised_outputs
from small_networks import halve, unit

SIDE = 12
# A detector's four box channels in pixels, and its eight scores.
GAINS = F32([640] * 4 + [1] * 8)


def trunk(n):
    return unit(n, unit(n, n.input(8, 3, SIDE, SIDE), 3, 32), 32, 32)


def head(n, x, gains, biases=0):
    gains = F32(gains)
    weights = n.kernel(len(gains), 32, 1, 1) * gains[:, None, None, None]
    return n.op("Conv", x, n.const(weights), n.const(np.broadcast_to(biases, gains.shape)))


def boxes(n, x, count=4):
    return head(n, x, [60] * count, 320)


def scores(n, x, count=8):
    return n.op("Sigmoid", head(n, x, [1] * count, -1))


def both(n, x):
    """One layer for boxes and for scores."""
    return head(n, x, [60] * 4 + [0.1] * 8, [320] * 4 + [0.5] * 8)


def join(n, *parts, axis=1):
    return n.op("Concat", *parts, axis=axis)


def detections(n, x):
    return join(n, boxes(n, x), scores(n, x))


def rows(n, x, channels=12):
    return n.op("Reshape", x, n.ints(0, channels, -1))


def last(n, x):
    return n.op("Transpose", x, perm=[0, 2, 3, 1])


def cut(n, x, start, end, axis=1):
    return n.op("Slice", x, n.ints(start), n.ints(end), n.ints(axis))


def scaled(n, x):
    """Parts that differ only by a factor for each channel."""
    return n.op("Mul", scores(n, x, 12), n.const(GAINS[:, None, None]))


def evened_out(n, x):
    """A layer whose weights make up for the sizes of the channels."""
    return n.op("Conv", x, n.const(n.kernel(8, 12, 3, 3) / GAINS[:, None, None]))


def chained(n, x):
    """No join is very uneven by itself, but each shares an operand with the next."""
    parts = [head(n, x, [5.0**power] * 4) for power in range(5)]
    return join(n, *(n.op("Abs", join(n, *parts[at : at + 2])) for at in range(4)))


def padded_sum(n, x):
    first = n.op("Pad", boxes(n, x), n.ints(0, 0, 0, 0, 0, 8, 0, 0))
    return n.op("Add", first, n.op("Pad", scores(n, x), n.ints(0, 4, 0, 0, 0, 0, 0, 0)))


def masked_pooling(n, x):
    """The pooling's operand has a range that its result lacks."""
    mask = np.where(np.indices((SIDE, SIDE)).sum(0) % 2, -1e4, 0)
    return halve(n, n.op("Add", scores(n, x), n.const(mask)))


CHANNELS, LAST, ALL = np.s_[:, 4:12], np.s_[..., 4:12], np.s_[...]

# Each graph, and where its small values are in the output.
UNEVEN = {
    "join": (detections, CHANNELS),
    "join of rows": (
        lambda n, x: join(n, rows(n, boxes(n, x), 4), rows(n, scores(n, x), 8)),
        CHANNELS,
    ),
    "small boxes": (lambda n, x: join(n, head(n, x, [3] * 4, 12), scores(n, x)), CHANNELS),
    "logits": (
        lambda n, x: n.op("Sigmoid", cut(n, join(n, boxes(n, x), head(n, x, [1] * 8, -5)), 4, 12)),
        ALL,
    ),
    "nested": (
        lambda n, x: join(n, join(n, boxes(n, x), scores(n, x, 3)), head(n, x, [0.3] * 5)),
        CHANNELS,
    ),
    "levels": (
        lambda n, x: join(n, *(rows(n, detections(n, y)) for y in (x, halve(n, x))), axis=2),
        CHANNELS,
    ),
    "chained": (chained, np.s_[:, :4]),
    "transposed": (lambda n, x: last(n, detections(n, x)), LAST),
    "flattened": (lambda n, x: n.op("Flatten", detections(n, x)), np.s_[:, 4 * SIDE * SIDE :]),
    "sliced": (lambda n, x: cut(n, rows(n, detections(n, x)), 4, 12), ALL),
    "pooled": (lambda n, x: halve(n, detections(n, x)), CHANNELS),
    "averaged": (lambda n, x: n.op("GlobalAveragePool", detections(n, x)), CHANNELS),
    "clamped": (lambda n, x: n.op("Relu", detections(n, x)), CHANNELS),
    "added": (lambda n, x: n.op("Add", detections(n, x), detections(n, x)), CHANNELS),
    "on the batch": (lambda n, x: join(n, boxes(n, x), scores(n, x, 4), axis=0), np.s_[8:]),
    "on the rows": (
        lambda n, x: halve(n, join(n, boxes(n, x), scores(n, x, 4), axis=2)),
        np.s_[:, :, SIDE // 2 :],
    ),
    "on the columns, then a layer": (
        lambda n, x: n.op(
            "Conv", join(n, boxes(n, x), scores(n, x, 4), axis=-1), n.const(n.kernel(4, 4, 1, 1))
        ),
        np.s_[..., SIDE:],
    ),
    "in the middle": (lambda n, x: unit(n, evened_out(n, detections(n, x)), 8, 8), ALL),
    "before a depthwise layer": (
        lambda n, x: n.op("Conv", detections(n, x), n.const(np.ones((12, 1, 2, 2))), group=12),
        CHANNELS,
    ),
    "one layer": (both, CHANNELS),
    "one layer, transposed": (lambda n, x: last(n, both(n, x)), LAST),
    "one layer, flattened": (
        lambda n, x: n.op("Flatten", both(n, x)),
        np.s_[:, 4 * SIDE * SIDE :],
    ),
    "one layer, sliced": (lambda n, x: cut(n, both(n, x), 4, 12), ALL),
    "one dense layer": (
        lambda n, x: n.op(
            "MatMul", n.op("Flatten", x), n.const(n.kernel(12, 32 * SIDE * SIDE).T * GAINS)
        ),
        CHANNELS,
    ),
    "folded factors": (
        lambda n, x: n.op("Mul", head(n, x, [1] * 12), n.const(GAINS[:, None, None])),
        CHANNELS,
    ),
    "factors": (lambda n, x: halve(n, scaled(n, x)), CHANNELS),
    "factors, then a layer": (lambda n, x: evened_out(n, scaled(n, x)), ALL),
    "factors on the last axis": (
        lambda n, x: n.op("Add", *[n.op("Mul", scores(n, x), n.const(GAINS))] * 2),
        LAST,
    ),
    "padded sum": (padded_sum, CHANNELS),
    "masked pooling": (masked_pooling, ALL),
}


def quantised(model, feeds, **options):
    """The report, and the first outputs of the int8 and the float model in ONNX Runtime."""
    result = fewmul.quantize(model.SerializeToString(), [feeds], threads=1, **options)
    (found, *_), (expected, *_) = (
        expected_outputs(m, feeds) for m in (checked(result.onnx), model)
    )
    return result, found, expected


def in_float(result):
    return {layer["nodes"][0]: layer for layer in result.report["float_layers"]}


@pytest.mark.parametrize("activations", ["int8", "uint8"])
@pytest.mark.parametrize("name", UNEVEN)
def test_small_values_survive_beside_large_ones(name, activations):
    net, (build, small) = Net(name), UNEVEN[name]
    model, feeds = net.done(build(net, trunk(net)))
    result, found, expected = quantised(model, feeds, activations=activations)
    error = relative_error(found[small], expected[small])
    assert 0 < error < 0.05 and relative_error(found, expected) < 0.05
    assert error < 1.05 * result.report["outputs"][0]["error"]
    assert [layer["nodes"][0] for layer in result.report["layers"][:2]] == ["n_conv0", "n_conv2"]
    assert {"shared_scale", "follows"} & {layer["reason"] for layer in in_float(result).values()}
    optimised, *_ = optimised_outputs(checked(result.onnx), feeds)
    assert relative_error(optimised[small], expected[small]) < 0.05


def test_the_report_names_the_join_and_what_follows_it():
    net = Net()
    x = trunk(net)
    even = join(net, boxes(net, x, 2), boxes(net, x, 2))
    uneven = join(net, even, scores(net, x))
    pooled = halve(net, uneven)
    result, _, _ = quantised(*net.done(pooled))
    assert [(name, own["reason"], own["follows"]) for name, own in in_float(result).items()] == [
        (f"n_{uneven}", "shared_scale", None),
        (f"n_{pooled}", "follows", f"n_{uneven}"),
    ]
    assert [f"n_{even}"] in [layer["nodes"] for layer in result.report["layers"]]


def test_a_layer_with_uneven_results_keeps_its_int8_weights():
    net = Net()
    result, found, expected = quantised(*net.done(both(net, net.input(8, 32, SIDE, SIDE))))
    assert 0 < relative_error(found[CHANNELS], expected[CHANNELS]) < 0.01
    assert result.report["layers"] == [] and 0 < in_float(result)["n_conv0"]["weight_error"] < 0.01


def test_an_uneven_input_is_not_rounded():
    net = Net()
    x = evened_out(net, net.feed(net.normal(8, 12, SIDE, SIDE) * GAINS[:, None, None]))
    result, found, expected = quantised(*net.done(unit(net, x, 8, 8)))
    assert 0 < relative_error(found, expected) < 0.03
    assert [layer["follows"] for layer in in_float(result).values()] == ["x0"]
    with pytest.raises(fewmul.Error, match="every layer would stay in float"):
        quantised(*net.done(x))


@pytest.mark.parametrize("build", [detections, both])
def test_scores_survive_that_reach_the_output_only_through_a_decision(build):
    net = Net()
    y = cut(net, build(net, trunk(net)), 4, 12)
    _, found, expected = quantised(*net.done(net.op("Greater", y, net.const(0.45))))
    assert 0.1 < expected.mean() < 0.9 and np.mean(found != expected) < 0.01


def test_one_sample_is_enough():
    net = Net()
    x = unit(net, net.input(1, 3, SIDE, SIDE), 3, 32)
    _, found, expected = quantised(*net.done(net.op("Flatten", both(net, x))))
    assert relative_error(found[:, 4 * SIDE * SIDE :], expected[:, 4 * SIDE * SIDE :]) < 0.03


@pytest.mark.parametrize("classes", [1, 80])
def test_one_sample_is_enough_for_a_dense_head(classes):
    net = Net()
    weights = net.kernel(8, 4 + classes) * ([100] * 4 + [0.2] * classes)
    y = net.op("Gemm", net.input(1, 8), net.const(weights), net.const([300] * 4 + [0.5] * classes))
    _, found, expected = quantised(*net.done(y))
    assert relative_error(found[:, 4:], expected[:, 4:]) < 0.03


def test_samples_may_differ_in_size():
    net = Net()
    x = unit(net, net.input(2, 3, SIDE, SIDE, dims=[2, 3, "h", "w"]), 3, 32)
    model, feeds = net.done(net.op("Flatten", halve(net, scaled(net, x))))
    result = fewmul.quantize(model.SerializeToString(), [feeds, {"x0": net.normal(2, 3, 8, 20)}])
    found, expected = (expected_outputs(m, feeds)[0] for m in (checked(result.onnx), model))
    assert 0 < relative_error(found[:, SIDE * SIDE :], expected[:, SIDE * SIDE :]) < 0.03


def u_net(n, x):
    up = n.op("Relu", n.deconv(unit(n, halve(n, x), 32, 16), 16, 16, k=2, strides=[2, 2]))
    return unit(n, join(n, up, x), 48, 4)


def dense_net(n, x):
    for channels in range(32, 80, 8):
        x = join(n, x, unit(n, x, channels, 8))
    return unit(n, x, 80, 4, activation=None)


def faint_branch(n, x):
    """A branch that is dwarfed, but on which little depends."""
    return unit(n, join(n, head(n, x, [1] * 16), head(n, x, [0.08] * 4)), 20, 4, activation=None)


def dead_channels(n, x):
    y = n.op("Tanh", head(n, x, [0.5] * 12 + [1e-4] * 4))
    return n.op("ArgMax", unit(n, y, 16, 4, activation=None), axis=1)


def sensitive(n, x):
    """Any rounding is amplified, and not only that of the dead channels."""
    y = n.op("Tanh", head(n, x, [0.5] * 12 + [1e-4] * 4))
    return n.op("Sin", n.op("Mul", unit(n, y, 16, 4, activation=None), n.const(30)))


def silent_branch(n, x):
    return unit(n, join(n, x, n.op("Relu", head(n, x, [1] * 4, -50))), 36, 4)


@pytest.mark.parametrize(
    "build", [u_net, dense_net, faint_branch, dead_channels, sensitive, silent_branch]
)
def test_a_harmless_scale_is_shared(build):
    net = Net(build.__name__)
    result, _, _ = quantised(*net.done(build(net, trunk(net))))
    assert result.report["float_layers"] == []
    assert_layout(checked(result.onnx))


def ill_conditioned(n, x):
    """Four good channels, and one that is a small difference of two large ones."""
    weights = n.kernel(6, 32, 1, 1)
    weights[5] = weights[4] + n.kernel(1, 32, 1, 1) / 50
    y = n.op("Conv", n.op("Tanh", x), n.const(weights * 100))
    return cut(n, y, 0, 4), n.op("Sub", cut(n, y, 4, 5), cut(n, y, 5, 6))


@pytest.mark.parametrize(
    ("after", "index", "part"),
    [
        (lambda n, y: y, "[:, 4, :, :]", np.s_[:, 4]),
        (last, "[:, :, :, 4]", np.s_[..., 4]),
        (lambda n, y: n.op("Flatten", y), "[:, 576:720]", np.s_[:, 576:]),
        (lambda n, y: cut(n, rows(n, y, 5), 2, 5), "[:, 2, :]", np.s_[:, 2]),
        (lambda n, y: n.op("Gather", y, n.ints(0, 4, 1), axis=1), "[:, 1, :, :]", np.s_[:, 1]),
    ],
)
def test_the_report_has_the_worst_part_wherever_it_ends_up(after, index, part):
    net = Net()
    model, feeds = net.done(after(net, join(net, *ill_conditioned(net, trunk(net)))))
    result, found, expected = quantised(model, feeds)
    (output,) = result.report["outputs"]
    assert output["error"] == pytest.approx(relative_error(found[part], expected[part]), rel=0.05)
    assert output["whole_error"] == pytest.approx(relative_error(found, expected), rel=0.05)
    assert output["error"] > 0.2 > 5 * output["whole_error"]
    assert output["worst_part"]["index"] == index


def test_the_report_has_the_worst_channel_of_a_layer():
    net = Net()
    y = head(net, trunk(net), [1, 1, 0.3, 1])
    result, found, expected = quantised(*net.done(last(net, y)))
    (output,) = result.report["outputs"]
    assert output["worst_part"] == {"index": "[:, :, :, 2]", "node": f"n_{y}"}
    assert output["error"] == pytest.approx(relative_error(found[..., 2], expected[..., 2]), 0.05)


def test_a_class_that_never_occurs_raises_no_alarm():
    net = Net()
    y = net.op("Sigmoid", head(net, trunk(net), [1, 1, 3], [0, 0, -40]))
    result, found, expected = quantised(*net.done(y))
    errors = [relative_error(found[:, at], expected[:, at]) for at in range(3)]
    assert result.report["outputs"][0]["error"] == pytest.approx(max(errors[:2]), rel=0.05)
