"""A criterion as a function of the axes: its value and gradient, and the Newton step that gives its derivative.

Loadings are held transposed, (m, p). The rows of the (m, m) ``axes`` X are the new factors in terms of the old
orthogonal ones: they have unit length, Φ = X X', and the rotated loadings are X⁻ᵀ A.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, diagonal, epsilon, eye, is_jax, namespace, skew
from .._arrays.control import on_host, slices
from .._arrays.derivatives import Linear, Step, is_constant, linear_map, linearize
from .._arrays.linalg import inverse, solve, solve_small
from .._solvers.conjugate_gradients import conjugate_gradients
from .._solvers.matrix_functions import orthonormalized
from .criteria import Criterion

_LEAST_ITERATIONS = 20  # Of conjugate gradients, for a direction. They took 43 with 27 factors.
_DIRECTION_SIZE = 128  # Times m²: about the numbers that one direction of the Hessian takes.


def unit_rows(axes: Array) -> Array:
    xp = namespace(axes)
    return axes / xp.sqrt(xp.sum(axes * axes, axis=-1, keepdims=True))


class Measured(NamedTuple):
    value: Array
    gradient: Array  # In C, for the allowed moves X + C X.
    moment: Array  # The gradient among all linear maps of the loadings.
    transform: Array  # X⁻ᵀ.
    rotated: Array
    curvature: Array | None  # In each loading.


def measure(criterion: Criterion, oblique: bool, axes: Array, factors: Array, *, frozen: bool = False) -> Measured:
    """``frozen`` axes need no derivative, and JAX then inverts them by a much smaller program."""
    transform = axes
    if oblique:
        transform = solve_small(axes @ axes.mT, axes) if frozen and is_jax(axes) else inverse(axes.mT)
    rotated = transform @ factors
    value, gradient, curvature = criterion.with_curvature(rotated)
    moment = rotated @ gradient.mT
    relative = diagonal(moment)[..., None] * (axes @ axes.mT) - moment if oblique else skew(moment.mT)
    return Measured(value, relative, moment, transform, rotated, curvature)


def _retract(oblique: bool, axes: Array) -> Array:
    return unit_rows(axes) if oblique else orthonormalized(axes)


def _tangent(oblique: bool, start: Array, direction: Array) -> Array:
    """The part of ``direction`` that keeps the rows of ``start`` at unit length, or orthonormal."""
    if oblique:
        return direction - start * namespace(start).sum(start * direction, axis=-1, keepdims=True)
    return skew(direction @ start.mT) @ start


def _gradient_near(oblique: bool, start: Array) -> Step:
    dual = inverse(start.mT) if oblique else start
    return lambda axes, inputs: _tangent(oblique, start, measure(inputs[1], oblique, axes, inputs[0]).gradient @ dual)


def _solve_dense(hessian: Linear, tangent: Linear, b: np.ndarray) -> np.ndarray:
    """For many directions ``b`` at one solution, by writing out the Hessian's m² columns."""
    m = b.shape[-1]
    identity = eye(m * m, b)
    allowed = tangent(identity.reshape(-1, m, m))
    matrix = np.concatenate([hessian(allowed[where]) for where in slices(m * m, _DIRECTION_SIZE * m * m)])
    matrix, across = matrix.reshape(identity.shape), identity - allowed.reshape(identity.shape)
    matrix += (np.abs(matrix).max() or 1.0) * (across + epsilon(b) ** 0.75 * identity)  # The ridge is for flat turns.
    return solve(matrix.T, b.reshape(-1, m * m).T).T.reshape(b.shape)


def _hessian_solver(oblique: bool, start: Array, inputs: tuple[Array, Criterion]) -> Linear:
    tangent, gradient = partial(_tangent, oblique, start), _gradient_near(oblique, start)
    hessian = linearize(lambda axes: gradient(_retract(oblique, axes), inputs), start)

    def definite(direction: Array) -> Array:
        """The Hessian is zero across the allowed moves, where conjugate gradients would blow rounding up."""
        allowed = tangent(direction)
        return hessian(allowed) + (direction - allowed)

    def solver(b: Array) -> Array:
        m = start.shape[-1]
        if is_constant(b) and start.size == m * m and _LEAST_ITERATIONS * len(b) >= m * m:
            return tangent(_solve_dense(hessian, tangent, tangent(b)))
        return tangent(conjugate_gradients(definite, tangent(b), (-2, -1)))

    return solver


def newton_step(oblique: bool, start: Array, inputs: tuple[Array, Criterion]) -> Step:
    """``inputs`` are the unrotated factors and the criterion."""
    solver, gradient = on_host(partial(_hessian_solver, oblique), start, inputs), _gradient_near(oblique, start)

    def step(axes: Array, inputs: tuple[Array, Criterion]) -> Array:
        axes = _retract(oblique, axes)
        return axes - linear_map(solver, gradient(axes, inputs))

    return step
