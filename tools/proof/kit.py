"""The libraries that the proof needs beside LibTorch, for a machine that cannot fetch them."""

import json
import shutil
from pathlib import Path

# Their libraries need only glibc 2.17, and the libstdc++ of GCC 11.
PACKAGES = {"fmt", "gtest", "nlohmann_json", "yaml-cpp"}


def pack(environment: Path, kit: Path) -> int:
    """Copies them out of a conda environment, and returns their size in bytes."""
    shutil.rmtree(kit, ignore_errors=True)
    size = 0
    for record in environment.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if package["name"] not in PACKAGES:
            continue
        for name in package["files"]:
            if name.startswith(("include/", "lib/", "share/cmake/")) and "pkgconfig" not in name:
                (kit / name).parent.mkdir(parents=True, exist_ok=True)
                size += shutil.copy2(environment / name, kit / name).stat().st_size
    return size
