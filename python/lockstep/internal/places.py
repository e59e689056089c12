"""Finds the user's own line on a Python stack, among the frames of libraries."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parents[1])
_STANDARD = sysconfig.get_path("stdlib")


def is_own(file: str) -> bool:
    return file.startswith(_PACKAGE + os.sep)


@functools.cache
def _distance(file: str) -> int:
    """0 for the user's code, 1 for a library, and 2 for what is never worth naming."""
    parts = Path(file).parts
    installed = "site-packages" in parts or "dist-packages" in parts
    torch = os.path.dirname(sys.modules["torch"].__file__ or "")
    if is_own(file) or file.startswith((torch + os.sep, "<frozen")):
        return 2
    if installed:
        return 1
    if file.startswith(_STANDARD + os.sep) or file.startswith(os.path.join(sys.prefix, "bin", "")):
        return 2
    return 1 if file.startswith("<") else 0


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost. A program that is itself installed has only a library's frames."""
    in_library = None
    while frame is not None:
        distance = _distance(frame.f_code.co_filename)
        if distance == 0:
            return frame
        if distance == 1 and in_library is None:
            in_library = frame
        frame = frame.f_back
    return in_library


def describe(file: str, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}"


def here() -> str:
    """Such as "train.py:27", or nothing."""
    frame = users_frame(sys._getframe())
    return describe(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def of_exception(error: BaseException) -> str:
    """The same for where it was raised."""
    found = []
    entry = error.__traceback__
    while entry is not None:
        found.append((entry.tb_frame.f_code.co_filename, entry.tb_lineno))
        entry = entry.tb_next
    nearest = min(reversed(found), key=lambda each: _distance(each[0]), default=None)
    return describe(*nearest) if nearest and _distance(nearest[0]) < 2 else ""
