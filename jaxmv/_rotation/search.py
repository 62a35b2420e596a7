"""The search for a transform, by Barzilai–Borwein steps with the starts as a batch, and its derivative.

Loadings are held transposed, (m, p). The rows of the (m, m) ``axes`` X are the new factors in terms of the old
orthogonal ones: they have unit length, Φ = X X', and the rotated loadings are X⁻ᵀ A.
"""

from functools import partial
from typing import Any, NamedTuple

from .._backend.arrays import Array, arange, at_least, epsilon, eye, full, namespace, skew, total
from .._backend.control import iterate, over_members, select, take_members
from .._backend.derivatives import Step, implicit, linear_map, linearize, stop_gradient
from .._backend.linalg import inverse, solve
from .._numerics.conjugate_gradients import conjugate_gradients
from .._numerics.matrix_functions import orthonormalized
from .criteria import Criterion

_MAX_ITER = 3000
_TOLERANCE = 1e-10  # On the gradient, relative to the criterion's own scale.
_SURVEY_TOLERANCE = 2e-4  # Enough to rank the starts; only the best goes on.
_SURVEY_ITER = 400
_FEW_STARTS = 4  # So few are all run to the end, which spares JAX a second loop to compile.
_SAME_VALUE = 1e-5
_COLLAPSE = 1e3  # The trace of Φ⁻¹ at which two factors correlate 0.999.


class Found(NamedTuple):
    axes: Array
    converged: Array
    collapsed: Array
    n_best: Array


class _Place(NamedTuple):
    axes: Array
    gradient: Array
    slope: Array
    value: Array
    ceiling: Array
    rate: Array
    collapsed: Array


class _State(NamedTuple):
    done: Array
    count: Array
    place: _Place


def unit_rows(axes: Array) -> Array:
    xp = namespace(axes)
    return axes / xp.sqrt(xp.sum(axes * axes, axis=-1, keepdims=True))


def _across(axes: Array, direction: Array) -> Array:
    """The part of ``direction`` that keeps the rows of ``axes`` at unit length."""
    return direction - axes * namespace(axes).sum(axes * direction, axis=-1, keepdims=True)


def _measure(criterion: Criterion, oblique: bool, axes: Array, factors: Array) -> tuple[Array, Array, Array, Array]:
    """The value, its gradient among allowed moves, its gradient among all linear maps, and X⁻ᵀ."""
    transform = inverse(axes.mT) if oblique else axes
    rotated = transform @ factors
    value, gradient = criterion.value_and_gradient(rotated.mT)
    moment = rotated @ gradient
    return value, -(_across(axes, moment @ transform) if oblique else skew(moment)), moment, transform


def _descend(criterion: Criterion, oblique: bool, axes: Array, given: Any, tol: float, max_iter: int) -> _Place:
    """Descend from each start. A step is accepted against a running average of past values."""
    xp, shape = namespace(axes), axes.shape[:1]
    identity, eps = eye(axes.shape[-1], axes), epsilon(axes)

    def finished(place: _Place, count: Array, scale: Array) -> Array:
        # The tolerance widens slowly, for searches that rounding keeps from reaching it.
        return place.slope <= scale * (tol + tol * 1e-4 * count * count)

    def advance(state: _State, given: tuple[Array, Array]) -> _State:
        (factors, scale), old = given, state.place
        move = (old.rate / at_least(old.rate * old.slope, 1.0))[:, None, None] * old.gradient
        half = move / 2
        axes = unit_rows(old.axes - move) if oblique else solve(identity + half, old.axes - half @ old.axes)
        value, gradient, _, transform = _measure(criterion, oblique, axes, factors)
        flat_gradient, flat_move = (xp.reshape(a, (axes.shape[0], -1)) for a in (gradient, move))
        turn = xp.reshape(old.gradient, flat_move.shape) - flat_gradient
        bend, count = xp.vecdot(flat_move, turn), state.count + 1
        secant = xp.where(count % 2 == 0, xp.vecdot(flat_move, flat_move) / bend, bend / xp.vecdot(turn, turn))
        slope = xp.sqrt(xp.vecdot(flat_gradient, flat_gradient))
        rate = xp.where(bend > 0, secant, xp.where(count == 1, 1 / scale, xp.minimum(4 * old.rate, 1 / slope)))
        ceiling = 0.7 * xp.where(count == 1, value, old.ceiling) + 0.3 * value
        collapsed = total(transform * transform) > _COLLAPSE if oblique else old.collapsed
        accepted = value <= old.ceiling + 16 * eps * (scale + xp.abs(value))
        shorter = old._replace(rate=old.rate / at_least(old.rate * old.slope, 1.0) / 4)
        place = select(accepted, _Place(axes, gradient, slope, value, ceiling, rate, collapsed), shorter)
        done = finished(place, count, scale) | place.collapsed | (count >= max_iter) | ~xp.isfinite(place.value)
        return _State(done, count, place)

    no, one, worst = (full(shape, value, axes) for value in (False, 1.0, float("inf")))
    start = _Place(axes, xp.zeros_like(axes), one, worst, worst, one, no)
    return iterate(advance, _State(no, 0 * one, start), given).place


