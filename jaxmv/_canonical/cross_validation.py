"""``cca_cv``: the shrinkage, and the strength of an L1 penalty, that give the best held-out correlation."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, to_numpy
from .._arrays.linalg import last_eigenvectors
from .._arrays.records import record, updated, with_internals
from .._input import checks
from .._input.design import read_clusters, set_apart
from .._input.strengths import read_l1
from .._input.tables import read_labels
from .._moments.observations import Observations
from .._report.progress import progress
from .._report.summary import Grid, Report, Summarized, figure
from .._solvers.sparse_pairs import sparse_pairs
from .arguments import CONSTANT, n_pairs, one_shrinkage, read_blocks
from .cca import cca
from .constants import constants_of, only_varying
from .result import CanonicalFit
from .sparsity import blocks_of_rows
from .spectra import Axes, complete_blocks, principal_axes, scaled_blocks, scaled_like

_CONSTANT = 1e-12  # A variate whose spread is this small beside its size differs only by rounding.
_TOLERANCE = 1e-7  # Of a sparse fit in a fold, far below the noise in a held-out correlation.

Split = tuple[np.ndarray, np.ndarray]
"""A block's rows to fit, and its held-out rows."""


@record
class CrossValidation(Summarized):
    """The result of ``cca_cv``.

    Attributes:
        fit: The CCA of all rows at the best values.
        shrinkage: That pair, for x and y.
        l1: That strength.
        correlations: The held-out correlation of each pair there, averaged over the folds. A fold whose
            held-out variate is constant counts as zero. It is left out if a whole block is constant there, or if,
            without ``l1``, no shrinkage has that pair. Being the best of a grid, it is a little optimistic.
        scores: The mean of those over pairs, for each value of ``x_grid`` (rows) and ``y_grid`` (columns). If strengths
            were tried, a first axis runs over ``l1_grid``.
    """

    fit: CanonicalFit
    shrinkage: Array
    correlations: Array
    scores: Array
    x_grid: Array
    y_grid: Array
    l1: Array
    l1_grid: Array

    def _is_single(self) -> bool:
        return self.shrinkage.ndim == 1

    def _report(self) -> Report:
        best, scores, path = "Best shrinkage {:g} for x and {:g} for y".format(*self.shrinkage), self.scores, []
        if scores.ndim == 3:
            best, scores = f"{best}, with l1 {self.l1:g}", scores[np.argmin(np.abs(self.l1_grid - self.l1))]
            tops = np.fmax.reduce(self.scores, axis=(1, 2))
            path = [Grid([f"{strength:g}" for strength in self.l1_grid], {"at its best shrinkage": tops}, "l1")]
        columns = {f"{c:g}": column for c, column in zip(self.y_grid, scores.T, strict=True)}
        table = Grid([f"{c:g}" for c in self.x_grid], columns, "x \\ y")
        found = ", ".join(map(figure, self.correlations))
        return Report("Held-out canonical correlation", [f"{best}: {found}.", table, *path])


def assign_folds(groups: np.ndarray, n_folds: int, random: np.random.Generator) -> np.ndarray:
    """Shuffle the groups, then deal each, largest first, to the fold that has the fewest rows."""
    sizes = np.bincount(groups)
    order, folds, loads = random.permutation(len(sizes)), np.zeros(len(sizes), int), np.zeros(n_folds, int)
    if sizes.max() == 1:
        folds[order] = np.arange(len(sizes)) % n_folds
        return folds[groups]
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        folds[group] = loads.argmin()
        loads[folds[group]] += sizes[group]
    return folds[groups]


def _held_out(x: Axes, y: Axes, x_grid: np.ndarray, y_grid: np.ndarray, k: int) -> np.ndarray:
    """Correlations (x grid, y grid, pair); NaN for a pair that the fold lacks, or that is constant in its own rows.

    On principal axes, shrinkage only rescales the cross-correlation.
    """
    if len(y.values) > len(x.values):
        return _held_out(y, x, y_grid, x_grid, k).swapaxes(0, 1)
    cross, result = x.scores.T @ y.scores, np.full((len(x_grid), len(y_grid), k), np.nan)
    if not (k := min(k, len(y.values))):
        return result
    for i, x_damping in enumerate(map(x.damping, x_grid)):
        half = cross * x_damping[:, None]
        gram = half.T @ half
        for j, y_damping in enumerate(map(y.damping, y_grid)):
            b = last_eigenvectors(gram * np.outer(y_damping, y_damping), k)[:, ::-1] * y_damping[:, None]
            u, v = map(_unit_deviations, (x.held_out @ (half @ b * x_damping[:, None]), y.held_out @ b))
            result[i, j, :k] = (u * v).sum(axis=0)
    return result


