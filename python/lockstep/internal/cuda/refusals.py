"""What needs a real GPU raises an error that names it and the user's line."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from lockstep.internal import imports, places
from lockstep.internal.cuda.bindings import provide

_GRAPH = "A CUDA graph"
_EXTENSION = "A custom CUDA extension"
_ALLOCATOR = "A custom CUDA allocator or memory pool"


def refuse(what: str) -> NoReturn:
    place = places.here()
    raise NotImplementedError(f"{what}{place and f' (at {place})'} cannot run on a virtual GPU.")


def of(what: str) -> Callable[..., NoReturn]:
    return lambda *arguments, **options: refuse(what)


def _refuse_triton() -> None:
    kernel: Any = sys.modules["triton.runtime.jit"].JITFunction
    kernel.run = lambda self, *arguments, **options: refuse(f"The Triton kernel {self.__name__}")


def _refuse_extensions() -> None:
    extensions: Any = sys.modules["torch.utils.cpp_extension"]
    extensions.CUDAExtension = of(_EXTENSION)

    @imports.wraps(extensions, "_jit_compile")
    def build(usual: Callable[..., Any], name: str, sources: Any, *more: Any, **how: Any) -> Any:
        files = [sources] if isinstance(sources, str) else sources
        if how.get("with_cuda") or any(map(extensions._is_cuda_file, files)):
            refuse(f"{_EXTENSION}, {name},")
        return usual(name, sources, *more, **how)


def _refuse_kernel_source() -> None:
    cuda: Any = sys.modules["torch.cuda"]
    cuda._compile_kernel = of("A kernel in CUDA C")


def install() -> None:
    provide(
        "_",
        CUDAGraph=type("_CUDAGraph", (), {"__new__": of(_GRAPH)}),
        graph_pool_handle=of(_GRAPH),
        MemPool=type("_MemPool", (), {"__new__": of(_ALLOCATOR)}),
    )
    provide(
        customAllocator=of(_ALLOCATOR),
        beginAllocateCurrentThreadToPool=of(_ALLOCATOR),
        beginAllocateToPool=of(_ALLOCATOR),
        endAllocateToPool=of(_ALLOCATOR),
        releasePool=of(_ALLOCATOR),
        cudaCachingAllocator_raw_alloc=of("Memory for another CUDA library"),
        getCurrentBlasHandle=of("A direct call of cuBLAS"),
        jiterator_compile_and_launch_kernel=of("A Jiterator kernel"),
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=lambda mode: mode and refuse("set_sync_debug_mode"),
    )
    for name in ("all_reduce", "all_gather", "reduce", "reduce_scatter", "broadcast", "unique_id"):
        provide("_nccl_", **{name: of(f"torch.cuda.nccl.{name}")})
    imports.after("triton.runtime.jit", _refuse_triton)
    imports.after("torch.utils.cpp_extension", _refuse_extensions)
    imports.after("torch.cuda", _refuse_kernel_source)
