"""The worker of marked_tests.py: forks the ranks of each test that it is asked for."""

import ctypes
import itertools
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import pytest
import torch  # noqa: F401  It loads the simulator, which the modules below need.
from _pytest.runner import runtestprotocol

from lockstep.internal import forks, launchers, marked_tests, native, process


class _Failures:
    """Tells the simulator of a failure at once, before a fixture's teardown can hang on it."""

    def __init__(self, order: Path, rank: int) -> None:
        self._order, self._rank = order, rank

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo:
            with self._order.open("a") as order:
                print(self._rank, file=order)
            process.fail(call.excinfo.value)
        return report


def _run_rank(item: pytest.Item, folder: Path, rank: int) -> None:
    config: Any = item.config
    sys.argv[1:] = [str(config.rootpath / item.nodeid)]
    config.pluginmanager.register(_Failures(folder / "failures", rank))
    if capture := config.pluginmanager.getplugin("capturemanager"):  # Each rank has its own.
        capture.stop_global_capturing()
        capture.start_global_capturing()
        capture.suspend_global_capture()

    # But all have the same tmp_path, as those of a job have one file system.
    numbers = itertools.count()

    def make_folder(basename: str, numbered: bool = True) -> Path:
        path = folder / "tmp" / (f"{basename}{next(numbers)}" if numbered else basename)
        path.mkdir(parents=True, exist_ok=True)
        return path

    if factory := getattr(config, "_tmp_path_factory", None):
        factory.mktemp = make_folder
    store = config.hook.pytest_report_to_serializable
    reports = runtestprotocol(item, log=False)
    stored = [store(config=config, report=each) for each in reports]
    (folder / f"{rank}.part").write_bytes(pickle.dumps(stored))
    (folder / f"{rank}.part").rename(folder / str(rank))
    sys.exit(int(any(each.failed for each in reports)))


def _watch(ranks: list[forks.Fork], failures: Path) -> None:
    """As a launcher does, ends the others once a rank has failed. The first to fail is spared until
    it has written its reports."""
    launchers.say_watching(True)
    while None in (statuses := [each.poll() for each in ranks]):
        first = failures.read_text().split()[:1]
        if any(statuses) and not (first and statuses[int(first[0])] is None):
            for each, status in zip(ranks, statuses, strict=True):
                if status is None:
                    os.kill(each.pid, signal.SIGKILL)
                    each.wait()
        time.sleep(0.005)
    launchers.say_watching(False)


def _variables(marker: marked_tests.Marker, rank: int) -> dict[str, str]:
    gpus = ",".join(map(str, range(marker.gpus)))
    variables = {**os.environ, "LOCKSTEP_GPUS": gpus, marked_tests.INSIDE: str(rank)}
    if marker.ranks is None:
        return variables
    return variables | {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(marker.ranks)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none",
    }


def _describe_end(status: int) -> str:
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def _run(item: pytest.Item, marker: marked_tests.Marker) -> marked_tests.Ran:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        failures = folder / "failures"
        failures.touch()
        ranks = range(marker.ranks or 1)

        def start(rank: int) -> forks.Fork:
            return forks.Fork(lambda: _run_rank(item, folder, rank), _variables(marker, rank))

        started = [start(rank) for rank in ranks]
        _watch(started, failures)
        silent = [
            started[rank].returncode or 0 for rank in ranks if not (folder / str(rank)).exists()
        ]
        json, text = ctypes.c_char_p(), ctypes.c_char_p()
        native.call("take_report", ctypes.byref(json), ctypes.byref(text))
        # The rank that failed first comes first, since the others may only have lost it.
        order = dict.fromkeys([*failures.read_text().split(), *map(str, ranks)])
        files = [folder / rank for rank in order if (folder / rank).exists()]
        return marked_tests.Ran(
            [pickle.loads(each.read_bytes()) for each in files],
            (json.value or b"").decode(),
            (text.value or b"").decode(errors="replace"),
            _describe_end(silent[0]) if silent else "",
        )


def serve(session: pytest.Session, descriptor: str) -> NoReturn:
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    items = {item.nodeid: item for item in session.items}
    while True:
        try:
            name, marker = connection.recv()
        except EOFError:
            os._exit(0)  # Reports and caches are the parent's to write.
        missing = (
            f"{name} was not collected on virtual GPUs. Run it with --lockstep-gpus to see why."
        )
        connection.send(_run(items[name], marker) if name in items else missing)
