#!/usr/bin/env python3
"""Writes targets.cmake, which tells CMake what Bazel's targets are made of."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
OUTPUT = ROOT / "tools/build/targets.cmake"
HEADING = "# Written by tools/build/write_targets.py from Bazel's targets. Do not edit.\n"

# The libraries that CMake installs or the command links, the tests, and the programs that they
# or the proof run.
QUERY = """
let tests = kind(cc_test, //...) in
kind(cc_library, //... - //examples/... - //tools/... + //tools:all) - //scenarios:test_main
+ //tools/calibration:published + $tests + kind(cc_binary, labels(data, $tests) + //tools/proof:all)
"""


def path_of(label: str) -> str:
    return label.removeprefix("//").replace(":", "/")


def values(rule: ElementTree.Element, attribute: str) -> list[str]:
    return [each.attrib["value"] for each in rule.iterfind(f"list[@name='{attribute}']/*")]


def describe(rule: ElementTree.Element) -> Iterator[str]:
    # Bazel's own units are among `srcs` too, but not in the checkout.
    paths = sorted(map(path_of, values(rule, "srcs")))
    sources = [path for path in paths if path.endswith(".cc") and (ROOT / path).exists()]
    kind = rule.attrib["class"].removeprefix("cc_")
    if "gpu_tests" in values(rule, "tags"):
        kind = "gpu_test"
    if sources:
        yield f"bazel_target({kind} {path_of(rule.attrib['name'])} {' '.join(sources)})\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if it is out of date")
    arguments = parser.parse_args()

    command = [str(ROOT / "tools/bazel"), "query", "--noshow_progress", "--output=xml", QUERY]
    answer = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    rules = ElementTree.fromstring(answer).iterfind("rule")
    text = HEADING + "".join(sorted(line for rule in rules for line in describe(rule)))
    if not arguments.check:
        OUTPUT.write_text(text)
    elif OUTPUT.read_text() != text:
        sys.exit(f"{OUTPUT.relative_to(ROOT)} is out of date. Run tools/build/write_targets.py.")


if __name__ == "__main__":
    main()
