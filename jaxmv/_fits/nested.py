"""The default test between two nested fits, from what each kept of its rows.

The ratio's mean is the variance of the wider model's scores in the directions that the narrower one lacks, at the
wider fit (Satorra, 2000). An exploratory fit keeps no such matrix, and then it is the difference of the two fits' t.
"""

from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, at_least, at_most, constant, diagonal, eye, full, namespace, take, total
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import solve
from .._influence.residuals import Whitening
from .._influence.sandwich import Information
from .._model.parameter_table import ParameterTable
from .._structured.layout import Directions, Layout, layout_of
from .._structured.likelihood import traces
from .._structured.matrices import by_parameter, entries
from .fitted import Fitted, over_groups, with_group_axis
from .scaled import Misfit, misfit_of, with_derivative_of
from .spread import Estimates, whitening_of

SCALED_DIFFERENCE = "scaled difference"
_NOT_NESTED = 1e-4  # In the discrepancy: more than the tolerance of a solver explains.
_LEEWAY = 0.95  # In skewed items, cross-loadings vary this much less than either residuals or loadings on average.


class Pair(NamedTuple):
    """What is known of two nested models before any data."""

    narrow: ParameterTable | None  # None for unrestricted loadings.
    wide: ParameterTable | None
    df: int  # The difference.
    wide_df: int
    order: tuple[int, ...]  # For each variable of the wider model, its place in the narrower.
    has_spare_factors: bool
    rounding: float


def fits_better(gap: Array) -> Array:
    """``gap`` is the discrepancy of the narrower fit, less that of the wider."""
    return gap < -_NOT_NESTED


def refuse_better_fit(gap: float) -> None:
    if fits_better(gap):
        raise ValueError("`restricted` fits better than `full`, so it is not nested in it.")


class _Tangents(NamedTuple):
    """Of the narrower model, whitened by its own fit."""

    columns: Array  # (..., groups, p, columns).
    directions: Directions
    parameters: np.ndarray  # (groups, directions, free): one where a direction belongs to a parameter.


def _tangents(fit: Fitted, whitening: Whitening, table: ParameterTable | None) -> _Tangents:
    xp, (p, m) = namespace(fit.n_obs), fit.loadings.shape[-2:]
    if table is not None:
        layout = layout_of(table)
        parameters = layout.numbers[:, layout.moving, None] == np.arange(table.n_free)
        return _Tangents(whitening.columns, layout.directions, parameters.astype(float))
    units = whitening.columns[..., 0, :, :]
    heads, tails = np.tile(np.arange(p), m + 1), np.r_[:p, p + np.repeat(np.arange(m), p)]
    columns = xp.concat([units, units @ fit.loadings], axis=-1)[..., None, :, :]
    return _Tangents(columns, Directions(heads, tails, np.ones(len(heads))), np.eye(len(heads))[None])


def _change_of_basis(narrow: Fitted, wide: Fitted, source: Array, target: Array, order: tuple[int, ...]) -> Array:
    """(..., groups, p, p): takes what one fit has whitened to the other's whitening, order of variables and units."""
    xp, size = namespace(wide.n_obs), target.shape[-1]
    assert narrow.internals.moments is not None and wide.internals.moments is not None
    given, wanted = (diagonal(moments.covariance) for moments in (narrow.internals.moments, wide.internals.moments))
    units = with_group_axis(wide, xp.sqrt(wanted / take(given, np.array(order), -1)), 1)
    units = xp.concat([units, xp.ones_like(units[..., : size - len(order)])], axis=-1)
    return (target * units[..., None, :]) @ take(solve(source, eye(size, source)), np.r_[order, len(order) : size], -2)


def _added_directions(
    columns: Array, narrow: _Tangents, information: Information, n_obs: Array, layout: Layout
) -> Array:
    """Takes the wider model's scores to orthonormal directions, without those that the ``narrow`` one has too."""
    xp, (a, b, c), count = namespace(n_obs), narrow.directions, columns.shape[-1]
    both, root = xp.concat([columns, narrow.columns], axis=-1), information.whitener()
    gram = both.mT @ both
    crossed = traces(gram, gram, Directions(a + count, b + count, c), layout.directions) * n_obs[..., None, None]
    crossed = by_parameter(layout, xp.moveaxis(constant(narrow.parameters, n_obs).mT @ crossed, -3, -2))
    shared = (crossed * information.unit[..., None, :]) @ root.mT
    shared = Information.of(shared @ shared.mT).root_of_inverse() @ shared
    return root - shared.mT @ (shared @ root)


