"""The minimum of a profiled objective over the uniquenesses, by the safeguarded optimiser.

There are two routes. For few variables: every eigenpair, and Newton's method. For many: a warm leading subspace, and
L-BFGS from the diagonal of the expected Hessian, which needs only products with the matrix and so serves wide data.
The optimiser's x is the uniquenesses, and its steps are in the objective's variables.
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
    divided,
    epsilon,
    full,
    greatest,
    is_jax,
    largest,
    namespace,
    once,
    summed,
    total,
)
from .._arrays.control import when
from .._arrays.linalg import eigh
from .._model.estimator import Stopping
from .._moments.operators import Dense, Operator
from .._solvers.bounds import Bounds, Verdict, is_on_bound, judge
from .._solvers.directions import Secants, newton, quasi_newton
from .._solvers.minimize import Point, Problem, minimize
from .._solvers.subspace import GUARDS, generic_basis, refine
from .objectives import Likelihood, Objective, Spectrum, hessian, matrix_of, product_of

RUNAWAY = 20.0
"""An unbounded uniqueness this many variances below zero is on its way to infinity, and is stopped."""

_NOISE_LIMIT = (3e-5, 3e-2)  # In float64 and float32: the error in an eigenvalue at which floors stop dropping.
_TIE = 0.03  # Eigenvalues this close, as a share, need not be told apart.
_FAINT = 0.01  # A weaker factor turns as x moves, so its leverage would make steps far too long.
_SOFTEST = 0.05  # A uniqueness with less curvature is hardly identified, and is not pursued to the tolerance.
_DENSE_UP_TO = 60
_DENSE_ON_JAX_UP_TO = 128  # The subspace route is twice the program to compile.
_WITHOUT_CHOLESKY_UP_TO = 32  # On JAX it then saves less than it takes to compile, beside each evaluation's `eigh`.
_DENSE_BUDGET = 3e8  # Multiplications in one Hessian, m p³.
_VERY_WIDE = 10_000  # From here on, each extra vector costs more time and memory than it saves.


class Plan(NamedTuple):
    """What shapes the computation."""

    objective: Objective
    m: int
    dense: bool  # Whether every eigenpair is found.
    iterated: bool  # Otherwise the uniquenesses stay as given, and only their eigenpairs are wanted.
    bounded: bool
    trusted: bool  # Whether the start is only to be followed.


class Inputs(NamedTuple):
    operator: Operator
    uniquenesses: Array  # To start from.
    loadings: Array | None  # Rows that span them, to start from.
    floor: Array  # (..., p), or (..., 1) for all variables.
    least: Array  # How far the floor may drop.


class Found(NamedTuple):
    loadings: Array  # As rows. From ``solve_profiled``, they are principal axes, with the strongest first.
    uniquenesses: Array
    deviance: Array | None  # For ML, log det Σ + tr(Σ⁻¹ R).
    on_floor: Array
    converged: Array
    n_iter: Array


class _Leading(NamedTuple):
    """The last eigenpairs of B, and the d that they belong to."""

    values: Array
    vectors: Array
    scale: Array
    stalled: Array | None  # Whether they were too rough to take a step from.


class _State(NamedTuple):
    leading: _Leading
    bounds: Bounds
    loadings: Array | None = None  # On the dense route, where XLA then need not keep all the eigenvectors.


class _Local(NamedTuple):
    gradient: Array
    free: Array
    spectrum: Spectrum
    unexplained: Array  # One minus each variable's leverage.
    noise: Array  # In an eigenvalue.


class _Memory(NamedTuple):
    secants: Secants
    slope: Array  # The largest entry of the last accepted gradient, which sets how well eigenvectors must be known.


def is_dense(operator: Operator, m: int) -> bool:
    p = operator.diagonal.shape[-1]
    crowded = p <= m + GUARDS or (4 * m > p and m * p**3 < _DENSE_BUDGET)
    most = _DENSE_ON_JAX_UP_TO if is_jax(operator.diagonal) else _DENSE_UP_TO
    return isinstance(operator, Dense) and (p <= most or crowded)


@cache
def _last(size: int, count: int) -> np.ndarray:
    return np.arange(size) >= size - count


def _noise(operator: Operator, values: Array) -> Array:
    """In an eigenvalue."""
    return 16 * operator.rounding * at_least(values[..., -1], 1.0)


def _kept(values: Array, m: int, noise: Array) -> Array:
    return (values > noise[..., None]) & constant(_last(values.shape[-1], m), values)


def _lowered(plan: Plan, inputs: Inputs, state: _State, gradient: Array, unexplained: Array, held: Array) -> Array:
    """New bounds: a floor drops tenfold where the fit still improves steeply on it, as far as rounding allows."""
    xp, objective, leading, lower = namespace(held), plan.objective, state.leading, state.bounds.lower
    noise = _noise(inputs.operator, leading.values)
    steep = held & objective.steep(gradient, unexplained, lower, leading.values[..., -plan.m - 1, None])
    limit = _NOISE_LIMIT[epsilon(lower) > 1e-10]
    room = at_most(limit / xp.where(steep, noise[..., None], limit), 10.0)
    dropped = xp.maximum(lower / room, inputs.least)
    return xp.where(room > 1.5, xp.minimum(dropped, lower), lower)


def _point(
    plan: Plan, tol: Any, inputs: Inputs, x: Array, spectrum: Spectrum, unexplained: Array, state: _State
) -> Point:
    xp, objective, leading = namespace(x), plan.objective, state.leading
    variances, error = inputs.operator.diagonal, _noise(inputs.operator, leading.values)
    diagonal = objective.diagonal(x, variances)
    value = objective.value(x, diagonal, spectrum)
    gradient = spectrum.gradient(diagonal) if plan.iterated else xp.zeros_like(x)

    rounding = 64 * inputs.operator.rounding[..., None] * (objective.weight(diagonal) + 2)
    rounding = rounding + error[..., None] / 256
    noise = once(0.125 * summed(rounding) + error * xp.sqrt(xp.abs(value) + 1))
    tolerance = tol * objective.unit(variances) * at_least(unexplained**2 / 4, _SOFTEST / 4)  # By the expected Hessian.
    relax = partial(_lowered, plan, inputs, state, gradient, unexplained) if plan.bounded else None
    verdict: Verdict = judge(x, gradient, tolerance, rounding, state.bounds, relax)
    local = _Local(gradient, verdict.free, spectrum, unexplained, error)
    return Point(value, noise, verdict.stationary, state._replace(bounds=verdict.bounds), local)


def _evaluate_dense(plan: Plan, tol: Any, inputs: Inputs, x: Array, state: _State, memory: None) -> Point:
    matrix = inputs.operator.matrix  # type: ignore[union-attr]
    values, vectors = eigh(matrix_of(plan.objective, matrix, x))
    spectrum = Spectrum(values, vectors.mT, _kept(values, plan.m, _noise(inputs.operator, values)))
    leading = _Leading(values, spectrum.vectors, plan.objective.scale_and_shift(x)[0], None)
    state = _State(leading, state.bounds, _loadings(leading, plan.m, inputs.operator))
    return _point(plan, tol, inputs, x, spectrum, spectrum.unexplained, state)


def _newton(plan: Plan, inputs: Inputs, x: Array, point: Point, memory: None, length: Array) -> tuple[Array, None]:
    objective, local = plan.objective, point.derivatives
    if not plan.iterated:
        return local.gradient, None
    curvature = hessian(objective, local.spectrum, plan.m, local.noise)
    longest = objective.longest_step * objective.unit(inputs.operator.diagonal)
    tries_cholesky = not is_jax(x) or x.shape[-1] > _WITHOUT_CHOLESKY_UP_TO
    return newton(curvature, local.gradient, local.free, longest, tries_cholesky=tries_cholesky), None


def _squared_norm(objective: Objective, operator: Operator, x: Array, warm: _Leading, bottom: Array) -> Array | None:
    """Of B. It takes a pass over the matrix, which only a close fit repays; the others get infinity."""
    if not isinstance(operator, Dense):
        return None
    # Only after a stall: a spare factor of an exact fit, if refined early, takes a variable's error for its own.
    close = warm.stalled & (x.shape[-1] * warm.values[..., 0] ** 2 < 4 * bottom**2)
    return when(
        close,
        lambda: total(matrix_of(objective, operator.matrix, x) ** 2),
        full(close.shape, float("inf"), x),
    )


def _evaluate_subspace(plan: Plan, tol: Any, inputs: Inputs, x: Array, state: _State, memory: _Memory) -> Point:
    xp, objective, operator, warm = namespace(x), plan.objective, inputs.operator, state.leading
    scale, shift = objective.scale_and_shift(x)
    bottom = -xp.max(shift, axis=-1)
    refined = refine(
        product_of(objective, operator, x),
        warm.vectors * (scale / warm.scale)[..., None, :],  # The loadings stay, as the uniquenesses move.
        plan.m,
        bottom,
        operator.rounding,
        at_least(0.1 * memory.slope, tol),
        _squared_norm(objective, operator, x, warm, bottom),
    )
    noise = _noise(operator, refined.values)
    stalled = refined.error > at_least(0.5 * memory.slope, tol)
    first = refined.values.shape[-1] - plan.m
    values, vectors = refined.values[..., first:], refined.vectors[..., first:, :]
    spectrum = Spectrum(values, vectors, values > noise[..., None])
    firm = values > _FAINT * summed(vectors * vectors * objective.unit(operator.diagonal)[..., None, :])
    state = state._replace(leading=_Leading(refined.values, refined.vectors, scale, stalled))
    point = _point(plan, tol, inputs, x, spectrum, 1 - spectrum.squares_by(as_float(spectrum.kept & firm, x)), state)

    rough = stalled
    if inputs.loadings is None:  # Factors keep the directions that the first step favours, so it waits for their order.
        gap = xp.min(values, axis=-1) - xp.max(refined.values[..., :first], axis=-1)
        unranked = largest(refined.gain) > 0.3 * xp.maximum(gap, _TIE * xp.abs(values[..., 0]))
        rough = stalled | unranked & xp.isinf(memory.secants.x[..., 0])
    effect = spectrum.kept_sum(refined.value_error[..., first:] * values / objective.weight(values))
    return point._replace(noise=point.noise + effect, stationary=point.stationary & (refined.error <= tol), rough=rough)


def _quasi_newton(plan: Plan, inputs: Inputs, x: Array, point: Point, memory: _Memory, length: Array) -> Any:
    xp, objective, local = namespace(x), plan.objective, point.derivatives
    gradient, unit = objective.linearized(local.gradient), objective.unit(inputs.operator.diagonal)
    # A uniqueness falls with caution if its variable has leverage. Without any, the plain step is exact.
    caution = at_most(4 * (1 - local.unexplained**2), 0.25) * objective.slope
    curvature = local.unexplained**2 + at_least(gradient, 0.0) * caution + epsilon(x) ** 0.5
    step, secants = quasi_newton(objective.variables(x), gradient, curvature, local.free, memory.secants)
    cap = objective.longest_step * unit
    plain = xp.where(local.free, -gradient / curvature, 0.0)
    step, plain = (xp.minimum(xp.maximum(a, -cap), cap) for a in (step, plain))
    slope = largest(xp.where(local.free, local.gradient / unit, 0.0))
    return xp.where((xp.vecdot(step, local.gradient) < 0)[..., None], step, plain), _Memory(secants, slope)


def _first_subspace(plan: Plan, inputs: Inputs, scale: Array) -> Array:
    xp, (*batch, p) = namespace(scale), scale.shape
    count = min(plan.m + (GUARDS if p < _VERY_WIDE else GUARDS // 2), p)
    vectors = xp.broadcast_to(generic_basis(count, p, scale), (*batch, count, p))
    if inputs.loadings is None:
        return vectors
    guards = count - plan.m
    known = inputs.loadings * scale[..., None, :] + epsilon(scale) ** 0.6 * vectors[..., guards:, :]
    return xp.concat([vectors[..., :guards, :], known], axis=-2)


def _loadings(leading: _Leading, m: int, operator: Operator) -> Array:
    """As rows, with the strongest first."""
    xp, values, scale = namespace(leading.values), leading.values[..., -m:], leading.scale[..., None, :]
    values = xp.where(values > _noise(operator, values)[..., None], values, 0.0)
    sizes = xp.sqrt(divided(divided(values[..., None], scale), scale))
    return once(xp.flip(leading.vectors[..., -m:, :] * sizes, axis=-2))


def _is_resolved(plan: Plan, found: Found, leading: _Leading, operator: Operator, tol: Any) -> Array:
    """Whether a minimum is one in the data's terms too. The optimiser also stops where rounding stops it, which can
    be short of the answer when uniquenesses, or raw variances, differ enormously."""
    loadings, uniquenesses, variances = found.loadings, found.uniquenesses, operator.diagonal
    xp = namespace(loadings)
    excess = (xp.sum(loadings * loadings, axis=-2) + uniquenesses) / variances - 1
    unmatched = greatest(xp.where(found.on_floor, -excess, xp.abs(excess)))
    matched = (unmatched <= epsilon(variances) ** 0.38 + 10 * tol) | (not plan.iterated)
    if plan.objective.slope:
        return matched
    smallest = xp.min(variances, axis=-1)
    if not plan.iterated:
        smallest = xp.maximum(smallest, leading.values[..., -plan.m])
    precise = _noise(operator, leading.values) <= 1e-2 * smallest
    return matched & precise & (largest(uniquenesses / variances) < 0.99 * RUNAWAY)


def _dense_start(plan: Plan, inputs: Inputs, bounds: Bounds) -> _State:
    """Only the shapes matter."""
    x, matrix = inputs.uniquenesses, inputs.operator.matrix  # type: ignore[union-attr]
    loadings = matrix[..., : plan.m, :] if inputs.loadings is None else inputs.loadings
    return _State(_Leading(x, matrix.mT, x, None), bounds, loadings)


def solve_profiled(plan: Plan, inputs: Inputs, stopping: Stopping, n_earlier: Array) -> Found:
    """Minimise from the start that is given, after ``n_earlier`` iterations of other means."""
    objective, operator, x = plan.objective, inputs.operator, inputs.uniquenesses
    bounds = Bounds.at(inputs.floor + 0 * x)

    def move(x: Array, step: Array, state: _State) -> Array:
        return namespace(x).maximum(objective.moved(x, step), state.bounds.lower)

    if plan.dense:
        problem = Problem(partial(_evaluate_dense, plan, stopping.tol), partial(_newton, plan), move)
        state, memory = _dense_start(plan, inputs, bounds), None
    else:
        problem = Problem(partial(_evaluate_subspace, plan, stopping.tol), partial(_quasi_newton, plan), move)
        scale, one = objective.scale_and_shift(x)[0], full(tuple(x.shape[:-1]), 1.0, x)
        vectors = _first_subspace(plan, inputs, scale)
        state = _State(_Leading(vectors[..., 0], vectors, scale, one < 0), bounds)
        memory = _Memory(Secants.empty(x), one)
    minimum = minimize(problem, inputs, x, state, memory, stopping.max_iter, n_earlier)

    leading, bounds, loadings = minimum.state
    found = Found(
        loadings if plan.dense else _loadings(leading, plan.m, operator),
        minimum.x,
        deviance=minimum.value + x.shape[-1] if objective is Likelihood else None,
        on_floor=is_on_bound(minimum.x, bounds.lower),
        converged=minimum.converged,
        n_iter=minimum.n_iter,
    )
    return found._replace(converged=found.converged & _is_resolved(plan, found, leading, operator, stopping.tol))
