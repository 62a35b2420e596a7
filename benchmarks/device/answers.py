"""Calls whose float32 answers on a device are held against NumPy's in float64."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import jaxmv as mv
from jaxmv._arrays.arrays import to_numpy

from .. import data

LIMIT = 3e-4

TF32_LIMIT = 1e-5
"""TF32 keeps ten bits, so with few rows to average over it errs by about 1e-4, and float32 by under 1e-6."""


class Check(NamedTuple):
    rows: Callable[[], np.ndarray]
    call: Callable[[Any], Any]


def _rows(n: int, p: int, m: int, **design: Any) -> Callable[[], np.ndarray]:
    return lambda: data.factor_rows(n, p, m, **design)[0]


def _with_holes() -> np.ndarray:
    x = _rows(300, 9, 3)()
    return np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x)


def _discrepancies(x: Any) -> Any:
    """Of the easy members alone: where a weak one has several optima, rounding may choose among them."""
    return mv.efa(x, 3).discrepancy[1::10]


def _aligned(x: Any) -> Any:
    return mv.efa(x[:300], 8).align(mv.efa(x, 8)).loadings


def _errors(x: Any) -> Any:
    return mv.standard_errors(mv.efa(x, 3), x).loadings


def _resampled(x: Any) -> Any:
    return mv.bootstrap(mv.efa(x, 3), x, n_resamples=50).standard_errors.loadings


CHECKS = {
    "batch": Check(_rows(300, 12, 3, batch=8), lambda x: mv.efa(x, 3).loadings),
    "too many factors": Check(_rows(300, 12, 2, batch=8), lambda x: mv.efa(x, 3).discrepancy),
    "a tenth weak": Check(partial(data.partly_weak, 400, 10), _discrepancies),
    "large": Check(_rows(600, 140, 3), lambda x: mv.efa(x, 3, rotation="oblimin").scores(x)),
    "incomplete": Check(_with_holes, lambda x: mv.cfa(x, data.cluster_pattern(9, 3)).loadings),
    "wide": Check(_rows(40, 1100, 3), lambda x: mv.efa(x, 3, method="minres", rotation="geomin").loadings),
    "cca": Check(_rows(600, 80, 3, batch=4), lambda x: mv.cca(x[..., ::2], x[..., 1::2], 3).correlations),
    "cca_loss": Check(_rows(600, 12, 3), lambda x: mv.cca_loss(x[:, ::2], x[:, 1::2])),
    "align": Check(_rows(600, 40, 8), _aligned),
    "standard errors": Check(_rows(300, 12, 3), _errors),
    "bootstrap": Check(_rows(300, 12, 3), _resampled),
}


def error_of(name: str, place: Callable[[np.ndarray], Any]) -> float:
    """The largest difference, relative above one; infinite if the result has another device or dtype than its data."""
    rows, call = CHECKS[name]
    x = rows().astype(np.float32)
    given = place(x)
    found, expected = call(given), call(x.astype(float))
    if found.device != given.device or found.dtype != given.dtype:
        return np.inf
    return np.max(np.abs(to_numpy(found) - expected) / np.maximum(np.abs(expected), 1))


def product_errors(place: Callable[[np.ndarray], Any]) -> tuple[float, float]:
    """Of jaxmv's covariance matrix, and of a control from rows rounded as TF32 rounds them, which must fail."""
    x = data.factor_rows(128, 256, 4, dtype=np.float32)[0]
    rounded = ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    exact = np.cov(x.astype(float).T)
    found, control = (np.abs(to_numpy(mv.moments(place(rows)).covariance) - exact).max() for rows in (x, rounded))
    return found, control
