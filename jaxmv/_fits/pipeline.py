"""The kernels that take moments, wide rows or incomplete rows to the fields of a fit."""

import math
from typing import Any

from .._arrays.arrays import Array, at_least, diagonal, epsilon, eye, full, is_torch, namespace, nan_unless, outer
from .._arrays.control import kernel, on_any_sharding, perhaps, when
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import cholesky
from .._arrays.records import updated
from .._model.discrepancies import maximum_likelihood
from .._model.estimator import Estimator, Sample, Solution, Warm
from .._model.model import FactorModel
from .._model.woodbury import positive_part
from .._moments.incomplete import Incomplete, first_step, maximize
from .._moments.moments import Moments
from .._moments.operators import Dense, wide_operator
from .._moments.overlap import too_few
from .._moments.sample import unbiased
from .._rotation.transform import Rotated
from .identification import is_identified

Fields = dict[str, Any]

_REPLICATE_TOLERANCE = 1e-5  # Of EM in a bootstrap: far below any sampling error.


def turned(model: FactorModel, rotated: Rotated | None) -> FactorModel:
    if rotated is None:
        return model
    return updated(model, loadings=model.loadings @ rotated.transform, factor_correlation=rotated.factor_correlation)


def rotation_fields(rotated: Rotated | None) -> Fields:
    parts = (None,) * 4 if rotated is None else rotated[2:]
    return dict(zip(("criterion_value", "_rotation_converged", "_collapsed", "n_best"), parts, strict=True))


def is_replicate(warm: Warm | None) -> bool:
    """Whether this fit follows a trusted one, in a bootstrap or a derivative, so that only its estimates matter."""
    return warm is not None and warm.heywood is not None


def _estimates(estimator: Estimator, solution: Solution, n_obs: Array, variances: Array, warm: Warm | None) -> Fields:
    anchor = stop_gradient(warm.model.loadings) if warm is not None and is_replicate(warm) else None
    xp, rotated = namespace(n_obs), estimator.orient(solution, anchor)
    model = turned(solution.model, rotated)
    blanked = nan_unless(solution.sound, updated(model, mean=None, scale=None))
    return (
        {name: value for name, value in vars(blanked).items() if name != "residual_pairs"}
        | rotation_fields(rotated)
        | {
            "mean": model.mean,
            "scale": nan_unless(solution.sound, model.scale),
            "converged": solution.converged if rotated is None else solution.converged & rotated.converged,
            "heywood": solution.heywood,
            "n_iter": solution.n_iter,
            "n_obs": n_obs,
            "_extracted": solution.converged,
            "_total_variance": xp.sum(variances / (model.scale * model.scale), axis=-1),
            "_target": xp.zeros_like(model.loadings),
        }
    )


def log_det_or_nan(correlation: Array, n_obs: Array) -> Array:
    """NaN for a matrix that is singular within rounding, with a derivative that stays finite."""
    xp, p = namespace(correlation), correlation.shape[-1]
    first = correlation if is_torch(correlation) else stop_gradient(correlation)
    pivots = diagonal(cholesky(first))
    regular = (xp.min(pivots, axis=-1) ** 2 > 16 * epsilon(pivots) * p**0.5) & ~(n_obs <= p)
    if first is not correlation or (is_torch(first) and perhaps(~regular)):
        pivots = diagonal(cholesky(xp.where(regular[..., None, None], correlation, eye(p, pivots))))
    return xp.where(regular, 2 * xp.sum(xp.log(pivots), axis=-1), xp.nan)


def deviance_of(model: FactorModel, correlation: Any, deviations: Array) -> Array:
    """log det Σ + tr(Σ⁻¹ R) with both on the sample's correlation scale; NaN unless Ψ is positive."""
    structure, sound = positive_part(model._low_rank().scaled(model.scale / deviations), 64 * epsilon(deviations))
    return nan_unless(sound, maximum_likelihood(structure, correlation))


def _fit(sample: Sample, n_obs: Array, estimator: Estimator, warm: Warm | None) -> Fields:
    solution = estimator.solve(sample, warm)
    fields = _estimates(estimator, solution, n_obs, sample.deviations**2, warm)
    if is_replicate(warm):
        return fields
    (_, correlation, deviations, sound), xp = sample, namespace(n_obs)
    p, dense = deviations.shape[-1], isinstance(correlation, Dense)
    deviance = solution.deviance
    if deviance is None:
        deviance = deviance_of(solution.model, correlation, deviations) if dense else xp.full_like(n_obs, xp.nan)
    deviance = nan_unless(sound, deviance)
    baseline = (
        -log_det_or_nan(correlation.matrix, n_obs) if isinstance(correlation, Dense) else xp.full_like(n_obs, xp.nan)
    )
    constants = 2 * xp.sum(xp.log(deviations), axis=-1) + p * (
        xp.log1p(-1 / xp.where(n_obs > 1, n_obs, 2.0)) + math.log(2 * math.pi)
    )
    return fields | {
        "discrepancy": at_least(deviance + baseline - p, 0.0),
        "_baseline": baseline,
        "_log_likelihood": -(deviance + constants) / 2,
    }


