"""A local minimum of the lasso's objective, and its derivative.

While no loading changes its sign the objective is smooth, so Newton's method serves within one orthant. A loading
that would cross zero stops there, and leaves zero again when its gradient exceeds the strength.
"""

from functools import partial
from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, at_least, at_most, full, largest, namespace, total
from .._arrays.control import on_host, select, while_any
from .._arrays.derivatives import Linear, Step, linear_map
from .._model.estimator import Stopping
from .._moments.operators import Operator
from .._solvers.bounds import Bounds, judge
from .._solvers.conjugate_gradients import conjugate_gradients
from .._solvers.directions import capped
from .._solvers.minimize import Point, Problem, minimize
from .lasso_objective import Expected, Metric, packed

_MEMBER = (-2, -1)
_LONGEST = 0.3  # Of a step in a loading, as for a smooth penalty.
_DEEPEST, _HIGHEST = 0.8, 4.0  # Of a step in a uniqueness, as shares of it: it changes fivefold at most.
_SOLVES = 8  # For one step.
_PRODUCTS = 200  # For one solve.
_LEAST_DAMPING, _FIRST_DAMPING, _MOST_DAMPING = 1e-3, 4.0, 1e6  # As ratios to the size of the gradient.


class Objective(NamedTuple):
    operator: Operator
    strength: Array
    allowed: Array  # A mask (..., m, p) of the loadings that may be other than zero.


class LocalMinimum(NamedTuple):
    parameters: Array
    on_floor: Array
    converged: Array
    n_iter: Array


class _Orthant(NamedTuple):
    """The smooth piece of the objective in which a step from some parameters stays."""

    expected: Expected
    slope: Array  # The gradient within the orthant.
    signs: Array  # Of the loadings in that orthant. Without a penalty they are zero, and either sign will do.
    free: Array


def _as_matrix(x: Array, like: Array) -> Array:
    return namespace(x).reshape(x, (*x.shape[:-1], -1, like.shape[-1]))


def _as_vector(a: Array) -> Array:
    return namespace(a).reshape(a, (*a.shape[:-2], -1))


def _evaluate(tol: Any, given: Objective, x: Array, bounds: Bounds, ratio: Array) -> Point:
    xp, strength = namespace(x), given.strength[..., None, None]
    expected = Expected.of(_as_matrix(x, given.allowed), given.operator)
    loadings, gradient = expected.loadings, expected.gradient()
    pull, in_x = gradient[..., :-1, :], gradient[..., -1:, :]
    moves = given.allowed & ((loadings != 0) | (xp.abs(pull) > strength))
    signs = xp.sign(xp.where(loadings != 0, loadings, -pull) * strength)
    slope = packed(xp.where(moves, pull + strength * signs, 0.0), in_x)

    value = expected.objective(given.strength)
    precisions = 2 + 1 / expected.uniquenesses
    errors, worst = given.operator.rounding[..., None, None] * precisions, largest(precisions, _MEMBER)[..., None, None]
    # Through W the least uniqueness spoils every slope: by ε/ψ, and those of its near duplicates by ε/ψ^1.5.
    rounding = _as_vector(xp.broadcast_to(errors * (64 + xp.sqrt(worst) + worst / precisions), slope.shape))
    verdict = judge(x, _as_vector(slope), tol / 16, rounding, bounds)
    free = packed(moves, _as_matrix(verdict.free, loadings)[..., -1:, :])
    orthant = _Orthant(expected, xp.where(free, slope, 0.0), signs, free)
    noise = 16 * (total(errors) + given.operator.rounding * xp.abs(value))
    return Point(value, noise, verdict.stationary, verdict.bounds, orthant)


class _ActiveSet(NamedTuple):
    step: Array
    slope: Array  # Of the quadratic model, after that step.
    moving: Array  # The parameters that no bound has stopped.
    going: Array
    count: Array


def _within_bounds(
    curvature: Linear, metric: Metric, orthant: _Orthant, low: Array, high: Array, accuracy: Array
) -> Array:
    """A step between ``low`` and ``high`` toward the minimum of a quadratic model, by an active-set method.

    Newton's step is clipped at the bounds or, if that gains less, ends at the first that it meets. The parameters on
    a bound then stay there, and the others go on.
    """
    xp, batch = namespace(low), tuple(low.shape[:-2])

    def advance(active: _ActiveSet) -> _ActiveSet:
        step, slope, mask = active.step, active.slope, as_float(active.moving, low)
        newton = conjugate_gradients(
            lambda v: mask * curvature(v), -mask * slope, _MEMBER, metric.solver(mask), accuracy, _PRODUCTS
        )
        clipped = xp.minimum(xp.maximum(step + newton, low), high)
        past = active.moving & (clipped != step + newton)
        shares = xp.where(past, (clipped - step) / xp.where(past, newton, 1.0), 1.0)
        share = xp.min(shares, axis=_MEMBER, keepdims=True)
        met = past & (shares <= share)

        def ending(end: Array, stopped: Array) -> tuple[_ActiveSet, Array]:
            new_slope, count = slope + curvature(end - step), active.count + 1
            going = xp.any(stopped, axis=_MEMBER) & (count < _SOLVES)
            change = total((slope + new_slope) * (end - step))  # Twice that of the quadratic model.
            return _ActiveSet(end, new_slope, active.moving & ~stopped, going, count), change

        far, far_change = ending(clipped, past)
        near, near_change = ending(xp.where(met, clipped, step + share * newton), met)
        return select(active.going, select(far_change < near_change, far, near), active)

    first = _ActiveSet(xp.zeros_like(low), orthant.slope, orthant.free, full(batch, True, low), full(batch, 0, low))
    return while_any(lambda active: active.going, advance, first).step


