"""The confirmatory estimator: maximum likelihood over a table of parameters, in one group or several."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    constant,
    diagonal,
    epsilon,
    every,
    full,
    largest,
    namespace,
    once,
    outer,
    summed,
    take,
)
from .._arrays.derivatives import Step, implicit, stop_gradient
from .._arrays.linalg import inverse
from .._arrays.members import over_members
from .._arrays.records import record, static, updated
from .._arrays.workspace import Workspace
from .._exploratory.objectives import Likelihood
from .._model.estimator import FLOOR, Estimator, Limits, Parameters, Sample, Solution, Start, Stopping, Warm
from .._model.parameter_table import ParameterTable
from .._model.woodbury import Pairs
from .._moments.deviance import normal_deviance
from .._solvers.bounds import Bounds, judge
from .._solvers.directions import capped, pseudo_inverse, restricted
from .._solvers.minimize import Minimum, Point, Problem, minimize
from .estimates import factor_model, to_divisor_n
from .layout import Layout, layout_of
from .likelihood import Derivatives
from .matrices import Matrices, Tangents, by_pair_of_parameters, entries, values_of, with_zero
from .pooled import newton_step
from .restarts import Attempt, fits_poorly, least_minimum
from .separate import Kind, of_all_groups, of_all_parameters, separate_kinds, warm_at
from .starts import numbered_start, with_nearest_means, with_usual_signs
from .units import Units

_SCORING_ABOVE = 0.1  # While the gradient is this large, the expected Hessian is the safer guide.
# A singular sample can leave the likelihood no maximum but one that rounding makes. A variable's precision is then
# over this power of the rounding unit, which is 9 or 7 times what the lowest default floor allows.
_SINGULAR = -0.7


class _Data(NamedTuple):
    """What the fit function reads."""

    moments: Array  # (..., groups, p, p), standardised, and bordered by the constant if there are means.
    shares: Array  # (..., groups): of the observations.
    units: Units

    def tangents(self, layout: Layout, x: Array) -> Tangents:
        return Matrices.of(layout, self.units.values(layout, x)).tangents()

    def gradient(self, layout: Layout, terms: Array, power: int = 1) -> Array:
        return self.units.gradient(layout, terms if layout.is_direct else terms * self.shares[..., None], power)

    def hessian(self, layout: Layout, terms: Array, unit: Array | None = None) -> Array:
        """Each group's term of it, for parameters that are measured in their ``unit``."""
        slopes = self.units.slopes(layout, namespace(terms).ones_like(self.units.size) if unit is None else unit)
        return terms * outer(slopes, slopes if layout.is_direct else slopes * self.shares[..., None])

    def mean(self, layout: Layout, of_groups: Array) -> Array:
        return of_groups[..., 0] if layout.is_direct else namespace(of_groups).sum(of_groups * self.shares, axis=-1)


class _Inputs(NamedTuple):
    data: _Data
    guess: Array | None  # Of a warm fit, which has no other start.
    correlation: Array | None  # (..., p, p): within the groups, from which the starts are made otherwise.
    noise: Array  # About the sampling variance of a correlation in one group.
    lower: Array
    least: Array  # How far each bound may drop.
    most_precision: Array  # (..., groups, p): the diagonal of Σ⁻¹ from which Σ is singular but for rounding.


class _State(NamedTuple):
    bounds: Bounds
    implied: Array  # Σ, with the shape of the moments.


class _Gradient(NamedTuple):
    likelihood: Derivatives
    gradient: Array
    unit: Array  # The change in each parameter that changes Σ by about one.
    free: Array


