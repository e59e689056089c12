"""Ties a Python process to the C++ library, from its start to its end."""

import atexit
import ctypes
import multiprocessing.process
import os
import sys
import traceback
import zlib
from collections.abc import Callable
from typing import Any

from lockstep.internal import imports, native, places, threads

_Threads = ctypes.POINTER(ctypes.c_uint64)
_WritePlace = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t)
_OthersAreIdle = ctypes.CFUNCTYPE(
    ctypes.c_bool, _Threads, ctypes.c_size_t, _Threads, ctypes.c_size_t
)


class _Interpreter(ctypes.Structure):
    """As in mocks/guests/internal/interpreter.h."""

    _fields_ = [
        ("holds_lock", ctypes.c_void_p),
        ("release_lock", ctypes.c_void_p),
        ("take_lock", ctypes.c_void_p),
        ("write_place", _WritePlace),
        ("others_are_idle", _OthersAreIdle),
    ]


def _write_place(text: int, room: int) -> int:
    place = places.here().encode(errors="replace")[:room]
    ctypes.memmove(text, place, len(place))
    return len(place)


def _others_are_idle(waiting: Any, count: int, known: Any, known_count: int) -> bool:
    return threads.others_are_idle(waiting[:count], known[:known_count])


_interpreter = _Interpreter(
    *(
        ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p)
        for name in ("PyGILState_Check", "PyEval_SaveThread", "PyEval_RestoreThread")
    ),
    _WritePlace(_write_place),
    _OthersAreIdle(_others_are_idle),
)
_first_pid = os.getpid()


def describe(error: BaseException) -> str:
    """A headline with the user's line, the rest of the message, and the traceback."""
    headline, _, rest = f"{type(error).__name__}: {error}".partition("\n")
    place = places.of_exception(error)
    frames = traceback.extract_tb(error.__traceback__)
    # From the user's first frame on, since what comes before only started the program.
    first = next((at for at, each in enumerate(frames) if places.is_users(each.filename)), 0)
    frames[:] = [each for each in frames[first:] if not places.is_own(each.filename)]
    lines = [f"{place}: {headline}" if place else headline, rest.strip()]
    lines += ["Traceback (most recent call last):", "".join(frames.format()).rstrip()]
    return "\n".join(filter(None, lines))


def fail(error: BaseException) -> None:
    """Returns once the other ranks have stopped."""
    # A fork that has used no GPU is a helper, and its parent will say if that matters.
    if os.getpid() != _first_pid and not native.holds("is_connected"):
        return
    out_of_memory = isinstance(error, sys.modules["torch"]._C.OutOfMemoryError)
    native.call("fail", describe(error), ctypes.c_bool(out_of_memory))


def seed_generator() -> None:
    """So that a run repeats. Ranks differ, as those of a real job do until it seeds them."""
    who = [
        os.environ.get(name)
        for name in ("LOCKSTEP_GUEST_SEED", "LOCKSTEP_NODE", "RANK", "LOCAL_RANK")
    ]
    who += [os.environ.get(name) for name in ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK")]
    who.append(multiprocessing.process.current_process().name)
    sys.modules["torch._C"].default_generator.manual_seed(zlib.crc32(repr(who).encode()))


def begin_anew() -> None:
    """For a fork that stands in for a new process."""
    global _first_pid
    _first_pid = os.getpid()
    native.library.lockstep_forget_parent()
    seed_generator()
    if numpy_random := sys.modules.get("numpy.random"):  # Or all forks would draw alike.
        numpy_random.seed(sys.modules["torch"].initial_seed())


def start() -> None:
    native.call("start", ctypes.byref(_interpreter))
    atexit.register(native.library.lockstep_stop_python)
    seed_generator()

    @imports.wraps(sys, "excepthook")
    def report(usual: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
        usual(kind, error, trace)
        if isinstance(error, Exception):
            fail(error)

    @imports.wraps(os, "_exit")
    def leave(usual: Callable[[int], None], status: int) -> None:
        native.library.lockstep_finish(status)
        usual(status)

    @imports.wraps(multiprocessing.process.BaseProcess, "run")
    def run(usual: Callable[[Any], None], process: Any) -> None:
        try:
            usual(process)
        except SystemExit as leaving:  # As torch.multiprocessing.spawn ends after an exception.
            if leaving.code and isinstance(leaving.__context__, Exception):
                fail(leaving.__context__)
            raise
        except Exception as error:
            fail(error)
            raise
