"""The statistics by which a user's structure is tested."""

import math
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, at_least, diagonal, namespace, nan_unless, total
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse, inverse_factor, solve
from .._arrays.records import updated
from .._influence.reading import RowReader
from .._influence.residuals import Whitening
from .._influence.spread import spread_of
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._moments.sample import standardized
from .._solvers.distributions import chi_square_tail
from .._structured.confirmatory import bordered
from .._structured.estimates import to_divisor_n
from .._structured.specification import unrotated_table
from .._structured.user_information import identification_from
from .._structured.user_model import Form, Implied, dense
from .fitted import FitStatistics
from .goodness import GoodnessOfFit, Ratios, from_ratios, srmr_of
from .scaled import Misfit, evenness_of, misfit_of_moments

_MOST_SLOPES, _MOST_WORK = 2**23, 2e10  # Numbers, and multiplications: 64 MB, and about a second.


class Scaled(NamedTuple):
    """What a fit keeps of its rows for its default test; NaN if it kept nothing."""

    misfit: Array  # T.
    expected: Array  # t: what T would be on average, in rows like these, if the model held.
    degrees: Array = None  # As in a ``Misfit``.


def can_scale(form: Form, rows: Observations) -> bool:
    slopes = form.tree.size * form.p**2
    work = slopes * (rows.blocks[0].shape[-2] + form.tree.size)
    return form.method == "ml" and not rows.are_sparse and slopes <= _MOST_SLOPES and work <= _MOST_WORK


def second_moments(fitted: Implied, n_obs: Array, has_means: bool) -> Array:
    """With divisor n, about the fitted mean. With means they have a row and a column for the constant."""
    covariance = dense(fitted.covariance) * to_divisor_n(n_obs)[..., None, None]
    return bordered(covariance, namespace(n_obs).zeros_like(fitted.mean)) if has_means else covariance


def slopes_of_moments(slopes: Implied, n_obs: np.ndarray) -> np.ndarray:
    """(parameters, p, p), on the host: those of ``second_moments``, from those of the mean and of Σ."""
    found = slopes.covariance * to_divisor_n(n_obs)
    if slopes.mean is not None:
        found = np.pad(found, ((0, 0), (0, 1), (0, 1)))
        found[:, -1, :-1] = found[:, :-1, -1] = slopes.mean
    return found


def scaled_statistic(rows: Observations, moments: Moments, fitted: Implied, slopes: Implied, reach: Array) -> Scaled:
    """As for ``cfa``, on the host. ``slopes`` are the derivatives of the ``fitted`` moments."""
    assert fitted.mean is not None
    n, p = moments.n_obs, len(fitted.mean)
    has_means, incomplete = slopes.mean is not None, rows.empty is not None
    matrix = inverse_factor(second_moments(fitted, n, has_means))
    tangents = (matrix @ slopes_of_moments(slopes, n) @ matrix.T).reshape(len(reach), -1)
    found = identification_from(tangents @ tangents.T / 2, reach)
    none = np.zeros((1, p, 0))
    whitening = Whitening(fitted.mean[None], matrix[None], none, none, slopes=tangents[None, found.units > 0])
    table = unrotated_table(p, 0).with_means if has_means else unrotated_table(p, 0)
    reader = RowReader.of(rows, incomplete=incomplete).in_numpy()
    spread = spread_of(whitening, [reader], [rows.design.clusters], n[None], table)
    spread, bias = spread.completed(whitening.information(n[None], table)), n / (n - 1)
    shares = moments.internals.shared / n if incomplete else np.ones((p, p))
    if spread.residual is None:
        value = misfit_of_moments(moments, fitted.mean, matrix, bias, math.nan, 0.0)
    else:
        value = n * np.sum(spread.residual**2) / (2 * bias)
    df = (np.count_nonzero(shares) + p) / 2 + p * has_means - found.rank
    return Scaled(*Misfit.of(value, spread, df, bias, evenness_of(shares[None]))) if df > 0 else Scaled(0.0, 0.0, 1.0)


@kernel
def misfit_of_normal_rows(
    moments: Moments, fitted: Implied, ratio: Array, *, has_means: bool, rounding: float
) -> Array:
    n, matrix = moments.n_obs, inverse_factor(second_moments(fitted, moments.n_obs, has_means))
    return misfit_of_moments(moments, fitted.mean, matrix, n / (n - 1), ratio, rounding)


def _independence_by_gls(moments: Moments) -> Array:
    """The discrepancy of uncorrelated variables, whose variances solve a linear system."""
    xp, precision = namespace(moments.mean), inverse(standardized(moments.covariance)[0])
    own = diagonal(precision)
    return (own.shape[-1] - xp.sum(own * solve(precision * precision, own[..., None])[..., 0], axis=-1)) / 2


class Tested(NamedTuple):
    n_obs: Array
    rank: Array  # Of the Jacobian, with any unrestricted means that were estimated beside the parameters.
    is_valid: Array  # Whether the fit converged, and has a theory.
    statistics: FitStatistics
    fitted: Implied
    moments: Moments | None


@kernel
def goodness_of(fit: Tested, *, form: Form, fiml: bool, clustered: bool) -> GoodnessOfFit:
    """As in ``cfa``, unrestricted means count as parameters with empty cells or clusters."""
    xp, p, n, moments = namespace(fit.n_obs), form.p, fit.n_obs, fit.moments
    n_pairs, srmr, baseline = xp.full_like(n, p * (p - 1) / 2), n * math.nan, fit.statistics.baseline
    counts_means = xp.full_like(n, float(form.has_means or fiml or clustered))
    if moments is not None:
        shared = moments.internals.shared
        known = shared > 0 if fiml and shared is not None else None
        if fiml and not (form.has_means or clustered):  # A member of a batch may be complete.
            counts_means = as_float(moments.n_missing > 0, n)
        n_pairs = n_pairs if known is None else (total(as_float(known, n)) - p) / 2
        n_moments = n_pairs + p * (1 + counts_means)
        srmr = srmr_of(moments, fit.fitted.mean, dense(fit.fitted.covariance), known, n_moments, counts_means)
        srmr = nan_unless(xp.isfinite(baseline), srmr) if fiml else srmr
        baseline = _independence_by_gls(moments) if form.method == "gls" else baseline
    restricted = fit.rank - p * (form.has_means or fiml)  # Parameters beyond one for each mean.
    df, size = n_pairs + p - restricted, n - float(form.method == "gls")
    chi_square, baseline = (
        nan_unless(fit.is_valid & (df > 0) & (n > p), size * at_least(a, 0.0))
        for a in (fit.statistics.discrepancy, baseline)
    )
    misfit = Ratios(chi_square, df, baseline, n_pairs, size, srmr)
    return from_ratios(misfit, n * fit.statistics.log_likelihood, restricted + p * counts_means, n)


@kernel
def with_statistic(result: GoodnessOfFit, misfit: Misfit, is_valid: Array) -> GoodnessOfFit:
    df = at_least(result.df, 1.0)
    scaled = nan_unless(is_valid & (result.df > 0), misfit.as_chi_square(df))
    return updated(result, scaled_chi_square=scaled, p_value=chi_square_tail(scaled, df))
