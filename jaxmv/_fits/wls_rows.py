"""From rows to what weighted least squares fits: each group's statistics, their weights, and the rows' influence."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import outer, to_numpy
from .._arrays.records import updated, with_internals
from .._arrays.workspace import Workspace
from .._influence.wls import Influence
from .._input.checks import LISTWISE_LEAVES_NONE, Names, label
from .._input.design import shown
from .._input.frames import levels
from .._moments.coding import Coding
from .._moments.groups import in_each_group
from .._moments.moments import Moments, plain_moments
from .._moments.observations import Observations
from .._moments.reading import EMPTY_CELL
from .._structured.wls import AnyWLS, Codes
from .._structured.wls_search import WeightedSample
from .._structured.wls_structure import cells_of

# Of a Pearson correlation of 0.99, for one observation. A statistic that no row moves would have an infinite weight.
_LEAST_VARIANCE = 4e-4
# ULS weighs by the fourth power of a unit. From a ratio of 300, searches from two starts end at different estimates.
_MOST_UNLIKE_UNITS = 200

# A row is heavy above both this share of all weight and this multiple of the mean weight. Both are from simulations.
_HEAVY_SHARE, _HEAVY_MULTIPLE = 0.015, 3.0


def rows_on_host(rows: Observations) -> Observations:
    def own(a: np.ndarray | None) -> np.ndarray | None:
        return None if a is None else to_numpy(a).astype(float, copy=False)

    tables = {name: dataclasses.replace(table, values=own(table.values)) for name, table in rows.tables.items()}
    return Observations(Workspace(np.empty(0)), tables, own(rows.weights), own(rows.counts), design=rows.design)


def _counted(rows: Observations, missing: str) -> np.ndarray:
    """A mask (..., n) of the rows that take part."""
    used = np.ones((*rows.batch, rows.values.shape[-2]), bool)
    for factor in (rows.weights, rows.counts):
        used &= True if factor is None else factor > 0
    return used & ~np.isnan(rows.values).any(axis=-1) if missing == "listwise" else used


def codes_of(rows: Observations, is_ordinal: Sequence[object], missing: str) -> Codes:
    """In all groups and all members of a batch."""
    from .._moments.ordinal import distinct_codes

    used, names = _counted(rows, missing), rows.tables["data"].names
    if missing == "listwise" and used.sum() < 2:
        raise ValueError(LISTWISE_LEAVES_NONE)

    def of_column(j: int) -> tuple[float, ...]:
        column = np.broadcast_to(rows.values[..., j], used.shape)[used]
        return tuple(distinct_codes(column[~np.isnan(column)], label(names, j)).tolist())

    return tuple(of_column(j) if marked else () for j, marked in enumerate(is_ordinal))


def with_every_category(rows: Observations, categories: Codes) -> Observations:
    """A resample, with half an observation in each category that it has lost, which would have no threshold."""
    assert rows.counts is not None
    groups = np.zeros(len(rows.counts), int) if rows.design.groups is None else rows.design.groups
    counts = rows.counts.copy()
    for group in np.unique(groups):
        own = np.flatnonzero(groups == group)
        drawn = rows.values[own[counts[own] > 0]]
        for j, codes in enumerate(map(np.array, categories)):
            for code in codes[~(drawn[:, j] == codes[:, None]).any(axis=1)]:
                holders = own[rows.values[own, j] == code]
                counts[holders] = 0.5 / len(holders)
    return dataclasses.replace(rows, counts=counts)


class Group(NamedTuple):
    rows: Observations  # As they were used.
    moments: Moments  # They are not repaired, since least squares needs no positive definite matrix.
    statistics: np.ndarray  # In the data's units.
    for_weights: Influence
    influence: Influence
    inflation: float  # As in ``LatentStatistics``.


def _check_categories(found: Sequence[np.ndarray], wanted: Codes, names: Names) -> None:
    for j, (own, codes) in enumerate(zip(found, wanted, strict=True)):
        if len(own) < len(codes):
            code, labels = np.setdiff1d(codes, own)[0], levels(names)[j] if names else ()
            category = shown(labels[int(code)]) if labels else f"{code:g}"
            raise ValueError(
                f"column {label(names, j)} has no row in category {category}, so it has no "
                "threshold there. Merge that category with its neighbour, in all groups."
            )


def _group(rows: Observations, categories: Codes, missing: str, *, first: bool) -> Group:
    from .._moments.latent_statistics import latent_statistics  # It brings scipy.special.

    rows, names = rows.resolve("pairwise" if missing == "auto" else missing)[0], rows.tables["data"].names
    weights, squares, total, n_obs = rows.totals
    assert weights is not None
    assert squares is not None
    if not n_obs >= 2:
        rows.check_variances(np.zeros(0), 0)
    if rows.empty is not None:
        rows.check_pairs(thin=first)
    counts, used = rows.work.array(rows.counts), np.flatnonzero(weights)
    is_plain = rows.weights is None and counts.sum() <= len(counts) and not (counts % 1).any()
    if is_plain:  # As in a resample. Plain rows are counted 64 at a time, and weighted ones singly.
        used, weights = np.repeat(used, counts[used].astype(int)), np.ones(len(counts))
        squares = counts = weights
    is_ordinal = np.array([len(codes) > 0 for codes in categories])
    labels = [label(names, j) for j in range(len(categories))]
    found = latent_statistics(rows.values[used], is_ordinal, None if is_plain else weights[used], labels, EMPTY_CELL)
    _check_categories(found.latent.categories, categories, names)

    def influence(of: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]) -> Influence:
        clusters = None if rows.design.clusters is None else rows.design.clusters[used]
        return Influence(
            lambda some: np.vstack([a.T for a in of(some)]),
            weights[used],
            np.sqrt(squares[used]),
            np.maximum(counts[used], 1),
            clusters,
        )

    unbiased = np.where(is_ordinal, 1.0, np.sqrt(n_obs / (n_obs - 1)))
    moments = plain_moments(found.latent.mean, found.covariance * outer(unbiased, unbiased), n_obs, total)
    moments = updated(moments, n_missing=rows.n_missing, kind="polychoric" if is_ordinal.any() else "sample")
    coding = Coding.of(found.latent.categories, found.latent.thresholds, EMPTY_CELL) if is_ordinal.any() else None
    statistics = np.concatenate([found.margins, found.covariance[np.triu_indices(len(labels))]])
    moments = with_internals(moments, coding=coding)
    return Group(
        rows, moments, statistics, influence(found.influence), influence(found.robust_influence), found.inflation
    )


def groups_of(rows: Observations, categories: Codes, missing: str, *, first: bool = True) -> list[Group]:
    """Of one table on the host. In the ``first`` fit of some rows, a pair of columns that share too few is refused."""
    return in_each_group(lambda part: _group(part, categories, missing, first=first), rows)


def _capped(weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Such that no row is heavy among the results."""
    share, cap = max(_HEAVY_SHARE, _HEAVY_MULTIPLE / counts.sum()), np.inf
    while (lower := share * counts @ np.minimum(weights, cap)) < 0.999 * cap:
        cap = lower
    return np.minimum(weights, cap)


