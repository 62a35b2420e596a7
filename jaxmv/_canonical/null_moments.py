"""The mean and variance of Pillai's sum under each step's hypothesis, for rows of any distribution.

A row has the white variates u and v, from pair j on, and the share s of the weight. Each unit of sampling, a row or a
cluster, adds M = Σ s u v' to their covariance, whose squares sum to Pillai's V. Units are independent, and if the
blocks are uncorrelated each M has mean zero. So V has the mean Σ‖M‖², and the variance 2 Σ⟨M, M′⟩² over pairs of
different units. Under normal theory those give Pillai's classical test.

Means, confounders and earlier pairs are fitted to all rows, which makes units depend on each other. Their share of
the mean is added. The last axis of each result runs over the steps.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, at_least, constant, diagonal, epsilon, eye, namespace, outer, total
from .._arrays.control import sum_over_rows
from .._arrays.derivatives import gram, is_constant, stop_gradient
from .._arrays.linalg import solve
from .._influence.residuals import leverage_adjustment
from .._moments.sample import side_by_side
from .._solvers.matrix_functions import reciprocal_root

_LONG_COLUMNS = 128  # From which a loop over the columns beats NumPy's own running sum, by up to eight times.
_PAIRED = 200  # Of the largest clusters. Their 20,000 pairs give the variance of V to within about a tenth.
_MOST_BYTES = 6e9


class WhiteRows(NamedTuple):
    """The squares of the columns of u, from j on, sum to a row's squared length without the first j pairs."""

    u: Array
    v: Array
    # Uncorrelated columns of unit variance, which are fitted along with the mean.
    confounds: Array  # It may have none.
    middles: Array  # Of the two variates of each pair but the last.
    shared: Array  # Those of the middles that are in both blocks, and so act as confounders. Others are zero or absent.


class NullMoments(NamedTuple):
    mean: Array
    df: Array  # Of the multiple of a χ² that has this mean and the variance of V (Satterthwaite, 1946).


def from_each_step(values: Array, k: int) -> Array:
    """For each j below k, the sum of the columns from j on. It may overwrite the ``values``."""
    size = values.shape[-1]
    if not is_constant(values):
        return values @ constant(np.tri(size, k), values)
    if values.size < _LONG_COLUMNS * size:
        return np.add.accumulate(values[..., ::-1], axis=-1)[..., : -k - 1 : -1]
    if size > k:
        values[..., k - 1] = values[..., k - 1 :].sum(axis=-1)
    for j in reversed(range(min(k, size) - 1)):
        values[..., j] += values[..., j + 1]
    return values[..., :k]


def trailing_squares(matrix: Array, k: int) -> Array:
    """For each j below k, the sum of the squares from row j and column j on."""
    return diagonal(from_each_step(from_each_step(matrix * matrix, k).mT, k))


def _ratio(above: Array, below: Array) -> Array:
    """One where a step has nothing to test."""
    xp = namespace(above)
    return xp.where(below > 0, above, 1.0) / xp.where(below > 0, below, 1.0)


class _Directions(NamedTuple):
    """How one block's rows point, each counted by its squared share and its squared length in the other block."""

    scatter: Array
    lengths: Array
    fourth_powers: Array

    def squared_cosine(self) -> Array:
        """The mean over pairs of different rows."""
        products = trailing_squares(self.scatter, self.lengths.shape[-1])
        return _ratio(products - self.fourth_powers, self.lengths**2 - self.fourth_powers)


def _leverages(rows: WhiteRows) -> Array:
    """Each row's squared length in what each step fits: the mean, the confounders and the earlier pairs."""
    xp, k = namespace(rows.u), rows.middles.shape[-1] + 1
    first = 1 + xp.sum(rows.confounds**2, axis=-1, keepdims=True)
    squares = xp.concat([first.mT, rows.middles.mT**2], axis=-2).mT
    return xp.flip(from_each_step(xp.flip(squares, axis=-1), k), axis=-1)


