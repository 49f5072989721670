"""Convert ONNX files to the peers' own formats or to other sizes, and cache the results."""

import json
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import distribution, version
from pathlib import Path
from tempfile import TemporaryDirectory

from cases import (
    CALIBRATION_PHOTOGRAPHS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    PHOTOGRAPHS,
    cropped_photograph,
)

# MNN's own commands wrap these calls in usage reporting.
MNN_CONVERTER = "import sys, _tools; _tools.mnnconvert(sys.argv)"
MNN_QUANTIZER = "import sys, _tools; _tools.mnnquant(sys.argv)"


def to_ncnn(model: Path, shape: Sequence[int]) -> tuple[Path, Path]:
    """The paths of ncnn's layer list and weights."""
    folder = cache_folder(model, "pnnx")
    param, weights = folder / f"{model.stem}.param", folder / f"{model.stem}.bin"
    if is_stale(param, model):
        # pnnx leaves several more copies of the model beside its input.
        with TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            (scratch / "model.onnx").symlink_to(model)
            pnnx = str(distribution("pnnx").locate_file("pnnx/pnnx"))
            sizes = ",".join(map(str, shape))
            command = [pnnx, "model.onnx", f"inputshape=[{sizes}]", "fp16=0"]
            run_converter(command, scratch / "model.ncnn.bin")
            (scratch / "model.ncnn.bin").replace(weights)
            param.write_text(with_shape_hints(scratch / "model.ncnn.param", weights, shape))
    return param, weights


def with_shape_hints(param: Path, weights: Path, shape: Sequence[int]) -> str:
    """The layer list with each layer's output shapes, found by running it once.

    Without them ncnn picks its Winograd tile from the channel counts alone.
    """
    import ncnn
    import numpy as np

    net = ncnn.Net()
    net.opt.lightmode = False  # Keeps every intermediate result.
    if net.load_param(str(param)) or net.load_model(str(weights)):
        raise RuntimeError(f"ncnn cannot load {param}")
    magic, counts, *layers = param.read_text().splitlines()
    lines = [magic, counts]
    with net.create_extractor() as extractor:
        zeros = np.zeros(shape[1:], np.float32)
        extractor.input("in0", ncnn.Mat(zeros).clone())
        for layer in layers:
            _kind, _name, inputs, outputs, *rest = layer.split()
            blobs = [extractor.extract(name)[1] for name in rest[int(inputs) :][: int(outputs)]]
            hints = [number for blob in blobs for number in (blob.dims, blob.w, blob.h, blob.c)]
            # The key -23330 means "parameter 30, an array", and the array's length comes first.
            lines.append(f"{layer} -23330={len(hints)},{','.join(map(str, hints))}")
    return "\n".join(lines) + "\n"


def to_mnn(model: Path) -> Path:
    folder = cache_folder(model, "mnn")
    converted = folder / f"{model.stem}.mnn"
    if is_stale(converted, model):
        with TemporaryDirectory(dir=folder) as name:
            partial = Path(name) / "model.mnn"
            flags = ["-f", "ONNX", "--modelFile", str(model), "--MNNModel", str(partial)]
            run_converter([sys.executable, "-c", MNN_CONVERTER, *flags], partial)
            partial.replace(converted)
    return converted


def to_mnn_int8(model: Path, shape: Sequence[int]) -> Path:
    """A float model quantised by MNN's own tool, on the photographs that ONNX Runtime's gets."""
    source = to_mnn(model)
    quantised = source.with_stem(f"{source.stem}-int8")
    if is_stale(quantised, source):
        with TemporaryDirectory(dir=source.parent) as name:
            scratch = Path(name)
            partial, config, pictures = (
                scratch / "int8.mnn",
                scratch / "config.json",
                scratch / "png",
            )
            height, width = shape[2:]
            pictures.mkdir()
            for photograph in PHOTOGRAPHS[:CALIBRATION_PHOTOGRAPHS]:
                cropped_photograph(photograph, height, width).save(pictures / f"{photograph}.png")
            settings = {
                "path": f"{pictures}/",
                "input_type": "image",
                "format": "RGB",
                "height": height,
                "width": width,
                "mean": [255 * mean for mean in IMAGENET_MEAN],
                "normal": [1 / (255 * deviation) for deviation in IMAGENET_STD],
                # MNN 3.6.1's wheel crashes under the default method, KL.
                "feature_quantize_method": "EMA",
                "batch_size": 1,
                "weight_quantize_method": "MAX_ABS",
            }
            config.write_text(json.dumps(settings))
            paths = map(str, (source, partial, config))
            run_converter([sys.executable, "-c", MNN_QUANTIZER, *paths], partial)
            partial.replace(quantised)
    return quantised


def resized(model: Path, shape: Sequence[int]) -> Path:
    """A copy that declares another input shape, which suits a fully convolutional network."""
    import onnx

    copy = model.with_stem(f"{model.stem}-{'x'.join(map(str, shape))}")
    if is_stale(copy, model):
        proto = onnx.load(model)
        for dim, size in zip(proto.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
            dim.dim_value = size
        del proto.graph.value_info[:]
        for output in proto.graph.output:
            output.type.tensor_type.ClearField("shape")
        partial = copy.with_suffix(".partial.onnx")
        onnx.save(onnx.shape_inference.infer_shapes(proto), partial)
        partial.replace(copy)
    return copy


def cache_folder(model: Path, converter: str) -> Path:
    folder = model.parent / f"{converter}-{version(converter)}"
    folder.mkdir(exist_ok=True)
    return folder


def is_stale(converted: Path, model: Path) -> bool:
    return not converted.exists() or converted.stat().st_mtime < model.stat().st_mtime


def run_converter(command: Sequence[str], product: Path) -> None:
    """Run in `product`'s folder. A converter may fail and still exit with 0, so look for it."""
    done = subprocess.run(command, cwd=product.parent, capture_output=True, text=True)
    if done.returncode or not product.exists():
        last_words = " ".join((done.stdout + done.stderr).splitlines()[-3:])
        raise RuntimeError(f"conversion failed with status {done.returncode}: {last_words}")
