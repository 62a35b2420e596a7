"""A cheap iteration that alternates between the loadings and the uniquenesses. It solves easy problems, and explores
the starts of hard ones.

The rows of a basis Y span the loadings. With the objective's weights W, a step of subspace iteration takes Y toward
the leading solutions of Y W (R − Ψ) = Λ Y. Then each log uniqueness moves against its gradient, over the diagonal of
the expected Hessian. A step takes one product with R and one m×m inverse, a tenth of the work of a Newton step.
Nothing is safeguarded, so every result is checked, or goes on to the optimiser.
"""

from typing import Any, NamedTuple

from .._arrays.arrays import (
    Array,
    at_least,
    clipped,
    column_products,
    diagonal,
    full,
    largest,
    namespace,
    once,
    small_product,
)
from .._arrays.control import only_if, repeat
from .._arrays.linalg import eigh, inverse_factor, small_inverse_factor, solve_small
from .._arrays.members import iterate_after
from .._model.estimator import Stopping
from .objectives import Objective, Spectrum

_LEVERAGED_MOMENTUM = 0.6  # Times the squared leverage, which sets how slow plain steps are. It saves a fifth of them.
_EXPLORING_STEPS = 44
_STILL = 4  # Steps before the uniquenesses move, in which a basis finds the factors that its start favours.
_MOMENTUM = 0.6
_BOLD_RATE = 1.8  # Stable with that momentum, since one minus the leverage bounds a row of the expected Hessian.
_MARGIN = 0.45  # Of the bound below the spectrum. Added to it, it centres the eigenvalues that a step should damp.
_FIRST_BOUND, _CONTRACTION = 2.0, 0.58  # A lone run is given up once a move exceeds a bound that shrinks like this.


class Position(NamedTuple):
    uniquenesses: Array  # (..., p).
    basis: Array  # (..., m, p).


class Run(NamedTuple):
    """Each vector is a row, (..., 1, p)."""

    uniquenesses: Array
    loadings: Array  # (..., m, p): the best for those uniquenesses, as far as the subspace is known.
    leverage: Array
    move: Array  # The next, in the log uniquenesses.
    n_steps: Array


def converge(objective: Objective, matrix: Array, start: Position, floor: Array, n_opening: int, stop: Stopping) -> Run:
    """One run, for as long as it gains quickly.

    With P = Y W (R − Ψ) and P W Y' = C⁻¹C⁻ᵀ, the next loadings are C P. That fails if a factor has no variance.
    The opening steps only find a subspace. They take R for R − Ψ, since that is definite on any.
    """
    xp = namespace(matrix)

    def next_loadings(product: Array, weighted: Array) -> tuple[Array, Array]:
        whitener = small_inverse_factor(small_product(product, weighted.mT))
        return small_product(whitener, product), whitener

    def advance(run: Run, given: tuple[Array, Array, Array], under_way: Any) -> Run:
        matrix, variances, floor = given
        if under_way is False:
            weighted = objective.weighted(run.loadings, run.uniquenesses)
            loadings = next_loadings(weighted @ matrix, weighted)[0]
            return Run(run.uniquenesses, loadings, run.leverage, run.move, run.n_steps + 1)
        uniquenesses = xp.maximum(run.uniquenesses * xp.exp(run.move), floor)
        weighted = objective.weighted(run.loadings, uniquenesses)
        shift = only_if(under_way, objective.weighted_uniquenesses(run.loadings, uniquenesses))
        loadings, whitener = next_loadings(small_product(weighted, matrix) - shift, weighted)
        leverage = column_products(loadings, small_product(whitener, weighted))
        downhill = (variances - column_products(loadings, loadings)) / uniquenesses - 1
        unexplained = 1 - leverage
        move = downhill / (unexplained * unexplained) + _LEVERAGED_MOMENTUM * leverage * leverage * run.move
        return Run(uniquenesses, loadings, leverage, once(only_if(under_way, clipped(move, 1.0))), run.n_steps + 1)

    def finished(run: Run) -> Array:
        size = largest(run.move, (-2, -1))
        return ~((size > stop.tol) & (size < _FIRST_BOUND * _CONTRACTION**run.n_steps) & (run.n_steps < stop.max_iter))

    uniquenesses = start.uniquenesses[..., None, :]
    zeros = xp.zeros_like(uniquenesses)
    first = Run(uniquenesses, start.basis, leverage=zeros, move=zeros, n_steps=full(floor.shape[:-1], 0.0, floor))
    given = matrix, diagonal(matrix)[..., None, :], floor[..., None, :]
    return iterate_after(n_opening, advance, finished, first, given)


def _times(objective: Objective, matrix: Array, starts: Position) -> tuple[Array, Array]:
    """Y W and Y W (R − Ψ). The starts share one product with R."""
    xp, (uniquenesses, basis) = namespace(matrix), starts
    uniquenesses = uniquenesses[..., None, :]
    weighted = objective.weighted(basis, uniquenesses)
    product = xp.reshape(xp.reshape(weighted, (*basis.shape[:-3], -1, basis.shape[-1])) @ matrix, basis.shape)
    return weighted, product - objective.weighted_uniquenesses(basis, uniquenesses)


class _Exploration(NamedTuple):
    position: Position
    previous_basis: Array
    move: Array
    n_steps: Array


def explore(objective: Objective, matrix: Array, starts: Position, floor: Array) -> Position:
    """Where ``starts``, along a further axis, have come to after a fixed number of steps with momentum.

    A start may pass through places where a factor has no variance, so a step takes no root: it moves a basis alone.
    """
    xp, variances = namespace(matrix), diagonal(matrix)[..., None, :]
    margin = _MARGIN * objective.largest_shift(starts.uniquenesses[..., None, :])

    def advance(state: _Exploration) -> _Exploration:
        uniquenesses, basis = state.position
        weighted, product = _times(objective, matrix, state.position)
        shifted = product + margin * basis
        dual = solve_small(small_product(shifted, weighted.mT), shifted)
        downhill = (variances - column_products(dual, product)[..., 0, :]) / uniquenesses - 1
        unexplained = at_least(1 - column_products(dual, weighted)[..., 0, :], 1e-4)
        move = clipped(_MOMENTUM * state.move + _BOLD_RATE * downhill / unexplained, 1.0)
        move = once(xp.where(state.n_steps < _STILL, 0.0, move))
        position = Position(
            xp.maximum(uniquenesses * xp.exp(move), floor[..., None, :]),
            small_product(small_product(basis, weighted.mT), dual) + _MOMENTUM * (basis - state.previous_basis),
        )
        return _Exploration(position, basis, move, state.n_steps + 1)

    any_move = starts.uniquenesses  # The first steps take none.
    return repeat(_EXPLORING_STEPS, advance, _Exploration(starts, starts.basis, any_move, full((), 0, floor))).position


def ritz_pairs(objective: Objective, matrix: Array, position: Position) -> tuple[Array, Array]:
    """The rising Λ that fit best within the span of a basis, and their Y with Y W Y' = I. The loadings are Y'√Λ."""
    weighted, product = _times(objective, matrix, position)
    whitener = inverse_factor(position.basis @ weighted.mT)
    values, rotation = eigh(small_product(small_product(whitener, product @ weighted.mT), whitener.mT))
    return values, small_product(rotation.mT, whitener) @ position.basis


def ritz_value(objective: Objective, variances: Array, uniquenesses: Array, values: Array, axes: Array) -> Array:
    """The objective at the loadings that ``ritz_pairs`` gives."""
    x = objective.variables(uniquenesses)
    return objective.value(x, objective.diagonal(x, variances), Spectrum(values, axes, values > 0))
