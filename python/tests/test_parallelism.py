"""PyTorch's ways of training in parallel end with the weights of one process on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STEPS = 3


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Tanh())


def batch(step):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(step))


def train(model, part=0, parts=1, device="cuda"):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step in range(STEPS):
        inputs = batch(step).chunk(parts)[part].to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sin()).backward()
        optimizer.step()
    return model


def expect_as_in_one_process(parameters, layers=slice(None)):
    wanted = train(make_model(), device="cpu")[layers].parameters()
    for parameter, expected in zip(parameters, wanted, strict=True):
        whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        assert whole.is_cuda
        torch.testing.assert_close(whole.cpu(), expected)


@pytest.mark.lockstep(gpus=4, ranks=4)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"find_unused_parameters": True},
        {"static_graph": True},
        {"gradient_as_bucket_view": True},
    ],
)
def test_ddp(rank, options):
    model = DistributedDataParallel(make_model().cuda(), device_ids=[rank], **options)
    expect_as_in_one_process(train(model, rank, 4, device="cuda").parameters())


@pytest.mark.lockstep(gpus=2, ranks=2)
def test_ddp_with_a_hook_that_chains_futures(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = DistributedDataParallel(make_model().cuda())
    model.register_comm_hook(None, allreduce_hook)
    expect_as_in_one_process(train(model, rank, 2).parameters())


@pytest.mark.lockstep(gpus=2, ranks=2)
def test_the_first_fsdp(rank):
    model = train(FullyShardedDataParallel(make_model(), device_id=rank), rank, 2)
    with FullyShardedDataParallel.summon_full_params(model):
        expect_as_in_one_process(model.parameters())


@pytest.mark.lockstep(gpus=2, ranks=2)
@pytest.mark.parametrize("in_background", [False, True])
def test_fully_shard_through_a_distributed_checkpoint(rank, tmp_path, in_background):
    def sharded():
        model = make_model()
        for part in (model[0], model[2], model):
            fully_shard(part)
        return model

    state = train(sharded(), rank, 2).state_dict()
    if in_background:
        beside = dist.new_group(backend="gloo")
        saving = checkpoint.async_save(state, checkpoint_id=tmp_path, process_group=beside)
        train(sharded(), rank, 2)
        saving.result()
    else:
        checkpoint.save(state, checkpoint_id=tmp_path)
    resumed = sharded()
    checkpoint.load(resumed.state_dict(), checkpoint_id=tmp_path)
    expect_as_in_one_process(resumed.parameters())


@pytest.mark.lockstep(gpus=4, ranks=4)
@pytest.mark.parametrize("binds_device", [False, True])
def test_tensor_parallelism_inside_fully_shard(binds_device):
    import os

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device if binds_device else None)
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
    model = make_model().cuda()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    expect_as_in_one_process(train(model, mesh["data"].get_local_rank(), 2).parameters())


@pytest.mark.lockstep(gpus=2, ranks=2)
def test_a_pipeline(rank):
    layers = slice(2 * rank, 2 * rank + 2)
    part = copy.deepcopy(make_model()[layers]).cuda()
    stage = PipelineStage(part, rank, 2, torch.device("cuda", rank))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.5, momentum=0.9)
    for step in range(STEPS):
        inputs = batch(step).cuda()
        optimizer.zero_grad()
        schedule.step(inputs) if rank == 0 else schedule.step(target=inputs.sin())
        optimizer.step()
    expect_as_in_one_process(part.parameters(), layers)


@pytest.mark.lockstep(gpus=2, ranks=2)
def test_the_trainer_of_transformers(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    tokens = torch.randint(8, (4, 6))
    wanted = copy.deepcopy(model)
    wanted(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.SGD(wanted.parameters(), lr=0.1).step()

    plain_step = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
    arguments = TrainingArguments(tmp_path, per_device_train_batch_size=2, **plain_step)
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    Trainer(model=model, args=arguments, train_dataset=rows).train()
    assert model.device.type == "cuda"
    torch.testing.assert_close(model.cpu().state_dict(), wanted.state_dict())
