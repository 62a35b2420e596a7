"""Whitening that reveals rank, and the leading singular vectors of what it leaves."""

from typing import NamedTuple

from .._arrays.arrays import (
    Array,
    as_float,
    column_products,
    diagonal,
    divided,
    full,
    greatest,
    namespace,
    summed,
    total,
)
from .._arrays.control import when
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import eigh, inverse_factor, last_eigenvectors, svd
from .matrix_functions import as_singular_vectors, as_whitener, root

_PARTIAL_FROM = 256  # The order from which a few singular vectors are found without the others.


class Whitener(NamedTuple):
    matrix: Array  # W, with W' M W = I but for zero columns beyond the rank.
    rank: Array
    ill_conditioned: Array  # Whether M is so ill conditioned that forming it has lost digits that matter.


def rank_cutoff(order: int, eps: float) -> float:
    """The share of the largest eigenvalue of a Gram matrix below which the others are rounding."""
    return 8 * order**0.5 * eps


def _by_cholesky(matrix: Array, cutoff: float, eps: float) -> Whitener:
    factor = inverse_factor(matrix)
    inflation = greatest(column_products(factor, factor), (-2, -1))  # The largest variance inflation factor.
    ill_conditioned = ~(inflation < min(eps ** (-1 / 3), 0.1 / cutoff))
    return Whitener(factor.mT, full(ill_conditioned.shape, float(matrix.shape[-1]), matrix), ill_conditioned)


def _by_eigenvalues(matrix: Array, cutoff: float) -> tuple[Array, Array]:
    xp, (values, vectors) = namespace(matrix), eigh(matrix)
    kept = values > cutoff * values[..., -1:]
    factor = divided(vectors, xp.sqrt(xp.where(kept, values, xp.inf))[..., None, :])
    return factor, summed(as_float(kept, values))


def whiten(matrix: Array, cutoff: float, eps: float) -> Whitener:
    """For a positive semi-definite M of about unit diagonal, whose entries have the rounding unit ``eps``.

    Cholesky where that is safe. Otherwise eigenvalues under ``cutoff`` times the largest count as zero.
    """
    frozen = stop_gradient(matrix)
    factor, rank, ill_conditioned = _by_cholesky(frozen, cutoff, eps)
    factor, rank = when(ill_conditioned, lambda: _by_eigenvalues(frozen, cutoff), (factor, rank))
    return Whitener(as_whitener(factor, matrix), rank, ill_conditioned)


def whiten_by_cholesky(matrix: Array, cutoff: float, eps: float) -> Whitener:
    """The first way of ``whiten`` alone, for a caller that replaces the members that are ``ill_conditioned``."""
    factor, rank, ill_conditioned = _by_cholesky(stop_gradient(matrix), cutoff, eps)
    # A NaN would reach the derivative of what replaces it.
    factor = namespace(factor).where(ill_conditioned[..., None, None], 0.0, factor)
    return Whitener(as_whitener(factor, matrix), rank, ill_conditioned)


def whiten_by_eigenvalues(matrix: Array, cutoff: float) -> tuple[Array, Array]:
    """The second way alone, and the rank, for a matrix that has been whitened once and is likely to be singular.

    An axis without variance is left out. It stands for weights that the first whitening has magnified some ten million
    times, so even the rounding in its covariances would give redundant columns weights that depend on the rows' order.
    """
    frozen = stop_gradient(matrix)
    used = diagonal(frozen) > cutoff
    factor, rank = _by_eigenvalues(frozen * as_float(used[..., None] & used[..., None, :], frozen), cutoff)
    return as_whitener(factor, matrix), rank


def leading_eigenvectors(matrix: Array, count: int) -> Array:
    """In falling order, with no derivative. A matrix that is not finite, which its caller flags, counts as zero."""
    xp, matrix = namespace(matrix), stop_gradient(matrix)
    matrix = xp.where(xp.isfinite(total(matrix))[..., None, None], matrix, 0.0)
    return xp.flip(last_eigenvectors(matrix, count), axis=-1)


def leading_singular_vectors(matrix: Array, count: int) -> tuple[Array, Array, Array]:
    """Left and right vectors as columns, differentiable at ties too, and whether they converged."""
    xp, frozen = namespace(matrix), stop_gradient(matrix)
    if min(matrix.shape[-2:]) >= max(_PARTIAL_FROM, 16 * count):
        if matrix.shape[-2] < matrix.shape[-1]:
            right, left, converged = leading_singular_vectors(matrix.mT, count)
            return left, right, converged
        right, converged = leading_eigenvectors(frozen.mT @ frozen, count), xp.isfinite(total(frozen))
        left = frozen @ right
        squares = xp.sum(left * left, axis=-2, keepdims=True)
        left = left / root(squares, squares > 0)
    else:
        left, values, right = svd(frozen)
        left, right, converged = left[..., :count], right[..., :count, :].mT, xp.isfinite(values[..., 0])
    return *as_singular_vectors(left, right, matrix), converged
