"""Times a Lightning test under the pytest plugin, and weighs a large job under `simulate`.

tools/with_python python tools/benchmarks/python_speed.py [--program FILE]
"""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

TEST = """
import lightning, pytest
from lightning.pytorch.demos.boring_classes import BoringModel

{marker}
@pytest.mark.parametrize("turn", range({tests}))
def test_fit(turn):
    lightning.Trainer(accelerator="{accelerator}", devices=8, strategy="{strategy}", max_steps=4,
                      logger=False, enable_checkpointing=False).fit(BoringModel())
"""


def time_suite(**choices: object) -> tuple[float, float]:
    """The seconds that all of pytest took, and those of its last test."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_fit.py").write_text(TEST.format(**choices))
        start = time.monotonic()
        subprocess.run(
            ["pytest", "--junitxml=out.xml"], cwd=folder, check=True, capture_output=True
        )
        whole = time.monotonic() - start
        last = list(ElementTree.parse(Path(folder, "out.xml")).iter("testcase"))[-1]
        return whole, float(last.attrib["time"])


def bytes_in(folder: str) -> int:
    """Of the processes that work in it, with each shared page counted once."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if str((process / "cwd").readlink()) == folder:
                total += 1024 * int(
                    (process / "smaps_rollup").read_text().split("Pss:")[1].split()[0]
                )
    return total


def weigh(program: Path, ranks: int) -> tuple[float, int]:
    """The seconds that it took, and the most bytes that it held."""
    command = [
        "lockstep",
        "simulate",
        f"--gpus={ranks}",
        "--",
        "torchrun",
        f"--nproc-per-node={ranks}",
        str(program.resolve()),
    ]
    start, peak = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder) as job:
        while job.poll() is None:
            peak = max(peak, bytes_in(folder))
            time.sleep(1)
    if job.returncode != 0:
        raise subprocess.CalledProcessError(job.returncode, command)
    return time.monotonic() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--program", type=Path, default=Path(__file__).parents[2] / "examples/train.py"
    )
    program = parser.parse_args().program

    marker = "@pytest.mark.lockstep(gpus=8, ranks=8)"
    plain, _ = time_suite(marker="", accelerator="cpu", strategy="ddp_spawn", tests=1)
    simulated, _ = time_suite(marker=marker, accelerator="gpu", strategy="ddp", tests=1)
    _, further = time_suite(marker=marker, accelerator="gpu", strategy="ddp", tests=2)
    print(f"One test on Gloo: {plain:.1f} s")
    print(f"Under the plugin: {simulated:.1f} s, {plain / simulated:.1f} times as fast")
    print(f"Each further one: {further:.1f} s", flush=True)
    seconds, peak = weigh(program, 64)
    print(f"64 ranks: {seconds:.0f} s, {peak / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
