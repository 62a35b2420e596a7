"""The thresholds, means and covariances that a table implies, and their Jacobian, on the host.

With scale factors δ, which are one for continuous variables, a threshold τ is fitted by δ(τ − μ) and a covariance
by δᵢδⱼΣᵢⱼ. A loading moves at most p covariances, so the Jacobian is sparse.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._model.parameter_table import SCALE, THRESHOLD, ParameterTable, Row
from .layout import Directions, Layout, directions_of
from .likelihood import traces
from .matrices import Matrices, Tangents
from .units import Units

Sparse = Any  # A SciPy array.


class Cells(NamedTuple):
    """One group's statistics: each variable's thresholds or its mean, and then the upper triangle of the covariance."""

    first: np.ndarray  # The variable of each.
    second: np.ndarray  # Its other variable, which for a threshold or a mean is the constant, p.
    place: np.ndarray  # (p, p): of each covariance.
    signs: np.ndarray  # Of the mean, in each threshold or mean.
    threshold_rows: np.ndarray  # Where each of those has its threshold among the values. A mean has the zero.
    scale_rows: np.ndarray  # (p + 1,): the same for each scale factor. A continuous variable has the one.
    is_unit: np.ndarray  # Whether it is the variance of an ordinal variable, which is one and no statistic.

    @property
    def is_pair(self) -> np.ndarray:
        return (self.first < self.second) & (self.second < len(self.place))


@lru_cache(maxsize=64)
def cells_of(table: ParameterTable) -> Cells:
    p, zero = table.p, len(table.rows)
    margins = [(row.lhs, row.rhs, j) for j, row in enumerate(table.rows) if row.op == THRESHOLD]
    owners, _, threshold_rows = np.array(sorted(margins + [(j, 0, zero) for j in set(range(p)) - table.ordinal])).T
    scales = {row.lhs: j for j, row in enumerate(table.rows) if row.op == SCALE}
    scale_rows = np.array([scales.get(j, zero + 1) for j in range(p + 1)])
    (left, right), place = np.triu_indices(p), np.empty((p, p), int)
    place[left, right] = place[right, left] = len(owners) + np.arange(len(left))
    first, second = np.r_[owners, left], np.r_[np.full(len(owners), p), right]
    is_unit = (first == second) & (scale_rows[first] < zero)
    return Cells(first, second, place, np.where(threshold_rows < zero, -1.0, 1.0), threshold_rows, scale_rows, is_unit)


class Movers(NamedTuple):
    """Some rows, each in one group, whose effects on the statistics are wanted."""

    groups: np.ndarray
    directions: Directions
    threshold: np.ndarray  # The statistic of a threshold, and otherwise −1.
    scaled: np.ndarray  # The variable of a scale factor, and otherwise −1.

    @classmethod
    def of(cls, table: ParameterTable, rows: Sequence[Row], chosen: np.ndarray) -> "Movers":
        """``chosen`` has their places in (groups, rows), flattened."""
        cells, (groups, which) = cells_of(table), np.divmod(chosen, len(rows))
        starts = np.searchsorted(cells.first[: len(cells.signs)], np.arange(table.p))
        threshold = np.array([starts[row.lhs] + row.rhs if row.op == THRESHOLD else -1 for row in rows], int)
        scaled = np.array([row.lhs if row.op == SCALE else -1 for row in rows], int)
        return cls(groups, directions_of(table, rows).some(which), threshold[which], scaled[which])


@lru_cache(maxsize=64)
def _moving(layout: Layout) -> Movers:
    """The moving rows of each group in turn."""
    table = layout.table
    return Movers.of(table, table.rows, (np.arange(table.n_groups)[:, None] * len(table.rows) + layout.moving).ravel())


class Entries(NamedTuple):
    """Of a sparse Jacobian. Those of one place add up."""

    statistic: np.ndarray
    mover: np.ndarray
    value: np.ndarray


def _on_covariances(columns: np.ndarray, movers: Movers, place: np.ndarray) -> Entries:
    """c (a b' + b a'), from each pair of an entry of a and one of b that are not zero."""
    (a, b, c), width = movers.directions, columns.shape[-1]
    vectors = columns.mT.reshape(-1, len(place))
    owners, variables = np.nonzero(vectors)
    values, counts = vectors[owners, variables], np.bincount(owners, minlength=len(vectors))
    starts, a, b = np.cumsum(counts) - counts, movers.groups * width + a, movers.groups * width + b
    sizes = counts[a] * counts[b] * (c != 0)
    mover = np.repeat(np.arange(len(a)), sizes)
    in_a, in_b = np.divmod(np.arange(len(mover)) - (np.cumsum(sizes) - sizes)[mover], counts[b][mover])
    in_a, in_b = in_a + starts[a][mover], in_b + starts[b][mover]
    i, j = variables[in_a], variables[in_b]
    return Entries(place[i, j], mover, c[mover] * values[in_a] * values[in_b] * (1 + (i == j)))


class Implied(NamedTuple):
    """The statistics of one set of values. Arrays have an axis of groups in front."""

    layout: Layout
    tangents: Tangents  # Of the variables less their means, so that Σ is bordered by the change in those.
    scales: np.ndarray  # (p + 1,).
    factors: np.ndarray  # Of each statistic: the product of its variables' scales.
    fitted: np.ndarray

    @classmethod
    def of(cls, layout: Layout, values: np.ndarray) -> "Implied":
        cells, matrices = cells_of(layout.table), Matrices.of(layout, values)
        means, scales, count = matrices.effects[:, :-1, -1], values[:, cells.scale_rows], len(cells.signs)
        tangents, factors = matrices.about(means).tangents(), scales[:, cells.first] * scales[:, cells.second]
        unscaled = tangents.covariance[:, cells.first, cells.second]
        unscaled[:, :count] = values[:, cells.threshold_rows] + cells.signs * means[:, cells.first[:count]]
        return cls(layout, tangents, scales, factors, factors * unscaled)

    def _on_margins(self, movers: Movers) -> Entries:
        cells, columns, (a, b, c) = cells_of(self.layout.table), self.tangents.columns, movers.directions
        located = np.flatnonzero(sizes := c * columns[movers.groups, -1, b])
        slopes = columns[movers.groups[located], :, a[located]][:, cells.first[: len(cells.signs)]] * cells.signs
        (which, statistic), own = np.nonzero(slopes), np.flatnonzero(movers.threshold >= 0)
        values = np.concatenate([slopes[which, statistic] * sizes[located[which]], np.ones(len(own))])
        return Entries(
            np.concatenate([statistic, movers.threshold[own]]), np.concatenate([located[which], own]), values
        )

    def _on_factors(self, movers: Movers, of: np.ndarray) -> Entries:
        """The slopes in the scale factors of numbers, one for each statistic, that are in proportion to its factor."""
        cells, own = cells_of(self.layout.table), np.flatnonzero(movers.scaled >= 0)
        scaled = movers.scaled[own]
        which, margins = np.nonzero(cells.first[: len(cells.signs)] == scaled[:, None])
        # A variance has its scale twice, so it is listed again after the covariances.
        covariances = np.c_[cells.place[scaled], cells.place[scaled, scaled]]
        statistic, mover = np.r_[margins, covariances.ravel()], np.r_[own[which], own.repeat(covariances.shape[1])]
        groups = movers.groups[mover]
        return Entries(statistic, mover, of[groups, statistic] / self.scales[groups, movers.scaled[mover]])

    def _sparse(self, parts: list[Entries], movers: Movers) -> Sparse:
        from scipy.sparse import csr_array

        statistic, mover, value = map(np.concatenate, zip(*parts, strict=True))
        places = movers.groups[mover] * self.fitted.shape[1] + statistic, mover
        return csr_array((value, places), shape=(self.fitted.size, len(movers.groups)))

    def slopes(self, movers: Movers | None = None) -> Sparse:
        """(groups · statistics, movers). By default those are the moving rows of each group in turn."""
        movers = movers or _moving(self.layout)
        place = cells_of(self.layout.table).place
        parts = [_on_covariances(self.tangents.columns[:, :-1], movers, place), self._on_margins(movers)]
        parts = [a._replace(value=a.value * self.factors[movers.groups[a.mover], a.statistic]) for a in parts]
        return self._sparse([*parts, self._on_factors(movers, self.fitted)], movers)

    def jacobian(self, units: Units) -> Sparse:
        """(groups · statistics, free)."""
        from scipy.sparse import csr_array

        layout, slopes, count = self.layout, self.slopes(), self.layout.table.n_free
        numbers, multipliers = layout.moving_numbers.ravel(), units.slopes(layout, np.ones(count)).ravel()
        rows = np.flatnonzero(numbers < count)
        return slopes @ csr_array((multipliers[rows], (rows, numbers[rows])), shape=(len(numbers), count))

    def gauss_newton(self, slopes: Sparse, weights: np.ndarray, left: Sparse | None = None) -> np.ndarray:
        """(groups, moving, moving): each group's part of left' diag(weights) slopes. ``left`` defaults to those."""
        n_groups, count = self.layout.moving_numbers.shape
        # A statistic is moved only by its own group's rows, so the groups can share columns on one side.
        folded = type(slopes)((slopes.data, slopes.indices % count, slopes.indptr), shape=(slopes.shape[0], count))
        return weighted_products(slopes if left is None else left, weights, folded).reshape(n_groups, count, count)

    def second_order(self, slopes: Sparse, pull: np.ndarray) -> np.ndarray:
        """Each group's Hessian of the sum of ``pull`` times the statistics. It makes Gauss–Newton's step Newton's."""
        layout, tangents, cells = self.layout, self.tangents, cells_of(self.layout.table)
        halves, matrix = pull * self.factors / 2, np.zeros(tangents.covariance.shape)
        halves[:, : len(cells.signs)] *= cells.signs
        np.add.at(matrix, (np.arange(len(pull))[:, None], cells.first, cells.second), halves)
        matrix, columns = matrix + matrix.mT, tangents.columns

        is_curved = (layout.directions.c != 0) & (layout.directions.b >= layout.n_variables)
        curved, terms = np.flatnonzero(is_curved), np.zeros((len(pull), len(is_curved), len(is_curved)))
        which = layout.directions.some(curved)
        # The second moments about fixed means also bend by the square of the means' change, which Σ does not.
        of_means = columns[:, :-1, which.a] * (columns[:, -1:, which.b] * which.c)
        own = traces(columns.mT @ matrix @ columns, tangents.second_order(), which, which)
        terms[:, curved[:, None], curved] = 2 * (own - of_means.mT @ matrix[:, :-1, :-1] @ of_means)
        movers = _moving(layout)
        if not len(scaled := np.flatnonzero(movers.scaled >= 0)):
            return terms
        powers, of_scales = (
            self._sparse([self._on_factors(movers, a)], movers) for a in (np.ones(pull.shape), self.fitted)
        )
        crossed = self.gauss_newton(slopes - of_scales / 2, pull, powers)
        groups, rows = np.divmod(scaled, len(is_curved))
        terms[groups, rows, rows] -= (of_scales.T @ pull.ravel())[scaled] / self.scales[groups, movers.scaled[scaled]]
        return terms + crossed + crossed.mT


def weighted_products(left: Sparse, weights: np.ndarray, right: Sparse) -> np.ndarray:
    """left' diag(weights) right."""
    values = right.data * np.repeat(weights.ravel(), np.diff(right.indptr))
    return (left.T @ type(right)((values, right.indices, right.indptr), shape=right.shape)).toarray()
