"""Says whether a process can get on, when some of its threads wait for other ranks."""

import os
import sys
import threading
from collections.abc import Collection
from types import FrameType

# The innermost frames of a thread that waits for another, by file and function.
_JOINING = {
    ("threading.py", "_wait_for_tstate_lock"),
    ("threading.py", "join"),
    ("threading.py", "_shutdown"),
    ("_base.py", "result"),
    ("_base.py", "exception"),
    ("_base.py", "wait"),
    ("_base.py", "as_completed"),
}
_WITHOUT_WORK = {("threading.py", "wait"), ("thread.py", "_worker"), ("selectors.py", "select")}


def _name(frame: FrameType) -> tuple[str, str]:
    return os.path.basename(frame.f_code.co_filename), frame.f_code.co_name


def _joins(frame: FrameType | None) -> bool:
    while frame is not None and _name(frame) == ("threading.py", "wait"):
        frame = frame.f_back
    return frame is not None and _name(frame) in _JOINING


def others_are_idle(waiting: Collection[int], known: Collection[int]) -> bool:
    """A daemon counts only if it is `known` to start collectives. The main thread is idle only
    while it waits for a thread, since a queue may be filled by a slow loader."""
    main = threading.main_thread()
    others = [
        thread
        for thread in threading.enumerate()
        if thread.ident not in waiting and (not thread.daemon or thread.ident in known)
    ]
    frames = sys._current_frames() if others else {}
    return all(
        _joins(frame) or (thread is not main and _name(frame) in _WITHOUT_WORK)
        for thread in others
        if (frame := frames.get(thread.ident or 0))
    )
