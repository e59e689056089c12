"""Generate reference data by running PyTorch, Lightning and TorchMetrics.

Usage: python generate.py --out DIR --seed N [--only NAME ...]

Each JSON file describes its own layout in its "about" field. The seed selects
values, sizes and cases. Only the training data opens sockets, on 127.0.0.1.
"""

from __future__ import annotations

import argparse
import contextlib
import inspect
import json
import logging
import math
import os
import random
import socket
import tempfile
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import lightning
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torchmetrics
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.core import hooks as module_hooks
from lightning.pytorch.plugins.environments import KubeflowEnvironment, LightningEnvironment
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

Json = dict[str, Any]
Env = dict[str, str]

MAX_FILE_BYTES = 300_000
QUIET_TRAINER: Json = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


# Shared helpers


def configure_process() -> None:
    """Make this process quiet, single-threaded and float64 by default."""
    warnings.simplefilter("ignore")
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)


def uniform(rng: random.Random, low: float, high: float, *shape: int, digits: int = 4) -> Any:
    """Return nested lists of short decimals, or one decimal for an empty shape."""
    if not shape:
        return round(rng.uniform(low, high), digits)
    return [uniform(rng, low, high, *shape[1:], digits=digits) for _ in range(shape[0])]


def describe_error(error: Exception) -> Json:
    return {"type": type(error).__name__, "message": str(error)}


def render(value: Any, indent: int = 0) -> str:
    """Serialise as strict JSON, keeping short containers and flat arrays on one line."""
    compact = json.dumps(value, separators=(",", ":"), allow_nan=False)
    if len(compact) <= 160 or not isinstance(value, (dict, list)):
        return compact
    pad = " " * (indent + 1)
    if isinstance(value, dict):
        lines = [f"{pad}{json.dumps(k)}: {render(v, indent + 1)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + "\n" + " " * indent + "}"
    if not any(isinstance(item, (dict, list)) for item in value):
        return compact
    lines = [pad + render(item, indent + 1) for item in value]
    return "[\n" + ",\n".join(lines) + "\n" + " " * indent + "]"


# cluster_env.json

CLUSTER_ENV_ABOUT = """
Each entry of 'cases' is one process's view. Inputs: 'env' is the COMPLETE environment (all else
unset); 'devices' and 'num_nodes' are given to a CPU Trainer with strategy ddp; 'plugin', if
present, is an environment passed explicitly (Kubeflow is never auto-detected); for LSF, 'files'
maps a relative path to its text and 'hostname' is what gethostname() returns. Detection order:
TorchElastic (TORCHELASTIC_RUN_ID set), SLURM (SLURM_NTASKS set, job name not bash or interactive),
LSF, then the default LightningEnvironment, whose world size is devices*num_nodes and whose global
rank is node_rank*devices+local_rank. Output: either 'error' {type,message}, raised while building
the Trainer, or 'expected' with environment (class name), world_size, global_rank, local_rank,
node_rank, main_address, main_port, creates_processes_externally. A field that raises when read is
in 'field_errors' instead. main_port is in neither when it would be a random free port.
'validate_error', if present, is what the launch-time check of devices and num_nodes raises. Error
types and messages are Python's: match the fact of the error. 'peer_bug', if present, marks a
recorded main_address that is NOT the first host of the node list, and gives 'first_host', which is
derived from SLURM's host-list syntax, not run. Host names are invented; nothing was contacted.
"""


def without(env: Env, *names: str) -> Env:
    return {key: value for key, value in env.items() if key not in names}