def _search(layout: Layout, inputs: _Inputs, stopping: Stopping) -> Minimum:
    xp, which, p = namespace(inputs.lower), layout.directions, layout.table.p
    is_two_sided = layout.of_parameters(layout.is_bounded_loading)

    def facing_bound(x: Array) -> Array | float:
        """Bounds are from below, so a parameter that is bounded in size is turned to face its bound."""
        return xp.where(constant(is_two_sided, x) & (x > 0), -1.0, xp.ones_like(x)) if is_two_sided.any() else 1.0

    def move(x: Array, step: Array, state: _State) -> Array:
        if not is_two_sided.any():
            return state.bounds.move(x, step)
        return (sign := facing_bound(x + step)) * state.bounds.move(sign * x, sign * step)

    def evaluate(inputs: _Inputs, x: Array, state: _State, memory: None) -> Point:
        data, bounds = inputs.data, state.bounds
        likelihood = Derivatives.at(data.tangents(layout, x), data.moments)
        gradient, sizes = data.gradient(layout, likelihood.gradient(which)), diagonal(likelihood.precision)
        # A step counts by its effect on Σ, and so does the gradient: small uniquenesses are then as easy as large.
        unit = 1 / xp.sqrt(data.gradient(layout, take(sizes, which.a, -1) * take(sizes, which.b, -1) + 0.1, 2))
        noise = once(8 * epsilon(x) * data.mean(layout, summed(sizes[..., :p]) + xp.abs(likelihood.deviance)))

        def relax(held: Array) -> Array:
            lower = bounds.lower
            steep = held & Likelihood.steep(gradient * lower, lower / unit, lower)
            return xp.where(steep, xp.minimum(xp.maximum(lower / 10, inputs.least), lower), lower)

        sign = facing_bound(x)
        verdict = judge(sign * x, sign * gradient, stopping.tol / 4 / unit, 2 * noise[..., None] / unit, bounds, relax)
        derivatives = _Gradient(likelihood, gradient, unit, verdict.free)
        is_regular = xp.all(sizes[..., :p] < inputs.most_precision, axis=(-2, -1))
        is_maximum = verdict.stationary & is_regular
        state = _State(verdict.bounds, likelihood.tangents.covariance)
        return Point(data.mean(layout, likelihood.deviance), noise, is_maximum, state, derivatives)

    def direction(inputs: _Inputs, x: Array, point: Point, memory: None, length: Array) -> tuple[Array, None]:
        likelihood, gradient, unit, free = point.derivatives
        near = largest(xp.where(free, gradient * unit, 0.0)) < _SCORING_ABOVE
        terms = inputs.data.hessian(layout, likelihood.hessian(which, as_float(near, x)[..., None, None, None]), unit)
        step = newton_step(layout, terms, gradient * unit, free) * unit
        return capped(step, 0.5 if layout.is_scale_free else 0.5 * at_least(xp.abs(x), 1.0)), None

    def descend(inputs: _Inputs, start: Array, n_earlier: Array = 0) -> tuple[Minimum, Array]:
        """The minimum, whose state is its bounds, and its Σ."""
        state = _State(Bounds.at(inputs.lower), inputs.data.moments)
        found = minimize(Problem(evaluate, direction, move), inputs, start, state, None, stopping.max_iter, n_earlier)
        return found._replace(state=found.state.bounds), found.state.implied

    def attempt(inputs: _Inputs, number: Array, n_earlier: Array) -> Attempt:
        data = inputs.data
        start = numbered_start(layout, data.units, inputs.correlation, number)
        if layout.table.has_means:
            start = with_nearest_means(layout, data.units, start, data.moments[..., :p, -1])
        found, implied = descend(inputs, start, n_earlier)
        is_regular = found.converged & every(~found.state.reached)
        is_poor = fits_poorly(layout, data.moments, implied, data.shares, inputs.noise)
        return Attempt(found, ~is_regular, is_poor)

    if inputs.guess is not None:
        return descend(inputs, inputs.guess)[0]
    return least_minimum(attempt, inputs, inputs.lower, Bounds.at(inputs.lower), stopping.max_iter)


class _Spreads(NamedTuple):
    """What the floors are shares of. The data's units are fixed, so only these say how the floors move with them."""

    variances: Array  # (..., groups, p), in the common units.
    deviations: Array  # (..., p): those units.


