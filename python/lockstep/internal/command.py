"""Finds the compiled `lockstep` command."""

import site
import sys
from pathlib import Path


def find_command() -> str:
    """A wheel has it in the package, and tools/with_python beside the package's user site."""
    for folder in (Path(__file__).parents[1], Path(site.getuserbase())):
        if (command := folder / "bin/lockstep").exists():
            return str(command)
    sys.exit("lockstep: this package lacks its compiled command. Install it again with pip.")
