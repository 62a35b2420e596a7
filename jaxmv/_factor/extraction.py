"""Unrotated loadings by each method, differentiable in the analysed matrix."""

from functools import partial
from typing import Any, NamedTuple

from .._backend.arrays import Array, as_float, at_least, diagonal, epsilon, eye, namespace
from .._backend.control import best_of_starts, for_members, over_members, perhaps, select, when
from .._backend.derivatives import change, implicit, stop_gradient
from .._backend.linalg import cholesky, inverse, inverse_factor, log_det
from .._moments.operators import Dense, Operator
from .._moments.sample import standardized
from .._numerics.bounded import Minimum, improves
from .objectives import LeastSquares, Likelihood, Objective
from .profiled import RUNAWAY, Given, Plan, is_dense, resolved, rests_on_few, solve_profiled
from .sensitivity import Conditions, newton_step
from .shortcut import shortcut
from .survey import SURVEYED_UP_TO, n_starts, survey

FLOOR = 0.005
_NEAR_DUPLICATE = 0.05  # A uniqueness, as a share.
_SHORTCUT_SIZES = range(33, 400)  # Variables. Below, Newton's steps are as cheap; above, the products dominate.


class Method(NamedTuple):
    title: str
    objective: Objective
    iterated: bool
    bounded: bool


METHODS = {
    "ml": Method("maximum likelihood", Likelihood, True, True),
    "minres": Method("minimum residuals", LeastSquares, True, True),
    "principal_factor": Method("iterated principal factors", LeastSquares, True, False),
    "principal_factor_once": Method("principal factors, one step", LeastSquares, False, False),
    "principal_component": Method("principal components", LeastSquares, False, False),
}


class Limits(NamedTuple):
    """Numeric options, which a compiled kernel takes as values. Zero stands for the default."""

    floor: Any = 0.0
    tol: Any = 0.0
    max_iter: Any = 1000

    def bounds(self, like: Array) -> tuple[Any, Any]:
        """The floor on a standardised uniqueness, and the least to which it may drop."""
        unset = self.floor == 0
        return self.floor + unset * FLOOR, self.floor + unset * (1e-10 if epsilon(like) < 1e-10 else 1e-4)

    def stopping(self, like: Array, default: float = 1e-10) -> tuple[Any, Any]:
        return self.tol + (self.tol == 0) * max(default, 400 * epsilon(like)), self.max_iter


class Start(NamedTuple):
    """An earlier orthogonal solution, on the analysed scale."""

    loadings: Array
    uniquenesses: Array
    heywood: Array | None = (
        None  # Given when the solution is trusted: no other start is tried, and its floors carry over.
    )

    def floors(self, floor: Array, least: Array) -> Array:
        if self.heywood is None:
            return floor
        xp = namespace(floor)
        own = xp.where(self.heywood, self.uniquenesses, self.uniquenesses / 10)
        return xp.where(own < 0.9 * floor, xp.maximum(own, least), floor)


class Extracted(NamedTuple):
    loadings: Array
    uniquenesses: Array
    heywood: Array
    converged: Array
    n_iter: Array
    deviance: Array | None  # log det Σ + tr(Σ⁻¹ R), where it comes free.


def unexplained_variances(operator: Operator) -> Array:
    """One minus each squared multiple correlation: zero for a variable that the others determine."""
    xp = namespace(operator.diagonal)
    if not isinstance(operator, Dense):
        return xp.zeros_like(operator.diagonal)
    correlation = standardized(operator.matrix)[0]
    frozen, p = stop_gradient(correlation), correlation.shape[-1]
    ridge = 16 * p * epsilon(frozen)
    singular = ~(xp.min(diagonal(cholesky(frozen)), axis=-1) ** 2 > ridge)
    return 1 / diagonal(inverse(correlation + ridge * as_float(singular, frozen)[..., None, None] * eye(p, frozen)))


def _first_guess(method: Method, operator: Operator, m: int, dense: bool) -> Array:
    """Uniquenesses, as shares of the variances, to iterate from."""
    variances = operator.diagonal
    xp, p = namespace(variances), variances.shape[-1]
    if not isinstance(operator, Dense):
        return xp.ones_like(variances) * (1.0 if method.objective is Likelihood else 0.5)
    if not dense:  # The best single predictor stands in for all of them, and still finds near duplicates.
        squares = operator.matrix * operator.matrix / variances[..., None, :]
        return at_least(1 - xp.max(xp.where(eye(p, squares) > 0, 0.0, squares), axis=-1) / variances, 1e-4)
    ridge = epsilon(variances) ** 0.7
    factor = inverse_factor(operator.matrix + eye(p, variances) * (ridge * variances)[..., None])
    shares = 1 / (xp.sum(factor * factor, axis=-2) * variances)
    # A variable that correlates with nothing starts at its answer, or it would be given a factor of its own.
    shares = xp.where(shares < 1, shares * (1 - m / (2 * p) * method.bounded), 1.0 + 0 * shares)
    return xp.where(shares > 16 * p * ridge, shares, 0.5)


