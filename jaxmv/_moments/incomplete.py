"""The normal likelihood of rows with empty cells, and its maximum by EM.

With K = Σ⁻¹, the cells M that a row lacks have covariance (K_MM)⁻¹ given the others, and mean −(K_MM)⁻¹(K z)_M,
z being the centred row with zeros in M. So a row costs the cube of the number of cells that it lacks, and rows
need share no pattern. Many that do share one enter through their sums.
Columns are standardised by their observed margins throughout.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    arange,
    as_float,
    at_least,
    at_most,
    constant,
    diagonal,
    epsilon,
    eye,
    full,
    greatest,
    namespace,
    nan_unless,
    outer,
    plus_diagonal,
    scatter_sum,
    summed,
    symmetric,
    total,
)
from .._arrays.control import cut, slices, sum_over_rows
from .._arrays.derivatives import as_value_of, stop_gradient
from .._arrays.kernels import kernel
from .._arrays.stacks import inverses_and_log_dets
from .._report.progress import ticker
from .._solvers.fixed_point import as_fixed_point, fixed_point
from .pairwise import observed_margins
from .patterns import Plan, by_count, empty_first

_MAX_ITER = 2000
_STILL_RISING = 1e-6  # Of the log-likelihood of an observation, in one step: far above its rounding in float64.
_STEEP = 500.0  # A trace of K that takes a nearly determined column, or hundreds of columns.

Restriction = Callable[[Array, Array, Any, Any, bool], tuple[Array | None, Array, Array, Any]]
"""The M-step. Of the completed mean, the completed scatter, a warm start, parameters, and whether that start is already
the solution: the model's mean, or None if that is unrestricted; its covariance; a penalty; and a new start."""


class Group(NamedTuple):
    """Rows that lack at most k cells. Every leaf is (..., rows, something)."""

    z: Array
    share: Array
    cells: Array | None  # k distinct columns, the empty ones among them. None stands for all p.
    empty: Array  # One where such a column is empty, and zero elsewhere.


class Sums(NamedTuple):
    """Of rows that lack the same cells: their share (..., 1), and their sums of z and of z z'."""

    share: Array
    first: Array
    second: Array


class Incomplete(NamedTuple):
    groups: Iterable[Group]
    whole: Sums  # Of the complete rows.
    common: tuple[Sums, Array] | None  # With a further axis of patterns, and ones for their empty cells.
    centre: Array
    scale: Array
    coverage: Array  # The share of rows that show each column.
    start: tuple[Array, Array]  # The completed mean and scatter, if the columns were independent.
    independent: Array  # The greatest log-likelihood of uncorrelated columns, for each observation.


class ByGroup(NamedTuple):
    """The rows of groups that one model joins. What is estimated of them has the groups as a last batch axis."""

    parts: tuple[Incomplete, ...]
    n_obs: Array  # (..., groups).

    def _stacked(self, field: str, axis: int) -> Array:
        return namespace(self.n_obs).stack([getattr(part, field) for part in self.parts], axis=axis)

    @property
    def centre(self) -> Array:
        return self._stacked("centre", -2)

    @property
    def scale(self) -> Array:
        return self._stacked("scale", -2)

    @property
    def coverage(self) -> Array:
        return self._stacked("coverage", -2)

    @property
    def independent(self) -> Array:
        return self._stacked("independent", -1)


Rows = Incomplete | ByGroup


class Completed(NamedTuple):
    """The expected moments of the complete data at the maximum, with divisor n."""

    mean: Array
    scatter: Array
    log_likelihood: Array  # For each observation.
    converged: Array
    n_iter: Array
    warm: Any


def start_from(first: Array, second: Array, coverage: Array) -> tuple[Array, Array]:
    """EM's first step from standard normal columns, given the sums of z and z z'. It is always positive definite."""
    return first, plus_diagonal(symmetric(second) - outer(first, first), 1 - coverage)


def _common_to_members(weights: Array, x: Array) -> Array:
    """Weights for the margins of ``x``, with no batch axes but its own. A row of no weight may hold any number."""
    xp = namespace(x)
    if weights.shape[:-1] in ((), x.shape[:-2]):
        return weights
    return xp.sum(xp.reshape(xp.where(weights > 0, weights, 0.0), (-1, weights.shape[-1])), axis=0)


