"""Runs both sides of the metrics benchmark, each measurement in a process of its own.

Exits with 1 if their values differ, or if Lockstep misses a target.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

LEAST_SPEEDUP = 3
# Of the bytes per sample, from the smaller AUROC to the larger.
MOST_GROWTH = 1.25


def measure(program: Path, name: str, count: int) -> list[dict[str, float]]:
    peer = [sys.executable, str(Path(__file__).with_name("metrics_peer.py"))]
    ours, theirs = (
        json.loads(subprocess.check_output([*command, name, str(count)]))
        for command in ([str(program)], peer)
    )
    if not math.isclose(ours["value"], theirs["value"], rel_tol=1e-5):
        sys.exit(f"{name} is {ours['value']} in Lockstep, but {theirs['value']} in torchmetrics.")
    return [ours, theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built metrics_benchmark")
    program = parser.parse_args().program

    print("| Work | Lockstep | torchmetrics |\n|---|---|---|")
    ours, theirs = (side["seconds"] for side in measure(program, "accuracy", 2000))
    print(f"| Accuracy update, 256 x 10 | {ours * 1e6:.1f} µs | {theirs * 1e6:.1f} µs |")
    bytes_per_sample = []
    for samples in (1_000_000, 10_000_000):
        sides = measure(program, "auroc", samples)
        cells = [f"{x['seconds']:.2f} s, {x['bytes'] / samples:.0f} bytes a sample" for x in sides]
        print(f"| AUROC of {samples:,} samples | {' | '.join(cells)} |")
        bytes_per_sample.append(sides[0]["bytes"] / samples)

    speedup, growth = theirs / ours, bytes_per_sample[1] / bytes_per_sample[0]
    print(f"\nThe update is {speedup:.1f} times as fast (target: at least {LEAST_SPEEDUP}).")
    print(f"Memory per sample changes by a factor of {growth:.2f} (target: at most {MOST_GROWTH}).")
    sys.exit(speedup < LEAST_SPEEDUP or growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
