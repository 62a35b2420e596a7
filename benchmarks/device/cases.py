"""Many small fits, one large fit, and a check on the precision of products. All data are float32."""

from functools import partial

import numpy as np

import jaxmv as mv

from .. import data, objectives, peers, problems
from ..harness.jobs import Contender, Job
from ..harness.verdicts import ErrorUnder
from ..ours import fields, ours
from .libraries import INTERFACES

SPEEDUPS_ON_A_GPU = {"many-small": 100, "one-large": 30}

# TF32 keeps ten bits, so with few rows to average over it errs by about 1e-4, and float32 by under 1e-6.
_TF32_ERROR = 1e-5


def shapes(quick: bool) -> dict[str, tuple[tuple[int, ...], int]]:
    """For each fit, the shape of its data and its number of factors."""
    return {
        "many-small": ((200 if quick else 10_000, 300, 12), 3),
        "one-large": ((5000, 200) if quick else (100_000, 2000), 20),
    }


def catalogue(quick: bool) -> dict[str, list[Job]]:
    def fit(name: str, others: list[Contender]) -> Job:
        shape, m = shapes(quick)[name]
        title = f"ML + varimax, {'×'.join(f'{size:,}' for size in shape)}, m={m}"

        def rows() -> tuple[np.ndarray]:
            return (data.rows_of(data.simple_loadings(shape[-1], m), *shape[:-1], dtype=np.float32),)

        return problems.ml(name, title, rows, m, others, INTERFACES)

    sizes = shapes(quick)
    (batch, *_), m = sizes["many-small"]
    one_by_one = [peers.factanal(m, each=True), peers.sklearn_factors(m)]
    products = Job(
        "no-tf32",
        "the covariance of 128×256, against float64",
        partial(data.factor_rows, 128, 256, 4, dtype=np.float32),
        ours(mv.moments, fields("covariance"), INTERFACES),
        objectives.covariance_error,
        [ErrorUnder(_TF32_ERROR)],
    )
    return {
        "speed": [
            fit("many-small", [peers.on_first(500, batch, peer) for peer in one_by_one]),
            fit("one-large", [peers.sklearn_factors(sizes["one-large"][1])]),
        ],
        "precision": [products],
    }
