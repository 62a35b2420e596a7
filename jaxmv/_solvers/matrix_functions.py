"""Decompositions whose derivatives stay finite, and right, at tied eigenvalues."""

from typing import Any

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    column_products,
    epsilon,
    eye,
    is_jax,
    largest,
    namespace,
    skew,
    small_product,
    symmetric,
)
from .._arrays.control import on_host
from .._arrays.derivatives import Linear, Step, implicit, stop_gradient
from .._arrays.linalg import eigh, svd

TIE_POWER = 0.6
"""Values whose relative gap is under this power of the rounding unit count as tied."""


def reciprocal(x: Array, valid: Array) -> Array:
    """``1 / x`` where ``valid`` and zero elsewhere, with a finite derivative everywhere."""
    xp = namespace(x)
    return xp.where(valid, 1 / xp.where(valid, x, 1.0), 0.0)


def root(x: Array, valid: Array) -> Array:
    """``√x`` where ``valid`` and one elsewhere, with a finite derivative everywhere."""
    xp = namespace(x)
    return xp.sqrt(xp.where(valid, x, 1.0))


def reciprocal_root(x: Array, valid: Array) -> Array:
    """``1 / √x`` where ``valid`` and zero elsewhere, with a finite derivative everywhere."""
    return as_float(valid, x) / root(x, valid)


def orthonormalized(q: Array) -> Array:
    """One Newton step toward orthonormal columns."""
    return 1.5 * q - 0.5 * small_product(q, small_product(q.mT, q))


def _row_times(row: Array, matrix: Array) -> Array:
    """XLA fuses a sum of products with the work around it, where a matrix product would stand between two kernels."""
    return column_products(row.mT, matrix) if is_jax(row) else row @ matrix


def pseudo_solver(matrix: Array) -> Linear:
    """From a row b to b M⁺, for a frozen symmetric M. Flat directions, where no solution is unique, get no step."""
    values, vectors = on_host(eigh, matrix.mT)  # By columns, as LAPACK reads it.
    xp, values = namespace(values), values[..., None, :]
    sizes = xp.abs(values)
    is_firm = sizes > 16 * epsilon(values) * xp.maximum(sizes[..., :1], sizes[..., -1:])
    divisors = xp.where(is_firm, values, 1.0)
    return lambda b: _row_times(xp.where(is_firm, _row_times(b, vectors) / divisors, 0.0), vectors.mT)


def _eigenvector_step(start: Array, matrix: Array) -> Step:
    xp = namespace(start)
    values, basis = eigh(matrix)
    own = xp.sum(start * (matrix @ start), axis=-2)
    noise = 16 * epsilon(start) * largest(values)[..., None, None]

    def ties(others: Array) -> Array:
        width = epsilon(start) ** TIE_POWER * xp.abs(own[..., None, :]) + noise
        return xp.abs(own[..., None, :] - others[..., :, None]) <= width

    tied, tied_within = ties(values), as_float(ties(own), start)
    inverse_gaps, tied = reciprocal(own[..., None, :] - values[..., :, None], ~tied), as_float(tied, start)

    def step(v: Array, matrix: Array) -> Array:
        product = matrix @ v
        residual = product - v @ (tied_within * (v.mT @ product))
        within = symmetric(start.mT @ v) - (v.mT @ v - eye(v.shape[-1], start)) / 2
        return (
            v + basis @ (inverse_gaps * (basis.mT @ residual) - tied * (basis.mT @ v)) + start @ (tied_within * within)
        )

    return step


def as_eigenvectors(vectors: Array, matrix: Array) -> Array:
    """Make known eigenvectors (columns) differentiable in their symmetric ``matrix``.

    Tied vectors have no derivative of their own. They follow their common space, without turning inside it.
    """
    return implicit(vectors, matrix, _eigenvector_step)


def _singular_step(vectors: tuple[Array, Array], matrix: Array) -> Step:
    xp, p = namespace(matrix), matrix.shape[-2]
    start = xp.concat(vectors, axis=-2) * 0.5**0.5

    def bordered(matrix: Array) -> Array:
        *batch, p, q = matrix.shape
        above, below = (xp.broadcast_to(0 * eye(size, start), (*batch, size, size)) for size in (p, q))
        return xp.concat([xp.concat([above, matrix], axis=-1), xp.concat([matrix.mT, below], axis=-1)], axis=-2)

    of_eigenvectors = _eigenvector_step(start, bordered(matrix))

    def step(vectors: tuple[Array, Array], matrix: Array) -> tuple[Array, Array]:
        both = of_eigenvectors(xp.concat(vectors, axis=-2) * 0.5**0.5, bordered(matrix)) * 2**0.5
        return both[..., :p, :], both[..., p:, :]

    return step


