"""The search for the least weighted squares of a table's misfit to thresholds, means and covariances, on the host.

An ordinal variable's residual variance is what its scale leaves, so it is no variable of the search. Where it would
fall below its floor, the excess variance counts as misfit, as in minres, so that a Heywood case cannot run away.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import epsilon, outer
from .._model.estimator import Limits, Stopping
from .._solvers.bounds import Bounds, judge
from .._solvers.directions import capped
from .._solvers.minimize import Minimum, Point, Problem, minimize
from .layout import Layout
from .pooled import newton_step
from .restarts import Attempt, fits_poorly, least_minimum
from .starts import numbered_start
from .units import Units
from .wls_structure import Implied, Sparse, cells_of

_NEWTON_BELOW = 0.05  # While a parameter would move further than this by itself, Gauss–Newton is the safer guide.
_SAMPLING_VARIANCE = 2.5  # Of a polychoric correlation, for one observation. Items split at their medians have π²/4.


class WeightedSample(NamedTuple):
    """What is fitted. Continuous variables are standardised alike in all groups."""

    centre: np.ndarray  # (p,).
    deviations: np.ndarray
    statistics: np.ndarray  # (groups, statistics), in the order of ``Cells``.
    weights: np.ndarray  # The same shape, for one observation. An ordinal variance has one only if it is in excess.

    def units(self, layout: Layout) -> Units:
        return Units.of(layout, self.centre, self.deviations)


class Starts(NamedTuple):
    first: np.ndarray
    numbered: Callable[[int], np.ndarray] | None = None  # The others, if a doubtful minimum calls for them.


class Found(NamedTuple):
    x: np.ndarray  # In ``Units``, with the residual variances that follow from the others.
    held: np.ndarray  # A mask of the parameters that are on their floors.
    converged: np.ndarray
    n_iter: np.ndarray
    weights: np.ndarray  # The target's, with those of the variances that are in excess.


class _Gradient(NamedTuple):
    implied: Implied
    slopes: Sparse
    weights: np.ndarray
    pull: np.ndarray  # The weighted residuals.
    gradient: np.ndarray
    unit: np.ndarray  # The change in each parameter that has unit curvature.
    free: np.ndarray


def is_derived(layout: Layout) -> np.ndarray:
    """A mask of the free parameters."""
    return layout.of_parameters(layout.table.is_derived)


def derived_cells(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """For each of those, the group and the statistic of its variable's variance."""
    variables = layout.ends.head[layout.first_row[is_derived(layout)]]
    return layout.first_group[is_derived(layout)], cells_of(layout.table).place[variables, variables]


def first_values(layout: Layout, target: WeightedSample, correlation: np.ndarray, number: int = 0) -> np.ndarray:
    """That ``numbered_start`` in ``Units``, from the groups' common ``correlation``."""
    cells, x = cells_of(layout.table), np.zeros(layout.table.n_free + 1)
    if layout.table.m:
        x[:-1] = numbered_start(layout, target.units(layout), correlation, np.asarray(number))
    x[layout.numbers[:, cells.threshold_rows]] = target.statistics[:, : len(cells.signs)].mean(axis=0)
    x[layout.numbers[:, cells.scale_rows]] = 1.0
    return x[:-1]


def _lower_bounds(layout: Layout, target: WeightedSample, floor: float) -> np.ndarray:
    """Those of factor variances and scale factors end the ridge that binary items of one difficulty leave them."""
    cells, p, lower = cells_of(layout.table), layout.table.p, np.full(layout.table.n_free + 1, -np.inf)
    lower[layout.numbers[:, layout.variance_rows[p:]]] = floor
    lower[layout.numbers[:, layout.variance_rows[:p]]] = floor * target.statistics[:, cells.place.diagonal()]
    lower[layout.numbers[:, cells.scale_rows]] = floor**0.5
    return np.where(is_derived(layout), -np.inf, lower[:-1])


def _with_stiff_variances(layout: Layout, weights: np.ndarray) -> np.ndarray:
    """An excess variance weighs as much as all its variable's covariances, so that little of it remains."""
    cells = cells_of(layout.table)
    return np.where(cells.is_unit, weights[:, cells.place].sum(axis=-1)[:, cells.first], weights)


