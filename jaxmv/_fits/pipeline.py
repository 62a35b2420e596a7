"""The kernels that take moments, wide rows or incomplete rows to a fit."""

import math
from typing import Any

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    diagonal,
    epsilon,
    full,
    is_jax,
    namespace,
    nan_unless,
    outer,
    summed,
)
from .._arrays.control import on_any_sharding, when
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.records import assemble, updated, with_internals
from .._exploratory.wide_em import solve_wide
from .._model.algebra import count_true, low_rank, n_variables
from .._model.estimator import Estimator, Sample, Solution, Warm, spread
from .._model.model import FactorModel
from .._moments.incomplete import Rows, first_step, maximize
from .._moments.moments import Moments
from .._moments.operators import Dense, wide_operator
from .._moments.overlap import too_few
from .._moments.sample import unbiased
from .._moments.wide_gaps import WideGaps, fewest_rows, linked_columns, rows_of_each_column
from .._rotation.transform import Rotated
from .fitted import F, FitInternals, FitStatistics, Fitted, Targets, log_likelihood_from, with_statistics
from .identification import is_identified
from .spread import without_rows

_REPLICATE_TOLERANCE = 1e-5  # Of EM in a bootstrap: far below any sampling error.


def turned(model: FactorModel, rotated: Rotated | None) -> FactorModel:
    if rotated is None:
        return model
    return updated(model, loadings=model.loadings @ rotated.transform, factor_correlation=rotated.factor_correlation)


def with_rotation(fit: F, rotated: Rotated) -> F:
    """The fit, whose factors are already turned, with what it reports of that rotation."""
    converged = fit.internals.extracted & rotated.converged
    fit = updated(fit, converged=converged, criterion_value=rotated.value, n_best=rotated.n_best)
    return with_internals(fit, rotation_converged=rotated.converged, collapsed=rotated.collapsed)


def is_replicate(warm: Warm | None) -> bool:
    """Whether this fit follows a trusted one, in a bootstrap or a derivative, so that only its estimates matter."""
    return warm is not None and warm.trusted


def _without_ignored(estimator: Estimator, solution: Solution, varies: Array) -> Solution:
    """The solvers took each ignored column for a variable of unit variance that correlates with nothing."""
    xp, model = namespace(varies), solution.model
    p = count_true(varies, model.loadings)
    enough = estimator.is_identified_by(p)
    model = updated(
        model,
        loadings=xp.where(varies[..., None], model.loadings, 0.0),
        uniquenesses=xp.where(varies, model.uniquenesses, 0.0),
        scale=xp.where(varies, model.scale, 1.0),
        ignores_constants=True,
    )
    return solution._replace(
        model=model,
        heywood=solution.heywood & varies,
        converged=solution.converged & enough,
        is_valid=solution.is_valid & enough,
        deviance=None if solution.deviance is None else solution.deviance - (varies.shape[-1] - p),
    )


def as_reported(estimator: Estimator, solution: Solution, n_obs: Array, variances: Array, warm: Warm | None) -> Fitted:
    """The solution as it is reported: rotated, and blank where the sample was not valid."""
    if (varies := estimator.limits.varies) is not None:
        solution, variances = _without_ignored(estimator, solution, varies), variances * as_float(varies, variances)
    anchor = stop_gradient(warm.model.loadings) if warm is not None and warm.trusted else None
    xp, rotated = namespace(n_obs), estimator.orient(solution, anchor)
    model, n_obs = turned(solution.model, rotated), spread(n_obs, n_obs.shape, estimator.batch_with(n_obs.shape))
    no_target, zero = xp.zeros_like(model.loadings), full(n_obs.shape, 0.0, n_obs)
    internals = FitInternals(
        extracted=solution.converged,
        rotation_converged=None,
        collapsed=None,
        alignment=Targets(no_target, no_target),
        total_variance=summed(variances / (model.scale * model.scale)),
        deviance=None if is_replicate(warm) else solution.deviance,
        statistics=FitStatistics(zero, zero, zero),
        has_statistics=full(n_obs.shape, False, n_obs),
        selection=solution.selection,
        parameters=solution.parameters,
        spread=None if is_replicate(warm) else without_rows(estimator, n_obs),
        n_groups=estimator.n_groups,
        scoring=estimator.scoring,
    )
    fit = assemble(
        Fitted,
        **vars(updated(nan_unless(solution.is_valid, updated(model, mean=None)), mean=model.mean)),
        converged=solution.converged,
        heywood=solution.heywood,
        n_iter=solution.n_iter,
        n_obs=n_obs,
        criterion_value=None,
        n_best=None,
        internals=internals,
    )
    return fit if rotated is None else with_rotation(fit, rotated)