class _Conditions(NamedTuple):
    """What a minimum depends on."""

    data: _Data
    spreads: _Spreads
    free: Array  # A mask of the parameters that are not on their floors.


def _own_variances(layout: Layout, variances: Array) -> Array:
    """Of each free parameter's variable, in its first group. It means something only for a uniqueness."""
    return entries(variances, layout.first_group, np.minimum(layout.ends.head[layout.first_row], layout.table.p - 1))


def _growth_of_floors(layout: Layout, live: _Spreads, frozen: _Spreads, units: Units) -> Array | float:
    """One, with the derivative of each parameter's floor as a share of it."""
    if layout.is_scale_free:
        return 1.0
    of_uniquenesses = _own_variances(layout, live.variances / frozen.variances)
    of_others = Units.of(layout, live.deviations, live.deviations).size / units.size
    is_uniqueness = constant(layout.of_parameters(layout.is_uniqueness), units.size)
    return namespace(units.size).where(is_uniqueness, of_uniquenesses, of_others)


def _newton_step(layout: Layout, start: Array, frozen: _Conditions) -> Step:
    xp, which, (data, spreads, free) = namespace(start), layout.directions, frozen
    likelihood = Derivatives.at(data.tangents(layout, start), data.moments)
    curvature = restricted(by_pair_of_parameters(layout, data.hessian(layout, likelihood.hessian(which))), free)
    unit = 1 / xp.sqrt(xp.abs(diagonal(curvature)) + epsilon(start))
    solver = pseudo_inverse(curvature * outer(unit, unit)) * outer(unit, unit)

    def step(x: Array, live: _Conditions) -> Array:
        data, if_held = live.data, start * _growth_of_floors(layout, live.spreads, spreads, frozen.data.units)
        covariance, columns, _ = data.tangents(layout, xp.where(free, x, if_held))
        weighted = inverse(covariance) @ columns
        misfit = weighted.mT @ (columns - data.moments @ weighted)
        gradient = data.gradient(layout, constant(2 * which.c, start) * entries(misfit, which.a, which.b))
        return xp.where(free, x - (xp.where(free, gradient, 0.0)[..., None, :] @ solver)[..., 0, :], if_held)

    return step


def bordered(covariance: Array, mean: Array) -> Array:
    """The second moments of the variables and of the constant 1."""
    xp = namespace(covariance)
    with_one = xp.concat([mean, xp.ones_like(mean[..., :1])], axis=-1)
    return with_zero(with_zero(covariance).mT) + outer(with_one, with_one)


def _standardized(layout: Layout, sample: Sample) -> tuple[_Data, _Spreads]:
    """Of a sample with an axis of groups."""
    xp, correlation = namespace(sample.mean), sample.correlation.matrix  # type: ignore[union-attr]
    own = sample.deviations * xp.sqrt(to_divisor_n(sample.n_obs))[..., None]
    if layout.is_scale_free:
        ones, deviations = xp.ones_like(stop_gradient(own)), own[..., 0, :]
        return _Data(correlation, ones[..., 0], Units.of(layout, deviations, deviations)), _Spreads(ones, deviations)
    sizes = sample.n_obs if layout.table.n_groups > 1 else xp.ones_like(sample.n_obs)
    shares = sizes / xp.sum(sizes, axis=-1, keepdims=True)
    pooled = xp.sum(shares[..., None] * own, axis=-2)
    centre, deviations = stop_gradient((xp.sum(shares[..., None] * sample.mean, axis=-2), pooled))
    ratios = own / deviations[..., None, :]
    moments = correlation * outer(ratios, ratios)
    if layout.table.has_means:
        moments = bordered(moments, (sample.mean - centre[..., None, :]) / deviations[..., None, :])
    return _Data(moments, shares, Units.of(layout, centre, deviations)), _Spreads(ratios * ratios, pooled)


