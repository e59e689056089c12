"""Runs a command within a time limit, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

running: set[subprocess.Popen[bytes]] = set()


@dataclass
class Ending:
    status: int | None  # None if it ran out of time.
    output: str
    seconds: float

    def describe(self) -> str:
        if self.status is None:
            return f"{self.output}It was ended after {self.seconds:.0f} s."
        return f"{self.output}It exited with status {self.status}."


def signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def run(
    command: Sequence[str | Path],
    seconds: float,
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Ending:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            env={**os.environ, **(variables or {})},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        running.add(process)
        status = None
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            # Ninja ends its compilers, which have groups of their own, only if it is asked.
            signal_group(process, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            signal_group(process, signal.SIGKILL)
            process.wait()
            running.discard(process)
        log.seek(0)
        return Ending(status, log.read(), time.monotonic() - start)


def end_with_this_process() -> None:
    """From now on, an interrupt reaches the commands too."""

    def end(number: int, _frame: FrameType | None) -> None:
        for process in list(running):
            signal_group(process, signal.SIGTERM)
        os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, end)
