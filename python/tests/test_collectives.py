"""The corners of torch.distributed that programs use, none of which is to raise a false alarm."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable

pytestmark = pytest.mark.lockstep(gpus=4, ranks=4)


def own(rank, size=1):
    return torch.full((size,), rank + 1.0, device="cuda")


@pytest.mark.parametrize("backend", [None, "gloo", "cpu:gloo,cuda:nccl"])
def test_each_backend_takes_tensors_on_the_gpu(backend, tmp_path):
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=4)
    total = own(rank)
    dist.all_reduce(total)
    gathered = [None] * 4
    dist.all_gather_object(gathered, {"rank": rank})
    assert (total.item(), gathered[3]) == (10, {"rank": 3})
    dist.barrier()


def test_a_job_can_follow_another(rank):
    for backend in ("gloo", "nccl"):
        dist.destroy_process_group()
        dist.init_process_group(backend)
        total = own(rank)
        dist.all_reduce(total)
        assert total.item() == 10


def test_subgroups(rank):
    pair, _ = dist.new_subgroups(2)
    total = own(rank)
    dist.all_reduce(total, group=pair)
    assert total.item() == (3 if rank < 2 else 7)
    if rank > 0:
        rest = dist.new_group([1, 2, 3], use_local_synchronization=True)
        dist.broadcast(total, src=1, group=rest)
        assert total.item() == 3
    dist.monitored_barrier(dist.new_group(backend="gloo"))


def test_rooted_and_transposing_calls(rank):
    piece = own(0)
    dist.scatter(piece, [own(2 * each) for each in range(4)] if rank == 1 else None, src=1)
    dist.reduce(piece, dst=2)
    assert piece.item() == (16 if rank == 2 else 2 * rank + 1)
    received = own(0, 4)
    dist.all_to_all_single(received, own(rank, 4))
    assert received.tolist() == [1, 2, 3, 4]
    dist.all_reduce(received, dist._make_nccl_premul_sum(0.5))
    assert received.tolist() == [2, 4, 6, 8]


def test_a_call_on_what_the_one_before_has_yet_to_write(rank):
    total, gathered = own(rank), own(0, 4)
    works = [dist.all_reduce(total, async_op=True) for _ in range(2)]
    works.append(dist.all_gather_into_tensor(gathered, total, async_op=True))
    works[-1].wait()
    assert gathered.tolist() == [40] * 4


def test_coalesced_calls_and_a_ring(rank):
    first, second, arriving = own(rank), own(2 * rank), own(0)
    with dist._coalescing_manager(async_ops=True) as calls:
        dist.all_reduce(first)
        dist.all_reduce(second)
    calls.wait()
    ring = [
        dist.P2POp(dist.isend, own(rank), (rank + 1) % 4),
        dist.P2POp(dist.irecv, arriving, (rank - 1) % 4),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert (first.item(), second.item(), arriving.item()) == (10, 16, (rank - 1) % 4 + 1)


def test_functional_and_differentiable_collectives(rank):
    assert (functional.all_reduce(own(rank), "avg", dist.group.WORLD) * 2).item() == 5
    features = own(rank).requires_grad_()
    (torch.cat(differentiable.all_gather(features)) * (rank + 1)).sum().backward()
    assert features.grad.item() == 10


def test_collectives_under_inference_mode_and_polling(rank):
    with torch.inference_mode():
        total = own(rank)
        work = dist.all_reduce(total, async_op=True)
    while not work.is_completed():
        pass
    assert total.item() == 10
