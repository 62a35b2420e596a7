"""Any criterion's minimum from one start, by the steps of Barzilai and Borwein."""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, at_most, divided, epsilon, full, namespace, once
from .._solvers.matrix_functions import orthonormalized
from .._solvers.minimize import Point, Problem, minimize
from .criteria import Criterion
from .geometry import Measured, measure, unit_rows

WIDENING = 1.002
"""Of the tolerance at each step, so that a search that rounding holds back still ends."""

COLLAPSE = 1e3
"""The trace of Φ⁻¹ at which two factors correlate 0.999."""


class Rows(NamedTuple):
    factors: Array
    scale: Array  # Of the criterion. Gradients are in this unit.


class Reached(NamedTuple):
    axes: Array
    dual: Array  # X⁻ᵀ, which rotates the factors.
    value: Array
    converged: Array
    collapsed: Array


class _State(NamedTuple):
    tolerance: Array
    dual: Array
    value: Array


class _Memory(NamedTuple):
    gradient: Array
    rate: Array  # The last step, for each unit of gradient. Its sign says which of the two lengths is next.
    average: Array  # Of past values.


def inner(a: Array, b: Array) -> Array:
    if type(a) is np.ndarray and a.ndim == 2:
        return np.vdot(a, b)
    xp, shape = namespace(a), (*a.shape[:-2], -1)
    return xp.vecdot(xp.reshape(a, shape), xp.reshape(b, shape))


def _has_collapsed(transform: Array) -> Array:
    return inner(transform, transform) > COLLAPSE


def _uphill(oblique: bool, axes: Array, at: Measured, scale: Array) -> Array:
    """The gradient over a rough curvature, which lets weak factors turn as readily as strong ones.

    It is a change in X if that is oblique, and else in C.
    """
    xp = namespace(scale)
    if not oblique:
        return divided(at.gradient, scale)
    if at.curvature is not None:
        ridge = 1e-6 * at.value[..., None, None]  # For an empty factor. Geomin's value is of the order of its scale.
        return at.gradient / ((at.rotated * at.rotated) @ at.curvature.mT + ridge) @ axes
    sizes = xp.vecdot(at.rotated, at.rotated)[..., None]
    return at.gradient @ at.transform / (scale * (sizes / xp.max(sizes, axis=-2, keepdims=True) + 1e-4))


def _evaluate(oblique: bool, criterion: Criterion, rows: Rows, axes: Array, state: _State, memory: _Memory) -> Point:
    """Good steps of this kind often rise, so what must fall is a running average of the values."""
    xp, at = namespace(axes), measure(criterion, oblique, axes, rows.factors, frozen=True)
    average = xp.where(memory.rate == 0, at.value, 0.7 * memory.average + 0.3 * at.value)
    noise = 8 * epsilon(axes) * (rows.scale + xp.abs(at.value))
    gradient = _uphill(oblique, axes, at, rows.scale[..., None, None])
    slope = xp.sqrt(inner(gradient, gradient))
    stationary = ~(slope > state.tolerance)
    if oblique:
        stationary = stationary | _has_collapsed(at.transform)
    state = _State(WIDENING * state.tolerance, at.transform, at.value)
    return Point(average, noise, stationary, state, (gradient, slope))


def _direction(rows: Rows, axes: Array, point: Point, memory: _Memory, length: Array) -> tuple[Array, _Memory]:
    xp, (gradient, slope) = namespace(axes), point.derivatives
    turn, first = memory.gradient - gradient, memory.rate == 0
    bend = xp.abs(inner(turn, memory.gradient))
    ratio = xp.where(memory.rate > 0, bend / inner(turn, turn), inner(memory.gradient, memory.gradient) / bend)
    rate = xp.where(first, at_most(0.5 / slope, 2.0), xp.minimum(xp.abs(memory.rate) * length * ratio, 1 / slope))
    rate = once(rate)
    signed = xp.where(memory.rate > 0, -rate, rate)
    return -rate[..., None, None] * gradient, _Memory(gradient, signed, point.value)


def _move(oblique: bool, axes: Array, step: Array, state: _State) -> Array:
    if oblique:
        return unit_rows(axes + step)
    # Two terms of the exponential and a correction, which are only products. Later steps remove the rest.
    return orthonormalized(axes + step @ (axes + 0.5 * (step @ axes)))


def descend(oblique: bool, criterion: Criterion, rows: Rows, axes: Array, tol: float, max_iter: int) -> Reached:
    xp, batch = namespace(axes), tuple(axes.shape[:-2])
    problem = Problem(partial(_evaluate, oblique, criterion), _direction, partial(_move, oblique))
    zero = full(batch, 0.0, axes)
    state = _State(full(batch, tol, axes), axes, zero)
    found = minimize(problem, rows, axes, state, _Memory(xp.zeros_like(axes), zero, zero), max_iter, n_axes=2)
    return Reached(found.x, found.state.dual, found.state.value, found.converged, _has_collapsed(found.state.dual))