@kernel
def arrange(x: Array, weights: Array, plan: Plan | None) -> Incomplete:
    """Without a plan, as under a trace, every row is taken to lack any cell."""
    xp = namespace(x)
    complete, patterns, groups = plan or Plan(None, [], [(None, None)])
    share = (weights / xp.sum(weights, axis=-1, keepdims=True))[..., None]
    # Any centre and scale give the same estimates, so these are shared by a batch of weights and carry no derivative.
    seen, centre, scale, _ = observed_margins(*stop_gradient((x, _common_to_members(weights, x))))
    z = xp.where(seen > 0, x - centre[..., None, :], 0.0) / scale[..., None, :]

    def rows(a: Array, index: Array | None) -> Array:
        if index is None or index.ndim == 1:
            return a if index is None else xp.take(a, index, axis=-2)
        return xp.take_along_axis(a, index[(None,) * (a.ndim - index.ndim - 1)][..., None], axis=-2)

    def sums(z: Array, share: Array) -> Sums:
        return Sums(xp.sum(share, axis=-2), (share.mT @ z)[..., 0, :], (z * share).mT @ z)

    def group(index: Array | None, cells: Array | None) -> Group:
        shown = rows(seen, index) if cells is None else xp.take_along_axis(rows(seen, index), cells, axis=-1)
        return Group(rows(z, index), rows(share, index), cells, 1 - shown)

    parts = tuple(group(index, cells) for index, cells in groups)
    whole = sums(*(a[..., :0, :] if complete is None else rows(a, complete) for a in (z, share)))
    each = [sums(rows(z, index), rows(share, index)) for index in patterns]
    common = None
    if patterns:
        by_field = zip(zip(*each, strict=True), (-2, -2, -3), strict=True)
        lacking = 1 - rows(seen, xp.concat([index[:1] for index in patterns]))
        common = Sums(*(xp.stack(field, axis=axis) for field, axis in by_field)), lacking
    _, first, second = map(sum, zip(whole, *each, *(sums(part.z, part.share) for part in parts), strict=True))
    coverage = (share.mT @ seen)[..., 0, :]
    variance = (diagonal(second) / coverage - (first / coverage) ** 2) * scale**2
    independent = -xp.sum(coverage * (xp.log(2 * math.pi * variance) + 1), axis=-1) / 2
    return Incomplete(parts, whole, common, centre, scale, coverage, start_from(first, second, coverage), independent)


def _flat(a: Array, n_axes: int) -> Array:
    """With its last ``n_axes`` as one."""
    return namespace(a).reshape(a, (*a.shape[:-n_axes], math.prod(a.shape[-n_axes:])))


def _entries(matrix: Array, places: Array, n_axes: int) -> Array:
    """Those at flat ``places``, which have ``n_axes`` of their own after any batch axes."""
    xp, values, index = namespace(matrix), _flat(matrix, 2), _flat(places, n_axes)
    if index.ndim == 1:
        taken = xp.take(values, index, axis=-1)
    else:
        batch = values.shape[:-1]
        index = index + xp.reshape(arange(math.prod(batch), matrix) * values.shape[-1], (*batch, 1))
        taken = xp.reshape(xp.take(_flat(values, values.ndim), _flat(index, index.ndim), axis=0), index.shape)
    return xp.reshape(taken, (*taken.shape[:-1], *places.shape[-n_axes:]))


def _rows_last(a: Array) -> Array:
    """The transpose, laid out so that NumPy's inner loops run over the rows."""
    return np.ascontiguousarray(a.mT) if type(a) is np.ndarray else a.mT


def _inverted(blocks: Array, empty: Array) -> tuple[Array, Array]:
    """The inverse and the log-determinant of the part of each block (..., k, k, rows) that is on ``empty`` cells."""
    xp, lacks = namespace(blocks), _rows_last(empty > 0)
    mask = lacks[..., :, None, :] & lacks[..., None, :, :]
    inverses, log_dets = inverses_and_log_dets(xp.where(mask, blocks, eye(empty.shape[-1], blocks)[..., None]))
    return xp.where(mask, inverses, 0.0), log_dets