def _by_scores(narrow: Fitted, wide: Fitted, ratio: Array, pair: Pair) -> Misfit:
    """With empty cells, scores are tested in place of the ``ratio``, since only their variance is known."""
    xp, spread, table, n_obs = namespace(ratio), wide.internals.spread, pair.wide, with_group_axis(wide, wide.n_obs)
    assert spread is not None and spread.n_units is not None and table is not None and narrow.internals.spread
    own = whitening_of(Estimates.of(narrow), pattern=pair.narrow)
    other = whitening_of(Estimates.of(wide), pattern=table)
    between = _change_of_basis(narrow, wide, own.matrix, other.matrix, pair.order)
    tangents = _tangents(narrow, own, pair.narrow)
    columns, layout = other.columns, layout_of(table)
    information = other.information(n_obs, table)
    added = _added_directions(
        columns, tangents._replace(columns=between @ tangents.columns), information, n_obs, layout
    )
    if (residual := narrow.internals.spread.residual) is not None:
        gradients, (a, b, c) = between.mT @ columns, layout.directions
        scores = entries(gradients.mT @ residual @ gradients, a, b) * constant(c, ratio) * n_obs[..., None]
        scores = (added @ (by_parameter(layout, scores) * information.unit)[..., None])[..., 0]
        ratio = xp.vecdot(scores, scores)
    variance, has_rows = added @ spread.scaled_scores(information) @ added.mT, spread.mean != 0
    mean, n_units = xp.sum(diagonal(variance), axis=-1), xp.where(has_rows, spread.n_units, xp.sum(n_obs, axis=-1))
    mean = xp.where(has_rows, mean, float(pair.df))
    squares = at_least(total(variance * variance) - mean * mean / n_units, mean * mean / pair.df)
    # The fewer the units behind B, the more it falls short. Half a unit for each group is what simulations show.
    return Misfit(ratio, mean * (1 + table.n_groups / (2 * n_units)), mean * mean / squares)


def _restricts_only_factors(table: ParameterTable) -> bool:
    layout = layout_of(table)
    return not table.has_means and layout.of_parameters(layout.is_uniqueness).sum() == table.p


def difference_of(first: Misfit, second: Misfit, ratio: Array, df: Any, narrow_df: Any, incomplete: bool) -> Misfit:
    """The difference of two t is noisy, so its scale is at least that of normal rows, or that of the ``first``.

    With empty cells, t is not on the scale of the ``ratio``, and the difference of the two T is tested instead.
    """
    value = at_least(first.value - second.value, 0.0) if incomplete else ratio
    return Misfit(value, at_least(first.mean - second.mean, at_most(first.mean / narrow_df, 1.0) * df))


def difference_by_spare_factors(first: Misfit, second: Misfit, df: Array, wide_df: Array) -> Array:
    """A spare factor chases outlying rows. It then takes as much from t as from T, so each fit keeps its own scale."""
    left = namespace(df).where(wide_df > 0, second.as_chi_square(at_least(wide_df, 1.0)), 0.0)
    return at_least(first.as_chi_square(wide_df + df) - left, 0.0)


def _misfits(narrow: Fitted, wide: Fitted, pair: Pair) -> tuple[Misfit, Misfit]:
    first = misfit_of(narrow, float(pair.wide_df + pair.df), pair.narrow, pair.rounding)
    return first, misfit_of(wide, float(pair.wide_df), pair.wide, pair.rounding)


def _by_means(narrow: Fitted, wide: Fitted, ratio: Array, pair: Pair) -> Misfit:
    """Against unrestricted loadings, the scale is held between those of the residuals and of the loadings."""
    xp, spread, (p, m) = namespace(ratio), wide.internals.spread, wide.loadings.shape[-2:]
    assert spread is not None
    (first, second), narrow_df = _misfits(narrow, wide, pair), max(pair.wide_df + pair.df, 1)
    found = difference_of(first, second, ratio, pair.df, narrow_df, narrow.internals.full_information)
    if pair.wide is not None or pair.narrow is None or not _restricts_only_factors(pair.narrow):
        return found
    of_residuals, scale = first.mean / narrow_df, (first.mean - second.mean) / pair.df
    of_loadings = xp.where(spread.mean == 0, 1.0, spread.slopes / (m * (p - m)))
    least, most = _LEEWAY * xp.minimum(of_residuals, of_loadings), xp.maximum(of_residuals, of_loadings)
    return Misfit(found.value, xp.minimum(xp.maximum(scale, least), most) * pair.df)


def scaled_difference(narrow: Fitted, wide: Fitted, ratio: Array, pair: Pair) -> Array:
    """The statistic that stands for the likelihood ``ratio``, on the scale of χ²."""
    (narrow, wide, frozen), spread = stop_gradient((narrow, wide, ratio)), wide.internals.spread
    assert spread is not None
    df, wide_df = (full(frozen.shape, float(each), frozen) for each in (pair.df, pair.wide_df))
    if pair.has_spare_factors:
        return with_derivative_of(difference_by_spare_factors(*_misfits(narrow, wide, pair), df, wide_df), ratio)
    same_means = len({table is not None and table.has_means for table in (pair.narrow, pair.wide)}) == 1
    misfit = (_by_scores if spread.scores is not None and same_means else _by_means)(narrow, wide, frozen, pair)
    # As in Bartlett's correction, each group loses a row to its means, and one to each loading of a variable.
    lost = 1 + wide.loadings.shape[-1] if pair.wide is None else 2 * pair.wide.n_groups
    misfit = misfit._replace(value=misfit.value * (1 - lost / over_groups(wide, wide.n_obs)))
    return with_derivative_of(misfit.as_chi_square(df), ratio)