def _starting_point(method: Method, plan: Plan, searched: bool, given: Given, tol: Any) -> Given:
    """From the caller's start or a first guess: the shortcut's answer where it has one, and else the survey's."""
    xp, operator, loadings = namespace(given.x), given.operator, given.loadings
    objective, m, p = plan.objective, plan.m, given.x.shape[-1]
    surveyed = searched and p <= SURVEYED_UP_TO

    def guess() -> Array:
        return objective.variables(_first_guess(method, operator, m, plan.dense) * operator.diagonal)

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
    if surveyed:  # Near duplicates hold a factor firmly, whether or not it would be of more use elsewhere.
        doubles = xp.any(objective.uniquenesses(found[0]) < _NEAR_DUPLICATE * given.variances, axis=-1)
        x, loadings = for_members(~useful | doubles, explore, problem, found)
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


def _solve(method: Method, plan: Plan, searched: bool, given: Given, limits: tuple[Any, Any]) -> tuple[Array, ...]:
    if plan.iterated:
        given = _starting_point(method, plan, searched, given, limits[0])
    twice = searched and not plan.dense and isinstance(given.operator, Dense)
    found = best_of_starts(partial(_from_start, plan, limits), given, 1 + twice, partial(rests_on_few, plan), improves)
    xp, leading = namespace(found.x), found.warm
    values, vectors = (xp.flip(a[:, -plan.m :, ...], axis=1) for a in (leading.values, leading.vectors))
    factors = vectors * xp.sqrt(xp.where(values > leading.noise[:, None], values, 0.0))[..., None]
    converged = found.converged & resolved(plan, found, given.variances, limits[0])
    return factors, found.x, found.at_bound, converged, found.n_iter, found.value


def extract(operator: Operator, name: str, m: int, limits: Limits, start: Start | None) -> Extracted:
    """The analysed matrix is finite, with a mean variance of one; for ML it is a correlation matrix."""
    method, frozen = METHODS[name], stop_gradient(operator)
    objective, variances, dense = method.objective, frozen.diagonal, is_dense(frozen, m)
    xp, p = namespace(variances), variances.shape[-1]
    floor, least = (share * variances for share in stop_gradient(limits).bounds(variances))
    loadings, guess = None, variances
    if start is not None:
        loadings, floor = xp.where(xp.isfinite(start.loadings), start.loadings, 0.0).mT, start.floors(floor, least)
        guess = xp.maximum(start.uniquenesses, floor) if method.bounded else start.uniquenesses
    if not method.iterated:
        fixed = operator.diagonal * (0 if name == "principal_component" else unexplained_variances(operator))
        guess = stop_gradient(fixed)
    if method.bounded:
        guess, lower, least = (objective.variables(a) for a in (guess, floor, least))
    else:
        lower = least = -RUNAWAY * variances
    searched = method.bounded and (start is None or start.heywood is None)
    plan = Plan(objective, m, dense, method.iterated)
    k, x, at_bound, converged, n_iter, value = over_members(
        partial(_solve, method, plan, searched),
        variances.shape[:-1],
        Given(frozen, guess, lower, least, loadings, variances, objective.unit(variances), frozen.rounding[..., None]),
        stop_gradient(limits).stopping(variances, 1e-10 if dense else 1e-7),
        max(4 * m * p * p if dense else 64 * m * p, searched * 4 * n_starts(p) * m * p),
    )

    if not method.iterated:
        conditions = Conditions(operator, at_bound, fixed)
    else:
        conditions = Conditions(
            operator, ~at_bound, x if objective is Likelihood else x / variances * operator.diagonal
        )
    k, x = implicit((k, x), conditions, partial(newton_step, plan))
    loadings = (k / objective.scale_and_shift(x)[0][..., None, :]).mT
    if not method.bounded:
        uniquenesses = operator.diagonal - xp.sum(k * k, axis=-2)
        rounding = 16 * epsilon(variances) * at_least(xp.sum(stop_gradient(k)[..., :1, :] ** 2, axis=-1), 1.0)
        heywood = stop_gradient(uniquenesses) <= xp.minimum(4 * rounding, 1e-3 * variances)
        return Extracted(loadings, uniquenesses, heywood, converged, n_iter, None)
    deviance = None
    if objective is Likelihood and stop_gradient(x).dtype == x.dtype:
        gram = k @ k.mT
        deviance = xp.sum(x + xp.exp(-x), axis=-1) + log_det(gram + eye(m, gram)) - xp.sum(diagonal(gram), axis=-1)
        deviance = value + p + change(deviance)  # The optimiser's own value has less cancellation in float32.
    return Extracted(loadings, objective.uniquenesses(x), at_bound, converged, n_iter, deviance)