class Conditional(NamedTuple):
    """The distribution of each row's empty cells, given its others."""

    completed: Array  # (..., rows, p): z, with their means in them.
    covariances: Array  # (..., k, k, rows), with zeros for the group's other cells.
    places: Array | None  # Of those covariances, in a flat p×p matrix.
    log_dets: Array  # (..., rows): of K_MM.


def _conditional(mean: Array, precision: Array, group: Group) -> Conditional:
    xp, (n, p) = namespace(mean), group.z.shape[-2:]
    pull = (group.z - mean[..., None, :]) @ precision
    if group.cells is None:
        covariances, log_dets = _inverted(precision[..., None], group.empty)
        shifts = xp.sum(covariances * pull.mT[..., None, :], axis=-3)
        return Conditional(group.z - shifts.mT, covariances, None, log_dets)
    cells = _rows_last(group.cells)
    places, in_rows = cells[..., :, None, :] * p + cells[..., None, :, :], cells + p * arange(n, mean)
    covariances, log_dets = _inverted(_entries(precision, places, 3), group.empty)
    shifts = xp.sum(covariances * _entries(pull, in_rows, 2)[..., None, :], axis=-3)
    shifts = scatter_sum(_flat(in_rows, 2), _flat(shifts, 2), n * p)
    return Conditional(group.z - xp.reshape(shifts, pull.shape), covariances, places, log_dets)


def conditional_rows(
    z: Array, covariance: Array, empty: np.ndarray, size: int = 1, least: int = 1
) -> Iterator[tuple[np.ndarray, Any]]:
    """Of centred rows that hold NaN, a few at a time, as if each took ``size``: their numbers, and the fields of their
    ``Conditional``, with covariances (..., rows, k, k) and places (..., rows, k·k)."""
    xp, precision = namespace(z), _precision(covariance)[0]
    counts = empty.sum(axis=-1).reshape(-1, empty.shape[-2]).max(axis=0, initial=1)
    for rows in by_count(z, counts):
        each = math.prod(z.shape[:-2]) * max(size, counts[rows].max() ** 2)
        pieces = slices(len(rows), each, least, like=z)
        for s, some in zip(pieces, cut(xp.take(z, constant(rows, z), axis=-2), pieces, -2), strict=True):
            cells = constant(empty_first(empty[..., rows[s], :]), z)
            holes = xp.take_along_axis(as_float(xp.isnan(some), z), cells, axis=-1)
            group = Group(xp.where(xp.isnan(some), 0.0, some), None, cells, holes)
            found = _conditional(xp.zeros_like(precision[..., 0]), precision, group)
            covariances, places = (xp.moveaxis(a, -1, -3) for a in (found.covariances, found.places))
            yield rows[s], (found.completed, covariances, _flat(places, 2), found.log_dets)


def completed_rows(z: Array, covariance: Array, empty: np.ndarray) -> Array:
    """Centred rows with each empty cell replaced by its expectation given the rest of its row."""
    pieces = ((rows, found[0]) for rows, found in conditional_rows(z, covariance, empty))
    xp, (numbers, parts) = namespace(z), zip(*pieces, strict=True)
    return xp.take(xp.concat(parts, axis=-2), constant(np.argsort(np.concatenate(numbers)), z), axis=-2)


def _group_sums(mean: Array, precision: Array, group: Group) -> tuple[Array, ...]:
    """Sums over rows of the completed z, of z z', of the conditional covariances, and of log det K_MM."""
    xp, p, share = namespace(mean), mean.shape[-1], group.share.mT
    z, covariances, places, log_dets = _conditional(mean, precision, group)
    if places is None:
        spread = (covariances @ group.share[..., None, :, :])[..., 0]
    else:
        spread = scatter_sum(_flat(places, 3), _flat(covariances * share[..., None, :], 3), p * p)
        spread = xp.reshape(spread, (*spread.shape[:-1], p, p))
    return (share @ z)[..., 0, :], (z * group.share).mT @ z, spread, (share @ log_dets[..., None])[..., 0, 0]


