"""The likelihood ratio of two fits, of which at least one is of a user's structure."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, at_least, constant, epsilon, is_traced, namespace, nan_unless, to_numpy
from .._arrays.kernels import kernel
from .._arrays.linalg import cholesky
from .._arrays.workspace import compute
from .._fits import diagnosis, structure_goodness
from .._fits.fit import FactorFit
from .._fits.fitted import statistics_of
from .._fits.goodness import CLASSICAL
from .._fits.nested import SCALED_DIFFERENCE, difference_by_spare_factors, difference_of, refuse_better_fit
from .._fits.routes import Sampling
from .._fits.scaled import ASSUMING_NORMAL, Misfit, has_rows, misfit_of
from .._fits.structure_fit import StructureFit
from .._fits.structure_fitted import read_own_rows
from .._fits.structure_goodness import is_kept
from .._fits.testing import NAMED, correction_from
from .._model.parameter_table import ParameterTable
from .._moments.moments import Moments
from .._report.summary import without_names
from .nulls import wishart_factors
from .spare_factors import N_SIMULATIONS, mean_and_variance, rows_of_a_pair, stay_identified

Fit = FactorFit | StructureFit


class Compared(NamedTuple):
    ratio: Array
    df: Array
    scaled: Array  # The statistic that is tested.
    test: str
    null: tuple[Array, Array] | None  # Its simulated mean and variance, where it is not χ².
    why: str  # There is no test.


class _Degrees(NamedTuple):
    narrow: Array
    wide: Array


class _Side(NamedTuple):
    """What either kind of fit says of itself."""

    method: str
    no_theory: str
    converged: Array
    log_likelihood: Array  # For each observation.
    n_factors: int | None

    @classmethod
    def of(cls, fit: Fit) -> "_Side":
        if isinstance(fit, StructureFit):
            form, likelihood = fit.internals.form, fit.internals.statistics.log_likelihood
            return cls(form.method, structure_goodness.no_theory(fit), fit.converged, likelihood, form.n_factors)
        likelihood = statistics_of(fit).log_likelihood
        return cls("ml", diagnosis.no_theory(fit), fit.internals.extracted, likelihood, fit.n_factors)


def _gap(restricted: Fit, full: Fit) -> Array:
    """In the discrepancy. Where there is no unrestricted model, the likelihoods still differ by as much."""
    gap = restricted.discrepancy - full.discrepancy
    by_likelihood = 2 * (_Side.of(full).log_likelihood - _Side.of(restricted).log_likelihood)
    return namespace(gap).where(namespace(gap).isnan(gap), by_likelihood, gap)


def _has_spare_factors(narrow: _Side, wide: _Side, full: Fit) -> bool:
    if narrow.n_factors is None or wide.n_factors is None or wide.n_factors <= narrow.n_factors:
        return False
    return isinstance(full, StructureFit) or not stay_identified(full.internals.recipe.estimator)


def _misfit(fit: Fit, df: Array) -> Misfit | None:
    if isinstance(fit, StructureFit):
        return structure_goodness.structure_misfit(fit, df)
    if fit.internals.moments is None:
        return None
    pattern = fit.internals.recipe.estimator.pattern
    return compute(_of_factor_fit, without_names(fit), df, pattern=pattern, rounding=epsilon(fit.loadings))


@kernel
def _of_factor_fit(fit: FactorFit, df: Array, *, pattern: ParameterTable | None, rounding: float) -> Misfit:
    return misfit_of(fit, df, pattern, rounding)


@kernel
def _difference(first: Misfit, second: Misfit, ratio: Array, dfs: _Degrees, *, incomplete: bool, spare: bool) -> Array:
    if spare:
        return difference_by_spare_factors(first, second, dfs.narrow - dfs.wide, dfs.wide)
    df = dfs.narrow - dfs.wide
    return difference_of(first, second, ratio, df, dfs.narrow, incomplete).as_chi_square(df)


def _by_default(restricted: Fit, full: Fit, ratio: Array, dfs: _Degrees, *, spare: bool) -> Array | None:
    """The scaled difference, if both fits have a scaled test."""
    first, second = _misfit(restricted, dfs.narrow), _misfit(full, dfs.wide)
    if first is None or second is None:
        return None
    incomplete = any(fit.internals.fiml for fit in (restricted, full) if isinstance(fit, StructureFit))
    scaled = compute(_difference, first, second, ratio, dfs, incomplete=incomplete, spare=spare)
    return nan_unless(ratio >= 0, scaled)


def _simulated(restricted: Fit, full: Fit, dfs: _Degrees | None) -> tuple[Array, Array]:
    """The mean and variance of the ratio in normal samples from ``restricted``; NaN unless it is one concrete fit.

    With ``dfs`` they are of the scaled difference.
    """
    found, n, p = (math.nan, math.nan), restricted.n_obs, restricted.mean.shape[-1]
    if not (n.ndim or is_traced(restricted, full)) and restricted.internals.moments is not None and n > p:
        random = np.random.default_rng(0)
        n = float(rows_of_a_pair(to_numpy(n), to_numpy(restricted.internals.moments.n_missing), p))
        root = cholesky(to_numpy(restricted.covariance).astype(float))
        factors = root @ wishart_factors(random, N_SIMULATIONS, n, p)
        means = to_numpy(restricted.mean) + random.standard_normal((N_SIMULATIONS, p)) @ root.T / n**0.5
        samples = Moments.from_covariance(factors @ factors.mT / (n - 1), n, means, restricted.names)
        fewer, more = restricted.refit(samples), full.refit(samples)
        ratios: Array = n * np.maximum(_gap(fewer, more), 0)
        if dfs is not None:
            ratios = _by_default(fewer, more, ratios, _Degrees(*(float(df) + 0 * ratios for df in dfs)), spare=True)
        found = mean_and_variance(ratios[_Side.of(fewer).converged & _Side.of(more).converged])
    both = constant(found, restricted.n_obs)
    return both[0], both[1]


def _mean_of_ratio(fit: Fit, rows: tuple[Any, ...], sampling: Sampling, name: str) -> Array:
    if isinstance(fit, FactorFit):
        return correction_from(fit, rows, sampling, name).expected
    return structure_goodness.correction_of(fit, read_own_rows(fit, rows, sampling), name).expected


def compared(restricted: Fit, full: Fit, rows: tuple[Any, ...], correction: str | None, sampling: Sampling) -> Compared:
    """The degrees of freedom are the difference of the fits' own, and so of ranks."""
    narrow, wide = _Side.of(restricted), _Side.of(full)
    why = narrow.no_theory or wide.no_theory or "the fits have different methods" * (narrow.method != wide.method)
    dfs = _Degrees(*(fit.goodness_of_fit(correction=None).df for fit in (restricted, full)))
    df, gap, converged = dfs.narrow - dfs.wide, _gap(restricted, full), narrow.converged & wide.converged
    if not (gap.ndim or is_traced(gap, df)):
        if df <= 0:
            raise ValueError(f"`restricted` must have fewer identified parameters than `full`, not {abs(df):.0f} more.")
        if not why and converged:
            refuse_better_fit(gap)
        why = why or diagnosis.NOT_CONVERGED * (not converged)
    size = full.n_obs - float(wide.method == "gls")
    ratio = nan_unless(converged & (df > 0) & (not why), size * at_least(gap, 0.0))
    spare = not why and _has_spare_factors(narrow, wide, full)
    scaled, test = ratio, CLASSICAL
    by_default = _by_default(restricted, full, ratio, dfs, spare=spare) if correction == "auto" and not why else None
    if by_default is not None:
        are_kept = (is_kept(fit) if isinstance(fit, StructureFit) else has_rows(fit) for fit in (restricted, full))
        scaled, test = by_default, SCALED_DIFFERENCE + ASSUMING_NORMAL * (not all(are_kept))
    elif correction in NAMED and not why:
        first, second = (_mean_of_ratio(fit, rows, sampling, correction) for fit in (restricted, full))
        scaled, test = ratio * df / nan_unless(first > second, first - second), NAMED[correction]
    elif correction == "auto" and full.internals.clustered:
        scaled, test = ratio * math.nan, structure_goodness.NONE_FOR_CLUSTERS
    null = _simulated(restricted, full, None if by_default is None else dfs) if spare else None
    return Compared(ratio, df, scaled, test, null, why)
