"""Fills in what a CPU build leaves out of torch._C, so that torch.cuda runs as it is."""

import sys

from lockstep.internal import imports
from lockstep.internal.cuda import (
    comm,
    compiling,
    cudnn,
    devices,
    generators,
    memory,
    profiling,
    refusals,
    storages,
    streams,
    tensor_types,
)


def before_torch_cuda() -> None:
    """It looks for its C functions while it is imported."""
    for part in (devices, streams, memory, storages, comm, cudnn, profiling, refusals):
        part.install()


def after_torch_cuda() -> None:
    cuda = sys.modules["torch.cuda"]
    devices.complete(cuda)
    generators.complete(cuda)
    imports.after("torch.distributed.tensor._random", generators.serve_dtensor)
    imports.after("torch._dynamo", compiling.run_eagerly)


def after_torch() -> None:
    tensor_types.install()
    profiling.time_kernels_on_the_host()
    # It would turn a padded batch into a nested tensor, which a virtual GPU cannot hold.
    sys.modules["torch.backends.mha"].set_fastpath_enabled(False)
