"""Sums over rows with empty cells that are read a few at a time, as from a memory map, and are never copied whole."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from .._input.pieces import row_slices
from .incomplete import Group, Incomplete, Sums, start_from
from .pairwise import Pairs, PairSums
from .patterns import empty_first, sort_rows

_LEAST_ROWS = 8  # In a piece. With fewer, the work on its sums would outweigh that on its cells.


class Standardized(NamedTuple):
    """Rows ``x`` (n, p), with the weighted margins of the cells that they have."""

    x: np.ndarray
    mean: np.ndarray
    scale: np.ndarray  # With divisor n. It is zero for a constant, and NaN for a column without values.
    coverage: np.ndarray  # The share of the weight in the rows that show each column.

    @classmethod
    def of(cls, x: np.ndarray, weights: np.ndarray) -> "Standardized":
        n, p = x.shape
        origin, (size, first, second) = np.full(p, np.nan), np.zeros((3, p))
        with np.errstate(all="ignore"):
            for where in row_slices(n, p, _LEAST_ROWS):
                own = weights[where]
                rows, own = (x[where], own) if own.all() else (x[where][own != 0], own[own != 0])
                if (unmet := np.isnan(origin)).any():  # One of its own values, which is exact for a constant.
                    origin[unmet] = np.fmax.reduce(rows[:, unmet], initial=np.nan, dtype=float)
                centred = rows - origin
                empty = np.isnan(centred)
                centred[empty] = 0
                size += own @ ~empty
                first += own @ centred
                second += own @ np.square(centred, out=centred)
            offset = first / size
            return cls(x, origin + offset, np.sqrt(np.maximum(second / size - offset**2, 0)), size / weights.sum())

    def rows(self, which: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their standardised cells, with zero in the empty ones, and the mask of those."""
        z = self.x[which] - self.mean
        z *= 1 / self.scale
        empty = np.isnan(z)
        z[empty] = 0
        return z, empty

    def slices(self) -> list[slice]:
        return row_slices(len(self.x), self.x.shape[1], _LEAST_ROWS)

    def split(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Row numbers, in pieces large enough to repay a pass over a p×p matrix."""
        p = self.x.shape[1]
        return [numbers[where] for where in row_slices(len(numbers), p, p)]

    def skewness_and_kurtosis(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each column."""
        third, fourth = np.zeros((2, self.x.shape[1]))
        for where in self.slices():
            z = self.rows(where)[0]
            squares = z * z
            third += weights[where] @ (squares * z)
            fourth += weights[where] @ (squares * squares)
        size = self.coverage * weights.sum()
        return third / size, fourth / size


def packed_gaps(x: np.ndarray) -> np.ndarray:
    """The mask of empty cells, with a bit for each."""
    return np.concatenate([np.packbits(np.isnan(x[where]), axis=1) for where in row_slices(*x.shape)])


def _sums(table: Standardized, share: np.ndarray, numbers: np.ndarray) -> Sums:
    p = table.x.shape[1]
    first, second = np.zeros(p), np.zeros((p, p))
    for some in table.split(numbers):
        z = table.rows(some)[0]
        first += share[some] @ z
        second += (z.T * share[some]) @ z
    return Sums(share[numbers].sum(keepdims=True), first, second)


def mean_and_scatter_of_used(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the rows that have weight. NaN for a column in which one of those is not finite."""
    table = Standardized.of(x, weights)
    with np.errstate(all="ignore"):
        sums = _sums(table, weights / weights.sum(), np.flatnonzero(weights))
        return table.mean, (sums.second - np.outer(sums.first, sums.first)) * np.outer(table.scale, table.scale)


def pairs_in_pieces(table: Standardized, weights: np.ndarray, squares: np.ndarray) -> Pairs:
    n, p = table.x.shape
    sums, shared_squares = np.zeros((len(PairSums._fields), p, p)), np.zeros((p, p))
    for where in row_slices(n, p, p):
        z, empty = table.rows(where)
        seen = 1.0 - empty
        sums += PairSums.of(z, seen, weights[where])
        shared_squares += (seen.T * squares[where]) @ seen
    return Pairs(table.mean, table.scale, PairSums(*sums), shared_squares)


@jax.tree_util.register_static
class _Groups:
    """The rows that have no common pattern. Each step of EM reads them again."""

    def __init__(self, table: Standardized, share: np.ndarray, groups: list[np.ndarray]) -> None:
        self.table, self.share = table, share
        self.pieces = [some for numbers in groups for some in table.split(numbers)]

    def __iter__(self) -> Iterator[Group]:
        for numbers in self.pieces:
            z, empty = self.table.rows(numbers)
            cells = empty_first(empty)
            yield Group(z, self.share[numbers, None], cells, np.take_along_axis(empty, cells, axis=1).astype(float))


def arrange_in_pieces(table: Standardized, weights: np.ndarray, bits: np.ndarray) -> Incomplete:
    """As ``arrange``, from the ``packed_gaps`` of the rows."""
    share = weights / weights.sum()
    complete, patterns, groups = sort_rows(table.x, bits, table.x.shape[1])
    common = None
    if patterns:
        sums = Sums(*map(np.stack, zip(*(_sums(table, share, numbers) for numbers in patterns), strict=True)))
        common = sums, np.isnan(table.x[[numbers[0] for numbers in patterns]]).astype(float)
    independent = -table.coverage @ (np.log(2 * np.pi * table.scale**2) + 1) / 2
    whole, rest = _sums(table, share, complete), _Groups(table, share, groups)
    start = start_from(*_sums(table, share, np.arange(len(share)))[1:], table.coverage)
    return Incomplete(rest, whole, common, table.mean, table.scale, table.coverage, start, np.asarray(independent))
