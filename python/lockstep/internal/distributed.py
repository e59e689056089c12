"""Gives torch.distributed the simulator's stores, and its backends for "nccl" and "gloo"."""

import ctypes
import dataclasses
import datetime
import os
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any

import torch

from lockstep.internal import hosts, imports, native

c10d: Any = None

# The address and port by which the program knows each store, by its real port.
_places: dict[int, tuple[str, int]] = {}


@dataclasses.dataclass
class _Request:
    """The group that torch.distributed is making. It has a backend for each kind of device."""

    ranks: list[int]
    name: str
    store: Any
    has_joined: bool = False


@dataclasses.dataclass
class Job:
    optimizers: int = 0  # That have taken a step in it.


_request: _Request | None = None
newest_job = Job()


def _place_of(store: Any) -> tuple[str, int]:
    """Where the ranks of a first group meet."""
    inner = store
    while isinstance(inner, c10d.PrefixStore):
        inner = inner.underlying_store
    if (port := getattr(inner, "port", None)) in _places:
        return _places[port]
    # Through a file, say. They then agree on a number that no other job has.
    return "0.0.0.0", int(store.compare_set("lockstep", "", str(32768 + os.getpid() % 32768)))


def _make_backend(name: str, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    global newest_job
    if _request is None:
        raise NotImplementedError(
            f"lockstep simulates {name} only in groups from init_process_group and new_group."
        )
    if name == "nccl" and torch.cuda.device_count() == 0:
        raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
    carrier = c10d.ProcessGroup(store, rank, size)
    milliseconds = timeout // datetime.timedelta(milliseconds=1)
    if _request.ranks or _request.has_joined:
        is_counted = _request.name.isdigit() and len(_request.name) < 9
        number = int(_request.name) if is_counted else zlib.crc32(_request.name.encode()) >> 8
        torch.ops.lockstep.make_group(carrier.boxed(), name, _request.ranks, number, milliseconds)
    else:
        torch.ops.lockstep.join(carrier.boxed(), name, *_place_of(_request.store), milliseconds)
        _request.has_joined = True
        newest_job = Job()
    return carrier._get_backend(torch.device("cpu"))


def _class_of(backend: str, new: Callable[..., Any], **members: Any) -> type:
    """One whose instances are the backends of that name, which pybind11 knows only as Backend."""

    class ByName(type):
        def __instancecheck__(cls, each: Any) -> bool:
            return isinstance(each, c10d.Backend) and each.name() == backend

    name = "ProcessGroupNCCL" if backend == "nccl" else "ProcessGroupGloo"
    return ByName(name, (), {"__new__": new, **members})


class _NcclOptions:
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.backend = "nccl"
        self.config = types.SimpleNamespace()
        self._timeout = c10d._DEFAULT_PG_NCCL_TIMEOUT


def _new_nccl(cls: type, store: Any, rank: int, size: int, options: Any = None) -> Any:
    return _make_backend("nccl", store, rank, size, (options or _NcclOptions())._timeout)


def _new_gloo(cls: type, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    return _make_backend("gloo", store, rank, size, timeout)


def _serve_stores_in_the_supervisor() -> None:
    @imports.wraps(c10d.TCPStore, "__init__")
    def connect(
        usual: Callable[..., None],
        self: Any,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: datetime.timedelta = datetime.timedelta(minutes=5),
        *for_a_server: Any,
        **more_for_a_server: Any,
    ) -> None:
        address, real = hosts.name_of(host_name), ctypes.c_int()
        native.call("open_store", address, port, ctypes.c_bool(is_master), ctypes.byref(real))
        usual(self, "127.0.0.1", real.value, None, False, timeout)
        _places[real.value] = address, port or real.value


def before_distributed() -> None:
    # Its bindings are made as the module starts, and may be made only once.
    @imports.wraps(torch._C, "_c10d_init")
    def bind(usual: Callable[[], bool]) -> bool:
        global c10d
        result = usual()
        c10d = torch._C._distributed_c10d
        c10d._DEFAULT_PG_NCCL_TIMEOUT = datetime.timedelta(minutes=10)
        c10d.ProcessGroupNCCL = _class_of(
            "nccl", _new_nccl, Options=_NcclOptions, NCCLConfig=types.SimpleNamespace
        )
        c10d.Backend.options = property(lambda self: _NcclOptions())
        c10d.Backend._is_initialized = lambda self: True
        for name in (
            "_group_start",
            "_group_end",
            "_set_default_timeout",
            "_add_ephemeral_timeout",
        ):
            setattr(c10d.Backend, name, lambda self, *arguments: None)
        _serve_stores_in_the_supervisor()
        return result


def finish_wrapping_at_once() -> None:
    """Lightning, and PyTorch's own advice for CUDA graphs, make the wrapper on a side stream that
    nothing waits for. That is a race, but none that a user can mend or is ever hurt by."""

    @imports.wraps(torch.nn.parallel.DistributedDataParallel, "__init__")
    def wrap(usual: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
        usual(self, *arguments, **options)
        for device in {each.device for each in self.parameters() if each.is_cuda}:
            torch.cuda.default_stream(device).wait_stream(torch.cuda.current_stream(device))


def wait_for_fsdps_zeroing() -> None:
    """FSDP 1 zeroes a dropped gradient on a side stream, but has that stream waited for only when
    it has copied parameters too. No user can mend that race either."""
    handle = sys.modules["torch.distributed.fsdp._flat_param"].FlatParamHandle

    @imports.wraps(handle, "pre_unshard")
    def prepare(usual: Callable[[Any], bool], self: Any) -> bool:
        return usual(self) or bool(self._use_orig_params)


def after_c10d() -> None:
    module: Any = sys.modules["torch.distributed.distributed_c10d"]
    real_gloo = module.ProcessGroupGloo
    module.ProcessGroupGloo = _class_of(
        "gloo", _new_gloo, _Options=real_gloo._Options, create_device=real_gloo.create_device
    )
    # What TORCH_DISTRIBUTED_DEBUG=DETAIL would check, the simulator always does.
    module._create_process_group_wrapper = lambda wrapped_pg, **options: wrapped_pg

    @imports.wraps(module, "_new_process_group_helper")
    def make_group(
        usual: Callable[..., Any],
        size: int,
        rank: int,
        ranks: list[int],
        backend: Any,
        store: Any,
        group_name: str,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        global _request
        _request = _Request(list(ranks), group_name, store)
        try:
            return usual(size, rank, ranks, backend, store, group_name, *arguments, **options)
        finally:
            _request = None

    @imports.wraps(module, "split_group")
    def split(
        usual: Callable[..., Any],
        parent_pg: Any = None,
        split_ranks: list[list[int]] | None = None,
        timeout: datetime.timedelta | None = None,
        pg_options: Any = None,
        group_desc: str | None = None,
    ) -> Any:
        """To the simulator, splitting a group is making new ones."""
        parent = parent_pg or module._get_default_group()
        everyone = module.get_process_group_ranks(parent)
        is_local = len(everyone) < module.get_world_size()
        own = None
        for part in split_ranks or []:
            ranks = [everyone[each] for each in part]
            group = module.new_group(
                ranks,
                timeout,
                module.get_backend(parent),
                use_local_synchronization=is_local,
                group_desc=group_desc,
            )
            own = group if module.get_rank() in ranks else own
        return own
