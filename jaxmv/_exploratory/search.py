"""The search for one extraction, or a flat batch: the cheap iteration first, and more only where it is needed."""

from functools import partial
from typing import NamedTuple

from .._arrays.arrays import Array, epsilon, every, full, greatest, largest, namespace, plus_diagonal, summed
from .._arrays.control import select
from .._arrays.members import for_members
from .._model.estimator import Stopping, spread
from .._moments.operators import Dense
from .._solvers.subspace import generic_basis
from .alternation import Position, converge
from .objectives import Likelihood, Objective, optimal_deviance
from .profiled import Found, Inputs, Plan, solve_profiled
from .starts import best_single_predictor, has_near_duplicates, stands_clear, survey

ALTERNATES_UP_TO = 1000
"""Variables. With more, a survey would cost many times the fit, and near duplicates are too weak to take a factor."""

_STEPS_PER_ITERATION = 4  # Of the cheap iteration, as they count toward `n_iter` and `max_iter`.
_POWER_STEPS = 5  # With three, a tenth of easy fits had not yet found their weakest factor, and were surveyed.
_NEAR = 0.1  # A last move under this leaves a better start than the one that was given.


class _Attempt(NamedTuple):
    reached: Position
    is_clear: Array  # Whether no other optimum is likely to be lower.
    is_solved: Array  # Whether it meets the conditions for an optimum.
    last_move: Array
    n_steps: Array


def _first_attempt(plan: Plan, inputs: Inputs, matrix: Array, stopping: Stopping) -> _Attempt:
    """One run of the cheap iteration."""
    objective, batch = plan.objective, tuple(matrix.shape[:-2])
    if inputs.loadings is None:
        guess, n_opening = best_single_predictor(objective, matrix, inputs.floor), _POWER_STEPS
        basis = spread(generic_basis(plan.m, matrix.shape[-1], matrix), (), batch)
    else:
        guess, basis, n_opening = inputs.uniquenesses, inputs.loadings, 0
    stop = Stopping(stopping.tol / 2, _STEPS_PER_ITERATION * stopping.max_iter / 2)
    run = converge(objective, matrix, Position(guess, basis), n_opening, stop)

    loadings, uniquenesses = run.loadings, run.uniquenesses[..., 0, :]
    residuals = plus_diagonal(matrix - loadings.mT @ loadings, -uniquenesses)
    is_clear = stands_clear(loadings, uniquenesses, summed(run.loadings * run.dual, -2), residuals)
    if not plan.trusted:
        is_clear = is_clear & ~has_near_duplicates(guess, inputs.operator.diagonal)

    weighted = objective.weighted(loadings, run.uniquenesses)
    move_of_loadings = greatest(largest(residuals.mT @ weighted.mT, -2) / summed(weighted * loadings))
    last_move = greatest(run.move())
    is_stationary = (last_move <= stopping.tol) & (move_of_loadings <= 4 * stopping.tol)
    is_allowed = every(uniquenesses >= inputs.floor * (1 - 8 * epsilon(matrix)))
    return _Attempt(Position(uniquenesses, loadings), is_clear, is_stationary & is_allowed, last_move, run.n_steps)


def _as_iterations(n_steps: Array) -> Array:
    xp = namespace(n_steps)
    return xp.astype(xp.ceil(n_steps / _STEPS_PER_ITERATION), xp.int32)


def _as_found(objective: Objective, attempt: _Attempt) -> Found:
    """For the members that need nothing more."""
    uniquenesses, loadings = attempt.reached
    return Found(
        loadings,
        uniquenesses,
        deviance=optimal_deviance((loadings, uniquenesses)) if objective is Likelihood else None,
        on_floor=full(uniquenesses.shape, False, loadings),
        converged=full(attempt.is_solved.shape, True, loadings),
        n_iter=_as_iterations(attempt.n_steps),
    )


def _finish(plan: Plan, stopping: Stopping, given: tuple[Inputs, Position, Array]) -> Found:
    inputs, start, n_steps = given
    inputs = inputs._replace(uniquenesses=start.uniquenesses, loadings=start.basis)
    return solve_profiled(plan, inputs, stopping, _as_iterations(n_steps))


def _best_start(objective: Objective, inputs: Inputs, matrix: Array, first: _Attempt) -> tuple[Position, Array]:
    """The first attempt if it stands clear, and else the best of a survey. Also, whether it is the first attempt."""

    def surveyed(given: tuple[Array, Position, Array, Array]) -> tuple[Position, Array]:
        return survey(objective, *given), full(given[0].shape[:-2], False, matrix)

    given = matrix, first.reached, inputs.floor, inputs.least
    return for_members(~first.is_clear, surveyed, given, (first.reached, full(matrix.shape[:-2], True, matrix)))


def search(plan: Plan, inputs: Inputs, stopping: Stopping) -> Found:
    """The best optimum that is found or, from a ``trusted`` start, the one that it leads to."""
    operator, floor = inputs.operator, inputs.floor
    if not (plan.bounded and isinstance(operator, Dense) and inputs.uniquenesses.shape[-1] <= ALTERNATES_UP_TO):
        return solve_profiled(plan, inputs, stopping, full(floor.shape[:-1], 0, floor))

    first = _first_attempt(plan, inputs, operator.matrix, stopping)
    if plan.trusted:
        start = select(first.last_move < _NEAR, first.reached, Position(inputs.uniquenesses, inputs.loadings))
        is_clear = first.is_clear
    else:  # Not within `_finish`, whose members JAX would gather again, into pieces too narrow to fill a GPU.
        start, is_clear = _best_start(plan.objective, inputs, operator.matrix, first)
    finish, found = partial(_finish, plan, stopping), _as_found(plan.objective, first)
    return for_members(~(is_clear & first.is_solved), finish, (inputs, start, first.n_steps), found)
