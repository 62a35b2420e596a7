"""``likelihood_ratio_test`` of nested fits."""

from functools import partial
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, at_least, epsilon, full, is_traced, nan_unless, to_numpy
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.records import record, static, updated
from .._arrays.workspace import compute
from .._fits.diagnosis import NOT_CONVERGED, no_test, no_theory
from .._fits.fit import FactorFit
from .._fits.fitted import fit_statistics, of_first_group, over_groups, ready_for_tests, statistics_of
from .._fits.goodness import CLASSICAL, likelihood_ratio_line
from .._fits.group_fit import members_of
from .._fits.nested import SCALED_DIFFERENCE, Pair, refuse_better_fit, scaled_difference
from .._fits.own_rows import refuse_new_clusters
from .._fits.routes import Sampling
from .._fits.scaled import is_testable, named
from .._fits.structure_fit import StructureFit
from .._fits.testing import NAMED, correction_from, read_correction
from .._fits.wls_tests import TESTS, name_of_test, read_wls_correction
from .._moments.moments import variables_named
from .._moments.sample import standardized
from .._report.summary import Report, Summarized, without_names
from .._solvers.distributions import chi_square_tail
from .ignored import of_varying_columns
from .spare_factors import N_SIMULATIONS, has_spare_factors, simulated_moments
from .structure_ratio import Compared, Fit, compared
from .wls_difference import added_parameters, shifted_difference, simulated_differences

_SAME = 1e-5  # Between correlations of the same rows: above the tolerance of EM.
_OF_GROUPS = "p is not simulated for groups: test the number of factors in each group by itself"
_TRACED = "p needs a simulation, which traced fits do not allow: call `likelihood_ratio_test` outside jit and vmap"


@record
class LikelihoodRatio(Summarized):
    """The result of ``likelihood_ratio_test``; NaN where the fits have no likelihood theory.

    Attributes:
        chi_square, df: The ratio, and the number of added parameters.
        scaled_chi_square, test: The statistic behind ``p_value``, and its name.
        p_value: From the χ² distribution, unless it is ``simulated``.
    """

    chi_square: Array
    df: Array
    p_value: Array
    scaled_chi_square: Array
    test: str = static(default=CLASSICAL)
    _why: str = static(default="")
    simulated: bool = static(default=False)
    _why_no_p: str = static(default="too few samples of the restricted fit could be fitted to give p")

    def _is_single(self) -> bool:
        return self.chi_square.ndim == 0

    def _report(self) -> Report:
        if np.isnan(self.chi_square) and np.isnan(self.scaled_chi_square):
            return Report(f"No likelihood-ratio test: {self._why or 'the fits have no valid χ²'}.")
        title = likelihood_ratio_line(self).removesuffix(".")
        if not self.simulated:
            return Report(title)
        source = f"p comes from {N_SIMULATIONS} samples of the restricted fit"
        if np.isnan(self.p_value):
            source = self._why_no_p
        return Report(title, [f"With more factors the ratio is not χ², and {source}."])


@kernel
def _test(restricted: FactorFit, unrestricted: FactorFit, *, df: int, valid: bool) -> LikelihoodRatio:
    gap = fit_statistics(restricted).discrepancy - fit_statistics(unrestricted).discrepancy
    converged = of_first_group(restricted, restricted.internals.extracted & unrestricted.internals.extracted)
    chi_square = nan_unless(converged & valid, at_least(over_groups(restricted, unrestricted.n_obs * gap), 0.0))
    degrees = full(chi_square.shape, float(df), chi_square)
    return LikelihoodRatio(chi_square, degrees, chi_square_tail(chi_square, degrees), chi_square)


@kernel
def _by_default(
    result: LikelihoodRatio, restricted: FactorFit, unrestricted: FactorFit, *, pair: Pair
) -> LikelihoodRatio:
    scaled = scaled_difference(restricted, unrestricted, result.chi_square, pair)
    if restricted.internals.full_information:
        scaled = nan_unless(is_testable(restricted) & is_testable(unrestricted), scaled)
    else:
        scaled = nan_unless(result.chi_square >= 0, scaled)
    return updated(result, scaled_chi_square=scaled, p_value=chi_square_tail(scaled, result.df))


def _pair(restricted: FactorFit, full: FactorFit, df: int) -> Pair:
    narrow, wide, p = restricted.internals.recipe.estimator, full.internals.recipe.estimator, full.loadings.shape[-2]
    order = map(restricted.names.index, full.names) if restricted.names and full.names else range(p)
    wide_df = wide.n_groups * p * (p + 1) // 2 - wide.n_parameters(p)
    rounding = max(epsilon(restricted.loadings), epsilon(full.loadings))
    return Pair(narrow.pattern, wide.pattern, df, wide_df, tuple(order), has_spare_factors(narrow, wide), rounding)


