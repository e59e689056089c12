"""The default generators, and their state as DTensor wants it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lockstep.internal import imports

_SEED_AND_OFFSET_BYTES = 16


class _DefaultGenerators(Sequence[Any]):
    """Looked up each time, since a fork has generators of its own."""

    def __len__(self) -> int:
        return int(torch.cuda.device_count()) if torch.cuda.is_initialized() else 0

    def __getitem__(self, index: Any) -> Any:
        return torch.ops.lockstep.default_generator(range(torch.cuda.device_count())[index])


def complete(cuda: Any) -> None:
    cuda.default_generators = _DefaultGenerators()


def serve_dtensor() -> None:
    """It reads a state as CUDA's seed and offset. Ours begins so once its offset has been read."""

    @imports.wraps(sys.modules["torch.distributed.tensor._random"]._PhiloxState, "__init__")
    def read(usual: Callable[[Any, Any], None], self: Any, state: Any) -> None:
        generator = torch.Generator("cuda").set_state(state.cpu())
        generator.get_offset()
        usual(self, generator.get_state()[:_SEED_AND_OFFSET_BYTES].clone())
