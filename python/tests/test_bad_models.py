"""Models that cannot run are refused with their reason, by the package and by the command."""

import os
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import fewmul
from builder import F32, Net
from command import call, refusal

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5' * 64}\nsize 46827\n"


def refused(model="model.onnx"):
    """The message, which both front ends give. `model` is a path or a `ModelProto`."""
    if isinstance(model, onnx.ModelProto):
        Path("model.onnx").write_bytes(model.SerializeToString())
        model = "model.onnx"
    with pytest.raises(fewmul.Error) as caught:
        fewmul.InferenceSession(model)
    assert refusal("explain", model) == str(caught.value)
    return str(caught.value)


def conv():
    net = Net()
    return net.done(net.op("Relu", net.same(net.input(1, 4, 6, 6), 4, 4)))[0]


def test_one_message_lists_every_offending_node():
    net = Net(opset=19, ir=9)
    y = net.op("Resize", net.input(1, 2, 4, 4), "", net.const([1, 1, 2, 2]), mode="lanczos")
    y = net.op("Relu", net.op("Unheard", net.op("Relu", y)))
    y = net.op("Pad", y, net.ints(*[1] * 8), mode="mirror")
    y = net.op("Cast", net.op("Warp", y), to=TensorProto.STRING)
    model, _ = net.done(y)
    model.graph.node[5].domain = "com.example"
    model.opset_import.append(helper.make_opsetid("com.example", 3))
    expected = [
        r"'n_resize0' \(Resize, opset 19\).*mode.*lanczos",
        r"'n_unheard2' \(Unheard, opset 19\)",
        r"'n_pad4' \(Pad, opset 19\).*mode.*mirror",
        r"'n_warp5' \(com.example.Warp",
        r"'n_cast6' \(Cast, opset 19\).*string",
    ]
    message = refused(model)
    assert [pattern for pattern in expected if not re.search(pattern, message)] == [], message
    assert "Relu" not in message


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_out_of_range(opset):
    net = Net()
    model, _ = net.done(net.op("Add", net.input(2), net.input(2)))
    model.opset_import[0].version = opset
    assert f"opset {opset}" in refused(model)


def test_a_git_lfs_pointer_is_named():
    Path("model.onnx").write_text(LFS_POINTER)
    assert "Git LFS" in refused()


def test_pytorch_checkpoints_are_named():
    with zipfile.ZipFile("model.onnx", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}, protocol=2))
        archive.writestr("model/version", "3\n")
    assert "PyTorch" in refused()
    # Before version 1.6, a checkpoint was a row of pickles that began with this number.
    Path("model.onnx").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2) + bytes(64))
    assert "PyTorch" in refused()


@pytest.fixture
def external():
    """Saves folder/model.onnx, whose weights are in the file that a given location names."""
    os.mkdir("folder")
    path = Path("folder/model.onnx")
    onnx.save(conv(), path, save_as_external_data=True, location="w.data", size_threshold=0)

    def save(**entries):
        model = onnx.load(path, load_external_data=False)
        for stored in model.graph.initializer:
            for entry in stored.external_data:
                entry.value = entries.get(entry.key, entry.value)
        path.write_bytes(model.SerializeToString())
        return path

    return save


def test_a_weights_file_that_is_missing_short_or_a_pointer(external):
    path = external()
    with pytest.raises(fewmul.Error, match="weights file 'w.data'.*by its path"):
        fewmul.InferenceSession(path.read_bytes())
    os.truncate("folder/w.data", 100)
    assert re.search("weights file 'folder/w.data'.*shorter", refused(path))
    Path("folder/w.data").write_text(LFS_POINTER)
    assert re.search("weights file 'folder/w.data'.*Git LFS", refused(path))
    os.remove("folder/w.data")
    assert re.search("weights file 'folder/w.data'.*No such file", refused(path))


@pytest.mark.parametrize("entry", ["offset", "length"])
@pytest.mark.parametrize("value", [-1, 2**62, 2**64 - 1, "many"])
def test_a_range_outside_the_weights_file(external, entry, value):
    assert re.search("shorter|is not (a number|576)", refused(external(**{entry: str(value)})))


