"""The proof's verdict, and its report in Markdown."""

import re
import textwrap

from proof.results import Result, count

PROVEN, FAILED, UNFINISHED = 0, 1, 3
MOST_LINES = 60


def verdict(results: list[Result], finished: bool) -> tuple[int, str]:
    """The exit status, and a sentence."""
    if not finished:
        return UNFINISHED, "Unfinished. Run the same command again to go on."
    if any(each.verdict == "failure" for each in results):
        return FAILED, "Failed."
    if not any(each.verdict == "passed" and each.used_gpu for each in results):
        return FAILED, "Nothing is proven: everything that needs a GPU was skipped."
    return PROVEN, "Passed."


def cell(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))


def write(headline: str, facts: dict[str, str], parts: dict[str, list[Result]]) -> str:
    lines = ["# Lockstep on a real GPU", "", f"**{headline}**", "", "| | |", "|---|---|"]
    lines += [f"| {name} | {cell(text)} |" for name, text in facts.items()]
    lines += [f"| {part} | {count(results)} |" for part, results in parts.items()]
    for results in parts.values():
        for each in results:
            if each.verdict == "failure":
                tail = "\n".join(each.text.splitlines()[-MOST_LINES:])
                lines += ["", f"## Failed: {cell(each.name)}", "", textwrap.indent(tail, "    ")]
    for part, results in parts.items():
        lines += ["", f"## {part}", "", "| Check | Verdict | |", "|---|---|---|"]
        for each in sorted(results, key=lambda result: result.name):
            note = "" if each.verdict == "failure" else each.text
            if not note and each.seconds:
                note = f"{each.seconds:.1f} s"
            lines.append(f"| {cell(each.name)} | {each.verdict} | {cell(note)} |")
    return "\n".join(lines) + "\n"
