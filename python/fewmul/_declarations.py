"""What a model's file says of its inputs, its outputs and itself."""

from dataclasses import dataclass

from fewmul._types import onnx_name


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as the model declares it."""

    name: str
    type: str
    """In ONNX Runtime's spelling, such as `tensor(float)` or `seq(tensor(int64))`."""
    shape: list[int | str | None]
    """A free size is its name, or None. The list is empty if the model declares no shape."""


@dataclass(frozen=True)
class ModelMetadata:
    """What the model's file says about the model."""

    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    domain: str = ""
    version: int = 0
    description: str = ""
    graph_name: str = ""
    graph_description: str = ""


def node_arg(name: str, dtype: str, shape: list[int | str | None] | None, pattern: str) -> NodeArg:
    """`pattern` is the type with `{}` for its tensors' element type."""
    return NodeArg(name, pattern.format(onnx_name(dtype)), shape or [])
