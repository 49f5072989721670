"""Answers the packages that would otherwise refuse to start, or install ONNX Runtime."""

import importlib.metadata
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, metadata: str) -> None:
        self._metadata = metadata

    def read_text(self, filename: str) -> str | None:
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path: str | PathLike[str]) -> Path:
        return Path(__file__).parent / path


class Finder(importlib.metadata.DistributionFinder):
    """Finds one distribution by its name. It comes last, so an installed one is found first."""

    def __init__(self, name: str, version: str) -> None:
        self._name = name
        self._metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if context is not None and context.name == self._name:
            yield _Distribution(self._metadata)
