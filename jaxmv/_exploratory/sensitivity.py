"""Newton's step on the optimality conditions of an extraction, from which its derivatives follow.

With the residuals E = R − L'L − Ψ, the conditions are L W E = 0, and a zero diagonal of E for the free uniquenesses.
The step is solved on the scale of K and B, as ``objectives`` defines them. There, let Ψ rise by δ, and let K'K and E
have the eigenvalues λ and e along their common eigenvectors ω. A residual r then moves the factor along ω_l by

    √λ_l · ω_l'(r − w(e_j) diag δ) ω_j / (λ_l + λ_j − e_j)

toward each ω_j, where w is the objective's ``weight``. Between two factors the divisor is a sum, so it is right at
ties too. No step rotates the factors, which the conditions leave open.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._arrays.arrays import Array, arange, as_float, at_least, epsilon, eye, namespace, outer, plus_diagonal, summed
from .._arrays.control import on_host
from .._arrays.derivatives import Linear, Step, linear_map
from .._arrays.linalg import eigh
from .._moments.operators import Operator
from .._solvers.conjugate_gradients import conjugate_gradients
from .._solvers.directions import restricted
from .._solvers.matrix_functions import pseudo_solver, reciprocal, reciprocal_root
from .objectives import Objective, product_of
from .profiled import Plan

Estimates = tuple[Array, Array]
"""The loadings, with factors as rows, and the uniquenesses."""

Correction = Callable[[Array, Array], Estimates]
"""The linear map from L W E and the diagonal of E to Newton's change in the estimates."""


class Conditions(NamedTuple):
    operator: Operator
    free: Array
    held: Array  # The value of each uniqueness that is not free.


def _scale_and_units(objective: Objective, uniquenesses: Array) -> tuple[Array, Array]:
    """As rows: the d of B, and 1 / d², by which Ψ rises for each unit of δ."""
    xp = namespace(uniquenesses)
    units = 1 / objective.weighted(xp.ones_like(uniquenesses), uniquenesses)
    return (1 / xp.sqrt(units))[..., None, :], units[..., None, :]


def _is_factor(strengths: Array) -> Array:
    """Whether each of the rising λ is more than rounding."""
    return strengths > 4 * epsilon(strengths) * strengths[..., -1:]


def _dense_correction(plan: Plan, solution: Estimates, given: Conditions) -> Correction:
    """From all the ω. They are taken from B + K'K, where no factor ties with a direction that was left out."""
    (loadings, uniquenesses), weight = solution, plan.objective.weight
    xp, (*batch, m, p) = namespace(loadings), loadings.shape
    scale, units = _scale_and_units(plan.objective, uniquenesses)
    doubled = plus_diagonal(given.operator.matrix + loadings.mT @ loadings, -uniquenesses)  # type: ignore[union-attr]
    values, columns = on_host(eigh, (doubled * scale.mT * scale).mT)  # By columns, as LAPACK reads it.
    vectors = columns.mT
    basis = vectors * scale

    coordinates = loadings @ basis.mT
    strengths = summed(coordinates * coordinates, -2)
    kept = _is_factor(strengths) & (arange(p, values) >= p - m)
    misfits = xp.where(kept, 0.0, values)[..., None, :]
    frame, own, is_factor = coordinates[..., -m:], strengths[..., -m:, None], kept[..., -m:, None]
    gaps = own + strengths[..., None, :] - misfits
    noise = 16 * epsilon(values) * at_least(own[..., -1:, :], 1.0)
    responses = reciprocal(own * gaps, is_factor & (gaps > noise))  # Over λ_l too, since the frame's columns are √λ_l.

    def moves_for(residual: Array) -> Array:
        return frame.mT @ residual @ basis.mT * responses

    if not plan.iterated:
        return lambda residual, _: (frame @ moves_for(residual) @ basis * units, 0.0)

    # The Hessian in δ, with the loadings following. Each row of ``pairs`` is ω_l ∘ ω_j.
    axes = xp.where(is_factor, vectors[..., -m:, :], 0.0)
    projector = eye(p, axes) - xp.sum(outer(axes, axes), axis=-3)
    pairs = xp.reshape(vectors[..., -m:, None, :] * vectors[..., None, :, :], (*batch, m * p, p))
    coupling = xp.reshape(2 * weight(own) * misfits * own * responses, (*batch, m * p, 1))
    solve = pseudo_solver(restricted(projector**2 - (pairs * coupling).mT @ pairs, given.free))

    def correction(residual: Array, unfitted: Array) -> Estimates:
        moves = moves_for(residual)
        relief = xp.reshape(-2 * own * moves, (*moves.shape[:-2], 1, m * p)) @ pairs
        rise = xp.where(given.free[..., None, :], solve(unfitted[..., None, :] * scale**2 + relief), 0.0)
        moves = moves - xp.reshape(pairs @ rise.mT, moves.shape) * (weight(misfits) * own * responses)
        return frame @ moves @ basis * units, (rise * units)[..., 0, :]

    return correction


