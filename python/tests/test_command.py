"""`lockstep simulate` on whole programs, under each way of starting ranks."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

JOIN = """
    import os, sys, time, torch, torch.distributed as dist
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
"""

SUM = f"""{JOIN}
    total = torch.tensor(rank + 1, device="cuda")
    dist.all_reduce(total)
    if rank == 0:
        print(total.item(), total.device, dist.get_backend())
"""

TRAIN = f"""{JOIN}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        model(torch.ones(2, device="cuda")).backward()  # here
        optimizer.step()
"""

TWO_RANKS = "cluster: {gpus_per_node: 2}\nlauncher: {kind: torchrun, options: --nproc-per-node 2}\n"


@pytest.mark.parametrize("ranks", [2, 12])  # New interpreters, and forks.
def test_torchrun_trains_on_cuda_and_nccl_and_the_program_keeps_its_output(folder, ranks):
    folder.write("train.py", SUM)
    run = folder.simulate(f"--gpus {ranks} -- torchrun --nproc-per-node {ranks} train.py")
    assert (run.status, run.verdict) == (0, ("completed", []))
    assert run.output == f"{ranks * (ranks + 1) // 2} cuda:0 nccl\n"
    assert [each["gpus_touched"] for each in run.report["ranks"]] == [[n] for n in range(ranks)]


def test_a_hang_ends_with_its_line_a_page_and_the_same_report_each_time(folder):
    place = folder.write(
        "train.py",
        f"""{JOIN}
    print("before")
    if rank != 1:
        dist.all_reduce(torch.ones(3, device="cuda"))  # here
    """,
    )
    line = "--gpus 3 --html page.html -- torchrun --nproc-per-node 3 train.py"
    run = folder.simulate(line)
    assert (run.status, run.verdict) == (1, ("deadlock", []))
    assert run.output == "before\n" * 3
    assert run.report["message"].splitlines()[:3] == [
        "deadlock: all_reduce #1 waits for ranks that will never join",
        f"  ranks 0, 2  waiting   float32[3] on cuda:0, 2  {place}",
        "  rank 1      finished",
    ]
    assert run.errors.endswith(run.report["message"] + "\n")
    assert place in (folder.path / "page.html").read_text()
    assert folder.simulate(line).report == run.report


def test_the_manuals_example_hangs_as_the_manual_shows(folder):
    root = Path(__file__).parents[2]
    shutil.copy(root / "examples/train.py", folder.path)
    run = folder.simulate("--gpus 4 -- torchrun --nproc-per-node 4 train.py --hang")
    assert run.verdict == ("deadlock", [])
    assert run.report["message"] in (root / "docs/python.md").read_text()


def test_a_rank_that_is_slow_to_start_or_to_arrive_is_no_hang(folder):
    folder.write(
        "train.py",
        """
    import os, time
    late = os.environ["RANK"] == "1"
    time.sleep(5 * late)
    import datetime, torch.distributed as dist
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=1))
    time.sleep(2 * late)
    dist.barrier()
    """,
    )
    folder.write("job.yaml", TWO_RANKS)
    assert folder.simulate("job.yaml -- python train.py").verdict == ("completed", [])


def test_a_crash_under_spawn_has_the_workers_traceback(folder):
    place = folder.write(
        "train.py",
        """
    import torch, torch.distributed as dist
    def work(rank):
        dist.init_process_group("nccl", "tcp://localhost:12355", rank=rank, world_size=2)
        try:
            dist.all_reduce(torch.ones(1, device=rank) * (1 / (1 - rank)))  # here
        finally:
            dist.destroy_process_group()
    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, nprocs=2)
    """,
    )
    run = folder.simulate("--gpus 2 -- python train.py")
    assert run.verdict == ("crashed", [])
    message = run.report["message"]
    assert message.startswith(f"crashed: rank 1: {place}: ZeroDivisionError: division by zero\n")
    assert "line 5, in work" in message
    assert message.endswith(f"rank 0  waiting  in all_reduce #1: float32[1] on cuda:0  {place}")


def test_a_rank_that_never_joins_is_missed_at_once(folder):
    folder.write("train.py", f"\n    import os\n    if os.environ['RANK'] == '1': exit(){JOIN}")
    run = folder.simulate("--gpus 2 -- torchrun --nproc-per-node 2 train.py")
    assert run.verdict == ("misconfigured", [])
    assert "missing  rank 1" in run.report["message"]


@pytest.mark.parametrize(
    ("imported", "said"),
    [("torch", "rank 1: It exited with status 3."), ("os", "missing  rank 1")],
)
def test_a_rank_that_gives_up_before_it_joins_is_the_cause(folder, imported, said):
    gives_up = (
        f"import os, time, {imported}\n    if os.environ['RANK'] == '1': time.sleep(4); exit(3)"
    )
    folder.write("train.py", f"\n    {gives_up}{JOIN}")
    run = folder.simulate("--gpus 2 -- torchrun --nproc-per-node 2 train.py")
    assert run.verdict == ("crashed", [])
    assert said in run.report["message"]


def test_a_failure_that_a_script_passes_over_is_still_told(folder):
    folder.write("evaluate.py", "import torch\nraise ValueError('no weights')")
    folder.write("job.sh", "python evaluate.py\necho done")
    run = folder.simulate("-- sh job.sh")
    assert (run.status, run.verdict) == (0, ("completed", ["process_failed"]))
    assert "evaluate.py:2: ValueError: no weights" in run.errors


def test_forked_ranks_draw_apart_and_keep_what_they_wrote(folder):
    folder.write(
        "train.py",
        """
    import os, numpy
    log = open(os.environ["RANK"] + ".log", "w")
    def draw():
        log.write(str(numpy.random.rand()))
    draw()
    """,
    )
    assert folder.simulate("-- torchrun --nproc-per-node 9 train.py").status == 0
    assert len({float(each.read_text()) for each in folder.path.glob("*.log")}) == 9


def test_ranks_on_one_gpu_compete_for_its_memory(folder):
    place = folder.write(
        "train.py",
        f"""{JOIN}
    for turn in range(2):
        if turn == rank:
            held = torch.empty(600 << 20, dtype=torch.uint8, device="cuda:0")  # here
        dist.barrier()
    """,
    )
    folder.write("job.yaml", TWO_RANKS)
    run = folder.simulate("job.yaml --gpu-memory 1GiB -- python train.py")
    assert run.report["outcome"] == "out_of_memory"
    assert f"rank 1: {place}" in run.report["message"]
    assert "other processes hold 600.00 MiB" in run.report["message"]


def test_torchrun_on_two_nodes_meets_at_a_made_up_name(folder):
    folder.write("train.py", SUM + "    print(__import__('socket').gethostname())")
    run = folder.simulate(
        "--nodes 2 --gpus 1 -- torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0:29400 "
        "train.py"
    )
    assert run.verdict == ("completed", [])
    assert sorted(run.output.splitlines()) == ["3 cuda:0 nccl", "node0", "node1"]


LIGHTNING = """
    import sys, lightning, torch
    from lightning.pytorch.demos.boring_classes import BoringModel
    devices, nodes = map(int, sys.argv[1:])
    trainer = lightning.Trainer(accelerator="gpu", devices=devices, num_nodes=nodes, strategy="ddp",
                                max_steps=2, logger=False, enable_progress_bar=False)
    trainer.fit(BoringModel())
