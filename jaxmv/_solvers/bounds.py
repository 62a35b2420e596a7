"""Lower bounds on the variables of a minimisation, and the test of a stationary point above them."""

from collections.abc import Callable
from typing import NamedTuple

from .._arrays.arrays import Array, epsilon, every, full, greatest, namespace
from .._arrays.control import any_true

_BOUND_WIDTH = 1e-7  # Relative. A variable this near its bound is on it.
_FIRST_PATIENCE, _MOST_PATIENCE = 1 / 64, 32.0


class Bounds(NamedTuple):
    lower: Array
    reached: Array  # Which variables are on their bound.
    patience: Array
    """The multiple of its rounding error that a gradient may keep. It grows while further steps do not help."""

    @classmethod
    def at(cls, lower: Array) -> "Bounds":
        return cls(lower, full(lower.shape, False, lower), full(lower.shape[:-1], _FIRST_PATIENCE, lower))

    def move(self, x: Array, step: Array) -> Array:
        return namespace(x).maximum(x + step, self.lower)


def is_on_bound(x: Array, lower: Array) -> Array:
    return x <= lower + max(_BOUND_WIDTH, 8 * epsilon(x)) * namespace(x).abs(lower)


class Verdict(NamedTuple):
    stationary: Array
    free: Array  # Which variables no bound holds back.
    bounds: Bounds


def judge(
    x: Array,
    gradient: Array,
    tolerance: Array,
    rounding: Array,
    bounds: Bounds,
    relax: Callable[[Array], Array] | None = None,
) -> Verdict:
    """Whether each free entry of the gradient is within its ``tolerance``, or is lost in its ``rounding``.

    At such a point, ``relax(held)`` may give lower bounds for the variables that are held, and the search goes on.
    """
    xp, lower = namespace(x), bounds.lower
    reached = is_on_bound(x, lower)
    held = reached & (gradient > 0)
    excess = greatest(xp.where(held, 0.0, (xp.abs(gradient) - tolerance) / rounding)) / bounds.patience
    stationary = excess <= 1
    patience = xp.where(excess * bounds.patience <= _MOST_PATIENCE, 2 * bounds.patience, _FIRST_PATIENCE)
    if relax is not None and any_true(blocked := held & stationary[..., None]):
        lower = relax(blocked)
        stationary = stationary & every(lower == bounds.lower)
    return Verdict(stationary, ~held, Bounds(lower, reached, patience))
