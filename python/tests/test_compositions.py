"""The operators that the importer composes of others, against ONNX Runtime. ONNX's own cases cover
their attributes; these have free sizes, larger data, and what only ONNX Runtime defines."""

import importlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import fewmul
from builder import F32, Net
from graphs import normal, parsed
from oracle import (
    assert_matches,
    assert_matches_everywhere,
    assert_same,
    expected_outputs,
    onnxruntime,
)

MICROSOFT = {"domain": "com.microsoft"}


def free(net, array):
    return net.feed(array, [None] * array.ndim)


def assert_on_kernels(session):
    assert {step["device"] for step in session.explain()["steps"]} == {"cpu"}


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhwc,hkc->bhwk", [(2, 3, 4, 5), (3, 6, 5)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("a...c,...cd->d...a", [(2, 3, 1, 4), (3, 5, 4, 6)]),
        ("...ii->...i", [(2, 3, 4, 4)]),
        ("iji,j->", [(3, 2, 3), (2,)]),
        ("i,j->ji", [(3,), (4,)]),
        ("bij,bij->b", [(2, 1, 4), (2, 4, 1)]),
        ("Ba, Ab", [(2, 3), (4, 5)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    net = Net()
    arrays = [np.asarray(net.normal(*shape)) for shape in shapes]
    model, feeds = net.done(net.op("Einsum", *(free(net, x) for x in arrays), equation=equation))
    session = fewmul.InferenceSession(model.SerializeToString())
    assert_same(session.run(None, feeds), [np.asarray(np.einsum(equation, *arrays))])
    assert_on_kernels(session)


@pytest.mark.parametrize("equation", ["ij->k", "ij->ii", "i.j", "i,j", "...i...", "é", "ijk"])
def test_a_bad_equation_is_refused(equation):
    net = Net()
    model, _ = net.done(net.op("Einsum", net.input(2, 2), equation="ij"))
    model.graph.node[0].attribute[0].s = equation.encode()
    with pytest.raises(fewmul.Error, match="n_einsum0"):
        fewmul.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(("groups", "sets", "has_mask"), [(1, 1, False), (2, 4, True)])
def test_deformable_convolution(groups, sets, has_mask):
    net = Net(opset=19, ir=9)
    weights, offsets = (
        net.const(net.kernel(6, 8 // groups, 3, 2)),
        net.normal(2, sets * 12, 5, 9) * 2,
    )
    operands = [
        free(net, net.normal(2, 8, 9, 10)),
        weights,
        free(net, offsets),
        net.const(net.normal(6)),
    ]
    operands += [free(net, net.normal(2, sets * 6, 5, 9))] * has_mask
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    y = net.op("DeformConv", *operands, group=groups, offset_group=sets, **window)
    assert_on_kernels(assert_matches_everywhere(*net.done(y)))


def test_columns_to_image_and_affine_grid():
    net = Net(opset=20, ir=9)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    image = net.op(
        "Col2Im", free(net, net.normal(2, 18, 45)), net.ints(9, 10), net.ints(3, 2), **window
    )
    grid = net.op("AffineGrid", free(net, net.normal(2, 2, 3)), net.op("Shape", image))
    assert_on_kernels(assert_matches_everywhere(*net.done(net.op("GridSample", image, grid))))


@pytest.mark.parametrize("is_packed", [False, True])
def test_attention_with_shared_heads_a_cache_and_a_mask(is_packed):
    net = Net(opset=23, ir=10)
    shapes = (
        [(2, 5, 32), (2, 3, 16), (2, 3, 16)]
        if is_packed
        else [(2, 4, 5, 8), (2, 2, 3, 8), (2, 2, 3, 8)]
    )
    mask = net.normal(2, 1, 5, 7) > -0.5
    mask[..., 0] = True
    arrays = [
        *(net.normal(*shape) for shape in shapes),
        mask,
        net.normal(2, 2, 4, 8),
        net.normal(2, 2, 4, 8),
    ]
    heads = {"q_num_heads": 4, "kv_num_heads": 2} if is_packed else {}
    y = net.op("Attention", *(free(net, x) for x in arrays), is_causal=1, **heads)
    net.nodes[-1].output.extend(["keys", "values"])
    assert_on_kernels(assert_matches_everywhere(*net.done(y, "keys", "values")))


def test_a_spectrogram_and_its_mel_bands():
    net = Net()
    step, size = net.const(80, np.int64), net.const(200, np.int64)
    frames = net.op(
        "STFT", free(net, net.normal(2, 1000, 1)), step, net.op("HannWindow", size), size
    )
    power = net.op("ReduceSumSquare", frames, axes=[-1], keepdims=0)
    edges = net.const(20), net.const(3800)
    bands = net.op(
        "MelWeightMatrix", net.const(12, np.int64), size, net.const(8000, np.int64), *edges
    )
    assert_matches_everywhere(*net.done(net.op("MatMul", power, bands)), 1e-4)


def test_unique_values_of_few_many_and_none():
    model = parsed(
        """(int64[?] x) => (int64[?] a, int64[?] b, int64[?] c, int64[?] d) {
            a, b, c, d = Unique(x)
        }"""
    )
    for count in 0, 1, 500:
        assert_matches_everywhere(model, {"x": np.random.default_rng(0).integers(-40, 40, count)})


@pytest.mark.parametrize(
    "node",
    [
        "RandomNormalLike<seed = 7.0, mean = 1.5, scale = 2.0>(x)",
        "RandomUniformLike<seed = 7.0, low = -3.0>(x)",
        "RandomNormal<seed = 0.0, dtype = 11, shape = [1001]>()",
        "RandomUniform<seed = 123456.0, dtype = 11, shape = [3, 5]>()",
        "Multinomial<seed = 7.0, sample_size = 50>(x)",
    ],
)
def test_a_seed_gives_onnx_runtimes_numbers_run_after_run(node):
    model = parsed(f"(float[3, 333] x) => (float y) {{ y = {node} }}")
    model.graph.output[0].ClearField("type")
    model = onnx.shape_inference.infer_shapes(model).SerializeToString()
    ours, theirs, feeds = (
        fewmul.InferenceSession(model),
        onnxruntime.InferenceSession(model),
        {"x": normal(3, 333)},
    )
    for _ in range(3):
        np.testing.assert_allclose(
            ours.run(None, feeds)[0], theirs.run(None, feeds)[0], 1e-5, 1e-6, strict=True
        )


def test_without_a_seed_every_node_run_and_session_differs_unless_one_is_set(monkeypatch):
    text = "(float[4000] p) => (float[4000] a, float[4000] b) { a = Bernoulli(p) b = Bernoulli(p) }"
    model, feeds = parsed(text).SerializeToString(), {"p": np.full(4000, 0.2, F32)}

    def draws():
        session = fewmul.InferenceSession(model)
        return [own.tobytes() for _ in range(2) for own in session.run(None, feeds)]

    assert len({*draws(), *draws()}) == 8
    monkeypatch.setattr(fewmul._options, "_seed", None)
    fewmul.set_seed(5)
    assert draws() == draws() and len(set(draws())) == 4
    assert all(abs(np.frombuffer(own, F32).mean() - 0.2) < 0.03 for own in draws())


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Clip", [-0.5, 0.7]), ("LeakyRelu", [0.2]), ("HardSigmoid", [0.3, 0.4])],
)
def test_a_fused_convolution_is_one_step_again(activation, parameters):
    net = Net()
    operands = net.input(1, 8, 6, 6), net.const(net.kernel(8, 8, 3, 3)), net.const(net.normal(8))
    given = {"activation_params": parameters} if parameters else {}
    y = net.op(
        "FusedConv", *operands, net.input(1, 8, 4, 4), activation=activation, **given, **MICROSOFT
    )
    assert len(assert_matches(*net.done(y)).explain()["steps"]) == 1


def test_fused_products_and_gelus():
    net = Net()
    x, w, bias = net.input(5, 8), net.const(net.kernel(8, 8)), net.const(net.normal(8))
    outputs = [
        net.op(
            "FusedGemm",
            x,
            w,
            bias,
            transB=1,
            activation="LeakyRelu",
            activation_alpha=0.3,
            **MICROSOFT,
        ),
        net.op(
            "FusedMatMul",
            net.input(2, 8, 3),
            net.input(2, 4, 8),
            transA=1,
            transB=1,
            alpha=0.5,
            **MICROSOFT,
        ),
        *(net.op(kind, x, **MICROSOFT) for kind in ("Gelu", "FastGelu", "QuickGelu")),
        *(net.op(kind, x, bias, **MICROSOFT) for kind in ("BiasGelu", "FastGelu")),
    ]
    assert_matches_everywhere(*net.done(*outputs))


@pytest.mark.parametrize("mask", ["lengths", "flags", "square"])
def test_a_transformer_as_onnx_runtimes_optimiser_saves_it(mask):
    net = Net()
    tokens, flags = net.rng.integers(0, 20, (2, 5), np.int32), np.int32([[1] * 5, [1, 1, 1, 0, 0]])
    tables = (net.const(net.normal(rows, 16)) for rows in (20, 9, 2))
    norm = net.const(net.normal(16)), net.const(net.normal(16))
    fed = net.feed(flags)
    x = net.op(
        "EmbedLayerNormalization",
        net.feed(tokens),
        net.feed(tokens % 2),
        *tables,
        *norm,
        fed,
        **MICROSOFT,
    )
    net.nodes[-1].output.append("lengths")
    given = {
        "lengths": "lengths",
        "flags": fed,
        "square": net.feed(np.tril(flags[:, None].repeat(5, 1))),
    }[mask]
    weights = net.const(net.kernel(48, 16).T), net.const(net.normal(48))
    y = net.op("Attention", x, *weights, given, num_heads=2, **MICROSOFT)
    y = net.op("SkipLayerNormalization", y, x, *norm, net.const(net.normal(16)), **MICROSOFT)
    assert_matches(*net.done(y))


def test_fused_integer_products():
    net = Net()
    b = net.const(net.rng.integers(0, 256, (24, 6)), np.uint8)
    scale, zero, bias = (
        net.const(net.rng.uniform(0.01, 0.02, 6)),
        net.const([120] * 6, np.uint8),
        net.const(net.normal(6)),
    )
    a = net.feed(net.rng.integers(0, 256, (5, 24), np.uint8))
    dynamic = net.op("DynamicQuantizeMatMul", net.input(5, 24), b, scale, zero, bias, **MICROSOFT)
    static = net.op(
        "MatMulIntegerToFloat",
        a,
        b,
        net.const(0.1),
        scale,
        net.const(7, np.uint8),
        zero,
        bias,
        **MICROSOFT,
    )
    assert_matches(*net.done(dynamic, static))


@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_product_with_packed_weights(has_zeros):
    net = Net()
    operands = [
        net.input(2, 3, 40),
        net.const(net.rng.integers(0, 256, (6, 3, 8)), np.uint8),
        net.const(net.normal(18)),
    ]
    operands += [net.const(net.rng.integers(0, 256, 12), np.uint8)] * has_zeros
    assert_matches(
        *net.done(net.op("MatMulNBits", *operands, K=40, N=6, bits=4, block_size=16, **MICROSOFT))
    )


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
def test_four_bit_weights_and_activations(kind):
    net, low = Net(opset=21, ir=10), -8 * (kind == TensorProto.INT4)
    values = net.rng.integers(low, low + 16, 5 * 3 * 9)
    net.weights.append(helper.make_tensor("q", kind, [5, 3, 3, 3], values.tolist()))
    net.weights.append(helper.make_tensor("zero", kind, [], [low + 7]))
    scale = net.const(0.1)
    x = net.op(
        "DequantizeLinear",
        net.op("QuantizeLinear", net.input(1, 3, 6, 6), scale, "zero"),
        scale,
        "zero",
    )
    assert_matches(*net.done(net.op("Conv", x, net.op("DequantizeLinear", "q", scale, "zero"))))


def test_bfloat16_weights_and_rounding():
    net = Net()
    bits = (net.normal(7).view(np.uint32) >> 16).astype("<u2")
    net.weights.append(
        TensorProto(name="b", data_type=TensorProto.BFLOAT16, dims=[7], raw_data=bits.tobytes())
    )
    x = net.feed(F32([1 + 2**-8, 1 + 3 * 2**-8, -0.3, np.inf, np.nan, 3.4e38, 1e-40]))
    rounded = net.op("Cast", x, to=TensorProto.BFLOAT16)
    model, feeds = net.done(*(net.op("Cast", own, to=TensorProto.FLOAT) for own in ("b", rounded)))
    found = fewmul.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_array_equal(found, expected_outputs(model, feeds))


def test_a_refusal_has_one_line_for_each_operator():
    net = Net()
    x = net.input(2, 2)
    outputs = [net.op(kind, x, domain="other") for kind in ["First", "Second", "First"] * 20]
    outputs.append(net.op("ReorderInput", x, domain="com.microsoft.nchwc"))
    with pytest.raises(fewmul.Error) as caught:
        fewmul.InferenceSession(net.done(*outputs)[0].SerializeToString())
    first, second, third = str(caught.value).splitlines()[1:]
    assert "40 nodes like node 'n_first0' (other.First" in first and "20 nodes" in second
    assert "use the original file" in third


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm_rounds_its_input_and_its_state(per_channel):
    text = """(float[5, 1, 6] x) => (float[5, 2, 1, 4] y, float[2, 1, 4] h, float[2, 1, 4] c) {
        y, h, c = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b)
    }"""
    weights = {"w": normal(2, 16, 6), "r": normal(2, 16, 4, seed=1), "b": normal(2, 32)}
    # Seven bits keep ONNX Runtime's sums from saturating.
    settings = {"per_channel": per_channel, "reduce_range": True}
    quantization = importlib.import_module("onnxruntime.quantization")
    quantization.quantize_dynamic(parsed(text, **weights), "lstm.onnx", **settings)
    model = onnx.load("lstm.onnx")
    assert "DynamicQuantizeLSTM" in {node.op_type for node in model.graph.node}
    for device in "cpu", "reference":
        assert_matches(model, {"x": normal(5, 1, 6)}, device=device)


SCAN = "Scan<num_scan_inputs = 2, body = step(float p, float q) => (float r) { r = Add(p, q) }>"


@pytest.mark.parametrize(
    ("operator", "operands", "message"),
    [
        (SCAN, [normal(2), normal(4)], "differ in length"),
        ("Attention", [normal(2, 3, 4, 8), *[normal(2, 2, 5, 8)] * 2], "must be a multiple"),
        ("Attention", [normal(2, 4, 8)] * 3, "needs a number of heads"),
        (
            "DeformConv",
            [normal(1, 1, 4, 5), normal(1, 1, 2, 2), normal(1, 8, 4, 3)],
            "result's size",
        ),
        ("ReverseSequence", [normal(3, 2), np.array([-1, 2])], "each length"),
        ("RoiAlign", [normal(2, 1, 8, 8), normal(1, 4), np.array([-1])], "image is -1"),
        ("STFT", [normal(1, 8, 1), np.array(0), normal(4)], "must be positive"),
        ("Trilu", [normal(3)], "at least two axes"),
    ],
)
def test_a_broken_rule_of_an_operator_is_named(operator, operands, message):
    feeds = dict(zip("abc", operands, strict=False))
    ports = (f"{'int64' if own.dtype.kind == 'i' else 'float'}[] {n}" for n, own in feeds.items())
    text = f"({', '.join(ports)}) => (float[] y) {{ y = {operator}({', '.join(feeds)}) }}"
    for device in "CPU", "reference":
        with pytest.raises(fewmul.Error, match=message):
            fewmul.backend.run_model(parsed(text, 23), feeds, device)


def test_the_bits_of_a_bfloat16_are_not_taken_for_a_float16s():
    text = "(float[2] x) => (uint16[2] y) { w = Cast<to = 16>(x) y = BitCast<to = 4>(w) }"
    with pytest.raises(fewmul.Error, match="bfloat16"):
        fewmul.backend.prepare(parsed(text, 26))


@pytest.mark.parametrize("classes", [1, 7, 50_000])
def test_multinomial_searches_the_classes(classes):
    text = """(float[2, ?] x) => (int32[2, 100000] y) {
        y = Multinomial<sample_size = 100000, seed = 1.0>(x)
    }"""
    assert_matches(parsed(text), {"x": normal(2, classes)})


def test_a_fused_product_moves_its_batch():
    text = """(float[3, 2, 5, 4] a, float[6, 2, 5, 4] b) => (float[2, 5, 3, 6] y) {
        y = com.microsoft.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(a, b)
    }"""
    assert_matches_everywhere(parsed(text), {"a": normal(3, 2, 5, 4), "b": normal(6, 2, 5, 4)})
