"""Fixed points of slowly converging ascent maps, by safeguarded Anderson acceleration, and their derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._arrays.arrays import NUMPY, Array, diagonal, epsilon, full, largest, namespace, once, plus_diagonal
from .._arrays.control import select, while_any
from .._arrays.derivatives import Linear, Step, implicit_by_solve
from .._arrays.linalg import solve_small

_MEMORY = 6


class FixedPoint(NamedTuple):
    x: Array
    warm: Any
    converged: Array
    n_iter: Array


class _Accepted(NamedTuple):
    """What the map gave at the last trial that was kept."""

    image: Array
    residual: Array
    height: Array
    warm: Any


class _State(NamedTuple):
    last: _Accepted
    trial: Array
    has_history: Array  # Without any, the trial is the map's own step, which never descends.
    image_changes: Array
    residual_changes: Array
    converged: Array
    done: Array
    n_iter: Array


def _extrapolated(last: _Accepted, image_changes: Array, residual_changes: Array) -> Array:
    """The mixture of the latest images whose residual is least. With no changes to go by, it is the last image."""
    xp, gram = namespace(last.image), residual_changes @ residual_changes.mT
    ridge = xp.where(diagonal(gram) > 0, epsilon(gram) ** 0.5 * diagonal(gram), 1.0)
    mix = solve_small(plus_diagonal(gram, ridge), residual_changes @ last.residual[..., None])
    return last.image - (mix.mT @ image_changes)[..., 0, :]


def fixed_point(
    function: Callable[[Array, Any], tuple[Array, Array, Any]],
    x: Array,
    warm: Any,
    tol: Any,
    max_iter: Any,
    max_rise: Callable[[Any], Array] | None = None,
) -> FixedPoint:
    """Iterate ``x, height, warm = function(x, warm)`` on vectors (..., n) until ``x`` moves by under ``tol``.

    An extrapolation that lowers the height is dropped for the plain step. ``tol`` may be a function of ``warm``.
    Where ``max_rise(warm)`` is finite, a further plain step must also raise the height by less than that.
    """
    xp, batch = namespace(x), x.shape[:-1]
    blank = full((*batch, _MEMORY, x.shape[-1]), 0.0, x)

    def pushed(history: Array, newest: Array, has_history: Array) -> Array:
        return select(has_history, xp.concat([history[..., 1:, :], newest[..., None, :]], axis=-2), blank)

    def advance(state: _State) -> _State:
        last, searching = state.last, ~(state.done | state.converged)
        image, height, warm = function(state.trial, last.warm)
        residual = image - state.trial
        size, rise = largest(residual), height - last.height
        is_higher = ~state.has_history | (rise >= -64 * epsilon(x) * (1 + xp.abs(height)))
        accepted = once(searching & is_higher & xp.isfinite(height) & xp.isfinite(size))
        settled = accepted & (size <= (tol(warm) if callable(tol) else tol))

        n_iter = state.n_iter + xp.astype(searching, xp.int32)
        has_history = accepted & ~settled & (n_iter > 1)
        image_changes = pushed(state.image_changes, image - last.image, has_history)
        residual_changes = pushed(state.residual_changes, residual - last.residual, has_history)
        last = select(accepted, _Accepted(image, residual, height, warm), last)
        trial = _extrapolated(last, image_changes, residual_changes)

        converged, failed = state.converged | settled, ~(accepted | state.has_history)
        done = converged | failed | (n_iter >= max_iter)
        if max_rise is not None and (xp is not NUMPY or converged.any()):  # On an accelerator, looking is a wait.
            limit = max_rise(last.warm)
            converged = converged & (searching | state.done | (rise < limit))
            done = done & ~(settled & xp.isfinite(limit))
        return _State(last, trial, has_history, image_changes, residual_changes, converged, done, n_iter)

    first, no = _Accepted(x, xp.zeros_like(x), full(batch, float("nan"), x), warm), full(batch, False, x)
    end = while_any(lambda state: ~state.done, advance, _State(first, x, no, blank, blank, no, no, full(batch, 0, x)))
    return FixedPoint(end.last.image, end.last.warm, end.converged, end.n_iter)


def _series(system: Linear, b: Array) -> Array:
    """The solution of (I − J) v = b, as the fixed point of v ↦ J v + b."""
    xp = namespace(b)
    size = largest(b)[..., None]
    b = b / xp.where(size > 0, size, 1.0)
    level = xp.zeros_like(b[..., 0])
    return size * fixed_point(lambda v, _: (v - system(v) + b, level, None), b, None, epsilon(b) ** 0.65, 500).x


def as_fixed_point(x: Array, inputs: Any, function: Step) -> Array:
    """Make a known ``x = function(x, inputs)`` differentiable in ``inputs``."""
    return implicit_by_solve(x, inputs, function, _series)