class _Factors(NamedTuple):
    """The principal axes of K. An empty factor has zeros throughout."""

    axes: Array  # The ω, as rows.
    strengths: Array  # The λ, as a column.
    roots: Array  # Of twice their weights.

    def outside(self, rows: Array) -> Array:
        return rows - (rows @ self.axes.mT) @ self.axes


def _joint_solver(objective: Objective, given: Conditions, uniquenesses: Array, factors: _Factors) -> Linear:
    """Of Newton's equations in δ, the first row, and in the factors' moves beyond their span.

    The moves are counted from those that δ would cause if E were zero, and are scaled to make the system symmetric.
    """
    axes, strengths, roots = factors
    xp, free = namespace(axes), as_float(given.free, axes)[..., None, :]
    times_b = product_of(objective, given.operator, uniquenesses)
    inverse_strengths = reciprocal(strengths, strengths > 0)
    expected = (1 - xp.sum(axes * axes, axis=-2, keepdims=True)) ** 2 + epsilon(axes) ** 0.5
    sizes = xp.concat([expected, xp.ones_like(axes)], axis=-2)

    def times_hessian(both: Array) -> Array:
        rise, moves = both[..., :1, :], both[..., 1:, :]
        beyond = factors.outside(axes * rise)
        bent = factors.outside(times_b(roots * beyond + moves)) * inverse_strengths
        in_rise = rise - xp.sum(axes * (axes * rise + beyond + roots * bent), axis=-2, keepdims=True)
        return xp.concat([free * in_rise, moves - bent], axis=-2)

    def solve(b: Array) -> Array:
        b = xp.concat([free * b[..., :1, :], factors.outside(b[..., 1:, :])], axis=-2)
        return conjugate_gradients(times_hessian, b, (-2, -1), lambda r: r / sizes, epsilon(b) ** 0.55 / 8)

    return solve


def _iterative_correction(plan: Plan, solution: Estimates, given: Conditions) -> Correction:
    """From the factors' own ω, and products with the matrix."""
    loadings, uniquenesses = solution
    xp = namespace(loadings)
    scale, units = _scale_and_units(plan.objective, uniquenesses)
    k = loadings * scale
    strengths, frame = on_host(eigh, k @ k.mT)
    kept = _is_factor(strengths)
    frame = frame * reciprocal_root(strengths, kept)[..., None, :]
    axes, strengths = frame.mT @ k, xp.where(kept, strengths, 0.0)[..., None]
    factors = _Factors(axes, strengths, xp.sqrt(2 * plan.objective.weight(strengths)))
    shares = strengths * reciprocal(strengths + strengths.mT, kept[..., None])
    solve = on_host(partial(_joint_solver, plan.objective), given, uniquenesses, factors)

    def correction(residual: Array, unfitted: Array) -> Estimates:
        pulls = frame.mT @ residual * scale
        beyond = factors.outside(pulls)
        left = unfitted[..., None, :] / units - xp.sum(axes * (pulls + beyond), axis=-2, keepdims=True)
        both = linear_map(solve, xp.concat([left, -2 * beyond / factors.roots], axis=-2))
        rise, moves = both[..., :1, :], both[..., 1:, :]
        within = ((pulls - axes * rise) @ axes.mT * shares) @ axes
        moves = within - factors.outside(axes * rise) - factors.roots * moves / 2
        return frame @ moves / scale, (rise * units)[..., 0, :]

    return correction


def newton_step(plan: Plan, solution: Estimates, given: Conditions) -> Step:
    """For ``implicit``. The step is linear in the conditions, so that a derivative compiles its solve once."""
    xp = namespace(solution[0])
    correction = (_dense_correction if plan.dense else _iterative_correction)(plan, solution, given)

    def step(solution: Estimates, given: Conditions) -> Estimates:
        loadings, uniquenesses = solution[0], xp.where(given.free, solution[1], given.held)
        own = uniquenesses[..., None, :]
        weighted = plan.objective.weighted(loadings, own)
        residual = given.operator.times(weighted) - (weighted @ loadings.mT) @ loadings - weighted * own
        unfitted = plan.objective.unit(given.operator.diagonal) - xp.sum(loadings * loadings, axis=-2) - uniquenesses
        move, rise = correction(residual, unfitted)
        return loadings + move, uniquenesses + rise

    return step
