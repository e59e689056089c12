"""Copies between the GPUs of one process, for torch.cuda.comm and so for nn.DataParallel."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from lockstep.internal import imports
from lockstep.internal.cuda.bindings import provide

Tensors = Sequence[Any]


def _device(index: int) -> Any:
    return torch.device("cpu") if index == -1 else torch.device("cuda", index)


def _broadcast(tensor: Any, indices: Sequence[int]) -> Tensors:
    return [tensor.to(_device(index), non_blocking=True) for index in indices]


def _broadcast_out(tensor: Any, outputs: Tensors) -> Tensors:
    for output in outputs:
        _check_shape(output, tensor)
    return [output.copy_(tensor, non_blocking=True) for output in outputs]


def _broadcast_coalesced(tensors: Tensors, indices: Sequence[int], buffer: int) -> list[Tensors]:
    if any(tensor.get_device() != indices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {indices[0]}")
    return [[each.to(_device(index), non_blocking=True) for each in tensors] for index in indices]


def _scatter(
    tensor: Any, indices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> Tensors:
    if sizes is not None and len(sizes) != len(indices):
        raise RuntimeError(f"There are {len(indices)} devices, but {len(sizes)} chunk sizes.")
    chunks = tensor.chunk(len(indices), dim) if sizes is None else tensor.split(list(sizes), dim)
    copies = []
    for at, chunk in enumerate(chunks):
        with torch.cuda.stream(streams[at] if streams else None):
            copies.append(chunk.to(_device(indices[at]), non_blocking=True))
    return copies


def _scatter_out(tensor: Any, outputs: Tensors, dim: int, streams: Any) -> Tensors:
    chunks = tensor.split([output.size(dim) for output in outputs], dim)
    for at, (output, chunk) in enumerate(zip(outputs, chunks, strict=True)):
        _check_shape(output, chunk)
        with torch.cuda.stream(streams[at] if streams else None):
            output.copy_(chunk, non_blocking=True)
    return outputs


def _gather(tensors: Tensors, dim: int, index: int) -> Any:
    return torch.cat([each.to(_device(index), non_blocking=index >= 0) for each in tensors], dim)


def _gather_out(tensors: Tensors, output: Any, dim: int) -> Any:
    whole = _gather(tensors, dim, output.get_device())
    _check_shape(output, whole)
    return output.copy_(whole)


def _check_shape(output: Any, values: Any) -> None:
    if output.shape != values.shape:
        raise RuntimeError(
            f"Expected an output of shape {list(values.shape)}, but got {list(output.shape)}"
        )


def _add_without_nccl() -> None:
    """reduce_add then copies and adds, and does not warn that NCCL is missing."""
    nccl: Any = sys.modules["torch.cuda.nccl"]
    nccl.is_available = lambda tensors: False


def install() -> None:
    provide(
        "_",
        broadcast=_broadcast,
        broadcast_out=_broadcast_out,
        broadcast_coalesced=_broadcast_coalesced,
        scatter=_scatter,
        scatter_out=_scatter_out,
        gather=_gather,
        gather_out=_gather_out,
    )
    imports.after("torch.cuda.nccl", _add_without_nccl)
