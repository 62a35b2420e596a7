"""Families of rows in which a model of the covariances holds, though normal theory may not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from .designs import normal

_SKEWED_CUTS = ndtri(np.cumsum([0.75, 0.15, 0.07]))
_WITHIN_CLUSTERS = 0.3  # The intraclass correlation.


class Samples(NamedTuple):
    rows: np.ndarray  # (samples, n, p).
    options: dict[str, Any]  # What a fit is told of them.


class Family(NamedTuple):
    """``draw`` takes a generator, a covariance matrix with a unit diagonal, a number of samples, and n."""

    description: str
    draw: Callable[[np.random.Generator, np.ndarray, int, int], Samples]
    most_samples: int = 400
    in_batches: bool = True  # The tests of a batch pad each row to the most empty cells that a member has there.


def _normal(random: np.random.Generator, covariance: np.ndarray, count: int, n: int) -> Samples:
    return Samples(normal(random, covariance, count, n), {})


def _heavy(random: np.random.Generator, covariance: np.ndarray, count: int, n: int) -> Samples:
    return Samples(normal(random, covariance, count, n) / np.sqrt(random.chisquare(7, (count, n, 1)) / 5), {})


def _skewed(random: np.random.Generator, covariance: np.ndarray, count: int, n: int) -> Samples:
    """Cutting keeps a factor model if each factor's variables load alike."""
    return Samples(np.digitize(normal(random, covariance, count, n), _SKEWED_CUTS).astype(float), {})


def _with_empty_cells(random: np.random.Generator, covariance: np.ndarray, count: int, n: int) -> Samples:
    x = normal(random, covariance, count, n)
    x[..., 1:][random.random(x[..., 1:].shape) < expit(x[..., :1] - 2.5)] = np.nan
    return Samples(x, {})


def _weighted(random: np.random.Generator, covariance: np.ndarray, count: int, n: int) -> Samples:
    """Rows whose first and last variables agree are drawn more often, so the model fails without the weights."""
    x = normal(random, covariance, count, 3 * n)
    chances = 0.15 + 0.85 * expit(2 * x[..., 0] * x[..., -1] + x[..., 1])
    drawn = np.argsort(random.random(chances.shape) >= chances, axis=-1, kind="stable")[:, :n]
    return Samples(np.take_along_axis(x, drawn[..., None], 1), {"weights": 1 / np.take_along_axis(chances, drawn, 1)})


def _clustered(random: np.random.Generator, covariance: np.ndarray, count: int, n: int) -> Samples:
    clusters = np.arange(n) * 50 // n
    between, within = normal(random, covariance, count, 50)[:, clusters], normal(random, covariance, count, n)
    return Samples(_WITHIN_CLUSTERS**0.5 * between + (1 - _WITHIN_CLUSTERS) ** 0.5 * within, {"clusters": clusters})


FAMILIES = {
    "normal": Family("normal", _normal),
    "t7": Family("t(7)", _heavy),
    "skewed": Family("items with shares of 75, 15, 7 and 3%", _skewed),
    "empty": Family("10% of cells missing at random", _with_empty_cells, 200, in_batches=False),
    "weights": Family("informative weights", _weighted),
    "clusters": Family("50 clusters, intraclass correlation 0.3", _clustered),
}