def as_singular_vectors(left: Array, right: Array, matrix: Array) -> tuple[Array, Array]:
    """Make known singular vectors differentiable, as eigenvectors of [[0, M], [M', 0]]."""
    return implicit((left, right), matrix, _singular_step)


def widened(matrix: Array) -> Array:
    """In float64 on NumPy, which decomposes in nothing else."""
    return matrix.astype(np.float64, copy=False) if type(matrix) is np.ndarray else matrix


def _leading_triplets(matrix: Array, count: int) -> tuple[Array, Array, Array]:
    """Singular values (..., 1, count) between their vectors, in any order."""
    xp, wide = namespace(matrix), widened(matrix)
    if wide.dtype == matrix.dtype:
        left, values, right = svd(matrix)
        return left[..., :count], values[..., None, :count], right[..., :count, :].mT
    if matrix.shape[-2] < matrix.shape[-1]:
        return _leading_triplets(matrix.mT, count)[::-1]
    # With twice the digits the matrix can be squared, and an eigenproblem takes two thirds of the time.
    squares, right = eigh(wide.mT @ wide)
    values, right = xp.sqrt(at_least(squares[..., None, -count:], epsilon(wide) ** 2)), right[..., -count:]
    left, values, right = (xp.astype(a, matrix.dtype) for a in (wide @ right / values, values, right))
    return left, values, right


def partial_polar(matrix: Array, count: int) -> Array:
    """U V' over the ``count`` leading singular values of a matrix of order one: the gradient of their sum.

    That sum has a kink where a value is zero, and takes no slope from it.
    """
    left, values, right = _leading_triplets(stop_gradient(matrix), count)
    left, right = as_singular_vectors(left, right, matrix)
    return (left * as_float(values > epsilon(values) ** 0.7, values)) @ right.mT


def _sylvester(vectors: Array, values: Array) -> Any:
    """The solution X of S X + X S = B, as a function of B, from the eigenpairs of S."""
    sums = values[..., :, None] + values[..., None, :]
    weights = reciprocal(sums, sums > epsilon(sums) * largest(values)[..., None, None])
    return lambda b: vectors @ (weights * (vectors.mT @ b @ vectors)) @ vectors.mT


def _inverse_root_step(start: Array, matrix: Array) -> Step:
    values, vectors = eigh(matrix)
    solve = _sylvester(vectors, namespace(values).abs(values) ** 0.5)
    return lambda y, matrix: y - solve(y @ matrix @ y - eye(y.shape[-1], start))


def inverse_root(matrix: Array) -> Array:
    """The symmetric inverse square root; zero on the null space."""
    values, vectors = eigh(stop_gradient(matrix))
    positive = values > 16 * epsilon(values) * values[..., -1:]
    start = (vectors * reciprocal_root(values, positive)[..., None, :]) @ vectors.mT
    return implicit(start, matrix, _inverse_root_step)


def _polar_step(start: Array, matrix: Array) -> Step:
    values, vectors = eigh(symmetric(start.mT @ matrix))
    solve = _sylvester(vectors, values)

    def step(q: Array, matrix: Array) -> Array:
        q = orthonormalized(q)
        return q + start @ solve(2 * skew(q.mT @ matrix))

    return step


def polar(matrix: Array) -> Array:
    """The orthogonal matrix nearest to a square ``matrix``."""
    left, _, right = svd(stop_gradient(matrix))
    return implicit(left @ right, matrix, _polar_step)


def _whitener_step(start: Array, matrix: Array) -> Step:
    dual = start.mT @ matrix
    kept = dual @ start

    def step(w: Array, matrix: Array) -> Array:
        return start @ (symmetric(dual @ w) - (w.mT @ matrix @ w - kept) / 2)

    return step


def as_whitener(whitener: Array, matrix: Array) -> Array:
    """Make a known W with W' M W = I differentiable in M. Zero columns, for a singular M, stay zero."""
    return implicit(whitener, matrix, _whitener_step)
