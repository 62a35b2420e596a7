"""The test, the indices and the modification indices of a fit by weighted least squares."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, at_least, epsilon, is_traced, namespace, nan_unless
from .._arrays.control import slices
from .._arrays.kernels import kernel
from .._arrays.linalg import log_det
from .._arrays.records import updated
from .._arrays.workspace import compute
from .._influence.sandwich import ridge_for
from .._influence.wls import expected_normal_misfit
from .._input import checks
from .._model.parameter_table import INTERCEPT, THRESHOLD, ParameterTable
from .._moments.deviance import normal_deviance
from .._moments.observations import Observations
from .._report.summary import without_names
from .._solvers.distributions import chi_square_tail
from .._structured.layout import layout_of
from .._structured.matrices import values_of
from .._structured.modification import candidates_of, tests_of_scores
from .._structured.pooled import by_row, inverse_by_group
from .._structured.units import Units
from .._structured.wls import AnyWLS, Statistic, as_wls, degrees_of_freedom
from .._structured.wls_search import is_derived
from .._structured.wls_structure import Implied, Movers, Sparse, cells_of, weighted_products
from .diagnosis import NOT_CONVERGED
from .fitted import Fitted, of_first_group, over_groups, with_group_axis
from .goodness import GoodnessOfFit, Indices, Ratios, fit_indices, from_ratios
from .own_rows import (
    agree,
    for_each_member,
    member_of,
    not_own_rows,
    own_observations,
    refuse_rowless,
    rounding_of,
    tolerance_of_correlations,
)
from .routes import Sampling
from .wls_route import root_of_inverse
from .wls_rows import Group, groups_of, influences_of, rows_on_host, sizes_of, units_of

SHIFTED = "scaled and shifted"
TESTS = {"auto": SHIFTED, "scaled_shifted": SHIFTED, "satorra_bentler": "Satorra–Bentler", None: "unscaled"}
_NO_INDICES = Indices(*np.full(3, np.nan))


class Linearized(NamedTuple):
    """The model's statistics to first order around one fit on the host, in ``Units``."""

    units: Units
    implied: Implied
    jacobian: Sparse
    weights: np.ndarray  # (groups, statistics), for all observations.

    @classmethod
    def of(cls, fit: Fitted, table: ParameterTable) -> "Linearized":
        layout, wls = layout_of(table), fit.internals.wls
        units = wls.target.units(layout)
        implied = Implied.of(layout, units.values(layout, (wls.values - units.origin) / units.size))
        weights = with_group_axis(fit, fit.n_obs)[:, None] * wls.target.weights
        return cls(units, implied, implied.jacobian(units), weights)

    def information(self) -> np.ndarray:
        return weighted_products(self.jacobian, self.weights, self.jacobian)


def own_groups(fit: Fitted, estimator: AnyWLS, rows: Observations, missing: str, fit_eps: float) -> list[Group]:
    """The statistics of some rows, after making sure that they are those of this one fit on the host."""
    groups, moments = groups_of(rows_on_host(rows), estimator.codes, missing), fit.internals.moments
    assert moments is not None
    sizes, covariances = with_group_axis(fit, fit.n_obs), with_group_axis(fit, moments.covariance, 2)
    tolerance = tolerance_of_correlations(sizes.sum(), max(fit_eps, rounding_of(rows)))
    deviations = fit.internals.wls.target.deviations
    seen = np.array([group.moments.covariance for group in groups])
    if not (
        agree(sizes_of(groups), sizes, 1e-4 * sizes)
        and agree(seen, covariances, tolerance * np.outer(deviations, deviations))
    ):
        raise not_own_rows([group.rows for group in groups], fit.n_obs)
    return groups


def scaled(statistic: Statistic, df: Array, correction: str | None) -> Array:
    """To the mean of χ² on ``df`` and, by default, to its variance too (Asparouhov and Muthén, 2010)."""
    value, trace, trace_of_square = statistic
    if TESTS[correction] != SHIFTED:
        return value if correction is None else value * df / trace
    return at_least((value - trace) * namespace(value).sqrt(df / trace_of_square) + df, 0.0)