def fit_estimated(moments: Moments, estimator: Estimator, warm: Warm | None) -> Fitted:
    """A fit of moments has not converged if they have not."""
    fit = fit_moments(moments.mean, moments.covariance, moments.n_obs, estimator, warm)
    fit = with_internals(fit, moments=spread(moments, moments.n_obs.shape, tuple(fit.n_obs.shape)))
    converged = moments.internals.converged
    return fit if converged is None else updated(fit, converged=fit.converged & converged)


@kernel
def fit_moments(mean: Array, covariance: Array, n_obs: Array, estimator: Estimator, warm: Warm | None) -> Fitted:
    """The estimates alone. A fit that is to have statistics comes from ``fit_estimated``."""
    sample = Sample.of(mean, Dense(covariance), n_obs)
    return as_reported(estimator, estimator.solve(sample, warm), n_obs, sample.deviations**2, warm)


@kernel
def fit_wide(
    margins: tuple[Array, Array, Array], x: Array, n_obs: Array, estimator: Estimator, warm: Warm | None
) -> Fitted:
    """With no p×p matrix there is no discrepancy, and a likelihood only if the solver gives it."""

    def run(margins: Any, x: Array, n_obs: Array, estimator: Estimator, warm: Warm | None) -> Fitted:
        mean, variance, share = margins
        n_obs = n_obs + full(mean.shape[:-1], 0.0, mean)
        if (varies := estimator.limits.varies) is None:
            operator = wide_operator(x, share, n_obs, mean, variance)
        else:  # The solvers give an ignored column no loadings, so its variance need not be in the products.
            kept = as_float(varies, mean)
            operator = wide_operator(x, share, n_obs, mean * kept, namespace(mean).where(varies, variance, 1.0))
            operator = operator._replace(factors=operator.factors * kept)
        sample = Sample.of(mean, operator)
        fit = as_reported(estimator, estimator.solve(sample, warm), n_obs, sample.deviations**2, warm)
        nan, deviance = full(fit.n_obs.shape, math.nan, n_obs), fit.internals.deviance
        deviance = (
            nan if deviance is None else nan_unless(namespace(nan).broadcast_to(sample.is_valid, nan.shape), deviance)
        )
        log_likelihood = log_likelihood_from(deviance, sample.deviations, n_obs, n_variables(fit))
        return with_statistics(fit, FitStatistics(nan, nan, log_likelihood))

    return on_any_sharding(run, margins, x, n_obs, estimator, warm)


def following(solution: Solution) -> Warm:
    return Warm(solution.model, solution.heywood, trusted=True, parameters=solution.parameters, unit=solution.unit)


def restrict(
    mean: Array, scatter: Array, last: tuple[Warm, Array], parameters: tuple[Estimator, Array], is_solved: bool
) -> tuple[Array, Array, Array, tuple[Warm, Array]]:
    """The M-step of EM. It takes the ``last`` one's solution, and whether that converged."""
    (estimator, n_obs), warm = parameters, updated(last[0], is_solution=is_solved)
    mean = mean if estimator.has_means else warm.model.mean
    solution = estimator.solve(Sample.of(mean, Dense(unbiased(scatter, n_obs)), n_obs), warm)
    model, penalty = solution.model, 0.0 if solution.penalty is None else solution.penalty
    # A step that has used up its iterations is on a ridge, as all later ones would be. NaN ends the search.
    in_time = solution.converged | (solution.n_iter < estimator.limits.max_iter)
    in_time = in_time if estimator.n_groups == 1 else in_time[..., 0]
    penalty = nan_unless(in_time, penalty + full(in_time.shape, 0.0, mean))
    covariance = low_rank(model).dense() * outer(model.scale, model.scale) * (1 - 1 / n_obs)[..., None, None]
    return model.mean if estimator.has_means else None, covariance, penalty, (following(solution), solution.converged)


def solve_incomplete(
    rows: Rows, start: tuple[Array, Array], n_obs: Array, estimator: Estimator, warm: Warm | None, tol: Any = None
) -> tuple[Solution, Array, Array]:
    """Full-information ML, as EM whose M-step is the complete-data fit; the completed covariance; the likelihood."""
    mean, covariance = stop_gradient(start)
    first = stop_gradient(estimator).solve(Sample.of(mean, Dense(covariance), stop_gradient(n_obs)), warm)
    scatter = covariance * (1 - 1 / stop_gradient(n_obs))[..., None, None]
    found = maximize(rows, (mean, scatter), restrict, (following(first), first.converged), (estimator, n_obs), tol)
    covariance, (last, converged) = unbiased(found.scatter, n_obs), found.warm
    last = updated(last, is_solution=is_jax(n_obs))  # It is one step behind, but JAX would compile the solver again.
    solution = estimator.solve(Sample.of(found.mean, Dense(covariance), n_obs), last)
    converged, n_iter = converged & solution.converged & found.converged, first.n_iter + found.n_iter
    return solution._replace(converged=converged, n_iter=n_iter), covariance, found.log_likelihood