def cluster_cases(seed: int) -> list[Json]:
    """Build the inputs: fixed scenarios with seeded values, then seeded mixtures."""
    rng = random.Random(f"cluster_env/{seed}")
    nodes, devices = rng.randint(2, 6), rng.choice([2, 3, 4, 8])
    cases: list[Json] = []

    def add(name: str, env: Env, **extra: Any) -> None:
        cases.append({"name": name, "env": env, "devices": devices, "num_nodes": nodes, **extra})

    def text(**values: object) -> Env:
        return {key: str(value) for key, value in values.items()}

    def main() -> Env:
        return text(MASTER_ADDR=f"head{rng.randrange(99)}", MASTER_PORT=rng.randint(20000, 40000))

    def slurm(**extra: object) -> Env:
        node, local = rng.randrange(nodes), rng.randrange(devices)
        return text(
            SLURM_NTASKS=nodes * devices,
            SLURM_NTASKS_PER_NODE=devices,
            SLURM_NNODES=nodes,
            SLURM_PROCID=node * devices + local,
            SLURM_LOCALID=local,
            SLURM_NODEID=node,
            SLURM_JOB_NAME="train",
            SLURM_JOB_ID=rng.randint(100_000, 9_999_999),
            SLURM_NODELIST=f"gpu[{seed}-{seed + nodes - 1}]",
        ) | text(**extra)

    def elastic() -> Env:
        node, local = rng.randrange(1, nodes), rng.randrange(devices)
        return main() | text(
            TORCHELASTIC_RUN_ID=f"run{rng.randrange(999)}",
            WORLD_SIZE=nodes * devices,
            LOCAL_WORLD_SIZE=devices,
            RANK=node * devices + local,
            LOCAL_RANK=local,
            GROUP_RANK=node,
        )

    def kubeflow() -> Env:
        return main() | text(
            KUBERNETES_PORT="tcp://127.0.0.1:443", WORLD_SIZE=nodes, RANK=rng.randrange(1, nodes)
        )

    def lsf() -> tuple[Env, Json]:
        node, local = rng.randrange(nodes), rng.randrange(devices)
        hosts = [f"c{number}" for number in rng.sample(range(99), nodes)]
        lines = ["launch", *(host for host in hosts for _ in range(devices))]
        env = text(
            LSB_JOBID=rng.randint(1000, 999_999),
            LSB_DJOB_RANKFILE="rankfile",
            JSM_NAMESPACE_SIZE=nodes * devices,
            JSM_NAMESPACE_RANK=node * devices + local,
            JSM_NAMESPACE_LOCAL_RANK=local,
        )
        return env, {"hostname": hosts[node], "files": {"rankfile": "\n".join(lines) + "\n"}}

    add("none_single", {}, devices=1, num_nodes=1)
    add("none_multi_device", {}, num_nodes=1)
    add("manual_node_rank", main() | text(NODE_RANK=nodes - 1))
    add("manual_local_rank", main() | text(NODE_RANK=1, LOCAL_RANK=devices - 1))
    add("manual_group_rank", main() | text(GROUP_RANK=1, LOCAL_RANK=0))
    add("manual_node_rank_beats_group_rank", main() | text(NODE_RANK=0, GROUP_RANK=1))

    s = seed
    node_lists = {
        "padded_ranges": (f"n[{s:02}-{s + 2:02},{s + 6:02}]", f"n{s:02}"),
        "suffix": (f"a[{s}-{s + 1}]-ib,b{s + 4}", f"a{s}-ib"),
        "single_host": (f"node-{s}.cluster", f"node-{s}.cluster"),
        "commas": (f"x{s + 7},x{s},y{s}", f"x{s + 7}"),
        "spaces": (f"h{s + 2} h{s}", f"h{s + 2}"),
        "one_in_brackets": (f"g[{s:03}]", f"g{s:03}"),
        "list_then_range": (f"g[{s + 3},{s + 8}-{s + 11}]", f"g{s + 3}"),
        "plain_then_range": (f"p{s},q[{s}-{s + 3}]", f"p{s}"),
        "two_suffixed_groups": (f"a[{s}-{s + 1}]-ib,b[{s + 4}-{s + 5}]-ib", f"a{s}-ib"),
        "two_dimensions": (f"r[{s}-{s + 1}]n[01-04]", f"r{s}n01"),
        "single_then_range": (f"u[{s}],v[{s}-{s + 2}]", f"u{s}"),
    }
    for index in range(3):
        low, width = rng.randint(1, 120), rng.randint(1, 4)
        prefix, suffix = rng.choice(["cn", "dgx-", "r2-n"]), rng.choice(["", "-eth", ".hpc"])
        ranges = f"{low:0{width}}" + rng.choice([f"-{low + 3:0{width}}", f",{low + 9:0{width}}"])
        tail = rng.choice(["", ",login2", ",z[1-2]", ",z[3,5]-ib"])
        first_host = f"{prefix}{low:0{width}}{suffix}"
        node_lists[f"drawn{index}"] = (f"{prefix}[{ranges}]{suffix}{tail}", first_host)
    for name, (node_list, first_host) in node_lists.items():
        add(f"slurm_nodelist_{name}", slurm(SLURM_NODELIST=node_list), first_host=first_host)
    add("slurm_no_nodelist", without(slurm(), "SLURM_NODELIST"))
    add("slurm_short_job_id", slurm(SLURM_JOB_ID=rng.randint(1, 99)))
    add("slurm_job_id_inner_zeros", slurm(SLURM_JOB_ID=f"{rng.randint(11, 99)}000{s % 10}"))
    add("slurm_no_job_id", without(slurm(), "SLURM_JOB_ID"))
    add("slurm_explicit_main", slurm() | main())
    add("slurm_job_name_bash", slurm(SLURM_JOB_NAME="bash"))
    add("slurm_job_name_interactive", slurm(SLURM_JOB_NAME="interactive") | main())
    add("slurm_no_ntasks", without(slurm(), "SLURM_NTASKS"))
    add("slurm_no_ntasks_per_node", without(slurm(), "SLURM_NTASKS_PER_NODE"))
    add("slurm_devices_mismatch", slurm(), devices=devices + 1)
    add("slurm_nodes_mismatch", slurm(), num_nodes=nodes + 1)
    add("slurm_bad_port", slurm(MASTER_PORT=f"port{s}"))

    add("elastic", elastic())
    add("elastic_default_main", without(elastic(), "MASTER_ADDR", "MASTER_PORT"))
    add("elastic_no_group_rank", without(elastic(), "GROUP_RANK"))
    add("elastic_no_run_id", without(elastic(), "TORCHELASTIC_RUN_ID"))
    add("elastic_world_mismatch", elastic(), devices=devices + 1)
    launch = elastic()
    node = launch["GROUP_RANK"]
    one_task_per_node = slurm(
        SLURM_NTASKS=nodes,
        SLURM_NTASKS_PER_NODE=1,
        SLURM_PROCID=node,
        SLURM_NODEID=node,
        SLURM_LOCALID=0,
    )
    add("torchrun_inside_slurm", one_task_per_node | launch)

    plugin = {"plugin": "KubeflowEnvironment", "devices": 1}
    add("kubeflow", kubeflow(), **plugin)
    add("kubeflow_no_port", without(kubeflow(), "MASTER_PORT"), **plugin)
    add("kubeflow_not_detected", kubeflow(), devices=1)

    env, host = lsf()
    add("lsf", env, **host)
    env, host = lsf()
    add("lsf_explicit_main", env | main(), **host)
    add("lsf_unlisted_host", env, **(host | {"hostname": "stranger"}))

    for _ in range(6):
        env, host = lsf()
        launchers = {"slurm": slurm(), "elastic": elastic(), "lsf": env}
        chosen = rng.sample(sorted(launchers), rng.randint(1, 2))
        merged = {key: value for name in chosen for key, value in launchers[name].items()}
        dropped = rng.choice(sorted(merged))
        name = f"mix{len(cases)}_{'_'.join(chosen)}_no_{dropped.lower()}"
        add(name, without(merged, dropped), **(host if "lsf" in chosen else {}))
    return cases


