"""Contenders in R. R times them itself, so neither its start nor the transfer of data counts."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .clock import SLOW_SECONDS, Timing
from .jobs import Data, NotInstalledError
from .workers import TIME_LIMIT_SECONDS

_CLOCK = Path(__file__).with_name("clock.R")
_VERSIONS = """
cat(paste("R", getRversion()), "\\n")
for (name in c("psych", "GPArotation", "lavaan"))
  if (nzchar(system.file(package = name))) cat(name, format(packageVersion(name)), "\\n")
"""


def _rscript(*arguments: str | Path) -> str:
    if shutil.which("Rscript") is None:
        raise NotInstalledError("R")
    done = subprocess.run(["Rscript", *arguments], capture_output=True, text=True, timeout=0.9 * TIME_LIMIT_SECONDS)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def r_versions() -> list[str]:
    try:
        return [line.strip() for line in _rscript("-e", _VERSIONS).splitlines()]
    except NotInstalledError:
        return []


def measure_in_r(script: Path, peer: str, options: dict[str, Any], data: Data, budget: float) -> tuple[Timing, Any]:
    """Time the entry ``peer`` of the list that ``script`` evaluates to. Its answer comes back as arrays."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index, array in enumerate(data):
            np.asarray(array, float).ravel(order="F").tofile(folder / f"{index + 1}.bin")
        request = {"peer": peer, "options": options, "shapes": [array.shape for array in data]}
        (folder / "request.json").write_text(json.dumps(request | {"budget": budget, "slow": SLOW_SECONDS}))
        _rscript(_CLOCK, script, folder)
        if (folder / "missing").exists():
            raise NotInstalledError(f"R's {(folder / 'missing').read_text().strip()}")
        reply = json.loads((folder / "reply.json").read_text())
    return Timing(*reply["timing"]), tuple(np.array(part, float) for part in reply["answer"]) or None
