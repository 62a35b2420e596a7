"""The likelihood-ratio test of a fit, and the indices that follow from it."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    at_most,
    constant,
    diagonal,
    full,
    namespace,
    nan_unless,
    outer,
    total,
)
from .._arrays.kernels import kernel
from .._arrays.records import record, static, updated
from .._model.algebra import low_rank, n_variables
from .._moments.moments import Moments, is_unrepaired
from .._report.summary import Grid, Report, Summarized, chi_square_line, figure, whole
from .._solvers.distributions import chi_square_tail, noncentrality
from .._solvers.matrix_functions import root
from .._structured.estimates import to_divisor_n
from .fitted import Fitted, fit_statistics, of_first_group, over_groups

CLASSICAL = "likelihood ratio"


@record
class GoodnessOfFit(Summarized):
    """What ``fit.goodness_of_fit()`` returns. A statistic that is not valid for the fit is NaN.

    Attributes:
        chi_square, df: The likelihood ratio against unrestricted moments. Each pair of columns that is never seen
            together takes one degree of freedom away, and is left out of SRMR.
        scaled_chi_square, p_value, test: The statistic that is referred to χ² on ``df``, the result, and its name.
            By default it is the residuals' sum of squares, scaled by how the rows vary, and derivatives hold that
            scale fixed. For ordinal items it is lavaan's, and ``test`` says if p allows for more than that does.
        baseline_chi_square, baseline_df: The same test of uncorrelated variables, on which CFI and TLI rest.
        log_likelihood, aic, bic, n_parameters: As in lavaan, means count with empty cells, clusters or their own model.
            Under ``l1`` zeros do not count, and AIC and BIC take the greatest likelihood that those zeros allow.
        rmsea, rmsea_interval: With its 90% interval, (..., 2).
        cfi, tli, srmr: SRMR is over the lower triangle, diagonal included, and over the means where those count.
        robust_cfi, robust_tli, robust_rmsea: Without the misfit that non-normal rows add. NaN unless rows were given.
    """

    chi_square: Array
    df: Array
    p_value: Array
    baseline_chi_square: Array
    baseline_df: Array
    log_likelihood: Array
    aic: Array
    bic: Array
    n_parameters: Array
    rmsea: Array
    rmsea_interval: Array
    cfi: Array
    tli: Array
    srmr: Array
    scaled_chi_square: Array
    robust_cfi: Array
    robust_tli: Array
    robust_rmsea: Array
    test: str = static(default=CLASSICAL)
    _why: str = static(default="")

    def _is_single(self) -> bool:
        return self.chi_square.ndim == 0

    def _report(self) -> Report:
        low, high = map(figure, self.rmsea_interval)
        rows = {
            "RMSEA": f"{figure(self.rmsea)} [{low}, {high}]",
            "CFI": figure(self.cfi),
            "TLI": figure(self.tli),
            "SRMR": figure(self.srmr),
            "log-likelihood": figure(self.log_likelihood, 2),
            "AIC": figure(self.aic, 2),
            "BIC": figure(self.bic, 2),
        }
        if np.isfinite(self.robust_rmsea):
            robust = {"RMSEA": self.robust_rmsea, "CFI": self.robust_cfi, "TLI": self.robust_tli}
            rows |= {f"robust {name}": figure(value) for name, value in robust.items()}
        return Report(
            "Goodness of fit", [likelihood_ratio_line(self), Grid(list(rows), {"value": list(rows.values())})]
        )


def likelihood_ratio_line(result: Any) -> str:
    """Of a test of one fit, or of two."""
    why = result._why or "the model has no valid χ² for these data"
    if np.isnan(result.chi_square) and np.isnan(result.scaled_chi_square):
        return f"No likelihood-ratio test: {why}."
    line = chi_square_line(result.scaled_chi_square, result.df, result.p_value)
    if result.test == CLASSICAL:
        return f"Likelihood-ratio test: {line}."
    if np.isnan(result.chi_square):
        return f"Test ({result.test}): {line}. No likelihood ratio: {why}."
    return f"Test ({result.test}): {line}; unscaled χ²({whole(result.df)}) = {figure(result.chi_square, 2)}."


def explained(result: GoodnessOfFit, why: str) -> GoodnessOfFit:
    """With the reason that its summary gives if the test is missing."""
    return updated(result, _why=why)


def bartlett_multiplier(n: Array, p: int, m: int) -> Array:
    return n - 1 - (2 * p + 5) / 6 - 2 * m / 3


def known_covariances(fit: Fitted) -> Array:
    """A mask (..., p, p) of the unrestricted covariances that a fit by full information has.

    It has none for a pair that is never seen together, and none at all if their likelihood has no maximum.
    """
    assert fit.internals.moments is not None
    found = fit.internals.moments.internals.converged
    found = full(fit.n_obs.shape, False, fit.n_obs) if found is None else found
    return found[..., None, None] & (fit.internals.shared > 0)


def _root(value: Array) -> Array:
    """With a derivative of zero at zero."""
    return namespace(value).where(value > 0, root(value, value > 0), value)


class Indices(NamedTuple):
    rmsea: Array
    cfi: Array
    tli: Array


def fit_indices(chi_square: Array, df: Array, baseline: Array, baseline_df: Array, size: Array) -> Indices:
    """``size`` is what multiplies the discrepancy, over the number of groups."""
    xp, degrees, excess = namespace(chi_square), at_least(df, 1.0), at_least(chi_square - df, 0.0)
    worst = xp.maximum(baseline - baseline_df, excess)
    return Indices(
        _root(excess / (degrees * size)),
        at_most(1 - excess / xp.where(worst == 0, 1.0, worst), 1.0),
        (baseline / baseline_df - chi_square / degrees) / (baseline / baseline_df - 1),
    )


class Ratios(NamedTuple):
    """What the test and the indices follow from."""

    chi_square: Array
    df: Array
    baseline_chi_square: Array
    baseline_df: Array
    size: Array  # As for ``fit_indices``.
    srmr: Array


def from_ratios(
    misfit: Ratios, log_likelihood: Array, n_parameters: Array, n_obs: Array, gain: Any = 0.0
) -> GoodnessOfFit:
    """AIC and BIC take the log-likelihood plus the ``gain``."""
    chi_square, df, baseline, baseline_df, size, srmr = misfit
    xp, degrees = namespace(chi_square), at_least(df, 1.0)
    limits = noncentrality(chi_square[..., None], degrees[..., None], constant([0.95, 0.05], n_obs))
    limits, nan = xp.where(xp.isnan(chi_square)[..., None], math.nan, limits), xp.full_like(df, xp.nan)
    return GoodnessOfFit(
        chi_square=chi_square,
        df=df,
        p_value=chi_square_tail(chi_square, degrees),
        baseline_chi_square=baseline,
        baseline_df=baseline_df,
        log_likelihood=log_likelihood,
        aic=2 * n_parameters - 2 * (log_likelihood + gain),
        bic=n_parameters * xp.log(n_obs) - 2 * (log_likelihood + gain),
        n_parameters=n_parameters,
        rmsea_interval=_root(limits / (degrees * size)[..., None]),
        srmr=srmr,
        scaled_chi_square=chi_square,
        robust_cfi=nan,
        robust_tli=nan,
        robust_rmsea=nan,
        **fit_indices(chi_square, df, baseline, baseline_df, size)._asdict(),
    )


def squared_residuals(sample: Array, fitted: Array, known: Array | None = None) -> Array:
    """Their sum over the distinct covariances that are ``known``, or else all, in units of the sample's deviations."""
    xp, inverse_sd = namespace(fitted), diagonal(sample) ** -0.5
    squares = ((sample - fitted) * outer(inverse_sd, inverse_sd)) ** 2
    if known is not None:
        squares = nan_unless(xp.any(known, axis=(-2, -1)), xp.where(known, squares, 0.0))
    return (total(squares) + xp.sum(diagonal(squares), axis=-1)) / 2


