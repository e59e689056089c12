"""Puts Python functions where a CUDA build has C ones."""

from typing import Any

import torch

C: Any = torch._C


def provide(prefix: str = "_cuda_", **members: Any) -> None:
    vars(C).update({prefix + name: member for name, member in members.items()})


def nothing(*arguments: Any, **options: Any) -> None:
    """For a request to tune or tidy what a virtual GPU does not have."""
