"""Lists and runs the gated tests of GoogleTest programs, each in a fresh process."""

import re
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from proof import commands
from proof.results import Result

NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def run_program(
    program: Path, options: list[str], seconds: float, folder: Path | None
) -> tuple[commands.Ending, dict[str, ElementTree.Element] | None]:
    """Also returns the cases of its report by name, if it ended well."""
    # Bazel keeps a test's files beside it.
    runfiles = Path(f"{program}.runfiles/lockstep")
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.xml"
        ending = commands.run(
            [program, *options, f"--gtest_output=xml:{report}"],
            seconds,
            {"LOCKSTEP_STANDALONE": "1", "TMPDIR": scratch},
            runfiles if runfiles.is_dir() else folder,
        )
        if ending.status != 0 or not report.exists():
            return ending, None
        return ending, {
            f"{suite.get('name')}.{case.get('name')}": case
            for suite in ElementTree.parse(report).iter("testsuite")
            for case in suite.iter("testcase")
        }


def list_tests(program: Path, pattern: str, folder: Path | None = None) -> list[str]:
    options = ["--gtest_list_tests", f"--gtest_filter={pattern}"]
    ending, cases = run_program(program, options, 120, folder)
    if cases is None:
        raise OSError(f"{program} does not list its tests. {ending.describe()}")
    return list(cases)


def run_test(program: Path, name: str, seconds: float, folder: Path | None = None) -> Result:
    ending, cases = run_program(program, [f"--gtest_filter={name}"], seconds, folder)
    if cases is None or name not in cases:
        return Result(name, "failure", ending.describe(), ending.seconds)
    skipped = cases[name].find("skipped")
    if skipped is None:
        return Result(name, "passed", "", ending.seconds)
    # The first line is the place in the source.
    return Result(name, "skipped", (skipped.text or "").partition("\n")[2].strip(), ending.seconds)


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
