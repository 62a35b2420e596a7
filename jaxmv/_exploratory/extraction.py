"""Unrotated loadings by each method, differentiable in the analysed matrix."""

from functools import partial
from typing import NamedTuple

from .._arrays.arrays import Array, as_float, at_least, diagonal, epsilon, eye, full, namespace
from .._arrays.derivatives import as_value_of, implicit, stop_gradient
from .._arrays.linalg import cholesky, inverse
from .._arrays.members import over_members
from .._model.discrepancies import Discrepancy, least_squares, maximum_likelihood
from .._model.estimator import Limits, Start
from .._moments.operators import Dense, Operator
from .._moments.sample import standardized
from .objectives import LeastSquares, Likelihood, Objective, optimal_deviance
from .profiled import RUNAWAY, Found, Inputs, Plan, is_dense
from .search import search
from .sensitivity import Conditions, newton_step
from .starts import all_predictors, best_single_predictor, n_starts


def default_tolerance(p: int) -> float:
    """In float64. With many variables, each further digit costs products with the matrix."""
    return 1e-10 if p <= 60 else 1e-7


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


def _floors(method: Method, variances: Array, limits: Limits, start: Start | None) -> tuple[Array, Array]:
    """The floor on each uniqueness, and the least to which it may drop."""
    if not method.bounded:
        floor = -RUNAWAY * variances
        if limits.varies is not None:
            floor = namespace(floor).where(limits.varies, floor, variances)
        return floor, floor
    floor, least = (share * method.objective.unit(variances) for share in limits.bounds(variances))
    return floor if start is None else start.floors(floor, least), least


def _first_position(plan: Plan, operator: Operator, floor: Array, start: Start | None) -> tuple[Array, Array | None]:
    """Uniquenesses, and any loadings, as rows, to iterate from. The cheap iteration makes a guess of its own."""
    xp = namespace(floor)
    plain = operator.diagonal * (1.0 if plan.objective is Likelihood else 0.5)
    if start is not None:  # Such as a failed fit in a scan, a start can hold NaN.
        uniquenesses = xp.where(xp.isfinite(start.uniquenesses), start.uniquenesses, plain)
        return xp.maximum(uniquenesses, floor), xp.where(xp.isfinite(start.loadings), start.loadings, 0.0).mT
    if not plan.bounded and isinstance(operator, Dense):
        matrix = operator.matrix
        return all_predictors(matrix) if plan.dense else best_single_predictor(plan.objective, matrix, floor), None
    return plain, None


def _fixed_uniquenesses(operator: Operator, name: str, varies: Array | None) -> Array:
    """Of a method that does not iterate."""
    fixed = operator.diagonal * (0 if name == "principal_component" else unexplained_variances(operator))
    return fixed if varies is None else namespace(fixed).where(varies, fixed, stop_gradient(operator.diagonal))


def _without_floor(operator: Operator, loadings: Array, found: Found) -> Extracted:
    """Each uniqueness is what the loadings leave, and a Heywood case if that is not positive."""
    xp, variances = namespace(loadings), stop_gradient(operator.diagonal)
    uniquenesses = operator.diagonal - xp.sum(loadings * loadings, axis=-2)
    rounding = 16 * epsilon(variances) * at_least(xp.sum(found.loadings[..., :1, :] ** 2, axis=-1), 1.0)
    heywood = stop_gradient(uniquenesses) <= xp.minimum(4 * rounding, 1e-3 * variances)
    return Extracted(loadings.mT, uniquenesses, heywood, found.converged, found.n_iter, None)


def extract(operator: Operator, name: str, m: int, limits: Limits, start: Start | None) -> Extracted:
    """The analysed matrix is finite, with a mean variance of one; for ML it is a correlation matrix."""
    if not m:
        return _independent(operator.diagonal)
    method, frozen, limits = METHODS[name], stop_gradient(operator), stop_gradient(limits)
    variances, p = frozen.diagonal, frozen.diagonal.shape[-1]
    trusted = start is not None and start.trusted
    plan = Plan(method.objective, m, is_dense(frozen, m), method.iterated, method.bounded, trusted)

    floor, least = _floors(method, variances, limits, start)
    if method.iterated:
        inputs = Inputs(frozen, *_first_position(plan, frozen, floor, start), floor, least)
    else:
        fixed = _fixed_uniquenesses(operator, name, limits.varies)
        inputs = Inputs(frozen, stop_gradient(fixed), None, floor, least)
    stopping = limits.stopping(variances, default_tolerance(p))
    size = max(4 * m * p * p if plan.dense else 64 * m * p, 4 * n_starts(p) * m * p)
    found = over_members(partial(search, plan), variances.shape[:-1], inputs, stopping, size)

    if not method.iterated:
        conditions = Conditions(operator, found.on_floor, fixed)
    elif plan.objective is Likelihood:
        conditions = Conditions(operator, ~found.on_floor, found.uniquenesses)
    else:  # A floor is a share of the variance, which for least squares can change.
        conditions = Conditions(operator, ~found.on_floor, found.uniquenesses / variances * operator.diagonal)
    loadings, uniquenesses = implicit((found.loadings, found.uniquenesses), conditions, partial(newton_step, plan))
    if not method.bounded:
        return _without_floor(operator, loadings, found)

    deviance = None
    if found.deviance is not None and loadings.dtype == variances.dtype:  # Complex steps need no likelihood.
        # The optimiser's own value has less cancellation in float32 than the formula that gives its derivative.
        deviance = as_value_of(optimal_deviance, found.deviance, (loadings, uniquenesses))
    return Extracted(loadings.mT, uniquenesses, found.on_floor, found.converged, found.n_iter, deviance)
