"""Times `lockstep explain` on the NCCL dumps of a large job in which one rank stops early.

The job has tensor groups of 8, data groups across them, and 30 frames in each stack. At the default
size its dumps fill 10 GiB of the temporary folder.
"""

import argparse
import json
import pickle
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

TENSOR = 8
START_NS = 1_750_000_000 * 10**9
FRAMES = [
    {"name": "call", "filename": f"/env/site-packages/torch/nn/part{i}.py", "line": 100 + i}
    for i in range(29)
]
SITES = [{"name": "forward", "filename": "/job/model.py", "line": 10 + i} for i in range(10)]


def template(entries: int, as_json: bool, stops_early: bool) -> bytes:
    """One rank's dump, with placeholders for its groups. The last ten calls have not completed."""
    groups = [("0", "default_pg"), ("TTTTT", "tensor"), ("DDDDD", "data")]
    counts = [1_000, 90_000, 20_000]
    ring = []
    for i in range(entries - 10 * stops_early):
        group = 0 if i % 100 == 0 else 2 if i % 5 == 4 else 1
        counts[group] += 1
        done = i < entries - 10
        entry: dict[str, Any] = {
            "record_id": 111_000 + i,
            "pg_id": group,
            "process_group": groups[group],
            "thread_name": "python",
            "thread_id": "140484138648896",
            "collective_seq_id": counts[group],
            "p2p_seq_id": 0,
            "op_id": counts[group],
            "profiling_name": "nccl:all_reduce",
            "time_created_ns": START_NS + i * 10**6,
            "input_sizes": [[4096, 1 + i % 7, 1024]],
            "input_dtypes": ["BFloat16"],
            "output_sizes": [[4096, 1 + i % 7, 1024]],
            "output_dtypes": ["BFloat16"],
            "state": "completed" if done else "scheduled",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": START_NS + (i + 1) * 10**6 if done else None,
            "retired": done,
            "timeout_ms": 600_000,
            "is_p2p": False,
        }
        if not as_json:
            entry["frames"] = [*FRAMES[:4], SITES[i % 10], *FRAMES[4:]]
        ring.append(entry)
    dump = {
        "version": "2.10",
        "comm_lib_version": "2.27.5",
        "pg_config": {name: {"desc": desc, "ranks": f"<{desc}>"} for name, desc in groups},
        "entries": ring,
    }
    return json.dumps(dump).encode() if as_json else pickle.dumps(dump, protocol=2)


def spelled(text: str, as_json: bool) -> bytes:
    return text.encode() if as_json else len(text).to_bytes(4, "little") + text.encode()


def write_dumps(folder: Path, ranks: int, entries: int, as_json: bool) -> None:
    templates = [template(entries, as_json, stops_early) for stops_early in (False, True)]
    world = str(list(range(ranks)))
    across = [str(list(range(first, ranks, TENSOR))) for first in range(TENSOR)]
    for rank in range(ranks):
        first = rank - rank % TENSOR
        dump = templates[rank == ranks * 3 // 4]
        for placeholder, text in {
            "TTTTT": str(1 + TENSOR + rank // TENSOR),
            "DDDDD": str(1 + rank % TENSOR),
            "<tensor>": str(list(range(first, first + TENSOR))),
            "<data>": across[rank % TENSOR],
            "<default_pg>": world,
        }.items():
            dump = dump.replace(spelled(placeholder, as_json), spelled(text, as_json))
        (folder / f"trace_{rank}").write_bytes(dump)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lockstep", help="such as bazel-bin/tools/lockstep")
    parser.add_argument("--ranks", type=int, default=16_384)
    parser.add_argument("--entries", type=int, default=2_000)
    parser.add_argument("--json", action="store_true", help="write the dumps as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), arguments.ranks, arguments.entries, arguments.json)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        start = time.perf_counter()
        subprocess.run([arguments.lockstep, "explain", folder, "--html", f"{folder}/page.html"])
        seconds = time.perf_counter() - start
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{size / 2**30:.1f} GiB of dumps in {seconds:.1f} s, with "
        f"{used.ru_utime + used.ru_stime:.1f} s on a core and {used.ru_maxrss / 2**20:.1f} GiB"
    )


if __name__ == "__main__":
    main()
