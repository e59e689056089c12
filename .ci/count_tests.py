"""Counts the test cases of a `bazel test` run, from its build event file, and those of pytest.

Each further argument is the verdict of one more check: passed, failed or skipped.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count_cases(report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            counts["failed"] += 1
        elif case.find("skipped") is not None or case.get("status") == "notrun":
            counts["skipped"] += 1
        else:
            counts["passed"] += 1
    return counts


def main(events: Path, of_pytest: Path, verdicts: list[str]) -> int:
    total: Counter[str] = Counter()
    not_run: set[str] = set()
    for line in events.read_text().splitlines():
        event = json.loads(line)
        if "testSize" in event.get("configured", {}):
            not_run.add(event["id"]["targetConfigured"]["label"])
        if result := event.get("testResult"):
            not_run.discard(event["id"]["testResult"]["label"])
            counts: Counter[str] = Counter()
            for output in result.get("testActionOutput", []):
                if output["name"] == "test.xml":
                    counts += count_cases(Path(unquote(urlparse(output["uri"]).path)))
            if result["status"] != "PASSED":  # A crash or a timeout blames no case.
                counts["failed"] = max(counts["failed"], 1)
            total += counts
    total["failed"] += len(not_run)  # Test programs that did not build.
    bazel_ran_tests = total["passed"] > 0
    total += count_cases(of_pytest) if of_pytest.exists() else Counter(failed=1)
    total.update(verdicts)
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return 0 if bazel_ran_tests and not total["failed"] else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
