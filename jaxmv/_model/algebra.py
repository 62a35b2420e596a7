"""The kernels behind the properties and methods of a factor model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.arrays import NUMPY, Array, constant, is_jax, namespace, nan_unless, outer
from .._arrays.control import cut, kernel, slices
from .._arrays.linalg import cholesky
from . import scores as scoring
from .woodbury import seen_cells

Model = Any
"""A ``FactorModel`` in the working library, without names."""

_BARTLETT_LIMIT = 20  # A score whose error variance is this many times a complete row's is noise, and unbounded.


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


def by_rows(function: Callable[[Array], Array], x: Array, dtype: Any) -> Array:
    """Map rows (..., n, p) to (..., n, k) a few at a time, so that they stay in the cache and are never copied whole.

    XLA has its own plan, and may have them sharded.
    """
    xp = namespace(x)
    cost = 32 if xp is NUMPY else 8  # Pieces of half a megabyte, or larger ones where each call costs more.
    pieces = [] if is_jax(x) else slices(x.shape[-2], cost * x.shape[-1], least=8, like=x)
    if len(pieces) < 2:
        return function(xp.astype(x, dtype, copy=False))
    return xp.concat([function(xp.astype(rows, dtype, copy=False)) for rows in cut(x, pieces, -2)], axis=-2)


@kernel
def log_prob(model: Model, x: Array, *, gaps: bool) -> Array:
    """As one column."""
    mean = model.mean[..., None, :]
    density = model._low_rank().scaled(model.scale).log_density()  # Rescaling the model spares a pass over the rows.

    def of(x: Array) -> Array:
        return (density(*seen_cells(x - mean)) if gaps else density(x - mean, None))[..., None]

    return by_rows(of, x, mean.dtype)


@kernel
def scores(model: Model, x: Array, *, gaps: bool, method: str) -> Array:
    xp, parts = namespace(x), model._ingredients(method)
    mean, scale = model.mean[..., None, :], model.scale[..., None, :]
    if not gaps:
        weights = scoring.score_weights(parts, method) / scale.mT
        return by_rows(lambda x: (x - mean) @ weights, x, mean.dtype)
    sigma = model._proper_low_rank()
    complete = sigma.completion(model.n_factors * (method == "bartlett"))
    usual = complete(xp.zeros_like(mean), xp.ones_like(mean))[1]
    # Predicted cells give a pattern's own regression and Bartlett scores cheaply, but no promised variance or slope.
    predicts = method == "regression" or (method == "bartlett" and model._ordinal_coding() is None)
    weights = scoring.score_weights(parts, method)

    def of(x: Array) -> Array:
        centred, seen = seen_cells(x - mean)
        z = centred / scale  # Only now, since an empty cell would make the derivative in the scale NaN.
        filled, errors = (None, None) if method in scoring.STANDARDIZED_METHODS else complete(z, seen)
        if predicts:
            found = filled @ weights
        else:
            own = scoring.scores_by_pattern(parts, sigma, z, seen, weights, method)
            found = xp.where(xp.all(seen > 0, axis=-1, keepdims=True), z @ weights, own)
        if usual is not None:
            found = xp.where(errors > _BARTLETT_LIMIT * usual, xp.nan, found)
        return nan_unless(xp.broadcast_to(xp.any(seen > 0, axis=-1), found.shape[:-1]), found)

    return by_rows(of, x, mean.dtype)


@kernel
def score_weights(model: Model, *, method: str) -> Array:
    return scoring.score_weights(model._ingredients(method), method)


@kernel
def determinacy(model: Model, *, method: str) -> Array:
    return scoring.determinacy(model._ingredients(method), method)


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
