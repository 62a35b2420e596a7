"""Correlation matrices of data without factors, for parallel analysis. They are drawn on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import to_numpy
from .._moments.coding import Coding
from .._moments.incomplete import arrange, maximize
from .._moments.overlap import FEWEST_ROWS
from .._moments.pairwise import observed_margins, repaired, shared_rows
from .._moments.patterns import plan_for
from .._moments.sample import standardized
from .weight_groups import WeightGroups

_AMPLE_ROWS = 500  # For each pair. With more, a correlation's distribution changes only in its scale.
_AMPLE_CELL = 50  # Expected rows in the rarest cell of a 2×2 table, whose log odds ratio is then normal.
_SHIFTED_FROM = 500  # Rows. Two of a hundred draws then seldom shift a pair of columns by the same lag.
# From so many rows, and columns for each row, a Wishart matrix's quantiles were within a third of 100 draws' error.
_WISHART_ROWS, _WISHART_COLUMNS = 50, 10
_EM_TOLERANCE = 1e-4  # Far below the sampling error of that many rows.


class Null(NamedTuple):
    draw: Callable[[np.random.Generator, int], np.ndarray]  # That many matrices with a correlation's eigenvalues.
    size: int  # About how many numbers one draw works on.


def _smaller_product(z: np.ndarray) -> np.ndarray:
    return z @ z.mT if z.shape[-2] < z.shape[-1] else z.mT @ z


def _unit_columns(x: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    if weights is None:
        z = x - x.mean(axis=-2, keepdims=True)
    else:
        z = (x - (weights / weights.sum() @ x)[..., None, :]) * np.sqrt(weights)[:, None]
    return z / np.sqrt(np.sum(z * z, axis=-2, keepdims=True))


def smaller_gram(x: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """The correlation matrix of complete rows or, if they are fewer than the columns, one with its eigenvalues."""
    return _smaller_product(_unit_columns(x, weights))


def wishart_factors(random: np.random.Generator, count: int, n: float, p: int) -> np.ndarray:
    """Cholesky factors of the scatter of n > p standard normal rows, by Bartlett's decomposition."""
    factors = np.tril(random.standard_normal((count, p, p)), -1)
    factors[:, range(p), range(p)] = np.sqrt(random.chisquare(n - 1 - np.arange(p), (count, p)) + 1e-300)
    return factors


def _wide_null(n: int, p: int) -> Null:
    """The rows' Gram matrix is a sum of p products u u', of unit vectors in d = n − 1 dimensions.

    A Wishart matrix on p (d + 2)/d degrees of freedom, scaled to a trace of p, has the same mean and variance, and its
    cost does not grow with p.
    """
    if n < _WISHART_ROWS or p < _WISHART_COLUMNS * n:
        return Null(lambda random, count: smaller_gram(random.standard_normal((count, n, p))), n * p)

    def wishart(random: np.random.Generator, count: int) -> np.ndarray:
        factors = wishart_factors(random, count, 1 + p * (n + 1) / (n - 1), n - 1)
        gram = factors @ factors.mT
        return gram * (p / np.linalg.trace(gram))[:, None, None]

    return Null(wishart, 4 * n * n)


def normal_null(n: float, p: int) -> Null:
    if n <= p:
        return _wide_null(round(n), p)

    def wishart(random: np.random.Generator, count: int) -> np.ndarray:
        factors = wishart_factors(random, count, n, p)
        return standardized(factors @ factors.mT)[0]

    return Null(wishart, 4 * p * p)


def weighted_normal_null(groups: WeightGroups, p: int) -> Null:
    """The scatter within each group is a Wishart matrix, and that between them comes from their means."""
    totals = groups.counts * groups.weights

    def within(random: np.random.Generator, count: int, n: int) -> np.ndarray:
        return wishart_factors(random, count, n, p).mT if n > p else random.standard_normal((count, n - 1, p))

    def draw(random: np.random.Generator, count: int) -> np.ndarray:
        means = random.standard_normal((count, len(totals), p)) / np.sqrt(groups.counts)[:, None]
        between = (means - (totals / totals.sum() @ means)[:, None]) * np.sqrt(totals)[:, None]
        parts = [np.sqrt(weight) * within(random, count, n) for n, weight in zip(*groups, strict=True)]
        z = np.concatenate([between, *parts], axis=1)
        return standardized(z.mT @ z)[0]

    return Null(draw, 8 * p * p)


def _cells_like(shares: np.ndarray, n: int) -> np.ndarray:
    """Which cells are seen in n rows, of which about these (p, p) ``shares`` show each pair of columns.

    Each column is seen with the probability that its linear regression on the earlier ones gives. That is exact for
    skipped blocks, dropping out, split ballots and cells that are empty at random.
    """
    random, coverage = np.random.default_rng(0), shares.diagonal()
    left, expected = shares - np.outer(coverage, coverage), np.tile(coverage[:, None], (1, n))
    seen = np.empty(expected.shape, bool)
    for j, probability in enumerate(expected):
        order = np.lexsort((random.random(n), probability.round(6)))  # A systematic sample keeps the totals.
        seen[j, order] = np.diff(np.floor(np.cumsum(probability[order].clip(0, 1)) + 0.5), prepend=0) > 0
        if left[j, j] > 0.1 / n:  # Otherwise earlier columns determine it, to within a fraction of a row.
            slopes = left[j + 1 :, j] / left[j, j]
            expected[j + 1 :] += np.outer(slopes, seen[j] - probability)
            left[j + 1 :, j + 1 :] -= np.outer(slopes, left[j, j + 1 :])
    return seen.T


