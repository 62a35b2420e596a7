"""Minimisation above lower bounds, by projected steps and a backtracking search, for a flat batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._arrays.arrays import Array, at_least, epsilon, full, largest, namespace
from .._arrays.control import iterate, perhaps, select

_SHORTEST = 4.0**-7  # A step this short is taken even if the value rises: what rose was its error.
_PATIENCE = 4  # Steps with a gradient that is all rounding, after which no further step can help.
_DOUBT = 32  # A gradient within this many times its rounding error counts as a fraction of such a step.
_BOUND_WIDTH = 1e-7
_FIRST_GAIN = 3.0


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
    slopes: Array  # The size of each free variable's gradient.
    at_bound: Array
    converged: Array
    n_iter: Array
    warm: Any


class Problem(NamedTuple):
    """The functions that define a minimisation. Each takes the members' data first."""

    evaluate: Callable[[Any, Array, Any, Array], Point]  # Of (given, x, warm, the last slope).
    direction: Callable[[Any, Array, Point, Array, Any], tuple[Array, Any]]  # Of (given, x, point, free, memory).
    relax: Callable[[Any, Point, Array, Array], Array] | None = None  # New bounds, of (given, point, lower, held).


class _Accepted(NamedTuple):
    x: Array
    value: Array
    slope: Array
    gain: Array  # The size of the step for each unit of slope, which predicts the next step.
    step: Array
    length: Array
    lower: Array
    edge: Array  # At or under this, a variable counts as on its bound.
    quiet: Array
    memory: Any


class _State(NamedTuple):
    done: Array
    base: _Accepted
    latest: Minimum


def tolerated_error(slope: Array, tol: Any) -> Array:
    """The most error in an evaluation that a step is taken from, given the last accepted ``slope``."""
    return at_least(0.5 * slope, tol)


def minimize(
    problem: Problem, given: Any, x: Array, lower: Array, warm: Any, memory: Any, tol: Any, max_iter: Any
) -> Minimum:
    """Stop when the next step would be under ``tol`` units, or when the gradient is lost in rounding.

    Each pass evaluates once, so JAX compiles one copy of the objective. On converging, ``problem.relax`` may
    lower the bounds, and the search then goes on.
    """
    xp, shape = namespace(x), x.shape[:1]
    tiny = epsilon(x) ** 2

    def advance(state: _State, given: Any) -> _State:
        base, count = state.base, state.latest.n_iter + 1
        x = xp.maximum(base.x + base.length[:, None] * base.step, base.lower)
        point = problem.evaluate(given, x, state.latest.warm, base.slope)
        low = x <= base.edge
        held = low & (point.gradient > 0)
        slopes = xp.where(held, 0.0, xp.abs(point.gradient))
        slope, excess = xp.max(slopes / point.unit, axis=-1), xp.max(slopes / point.slack, axis=-1)
        flat = excess <= _DOUBT
        quiet = base.quiet + xp.where(flat, 1 / at_least(excess, 1.0), 0.0)
        settled = (slope * base.gain <= tol) | flat & (quiet >= _PATIENCE)
        stuck, length = base.length <= _SHORTEST, 0.25 * base.length
        accepted = (point.value <= base.value + point.noise) | stuck
        if point.error is not None:  # Too rough to judge: evaluate at the same place again.
            sharp = point.error <= tolerated_error(base.slope, tol)
            accepted, settled = accepted & sharp, settled & (point.error <= tol)
            length = xp.where(sharp, length, base.length)
        converged, lower, edge = accepted & settled, base.lower, base.edge
        if problem.relax is not None and perhaps(blocked := held & converged[:, None]):
            lower = problem.relax(given, point, lower, blocked)
            converged, edge = converged & xp.all(lower == base.lower, axis=-1), edge_of(lower)
            quiet = xp.where(settled, 0.0, quiet)
        finite = xp.isfinite(point.value)
        done = converged | stuck & ~finite | (count >= max_iter)
        latest = Minimum(x, point.value, point.noise, slopes, low, converged & finite, count, point.warm)
        if not perhaps(~done):
            return _State(done, base, latest)
        step, memory = problem.direction(given, x, point, ~held, base.memory)
        gain = 1 + largest(step / point.unit) / (slope + tiny)
        moved = _Accepted(x, point.value, slope, gain, step, length * 0.0 + 1.0, lower, edge, quiet, memory)
        return _State(done, select(accepted, moved, base._replace(length=length)), latest)

    def edge_of(lower: Array) -> Array:
        return lower + max(_BOUND_WIDTH, 8 * tiny**0.5) * xp.abs(lower)

    lower = lower + xp.zeros_like(x)
    no, zero, one = (full(shape, value, x) for value in (False, 0, 1.0))
    worst = one * xp.inf
    base = _Accepted(x, worst, one, _FIRST_GAIN * one, xp.zeros_like(x), one, lower, edge_of(lower), 0 * one, memory)
    return iterate(advance, _State(no, base, Minimum(x, worst, one, x, x < x, no, zero, warm)), given).latest


def improves(new: Minimum, old: Minimum) -> Array:
    """Whether ``new`` is lower by more than rounding, or converged where ``old`` did not and is no higher."""
    margin = old.noise + 1e-9
    return (new.value + new.noise < old.value - margin) | new.converged & ~old.converged & ~(
        new.value > old.value + margin
    )
