"""One group's rows, a few at a time. Sparse and mapped rows are dense in no more than a piece."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, constant, is_array, is_jax, take, to_numpy
from .._arrays.control import slices
from .._input.sparse import SparseRows
from .._moments.large_rows import MappedObservations
from .._moments.observations import Observations
from .._moments.patterns import empty_first, sort_rows

Where = slice | np.ndarray


def _some(a: Array, where: Where, axis: int) -> Array:
    if not isinstance(where, slice):
        return a[where] if isinstance(a, np.ndarray) and a.ndim == -axis else take(a, where, axis)
    return a if where.stop - where.start == a.shape[axis] else a[(..., where, *[slice(None)] * (-1 - axis))]


class Piece(NamedTuple):
    values: Array  # (..., rows, p), with NaN in empty cells.
    shares: Array  # (..., rows): of each row in the mean of all.
    squares: Array  # What each adds to the variance of that mean: counts add up, and weights are squared.
    cells: Array | None  # (..., rows, k): distinct columns, the empty ones among them. One row may stand for all.


class RowReader(NamedTuple):
    values: Any  # An array (..., n, p), or ``SparseRows``.
    shares: Array | None  # As in a ``Piece``. None if all are equal.
    squares: Array | None
    gaps: np.ndarray | None = None  # A bit for each empty cell, where those can be seen.
    incomplete: bool = False  # Whether the rows that count may have empty cells.

    @classmethod
    def of(cls, rows: Observations, *, incomplete: bool) -> "RowReader":
        (shares, squares), gaps = rows.totals.shares(), None
        if isinstance(rows, MappedObservations):
            gaps = rows.gaps
        elif rows.empty is not None:
            gaps = np.packbits(rows.empty, axis=-1)
        return cls(rows.blocks[0], shares, squares, gaps, incomplete)

    def in_numpy(self) -> "RowReader":
        return jax.tree.map(lambda a: to_numpy(a) if is_array(a) else a, self)

    def members(self, where: slice, depth: int) -> "RowReader":
        """Along the first of ``depth`` batch axes."""

        def own(a: Any, n_own_axes: int) -> Any:
            return a if a is None or a.ndim < depth + n_own_axes or a.shape[0] == 1 else a[where, ...]

        return RowReader(
            own(self.values, 2), own(self.shares, 1), own(self.squares, 1), own(self.gaps, 2), self.incomplete
        )

    def dense(self, where: Where) -> Array:
        """The values of some rows. Those that were left out for their empty cells have zeros."""
        if isinstance(self.values, SparseRows):
            return self.values.dense(where)
        values = _some(self.values, where, -2)
        return values if self.incomplete or self.gaps is None else np.nan_to_num(values)

    def _cells(self, where: Where) -> np.ndarray | None:
        p = self.values.shape[-1]
        if not self.incomplete:
            return None
        if self.gaps is None:
            return np.broadcast_to(np.arange(p), (len(np.arange(self.values.shape[-2])[where]), p))
        empty = np.unpackbits(self.gaps[..., where, :], axis=-1, count=p) > 0
        if empty.ndim == 2 and empty[0].any() and (empty == empty[0]).all():
            return empty_first(empty[:1])
        return empty_first(empty & ~empty.all(axis=-1, keepdims=True))  # A wholly empty row has no weight.

    def read(self, where: Where, like: Array) -> Piece:
        values, cells, n = self.dense(where), self._cells(where), self.values.shape[-2]
        if self.shares is None:
            shares, squares = (constant(np.full(values.shape[-2], share), like) for share in (1 / n, 1 / n**2))
        else:
            shares, squares = _some(self.shares, where, -1), _some(self.squares, where, -1)
        return Piece(values, shares, squares, None if cells is None else constant(cells, like))

    def most_empty(self, where: Where = slice(None)) -> int:
        """How many cells one of these rows may lack."""
        p = self.values.shape[-1]
        if not self.incomplete or self.gaps is None:
            return p * self.incomplete
        return int((np.bitwise_count(self.gaps[..., where, :]).sum(axis=-1, dtype=int) % p).max(initial=0))

    def pieces(self, size: int, like: Array) -> Iterator[Piece]:
        """All rows, as if each took ``size`` numbers, and as many again for each empty cell."""
        n, p = self.values.shape[-2:]

        def cut(count: int, k: int) -> list[slice]:
            return slices(count, size * (1 + k), 1 + 2 * p // (1 + k), like)  # Each must repay a product of order p.

        if is_jax(like) and not self.incomplete:  # XLA has its own plan, and may have them sharded.
            yield self.read(slice(0, n), like)
        elif not self.incomplete or self.gaps is None or self.gaps.ndim > 2 or is_jax(like):
            yield from (self.read(where, like) for where in cut(n, self.most_empty()))
        else:
            complete, common, groups = sort_rows(like, self.gaps, p)
            for numbers in (complete, *common, *groups):
                yield from (self.read(numbers[where], like) for where in cut(len(numbers), self.most_empty(numbers)))


class Runs(NamedTuple):
    """Rows in runs of one length, each within a cluster, so that one product sums them all."""

    rows: np.ndarray  # (runs, length): their numbers.
    is_real: np.ndarray  # The same shape: false where a run is only filled up.
    clusters: np.ndarray  # (runs,).

    @classmethod
    def of(cls, clusters: np.ndarray, longest: int) -> "Runs":
        order, sizes = np.argsort(clusters, kind="stable"), np.bincount(clusters)
        length = min(longest, math.ceil(len(clusters) / np.count_nonzero(sizes)))
        counts = -(-sizes // length)
        owners = np.repeat(np.arange(len(sizes)), counts)
        places = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners])[:, None] * length + np.arange(length)
        is_real = places < sizes[owners, None]
        return cls(order[(np.cumsum(sizes) - sizes)[owners, None] + places * is_real], is_real, owners)

    def some(self, where: Where) -> "Runs":
        return Runs(self.rows[where], self.is_real[where], self.clusters[where])