def _search(
    layout: Layout,
    target: WeightedSample,
    sizes: np.ndarray,
    starts: Starts,
    pinned: np.ndarray,
    floor: float,
    stop: Stopping,
) -> Found:
    cells, units, derived = cells_of(layout.table), target.units(layout), is_derived(layout)
    aims, stiff = target.statistics - floor * cells.is_unit, _with_stiff_variances(layout, target.weights)
    shares = sizes[:, None] / (sizes @ target.weights.mean(axis=-1))
    least_curvature, movable = 1e-3 * np.min(shares * stiff), ~derived & ~pinned

    def implied_at(x: np.ndarray) -> tuple[Implied, np.ndarray]:
        """Also returns the weights that apply there."""
        implied = Implied.of(layout, units.values(layout, x))
        return implied, np.where(cells.is_unit & (implied.fitted <= aims), 0.0, stiff)

    def evaluate(_: None, x: np.ndarray, bounds: Bounds, memory: None) -> Point:
        implied, weights = implied_at(x)
        weights, misfit, slopes = shares * weights, implied.fitted - aims, implied.slopes()
        pull, statistic = weights * misfit, np.repeat(np.arange(misfit.size), np.diff(slopes.indptr))

        def by_parameter(entries: np.ndarray, factors: np.ndarray, power: int = 1) -> np.ndarray:
            sums = np.bincount(slopes.indices, entries * factors.ravel()[statistic], slopes.shape[1])
            return units.gradient(layout, sums.reshape(len(sizes), -1), power)

        gradient = np.where(movable, by_parameter(slopes.data, pull), 0.0)
        curvature = by_parameter(slopes.data**2, weights, 2) + least_curvature
        rounding = 8 * epsilon(x) * (by_parameter(np.abs(slopes.data), weights) + curvature)
        verdict = judge(x, gradient, stop.tol / 4 * curvature, rounding, bounds)
        noise = 8 * epsilon(x) * np.sum(np.abs(pull) * (1 + np.abs(implied.fitted)))
        derivatives = _Gradient(implied, slopes, weights, pull, gradient, curvature**-0.5, verdict.free & movable)
        return Point(np.sum(pull * misfit) / 2, noise, verdict.stationary, verdict.bounds, derivatives)

    def direction(_: None, x: np.ndarray, point: Point, memory: None, length: np.ndarray) -> tuple[np.ndarray, None]:
        implied, slopes, weights, pull, gradient, unit, free = point.derivatives
        terms = implied.gauss_newton(slopes, weights)
        if np.abs(gradient * unit * unit)[free].max(initial=0) < _NEWTON_BELOW:
            terms += implied.second_order(slopes, pull)
        terms *= outer(*[units.slopes(layout, unit)] * 2)
        step = newton_step(layout, terms, gradient * unit, free) * unit
        return capped(step, 0.5 * np.maximum(np.abs(x), 1.0)), None

    def held_at(found: Minimum) -> np.ndarray:
        held = found.state.reached & movable
        held[derived] = implied_at(found.x)[1][derived_cells(layout)] > 0
        return held

    def attempt(_: None, number: np.ndarray, n_earlier: np.ndarray) -> Attempt:
        start = starts.first if starts.numbered is None or number == 0 else starts.numbered(int(number))
        found = minimize(problem, None, start * movable, bounds, None, stop.max_iter, n_earlier)
        if starts.numbered is None:
            return Attempt(found, np.False_, np.False_)
        observed, implied = target.statistics[:, cells.place], implied_at(found.x)[0].fitted[:, cells.place]
        shares, noise = sizes / sizes.sum(), _SAMPLING_VARIANCE / sizes.mean()
        is_poor = fits_poorly(layout, observed, implied, shares, noise)
        return Attempt(found, ~found.converged | held_at(found).any(), is_poor)

    problem = Problem(evaluate, direction, lambda x, step, bounds: bounds.move(x, step))
    bounds = Bounds.at(_lower_bounds(layout, target, floor))
    found = least_minimum(attempt, None, starts.first, bounds, stop.max_iter)
    (implied, weights), x = implied_at(found.x), found.x.copy()
    x[derived] = (np.maximum(1 - implied.fitted, floor) / implied.factors)[derived_cells(layout)]
    return Found(x, held_at(found), found.converged, found.n_iter, weights)


def least_squares(
    layout: Layout, target: WeightedSample, sizes: np.ndarray, starts: Starts, pinned: np.ndarray, limits: Limits
) -> Found:
    """Minimise the groups' weighted squares times their ``sizes``, with the ``pinned`` parameters kept at zero.

    The default floor is dropped if no variance needs it.
    """
    (floor, least), stop = limits.bounds(starts.first), limits.stopping(starts.first)
    found = _search(layout, target, sizes, starts, pinned, floor, stop)
    if least < floor and found.converged and found.held.any():
        lower = _search(layout, target, sizes, Starts(found.x), pinned, least, stop._replace(max_iter=20))
        if lower.converged and not lower.held.any():
            return lower._replace(n_iter=found.n_iter + lower.n_iter)
    return found
