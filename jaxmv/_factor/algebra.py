"""The kernels behind the properties and methods of a factor model."""

from typing import Any

import numpy as np

from .._backend.arrays import (
    Array,
    constant,
    namespace,
    nan_unless,
    outer,
)
from .._backend.control import kernel
from .._backend.linalg import cholesky
from . import scores as scoring
from .woodbury import LowRank, positive_part, seen_cells

Model = Any
"""A ``FactorModel`` in the working library, without names."""

_BARTLETT_LIMIT = 20  # A score whose error variance is this many times a complete row's is noise, and unbounded.
_FILL_FLOOR = 1e-3  # On the uniquenesses of an unbounded method, where they only weigh cells to predict an empty one.


def orthogonal_loadings(model: Model) -> Array:
    """Loadings of uncorrelated factors that give the same Σ."""
    return model.loadings @ cholesky(model.factor_correlation)


@kernel
def structure(model: Model) -> Array:
    return model.loadings @ model.factor_correlation


@kernel
def communalities(model: Model) -> Array:
    return namespace(model.loadings).sum(model.loadings @ model.factor_correlation * model.loadings, axis=-1)


def implied_deviations(model: Model) -> Array:
    """On the scale of the loadings."""
    return namespace(model.loadings).sqrt(communalities(model) + model.uniquenesses)


@kernel
def variance_explained(model: Model) -> Array:
    xp = namespace(model.loadings)
    parts = xp.sum(model.loadings @ model.factor_correlation * model.loadings, axis=-2)
    whole = getattr(model, "_total_variance", None)
    whole = xp.sum(parts, axis=-1) + xp.sum(model.uniquenesses, axis=-1) if whole is None else whole
    return parts / whole[..., None]


@kernel
def residual_correlations(model: Model) -> Array:
    xp = namespace(model.loadings)
    first, second = (
        xp.take(model.uniquenesses, constant(side, model.loadings), axis=-1)
        for side in np.array(model.residual_pairs).T
    )
    return model.residual_covariances / xp.sqrt(first * second)


@kernel
def covariance(model: Model) -> Array:
    return model._low_rank().dense() * outer(model.scale, model.scale)


@kernel
def log_det(model: Model) -> Array:
    xp = namespace(model.loadings)
    return model._low_rank().log_det() + 2 * xp.sum(xp.log(model.scale), axis=-1)


@kernel
def solve(model: Model, b: Array) -> Array:
    scale = model.scale[..., None]
    result = model._low_rank().solve((b[:, None] if b.ndim == 1 else b) / scale) / scale
    return result[..., 0] if b.ndim == 1 else result


@kernel
def log_prob(model: Model, x: Array, *, gaps: bool) -> Array:
    plain, scale = model._low_rank(), model.scale  # Rescaling the model spares a pass over the rows.
    sigma = LowRank(plain.diagonal * scale * scale, plain.columns * scale[..., None], plain.core)
    z = x - model.mean[..., None, :]
    return sigma.log_prob(*(seen_cells(z) if gaps else (z, None)))


@kernel
def scores(model: Model, x: Array, *, gaps: bool, method: str) -> Array:
    xp, weights = namespace(x), scoring.score_weights(model._ingredients(), method)
    if not gaps:
        return (x - model.mean[..., None, :]) @ (weights / model.scale[..., None])
    z, seen = seen_cells((x - model.mean[..., None, :]) / model.scale[..., None, :])
    sigma = model._low_rank()
    if not model._scores_need_inverse():
        sigma = positive_part(sigma, _FILL_FLOOR)[0]
    m = model.n_factors * (method == "bartlett")
    found = sigma.filled(z, seen, m) @ weights
    if m:
        errors, usual = (sigma.unbiased_errors(a, m) for a in (seen, xp.ones_like(seen[..., :1, :])))
        found = xp.where(errors > _BARTLETT_LIMIT * usual, xp.nan, found)
    return nan_unless(xp.broadcast_to(xp.any(seen > 0, axis=-1), found.shape[:-1]), found)


@kernel
def score_weights(model: Model, *, method: str) -> Array:
    return scoring.score_weights(model._ingredients(), method)


@kernel
def determinacy(model: Model, *, method: str) -> Array:
    return scoring.determinacy(model._ingredients(), method)


@kernel
def sample(model: Model, noise: Array) -> Array:
    xp, m = namespace(noise), model.n_factors
    if model.residual_covariances is None:
        z = (
            noise[..., :m] @ orthogonal_loadings(model).mT
            + noise[..., m:] * xp.sqrt(xp.abs(model.uniquenesses))[..., None, :]
        )
    else:
        z = noise[..., m:] @ cholesky(model._low_rank().dense()).mT
    return model.mean[..., None, :] + z * model.scale[..., None, :]
