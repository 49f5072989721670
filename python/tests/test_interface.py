"""The public Python names, the commands and their flags are those in data/interface.txt.

A released line may never leave that file, though a signature may gain an argument with a default.
To record additions: FEWMUL_RECORD=1 scripts/test python -k test_interface
"""

import dataclasses
import enum
import inspect
import os
import re
from pathlib import Path

import fewmul
import fewmul.torch
from command import call

RECORD = Path(__file__).with_name("data") / "interface.txt"


def signature(function):
    """Without annotations, whose spelling depends on the version of Python."""
    own = inspect.signature(function)
    bare = [parameter.replace(annotation=own.empty) for parameter in own.parameters.values()]
    return str(own.replace(parameters=bare, return_annotation=own.empty))


def members(kind):
    if issubclass(kind, enum.Enum):
        yield from kind.__members__
    elif dataclasses.is_dataclass(kind):
        yield from (field.name for field in dataclasses.fields(kind))
    for name, member in vars(kind).items():
        is_public = not name.startswith("_") or name == "__init__"
        if inspect.isfunction(member) and is_public and not dataclasses.is_dataclass(kind):
            yield name + signature(member)


def python_names():
    for module in fewmul, fewmul.backend, fewmul.torch:
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            assert item.__doc__, f"{path} has no docstring"
            yield path + (signature(item) if inspect.isfunction(item) else "")
            if inspect.isclass(item):
                yield from (f"{path}.{member}" for member in members(item))


def commands():
    for name in re.findall(r"^  (?!help)(\w+) ", call("-h").stdout, re.MULTILINE):
        flags = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", call(name, "-h").stdout, re.MULTILINE)
        yield " ".join(["fewmul", name, *sorted(flag for pair in flags for flag in pair if flag)])


def test_the_interface_is_the_recorded_one():
    found = [*python_names(), *commands()]
    if os.environ.get("FEWMUL_RECORD"):
        RECORD.write_text("\n".join(found) + "\n")
    assert found == RECORD.read_text().splitlines()