def _unit_deviations(variates: np.ndarray) -> np.ndarray:
    """Centred columns of unit length; NaN for one that is constant."""
    deviations = variates - variates.mean(axis=-2, keepdims=True)
    lengths, sizes = (np.linalg.norm(a, axis=-2, keepdims=True) for a in (deviations, variates))
    return deviations / np.where(lengths > _CONSTANT * sizes, lengths, np.nan)


def _sparse_held_out(x: Split, y: Split, grids: list[np.ndarray], strengths: np.ndarray, k: int) -> np.ndarray:
    """As ``_held_out``, after a first axis of positive strengths.

    A pair scores zero if it keeps no column, or only such as are constant in held-out blocks that do vary.
    """
    result = np.full((len(strengths), len(grids[0]), len(grids[1]), k), np.nan)
    if any(np.isnan(_unit_deviations(held_out)).all() for _, held_out in (x, y)):
        return result
    for i, j in np.ndindex(result.shape[1:3]):
        blocks = blocks_of_rows(x[0], y[0], np.array([grids[0][i], grids[1][j]])).cheapest()
        with np.errstate(all="ignore"):
            a, b, _ = sparse_pairs(blocks, strengths[:, None, None], k, _TOLERANCE)
        found = (_unit_deviations(x[1] @ a) * _unit_deviations(y[1] @ b)).sum(axis=-2)
        result[:, i, j] = np.nan_to_num(found)
    return result


def _read_grids(shrinkage: Any) -> list[np.ndarray]:
    nested = hasattr(shrinkage, "__len__") and len(shrinkage) == 2 and any(map(np.ndim, shrinkage))
    grids = [np.atleast_1d(to_numpy(grid)) for grid in (shrinkage if nested else (shrinkage, shrinkage))]
    if any(grid.ndim != 1 or not grid.size for grid in grids):
        raise ValueError("`shrinkage` must be a list of values to try, or a pair of such lists for x and y.")
    return [np.array([one_shrinkage(c) for c in grid.tolist()]) for grid in grids]


def _read_strengths(l1: Any) -> np.ndarray:
    strengths = np.atleast_1d(0.0 if (given := read_l1(l1)) is None else to_numpy(given)).astype(float)
    if strengths.ndim != 1:
        raise ValueError("`l1` must be a list of strengths to try.")
    return strengths