def observe_cluster(case: Json) -> Json:
    """Build a Trainer and read its cluster environment, without ever launching it."""
    try:
        trainer = Trainer(
            strategy="ddp",
            devices=case["devices"],
            num_nodes=case["num_nodes"],
            plugins=[KubeflowEnvironment()] if "plugin" in case else None,
            **QUIET_TRAINER,
        )
    except (KeyError, ValueError, RuntimeError) as error:
        return {"error": describe_error(error)}

    cluster = trainer.strategy.cluster_environment
    fields = ["world_size", "global_rank", "local_rank", "node_rank", "main_address"]
    if not isinstance(cluster, LightningEnvironment) or "MASTER_PORT" in case["env"]:
        fields.append("main_port")
    result: Json = {"expected": {"environment": type(cluster).__name__}}
    for field in [*fields, "creates_processes_externally"]:
        try:
            value = getattr(cluster, field)
            result["expected"][field] = value() if callable(value) else value
        except (KeyError, ValueError) as error:
            result.setdefault("field_errors", {})[field] = describe_error(error)
    try:
        cluster.validate_settings(case["devices"], case["num_nodes"])
    except (KeyError, ValueError) as error:
        result["validate_error"] = describe_error(error)
    return result


def generate_cluster_env(seed: int) -> Json:
    cases = cluster_cases(seed)
    for case in cases:
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.chdir(scratch),
            mock.patch.dict(os.environ, case["env"], clear=True),
            mock.patch("socket.gethostname", return_value=case.get("hostname", "localhost")),
        ):
            for name, content in case.get("files", {}).items():
                Path(name).write_text(content)
            case.update(observe_cluster(case))
        first_host = case.pop("first_host", None)
        if first_host is not None and first_host != case["expected"]["main_address"]:
            case["peer_bug"] = {"first_host": first_host}
    assert not dist.is_initialized()
    return {"about": CLUSTER_ENV_ABOUT, "cases": cases}


# sampler.json

SAMPLER_ABOUT = """
Each entry of 'cases' is torch's DistributedSampler over a dataset of 'size' items for 'world_size'
ranks with 'shuffle', 'seed' and 'drop_last', after set_epoch('epoch'). 'indices'[r] is the
zero-based index sequence of rank r (possibly empty). Rule: start from the order 0..size-1 or, when
shuffling, from 'permutation' = randperm(size) with a fresh CPU generator seeded with seed+epoch
(32-bit mt19937; for i in 0..size-2 swap items i and i + next() % (size-i)). With drop_last, cut the
order to a multiple of world_size; otherwise extend it cyclically to the next multiple. Rank r takes
positions r, r+world_size, and so on. Compare exactly.
"""


def generate_sampler(seed: int) -> Json:
    rng = random.Random(f"sampler/{seed}")
    shapes = [(9 + seed, 3), (4 * (seed + 2), 4), (seed + 1, 2 * seed + 3), (1, seed + 2)]
    shapes += [(0, seed + 1), (seed + 6, 1), (seed + 3, seed + 3)]
    for world in (2, 3, rng.randint(5, 8), rng.randint(16, 64)):
        shapes.append((world * rng.randint(1, 5) + rng.randint(1, world - 1), world))

    cases = []
    for size, world in shapes:
        base = rng.randint(1, 2**31)
        orders = [(False, 0, 0), (False, base, 3), (True, 0, 0), (True, base, 0), (True, base, 1)]
        orders.append((True, rng.randrange(100), rng.randint(2, 50)))
        for shuffle, order_seed, epoch in orders:
            for drop_last in (False, True):
                options = {"shuffle": shuffle, "seed": order_seed, "drop_last": drop_last}
                case: Json = {"size": size, "world_size": world, **options, "epoch": epoch}
                if shuffle:
                    generator = torch.Generator().manual_seed(order_seed + epoch)
                    case["permutation"] = torch.randperm(size, generator=generator).tolist()
                case["indices"] = []
                for rank in range(world):
                    sampler = DistributedSampler(range(size), world, rank, **options)
                    sampler.set_epoch(epoch)
                    case["indices"].append(list(sampler))
                cases.append(case)
    return {"about": SAMPLER_ABOUT, "cases": cases}


# hooks.json

HOOKS_ABOUT = """
Each entry of 'cases' is one call of Trainer.<entry> ('entry' is fit, validate, test or predict) on
one CPU device with one callback and no logger, checkpointing, progress bar or summary. 'trainer'
holds the other Trainer arguments (unlisted ones are defaults), 'batches' the length of each
dataloader, 'manual_optimization' whether training_step itself calls zero_grad, manual_backward and
step (in that order), and 'scheduler' the interval of a StepLR (null: none). 'events' lists every
hook in order of ENTRY, so hooks nested in another follow it: optimizer_step runs a closure that
holds training_step, zero_grad and backward, and therefore appears before them. An event is
[target, hook, stage, current_epoch, global_step, batch_idx]: target is 'module' or 'callback';
stage is the Trainer's running stage (train, sanity_check, validate, test, predict) or null;
batch_idx is null when the hook has no such argument. The module overrides every hook named in
'module_hooks' and the callback every hook in 'callback_hooks'; a hook listed there but absent from
'events' was not called. To test a subset of hooks, filter the events by name. Compare exactly.
"""


