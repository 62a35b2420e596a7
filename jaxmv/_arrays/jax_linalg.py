"""JAX's decompositions, made safe to run side by side on a CPU.

jaxlib splits a large batch of LAPACK calls over its thread pool and blocks a thread until they finish. XLA runs
independent operations at the same time, so as many such batches as there are cores deadlock. Here a batch, or a
caller's ``vmap``, goes in pieces too small to be split, and derivatives are products with an inverse, so that
``jacfwd`` and ``jacrev`` batch no LAPACK call either.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.custom_batching import custom_vmap

from .arrays import Array, divided, symmetric
from .control import keeping_its_rule
from .kernels import full_precision

BATCHED_ORDER = 32
"""Up to which cuSOLVER has a batched singular value decomposition, and PyTorch uses its batched ``eigh``."""

_GPU_BATCH = 2**14  # Some versions of cuSOLVER fail on a batch of over about 32,000 matrices.
_UNSPLIT = 100_000  # Operations; jaxlib splits a batch from twice this.


def _in_turn(function: Callable[..., Any], width: int, *arrays: Array) -> Any:
    """``function`` of matrices with the same batch axes, no more than ``width`` members at a time."""
    batch = arrays[0].shape[:-2]
    if math.prod(batch) <= width:
        return function(*arrays)
    flat = [a.reshape(-1, *a.shape[-2:]) for a in arrays]
    result = jax.lax.map(lambda members: function(*members), flat, batch_size=width if width > 1 else None)
    return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), result)


def _in_pieces(function: Callable[..., Any], cost: int, on_gpu: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """``cost`` times the cube of a matrix's order bounds the operations on it. Not differentiable.

    ``on_gpu`` takes the place of ``function`` for a batch there.
    """

    @custom_vmap
    def pieces(*arrays: Array) -> Any:
        batch = jnp.broadcast_shapes(*(a.shape[:-2] for a in arrays))
        arrays = tuple(jnp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in arrays)
        width = max(1, _UNSPLIT // (cost * max(1, *(a.shape[-2] * a.shape[-1] * a.shape[-2] for a in arrays))))

        with full_precision():
            if math.prod(batch) <= width:
                return function(*arrays)
            cpu, gpu = partial(_in_turn, function, width), partial(_in_turn, on_gpu or function, _GPU_BATCH)
            return jax.lax.platform_dependent(*arrays, cpu=cpu, default=gpu)

    @pieces.def_vmap
    def mapped(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        arrays = tuple(a if is_batched else a[None] for a, is_batched in zip(arrays, batched, strict=True))
        depth = max(a.ndim for a in arrays)
        result = pieces(*(jnp.expand_dims(a, range(1, 1 + depth - a.ndim)) for a in arrays))
        return result, jax.tree.map(lambda _: True, result)

    return jax.jit(pieces)


def _differentiable(function: Callable[..., Array], tangent: Callable[..., Array]) -> Callable[..., Array]:
    """``tangent(result, *arguments, *their tangents)`` is the derivative."""
    wrapped = jax.custom_jvp(_in_pieces(function, 2))

    @wrapped.defjvp
    def rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        result = shielded(*primals)
        with full_precision():
            return result, tangent(result, *primals, *tangents)

    shielded = keeping_its_rule(wrapped)
    return shielded


def _identity(matrix: Array) -> Array:
    return jnp.eye(matrix.shape[-1], dtype=matrix.dtype)


def _line(a: Array, k: Array, axis: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(a, k, 1, a.ndim + axis, allow_negative_indices=False)


def _places(a: Array, k: Array, axis: int) -> Array:
    return jax.lax.broadcasted_iota(k.dtype, a.shape, a.ndim + axis)


def swept(k: Array, a: Array, rows: int = -2) -> tuple[Array, Array]:
    """Step k of Gauss–Jordan inversion without pivoting, and its pivot. The columns' axis follows that of ``rows``."""
    in_row, in_column = _places(a, k, rows) == k, _places(a, k, rows + 1) == k
    down, across = jnp.where(in_row, -1, _line(a, k, rows + 1)), jnp.where(in_column, 1, _line(a, k, rows))
    pivot = _line(_line(a, k, rows + 1), k, rows)
    return jnp.where(in_row | in_column, 0, a) - divided(down * across, pivot), pivot


def _factored(k: Array, a: Array) -> Array:
    """The same step for the rows below k alone. Row k becomes that of the inverse Cholesky factor."""
    row, column, (below, pivot) = _places(a, k, -2), _places(a, k, -1), swept(k, a)
    root = jax.lax.rsqrt(jnp.where((row == k) & (column <= k), pivot, jnp.inf))
    own = jnp.where(column == k, 1, _line(a, k, -2)) * root
    return jnp.where(row > k, below, jnp.where(row == k, own, a))


