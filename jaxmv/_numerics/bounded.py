"""Minimisation above lower bounds, by projected steps and a backtracking search, for a flat batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend.arrays import Array, at_least, epsilon, full, largest, namespace
from .._backend.control import iterate, select

_SHORTEST = 4.0**-7  # A step this short is taken even if the value rises: what rose was its error.
_PATIENCE = 4  # Steps with a gradient that is all rounding, after which no further step can help.
_BOUND_WIDTH = 1e-7


class Point(NamedTuple):
    """An objective at one ``x``. Vectors are (batch, n) and numbers (batch,)."""

    value: Array
    noise: Array  # The error in the value.
    gradient: Array
    slack: Array  # The rounding error in each entry of the gradient.
    unit: Array  # The size of a change in each variable that counts as one.
    curvature: Any  # Whatever the direction needs.
    warm: Any  # Handed to the next evaluation, and to the caller.
    error: Array | None = None  # Set by an evaluation that improves when it is repeated.


class Minimum(NamedTuple):
    x: Array
    value: Array
    noise: Array
    at_bound: Array
    converged: Array
    n_iter: Array
    warm: Any


class Problem(NamedTuple):
    """The functions that define a minimisation. Each takes the members' data first."""

    evaluate: Callable[[Any, Array, Any, Array], Point]  # Of (given, x, warm, wanted accuracy).
    direction: Callable[[Any, Array, Point, Array, Any], tuple[Array, Any]]  # Of (given, x, point, free, memory).
    relax: Callable[[Any, Point, Array, Array], Array] | None = None  # New bounds, of (given, point, lower, held).


class _Accepted(NamedTuple):
    x: Array
    value: Array
    slope: Array
    step: Array
    length: Array
    lower: Array
    quiet: Array
    memory: Any


class _State(NamedTuple):
    done: Array
    base: _Accepted
    latest: Minimum


def minimize(
    problem: Problem, given: Any, x: Array, lower: Array, warm: Any, memory: Any, tol: Any, max_iter: Any
) -> Minimum:
    """Stop when the next step is under ``tol`` units, or when the gradient is lost in rounding.

    Each pass evaluates once, so JAX compiles one copy of the objective. On converging, ``problem.relax`` may
    lower the bounds, and the search then goes on.
    """
    xp, shape = namespace(x), x.shape[:1]
    width = max(_BOUND_WIDTH, 8 * epsilon(x))

    def advance(state: _State, given: Any) -> _State:
        base, count = state.base, state.latest.n_iter + 1
        x = xp.maximum(base.x + base.length[:, None] * base.step, base.lower)
        point = problem.evaluate(given, x, state.latest.warm, at_least(0.1 * base.slope, tol))
        low = x <= base.lower + width * xp.abs(base.lower)
        held = low & (point.gradient > 0)
        slopes = xp.where(held, 0.0, xp.abs(point.gradient))
        slope = xp.max(slopes / point.unit, axis=-1)
        step, memory = problem.direction(given, x, point, ~held, base.memory)

        flat = xp.all(slopes <= point.slack, axis=-1)
        quiet = base.quiet + xp.astype(flat, base.quiet.dtype)
        still = (largest(step / point.unit) <= tol) & (flat | (slope <= 100 * tol))
        settled = still | flat & (quiet >= _PATIENCE)
        stuck = base.length <= _SHORTEST
        accepted = (point.value <= base.value + point.noise) | stuck
        length = base.length / 4
        if point.error is not None:  # Too rough to judge: evaluate at the same place again.
            sharp = point.error <= at_least(0.5 * base.slope, tol)
            accepted, settled = accepted & sharp, settled & (point.error <= tol)
            length = xp.where(sharp, length, base.length)
        converged, lower = accepted & settled, base.lower
        if problem.relax is not None:
            lower = problem.relax(given, point, lower, held & converged[:, None])
            converged = converged & xp.all(lower == base.lower, axis=-1)
            quiet = xp.where(settled, 0, quiet)
        failed = stuck & ~xp.isfinite(point.value)

        moved = _Accepted(x, point.value, slope, step, xp.ones_like(length), lower, quiet, memory)
        latest = Minimum(x, point.value, point.noise, low, converged & ~failed, count, point.warm)
        done = converged | failed | (count >= max_iter)
        return _State(done, select(accepted, moved, base._replace(length=length)), latest)

    x, lower = xp.broadcast_arrays(x, lower)
    no, zero, one, worst = (full(shape, value, x) for value in (False, 0, 1.0, float("inf")))
    base = _Accepted(x, worst, one, xp.zeros_like(x), one, lower, zero, memory)
    return iterate(advance, _State(no, base, Minimum(x, worst, one, x < x, no, zero, warm)), given).latest


def improves(new: Minimum, old: Minimum) -> Array:
    """Whether ``new`` is lower by more than rounding, or converged where ``old`` did not and is no higher."""
    margin = old.noise + 1e-9
    return (new.value < old.value - margin) | new.converged & ~old.converged & ~(new.value > old.value + margin)