def public_methods(*classes: type) -> set[str]:
    members = (member for cls in classes for member in vars(cls).items())
    return {name for name, value in members if inspect.isfunction(value) and name[0] != "_"}


CALLBACK_HOOKS = sorted(public_methods(Callback))
MODULE_HOOKS = sorted(
    public_methods(module_hooks.ModelHooks, module_hooks.DataHooks, module_hooks.CheckpointHooks)
    - {"configure_sharded_model"}  # Deprecated alias that would displace configure_model.
    | {"training_step", "validation_step", "test_step", "predict_step", "backward"}
    | {"configure_callbacks", "configure_optimizers", "configure_gradient_clipping"}
    | {"optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"}
)


class HookModule(LightningModule):
    """The smallest module that supports every Trainer entry point."""

    def __init__(self, case: Json) -> None:
        super().__init__()
        self.case = case
        self.layer = nn.Linear(2, 1)
        self.automatic_optimization = not case["manual_optimization"]

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss = self.layer(batch).sum()
        if not self.automatic_optimization:
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        return loss

    def validation_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.layer(batch).sum()

    test_step = predict_step = validation_step

    def configure_optimizers(self) -> Json:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        if self.case["scheduler"] is None:
            return {"optimizer": optimizer}
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        config = {"scheduler": scheduler, "interval": self.case["scheduler"]}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def loader(self, split: str) -> DataLoader:
        return DataLoader(torch.ones(self.case["batches"][split], 2))

    def train_dataloader(self) -> DataLoader:
        return self.loader("train")

    def val_dataloader(self) -> DataLoader:
        return self.loader("val")

    def test_dataloader(self) -> DataLoader:
        return self.loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self.loader("predict")


def trace_hooks(case: Json) -> list[list[Any]]:
    """Run one Trainer entry point with every hook overridden to log its own entry."""
    events: list[list[Any]] = []

    def recording(target: str, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(original)

        def hook(*args: Any, **kwargs: Any) -> Any:
            batch_idx = signature.bind(*args, **kwargs).arguments.get("batch_idx")
            stage = trainer.state.stage and trainer.state.stage.value
            epoch, step = trainer.current_epoch, trainer.global_step
            events.append([target, name, stage, epoch, step, batch_idx])
            return original(*args, **kwargs)

        hook.__signature__ = signature  # type: ignore[attr-defined]
        return hook

    def subclass(base: type, target: str, names: list[str]) -> type:
        overrides = {name: recording(target, name, getattr(base, name)) for name in names}
        return type(f"Recording{base.__name__}", (base,), overrides)

    callback = subclass(Callback, "callback", CALLBACK_HOOKS)()
    module = subclass(HookModule, "module", MODULE_HOOKS)(case)
    trainer = Trainer(devices=1, callbacks=[callback], **QUIET_TRAINER, **case["trainer"])
    options = {"verbose": False} if case["entry"] in ("validate", "test") else {}
    getattr(trainer, case["entry"])(module, **options)
    return events


def generate_hooks(seed: int) -> Json:
    grow = (seed - 1) % 3
    fit = {"max_epochs": 2 + grow % 2, "num_sanity_val_steps": 2}
    batches = {"train": 2 + grow, "val": 1 + 2 * grow, "test": 2 + grow, "predict": 2 + grow}
    accumulate = fit | {"accumulate_grad_batches": 2 + grow}
    variants: dict[str, Json] = {
        "fit": {"trainer": fit},
        "fit_accumulate": {"trainer": accumulate},
        "fit_accumulate_remainder": {
            "trainer": accumulate,
            "batches": batches | {"train": 3 + grow},
            "scheduler": "step",
        },
        "fit_epoch_scheduler": {"trainer": fit, "scheduler": "epoch"},
        "fit_manual_optimization": {"trainer": fit, "manual_optimization": True},
        **{entry: {"entry": entry} for entry in ("validate", "test", "predict")},
    }
    defaults = {
        "entry": "fit",
        "trainer": {},
        "batches": batches,
        "manual_optimization": False,
        "scheduler": None,
    }
    cases = [{"name": name, **defaults, **variant} for name, variant in variants.items()]
    return {
        "about": HOOKS_ABOUT,
        "module_hooks": MODULE_HOOKS,
        "callback_hooks": CALLBACK_HOOKS,
        "cases": [case | {"events": trace_hooks(case)} for case in cases],
    }


# schedulers.json

SCHEDULERS_ABOUT = """
Each entry of 'cases' attaches torch.optim.lr_scheduler.<scheduler>, built with 'args', to SGD with
learning rate 'base_lr' and momentum 0.9. 'args' includes the defaults that matter. 'lr'[0] is the
rate right after construction and 'lr'[i] the rate after i scheduler steps. OneCycleLR ignores
base_lr and also drives the momentum, recorded likewise in 'momentum'. For ReduceLROnPlateau, step i
(from 1) is given 'metrics'[i-1]. Values are float64; compare with relative tolerance 1e-9 plus
absolute tolerance 1e-15, since torch updates most of them recursively.
"""


def scheduler_specs(rng: random.Random, steps: int) -> list[tuple[str, Json]]:
    def gamma() -> float:
        return uniform(rng, 0.3, 0.95, digits=2)

    first, second, third = sorted(rng.sample(range(1, steps), 3))
    cycle = {"max_lr": gamma(), "total_steps": steps + 1}
    plateau = {"factor": gamma(), "patience": rng.randint(1, 2)}
    absolute = {"threshold_mode": "abs", "threshold": 0.1, "min_lr": 0.03}
    return [
        ("StepLR", {"step_size": 1, "gamma": gamma()}),
        ("StepLR", {"step_size": rng.randint(2, 7), "gamma": gamma()}),
        ("MultiStepLR", {"milestones": [first, second, third], "gamma": gamma()}),
        ("MultiStepLR", {"milestones": [0, second, second], "gamma": gamma()}),
        ("ExponentialLR", {"gamma": gamma()}),
        ("CosineAnnealingLR", {"T_max": steps}),
        ("CosineAnnealingLR", {"T_max": rng.randint(5, 9), "eta_min": 0.001}),
        ("LinearLR", {}),
        ("LinearLR", {"start_factor": 1.0, "end_factor": gamma(), "total_iters": third}),
        ("OneCycleLR", cycle),
        ("OneCycleLR", cycle | {"anneal_strategy": "linear", "pct_start": 0.45, "div_factor": 10}),
        ("OneCycleLR", cycle | {"three_phase": True, "final_div_factor": 100}),
        ("ReduceLROnPlateau", plateau),
        ("ReduceLROnPlateau", plateau | {"mode": "max", "cooldown": 2, "threshold": 0.05}),
        ("ReduceLROnPlateau", plateau | absolute),
    ]


def generate_schedulers(seed: int) -> Json:
    rng = random.Random(f"schedulers/{seed}")
    steps = 24 + 5 * (seed % 7)
    cases = []
    for name, args in scheduler_specs(rng, steps):
        scheduler_type = getattr(torch.optim.lr_scheduler, name)
        defaults = {
            key: parameter.default
            for key, parameter in inspect.signature(scheduler_type).parameters.items()
            if parameter.default not in (inspect.Parameter.empty, None) and key != "last_epoch"
        }
        base_lr = uniform(rng, 0.05, 0.5, digits=3)
        case: Json = {"scheduler": name, "args": defaults | args, "base_lr": base_lr}
        if name == "ReduceLROnPlateau":
            sign = -1 if args.get("mode") == "max" else 1
            trend = [2 + sign * max(1 - 0.12 * i, 0.1) for i in range(steps)]
            case["metrics"] = [uniform(rng, level - 0.08, level + 0.08) for level in trend]

        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=base_lr, momentum=0.9)
        scheduler = scheduler_type(optimizer, **case["args"])
        history = [dict(optimizer.param_groups[0])]
        for step in range(steps):
            optimizer.step()
            scheduler.step(*([case["metrics"][step]] if "metrics" in case else []))
            history.append(dict(optimizer.param_groups[0]))
        for key in ("lr", "momentum") if name == "OneCycleLR" else ("lr",):
            case[key] = [group[key] for group in history]
        cases.append(case)
    return {"about": SCHEDULERS_ABOUT, "cases": cases}


