"""Many small positive definite matrices, stacked along the last axis: (..., k, k, count).

LAPACK takes them one at a time, and for a small one the call costs more than the arithmetic. With the stack as the
inner axis, each step of an elimination is one operation on all of them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, diagonal, is_jax, namespace
from .control import keeping_its_rule
from .jax_linalg import swept
from .kernels import full_precision
from .linalg import inverse_factor

_NUMPY_ORDER, _JAX_ORDER = 16, 32  # Up to which elimination on all the matrices at once is the quicker, on one core.
_FEWEST = 100  # Matrices that repay NumPy's overhead for each step of the elimination.


def _by_bordering(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row of the inverse Cholesky factor follows from those above it.

    To border the inverse itself would square the condition number, and rows with a total have one of 1e9.
    """
    factors, log_dets = np.zeros(matrices.shape, matrices.dtype), 0.0
    for j in range(matrices.shape[-2]):
        earlier = factors[..., :j, :j, :]
        row = np.einsum("...abr,...br->...ar", earlier, matrices[..., j, :j, :])
        pivots = matrices[..., j, j, :] - np.einsum("...ar,...ar->...r", row, row)
        factors[..., j, j, :], log_dets = 1 / np.sqrt(pivots), log_dets + np.log(pivots)
        factors[..., j, :j, :] = np.einsum("...abr,...ar->...br", earlier, row) * -factors[..., j, j, None, :]
    return np.einsum("...jar,...jbr->...abr", factors, factors), np.asarray(log_dets)


@jax.custom_jvp
def _by_sweeps(matrices: Array) -> tuple[Array, Array]:
    """Gauss–Jordan elimination, whose shapes are fixed. It compiles to a tenth of the kernels that LAPACK needs."""

    def sweep(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrices, pivots = swept(k, state[0], rows=-3)
        return matrices, state[1] + jnp.log(pivots[..., 0, 0, :])

    return jax.lax.fori_loop(0, matrices.shape[-2], sweep, (matrices, 0 * matrices[..., 0, 0, :]))


@_by_sweeps.defjvp
def _by_sweeps_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (inverses, log_dets), (change,) = keeping_its_rule(_by_sweeps)(*primals), tangents
    with full_precision():
        moved = -jnp.einsum("...abr,...bcr,...cdr->...adr", inverses, change, inverses)
    return (inverses, log_dets), (moved, jnp.sum(inverses * change, axis=(-3, -2)))


def inverses_and_log_dets(matrices: Array) -> tuple[Array, Array]:
    """A log-determinant is NaN where the matrix is not positive definite."""
    xp, order = namespace(matrices), matrices.shape[-2]
    if order == 1:
        return 1 / matrices, xp.log(matrices[..., 0, 0, :])
    if is_jax(matrices) and order <= _JAX_ORDER:
        return keeping_its_rule(_by_sweeps)(matrices)
    if type(matrices) is np.ndarray and order <= _NUMPY_ORDER and math.prod(matrices.shape) >= _FEWEST * order**2:
        with np.errstate(all="ignore"):
            return _by_bordering(matrices)
    factors = inverse_factor(xp.moveaxis(matrices, -1, -3))
    return xp.moveaxis(factors.mT @ factors, -3, -1), -2 * xp.sum(xp.log(diagonal(factors)), axis=-1)
