"""Correlation matrices of data without factors, for parallel analysis. They are drawn on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import to_numpy
from .._moments.coding import Coding
from .._moments.pairwise import observed_margins, repaired, shared_rows
from .._moments.sample import standardized


class Null(NamedTuple):
    draw: Callable[[np.random.Generator, int], np.ndarray]  # That many matrices with a correlation's eigenvalues.
    size: int  # About how many numbers one draw works on.


def _smaller_product(z: np.ndarray) -> np.ndarray:
    return z @ z.mT if z.shape[-2] < z.shape[-1] else z.mT @ z


def _unit_columns(x: np.ndarray) -> np.ndarray:
    z = x - x.mean(axis=-2, keepdims=True)
    return z / np.sqrt(np.sum(z * z, axis=-2, keepdims=True))


def smaller_gram(x: np.ndarray) -> np.ndarray:
    """The correlation matrix of complete rows or, if they are fewer than the columns, one with its eigenvalues."""
    return _smaller_product(_unit_columns(x))


def normal_null(n: float, p: int) -> Null:
    if n <= p:
        return Null(lambda random, count: smaller_gram(random.standard_normal((count, round(n), p))), round(n) * p)

    def wishart(random: np.random.Generator, count: int) -> np.ndarray:
        """By Bartlett's decomposition, so that the cost does not grow with n."""
        factor = np.tril(random.standard_normal((count, p, p)), -1)
        factor[:, range(p), range(p)] = np.sqrt(random.chisquare(n - 1 - np.arange(p), (count, p)) + 1e-300)
        return standardized(factor @ factor.mT)[0]

    return Null(wishart, 4 * p * p)


def ordinal_null(n: float, coding: Coding) -> Null:
    """Independent normal variables cut at the data's thresholds, whose polychorics vary more than Pearson's."""
    from .._moments.ordinal import correlations_once_cut

    cuts = [to_numpy(own) for own in coding.thresholds(None)]
    shape = len(cuts), round(n)
    return Null(
        lambda random, count: correlations_once_cut(random.standard_normal((count, *shape)), cuts, coding.empty_cell),
        2 * shape[0] * sum(shape),
    )


def shuffled_null(x: np.ndarray) -> Null:
    """Each column's own values in a new order, with its empty cells left where they are."""
    ones = np.ones(len(x))
    if not np.isnan(x).any():
        unit = np.ascontiguousarray(_unit_columns(x).T)
        return Null(
            lambda random, count: _smaller_product(random.permuted(np.tile(unit, (count, 1, 1)), axis=-1).mT),
            8 * x.size,
        )
    seen, _, _, z = observed_margins(x, ones)
    columns = [(rows, z[rows, j]) for j, rows in enumerate(map(np.flatnonzero, seen.T))]

    def pairwise(random: np.random.Generator, count: int) -> np.ndarray:
        draws = np.zeros((count, *x.T.shape))
        for j, (rows, values) in enumerate(columns):
            draws[:, j, rows] = random.permuted(np.broadcast_to(values, (count, len(rows))), axis=1)
        with np.errstate(all="ignore"):
            return np.nan_to_num(repaired(shared_rows(draws.mT, seen, ones).correlation)[0])

    return Null(pairwise, 8 * x.size)
