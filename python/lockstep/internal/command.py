"""Finds the compiled `lockstep` command, and checks that it suits this environment's PyTorch."""

import importlib.metadata
import site
import sys
from pathlib import Path


def require_torch(wanted: str, found: str | None, is_for_gpus: bool = False) -> None:
    """Exits unless the version that was `found` is the CPU build of the one that is `wanted`."""
    if found and found.split("+")[0] == wanted and not is_for_gpus:
        return
    has = f"{'a GPU build of ' if is_for_gpus else ''}PyTorch {found}" if found else "no PyTorch"
    print(
        f"lockstep: this Lockstep was built for the CPU build of PyTorch {wanted}, but "
        f"{sys.executable} has {has}. Install that build, or install Lockstep again from its "
        "source beside a CPU build of the version that you want.",
        file=sys.stderr,
    )
    sys.exit(2)


def find_command() -> str:
    """A wheel has it in the package, and tools/with_python beside the package's user site."""
    folder = Path(__file__).parents[1] / "bin"
    if not folder.exists():
        return str(Path(site.getuserbase()) / "bin/lockstep")
    # The command itself links LibTorch, and would fail to start with another.
    found = next((each.version for each in importlib.metadata.distributions(name="torch")), None)
    require_torch((folder / "torch_version").read_text(), found)
    return str(folder / "lockstep")