def read_wls_correction(correction: Any, rows: tuple[Any, ...], sampling: Sampling) -> str | None:
    refuse_rowless(rows, sampling)
    return correction and checks.choice("correction", correction, filter(None, TESTS))


@kernel
def _goodness(
    fit: Fitted, robust: Indices | None, *, df: int, n_parameters: int, correction: str | None
) -> GoodnessOfFit:
    xp, wls, n_groups, p = namespace(fit.n_obs), fit.internals.wls, fit.internals.n_groups, fit.loadings.shape[-2]
    n_obs, is_valid = over_groups(fit, fit.n_obs), of_first_group(fit, fit.internals.extracted) & (df > 0)
    degrees, of_baseline, count = (xp.full_like(n_obs, a) for a in (df, n_groups * p * (p - 1) / 2, n_parameters))
    model, baseline = nan_unless(is_valid, (wls.model, wls.baseline))
    statistics = scaled(model, degrees, correction), degrees, scaled(baseline, of_baseline, correction), of_baseline
    result = from_ratios(Ratios(*statistics, n_obs / n_groups - 1, wls.srmr), n_obs * xp.nan, count, n_obs)
    result = updated(result, chi_square=model.value, baseline_chi_square=baseline.value)
    if correction == "auto":
        corrected = nan_unless(is_valid, scaled(wls.corrected, degrees, correction))
        result = updated(result, p_value=chi_square_tail(corrected, at_least(degrees, 1.0)))
    if correction is None:  # The sum of squares is no χ².
        result = updated(result, p_value=n_obs * xp.nan)
    if robust is None:
        return result
    robust = nan_unless(is_valid, robust)
    return updated(result, robust_cfi=robust.cfi, robust_tli=robust.tli, robust_rmsea=robust.rmsea)


def indices_on_scale_of(wide: Fitted, narrow: Fitted) -> Indices:
    """The ``wide`` fit's, with its misfit T − tr(UV) multiplied as that of the ``narrow`` one is.

    The multiplier, √(df / tr(UVUV)), changes with every restriction, even a true one, and T − tr(UV) does not.
    """
    df, narrow_df = (degrees_of_freedom(as_wls(fit.internals.recipe.estimator)) for fit in (wide, narrow))

    def of_one(_: tuple[int, ...], wide: Fitted, narrow: Fitted) -> Indices:
        wls, n_groups, p = wide.internals.wls, wide.internals.n_groups, wide.loadings.shape[-2]
        if not wide.internals.extracted.all():
            return _NO_INDICES
        excess = (wls.model.value - wls.model.trace) * np.sqrt(narrow_df / narrow.internals.wls.model.trace_of_square)
        n_pairs = n_groups * p * (p - 1) / 2
        baseline = scaled(wls.baseline, n_pairs, "auto")
        return fit_indices(*np.array([df + excess * (df > 0), df, baseline, n_pairs, wide.n_obs.mean() - 1]))

    return for_each_member(of_one, wide, narrow)


def _robust_indices(fit: Fitted, estimator: AnyWLS, groups: list[Group], df: int) -> Indices:
    """From how far the likelihood ratio of the polychorics is above its mean. With groups they count as lavaan does."""
    wls, cells, sizes, table = fit.internals.wls, cells_of(estimator.table), sizes_of(groups), estimator.table
    layout, n_pairs = layout_of(table), len(groups) * cells.is_pair.sum()
    is_margin = layout.of_parameters(np.array([row.op in (THRESHOLD, INTERCEPT) for row in table.rows]))
    of_pairs = df if len(groups) == 1 else n_pairs - np.sum(~is_margin & ~is_derived(layout))
    if not all(estimator.categories) or of_pairs <= 0:
        return _NO_INDICES
    linear = Linearized.of(fit, estimator.table)
    fitted = np.where(cells.is_unit, 1.0, linear.implied.fitted)
    root = root_of_inverse(linear.information(), wls.movable)
    sample, implied = wls.target.statistics[:, cells.place], fitted[:, cells.place]
    baseline = -log_det(sample)
    misfit = normal_deviance(implied, sample) + baseline - len(cells.place)
    influences = influences_of(groups, units_of(wls.target, estimator))
    expected = expected_normal_misfit(influences, linear.weights, linear.jacobian, root, cells, fitted)
    ratio, mean, excess = sizes @ misfit, sizes @ expected[0], sizes @ baseline - sizes.sum() * expected[1].sum()

    def indices(degrees: float) -> Indices:
        numbers = ratio - mean * degrees / of_pairs + degrees, degrees, excess + n_pairs, n_pairs, sizes.mean()
        return fit_indices(*np.array(numbers))

    return indices(df)._replace(rmsea=indices(of_pairs).rmsea)