def cca_cv(
    x: Any,
    y: Any,
    n_components: int = 1,
    *,
    shrinkage: Any = (0.01, 0.1, 0.5, 0.9, 1.0),
    l1: Any = None,
    standardize: bool = True,
    n_folds: int = 5,
    groups: Any = None,
    clusters: Any = None,
    confounds: Any = None,
    constant: str = "raise",
    seed: Any = 0,
) -> CrossValidation:
    """Choose each block's shrinkage, and ``l1``, by the mean held-out correlation of the leading pairs, and fit.

    The score is the mean, over folds and pairs, of corr(Xa, Yb) in a fold's rows, for a and b fitted without them.

    Each fold decomposes each block once for the whole grid, on the host. Means, scales and confounders are fitted
    inside the fold. Rows must be complete.

    Args:
        shrinkage: The values to try for both blocks, or a pair of such lists. Every combination is tried.
        l1: The strengths to try with each of those. Each combination then takes a fit of its own in each fold, so
            a short list of shrinkages saves time. A pair that keeps no column scores zero.
        standardize, confounds, constant: As for ``cca``.
        groups: A label for each row. Rows with one label, such as a family's, stay in one fold.
        clusters: As for ``cca``, whose result then has them. Each stays in one fold, so they take the place of groups.
        seed: Shuffles the rows, or the groups, into folds.

    Returns:
        A ``CrossValidation``, with the chosen ``shrinkage`` and ``l1``, the ``fit`` at them, and the grid's ``scores``.

    Examples:
        >>> marks = mv.datasets.exam_marks()
        >>> mv.cca_cv(marks["mec", "vec"], marks["alg", "ana", "sta"], shrinkage=[0.1, 0.5, 0.9]).scores.shape
        (3, 3)

    References:
        Leurgans, Moyeed and Silverman (1993), Canonical correlation analysis when the data are curves. Journal of the
        Royal Statistical Society B 55.
    """
    if groups is not None and clusters is not None:
        raise TypeError("Give `groups` or `clusters`, not both. Either keeps its rows in one fold.")
    column, (x, _, clusters) = clusters if isinstance(clusters, str) else None, set_apart(x, None, clusters)
    tables, grids, n_folds = read_blocks(x, y, confounds), _read_grids(shrinkage), checks.count("n_folds", n_folds, 2)
    standardize, constant = checks.flag("standardize", standardize), checks.choice("constant", constant, CONSTANT)
    strengths, varying = _read_strengths(l1), tables
    if constant == "ignore" and not (read := Observations.read(tables, None, None, host=True)).batch:
        varying = only_varying(tables, ~constants_of(read).mask)
    rows, blocks, used = complete_blocks(varying, "cca_cv")
    n, eps = len(blocks[0]), rows.work.epsilon
    k = n_pairs(n_components, min(blocks[0].shape[1], blocks[1].shape[1], n - 1))
    checks.square_limit(
        min(n, max(blocks[0].shape[1], blocks[1].shape[1])), "Use fewer rows or fewer columns.", checks.MAX_WHITENED
    )
    clusters = read_clusters(clusters, tables["x"], "x")
    labels = clusters if groups is None else read_labels(groups, "groups", tables["x"], "x")
    labels = np.arange(n) if labels is None else np.unique(labels[used], return_inverse=True)[1]
    folds = assign_folds(labels, n_folds, checks.generator(seed))
    if np.bincount(folds, minlength=n_folds).min() < 3:
        raise ValueError(
            f"`n_folds` is {n_folds}, which leaves a fold under 3 rows: "
            f"there are {n} rows in {labels.max() + 1} groups."
        )
    sums, n_found = np.zeros((2, len(strengths), len(grids[0]), len(grids[1]), k))
    plain = strengths == 0
    for fold in progress(range(n_folds), "Folds"):
        fitted = scaled_blocks([block[folds != fold] for block in blocks], (standardize, standardize), eps)
        held_out = scaled_like(fitted, [block[folds == fold] for block in blocks])
        x_parts, y_parts = zip(fitted.rows, held_out, strict=True)
        found = np.zeros(sums.shape)
        if plain.any():
            axes = [principal_axes(*parts, eps, exact=False) for parts in (x_parts, y_parts)]
            spare = fitted.sample.n_obs - 1 - fitted.sample.confound_rank
            used_up = np.add.outer(*(len(a.values) * (grid == 0) for a, grid in zip(axes, grids, strict=True)))
            sums[plain[:, None, None] & (used_up >= spare)] = np.nan
            found[plain] = _held_out(axes[0], axes[1], grids[0], grids[1], k)
        if not plain.all():
            found[~plain] = _sparse_held_out(x_parts, y_parts, grids, strengths[~plain], k)
        sums += np.nan_to_num(found)
        # All settings are judged on the same folds, or one would gain by having no variate in the hard ones.
        n_found += ~np.isnan(found).all(axis=(0, 1, 2))
    if (n_usable := int(n_found.all(axis=(1, 2)).any(axis=0).sum())) < k:
        raise ValueError(
            f"`n_components` is {k}, but the folds have only {n_usable} pairs that vary both in the fitted and in the "
            "held-out rows. Ask for fewer, or drop the columns that are redundant or nearly constant."
        )
    correlations = sums / np.where(n_found > 0, n_found, np.nan)
    scores = correlations.mean(axis=-1)
    if np.isnan(scores).all():
        raise ValueError("These blocks are too wide for a `shrinkage` of zero. Give the grid some positive values.")
    place, i, j = np.unravel_index(np.nanargmax(scores), scores.shape)
    best, strength = np.array([grids[0][i], grids[1][j]]), strengths[place]
    fit = cca(
        tables["x"],
        tables["y"],
        k,
        shrinkage=tuple(best.tolist()),
        l1=float(strength),
        standardize=standardize,
        confounds=tables.get("confounds"),
        clusters=clusters,
        constant=constant,
    )
    result = CrossValidation(
        fit=None,  # type: ignore[arg-type]
        shrinkage=best,
        correlations=correlations[place, i, j],
        scores=scores[0] if l1 is None else scores,
        x_grid=grids[0],
        y_grid=grids[1],
        l1=np.array(strength),
        l1_grid=strengths,
    )
    return updated(rows.work.give(result), fit=with_internals(fit, cluster_column=column))
