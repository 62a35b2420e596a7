"""The rows of one group, with what sampling needs to know of them: their weights and their clusters."""

from collections.abc import Sequence

import numpy as np

from .._arrays.arrays import Array, constant, namespace, scatter_sum
from .._arrays.records import record, static
from .._moments.observations import Observations


@record
class SampledRows:
    values: Array  # (n, p), with NaN in empty cells.
    shares: Array  # Of each row in a mean. They sum to one.
    sizes: Array  # The root of what each row adds to the variance of a mean: counts add up, and weights are squared.
    clusters: Array | None  # The number of each row's.
    empty: np.ndarray | None
    n_clusters: int = static(default=0)  # In all groups together.

    @classmethod
    def of(cls, parts: Sequence[Observations]) -> tuple["SampledRows", ...]:
        """Of each group's rows, whose empty cells have been looked for."""
        clusters: list[np.ndarray | None] = [part.design.clusters for part in parts]
        count = 0
        if clusters[0] is not None:
            count = 1 + max(int(own.max()) for own in clusters)  # type: ignore[union-attr]

        def one(rows: Observations, numbers: np.ndarray | None) -> "SampledRows":
            xp, values, (shares, squares) = rows.work.xp, rows.values, rows.totals.shares()
            if shares is None:
                shares = xp.ones_like(values[:, 0]) / values.shape[0]
                squares = shares * shares
            numbers = None if numbers is None else constant(numbers, values)
            return cls(values, shares, xp.sqrt(squares), numbers, rows.empty, count)

        return tuple(map(one, parts, clusters))

    def mean(self) -> Array:
        """Of complete rows."""
        return (self.shares[None, :] @ self.values)[0, :]

    def by_unit(self, effects: Array, where: slice | np.ndarray) -> Array:
        """What the units of sampling add to the mean of ``effects`` (rows, k), through the rows ``where``.

        The units are those rows, or else all the clusters. The variance of the mean is the sum of their squares.
        """
        if self.clusters is None:
            return effects * self.sizes[where][:, None]
        count = self.n_clusters
        weighted = effects.mT * self.shares[where] * (count / (count - 1)) ** 0.5
        return scatter_sum(self.clusters[where], weighted, count).mT


def spread_of_products(whitened: Array, rows: SampledRows) -> Array:
    """The summed variances of the mean of y y'/√2, over complete ``whitened`` rows y. It forms no p²×p² matrix."""
    xp = namespace(whitened)
    scatter = (whitened * rows.shares[:, None]).mT @ whitened
    size = xp.sum(scatter * scatter)
    lengths, along = (xp.sum(a * whitened, axis=-1) for a in (whitened, whitened @ scatter))
    if rows.clusters is None:
        return xp.sum(rows.sizes**2 * (lengths * lengths - 2 * along + size)) / 2
    order = np.argsort(rows.clusters, kind="stable")
    counts = np.bincount(rows.clusters)
    starts, rooted = np.cumsum(counts) - counts, whitened * np.sqrt(rows.shares)[:, None]
    squares = 0.0
    for count in np.unique(counts[counts > 0]):
        members = rooted[order[starts[counts == count][:, None] + np.arange(count)]]
        squares += np.sum((members @ members.mT if count < whitened.shape[-1] else members.mT @ members) ** 2)
    shares, along = (np.bincount(rows.clusters, a) for a in (rows.shares, rows.shares * along))
    return (squares - 2 * shares @ along + size * shares @ shares) / 2 * rows.n_clusters / (rows.n_clusters - 1)
