"""Maximum likelihood with varimax, and CCA."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import data, peers, problems
from ..harness.clock import Timing, measure
from ..harness.jobs import OURS, PEER, Contender, Data, Job, require
from ..harness.verdicts import Faster, FirstCallUnder, Target
from ..ours import ARRAYS, Interface

_ROOT = Path(__file__).parents[2]
_SCRIPT = """
from sys import stdin
import numpy as np
{imports}
x = np.frombuffer(stdin.buffer.read()).reshape{shape}
for m in range(1, 7):
    {fit}
"""


def _targets(numpy: float, jax: float, or_within: float | None = None) -> list[Target]:
    return [*problems.faster(numpy, jax, or_within=or_within), FirstCallUnder(2.5, on="JAX")]


def ml(
    name: str,
    n: int,
    p: int,
    m: int,
    others: Sequence[Contender] = (),
    interfaces: Iterable[Interface] = ARRAYS,
    *,
    batch: int | None = None,
    **job: Any,
) -> Job:
    title = f"{f'{batch:,} fits of ' if batch else ''}ML + varimax, {n:,}×{p:,}, m={m}"
    return problems.ml(name, title, partial(data.factor_rows, n, p, m, batch=batch), m, others, interfaces, **job)


def _ml_peers(m: int) -> list[Contender]:
    return [peers.factanal(m), peers.sklearn_factors(m), peers.statsmodels_factors(m)]


def batch_size(quick: bool) -> int:
    return 100 if quick else 1000


def cca_rows(quick: bool) -> int:
    return 2000 if quick else 20_000


def _whole_process(name: str, role: str, library: str, imports: str, fit: str) -> Contender:
    def run(rows: Data, budget: float) -> tuple[Timing, None]:
        require(library)
        script = _SCRIPT.format(imports=imports, shape=rows[0].shape, fit=fit)
        command = [sys.executable, "-W", "ignore", "-c", script]
        with tempfile.TemporaryDirectory() as cache:
            # An installed package has its bytecode, and a checkout may not, so an untimed run makes it for both sides.
            environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
            start = partial(subprocess.run, command, input=rows[0].tobytes(), cwd=_ROOT, env=environment, check=True)
            start()
            return measure(start, 10 * budget, always_repeat=True)[0]._replace(memory=math.nan), None

    return Contender(name, run, role)


def _fresh_process() -> Job:
    contenders = [
        _whole_process("NumPy", OURS, "numpy", "import jaxmv as mv", "mv.efa(x, m)"),
        _whole_process(
            "scikit-learn",
            PEER,
            "sklearn",
            "from sklearn.decomposition import FactorAnalysis",
            "FactorAnalysis(m, rotation='varimax').fit(x)",
        ),
    ]
    title = "a whole process that imports, then fits m=1 to 6 on 500×25"
    return Job("fresh-process", title, partial(data.factor_rows, 500, 25, 5), contenders, targets=[Faster(1)])


def jobs(quick: bool) -> list[Job]:
    batch, n = batch_size(quick), cca_rows(quick)
    batch_peers = [
        peers.factanal(3, each=True),
        peers.on_first(50, batch, peers.sklearn_factors(3)),
        peers.on_first(50, batch, peers.statsmodels_factors(3)),
    ]
    large_peers = [peers.sklearn_factors(20), peers.gram_products()]  # The others take tens of seconds here.
    return [
        ml("ml-small", 500, 25, 5, _ml_peers(5), targets=_targets(2, 5)),
        ml("ml-medium", 2000, 100, 10, _ml_peers(10), targets=_targets(10, 15)),
        ml("ml-large", *((1000, 300) if quick else (5000, 1000)), 20, large_peers, targets=_targets(4, 4, 1.3)),
        ml("ml-batch", 300, 12, 3, batch_peers, batch=batch, targets=_targets(15, 15)),
        problems.cca(
            "cca",
            f"CCA, {n:,}×(100+100)",
            partial(data.two_blocks, n, 100, 100),
            [*peers.cca_peers(), peers.gram_products()],
            targets=_targets(13, 12, 1.2),
        ),
        _fresh_process(),
    ]
