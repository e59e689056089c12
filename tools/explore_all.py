#!/usr/bin/env python3
"""Runs `lockstep explore` on each strategy and on each shape of mesh, and stops at a failure."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
Scenario = dict[str, Any]
DIMENSIONS = ("replicate", "shard", "tensor", "pipeline")
CHECKPOINTS = [
    {"format": form, "background": background, "every_n_train_steps": 2}
    for form in ("single", "sharded")
    for background in (False, True)
]


def job(strategy: Scenario, ranks: int, checkpoint: Scenario, model: Scenario) -> Scenario:
    nodes = 2 if strategy["name"] == "ddp2" else 1
    return {
        "name": f"{json.dumps(strategy)}, {json.dumps(checkpoint)}",
        "cluster": {"nodes": nodes, "gpus_per_node": ranks // nodes},
        "trainer": {
            "strategy": strategy,
            "num_nodes": nodes,
            "max_steps": 5,
            "seed_each_rank": True,
            "gradient_clip_val": 1,
            "checkpoint": checkpoint,
        },
        "model": {
            "optimizer": {"kind": "adamw", "lr": 0.01},
            "scheduler": {"kind": "cosine", "t_max": 4, "interval": "step", "warm_up": 1},
        }
        | model,
        "data": {"batch_size": 4, "shuffle": True, "train": {"samples": 24}, "val": {"samples": 5}},
    }


def strategies() -> Iterator[Scenario]:
    names = ("single", "dp", "ddp", "ddp2", "ddp_spawn", "ddp_sharded", "ddp_sharded_spawn")
    plain: list[Scenario] = [{"name": name} for name in names]
    zero = [{"name": "zero", "stage": stage} for stage in (1, 2, 3)]
    layers = [{"linear": [8, 8]}, {"batch_norm": 8}, {"dropout": 0.2}, {"linear": [8, 2]}]
    for strategy in (*plain, *zero, {"name": "pipeline", "microbatches": 2}):
        ranks = {"single": 1, "ddp2": 4}.get(strategy["name"], 2)
        for checkpoint in CHECKPOINTS:
            yield job(strategy, ranks, checkpoint, {"layers": layers})


def meshes() -> Iterator[Scenario]:
    """Each choice of dimensions, of size 2, with each stage if it has shards."""
    shape = {"layers": 2, "width": 8, "heads": 2, "vocabulary": 11, "dropout": 0.1}
    model = {"transformer": shape | {"tied_embeddings": True}, "recompute": "selective"}
    checkpoints = itertools.cycle(CHECKPOINTS)
    for sizes in list(itertools.product((1, 2), repeat=len(DIMENSIONS)))[1:]:
        mesh: Scenario = {"name": "mesh", **dict(zip(DIMENSIONS, sizes, strict=True))}
        mesh["microbatches"] = mesh["pipeline"]
        for stage in (1, 2, 3) if mesh["shard"] > 1 else (3,):
            scenario = job(mesh | {"stage": stage}, 2 ** sizes.count(2), next(checkpoints), model)
            scenario["data"]["sequence"] = 4
            yield scenario


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy-seeds", type=int, default=400, help="for each scenario")
    parser.add_argument("--mesh-seeds", type=int, default=80, help="for each scenario")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--lockstep", default=ROOT / "bazel-bin/tools/lockstep", help="the command")
    arguments = parser.parse_args()
    first = arguments.seed
    for kind, seeds in ((strategies, arguments.strategy_seeds), (meshes, arguments.mesh_seeds)):
        for scenario in kind() if seeds else ():
            with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
                json.dump(scenario, file)
                file.flush()
                options = [f"--seed={first}", f"--seeds={seeds}"]
                command = [arguments.lockstep, "explore", file.name, *options]
                if status := subprocess.run(command, check=False).returncode:
                    sys.exit(status)
            first += seeds
    print(f"{first - arguments.seed} seeds found nothing.")


if __name__ == "__main__":
    main()
