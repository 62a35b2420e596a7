"""How large the misfit of a true model would be in rows like these.

The misfit is T = n ‖mean residual‖²/2, summed over groups. That is a sum of products between the residuals of any two
units of sampling. Those between different units average zero if the model holds, so each unit's product with itself
gives the mean of T, called t. An outlying row adds as much to t as to T, and so does not move the test.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    constant,
    diagonal,
    epsilon,
    eye,
    is_jax,
    namespace,
    outer,
    total,
)
from .._arrays.control import slices
from .._arrays.kernels import kernel
from .._arrays.records import sum_of_trees
from .._model.parameter_table import ParameterTable
from .._moments.groups import stacked
from .._structured.layout import layout_of
from .._structured.matrices import by_pair_of_parameters, by_parameter
from .._structured.pooled import inverse_by_group
from .reading import RowReader, Runs
from .residuals import Sums, Totals, Whitening, leverage_adjustment, of_clusters, of_rows
from .sandwich import Information, equilibrated, ridge_for

_IN_CACHE = 24  # Pieces are this much smaller than a working array. Fresh memory for larger ones doubles the time.
_ALL_PAIRS_UP_TO = 512  # Clusters. More are compared with each other in bands, which give pairs enough.
_BAND, _NARROWEST_BAND = 128, 16  # The latter where many variables fill the memory.


class Spread(NamedTuple):
    """What a fit by maximum likelihood keeps of its rows for its tests. All is zero if it was given none."""

    mean: Array  # t.
    slopes: Array  # n times the summed variances of the residuals' slopes on the factors.
    scores: Array | None = None  # Of a confirmatory fit: B, scaled as the information A is for a unit diagonal.
    n_units: Array | None = None  # The effective number of rows or clusters behind that.
    variance: Array | None = None  # Of T, with clusters.
    residual: Array | None = None  # With empty cells: each group's mean residual, (..., groups, p, p).
    unit: Array | None = None  # Until it is ``completed``: what has given B a unit diagonal of its own.
    kept: Array | None = None  # Until then, ``mean`` exceeds t by this share of tr(A⁻¹B), which the parameters take.

    def scaled_scores(self, information: Information) -> Array:
        """B, in the units of the ``information``."""
        if self.unit is None:
            return self.scores
        ratio = information.unit / self.unit
        return self.scores * outer(ratio, ratio)

    def completed(self, information: Information, rounding: float = 0.0) -> "Spread":
        """This step needs no rows, so it can wait until a test is read. B has been rounded to the unit ``rounding``."""
        scores, root = self.scaled_scores(information), information.whitener(rounding)
        mean = self.mean - self.kept * total(root @ scores * root)
        return self._replace(mean=mean, scores=scores, unit=None, kept=None)


def kept_share(sums: Sums, n_slopes: Array | float) -> Array:
    """Of the squares, adjusted for leverage, the part that T has too, since the means and the loadings are fitted.

    For normal rows the share that is lost is (1 + m)/n.
    """
    return 1 / leverage_adjustment((sums.of_mean**2 + sums.of_slopes**2 / n_slopes) / sums.squares)


@kernel
def _over_groups(factors: Array, each: Sums, scores: Array, n_obs: Array) -> Spread:
    xp, n_slopes = namespace(n_obs), at_least(total(factors * factors), epsilon(n_obs))
    squares = n_obs * each.squares / 2
    whole, kept = xp.sum(squares, axis=-1), xp.vecdot(squares, kept_share(each, n_slopes))
    n_units = 4 * whole * whole / xp.vecdot(n_obs * n_obs, each.fourth_powers)
    scores, unit = equilibrated(scores)
    slopes = xp.vecdot(n_obs, each.of_slopes)
    return Spread(kept, slopes, scores, n_units, residual=each.residual, unit=unit, kept=kept / whole)


@kernel
def _without_scores(whitening: Whitening, each: Sums, scores: Array, n_obs: Array, *, table: ParameterTable) -> Spread:
    inverses = inverse_by_group(layout_of(table), whitening.information_by_group(n_obs, table), ridge_for(n_obs))
    taken = namespace(n_obs).sum(total(inverses * scores), axis=-1)
    found = _over_groups(whitening.factors, each, scores[..., 0, :0, :0], n_obs)
    return Spread(found.mean - found.kept * taken, found.slopes, residual=found.residual)


def _size(at: Whitening, table: ParameterTable) -> int:
    """About how many numbers the work on one row takes. JAX would compile each piece anew, so its are few."""
    n_members, size = math.prod(at.matrix.shape[:-2]), at.columns.shape[-1] + len(layout_of(table).moving)
    size = size if at.slopes is None else at.slopes.shape[-1] // 8
    return size * (n_members if is_jax(at.matrix) else max(8 * n_members, _IN_CACHE))


def _of_rows(
    whitening: Whitening, rows: Sequence[RowReader], n_obs: Array, table: ParameterTable, *, keeps_scores: bool
) -> Spread:
    """Unless it ``keeps_scores`` it is completed, group by group, with no matrix of all the parameters."""
    layout, found = layout_of(table), []
    for g, own in enumerate(rows):
        at = whitening.group(g)
        found.append(sum_of_trees(of_rows(at, piece, table=table) for piece in own.pieces(_size(at, table), n_obs)))
    sums, scores = stacked(found, n_obs.ndim - 1)
    del found  # At the limit of size, each copy of the scores takes 0.8 GB.
    scores = scores * n_obs[..., None, None] ** 2
    if keeps_scores:
        return _over_groups(whitening.factors, sums, by_pair_of_parameters(layout, scores), n_obs)
    return _without_scores(whitening, sums, scores, n_obs, table=table)


class _Band(NamedTuple):
    """Sums over some of the clusters."""

    sums: Sums  # With an axis of groups.
    scores: Array
    products: Array  # This and the next are as ``_between_clusters`` gives them.
    n_pairs: Array
    n_clusters: Array


def _between_clusters(products: Array, present: Array) -> tuple[Array, Array]:
    """The summed squares of the ``products`` of different clusters, and the number of pairs that they stand for.

    U-centring (Székely and Rizzo, 2014) takes out what a false model adds to all of them.
    """
    xp, pairs = namespace(products), outer(present, present) * (1 - eye(present.shape[-1], present))
    count = xp.sum(present, axis=-1)
    others = at_least(count - 2, 2.0)[..., None]
    margins = xp.sum(products * pairs, axis=-1) / others
    margins = margins - xp.sum(margins, axis=-1, keepdims=True) / (2 * (others + 1))
    centred = (products - margins[..., None, :] - margins[..., None]) * pairs
    return total(centred * centred), count * at_least(count - 3, 0.0)


def _restored(totals: Totals, sizes: Array, table: ParameterTable) -> tuple[Sums, Array]:
    """Of ``totals`` (..., clusters, groups, entries), with each one's ``leverage_adjustment`` (..., clusters, 1)."""
    xp, p, squares = namespace(sizes), table.p, namespace(sizes).vecdot(totals.residuals, totals.residuals)
    residuals = xp.reshape(totals.residuals, (*squares.shape, p + table.has_means, -1))
    slopes = xp.reshape(totals.slopes, (*squares.shape, -1, p))
    whole = xp.sum(squares * sizes, axis=-1, keepdims=True)
    pulled = xp.sum(total(slopes @ residuals[..., :p, :p] * slopes) * sizes, axis=-1, keepdims=True)
    restored = leverage_adjustment(at_least(pulled, 0.0) / xp.where(whole > 0, whole, 1.0))
    of_slopes = xp.vecdot(slopes, slopes) * restored[..., None]
    sums = Sums(
        squares=xp.sum(restored**2 * squares, axis=-2),
        of_mean=xp.sum(of_slopes[..., 0], axis=-2),
        of_slopes=xp.sum(of_slopes[..., 1:], axis=(-3, -1)),
        fourth_powers=xp.sum(restored**4 * squares * whole / sizes, axis=-2),
        residual=xp.sum(residuals, axis=-4),
    )
    return sums, restored


