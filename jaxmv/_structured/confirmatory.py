"""The confirmatory estimator: maximum likelihood over a pattern of free parameters."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, constant, diagonal, epsilon, eye, largest, namespace, outer, take
from .._arrays.control import repeat
from .._arrays.derivatives import Step, implicit, stop_gradient
from .._arrays.linalg import inverse
from .._arrays.members import over_members
from .._arrays.records import record, static, updated
from .._arrays.workspace import Workspace
from .._exploratory.objectives import Likelihood
from .._model.algebra import implied_deviations, low_rank
from .._model.estimator import Estimator, Limits, Pattern, Sample, Solution, Stopping, Warm
from .._model.model import FactorModel, bare_model
from .._model.woodbury import Pairs
from .._rotation.arrangement import signs
from .._solvers.bounds import Bounds, judge
from .._solvers.directions import capped, newton, pseudo_inverse, restricted
from .._solvers.minimize import Minimum, Point, Problem, minimize_from_starts
from .parameters import Derivatives, columns_of, directions, entries, pack, unpack

_N_STARTS = 5
_SCORING_ABOVE = 0.1  # While the gradient is this large, the expected Hessian is the safer guide.


def rescaled(model: FactorModel, factors: Array, flips: Array | None = None) -> FactorModel:
    """The model of variables times ``factors``, with its factors' signs times ``flips``."""
    changes = {"loadings": model.loadings * factors[..., None], "uniquenesses": model.uniquenesses * factors * factors}
    if model.residual_covariances is not None:
        first, second = np.array(model.residual_pairs).T
        changes["residual_covariances"] = model.residual_covariances * entries(outer(factors, factors), first, second)
    if flips is not None:
        changes["loadings"] = changes["loadings"] * flips[..., None, :] + 0.0  # No negative zeros.
        changes["factor_correlation"] = model.factor_correlation * outer(flips, flips) + 0.0
    return updated(model, **changes)


def _first_guess(pattern: Pattern, correlation: Array) -> Array:
    """Each factor from a few power steps on its own indicators, begun at the one that correlates most with them."""
    xp, (p, m) = namespace(correlation), pattern.shape
    free = constant(np.array(pattern.loadings, dtype=float), correlation)
    strength = free * ((correlation * correlation) @ free + constant(np.linspace(1e-4, 0, p)[:, None], free))
    vectors = as_float(strength == xp.max(strength, axis=-2, keepdims=True), free)

    def power_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        pushed = free * (correlation @ state[0])
        sizes = xp.sqrt(xp.sum(pushed * pushed, axis=-2, keepdims=True))
        return pushed / sizes, sizes

    vectors, sizes = repeat(4, power_step, (vectors, vectors[..., :1, :]))
    loadings = 0.85 * vectors * xp.sqrt(sizes / (xp.sum(free, axis=-1, keepdims=True) + 1e-9))
    between = vectors.mT @ correlation @ vectors
    between = between / xp.sqrt(outer(diagonal(between), diagonal(between)))
    share = 0.8 * pattern.oblique
    model = bare_model(loadings, None, factor_correlation=share * between + (1 - share) * eye(m, free))
    uniquenesses = xp.abs(1 - xp.sum(loadings @ model.factor_correlation * loadings, axis=-1)) + 0.02
    theta = pack(pattern._replace(pairs=()), updated(model, uniquenesses=uniquenesses))
    return xp.concat([theta, *[0 * theta[..., :1]] * len(pattern.pairs)], axis=-1)


@cache
def _start_table(pattern: Pattern) -> np.ndarray:
    """Multipliers of the first guess: other sizes of loadings, a few other signs, and weaker correlations."""
    random, count = np.random.default_rng(0), int(np.sum(pattern.loadings))
    table = np.ones((_N_STARTS, len(directions(pattern).a)))
    table[1:, :count] = random.uniform(0.3, 1.1, (_N_STARTS - 1, count)) * random.choice(
        [-1, 1, 1, 1, 1], (_N_STARTS - 1, count)
    )
    table[1:, count : pattern.first_uniqueness] = random.uniform(0, 1, (_N_STARTS - 1, 1))
    return table


class _Inputs(NamedTuple):
    correlation: Array
    guess: Array
    lower: Array
    least: Array  # How far each bound may drop.


class _Slope(NamedTuple):
    likelihood: Derivatives
    gradient: Array
    unit: Array  # The change in each parameter that changes Σ by about one.
    free: Array


