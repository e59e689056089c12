"""Each kind of fault gets its verdict with the user's line, and the cured program none."""

import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def place(label):
    """Of the line of this file that ends in that comment."""
    lines = Path(__file__).read_text().splitlines()
    (at,) = (at for at, line in enumerate(lines) if line.endswith(f"  # {label}"))
    return f"test_verdicts.py:{at + 1}"


def two_ranks(**expected):
    return pytest.mark.lockstep(gpus=2, ranks=2, **expected)


def faulty_and_cured(**expected):
    cases = [
        pytest.param(False, marks=two_ranks(**expected)),
        pytest.param(True, marks=two_ranks()),
    ]
    return pytest.mark.parametrize("cured", cases, ids=["faulty", "cured"])


def gpu(*sizes):
    return torch.ones(sizes, device="cuda")


def train(model, forward, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        forward(step, torch.randn(4, 4, device="cuda")).square().mean().backward()  # backward
        optimizer.step()  # step


@faulty_and_cured(outcome="deadlock", says=["all_gather", place("gather"), "rank 1  finished"])
def test_a_gather_on_the_main_rank_only(rank, cured):
    if cured or rank == 0:
        dist.all_gather_object([None, None], rank)  # gather
    dist.destroy_process_group()


@faulty_and_cured(outcome="crashed", says=[f"ranks 0-1: {place('host')}", "device type cpu"])
def test_a_host_tensor_given_to_nccl(rank, cured):
    dist.broadcast(gpu(1) if cured else torch.ones(1), src=0)  # host


@faulty_and_cured(outcome="collective_mismatch", says=["dtype", "float16[2]", place("dtype")])
def test_ranks_that_disagree_in_a_gloo_group_beside_nccl(rank, cured):
    beside = dist.new_group(backend="gloo")
    dtype = torch.float32 if cured or rank == 0 else torch.float16
    dist.all_reduce(torch.ones(2, dtype=dtype), group=beside)  # dtype


@faulty_and_cured(outcome="deadlock", says=["orders that cross", place("exchange")])
def test_an_exchange_that_is_not_grouped(rank, cured):
    incoming = gpu(2)
    calls = [(dist.irecv, incoming), (dist.isend, gpu(2) * rank)]
    if cured:
        works = dist.batch_isend_irecv([dist.P2POp(*each, 1 - rank) for each in calls])
    else:
        works = [call(tensor, 1 - rank) for call, tensor in calls]  # exchange
    for work in works:
        work.wait()
    assert incoming.tolist() == [1 - rank] * 2


@faulty_and_cured(outcome="collective_mismatch", says=["all_gather", place("branch")])
def test_a_sharded_layer_that_one_rank_skips(rank, cured):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.optional, self.last = nn.Linear(4, 4), nn.Linear(4, 1)

        def forward(self, x, skips):
            return self.last(x if skips else self.optional(x))  # branch

    model = Branching().cuda()
    for part in (model.optional, model.last, model):
        fully_shard(part)
    train(model, lambda step, x: model(x, not cured and (rank, step) == (1, 1)))


@faulty_and_cured(outcome="diverged", says=["head.module.weight", place("own step")])
def test_a_wrapped_layer_that_is_called_past_its_wrapper(rank, cured):
    trunk, head = (DistributedDataParallel(nn.Linear(4, 4).cuda()) for _ in range(2))
    optimizer = torch.optim.SGD([*trunk.parameters(), *head.parameters()], lr=0.1)
    for _ in range(2):
        (head if cured else head.module)(trunk(torch.randn(4, device="cuda"))).sum().backward()
        optimizer.step()  # own step


@faulty_and_cured(outcome="diverged", says=["After that, crashed", "Expected to have finished"])
def test_a_trainable_layer_that_is_never_called(rank, cured):
    used = nn.Linear(4, 1)
    used.unused = nn.Linear(4, 4).requires_grad_(not cured)
    model = DistributedDataParallel(used.cuda())
    train(model, lambda step, x: model(x))


@faulty_and_cured(outcome="diverged", says=["bias differs", place("step")])
def test_a_gradient_that_a_loop_of_its_own_does_not_average(rank, cured):
    torch.manual_seed(0)
    model = nn.Linear(4, 2).cuda()
    torch.manual_seed(rank)
    for parameter in model.parameters() if cured else [model.weight]:
        parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
    train(model, lambda step, x: model(x))


@faulty_and_cured(findings="foreign_gpu", says=["rank 1 created a context on GPU 0", place("load")])
def test_weights_that_return_to_the_gpu_that_saved_them(rank, cured, tmp_path):
    if rank == 0:
        torch.save(gpu(2), tmp_path / "weights.pt")
    dist.barrier()
    torch.load(tmp_path / "weights.pt", map_location="cpu" if cured else None)  # load


@faulty_and_cured(findings="unordered_access", says=[place("started"), place("halved")])
def test_a_sum_that_is_used_before_its_wait(rank, cured):
    total = gpu(2)
    work = dist.all_reduce(total, async_op=True)  # started
    if cured:
        work.wait()
    total /= 2  # halved
    work.wait()


@faulty_and_cured(findings="unordered_access", says=[place("copied"), place("listed")])
def test_a_copy_to_the_host_that_is_read_at_once(rank, cured):
    arriving = gpu(2).to("cpu", non_blocking=True)  # copied
    if cured:
        torch.cuda.synchronize()
    assert arriving.tolist() == [1, 1]  # listed


@faulty_and_cured(findings="unordered_access", says=[place("filled"), place("summed")])
def test_two_streams_with_no_event(rank, cured):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        made = torch.full((2,), 3.0, device="cuda")  # filled
    if cured:
        torch.cuda.current_stream().wait_stream(side)
    assert made.sum().item() == 6  # summed


@faulty_and_cured(findings="pending_at_exit", says=place("forgotten"))
def test_a_call_that_is_never_waited_for(rank, cured):
    work = dist.all_reduce(gpu(2), async_op=True)  # forgotten
    if cured:
        work.wait()


@faulty_and_cured(outcome="deadlock", says=place("in a thread"))
def test_a_thread_with_a_group_of_its_own_beside_the_main_one(rank, cured):
    beside = dist.new_group(backend="gloo")

    def save():
        time.sleep(0.3 * rank)
        dist.barrier(beside)  # in a thread

    thread = threading.Thread(target=save)
    if cured or rank == 0:
        thread.start()
    if rank == 0:  # So its main thread waits for its own, and that for the other rank's.
        thread.join()
    dist.barrier()
    if cured:
        thread.join()


@two_ranks()
def test_replicas_that_the_program_averages_itself_have_not_diverged(rank):
    torch.manual_seed(0)
    model = nn.Linear(4, 2).cuda()
    torch.manual_seed(rank)
    train(model, lambda step, x: model(x))
    for parameter in model.parameters():
        dist.all_reduce(parameter.data, dist.ReduceOp.AVG)


@two_ranks()
def test_ranks_that_join_after_uneven_steps_have_not_diverged(rank):
    model = DistributedDataParallel(nn.Linear(4, 2).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            train(model, lambda step, x: model(x), steps=2 + rank, optimizer=optimizer)


@two_ranks()
def test_an_optimizer_that_shares_out_its_parameters_has_not_diverged(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(nn.Linear(4, 2).cuda())
    sharing = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train(model, lambda step, x: model(x), optimizer=sharing)
