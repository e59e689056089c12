"""torchrun and multiprocessing.spawn: when they start no more ranks, and how they start many."""

import ctypes
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from lockstep.internal import forks, imports, native

# A new interpreter with PyTorch takes a few hundred MiB. Forks share that, but also the seed of
# hash(), and the variables that PyTorch reads as it is imported.
_MOST_NEW_INTERPRETERS = 8


def say_watching(watching: bool) -> None:
    """While it only watches its ranks, a rendezvous that lacks one will never be complete."""
    native.call("watch", ctypes.c_bool(watching))


def watch_spawn() -> None:
    @imports.wraps(sys.modules["torch.multiprocessing.spawn"].ProcessContext, "join")
    def join(usual: Callable[..., bool], self: Any, *arguments: Any, **options: Any) -> bool:
        if native.holds("is_bad_fork"):
            return usual(self, *arguments, **options)
        say_watching(True)
        try:
            return usual(self, *arguments, **options)
        finally:
            say_watching(False)


def _run_worker(handler: Any, arguments: tuple[str, ...]) -> None:
    os.setsid()
    for stream, file in ((sys.stdout, handler._stdout), (sys.stderr, handler._stderr)):
        if file:
            os.dup2(file.fileno(), stream.fileno())
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = list(arguments[1:]), os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = list(arguments), os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


def watch_torchrun() -> None:
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    agent = sys.modules["torch.distributed.elastic.agent.server.local_elastic_agent"]

    @imports.wraps(agent.LocalElasticAgent, "_start_workers")
    def start(usual: Callable[..., Any], self: Any, group: Any) -> Any:
        started = usual(self, group)
        say_watching(True)
        return started

    @imports.wraps(agent.LocalElasticAgent, "_stop_workers")
    def stop(usual: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
        say_watching(False)
        usual(self, *arguments, **options)

    @imports.wraps(SubprocessHandler, "_popen")
    def launch(
        usual: Callable[..., Any], self: Any, command: tuple[str, ...], variables: dict[str, str]
    ) -> Any:
        is_python = command[:2] == (sys.executable, "-u")
        if is_python and int(variables.get("WORLD_SIZE", 1)) > _MOST_NEW_INTERPRETERS:
            return forks.Fork(lambda: _run_worker(self, command[2:]), variables)
        # The same in each run, and different on each rank, as the order of a set of names may be.
        seed = {"PYTHONHASHSEED": str(1 + int(variables.get("RANK", 0)))}
        return usual(self, command, seed | variables)