@kernel
def _band(groups: list[Totals], information: Information, n_obs: Array, *, table: ParameterTable) -> _Band:
    xp, totals, sizes = namespace(n_obs), stacked(groups, n_obs.ndim), n_obs[..., None, :]
    scores = by_parameter(layout_of(table), totals.scores * sizes[..., None])
    taken = scores @ information.root_of_inverse().mT
    flat = xp.reshape(totals.residuals * xp.sqrt(sizes)[..., None], (*scores.shape[:-1], -1))
    whole = flat @ flat.mT
    present = as_float(diagonal(whole) > 0, whole)
    products, n_pairs = _between_clusters(whole / 2 - taken @ taken.mT, present)
    sums, restored = _restored(totals, sizes, table)
    return _Band(sums, (scores * restored**2).mT @ scores, products, n_pairs, xp.sum(present, axis=-1))


def _totals(at: Whitening, rows: RowReader, runs: Runs, band: np.ndarray, table: ParameterTable) -> Totals:
    own = runs.some(slice(*np.searchsorted(runs.clusters, [band[0], band[-1] + 1])))
    own = own if len(own.clusters) else runs.some(slice(1))  # A run of another cluster, which gives zeros.
    size = _size(at, table) * (own.rows.shape[1] * (1 + rows.most_empty(own.rows.ravel())) + table.p // 4)

    def of(some: Runs) -> Totals:
        masks = (constant(a.astype(float), at.matrix) for a in (some.is_real.ravel(), band[:, None] == some.clusters))
        return of_clusters(at, rows.read(some.rows.ravel(), at.matrix), *masks, table=table)

    return sum_of_trees(of(own.some(where)) for where in slices(len(own.clusters), size // 4, like=at.matrix))


def _of_clusters(
    whitening: Whitening, rows: Sequence[RowReader], clusters: Sequence[np.ndarray], n_obs: Array, table: ParameterTable
) -> Spread:
    """A cluster may have rows in several groups. Clusters are few and unlike, so T gets a variance as well."""
    count, information = 1 + max(int(own.max()) for own in clusters), whitening.information(n_obs, table)
    groups = [whitening.group(g) for g in range(len(rows))]
    runs = [Runs.of(own, 4 * table.p) for own in clusters]
    in_memory = slices(count, len(groups) * table.p**2 // 4, _NARROWEST_BAND)[0].stop
    width = min(count if count <= _ALL_PAIRS_UP_TO else _BAND, in_memory)

    def of(band: np.ndarray) -> _Band:
        totals = [_totals(*each, band, table) for each in zip(groups, rows, runs, strict=True)]
        return _band(totals, information, n_obs, table=table)

    found = sum_of_trees(map(of, np.array_split(np.arange(count), -(-count // width))))
    sums = found.sums if rows[0].incomplete else found.sums._replace(residual=None)
    variance = 2 * found.products / at_least(found.n_pairs, 1.0) * found.n_clusters * (found.n_clusters - 1)
    return _over_groups(whitening.factors, sums, found.scores, n_obs)._replace(variance=variance)


@kernel
def _completed(spread: Spread, whitening: Whitening, n_obs: Array, *, table: ParameterTable) -> Spread:
    return spread.completed(whitening.information(n_obs, table))._replace(scores=None, n_units=None)


def spread_of(
    whitening: Whitening,
    rows: Sequence[RowReader],
    clusters: Sequence[Any],
    n_obs: Array,
    table: ParameterTable,
    *,
    keeps_scores: bool = True,
) -> Spread:
    """``rows`` and ``clusters`` are by group. If it ``keeps_scores``, it has yet to be ``completed``."""
    if clusters[0] is None:
        return _of_rows(whitening, rows, n_obs, table, keeps_scores=keeps_scores)
    found = _of_clusters(whitening, rows, clusters, n_obs, table)
    return found if keeps_scores else _completed(found, whitening, n_obs, table=table)
