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
    constant,
    diagonal,
    epsilon,
    eye,
    namespace,
    nan_unless,
    outer,
    scatter_sum,
    symmetric,
    total,
)
from .._arrays.control import cut, slices, sum_over_rows
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse, inverse_and_log_det, inverse_factor
from .._report.progress import ticker
from .._solvers.fixed_point import as_fixed_point, fixed_point
from .pairwise import observed_margins
from .patterns import Plan, by_count, empty_first

_MAX_ITER = 2000
_STILL_RISING = 1e-6  # Of the log-likelihood of an observation, in one step: far above its rounding in float64.

Restriction = Callable[[Array, Array, Any, Any], tuple[Array | None, Array, Array, Any]]
"""The M-step. Of (completed mean, completed scatter, warm start, parameters): the model's mean, or None if that is
unrestricted; its covariance; a penalty; and a new start."""


class Group(NamedTuple):
    """Rows that lack at most k cells. Every leaf is (..., rows, something)."""

    z: Array
    share: Array
    cells: Array  # k distinct columns, the empty ones among them.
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


def _common_to_members(shares: Array, x: Array) -> Array:
    """Weights for the margins of ``x``, with no batch axes but its own. A row of no weight may hold any number."""
    xp = namespace(x)
    if shares.shape[:-1] in ((), x.shape[:-2]):
        return shares
    return xp.sum(xp.reshape(xp.where(shares > 0, shares, 0.0), (-1, shares.shape[-1])), axis=0)


@kernel
def arrange(x: Array, weights: Array, plan: Plan | None) -> Incomplete:
    """Without a plan, as under a trace, every row is taken to lack any cell."""
    xp, p = namespace(x), x.shape[-1]
    complete, patterns, groups = plan or Plan(None, [], [(None, xp.broadcast_to(arange(p, x), x.shape))])
    share = weights / xp.sum(weights, axis=-1, keepdims=True)
    seen = as_float(~xp.isnan(x), x)
    # Any centre and scale give the same estimates, so these are shared by a batch of weights and carry no derivative.
    _, centre, scale, _ = observed_margins(*stop_gradient((x, _common_to_members(share, x))))
    z = xp.where(seen > 0, x - centre[..., None, :], 0.0) / scale[..., None, :]

    def rows(a: Array, index: Array | None) -> Array:
        return a if index is None else xp.take(a, index, axis=-2)

    def sums(index: Array | None) -> Sums:
        kept, own = (a[..., :0, :] if index is None else rows(a, index) for a in (z, share[..., None]))
        return Sums(xp.sum(own, axis=-2), (own.mT @ kept)[..., 0, :], (kept * own).mT @ kept)

    parts = tuple(
        Group(
            rows(z, index),
            rows(share[..., None], index),
            cells,
            1 - xp.take_along_axis(rows(seen, index), cells, axis=-1),
        )
        for index, cells in groups
    )
    common = None
    if patterns:
        by_field = zip(zip(*map(sums, patterns), strict=True), (-2, -2, -3), strict=True)
        lacking = 1 - rows(seen, xp.concat([index[:1] for index in patterns]))
        common = Sums(*(xp.stack(field, axis=axis) for field, axis in by_field)), lacking
    coverage, first, second = ((share[..., None, :] @ a)[..., 0, :] for a in (seen, z, z * z))
    variance = (second / coverage - (first / coverage) ** 2) * scale**2
    independent = -xp.sum(coverage * (xp.log(2 * math.pi * variance) + 1), axis=-1) / 2
    return Incomplete(parts, sums(complete), common, centre, scale, coverage, independent)


def _gather(values: Array, index: Array) -> Array:
    """``values[..., index]`` for an index (..., rows, k) whose leading axes are batch axes too."""
    xp = namespace(values)
    flat = xp.reshape(index, (*index.shape[:-2], -1))
    if index.ndim == 2:
        taken = xp.take(values, flat, axis=-1)
    else:
        taken = xp.take_along_axis(values, xp.broadcast_to(flat, (*values.shape[:-1], flat.shape[-1])), axis=-1)
    return xp.reshape(taken, (*taken.shape[:-1], *index.shape[-2:]))