@pytest.mark.parametrize(
    "location", ["../w.data", "inner/../../w.data", "{}/w.data", "link.data", "up/w.data"]
)
def test_weights_may_not_leave_the_folder(external, location):
    os.rename("folder/w.data", "w.data")
    os.mkdir("folder/inner")
    os.symlink("../w.data", "folder/link.data")
    os.symlink("..", "folder/up")
    assert "model's folder" in refused(external(location=location.format(Path.cwd())))


def test_a_pipe_is_no_weights_file(external):
    os.mkfifo("folder/pipe")
    assert "pipe" in refusal("explain", external(location="pipe"))


def test_weights_may_lie_in_an_inner_folder_of_a_linked_one(external):
    os.renames("folder/w.data", "folder/inner/w.data")
    external(location="inner/w.data")
    os.symlink("folder", "link")
    assert fewmul.InferenceSession("link/model.onnx").explain()["weight_bytes"] > 0


def test_every_truncation():
    content = conv().SerializeToString()
    for length in range(len(content)):
        with pytest.raises(fewmul.Error, match="not an ONNX model"):
            fewmul.InferenceSession(content[:length])


@pytest.mark.parametrize(("node", "source"), [(0, "relu1"), (1, "relu1")])
def test_cycles(node, source):
    model = conv()
    model.graph.node[node].input[0] = source
    assert re.search("cycle|nothing before it produces", refused(model))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([4, -4, 3, -3], "negative"),
        ([2**32, 2**32], "limit"),
        ([2**63 - 1] * 4, "limit"),
        ([0, 2**62, 2**62], "limit"),
        ([4, 4, 3, 4], "values"),
    ],
)
def test_sizes_of_weights(sizes, message):
    model = conv()
    model.graph.initializer[0].dims[:] = sizes
    assert message in refused(model)


@pytest.mark.parametrize("kind", ["Expand", "Tile", "Resize", "Pad", "input"])
@pytest.mark.parametrize("size", [2**17, 2**40, 2**62])
def test_the_limit_on_a_tensor(kind, size):
    net = Net()
    x = net.input(1, 1, 1, 1, dims=[1, 1, size, size] if kind == "input" else None)
    sizes = net.ints(*[0] * 6, size, size) if kind == "Pad" else net.ints(1, 1, size, size)
    operands = ["", "", sizes] if kind == "Resize" else [sizes]
    y = net.op("Relu", x) if kind == "input" else net.op(kind, x, *operands)
    assert re.search("limit|too large", refused(net.done(y)[0]))


def test_the_limit_on_axes():
    def with_axes(count):
        net = Net()
        return net.done(net.op("Relu", net.op("Reshape", net.input(1), net.ints(*[1] * count))))

    assert fewmul.backend.run_model(*with_axes(32))[0].ndim == 32
    assert "32" in refused(with_axes(33)[0])


def test_the_limit_on_nodes():
    model = conv()
    # Serialised messages merge when joined, which is far quicker than a million Python objects.
    node = onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto(op_type="Relu")] * 1000))
    Path("model.onnx").write_bytes(model.SerializeToString() + node.SerializeToString() * 1000)
    assert re.search("1,?000,?000", refused())


def nested_ifs(depth):
    def graph(node):
        return helper.make_graph([node], "branch", [], [float_value(node.output[0])])

    node = helper.make_node("Neg", ["x0"], ["y0"])
    for level in range(1, depth + 1):
        other = graph(helper.make_node("Relu", ["x0"], [f"z{level}"]))
        node = helper.make_node(
            "If", ["x1"], [f"y{level}"], then_branch=graph(node), else_branch=other
        )
    net = Net()
    net.feed(F32([2])), net.feed(np.array(True))
    net.nodes.append(node)
    return net.done(node.output[0])


