#!/usr/bin/env python3
"""Fails if two files define a type of the same full name.

The linker would keep one destructor for both without a word, and which one depends on the build.
It relies on clang-format, which starts each namespace and each type in it at the margin.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

OPENING = re.compile(r"namespace ([\w:]*) ?\{$")
TYPE = re.compile(
    r"(?:class|struct|union|enum(?: class)?) (?:\[\[\w+\]\] )?([\w:]+)(?: final)? [:{]"
)


def types_in(path: Path) -> Iterator[str]:
    namespaces: list[str] = []
    for line in path.read_text().splitlines():
        if opening := OPENING.match(line):
            namespaces.append(opening[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif namespaces and all(namespaces) and (found := TYPE.match(line)):
            yield "::".join([*namespaces, found[1]])


def main() -> None:
    files = defaultdict(set)
    for path in sys.argv[1:]:
        for name in types_in(Path(path)):
            files[name].add(path)
    clashes = [
        f"{name} is defined in {' and '.join(sorted(paths))}. Rename one."
        for name, paths in files.items()
        if len(paths) > 1
    ]
    sys.exit("\n".join(clashes) or None)


if __name__ == "__main__":
    main()
