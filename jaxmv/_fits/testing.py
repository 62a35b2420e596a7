"""``goodness_of_fit``: which statistic a fit is tested by, and lavaan's corrections from the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.arrays import Array, epsilon, is_traced, nan_unless, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import updated
from .._arrays.workspace import compute
from .._influence.corrections import Correction, Normal, Restricted, satorra_bentler, yuan_bentler
from .._influence.rows import SampledRows
from .._input import checks
from .._moments.moments import Moments
from .._report.summary import without_names
from .._solvers.distributions import chi_square_tail
from .._structured.estimates import to_divisor_n
from . import diagnosis
from .fitted import Fitted, over_groups, ready_for_tests
from .goodness import GoodnessOfFit, explained, fit_indices, goodness
from .kept import on_host
from .own_rows import checked_groups, for_each_member, member_of, own_observations, refuse_new_clusters, refuse_rowless
from .repetition import treatment_of_empty_cells
from .routes import Sampling
from .scaled import SCALED, named, with_scaled_test
from .tabled import counts_means, local_of
from .wls_tests import wls_goodness

NAMED = {"satorra_bentler": "Satorra–Bentler", "yuan_bentler": "Yuan–Bentler"}
_OF_NORMAL_ROWS = "normal"  # With empty cells, the robust indices that lavaan gives beside the classical test.


def read_correction(correction: Any, rows: tuple[Any, ...], sampling: Sampling, *others: str) -> str | None:
    correction = correction and checks.choice("correction", correction, ("auto", *others, *NAMED))
    if not rows and correction in NAMED:
        raise TypeError(f'`correction="{correction}"` needs the rows that the fit was made from. Pass them first.')
    refuse_rowless(rows, sampling)
    return correction


def name_for_indices(correction: str | None, incomplete: bool) -> str:
    """The correction behind the robust indices."""
    if correction in NAMED:
        if correction == "satorra_bentler" and incomplete:
            raise ValueError(
                '`correction="satorra_bentler"` needs complete rows. With empty cells, use "yuan_bentler".'
            )
        return correction
    return "satorra_bentler" if not incomplete else "yuan_bentler" if correction == "auto" else _OF_NORMAL_ROWS


def correction_by(
    name: str, fit: Restricted, groups: Sequence[SampledRows], moments: Moments, ratios: tuple[float, float]
) -> Correction:
    """Of one fit on the host."""
    if name == "satorra_bentler":
        return satorra_bentler(fit, groups, ratios)
    p = moments.mean.shape[-1]
    covariances = moments.covariance.reshape(-1, p, p) * to_divisor_n(fit.n_obs)[:, None, None]
    samples = list(map(Normal, moments.mean.reshape(-1, p), covariances))
    return yuan_bentler(fit, groups, ratios, samples, is_normal=name == _OF_NORMAL_ROWS)


def correction_from(fit: Fitted, rows: tuple[Any, ...], sampling: Sampling, correction: str | None) -> Correction:
    """NaN for a fit that has no likelihood ratio."""
    recipe, name = fit.internals.recipe, name_for_indices(correction, fit.internals.full_information)
    read, result = own_observations(fit, rows, sampling), on_host(classical(fit, bartlett=False))
    missing = treatment_of_empty_cells(fit.internals.moments, recipe.missing)

    def of_one(index: tuple[int, ...], one: Fitted) -> Correction:
        if result.df[index] == 0 and not diagnosis.no_theory(fit):
            return Correction(0.0, 0.0, 0.0)
        if not np.isfinite(result.chi_square[index]):
            return Correction(np.nan, np.nan, np.nan)
        assert one.internals.moments is not None
        groups = SampledRows.of(checked_groups(one, member_of(read, index), missing, epsilon(fit.loadings)))
        restricted = Restricted.of_table(local_of(one, recipe.estimator), groups, observed=name != "satorra_bentler")
        ratios = result.chi_square[index], result.baseline_chi_square[index]
        return correction_by(name, restricted, groups, one.internals.moments, ratios)

    return for_each_member(of_one, fit)


def classical(fit: Fitted, *, bartlett: bool) -> GoodnessOfFit:
    estimator = fit.internals.recipe.estimator
    return compute(
        goodness,
        without_names(fit),
        bartlett=bartlett,
        valid=not diagnosis.no_theory(fit),
        has_likelihood=not diagnosis.no_likelihood(fit),
        n_parameters=estimator.n_parameters(fit.loadings.shape[-2]),
        means=estimator.has_means or (counts_means(fit, estimator) and not fit.internals.full_information),
    )


@kernel
def _corrected(result: GoodnessOfFit, correction: Correction, n_obs: Array, *, n_groups: int) -> GoodnessOfFit:
    df, baseline_df = result.df, result.baseline_df
    scaled = nan_unless(correction.expected > 0, result.chi_square * df / correction.expected)
    robust = fit_indices(
        correction.excess + df, df, correction.baseline_excess + baseline_df, baseline_df, n_obs / n_groups
    )
    return updated(
        result,
        scaled_chi_square=scaled,
        p_value=chi_square_tail(scaled, df),
        robust_cfi=robust.cfi,
        robust_tli=robust.tli,
        robust_rmsea=robust.rmsea,
    )


def with_correction(
    result: GoodnessOfFit,
    lavaans: GoodnessOfFit,
    found: Correction,
    correction: str | None,
    n_obs: Array,
    n_groups: int,
) -> GoodnessOfFit:
    """The ``result`` with robust indices. A named correction replaces it by the classical test, ``lavaans``, scaled."""
    lavaans = compute(_corrected, lavaans, found, n_obs, n_groups=n_groups)
    if correction in NAMED:
        return updated(lavaans, test=NAMED[correction])
    return updated(
        result, robust_cfi=lavaans.robust_cfi, robust_tli=lavaans.robust_tli, robust_rmsea=lavaans.robust_rmsea
    )


def goodness_of(fit: Fitted, rows: tuple[Any, ...], correction: Any, sampling: Sampling) -> GoodnessOfFit:
    if rows and (correction == "auto" or fit.internals.wls is not None):
        refuse_new_clusters(fit, sampling.clusters)
    if fit.internals.wls is not None:
        return wls_goodness(fit, rows, correction, sampling)
    estimator, correction = fit.internals.recipe.estimator, read_correction(correction, rows, sampling, "bartlett")
    bartlett = correction == "bartlett" or (correction == "auto" and estimator.rotates)
    fit = ready_for_tests(fit)
    result = classical(fit, bartlett=bartlett)
    if correction == "auto" and not diagnosis.no_theory(fit) and fit.internals.moments is not None:
        options = {"pattern": estimator.pattern, "rounding": epsilon(fit.loadings)}
        result = updated(compute(with_scaled_test, result, without_names(fit), **options), test=named(SCALED, fit))
    if rows and not diagnosis.no_theory(fit):
        found = correction_from(fit, rows, sampling, correction)
        lavaans = classical(fit, bartlett=False) if bartlett else result
        result = with_correction(result, lavaans, found, correction, over_groups(fit, fit.n_obs), estimator.n_groups)
    has_ratio = not result.chi_square.ndim and not is_traced(result) and np.isfinite(to_numpy(result.chi_square))
    return result if has_ratio else explained(result, diagnosis.no_test(fit))
