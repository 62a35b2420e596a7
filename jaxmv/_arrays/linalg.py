"""Decompositions that fail softly: a bad member of a batch gives NaN and leaves the others alone."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from . import jax_linalg
from .arrays import NUMPY, Array, constant, diagonal, eye, is_cupy, is_torch, namespace, small_product, to_numpy
from .control import by_numpy
from .placement import placement

# Below this order a general solve beats waking the second thread pool of scipy.linalg.
_TRIANGULAR_ORDER = 256
_DIRECT_ORDER = 64  # Up to which LAPACK stays on one thread.
_LOOPED_ORDER = 16  # NumPy has no triangular inverse for a batch. Above this, LAPACK's repays a loop over it.
_HOST_ORDER = 128  # Up to which one thread of LAPACK decomposes a matrix sooner than a GPU that is given it alone.
_EIGH_BATCH = 4096  # cuSOLVER takes PyTorch 270 kB for each member, however small, and fails at 100,000 of them.


def _memberwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """Call a NumPy-like ``function`` whose result has the shape of its last argument."""
    try:
        return function(*arrays)
    except np.linalg.LinAlgError:
        pass
    batch = np.broadcast_shapes(*(a.shape[:-2] for a in arrays))
    hosts = [np.broadcast_to(to_numpy(a), (*batch, *a.shape[-2:])) for a in arrays]
    result = np.full_like(hosts[-1], np.nan)
    if result.size > result.shape[-1] * result.shape[-2]:
        for member in np.ndindex(batch):
            try:
                result[member] = getattr(np.linalg, function.__name__)(*(a[member] for a in hosts))
            except np.linalg.LinAlgError:
                continue
    return constant(result, arrays[-1])


@cache
def _lapack() -> Any:
    from scipy.linalg import lapack

    return lapack


def _is_one(matrix: Array) -> bool:
    return type(matrix) is np.ndarray and 0 < matrix.size == matrix.shape[-1] ** 2 and matrix.dtype == np.float64


def _is_one_small(matrix: Array) -> bool:
    """Whether LAPACK should be called directly: for one small matrix, NumPy's wrappers cost several times the work."""
    return _is_one(matrix) and matrix.shape[-1] <= _DIRECT_ORDER


def _is_small_unbatched(matrix: Array) -> bool:
    """As ``_is_one_small``, but not a batch of one, whose axes the result would have to keep."""
    return (
        type(matrix) is np.ndarray and matrix.ndim == 2 and 0 < len(matrix) <= _DIRECT_ORDER and matrix.dtype == float
    )


def _is_one_large(matrix: Array) -> bool:
    """For these, NumPy has no triangular routines, so LAPACK is called directly. The transpose is in LAPACK's order."""
    return _is_one(matrix) and matrix.shape[-1] >= _TRIANGULAR_ORDER


def _blank(result: Array, info: Array) -> Array:
    return result.masked_fill((info != 0)[..., None, None], np.nan)


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor; NaN where the matrix is not positive definite."""
    if _is_small_unbatched(matrix):
        factor, info = _lapack().dpotrf(matrix.T)
        return matrix * np.nan if info else factor.T
    xp = namespace(matrix)
    if xp is jnp:
        return jax_linalg.cholesky(matrix)
    if is_torch(matrix):
        return _blank(*xp.linalg.cholesky_ex(matrix))
    if is_cupy(matrix):  # It reports no failure, but leaves the pivot at which it stopped.
        factor = xp.linalg.cholesky(matrix)
        return xp.where(xp.all(diagonal(factor) > 0, axis=-1)[..., None, None], factor, xp.nan)
    return _memberwise(xp.linalg.cholesky, matrix)


def solve(matrix: Array, b: Array) -> Array:
    """``matrix⁻¹ b`` for a matrix ``b``; not finite where ``matrix`` is singular."""
    xp = namespace(matrix)
    if xp is jnp:
        return jax_linalg.solve(matrix, b)
    if is_torch(matrix):
        matrix, b = matrix[None], b[None]  # PyTorch would read a b with one axis fewer as a batch of vectors.
        return _blank(*xp.linalg.solve_ex(matrix, b[(None,) * (matrix.ndim - b.ndim)]))[0]
    if xp is not NUMPY:  # CuPy does not broadcast.
        batch = np.broadcast_shapes(matrix.shape[:-2], b.shape[:-2])
        matrix, b = (xp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in (matrix, b))
    return _memberwise(xp.linalg.solve, matrix, b)


def inverse(matrix: Array) -> Array:
    if _is_small_unbatched(matrix):
        *_, result, info = _lapack().dgesv(matrix, eye(len(matrix), matrix))
        return matrix * np.nan if info else result
    xp = namespace(matrix)
    if xp is jnp:
        return jax_linalg.inverse(matrix)
    if is_torch(matrix):
        return _blank(*xp.linalg.inv_ex(matrix))
    return _memberwise(xp.linalg.inv, matrix)


def solve_lower(factor: Array, b: Array) -> Array:
    """``factor⁻¹ b`` for a lower triangular ``factor``."""
    xp = namespace(factor)
    if xp is jnp:
        return jax_linalg.solve_lower(factor, b)
    if is_torch(factor):
        return xp.linalg.solve_triangular(factor, b, upper=False)
    if xp is NUMPY and factor.ndim == b.ndim == 2 and factor.shape[-1] >= _TRIANGULAR_ORDER:
        from scipy.linalg import solve_triangular

        return solve_triangular(factor, b, lower=True, check_finite=False)
    return solve(factor, b)


def transposed_product(factor: Array, b: Array) -> Array:
    """``factor' b`` for a lower triangular ``factor``, whose zeros are half of the work."""
    if _is_one_large(factor) and factor.ndim == b.ndim == 2:
        from scipy.linalg.blas import dtrmm

        return dtrmm(1.0, factor.T, b.T, side=1, trans_a=1).T
    return factor.mT @ b