def float_value(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def nested_functions(depth, calls=1, innermost="Neg"):
    """Each function calls the next one `calls` times in a row."""

    def calls_of(name, count):
        domain = "local" if name.startswith("f") else ""
        return [
            helper.make_node(name, [f"t{i}"], [f"t{i + 1}"], domain=domain) for i in range(count)
        ]

    net = Net()
    model, feeds = net.done(net.op("Neg", net.feed(F32([2]))))
    model.graph.node[0].op_type, model.graph.node[0].domain = "f0", "local"
    model.opset_import.append(helper.make_opsetid("local", 1))
    for level in range(depth):
        nodes = calls_of(f"f{level + 1}" if level + 1 < depth else innermost, calls)
        ends = ["t0"], [f"t{calls}"]
        function = helper.make_function("local", f"f{level}", *ends, nodes, model.opset_import)
        model.functions.append(function)
    return model, feeds


@pytest.mark.parametrize("nested", [nested_ifs, nested_functions])
def test_the_limit_on_nesting(nested):
    assert fewmul.backend.run_model(*nested(16))[0].tolist() == [-2]
    assert "16" in refused(nested(17)[0])


def test_functions_that_recur_or_multiply():
    assert "16" in refused(nested_functions(2, innermost="f0")[0])
    assert re.search("1,?000,?000", refused(nested_functions(12, calls=10)[0]))


def test_messages_nested_too_deep_for_the_stack():
    def field(number, content):
        length, size = bytearray(), len(content)
        while size > 127:
            length.append(size & 127 | 128)
            size >>= 7
        return bytes([number << 3 | 2, *length, size]) + content

    graph = b""
    for _ in range(20_000):
        graph = field(1, field(5, field(6, graph)))  # A node, its attribute, and that one's graph.
    Path("model.onnx").write_bytes(conv().SerializeToString() + field(7, graph))
    assert re.search("damaged|nest", refused())


def outer_sum(net, size, constant):
    column, row = np.zeros((1, 1, size, 1), F32), np.zeros((1, 1, 1, size), F32)
    return net.op("Add", *map(net.const if constant else net.feed, (column, row)))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("where", ["output", "inner", "constant", "data", "weights"])
def test_the_memory_limit(where, device):
    net = Net()
    if where == "weights":
        y = net.op("MatMul", net.input(1, 2048), net.const(np.zeros((2048, 2048))))
    elif where == "data":
        y = net.op("Expand", net.input(1), net.feed(np.array([2048, 2048])))
    else:
        y = outer_sum(net, 2048, constant=where == "constant")
        y = net.op("GlobalMaxPool", net.op("Softmax", y)) if where == "inner" else y
    net.save("model.onnx", y)
    np.savez("in.npz", **net.feeds)

    def run(limit):
        session = fewmul.InferenceSession("model.onnx", device=device, memory_limit=limit)
        return session.run(None, net.feeds)

    with pytest.raises(fewmul.Error, match="memory limit"):
        run(8 << 20)
    assert len(run("0.25G")) == 1
    arguments = "run", "model.onnx", *["in.npz"] * bool(net.feeds), "--device", device
    assert "memory limit" in refusal(*arguments, "--memory-limit", "8M")
    assert "float32" in call(*arguments, "--memory-limit", "256MiB").stdout


def test_the_default_memory_limit_is_the_machines():
    net = Net()
    # Each of these outputs has 16 GB, and together they have 4 TB.
    x = outer_sum(net, 64_000, constant=False)
    model, feeds = net.done(*(net.op("Mul", x, net.const(factor)) for factor in range(2, 258)))
    with pytest.raises(fewmul.Error, match="memory limit"):
        fewmul.backend.run_model(model, feeds)


def test_a_session_outlives_a_refused_size():
    net = Net()
    x = net.input(1, 1, 8, 8, dims=[1, 1, "h", "w"])
    session = fewmul.InferenceSession(
        net.save("model.onnx", net.same(x, 1, 64)), memory_limit="32M"
    )
    with pytest.raises(fewmul.Error, match="memory limit"):
        session.run(None, {x: net.normal(1, 1, 1000, 1000)})
    assert session.run(None, net.feeds)[0].shape == (1, 64, 8, 8)