class _Unevenness(NamedTuple):
    """How much of V's mean the residuals hide, because fitting confounders evens out the rows' lengths.

    Let H be the hat matrix, h its diagonal, and Q = (I − H)∘(I − H). Errors of squared lengths α in x and β in y give
    V the mean α'Qβ, and leave residuals of squared lengths Qα and Qβ. Call those, over 1 − h, a and b. To first order
    in H the mean is then Σ (1 − h) a b, plus the gap Σ Hᵢⱼ² (aᵢ − aⱼ)(bᵢ − bⱼ)/2 = Σ h a b − Σ Hᵢⱼ² aᵢ bⱼ.
    """

    products: Array  # Σ a b.
    by_h: Array  # Σ h a b.
    by_squared_h: Array  # Σ h² a b.
    by_constant: Array  # As ``by_h``, with only the constant's part of h.
    of_all_pairs: Array  # Σ Hᵢⱼ², which is Σ h.
    of_own_pairs: Array  # Σ h².
    of_a: Array  # Σ a z z', where z holds the constant and the confounders, so that Hᵢⱼ is zᵢ'zⱼ.
    of_b: Array

    @classmethod
    def of(cls, rows: WhiteRows, shares: Array, single: Array) -> "_Unevenness | None":
        """None without confounders."""
        if not rows.confounds.shape[-1] + rows.shared.shape[-1]:
            return None
        xp = namespace(shares)
        z = xp.concat([xp.ones_like(rows.u[..., :1]), rows.confounds, rows.shared], axis=-1)
        lengths, of_x, of_y, of_both = (xp.sum(a * a, axis=-1, keepdims=True) for a in (z, rows.u, rows.v, rows.shared))
        h = single * lengths
        a, b = (of_x - of_both) / _unfitted(h), (of_y - of_both) / _unfitted(h)
        products, weighted = shares * single * a * b, z * (shares * single)
        return cls(
            products=total(products),
            by_h=total(products * h),
            by_squared_h=total(products * h * h),
            by_constant=total(products * single),
            of_all_pairs=total(shares * lengths),
            of_own_pairs=total(shares * lengths * h),
            of_a=(weighted * a).mT @ z,
            of_b=(weighted * b).mT @ z,
        )

    def raised(self, mean: Array, within_clusters: Array | None = None) -> Array:
        """A ``mean`` that is right for rows of equal length, with the gap. Later steps get the first one's share.

        That of clusters allows for the confounders by their slopes, not by each row's leverage, and so lacks the gap
        twice. But it lacks nothing of the pairs of rows ``within_clusters``, whose Σ Hᵢⱼ² this is.
        """
        of_constant = self.by_constant - self.of_a[..., 0, 0] * self.of_b[..., 0, 0]  # Left out, as with no confounder.
        gap = self.by_h - total(self.of_a * self.of_b) - of_constant
        # Each further order in H adds about the last one times the leverage of the rows that make the gap.
        growth = leverage_adjustment(_ratio(self.by_squared_h, self.by_h))
        even = self.products - self.by_h
        if within_clusters is None:
            return mean * _ratio(even + gap * growth, even)[..., None]
        gap = gap * _ratio(self.of_all_pairs - within_clusters, self.of_all_pairs - self.of_own_pairs)
        return mean * _ratio(even + gap * growth, even - gap / growth)[..., None]


def _unfitted(leverages: Array) -> Array:
    return at_least(1 - leverages, epsilon(leverages) ** 0.5)