def _direction(given: Objective, x: Array, point: Point, ratio: Array, length: Array) -> tuple[Array, Array]:
    """Newton's step, damped as by Levenberg and Marquardt: F is flat along rotations, and the penalty concave."""
    xp, orthant = namespace(x), point.derivatives
    loadings, signs = orthant.expected.loadings, orthant.signs
    to_floor = xp.expm1(_as_matrix(point.state.lower - x, loadings)[..., -1:, :])
    low = packed(xp.where(signs > 0, -loadings, -xp.inf), at_most(at_least(to_floor, -_DEEPEST), 0.0))
    high = packed(xp.where(signs < 0, -loadings, xp.inf), xp.full_like(to_floor, xp.inf))

    hessian, metric = orthant.expected.hessian(given.operator), orthant.expected.metric()
    ratio = ratio * xp.where(length < 1, 1 / length, 0.25)  # It rises after a step that had to be shortened.
    ratio = at_most(at_least(ratio, _LEAST_DAMPING), _MOST_DAMPING)
    size = largest(metric.solver(as_float(orthant.free, x))(orthant.slope), _MEMBER)[..., None, None]
    damping, accuracy = ratio[..., None, None] * size, at_most(at_least(size, 1e-4), 0.03)
    step = _within_bounds(lambda v: hessian(v) + damping * metric.times(v), metric, orthant, low, high, accuracy)
    steepest = xp.minimum(xp.maximum(-orthant.slope / metric.diagonal(), low), high)
    step = select(total(step * orthant.slope) < 0, step, steepest)
    longest = packed(xp.full_like(loadings, _LONGEST), xp.full_like(to_floor, _HIGHEST))
    return capped(_as_vector(step), _as_vector(longest)), ratio


def _move(x: Array, step: Array, bounds: Bounds) -> Array:
    """A uniqueness moves by a share of itself. Near duplicates fix the sum of theirs: in logarithms, a curve."""
    xp, is_loading = namespace(x), namespace(x).isinf(bounds.lower)
    return bounds.move(x, xp.where(is_loading, step, xp.log1p(xp.where(is_loading, 0.0, step))))


def descend(given: Objective, start: Array, floor: Array, stopping: Stopping) -> LocalMinimum:
    """From the parameters ``start``, for one problem or a flat batch."""
    xp, batch = namespace(start), tuple(start.shape[:-2])
    lower = _as_vector(packed(xp.full_like(start[..., :-1, :], -xp.inf), xp.log(floor)[..., None, :]))
    problem = Problem(partial(_evaluate, stopping.tol), _direction, _move)
    damping = full(batch, _FIRST_DAMPING, start)
    found = minimize(problem, given, _as_vector(start), Bounds.at(lower), damping, stopping.max_iter)
    on_floor = _as_matrix(found.state.reached, start)[..., -1, :]
    return LocalMinimum(_as_matrix(found.x, start), on_floor, found.converged, found.n_iter)


class Conditions(NamedTuple):
    """The gradient plus ``strength`` times ``signs`` is zero for each ``free`` parameter. The others stay."""

    operator: Operator
    strength: Array
    signs: Array
    free: Array


def _hessian_solver(solution: Array, given: Conditions) -> Linear:
    expected, free = Expected.of(solution, given.operator), as_float(given.free, solution)
    hessian, precondition = expected.hessian(given.operator), expected.metric().solver(free)
    return lambda b: conjugate_gradients(lambda v: free * hessian(v), free * b, _MEMBER, precondition)


def newton_step(solution: Array, frozen: Conditions) -> Step:
    """For ``implicit``."""
    xp, solve = namespace(solution), on_host(_hessian_solver, solution, frozen)

    def step(parameters: Array, given: Conditions) -> Array:
        parameters = xp.where(frozen.free, parameters, solution)
        slope = Expected.of(parameters, given.operator).gradient() + given.strength[..., None, None] * frozen.signs
        return parameters - linear_map(solve, slope)

    return step
