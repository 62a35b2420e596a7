"""The kernels behind the properties and methods of a factor model."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.arrays import NUMPY, Array, as_float, is_jax, namespace, nan_unless, outer, take
from .._arrays.control import cut, slices
from .._arrays.kernels import kernel
from .._arrays.linalg import cholesky
from . import scores as scoring
from .scores import Ingredients
from .woodbury import LowRank, seen_cells

Model = Any
"""A ``FactorModel`` in the working library, without names."""

_BARTLETT_LIMIT = 20  # A score whose error variance is this many times a complete row's is noise, and unbounded.


def varying(model: Model) -> Array | None:
    """A mask of the variables that a model does not ignore; None unless it comes from ``constant="ignore"``."""
    if not model.ignores_constants:
        return None
    return (model.uniquenesses != 0) | namespace(model.loadings).any(model.loadings != 0, axis=-1)


def count_true(mask: Array, like: Array) -> Array:
    return namespace(like).sum(as_float(mask, like), axis=-1)


def n_variables(model: Model) -> Any:
    """Without those that it ignores, which makes it an array."""
    varies = varying(model)
    return model.loadings.shape[-2] if varies is None else count_true(varies, model.loadings)


def padded_uniquenesses(model: Model) -> Array:
    """With one for an ignored variable. That keeps Σ invertible, and changes nothing for the others."""
    varies = varying(model)
    return model.uniquenesses if varies is None else namespace(varies).where(varies, model.uniquenesses, 1.0)


def low_rank(model: Model) -> LowRank:
    """Σ on the standardised scale, with ``padded_uniquenesses``."""
    plain = LowRank(padded_uniquenesses(model), model.loadings, model.factor_correlation)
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
    return namespace(model.loadings).sqrt(communalities(model) + padded_uniquenesses(model))


@kernel
def variance_explained(model: Model, whole: Array | None) -> Array:
    """As shares of the ``whole`` variance, which is by default the model's own."""
    xp = namespace(model.loadings)
    parts = xp.sum(model.loadings @ model.factor_correlation * model.loadings, axis=-2)
    whole = xp.sum(parts, axis=-1) + xp.sum(model.uniquenesses, axis=-1) if whole is None else whole
    return parts / whole[..., None]


@kernel
def residual_correlations(model: Model) -> Array:
    first, second = (take(model.uniquenesses, side, -1) for side in np.array(model.residual_pairs).T)
    return model.residual_covariances / namespace(first).sqrt(first * second)


@kernel
def covariance(model: Model) -> Array:
    varies = varying(model)
    scale = model.scale if varies is None else model.scale * as_float(varies, model.scale)
    return low_rank(model).dense() * outer(scale, scale)


@kernel
def log_det(model: Model) -> Array:
    xp = namespace(model.loadings)
    return low_rank(model).log_det() + 2 * xp.sum(xp.log(model.scale), axis=-1)


@kernel
def solve(model: Model, b: Array) -> Array:
    scale = model.scale[..., None]
    result = low_rank(model).solve((b[:, None] if b.ndim == 1 else b) / scale) / scale
    if (varies := varying(model)) is not None:
        result = namespace(result).where(varies[..., None], result, 0.0)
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


def _centred(model: Model, x: Array, *, gaps: bool) -> Array:
    """An ignored variable is at its mean, whatever it holds, unless the row shows no other variable."""
    xp, centred, varies = namespace(x), x - model.mean[..., None, :], varying(model)
    if varies is None:
        return centred
    varies = varies[..., None, :]
    centred = xp.where(varies, centred, 0.0)
    return xp.where(xp.all(xp.isnan(centred) | ~varies, axis=-1, keepdims=True), xp.nan, centred) if gaps else centred


@kernel
def log_prob(model: Model, x: Array, *, gaps: bool) -> Array:
    """As one column."""
    varies = varying(model)
    density = low_rank(model).scaled(model.scale).log_density()  # Rescaling the model spares a pass over the rows.

    def of(x: Array) -> Array:
        centred = _centred(model, x, gaps=gaps)
        centred, seen = seen_cells(centred) if gaps else (centred, None)
        found = density(centred, seen)[..., None]
        if varies is None:
            return found
        ignored = as_float(~varies, centred)[..., None, :]  # Each has added the peak of a standard normal density.
        counted = namespace(x).sum(ignored if seen is None else ignored * seen, axis=-1, keepdims=True)
        return found + counted * (math.log(2 * math.pi) / 2)

    return by_rows(of, x, model.mean.dtype)


def complete_scores(model: Model, x: Array, parts: Ingredients, method: str) -> Array:
    weights = scoring.score_weights(parts, method) / model.scale[..., None]
    return by_rows(lambda x: _centred(model, x, gaps=False) @ weights, x, model.mean.dtype)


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
        centred, seen = seen_cells(_centred(model, x, gaps=True))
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
