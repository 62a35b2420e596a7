"""Polychoric correlations of many pairs at once, by maximum likelihood with the thresholds held fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from jaxmv._moments.bivariate_normal import Floats, excess, interval, log_rectangle

Indices = NDArray[np.intp]
Likelihood = Callable[[Floats, Indices], tuple[Floats, Floats, Floats]]
"""From Fisher's z and the pairs it is for, to their mean log-likelihoods and its first two derivatives in z."""

BATCH_CELLS = 2**15  # Enough to hide NumPy's overhead, and few enough to stay in cache.
# A pair whose shared rows are unlike its whole margins can have several peaks. Among 7,800 random small and sparse
# pairs, one start missed the highest peak only where the total variation distances summed to over 0.27.
UNLIKE_MARGIN = 0.2

_FAR = 50.0  # Stands for infinity: the quantile of the smallest float64 is −38.5.
_SMALL_CELL = 1e-8  # A difference of distribution functions has fewer than seven digits below this.
_TAIL_BATCH = 512
_LARGEST_Z = 12.0  # 1 − ρ is 8e-11.
_LARGEST_START = 0.9
_LARGEST_STEP = 1.0
_LAST_STEP = 1e-6  # Newton's method leaves an error near the square of its last step.
_ROUNDING = 1e-13  # Of a mean log-likelihood.
_OTHER_STARTS = (-2.0, -0.7, 0.7, 2.0)
_BITWISE_CELLS = 64  # Larger tables are faster to count a row at a time.
_WORDS_AT_ONCE = 128


