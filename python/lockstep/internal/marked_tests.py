"""Has a test with the marker run elsewhere, since pytest's own process has no virtual GPUs.

One worker under `lockstep simulate` collects the suite again, and forks the ranks of each test.
"""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

import pytest

from lockstep.internal.command import find_command

ADDRESS = "LOCKSTEP_TEST_WORKER"  # The descriptor by which a worker reaches its parent.
INSIDE = "LOCKSTEP_TEST_RANK"  # Set in the ranks of a test.

_MOST_GPUS = 64
_MOST_RANKS = 256


@dataclasses.dataclass
class Marker:
    gpus: int = 1
    ranks: int | None = None
    outcome: str = "completed"
    findings: Sequence[str] = ()
    says: Sequence[str] = ()

    @staticmethod
    def of(item: pytest.Item) -> "Marker":
        """Raises TypeError or ValueError."""
        mark: Any = item.get_closest_marker("lockstep")
        marker = Marker(*mark.args, **mark.kwargs)
        if not 0 <= marker.gpus <= _MOST_GPUS:
            raise ValueError(f"gpus is {marker.gpus}, but must be from 0 to {_MOST_GPUS}")
        if marker.ranks is not None and not 1 <= marker.ranks <= _MOST_RANKS:
            raise ValueError(f"ranks is {marker.ranks}, but must be from 1 to {_MOST_RANKS}")
        marker.findings, marker.says = (
            [each] if isinstance(each, str) else each for each in (marker.findings, marker.says)
        )
        return marker


@dataclasses.dataclass
class Ran:
    """What a worker sends back."""

    reports: list[list[Any]]  # pytest's, for each rank that lived to give them.
    json: str
    text: str
    death: str  # How a rank ended that gave none, if one did.


def _report(item: pytest.Item, when: Any, failure: str | None = None) -> pytest.TestReport:
    outcome: Any = "failed" if failure else "passed"
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, when)


def _with_call(item: pytest.Item, failure: str | None) -> list[pytest.TestReport]:
    return [_report(item, "setup"), _report(item, "call", failure), _report(item, "teardown")]


def _judge(item: pytest.Item, marker: Marker, ran: Ran) -> list[pytest.TestReport]:
    """pytest's own reports where they tell the story, and otherwise the simulator's."""
    restore = item.config.hook.pytest_report_from_serializable
    ranks = [[restore(config=item.config, data=each) for each in rank] for rank in ran.reports]
    verdict = json.loads(ran.json)[0]
    outcome, found = verdict["outcome"], {each["code"] for each in verdict["findings"]}
    failed = [rank for rank in ranks if any(each.failed for each in rank)]
    is_skipped = bool(ranks) and not failed and any(each.skipped for each in ranks[0])
    if is_skipped and outcome == "completed":
        return ranks[0]
    if failed and outcome in ("completed", "crashed") and marker.outcome != "crashed":
        for report in failed[0]:
            report.sections.append(("lockstep", ran.text if outcome == "crashed" else ""))
        return failed[0]
    if ran.death and outcome == "completed":
        return _with_call(item, f"The test's process {ran.death}.")
    unmet = [f"there is no finding {code}" for code in marker.findings if code not in found]
    found -= {*marker.findings, "nothing_simulated"}
    unmet += [f"there is a finding {code}" for code in sorted(found)]
    unmet += [f"the report does not say {text!r}" for text in marker.says if text not in ran.text]
    if outcome != marker.outcome:
        unmet.insert(0, f"the outcome is {outcome}, not {marker.outcome}")
    if not unmet and outcome == "completed" and ranks:
        return ranks[0]
    return _with_call(item, f"{'; '.join(unmet)}\n{ran.text}" if unmet else None)


class Worker:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process is not None:
            return
        invocation = self._session.config.invocation_params
        simulate = [find_command(), "simulate", "--keep-going", f"--gpus={_MOST_GPUS}", "--"]
        own, theirs = socket.socketpair()
        self._connection = Connection(own.detach())
        self._log: IO[str] = tempfile.TemporaryFile("w+", errors="replace")
        with theirs:
            self._process = subprocess.Popen(
                [*simulate, sys.executable, "-m", "pytest", *invocation.args],
                cwd=invocation.dir,
                env=os.environ | {ADDRESS: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=None if self._session.config.option.capture == "no" else self._log,
                stderr=subprocess.STDOUT,
            )

    def run(self, item: pytest.Item) -> list[pytest.TestReport]:
        try:
            marker = Marker.of(item)
        except (TypeError, ValueError) as error:
            return _with_call(item, f"The marker lockstep is wrong: {error}.")
        start = time.monotonic()
        self.start()
        try:
            self._connection.send((item.nodeid, marker))
            ran = self._connection.recv()
        except (EOFError, OSError):
            return _with_call(item, f"The test's worker has ended:\n{self.stop()}")
        except BaseException:  # Such as a timeout. The test is still running.
            self.stop()
            raise
        reports = _with_call(item, ran) if isinstance(ran, str) else _judge(item, marker, ran)
        reports[len(reports) // 2].duration = time.monotonic() - start
        return reports

    def stop(self) -> str:
        """Returns what it has printed."""
        if self._process is None:
            return ""
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.terminate()
        self._process.wait()
        self._process = None
        with self._log:
            self._log.seek(0)
            return self._log.read()
