"""Saves one small model in each way that Python has. Usage: save_each_way.py FOLDER

Its tensors count up from 0 in the order of state_dict(), so a test can work out every value.
"""

import argparse
import io
import os
import sys
import zipfile
from pathlib import Path

import lightning
import torch
from safetensors.torch import save_model


def make_model() -> torch.nn.Module:
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 5)
    )
    model[2].weight = model[0].weight
    start = 0
    for name, tensor in model.state_dict().items():
        if name != "2.weight":
            tensor.copy_(torch.arange(start, start + tensor.numel()).view(tensor.shape))
            start += tensor.numel()
    return model


class Wrapped(lightning.LightningModule):
    def __init__(self, settings: argparse.Namespace, folder: Path) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = make_model()


class MakesAFolder:
    """Unpickling it with Python's own module would make the folder "ran"."""

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return os.mkdir, ("ran",)


def save_script(model: torch.nn.Module, path: Path) -> None:
    """Without the debugging records, which hold the paths of PyTorch's sources."""
    whole = io.BytesIO()
    torch.jit.save(torch.jit.script(model), whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for record in source.infolist():
            if not record.filename.endswith(".debug_pkl"):
                target.writestr(record, source.read(record))


def main(folder: Path) -> None:
    model = make_model()
    weights = model.state_dict()
    torch.save(weights, folder / "state_dict.pt")
    torch.save(weights, folder / "protocol_5.pt", pickle_protocol=5)
    torch.save(model.state_dict(keep_vars=True), folder / "parameters.pt")
    torch.save(model, folder / "module.pt")
    save_script(model, folder / "script.pt")
    save_model(model, str(folder / "model.safetensors"))
    torch.save(weights, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({"weight": torch.eye(2).to_sparse()}, folder / "sparse.pt")

    # Views into larger tensors, in another dtype, among other things.
    views = {name: torch.stack([-each, each], -1).half()[..., 1] for name, each in weights.items()}
    views["0.weight"] = weights["0.weight"].t().contiguous().bfloat16().t()
    cycle: list[object] = [b"bytes", {1, 2}, 2**70]
    cycle.append(cycle)
    torch.save(
        {"model": views, "epoch": 3, "call": MakesAFolder(), "cycle": cycle}, folder / "nested.pt"
    )

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(Wrapped(argparse.Namespace(rate=0.5), Path("data")))
    trainer.save_checkpoint(folder / "lightning.ckpt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
