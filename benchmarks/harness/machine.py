"""What the figures were measured on."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

from .formats import bullets
from .r import r_versions

_OURS = ("jaxmv", "numpy", "scipy", "jax")
_OTHERS = ("torch", "pandas", "polars", "scikit-learn", "statsmodels", "cca-zoo", "semopy")


def processor() -> str:
    with contextlib.suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return platform.processor() or platform.machine()


def _versions(packages: tuple[str, ...]) -> list[str]:
    found = [f"Python {platform.python_version()}"]
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return found


def describe(*, peers: bool = True) -> str:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = "one thread" if os.environ.get("OMP_NUM_THREADS") == "1" else f"all threads on {usable} of them"
    hardware = f"{processor()} ({platform.system()}, {platform.machine()}), {os.cpu_count()} CPUs; {threads}"
    versions = _versions(_OURS + _OTHERS) + r_versions() if peers else _versions(_OURS)
    return bullets([f"Hardware: {hardware}.", f"Versions: {', '.join(versions)}."])
