"""The kernels behind the properties and methods of a factor model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.arrays import NUMPY, Array, constant, is_jax, namespace, nan_unless, outer
from .._arrays.control import cut, slices
from .._arrays.kernels import kernel
from .._arrays.linalg import cholesky
from . import scores as scoring
from .scores import Ingredients
from .woodbury import LowRank, seen_cells

Model = Any
"""A ``FactorModel`` in the working library, without names."""

_BARTLETT_LIMIT = 20  # A score whose error variance is this many times a complete row's is noise, and unbounded.


def low_rank(model: Model) -> LowRank:
    """Σ on the standardised scale."""
    plain = LowRank(model.uniquenesses, model.loadings, model.factor_correlation)
    return plain.with_pairs(model.residual_pairs, model.residual_covariances)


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
def variance_explained(model: Model, whole: Array | None) -> Array:
    """As shares of the ``whole`` variance, which is by default the model's own."""
    xp = namespace(model.loadings)
    parts = xp.sum(model.loadings @ model.factor_correlation * model.loadings, axis=-2)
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
    return low_rank(model).dense() * outer(model.scale, model.scale)


@kernel
def log_det(model: Model) -> Array:
    xp = namespace(model.loadings)
    return low_rank(model).log_det() + 2 * xp.sum(xp.log(model.scale), axis=-1)


@kernel
def solve(model: Model, b: Array) -> Array:
    scale = model.scale[..., None]
    result = low_rank(model).solve((b[:, None] if b.ndim == 1 else b) / scale) / scale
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
    density = low_rank(model).scaled(model.scale).log_density()  # Rescaling the model spares a pass over the rows.

    def of(x: Array) -> Array:
        return (density(*seen_cells(x - mean)) if gaps else density(x - mean, None))[..., None]

    return by_rows(of, x, mean.dtype)


def complete_scores(model: Model, x: Array, parts: Ingredients, method: str) -> Array:
    mean, weights = model.mean[..., None, :], scoring.score_weights(parts, method) / model.scale[..., None]
    return by_rows(lambda x: (x - mean) @ weights, x, mean.dtype)


def incomplete_scores(
    model: Model, x: Array, parts: Ingredients, sigma: LowRank, method: str, *, is_ordinal: bool
) -> Array:
    """Of rows with empty cells, which ``sigma`` predicts."""
    xp, mean, scale = namespace(x), model.mean[..., None, :], model.scale[..., None, :]
    complete = sigma.completion(model.n_factors * (method == "bartlett"))
    usual = complete(xp.zeros_like(mean), xp.ones_like(mean))[1]
    # Predicted cells give a pattern's own regression and Bartlett scores cheaply, but no promised variance or slope.
    predicts = method == "regression" or (method == "bartlett" and not is_ordinal)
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
def sample(model: Model, noise: Array) -> Array:
    xp, m = namespace(noise), model.n_factors
    if model.residual_covariances is None:
        z = (
            noise[..., :m] @ orthogonal_loadings(model).mT
            + noise[..., m:] * xp.sqrt(xp.abs(model.uniquenesses))[..., None, :]
        )
    else:
        z = noise[..., m:] @ cholesky(low_rank(model).dense()).mT
    return model.mean[..., None, :] + z * model.scale[..., None, :]