# metrics.json

METRICS_ABOUT = """
'datasets' maps a name to an array of 3 ranks. Each rank is an object of equally long arrays, first
axis = sample; a rank whose arrays are empty never calls update. Each entry of 'cases' builds the
TorchMetrics class 'metric' with 'args' (others default: threshold 0.5 with a strict >, top_k 1,
exact curves without binning, zero_division 0), calls update ONCE in ONE process with the columns
named in 'inputs' of 'dataset' concatenated in rank order, and stores compute() in 'value' (number
or nested array; NaN is the string "nan"). A distributed run must give the same value. Inputs are
float64 or int64. 'dtype' is the type TorchMetrics returned; 'tolerance' is absolute (0: exact) and
is looser where it computes in float32. Datasets: scalar has value and weight; binary has preds
(probabilities, with ties and one exactly 0.5) and target 0/1; in binary_logits preds are logits
(sigmoid applies when any value of an update is outside [0,1], true on every rank); multiclass has
preds [n][classes] (scores in [0,1], no ties in a row, argmax is the prediction) and target [n];
multilabel has preds and target [n][labels]; regression has preds and target (with ties); tokens has
logits preds [n][positions][vocabulary] and target [n][positions]. Suffixes: _empty_rank has one
rank without data; _ignore has targets of -1 to be ignored; _absent has a last class or label that
is never a target and never predicted; _unseen has a last class that is predicted but never a
target. average 'none' gives one value per class. Confusion matrices are [target][prediction], and
[label][target][prediction] for multilabel. Note that macro averages treat absent classes
differently from one metric to another; the 'none' cases show the parts.
"""

IGNORED = -1


def metric_columns(rng: random.Random, name: str, size: int, classes: int) -> Json:
    """Draw the unsplit columns of the dataset called `name`."""
    kind, _, variant = name.partition("_")
    used = classes - 1 if variant in ("absent", "unseen") else classes

    def probability(label: int) -> float:
        return uniform(rng, 0.25 * label, 0.7 + 0.3 * label, digits=1 + rng.randrange(2))

    def ignore(labels: list[Any]) -> list[Any]:
        if isinstance(labels[0], list):
            return [ignore(row) for row in labels]
        return [IGNORED if rng.random() < 0.2 else label for label in labels]

    preds: list[Any]
    target: list[Any]
    if kind == "scalar":
        return {"value": uniform(rng, -9, 9, size), "weight": uniform(rng, 0.1, 3, size)}
    if kind == "regression":
        target = uniform(rng, -2, 2, size, digits=1)
        preds = [uniform(rng, value - 1, value + 1, digits=1) for value in target]
    elif kind == "tokens":
        preds = uniform(rng, -3, 3, size, 3, classes, digits=2)
        target = [[rng.randrange(classes) for _ in range(3)] for _ in range(size)]
    elif kind == "binary":
        target = [rng.randrange(2) for _ in range(size)]
        preds = [0.5, *(probability(label) for label in target[1:])]
        if variant == "logits":
            preds = [round(math.copysign(1.1, p - 0.5) + 4 * (p - 0.5), 2) for p in preds]
    elif kind == "multiclass":
        target = [*range(used), *(rng.randrange(used) for _ in range(size - used))]
        rng.shuffle(target)
        preds = []
        for index, label in enumerate(target):
            row = [score / 100 for score in rng.sample(range(1, 60), classes)]
            winner = label if rng.random() < 0.6 else rng.randrange(used)
            row[classes - 1 if variant == "unseen" and index % 7 == 0 else winner] = uniform(
                rng, 0.61, 0.99, digits=2
            )
            preds.append(row)
    else:
        target = [[rng.randrange(2) * (c < used) for c in range(classes)] for _ in range(size)]
        preds = [[*map(probability, row[:used]), *[0.1] * (classes - used)] for row in target]
    return {"preds": preds, "target": ignore(target) if variant == "ignore" else target}


