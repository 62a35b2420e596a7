"""``goodness_of_fit``: which statistic a fit is tested by, and lavaan's corrections from the rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, constant, epsilon, is_traced, nan_unless, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import updated
from .._arrays.workspace import compute
from .._influence.corrections import Correction, Normal, Restricted, satorra_bentler, yuan_bentler
from .._influence.rows import SampledRows
from .._input import checks
from .._model.estimator import Estimator
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._report.summary import without_names
from .._solvers.distributions import chi_square_tail
from .._structured.estimates import to_divisor_n
from . import diagnosis
from .fitted import Fitted, over_groups
from .goodness import GoodnessOfFit, explained, fit_indices, goodness
from .kept import on_host
from .own_rows import checked_groups, read_own_table, refuse_new_clusters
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
    if not rows and any(given is not None for given in sampling[:4]):
        raise TypeError("`weights`, `counts`, `groups` and `clusters` go with the rows.")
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


def _of_one(
    fit: Fitted, estimator: Estimator, parts: list[Observations], name: str, result: GoodnessOfFit
) -> Correction:
    groups, moments = SampledRows.of(parts), fit.internals.moments
    assert moments is not None
    restricted = Restricted.of_table(local_of(fit, estimator), groups, observed=name != "satorra_bentler")
    return correction_by(name, restricted, groups, moments, (result.chi_square, result.baseline_chi_square))


def correction_from(fit: Fitted, rows: tuple[Any, ...], sampling: Sampling, correction: str | None) -> Correction:
    """NaN for a fit that has no likelihood ratio."""
    recipe, result = fit.internals.recipe, classical(fit, bartlett=False)
    name = name_for_indices(correction, fit.internals.full_information)
    table, design = read_own_table(fit, rows, sampling)
    read = Observations.read({"data": table}, sampling.weights, sampling.counts, also=fit, host=True)
    read, batch = dataclasses.replace(read, design=design), tuple(result.df.shape)
    if checks.batch_shape(rows=read.batch, fit=batch) != batch:
        raise ValueError(f"The rows have batch axes {read.batch}, but the fit has {batch}.")
    missing, found = treatment_of_empty_cells(fit.internals.moments, recipe.missing), np.full((*batch, 3), np.nan)
    for index in np.ndindex(batch):
        one, own = on_host(jax.tree.map(lambda a, i=index: a[(*i, ...)], (without_names(fit), result)))
        if own.df == 0 and not diagnosis.no_theory(fit):
            found[index] = 0
        elif np.isfinite(own.chi_square):
            member = read.member(index[len(batch) - len(read.batch) :]) if read.batch else read
            parts = checked_groups(one, member, missing, epsilon(fit.loadings))
            with np.errstate(all="ignore"):
                found[index] = _of_one(one, recipe.estimator, parts, name, own)
    return Correction(*(constant(found[..., j], fit.n_obs) for j in range(3)))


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
