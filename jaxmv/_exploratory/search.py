"""The search for one extraction, or a flat batch: the cheap iteration first, and more only where it is needed."""

from functools import partial
from typing import NamedTuple

from .._arrays.arrays import Array, divided, full, largest, namespace, once, plus_diagonal, summed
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


def search(plan: Plan, inputs: Inputs, stopping: Stopping) -> Found:
    """The best optimum that is found or, from a ``trusted`` start, the one that it leads to."""
    operator, objective, xp = inputs.operator, plan.objective, namespace(inputs.floor)
    batch, p = tuple(inputs.floor.shape[:-1]), inputs.floor.shape[-1]
    if not (plan.bounded and isinstance(operator, Dense) and p <= ALTERNATES_UP_TO):
        return solve_profiled(plan, inputs, stopping, full(batch, 0, inputs.floor))

    matrix, basis, n_opening = operator.matrix, inputs.loadings, 0
    guess = best_single_predictor(matrix) if basis is None else inputs.uniquenesses
    guess = xp.maximum(guess, inputs.floor)
    if basis is None:
        basis, n_opening = spread(generic_basis(plan.m, p, matrix), (), batch), _POWER_STEPS
    stop = Stopping(stopping.tol / 2, _STEPS_PER_ITERATION * stopping.max_iter / 2)
    run = converge(objective, matrix, guess, basis, inputs.floor, n_opening, stop)
    n_iter = xp.astype(xp.ceil(run.n_steps / _STEPS_PER_ITERATION), xp.int32)

    loadings, uniquenesses, last_move = run.loadings, run.uniquenesses[..., 0, :], largest(run.move, (-2, -1))
    residuals = plus_diagonal(matrix - loadings.mT @ loadings, -uniquenesses)
    clear = stands_clear(loadings, uniquenesses, run.leverage[..., 0, :], residuals)
    if not plan.trusted:
        clear = once(clear & ~has_near_duplicates(guess, operator.diagonal))

    weighted = objective.weighted(loadings, run.uniquenesses)
    strengths = summed(weighted * loadings)[..., None]
    move_of_loadings = largest(divided(weighted @ residuals, strengths), (-2, -1))
    solved = clear & (last_move <= stopping.tol) & (move_of_loadings <= 4 * stopping.tol)

    deviance = optimal_deviance((loadings, uniquenesses)) if objective is Likelihood else None
    found = Found(loadings, uniquenesses, deviance, full(uniquenesses.shape, False, matrix), solved, n_iter)

    reached = Position(uniquenesses, loadings)
    if plan.trusted:
        start = select(last_move < _NEAR, reached, Position(inputs.uniquenesses, inputs.loadings))
    else:  # Not within `_finish`, whose members JAX would gather again, into pieces too narrow to fill a GPU.
        data = matrix, reached, inputs.floor, inputs.least
        start = for_members(~clear, lambda data: survey(objective, *data), data, reached)
    return for_members(~solved, partial(_finish, plan, stopping), _Unfinished(inputs, start, n_iter), found)
