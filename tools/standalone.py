#!/usr/bin/env python3
"""Runs the gated tests of GoogleTest programs, each in a fresh process."""

import argparse
import sys
from pathlib import Path

from proof import commands, gated_tests
from proof.results import count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", type=Path, metavar="PROGRAM")
    parser.add_argument("--filter", default="Gpu/*", help="GoogleTest's; by default %(default)s")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write JUnit XML")
    parser.add_argument("--expect-gpus", action="store_true", help="fail if every test skips")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="per test")
    arguments = parser.parse_args()
    commands.end_with_this_process()

    results = []
    try:
        for program in map(Path.absolute, arguments.programs):
            for name in gated_tests.list_tests(program, arguments.filter):
                result = gated_tests.run_test(program, name, arguments.timeout)
                results.append(result)
                print(f"{result.verdict:8}{name}  {result.text}", flush=True)
        if arguments.junit:
            gated_tests.write_junit(results, arguments.junit)
    except OSError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    print(count(results))
    verdicts = {result.verdict for result in results}
    if not results:
        parser.exit(1, f"No test matches {arguments.filter}.\n")
    if arguments.expect_gpus and verdicts == {"skipped"}:
        parser.exit(1, "GPUs were expected, but every test skipped.\n")
    return 1 if "failure" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