@dataclass(frozen=True)
class Margin:
    """An ordinal column with k categories."""

    codes: NDArray[np.uint8]  # 0 to k − 1, and k for an empty cell.
    thresholds: Floats

    @cached_property
    def members(self) -> NDArray[np.uint64]:
        """The rows in each category, packed 64 to a word."""
        n, k = len(self.codes), len(self.thresholds) + 1
        bits = np.zeros((k, 8 * -(-n // 64)), dtype=np.uint8)
        bits[:, : -(-n // 8)] = np.packbits(self.codes == np.arange(k, dtype=np.uint8)[:, None], axis=1)
        return bits.view(np.uint64)


def polychoric_pairs(pairs: Sequence[tuple[Margin, Margin]], weights: Floats | None) -> Floats:
    """The correlation of each pair, all of which must have been observed together."""
    by_shape: dict[tuple[int, int], list[int]] = {}
    for index, (x, y) in enumerate(pairs):
        by_shape.setdefault((len(x.thresholds) + 1, len(y.thresholds) + 1), []).append(index)
    correlations = np.empty(len(pairs))
    for (rows, columns), members in by_shape.items():
        size = BATCH_CELLS // (rows * columns)
        for begin in range(0, len(members), size):
            batch = members[begin : begin + size]
            correlations[batch] = _solve([pairs[index] for index in batch], weights)
    return correlations


def _solve(pairs: Sequence[tuple[Margin, Margin]], weights: Floats | None) -> Floats:
    """Tables of one shape. The pair is the last axis of every array, since it is the longest."""
    shares = np.ascontiguousarray(np.moveaxis(_tables(pairs, weights), 0, -1), dtype=np.float64)
    shares /= shares.sum(axis=(0, 1))
    x, y = (_edges(side) for side in zip(*pairs, strict=True))
    (x_shares, x_scores), (y_shares, y_scores) = category_moments(x), category_moments(y)
    independent = x_shares[:, None] * y_shares

    def likelihood(z: Floats, which: Indices) -> tuple[Floats, Floats, Floats]:
        return _likelihood(z, *(np.take(array, which, axis=-1) for array in (shares, independent, x, y)))

    # To first order in ρ, the scores have covariance ρ times the product of their variances.
    attenuation = np.sum(x_shares * x_scores**2, axis=0) * np.sum(y_shares * y_scores**2, axis=0)
    start = np.sum(shares * x_scores[:, None] * y_scores, axis=(0, 1)) / np.maximum(attenuation, _ROUNDING)
    ends = np.stack([_likelihood_at_one(shares[:, ::-1], x, -y[::-1]), _likelihood_at_one(shares, x, y)])
    unlike = np.abs(shares.sum(axis=1) - x_shares).sum(axis=0) + np.abs(shares.sum(axis=0) - y_shares).sum(axis=0)
    return maximise(likelihood, start, ends, xlogy(shares, shares).sum(axis=(0, 1)), unlike / 2 > UNLIKE_MARGIN)


def _edges(margins: Sequence[Margin]) -> Floats:
    far = np.full((1, len(margins)), _FAR)
    return np.concatenate([-far, np.array([margin.thresholds for margin in margins]).T, far])


def _tables(pairs: Sequence[tuple[Margin, Margin]], weights: Floats | None) -> NDArray[np.number]:
    """The total weight in each cell, with shape (pair, row, column)."""
    rows, columns = (len(margin.thresholds) + 1 for margin in pairs[0])
    if weights is not None or rows * columns > _BITWISE_CELLS:
        return np.array([_table(x, y, weights) for x, y in pairs])
    tables = np.zeros((len(pairs), rows, columns))
    for begin in range(0, pairs[0][0].members.shape[1], _WORDS_AT_ONCE):
        words = slice(begin, begin + _WORDS_AT_ONCE)
        x, y = (np.array([margin.members[:, words] for margin in side]) for side in zip(*pairs, strict=True))
        for row in range(rows):
            tables[:, row] += np.bitwise_count(x[:, row, None] & y).sum(axis=-1, dtype=np.uint16)
    return tables


def _table(x: Margin, y: Margin, weights: Floats | None) -> NDArray[np.number]:
    rows, columns = len(x.thresholds) + 2, len(y.thresholds) + 2
    cells = x.codes * np.uint16(columns) + y.codes
    return np.bincount(cells, weights, rows * columns).reshape(rows, columns)[:-1, :-1]


def category_moments(edges: Floats) -> tuple[Floats, Floats]:
    """The probability and the mean of a standard normal between successive edges along the first axis."""
    log_probability, at_lower, at_upper = interval(edges[:-1], edges[1:], np.diff(edges, axis=0))
    return np.exp(log_probability), at_lower - at_upper


def _over_cells(corners: Floats) -> Floats:
    """Signed sums over each cell's corners, of a function that is zero on the table's border."""
    padded = np.zeros((corners.shape[0] + 2, corners.shape[1] + 2, corners.shape[2]))
    padded[1:-1, 1:-1] = corners
    strips = padded[1:] - padded[:-1]
    return strips[:, 1:] - strips[:, :-1]


def _corner_slopes(x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats]:
    """The logarithm of ``dΦ₂(x, y)/dz``, which is ``(1 − ρ²) φ₂(x, y)``, and its derivative in z."""
    cosh, sinh = np.cosh(z), np.sinh(z)
    residual = y * cosh - x * sinh
    return -(x**2 / 2 + np.log(2 * np.pi * cosh)) - residual**2 / 2, residual * (x * cosh - y * sinh) - np.tanh(z)


def _likelihood(z: Floats, shares: Floats, independent: Floats, x: Floats, y: Floats) -> tuple[Floats, Floats, Floats]:
    inner = x[1:-1, None], y[None, 1:-1]
    probability = independent + _over_cells(excess(*inner, z))
    small = probability < _SMALL_CELL
    probability[small] = 1
    log_slope, bend = _corner_slopes(*inner, z)
    slope = np.exp(log_slope)
    log_probability = np.log(probability)
    first, second = _over_cells(slope) / probability, _over_cells(slope * bend) / probability

    tails = np.flatnonzero(small & (shares > 0))
    for begin in range(0, len(tails), _TAIL_BATCH):
        cells = row, column, pair = np.unravel_index(tails[begin : begin + _TAIL_BATCH], shares.shape)
        log_probability[cells], first[cells], second[cells] = _tail_cells(
            x[[row, row + 1], pair], y[[column, column + 1], pair], z[pair]
        )
    value, score, curvature = (
        np.einsum("ijm,ijm->m", shares, term) for term in (log_probability, first, second - first**2)
    )
    return value, score, curvature


def _tail_cells(x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats, Floats]:
    """``log P``, ``P′ / P`` and ``P″ / P`` of cells whose probability P may underflow."""
    log_probability = log_rectangle(x, y, z)
    log_slope, bend = _corner_slopes(x[:, None], y[None], z)
    ratios = np.exp(log_slope - log_probability) * np.array([[1, -1], [-1, 1]])[..., None]
    return log_probability, ratios.sum(axis=(0, 1)), (ratios * bend).sum(axis=(0, 1))


def _likelihood_at_one(shares: Floats, x: Floats, y: Floats) -> Floats:
    """At ρ = 1 the two variables are one, and a cell is the overlap of its row's and its column's intervals."""
    lower, upper = np.maximum(x[:-1, None], y[:-1]), np.minimum(x[1:, None], y[1:])
    possible = ~np.any((shares > 0) & (upper <= lower), axis=(0, 1))
    lower, upper = lower[..., possible], upper[..., possible]
    log_probability = interval(lower, upper, np.maximum(upper - lower, 0))[0]
    values = np.full(len(possible), -np.inf)
    values[possible] = np.sum(shares[..., possible] * log_probability, axis=(0, 1))
    return values


def maximise(
    likelihood: Likelihood, start: Floats, ends: Floats, ceiling: Floats, doubtful: NDArray[np.bool_]
) -> Floats:
    """The correlation in [−1, 1] at which each pair's likelihood is greatest.

    ``start`` is a guess at it. ``ends`` holds the likelihoods at −1 and 1, which are approached too flatly for any
    iteration to arrive. ``ceiling`` is the likelihood of a perfect fit. ``doubtful`` pairs may have several peaks.
    """
    z = np.arctanh(np.clip(start, -_LARGEST_START, _LARGEST_START))
    values = np.full(len(z), -np.inf)
    at_end = ends.max(axis=0)
    unsolved = at_end < ceiling - _ROUNDING
    which = np.flatnonzero(unsolved)
    z[which], values[which] = _climb(likelihood, z[which], which)

    which = np.flatnonzero(unsolved & doubtful)
    for other in _OTHER_STARTS if len(which) else ():
        peaks, heights = _climb(likelihood, np.full(len(which), other), which)
        higher = heights > values[which] + _ROUNDING
        z[which[higher]], values[which[higher]] = peaks[higher], heights[higher]
    return np.where(at_end >= values - _ROUNDING, np.where(ends[1] >= ends[0], 1.0, -1.0), np.tanh(z))


def _climb(likelihood: Likelihood, z: Floats, which: Indices) -> tuple[Floats, Floats]:
    """A peak near each z, and its height: Newton's method inside a bracket.

    A Newton step must be at most half of the step before last. Otherwise the move is to the middle of the bracket, or
    by the largest step towards it. So the loop ends without an iteration limit.
    """
    peaks, heights = np.empty(len(z)), np.empty(len(z))
    active = np.arange(len(z))
    lower, upper = np.full(len(z), -_LARGEST_Z), np.full(len(z), _LARGEST_Z)
    last = before_last = np.full(len(z), 2 * _LARGEST_STEP)
    while len(active):
        value, score, curvature = likelihood(z, which[active])
        rising = np.where(score == 0, z < 0, score > 0)  # The score underflows on the plateau next to ±1.
        lower, upper = np.where(rising, z, lower), np.where(rising, upper, z)
        room = np.minimum(upper - lower, before_last / 2)
        trusted = (curvature < 0) & (np.abs(score) <= -curvature * room)
        bisection = np.clip((lower + upper) / 2 - z, -_LARGEST_STEP, _LARGEST_STEP)
        step = np.divide(-score, curvature, out=bisection, where=trusted)
        peaks[active], heights[active] = z + step, value + np.where(trusted, score * step / 2, 0)
        going = np.abs(step) > _LAST_STEP
        active, z, lower, upper = active[going], (z + step)[going], lower[going], upper[going]
        last, before_last = np.abs(step)[going], last[going]
    return peaks, heights
