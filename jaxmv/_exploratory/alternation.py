"""A cheap iteration that alternates between the loadings and the uniquenesses. It solves easy problems, and explores
the starts of hard ones.

With the objective's weights W, a step of subspace iteration takes loadings Y, as rows, toward the leading solutions
of Y W (R − Ψ) = Λ Y. Then each log uniqueness moves against its gradient, over the diagonal of the expected Hessian.
A step takes one product with R and one m×m factorisation, a tenth of the work of a Newton step.
Nothing is safeguarded, so every result is checked, or goes on to the optimiser.
"""

from typing import Any, NamedTuple

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    clipped,
    column_products,
    diagonal,
    every,
    full,
    greatest,
    namespace,
    small_product,
)
from .._arrays.control import only_if, repeat
from .._arrays.linalg import small_inverse_factor
from .._arrays.members import iterate_after
from .._model.estimator import Stopping
from .objectives import Objective

_LEVERAGED_MOMENTUM = 0.45  # Times the squared leverage, which sets how slow plain steps are. It saves a fifth of them.
_EXPLORING_STEPS = 44
_STILL = 4  # Steps before the uniquenesses move, in which a basis finds the factors that its start favours.
_BASIS_MOMENTUM = 0.75
_MOMENTUM = 0.5  # Of the uniquenesses. With more, an exact fit is not reached in time, and a spare factor is not empty.
_BOLD_RATE = 1.8  # Stable with that momentum, since one minus the leverage bounds a row of the expected Hessian.
_LONGEST = 0.6  # The share of a uniqueness by which a lone run's step may change it.
_FIRST_BOUND, _CONTRACTION = 2.0, 0.58  # A lone run is given up once a move exceeds a bound that shrinks like this.


class Position(NamedTuple):
    uniquenesses: Array  # (..., p).
    basis: Array  # (..., m, p).


class Run(NamedTuple):
    """Each vector is a row, (..., 1, p)."""

    uniquenesses: Array
    loadings: Array  # (..., m, p): the best for those uniquenesses, as far as the subspace is known.
    dual: Array  # For which dual loadings' = I. The diagonal of loadings' dual holds the variables' leverages.
    following: Array  # The next uniquenesses.
    n_steps: Array

    def move(self) -> Array:
        """The size of the next step in each uniqueness, as a share of it."""
        return namespace(self.following).abs(self.following / self.uniquenesses - 1)[..., 0, :]


def _whitener(weighted: Array, product: Array) -> Array:
    """From Y W and P = Y W (R − Ψ), the C for which C P W Y' C' = I. It is NaN if a factor has no variance.

    The next loadings are C P, and their dual is C Y W.
    """
    return small_inverse_factor(small_product(product, weighted.mT))


def converge(objective: Objective, matrix: Array, start: Position, n_opening: int, stop: Stopping) -> Run:
    """One run, with no floor, for as long as it gains quickly. The opening steps only find a subspace, of R."""

    def advance(run: Run, given: tuple[Array, Array], under_way: Any) -> Run:
        (matrix, variances), uniquenesses = given, run.following
        weighted = objective.weighted(run.loadings, uniquenesses)
        product = small_product(weighted, matrix)
        if under_way is False:
            loadings = small_product(_whitener(weighted, product), product)
            return Run(uniquenesses, loadings, run.dual, uniquenesses, run.n_steps + 1)
        product = product - only_if(under_way, objective.weighted_uniquenesses(run.loadings, uniquenesses))
        whitener = _whitener(weighted, product)
        loadings, dual = small_product(whitener, product), small_product(whitener, weighted)
        leverage = column_products(loadings, dual)
        unfitted = variances - column_products(loadings, loadings) - uniquenesses
        momentum = _LEVERAGED_MOMENTUM * (uniquenesses - run.uniquenesses) * leverage * leverage
        unexplained = 1 - leverage
        move = (unfitted / (unexplained * unexplained) + momentum) / uniquenesses
        following = uniquenesses + uniquenesses * only_if(under_way, clipped(move, _LONGEST))
        return Run(uniquenesses, loadings, dual, following, run.n_steps + 1)

    def finished(run: Run) -> Array:
        move = run.move()
        is_gaining = greatest(move) < _FIRST_BOUND * _CONTRACTION**run.n_steps
        return every(move <= stop.tol) | ~is_gaining | (run.n_steps >= stop.max_iter)

    uniquenesses = start.uniquenesses[..., None, :]
    first = Run(uniquenesses, start.basis, start.basis, uniquenesses, full(matrix.shape[:-2], 0.0, matrix))
    return iterate_after(n_opening, advance, finished, first, (matrix, objective.unit(diagonal(matrix))[..., None, :]))


class _Exploration(NamedTuple):
    position: Position
    previous_basis: Array
    following: Array  # The next uniquenesses.
    n_steps: Array


def explore(objective: Objective, matrix: Array, starts: Position, floor: Array) -> Position:
    """Where ``starts``, along a further axis, have come to after a fixed number of steps with momentum.

    A start may pass through places where a factor has no variance, so the objective's margin is added to every
    eigenvalue. The bases that are returned are loadings with that much more variance.
    """
    xp, variances, floor = namespace(matrix), objective.unit(diagonal(matrix))[..., None, :], floor[..., None, :]

    def advance(state: _Exploration) -> _Exploration:
        (earlier, basis), uniquenesses = state.position, state.following
        row = uniquenesses[..., None, :]
        # A start need not be on the scale of the bases that follow it, so its first step is no guide to the next.
        ahead = basis + _BASIS_MOMENTUM * as_float(state.n_steps > 1, basis) * (basis - state.previous_basis)
        weighted = objective.weighted(ahead, row)
        all_rows = xp.reshape(weighted, (*ahead.shape[:-3], -1, ahead.shape[-1]))  # They share one product with R.
        product = objective.with_margin(xp.reshape(all_rows @ matrix, ahead.shape), ahead, row)
        whitener = _whitener(weighted, product)
        loadings, dual = small_product(whitener, product), small_product(whitener, weighted)

        communalities = column_products(loadings, loadings - dual * objective.unweighted_margin(row))[..., 0, :]
        unexplained = at_least(1 - column_products(loadings, dual)[..., 0, :], 1e-4)
        downhill = (variances - communalities) / uniquenesses - 1
        move = clipped(_MOMENTUM * xp.log(uniquenesses / earlier) + _BOLD_RATE * downhill / unexplained, 1.0)
        following = xp.maximum(uniquenesses * xp.exp(only_if(state.n_steps >= _STILL, move)), floor)
        return _Exploration(Position(uniquenesses, loadings), basis, following, state.n_steps + 1)

    first = _Exploration(starts, starts.basis, starts.uniquenesses, full((), 0, floor))
    return repeat(_EXPLORING_STEPS, advance, first).position
