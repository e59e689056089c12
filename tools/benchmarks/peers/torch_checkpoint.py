"""torch.distributed.checkpoint.save of what checkpoint_benchmark saves.

Usage: torch_checkpoint.py FOLDER
"""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measuring import report, use_loopback
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

RANKS, WIDTH, LAYERS = 4, 2048, 24


def run_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    state = {
        f"{layer}.{name}.{kind}": DTensor.from_local(torch.rand(shape), mesh, [Shard(0)])
        for layer in range(LAYERS)
        for name, shape in (("weight", (WIDTH // RANKS, WIDTH)), ("bias", (WIDTH // RANKS,)))
        for kind in ("value", "exp_avg", "exp_avg_sq")
    }
    dcp.save({"warm_up": torch.ones(1)}, checkpoint_id=f"{folder}/warm_up")
    dist.barrier()
    began = time.perf_counter()
    dcp.save(state, checkpoint_id=folder)
    seconds = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if rank == 0:
        report(held_s=seconds.item())
    dist.destroy_process_group()


def main(folder: str) -> None:
    use_loopback()
    if "PEER_RANK" in os.environ:
        run_rank(int(os.environ["PEER_RANK"]), folder)
        return
    command = [sys.executable, *sys.argv]
    children = [
        subprocess.Popen(command, env=os.environ | {"PEER_RANK": str(r)}) for r in range(1, RANKS)
    ]
    run_rank(0, folder)
    for child in children:
        child.wait()


if __name__ == "__main__":
    main(sys.argv[1])