def _lapack_inverse_factor(matrix: np.ndarray) -> np.ndarray:
    """Of one matrix in float64. Its transpose is in LAPACK's order."""
    lapack = _lapack()
    factor, info = lapack.dpotrf(matrix.T)
    return matrix * np.nan if info else lapack.dtrtri(factor, overwrite_c=1)[0].T


def inverse_factor(matrix: Array) -> Array:
    """The inverse ``C`` of the Cholesky factor, so that ``C matrix C' = I``."""
    order, on_numpy = matrix.shape[-1], type(matrix) is np.ndarray
    if _is_one_small(matrix) or _is_one_large(matrix):
        return _lapack_inverse_factor(matrix.reshape(order, order)).reshape(matrix.shape)
    if on_numpy and order > _LOOPED_ORDER and matrix.dtype == np.float64 and matrix.size > order * order:
        return np.stack(list(map(_lapack_inverse_factor, matrix.reshape(-1, order, order)))).reshape(matrix.shape)
    factor = cholesky(matrix)
    return inverse(factor) if on_numpy and order < _TRIANGULAR_ORDER else solve_lower(factor, eye(order, matrix))


def solve_definite(matrix: Array, b: Array) -> Array:
    """``matrix⁻¹ b``; NaN where the matrix is not positive definite. Not differentiable."""
    if namespace(matrix) is jnp:
        return jax_linalg.solve_definite(matrix, b)
    if _is_one(matrix) and b.ndim == matrix.ndim and b.size == b.shape[-2] * b.shape[-1]:
        square, right = matrix.reshape(matrix.shape[-2:]), b.reshape(b.shape[-2:])
        if _is_one_small(matrix) or _is_one_large(matrix):
            _, x, info = _lapack().dposv(square.T, right)
        else:  # NumPy's threads make the factor, and the substitution needs none.
            x, info = _lapack().dpotrs(cholesky(square).T, right)
        return b * np.nan if info else x.reshape(b.shape)
    return solve(matrix, b) + 0 * cholesky(matrix)[..., -1:, -1:]


def solve_small(matrix: Array, b: Array) -> Array:
    """``matrix⁻¹ b`` for small matrices that should be positive definite, by each library's quickest way.

    It is for iterations whose result is checked: a bad matrix gives any result. Not differentiable.
    """
    if is_torch(matrix):
        return namespace(matrix).linalg.inv_ex(matrix)[0] @ b
    return small_product(jax_linalg.by_sweeps(matrix, factor=False) if namespace(matrix) is jnp else inverse(matrix), b)


def small_inverse_factor(matrix: Array) -> Array:
    """``inverse_factor`` for such iterations. Not differentiable."""
    if _is_small_unbatched(matrix):
        return _lapack_inverse_factor(matrix)
    if is_torch(matrix):
        linalg = namespace(matrix).linalg
        return linalg.inv_ex(linalg.cholesky_ex(matrix)[0])[0]
    return jax_linalg.by_sweeps(matrix, factor=True) if namespace(matrix) is jnp else inverse_factor(matrix)


