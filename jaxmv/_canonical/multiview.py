"""``multiview_cca``."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, is_traced, to_numpy
from .._arrays.records import updated, with_internals
from .._input import checks
from .._input.tables import check_not_a_matrix
from .._moments.constants import constants_of, in_places, moments_in_places
from .._moments.moments import data_problems
from .._moments.observations import MISSING, Observations, variances
from .arguments import CONSTANT, list_views, read_shrinkage, read_views, view_label
from .constants import check_finite_variances, only_varying
from .multiview_kernels import SEVERAL_VIEWS, Solved
from .multiview_result import MultiviewFit
from .passes import from_statistics, n_different, statistics_of, unless_filling
from .scaling import Shape, places

_PER_COMPONENT = ("correlations", "weights", "loadings", "pair_correlations", "variances")


def _n_components(asked: Any, ranks: list[int]) -> int:
    """The two largest views alone have as many positive eigenvalues as the lesser rank, and all views no fewer."""
    most = sorted(ranks)[-2]
    if asked is not None and checks.count("n_components", asked) > most:
        raise ValueError(
            f"`n_components` is {asked}, but views of ranks {checks.listing(map(str, ranks))} allow at most {most}, "
            "the second greatest rank."
        )
    return most if asked is None else int(asked)


def _solve(rows: Observations, shrinkage: Sequence[Any], shape: Shape, missing: str) -> Solved:
    """By the route that the rows need."""
    if max(shape.widths) >= (n := rows.blocks[0].shape[-2]):
        checks.square_limit(sum(min(width, n) for width in shape.widths), "Each wide view counts as many as its rows.")
    found = statistics_of(rows, shape, missing, every_pair=True)
    joint, rows = found.moments, found.rows
    if rows.visible and joint is None:
        rows.check_variances(np.zeros(0), rows.totals.n_obs)
    elif rows.visible and joint is not None:
        rows.check_variances(variances(joint), joint.n_obs, constant=shape.ignores_constants)
        checks.warn(data_problems(joint))
    solved = from_statistics(SEVERAL_VIEWS, found, rows.work.take(shrinkage), shape)
    fit = with_internals(solved.fit, moments=joint)
    if rows.counts is not None:
        fit, degenerate = unless_filling(fit, fit.ranks, n_different(rows), estimates=_PER_COMPONENT)
        solved = solved._replace(degenerate=degenerate)
    if found.levels is not None:
        fit = updated(fit, means=[mean + found.levels[..., shape.places[i]] for i, mean in enumerate(fit.means)])
    if joint is not None and joint.internals.converged is not None:
        fit = updated(fit, converged=fit.converged & joint.internals.converged)
    return solved._replace(fit=fit)


def _explain_failure(solved: Solved, rows: Observations, ignores: bool) -> None:
    """Raise if one concrete fit has no answer because of a column's variance, or of too few rows."""
    check_finite_variances(rows)
    if not (ignores and to_numpy(solved.fit.ranks).all()):
        rows.refuse(~to_numpy(solved.varies), checks.CONSTANT)
    if len(degenerate := np.argwhere(to_numpy(solved.degenerate))):
        (i, j), ranks = degenerate[0], to_numpy(solved.fit.ranks)
        n = min(float(to_numpy(size)) for size in (solved.fit.n_obs, n_different(rows)))
        raise ValueError(
            f"`{view_label(i)}` and `{view_label(j)}` have ranks {ranks[i]:.0f} and {ranks[j]:.0f} in {n:g} rows, so "
            "they would correlate perfectly whatever the data. Give both some `shrinkage`."
        )


def _fit(rows: Observations, n_components: Any, shrinkage: Sequence[Any], missing: str, ignores: bool) -> MultiviewFit:
    """In the working library. One concrete fit has no components beyond the views' ranks."""
    n, widths = rows.blocks[0].shape[-2], tuple(block.shape[-1] for block in rows.blocks)
    k = _n_components(n_components, [min(width, n - 1) for width in widths])
    solved = _solve(rows, shrinkage, Shape(widths, k, rows.work.epsilon, (True,) * len(widths), ignores), missing)
    fit = solved.fit
    if fit.converged.ndim or is_traced(fit):
        return fit
    if not (fit.converged and to_numpy(solved.varies).all()):
        _explain_failure(solved, rows, ignores)
    if (most := _n_components(n_components, [int(rank) for rank in to_numpy(fit.ranks)])) >= k:
        return fit
    return updated(fit, **{name: jax.tree.map(lambda a: a[..., :most], getattr(fit, name)) for name in _PER_COMPONENT})