def _bounds(layout: Layout, limits: Limits, variances: Array) -> tuple[Array, Array]:
    """The floors of the variances, and how far they may drop. A factor's is as low as it can be.

    Where its residual variance is fixed, its loadings stop at the size that leaves that the floor's share of the whole.
    """
    xp, own = namespace(variances), _own_variances(layout, variances)
    floor, least = (share * own for share in limits.bounds(variances))
    is_uniqueness = constant(layout.of_parameters(layout.is_uniqueness), own)
    of_loadings = np.where(layout.is_bounded_loading, -((1 / FLOOR) ** 0.5), -np.inf)
    other = constant(layout.of_parameters(np.where(layout.is_variance, Limits().bounds(own)[1], of_loadings)), own)
    return xp.where(is_uniqueness, floor, other), xp.where(is_uniqueness, least, other)


def _minimum(layout: Layout, data: _Data, variances: Array, n_obs: Array, limits: Limits, warm: Warm | None) -> Minimum:
    """Everything here has its gradient stopped."""
    xp, units, p = namespace(variances), data.units, layout.table.p
    lower, least = _bounds(layout, limits, variances)
    guess = pooled = None
    if warm is None:
        pooled = data.moments[..., 0, :, :]
        if not layout.is_scale_free:
            deviations = xp.sqrt(variances)
            means = data.moments[..., :p, -1] * float(layout.table.has_means)
            within = (data.moments[..., :p, :p] - outer(means, means)) / outer(deviations, deviations)
            pooled = xp.sum(data.shares[..., None, None] * within, axis=-3)
    else:
        values, held = warm.parameters  # type: ignore[misc]
        if layout.table.n_groups > 1:
            values, held = values[..., 0, :], held[..., 0, :]
        guess = (values - units.origin) / units.size
        lower = Start(None, guess, held, warm.trusted).floors(lower, least)
    size = 16 * layout.table.n_groups * len(layout.moving) ** 2
    of_floor = 2 / (limits.bounds(variances)[1] * variances)  # A floor that the caller chose may allow more.
    most_precision = xp.maximum(epsilon(lower) ** _SINGULAR / variances, of_floor)
    noise = 1 / xp.mean(xp.where(n_obs > 0, n_obs, xp.inf), axis=-1)  # Moments may come without their number of rows.
    inputs = _Inputs(data, guess, pooled, noise, lower, least, most_precision)
    found = over_members(partial(_search, layout), lower.shape[:-1], inputs, limits.stopping(lower), size)
    return found._replace(x=with_usual_signs(layout, units, found.x, guess))


def _dense_deviance(layout: Layout, data: _Data, x: Array, variances: Array) -> Array:
    """Of each group, on the scale of its own correlations. It needs no positive uniquenesses."""
    xp, deviance = namespace(x), normal_deviance(data.tangents(layout, x).covariance, data.moments)
    return deviance - xp.sum(xp.log(variances), axis=-1) - float(layout.table.has_means)


class _Estimates(NamedTuple):
    parameters: Parameters
    converged: Array
    n_iter: Array
    deviance: Array | None  # Of each group.


def _jointly(layout: Layout, sample: Sample, limits: Limits, warm: Warm | None) -> _Estimates:
    data, spreads = _standardized(layout, sample)
    if layout.table.n_free:
        found = _minimum(layout, *stop_gradient((data, spreads.variances, sample.n_obs, limits, warm)))
        x = implicit(found.x, _Conditions(data, spreads, ~found.state.reached), partial(_newton_step, layout))
    else:
        x, batch = data.units.size, data.units.size.shape[:-1]
        found = Minimum(x, None, full(batch, True, x), full(batch, 0, x), Bounds.at(x))
    parameters = Parameters(data.units.origin + data.units.size * x, found.state.reached)
    deviance = None if layout.is_scale_free else _dense_deviance(layout, data, x, spreads.variances)
    return _Estimates(parameters, found.converged, found.n_iter, deviance)