def general_log_det(matrix: Array) -> Array:
    """Of a matrix that need not be symmetric; NaN unless the determinant is positive."""
    xp = namespace(matrix)
    if xp is jnp:
        return jax_linalg.general_log_det(matrix)
    sign, value = xp.linalg.slogdet(matrix)
    return xp.where(sign > 0, value, xp.nan)


def log_det(matrix: Array) -> Array:
    """The log-determinant; NaN where the matrix is not positive definite."""
    xp = namespace(matrix)
    return 2 * xp.sum(xp.log(diagonal(cholesky(matrix))), axis=-1)


def _on_finite(function: Callable[[Array], tuple[Array, ...]], matrix: Array) -> tuple[Array, ...]:
    """A decomposition outside JAX, which would raise at a member that is not finite."""
    xp = namespace(matrix)
    if xp is NUMPY and np.isfinite(xp.sum(matrix)):  # On an accelerator, looking would be a wait.
        return tuple(function(matrix))
    finite = xp.all(xp.isfinite(matrix), axis=(-2, -1))
    parts = function(xp.where(finite[..., None, None], matrix, 0.0))
    return tuple(xp.where(finite[(..., *[None] * (a.ndim - finite.ndim))], a, xp.nan) for a in parts)


def _loops_over_members(matrix: Array) -> bool:
    """Whether an accelerator would take this batch one member at a time, and lose to the host in doing so."""
    order, count = max(matrix.shape[-2:]), math.prod(matrix.shape[:-2])
    return count > 1 and jax_linalg.BATCHED_ORDER < order <= _HOST_ORDER and not placement(matrix).numpy_can_help


def _in_pieces(function: Callable[[Array], tuple[Array, ...]], matrix: Array) -> tuple[Array, ...]:
    xp, batch = namespace(matrix), tuple(matrix.shape[:-2])
    if xp is NUMPY or math.prod(batch) <= _EIGH_BATCH:
        return function(matrix)
    flat = xp.reshape(matrix, (-1, *matrix.shape[-2:]))
    starts = range(0, flat.shape[0], _EIGH_BATCH)
    parts = [function(flat[start : min(start + _EIGH_BATCH, flat.shape[0]), ...]) for start in starts]
    return tuple(xp.reshape(xp.concat(a), (*batch, *a[0].shape[1:])) for a in zip(*parts, strict=True))


def eigh(matrix: Array) -> tuple[Array, ...]:
    """Rising eigenvalues, and eigenvectors as columns, from the lower triangle. Not differentiable."""
    if namespace(matrix) is jnp:
        return jax_linalg.eigh(matrix)
    if _is_small_unbatched(matrix) and math.isfinite(np.add.reduce(matrix, None)):
        values, vectors, info = _lapack().dsyevd(matrix, 1, 1)
        return (values * np.nan, vectors * np.nan) if info else (values, vectors)
    if is_torch(matrix) and _loops_over_members(matrix):
        return by_numpy(eigh, matrix)
    return _on_finite(partial(_in_pieces, namespace(matrix).linalg.eigh), matrix)


def eigenvalues(matrix: Array) -> Array:
    """Rising eigenvalues."""
    if namespace(matrix) is jnp:
        return jax_linalg.eigenvalues(matrix)
    return _on_finite(partial(_in_pieces, lambda a: (namespace(a).linalg.eigvalsh(a),)), matrix)[0]


def svd(matrix: Array) -> tuple[Array, ...]:
    """The thin decomposition ``u diag(s) vt``. Not differentiable."""
    xp = namespace(matrix)
    if xp is jnp:
        return jax_linalg.svd(matrix)
    if (is_torch(matrix) or is_cupy(matrix)) and _loops_over_members(matrix):
        return by_numpy(svd, matrix)
    return _on_finite(lambda a: xp.linalg.svd(a, full_matrices=False), matrix)


def last_eigenvectors(matrix: Array, count: int) -> Array:
    """The eigenvectors of the ``count`` greatest eigenvalues, in rising order."""
    order = matrix.shape[-1]
    if namespace(matrix) is NUMPY and matrix.ndim == 2 and order > 8 * count + 32:
        from scipy.linalg import eigh as partial_eigh

        vectors = partial_eigh(matrix, subset_by_index=(order - count, order - 1), check_finite=False)[1]
        if vectors.shape[-1] == count:  # LAPACK can return fewer from a tight cluster.
            return vectors
    return eigh(matrix)[1][..., order - count :]
