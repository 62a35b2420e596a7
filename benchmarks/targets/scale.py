"""Wide data, streamed data, and how cost grows at ten times the rows, the columns or the batch."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import jaxmv as mv

from .. import data, peers, problems
from ..harness.jobs import Job
from ..harness.verdicts import Faster, MemoryAtMost, MemoryUnder, TimeAtMost
from ..ours import JAX32, JAX64, NUMPY, ours
from .fits import batch_size, cca_rows, ml

_LINEAR = (TimeAtMost(12), MemoryAtMost(12))  # Ten times, with room for the caches that a larger job outgrows.
_QUADRATIC = (TimeAtMost(120), MemoryAtMost(120))
_GRID = (0.01, 0.1, 0.5, 0.9, 1.0)


def _wide(p: int) -> list[Job]:
    def quarter_of_data(columns: int) -> list[MemoryUnder]:
        cells = 500 * columns
        return [MemoryUnder(8 * cells / 4, on=(NUMPY.name, JAX64.name)), MemoryUnder(4 * cells / 4, on=JAX32.name)]

    others = [peers.sklearn_factors(10)]
    return [
        ml("wide", 500, p, 10, others, targets=[*problems.faster(5), *quarter_of_data(p)]),
        ml("wider", 500, 10 * p, 10, others, targets=[TimeAtMost(12), *quarter_of_data(10 * p)], baseline="wide"),
    ]


def _cross_validation(n: int, p: int, q: int) -> Job:
    contenders = [*ours(partial(mv.cca_cv, shrinkage=_GRID, n_folds=5)), peers.cca_zoo_search(_GRID, 5)]
    title = f"`cca_cv`, {n}×({p:,}+{q}), a 5×5 grid, 5 folds"
    return Job("cca-cv", title, partial(data.two_blocks, n, p, q), contenders, targets=[Faster(10)])


def _streaming(n: int, chunk_rows: int = 50_000) -> Job:
    """A few chunks in memory take turns, so that neither a disk nor a random generator is timed."""

    def stream(*chunks: Any) -> Iterator[Any]:
        return islice(cycle(chunks), n // chunk_rows)

    contenders = [
        *ours(lambda *chunks: mv.moments(stream(*chunks))),
        peers.bare_products(lambda *chunks: sum(chunk.T @ chunk for chunk in stream(*chunks))),
    ]
    return Job(
        "streaming",
        f"`moments` of {n:,}×100, in chunks of {chunk_rows:,} rows",
        lambda: tuple(data.factor_rows(chunk_rows, 100, 10, batch=4)[0]),
        contenders,
        targets=[TimeAtMost(1.5, "bare BLAS", on="NumPy"), MemoryUnder(500e6)],
    )


def _tenfold(quick: bool) -> list[Job]:
    both, bfi, n = (NUMPY, JAX32), partial(data.resampled, "bfi", 10), 10 * cca_rows(quick)
    linear = {"interfaces": both, "targets": _LINEAR}
    return [
        ml("ml-rows", 20_000, 100, 10, baseline="ml-medium", **linear),
        ml("ml-columns", 2000, 1000, 10, interfaces=both, targets=_QUADRATIC, baseline="ml-medium"),
        ml("ml-members", 300, 12, 3, batch=10 * batch_size(quick), baseline="ml-batch", **linear),
        problems.cca(
            "cca-rows", f"CCA, {n:,}×(100+100)", partial(data.two_blocks, n, 100, 100), [], baseline="cca", **linear
        ),
        problems.polychoric("polychoric-rows", "polychorics, 28,000×25", bfi, [], baseline="polychoric", **linear),
        problems.full_information(
            "fiml-rows", "full-information ML, 28,000×25", bfi, alone=True, baseline="fiml", **linear
        ),
    ]


def jobs(quick: bool) -> list[Job]:
    return [
        *_wide(2000 if quick else 20_000),
        _cross_validation(100, 200, 50) if quick else _cross_validation(300, 1000, 200),
        _streaming(500_000 if quick else 10_000_000),
        *_tenfold(quick),
    ]
