"""cuDNN is there for a program that asks, and keeps its flags. No kernel of it is ever chosen."""

import types

from lockstep.internal.cuda.bindings import provide

_VERSION = 9, 15, 1


def install() -> None:
    major, minor, patch = _VERSION
    library = types.SimpleNamespace(
        is_cuda=True,
        getCompileVersion=lambda: _VERSION,
        getRuntimeVersion=lambda: _VERSION,
        getVersionInt=lambda: 10000 * major + 100 * minor + patch,
    )
    flags = {"benchmark_limit": 10}
    provide("_", has_cudnn=True, cudnn=library)
    provide(
        get_cudnn_benchmark_limit=lambda: flags["benchmark_limit"],
        set_cudnn_benchmark_limit=lambda limit: flags.update(benchmark_limit=limit),
    )
