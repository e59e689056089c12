"""Records the dumps in this folder, from real PyTorch jobs over Gloo on loopback.

Run it with the Python of `tools/environment tools/benchmarks/peers.yml`.
"""

import argparse
import multiprocessing
import os
import pickletools
import shutil
import struct
import sys
import tempfile
from multiprocessing.synchronize import Barrier
from pathlib import Path

sys.dont_write_bytecode = True

import jobs  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

HERE = Path(__file__).resolve().parent
RANKS = 4
JOBS = [
    jobs.healthy,
    jobs.missing_collective,
    jobs.shape_mismatch,
    jobs.dtype_mismatch,
    jobs.dead_rank,
    jobs.subgroups,
    jobs.wrapped_ring,
    jobs.late_rank,
]


def with_neutral_paths(dump: bytes) -> bytes:
    """Changes the folders in the stack frames, and leaves every other byte as PyTorch wrote it."""
    for opcode, text, start in reversed(list(pickletools.genops(dump))):
        if opcode.name == "BINUNICODE" and isinstance(text, str) and start is not None:
            new = text.replace(sys.prefix, "/opt/conda").replace(str(HERE), "/job").encode()
            end = start + 5 + len(text.encode())
            dump = dump[: start + 1] + struct.pack("<I", len(new)) + new + dump[end:]
    return dump


def run_rank(name: str, rank: int, store: str, folder: Path, all_dumped: Barrier) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["TORCH_FR_BUFFER_SIZE"] = "8" if name == "wrapped_ring" else "2000"
    dist.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=RANKS, timeout=jobs.TIMEOUT
    )
    try:
        getattr(jobs, name)(rank)
    except RuntimeError as error:
        print(f"{name}, rank {rank}: {error}")
    c10d = torch._C._distributed_c10d
    (folder / f"trace_{rank}").write_bytes(with_neutral_paths(c10d._dump_fr_trace()))
    if name == "missing_collective":
        as_json = folder.with_name(name + "_json")
        as_json.mkdir(exist_ok=True)
        (as_json / f"trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
    all_dumped.wait(60)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, default=HERE)
    arguments = parser.parse_args()
    context = multiprocessing.get_context("fork")
    for job in JOBS:
        folder = arguments.into / job.__name__
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        all_dumped = context.Barrier(RANKS - (job is jobs.dead_rank))
        with tempfile.TemporaryDirectory() as scratch:
            ranks = [
                context.Process(
                    target=run_rank,
                    args=(job.__name__, rank, f"{scratch}/store", folder, all_dumped),
                )
                for rank in range(RANKS)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()


if __name__ == "__main__":
    main()
