"""Two-step correlations of ordinal and continuous columns: thresholds from each margin, then each pair by itself."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from .bivariate_normal import Floats
from .pairwise import PairSums
from .polychoric_pairs import Correction, Margin, polychoric_pairs
from .polyserial_pairs import polyserial_pairs

MAX_CATEGORIES = 50

_NARROWEST_CATEGORY = 1e-9  # A category of negligible weight would otherwise round to no width and no probability.
_CANCELLED = 1e-6  # A variance this small beside its mean square has lost six digits.


class Latent(NamedTuple):
    """The normal variables behind the columns."""

    correlation: Floats
    """Not smoothed, so not always positive definite. An entry is exactly ±1 where the likelihood is greatest there."""
    categories: tuple[Floats, ...]
    """Each column's sorted observed codes. Empty for a continuous column."""
    thresholds: tuple[Floats, ...]
    """The normal quantiles that separate each column's categories. Empty for a continuous column."""
    mean: Floats
    """0 for an ordinal column."""
    sd: Floats
    """1 for an ordinal column. The divisor is the total weight."""


class Columns(NamedTuple):
    """One table's columns of each kind, in their own order."""

    margins: list[Margin]
    continuous: list[Floats]  # Standardised.


class TwoStep(NamedTuple):
    """The estimates, with the rows as they were prepared for them."""

    latent: Latent
    used: slice | NDArray[np.bool_]  # The rows that have weight. The fields below hold no others.
    columns: Columns
    weights: Floats | None  # The heaviest is 1.
    correction: Correction


def latent_correlations(
    values: Floats, ordinal: NDArray[np.bool_], weights: Floats | None, labels: Sequence[str], empty_cell: float = 0.0
) -> Latent:
    """Polychoric, polyserial or Pearson correlations, each from the rows where both columns are seen.

    Thresholds, means and standard deviations come from each whole column.

    Args:
        values: Shape (n, p), with NaN in empty cells and finite elsewhere. Each pair shares some rows, in
            which a column that varies does so too, as ``Observations.check_pairs`` makes sure of.
        ordinal: Which of the p columns are ordinal.
        weights: Non-negative. A row of zero weight is as if absent.
        labels: The columns' names as they should appear in errors.
        empty_cell: What the lone empty cell of a 2×2 table is given. It alone depends on the scale of ``weights``.
    """
    return two_step(values, ordinal, weights, labels, empty_cell).latent


def two_step(
    values: Floats, ordinal: NDArray[np.bool_], weights: Floats | None, labels: Sequence[str], empty_cell: float
) -> TwoStep:
    """The work of ``latent_correlations``."""
    rows: slice | NDArray[np.bool_] = slice(None)
    correction = Correction(empty_cell)
    if weights is not None:
        heaviest = float(weights.max(initial=0)) or 1.0
        weights, correction = weights / heaviest, Correction(empty_cell, min(1 / heaviest, len(weights)))
        rows = weights >= np.finfo(np.float64).tiny
        weights = weights[rows]

    p = values.shape[1]
    categories, thresholds = [np.empty(0)] * p, [np.empty(0)] * p
    mean, sd = np.zeros(p), np.ones(p)
    columns = Columns([], [])
    for j in np.argsort(~ordinal, kind="stable").tolist():  # Ordinal columns are refused before others are copied.
        column = np.ascontiguousarray(values[:, j][rows])
        observed = column[~np.isnan(column)]
        if ordinal[j]:
            categories[j] = distinct_codes(observed, labels[j])
            codes = _codes(column, categories[j])
            thresholds[j] = _thresholds(np.bincount(codes, weights)[: len(categories[j])])
            columns.margins.append(Margin(codes, _separated(thresholds[j])))
        else:
            _check_varies(observed, labels[j])
            standardised, mean[j], sd[j] = _standardise(column, weights)
            columns.continuous.append(standardised)
    correlation = _correlations([columns], ordinal, weights, correction)[0]
    latent = Latent(correlation, tuple(categories), tuple(thresholds), mean, sd)
    return TwoStep(latent, rows, columns, weights, correction)


def correlations_once_cut(
    latent: Floats, cuts: Sequence[Floats], empty_cell: float = 0.0, weights: Floats | None = None
) -> Floats:
    """The two-step correlations of many tables (count, p, n), after each column is cut at its ``cuts``.

    A column without cuts stays continuous. Empty cells are NaN. The ``weights`` are positive, with a mean of one.
    """
    tables = [Columns([], []) for _ in latent]
    for j, own in enumerate(cuts):
        for columns, column in zip(tables, latent[:, j], strict=True):
            if len(own):
                columns.margins.append(_cut(column, own, weights))
            else:
                columns.continuous.append(_standardise(column, weights)[0])
    return _correlations(tables, np.array([len(own) > 0 for own in cuts]), weights, Correction(empty_cell))


