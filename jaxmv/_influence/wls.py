"""How sampling moves a weighted least-squares fit: the sandwich, and the traces that scale its test.

Z holds what each unit of sampling adds to the statistics, times the roots of their weights W, so that the statistics
have covariance V with W^½ V W^½ = Z Z'. With the Jacobian D, S is Z on an orthonormal basis of W^½ D. The test's
matrix UV then has the eigenvalues of Z'Z − S'S, which is a matrix between units. Neither U nor V is formed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.control import slices
from .._arrays.linalg import inverse_factor
from .._structured.wls_structure import Cells, Sparse

_AT_ONCE = 2**26  # Entries of Z. Of a larger one, the products of different units are estimated from so many.
_SINGLE_FROM = 2**20  # Entries, from which float32 saves a hundredth of a second. It costs the seventh digit.


class Influence(NamedTuple):
    """Of one group's rows on its statistics."""

    of: Callable[[np.ndarray], np.ndarray]  # From some rows to (statistics, rows).
    weights: np.ndarray  # An estimate's error is the sum of these times the rows' influences.
    sizes: np.ndarray  # The root of what each row adds to its variance: counts add up, and weights are squared.
    counts: np.ndarray  # How many units each row stands for.
    clusters: np.ndarray | None

    def variances(self, count: int) -> np.ndarray:
        """Of the ``count`` statistics, if the rows were independent."""
        rows = np.arange(len(self.sizes))
        parts = (np.square(self.of(rows[some])) @ self.sizes[some] ** 2 for some in slices(len(rows), 4 * count))
        return sum(parts, np.zeros(count))


class Piece(NamedTuple):
    """Some units' effects. The first pieces move separate statistics, and together are a sample of all units."""

    statistics: slice  # Those that the units move, among all groups'.
    effects: np.ndarray  # (statistics, units).
    counts: np.ndarray | float
    is_first: bool


def _of_rows(group: Influence, rows: np.ndarray, roots: np.ndarray, dtype: type) -> np.ndarray:
    effects: np.ndarray = np.empty((len(roots), len(rows)), dtype)
    for some in slices(len(rows), len(roots), least=64):
        effects[:, some] = group.of(rows[some]) * group.sizes[rows[some]] * roots[:, None]
    return effects


