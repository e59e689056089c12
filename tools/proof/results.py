"""What a test, a comparison or a build came to."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Result:
    name: str
    verdict: str  # "passed", "skipped" or "failure", as JUnit spells the last two.
    text: str = ""
    seconds: float = 0
    used_gpu: bool = True  # Unless it was skipped.


def count(results: Iterable[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    return f"{counts['passed']} passed, {counts['failure']} failed, {counts['skipped']} skipped"
