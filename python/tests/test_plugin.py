"""The pytest plugin, as a user's suite meets it."""

SUITE = """
import os, pytest, torch, torch.distributed as dist

def test_plain():
    assert not torch.cuda.is_available()

@pytest.mark.lockstep(gpus=3)
@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs GPUs")
def test_gated():
    assert torch.cuda.device_count() == 3

@pytest.mark.lockstep(ranks=2)
def test_skipped():
    pytest.skip("not today")

@pytest.mark.lockstep(ranks=2)
def test_one_rank_asserts():
    dist.init_process_group("gloo")
    print("output of", dist.get_rank())
    assert dist.get_rank() == 0
    dist.barrier()

@pytest.mark.lockstep(ranks=2)
def test_hangs():
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        dist.barrier()

@pytest.mark.lockstep
def test_races():
    torch.ones(1, device="cuda").to("cpu", non_blocking=True).sum()

@pytest.mark.lockstep(outcome="deadlock", says="all_reduce")
def test_does_not_hang():
    pass

@pytest.mark.lockstep
def test_dies():
    os.kill(os.getpid(), 9)

@pytest.mark.lockstep(gpu=2)
def test_misspelt():
    pass

@pytest.mark.lockstep(ranks=2)
def test_after_all_that():
    dist.init_process_group("gloo")
    dist.barrier()
"""


def test_the_marker_runs_single_tests_on_gpus_and_says_why_they_fail(pytester):
    pytester.makepyfile(test_suite=SUITE)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=3, skipped=1, failed=6)
    result.stdout.fnmatch_lines(
        [
            "E * assert 1 == 0",
            "output of 1",
            "the outcome is deadlock, not completed",
            "*rank 0  waiting*test_suite.py:26",
            "there is a finding unordered_access",
            "the outcome is completed, not deadlock; the report does not say 'all_reduce'",
            "*killed by SIGKILL*",
            "The marker lockstep is wrong: *'gpu'*",
        ]
    )


def test_the_option_lets_gated_tests_run_and_a_hang_fail_only_its_own(pytester):
    pytester.makepyfile(
        """
import pytest, torch, torch.distributed as dist
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs GPUs")

def work(rank, callers):
    dist.init_process_group("nccl", "tcp://localhost:12355", rank=rank, world_size=2)
    if rank < callers:
        dist.barrier(device_ids=[rank])

@needs_two
@pytest.mark.parametrize("callers", [1, 2])
def test_spawns(callers):
    torch.multiprocessing.start_processes(work, (callers,), nprocs=2, start_method="fork")
"""
    )
    result = pytester.runpytest_subprocess("--lockstep-gpus", "2")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*deadlock: barrier #1 waits for ranks that will never join"])
    assert result.ret == 1
