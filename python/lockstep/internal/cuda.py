"""Fills in what a CPU build leaves out of torch._C, so that torch.cuda's own Python runs as it is."""

import ctypes
import sys
import types
from typing import Any

import torch

from lockstep.internal import native

C = torch._C


class _CudaStreamBase(C.Stream):  # type: ignore[name-defined]
    priority = 0

    def __new__(cls, priority: int = 0, **identity: int) -> Any:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, "cuda", priority=priority)

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)


class _CudaEventBase(C.Event):  # type: ignore[name-defined]
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, **others: bool) -> Any:
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)


class _CudaDeviceProperties:
    name = gcnArchName = "Lockstep virtual GPU"
    major, minor, multi_processor_count, warp_size, is_integrated = 8, 0, 108, 32, 0

    def __init__(self, index: int) -> None:
        self.total_memory = C._accelerator_getMemoryInfo(index)[1]


def _initialize() -> None:
    count = native.library.lockstep_device_count()
    if count == 0:
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(map(torch.ops.lockstep.default_generator, range(count)))


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else int(C._accelerator_exchangeDevice(index))


def _current_stream(index: int) -> tuple[int, int, int]:
    stream = C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _resize_storage(storage: Any, size: int) -> Any:
    if storage.device.type != "cuda":
        return C.StorageBase.resize_(storage, size)
    native.call("resize_storage", ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
    return storage


def _new_storage(cls: type, *arguments: Any, device: Any = None, **options: Any) -> Any:
    if device is None or torch.device(device).type != "cuda":
        return C.StorageBase.__new__(cls, *arguments, device=device, **options)
    return torch.empty(arguments or 0, dtype=torch.uint8, device=device).untyped_storage()


def before_torch_cuda() -> None:
    torch.version.cuda = "13.0"
    C._has_cuda = True
    C._nccl_version, C._nccl_version_suffix = lambda: 2 << 32 | 29 << 16 | 3, lambda: b""
    torch.storage.UntypedStorage.resize_ = _resize_storage
    torch.storage.UntypedStorage.__new__ = _new_storage
    C._CudaStreamBase, C._CudaEventBase = _CudaStreamBase, _CudaEventBase
    C._CudaDeviceProperties = _CudaDeviceProperties
    for name in ("_CUDAGraph", "_graph_pool_handle"):
        setattr(C, name, torch._utils._dummy_type(name))
    C._cudart = types.SimpleNamespace(cudaMemGetInfo=C._accelerator_getMemoryInfo)
    functions = {
        "init": _initialize,
        "isInBadFork": lambda: native.holds("is_bad_fork"),
        "getDeviceCount": lambda: native.library.lockstep_device_count(),
        "getDevice": C._accelerator_getDeviceIndex,
        "setDevice": C._accelerator_setDeviceIndex,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "getCurrentStream": _current_stream,
        "getDefaultStream": lambda index: (0, index, 1),
        "getCurrentRawStream": lambda index: _current_stream(index)[0],
        "setStream": lambda **identity: C._accelerator_setStream(C.Stream(**identity)),
        "synchronize": lambda: C._accelerator_synchronizeDevice(C._accelerator_getDeviceIndex()),
        "isCurrentStreamCapturing": lambda: False,
        "getArchFlags": lambda: "sm_80",
        "emptyCache": lambda: None,
        "memoryStats": C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": C._accelerator_resetAccumulatedStats,
    }
    for name, function in functions.items():
        setattr(C, f"_cuda_{name}", function)


def after_torch_cuda() -> None:
    cuda = sys.modules["torch.cuda"]
    cuda._get_device_properties = _CudaDeviceProperties  # type: ignore[attr-defined]
    cuda._device_count_nvml = C._cuda_getDeviceCount  # type: ignore[attr-defined]
