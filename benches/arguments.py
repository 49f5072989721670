"""The command-line arguments that the benchmarks share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Collection, Iterable
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def new_parser(description: str | None, rounds: int = 8) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    add = parser.add_argument
    add("--threads", type=positive, default=2, help="default: 2")
    add("--rounds", type=positive, default=rounds, help=f"turns each (default: {rounds})")
    add("--calls", type=positive, default=3, help="timed calls a turn (default: 3)")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    return parser


def add_engines(parser: ArgumentParser, known: Collection[str]) -> None:
    def parse(text: str) -> list[str]:
        check_names(parser, "engine", text.split(","), known)
        return text.split(",")

    default = ",".join(known)
    parser.add_argument("--engines", type=parse, default=default, help=f"default: {default}")


def check_names(
    parser: ArgumentParser, kind: str, names: Iterable[str], known: Collection[str]
) -> None:
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no {kind} named {', '.join(unknown)}; choose from {', '.join(known)}")
