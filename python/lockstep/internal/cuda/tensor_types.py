"""torch.cuda.FloatTensor and its kin, which a CPU build has but does not let one use."""

from collections.abc import Callable
from typing import Any

import torch

from lockstep.internal import imports
from lockstep.internal.cuda.bindings import C


class _OnGpu(type):
    dtype: Any

    def __instancecheck__(cls, each: Any) -> bool:
        return isinstance(each, torch.Tensor) and each.type() == cls.__name__

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        device = options.pop("device", None)
        if isinstance(device, int):
            device = torch.device("cuda", device)
        model = torch.empty(0, dtype=cls.dtype, device="cuda" if device is None else device)
        return model.new(*arguments, **options)

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}'>"


def install() -> None:
    for name, usual in list(vars(torch.cuda).items()):
        if isinstance(usual, type(torch.FloatTensor)):
            facts = {
                each: getattr(usual, each) for each in ("dtype", "layout", "is_cuda", "is_sparse")
            }
            # Tensor.type goes by the name alone.
            kind = _OnGpu(f"torch.cuda.{name}", (), {**facts, "__module__": "torch.cuda"})
            kind.__qualname__ = name
            setattr(torch.cuda, name, kind)

    has_chosen_gpu = False

    @imports.wraps(C, "_set_default_tensor_type")
    def choose(usual: Callable[[Any], None], kind: Any) -> None:
        nonlocal has_chosen_gpu
        is_on_gpu = isinstance(kind, _OnGpu)
        usual(getattr(torch, kind.__qualname__) if is_on_gpu else kind)
        if is_on_gpu or has_chosen_gpu:
            torch.set_default_device("cuda" if is_on_gpu else None)
        has_chosen_gpu = is_on_gpu
