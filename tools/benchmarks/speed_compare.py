"""Runs each speed measurement on both sides, and prints a table with the ratios and the targets."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BIN = Path("bazel-bin").absolute()
LOCKSTEP = BIN / "tools/lockstep"
RELEASE = os.environ.get("LOCKSTEP_RELEASE")  # The full path of an earlier `lockstep` command.
FLOOR = "tools/benchmarks/floor_benchmark"
PEERS = Path(__file__).absolute().with_name("peers")
# Work, Lockstep, compared with, result, target, whether it is met.
Row = tuple[str, str, str, str, str, bool | None]
MET = {True: "yes", False: "**no**", None: ""}


@dataclass
class Run:
    output: str
    seconds: float
    peak_mib: float

    @property
    def figures(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_mib:.0f} MiB"


def run(command: Sequence[str | Path], **variables: str) -> Run:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{output}{errors.read()}")
        return Run(output, time.perf_counter() - began, usage.ru_maxrss / 1024)


def last_json(result: Run) -> Any:
    return json.loads([line for line in result.output.splitlines() if line.startswith("{")][-1])


def peer(script: str, world: int, **variables: str) -> Run:
    return run([sys.executable, "-B", PEERS / script, str(world)], **variables)


def small_job(ranks: int, steps: int, gpus: bool = False, **more: Any) -> dict[str, Any]:
    nodes, tasks = max(ranks // 8, 1), min(ranks, 8)
    request = f"--nodes={nodes} --ntasks-per-node={tasks}" + f" --gres=gpu:{tasks}" * gpus
    return {
        "cluster": {"nodes": nodes, "gpus_per_node": tasks * gpus},
        "launcher": {"kind": "slurm", "options": request},
        "trainer": {"strategy": "ddp", "max_steps": steps},
        "data": {"train": {"samples": 2 * ranks * min(steps, 20)}},
    } | more


def lockstep(
    command: str, scenario: dict[str, Any], *arguments: str, program: str | Path = LOCKSTEP
) -> Run:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(scenario, file)
        file.flush()
        return run([program, command, file.name, *arguments])


def benchmarks(program: str, pattern: str) -> list[dict[str, float]]:
    """The medians of five interleaved repetitions, in the order of definition."""
    flags = [f"filter={pattern}", "repetitions=5", "enable_random_interleaving", "format=json"]
    output = run([BIN / program, *(f"--benchmark_{flag}" for flag in flags)]).output
    medians = [x for x in json.loads(output)["benchmarks"] if x.get("aggregate_name") == "median"]
    return sorted(medians, key=lambda x: (x["family_index"], x["per_family_instance_index"]))


def amount(value: float, unit: str) -> str:
    return f"{float(f'{value:.3g}'):,g} {unit}"


def faster(work: str, ours: float, name: str, theirs: float, unit: str, least: float | None) -> Row:
    result = f"{theirs / ours:.2f} times as fast"
    target, met = ("", None) if least is None else (f"at least {least}", theirs / ours >= least)
    mine, other = amount(ours, unit), f"{name}, {amount(theirs, unit)}"
    return work, mine, other, result, target, met


def costs(work: str, ours: float, name: str, base: float, unit: str, most: float | None) -> Row:
    result = f"{ours / base:.2f} times"
    target, met = ("", None) if most is None else (f"at most {most}", ours / base <= most)
    mine, other = amount(ours, unit), f"{name}, {amount(base, unit)}"
    return work, mine, other, result, target, met


def floor_of_job(ranks: int) -> Run:
    return run([BIN / FLOOR, f"--benchmark_filter=whole_job/{ranks}/"])


def commands() -> Iterator[Row]:
    def seconds(ranks: int) -> float:
        return statistics.median(lockstep("run", small_job(ranks, 20)).seconds for _ in range(3))

    theirs = peer("lightning_ddp.py", 8).seconds
    yield faster("`lockstep run`, 8 ranks", seconds(8), "Lightning DDP", theirs, "s", 30)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(small_job(8, 20), file)
        file.flush()
        one, many = (run([LOCKSTEP, "run", *[file.name] * count]).seconds for count in (1, 41))
    work = "One more such test in a suite"
    yield faster(work, (many - one) / 40, "Lightning DDP", theirs, "s", 200)
    theirs = last_json(peer("threaded_pg.py", 256))["run_s"]
    name = "PyTorch's threaded group"
    yield faster("`lockstep run`, 256 ranks", seconds(256), name, theirs, "s", 5)
    floor = statistics.median(floor_of_job(256).seconds for _ in range(3))
    yield faster("Its complete floor", floor, name, theirs, "s", None)


def steps() -> Iterator[Row]:
    # The two programs take turns, so that a drift of the machine's speed affects both.
    trainer = "tools/benchmarks/trainer_benchmark"
    rounds = [
        benchmarks(trainer, "bare_step|simulated_step/64") + benchmarks(FLOOR, "step_in_turn/64")
        for _ in range(3)
    ]
    bare, cpu, gpu, floor, complete = (
        statistics.median(x["real_time"] for x in same) for same in zip(*rounds, strict=True)
    )
    many = benchmarks(trainer, "simulated_step/4096")[0]["real_time"]
    yield costs("A rank's step, 64 ranks", cpu, "The floor", floor, "µs", 1.3)
    yield costs("The same on virtual GPUs", gpu, "The floor", floor, "µs", 1.7)
    yield costs("The complete floor", complete, "The floor", floor, "µs", None)
    yield costs("The floor", floor, "A bare step", bare, "µs", None)
    yield costs("A rank's step, 4,096 ranks", many, "64 ranks", cpu, "µs", 1.5)


def scale() -> Iterator[Row]:
    big = lockstep("run", small_job(16384, 3, gpus=True))
    yield "16,384 GPUs, 3 steps", big.figures, "", "", "4 GiB", big.peak_mib < 4096
    if RELEASE:
        old = lockstep("run", small_job(16384, 3, gpus=True), program=RELEASE).seconds
        yield faster("The same", big.seconds, "The last release", old, "s", 2)
    yield "Its complete floor", floor_of_job(16384).figures, "", "", "", None
    stall = {"step": 1, "ranks": [511], "do": "stall", "duration": "1h"}
    stuck = small_job(16384, 3, gpus=True, events=[stall], expect={"outcome": "deadlock"})
    lines = len(lockstep("run", stuck).output.splitlines())
    yield "A deadlock there", f"{lines} lines in all", "", "", "under 30", lines < 30
    short, long = (lockstep("run", small_job(64, count)).peak_mib for count in (100, 1000))
    yield costs("Memory, 1,000 steps of 64 ranks", long, "100 steps", short, "MiB", 1.02)


def overheads() -> Iterator[Row]:
    found = benchmarks("mocks/gpu/overhead_benchmark", "transformer")
    cpu, gpu = (x["real_time"] for x in found)
    yield costs("A transformer layer on a virtual GPU", gpu, "The CPU", cpu, "ms", 1.15)
    (mlp,) = benchmarks("tools/benchmarks/trainer_benchmark", "mlp_step")
    ours, by_hand = mlp["real_time"], mlp["real_time"] / mlp["over_by_hand"]
    yield costs("The Trainer, MLP 784-256-10", ours, "A hand-written loop", by_hand, "µs", 1.05)


def gloo() -> Iterator[Row]:
    for model, work, least in (("small", "the small job", 1.5), ("large", "4M parameters", 1)):
        ours, theirs = [], []
        for _ in range(3):
            ours.append(last_json(run([BIN / "tools/benchmarks/gloo_benchmark", model])))
            theirs.append(last_json(peer("torch_ddp.py", 2, PEER_MODEL=model)))
        mine, other = (statistics.median(x["us_per_step"] for x in xs) for xs in (ours, theirs))
        name = "PyTorch DDP"
        yield faster(f"A real Gloo step, {work}", mine / 1e3, name, other / 1e3, "ms", least)


def sharded() -> Iterator[Row]:
    ours, theirs = [], []
    for _ in range(3):
        ours.append(last_json(run([BIN / "tools/benchmarks/sharded_benchmark"])))
        theirs.append(last_json(peer("torch_fully_shard.py", 2)))
    mine, other = (statistics.median(x["us_per_step"] for x in xs) / 1e3 for xs in (ours, theirs))
    yield faster("A sharded Gloo step, 20M parameters", mine, "`fully_shard`", other, "ms", 1.2)


def pool() -> Iterator[Row]:
    (task,) = benchmarks("tools/benchmarks/trainer_benchmark", "pool_task")
    theirs = last_json(peer("warm_pool.py", 2))["mean_us_per_task"] / 1e3
    yield faster("A pool task", task["real_time"] / 1e3, "A warm Python pool", theirs, "ms", 1.5)


def explore() -> Iterator[Row]:
    job = small_job(4, 8)
    job["trainer"]["checkpoint"] = {"every_n_train_steps": 2}
    ours = lockstep("explore", job, "--seeds", "1000").seconds
    yield "`explore`, 4 ranks of 8 steps", f"{1000 / ours:.0f} seeds a second", "", "", "", None
    if RELEASE:
        old = lockstep("explore", job, "--seeds", "1000", program=RELEASE).seconds
        yield faster("A seed of it", ours, "The last release", old, "ms", 2)
    (seed,) = benchmarks(FLOOR, "restarted_job")
    floor = seed["real_time"] / len(os.sched_getaffinity(0))
    yield "Its complete floor, on all cores", amount(floor, "ms"), "", "", "", None


def llama_job(nodes: int, sizes: Sequence[int], batch_size: int, **mesh: int) -> dict[str, Any]:
    shape = dict(zip(("layers", "width", "heads", "ffn_width"), sizes, strict=True))
    return {
        "cluster": {"nodes": nodes, "gpus_per_node": 8},
        "trainer": {"strategy": {"name": "mesh"} | mesh, "precision": "bf16-mixed"},
        "model": {
            "transformer": shape | {"kv_heads": 8, "vocabulary": 128256},
            "recompute": "selective",
            "optimizer": {"kind": "adamw"},
        },
        "data": {"batch_size": batch_size, "sequence": 8192},
    }


def estimates() -> Iterator[Row]:
    large = llama_job(128, (80, 8192, 64, 28672), 16, tensor=8, pipeline=4, microbatches=16)
    huge = llama_job(16384, (126, 16384, 128, 53248), 32, tensor=8, pipeline=16, microbatches=32)
    small = llama_job(8, (32, 4096, 32, 14336), 8, microbatches=8)
    for work, done, most in (
        ("Llama 3 70B on 1,024 GPUs", lockstep("estimate", large), 10),
        ("405B on 131,072 GPUs", lockstep("estimate", huge), 60),
        ("a search for 8B on 64 GPUs", lockstep("estimate", small, "--search"), 60),
    ):
        yield f"`estimate`, {work}", done.figures, "", "", f"{most} s", done.seconds < most


def main() -> None:
    parts: list[Callable[[], Iterator[Row]]]
    parts = [commands, steps, scale, overheads, gloo, sharded, pool, explore, estimates]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(part.__name__ for part in parts))
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - {part.__name__ for part in parts}:
        parser.error(f"there is no part {unknown.pop()}")
    print("| Work | Lockstep | Compared with | Result | Target | Met |\n" + "|---" * 6 + "|")
    for part in parts:
        for *cells, met in part() if part.__name__ in chosen or not chosen else ():
            print("|", " | ".join([*cells, MET[met]]), "|", flush=True)


if __name__ == "__main__":
    main()