def _separately(kinds: Sequence[Kind], sample: Sample, limits: Limits, warm: Warm | None) -> _Estimates:
    """The groups of each kind are a batch of models of one group."""
    xp, axis = namespace(sample.mean), sample.is_valid.ndim - 1

    def of_kind(kind: Kind) -> _Estimates:
        own = jax.tree.map(lambda a: take(a, kind.groups[:, None], axis), sample)
        return _jointly(layout_of(kind.table), own, limits, warm_at(warm, kind.places))

    parameters, converged, n_iter, deviances = zip(*map(of_kind, kinds), strict=True)
    return _Estimates(
        parameters=jax.tree.map(lambda *parts: of_all_parameters(kinds, parts), *parameters),
        converged=xp.all(of_all_groups(kinds, converged), axis=-1),
        n_iter=xp.max(of_all_groups(kinds, n_iter), axis=-1),
        deviance=of_all_groups(kinds, [deviance[..., 0] for deviance in deviances]),
    )


@record
class Confirmatory(Estimator):
    """With groups, they are the last batch axis of its sample, and each gets a copy of what they have in common."""

    title = "Confirmatory factor analysis"
    method = "ml"

    limits: Limits
    pattern: ParameterTable = static()
    standardize: bool = static()

    @property
    def m(self) -> int:  # type: ignore[override]
        return self.pattern.m

    @property
    def oblique(self) -> bool:
        return self.pattern.oblique

    @property
    def pairs(self) -> Pairs:
        return self.pattern.pairs

    def n_parameters(self, p: int) -> int:
        return self.pattern.n_free - self.n_groups * p * self.has_means

    def describe(self) -> str:
        kind = "higher-order" if self.pattern.has_higher_order else "correlated" if self.oblique else "orthogonal"
        return "maximum likelihood" + f", {kind} factors" * (self.m > 1)

    def prepared(self, p: int, work: Workspace) -> "Confirmatory":
        if p != self.pattern.p:
            raise ValueError(f"`pattern` is for {self.pattern.p} variables, but `data` has {p}.")
        return updated(self, limits=work.take(self.limits))

    def solve(self, sample: Sample, warm: Warm | None) -> Solution:
        axis, xp = sample.mean.ndim - 1, namespace(sample.mean)
        sample = sample._replace(n_obs=xp.broadcast_to(sample.n_obs, sample.is_valid.shape))
        if self.n_groups > 1:
            return self._solve_groups(sample, warm)
        solution = self._solve_groups(jax.tree.map(lambda a: xp.expand_dims(a, axis=axis), sample), warm)
        return jax.tree.map(lambda a: xp.squeeze(a, axis=axis), solution)

    def _solve_groups(self, sample: Sample, warm: Warm | None) -> Solution:
        xp, layout, p = namespace(sample.mean), layout_of(self.pattern), self.pattern.p
        if kinds := separate_kinds(self.pattern):
            found = _separately(kinds, sample, self.limits, warm)
        else:
            found = _jointly(layout, sample, self.limits, warm)
        values, held = found.parameters
        model = factor_model(layout, values_of(layout, values), sample.mean, sample.n_obs, self.standardize)
        of_uniquenesses = layout.numbers[:, layout.variance_rows[:p]]
        heywood = take(with_zero(as_float(held, stop_gradient(values))), of_uniquenesses, -1)
        is_valid = xp.all(sample.is_valid, axis=-1)

        def for_each_group(a: Array) -> Array:
            a = xp.expand_dims(a, axis=is_valid.ndim)
            return xp.concat([a] * self.n_groups, axis=is_valid.ndim) if self.n_groups > 1 else a

        converged, n_iter, is_valid, parameters = jax.tree.map(
            for_each_group, (found.converged & is_valid, found.n_iter, is_valid, found.parameters)
        )
        return Solution(model, heywood > 0, converged, n_iter, is_valid, found.deviance, parameters=parameters)
