"""The figures and the limit of torch.cuda.memory. A virtual GPU counts bytes, and caches none."""

import ctypes
from typing import Any

from lockstep.internal import native
from lockstep.internal.cuda.bindings import C, nothing, provide

_POOLS = "all", "small_pool", "large_pool"
_FOR_EACH_POOL = "allocation", "segment", "active", "inactive_split", "inactive_split_bytes"
_FOR_ALL_POOLS = "oversize_allocations", "oversize_segments"
_TOTALS = (
    "num_alloc_retries",
    "num_ooms",
    "num_sync_all_streams",
    "num_device_alloc",
    "num_device_free",
    "max_split_size",
)


def _statistics(index: int) -> dict[str, Any]:
    """Those about the caching allocator's blocks are 0."""
    zeros = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
    return {
        **{name: {pool: dict(zeros) for pool in _POOLS} for name in _FOR_EACH_POOL},
        **{name: dict(zeros) for name in _FOR_ALL_POOLS},
        **dict.fromkeys(_TOTALS, 0),
        **C._accelerator_getDeviceStats(index),
    }


def _fraction(index: int, wanted: float = -1) -> float:
    fraction = ctypes.c_double(wanted)
    native.call("memory_fraction", index, ctypes.byref(fraction))
    return fraction.value


def install() -> None:
    provide(
        memoryStats=_statistics,
        resetPeakMemoryStats=C._accelerator_resetPeakStats,
        resetAccumulatedMemoryStats=C._accelerator_resetAccumulatedStats,
        getMemoryFraction=_fraction,
        setMemoryFraction=lambda fraction, index: _fraction(index, fraction),
        getAllocatorBackend=lambda: "native",
        memorySnapshot=lambda pool: {"segments": [], "device_traces": []},
        hostMemoryStats=dict,
        isHistoryEnabled=lambda: False,
        record_memory_history=nothing,
        record_memory_history_legacy=nothing,
        resetPeakHostMemoryStats=nothing,
        resetAccumulatedHostMemoryStats=nothing,
        emptyCache=nothing,
        ipc_collect=nothing,
    )
    provide("_host_", emptyCache=nothing)