def metric_specs(name: str, classes: int) -> list[tuple[str, Json, list[str]]]:
    """List (class name, arguments, input columns) for the dataset called `name`."""
    kind, _, variant = name.partition("_")
    pair = ["preds", "target"]
    base: Json = {"ignore_index": IGNORED} if variant == "ignore" else {}
    if kind == "scalar":
        plain: list[tuple[str, Json, list[str]]] = [
            (f"{op}Metric", {}, ["value"]) for op in ("Sum", "Mean", "Min", "Max", "Cat")
        ]
        return [*plain, ("MeanMetric", {}, ["value", "weight"])]
    if kind == "regression":
        errors = ["MeanSquaredError", "MeanAbsoluteError", "R2Score"]
        return [(metric, {}, pair) for metric in [*errors, "PearsonCorrCoef", "SpearmanCorrCoef"]]
    if kind == "tokens":
        return [("Perplexity", base, pair)]

    if kind != "binary":
        base["num_classes" if kind == "multiclass" else "num_labels"] = classes
    specs = [(f"{kind.title()}ConfusionMatrix", base, pair)]
    for metric in ("Accuracy", "Precision", "Recall", "F1Score", "AUROC", "AveragePrecision"):
        averages = ["micro", "macro", "weighted", "none"]
        if kind == "multiclass" and metric in ("AUROC", "AveragePrecision"):
            averages.remove("micro")
        options = [{}] if kind == "binary" else [{"average": average} for average in averages]
        specs += [(kind.title() + metric, base | option, pair) for option in options]
    return specs


def spell_nan(value: Any) -> Any:
    if isinstance(value, list):
        return [spell_nan(item) for item in value]
    return "nan" if math.isnan(value) else value


def metric_result(name: str, args: Json, inputs: list[Tensor]) -> Json:
    home = torchmetrics.text if name == "Perplexity" else torchmetrics
    metric = (getattr(home, name, None) or getattr(torchmetrics.classification, name))(**args)
    metric.update(*inputs)
    value = metric.compute()
    if not value.is_floating_point():
        tolerance = 0.0
    elif name.startswith(("Binary", "Multi", "Spearman")) or value.dtype == torch.float32:
        tolerance = 1e-6
    else:
        tolerance = 1e-10
    dtype = str(value.dtype).removeprefix("torch.")
    return {"value": spell_nan(value.tolist()), "dtype": dtype, "tolerance": tolerance}


def generate_metrics(seed: int) -> Json:
    rng = random.Random(f"metrics/{seed}")
    classes = 3 + seed % 4
    variants = {
        "scalar": [],
        "binary": ["ignore", "logits"],
        "multiclass": ["ignore", "absent", "unseen"],
        "multilabel": ["ignore", "absent"],
        "regression": [],
        "tokens": ["ignore"],
    }
    datasets: Json = {}
    cases = []
    for kind, extras in variants.items():
        for name in [kind, *(f"{kind}_{variant}" for variant in ["empty_rank", *extras])]:
            sizes = [rng.randint(1, 4), rng.randint(7, 11), rng.randint(13, 19)]
            if name.endswith("empty_rank"):
                sizes[0] = 0
            rng.shuffle(sizes)
            columns = metric_columns(rng, name, sum(sizes), classes)
            datasets[name] = [
                {key: rows[sum(sizes[:r]) : sum(sizes[: r + 1])] for key, rows in columns.items()}
                for r in range(3)
            ]
            for metric, args, inputs in metric_specs(name, classes):
                result = metric_result(metric, args, [torch.tensor(columns[k]) for k in inputs])
                cases.append(
                    {"metric": metric, "args": args, "dataset": name, "inputs": inputs, **result}
                )
    return {"about": METRICS_ABOUT, "datasets": datasets, "cases": cases}


# training.json

