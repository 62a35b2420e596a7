"""``Observations`` that must not become one dense array: sparse rows, and a memory map with empty cells."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays.arrays import NUMPY, Array, to_numpy
from .._input import checks
from .._input.pieces import is_mapped, row_slices
from .._input.sparse import SparseRows, check_no_derivative, csr, with_values
from .._input.tables import Table, check_finite, columns_with
from .dependence import find_basis
from .incomplete import Completed, Incomplete
from .mapped import Standardized, arrange_in_pieces, mean_and_scatter_of_used, packed_gaps, pairs_in_pieces
from .moments import Moments
from .observations import NO_VALUES, TOLD_TO_RAISE, Observations, moments_from
from .operators import is_wide
from .pairwise import Pairs
from .sparse import sparse_mean_and_scatter

_NO_SPARSE_GAPS = (
    "{argument} has empty cells in {columns}, and beside sparse rows they cannot be estimated. "
    'Drop their rows with `missing="listwise"`, or make the rows dense with `.toarray()`.'
)
_SAMPLED_ROWS = 2000  # Or five for each column. Among so many a map is searched for columns that others determine.


class SparseObservations(Observations):
    """Every table is sparse."""

    @cached_property
    def blocks(self) -> list[Array]:
        return [table.values for table in self.tables.values()]

    def _moments(self) -> Moments:
        from scipy.sparse import hstack

        first, *others = self.blocks
        x = SparseRows(hstack([block.matrix for block in self.blocks], "csr", float)) if others else first
        weights = self.totals.relative
        with np.errstate(all="ignore"):
            mean, scatter = sparse_mean_and_scatter(x, np.ones(x.shape[0]) if weights is None else to_numpy(weights))
        return moments_from(self.work.array(mean), self.work.array(scatter), self.totals.n_obs, self.totals.weight)

    def resolve(self, missing: str, *, part: bool = False) -> tuple[Observations, str]:
        for argument, table in self.tables.items():
            check_finite(table, argument)
        n, p = self.blocks[0].shape[0], sum(block.shape[1] for block in self.blocks)
        lacking = sum(np.bincount(block.cells_with("isnan")[0], minlength=n) for block in self.blocks)
        if not np.any(lacking):
            return self, "complete"
        holes = np.where(lacking < p, lacking, 0)
        if holes.any() and missing != "listwise":
            mask = np.concatenate([columns_with("isnan", block) for block in self.blocks])
            self.refuse(mask, TOLD_TO_RAISE if missing == "raise" else _NO_SPARSE_GAPS)
        tables = {argument: _without_nan(table) for argument, table in self.tables.items()}
        n_missing = self.work.xp.sum(self._counting(holes), axis=-1)
        counts = self._counting(lacking == 0)
        return dataclasses.replace(self, tables=tables, counts=counts, n_missing=n_missing), "complete"


def _without_nan(table: Table) -> Table:
    matrix = table.values.matrix
    return dataclasses.replace(table, values=SparseRows(with_values(matrix, np.nan_to_num(matrix.data))))


@dataclasses.dataclass(frozen=True)
class MappedObservations(Observations):
    """One table in a memory map. Beside p×p sums, memory holds a few numbers for each row and a bit for each cell."""

    gaps: np.ndarray | None = None  # Those bits, once the rows are known to have empty cells.

    @property
    def _relative(self) -> np.ndarray:
        return self.weights_and_size()[0]

    @cached_property
    def standardized(self) -> Standardized:
        return Standardized.of(self.blocks[0], self._relative)

    def _moments(self) -> Moments:
        if self.gaps is None:
            return super()._moments()
        mean, scatter = mean_and_scatter_of_used(self.blocks[0], self._relative)
        return moments_from(mean, scatter, self.totals.n_obs, self.totals.weight)

    def resolve(self, missing: str, *, part: bool = False) -> tuple[Observations, str]:
        ((argument, table),), p = self.tables.items(), self.blocks[0].shape[1]
        check_finite(table, argument)
        gaps = packed_gaps(self.blocks[0])
        lacking = np.bitwise_count(gaps).sum(axis=1, dtype=np.int32)
        blank = lacking == p
        if not part:
            self.refuse(np.unpackbits(np.bitwise_and.reduce(gaps), count=p) > 0, NO_VALUES)
        holes = np.unpackbits(np.bitwise_or.reduce(gaps[~blank]), count=p) > 0
        if missing == "raise":
            self.refuse(holes, TOLD_TO_RAISE)
        complete = missing == "listwise" or not holes.any()
        counts, n_missing = self._counting(lacking == 0 if complete else ~blank), self._counting(~blank) @ lacking
        rows = dataclasses.replace(self, counts=counts, n_missing=n_missing, gaps=gaps)
        if complete:
            return rows, "complete"
        if np.count_nonzero(rows._relative) < 2:
            rows.check_variances(np.zeros(0), 0)
        rows.refuse(~(rows.standardized.scale > 0), checks.CONSTANT)
        return rows, self._treatment(missing)

    @cached_property
    def pairs(self) -> Pairs:
        return pairs_in_pieces(self.standardized, self._relative, np.asarray(self.totals.squares))

    @cached_property
    def incomplete(self) -> Incomplete:
        assert self.gaps is not None
        return arrange_in_pieces(self.standardized, self._relative, self.gaps)

    def _may_have_relations(self, *, by_em: bool) -> bool:
        """Whether some columns determine another in a sample of the rows, as they must if they do in all."""
        x, used = self.blocks[0], np.flatnonzero(self._relative)
        size, p = max(_SAMPLED_ROWS, 5 * x.shape[1]), x.shape[1]
        sample = np.sort(np.random.default_rng(0).choice(used, min(size, len(used)), replace=False))
        basis = find_basis(x[sample].astype(float), np.ones(len(sample)), np.zeros(p, bool), np.zeros(p), by_em=by_em)
        return any(relation.slopes.any() for relation in basis.relations)

    def _loaded(self) -> Observations:
        return Observations(self.work, self.tables, self.weights, self.counts, empty=np.isnan(self.blocks[0]))

    def _pairwise(self) -> tuple[Array, Array, Array]:
        return self._loaded()._pairwise() if self._may_have_relations(by_em=False) else super()._pairwise()

    def _unrestricted(self) -> Completed:
        found = super()._unrestricted()
        return self._loaded()._unrestricted() if not found.converged and self._may_have_relations(by_em=True) else found


def _as_sparse(table: Table, argument: str) -> Table:
    if table.is_sparse:
        return table
    check_no_derivative(table.values)
    if table.values.ndim != 2:
        raise ValueError(f"Beside sparse rows, `{argument}` must be one table, but its shape is {table.shape}.")
    return dataclasses.replace(table, values=SparseRows(csr(to_numpy(table.values), dtype=float)))


def read_observations(tables: dict[str, Table], weights: Any, counts: Any, **options: Any) -> Observations:
    """As ``Observations.read``, for a caller that needs their moments, and never their ``values``."""
    if any(table.is_sparse for table in tables.values()):
        rows = Observations.read(tables, weights, counts, **options | {"uncompiled": True})
        check_no_derivative((rows.weights, rows.counts))
        tables = {argument: _as_sparse(table, argument) for argument, table in tables.items()}
        return SparseObservations(rows.work, tables, rows.weights, rows.counts)
    rows, (table, *others) = Observations.read(tables, weights, counts, **options), tables.values()
    if others or not is_mapped(table.values) or rows.work.xp is not NUMPY or rows.batch:
        return rows
    n, p = table.shape
    if is_wide(n, p, checks.MAX_VARIABLES) or len(row_slices(n, p)) == 1:
        return rows
    return MappedObservations(rows.work, tables, rows.weights, rows.counts)