def _robust_from(fit: Fitted, rows: tuple[Any, ...], sampling: Sampling, df: int) -> Indices:
    recipe, read = fit.internals.recipe, own_observations(fit, rows, sampling)
    estimator = as_wls(recipe.estimator)

    def of_one(index: tuple[int, ...], one: Fitted) -> Indices:
        if np.isnan(one.n_obs).any():
            return _NO_INDICES
        groups = own_groups(one, estimator, member_of(read, index), recipe.missing, epsilon(fit.loadings))
        return _robust_indices(one, estimator, groups, df)

    return for_each_member(of_one, fit)


def name_of_test(fit: Fitted, correction: str | None, *, of_difference: bool = False) -> str:
    """The statistic is always lavaan's. This says where the p-value of one concrete fit is not."""
    wls = fit.internals.wls
    if correction != "auto" or is_traced(wls) or wls.inflation.ndim:
        return TESTS[correction]
    if wls.inflation > 1:
        return f"{SHIFTED}, with p for heavy tails"
    is_small = not of_difference and wls.corrected.trace_of_square != wls.model.trace_of_square
    return f"{SHIFTED}, with p for a small sample" if is_small else SHIFTED


def wls_goodness(fit: Fitted, rows: tuple[Any, ...], correction: Any, sampling: Sampling) -> GoodnessOfFit:
    correction, estimator = read_wls_correction(correction, rows, sampling), as_wls(fit.internals.recipe.estimator)
    df = degrees_of_freedom(estimator)
    count = estimator.n_groups * int((~cells_of(estimator.table).is_unit).sum()) - df
    robust = _robust_from(fit, rows, sampling, df) if rows else None
    result = compute(_goodness, without_names(fit), robust, df=df, n_parameters=count, correction=correction)
    test = name_of_test(fit, correction)
    return updated(result, test=test, _why=NOT_CONVERGED if df else "the model has no degrees of freedom")


def wls_score_tests(fit: Fitted) -> tuple[Array, Array]:
    """Each candidate's expected fall in the unscaled statistic, and its expected change in the data's units."""
    estimator = as_wls(fit.internals.recipe.estimator)
    table = estimator.table
    rows, *_, chosen = candidates_of(table)
    movers = Movers.of(table, rows, chosen)

    def of_one(_: tuple[int, ...], one: Fitted) -> tuple[np.ndarray, np.ndarray]:
        layout, wls, sizes = layout_of(table), one.internals.wls, units_of(one.internals.wls.target, estimator)
        linear = Linearized.of(one, table)
        # In the data's units, slopes are those of the unstandardised statistics.
        plain, weights = Implied.of(layout, values_of(layout, wls.values)), linear.weights / sizes**2
        slopes = plain.slopes(movers)
        free = plain.slopes().multiply(by_row(layout, wls.movable * 1.0).ravel()).tocsr()
        between = inverse_by_group(layout, plain.gauss_newton(free, weights), ridge_for(weights))
        crossed, taken = (slopes.T @ free.multiply(weights.reshape(-1, 1))).tocsr(), np.zeros(len(chosen))
        for group, inverse_of_group in enumerate(between):
            count, own = len(inverse_of_group), np.flatnonzero(movers.groups == group)
            for some in (own[where] for where in slices(len(own), count)):
                cross = crossed[some][:, group * count : (group + 1) * count]
                taken[some] = cross.multiply(cross @ inverse_of_group).sum(axis=1)
        minimised = linear.weights - wls.target.weights  # With n − 1 for n.
        gradient = slopes.T @ (minimised / sizes * (linear.implied.fitted - wls.target.statistics)).ravel()
        return tests_of_scores(2 * gradient, 2 * slopes.power(2).T @ weights.ravel(), 2 * taken)

    return for_each_member(of_one, fit)