TRAINING_ABOUT = """
Float64 runs of Lightning's Trainer; world_size 2 and 3 are real processes under Gloo DDP. Model
'mlp' is fc2(tanh(fc1(x))) with fc1 8->16, fc2 16->4 and fc(x) = x*W^T + b; 'mlp_bn' is
fc2(tanh(bn(fc1(x)))) with BatchNorm1d(16) in training mode (eps 1e-5, momentum 0.1, running mean 0
and variance 1 at the start). All weights are FLAT row-major arrays, shaped as in 'shapes'. Every
case starts from 'initial_weights' (mlp ignores bn.*). 'data' has x [n][8], y [n][4] for loss 'mse'
(mean over all elements) and label [n] for 'cross_entropy' (mean over the batch), chosen by a case's
'loss_function'. In each of 'cases', 'batches'[r][b] lists the data rows of batch b on rank r, the
same in each of 'epochs' epochs
(DistributedSampler, no shuffle, padded by wrapping; then batches of 'batch_size', the last short).
'optimizer' and 'optimizer_args' name a torch.optim class (others default: betas 0.9 and 0.999, eps
1e-8, no weight decay, dampening or Nesterov). Gradients are averaged over ranks. Optional keys:
'step_lr' (StepLR stepped after each epoch); 'accumulate' k (each loss is divided by k, EVEN in the
epoch's short last group, which is still stepped); 'clip_norm' c (averaged gradients are scaled by
min(1, c/(norm+1e-6))); 'zero' (ZeroRedundancyOptimizer around the optimizer; 'owned_parameters'[r]
is rank r's shard). Results: 'loss'[r][i] is rank r's local, undivided loss for its i-th batch,
counted across epochs, before the update; 'lr'[s] and 'grad_norm'[s] (global L2, averaged, before
clipping) belong to optimizer step s; 'final_weights' were checked to be bit-identical on all ranks.
For mlp_bn, 'final_buffers'[r] has rank r's running statistics; batch norm is NOT synchronised, but
DDP copies rank 0's buffers to all ranks before each forward pass. A case with
'equals_sync_batch_norm_of' is a ONE-process run whose batch b joins batch b of all ranks of the
named case, in rank order: that case run with synchronised batch norm must reproduce its weights
and buffers, and its 'shard_loss'[r][i] as the loss of rank r. Use absolute tolerance 1e-10.
"""

SHAPES = {
    "fc1.weight": [16, 8],
    "fc1.bias": [16],
    "bn.weight": [16],
    "bn.bias": [16],
    "fc2.weight": [4, 16],
    "fc2.bias": [4],
}


class Mlp(LightningModule):
    """Trains as one case of training.json describes, and records what happens."""

    def __init__(self, case: Json, weights: Json, shards: int) -> None:
        super().__init__()
        self.case, self.shards = case, shards
        self.fc1 = nn.Linear(8, 16)
        self.bn = nn.BatchNorm1d(16) if case["model"] == "mlp_bn" else nn.Identity()
        self.fc2 = nn.Linear(16, 4)
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                parameter.copy_(torch.tensor(weights[name]).view_as(parameter))
        self.record: Json = {"loss": [], "shard_loss": [], "lr": [], "grad_norm": []}

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y, label = batch
        output = self.fc2(torch.tanh(self.bn(self.fc1(x))))
        mse = self.case["loss_function"] == "mse"
        criterion, target = (functional.mse_loss, y) if mse else (functional.cross_entropy, label)
        loss = criterion(output, target)
        parts = zip(output.chunk(self.shards), target.chunk(self.shards), strict=True)
        self.record["loss"].append(loss.item())
        self.record["shard_loss"].append([criterion(*part).item() for part in parts])
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        gradient = torch.cat([parameter.grad.flatten() for parameter in self.parameters()])
        self.record["grad_norm"].append(gradient.norm().item())
        self.record["lr"].append(optimizer.param_groups[0]["lr"])

    def configure_optimizers(self) -> Json:
        kind, args = getattr(torch.optim, self.case["optimizer"]), self.case["optimizer_args"]
        if self.case.get("zero"):
            optimizer = ZeroRedundancyOptimizer(self.parameters(), kind, **args)
            owned = {id(parameter) for parameter in optimizer.optim.param_groups[0]["params"]}
            self.record["owned"] = [name for name, p in self.named_parameters() if id(p) in owned]
        else:
            optimizer = kind(self.parameters(), **args)
        if "step_lr" not in self.case:
            return {"optimizer": optimizer}
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, **self.case["step_lr"])
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def train_rank(case: Json, inputs: Json, rank: int, shards: int = 1) -> Json:
    """Fit one case on this rank and return this rank's record."""
    module = Mlp(case, inputs["initial_weights"], shards)
    dataset = TensorDataset(*(torch.tensor(inputs["data"][key]) for key in ("x", "y", "label")))
    trainer = Trainer(
        strategy="ddp" if case["world_size"] > 1 else "auto",
        devices=case["world_size"],
        precision="64-true",
        max_epochs=case["epochs"],
        accumulate_grad_batches=case.get("accumulate", 1),
        gradient_clip_val=case.get("clip_norm"),
        use_distributed_sampler=False,
        **QUIET_TRAINER,
    )
    trainer.fit(module, DataLoader(dataset, batch_sampler=case["batches"][rank]))
    return module.record | {
        "weights": {name: value.flatten().tolist() for name, value in module.named_parameters()},
        "buffers": {name: value.tolist() for name, value in module.named_buffers()},
    }


def training_worker(rank: int, port: int, cases: list[Json], inputs: Json, scratch: str) -> None:
    configure_process()
    world = cases[0]["world_size"]
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        LOCAL_RANK=str(rank),
        GLOO_SOCKET_IFNAME="lo",
    )
    dist.init_process_group("gloo", rank=rank, world_size=world, timeout=timedelta(seconds=60))
    records = [train_rank(case, inputs, rank) for case in cases]
    Path(scratch, f"{rank}.json").write_text(json.dumps(records))
    dist.barrier()
    dist.destroy_process_group()


