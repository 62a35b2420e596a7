"""A criterion as a function of the axes: its value and gradient, and the Newton step that gives its derivative.

Loadings are held transposed, (m, p). The rows of the (m, m) ``axes`` X are the new factors in terms of the old
orthogonal ones: they have unit length, Φ = X X', and the rotated loadings are X⁻ᵀ A.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, diagonal, eye, is_jax, namespace, skew
from .._arrays.control import on_host, slices, varying_as
from .._arrays.derivatives import Linear, Step, as_value_of, is_constant, linear_map, linearize, stop_gradient
from .._arrays.linalg import inverse, solve_small
from .._solvers.conjugate_gradients import conjugate_gradients
from .._solvers.matrix_functions import orthonormalized, pseudo_solver
from .criteria import Criterion

_LEAST_ITERATIONS = 20  # Of conjugate gradients, for a direction. They took 43 with 27 factors.
_TURN_SIZE = 128  # Times m²: about the numbers that one row of the Hessian takes.
# Up to these, to write out the Hessian takes no longer than conjugate gradients, and half as many kernels.
_FEW_TURNS = 15
_SMALL_HESSIAN = 10_000  # Loadings, over all its rows.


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
    """Of axes that are allowed already, so that only the derivative changes. JAX then compiles nothing else."""
    allowed = unit_rows if oblique else orthonormalized
    return as_value_of(allowed, stop_gradient(axes), axes) if is_jax(axes) else allowed(axes)


def _allowed(oblique: bool, turn: Array) -> Array:
    """The part of C that does more than change the axes' lengths or, if they are orthogonal, their angles."""
    return turn * (1 - eye(turn.shape[-1], turn)) if oblique else skew(turn)


def _move(oblique: bool, axes: Array, turn: Array) -> Array:
    """C X, less what would change the lengths of the axes."""
    move = turn @ axes
    return move - axes * namespace(axes).sum(axes * move, axis=-1, keepdims=True) if oblique else move


@cache
def _basis(oblique: bool, m: int) -> np.ndarray:
    """Orthonormal matrices that span the allowed C."""
    units = np.eye(m * m).reshape(m, m, m, m)
    return units[~np.eye(m, dtype=bool)] if oblique else 2**0.5 * skew(units[np.triu_indices(m, 1)])


def _dense_solver(oblique: bool, hessian: Linear, start: Array) -> Linear:
    """It writes out the Hessian, with a row for each matrix of the basis."""
    xp, (*batch, m, _) = namespace(start), start.shape
    basis = varying_as(constant(_basis(oblique, m), start), start)
    count = basis.shape[0]
    turns = xp.reshape(basis, (count, *[1] * len(batch), m, m))
    pieces = [slice(None)] if is_jax(start) else slices(count, _TURN_SIZE * math.prod(start.shape), like=start)
    changes = xp.moveaxis(xp.concat([hessian(turns[where, ...]) for where in pieces]), 0, -3)
    basis = xp.reshape(basis, (count, m * m))
    solve = pseudo_solver(xp.reshape(changes, (*batch, count, m * m)) @ basis.mT)
    return lambda b: xp.reshape(solve(xp.reshape(b, (*b.shape[:-2], 1, m * m)) @ basis.mT) @ -basis, b.shape)


def _solver(oblique: bool, start: Array, inputs: tuple[Array, Criterion]) -> Linear:
    """The map from a gradient in C to Newton's C."""
    factors, criterion = inputs
    m, p = factors.shape[-2:]
    n_turns = m * (m - 1) // (1 if oblique else 2)
    slope = linearize(lambda axes: measure(criterion, oblique, axes, factors).gradient, start)

    def hessian(turn: Array) -> Array:
        return slope(_move(oblique, start, turn))

    if n_turns <= _FEW_TURNS and n_turns * m * p <= _SMALL_HESSIAN:
        return _dense_solver(oblique, hessian, start)

    def solver(b: Array) -> Array:
        if is_constant(b) and n_turns <= _LEAST_ITERATIONS * (b.size // start.size):
            return _dense_solver(oblique, hessian, start)(b)
        return conjugate_gradients(lambda turn: _allowed(oblique, hessian(turn)), _allowed(oblique, -b), (-2, -1))

    return solver


def newton_step(oblique: bool, start: Array, inputs: tuple[Array, Criterion]) -> Step:
    """``inputs`` are the unrotated factors and the criterion."""
    solver = on_host(partial(_solver, oblique), start, inputs)

    def step(axes: Array, inputs: tuple[Array, Criterion]) -> Array:
        factors, criterion = inputs
        axes = _retract(oblique, axes)
        turn = linear_map(solver, measure(criterion, oblique, axes, factors).gradient)
        return axes + _move(oblique, start, turn)

    return step
