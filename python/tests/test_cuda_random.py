"""Generators draw what the CPU draws, and have the offsets that DTensor needs."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint


def draw(generator=None):
    return torch.randn(5, device="cuda", generator=generator).tolist()


@pytest.mark.lockstep(gpus=2)
def test_a_seed_holds_before_and_after_the_first_use():
    for seed in (3, 4):
        torch.manual_seed(seed)
        expected = [torch.randn(5).tolist() for _ in range(2)]
        for index in (0, 1):
            with torch.cuda.device(index):
                assert [draw(), draw()] == expected and torch.cuda.initial_seed() == seed


@pytest.mark.lockstep
def test_a_state_in_the_cpus_format_loads():
    cpu = torch.Generator().manual_seed(5)
    torch.randn(3, generator=cpu)
    torch.cuda.set_rng_state(cpu.get_state())
    assert draw() == torch.randn(5, generator=cpu).tolist()


@pytest.mark.lockstep
def test_a_state_in_cudas_format_loads():
    torch.cuda.set_rng_state(torch.tensor([7, 40]).view(torch.uint8))
    assert (torch.cuda.initial_seed(), torch.cuda.default_generators[0].get_offset()) == (7, 40)
    with pytest.raises(RuntimeError, match="multiple of 4"):
        torch.cuda.default_generators[0].set_offset(41)
    with pytest.raises(RuntimeError, match="size"):
        torch.cuda.set_rng_state(torch.ones(17, dtype=torch.uint8))


@pytest.mark.lockstep
def test_states_and_offsets_bring_back_the_same_numbers():
    chance = random.Random(0)
    generator, other = torch.Generator("cuda"), torch.Generator("cuda")
    seen = {}
    for _ in range(300):
        if chance.random() < 0.3:
            generator.manual_seed(chance.randrange(3))
        if chance.random() < 0.2:
            generator.set_offset(4 * chance.randrange(4))
        place = (
            (generator.initial_seed(), generator.get_offset()) if chance.random() < 0.5 else None
        )
        state = generator.get_state()
        numbers = draw(generator)
        assert state.shape == torch.get_rng_state().shape
        assert draw(other.set_state(state)) == numbers
        if place:
            assert draw(other.manual_seed(place[0]).set_offset(place[1])) == numbers
            assert seen.setdefault(numbers[0], place) == place
    assert len(seen) > 12


@pytest.mark.lockstep
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(reentrant):
    ones = torch.ones(64, device="cuda", requires_grad=True)
    output = checkpoint(torch.nn.functional.dropout, ones, use_reentrant=reentrant)
    output.sum().backward()
    assert torch.equal(ones.grad, output) and set(output.tolist()) == {0, 2}


@pytest.mark.lockstep(gpus=4, ranks=4)
def test_shards_draw_differently_and_replicas_alike(rank):
    mesh = init_device_mesh("cuda", (2, 2))
    layout = {"device_mesh": mesh, "placements": [dtensor.Replicate(), dtensor.Shard(0)]}
    torch.manual_seed(0)
    torch.rand(3, device="cuda")
    drawn = [dtensor.randn(128, **layout) for _ in range(2)]
    drawn += [torch.nn.functional.dropout(dtensor.ones(128, **layout)) for _ in range(2)]
    everyones = [None] * 4
    dist.all_gather_object(everyones, [tuple(each.to_local().tolist()) for each in drawn])
    assert everyones[:2] == everyones[2:]
    assert len({*everyones[0], *everyones[1]}) == 8
