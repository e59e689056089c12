"""What the peer scripts measure with. Rank 0 is the main process, so world N uses N processes."""

import json
import os
import socket
from pathlib import Path
from typing import Any

STEPS, BATCH = 20, 2
QUIET_TRAINER = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def use_loopback() -> None:
    """Set up a single-threaded 127.0.0.1 rendezvous; children inherit the port."""
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    if "PEER_PORT" not in os.environ:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            os.environ["PEER_PORT"] = str(probe.getsockname()[1])
    os.environ["MASTER_PORT"] = os.environ["PEER_PORT"]


def process_age() -> float:
    """Seconds since this process started, including interpreter start-up and imports."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    return round(uptime - ticks / os.sysconf("SC_CLK_TCK"), 2)


def memory_mb() -> list[float]:
    """This process's peak RSS and current PSS (shared pages split among their users)."""

    def field(file: str, name: str) -> float:
        return int(Path("/proc/self", file).read_text().split(name)[1].split()[0]) / 1024

    return [field("status", "VmHWM:"), field("smaps_rollup", "\nPss:")]


def tree_memory() -> dict[str, int]:
    """Sum memory over the ranks of the default process group (a collective)."""
    import torch
    import torch.distributed as dist

    total = torch.tensor(memory_mb())
    dist.all_reduce(total)
    return {"peak_rss_sum_mb": round(total[0].item()), "pss_sum_mb": round(total[1].item())}


def report(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)
