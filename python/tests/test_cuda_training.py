"""Ways of training that need more than the CPU's kernels end with the CPU's results."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.cuda import comm
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def train(model, optimizer, inputs):
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return [each.detach().cpu() for each in model.parameters()]


@pytest.mark.lockstep
@pytest.mark.parametrize("option", ["fused", "foreach", "capturable"])
def test_optimizers(option):
    cpu, gpu, inputs = make_model(), make_model().cuda(), torch.randn(6, 4)
    assert_close(
        train(gpu, torch.optim.AdamW(gpu.parameters(), 0.1, **{option: True}), inputs.cuda()),
        train(cpu, torch.optim.AdamW(cpu.parameters(), 0.1), inputs),
    )


@pytest.mark.lockstep
@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_a_step_that_overflows(fused):
    layer = nn.Linear(1, 1, bias=False, device="cuda")
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.25, fused=fused)
    scaler = torch.amp.GradScaler(init_scale=65536)  # Just past the largest float16.
    history = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = layer(torch.ones(1, 1, device="cuda")).float()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((layer.weight.item(), scaler.get_scale()))
    assert history == [(1, 32768), (0.75, 32768)]


@pytest.mark.lockstep(gpus=3)
@pytest.mark.parametrize("device", ["cpu", "pinned", "cuda"])
def test_data_parallel(device):
    cpu, gpu, inputs = make_model(), nn.DataParallel(make_model().cuda()), torch.randn(8, 4)
    seen = set()
    gpu.module.register_forward_pre_hook(lambda _, x: seen.add((x[0].get_device(), len(x[0]))))
    moved = inputs.pin_memory() if device == "pinned" else inputs.to(device)
    assert_close(
        train(gpu, torch.optim.SGD(gpu.parameters(), 0.5), moved),
        train(cpu, torch.optim.SGD(cpu.parameters(), 0.5), inputs),
    )
    assert seen == {(0, 3), (1, 3), (2, 2)}


@pytest.mark.lockstep(gpus=2)
def test_copies_between_gpus():
    whole = torch.arange(6.0).view(2, 3)
    parts = comm.scatter(whole, [1, 0], [1, 2], dim=1)
    assert [(each.get_device(), each.size(1)) for each in parts] == [(1, 1), (0, 2)]
    assert_close(comm.gather(parts, 1, "cpu"), whole)
    comm.scatter(2 * whole, dim=1, out=parts)
    assert_close(comm.gather(parts, 1, out=torch.empty(2, 3)), 2 * whole)
    copies = comm.broadcast(whole, [0, 1])
    assert_close(comm.reduce_add(copies, 1), 2 * whole.to(1))
    assert_close(comm.broadcast(-whole, out=copies)[1], -whole.to(1))
    with pytest.raises(RuntimeError, match="shape"):
        comm.broadcast(whole[0], out=copies)


@pytest.mark.lockstep(gpus=2)
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9}), ("SparseAdam", {}), ("Adagrad", {})],
)
def test_sparse_gradients(layer, name, options):
    torch.manual_seed(0)
    cpu, rows = layer(6, 3, sparse=True), torch.tensor([[1, 4], [4, 2]])
    gpu, make = copy.deepcopy(cpu).to(1), getattr(torch.optim, name)
    assert_close(
        train(gpu, make(gpu.parameters(), 0.1, **options), rows.to(1)),
        train(cpu, make(cpu.parameters(), 0.1, **options), rows),
    )
    assert gpu.weight.grad.is_sparse and gpu.weight.grad.get_device() == 1


@pytest.mark.lockstep(gpus=2)
def test_sparse_arithmetic_is_the_cpus():
    steps = [
        lambda x, dense: x + x,
        lambda x, dense: x.add_(dense.relu().to_sparse()),
        lambda x, dense: x.mul_(0.5),
        lambda x, dense: x.coalesce(),
        lambda x, dense: x.t(),
        lambda x, dense: x.clone().neg_(),
        lambda x, dense: (dense + x).to_sparse(),
        lambda x, dense: (x @ dense).tanh().to_sparse(),
        lambda x, dense: dense.sparse_mask(x.coalesce()),
        lambda x, dense: torch.zeros_like(x).add_(x),
        lambda x, dense: x.cpu().to(dense.device),
        lambda x, dense: (x._values().mul_(2), x)[1],
    ]
    torch.manual_seed(0)
    cpu = torch.randn(4, 4).relu().to_sparse()
    gpu = cpu.to(1)
    for step in random.Random(0).choices(steps, k=200):
        dense = torch.randn(4, 4)
        cpu, gpu = step(cpu, dense), step(gpu, dense.to(1))
        assert_close(gpu.to_dense(), cpu.to_dense().to(1))
    del gpu
    assert torch.cuda.memory_allocated(1) == 0 and not torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.lockstep(gpus=2, ranks=2)
@pytest.mark.parametrize(
    ("shape", "affine"), [((5, 3), True), ((5, 3, 2, 4), True), ((5, 3, 2), False)]
)
def test_sync_batch_norm_is_batch_norm_of_the_whole_batch(rank, shape, affine):
    torch.manual_seed(0)
    inputs, slopes = (3 * torch.randn(shape) + 1).requires_grad_(), torch.randn(shape)
    cpu = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(3, affine=affine)
    for each in cpu.parameters():
        nn.init.normal_(each)
    gpu = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(cpu)).cuda()
    own = slice(0, 2) if rank == 0 else slice(2, 5)
    part = inputs[own].detach().cuda().requires_grad_()
    expected, output = cpu(inputs), gpu(part)
    expected.backward(slopes)
    output.backward(slopes[own].cuda())
    assert_close([output, part.grad], [expected[own], inputs.grad[own]], check_device=False)
    assert_close(gpu.state_dict(), cpu.state_dict(), check_device=False)
    for parameter, whole in zip(gpu.parameters(), cpu.parameters(), strict=True):
        dist.all_reduce(parameter.grad)
        assert_close(parameter.grad.cpu(), whole.grad)


@pytest.mark.lockstep
def test_a_transformer_evaluates_a_padded_batch():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    inputs, padding = torch.randn(1, 3, 8), torch.tensor([[False, False, True]])
    with torch.no_grad():
        expected = model(inputs[:, :2])
        output = model.cuda()(inputs.cuda(), src_key_padding_mask=padding.cuda())
    assert_close(output[:, :2].cpu(), expected)


@pytest.mark.lockstep(ranks=1)
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, FullyShardedDataParallel])
def test_training_goes_on_beside_a_wrapper_whose_job_has_ended(rank, wrap):
    wrapper = wrap(make_model().cuda())
    dist.destroy_process_group()
    cpu, gpu, inputs = make_model(), make_model().cuda(), torch.randn(6, 4)
    assert_close(
        train(gpu, torch.optim.SGD(gpu.parameters(), 0.1), inputs.cuda()),
        train(cpu, torch.optim.SGD(cpu.parameters(), 0.1), inputs),
    )
    del wrapper


@pytest.mark.lockstep(gpus=2, ranks=2)
def test_fsdp_with_gradients_dropped_between_forward_and_backward(rank):
    cpu, inputs = make_model(), torch.randn(6, 4)
    layers = nn.Sequential(FullyShardedDataParallel(make_model().cuda(), use_orig_params=True))
    gpu = FullyShardedDataParallel(layers, use_orig_params=True)
    optimizer = torch.optim.SGD(gpu.parameters(), 0.1)
    for _ in range(3):
        loss = gpu(inputs.cuda()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    train(cpu, torch.optim.SGD(cpu.parameters(), 0.1), inputs)
    assert_close(gpu(inputs.cuda()).cpu(), cpu(inputs))
