"""The C++ library, in which all simulating and judging is done. Its source is in python/native."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from lockstep.internal import command

library: Any = None


def load() -> None:
    """Must come before torch._C, which looks at once for what CUDA there is."""
    global library
    import torch.version as version

    wanted = os.environ["LOCKSTEP_TORCH_VERSION"]
    command.require_torch(wanted, version.__version__, bool(version.cuda or version.hip))
    # First this PyTorch's own LibTorch, so that the library binds to no other copy.
    ctypes.CDLL(str(Path(version.__file__).parent / "lib/libtorch_cpu.so"))
    library = ctypes.CDLL(os.environ["LOCKSTEP_LIBRARY"])
    library.lockstep_register_gpus()


def call(name: str, *arguments: Any) -> None:
    """For a function that returns why it has failed, if it has. Text is passed as UTF-8."""
    function = getattr(library, f"lockstep_{name}")
    function.restype = ctypes.c_char_p
    encoded = [
        each.encode(errors="replace") if isinstance(each, str) else each for each in arguments
    ]
    if error := function(*encoded):
        message = error.decode(errors="replace")
        is_memory = message.startswith("CUDA out of memory")
        raise (sys.modules["torch"].OutOfMemoryError if is_memory else RuntimeError)(message)


def holds(name: str) -> bool:
    """For a function that answers yes or no."""
    function = getattr(library, f"lockstep_{name}")
    function.restype = ctypes.c_bool
    return bool(function())