def _pattern_sums(mean: Array, precision: Array, sums: Sums, empty: Array) -> tuple[Array, ...]:
    """The same from the sums of each pattern, all of whose rows are completed by one map, z ↦ A z + b."""
    xp, share = namespace(mean), sums.share[..., None]
    covariances, log_dets = _inverted(precision[..., None], empty)
    covariances = xp.moveaxis(covariances, -1, -3)
    pull = covariances @ precision[..., None, :, :]
    a, b = eye(mean.shape[-1], mean) - pull, pull @ mean[..., None, :, None]
    moved = a @ sums.first[..., None]
    first = moved + share * b
    return (
        xp.sum(first[..., 0], axis=-2),
        xp.sum(a @ sums.second @ a.mT + first * b.mT + b * moved.mT, axis=-3),
        xp.sum(share * covariances, axis=-3),
        xp.sum(sums.share[..., 0] * log_dets, axis=-1),
    )


def expectation(rows: Rows, mean: Array, covariance: Array) -> tuple[Array, Array, Array]:
    """The completed mean and scatter under a normal model, and its log-likelihood, on the standardised scale."""
    return _expectation(rows, mean, *_precision(covariance))


def _precision(covariance: Array) -> tuple[Array, Array]:
    """K, and log det Σ."""
    precision, log_det = inverses_and_log_dets(covariance[..., None])
    return precision[..., 0], log_det[..., 0]


def _expectation(rows: Rows, mean: Array, precision: Array, log_det: Array) -> tuple[Array, Array, Array]:
    xp = namespace(mean)
    if isinstance(rows, ByGroup):
        each = (
            _expectation(part, mean[..., g, :], precision[..., g, :, :], log_det[..., g])
            for g, part in enumerate(rows.parts)
        )
        means, scatters, log_likelihoods = zip(*each, strict=True)
        return xp.stack(means, axis=-2), xp.stack(scatters, axis=-3), xp.stack(log_likelihoods, axis=-1)
    sums: tuple[Any, ...] = rows.whole.first, rows.whole.second, 0.0, 0.0
    if rows.common is not None:
        sums = tuple(map(add, sums, _pattern_sums(mean, precision, *rows.common)))
    for group in rows.groups:
        size = math.prod(mean.shape[:-1]) * (4 * group.empty.shape[-1] ** 2 + mean.shape[-1])
        sums = tuple(map(add, sums, sum_over_rows(partial(_group_sums, mean, precision), group, size)))
    first, second, spread, log_dets = sums
    scatter, gap = second - outer(first, first), first - mean
    deviance = log_dets + log_det + total(precision * (scatter + outer(gap, gap)))
    jacobian = xp.sum(rows.coverage * (xp.log(rows.scale) + math.log(2 * math.pi) / 2), axis=-1)
    return first, symmetric(scatter + spread), -deviance / 2 - jacobian


def _pack(mean: Array, scatter: Array, rows: Rows) -> Array:
    """As one vector, which holds all the groups."""
    xp = namespace(mean)
    state = xp.concat([mean, xp.reshape(scatter, (*scatter.shape[:-2], -1))], axis=-1)
    return xp.reshape(state, (*state.shape[:-2], -1)) if isinstance(rows, ByGroup) else state


def _unpack(state: Array, rows: Rows) -> tuple[Array, Array]:
    xp, p = namespace(state), rows.scale.shape[-1]
    state = xp.reshape(state, (*state.shape[:-1], len(rows.parts), -1)) if isinstance(rows, ByGroup) else state
    return state[..., :p], symmetric(xp.reshape(state[..., p:], (*state.shape[:-1], p, p)))


def singular_share(like: Array) -> float:
    """A column whose variance the others explain but for this share costs the likelihood half its digits."""
    return epsilon(like) ** 0.5


def _is_regular(covariance: Array, precision: Array) -> Array:
    return greatest(diagonal(precision) * diagonal(covariance)) < 1 / singular_share(precision)


class _Step(NamedTuple):
    """Of the model that a step of EM fitted."""

    warm: Any  # For the next M-step.
    log_likelihood: Array
    steepness: Array  # The trace of K, by which a change in the moments moves the likelihood.


