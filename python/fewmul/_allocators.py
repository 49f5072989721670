"""ONNX Runtime's settings for its allocators. They have no effect: a plan has one arena."""

from enum import IntEnum
from typing import Any

__all__ = [
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtMemType",
    "OrtMemoryInfo",
    "create_and_register_allocator",
]


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtArenaCfg:
    def __init__(self, *arguments: Any) -> None: ...


class OrtMemoryInfo:
    def __init__(self, *arguments: Any) -> None: ...


def create_and_register_allocator(*arguments: Any) -> None: ...