def _cut(column: Floats, cuts: Floats, weights: Floats | None) -> Margin:
    """Without the categories that no row falls in. One row stands apart where all would fall in one."""
    empty = np.isnan(column)
    codes, below, size = np.zeros(len(column), np.uint8), [0], len(column) - int(np.count_nonzero(empty))
    for cut in cuts:
        above = column > cut
        if below[-1] < (count := size - int(np.count_nonzero(above))) < size:
            codes += above.view(np.uint8)
            below.append(count)
    if len(below) == 1:
        codes[empty.argmin()], below = 1, [0, size - 1]
    codes[empty] = len(below)
    if weights is not None:
        return Margin(codes, _separated(_thresholds(np.bincount(codes, weights)[: len(below)])))
    return Margin(codes, ndtri(np.array(below[1:]) / size))


def _correlations(
    tables: Sequence[Columns], ordinal: NDArray[np.bool_], weights: Floats | None, correction: Correction
) -> Floats:
    """A matrix for each table. The pairs of all the tables are solved together."""
    (coded,), (measured,), count = np.nonzero(ordinal), np.nonzero(~ordinal), len(tables)
    result = np.tile(np.eye(len(ordinal)), (count, 1, 1))
    if len(measured) > 1:
        result[:, measured[:, None], measured] = [_pearson(table.continuous, weights) for table in tables]
    if len(coded) > 1:
        own = np.stack(np.triu_indices(len(coded), 1))
        pairs = (own[:, None] + len(coded) * np.arange(count)[:, None]).reshape(2, -1)
        found = polychoric_pairs([margin for table in tables for margin in table.margins], pairs, weights, correction)
        left, right = coded[own]
        result[:, left, right] = result[:, right, left] = found.reshape(count, -1)
    mixed = [(column, margin) for table in tables for column in table.continuous for margin in table.margins]
    found = polyserial_pairs(mixed, weights).reshape(count, len(measured), len(coded))
    result[:, measured[:, None], coded] = result.mT[:, measured[:, None], coded] = found
    return result


def _check_varies(observed: Floats, label: str) -> None:
    if not len(observed):
        raise ValueError(f"Column {label} is never observed, so it has no correlations. Drop it.")
    if observed.min() == observed.max():
        raise ValueError(f"Column {label} is constant, so it has no correlations. Drop it.")


def distinct_codes(observed: Floats, label: str) -> Floats:
    """Of an ordinal column, sorted."""
    _check_varies(observed, label)
    categories = np.unique(observed)
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {label} has {len(categories)} categories, and an ordinal column can have at most "
            f"{MAX_CATEGORIES}. Leave it out of `ordinal=` to treat it as continuous."
        )
    return categories


def _codes(column: Floats, categories: Floats) -> NDArray[np.uint8]:
    """Each cell's category, and one past the last for NaN. With so few, counting is faster than a binary search."""
    codes = np.full(len(column), len(categories), dtype=np.uint8)
    for category in categories:
        codes -= (column <= category).view(np.uint8)
    return codes


def _thresholds(counts: NDArray[np.number]) -> Floats:
    """Each quantile comes from its smaller tail, whose share does not round to 1."""
    below, above = np.cumsum(counts)[:-1], np.cumsum(counts[::-1])[-2::-1]
    return np.where(below <= above, 1, -1) * ndtri(np.minimum(below, above) / (below + above))


def _separated(thresholds: Floats) -> Floats:
    separated = thresholds.tolist()
    for k in range(1, len(separated)):
        separated[k] = max(separated[k], separated[k - 1] + _NARROWEST_CATEGORY)
    return np.array(separated)


def _standardise(column: Floats, weights: Floats | None) -> tuple[Floats, float, float]:
    """The standardised column, its mean and its standard deviation."""
    present = ~np.isnan(column)
    weights = None if weights is None else weights[present]
    exponent = np.frexp(np.abs(column[present]).max())[1]  # An exact scaling, so that squares stay in range.
    column = np.ldexp(column, -exponent)
    mean = np.average(column[present], weights=weights)
    sd = np.sqrt(np.average((column[present] - mean) ** 2, weights=weights))
    return (column - mean) / sd, np.ldexp(mean, exponent), np.ldexp(sd, exponent)


def _pearson(columns: Sequence[Floats], weights: Floats | None) -> Floats:
    """Correlations of standardised columns, with each pair centred and scaled on the rows that it shares."""
    z = np.stack(columns).T
    total, sums, squares, products = PairSums.of_cells(z, np.ones(len(z)) if weights is None else weights)
    spread = squares - sums * (sums / total)
    cancelled = spread <= _CANCELLED * squares
    scale = np.sqrt(np.where(cancelled, 1, spread))
    correlation = np.triu((products - sums * (sums.T / total)) / scale / scale.T, 1)
    for i, j in np.argwhere(np.triu(cancelled | cancelled.T, 1)):
        correlation[i, j] = _pearson_in_two_passes(columns[i], columns[j], weights)
    return np.clip(correlation + correlation.T + np.eye(len(columns)), -1, 1)


def _pearson_in_two_passes(x: Floats, y: Floats, weights: Floats | None) -> float:
    shared = ~np.isnan(x + y)
    x, y, weights = x[shared], y[shared], None if weights is None else weights[shared]
    return float(np.average(_standardise(x, weights)[0] * _standardise(y, weights)[0], weights=weights))
