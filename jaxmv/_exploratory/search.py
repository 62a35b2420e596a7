"""The search for one extraction, or a flat batch: the cheap iteration first, and more only where it is needed."""

from functools import partial
from typing import NamedTuple

from .._arrays.arrays import Array, epsilon, every, full, greatest, largest, namespace, once, plus_diagonal, summed
from .._arrays.control import select
from .._arrays.members import for_members
from .._model.estimator import Stopping, spread
from .._moments.operators import Dense
from .._solvers.subspace import generic_basis
from .alternation import Position, converge
from .objectives import Likelihood, optimal_deviance
from .profiled import Found, Inputs, Plan, solve_profiled
from .starts import best_single_predictor, has_near_duplicates, stands_clear, survey

ALTERNATES_UP_TO = 1000
"""Variables. With more, a survey would cost many times the fit, and near duplicates are too weak to take a factor."""

_STEPS_PER_ITERATION = 4  # Of the cheap iteration, as they count toward `n_iter` and `max_iter`.
_POWER_STEPS = 5  # With three, a tenth of easy fits had not yet found their weakest factor, and were surveyed.
_NEAR = 0.1  # A last move under this leaves a better start than the one that was given.


class _Unfinished(NamedTuple):
    inputs: Inputs
    start: Position
    n_iter: Array


def _finish(plan: Plan, stopping: Stopping, part: _Unfinished) -> Found:
    start = part.start
    inputs = part.inputs._replace(uniquenesses=start.uniquenesses, loadings=start.basis)
    return solve_profiled(plan, inputs, stopping, part.n_iter)


class _Attempt(NamedTuple):
    found: Found
    is_clear: Array  # Whether no other optimum is likely to be lower.
    last_move: Array


def _first_attempt(plan: Plan, inputs: Inputs, matrix: Array, stopping: Stopping) -> _Attempt:
    """One run of the cheap iteration. It has converged if it meets the conditions for an optimum, and stands clear."""
    xp, objective, batch = namespace(matrix), plan.objective, tuple(matrix.shape[:-2])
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
        is_clear = once(is_clear & ~has_near_duplicates(guess, inputs.operator.diagonal))

    weighted = objective.weighted(loadings, run.uniquenesses)
    move_of_loadings = greatest(largest(residuals.mT @ weighted.mT, -2) / summed(weighted * loadings))
    last_move = greatest(run.move())
    is_stationary = (last_move <= stopping.tol) & (move_of_loadings <= 4 * stopping.tol)
    is_allowed = every(uniquenesses >= inputs.floor * (1 - 8 * epsilon(matrix)))
    found = Found(
        loadings,
        uniquenesses,
        deviance=optimal_deviance((loadings, uniquenesses)) if objective is Likelihood else None,
        on_floor=full(uniquenesses.shape, False, matrix),
        converged=is_clear & is_stationary & is_allowed,
        n_iter=xp.astype(xp.ceil(run.n_steps / _STEPS_PER_ITERATION), xp.int32),
    )
    return _Attempt(found, is_clear, last_move)


def search(plan: Plan, inputs: Inputs, stopping: Stopping) -> Found:
    """The best optimum that is found or, from a ``trusted`` start, the one that it leads to."""
    operator, floor = inputs.operator, inputs.floor
    if not (plan.bounded and isinstance(operator, Dense) and inputs.uniquenesses.shape[-1] <= ALTERNATES_UP_TO):
        return solve_profiled(plan, inputs, stopping, full(floor.shape[:-1], 0, floor))

    found, is_clear, last_move = _first_attempt(plan, inputs, operator.matrix, stopping)
    reached = Position(found.uniquenesses, found.loadings)
    if plan.trusted:
        start = select(last_move < _NEAR, reached, Position(inputs.uniquenesses, inputs.loadings))
    else:  # Not within `_finish`, whose members JAX would gather again, into pieces too narrow to fill a GPU.
        data = operator.matrix, reached, floor, inputs.least
        start = for_members(~is_clear, lambda data: survey(plan.objective, *data), data, reached)
    unfinished = _Unfinished(inputs, start, found.n_iter)
    return for_members(~found.converged, partial(_finish, plan, stopping), unfinished, found)
