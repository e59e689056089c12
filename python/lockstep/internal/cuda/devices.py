"""Which GPUs there are, what they are like, and which is current."""

import ctypes
import dataclasses
import enum
import functools
import types
import uuid
from typing import Any

import torch

from lockstep.internal import native
from lockstep.internal.cuda.bindings import C, nothing, provide

_CUDA_VERSION = 13, 0
_NCCL_VERSION = 2, 29, 3


@dataclasses.dataclass(frozen=True)
class _CudaDeviceProperties:
    """Apart from its memory, a virtual GPU has the figures of an A100."""

    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    name: str = "Lockstep virtual GPU"
    gcnArchName: str = name
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 163 << 10
    shared_memory_per_multiprocessor: int = 164 << 10
    L2_cache_size: int = 40 << 20
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_593_000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


class _Status(enum.IntEnum):
    success = 0


def _properties(index: int) -> _CudaDeviceProperties:
    text = ctypes.c_char_p()
    native.call("gpu_uuid", index, ctypes.byref(text))
    identity = uuid.UUID((text.value or b"").decode().removeprefix("GPU-"))
    _, total = C._accelerator_getMemoryInfo(index)
    return _CudaDeviceProperties(total, identity, pci_bus_id=identity.node)


def _count() -> int:
    return int(native.library.lockstep_device_count())


def _require_a_gpu() -> None:
    if _count() == 0:
        raise RuntimeError("No CUDA GPUs are available")


def _switch_to(index: int) -> int:
    """Returns the GPU that was current. A negative index stands for none."""
    return index if index < 0 else int(C._accelerator_exchangeDevice(index))


def _is_touched(index: int) -> bool:
    touched = ctypes.c_bool()
    if native.holds("is_connected"):
        native.call("is_touched", index, ctypes.byref(touched))
    return touched.value


def _succeed(*arguments: Any) -> _Status:
    return _Status.success


def install() -> None:
    torch.version.cuda = "{}.{}".format(*_CUDA_VERSION)
    major, minor, patch = _NCCL_VERSION
    provide("_nccl_", version=lambda: major << 32 | minor << 16 | patch, version_suffix=bytes)
    provide(
        "_",
        has_cuda=True,
        CudaDeviceProperties=_CudaDeviceProperties,
        cudart=types.SimpleNamespace(
            cudaError=_Status,
            cudaMemGetInfo=C._accelerator_getMemoryInfo,
            cudaProfilerStart=_succeed,
            cudaProfilerStop=_succeed,
            cudaHostRegister=_succeed,
            cudaHostUnregister=_succeed,
        ),
    )
    provide(
        init=_require_a_gpu,
        isInBadFork=functools.partial(native.holds, "is_bad_fork"),  # Programs pickle it.
        getDeviceCount=_count,
        getDevice=C._accelerator_getDeviceIndex,
        setDevice=C._accelerator_setDeviceIndex,
        exchangeDevice=_switch_to,
        maybeExchangeDevice=_switch_to,
        hasPrimaryContext=_is_touched,
        canDeviceAccessPeer=lambda index, peer: index != peer,
        getArchFlags=lambda: f"sm_{_CudaDeviceProperties.major}{_CudaDeviceProperties.minor}",
        getCompiledVersion=lambda: 1000 * _CUDA_VERSION[0] + 10 * _CUDA_VERSION[1],
        clearCublasWorkspaces=nothing,
    )


def complete(cuda: Any) -> None:
    cuda._get_device_properties = _properties
    cuda._device_count_nvml = _count  # It would ask the machine's own driver.
