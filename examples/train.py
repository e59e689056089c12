"""An ordinary PyTorch program for GPUs, which knows nothing of Lockstep.

lockstep simulate --gpus 8 -- torchrun --nproc-per-node 8 examples/train.py [--hang]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(20):
    inputs = torch.randn(16, 8, device="cuda")
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0 or "--hang" not in sys.argv:
    dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f} on {loss.device}")
dist.destroy_process_group()