class RowSums(NamedTuple):
    """What independent rows add up to."""

    mean: Array
    squares: Array  # Σ‖M‖².
    fourth_powers: Array  # Σ‖M‖⁴.
    x: _Directions
    y: _Directions
    unevenness: _Unevenness | None

    @classmethod
    def of(cls, rows: WhiteRows, shares: Array, single: Array, k: int) -> "RowSums":
        """A row with a count stands for several, each of which has the ``single`` share. Both are columns."""
        squared = shares * single
        x_lengths, y_lengths = (from_each_step(a * a, k) for a in (rows.u, rows.v))
        products = x_lengths * y_lengths

        def summed(values: Array, weights: Array = squared) -> Array:
            return (weights.mT @ values)[..., 0, :]

        def directions(own: Array, lengths: Array, other: Array) -> _Directions:
            counted = squared * other
            scatter = gram(own * (counted * reciprocal_root(counted, stop_gradient(counted) > 0)))
            return _Directions(scatter, summed(lengths, counted), summed(lengths**2, counted * other * single**2))

        return cls(
            mean=summed(products / _unfitted(single * _leverages(rows))),
            squares=summed(products),
            fourth_powers=summed(products**2, squared * single**2),
            x=directions(rows.u, x_lengths, y_lengths[..., :1]),
            y=directions(rows.v, y_lengths, x_lengths[..., :1]),
            unevenness=_Unevenness.of(rows, shares, single),
        )

    def null_moments(self) -> NullMoments:
        """The cosine of two rows' M is that of their u times that of their v, and those are taken as independent."""
        cosine = self.x.squared_cosine() * self.y.squared_cosine()
        mean = self.mean if self.unevenness is None else self.unevenness.raised(self.mean)
        return NullMoments(mean, _ratio(self.squares**2, cosine * (self.squares**2 - self.fourth_powers)))


class ClusterRows(NamedTuple):
    """The numbers of each cluster's rows, in tables of clusters of like size. They are padded with the number n."""

    largest: list[Array]
    others: list[Array]

    @classmethod
    def of(cls, clusters: np.ndarray, n: int, like: Array) -> "ClusterRows":
        sizes, order = np.bincount(clusters), np.append(np.argsort(clusters, kind="stable"), n)
        starts = np.cumsum(sizes) - sizes

        def table(chosen: np.ndarray) -> Array:
            places = np.arange(sizes[chosen].max())
            return constant(order[np.where(places < sizes[chosen, None], starts[chosen, None] + places, -1)], like)

        def tables(chosen: np.ndarray) -> list[Array]:
            octaves = np.frexp(sizes[chosen])[1]
            return [table(chosen[octaves == octave]) for octave in np.unique(octaves)]

        return cls(*map(tables, np.split(np.argsort(-sizes, kind="stable"), [_PAIRED])))


class _ClusterSums(NamedTuple):
    squares: Array
    fourth_powers: Array
    # (..., nuisance + u + v, nuisance, nuisance): the variance of each column's slopes on the nuisance. Those of the
    # nuisance itself add up to the clusters' leverage: the share of such variances that residuals do not show.
    slope_variances: Array


def check_cluster_memory(n_clusters: int, p: int, q: int, k: int) -> None:
    """Raise unless the tests of one clustered fit have room. The factors count the working arrays, as measured."""
    n_bytes = 8 * (4 * (p + q + k) * k * k + min(n_clusters, _PAIRED) * (3 * p * q + 2 * k * (p + q)))
    if n_bytes > _MOST_BYTES:
        raise ValueError(
            f"With `clusters`, the tests of {k:,} pairs of {p:,} + {q:,} columns need {n_bytes / 1e9:.1f} GB, and the "
            f"limit is {_MOST_BYTES / 1e9:.0f} GB. Ask for fewer `n_components`, or leave out `clusters`, which "
            "change no estimate."
        )


