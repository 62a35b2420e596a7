"""Newton's step on the optimality conditions of an extraction, from which its derivatives follow.

With the residuals E = R − L'L − Ψ, the conditions are L W E = 0, and a zero diagonal of E for the free uniquenesses.
The step is solved for K, as ``objectives`` defines it, in its principal axes. No eigenvalue difference between two
kept factors appears: inside their span, K moves by a symmetric matrix, which is right at ties too.
"""

from functools import partial
from typing import NamedTuple

from .._arrays.arrays import Array, arange, as_float, at_least, epsilon, eye, namespace
from .._arrays.control import on_host
from .._arrays.derivatives import Linear, Step, linear_map
from .._arrays.linalg import eigh
from .._moments.operators import Operator
from .._solvers.conjugate_gradients import conjugate_gradients
from .._solvers.directions import pseudo_inverse, restricted
from .._solvers.matrix_functions import reciprocal, root
from .objectives import Spectrum, hessian, matrix_of, product_of
from .profiled import Plan


class Conditions(NamedTuple):
    operator: Operator
    free: Array
    held: Array  # The value of each uniqueness that is not free.


def _inverses(plan: Plan, given: Conditions, x: Array, values: Array, kept: Array) -> tuple[Array, Array, Array | None]:
    """The eigenvectors of B; one over each gap from a kept eigenvalue to a dropped one; and H⁻¹."""
    xp, p = namespace(x), x.shape[-1]
    spectrum, vectors = eigh(matrix_of(plan.objective, given.operator.matrix, x, eye(p, x)))  # type: ignore[union-attr]
    is_kept = arange(p, x) >= p - xp.sum(xp.astype(kept, xp.int32), axis=-1, keepdims=True)
    gaps, noise = values[..., None] - spectrum[..., None, :], 16 * epsilon(x) * at_least(spectrum[..., -1], 1.0)
    inverse_gaps = reciprocal(gaps, ~is_kept[..., None, :] & (gaps > noise[..., None, None]))
    if not plan.iterated:
        return vectors, inverse_gaps, None
    curvature = hessian(plan.objective, Spectrum(spectrum, vectors.mT, is_kept), plan.m, noise)
    return vectors, inverse_gaps, pseudo_inverse(restricted(curvature, given.free))


def _dense_solvers(plan: Plan, given: Conditions, x: Array, values: Array, kept: Array) -> tuple[Linear, Linear]:
    """The solutions of (λ − B) t = r outside the kept span, and of H d = g, from every eigenpair."""
    vectors, inverse_gaps, inverse = on_host(partial(_inverses, plan), given, x, values, kept)
    return (lambda r: (r @ vectors * inverse_gaps) @ vectors.mT), lambda g: (inverse @ g[..., None])[..., 0]


def _iterative_solvers(plan: Plan, given: Conditions, x: Array, values: Array, axes: Array) -> tuple[Linear, Linear]:
    """The same two solutions from products alone."""
    xp, objective, free = namespace(x), plan.objective, as_float(given.free, x)[..., None, :]
    times, weights = product_of(objective, given.operator, x), objective.weight(values)[..., None]
    diagonal = objective.weight(objective.diagonal(x, given.operator.diagonal))[..., None, :]
    active, values = as_float(values > 0, x)[..., None], values[..., None]
    roots, inverse_values, tolerance = xp.sqrt(2 * weights), reciprocal(values, values > 0), epsilon(x) ** 0.55 / 8
    expected = (1 - xp.sum(axes * axes, axis=-2, keepdims=True)) ** 2 + epsilon(x) ** 0.5
    sizes = xp.concat([expected, xp.ones_like(axes)], axis=-2)

    def outside(rows: Array) -> Array:
        return rows - (rows @ axes.mT) @ axes

    def resolvent(r: Array) -> Array:
        return conjugate_gradients(
            lambda t: values * t - outside(times(t)), outside(r) * active, (-1,), tolerance=tolerance
        )

    def times_joint_hessian(both: Array) -> Array:
        """In x, the first row, and in the moves of K beyond its span, less the part that x explains if B is zero there.

        H is this matrix with those moves eliminated. Leaving them in spares a resolvent at every iteration.
        """
        v, moves = both[..., :1, :], both[..., 1:, :]
        rows = axes * v
        beyond = outside(rows)
        bent = outside(times(beyond + moves / roots)) * inverse_values
        within = (rows @ axes.mT * (weights + weights.mT) / 2) @ axes
        parts = within + 2 * weights * (beyond + bent) - objective.slope * values * beyond
        in_x = free * (diagonal * v - xp.sum(axes * parts, axis=-2, keepdims=True))
        return xp.concat([in_x, moves - roots * bent], axis=-2)

    def solve(g: Array) -> Array:
        g = free * g[..., None, :]
        both = xp.concat([g, 0 * (g * axes)], axis=-2)
        found = conjugate_gradients(times_joint_hessian, both, (-2, -1), lambda r: r / sizes, tolerance)
        return found[..., 0, :]

    return resolvent, solve


def newton_step(plan: Plan, solution: tuple[Array, Array], given: Conditions) -> Step:
    """For ``implicit``. A solution is the loadings, with factors as rows, and the uniquenesses.

    The step is linear in the conditions, so that a derivative compiles each of its solves once.
    """
    xp, objective = namespace(solution[0]), plan.objective
    x = objective.variables(solution[1])
    scale = objective.scale_and_shift(x)[0][..., None, :]
    scaled = solution[0] * scale
    values, frame = on_host(eigh, scaled @ scaled.mT)
    kept = values > 4 * epsilon(x) * values[..., -1:]
    values, sizes = xp.where(kept, values, 0.0), root(values, kept)[..., None]
    frame = frame * as_float(kept, x)[..., None, :]
    k = frame.mT @ scaled
    axes, sums = k / sizes, sizes + sizes.mT
    if plan.dense:
        resolvent, solve = _dense_solvers(plan, given, x, values, kept)
    else:
        solvers = on_host(partial(_iterative_solvers, plan), given, x, values, axes)
        resolvent, solve = (partial(linear_map, solver) for solver in solvers)

    def response(rows: Array) -> Array:
        """By how much K falls, when Ψ rises by shares whose products with K are these ``rows``."""
        within = (rows @ axes.mT * (1 / (sizes * sums) + objective.slope)) @ axes
        return within + objective.weight(values)[..., None] * resolvent(rows) - objective.slope * rows

    def step(solution: tuple[Array, Array], given: Conditions) -> tuple[Array, Array]:
        loadings, uniquenesses = solution[0], xp.where(given.free, solution[1], given.held)
        own = uniquenesses[..., None, :]
        weighted = objective.weighted(loadings, own)
        residual = given.operator.times(weighted) - (weighted @ loadings.mT) @ loadings - weighted * own
        residual, inside = frame.mT @ (residual * scale), frame.mT @ (loadings * scale) @ axes.mT
        turn = (inside - inside.mT) * sizes.mT / sums  # A rotation of K, which the conditions leave open.
        move = (residual @ axes.mT / (sizes * sums) - turn) @ axes + resolvent(residual)
        if plan.iterated:
            units = scale[..., 0, :] ** 2
            unfitted = given.operator.diagonal - xp.sum(loadings * loadings, axis=-2) - uniquenesses
            rise = solve(xp.where(given.free, units * unfitted - 2 * xp.sum(k * move, axis=-2), 0.0))
            rise = xp.where(given.free, rise, 0.0)
            move, uniquenesses = move - response(k * rise[..., None, :]), uniquenesses + rise / units
        return loadings + frame @ move / scale, uniquenesses

    return step
