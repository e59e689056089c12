"""NVTX ranges, which nothing records, and the profiler with CUDA among its activities."""

import itertools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from lockstep.internal import imports
from lockstep.internal.cuda.bindings import nothing, provide


class _Ranges(threading.local):
    """Both return the level of the range, from 0, or a negative number if none is open."""

    open = 0

    def push(self, name: str) -> int:
        self.open += 1
        return self.open - 1

    def pop(self) -> int:
        level, self.open = self.open - 1, max(self.open - 1, 0)
        return level


def install() -> None:
    ranges, numbers = _Ranges(), itertools.count(1)
    nvtx = types.SimpleNamespace(
        rangePushA=ranges.push,
        rangePop=ranges.pop,
        rangeStartA=lambda name: next(numbers),
        rangeEnd=nothing,
        markA=nothing,
        deviceRangeStart=nothing,
        deviceRangeEnd=nothing,
    )
    provide("_", nvtx=nvtx)


def time_kernels_on_the_host() -> None:
    """Without CUPTI, the profiler finds kernels through the operators that the host calls."""

    @imports.wraps(torch.autograd.profiler.profile, "__init__")
    def make(usual: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
        if options.get("use_device") == "cuda" or options.get("use_cuda"):
            options["use_cpu"] = True
        usual(self, *arguments, **options)
