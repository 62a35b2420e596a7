"""The normal likelihood of one group's rows, around a fit: each row's score, and the information.

A parameter moves Σ by c (a b' + b a'). With u = Σ⁻¹ y, a row's score is then c (a'u b'u − a'Σ⁻¹b). Empty cells make
u uncertain, with covariance N = F'F for a few rows F. The score is its expectation, and the information is that of
complete rows less the variance of their scores (Louis, 1982). Rows with empty cells are the host's.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, is_jax, namespace, take
from .._arrays.control import slices
from .._arrays.linalg import cholesky, inverse_factor
from .._moments.incomplete import conditional_rows
from .._report.progress import progress
from .._structured.layout import Directions
from .._structured.likelihood import Derivatives, own_traces, traces
from .._structured.matrices import Tangents, entries
from .rows import SampledRows
from .summed_traces import summed_traces

_COMMON = 150  # Rows with the same empty cells, which take as long apart as the lookups of their sums do.
_ROWS_FOR_ONE = 10  # Of a matrix product, that take as long as one row with empty cells.
_STACKED = 2**26  # Numbers held for a block of rows, where each block costs a pass over all pairs of parameters.


class _Block(NamedTuple):
    where: slice | np.ndarray
    gradients: Array  # u, of −log density in the row, between the columns: (rows, columns).
    unseen: np.ndarray | None = None  # F: (rows, k, columns), or one for all the rows.


class _Patterns(NamedTuple):
    """Row numbers."""

    complete: np.ndarray
    common: list[np.ndarray]  # For each pattern of empty cells that many rows share.
    rare: np.ndarray


def missing_work(empty: np.ndarray) -> int:
    """About how many rows of a matrix product the missing information of these ``empty`` cells takes."""
    return _ROWS_FOR_ONE * int(empty.any(axis=-1).sum())


class RowLikelihood:
    """Its derivatives are those of −2 log-likelihood, for one observation.

    Args:
        tangents: Of the model. If it has means, they are of the variables less their fitted means.
        origin: What the rows are centred on.
    """

    def __init__(self, tangents: Tangents, origin: Array, rows: SampledRows) -> None:
        self.tangents, self.origin, self.rows = tangents, origin, rows
        factor = inverse_factor(tangents.covariance)
        whitened = factor @ tangents.columns
        self._weighted, self._precision = factor.mT @ whitened, whitened.mT @ whitened

    @property
    def _inverse(self) -> Array:
        """Σ⁻¹, since the first columns are those of the identity."""
        return self._weighted[:, : self._weighted.shape[0]]

    def _gradients(self, centred: Array) -> Array:
        p = centred.shape[-1]
        gradients = centred @ self._weighted[:p, :]
        return gradients if self._weighted.shape[0] == p else gradients + self._weighted[p, :]

    @cached_property
    def _patterns(self) -> _Patterns:
        empty = self.rows.empty
        assert empty is not None
        lacks, counted = empty.any(axis=1), self.rows.shares > 0
        partial = np.flatnonzero(lacks & counted)
        bits = np.ascontiguousarray(np.packbits(empty[partial], axis=1))
        _, patterns, counts = np.unique(bits.view(f"V{bits.shape[1]}")[:, 0], return_inverse=True, return_counts=True)
        common = [partial[patterns == pattern] for pattern in np.flatnonzero(counts >= _COMMON)]
        return _Patterns(np.flatnonzero(~lacks & counted), common, partial[counts[patterns] < _COMMON])

    def _complete(self, size: int) -> Iterator[_Block]:
        """The complete rows in pieces, as if each took ``size`` numbers."""
        values = self.rows.values
        whole = None if self.rows.empty is None else self._patterns.complete
        count = values.shape[0] if whole is None else len(whole)
        for some in [slice(None)] if is_jax(values) else slices(count, size, like=values):
            where = some if whole is None else whole[some]
            yield _Block(where, self._gradients(values[where, :] - self.origin))

    def _rare(self, numbers: np.ndarray, size: int, least: int = 1) -> Iterator[_Block]:
        """The same of some rows with empty cells, each with its own F."""
        if not len(numbers):
            return
        assert self.rows.empty is not None
        centred, empty = self.rows.values[numbers] - self.origin, self.rows.empty[numbers]
        p, size = empty.shape[1], max(size, self._precision.size)
        pieces = conditional_rows(centred, self.tangents.covariance[:p, :p], empty, size, least)
        for some, (filled, covariances, pairs, _) in pieces:
            k = covariances.shape[-1]
            padding = np.eye(k) * (covariances.diagonal(0, 1, 2) == 0)[:, None, :]
            roots = cholesky(covariances + padding) - padding
            yield _Block(numbers[some], self._gradients(filled), roots.mT @ self._weighted[pairs[:, :: k + 1] // p])

    def _common(self, numbers: np.ndarray, size: int) -> Iterator[_Block]:
        """The same of rows that lack the same cells, and so share one F."""
        assert self.rows.empty is not None
        cells = np.flatnonzero(self.rows.empty[numbers[0]])
        factor = inverse_factor(self._inverse[np.ix_(cells, cells)])
        unseen = factor @ self._weighted[cells]
        for some in slices(len(numbers), size):
            centred = np.nan_to_num(self.rows.values[numbers[some]] - self.origin)
            lacking = centred @ self._inverse[: centred.shape[1], cells] @ factor.T
            yield _Block(numbers[some], self._gradients(centred) - lacking @ unseen, unseen[None])

    def _blocks(self, size: int) -> Iterator[_Block]:
        yield from self._complete(size)
        if self.rows.empty is not None:
            for numbers in self._patterns.common:
                yield from self._common(numbers, size)
            yield from self._rare(self._patterns.rare, size)

    def _shares_of(self, where: slice | np.ndarray, unseen: np.ndarray) -> np.ndarray:
        """Of the rows that each F serves."""
        return self.rows.shares[where].reshape(len(unseen), -1).sum(axis=-1)

    @cached_property
    def _sums(self) -> tuple[Array, Array]:
        """The means of u u' and of N."""
        products = unknown = 0 * self._precision
        for where, gradients, unseen in self._blocks(4 * self._precision.shape[0]):
            shares = self.rows.shares[where][:, None]
            products = products + (gradients * shares).mT @ gradients
            if unseen is not None:
                rooted = (unseen * self._shares_of(where, unseen)[:, None, None] ** 0.5).reshape(-1, unseen.shape[-1])
                unknown = unknown + rooted.T @ rooted
        return products, unknown

    @cached_property
    def _completed(self) -> Derivatives:
        return Derivatives(None, self._precision, self._precision - sum(self._sums), self.tangents)

    def gradient(self, which: Directions) -> Array:
        return self._completed.gradient(which)

    def _missing_in_common(self, numbers: np.ndarray, *, observed: bool) -> tuple[np.ndarray, np.ndarray]:
        """The two matrices whose ``traces`` are the missing information in rows that lack the same cells."""
        shares, blocks = self.rows.shares, list(self._common(numbers, 4 * len(self._precision)))
        products = sum((gradients.T * shares[where]) @ gradients for where, gradients, _ in blocks if observed)
        unseen: Array = blocks[0].unseen
        unknown = unseen[0].T @ unseen[0]
        return unknown, shares[numbers].sum() / 2 * unknown + products

    def _missing_in_rare(self, rows: Directions, columns: Directions, *, observed: bool) -> np.ndarray:
        """In the rows with rare patterns: half the ``traces`` of N + u u' with itself, less those of u u' alone."""
        rare, all_gradients = self._patterns.rare, []

        def roots() -> Iterator[np.ndarray]:
            least = max(_STACKED // (2 * self._precision.size), 1)
            blocks = self._rare(rare, 1, least)
            for where, gradients, unseen in progress(blocks, "Information", total=len(rare) // least + 1):
                weights = self.rows.shares[where, None] ** 0.25
                all_gradients.append(gradients * weights)
                root = np.concatenate([unseen, gradients[:, None, :]], axis=1) if observed else unseen
                yield root * weights[..., None]

        lost = summed_traces(roots(), rows, columns)
        if observed:
            assert rows is columns
            lost -= _sum_of_squares(2**0.5 * rows.c * u.take(rows.a, -1) * u.take(rows.b, -1) for u in all_gradients)
        return lost

    def _missing_information(self, rows: Directions, columns: Directions, *, observed: bool) -> np.ndarray:
        """The mean covariance of the complete rows' scores, given the cells that are seen.

        Unless it is ``observed``, it is only the part that the pattern of empty cells decides.
        """
        lost: Array = self._missing_in_rare(rows, columns, observed=observed) if len(self._patterns.rare) else 0.0
        for numbers in progress(self._patterns.common, "Information"):
            lost += traces(*self._missing_in_common(numbers, observed=observed), rows, columns)
        return lost

    def information(self, rows: Directions, columns: Directions) -> Array:
        """The expected Hessian, given which cells are empty."""
        if self.rows.empty is None:
            return traces(self._precision, self._precision, rows, columns)
        first_order = traces(self._precision, self._precision - 2 * self._sums[1], rows, columns)
        return first_order + 2 * self._missing_information(rows, columns, observed=False)

    def own_information(self, which: Directions) -> Array:
        """Its diagonal."""
        own = own_traces(self._precision, self._precision - 2 * self._sums[1], which)
        for where, _, unseen in () if self.rows.empty is None else self._blocks(8 * len(which.a)):
            if unseen is not None:
                unknown = unseen.mT @ unseen
                own = own + self._shares_of(where, unseen) @ own_traces(unknown, unknown, which)
        return own

    def hessian(self, which: Directions) -> Array:
        complete = self._completed.hessian(which)
        return (
            complete
            if self.rows.empty is None
            else complete - 2 * self._missing_information(which, which, observed=True)
        )

    def scores(self, which: Directions, *, centred: bool = False) -> Iterator[Array]:
        """Of the log-likelihood, as ``SampledRows.by_unit`` gives them, for some rows at a time."""
        a, b, c = which
        expected = entries(self._precision - self._completed.misfit if centred else self._precision, a, b)
        for where, gradients, unseen in self._blocks(len(a)):
            products = take(gradients, a, -1) * take(gradients, b, -1) - expected
            if unseen is not None:
                products += entries(unseen.mT @ unseen, a, b)
            yield self.rows.by_unit(products * constant(c, products), where)


def _sum_of_squares(parts: Iterable[Array]) -> Array:
    """The sum of x'x. Short parts are joined first, since each product costs several passes over its result."""
    result: Array = None
    waiting: list[Array] = []

    def with_waiting() -> Array:
        x = namespace(waiting[0]).concat(waiting) if len(waiting) > 1 else waiting[0]
        return x.mT @ x if result is None else result + x.mT @ x

    for part in parts:
        if sum(x.shape[0] for x in waiting) >= min(2 * part.shape[1], _STACKED / max(part.shape[1], 1)):
            result, waiting = with_waiting(), []
        waiting.append(part)
    return with_waiting()


def variance_of(scores: Iterator[Array], rows: SampledRows) -> Array:
    """Of the mean score of one group."""
    if rows.clusters is None:
        return _sum_of_squares(scores)
    totals: Array = sum(scores)
    return totals.mT @ totals
