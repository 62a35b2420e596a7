"""The default test of a fit by maximum likelihood: its misfit T, over the mean t that a true model would give it.

T is the reweighted least-squares statistic of Browne (1974), n ‖Σ^(−1/2) S Σ^(−1/2) − I‖²/2. Unlike the likelihood
ratio it does not grow with p/n, and with empty cells it needs no unrestricted model.
"""

from typing import Any, NamedTuple

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    diagonal,
    eye,
    is_traced,
    namespace,
    nan_unless,
    outer,
    to_numpy,
    total,
)
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.records import updated
from .._influence.spread import Spread
from .._model.algebra import n_variables, varying
from .._model.parameter_table import ParameterTable
from .._moments.moments import Moments
from .._solvers.distributions import chi_square_tail
from .._structured.confirmatory import bordered
from .._structured.estimates import to_divisor_n
from .fitted import Fitted, fit_statistics, of_first_group, over_groups, with_group_axis
from .goodness import GoodnessOfFit, bartlett_multiplier
from .spread import Estimates, whitening_of

SCALED, ASSUMING_NORMAL = "scaled residuals", ", assuming normal rows"
_ROUNDING = 0.1  # Of a residual's standard error. Moments that are rounded more coarsely cannot show T.


def has_rows(fit: Fitted) -> bool:
    """Whether the fit's test allows for the distribution of its rows. Under a trace that cannot be seen."""
    spread = fit.internals.spread
    return spread is not None and (is_traced(spread.mean) or bool(to_numpy(spread.mean).any()))


def named(name: str, *fits: Fitted) -> str:
    return name if all(map(has_rows, fits)) else name + ASSUMING_NORMAL


class Misfit(NamedTuple):
    value: Array  # T.
    mean: Array  # t.
    degrees: Array | None = None  # Of the χ² whose shape T has, where the residuals vary unequally.

    @classmethod
    def of(cls, value: Array, spread: Spread, df: Any, bias: Array, evenness: Array | None) -> "Misfit":
        """On the scale on which normal rows give it a mean of ``df``: fitting the means raises T by the ``bias``."""
        mean = namespace(value).where(spread.mean == 0, df, spread.mean / bias)
        if spread.variance is not None:
            return cls(value, mean, 2 * spread.mean**2 / spread.variance)
        return cls(value, mean, None if evenness is None else df * evenness)

    def as_chi_square(self, df: Array) -> Array:
        """The same quantile of χ² on ``df``, by the cube roots of Wilson and Hilferty (1931)."""
        xp, ratio = namespace(df), nan_unless(self.mean > 0, self.value / self.mean)
        if self.degrees is None:
            return ratio * df
        degrees = at_least(xp.minimum(self.degrees, df), 1.0)
        root = 1 - 2 / (9 * df) + xp.sqrt(degrees / df) * (ratio ** (1 / 3) - 1 + 2 / (9 * degrees))
        return df * at_least(root, 0.0) ** 3


def evenness_of(shares: Array) -> Array:
    """With empty cells, a residual's variance follows the share (..., groups, p, p) of rows that show its pair."""
    xp, shares = namespace(shares), shares * (1 - eye(shares.shape[-1], shares))
    count, first, second = (xp.sum(total(a), axis=-1) for a in (as_float(shares > 0, shares), shares, shares * shares))
    return stop_gradient(first * first / (second * count))


def _shares_of_pairs(fit: Fitted) -> Array:
    shares = fit.internals.shared / fit.n_obs[..., None, None]
    if (varies := varying(fit)) is not None:
        shares = shares * outer(as_float(varies, shares), as_float(varies, shares))
    return with_group_axis(fit, shares, 2)


def misfit_of_moments(
    moments: Moments, mean: Array, matrix: Array, bias: Array, ratio: Array, rounding: float
) -> Array:
    """T of each group, with the fitted ``mean`` and the whitening ``matrix``.

    Where columns nearly determine each other, whitening magnifies the ``rounding`` of float32. The fit has taken its
    likelihood ``ratio`` before that, which then stands for T.
    """
    xp, n_obs = namespace(mean), moments.n_obs
    sample = moments.covariance * to_divisor_n(n_obs)[..., None, None]
    sample = sample if matrix.shape[-1] == mean.shape[-1] else bordered(sample, moments.mean - mean)
    residuals = matrix @ sample @ matrix.mT - eye(matrix.shape[-1], matrix)
    magnified = rounding * xp.max(xp.sum(matrix * matrix, axis=-2) * diagonal(sample), axis=-1)
    return xp.where(magnified * xp.sqrt(n_obs) < _ROUNDING, n_obs * total(residuals * residuals) / (2 * bias), ratio)


def misfit_of(fit: Fitted, df: Any, pattern: ParameterTable | None, rounding: float) -> Misfit:
    """The fit has been rounded to the unit ``rounding``."""
    xp, spread, moments, m = namespace(fit.n_obs), fit.internals.spread, fit.internals.moments, fit.n_factors
    assert spread is not None and moments is not None
    n, sizes = over_groups(fit, fit.n_obs), with_group_axis(fit, fit.n_obs)
    bias = n / (n - (1 + m if pattern is None else pattern.n_groups))
    whitening = whitening_of(Estimates.of(fit), pattern=pattern)
    if spread.kept is not None and pattern is not None:
        spread = spread.completed(stop_gradient(whitening).information(stop_gradient(sizes), pattern), rounding)
    if spread.residual is not None:
        value = xp.vecdot(sizes, total(spread.residual**2)) / (2 * bias)
    else:
        ratio = bartlett_multiplier(fit.n_obs, n_variables(fit), m) * fit_statistics(fit).discrepancy
        matrix, own = whitening.matrix, bias[..., None]
        if fit.internals.n_groups == 1:
            matrix, own = matrix[..., 0, :, :], bias
        value = over_groups(fit, misfit_of_moments(moments, fit.mean, matrix, own, ratio, rounding))
    evenness = evenness_of(_shares_of_pairs(fit)) if fit.internals.full_information else None
    return Misfit.of(value, spread, df, bias, evenness)


def with_derivative_of(statistic: Array, ratio: Array) -> Array:
    """A ``statistic`` that has no derivative of its own, with that of a fixed multiple of the likelihood ``ratio``."""
    ratio = namespace(ratio).where(ratio > 0, ratio, 1.0)
    return stop_gradient(statistic) * (ratio / stop_gradient(ratio))


def is_testable(fit: Fitted) -> Array:
    """Of a fit by full information, whether or not an unrestricted model has a maximum."""
    too_small = over_groups(fit, as_float(~(fit.n_obs > n_variables(fit)), fit.n_obs))
    return of_first_group(fit, fit.internals.extracted) & (too_small == 0)


@kernel
def with_scaled_test(
    result: GoodnessOfFit, fit: Fitted, *, pattern: ParameterTable | None, rounding: float
) -> GoodnessOfFit:
    df = at_least(result.df, 1.0)
    scaled = misfit_of(fit, df, pattern, rounding).as_chi_square(df)
    if fit.internals.full_information:
        scaled = nan_unless(is_testable(fit) & (result.df > 0), with_derivative_of(scaled, result.chi_square))
    else:
        scaled = nan_unless(result.chi_square >= 0, scaled)
    return updated(result, scaled_chi_square=scaled, p_value=chi_square_tail(scaled, df))
