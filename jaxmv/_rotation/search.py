"""The search for the best axes, as ``geometry`` defines them, by Barzilai–Borwein steps with the starts as a batch."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, arange, at_most, constant, diagonal, epsilon, full, namespace
from .._arrays.control import iterate, over_members, perhaps, select, take_members
from .._arrays.derivatives import implicit, stop_gradient
from .._solvers.matrix_functions import orthonormalized, root
from .criteria import Criterion, Custom, Target
from .geometry import Measured, measure, newton_step, unit_rows

_MAX_ITER = 3000
_TOLERANCE = 1e-10  # On the gradient, relative to the criterion's own scale.
_SURVEY_TOLERANCE = 5e-4  # Enough to rank the starts; only the best goes on.
_SURVEY_ITER = 400
_SURVEY_ROWS = 2000  # With over twice as many variables, the starts are ranked on a fixed sample of them.
_APART_FROM = 2000  # Loadings. From here on, starts go a few at a time, to stay in the cache and wait for no other.
_WIDENING = 1.002  # Of the tolerance, at each step.
_FEW_STARTS = 4  # So few go together until the best has arrived, which spares JAX a second loop to compile.
_SAME_VALUE = 1e-5
_TIE = 1e-9  # Values this close, relative to the scale, count as equal.

COLLAPSE = 1e3
"""The trace of Φ⁻¹ at which two factors correlate 0.999."""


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
    rate: Array  # The next step, for each unit of gradient.
    collapsed: Array


class _State(NamedTuple):
    done: Array
    bound: Array  # On the slope of a start that has arrived.
    odd: Array  # Which of the two step lengths is next.
    place: _Place


def _uphill(criterion: Criterion, oblique: bool, axes: Array, at: Measured, scale: Array) -> Array:
    """The gradient over a rough curvature, which lets weak factors turn as readily as strong ones.

    It is a change in X if that is oblique, and else in C.
    """
    xp = namespace(scale)
    if not oblique:
        if not criterion.stiff_diagonal:
            return at.gradient / scale
        own = 16 * epsilon(scale) * scale + xp.abs(diagonal(at.moment))[..., None]
        return at.gradient / (own + own.mT)
    if at.curvature is not None:
        return at.gradient / ((at.rotated * at.rotated) @ at.curvature + 1e-6 * scale) @ axes
    sizes = xp.vecdot(at.rotated, at.rotated)[..., None]
    return at.gradient @ at.transform / (scale * (sizes / xp.max(sizes, axis=-2, keepdims=True) + 1e-4))


def _dots(a: Array, b: Array) -> Array:
    xp, shape = namespace(a), (a.shape[0], -1)
    return xp.vecdot(xp.reshape(a, shape), xp.reshape(b, shape))


def _leaders(values: Array, scale: Array) -> Array:
    """For (members, starts), the first of the starts that tie, so that rounding does not choose among equals."""
    xp = namespace(values)
    level = xp.min(values, axis=-1, keepdims=True) + (_TIE + 64 * epsilon(values)) * scale
    return xp.argmax(xp.astype(values <= level, xp.int32), axis=-1)


def _ranked(place: _Place, count: int) -> Array:
    """The values as (members, starts). A start that failed is last, and so is one that collapsed unless all did."""
    xp = namespace(place.value)
    values, collapsed = (xp.reshape(a, (-1, count)) for a in (place.value, place.collapsed))
    return xp.where(xp.isnan(values) | collapsed & ~xp.all(collapsed, axis=-1, keepdims=True), xp.inf, values)


def _descend(
    oblique: bool, criterion: Criterion, axes: Array, given: Any, tol: float, max_iter: int, together: int = 1
) -> _Place:
    """Descend from each start. Gradients are in units of the criterion's scale.

    A step has one of the two lengths of Barzilai and Borwein, and at most one. It is accepted against a running
    average of past values, and otherwise quartered. Starts that go ``together`` stop once the best has arrived.
    """
    xp, eps, last = namespace(axes), epsilon(axes), tol * _WIDENING**max_iter

    def look(axes: Array, factors: Array, scale: Array, collapsed: Array) -> tuple[Array, Array, Array, Array]:
        at = measure(criterion, oblique, axes, factors)
        gradient = _uphill(criterion, oblique, axes, at, scale)
        if oblique:
            collapsed = _dots(at.transform, at.transform) > COLLAPSE
        return gradient, xp.sqrt(_dots(gradient, gradient)), at.value, collapsed

    def finished(arrived: Array, place: _Place, scale: Array) -> Array:
        if together == 1 or not perhaps(arrived):
            return arrived
        leaders = _leaders(_ranked(place, together), scale[::together, 0, :])[:, None] == arange(together, scale)
        beaten = ~leaders & xp.reshape(place.slope <= _SURVEY_TOLERANCE, leaders.shape)
        done = xp.all(beaten | xp.reshape(arrived, leaders.shape), axis=-1, keepdims=True)
        return xp.reshape(xp.broadcast_to(done, leaders.shape), (-1,))

    def advance(state: _State, given: tuple[Array, Array, Array]) -> _State:
        (factors, scale, noise), old = given, state.place
        move = old.rate[:, None, None] * old.gradient
        if oblique:
            axes = unit_rows(old.axes - move)
        else:  # Two terms of the exponential and a correction, which are only products. Later steps remove the rest.
            axes = orthonormalized(old.axes - move @ (old.axes - 0.5 * (move @ old.axes)))
        gradient, slope, value, collapsed = look(axes, factors, scale, old.collapsed)
        turn = old.gradient - gradient
        bend = xp.abs(_dots(turn, old.gradient))
        long, short = old.slope * old.slope / bend, bend / _dots(turn, turn)
        rate = xp.minimum(old.rate * xp.where(state.odd, short, long), 1 / slope)
        new = _Place(axes, gradient, slope, value, 0.7 * old.ceiling + 0.3 * value, rate, collapsed)
        kept = old._replace(rate=0.25 * old.rate)
        place = select((value <= old.ceiling + noise) & (old.slope > 8 * eps), new, kept)
        bound = _WIDENING * state.bound
        arrived = ~(place.slope > bound) | place.collapsed | (bound >= last)
        return _State(finished(arrived, place, scale), bound, ~state.odd, place)

    factors, scale = given[0], given[1][:, None, None]
    gradient, slope, value, collapsed = look(axes, factors, scale, full(axes.shape[:1], False, axes))
    start = _Place(axes, gradient, slope, value, value, at_most(0.5 / slope, 2.0), collapsed)
    done, noise = ~(slope > tol) & (together == 1), 16 * eps * (given[1] + xp.abs(value))
    state = _State(done, full(slope.shape, tol, slope), full(slope.shape, True, slope), start)
    return iterate(advance, state, (factors, scale, noise)).place


def _search(oblique: bool, data: tuple[Array, Array, Array], criterion: Criterion) -> Found:
    factors, starts, generic = data
    xp, (members, count, m, _), p = namespace(factors), starts.shape, factors.shape[-1]
    tol, descend = max(_TOLERANCE, 8 * epsilon(factors)), partial(_descend, oblique)

    def with_scale(factors: Array) -> tuple[Array, Array]:
        moment = measure(criterion, False, generic, factors).moment
        size = _dots(moment, moment)
        return factors, root(size, size > 0)

    whole = given = with_scale(factors)
    if sampled := p > 2 * _SURVEY_ROWS and count > 1 and not isinstance(criterion, Target | Custom):
        rows = np.sort(np.random.default_rng(0).choice(p, _SURVEY_ROWS, replace=False))
        given = with_scale(xp.take(factors, constant(rows, factors), axis=-1))
    surveyed, scale = sampled or count > _FEW_STARTS, given[1][:, None]
    limits = (_SURVEY_TOLERANCE, _SURVEY_ITER) if surveyed else (tol, _MAX_ITER)
    repeated = take_members(given, arange(members * count, factors) // count)
    starts = xp.reshape(starts, (-1, m, m))
    if (size := m * given[0].shape[-1]) < _APART_FROM:
        places = descend(criterion, starts, repeated, *limits, 1 if surveyed else count)
    else:
        repeated = tuple(xp.broadcast_to(a, (starts.shape[0], *a.shape[1:])) for a in repeated)
        places = over_members(
            lambda part, c: descend(c, part[0], part[1], *limits),
            starts.shape[:1],
            (starts, repeated),
            criterion,
            64 * size,
        )
    values = _ranked(places, count)
    level = xp.min(values, axis=-1, keepdims=True) + _SAME_VALUE * scale
    n_best = xp.sum(xp.astype(values <= level, xp.int32), axis=-1, dtype=xp.int32)
    best = take_members(places, arange(members, factors) * count + _leaders(values, scale))
    if surveyed:
        best = descend(criterion, best.axes, whole, tol, _MAX_ITER)
    converged = (best.slope <= tol * _WIDENING**_MAX_ITER) & xp.isfinite(best.value) & ~best.collapsed
    return Found(best.axes if oblique else orthonormalized(best.axes), converged, best.collapsed, n_best)


def search(factors: Array, starts: Array, generic: Array, criterion: Criterion, oblique: bool) -> Found:
    """The best axes reached from ``starts`` (..., count, m, m). ``generic`` axes set the criterion's scale."""
    frozen, fixed = stop_gradient((factors, criterion))
    size = 8 * starts.shape[-3] * frozen.shape[-2] * frozen.shape[-1]
    found = over_members(partial(_search, oblique), frozen.shape[:-2], (frozen, starts, generic), fixed, size)
    return found._replace(axes=implicit(found.axes, (factors, criterion), partial(newton_step, oblique)))
