#!/usr/bin/env python3
"""Proves Lockstep on a real GPU, with CMake and a CUDA LibTorch, and without a network.

It builds, compares virtual and real GPUs, times the Trainer, runs the gated tests, and writes one
report. It exits with 0 if all passed, 1 if anything failed or all was skipped, and 3 if it must be
run again to go on.
"""

import argparse
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from proof import commands, gated_tests, kit, measurements, report
from proof.progress import Check, OutOfTime, Progress
from proof.results import Result, count

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "build/gpu-kit"
SOURCES = ["examples", "framework", "job_files", "mocks", "scenarios", "testing", "tools"]
CORES = len(os.sched_getaffinity(0))


def digest_of_sources() -> str:
    digest = hashlib.sha256((ROOT / "CMakeLists.txt").read_bytes())
    for path in sorted(path for name in SOURCES for path in (ROOT / name).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(os.fsencode(path.relative_to(ROOT)) + path.read_bytes())
    return digest.hexdigest()[:12]


def build(folder: Path, seconds: float) -> list[Result]:
    prefixes = [os.environ.get("CMAKE_PREFIX_PATH", ""), str(KIT)]
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        prefixes.append(str(Path(torch.origin).parent))
    variables = {
        "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
        # No kernel is compiled, but LibTorch's CMake files would look for a GPU to compile for.
        "TORCH_CUDA_ARCH_LIST": "9.0",
        **({"CMAKE_GENERATOR": "Ninja"} if shutil.which("ninja") else {}),
        **os.environ,
        "CMAKE_PREFIX_PATH": os.pathsep.join(filter(None, prefixes)),
    }
    deadline = time.monotonic() + seconds
    configure = ["-S", str(ROOT), "-B", str(folder), "-DLOCKSTEP_TESTS=gpu", "-DLOCKSTEP_COMMAND=0"]
    # Past the first error, so that one call shows them all.
    keep_going = ["--", "-k0"] if variables.get("CMAKE_GENERATOR") == "Ninja" else []
    for options in (configure, ["--build", str(folder), *keep_going]):
        ending = commands.run(["cmake", *options], deadline - time.monotonic(), variables)
        (folder / "build.log").write_text(ending.output)
        if ending.status != 0:
            errors = [line for line in ending.output.splitlines() if "error" in line.lower()]
            return [Result("CMake", "failure", "\n".join([ending.describe(), *errors[:20]]))]
    return [Result("CMake", "passed", used_gpu=False)]


def measuring(name: str, measure: Check) -> dict[str, Check]:
    def check(seconds: float) -> list[Result]:
        try:
            return measure(seconds)
        except measurements.ProgramFailed as error:
            return [Result(name, "failure", str(error))]

    return {name: check}


def prove(progress: Progress, folder: Path, pattern: str, jobs: int) -> None:
    progress.run("Build", {"CMake": partial(build, folder)}, limit=float("inf"))
    if progress.results("Build")[0].verdict != "passed":
        return
    tests = folder / "tests"

    def lines_of(name: str, seconds: float) -> list[measurements.Line]:
        return measurements.lines_of(tests / "tools/proof" / name, seconds)

    def compare(seconds: float) -> list[Result]:
        deadline = time.monotonic() + seconds
        virtual = lines_of("observe", seconds)
        return measurements.compare(virtual, lines_of("observe_real", deadline - time.monotonic()))

    def time_steps(seconds: float) -> list[Result]:
        return list(map(measurements.judge_timing, lines_of("timing", seconds)))

    def test(program: Path, name: str) -> Callable[[float], list[Result]]:
        return lambda seconds: [gated_tests.run_test(program, name, seconds, tests)]

    progress.run("Virtual and real GPUs", measuring("observe", compare), limit=120)
    progress.run("The Trainer's speed", measuring("timing", time_steps), limit=120)
    # Where the machine has too few GPUs for a test, its ranks share one.
    os.environ.setdefault("LOCKSTEP_SHARE_GPU", "8")
    checks = {
        name: test(program, name)
        for program in map(Path, (folder / "gated_programs.txt").read_text().splitlines())
        for name in gated_tests.list_tests(program, pattern, tests)
    }
    if not checks:
        checks[pattern] = lambda _: [Result(pattern, "failure", "No test matches this filter.")]
    progress.run("Gated tests", checks, limit=180, jobs=jobs)


def describe_gpus() -> str:
    if not shutil.which("nvidia-smi"):
        return "nvidia-smi is not installed"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return commands.run(query, 20).output


def describe_libtorch(folder: Path) -> str:
    cache = folder / "CMakeCache.txt"
    lines = cache.read_text().splitlines() if cache.exists() else []
    return next((line.partition("=")[2] for line in lines if line.startswith("Torch_DIR:")), "")


def read_arguments() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--pack", action="store_true", help="only copy the libraries that it needs to build/gpu-kit"
    )
    add("--folder", type=Path, default=ROOT / "build/gpu-proof", help="for the build and results")
    add("--report", type=Path, metavar="FILE", help="by default report.md in that folder")
    add("--minutes", type=positive, default=9, help="of this call; by default %(default)s")
    add("--total-minutes", type=positive, default=27, help="of all calls; by default %(default)s")
    add("--filter", default="Gpu/*", help="GoogleTest's; by default %(default)s")
    add("--jobs", type=positive, default=max(CORES // 4, 1), help="tests that run at once")
    return parser.parse_args()


def main() -> int:
    arguments = read_arguments()
    if arguments.pack:
        environment = subprocess.check_output(ROOT / "tools/environment", text=True).strip()
        print(f"{KIT} holds {kit.pack(Path(environment), KIT) / 2**20:.1f} MiB.")
        return 0

    commands.end_with_this_process()
    folder = arguments.folder.absolute()
    page = arguments.report or folder / "report.md"
    for each in (folder, page.parent):
        each.mkdir(parents=True, exist_ok=True)
    sources = digest_of_sources()
    progress = Progress(
        folder / "progress.json",
        f"{sources} {arguments.filter}",
        60 * arguments.minutes,
        60 * arguments.total_minutes,
    )
    try:
        prove(progress, folder, arguments.filter, arguments.jobs)
        progress.finished = True
    except OutOfTime:
        pass
    progress.save()

    parts = {part: progress.results(part) for part in progress.parts}
    results = [each for part in parts.values() for each in part]
    status, headline = report.verdict(results, progress.finished)
    facts = {
        "GPUs": describe_gpus(),
        "LibTorch": describe_libtorch(folder),
        "Sources": f"{sources}, with the tests {arguments.filter}",
        "Time": f"{progress.seconds() / 60:.1f} minutes on {CORES} cores",
    }
    page.write_text(report.write(headline, facts, parts), encoding="utf-8")
    print(f"{count(results)}\n{headline} The report is {page}")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as failure:
        print(f"gpu_proof.py: {failure}", file=sys.stderr)
        sys.exit(2)