def _search(oblique: bool, data: tuple[Array, Array, Array], criterion: Criterion) -> Found:
    factors, starts, generic = data
    xp = namespace(factors)
    members, count, m, _ = starts.shape
    tol = max(_TOLERANCE, 8 * epsilon(factors))
    moment = _measure(criterion, False, generic, factors)[2]
    scale = xp.sqrt(total(moment * moment))
    given, descend = (factors, scale), partial(_descend, criterion, oblique)

    survey = (_SURVEY_TOLERANCE, _SURVEY_ITER) if count > _FEW_STARTS else (tol, _MAX_ITER)
    repeated = take_members(given, arange(members * count, factors) // count)
    places = descend(xp.reshape(starts, (-1, m, m)), repeated, *survey)
    values, collapsed = (xp.reshape(a, (members, count)) for a in (places.value, places.collapsed))
    values = xp.where(collapsed & ~xp.all(collapsed, axis=-1, keepdims=True), xp.inf, values)
    lowest = xp.min(values, axis=-1, keepdims=True)
    n_best = xp.sum(xp.astype(values <= lowest + _SAME_VALUE * scale[:, None], xp.int32), axis=-1, dtype=xp.int32)
    # The first of the starts that tie, so that rounding does not choose among equivalent solutions.
    winner = xp.argmax(xp.astype(values <= lowest + 64 * epsilon(factors) * scale[:, None], xp.int32), axis=-1)
    best = take_members(places, arange(members, factors) * count + winner)
    if count > _FEW_STARTS:
        best = descend(best.axes, given, tol, _MAX_ITER)
    converged = (best.slope <= scale * tol * (1 + 1e-4 * _MAX_ITER**2)) & xp.isfinite(best.value) & ~best.collapsed
    return Found(best.axes if oblique else orthonormalized(best.axes), converged, best.collapsed, n_best)


def _newton_step(oblique: bool, start: Array, inputs: tuple[Array, Criterion]) -> Step:
    def retract(axes: Array) -> Array:
        return unit_rows(axes) if oblique else orthonormalized(axes)

    def tangent(direction: Array) -> Array:
        return _across(start, direction) if oblique else skew(direction @ start.mT) @ start

    def gradient(axes: Array, inputs: tuple[Array, Criterion]) -> Array:
        slope = _measure(inputs[1], oblique, axes, inputs[0])[1]
        return tangent(slope if oblique else slope @ start)

    hessian = linearize(lambda axes: gradient(retract(axes), inputs), start)

    def step(axes: Array, inputs: tuple[Array, Criterion]) -> Array:
        axes = retract(axes)
        return axes - linear_map(lambda b: conjugate_gradients(hessian, tangent(b), (-2, -1)), gradient(axes, inputs))

    return step


def search(factors: Array, starts: Array, generic: Array, criterion: Criterion, oblique: bool) -> Found:
    """The best axes reached from ``starts`` (..., count, m, m). ``generic`` axes set the criterion's scale."""
    frozen, fixed = stop_gradient((factors, criterion))
    size = 8 * starts.shape[-3] * frozen.shape[-2] * frozen.shape[-1]
    found = over_members(partial(_search, oblique), frozen.shape[:-2], (frozen, starts, generic), fixed, size)
    return found._replace(axes=implicit(found.axes, (factors, criterion), partial(_newton_step, oblique)))
