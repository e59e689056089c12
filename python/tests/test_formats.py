"""Each format against its owner's reader and writer."""

import csv
import json
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def lockstep(*arguments, status=0):
    result = subprocess.run(["lockstep", *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == status, result
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    command = ["tools/bazel", "run", "//tools/checkpoints:write_sample", "--", folder]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    return folder


def test_pytorch_reads_both_kinds_of_checkpoint_alike(written):
    single = torch.load(written / "single.ckpt")
    assert (single["epoch"], single["global_step"]) == (1, 5)
    expected = dict(single["state_dict"])
    for number, fields in single["optimizer_states"][0]["state"].items():
        for name in ("exp_avg", "exp_avg_sq"):
            expected[f"optimizer_states.0.state.{number}.{name}"] = fields[name]

    reader = dcp.HuggingFaceStorageReader(str(written / "sharded.ckpt"))
    described = reader.read_metadata().state_dict_metadata
    assert any(len(each.chunks) > 1 for each in described.values())
    found = {
        name: torch.empty(each.size, dtype=each.properties.dtype)
        for name, each in described.items()
    }
    dcp.load(found, storage_reader=reader)
    torch.testing.assert_close(found, expected)
    assert torch.load(written / "sharded.ckpt" / "index.pt")["global_step"] == 5

    lockstep("export", written / "sharded.ckpt", written / "out.safetensors")
    torch.testing.assert_close(load_file(written / "out.safetensors"), dict(single["state_dict"]))


def test_tensorboard_reads_what_the_csv_logger_has(written):
    folder = written / "lockstep_logs" / "version_0"
    events = EventAccumulator(str(folder)).Reload()
    with open(folder / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert sorted(events.Tags()["scalars"]) == ["epoch", "train_loss", "val_loss"]
    for key in events.Tags()["scalars"]:
        expected = [(int(row["step"]), pytest.approx(float(row[key]))) for row in rows if row[key]]
        assert [(each.step, each.value) for each in events.Scalars(key)] == expected


@pytest.mark.parametrize("tied", [False, True])
def test_a_llama_goes_from_transformers_and_back(tmp_path, tied):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=tied,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "folder", max_shard_size="5KB")
    assert (tmp_path / "folder" / "model.safetensors.index.json").exists()
    torch.save(
        {"state_dict": torch.nn.ModuleDict({"net": model}).state_dict()}, tmp_path / "a.ckpt"
    )

    lockstep("export", tmp_path / "folder", tmp_path / "1")
    options = ["--prefix", "net.", "--max-shard-size", "4KB", "--dtype", "float64"]
    assert "config.json" in lockstep("export", tmp_path / "a.ckpt", tmp_path / "2", *options)
    options += ["--config", tmp_path / "folder" / "config.json"]
    lockstep("export", tmp_path / "a.ckpt", tmp_path / "2", *options)
    assert json.loads((tmp_path / "2" / "config.json").read_text())["dtype"] == "float64"
    tokens = torch.arange(6).view(1, 6)
    for name in "12":
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / name, output_loading_info=True, dtype=torch.float32
        )
        assert not any(report.values())
        assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


def test_the_shards_of_pytorchs_own_writer_are_joined(folder):
    folder.write(
        "save.py",
        """
        import torch
        import torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        whole = torch.arange(15.0).view(3, 5)
        parts = {name: distribute_tensor(whole, mesh, [Shard(i)]) for i, name in enumerate("ab")}
        dcp.save(parts, storage_writer=dcp.HuggingFaceStorageWriter("out", save_distributed=True))
        torch.distributed.destroy_process_group()
        """,
    )
    assert folder.simulate("--gpus 0 -- torchrun --nproc-per-node 2 save.py").status == 0
    (shards,) = {each.parent for each in folder.path.glob("out/**/shard-*")}
    lockstep("export", shards, folder.path / "a.safetensors")
    whole = torch.arange(15.0).view(3, 5)
    torch.testing.assert_close(load_file(folder.path / "a.safetensors"), {"a": whole, "b": whole})
    min(shards.glob("shard-*")).unlink()
    assert "a shard of a is missing" in lockstep("inspect", shards, status=1)


def test_every_dtype_keeps_its_bits(tmp_path):
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64"
    names += " int64 int32 int16 int8 uint16 uint8"
    noise = torch.randint(256, (3, 16), dtype=torch.uint8)
    tensors = {name: noise.clone().view(getattr(torch, name)) for name in names.split()}
    torch.save(tensors, tmp_path / "a.pt")
    lockstep("export", tmp_path / "a.pt", tmp_path / "a.safetensors")
    found = load_file(tmp_path / "a.safetensors")
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].view(torch.uint8), noise)


def test_inspect_says_what_a_checkpoint_holds_and_which_shards_are_bad(written, tmp_path):
    assert "It is whole" in lockstep("inspect", written / "single.ckpt")
    facts = json.loads(lockstep("inspect", written / "sharded.ckpt", "--json"))
    # Linear(3, 4), LayerNorm(4), Linear(4, 2) and a count.
    assert (facts["global_step"], facts["ranks"], facts["elements"]) == (5, 2, 16 + 8 + 10 + 1)
    assert facts["optimizers"] == ["Adam"]

    files = sorted((written / "sharded.ckpt").iterdir())
    for file in files[:-1]:
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / files[1].name).write_bytes(files[1].read_bytes()[:-4] + b"????")
    text = lockstep("inspect", tmp_path, "--tensors", status=1)
    assert f"{files[-1].name}: it is missing" in text
    assert f"{files[1].name}: it is damaged" in text
    assert "net.0.weight  float32[4, 3]" in text
    assert "No such file" in lockstep("inspect", tmp_path / "absent", status=2)


def test_a_claim_of_a_terabyte_is_refused_within_four_gibibytes(tmp_path):
    entry = json.dumps(
        {"w": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}
    ).encode()
    (tmp_path / "header.safetensors").write_bytes((2**40).to_bytes(8, "little") + b"{}")
    (tmp_path / "tensor.safetensors").write_bytes(len(entry).to_bytes(8, "little") + entry)
    torch.save({"w": torch.zeros(1).expand(2**38)}, tmp_path / "expanded.pt")
    for file in tmp_path.iterdir():
        command = ["prlimit", f"--as={4 << 30}", "lockstep", "export", file, tmp_path / "out"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode == 2
        assert file.name in result.stderr and "claims" in result.stderr