def _pair_cosine(products: Array, k: int) -> Array:
    """The mean squared cosine of two different clusters, from their M (..., clusters, u, v)."""
    xp, (count, p, q) = namespace(products), products.shape[-3:]
    # Each entry belongs to the last step that tests it: by its row above the diagonal, and by its column below.
    by_row = products[..., :k, :] * constant(1 - np.tri(k, q, -1), products)
    by_column = products[..., :k].mT * constant(1 - np.tri(k, p), products)
    own, corner = xp.concat([by_row, by_column], axis=-1), products[..., k:, k:]
    corner = xp.reshape(corner, (*corner.shape[:-2], (p - k) * (q - k)))
    own = xp.moveaxis(own, -3, -2)
    inner = xp.flip(xp.cumulative_sum(xp.flip(own @ own.mT, axis=-3), axis=-3), axis=-3)
    inner = inner + (corner @ corner.mT)[..., None, :, :]
    apart, squares = 1 - eye(count, inner), xp.sum(inner * eye(count, inner), axis=-1)
    return _ratio(total(inner * inner * apart), xp.sum(squares * (squares @ apart), axis=-1))


def of_clusters(rows: WhiteRows, shares: Array, single: Array, clusters: ClusterRows, k: int) -> NullMoments:
    xp, p = namespace(shares), rows.u.shape[-1]
    nuisance = [xp.ones_like(shares), rows.confounds, rows.middles]
    r, columns = sum(a.shape[-1] for a in nuisance), side_by_side([shares, *nuisance, rows.u, rows.v])
    columns = xp.concat([columns, xp.zeros_like(columns[..., :1, :])], axis=-2)

    def summed(table: Array) -> tuple[_ClusterSums, Array]:
        """Also each cluster's M."""
        own = xp.take(columns, xp.reshape(table, (-1,)), axis=-2)
        own = xp.reshape(own, (*own.shape[:-2], *table.shape, own.shape[-1]))
        weighted = own[..., :1] * own[..., 1 : 1 + r + p]
        products = weighted[..., r:].mT @ own[..., 1 + r + p :]
        squares = trailing_squares(products, k)
        slopes = xp.moveaxis(own[..., 1:].mT @ weighted[..., :r], -2, -3)
        return _ClusterSums(xp.sum(squares, axis=-2), xp.sum(squares * squares, axis=-2), slopes.mT @ slopes), products

    parts, largest = zip(*map(summed, clusters.largest), strict=True)
    for table in clusters.others:
        size = math.prod(columns.shape[:-2]) * columns.shape[-1] * (columns.shape[-1] + table.shape[-1])
        parts += (sum_over_rows(lambda some: summed(some)[0], table, size),)
    sums = jax.tree.map(lambda *terms: sum(terms), *parts)

    fitted = constant(1 - np.tri(r, k, k - r - 1), shares)  # Ones for the nuisance that each step fits.

    def by_step(own: slice, counted: Array) -> Array:
        """The variances of the slopes that each step fits, summed over the columns that it counts."""
        variances = sums.slope_variances[..., own, :, :]
        flat = counted.mT @ xp.reshape(variances, (*variances.shape[:-2], r * r))
        return xp.reshape(flat, (*flat.shape[:-1], r, r)) * outer(fitted.mT, fitted.mT)

    x_slopes = by_step(slice(r, r + p), constant(np.tri(p, k), shares))
    y_slopes = by_step(slice(r + p, None), constant(np.tri(rows.v.shape[-1], k), shares))
    # The ridge is for confounders that are the clusters' own dummies, whose slopes then have no variance to restore.
    hidden = by_step(slice(0, r), fitted)
    shown = (1 + epsilon(shares) ** 0.5) * eye(r, shares) - hidden
    mean = sums.squares + total(solve(shown, x_slopes) * y_slopes)
    products = _pair_cosine(xp.concat(largest, axis=-3), k) * (sums.squares**2 - sums.fourth_powers)
    # What the nuisance adds to the product of each two clusters is no variance.
    count = sum(table.shape[0] for table in (*clusters.largest, *clusters.others))
    products = xp.maximum(products - (mean - sums.squares) ** 2 / (count * (count - 1)), products / 2)
    if (unevenness := _Unevenness.of(rows._replace(shared=rows.shared[..., :0]), shares, single)) is not None:
        mean = unevenness.raised(mean, within_clusters=xp.sum(diagonal(hidden[..., 0, :, :]), axis=-1))
    return NullMoments(mean, _ratio(sums.squares**2, products))