def by_sweeps(matrix: Array, *, factor: bool) -> Array:
    """The inverse of a matrix, or of its Cholesky ``factor``: one looped kernel, where LAPACK's wrappers take six."""
    # A GPU starts kernels for each sweep, which a batch there repays the compiler for sparing.
    unroll = matrix.shape[-1] <= 6 and math.prod(matrix.shape[:-2]) >= 128
    step = _factored if factor else lambda k, a: swept(k, a)[0]
    return jax.lax.fori_loop(0, matrix.shape[-1], step, matrix, unroll=unroll)


def _cholesky_tangent(factor: Array, matrix: Array, change: Array) -> Array:
    back = solve_lower(factor, _identity(factor))
    inner = back @ symmetric(change) @ back.mT
    return factor @ (jnp.tril(inner) - inner * _identity(inner) / 2)


def _log_det(matrix: Array) -> Array:
    sign, value = jnp.linalg.slogdet(matrix)
    return jnp.where(sign > 0, value, jnp.nan)


cholesky = _differentiable(lambda a: jnp.linalg.cholesky(a, symmetrize_input=False), _cholesky_tangent)
solve_lower: Callable[..., Array] = _differentiable(
    lambda a, b: jax.lax.linalg.triangular_solve(a, b, left_side=True, lower=True),
    lambda x, a, b, da, db: solve_lower(a, _identity(a)) @ (db - da @ x),
)
inverse = _differentiable(jnp.linalg.inv, lambda x, a, da: -x @ da @ x)
solve = _differentiable(jnp.linalg.solve, lambda x, a, b, da, db: inverse(a) @ (db - da @ x))
general_log_det = _differentiable(_log_det, lambda x, a, da: jnp.sum(inverse(a).mT * da, axis=(-2, -1)))

solve_definite = _in_pieces(
    lambda a, b: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a, symmetrize_input=False), True), b), 2
)
eigh = _in_pieces(lambda a: tuple(jnp.linalg.eigh(a, symmetrize_input=False)), 16)


def _svd(matrix: Array) -> tuple[Array, ...]:
    return tuple(jnp.linalg.svd(matrix, full_matrices=False))


def _completed(vectors: Array, first: Array) -> Array:
    """With each column from ``first`` on made orthonormal to those before it, or replaced if it lies in their span."""
    size, count = vectors.shape[-2:]
    spare = jnp.asarray(np.random.default_rng(0).standard_normal((size, count)), vectors.dtype)

    def complete(j: Array, vectors: Array) -> Array:
        earlier = jnp.where(jnp.arange(count) < j, vectors, 0)

        def beyond(column: Array) -> Array:
            return column - earlier @ (earlier.mT @ column)

        own = beyond(vectors[..., j, None])
        is_new = jnp.linalg.norm(own, axis=-2, keepdims=True) > 0.1
        column = beyond(jnp.where(is_new, own, beyond(spare[:, j, None])))[..., 0]
        return vectors.at[..., j].set(column / jnp.linalg.norm(column, axis=-1, keepdims=True))

    return jax.lax.fori_loop(first, count, complete, vectors)


def svd_by_eigh(matrix: Array) -> tuple[Array, ...]:
    """From [[0, M], [M', 0]], whose eigenvectors hold both singular vectors. A GPU takes a batch of those at once."""
    *batch, p, q = matrix.shape
    if not BATCHED_ORDER < max(p, q) <= 4 * max(min(p, q), BATCHED_ORDER):  # A long matrix would be mostly border.
        return _svd(matrix)
    bordered = jnp.zeros((*batch, p + q, p + q), matrix.dtype).at[..., p:, :p].set(matrix.mT)
    values, vectors = (a[..., : -min(p, q) - 1 : -1] for a in jnp.linalg.eigh(bordered, symmetrize_input=False))
    left, right = (
        a / jnp.maximum(jnp.linalg.norm(a, axis=-2, keepdims=True), 1e-20) for a in jnp.split(vectors, [p], axis=-2)
    )
    # Near a singular value of zero the eigenvectors mix, and their halves are no longer orthogonal.
    mixed = values <= jnp.finfo(values.dtype).eps ** 0.4 * values[..., :1]
    first = min(p, q) - jnp.max(jnp.sum(mixed, axis=-1))
    return _completed(left, first), jnp.maximum(values, 0), _completed(right, first).mT


svd = _in_pieces(_svd, 64, svd_by_eigh)


def eigenvalues(matrix: Array) -> Array:
    """With JAX's own derivatives."""
    return _in_turn(jnp.linalg.eigvalsh, _GPU_BATCH, matrix)
