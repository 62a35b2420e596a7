"""Fixed points of slowly converging ascent maps, by safeguarded Anderson acceleration, and their derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._arrays.arrays import Array, diagonal, epsilon, eye, full, largest, namespace
from .._arrays.control import select, while_any
from .._arrays.derivatives import Step, implicit, linear_map, linearize_both_ways
from .._arrays.linalg import solve_small

_MEMORY = 6


class FixedPoint(NamedTuple):
    x: Array
    height: Array
    warm: Any
    converged: Array
    n_iter: Array


class _State(NamedTuple):
    done: Array
    trial: Array
    plain: Array  # Whether the trial is the map's own step, which never descends.
    residual: Array
    image_changes: Array
    residual_changes: Array
    best: FixedPoint


def fixed_point(
    function: Callable[[Array, Any], tuple[Array, Array, Any]], x: Array, warm: Any, tol: Any, max_iter: Any
) -> FixedPoint:
    """Iterate ``x, height, warm = function(x, warm)`` on vectors (..., n) until ``x`` moves by under ``tol``.

    ``tol`` may be a function of ``warm``. An extrapolation that lowers the height is dropped for the plain step.
    """
    xp, batch = namespace(x), x.shape[:-1]
    eps = epsilon(x)

    def push(history: Array, newest: Array) -> Array:
        return xp.concat([history[..., 1:, :], newest[..., None, :]], axis=-2)

    def advance(state: _State) -> _State:
        image, height, warm = function(state.trial, state.best.warm)
        residual, count = image - state.trial, state.best.n_iter + 1
        finite = xp.isfinite(height) & xp.isfinite(largest(residual))
        accepted = finite & (state.plain | (height >= state.best.height - 64 * eps * (1 + xp.abs(height))))
        later = (count > 1)[..., None]
        images = push(state.image_changes, xp.where(later, image - state.best.x, 0.0))
        residuals = push(state.residual_changes, xp.where(later, residual - state.residual, 0.0))
        gram = residuals @ residuals.mT
        ridge = xp.where(diagonal(gram) > 0, eps**0.5 * diagonal(gram), 1.0)
        mix = solve_small(gram + eye(_MEMORY, x) * ridge[..., None], residuals @ residual[..., None])
        converged = largest(residual) <= (tol(warm) if callable(tol) else tol)
        best = FixedPoint(image, height, warm, converged, count)
        ahead = _State(converged, image - (mix.mT @ images)[..., 0, :], count == 1, residual, images, residuals, best)
        back = _State(state.plain, state.best.x, yes, state.residual, blank, blank, state.best._replace(n_iter=count))
        new = select(accepted, ahead, back)
        return select(state.done, state, new._replace(done=new.done | (count >= max_iter)))

    yes, blank = full(batch, True, x), full((*batch, _MEMORY, x.shape[-1]), 0.0, x)
    start = FixedPoint(x, full(batch, float("nan"), x), warm, ~yes, full(batch, 0, x))
    return while_any(lambda state: ~state.done, advance, _State(~yes, x, yes, x, blank, blank, start)).best


def _series(jacobian: Callable[[Array], Array], b: Array) -> Array:
    """(I − J)⁻¹ b, as the fixed point of v ↦ J v + b."""
    xp = namespace(b)
    size = largest(b)[..., None]
    b = b / xp.where(size > 0, size, 1.0)
    level = xp.zeros_like(b[..., 0])
    return size * fixed_point(lambda v, _: (jacobian(v) + b, level, None), b, None, epsilon(b) ** 0.65, 500).x


def _newton_step(function: Step, start: Array, inputs: Any) -> Step:
    forward, backward = linearize_both_ways(lambda x: function(x, inputs), start)
    return lambda x, inputs: (
        x + linear_map(partial(_series, forward), function(x, inputs) - x, partial(_series, backward))
    )


def as_fixed_point(x: Array, inputs: Any, function: Step) -> Array:
    """Make a known ``x = function(x, inputs)`` differentiable in ``inputs``."""
    return implicit(x, inputs, partial(_newton_step, function))
