"""The search for a transform, by Barzilai–Borwein steps with the starts as a batch, and its derivative.

Loadings are held transposed, (m, p). The rows of the (m, m) ``axes`` X are the new factors in terms of the old
orthogonal ones: they have unit length, Φ = X X', and the rotated loadings are X⁻ᵀ A.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import Array, arange, at_most, constant, diagonal, epsilon, full, namespace, skew, total
from .._backend.control import iterate, over_members, select, take_members
from .._backend.derivatives import Step, implicit, linear_map, linearize, stop_gradient
from .._backend.linalg import inverse
from .._numerics.conjugate_gradients import conjugate_gradients
from .._numerics.matrix_functions import orthonormalized
from .criteria import Criterion, Custom, Target

_MAX_ITER = 3000
_TOLERANCE = 1e-10  # On the gradient, relative to the criterion's own scale.
_SURVEY_TOLERANCE = 5e-4  # Enough to rank the starts; only the best goes on.
_SURVEY_ITER = 400
_SURVEY_ROWS = 2000  # With over twice as many variables, the starts are ranked on a fixed sample of them.
_APART_FROM = 2000  # Loadings. From here on, starts go a few at a time, to stay in the cache and wait for no other.
_WIDENING = 1.002  # Of the tolerance, at each step.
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
    length: Array  # Of the next step.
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


def _measure(criterion: Criterion, oblique: bool, axes: Array, factors: Array) -> tuple[Array, ...]:
    """The value; its gradient among allowed moves, and among all linear maps; X⁻ᵀ; the rotated loadings."""
    transform = inverse(axes.mT) if oblique else axes
    rotated = transform @ factors
    value, gradient = criterion.value_and_gradient(rotated.mT)
    moment = rotated @ gradient
    return value, -(_across(axes, moment @ transform) if oblique else skew(moment)), moment, transform, rotated


def _norms(matrices: Array) -> Array:
    xp = namespace(matrices)
    flat = xp.reshape(matrices, (matrices.shape[0], -1))
    return xp.sqrt(xp.vecdot(flat, flat))


def _descend(oblique: bool, criterion: Criterion, axes: Array, given: Any, tol: float, max_iter: int) -> _Place:
    """Descend from each start. Gradients are in units of the criterion's scale.

    Steps alternate the two lengths of Barzilai and Borwein, and are at most one. Each is accepted against a
    running average of past values, and otherwise quartered.
    """
    xp, eps = namespace(axes), epsilon(axes)

    def look(axes: Array, factors: Array, scale: Array, collapsed: Array) -> tuple[Array, Array, Array, Array]:
        value, gradient, moment, transform, rotated = _measure(criterion, oblique, axes, factors)
        stiffness = scale[:, None, None]  # Each factor's own is divided out, so weak ones turn as readily as strong.
        if criterion.stiff_diagonal and not oblique:
            own = 16 * eps * stiffness + xp.abs(diagonal(moment))[..., None]
            stiffness = own + own.mT
        elif oblique:
            sizes = xp.vecdot(rotated, rotated)[..., None]
            stiffness = stiffness * (sizes / xp.max(sizes, axis=-2, keepdims=True) + 1e-4)
        gradient = gradient / stiffness
        return gradient, _norms(gradient), value, total(transform * transform) > _COLLAPSE if oblique else collapsed

    def advance(state: _State, given: tuple[Array, Array, Array]) -> _State:
        (factors, scale, noise), old, count = given, state.place, state.count + 1
        move = (old.length / old.slope)[:, None, None] * old.gradient
        if oblique:
            axes = unit_rows(old.axes - move)
        else:  # Two terms of the exponential and a correction, which are only products. Later steps remove the rest.
            axes = orthonormalized(old.axes - move @ (old.axes - 0.5 * (move @ old.axes)))
        gradient, slope, value, collapsed = look(axes, factors, scale, old.collapsed)
        turn = xp.reshape(old.gradient - gradient, (axes.shape[0], -1))
        bend = xp.abs(xp.vecdot(turn, xp.reshape(move, turn.shape)))
        length = at_most(slope * xp.where(count % 2 == 0, old.length**2 / bend, bend / xp.vecdot(turn, turn)), 1.0)
        new = _Place(axes, gradient, slope, value, 0.7 * old.ceiling + 0.3 * value, length, collapsed)
        place = select(value <= old.ceiling + noise, new, old._replace(length=0.25 * old.length))
        # The tolerance widens slowly, for searches that rounding keeps from reaching it.
        return _State((place.slope <= tol * _WIDENING**count) | place.collapsed | (count >= max_iter), count, place)

    no = full(axes.shape[:1], False, axes)
    gradient, slope, value, _ = look(axes, given[0], given[1], no)
    start = _Place(axes, gradient, slope, value, value, at_most(2 * slope, 0.5), no)
    noise = 16 * eps * (given[1] + xp.abs(value))
    return iterate(advance, _State(~(slope > tol), xp.zeros_like(value), start), (*given, noise)).place


def _search(oblique: bool, data: tuple[Array, Array, Array], criterion: Criterion) -> Found:
    factors, starts, generic = data
    xp, (members, count, m, _), p = namespace(factors), starts.shape, factors.shape[-1]
    tol, descend = max(_TOLERANCE, 8 * epsilon(factors)), partial(_descend, oblique)

    def with_scale(factors: Array) -> tuple[Array, Array]:
        scale = _norms(_measure(criterion, False, generic, factors)[2])
        return factors, xp.where(scale > 0, scale, 1.0)

    whole = given = with_scale(factors)
    if sampled := p > 2 * _SURVEY_ROWS and count > 1 and not isinstance(criterion, Target | Custom):
        rows = np.sort(np.random.default_rng(0).choice(p, _SURVEY_ROWS, replace=False))
        given = with_scale(xp.take(factors, constant(rows, factors), axis=-1))
    surveyed, scale = sampled or count > _FEW_STARTS, given[1][:, None]
    limits = (_SURVEY_TOLERANCE, _SURVEY_ITER) if surveyed else (tol, _MAX_ITER)
    repeated = take_members(given, arange(members * count, factors) // count)
    starts = xp.reshape(starts, (-1, m, m))
    if (size := m * given[0].shape[-1]) < _APART_FROM:
        places = descend(criterion, starts, repeated, *limits)
    else:
        repeated = tuple(xp.broadcast_to(a, (starts.shape[0], *a.shape[1:])) for a in repeated)
        places = over_members(
            lambda part, c: descend(c, part[0], part[1], *limits),
            starts.shape[:1],
            (starts, repeated),
            criterion,
            64 * size,
        )
    values, collapsed = (xp.reshape(a, (members, count)) for a in (places.value, places.collapsed))
    if oblique:
        values = xp.where(collapsed & ~xp.all(collapsed, axis=-1, keepdims=True), xp.inf, values)
    values = xp.where(xp.isnan(values), xp.inf, values)
    excess = (values - xp.min(values, axis=-1, keepdims=True)) / scale
    n_best = xp.sum(xp.astype(excess <= _SAME_VALUE, xp.int32), axis=-1, dtype=xp.int32)
    # The first of the starts that tie, so that rounding does not choose among equivalent solutions.
    winner = xp.argmax(xp.astype(excess <= 64 * epsilon(factors), xp.int32), axis=-1)
    best = take_members(places, arange(members, factors) * count + winner)
    if surveyed:
        best = descend(criterion, best.axes, whole, tol, _MAX_ITER)
    converged = (best.slope <= tol * _WIDENING**_MAX_ITER) & xp.isfinite(best.value) & ~best.collapsed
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
        return axes - linear_map(
            lambda b: conjugate_gradients(hessian, tangent(b), (-2, -1), tangent), gradient(axes, inputs)
        )

    return step


def search(factors: Array, starts: Array, generic: Array, criterion: Criterion, oblique: bool) -> Found:
    """The best axes reached from ``starts`` (..., count, m, m). ``generic`` axes set the criterion's scale."""
    frozen, fixed = stop_gradient((factors, criterion))
    size = 8 * starts.shape[-3] * frozen.shape[-2] * frozen.shape[-1]
    found = over_members(partial(_search, oblique), frozen.shape[:-2], (frozen, starts, generic), fixed, size)
    return found._replace(axes=implicit(found.axes, (factors, criterion), partial(_newton_step, oblique)))