@kernel
def _em_step(state: Array, inputs: Any, *, restrict: Restriction | None, is_solved: bool) -> tuple[Array, Array, _Step]:
    """The next state; the height, which is the log-likelihood of all groups less any penalty; and the model.

    As a kernel, it is traced once for all the derivatives that take it.
    """
    rows, warm, parameters = inputs
    mean, covariance = _unpack(state, rows)
    penalty: Any = 0.0
    if restrict is not None:
        units = outer(rows.scale, rows.scale)
        completed = rows.centre + mean * rows.scale, covariance * units
        own, covariance, penalty, warm = restrict(*completed, warm, parameters, is_solved)
        mean, covariance = mean if own is None else (own - rows.centre) / rows.scale, covariance / units
    precision, log_det = _precision(covariance)
    mean, scatter, log_likelihood = _expectation(rows, mean, precision, log_det)
    if restrict is None:  # This ends the search, which would otherwise follow rounding errors.
        log_likelihood = nan_unless(_is_regular(*stop_gradient((covariance, precision))), log_likelihood)
    height, steepness = log_likelihood, summed(diagonal(precision))
    if isinstance(rows, ByGroup):
        height, steepness = summed(height * rows.n_obs) / summed(rows.n_obs), greatest(steepness)
    return _pack(mean, scatter, rows), height - penalty / 2, _Step(warm, log_likelihood, steepness)


@kernel
def first_step(rows: Rows) -> tuple[Array, Array]:
    """The ``start`` of the rows, in the data's units."""
    if isinstance(rows, ByGroup):
        xp, (means, scatters) = namespace(rows.n_obs), zip(*map(first_step, rows.parts), strict=True)
        return xp.stack(means, axis=-2), xp.stack(scatters, axis=-3)
    mean, scatter = stop_gradient(rows.start)
    return rows.centre + mean * rows.scale, scatter * outer(rows.scale, rows.scale)


def maximize(
    rows: Rows,
    start: tuple[Array, Array] | None = None,
    restrict: Restriction | None = None,
    warm: Any = None,
    parameters: Any = None,
    tol: Any = None,
) -> Completed:
    """EM from a mean and a scatter. Without ``restrict`` the model is saturated."""
    units, (frozen, given) = outer(rows.scale, rows.scale), stop_gradient((rows, parameters))
    mean, scatter = start or first_step(rows)
    state = stop_gradient(_pack((mean - rows.centre) / rows.scale, scatter / units, rows))
    finest, tick = max(1e-9, 200 * epsilon(state)), ticker("EM")

    def tolerance(last: _Step) -> Any:
        """A coarse one shrinks with the least conditional variance, which it could otherwise exceed."""
        return finest if tol is None else at_least(tol * at_most(_STEEP / last.steepness, 1.0), finest)

    def step(state: Array, last: _Step) -> tuple[Array, Array, _Step]:
        tick()
        return _em_step(state, (frozen, last.warm, given), restrict=restrict, is_solved=False)

    def max_rise(last: _Step) -> Array:
        """On the way to a singular matrix the steps shrink too, but each still raises the likelihood."""
        rise = full(last.steepness.shape, max(singular_share(state), _STILL_RISING, tol or finest), state)
        if restrict is not None and epsilon(state) > 1e-10:  # In float32, floors let its rounding exceed that.
            rise = rise + 4 * epsilon(state) * last.steepness
        may_rise = (last.steepness * mean.shape[-1] * tolerance(last)) ** 2 > rise
        return namespace(state).where(may_rise, rise, math.inf)

    unknown = (full(shape, math.nan, state) for shape in (mean.shape[:-1], state.shape[:-1]))
    found = fixed_point(step, state, _Step(stop_gradient(warm), *unknown), tolerance, _MAX_ITER, max_rise)
    last, converged, n_iter = found.warm, found.converged, found.n_iter
    if isinstance(rows, ByGroup):
        converged, n_iter = converged[..., None], n_iter[..., None]

    live = (rows, last.warm, parameters)
    at_maximum = partial(_em_step, restrict=restrict, is_solved=True)
    state = as_fixed_point(found.x, live, lambda state, inputs: at_maximum(state, inputs)[0])
    maximum = as_value_of(lambda both: at_maximum(*both)[2].log_likelihood, last.log_likelihood, (state, live))
    mean, scatter = _unpack(state, rows)
    return Completed(rows.centre + mean * rows.scale, scatter * units, maximum, converged, n_iter, last.warm)


@kernel
def saturated(rows: Incomplete) -> Completed:
    return maximize(rows)
