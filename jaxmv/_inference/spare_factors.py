"""The distribution of a likelihood ratio when the fuller model has factors to spare.

Under the restricted model their loadings are not identified, so they are free to chase the largest residual. The
ratio is then greater than a χ² on the number of added parameters, by an amount that has to be simulated.
"""

from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, at_least, to_numpy
from .._arrays.control import slices
from .._arrays.linalg import cholesky
from .._arrays.records import updated
from .._arrays.workspace import Workspace
from .._fits.fitted import Fitted
from .._fits.nested import Pair, scaled_difference
from .._fits.own_rows import for_each_member
from .._fits.pipeline import fit_estimated
from .._model.estimator import Estimator
from .._moments.moments import plain_moments
from .._moments.sample import standardized
from .._report.progress import progress
from .nulls import wishart_factors

N_SIMULATIONS = 200  # The size of a test at 5% then varies by about 1.3 points from one restricted fit to another.


def _first_order(estimator: Estimator) -> int:
    return estimator.m if estimator.pattern is None else int(estimator.pattern.loadings.any(axis=0).sum())


def stay_identified(full: Estimator) -> bool:
    """Whether its factors are correlated and of separate variables. Merged, those just have a correlation of one."""
    return full.pattern is not None and full.oblique and np.sum(full.pattern.loadings, axis=1).max() == 1


def has_spare_factors(restricted: Estimator, full: Estimator) -> bool:
    if stay_identified(full):
        return False
    if restricted.pattern is not None and restricted.pattern.has_higher_order:  # It is a bifactor model in proportion.
        return _first_order(full) > restricted.m
    return _first_order(full) > _first_order(restricted)


def for_simulation(estimator: Estimator) -> Estimator:
    """On the host, and without the rotation, which changes no likelihood."""
    limits = jax.tree.map(lambda a: to_numpy(a).item(), estimator.limits)
    return updated(estimator.with_rotation(None, None), limits=limits)


def mean_and_variance(ratios: Any) -> tuple[float, float]:
    """Of the simulated samples that could be fitted; NaN unless most could."""
    return (np.mean(ratios), np.var(ratios, ddof=1)) if len(ratios) >= N_SIMULATIONS / 2 else (np.nan, np.nan)


def rows_of_a_pair(n_obs: Array, n_missing: Array, p: int) -> Array:
    """About how many show both cells of a typical pair of columns."""
    return at_least(n_obs * (1 - n_missing / (n_obs * p)) ** 2, p + 1.0)


def _simulated(
    estimators: list[Estimator], correlation: np.ndarray, n_obs: float, pair: Pair | None
) -> tuple[float, float]:
    p, random, ratios = len(correlation), np.random.default_rng(0), []
    if not (n_obs > p and np.isfinite(correlation).all()):
        return np.nan, np.nan
    ready = [estimator.prepared(p, Workspace(correlation)) for estimator in estimators]
    for where in progress(slices(N_SIMULATIONS, 16 * p * p), "Simulation"):
        count = where.stop - where.start
        factors = cholesky(correlation) @ wishart_factors(random, count, n_obs, p)
        samples = factors @ factors.mT / (n_obs - 1)
        moments = plain_moments(np.zeros((count, p)), samples, np.asarray(n_obs), np.asarray(n_obs))
        fewer, more = (fit_estimated(moments, estimator, None) for estimator in ready)
        found = n_obs * np.maximum(fewer.discrepancy - more.discrepancy, 0)
        if pair is not None:
            found = scaled_difference(fewer, more, found, pair)
        ratios.extend(found[fewer.internals.extracted & more.internals.extracted])
    return mean_and_variance(ratios)


def simulated_moments(restricted: Fitted, full: Fitted, tested: np.ndarray, pair: Pair | None) -> tuple[Array, Array]:
    """The mean and variance of the ratio in normal samples from ``restricted``, for the members that are ``tested``.

    With a ``pair`` they are of the scaled difference. With empty cells the samples have as many rows as show
    a typical pair of columns.
    """
    estimators = [for_simulation(fit.internals.recipe.estimator) for fit in (restricted, full)]

    def of_one(index: tuple[int, ...], fit: Fitted) -> tuple[float, float]:
        correlation, n_obs = standardized(fit.covariance)[0], fit.n_obs
        if fit.internals.full_information and fit.internals.moments is not None:
            n_obs = rows_of_a_pair(n_obs, fit.internals.moments.n_missing, len(correlation))
        return _simulated(estimators, correlation, float(n_obs), pair) if tested[index] else (np.nan, np.nan)

    return for_each_member(of_one, restricted)
