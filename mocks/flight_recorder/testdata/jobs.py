"""Small PyTorch jobs that go wrong in one way each. record.py runs them on four ranks."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=3)


def train(steps: int, group: dist.ProcessGroup | None = None) -> None:
    for _ in range(steps):
        dist.all_reduce(torch.ones(8), group=group)


def pairs() -> dist.ProcessGroup:
    groups = [dist.new_group(ranks, timeout=TIMEOUT) for ranks in ([0, 1], [2, 3])]
    return groups[dist.get_rank() // 2]


def healthy(rank: int) -> None:
    pair = pairs()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    model(torch.ones(3, 4)).sum().backward()
    train(1 + rank // 2, pair)
    share = torch.ones(2)
    parts = [torch.ones(2) for _ in range(4)]
    dist.gather(share, parts if rank == 1 else None, dst=1)
    dist.scatter(share, parts if rank == 2 else None, src=2)
    dist.all_gather(parts, share)
    dist.reduce_scatter(share, parts)
    dist.reduce(share, dst=3)
    dist.all_to_all_single(torch.ones(10), torch.ones(4 * rank + 4), [1, 2, 3, 4], [rank + 1] * 4)
    dist.all_reduce(torch.ones(1) if rank == 0 else torch.tensor(1.0))
    dist.all_gather_object([None] * 4, "x" * rank)
    if rank == 0:
        dist.send(share, 1)
    if rank == 1:
        dist.recv(share, 0)
    dist.barrier()


def missing_collective(rank: int) -> None:
    train(3)
    if rank != 2:
        dist.all_reduce(torch.ones(1))


def shape_mismatch(rank: int) -> None:
    train(2)
    # Gloo aborts a rank that is sent too much, before it can dump. One sent too little goes on.
    dist.broadcast(torch.ones(6 if rank == 3 else 4, 5), src=0)


def dtype_mismatch(rank: int) -> None:
    train(2)
    dist.all_reduce(torch.ones(8, dtype=torch.int32 if rank == 1 else torch.float32))
    train(2)


def dead_rank(rank: int) -> None:
    train(3)
    if rank == 3:
        os._exit(1)
    train(1)


def subgroups(rank: int) -> None:
    pair = pairs()
    train(2, pair)
    dist.barrier()
    if rank == 3:
        return
    train(1, pair)
    dist.barrier()


def wrapped_ring(rank: int) -> None:
    pair = pairs()
    for _ in range(20):
        train(1 + 2 * (rank // 2), pair)
        train(1)
    if rank != 1:
        dist.barrier()


def late_rank(rank: int) -> None:
    train(3)
    if rank == 1:
        time.sleep(2 * TIMEOUT.total_seconds())
    train(1)
