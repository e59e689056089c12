"""Storages on a GPU: making one, resizing it, and sharing it with another process."""

import ctypes
from typing import Any

import torch

from lockstep.internal import native
from lockstep.internal.cuda.bindings import C, nothing


def _pointer(storage: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(storage._cdata)


def _create(cls: type, *content: Any, **options: Any) -> Any:
    """`content` is nothing, a size, or a sequence of bytes."""
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return C.StorageBase.__new__(cls, *content, **options)
    size_or_bytes = content[0] if content else 0
    make = torch.empty if isinstance(size_or_bytes, int) else torch.tensor
    return make(size_or_bytes, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage: Any, size: int) -> Any:
    if not storage.is_cuda:
        return C.StorageBase.resize_(storage, size)
    native.call("resize_storage", _pointer(storage), ctypes.c_int64(size))
    return storage


def _share(storage: Any) -> tuple[Any, ...]:
    """The bytes move to shared memory. Where CUDA would give a handle, this gives the CPU storage
    over that memory, which torch.multiprocessing knows how to send."""
    size, host = storage.nbytes(), getattr(storage, "_shared_host", None)
    if size == 0:
        host = None
    elif host is None or host.data_ptr() != storage.data_ptr():
        host = torch.UntypedStorage._new_shared(size)
        native.call("move_storage", _pointer(storage), _pointer(host))
        storage._shared_host = host
    return storage.device.index, host, size, 0, None, 0, None, False


def _open_shared(index: int, host: Any, size: int, *counter_and_event: Any) -> Any:
    """The memory stays charged to the sender."""
    device = torch.device("cuda", index)
    storage = C._construct_storage_from_data_pointer(host.data_ptr(), device, size)
    storage._shared_host = host
    return storage


def install() -> None:
    untyped: Any = torch.storage.UntypedStorage
    untyped.__new__ = staticmethod(_create)
    untyped.resize_ = _resize
    untyped._share_cuda_ = _share
    untyped._new_shared_cuda = staticmethod(_open_shared)
    untyped._release_ipc_counter_cuda = staticmethod(nothing)
