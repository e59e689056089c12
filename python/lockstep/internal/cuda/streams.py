"""torch.cuda's streams and events, as kinds of those that torch.accelerator has."""

import ctypes
from typing import Any

from lockstep.internal.cuda import refusals
from lockstep.internal.cuda.bindings import C, nothing, provide

_CUDA = 1  # As a c10::DeviceType.
_LEAST_URGENT, _MOST_URGENT = 0, -3


class _CudaStreamBase(C.Stream):  # type: ignore[name-defined]
    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **numbers: int) -> Any:
        if stream_ptr is not None:
            numbers = _numbers_at(stream_ptr, C._accelerator_getDeviceIndex())
        stream = super().__new__(cls, **numbers) if numbers else super().__new__(cls, "cuda")
        stream.priority = max(_MOST_URGENT, min(priority, _LEAST_URGENT))
        return stream

    @property
    def cuda_stream(self) -> int:
        """Its number stands in for a pointer. The default stream's is 0, as in CUDA."""
        return int(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return _LEAST_URGENT, _MOST_URGENT


class _CudaEventBase(C.Event):  # type: ignore[name-defined]
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, **sharing: bool) -> Any:
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)

    @property
    def cuda_event(self) -> int:
        return int(self.event_id)

    ipc_handle = from_ipc_handle = staticmethod(refusals.of("A CUDA event of another process"))


def _numbers_at(pointer: int, index: int) -> dict[str, int]:
    if pointer != ctypes.c_uint8(pointer).value:
        refusals.refuse("A stream that another CUDA library has made")
    return {"stream_id": pointer, "device_index": index, "device_type": _CUDA}


def _current(index: int) -> tuple[int, int, int]:
    stream = C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, _CUDA


def install() -> None:
    provide("_", CudaStreamBase=_CudaStreamBase, CudaEventBase=_CudaEventBase)
    provide(
        getCurrentStream=_current,
        getCurrentRawStream=lambda index: C._accelerator_getStream(index).stream_id,
        getDefaultStream=lambda index: (0, index, _CUDA),
        getStreamFromExternal=lambda *where: tuple(_numbers_at(*where).values()),
        setStream=lambda **numbers: C._accelerator_setStream(C.Stream(**numbers)),
        synchronize=lambda: C._accelerator_synchronizeDevice(C._accelerator_getDeviceIndex()),
        isCurrentStreamCapturing=lambda: False,
        sleep=nothing,
    )
