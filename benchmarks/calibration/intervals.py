"""Coverage of 95% intervals. The truth is the same fit of the population's covariance."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import jaxmv as mv

from . import designs
from .studies import COVERAGE, OVERFITTED, Rate, Study

N_ROWS = 500
N_RESAMPLES = 299
_BATCH = 250


class Model(NamedTuple):
    """A population and its fit.

    Attributes:
        fit: Of the joined rows or of moments, given the true fit to align to, or None.
        free: For each field, an index of the parameters that are estimated.
        n_x: The width of the first block of a CCA.
    """

    description: str
    covariance: np.ndarray
    fit: Callable[[Any, Any], Any]
    free: dict[str, Any]
    n_x: int | None = None

    def blocks(self, x: np.ndarray) -> list[np.ndarray]:
        return np.split(x, [self.n_x] if self.n_x else [], axis=-1)


def _exploratory(method: str, rotation: str, p: int = 9) -> Model:
    def fit(data: Any, truth: Any) -> Any:
        found = mv.efa(data, p // 3, method=method, rotation=rotation)
        return found if truth is None else found.align(truth.loadings)

    oblique, free = rotation != "varimax", {"loadings": ..., "uniquenesses": ...}
    if oblique:
        free["factor_correlation"] = np.tril_indices(p // 3, -1)
    description = f"`efa`, {method} + {rotation}, p={p}, m={p // 3}"
    return Model(description, designs.factor_covariance(0.3 * oblique, p), fit, free)


def _confirmatory() -> Model:
    free = {"loadings": designs.PATTERN, "uniquenesses": ..., "factor_correlation": np.tril_indices(3, -1)}
    return Model("`cfa`, p=9, m=3", designs.factor_covariance(0.3), lambda data, _: mv.cfa(data, designs.PATTERN), free)


def _canonical() -> Model:
    return Model(
        "`cca`, 4+3 variables, correlations 0.7 and 0.4",
        designs.canonical_covariance([0.7, 0.4], 4, 3),
        lambda data, _: mv.cca_from_moments(data if isinstance(data, mv.Moments) else mv.moments(data), 4, 2),
        dict.fromkeys(["correlations", "x_weights", "x_loadings", "y_loadings"], ...),
        n_x=4,
    )


def _normal_theory(random: np.random.Generator, model: Model, truth: Any, x: np.ndarray) -> list[Any]:
    return [mv.standard_errors(model.fit(x, truth)).interval()]


def _robust(random: np.random.Generator, model: Model, truth: Any, x: np.ndarray) -> list[Any]:
    return [mv.standard_errors(model.fit(x, truth), *model.blocks(x)).interval()]


def _bootstrap(random: np.random.Generator, model: Model, truth: Any, x: np.ndarray) -> list[Any]:
    """It takes one fit at a time."""
    resample = partial(mv.bootstrap, n_resamples=N_RESAMPLES)
    return [
        resample(model.fit(rows, truth), *model.blocks(rows), seed=int(random.integers(2**31))).interval() for rows in x
    ]


def _coverage(
    model: Model, draw: Callable, find_intervals: Callable, random: np.random.Generator, replications: int
) -> list[Rate]:
    truth, intervals = model.fit(mv.Moments.from_covariance(model.covariance), None), []
    for start in range(0, replications, _BATCH):
        x = draw(random, model.covariance, min(_BATCH, replications - start), N_ROWS)
        intervals += find_intervals(random, model, truth, x)

    def rate(field: str, free: Any) -> Rate:
        true = getattr(truth, field)
        low, high = np.concatenate([getattr(each, field).reshape(2, -1, *true.shape) for each in intervals], axis=1)
        covered = np.where(np.isnan(low + high), np.nan, (low <= true) & (true <= high))
        return Rate(f"`{field}`", np.array([each[free] for each in covered]), COVERAGE)

    return [rate(field, free) for field, free in model.free.items()]


def _overfitted(draw: Callable, find_intervals: Callable, random: np.random.Generator, replications: int) -> list[Rate]:
    def fit(x: np.ndarray, _: Any) -> Any:
        return mv.cca(x[..., :10], x[..., 10:], 1)

    def rate(label: str, correlations: list[float]) -> Rate:
        model = Model("", designs.canonical_covariance(correlations, 10, 10), fit, {}, n_x=10)
        intervals = find_intervals(random, model, None, draw(random, model.covariance, replications, 100))
        low, high = np.concatenate([each.correlations.reshape(2, -1) for each in intervals], axis=1)
        covered = (low <= correlations[0]) & (correlations[0] <= high)
        return Rate(f"first correlation, {label}", np.where(np.isnan(low + high), np.nan, covered), OVERFITTED)

    alone = [rate(f"{first:g}, the rest 0", [first]) for first in (0.0, 0.4, 0.7)]
    return [*alone, rate("0.7, with two more of 0.7", [0.7] * 3)]


def studies() -> list[Study]:
    models = {
        "varimax": _exploratory("ml", "varimax"),
        "geomin": _exploratory("ml", "geomin"),
        "minres": _exploratory("minres", "oblimin"),
        "cfa": _confirmatory(),
        "cca": _canonical(),
    }
    small = {"varimax": _exploratory("ml", "varimax", 6), "cca": _canonical()}
    ways = [
        ("normal", "normal theory", designs.normal, _normal_theory, models),
        ("robust", "robust, normal data", designs.normal, _robust, models),
        ("heavy", f"robust, t({designs.TAIL_DEGREES}) data", designs.heavy_tailed, _robust, models),
        ("bootstrap", f"{N_RESAMPLES} bootstraps", designs.normal, _bootstrap, small),
    ]
    return [
        Study(f"{name}-{way}", f"{model.description}, n={N_ROWS}; {how}", partial(_coverage, model, draw, intervals))
        for way, how, draw, intervals, chosen in ways
        for name, model in chosen.items()
    ] + [
        Study(f"cca-overfitted-{way}", f"`cca`, 10+10 variables, n=100; {how}", partial(_overfitted, draw, intervals))
        for way, how, draw, intervals, _ in ways
    ]