@kernel
def fit_incomplete(
    moments: Moments, rows: Rows, estimator: Estimator, warm: Warm | None, known: Array | None = None
) -> tuple[Fitted, Array]:
    """``moments`` are the saturated estimates, or only a start where there are too few rows for those.

    Also returns whether the pairs of columns that are seen together identify the model. If not, it is blanked.
    ``known`` replaces their numbers of rows in that check, where a rare column's correlations are known to be small.
    """
    moments = spread(moments, moments.n_obs.shape, estimator.batch_with(moments.n_obs.shape))
    xp, n_obs = namespace(moments.mean), moments.n_obs
    start = stop_gradient((moments.mean, moments.covariance))
    saturated = xp.full_like(n_obs, xp.nan)
    found, shared, maximum = moments.internals.converged, moments.internals.shared, moments.internals.log_likelihood
    if found is not None:
        if shared is not None:  # A few shared rows can be fitted exactly, so that there is no true maximum.
            thin = too_few(shared, n_obs) & (shared > 0)
            found = found & ~xp.any(thin, axis=(-2, -1))
        moments, own = with_internals(moments, converged=found), rows.coverage.shape[:-1]
        start = when(~found, lambda: spread(first_step(rows), own, tuple(n_obs.shape)), start)
        saturated = nan_unless(found & xp.isfinite(maximum), maximum)
    solution, covariance, log_likelihood = solve_incomplete(
        rows,
        start,
        n_obs,
        estimator,
        warm,
        _REPLICATE_TOLERANCE if is_replicate(warm) and epsilon(n_obs) < 1e-10 else None,
    )
    if solution.selection is not None and not is_replicate(warm):
        zeros = following(solution)
        best = solve_incomplete(rows, (solution.model.mean, covariance), n_obs, estimator.without_shrinkage(), zeros)[2]
        solution = solution._replace(selection=solution.selection._replace(gain=best - log_likelihood))
    identified = full(n_obs.shape, True, n_obs)
    if shared is not None:
        identified = is_identified(solution.model, shared if known is None else known, n_obs, estimator)
        solution = solution._replace(converged=solution.converged & identified, is_valid=solution.is_valid & identified)
    fit = as_reported(estimator, solution, n_obs, diagonal(covariance), warm)
    discrepancy = at_least(2 * (saturated - log_likelihood), 0.0)
    fit = with_statistics(fit, FitStatistics(discrepancy, 2 * (saturated - rows.independent), log_likelihood))
    return with_internals(fit, moments=moments, full_information=True), identified


@kernel
def fit_wide_incomplete(rows: WideGaps, n_obs: Array, estimator: Estimator, warm: Warm | None) -> Fitted:
    """Full-information ML with no p×p matrix, and so with no discrepancy. A fit that is not identified is blanked."""

    def run(rows: WideGaps, n_obs: Array, estimator: Estimator, warm: Warm | None) -> Fitted:
        xp, m = namespace(n_obs), estimator.m
        n_obs = n_obs + full(rows.scale.shape[:-1], 0.0, n_obs)
        varies = estimator.limits.varies
        links = rows if varies is None else rows._replace(seen=rows.seen * as_float(varies, n_obs)[..., None, :])
        usable = (rows.scale > 0) & (rows_of_each_column(rows) >= fewest_rows(m)) & linked_columns(links, m=m)
        usable = usable if varies is None else usable | ~varies
        solution, variances, log_likelihood = solve_wide(rows, n_obs, xp.all(usable, axis=-1), estimator, warm)
        if varies is not None:  # Each ignored column has added the mean log-density of a standard normal variable.
            log_likelihood = log_likelihood + count_true(~varies, n_obs) * ((math.log(2 * math.pi) + 1) / 2)
        nan = full(n_obs.shape, math.nan, n_obs)
        statistics = FitStatistics(nan, nan, nan_unless(solution.is_valid, log_likelihood))
        return with_statistics(as_reported(estimator, solution, n_obs, variances, warm), statistics)

    return on_any_sharding(run, rows, n_obs, estimator, warm)
