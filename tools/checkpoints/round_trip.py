"""Opens a checkpoint with torch.load's defaults, and hands weights back to Lockstep."""

import json
import subprocess
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

import torch


def main(program: str, folder: Path) -> None:
    path, weights = folder / "sample.ckpt", folder / "weights.pt"

    def lockstep_reads(*files: Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run([program, *files], capture_output=True, text=True)

    def as_lists(tensors: dict[str, torch.Tensor]) -> dict[str, list[float]]:
        return {name: tensor.double().flatten().tolist() for name, tensor in tensors.items()}

    printed = json.loads(lockstep_reads(path).stdout)
    checkpoint = torch.load(path)
    assert as_lists(checkpoint["state_dict"]) == printed
    assert (checkpoint["epoch"], checkpoint["global_step"]) == (1, 5)
    assert checkpoint["optimizer_states"][0]["state"][0]["exp_avg"].shape == (4, 3)
    print(f"torch.load finds the same {len(printed)} tensors, under", ", ".join(checkpoint))

    doubled = {name: tensor * 2 for name, tensor in checkpoint["state_dict"].items()}
    torch.save(doubled, weights)
    assert json.loads(lockstep_reads(path, weights).stdout) == as_lists(doubled)
    print("Lockstep loads a plain dictionary that Python saved.")

    torch.save(OrderedDict(doubled), weights)
    refusal = lockstep_reads(path, weights)
    assert refusal.returncode == 1 and "dict(" in refusal.stderr, refusal
    print("For an OrderedDict it says:", refusal.stderr.strip())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
