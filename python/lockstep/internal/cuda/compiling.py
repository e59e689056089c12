"""torch.compile gives its usual wrappers, which run the code as it is written."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from lockstep.internal import imports, native, places

# These trace with Dynamo to define an operator, such as torch.cond, and make no kernel.
_TRACERS = "torch._higher_order_ops", "torch.nn.attention", "torch._export", "torch.export"
_ENTRANCES = "torch", "torch.compiler", "torch.nn.modules.module"

_reported_in: int | None = None  # A process.


def _report(place: str) -> None:
    global _reported_in
    if _reported_in == os.getpid() or native.holds("is_bad_fork"):
        return
    _reported_in = os.getpid()
    native.call(
        "warn",
        "compiled_eagerly",
        f"torch.compile{place and f' at {place}'} compiled nothing, since a virtual GPU cannot run "
        "its kernels. The code ran eagerly, so graph breaks and compiler errors did not show.",
    )


def _callers() -> Iterator[FrameType]:
    """From the one that asked to compile, out to the user's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not places.is_own(file) and frame.f_globals.get("__name__") not in _ENTRANCES:
            yield frame
            if places.is_users(file):
                return
        frame = frame.f_back


def _is_users(code: Any) -> bool:
    """A library compiles a module only if it is asked to, but its own functions at will."""
    source = getattr(inspect.unwrap(code), "__code__", None)
    return isinstance(code, torch.nn.Module) or bool(source and places.is_users(source.co_filename))


class _Eager:
    """In place of Dynamo's context, which is what OptimizedModule keeps and pickles."""

    def __init__(self, place: str, is_wanted: bool) -> None:
        self._place, self._is_wanted = place, is_wanted

    def __call__(self, code: Any) -> Any:
        frames = sys.modules["torch._dynamo.eval_frame"]
        self._is_wanted = self._is_wanted or _is_users(code)
        if isinstance(code, torch.nn.Module):
            module = frames.OptimizedModule(code, self)
            module._torchdynamo_orig_callable = code.forward
            return module
        hook = functools.partial(_report, self._place) if self._is_wanted else frames.nothing
        return frames._TorchDynamoContext(callback=None, on_enter=hook)(code)


def run_eagerly() -> None:
    @imports.wraps(sys.modules["torch._dynamo"], "optimize")
    def optimize(usual: Callable[..., Any], backend: Any = "inductor", **options: Any) -> Any:
        callers = list(_callers())
        is_tracing = getattr(backend, "compiler_name", backend) != "inductor" and any(
            each.f_globals.get("__name__", "").startswith(_TRACERS) for each in callers
        )
        if is_tracing or options.get("disable") or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            return usual(backend, **options)
        return _Eager(
            places.here(), any(places.is_users(f.f_code.co_filename) for f in callers[:1])
        )