def ratio_of(restricted: FactorFit, full: FactorFit, df: int, *, scaled: bool) -> tuple[LikelihoodRatio, Pair | None]:
    """Of likelihood fits that are known to be nested, and of the same rows. A ``scaled`` one is the default test."""
    fits, valid = (without_names(restricted), without_names(full)), not (no_theory(restricted) or no_theory(full))
    result = compute(_test, *fits, df=df, valid=valid)
    if not (scaled and valid and all(fit.internals.moments is not None for fit in fits)):
        return result, None
    pair = _pair(restricted, full, df)
    result = compute(_by_default, result, *fits, pair=pair)
    return updated(result, test=named(SCALED_DIFFERENCE, restricted, full)), pair


@kernel
def _scaled(result: LikelihoodRatio, expected: Array) -> LikelihoodRatio:
    """By the ratio's ``expected`` value. In a small sample its estimate can be negative, and then there is no test."""
    scaled = nan_unless(expected > 0, result.chi_square * result.df / expected)
    return updated(result, scaled_chi_square=scaled, p_value=chi_square_tail(scaled, result.df))


@kernel
def _shifted_tail(ratio: Array, mean: Array, variance: Array) -> Array:
    """From the shifted χ² of that mean and variance, whose far tail falls as a likelihood ratio's does."""
    df = variance / 2
    return chi_square_tail(at_least(ratio - mean + df, 0.0), df)


def _with_simulated_p(result: LikelihoodRatio, statistic: Array, null: tuple[Array, Array]) -> LikelihoodRatio:
    return updated(result, p_value=compute(_shifted_tail, statistic, *null), simulated=True)


def _without_p(result: LikelihoodRatio, why: str) -> LikelihoodRatio:
    return updated(result, p_value=result.p_value * np.nan, simulated=True, _why_no_p=why)


def _same_correlations(first: Fit, second: Fit) -> bool:
    """Of concrete fits. Units do not matter to a likelihood ratio."""
    if (own := first.internals.moments) is None or (other := second.internals.moments) is None:
        return True
    other = variables_named(updated(other, names=second.names), first.names, "`full`")
    tolerance = max(_SAME, epsilon(own.mean) ** 0.5, epsilon(other.mean) ** 0.5)
    a, b = (standardized(to_numpy(moments.covariance))[0] for moments in (own, other))
    return np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)


def _same_data(first: Fit, second: Fit) -> bool:
    if first.mean.shape != second.mean.shape or (first.names and second.names and {*first.names} != {*second.names}):
        return False
    if len({fit.internals.n_groups if isinstance(fit, FactorFit) else 1 for fit in (first, second)}) > 1:
        return False
    if is_traced(first, second):
        return True
    agree = partial(np.allclose, rtol=1e-4, atol=1e-6, equal_nan=True)
    if not agree(to_numpy(first.n_obs), to_numpy(second.n_obs)):
        return False
    if isinstance(first, StructureFit) or isinstance(second, StructureFit):
        return _same_correlations(first, second)
    with jax.ensure_compile_time_eval():  # Concrete fits may be closed over by a traced function.
        own, other = (to_numpy(statistics_of(fit).baseline) for fit in (first, second))
    # Without a baseline there is no ratio either, and EM may have stopped anywhere.
    return agree(own, other) and (np.isnan(own).all() or _same_correlations(first, second))


def _check_same_data(restricted: Fit, full: Fit) -> None:
    if not _same_data(restricted, full):
        raise ValueError("`restricted` and `full` must be fits of the same rows and the same variables.")


def _of_wls(restricted: FactorFit, full: FactorFit, correction: str | None) -> LikelihoodRatio:
    df = added_parameters(restricted, full)
    _check_same_data(restricted, full)
    chi_square, degrees, statistic, for_p = shifted_difference(restricted, full, df, correction)
    p_value = compute(chi_square_tail, for_p, degrees) * (1.0 if correction else np.nan)
    test = name_of_test(full, correction, of_difference=True) if full.internals.n_groups == 1 else TESTS[correction]
    result = LikelihoodRatio(chi_square, degrees, p_value, statistic, test, NOT_CONVERGED)
    if not (correction and has_spare_factors(restricted.internals.recipe.estimator, full.internals.recipe.estimator)):
        return result
    if restricted.internals.n_groups > 1:
        return _without_p(result, _OF_GROUPS)
    return _with_simulated_p(result, for_p, simulated_differences(restricted, full, df, correction))


def _of_structures(found: Compared) -> LikelihoodRatio:
    p_value = compute(chi_square_tail, found.scaled, found.df)
    result = LikelihoodRatio(found.ratio, found.df, p_value, found.scaled, found.test)
    if found.null is not None:
        result = _with_simulated_p(result, found.scaled, found.null)
    return updated(result, _why=found.why, _why_no_p=_TRACED if is_traced(result) else result._why_no_p)


