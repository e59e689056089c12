"""Runs tests on virtual GPUs.

@pytest.mark.lockstep(gpus=4, ranks=4)   # One test, on each of four ranks.
pytest --lockstep-gpus 2                 # A whole suite, in a process that sees two GPUs.
"""

import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from lockstep.internal import marked_tests
from lockstep.internal.command import find_command

_worker = pytest.StashKey[marked_tests.Worker]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("lockstep").addoption(
        "--lockstep-gpus", type=int, metavar="N", help="let the whole suite see N virtual GPUs"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """GPUs must be there before anything imports torch, so the suite starts again under them."""
    gpus = early_config.known_args_namespace.lockstep_gpus
    if gpus is None or "LOCKSTEP_SUPERVISOR" in os.environ:
        return
    if capture := early_config.pluginmanager.getplugin("capturemanager"):
        capture.suspend_global_capture(in_=True)
    simulate = [find_command(), "simulate", "--keep-going", f"--gpus={gpus}", "--"]
    arguments = early_config.invocation_params.args
    os.execv(simulate[0], [*simulate, sys.executable, "-m", "pytest", *arguments])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if (
        marked_tests.ADDRESS in os.environ
    ):  # A worker leaves sharing out and debugging to its parent.
        vars(config.option).update(numprocesses=0, dist="no", usepdb=False, basetemp=None)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "lockstep(gpus=1, ranks=None, outcome='completed', findings=(), says=()): run the test "
        "on so many virtual GPUs, once or on each of `ranks` processes",
    )


def _worker_of(session: pytest.Session) -> marked_tests.Worker:
    return session.config.stash.setdefault(_worker, marked_tests.Worker(session))


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> None:
    """Lets the worker import the suite while this process does."""
    is_elsewhere = marked_tests.ADDRESS in os.environ or marked_tests.INSIDE in os.environ
    if is_elsewhere or parent.config.option.collectonly:
        return
    if b"mark.lockstep" in module_path.read_bytes():
        _worker_of(parent.session).start()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    if marked_tests.ADDRESS in os.environ:
        from lockstep.internal.marked_ranks import serve

        serve(session, os.environ.pop(marked_tests.ADDRESS))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    # A test that starts its own program again, as Lightning's DDP does, is on its GPUs already.
    if not item.get_closest_marker("lockstep") or marked_tests.INSIDE in os.environ:
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in _worker_of(item.session).run(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)  # What earlier tests have set up here.
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_unconfigure(config: pytest.Config) -> None:
    if _worker in config.stash:
        config.stash[_worker].stop()
