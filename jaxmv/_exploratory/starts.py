"""Where an extraction starts from, and when it starts again."""

from functools import partial
from typing import Any

from .._arrays.arrays import Array, at_least, epsilon, eye, namespace
from .._arrays.control import best_of_starts, for_members, perhaps, select, when
from .._arrays.linalg import inverse_factor
from .._moments.operators import Dense, Operator
from .._solvers.bounded import Minimum, improves
from .objectives import Likelihood
from .profiled import Given, Plan, solve_profiled
from .shortcut import shortcut
from .survey import SURVEYED_UP_TO, is_lopsided, survey

_SHORTCUT_SIZES = range(33, 400)  # Variables. Below, Newton's steps are as cheap; above, the products dominate.


def _first_guess(plan: Plan, operator: Operator, bounded: bool) -> Array:
    """Uniquenesses, as shares of the variances, to iterate from."""
    variances = operator.diagonal
    xp, p = namespace(variances), variances.shape[-1]
    if not isinstance(operator, Dense):
        return xp.ones_like(variances) * (1.0 if plan.objective is Likelihood else 0.5)
    if not plan.dense:  # The best single predictor stands in for all of them, and still finds near duplicates.
        squares = operator.matrix * operator.matrix / variances[..., None, :]
        return at_least(1 - xp.max(xp.where(eye(p, squares) > 0, 0.0, squares), axis=-1) / variances, 1e-4)
    ridge = epsilon(variances) ** 0.7
    factor = inverse_factor(operator.matrix + eye(p, variances) * (ridge * variances)[..., None])
    shares = 1 / (xp.sum(factor * factor, axis=-2) * variances)
    # A variable that correlates with nothing starts at its answer, or it would be given a factor of its own.
    shares = xp.where(shares < 1, shares * (1 - plan.m / (2 * p) * bounded), 1.0 + 0 * shares)
    return xp.where(shares > 16 * p * ridge, shares, 0.5)


def _starting_point(plan: Plan, bounded: bool, searched: bool, given: Given, tol: Any) -> Given:
    """From the caller's start or a first guess: the shortcut's answer where it has one, and else the survey's."""
    xp, operator, loadings = namespace(given.x), given.operator, given.loadings
    objective, m, p = plan.objective, plan.m, given.x.shape[-1]
    surveyed = searched and p <= SURVEYED_UP_TO

    def guess() -> Array:
        return objective.variables(_first_guess(plan, operator, bounded) * operator.diagonal)

    x = guess() if loadings is None else when(~xp.all(xp.isfinite(given.x), axis=-1), guess, given.x)
    floored = xp.maximum(x, given.lower)
    if not isinstance(operator, Dense):
        return given._replace(x=floored)

    def explore(part: tuple[Array, ...]) -> tuple[Array, Array]:
        matrix, x, lower, least = part
        # A guess under the floor means that the floor will drop, and optima are to be compared as they then stand.
        lower = xp.maximum(xp.minimum(x, lower), least)
        return survey(objective, m, matrix, xp.maximum(x, lower), lower)

    problem = (operator.matrix, x, given.lower, given.least)
    if p not in _SHORTCUT_SIZES:
        x, loadings = explore(problem) if surveyed else (floored, loadings)
        return given._replace(x=x, loadings=loadings)
    found, useful = shortcut(objective, m, operator.matrix, floored, given.lower, loadings, tol)
    useful = useful & ~is_lopsided(objective, x, given.variances) if searched else useful
    if surveyed:
        x, loadings = for_members(~useful, explore, problem, found)
    else:
        x, loadings = select(useful, found, (floored, xp.zeros_like(found[1]) if loadings is None else loadings))
    return given._replace(x=x, loadings=loadings)


def _from_start(plan: Plan, limits: tuple[Any, Any], given: Given, numbers: Array) -> Minimum:
    """Start 0 is as given. That favours near duplicates, and start 1 favours no variable."""
    xp, later = namespace(numbers), (numbers > 0)[:, None]
    if perhaps(later):
        loadings = None if given.loadings is None else xp.where(later[..., None], 0.0, given.loadings)
        given = given._replace(
            x=xp.where(later, plan.objective.variables(given.variances / 2), given.x), loadings=loadings
        )
    return solve_profiled(plan, given, limits)


def _misled(plan: Plan, given: Given, found: Minimum) -> Array:
    """Whether the start favoured near duplicates, or a factor is spent on one or two variables.

    Two that share a factor have a leverage of about a half.
    """
    xp, leading = namespace(found.x), found.warm.vectors[:, -plan.m :, :]
    squares = xp.where(found.warm.values[:, -plan.m :, None] > 0.1, leading * leading, 0.0)  # No empty factor counts.
    rests_on_few = xp.max(xp.sum(squares, axis=-2), axis=-1) > 0.35
    return rests_on_few | is_lopsided(plan.objective, given.x, given.variances)


def best_minimum(plan: Plan, bounded: bool, searched: bool, given: Given, limits: tuple[Any, Any]) -> Minimum:
    """For a flat batch. Unless it is ``searched``, the minimum is the one that the caller's start leads to."""
    if plan.iterated:
        given = _starting_point(plan, bounded, searched, given, limits[0])
    twice = searched and not plan.dense and isinstance(given.operator, Dense)
    return best_of_starts(partial(_from_start, plan, limits), given, 1 + twice, partial(_misled, plan, given), improves)
