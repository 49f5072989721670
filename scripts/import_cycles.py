"""Fail if the modules of a crate import each other in a cycle.

A module and its own children may refer to each other. Among siblings, each counted together with
its children, imports have to point one way. A re-exported name counts for the file that defines it.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

Segments = tuple[str, ...]


def code_of(file: Path) -> str:
    """The file without comments and without the tests at its end."""
    return re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", file.read_text())[0])


def flatten(tree: str) -> Iterator[tuple[str, Segments]]:
    """Each name that a `use` tree binds, with its path."""
    prefixes: list[list[str]] = [[]]
    path: list[str] = []
    alias = None
    for token in [*re.findall(r"as \w+|\w+|[{},*]", tree), ","]:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = []
        elif token in ",}":
            if path:
                whole = prefixes[-1] + ([] if path == ["self"] else path)
                yield alias or whole[-1], tuple(whole)
            path, alias = [], None
            if token == "}":
                prefixes.pop()
        elif token.startswith("as "):
            alias = token[3:]
        else:
            path.append(token)


class Crate:
    """The paths that each file of a source folder mentions."""

    def __init__(self, source: Path) -> None:
        self.imports: dict[Segments, dict[str, Segments]] = {}
        self.paths: dict[Segments, list[Segments]] = {}
        for file in source.rglob("*.rs"):
            module = file.relative_to(source).with_suffix("").parts
            if module[-1] in ("main", "tests"):
                continue
            module = module[:-1] if module[-1] in ("lib", "mod") else module
            use, code = re.compile(r"\buse ([\w:{},*\s]+);"), code_of(file)
            bound = [pair for tree in use.findall(code) for pair in flatten(tree)]
            inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", use.sub("", code))
            self.imports[module] = dict(bound)
            self.paths[module] = [path for _, path in bound]
            self.paths[module] += [tuple(path.split("::")) for path in inline]

    def definer(self, module: Segments, path: Segments) -> Segments | None:
        """The module that defines `path` as `module` writes it, or None for another crate's."""
        if path[0] not in ("crate", "self", "super") and (*module, path[0]) not in self.imports:
            return None
        for i, name in enumerate(path):
            if name in ("crate", "self", "super"):
                module = {"crate": (), "self": module, "super": module[:-1]}[name]
            elif (*module, name) in self.imports:
                module = (*module, name)
            elif self.imports[module].get(name, (name,)) != (name,):
                return self.definer(module, self.imports[module][name] + path[i + 1 :])
            else:
                break
        return module

    def cycles(self) -> Iterator[list[str]]:
        """One cycle for each module whose children have any, as the imports that form it."""
        witnesses: dict[Segments, dict[Segments, str]] = defaultdict(dict)
        for module, paths in sorted(self.paths.items()):
            for path in paths:
                target = self.definer(module, path) or ()
                pairs = enumerate(zip(module, target, strict=False))
                if depth := next((i + 1 for i, (a, b) in pairs if a != b), 0):
                    witness = f"{'::'.join(module)} imports {path[-1]} of {'::'.join(target)}"
                    witnesses[module[:depth]].setdefault(target[:depth], witness)
        for parent in sorted({child[:-1] for child in witnesses}):
            siblings = {child: own for child, own in witnesses.items() if child[:-1] == parent}
            try:
                TopologicalSorter(siblings).prepare()
            except CycleError as error:
                cycle = error.args[1][::-1]
                yield [siblings[a][b] for a, b in zip(cycle, cycle[1:], strict=False)]


def main() -> int:
    count = 0
    for source in sorted(ROOT.glob("crates/*/src")):
        for cycle in Crate(source).cycles():
            print(f"{source.parent.name}:", *cycle, sep="\n  ")
            count += 1
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
