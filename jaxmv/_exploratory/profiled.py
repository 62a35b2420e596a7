"""The minimum of a profiled objective over the uniquenesses, for a flat batch.

Up to a few dozen variables: every eigenpair, and Newton's method. Beyond: a warm leading subspace, and L-BFGS
from the diagonal of the expected Hessian, which needs only products with the matrix and so serves wide data too.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    at_most,
    constant,
    epsilon,
    eye,
    full,
    is_jax,
    largest,
    namespace,
    total,
)
from .._arrays.control import perhaps, when
from .._arrays.derivatives import value_and_gradient
from .._arrays.linalg import eigh
from .._moments.operators import Dense, Operator
from .._solvers.bounded import Minimum, Point, Problem, minimize, tolerated_error
from .._solvers.directions import Secants, capped, newton, quasi_newton
from .._solvers.subspace import GUARDS, generic_basis, refine
from .objectives import Objective, Spectrum, hessian, matrix_of, product_of

RUNAWAY = 20.0
"""An unbounded uniqueness this many variances below zero is on its way to infinity, and is stopped."""

_NOISE_LIMIT = (3e-5, 3e-2)  # In float64 and float32: the error in an eigenvalue at which floors stop dropping.
_TIE = 0.03  # Eigenvalues this close, as a share, need not be told apart.
_FAINT = 0.01  # A weaker factor turns as x moves, so its leverage would make steps far too long.
_DENSE_UP_TO = 60
_VERY_WIDE = 10_000  # From here on, each extra vector costs more time and memory than it saves.
_DENSE_BUDGET = 3e8  # Multiplications in one Hessian, m p³.


class Plan(NamedTuple):
    objective: Objective
    m: int
    dense: bool
    iterated: bool  # Otherwise x stays as given, and only its eigenpairs are wanted.


class Given(NamedTuple):
    operator: Operator
    x: Array
    lower: Array
    least: Array  # How far the bound may drop.
    loadings: Array | None  # To start the subspace from, as rows.
    variances: Array
    unit: Array
    rounding: Array  # The operator's, as a column.


class Leading(NamedTuple):
    """The last eigenpairs of B, and the d that they belong to."""

    values: Array
    vectors: Array
    scale: Array
    noise: Array  # In an eigenvalue.
    stalled: Array  # Whether they were too rough to take a step from.


def is_dense(operator: Operator, m: int) -> bool:
    p = operator.diagonal.shape[-1]
    crowded = p <= m + GUARDS or (4 * m > p and m * p**3 < _DENSE_BUDGET)
    return isinstance(operator, Dense) and (p <= _DENSE_UP_TO or crowded)


def _point(plan: Plan, given: Given, x: Array, spectrum: Spectrum, leading: Leading, curvature: Any) -> Point:
    xp, objective, variances = namespace(x), plan.objective, given.variances
    diagonal = objective.diagonal(x, variances)
    if is_jax(x):  # With the eigenvectors held still: the envelope theorem makes that the true gradient.

        def profile(y: Array) -> Array:
            moved = spectrum._replace(values=objective.moved(spectrum, y - x))
            return objective.value(y, objective.diagonal(y, variances), moved)

        value, gradient = value_and_gradient(profile, x)
    else:
        value, gradient = objective.value(x, diagonal, spectrum), spectrum.gradient(diagonal)
    slack = (64 * given.rounding) * (objective.weight(diagonal) + 2) + leading.noise[:, None] / 256
    noise = 0.125 * xp.sum(slack, axis=-1) + leading.noise * xp.sqrt(xp.abs(value) + 1)
    return Point(value, noise, gradient if plan.iterated else 0 * x, slack, given.unit, curvature, leading)


@cache
def _last(size: int, count: int) -> np.ndarray:
    return np.arange(size) >= size - count


def _kept(values: Array, m: int, noise: Array) -> Array:
    return (values > noise[:, None]) & constant(_last(values.shape[-1], m), values)


def _evaluate_dense(plan: Plan, given: Given, x: Array, warm: Leading, slope: Array) -> Point:
    values, vectors = eigh(matrix_of(plan.objective, given.operator.matrix, x, eye(x.shape[-1], x)))  # type: ignore[union-attr]
    vectors, noise = vectors.mT, 16 * epsilon(x) * at_least(values[:, -1], 1.0)
    kept, first = _kept(values, plan.m, noise), x.shape[-1] - warm.values.shape[-1]
    leading = Leading(values[:, first:], vectors[:, first:, :], warm.scale, noise, warm.stalled)
    return _point(plan, given, x, Spectrum(values, vectors * vectors, kept), leading, (values, vectors, kept))


def _newton(plan: Plan, given: Given, x: Array, point: Point, free: Array, memory: None) -> tuple[Array, None]:
    curvature = hessian(plan.objective, *point.curvature, plan.m, point.warm.noise)  # type: ignore[call-arg]
    return capped(newton(curvature, point.gradient, free), plan.objective.longest_step * point.unit), None


def _unexplained(kept: Array, squares: Array) -> Array:
    return 1 - (as_float(kept, squares)[:, None, :] @ squares)[:, 0, :]


def _squared_norm(objective: Objective, operator: Operator, x: Array, warm: Leading, bottom: Array) -> Array | None:
    """Of B. It takes a pass over the matrix, which only a close fit repays; the others get infinity."""
    if not isinstance(operator, Dense):
        return None
    # Only after a stall: a spare factor of an exact fit, if refined early, takes a variable's error for its own.
    close = warm.stalled & (x.shape[-1] * warm.values[:, 0] ** 2 < 4 * bottom**2)
    if not perhaps(close):
        return None
    return when(
        close,
        lambda: total(matrix_of(objective, operator.matrix, x, eye(x.shape[-1], x)) ** 2),
        full(close.shape, float("inf"), x),
    )


def _evaluate_subspace(plan: Plan, given: Given, x: Array, warm: Leading, slope: Array, *, tol: Any) -> Point:
    xp, operator, accuracy = namespace(x), given.operator, at_least(0.1 * slope, tol)
    scale, shift = plan.objective.scale_and_shift(x)
    stretch = (scale / warm.scale)[:, None, :]  # The loadings stay, as the uniquenesses move.
    times, bottom = product_of(plan.objective, operator, x), -xp.max(shift, axis=-1)
    squared_norm = _squared_norm(plan.objective, operator, x, warm, bottom)
    values, vectors, error, value_error, gain = refine(
        times, warm.vectors * stretch, plan.m, bottom, given.rounding[:, 0], accuracy, squared_norm
    )
    noise = 16 * given.rounding[:, 0] * at_least(values[:, -1], 1.0)
    first = values.shape[-1] - plan.m
    spectrum = Spectrum(values[:, first:], vectors[:, first:, :] ** 2, values[:, first:] > noise[:, None])
    firm = spectrum.values > _FAINT * xp.vecdot(spectrum.squares, given.unit[:, None, :])
    curvature = _unexplained(spectrum.kept & firm, spectrum.squares) ** 2
    stalled = error > tolerated_error(slope, tol)
    point = _point(plan, given, x, spectrum, Leading(values, vectors, scale, noise, stalled), curvature)
    effect = spectrum.kept_sum(value_error[:, first:] * spectrum.values / plan.objective.weight(spectrum.values))
    # Factors keep the directions that the first step favours. So x waits until it is clear which of them lead.
    gap = xp.min(values[:, first:], axis=-1) - xp.max(values[:, :first], axis=-1)
    unranked = largest(gain) > 0.3 * xp.maximum(gap, _TIE * xp.abs(values[:, first]))
    waiting = unranked & xp.all(x == xp.maximum(given.x, given.lower), axis=-1)
    if given.loadings is not None:
        waiting = waiting & xp.all(given.loadings[:, 0, :] == 0, axis=-1)
    return point._replace(noise=point.noise + effect, error=xp.where(waiting, xp.inf, error))


def _quasi_newton(plan: Plan, given: Given, x: Array, point: Point, free: Array, memory: Secants) -> Any:
    xp, gradient = namespace(x), plan.objective.straightened(point.gradient)
    # A uniqueness falls with caution if its variable has leverage. Without any, the plain step is exact.
    caution = at_most(4 * (1 - point.curvature), 0.25) * plan.objective.slope
    curvature = point.curvature + at_least(gradient, 0.0) * caution + epsilon(x) ** 0.5
    step, memory = quasi_newton(x, gradient, curvature, free, memory)
    cap = plan.objective.longest_step * point.unit
    step, plain = (xp.minimum(xp.maximum(a, -cap), cap) for a in (step, xp.where(free, -gradient / curvature, 0.0)))
    return xp.where((xp.vecdot(step, point.gradient) < 0)[:, None], step, plain), memory


def _stay(given: Given, x: Array, point: Point, free: Array, memory: None) -> tuple[Array, None]:
    return 0 * x, None


def _relax(plan: Plan, given: Given, point: Point, lower: Array, held: Array) -> Array:
    xp, leading = namespace(lower), point.warm

    unexplained = _unexplained(_kept(leading.values, plan.m, leading.noise), leading.vectors**2)
    steep = held & plan.objective.steep(point.gradient, unexplained, lower, leading.values[:, -plan.m - 1, None])
    room = at_most(_NOISE_LIMIT[epsilon(lower) > 1e-10] / leading.noise[:, None], 10.0)
    steep = steep & (room > 1.5)
    return xp.where(steep, xp.minimum(xp.maximum(plan.objective.lowered(lower, room), given.least), lower), lower)


def solve_profiled(plan: Plan, given: Given, limits: tuple[Any, Any]) -> Minimum:
    """Minimise from ``given.x``. ``limits`` is (tol, max_iter)."""
    xp, (members, p) = namespace(given.x), given.x.shape
    x = xp.maximum(given.x, given.lower)
    scale = plan.objective.scale_and_shift(x)[0]
    if plan.dense:
        vectors = full((members, min(plan.m + 1, p), p), 0.0, x)
        evaluate, direction, memory = _evaluate_dense, _newton, None
    else:
        count = min(plan.m + (GUARDS if p < _VERY_WIDE else GUARDS // 2), p)
        vectors = xp.broadcast_to(generic_basis(count, p, x), (members, count, p))
        if given.loadings is not None:
            first = vectors.shape[1] - plan.m
            known = given.loadings * scale[:, None, :] + epsilon(x) ** 0.6 * vectors[:, first:, :]
            vectors = xp.concat([vectors[:, :first, :], known], axis=1)
        evaluate, direction, memory = partial(_evaluate_subspace, tol=limits[0]), _quasi_newton, Secants.empty(x)  # type: ignore[assignment]
    warm = Leading(vectors[:, :, 0], vectors, scale, x[:, 0], full((members,), False, x))
    if not plan.iterated:
        return minimize(Problem(partial(evaluate, plan), _stay), given, x, given.lower, warm, None, *limits)
    problem = Problem(partial(evaluate, plan), partial(direction, plan), partial(_relax, plan))
    return minimize(problem, given, x, given.lower, warm, memory, *limits)


def resolved(plan: Plan, found: Minimum, factors: Array, variances: Array, tol: Any) -> Array:
    """Whether a minimum is one in the data's terms too. The optimiser also stops where rounding stops it, which can
    be short of the answer when uniquenesses, or raw variances, differ enormously."""
    xp, leading, smallest = namespace(variances), found.warm, namespace(variances).min(variances, axis=-1)
    limit = epsilon(variances) ** 0.38 + 10 * tol
    if plan.objective.slope:  # From the factors themselves: the gradient has the rounding of the largest eigenvalue.
        excess = (xp.sum(factors * factors, axis=-2) + 1) * plan.objective.uniquenesses(found.x) - variances
        return xp.max(xp.where(found.at_bound, -excess, xp.abs(excess)), axis=-1) <= limit
    matched = xp.max(found.slopes / variances, axis=-1) <= limit
    if not plan.iterated:
        smallest = xp.maximum(smallest, leading.values[:, -plan.m])
    return matched & (leading.noise <= 1e-2 * smallest) & (largest(found.x / variances) < 0.99 * RUNAWAY)