def train_distributed(cases: list[Json], inputs: Json) -> list[list[Json]]:
    """Run cases of one world size in real processes; return records as [case][rank]."""
    world = cases[0]["world_size"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        mp.spawn(training_worker, args=(port, cases, inputs, scratch), nprocs=world)
        by_rank = [json.loads(Path(scratch, f"{r}.json").read_text()) for r in range(world)]
    return [list(records) for records in zip(*by_rank, strict=True)]


def merge_records(case: Json, records: list[Json]) -> Json:
    first = records[0]
    for key in ("weights", "lr", "grad_norm"):
        assert all(record[key] == first[key] for record in records), (case["name"], key)
    result = case | {
        "loss": [record["loss"] for record in records],
        "lr": first["lr"],
        "grad_norm": first["grad_norm"],
        "final_weights": first["weights"],
    }
    if first["buffers"]:
        result["final_buffers"] = [record["buffers"] for record in records]
    if "owned" in first:
        result["owned_parameters"] = [record["owned"] for record in records]
    return result


def training_cases(rng: random.Random, size: int, world: int, epochs: int) -> list[Json]:
    shards = [list(DistributedSampler(range(size), world, r, shuffle=False)) for r in range(world)]
    length = len(shards[0])
    # An odd batch count, and a short last batch that is still large enough for batch norm.
    batch_size = next(b for b in range(3, length) if -(-length // b) % 2 and length % b >= 2)
    batches = [[s[i : i + batch_size] for i in range(0, length, batch_size)] for s in shards]

    def sgd() -> Json:
        args = {"lr": uniform(rng, 0.03, 0.1, digits=3), "momentum": rng.choice([0.8, 0.9])}
        return {"optimizer": "SGD", "optimizer_args": args}

    adam = {"optimizer": "Adam", "optimizer_args": {"lr": uniform(rng, 0.005, 0.02)}}
    entropy = {"loss_function": "cross_entropy"}
    variants: dict[str, Json] = {
        "sgd_momentum": sgd(),
        "adam": adam | entropy,
        "adamw_step_lr": {
            "optimizer": "AdamW",
            "optimizer_args": {
                "lr": uniform(rng, 0.005, 0.02),
                "weight_decay": uniform(rng, 0, 0.2),
            },
            "step_lr": {"step_size": 1, "gamma": uniform(rng, 0.3, 0.7, digits=2)},
        },
        "accumulate": sgd() | {"accumulate": 2},
        "clip_norm": sgd() | entropy | {"clip_norm": uniform(rng, 0.75, 0.85, digits=2)},
        "zero_adam": adam | entropy | {"zero": True},
        "batch_norm": sgd() | {"model": "mlp_bn"},
    }
    common = {"world_size": world, "model": "mlp", "loss_function": "mse", "epochs": epochs}
    loading = {"batch_size": batch_size, "batches": batches}
    return [{"name": f"{n}_w{world}", **common, **v, **loading} for n, v in variants.items()]


def train_full_batch(case: Json, inputs: Json) -> Json:
    """Run the one-process equivalent of `case` under synchronised batch norm."""
    world = case["world_size"]
    joined = [[row for part in step for row in part] for step in zip(*case["batches"], strict=True)]
    single = case | {
        "name": f"{case['name']}_full_batch",
        "world_size": 1,
        "batch_size": case["batch_size"] * world,
        "batches": [joined],
        "equals_sync_batch_norm_of": case["name"],
    }
    record = train_rank(single, inputs, rank=0, shards=world)
    shard_loss = [list(losses) for losses in zip(*record["shard_loss"], strict=True)]
    return merge_records(single, [record]) | {"shard_loss": shard_loss}


def generate_training(seed: int) -> Json:
    rng = random.Random(f"training/{seed}")
    size, epochs = (49, 35)[seed % 2], 4 - seed % 2  # Neither size is divisible by 2 or 3.
    weights = {name: uniform(rng, -0.5, 0.5, math.prod(shape)) for name, shape in SHAPES.items()}
    weights["bn.weight"] = uniform(rng, 0.5, 1.5, 16)
    data = {
        "x": uniform(rng, -1.5, 1.5, size, 8),
        "y": uniform(rng, -1, 1, size, 4),
        "label": [rng.randrange(4) for _ in range(size)],
    }
    inputs = {"initial_weights": weights, "data": data}
    results: list[Any] = []
    for world in (2, 3):
        cases = training_cases(rng, size, world, epochs)
        results += map(merge_records, cases, train_distributed(cases, inputs))
        results += [train_full_batch(case, inputs) for case in cases if case["model"] == "mlp_bn"]
    return {"about": TRAINING_ABOUT, "shapes": SHAPES, **inputs, "cases": results}


# Command line

GENERATORS: dict[str, Callable[[int], Json]] = {
    "cluster_env": generate_cluster_env,
    "sampler": generate_sampler,
    "hooks": generate_hooks,
    "schedulers": generate_schedulers,
    "metrics": generate_metrics,
    "training": generate_training,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate reference data as JSON.")
    parser.add_argument("--out", type=Path, required=True, help="output directory")
    parser.add_argument("--seed", type=int, required=True, help="a positive integer")
    parser.add_argument("--only", nargs="+", choices=GENERATORS, default=list(GENERATORS))
    options = parser.parse_args()
    if options.seed < 1:
        parser.error("--seed must be positive")

    configure_process()
    options.out.mkdir(parents=True, exist_ok=True)
    source = ", ".join(f"{m.__name__} {m.__version__}" for m in (torch, lightning, torchmetrics))
    for name in options.only:
        body = GENERATORS[name](options.seed)
        about = " ".join(body.pop("about").split())
        text = render({"source": source, "about": about, "seed": options.seed, **body}) + "\n"
        if len(text) >= MAX_FILE_BYTES:
            raise SystemExit(f"{name}.json would be {len(text)} bytes, over the size limit")
        (options.out / f"{name}.json").write_text(text)
        print(f"{name}.json: {len(body['cases'])} cases, {len(text)} bytes")


if __name__ == "__main__":
    main()