def _of_likelihoods(
    restricted: FactorFit, full: FactorFit, rows: tuple[Any, ...], correction: str | None, sampling: Sampling
) -> LikelihoodRatio:
    fewer, more = (fit.internals.recipe.estimator.n_parameters(fit.loadings.shape[-2]) for fit in (restricted, full))
    if fewer >= more and restricted.internals.selection is full.internals.selection is None:
        raise ValueError(f"`restricted` must have fewer parameters than `full`, but they have {fewer} and {more}.")
    why = no_theory(restricted) or no_theory(full)
    result, pair = ratio_of(restricted, full, more - fewer, scaled=correction == "auto")
    is_visible = result.chi_square.ndim == 0 and not is_traced(result)
    if is_visible and not why and not to_numpy(result.chi_square) > 0:  # A negative ratio is reported as zero.
        ratio = over_groups(full, full.n_obs * (restricted.discrepancy - full.discrepancy))
        refuse_better_fit(float(to_numpy(ratio / over_groups(full, full.n_obs))))
    result = updated(result, _why=why or (no_test(restricted) if no_test(full) != NOT_CONVERGED else NOT_CONVERGED))
    if correction in NAMED and not why:
        narrow, wide = (correction_from(fit, rows, sampling, correction).expected for fit in (restricted, full))
        result = updated(compute(_scaled, result, narrow - wide), test=NAMED[correction])
    if why or not has_spare_factors(restricted.internals.recipe.estimator, full.internals.recipe.estimator):
        return result
    restricted, full, ratio = stop_gradient((restricted, full, result.scaled_chi_square))
    if restricted.internals.n_groups > 1:
        return _without_p(result, _OF_GROUPS)
    if is_traced(restricted, full, ratio):
        return _without_p(result, _TRACED)
    null = simulated_moments(restricted, full, ~np.isnan(to_numpy(ratio)), pair)
    return _with_simulated_p(result, result.scaled_chi_square, null)


@of_varying_columns
def likelihood_ratio_test(
    restricted: Any,
    full: Any,
    *rows: Any,
    correction: str | None = "auto",
    weights: Any = None,
    counts: Any = None,
    groups: Any = None,
    clusters: Any = None,
) -> LikelihoodRatio:
    """Test a model against one that contains it, such as a pattern against unrestricted loadings.

    χ² is n times the difference of the discrepancies: one multiplier for both, whatever each fit prints alone.
    That the models are nested is the caller's claim.

    Fits by "dwls" or "uls" get the scaled and shifted difference of Satorra (2000), which needs no rows.

    If ``full`` has more factors, the ratio is not χ², scaled or not. Both models are then fitted to 200 normal samples
    from ``restricted``, on the host and with a fixed seed, and p comes from the shifted χ² with their ratios' mean and
    variance. Under ``jit`` or ``vmap`` that p is NaN: return the fits, and test them outside. Correlated factors of
    separate variables need no simulation, since merging them leaves a χ².

    Args:
        rows: The fits' own, for the named corrections.
        correction: "auto", which divides χ² by the mean that the fits' rows would give it, and needs no rows; None for
            the classical test; "satorra_bentler" or "yuan_bentler" for the scaled difference of
            Satorra and Bentler (2001), as lavaan's under MLM and MLR.
        weights, counts, groups, clusters: Those of the fits, when their rows are given.

    Returns:
        A ``LikelihoodRatio``, with ``chi_square``, ``df``, ``p_value`` and the name of the ``test``.

    Examples:
        >>> tests = mv.datasets.holzinger()
        >>> model = "visual =~ x1 + x2 + x3; textual =~ x4 + x5 + x6; speed =~ x7 + x8 + x9"
        >>> ratio = mv.likelihood_ratio_test(mv.cfa(tests, model, oblique=False), mv.cfa(tests, model))
        >>> print(ratio.chi_square.round(1), int(ratio.df))
        68.2 3

    References:
        Satorra and Bentler (2001), A scaled difference chi-square test statistic for moment structure analysis.
        Psychometrika 66.
    """
    restricted, full, sampling = members_of(restricted), members_of(full), Sampling(weights, counts, groups, clusters)
    for name, fit in (("restricted", restricted), ("full", full)):
        if not isinstance(fit, FactorFit | StructureFit):
            kind = type(fit).__name__
            raise TypeError(f"`{name}` must be the result of `efa` or `cfa`, or of `fit_structure`, not {kind}.")
    has_structure = isinstance(restricted, StructureFit) or isinstance(full, StructureFit)
    by_wls = not has_structure and (restricted.internals.wls is not None or full.internals.wls is not None)
    if by_wls or correction == "auto":
        if restricted.internals.clustered != full.internals.clustered:
            raise ValueError("Only one of `restricted` and `full` has `clusters`. Fit both with them.")
        refuse_new_clusters(full, clusters if rows else None)
    if by_wls:
        return _of_wls(restricted, full, read_wls_correction(correction, rows, sampling))
    correction = read_correction(correction, rows, sampling)
    if not has_structure:
        restricted, full = ready_for_tests(restricted), ready_for_tests(full)
    _check_same_data(restricted, full)
    if has_structure:
        return _of_structures(compared(restricted, full, rows, correction, sampling))
    return _of_likelihoods(restricted, full, rows, correction, sampling)
