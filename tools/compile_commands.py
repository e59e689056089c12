#!/usr/bin/env python3
"""Writes compile_commands.json in the repository's root, for clangd and editors."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def bazel(*arguments: str) -> str:
    command = [str(ROOT / "tools/bazel"), *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    bazel("build", "//...")  # Makes the folders from which "lockstep/..." is included.
    options = ["--output=jsonproto", "--define=lockstep_units=no"]
    query = bazel("aquery", *options, 'mnemonic("CppCompile", //...)')
    entries = []
    for action in json.loads(query)["actions"]:
        arguments = action["arguments"]
        if "-include-pch" in arguments:  # It serves only the compiler that made it.
            start = arguments.index("-include-pch")
            del arguments[start : start + 2]
        source = arguments[arguments.index("-c") + 1]
        entries.append({"directory": str(ROOT), "file": source, "arguments": arguments})
    (ROOT / "compile_commands.json").write_text(json.dumps(entries, indent=1))


if __name__ == "__main__":
    main()
