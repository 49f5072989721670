from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, final

from numpy.typing import ArrayLike, NDArray

# A name, NumPy's name for the element type, the axes if their number is known, and the whole
# type with `{}` for the element type.
_Declaration: TypeAlias = tuple[str, str, list[int | str | None] | None, str]
_Step: TypeAlias = tuple[list[str], list[str], str, str, int, int]

VERSION: str

class Error(Exception): ...

def command(arguments: Sequence[str]) -> int: ...
def operators() -> list[tuple[str, str]]: ...
def element_types() -> list[str]: ...
def newest_opset() -> int: ...
def parse_size(text: str) -> int | None: ...
def architecture_toml(arch: str | PathLike[str]) -> str: ...
def device_problem(kind: str) -> str | None: ...
def quantize(
    session: Session,
    feeds: Iterable[Mapping[str, ArrayLike]],
    is_signed: bool,
    keep_float: list[str],
    max_error: float | None,
) -> tuple[bytes, str]: ...
def replay_json(
    session: Session,
    feed: Mapping[str, ArrayLike],
    steps: tuple[int, int],
    calls: int,
    replays: int,
) -> tuple[list[NDArray[Any]], str]: ...
def bit_rates_json(device: str, blocks: int) -> str: ...
def fit_costs_json(timings: str) -> str: ...

class RunOptions:
    terminate: bool

@final
class Session:
    def __new__(
        cls,
        model: str | PathLike[str] | bytes,
        device: str | None,
        threads: int,
        precision: str | None,
        algorithm: str | None,
        fusion: str | None,
        memory_limit: int | None,
        tune: bool,
        arch_toml: str | None,
        seed: int | None,
        sizes_by_name: list[tuple[str, int]],
        sizes_by_denotation: list[tuple[str, int]],
    ) -> Session: ...
    def inputs(self) -> list[_Declaration]: ...
    def overridable_inputs(self) -> list[_Declaration]: ...
    def outputs(self) -> list[_Declaration]: ...
    def metadata(self) -> dict[str, str]: ...
    def description(self) -> tuple[str, str, int, str, str, str]: ...
    def run(
        self,
        output_names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: object,
        buffers: Sequence[tuple[str, NDArray[Any]]],
        most_steps: int,
    ) -> tuple[list[Any], list[_Step]]: ...
    def count_cycles_json(self, feed: Mapping[str, ArrayLike]) -> str: ...
    def prepare(self, shapes: dict[str, list[int]]) -> None: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    def save_onnx(self, path: str) -> None: ...
    def to_bytes(self) -> bytes: ...
    def explain_json(self) -> str: ...

@final
class Trainer:
    def __new__(
        cls, device: str, threads: int, precision: str, algorithm: str, library: str | None
    ) -> Trainer: ...
    def run(
        self,
        name: str,
        attributes: tuple[Sequence[int], Sequence[tuple[int, int]], Sequence[int], int],
        operands: Sequence[NDArray[Any]],
        result: NDArray[Any],
    ) -> tuple[str, int, int, int]: ...
    def launch_backward_filter(
        self,
        attributes: tuple[Sequence[int], Sequence[tuple[int, int]], Sequence[int], int],
        operands: Sequence[tuple[int, bool, Sequence[int], Sequence[int]]],
        result: tuple[int, bool, Sequence[int]],
        stream: int,
        allocate: Callable[[int], int],
    ) -> tuple[str, int, int, int]: ...