def _inverted(blocks: Array, empty: Array) -> tuple[Array, Array]:
    """The inverse and the log-determinant of the part of each block that is on ``empty`` cells."""
    xp, k, lacks = namespace(blocks), empty.shape[-1], empty > 0
    mask = lacks[..., :, None] & lacks[..., None, :]
    blocks = xp.where(mask, blocks, eye(k, blocks))
    inverses, log_dets = (1 / blocks, xp.log(blocks[..., 0, 0])) if k == 1 else inverse_and_log_det(blocks)
    return xp.where(mask, inverses, 0.0), log_dets


def _conditional(mean: Array, precision: Array, group: Group) -> tuple[Array, Array, Array, Array]:
    """For each row: z completed, the covariance of its empty cells, their flat positions, and log det K_MM."""
    xp, p, k = namespace(mean), mean.shape[-1], group.cells.shape[-1]
    pairs = xp.reshape(group.cells[..., :, None] * p + group.cells[..., None, :], (*group.cells.shape[:-1], k * k))
    blocks = _gather(xp.reshape(precision, (*precision.shape[:-2], p * p)), pairs)
    covariances, log_dets = _inverted(xp.reshape(blocks, (*blocks.shape[:-1], k, k)), group.empty)
    pull = (group.z - mean[..., None, :]) @ precision
    pull = xp.take_along_axis(pull, xp.broadcast_to(group.cells, (*pull.shape[:-1], k)), axis=-1)
    return group.z - scatter_sum(group.cells, (covariances @ pull[..., None])[..., 0], p), covariances, pairs, log_dets


def conditional_rows(
    z: Array, covariance: Array, empty: np.ndarray, size: int = 1, least: int = 1
) -> Iterator[tuple[np.ndarray, Any]]:
    """Row numbers and ``_conditional`` of centred rows that hold NaN, a few at a time, as if each took ``size``."""
    xp, precision = namespace(z), inverse(covariance)
    counts = empty.sum(axis=-1).reshape(-1, empty.shape[-2]).max(axis=0, initial=1)
    for rows in by_count(z, counts):
        pieces = slices(len(rows), max(size, counts[rows].max() ** 2), least, like=z)
        for s, some in zip(pieces, cut(xp.take(z, constant(rows, z), axis=-2), pieces, -2), strict=True):
            cells = constant(empty_first(empty[..., rows[s], :]), z)
            holes = xp.take_along_axis(as_float(xp.isnan(some), z), cells, axis=-1)
            group = Group(xp.where(xp.isnan(some), 0.0, some), None, cells, holes)
            yield rows[s], _conditional(xp.zeros_like(precision[..., 0]), precision, group)


def completed_rows(z: Array, covariance: Array, empty: np.ndarray) -> Array:
    """Centred rows with each empty cell replaced by its expectation given the rest of its row."""
    pieces = ((rows, found[0]) for rows, found in conditional_rows(z, covariance, empty))
    xp, (numbers, parts) = namespace(z), zip(*pieces, strict=True)
    return xp.take(xp.concat(parts, axis=-2), constant(np.argsort(np.concatenate(numbers)), z), axis=-2)


def _group_sums(mean: Array, precision: Array, group: Group) -> tuple[Array, ...]:
    """Sums over rows of the completed z, of z z', of the conditional covariances, and of log det K_MM."""
    xp, p = namespace(mean), mean.shape[-1]
    z, covariances, pairs, log_dets = _conditional(mean, precision, group)
    spread = covariances * group.share[..., None]
    spread = scatter_sum(
        xp.reshape(pairs, (*pairs.shape[:-2], -1)), xp.reshape(spread, (*spread.shape[:-3], -1)), p * p
    )
    return (
        (group.share.mT @ z)[..., 0, :],
        (z * group.share).mT @ z,
        xp.reshape(spread, (*spread.shape[:-1], p, p)),
        xp.sum(group.share[..., 0] * log_dets, axis=-1),
    )


def _pattern_sums(mean: Array, precision: Array, sums: Sums, empty: Array) -> tuple[Array, ...]:
    """The same from the sums of each pattern, all of whose rows are completed by one map, z ↦ A z + b."""
    xp, precision, share = namespace(mean), precision[..., None, :, :], sums.share[..., None]
    covariances, log_dets = _inverted(precision, empty)
    pull = covariances @ precision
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
    return _expectation(rows, mean, inverse_factor(covariance))


