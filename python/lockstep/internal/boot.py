"""The start of a simulated Python process. lockstep.pth calls it, and only in such a process.

Nothing is loaded until the program imports torch.
"""

import importlib
import io
import os
import sys
from collections.abc import Callable

from lockstep.internal import imports

_started = False


def _step(module: str, function: str) -> Callable[[], None]:
    return lambda: getattr(importlib.import_module(f"lockstep.internal.{module}"), function)()


def start() -> None:
    global _started
    if _started:  # A virtual environment may read its .pth files twice.
        return
    _started = True
    # A rank that hangs is killed, and what it has printed must be out by then. In whole lines, so
    # that those of two ranks do not mix.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, write_through=False)

    imports.after("socket", _step("hosts", "rename"))
    imports.before("torch._C", _step("native", "load"))
    imports.after("torch._C", _step("process", "start"))
    imports.before("torch.cuda", _step("cuda", "before_torch_cuda"))
    imports.after("torch.cuda", _step("cuda", "after_torch_cuda"))
    imports.before("torch.distributed", _step("distributed", "before_distributed"))
    imports.after("torch.distributed.distributed_c10d", _step("distributed", "after_c10d"))
    imports.after("torch", _step("distributed", "finish_wrapping_at_once"))
    fsdp = "torch.distributed.fsdp._flat_param"
    imports.after(fsdp, _step("distributed", "wait_for_fsdps_zeroing"))
    imports.after("torch", _step("cuda", "after_torch"))
    imports.after("torch", _step("optimizers", "watch"))
    imports.after("torch", _step("launchers", "watch_spawn"))
    agent = "torch.distributed.elastic.agent.server.local_elastic_agent"
    imports.after(agent, _step("launchers", "watch_torchrun"))
    averagers = "torch.distributed.algorithms.model_averaging.averagers"
    imports.after(averagers, _step("optimizers", "watch_local_sgd"))
    if os.environ.get("LOCKSTEP_FAULTS"):
        imports.after("torch", _step("optimizers", "watch_for_faults"))
