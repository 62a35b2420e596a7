"""The one optimiser: take a step, and accept it or shorten it. It serves one problem, or a flat batch of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._arrays.arrays import Array, full, namespace
from .._arrays.control import any_true, only_if, select
from .._arrays.members import iterate

_SHORTEST = 4.0**-7  # A step this short is taken even if the value rises: what rose was its error.


class Point(NamedTuple):
    """An objective at one ``x``."""

    value: Array
    noise: Array  # By how much the value may exceed the last accepted one.
    stationary: Array
    state: Any  # Handed to the next evaluation, and to the caller.
    derivatives: Any  # Whatever the direction needs, such as the gradient and the curvature.
    rough: Array | None = None  # Whether the evaluation must be repeated at the same place, which improves it.


class Problem(NamedTuple):
    """The functions that define a minimisation. ``given`` is its data, and ``memory`` is what a direction keeps."""

    evaluate: Callable[[Any, Array, Any, Any], Point]  # Of (given, x, state, memory).
    direction: Callable[[Any, Array, Point, Any, Array], tuple[Array, Any]]  # Of (given, x, point, memory, length).
    move: Callable[[Array, Array, Any], Array]  # Of (x, step, state): the allowed point that a step leads to.


class Minimum(NamedTuple):
    x: Array
    value: Array
    converged: Array
    n_iter: Array
    state: Any


class _Accepted(NamedTuple):
    x: Array
    value: Array
    step: Array
    length: Array  # The share of the step that is tried next.
    memory: Any


class _Search(NamedTuple):
    going: Array
    base: _Accepted
    latest: Minimum


def unevaluated(x: Array, state: Any, batch: tuple[int, ...]) -> Minimum:
    return Minimum(x, full(batch, float("inf"), x), full(batch, False, x), full(batch, 0, x), state)


def minimize(
    problem: Problem, given: Any, x: Array, state: Any, memory: Any, max_iter: Any, n_earlier: Any = 0, n_axes: int = 1
) -> Minimum:
    """Descend from ``x``, whose last ``n_axes`` belong to one member, to a stationary point.

    Each pass evaluates once, so that JAX compiles one copy of the objective.
    """
    xp, batch = namespace(x), tuple(x.shape[: x.ndim - n_axes])
    along_x = (..., *[None] * n_axes)

    def advance(search: _Search, given: Any) -> _Search:
        base, count = search.base, search.latest.n_iter + 1
        share = only_if(base.value < xp.inf, base.length)  # Until the start is accepted, there is no step.
        x = problem.move(base.x, share[along_x] * base.step, search.latest.state)
        point = problem.evaluate(given, x, search.latest.state, base.memory)

        stuck = base.length <= _SHORTEST
        accepted = (point.value <= base.value + point.noise) | stuck
        shorter = 0.25 * base.length
        if point.rough is not None:
            accepted = accepted & ~point.rough
            shorter = xp.where(point.rough, base.length, shorter)
        finite = xp.isfinite(point.value)
        converged = accepted & point.stationary & finite
        going = ~converged & (finite | ~stuck) & (count < max_iter)
        latest = Minimum(x, point.value, converged, count, point.state)
        if not batch and not any_true(going):
            return _Search(going, base, latest)

        step, memory = problem.direction(given, x, point, base.memory, base.length)
        moved = _Accepted(x, point.value, step, xp.ones_like(shorter), memory)
        return _Search(going, select(accepted, moved, base._replace(length=shorter)), latest)

    start = unevaluated(x, state, batch)
    start = start._replace(n_iter=start.n_iter + n_earlier)
    base = _Accepted(x, start.value, x, full(batch, 1.0, x), memory)
    return iterate(advance, lambda search: ~search.going, _Search(~start.converged, base, start), given).latest
