"""Unrotated loadings by each method, differentiable in the analysed matrix."""

from functools import partial
from typing import NamedTuple

from .._arrays.arrays import Array, as_float, at_least, diagonal, epsilon, eye, full, namespace
from .._arrays.derivatives import as_value_of, implicit, stop_gradient
from .._arrays.linalg import cholesky, inverse, log_det
from .._arrays.members import over_members
from .._model.discrepancies import Discrepancy, least_squares, maximum_likelihood
from .._model.estimator import Limits, Start
from .._moments.operators import Dense, Operator
from .._moments.sample import standardized
from .objectives import LeastSquares, Likelihood, Objective
from .profiled import RUNAWAY, Inputs, Plan, is_dense
from .search import search
from .sensitivity import Conditions, newton_step
from .starts import all_predictors, best_single_predictor, n_starts

_PRECISE_UP_TO = 60  # Variables. With more, each further digit costs products with the matrix.


class Method(NamedTuple):
    title: str
    discrepancy: Discrepancy
    objective: Objective  # Closed forms: of that discrepancy, or else of one whose minimum is a start for it.
    iterated: bool
    bounded: bool

    @property
    def has_closed_forms(self) -> bool:
        return self.discrepancy is self.objective.discrepancy


METHODS = {
    "ml": Method("maximum likelihood", maximum_likelihood, Likelihood, True, True),
    "minres": Method("minimum residuals", least_squares, LeastSquares, True, True),
    "principal_factor": Method("iterated principal factors", least_squares, LeastSquares, True, False),
    "principal_factor_once": Method("principal factors, one step", least_squares, LeastSquares, False, False),
    "principal_component": Method("principal components", least_squares, LeastSquares, False, False),
}
# These fit the rows' statistics, from the minres solution.
METHODS["dwls"] = METHODS["minres"]._replace(title="diagonally weighted least squares")
METHODS["uls"] = METHODS["minres"]._replace(title="unweighted least squares")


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


def _optimal_deviance(estimates: tuple[Array, Array]) -> Array:
    """At the optimum, log det Σ + tr(Σ⁻¹ R) is a function of the estimates alone."""
    rows, uniquenesses = estimates
    xp, gram = namespace(rows), rows / uniquenesses[..., None, :] @ rows.mT
    own = xp.sum(xp.log(uniquenesses) + 1 / uniquenesses, axis=-1)
    return own + log_det(gram + eye(gram.shape[-1], gram)) - xp.sum(diagonal(gram), axis=-1)


def _independent(variances: Array) -> Extracted:
    """With no factors, each variable has its own variance."""
    xp, frozen = namespace(variances), stop_gradient(variances)
    batch = tuple(frozen.shape[:-1])
    deviance = xp.sum(xp.log(variances) + 1, axis=-1)
    flags = full(frozen.shape, False, frozen), full(batch, True, frozen), full(batch, 0, frozen)
    return Extracted(variances[..., None][..., :0], variances, *flags, deviance)


def known_maximum(operator: Operator, loadings: Array, uniquenesses: Array, on_floor: Array) -> Extracted:
    """The ML solution that was found earlier, with its derivative and no new search."""
    m, batch = loadings.shape[-1], uniquenesses.shape[:-1]
    plan = Plan(Likelihood, m, is_dense(operator, m), True, True, True)
    conditions = Conditions(operator, ~on_floor, uniquenesses)
    rows, uniquenesses = implicit((loadings.mT, uniquenesses), conditions, partial(newton_step, plan))
    return Extracted(rows.mT, uniquenesses, on_floor, full(batch, True, rows), full(batch, 0, rows), None)


def extract(operator: Operator, name: str, m: int, limits: Limits, start: Start | None) -> Extracted:
    """The analysed matrix is finite, with a mean variance of one; for ML it is a correlation matrix."""
    if not m:
        return _independent(operator.diagonal)
    method, frozen, limits = METHODS[name], stop_gradient(operator), stop_gradient(limits)
    objective, variances = method.objective, frozen.diagonal
    xp, p = namespace(variances), variances.shape[-1]
    trusted, varies = start is not None and start.trusted, limits.varies
    plan = Plan(objective, m, is_dense(frozen, m), method.iterated, method.bounded, trusted)

    floor, least = (share * variances for share in limits.bounds(variances))
    if start is not None:
        floor = start.floors(floor, least)
    if not method.bounded:
        floor = least = -RUNAWAY * variances if varies is None else xp.where(varies, -RUNAWAY * variances, variances)
    guess, loadings = variances * (1.0 if objective is Likelihood else 0.5), None
    if not method.iterated:
        fixed = operator.diagonal * (0 if name == "principal_component" else unexplained_variances(operator))
        fixed = fixed if varies is None else xp.where(varies, fixed, variances)
        guess = stop_gradient(fixed)
    elif start is not None:  # Such as a failed fit in a scan, a start can hold NaN.
        guess = xp.maximum(xp.where(xp.isfinite(start.uniquenesses), start.uniquenesses, guess), floor)
        loadings = xp.where(xp.isfinite(start.loadings), start.loadings, 0.0).mT
    elif not method.bounded and isinstance(frozen, Dense):
        guess = all_predictors(frozen.matrix) if plan.dense else best_single_predictor(frozen.matrix)

    stopping = limits.stopping(variances, 1e-10 if p <= _PRECISE_UP_TO else 1e-7)
    size = max(4 * m * p * p if plan.dense else 64 * m * p, 4 * n_starts(p) * m * p)
    inputs = Inputs(frozen, guess, loadings, floor, least)
    found = over_members(partial(search, plan), variances.shape[:-1], inputs, stopping, size)

    if not method.iterated:
        conditions = Conditions(operator, found.on_floor, fixed)
    else:  # A floor is a share of the variance, which for least squares can change.
        held = found.uniquenesses if objective is Likelihood else found.uniquenesses / variances * operator.diagonal
        conditions = Conditions(operator, ~found.on_floor, held)
    rows, uniquenesses = implicit((found.loadings, found.uniquenesses), conditions, partial(newton_step, plan))

    heywood, deviance = found.on_floor, None
    if not method.bounded:
        uniquenesses = operator.diagonal - xp.sum(rows * rows, axis=-2)
        rounding = 16 * epsilon(variances) * at_least(xp.sum(found.loadings[..., :1, :] ** 2, axis=-1), 1.0)
        heywood = stop_gradient(uniquenesses) <= xp.minimum(4 * rounding, 1e-3 * variances)
    elif objective is Likelihood and rows.dtype == variances.dtype:  # Complex steps need no likelihood.
        # The search's own value has less cancellation in float32 than the formula that gives its derivative.
        deviance = as_value_of(_optimal_deviance, found.value + p, (rows, uniquenesses))
    return Extracted(rows.mT, uniquenesses, heywood, found.converged, found.n_iter, deviance)
