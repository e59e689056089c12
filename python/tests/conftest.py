"""Run these with `tools/with_python pytest python/tests`."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]


@dataclasses.dataclass
class Run:
    status: int
    output: str
    errors: str
    report: dict

    @property
    def verdict(self):
        """The outcome and the codes of the findings."""
        return self.report["outcome"], [each["code"] for each in self.report["findings"]]


@dataclasses.dataclass
class Folder:
    path: Path
    temporary: Path

    def write(self, name, text):
        """Returns the place of its line that ends in `# here`, if it has one."""
        lines = textwrap.dedent(text).strip().splitlines()
        (self.path / name).write_text("\n".join(lines) + "\n")
        marked = [at + 1 for at, line in enumerate(lines) if line.endswith("# here")]
        return f"{name}:{marked[0]}" if marked else None

    def start(self, line):
        return subprocess.Popen(
            ["lockstep", "simulate", "--report", "report.json", *line.split()],
            cwd=self.path,
            env=os.environ | {"TMPDIR": str(self.temporary)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # As at a terminal.
        )

    def simulate(self, line):
        with self.start(line) as process:
            try:
                output, errors = process.communicate(timeout=120)
            finally:
                process.terminate()
        report = self.path / "report.json"
        found = json.loads(report.read_text())[0] if report.exists() else {}
        return Run(process.returncode, output, errors, found)

    def processes(self):
        """Those that work in it."""
        found = []
        for link in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                found += [link.name] if (link / "cwd").readlink() == self.path else []
        return found


@pytest.fixture
def folder(tmp_path):
    """A place to run `lockstep simulate` in. Nothing may be left behind."""
    with tempfile.TemporaryDirectory() as temporary:
        place = Folder(tmp_path.resolve(), Path(temporary))
        yield place
        assert place.processes() == []
        assert os.listdir(temporary) == []


@pytest.fixture
def rank():
    """For a test with `ranks`: joins NCCL on the rank's own GPU."""
    import torch

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    return torch.distributed.get_rank()
