"""Judges what the programs `observe` and `timing` print: a JSON object to a line."""

import json
import math
from pathlib import Path
from typing import Any

from proof import commands
from proof.results import Result

Line = dict[str, Any]
NO_GPU = "There is no real GPU."


class ProgramFailed(Exception):
    pass


def lines_of(program: Path, seconds: float) -> list[Line]:
    ending = commands.run([program], seconds)
    if ending.status != 0:
        raise ProgramFailed(f"{program.name}: {ending.describe()}")
    return [json.loads(line) for line in ending.output.splitlines() if line.startswith('{"')]


def compare_values(virtual: Line, real: Line) -> tuple[bool, str]:
    ours, theirs = virtual["seen"], real["seen"]
    if len(ours) != len(theirs):
        return False, f"{len(ours)} values on a virtual GPU, and {len(theirs)} on a real one"
    # JSON has null for what is not finite.
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
    worst = max(
        (math.inf if None in (a, b) else abs(a - b) / max(1, abs(a)) for a, b in pairs), default=0
    )
    tolerance = virtual["tolerance"]
    return worst <= tolerance, f"they differ by {worst:.2g}, and may by {tolerance:g}"


def compare_one(virtual: Line, real: Line) -> tuple[bool, str]:
    if "threw" in virtual or "threw" in real:
        return False, f"virtual: {virtual.get('threw', 'ran')}; real: {real.get('threw', 'ran')}"
    if "tolerance" in virtual:
        return compare_values(virtual, real)
    text = f"virtual: {virtual['seen']}; real: {real['seen']}"
    return virtual["seen"] == real["seen"], text + (f" ({real['note']})" if "note" in real else "")


def compare(virtual: list[Line], real: list[Line]) -> list[Result]:
    """The first line of each says which kind of GPU its program had."""
    if virtual[0]["gpu"] != "virtual":
        return [Result("virtual GPU", "failure", "The program that should have one has none.")]
    by_name = {line["name"]: line for line in real[1:]}
    results = []
    for line in virtual[1:]:
        name = line["name"]
        if real[0]["gpu"] != "real" and "threw" not in line:
            results.append(Result(name, "skipped", NO_GPU))
            continue
        alike, text = compare_one(line, by_name.get(name, {"threw": "it was not observed"}))
        results.append(Result(name, "passed" if alike else "failure", text))
    return results


def judge_timing(line: Line) -> Result:
    """It sets no target, since a speed is a figure to publish."""
    if "trainer" not in line:
        return Result(line["name"], "skipped", NO_GPU)
    text = (
        f"{line['trainer'] * 1e6:.0f} µs a step through the Trainer, and "
        f"{line['by_hand'] * 1e6:.0f} µs by hand: {line['trainer'] / line['by_hand']:.2f} times"
    )
    return Result(line["name"], "passed", text, used_gpu=line["on_gpu"])
