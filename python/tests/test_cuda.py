"""Devices, memory, streams and tools, as a program sees them through torch.cuda."""

import io
import time
import warnings

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

GIB = 1 << 30


@pytest.mark.lockstep(gpus=3)
def test_properties_touch_no_gpu():
    properties = [torch.cuda.get_device_properties(index) for index in range(3)]
    assert [each.total_memory for each in properties] == [80 * GIB] * 3
    assert str(properties[1].uuid) == "aaaaaaab-0000-0000-0000-000000000002"
    assert torch.cuda.get_device_capability(2) == (8, 0) and torch.cuda.is_bf16_supported()
    torch.ones(1, device="cuda:1")
    assert [torch._C._cuda_hasPrimaryContext(index) for index in range(3)] == [False, True, False]


def test_total_memory_follows_the_option(folder):
    folder.write("p.py", "import torch; print(torch.cuda.get_device_properties(0).total_memory)")
    assert folder.simulate("--gpus 1 --gpu-memory 3GiB -- python p.py").output == f"{3 * GIB}\n"


@pytest.mark.lockstep(gpus=3)
def test_cuda_and_accelerator_share_the_current_device_and_stream():
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == torch.cuda.device_count() == 3
    with torch.accelerator.device_index(2):
        assert torch.cuda.current_device() == torch.ones(1, device="cuda").get_device() == 2
    side = torch.cuda.Stream(1, priority=-1)
    with torch.cuda.stream(side):
        assert torch.accelerator.current_stream().stream_id == side.stream_id
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    assert (side.priority, side.device.index, torch.cuda.current_device()) == (-1, 1, 0)
    assert torch.cuda.ExternalStream(side.cuda_stream, 1) == side


@pytest.mark.lockstep(gpus=2)
def test_memory_is_counted_in_bytes():
    kept = torch.empty(1000, device="cuda:1")
    torch.empty(500, device="cuda:1")
    assert torch.cuda.memory_allocated(1) == torch.accelerator.memory_allocated(1) == 4000
    assert (torch.cuda.max_memory_allocated(1), torch.cuda.memory_reserved(0)) == (6000, 0)
    assert torch.cuda.mem_get_info(1) == (80 * GIB - 4000, 80 * GIB)
    assert "|   4000 B   |   6000 B   |" in torch.cuda.memory_summary(1)
    torch.cuda.reset_peak_memory_stats(1)
    kept.untyped_storage().resize_(100)
    assert (torch.cuda.memory_allocated(1), torch.cuda.max_memory_allocated(1)) == (100, 4100)


@pytest.mark.lockstep(gpus=2)
def test_a_fraction_limits_one_gpu():
    def take(size, index):
        return torch.empty(size, dtype=torch.uint8, device=index)

    torch.cuda.set_per_process_memory_fraction(0.25, 1)
    held = [take(20 * GIB, 1), take(30 * GIB, 0)]
    with pytest.raises(torch.OutOfMemoryError, match="allows it 20.00 GiB"):
        take(1, 1)
    assert [torch.cuda.get_per_process_memory_fraction(each.device) for each in held] == [0.25, 1]


@pytest.mark.lockstep
@pytest.mark.parametrize("kind", ["cuda", "accelerator"])
def test_events_tell_the_time_between_them(kind):
    make = torch.cuda.Event if kind == "cuda" else torch.Event
    start, at_once, later = (make(enable_timing=True) for _ in range(3))
    start.record()
    at_once.record()
    time.sleep(0.01)
    later.record()
    later.synchronize()
    assert start.elapsed_time(at_once) > 0 and at_once.elapsed_time(later) >= 10


@pytest.mark.lockstep
def test_pinned_memory():
    loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=4, pin_memory=True)
    (batch,) = loader
    assert batch.is_pinned() and not torch.ones(1).is_pinned()
    assert batch.cuda(non_blocking=True).sum().item() == 6


@pytest.mark.lockstep(gpus=3)
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(("where", "index"), [(None, 1), ("cuda:2", 2), ({"cuda:1": "cuda:0"}, 0)])
def test_load_onto_a_device(zipped, where, index):
    file = io.BytesIO()
    torch.save(torch.arange(3.0, device="cuda:1"), file, _use_new_zipfile_serialization=zipped)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
    assert (loaded.tolist(), loaded.get_device()) == ([0, 1, 2], index)


@pytest.mark.lockstep(gpus=2)
def test_tensor_types():
    torch.cuda.set_device(1)
    made = torch.cuda.LongTensor([1, 2])
    assert (made.tolist(), made.dtype, made.get_device()) == ([1, 2], torch.int64, 1)
    assert torch.cuda.FloatTensor(2, 3, device=0).shape == (2, 3)
    for kind in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
        assert torch.ones(1).type(kind).type() == "torch.cuda.HalfTensor"
    assert isinstance(made, torch.cuda.LongTensor)
    assert not isinstance(made, torch.cuda.FloatTensor)
    assert not isinstance(made.cpu(), torch.cuda.LongTensor)
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    assert torch.ones(1).type() == "torch.cuda.DoubleTensor"
    torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == "torch.FloatTensor"


@pytest.mark.lockstep
def test_nvtx_ranges_nest():
    nvtx = torch.cuda.nvtx
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(), nvtx.range("outer"):
        assert torch.ones(2, device="cuda").sum() == 2
        assert (nvtx.range_push("inner"), nvtx.range_pop()) == (1, 1)
    assert nvtx.range_pop() < 0


@pytest.mark.lockstep
def test_cudnn_keeps_its_flags_and_does_not_warn():
    cudnn = torch.backends.cudnn
    assert cudnn.is_available() and cudnn.version() > 90000
    with cudnn.flags(enabled=True, benchmark=True, benchmark_limit=3):
        assert (cudnn.benchmark, cudnn.benchmark_limit) == (True, 3)
    assert (cudnn.benchmark, cudnn.benchmark_limit) == (False, 10)
    layer, inputs = nn.LSTM(2, 3), torch.randn(4, 1, 2)
    expected = layer(inputs)[0]
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(layer.cuda()(inputs.cuda())[0].cpu(), expected)


@pytest.mark.lockstep
@pytest.mark.parametrize("others", [[], [ProfilerActivity.CPU]])
def test_the_profiler_times_kernels(others, capfd):
    matrix = torch.ones(64, 64, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA, *others]) as profiler:
        matrix @ matrix @ matrix
    (product,) = (each for each in profiler.key_averages() if each.key == "aten::mm")
    assert product.count == 2 and product.device_time_total > 0
    assert "Failed" not in capfd.readouterr().err


@pytest.mark.lockstep
@pytest.mark.parametrize("size", [10, 100_000, 2_000_000])
def test_memory_that_was_never_written_is_the_same_in_each_run(size):
    for _ in range(3):
        torch.full((size,), torch.nan, device="cuda")
        assert not torch.empty(size, device="cuda").any()


@pytest.mark.lockstep
def test_a_fork_knows_whether_its_parent_has_used_a_gpu():
    def ask():
        with torch.multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(torch.cuda._is_in_bad_fork)

    assert not ask()
    torch.ones(1, device="cuda")
    assert ask()
