#!/usr/bin/env python3
"""Runs the gated tests of GoogleTest programs, each in a fresh process."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ENVIRONMENT = {**os.environ, "LOCKSTEP_STANDALONE": "1"}
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass
class Result:
    name: str
    verdict: str  # "passed", "skipped" or "failure", as JUnit spells the last two.
    text: str
    seconds: float


def cases_in(report: Path) -> list[tuple[str, ElementTree.Element]]:
    return [
        (f"{suite.get('name')}.{case.get('name')}", case)
        for suite in ElementTree.parse(report).iter("testsuite")
        for case in suite.iter("testcase")
    ]


def list_tests(program: Path, pattern: str, report: Path) -> list[str]:
    options = ["--gtest_list_tests", f"--gtest_filter={pattern}", f"--gtest_output=xml:{report}"]
    subprocess.run([program, *options], env=ENVIRONMENT, stdout=subprocess.DEVNULL, check=True)
    return [name for name, _ in cases_in(report)]


def run_test(program: Path, name: str, timeout: float, report: Path) -> Result:
    report.unlink(missing_ok=True)
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [str(program), f"--gtest_filter={name}", f"--gtest_output=xml:{report}"]
        test = subprocess.Popen(
            command, env=ENVIRONMENT, stdout=log, stderr=log, start_new_session=True
        )
        try:
            ending = f"It exited with status {test.wait(timeout)}."
        except subprocess.TimeoutExpired:
            ending = f"It was ended after {timeout:g} s."
        finally:
            if test.returncode is None:
                os.killpg(test.pid, signal.SIGKILL)
                test.wait()
        log.seek(0)
        output = log.read()
    seconds = time.monotonic() - start
    if test.returncode != 0 or not report.exists():
        return Result(name, "failure", output + ending, seconds)
    for _, case in cases_in(report):
        skipped = case.find("skipped")
        if skipped is not None:
            # The first line is the place in the source.
            return Result(name, "skipped", (skipped.text or "").partition("\n")[2].strip(), seconds)
    return Result(name, "passed", "", seconds)


def write_junit(results: list[Result], path: Path) -> None:
    counts = Counter(result.verdict for result in results)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="standalone",
        tests=str(len(results)),
        failures=str(counts["failure"]),
        skipped=str(counts["skipped"]),
    )
    for result in results:
        group, _, name = result.name.partition(".")
        case = ElementTree.SubElement(
            suite, "testcase", classname=group, name=name, time=f"{result.seconds:.3f}"
        )
        if result.verdict != "passed":
            text = NOT_XML.sub("\ufffd", result.text)
            ElementTree.SubElement(
                case, result.verdict, message=text.rpartition("\n")[2]
            ).text = text
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", type=Path, metavar="PROGRAM")
    parser.add_argument("--filter", default="Gpu/*", help="GoogleTest's; by default %(default)s")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write JUnit XML")
    parser.add_argument("--expect-gpus", action="store_true", help="fail if every test skips")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="per test")
    arguments = parser.parse_args()

    results = []
    try:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder) / "report.xml"
            for program in map(Path.absolute, arguments.programs):
                for name in list_tests(program, arguments.filter, report):
                    result = run_test(program, name, arguments.timeout, report)
                    results.append(result)
                    print(f"{result.verdict:8}{name}  {result.text}", flush=True)
        if arguments.junit:
            write_junit(results, arguments.junit)
    except (OSError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    counts = Counter(result.verdict for result in results)
    print(f"{counts['passed']} passed, {counts['failure']} failed, {counts['skipped']} skipped")
    if not results:
        parser.exit(1, f"No test matches {arguments.filter}.\n")
    if arguments.expect_gpus and counts["skipped"] == len(results):
        parser.exit(1, "GPUs were expected, but every test skipped.\n")
    return 1 if counts["failure"] else 0


if __name__ == "__main__":
    sys.exit(main())
