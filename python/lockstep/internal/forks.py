"""Ranks that are forks of a process which has imported PyTorch. They start at once."""

import atexit
import contextlib
import gc
import io
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import NoReturn

from lockstep.internal import process


def _run_to_the_end(main: Callable[[], object]) -> NoReturn:
    """As the interpreter would, but without a return into the parent's frames."""
    status = 1
    try:
        try:
            main()
            status = 0
        except SystemExit as leaving:
            if leaving.code is None or isinstance(leaving.code, int):
                status = (leaving.code or 0) & 0xFF
            else:
                print(leaving.code, file=sys.stderr)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        # What the parent had open is frozen, and so not among these.
        files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
        for file in (*files, sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                file.flush()
    finally:
        os._exit(status)


class Fork:
    """With as much of subprocess.Popen as torchrun uses."""

    def __init__(self, main: Callable[[], object], environment: Mapping[str, str]) -> None:
        import torch._dynamo  # noqa: F401  Every optimizer imports it, and it is large.

        self.returncode: int | None = None
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # A collection would write to every object, and so copy its page.
        self.pid = os.fork()
        if self.pid != 0:
            return
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logging.root.handlers.clear()
        # Or its exit would remove the temporary folders of its parent.
        weakref.finalize._registry.clear()  # type: ignore[attr-defined]
        wanted = dict(environment)
        os.environ.clear()
        os.environ.update(wanted)
        process.begin_anew()
        _run_to_the_end(main)

    def poll(self, flags: int = os.WNOHANG) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, flags)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (timeout or 0)
        while self.poll(0 if timeout is None else os.WNOHANG) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
            time.sleep(0.01)
        return self.returncode
