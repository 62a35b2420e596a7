"""Search directions for the bounded minimiser. Variables that are not ``free`` stay where they are."""

import math
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    constant,
    diagonal,
    epsilon,
    eye,
    full,
    largest,
    namespace,
    summed,
)
from .._arrays.linalg import eigh, solve_definite, solve_lower
from .._arrays.members import for_members

_PAIRS = 8
_MANY = 10_000  # Variables, from which half as many pairs are kept, to save memory.


def restricted(hessian: Array, free: Array) -> Array:
    """``hessian`` with the rows and columns of held variables taken from the identity."""
    return namespace(hessian).where(free[..., :, None] & free[..., None, :], hessian, eye(free.shape[-1], hessian))


def pseudo_inverse(matrix: Array) -> Array:
    """Of a symmetric matrix. Flat directions, along which a solution is not unique, get no step."""
    xp = namespace(matrix)
    values, vectors = eigh(matrix)
    firm = xp.abs(values) > 16 * epsilon(matrix) * largest(values)[..., None]
    return (vectors * xp.where(firm, 1 / xp.where(firm, values, 1.0), 0.0)[..., None, :]) @ vectors.mT


def capped(step: Array, cap: Array | float) -> Array:
    """``step``, shortened until no entry exceeds its ``cap``."""
    return step / at_least(largest(step / cap), 1.0)[..., None]


def newton(
    hessian: Array, gradient: Array, free: Array, cap: Array | float = math.inf, *, tries_cholesky: bool = True
) -> Array:
    """Newton's step, shortened to the ``cap`` on each entry.

    Where the Hessian is not positive definite it takes absolute eigenvalues, and each eigenvector's part is shortened.
    """
    xp = namespace(gradient)
    hessian, downhill = restricted(hessian, free), xp.where(free, -gradient, 0.0)
    cap = cap + xp.zeros_like(gradient[..., :1])

    def reflected(system: tuple[Array, Array, Array]) -> Array:
        hessian, downhill, cap = system
        values, vectors = eigh(hessian)
        sizes, along = xp.abs(values), summed(vectors * downhill[..., None], -2)
        sizes = sizes + epsilon(values) ** 0.75 * xp.maximum(sizes[..., :1], sizes[..., -1:])
        reach = cap if cap.shape[-1] == 1 else summed(vectors * vectors * cap[..., None], -2)
        along = xp.minimum(xp.maximum(along / sizes, -reach), reach)
        return summed(vectors * along[..., None, :])

    if not tries_cholesky:
        return reflected((hessian, downhill, cap))
    step = capped(solve_definite(hessian, downhill[..., None])[..., 0], cap)
    return for_members(~xp.isfinite(step[..., 0]), reflected, (hessian, downhill, cap), step)


class Secants(NamedTuple):
    """The last point, and the latest changes in ``x`` and in the gradient, oldest first."""

    x: Array
    gradient: Array
    steps: Array
    changes: Array

    @classmethod
    def empty(cls, x: Array) -> "Secants":
        """Before the first step, the last point is at infinity."""
        *batch, size = x.shape
        blank = namespace(x).broadcast_to(full((), 0.0, x), (*batch, _PAIRS if size < _MANY else _PAIRS // 2, size))
        return cls(full(x.shape, float("inf"), x), blank[..., 0, :], blank, blank)


def quasi_newton(x: Array, gradient: Array, curvature: Array, free: Array, memory: Secants) -> tuple[Array, Secants]:
    """The L-BFGS step from the diagonal Hessian ``curvature``, its two loops written as one triangular system."""
    xp, pairs = namespace(x), memory.steps.shape[-2]
    latest = xp.where(xp.isinf(memory.x), 0.0, x - memory.x)
    steps = xp.concat([memory.steps[..., 1:, :], latest[..., None, :]], axis=-2)
    changes = xp.concat([memory.changes[..., 1:, :], (gradient - memory.gradient)[..., None, :]], axis=-2)
    memory = Secants(x, gradient, steps, changes)
    mask = as_float(free, x)
    steps, gradient = steps * mask[..., None, :], (gradient * mask)[..., None]
    products = changes @ steps.mT
    bends = diagonal(products)
    useful = as_float(bends > 0, x)
    useful = useful[..., None]
    lower = xp.where((useful * useful.mT * constant(np.tri(pairs), x)) > 0, products, eye(pairs, x))
    back = solve_lower(lower, eye(pairs, x)) * useful
    first = back.mT @ (steps @ gradient)
    step = (gradient - changes.mT @ first) * (mask / curvature)[..., None]
    step = step + steps.mT @ (back @ (bends[..., None] * first - changes @ step))
    return -step[..., 0], memory
