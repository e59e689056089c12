"""Shows each optimizer step to the checks, with what Python knows of who holds which parameter."""

import ctypes
import dataclasses
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lockstep.internal import distributed, imports, native, places


class _Trained(ctypes.Structure):
    """As in python/native/training_api.cc."""

    _fields_ = [
        ("name", ctypes.c_char_p),
        ("tensor", ctypes.c_void_p),
        ("origin", ctypes.c_uint64),
    ]


@dataclasses.dataclass
class _Progress:
    job: distributed.Job
    number: int
    steps: int = 0
    labels: list[tuple[bytes, int]] = dataclasses.field(default_factory=list)  # Name and origin.


_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()


def _named_roots() -> Iterator[tuple[str, Any]]:
    """The outermost modules. If there are several, each has the name of the user's variable."""
    modules = list(_modules.values())
    inner = {id(child) for module in modules for child in module._modules.values()}
    roots = [module for module in modules if id(module) not in inner]
    frame = places.users_frame(sys._getframe())
    variables = {**frame.f_globals, **frame.f_locals} if frame and len(roots) > 1 else {}
    names = {id(value): name for name, value in reversed(variables.items())}
    for root in roots:
        yield names.get(id(root), ""), root


def _origin(*facts: Any) -> int:
    return 1 + zlib.crc32(repr(facts).encode())


def _origin_of_shard(parameter: Any) -> int:
    """Ranks hold the same part of a DTensor if they differ only along replicated dimensions."""
    mesh = parameter.device_mesh
    place = zip(mesh.get_coordinate() or [], parameter.placements, strict=False)
    return _origin(mesh.mesh.tolist(), [at for at, how in place if not how.is_replicate()])


def _has_live_group(module: Any) -> bool:
    group = vars(module).get("process_group")
    return any(group is each for each in torch.distributed.distributed_c10d._world.pg_group_ranks)


def _label(parameters: list[Any]) -> list[tuple[bytes, int]]:
    names: dict[int, str] = {}
    for prefix, root in _named_roots():
        for name, parameter in torch.nn.Module.named_parameters(root, prefix):
            names.setdefault(id(parameter), name)
    origins: dict[int, int] = {}
    for module in list(_modules.values()):
        if not _has_live_group(module):  # A wrapper may outlive its job.
            continue
        if isinstance(module, DistributedDataParallel):
            origin = _origin(torch.distributed.get_process_group_ranks(module.process_group))
            origins |= {id(each): origin for each in module._module_parameters}
        elif hasattr(module, "_all_handles") and hasattr(module, "sharding_strategy"):  # FSDP 1.
            own = _origin("slice", torch.distributed.get_rank())
            origins |= {id(each): own for each in module.parameters()}
    labels: dict[str, int] = {}
    for index, parameter in enumerate(parameters):
        name = names.get(id(parameter), f"parameter {index}")
        is_shard = hasattr(parameter, "device_mesh")
        origin = _origin_of_shard(parameter) if is_shard else origins.get(id(parameter), 0)
        labels[name if name not in labels else f"{name} (parameter {index})"] = origin
    return [(name.encode(errors="replace"), origin) for name, origin in labels.items()]


def _is_inside_another_step() -> bool:
    """As that of ZeroRedundancyOptimizer's inner optimizer, after which replicas still differ."""
    frame: Any = sys._getframe(2)
    step = frame.f_code
    while frame := frame.f_back:
        if frame.f_code is step:
            return True
    return False


def _after_step(optimizer: Any, arguments: Any, options: Any) -> None:
    if not native.holds("is_connected") or _is_inside_another_step():
        return
    job = distributed.newest_job
    progress = _progress.get(optimizer)
    if progress is None or progress.job is not job:
        progress = _progress[optimizer] = _Progress(job, job.optimizers)
        job.optimizers += 1
    progress.steps += 1
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if len(progress.labels) != len(parameters):
        progress.labels = _label(parameters)
    trained = (_Trained * len(parameters))(
        *(
            _Trained(name, getattr(parameter, "_local_tensor", parameter)._cdata, origin)
            for (name, origin), parameter in zip(progress.labels, parameters, strict=True)
        )
    )
    native.call(
        "step",
        progress.number,
        ctypes.c_int64(progress.steps),
        ctypes.c_bool(not torch.distributed.is_initialized()),
        trained,
        ctypes.c_size_t(len(trained)),
    )


def _allow_drift(usual: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    native.call("allow_drift")
    return usual(*arguments, **options)


def _note(module: Any, name: str, member: Any) -> None:
    _modules[id(module)] = module


def watch() -> None:
    from torch.distributed.algorithms.join import Join
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch.nn.modules.module.register_module_module_registration_hook(_note)
    torch.nn.modules.module.register_module_parameter_registration_hook(_note)
    register_optimizer_step_post_hook(_after_step)
    imports.wraps(Join, "__enter__")(_allow_drift)


def watch_local_sgd() -> None:
    averagers = sys.modules["torch.distributed.algorithms.model_averaging.averagers"]
    imports.wraps(averagers.ModelAverager, "__init__")(_allow_drift)


def watch_for_faults() -> None:
    def before_forward(module: Any, inputs: Any) -> None:
        if torch.is_grad_enabled() and native.holds("is_connected"):
            native.call("suffer_faults")

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