def _of_clusters(group: Influence, clusters: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """``clusters`` is sorted."""
    assert group.clusters is not None
    effects, rows = np.zeros((len(roots), len(clusters))), np.flatnonzero(np.isin(group.clusters, clusters))
    rows = rows[np.argsort(group.clusters[rows], kind="stable")]
    for some in (rows[where] for where in slices(len(rows), len(roots), least=64)):
        present, starts = np.unique(group.clusters[some], return_index=True)
        sums = np.add.reduceat(group.of(some) * group.weights[some], starts, axis=1)
        effects[:, np.searchsorted(clusters, present)] += sums
    return effects * roots[:, None]


def _random_parts(units: np.ndarray, count: int) -> list[np.ndarray]:
    """In ``count`` random parts, so that the first stands for all whatever the order of the rows."""
    return [np.sort(part) for part in np.array_split(np.random.default_rng(0).permutation(units), count)]


def pieces(groups: Sequence[Influence], roots: np.ndarray) -> tuple[Iterator[Piece], int]:
    """Each statistic's effects times its entry of ``roots`` (groups, statistics); and how many pieces a group has."""
    size = roots.shape[1]
    if groups[0].clusters is not None:  # A cluster may have rows in several groups.
        clusters = np.unique(np.concatenate([group.clusters for group in groups]))
        count, roots = -(-roots.size * len(clusters) // (_AT_ONCE // 2)), roots / np.sqrt(1 - 1 / len(clusters))

        def of_clusters(part: np.ndarray) -> np.ndarray:
            return np.vstack([_of_clusters(group, part, own) for group, own in zip(groups, roots, strict=True)])

        parts = enumerate(_random_parts(clusters, count))
        return (Piece(slice(None), of_clusters(part), 1.0, not j) for j, part in parts), count
    entries = size * max(len(group.sizes) for group in groups)
    count, dtype = -(-entries // _AT_ONCE), np.float32 if entries >= _SINGLE_FROM else np.float64
    return (
        Piece(slice(g * size, (g + 1) * size), _of_rows(group, part, roots[g], dtype), group.counts[part], not j)
        for g, group in enumerate(groups)
        for j, part in enumerate(_random_parts(np.arange(len(group.sizes)), count))
    ), count


class Traces(NamedTuple):
    """Of UV, for the model and for uncorrelated variables, each as (2,)."""

    first: np.ndarray  # tr(UV).
    own: np.ndarray  # What each unit with itself adds to tr(UVUV).
    crossed: np.ndarray  # What different units add.
    variances: np.ndarray  # (groups, statistics): the diagonal of V, where a statistic has weight.


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.vecdot(a, b).sum(dtype=float))


def _squared_products(z: np.ndarray, s: np.ndarray, is_pair: np.ndarray) -> np.ndarray:
    """‖Z'Z‖² − 2‖S Z'‖², and ‖Z'Z‖² of the pairs alone, by whichever side of Z is the shorter."""
    if z.shape[1] <= len(z):
        pairs, others, s = z[is_pair], z[~is_pair], s.astype(z.dtype)
        gram = pairs.T @ pairs
        baseline = _dot(gram, gram)
        gram += others.T @ others
        return np.array([_dot(gram, gram) - 2 * _dot(gram, s.T @ s), baseline])
    crossed, sums = s.astype(z.dtype) @ z.T, np.zeros(2)
    for some in slices(len(z), len(z), least=256):
        squares = np.square(z[some] @ z.T)
        sums += squares.sum(dtype=float), squares[is_pair[some]][:, is_pair].sum(dtype=float)
    return sums - [2 * _dot(crossed, crossed), 0]


def _on_basis(slopes: Sparse, z: np.ndarray, root: np.ndarray, by_group: bool) -> tuple[np.ndarray, np.ndarray, Any]:
    """S, the products that these units add to S S', and where they add them.

    A group moves only its own parameters, so ``by_group`` the products are of those, before the ``root`` is applied.
    """
    s = slopes.T.astype(z.dtype) @ z
    if not by_group:
        s = root @ s
        return s, s @ s.T, np.s_[:, :]
    moved = np.unique(slopes.indices)
    s = s[moved].astype(float)
    return np.linalg.qr(root[:, moved], mode="r") @ s, s @ s.T, np.ix_(moved, moved)


def sandwich(
    groups: Sequence[Influence], weights: np.ndarray, jacobian: Sparse, root: np.ndarray, cells: Cells
) -> tuple[np.ndarray, Traces]:
    """S S' and the traces. ``root`` has rows whose squares sum to (D'WD)⁻¹, so the estimates' covariance is
    root' S S' root.
    """
    roots, is_pair = np.sqrt(weights), np.tile(cells.is_pair, len(groups))
    weighted, (parts, count) = jacobian.multiply(roots.reshape(-1, 1)).tocsr(), pieces(groups, roots)
    by_group = len(groups) > 1 and groups[0].clusters is None
    spread = np.zeros((root.shape[by_group],) * 2)
    spread_of_first = np.zeros_like(spread) if count > 1 else spread
    (first, own, crossed), variances = np.zeros((3, 2)), np.zeros(weights.size)
    for statistics, z, counts, is_first in parts:
        s, products, where = _on_basis(weighted[statistics], z, root, by_group)
        variances[statistics] += np.vecdot(z, z)
        of_pairs, of_others = np.array([is_pair[statistics], ~is_pair[statistics]], z.dtype) @ np.square(z)
        lengths = np.array([of_pairs + of_others - np.sum(s * s, axis=0), of_pairs])
        squares = np.sum(lengths * lengths, axis=1)
        alone = np.sum(lengths * lengths / counts, axis=1)  # The rest of the squares is between a row's copies.
        spread[where] += products
        first, own = first + lengths.sum(axis=1), own + alone
        crossed += (squares - alone) / count**2
        if is_first:
            spread_of_first[where] += products * (count > 1)
            crossed += _squared_products(z, s, is_pair[statistics]) - squares
    if by_group:
        spread = root @ spread @ root.T
        spread_of_first = root @ spread_of_first @ root.T if count > 1 else spread
    crossed[0] += _dot(spread_of_first, spread_of_first)
    variances = variances.reshape(weights.shape) / np.where(weights, weights, 1)
    return spread, Traces(first, own, crossed * count**2, variances)


def expected_normal_misfit(
    groups: Sequence[Influence],
    weights: np.ndarray,
    jacobian: Sparse,
    root: np.ndarray,
    cells: Cells,
    fitted: np.ndarray,
) -> np.ndarray:
    """(2, groups): the mean ML discrepancy between sample and ``fitted`` correlations (groups, statistics) if the
    model holds, and the same for uncorrelated variables (Savalei, 2021).
    """
    (n_groups, size), p = weights.shape, len(cells.place)
    of_pairs = jacobian.multiply(np.tile(cells.is_pair, n_groups)[:, None]).tocsr()
    whitening, found = inverse_factor(fitted[:, cells.place]), np.zeros((2, n_groups))
    for statistics, effects, _, _ in pieces(groups, np.tile(cells.is_pair * 1.0, (n_groups, 1)))[0]:
        for some in slices(effects.shape[1], n_groups * p * p):
            z = np.zeros((weights.size, some.stop - some.start))
            z[statistics] = effects[:, some]
            residuals = z - of_pairs @ (root.T @ (root @ (of_pairs.T @ (weights.reshape(-1, 1) * z))))
            whitened = whitening @ residuals.T.reshape(-1, n_groups, size)[..., cells.place] @ whitening.mT
            found += np.sum(whitened * whitened, axis=(0, 2, 3)) / 2, np.sum(z.reshape(n_groups, -1) ** 2, axis=1)
    return found
