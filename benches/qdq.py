"""Quantise ONNX files with ONNX Runtime's `quantize_static`. Up-to-date copies are kept."""

import logging
import subprocess
import sys
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from cases import BENCHES, CALIBRATION_PHOTOGRAPHS, OUTPUT
from convert import is_stale
from engines import onnxruntime_session


def qdq_path(model: Path) -> Path:
    """Where a model's quantised copy is kept. Models in different folders may share a name."""
    model, target = model.resolve(), OUTPUT.parent.resolve()
    if model.is_relative_to(target):
        return OUTPUT / "qdq" / model.relative_to(target)
    return OUTPUT / "qdq" / sha256(bytes(model.parent)).hexdigest()[:16] / model.name


def quantize_missing(models: Sequence[Path], check: bool = True) -> None:
    """Quantise in another process, so that its threads never run beside a timed engine."""
    if missing := [str(model) for model in models if is_stale(qdq_path(model), model)]:
        command = [sys.executable, str(BENCHES / "qdq.py"), *missing]
        subprocess.run(command, check=check, stdout=sys.stderr)


def quantize(model: Path) -> None:
    from any_model import Feeds, sample
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    ports = onnxruntime_session(model, threads=1).get_inputs()
    batch = next((size for size in ports[0].shape[:1] if isinstance(size, int)), 1)
    feeds = (
        {port.name: sample(port, index, batch) for port in ports}
        for index in range(CALIBRATION_PHOTOGRAPHS)
    )

    class Reader:
        def get_next(self) -> Feeds | None:
            return next(feeds, None)

    path = qdq_path(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        # The quantiser writes a copy of the model beside its input.
        source, partial = Path(scratch) / "float.onnx", Path(scratch) / "int8.onnx"
        source.symlink_to(model)
        quantize_static(
            source,
            partial,
            Reader(),
            quant_format=QuantFormat.QDQ,
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )
        partial.replace(path)


def main() -> None:
    logging.disable(logging.WARNING)  # The quantiser repeats its advice for every file.
    for model in map(Path, sys.argv[1:]):
        print(f"quantising {model.stem}", file=sys.stderr)
        quantize(model.resolve())


if __name__ == "__main__":
    main()