def srmr_of(
    moments: Moments, mean: Array, covariance: Array, known: Array | None, n_moments: Array, has_means: Array
) -> Array:
    """Of a fitted ``mean`` and ``covariance``, over the ``n_moments`` that are ``known``, or else all."""
    xp, variances = namespace(covariance), diagonal(moments.covariance)
    of_means = xp.sum((moments.mean - mean) ** 2 / variances, axis=-1) / to_divisor_n(moments.n_obs)
    return _root((squared_residuals(moments.covariance, covariance, known) + has_means * of_means) / n_moments)


def _srmr(fit: Fitted, n_pairs: Array, has_means: Array) -> Array:
    if (moments := fit.internals.moments) is None:
        return over_groups(fit, n_pairs) * math.nan
    covariance = low_rank(fit).dense() * outer(fit.scale, fit.scale)
    known = known_covariances(fit) if fit.internals.full_information else None
    each = srmr_of(moments, fit.mean, covariance, known, n_pairs + n_variables(fit) * (1 + has_means), has_means)
    return each if fit.internals.n_groups == 1 else over_groups(fit, fit.n_obs * each) / over_groups(fit, fit.n_obs)


@kernel
def goodness(
    fit: Fitted, *, bartlett: bool, valid: bool, has_likelihood: bool, n_parameters: Any, means: bool
) -> GoodnessOfFit:
    """``valid`` is whether the method and the kind of moments have a likelihood theory.

    ``means`` is whether those count as parameters even if no cell is empty.
    """
    xp, internals, n_groups = namespace(fit.loadings), fit.internals, fit.internals.n_groups
    p, m = n_variables(fit), fit.n_factors
    statistics, sizes, n = fit_statistics(fit), fit.n_obs, over_groups(fit, fit.n_obs)
    n_pairs, n_missing = xp.zeros_like(sizes) + p * (p - 1) / 2, internals.n_missing
    if internals.full_information:  # A pair that is never seen together is no parameter of the unrestricted model.
        assert internals.moments is not None
        n_pairs, n_missing = n_pairs - total(as_float(internals.shared == 0, n)) / 2, internals.moments.n_missing
    has_means = full(sizes.shape, float(means), n) if means or n_missing is None else as_float(n_missing > 0, n)
    gain = 0.0
    if fit.ignores_constants:  # Each ignored variable had a uniqueness and m loadings.
        n_parameters = n_parameters - (fit.loadings.shape[-2] - p) * (m + 1)
    if internals.selection is not None:
        n_parameters, gain = internals.selection.n_parameters, n * internals.selection.gain
    baseline_df = over_groups(fit, n_pairs)
    df = baseline_df + (n_groups * p - n_parameters)
    multipliers, of_baseline = (bartlett_multiplier(sizes, p, k) if bartlett else sizes for k in (m, 0))
    testable = (sizes > p) & (multipliers > 0) & internals.extracted & valid & is_unrepaired(internals.moments)
    chi_square, baseline = (
        nan_unless(df > 0, over_groups(fit, xp.where(testable, a, xp.nan)))
        for a in (multipliers * statistics.discrepancy, of_baseline * statistics.baseline)
    )
    srmr = _srmr(fit, n_pairs, has_means)
    misfit = Ratios(chi_square, df, baseline, baseline_df, over_groups(fit, multipliers) / n_groups, srmr)
    log_likelihood = over_groups(fit, sizes * statistics.log_likelihood) if has_likelihood else xp.full_like(n, xp.nan)
    return from_ratios(misfit, log_likelihood, n_parameters + n_groups * p * of_first_group(fit, has_means), n, gain)