def fit_estimated(moments: Moments, estimator: Estimator, warm: Warm | None) -> Fields:
    """A fit of moments has not converged if they have not."""
    fields = fit_moments(moments.mean, moments.covariance, moments.n_obs, estimator, warm) | {"_moments": moments}
    return fields if moments._converged is None else fields | {"converged": fields["converged"] & moments._converged}


@kernel
def fit_moments(mean: Array, covariance: Array, n_obs: Array, estimator: Estimator, warm: Warm | None) -> Fields:
    return _fit(Sample.of(mean, Dense(covariance)), n_obs, estimator, warm)


@kernel
def fit_wide(
    margins: tuple[Array, Array, Array], x: Array, n_obs: Array, estimator: Estimator, warm: Warm | None
) -> Fields:
    def run(margins: Any, x: Array, n_obs: Array, estimator: Estimator, warm: Warm | None) -> Fields:
        mean, variance, share = margins
        n_obs = n_obs + full(mean.shape[:-1], 0.0, mean)
        return _fit(Sample.of(mean, wide_operator(x, share, n_obs, mean, variance)), n_obs, estimator, warm)

    return on_any_sharding(run, margins, x, n_obs, estimator, warm)


def restrict(scatter: Array, warm: Warm, parameters: tuple[Estimator, Array]) -> tuple[Array, Array, Warm]:
    estimator, n_obs = parameters
    solution = estimator.solve(Sample.of(warm.model.mean, Dense(unbiased(scatter, n_obs))), warm)
    model = solution.model
    covariance = model._low_rank().dense() * outer(model.scale, model.scale) * (1 - 1 / n_obs)[..., None, None]
    return covariance, 0.0 if solution.penalty is None else solution.penalty, Warm(model, solution.heywood)


def solve_incomplete(
    rows: Incomplete, start: tuple[Array, Array], n_obs: Array, estimator: Estimator, warm: Warm | None, tol: Any = None
) -> tuple[Solution, Array, Array]:
    """Full-information ML, as EM whose M-step is the complete-data fit; the completed covariance; the likelihood."""
    mean, covariance = stop_gradient(start)
    first = stop_gradient(estimator).solve(Sample.of(mean, Dense(covariance)), warm)
    scatter = covariance * (1 - 1 / stop_gradient(n_obs))[..., None, None]
    found = maximize(rows, (mean, scatter), restrict, Warm(first.model, first.heywood), (estimator, n_obs), tol)
    covariance = unbiased(found.scatter, n_obs)
    solution = estimator.solve(Sample.of(found.mean, Dense(covariance)), found.warm)
    converged, n_iter = solution.converged & found.converged, first.n_iter + found.n_iter
    return solution._replace(converged=converged, n_iter=n_iter), covariance, found.log_likelihood


@kernel
def fit_incomplete(moments: Moments, rows: Incomplete, estimator: Estimator, warm: Warm | None) -> tuple[Fields, Array]:
    """``moments`` are the saturated estimates, or only a start where there are too few rows for those.

    Also returns whether the pairs of columns that are seen together identify the model. If not, it is blanked.
    """
    xp, n_obs = namespace(moments.mean), moments.n_obs
    start = stop_gradient((moments.mean, moments.covariance))
    saturated = xp.full_like(n_obs, xp.nan)
    if (found := moments._converged) is not None:
        if moments._shared is not None:  # A few shared rows can be fitted exactly, so that there is no true maximum.
            thin = too_few(moments._shared, n_obs) & (moments._shared > 0)
            found = found & ~xp.any(thin, axis=(-2, -1))
        moments, start = updated(moments, _converged=found), when(~found, lambda: first_step(rows), start)
        saturated = nan_unless(found & xp.isfinite(moments._log_likelihood), moments._log_likelihood)
    solution, covariance, log_likelihood = solve_incomplete(
        rows,
        start,
        n_obs,
        estimator,
        warm,
        _REPLICATE_TOLERANCE if is_replicate(warm) and epsilon(n_obs) < 1e-10 else None,
    )
    identified = full(n_obs.shape, True, n_obs)
    if moments._shared is not None:
        identified = is_identified(solution.model, moments._shared, n_obs, estimator)
        solution = solution._replace(converged=solution.converged & identified, sound=solution.sound & identified)
    fields = _estimates(estimator, solution, n_obs, diagonal(covariance), warm) | {
        "discrepancy": at_least(2 * (saturated - log_likelihood), 0.0),
        "_baseline": 2 * (saturated - rows.independent),
        "_log_likelihood": log_likelihood,
        "_moments": moments,
    }
    return fields, identified