def _search(pattern: Pattern, n_starts: int, inputs: _Inputs, stopping: Stopping) -> Minimum:
    xp, which, p = namespace(inputs.guess), directions(pattern), pattern.shape[0]

    def evaluate(inputs: _Inputs, theta: Array, bounds: Bounds, memory: None) -> Point:
        local = Derivatives.at(unpack(pattern, theta), inputs.correlation)
        gradient, sizes = local.gradient(which), diagonal(local.precision)
        # A step counts by its effect on Σ, and so does the gradient: small uniquenesses are then as easy as large.
        first, second = (take(sizes, index, -1) for index in (which.a, which.b))
        unit = 1 / xp.sqrt(first * second + 0.1)
        noise = 8 * epsilon(theta) * (xp.sum(sizes[..., :p], axis=-1) + xp.abs(local.deviance))

        def relax(held: Array) -> Array:
            lower = bounds.lower
            steep = held & Likelihood.steep(gradient * lower, lower / unit, lower)
            return xp.where(steep, xp.minimum(xp.maximum(lower / 10, inputs.least), lower), lower)

        verdict = judge(theta, gradient, stopping.tol / 4 / unit, 2 * noise[..., None] / unit, bounds, relax)
        slope = _Slope(local, gradient, unit, verdict.free)
        return Point(local.deviance, noise, verdict.stationary, verdict.bounds, slope)

    def direction(inputs: _Inputs, theta: Array, point: Point, memory: None, length: Array) -> tuple[Array, None]:
        local, gradient, unit, free = point.derivatives
        near = largest(xp.where(free, gradient * unit, 0.0)) < _SCORING_ABOVE
        curvature = local.hessian(which, as_float(near, theta)[..., None, None]) * outer(unit, unit)
        return capped(newton(curvature, gradient * unit, free) * unit, 0.5), None

    def suspect(found: Minimum) -> Array:
        return ~found.converged | xp.any(found.state.reached, axis=-1)

    problem = Problem(evaluate, direction, lambda theta, step, bounds: bounds.move(theta, step))
    starts = inputs.guess[..., None, :] * constant(_start_table(pattern)[:n_starts], inputs.guess)
    return minimize_from_starts(problem, inputs, starts, Bounds.at(inputs.lower), stopping.max_iter, suspect)


def _newton_step(pattern: Pattern, start: Array, frozen: tuple[Array, Array]) -> Step:
    xp, which, (correlation, free) = namespace(start), directions(pattern), frozen
    curvature = restricted(Derivatives.at(unpack(pattern, start), correlation).hessian(which), free)
    unit = 1 / xp.sqrt(xp.abs(diagonal(curvature)) + epsilon(start))
    solver = pseudo_inverse(curvature * outer(unit, unit)) * outer(unit, unit)

    def step(theta: Array, live: tuple[Array, Array]) -> Array:
        model = unpack(pattern, xp.where(free, theta, start))
        columns = columns_of(model)
        weighted = inverse(low_rank(model).dense()) @ columns
        misfit = weighted.mT @ (columns - live[0] @ weighted)
        gradient = xp.where(free, 2 * constant(which.c, start) * entries(misfit, which.a, which.b), 0.0)
        return xp.where(free, theta - (gradient[..., None, :] @ solver)[..., 0, :], start)

    return step


@record
class Confirmatory(Estimator):
    title = "Confirmatory factor analysis"
    method = "ml"

    limits: Limits
    pattern: Pattern = static()
    standardize: bool = static()

    @property
    def m(self) -> int:  # type: ignore[override]
        return self.pattern.shape[1]

    @property
    def oblique(self) -> bool:
        return self.pattern.oblique

    @property
    def pairs(self) -> Pairs:
        return self.pattern.pairs

    def n_parameters(self, p: int) -> int:
        return len(directions(self.pattern).a)

    def describe(self) -> str:
        return f"maximum likelihood, {'correlated' if self.pattern.oblique else 'orthogonal'} factors"

    def prepared(self, p: int, work: Workspace) -> "Confirmatory":
        if p != self.pattern.shape[0]:
            raise ValueError(f"`pattern` is for {self.pattern.shape[0]} variables, but `data` has {p}.")
        return updated(self, limits=work.take(self.limits))

    def solve(self, sample: Sample, warm: Warm | None) -> Solution:
        _, operator, deviations, is_valid = sample
        correlation, pattern = operator.matrix, self.pattern  # type: ignore[union-attr]
        frozen, limits = stop_gradient((correlation, self.limits))
        xp, first, p = namespace(frozen), pattern.first_uniqueness, pattern.shape[0]
        ones = xp.ones_like(frozen[..., 0])
        floor, least = (share * ones for share in limits.bounds(frozen))
        if warm is None:
            guess = _first_guess(pattern, frozen)
        else:
            earlier = stop_gradient(warm.model)
            guess = pack(pattern, rescaled(earlier, 1 / implied_deviations(earlier))) * ones[..., :1]
            floor = warm.start(ones).floors(floor, least)
        unbounded = xp.full_like(guess, -xp.inf)
        lower, least = (
            xp.concat([unbounded[..., :first], a, unbounded[..., first + p :]], axis=-1) for a in (floor, least)
        )
        search = partial(_search, pattern, _N_STARTS if warm is None else 1)
        size = 16 * guess.shape[-1] ** 2
        found = over_members(
            search, ones.shape[:-1], _Inputs(frozen, guess, lower, least), limits.stopping(frozen), size
        )

        model = unpack(pattern, implicit(found.x, (correlation, ~found.state.reached), partial(_newton_step, pattern)))
        implied = implied_deviations(model)
        model = rescaled(model, 1 / implied if self.standardize else deviations, signs(model.loadings))
        scale = deviations * implied if self.standardize else xp.ones_like(deviations)
        heywood = found.state.reached[..., first : first + p]
        return Solution(
            updated(model, mean=sample.mean, scale=scale), heywood, found.converged & is_valid, found.n_iter, is_valid
        )