"""


def test_lightning_starts_its_own_ranks(folder):
    folder.write("train.py", LIGHTNING)
    run = folder.simulate("--gpus 2 -- python train.py 2 1")
    assert run.verdict == ("completed", [])
    assert [(each["device"], each["steps"]) for each in run.report["ranks"]] == [
        ("cuda:0", 2),
        ("cuda:1", 2),
    ]


def test_lightning_finds_its_ranks_in_slurms_variables(folder):
    folder.write("train.py", LIGHTNING)
    folder.write(
        "job.yaml",
        """
    cluster: {nodes: "gpu-[01-02]", gpus_per_node: 1}
    launcher: {kind: slurm, options: --nodes=2 --ntasks-per-node=1 --gres=gpu:1}
    expect: {world_size: 2, main_address: gpu-01, ranks: {1: {host: gpu-02}}}
    """,
    )
    run = folder.simulate("job.yaml -- python train.py 1 2")
    assert (run.status, run.report["unmet"], run.verdict) == (0, [], ("completed", []))


def test_accelerate_launch_with_data_loader_workers(folder):
    folder.write(
        "train.py",
        """
    import accelerate, torch
    job = accelerate.Accelerator()
    loader = torch.utils.data.DataLoader(torch.arange(8), 2, num_workers=1, pin_memory=True)
    seen = torch.cat([job.gather_for_metrics(batch) for batch in job.prepare(loader)])
    job.print(seen.tolist(), seen.device)
    job.end_training()
    """,
    )
    folder.temporary = folder.path / ("long" * 20)  # Too long for the path of a worker's socket.
    folder.temporary.mkdir()
    run = folder.simulate("--gpus 2 -- accelerate launch --multi_gpu --num_processes 2 train.py")
    assert run.verdict == ("completed", [])
    assert run.output.endswith("[0, 1, 2, 3, 4, 5, 6, 7] cuda:0\n")


def test_a_scenarios_kill_is_the_cause_and_strikes_in_one_attempt_only(folder):
    place = folder.write("train.py", TRAIN)
    folder.write(
        "job.yaml", "cluster: {gpus_per_node: 2}\nevents: [{step: 2, ranks: [1], do: kill}]"
    )
    launch = "job.yaml -- torchrun --standalone --nproc-per-node 2"
    killed = folder.simulate(f"{launch} train.py").report["message"]
    assert killed.startswith(
        "crashed: rank 1, step 2: It was killed by SIGKILL.\n  rank 0  waiting"
    )
    assert killed.endswith(place)
    again = folder.simulate(f"{launch} --max-restarts 1 train.py")
    assert (again.verdict, again.report["restarts"]) == (("completed", []), 1)


def test_an_hours_stall_times_out_at_once_and_an_event_that_never_fires_fails(folder):
    folder.write("train.py", TRAIN)
    events = "events: [{step: 1, ranks: [0], do: stall, duration: 1h}, {step: 9, do: kill}]"
    folder.write("job.yaml", f"{TWO_RANKS}{events}\nexpect: {{outcome: deadlock}}")
    run = folder.simulate("job.yaml -- python train.py")
    assert (run.status, run.verdict) == (1, ("deadlock", ["event_never_fired"]))
    assert "timed out\n  rank 0  stalled  for 3600 s" in run.report["message"]


def test_a_segfault_is_named(folder):
    folder.write(
        "train.py", f"{JOIN}\n    if rank == 1: os.kill(os.getpid(), 11)\n    dist.barrier()"
    )
    folder.write("job.yaml", TWO_RANKS)
    run = folder.simulate("job.yaml -- python train.py")
    assert run.report["message"].startswith("crashed: rank 1: It was killed by SIGSEGV.")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_nothing_is_left_after_a_signal(folder, number):
    folder.write("train.py", f"{JOIN}\n    print('ready')\n    time.sleep(600)")
    with folder.start("--gpus 2 -- torchrun --nproc-per-node 2 train.py") as process:
        assert process.stdout.readline() == "ready\n"
        assert len(folder.processes()) >= 4
        process.send_signal(number)
        assert process.wait(60) == -number


def test_a_command_that_is_no_job_is_judged_by_its_status(folder):
    assert folder.simulate("-- true").verdict == ("completed", ["nothing_simulated"])
    failed = folder.simulate("-- false")
    assert (failed.status, failed.errors) == (1, "crashed: the command exited with status 1.\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--gpus 2", "A COMMAND after --"),
        ("-- no-such-program", "Cannot start no-such-program"),
        ("--gpu-memory lots -- true", 'is "lots"'),
        ("--html job.yaml -- true", "a file of their own"),
        ("job.yaml -- true", "job.yaml:1: nan_loss needs the scenario's own Trainer"),
    ],
)
def test_bad_usage_is_refused_by_name(folder, line, cause):
    folder.write("job.yaml", "events: [{do: nan_loss}]")
    run = folder.simulate(line)
    assert run.status == 2
    assert cause in run.errors


def test_another_pytorch_gets_one_message(folder):
    folder.write("train.py", "import torch")
    run = folder.simulate(
        "-- env LOCKSTEP_TORCH_VERSION=1.0.0 torchrun --nproc-per-node 2 train.py"
    )
    assert run.errors.count("built for the CPU build of PyTorch 1.0.0") == 1
    assert "Traceback" not in run.errors


def test_the_package_does_nothing_in_a_process_that_is_not_simulated():
    probe = "import sys, torch; print(torch.cuda.is_available(), 'lockstep' in sys.modules)"
    plain = {name: value for name, value in os.environ.items() if name != "LOCKSTEP_SUPERVISOR"}
    assert subprocess.check_output([sys.executable, "-c", probe], env=plain) == b"False False\n"