def jackknifed(group: Group, categories: Codes) -> Group:
    """For the variances of a ``group``: that of its rows with capped weights, and the actual effects of heavy rows.

    Influence is a first-order term. A heavy row moves the thresholds of its own categories, and then moves a
    correlation several times as far as that says. So its effect is measured, by capping its weight alone.
    """
    if group.rows.weights is None:
        return group
    used = np.flatnonzero(group.rows.weights_and_size()[0])
    own = group.rows.weights[used]
    counts = (group.influence.weights / group.influence.sizes) ** 2
    capped = _capped(own, counts)
    if not len(heavy := np.flatnonzero(capped < own)):
        return group

    def with_weights(some: np.ndarray, new: np.ndarray) -> Group:
        weights = np.array(group.rows.weights)
        weights[used[some]] = new[some]
        return _group(dataclasses.replace(group.rows, weights=weights), categories, "auto", first=False)

    light, copies = with_weights(heavy, capped), np.maximum(counts, 1.0)
    one_copy_capped = own - (own - capped) / copies
    moves = np.array([group.statistics - with_weights(row, one_copy_capped).statistics for row in heavy[:, None]]).T
    moves *= copies[heavy] / light.influence.weights[heavy]
    share = counts @ capped / (counts @ own)

    def of(rows: np.ndarray) -> np.ndarray:
        return share * light.influence.of(rows) + moves @ (heavy[:, None] == rows)

    return light._replace(influence=light.influence._replace(of=of))


def sizes_of(groups: Sequence[Group]) -> np.ndarray:
    return np.array([group.moments.n_obs for group in groups])


def units_of(target: WeightedSample, estimator: AnyWLS) -> np.ndarray:
    """Of each statistic."""
    cells, deviations = cells_of(estimator.table), np.append(target.deviations, 1.0)
    return deviations[cells.first] * deviations[cells.second]


def _check_units(deviations: np.ndarray, names: Names) -> None:
    least, most = int(deviations.argmin()), int(deviations.argmax())
    if (ratio := deviations[most] / deviations[least]) > _MOST_UNLIKE_UNITS:
        raise ValueError(
            f'method="uls" adds up squares in the data\'s units, and the standard deviation of column '
            f"{label(names, most)} is {ratio:,.0f} times that of column {label(names, least)}, which would be lost in "
            'rounding. Rescale the continuous columns, or use method="dwls".'
        )


def target_of(groups: Sequence[Group], estimator: AnyWLS) -> WeightedSample:
    """The weights of DWLS take the rows to be independent, so that clusters leave the estimates as they are."""
    cells, sizes = cells_of(estimator.table), sizes_of(groups)
    statistics, is_ordinal = np.array([group.statistics for group in groups]), np.array(estimator.categories) > 0
    centre = sizes @ np.array([group.moments.mean for group in groups]) / sizes.sum()
    variances = statistics[:, cells.place.diagonal()]
    deviations = np.where(is_ordinal, 1.0, np.sqrt(sizes @ variances / sizes.sum()))
    units = units_of(target := WeightedSample(centre, deviations, statistics, statistics), estimator)
    if estimator.method == "dwls":
        variances = np.hstack([variances, np.ones((len(groups), 1))])
        least = _LEAST_VARIANCE * variances[:, cells.first] * variances[:, cells.second]
        spreads = sizes[:, None] * np.array([group.for_weights.variances(len(units)) for group in groups])
        weights = units**2 / np.maximum(spreads, least)
    elif estimator.rotates and estimator.standardize:  # It is of the correlations, as in minres.
        weights = np.ones_like(statistics)
    else:
        _check_units(deviations, groups[0].rows.tables["data"].names)
        weights = np.ones_like(statistics) * units**2
    origins = centre[cells.first] * (cells.second == len(centre))
    return target._replace(statistics=(statistics - origins) / units, weights=weights * ~cells.is_unit)


def influences_of(groups: Sequence[Group], units: np.ndarray) -> list[Influence]:
    """On the statistics in their ``units``."""

    def standardised(own: Influence) -> Influence:
        return own if (units == 1).all() else own._replace(of=lambda rows: own.of(rows) / units[:, None])

    return [standardised(group.influence) for group in groups]
