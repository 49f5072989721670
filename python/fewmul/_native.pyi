from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, final

from numpy.typing import ArrayLike, NDArray

# A name, NumPy's name for the element type, and the axes if their number is known.
_Declaration: TypeAlias = tuple[str, str, list[int | str | None] | None]

VERSION: str

class Error(Exception): ...

@final
class Session:
    def __new__(
        cls,
        model: str | PathLike[str] | bytes,
        device: str | None,
        threads: int,
        precision: str | None,
        algorithm: str | None,
    ) -> Session: ...
    def inputs(self) -> list[_Declaration]: ...
    def outputs(self) -> list[_Declaration]: ...
    def metadata(self) -> dict[str, str]: ...
    def run(
        self, output_names: Sequence[str] | None, feed: Mapping[str, ArrayLike]
    ) -> list[NDArray[Any]]: ...
    def prepare(self, shapes: dict[str, list[int]]) -> None: ...
    def explain_json(self) -> str: ...
