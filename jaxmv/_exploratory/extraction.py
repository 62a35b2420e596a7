"""Unrotated loadings by each method, differentiable in the analysed matrix."""

from functools import partial
from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, at_least, diagonal, epsilon, eye, namespace
from .._arrays.control import over_members
from .._arrays.derivatives import change, implicit, stop_gradient
from .._arrays.linalg import cholesky, inverse, log_det
from .._model.estimator import Limits, Start
from .._moments.operators import Dense, Operator
from .._moments.sample import standardized
from .objectives import LeastSquares, Likelihood, Objective
from .profiled import RUNAWAY, Given, Plan, is_dense, resolved
from .sensitivity import Conditions, newton_step
from .starts import best_minimum
from .survey import n_starts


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


def _solve(method: Method, plan: Plan, searched: bool, given: Given, limits: tuple[Any, Any]) -> tuple[Array, ...]:
    found = best_minimum(plan, method.bounded, searched, given, limits)
    xp, leading = namespace(found.x), found.warm
    values, vectors = (xp.flip(a[:, -plan.m :, ...], axis=1) for a in (leading.values, leading.vectors))
    factors = vectors * xp.sqrt(xp.where(values > leading.noise[:, None], values, 0.0))[..., None]
    converged = found.converged & resolved(plan, found, factors, given.variances, limits[0])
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
