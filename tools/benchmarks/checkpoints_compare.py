"""Prints the table of docs/checkpoints.md. Usage: checkpoints_compare.py BENCHMARK"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ROUNDS = 3


def main(benchmark: str) -> None:
    peer = str(Path(__file__).parent / "peers" / "torch_checkpoint.py")
    commands = {
        "`torch.distributed.checkpoint.save`": ([sys.executable, "-B", peer], "peer"),
        "A sharded save": ([benchmark, "save"], "first"),
        "The same in the background": ([benchmark, "background"], "second"),
        "Loading it": ([benchmark, "load"], "second"),
    }
    results: dict[str, list[dict[str, float]]] = defaultdict(list)
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            for work, (command, name) in commands.items():
                os.sync()
                output = subprocess.check_output(
                    [*command, f"{folder}/{name}"], text=True, timeout=300
                )
                results[work].append(json.loads(output[output.index("{") : output.index("}") + 1]))
    print("| Work | Holds training | Peak memory rises by |\n|---|---|---|")
    for work, rounds in results.items():
        held = statistics.median(each["held_s"] for each in rounds)
        rise = f"{max(each['rise'] for each in rounds):.2f} parts" if "rise" in rounds[0] else ""
        print(f"| {work} | {held:.2f} s | {rise} |")


if __name__ == "__main__":
    main(sys.argv[1])