class _Design(NamedTuple):
    """Made-up rows that stand for those behind some moments, which hold none."""

    seen: np.ndarray  # (n, p).
    weights: np.ndarray  # (n,).
    factors: np.ndarray  # (p, p). They give each correlation the variance that its own number of rows implies.

    @classmethod
    def of(cls, shared: np.ndarray, n_obs: float, groups: WeightGroups, ample: float) -> "_Design":
        """With no more rows than give each pair an ``ample`` number in a group."""
        weights = groups.at_most(n_obs * ample / shared.min()).of_each_row()
        seen = _cells_like(np.minimum(shared / n_obs, 1), len(weights))
        if (seen.T.astype(float) @ seen).min() < FEWEST_ROWS:
            seen[:FEWEST_ROWS] = True
        effective = ((seen.T * weights) @ seen) ** 2 / ((seen.T * weights**2) @ seen)
        factors = np.sqrt(effective / shared)
        np.fill_diagonal(factors, 1)
        return cls(seen, weights, factors)

    def noise(self, random: np.random.Generator, count: int) -> np.ndarray:
        """(count, p, n), with NaN in the empty cells."""
        return np.where(self.seen.T, random.standard_normal((count, *self.seen.T.shape)), np.nan)


def ordinal_null(n: float, groups: WeightGroups, coding: Coding, shared: np.ndarray | None) -> Null:
    """Independent normal variables cut at the data's thresholds, whose polychorics vary more than Pearson's."""
    from scipy.special import ndtr

    from .._moments.ordinal import correlations_once_cut

    cuts = [to_numpy(own) for own in coding.thresholds(None)]
    p, rarest = len(cuts), min((float(ndtr(-np.abs(own).min())) for own in cuts if len(own)), default=0.5)
    ample = max(_AMPLE_ROWS, 5 * p, _AMPLE_CELL / max(rarest**2, 1 / n))
    design = _Design.of(np.full((p, p), n) if shared is None else shared, n, groups, ample)
    weights = None if groups.are_even else design.weights

    def polychoric(random: np.random.Generator, count: int) -> np.ndarray:
        return correlations_once_cut(design.noise(random, count), cuts, coding.empty_cell, weights) * design.factors

    return Null(polychoric, 2 * p * (p + len(design.seen)))


def incomplete_null(n: float, groups: WeightGroups, shared: np.ndarray, kind: str) -> Null:
    """Independent normal variables whose pairs have ``shared`` rows, correlated by that ``kind`` of estimate."""
    design = _Design.of(shared, n, groups, max(_AMPLE_ROWS, 5 * len(shared)))
    seen, weights = design.seen.astype(float), design.seen.any(axis=1) * design.weights

    def pairwise(random: np.random.Generator, count: int) -> np.ndarray:
        z = np.nan_to_num(design.noise(random, count)).mT
        return repaired(shared_rows(z, seen, weights).correlation * design.factors)[0]

    def em(random: np.random.Generator, count: int) -> np.ndarray:
        plan = plan_for(seen, ~design.seen)
        with np.errstate(all="ignore"):
            found = [maximize(arrange(z.T, weights, plan), tol=_EM_TOLERANCE) for z in design.noise(random, count)]
        return standardized(np.stack([one.scatter for one in found]))[0] * design.factors

    return Null(em if kind == "em" else pairwise, 8 * seen.size)


def _shuffled(random: np.random.Generator, columns: np.ndarray, count: int) -> np.ndarray:
    """(count, p, n): each of the ``columns`` (p, n) in a random order.

    Long ones are shuffled once, and then shifted round by random lags. Each draw is still an exact shuffle, and
    correlations at different lags are uncorrelated.
    """
    p, n = columns.shape
    if n < _SHIFTED_FROM:
        return random.permuted(np.tile(columns, (count, 1, 1)), axis=-1)
    shifts = np.lib.stride_tricks.sliding_window_view(np.tile(random.permuted(columns, axis=-1), 2), n, axis=-1)
    return shifts[np.arange(p), random.integers(n, size=(count, p))]


def shuffled_null(x: np.ndarray, weights: np.ndarray | None = None) -> Null:
    """Each column's own values in a new order, with its empty cells and the rows' weights left where they are."""
    if not np.isnan(x).any():
        unit = np.ascontiguousarray(_unit_columns(x).T)

        def complete(random: np.random.Generator, count: int) -> np.ndarray:
            draws = _shuffled(random, unit, count).mT
            return _smaller_product(draws) if weights is None else smaller_gram(draws, weights)

        return Null(complete, x.size)
    weights = np.ones(len(x)) if weights is None else weights
    seen, _, _, z = observed_margins(x, weights)
    columns = [(rows, z[rows, j]) for j, rows in enumerate(map(np.flatnonzero, seen.T))]

    def pairwise(random: np.random.Generator, count: int) -> np.ndarray:
        draws = np.zeros((count, *x.T.shape))
        for j, (rows, values) in enumerate(columns):
            draws[:, j, rows] = _shuffled(random, values[None], count)[:, 0]
        with np.errstate(all="ignore"):
            # A shuffle can leave a rare column constant beside another, which must not spoil the other pairs.
            return repaired(np.nan_to_num(shared_rows(draws.mT, seen, weights).correlation))[0]

    return Null(pairwise, 2 * x.size)