def _expectation(rows: Rows, mean: Array, factor: Array) -> tuple[Array, Array, Array]:
    xp = namespace(mean)
    if isinstance(rows, ByGroup):
        each = (_expectation(part, mean[..., g, :], factor[..., g, :, :]) for g, part in enumerate(rows.parts))
        means, scatters, log_likelihoods = zip(*each, strict=True)
        return xp.stack(means, axis=-2), xp.stack(scatters, axis=-3), xp.stack(log_likelihoods, axis=-1)
    precision = factor.mT @ factor
    sums: tuple[Any, ...] = rows.whole.first, rows.whole.second, 0.0, 0.0
    if rows.common is not None:
        sums = tuple(map(add, sums, _pattern_sums(mean, precision, *rows.common)))
    for group in rows.groups:
        size = math.prod(mean.shape[:-1]) * (4 * group.cells.shape[-1] ** 2 + mean.shape[-1])
        sums = tuple(map(add, sums, sum_over_rows(partial(_group_sums, mean, precision), group, size)))
    first, second, spread, log_dets = sums
    scatter, gap = second - outer(first, first), first - mean
    deviance = log_dets - 2 * xp.sum(xp.log(diagonal(factor)), axis=-1) + total(precision * (scatter + outer(gap, gap)))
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


def _is_regular(covariance: Array, factor: Array) -> Array:
    xp = namespace(factor)
    return xp.max(xp.sum(factor * factor, axis=-2) * diagonal(covariance), axis=-1) < 1 / singular_share(factor)


def _em_step(restrict: Restriction | None, state: Array, inputs: Any) -> tuple[Array, Array, Array, Any]:
    rows, warm, parameters = inputs
    mean, covariance = _unpack(state, rows)
    penalty: Any = 0.0
    if restrict is not None:
        units = outer(rows.scale, rows.scale)
        own, covariance, penalty, warm = restrict(rows.centre + mean * rows.scale, covariance * units, warm, parameters)
        mean, covariance = mean if own is None else (own - rows.centre) / rows.scale, covariance / units
    factor = inverse_factor(covariance)
    mean, scatter, log_likelihood = _expectation(rows, mean, factor)
    if restrict is None:  # This ends the search, which would otherwise follow rounding errors.
        log_likelihood = nan_unless(_is_regular(*stop_gradient((covariance, factor))), log_likelihood)
    return _pack(mean, scatter, rows), log_likelihood, penalty, warm


@kernel
def first_step(rows: Rows) -> tuple[Array, Array]:
    """The mean and scatter that are expected if columns are independent: a start that is always positive definite."""
    rows = stop_gradient(rows)
    zero = namespace(rows.scale).zeros_like(rows.coverage)
    mean, scatter, _ = expectation(rows, zero, eye(zero.shape[-1], zero) + zero[..., None])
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
    xp, units = namespace(rows.scale), outer(rows.scale, rows.scale)
    inputs = stop_gradient((rows, parameters))
    mean, scatter = start or first_step(rows)
    state = stop_gradient(_pack((mean - rows.centre) / rows.scale, scatter / units, rows))

    tick = ticker("EM")

    def height(log_likelihood: Array, penalty: Array) -> Array:
        if isinstance(frozen := inputs[0], ByGroup):
            log_likelihood = xp.sum(log_likelihood * frozen.n_obs, axis=-1) / xp.sum(frozen.n_obs, axis=-1)
        return log_likelihood - penalty / 2

    def step(state: Array, warm: Any) -> tuple[Array, Array, Any]:
        tick()
        state, log_likelihood, penalty, warm = _em_step(restrict, state, (inputs[0], warm, inputs[1]))
        return state, height(log_likelihood, penalty), warm

    tol = max(1e-9, 200 * epsilon(state)) if tol is None else tol
    found = fixed_point(step, state, stop_gradient(warm), tol, _MAX_ITER)
    live = (rows, found.warm, parameters)
    state = as_fixed_point(found.x, live, lambda state, inputs: _em_step(restrict, state, inputs)[0])
    mean, scatter = _unpack(state, rows)
    _, log_likelihood, penalty, _ = _em_step(restrict, state, live)
    # On the way to a singular matrix the steps shrink too, but each still raises the likelihood.
    rise = stop_gradient(height(log_likelihood, penalty)) - found.height
    converged, n_iter = found.converged & (rise < max(singular_share(state), _STILL_RISING, tol)), found.n_iter
    if isinstance(rows, ByGroup):
        converged, n_iter = converged[..., None], n_iter[..., None]
    return Completed(rows.centre + mean * rows.scale, scatter * units, log_likelihood, converged, n_iter, found.warm)


@kernel
def saturated(rows: Incomplete) -> Completed:
    return maximize(rows)
