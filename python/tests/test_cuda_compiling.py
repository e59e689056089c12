"""torch.compile runs eagerly and says so. What cannot run at all is named, with its place."""

import copy
import importlib
import sys

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

EAGER = {"findings": "compiled_eagerly", "says": "torch.compile at test_cuda_compiling.py:"}


def doubler():
    layer = nn.Linear(1, 1, bias=False, device="cuda")
    nn.init.constant_(layer.weight, 2)
    return layer


def expect_to_double(model):
    output = model(torch.full((1, 1), 3.0, device="cuda"))
    output.backward()
    (gradient,) = (
        getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()
    )
    assert (output.item(), gradient.item()) == (6, 3)


@pytest.mark.lockstep(**EAGER)
def test_a_module_stays_an_optimized_module():
    layer = doubler()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    assert isinstance(compiled, torch._dynamo.OptimizedModule) and compiled._orig_mod is layer
    assert list(compiled.state_dict()) == ["_orig_mod.weight"]
    expect_to_double(copy.deepcopy(compiled))
    expect_to_double(compiled)


@pytest.mark.lockstep(**EAGER)
def test_a_module_compiles_itself():
    layer = doubler()
    layer.compile()
    expect_to_double(layer)


@pytest.mark.lockstep(gpus=2, ranks=2, **EAGER)
@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
@pytest.mark.parametrize("inside", [False, True])
def test_with_data_parallelism(rank, wrap, inside):
    expect_to_double(wrap(torch.compile(doubler())) if inside else torch.compile(wrap(doubler())))


def test_all_ranks_and_functions_give_one_finding(folder):
    place = folder.write(
        "train.py",
        """
        import os, torch

        @torch.compile(fullgraph=True)  # here
        def square(x):
            return x * x

        x = torch.tensor(3, device=int(os.environ["LOCAL_RANK"]))
        print(torch.compile(torch.neg)(square(square(x))).item())
        """,
    )
    run = folder.simulate("--gpus 2 -- torchrun --nproc-per-node 2 train.py")
    assert (run.output, run.verdict) == ("-81\n-81\n", ("completed", ["compiled_eagerly"]))
    assert place in run.report["findings"][0]["message"]


@pytest.mark.lockstep
def test_no_finding_unless_the_users_code_would_have_been_compiled():
    x = torch.tensor(3.0, device="cuda")
    torch.compile(doubler())
    assert torch.compile(lambda y: y + 1, disable=True)(x) == 4
    assert torch.cond(x > 0, lambda y: y * 2, lambda y: y * 3, (x,)) == 6
    library = {}
    exec(
        compile("import torch\nneg = torch.compile(lambda y: -y)", "site-packages/a.py", "exec"),
        library,
    )
    assert library["neg"](x) == -3


def build_extension():
    importlib.import_module("torch.utils.cpp_extension").load("fast", ["fast.cu"])


@pytest.mark.lockstep
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("A CUDA graph", lambda: torch.cuda.CUDAGraph()),
        ("A CUDA graph", lambda: torch.cuda.graph_pool_handle()),
        ("A custom CUDA extension, fast,", build_extension),
        ("A kernel in CUDA C", lambda: torch.cuda._compile_kernel("", "add")),
        ("memory pool", lambda: torch.cuda.MemPool()),
    ],
)
def test_what_cannot_run_is_named(name, use):
    with pytest.raises(NotImplementedError, match=rf"{name} \(at test_cuda_compiling.py:\d+\)"):
        use()


@pytest.mark.lockstep
def test_a_triton_kernel_is_named(tmp_path):
    (tmp_path / "triton/runtime").mkdir(parents=True)
    (tmp_path / "triton/runtime/jit.py").write_text("class JITFunction:\n    def run(self): pass")
    sys.path.insert(0, str(tmp_path))
    kernel = importlib.import_module("triton.runtime.jit").JITFunction()
    kernel.__name__ = "add"
    with pytest.raises(NotImplementedError, match=r"Triton kernel add \(at test_cuda_compiling"):
        kernel.run()
