"""The job of sharded_benchmark.cc under PyTorch's fully_shard. Usage: torch_fully_shard.py WORLD"""

import multiprocessing
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from measuring import report, use_loopback
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

VOCABULARY, WIDTH, FFN_WIDTH, LAYERS, HEADS, LENGTH = 2048, 512, 1280, 6, 8, 64
WARM_UP_STEPS, STEPS = 3, 10


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (linear(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.up = linear(WIDTH, FFN_WIDTH), linear(WIDTH, FFN_WIDTH)
        self.down = linear(FFN_WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            left, right = heads.chunk(2, -1)
            return heads * cos + torch.cat([-right, left], -1) * sin

        h = self.first_norm(x)
        q, k, v = (
            f(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(WIDTH), linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor) -> Tensor:
        frequencies = 10000 ** -(torch.arange(0, WIDTH // HEADS, 2) / (WIDTH // HEADS))
        angles = torch.outer(torch.arange(LENGTH), frequencies).repeat(1, 2)
        cos, sin, x = angles.cos(), angles.sin(), self.embedding(ids)
        for block in self.blocks:
            x = block(x, cos, sin)
        logits = self.head(self.norm(x))[:, :-1]
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def run_rank(rank: int, world: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=world, timeout=timedelta(seconds=90))
    mesh, model = init_device_mesh("cpu", (world,)), Llama()
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    began = 0.0
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        optimizer.zero_grad()
        model(torch.randint(VOCABULARY, (2, LENGTH))).backward()
        optimizer.step()
    if rank == 0:
        report(us_per_step=round((time.perf_counter() - began) / STEPS * 1e6))
    dist.barrier()
    dist.destroy_process_group()


def main(world: int) -> None:
    use_loopback()
    context = multiprocessing.get_context("fork")
    forks = [context.Process(target=run_rank, args=(rank, world)) for rank in range(1, world)]
    for fork in forks:
        fork.start()
    run_rank(0, world)
    for fork in forks:
        fork.join()


if __name__ == "__main__":
    main(int(sys.argv[1]))