def _without_constants(rows: Observations, *options: Any) -> MultiviewFit:
    """Of one concrete data set, which is fitted without them. They are then given their places back."""
    constants, where = constants_of(rows), places([block.shape[-1] for block in rows.blocks])
    kept = ~to_numpy(constants.mask)
    fit = _fit(dataclasses.replace(rows, tables=only_varying(rows.tables, kept)), *options)

    def placed(parts: Any, axis: int, fill: Any = 0.0) -> list[Array]:
        return [in_places(part, kept[own], axis, fill) for part, own in zip(parts, where, strict=True)]

    means = [mean + constants.levels[own] for mean, own in zip(placed(fit.means, -1), where, strict=True)]
    fit = updated(fit, weights=placed(fit.weights, -2), loadings=placed(fit.loadings, -2), means=means)
    moments = None if fit.internals.moments is None else moments_in_places(fit.internals.moments, kept)
    return with_internals(fit, varies=placed(fit.internals.varies, -1, False), moments=moments)


def multiview_cca(
    views: Any,
    n_components: int | None = None,
    shrinkage: Any = 0.0,
    *,
    weights: Any = None,
    counts: Any = None,
    missing: str = "auto",
    constant: str = "raise",
) -> MultiviewFit:
    """CCA of two or more views of the same rows: the combinations of each view's columns that agree most.

    The weights wᵢ maximise Σ wᵢ'Rᵢⱼwⱼ, over the pairs of different views, for a fixed Σ wᵢ'Mᵢwᵢ. Here Rᵢⱼ are the
    correlations between two views' columns, and Mᵢ = (1 − c)Rᵢᵢ + cI for the view's shrinkage c. Without shrinkage,
    that is the summed covariance of the variates for a fixed sum of their variances. It is one eigenproblem, whose
    later solutions are the later components. For two views it is ``cca``.

    Args:
        views: A list of tables (..., n, pᵢ), as arrays or data frames; or one array whose first axis runs over them.
        n_components: How many; at most, and by default, the second greatest of the views' ranks.
        shrinkage: From 0 to 1, or a list with one for each view. It pulls a view's correlation matrix toward the
            identity, so units never matter. Two views that together have as many columns as there are rows need it.
        weights, counts, missing: As for ``moments``.
        constant: For a column with no variance or no values, "raise" or "ignore", as for ``cca``.

    Returns:
        A ``MultiviewFit``, with a list of weights (..., pᵢ, k), and the mean correlation (..., k) of the variates.

    Examples:
        >>> import jaxmv as mv
        >>> x = mv.datasets.holzinger().values
        >>> mv.multiview_cca([x[:, :3], x[:, 3:6], x[:, 6:]], 2).correlations.round(2)
        array([0.35, 0.11])

    References:
        Kettenring, J. R. (1971). Canonical analysis of several sets of variables. Biometrika, 58(3), 433–451.
    """
    tables = read_views(list_views(views))
    shrinkage, missing = read_shrinkage(shrinkage, len(tables)), checks.choice("missing", missing, MISSING)
    for label, table in tables.items():
        check_not_a_matrix(table, label)
    n, widths = tables[view_label(0)].shape[-2], tuple(table.shape[-1] for table in tables.values())
    rows = Observations.read(tables, weights, counts, also=shrinkage, uncompiled=max(widths) >= n)
    if n < 2:
        raise ValueError("The views have fewer than 2 rows, so they have no correlations.")
    ignores = checks.choice("constant", constant, CONSTANT) == "ignore"
    route = _without_constants if ignores and rows.visible else _fit
    try:
        fit = route(rows, n_components, shrinkage, missing, ignores)
    except checks.NoVarianceError as error:
        if not ignores:
            raise ValueError(f'{error} Or have such columns left out: `constant="ignore"`.') from None
        raise
    names = tuple(table.names for table in tables.values())
    library = next((table.library for table in tables.values() if table.library), None)
    return with_internals(updated(rows.work.give(fit), names=names if any(names) else None), library=library)
