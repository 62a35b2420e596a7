"""``cca``, ``cca_from_moments`` and ``manova``."""

from typing import Any

import numpy as np

from .._arrays.arrays import is_traced, to_numpy
from .._arrays.records import assemble, updated, with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import Names, columns
from .._input.tables import Table, read_labels, read_table
from .._moments.chunks import is_dask
from .._moments.moments import Moments, data_problems
from .._moments.observations import MISSING, Observations, variances
from .._moments.reading import check_moments, moments
from .._report.summary import without_names
from .arguments import check_two_rows, n_pairs, read_blocks, read_shrinkage
from .fitted import PER_PAIR
from .independence import likelihood_ratio, unseen_slopes
from .pairs import Shape, Solved, from_either, from_moments, from_rows
from .result import CanonicalFit
from .significance import CanonicalTests


def _with_moments(solved: Solved, moments: Moments) -> Solved:
    return solved._replace(pairs=with_internals(solved.pairs, moments=moments))


def fit_pairs(
    rows: Observations, shrinkage: tuple[Any, Any], k: int, missing: str, *, every_pair: bool = False
) -> tuple[Solved, Observations]:
    """The pairs, by the route that the rows need, and the rows as they were used.

    With ``every_pair``, two columns that share too few rows are refused. A resample may have fewer than the data did.
    """
    work, (n, p), q = rows.work, rows.blocks[0].shape[-2:], rows.blocks[1].shape[-1]
    shape, shrinkage = Shape(p, q, k, work.epsilon), work.take(shrinkage)

    def row_arguments(rows: Observations) -> tuple[Any, ...]:
        weights, n_obs = rows.weights_and_size()
        return weights, [work.array(block) for block in rows.blocks], n_obs, shrinkage

    if max(p, q) >= n:
        checks.square_limit(n, "Blocks with more columns than rows need it in the rows.")
        rows, how = rows.resolve(missing)
        if how == "complete":
            return from_rows(*row_arguments(rows), shape=shape), rows
        if how == "fiml":
            holes = (
                np.zeros(p + q, bool)
                if rows.empty is None
                else rows.empty.reshape(-1, rows.empty.shape[-1]).any(axis=0)
            )
            rows.refuse(
                holes,
                "{argument} has empty cells in {columns}, and EM needs more rows than columns. "
                'Use `missing="pairwise"` or "listwise".',
            )
    checks.square_limit(p + q, "Blocks with more columns than rows do not.")
    joint, rows, how = rows.estimate(missing, every_pair=every_pair)
    if rows.visible:
        rows.check_variances(variances(joint), joint.n_obs, constant=True)
    # Concrete moments show whether the rows are needed, which spares compiling their route.
    if how != "complete" or not is_traced(joint, shrinkage):
        solved, rough = from_moments(joint.mean, joint.covariance, joint.n_obs, shrinkage, shape=shape)
        if how != "complete" or not (is_traced(rough) or to_numpy(rough).any()):
            return _with_moments(solved, joint), rows
    solved = from_either(joint, *row_arguments(rows), shape=shape)
    return _with_moments(solved, joint), rows


def _explain_failure(fit: CanonicalFit, solved: Solved) -> None:
    """Raise if one concrete fit has no answer because of a constant column, or of too few rows."""
    constant = np.split(~to_numpy(solved.varies), [fit.x_mean.shape[-1]])
    for side, names, flat in zip("xy", (fit.x_names, fit.y_names), constant, strict=True):
        if flat.any():
            after = " once the confounders are removed" * (fit.internals.confound_mean is not None)
            raise ValueError(checks.CONSTANT.format(argument=f"`{side}`", columns=columns(names, flat) + after))
    if solved.crowded:
        x_rank, y_rank, n = (float(to_numpy(a)) for a in (fit.x_rank, fit.y_rank, fit.n_obs))
        raise ValueError(
            f"`x` and `y` have ranks {x_rank:.0f} and {y_rank:.0f} in {n:g} rows, so they would correlate "
            "perfectly whatever the data. Give both blocks some `shrinkage`, or let `cca_cv` choose it."
        )


def _within_ranks(fit: CanonicalFit, trim: bool) -> CanonicalFit:
    """One concrete fit, without the pairs beyond the blocks' ranks."""
    k, ranks = fit.n_components, [int(fit.x_rank), int(fit.y_rank)]
    if k <= (most := min(ranks)):
        return fit
    if not trim:
        raise ValueError(
            f"`n_components` is {k}, but blocks of ranks {ranks[0]} and {ranks[1]} have only {most} pairs."
        )
    return updated(fit, **{name: getattr(fit, name)[..., :most] for name in PER_PAIR})


def _finished(solved: Solved, work: Workspace, x_names: Names, y_names: Names, *, trim: bool) -> CanonicalFit:
    """The result, after raising or warning for what can be seen to be wrong."""
    fit = assemble(CanonicalFit, **vars(updated(solved.pairs, x_names=x_names, y_names=y_names)))
    if fit.converged.ndim == 0 and not is_traced(fit.correlations):
        if not fit.converged:
            _explain_failure(fit, solved)
        fit = _within_ranks(fit, trim)
        if not fit.converged:
            checks.warn(["The leading pairs did not converge. Ask for all pairs, with `n_components=None`."])
    if (joint := fit.internals.moments) is not None and joint.internals.converged is not None:
        fit = updated(fit, converged=fit.converged & joint.internals.converged)
    return work.give(fit)


def cca(
    x: Any,
    y: Any,
    n_components: int | None = None,
    *,
    shrinkage: Any = 0.0,
    confounds: Any = None,
    weights: Any = None,
    counts: Any = None,
    missing: str = "auto",
) -> CanonicalFit:
    """Canonical correlation analysis: the combinations of x and of y that correlate most.

    Args:
        x, y: Rows (..., n, p) and (..., n, q), as arrays, data frames or Dask arrays.
        n_components: How many pairs; by default, the smaller of the blocks' ranks.
        shrinkage: From 0 to 1, or a pair for x and y. It pulls a block's correlation matrix toward the identity,
            so units never matter. Blocks that together have as many columns as there are rows need it.
        confounds: Rows (..., n, r) to regress out of both blocks.
        weights, counts, missing: As for ``moments``.
    """
    shrinkage, missing = read_shrinkage(shrinkage), checks.choice("missing", missing, MISSING)
    if any(map(is_dask, (x, y, confounds))):
        return _cca_of_dask(
            [x, y] + ([] if confounds is None else [confounds]), n_components, shrinkage, weights, counts, missing
        )
    return _cca_of_tables(read_blocks(x, y, confounds), n_components, shrinkage, weights, counts, missing)


def _cca_of_tables(
    tables: dict[str, Table], n_components: Any, shrinkage: tuple[Any, Any], weights: Any, counts: Any, missing: str
) -> CanonicalFit:
    """The two blocks and any confounders, each under the name of its argument."""
    rows, (x, y, *confounds) = Observations.read(tables, weights, counts, also=shrinkage), tables.values()
    (n, p), q = x.shape[-2:], y.shape[-1]
    check_two_rows(x)
    solved, rows = fit_pairs(rows, shrinkage, n_pairs(n_components, min(p, q, n - 1)), missing, every_pair=True)
    if (joint := solved.pairs.internals.moments) is not None and joint.kind != "sample":
        if joint.kind == "em":
            ratio, n_unseen = likelihood_ratio(rows, joint, p, q), unseen_slopes(rows, joint, p, q)
            if rows.visible and n_unseen is not None and n_unseen >= solved.pairs.x_rank * solved.pairs.y_rank:
                rows.check_pairs(cure="No row shows how the blocks are related.")
            solved = solved._replace(pairs=with_internals(solved.pairs, likelihood_ratio=ratio, n_unseen=n_unseen))
        if rows.visible:
            checks.warn(data_problems(joint))
    fit = _finished(solved, rows.work, x.names, y.names, trim=n_components is None)
    confound_names, library = confounds[0].names if confounds else None, x.library or y.library
    return with_internals(fit, confound_names=confound_names, missing=missing, library=library)


def _of_moments(given: Moments, p: int, q: int, n_components: Any, shrinkage: tuple[Any, Any]) -> CanonicalFit:
    k = n_pairs(n_components, min(p, q))
    x_names, y_names = (given.names[:p], given.names[p : p + q]) if given.names else (None, None)
    with Workspace(given.covariance, also=shrinkage) as work:
        joint, shape = work.take(without_names(given)), Shape(p, q, k, work.epsilon)
        solved, _ = from_moments(joint.mean, joint.covariance, joint.n_obs, work.take(shrinkage), shape=shape)
        fit = _finished(_with_moments(solved, joint), work, x_names, y_names, trim=n_components is None)
    missing = "listwise" if given.internals.listwise else "auto"
    return with_internals(fit, missing=missing, library=given.internals.library)


def _cca_of_dask(
    blocks: list[Any], n_components: Any, shrinkage: Any, weights: Any, counts: Any, missing: str
) -> CanonicalFit:
    import dask.array

    blocks = [a[:, None] if a.ndim == 1 else a for a in map(dask.array.asarray, blocks)]
    if np.isnan([a.shape[0] for a in blocks]).any():
        raise ValueError("The Dask arrays have unknown numbers of rows. Call `compute_chunk_sizes()` on them.")
    if len(lengths := {a.shape[0] for a in blocks}) > 1:
        raise ValueError(f"`x`, `y` and `confounds` must have the same number of rows, not {sorted(lengths)}.")
    joint = moments(dask.array.concatenate(blocks, axis=1), weights=weights, counts=counts, missing=missing)
    return _of_moments(joint, blocks[0].shape[1], blocks[1].shape[1], n_components, shrinkage)


def cca_from_moments(s: Moments, n_x: int, n_components: int | None = None, *, shrinkage: Any = 0.0) -> CanonicalFit:
    """``cca`` of the first ``n_x`` variables of a ``Moments`` with the rest.

    Moments square the condition number of the rows, so nearly collinear columns keep more digits in ``cca``.
    """
    if not isinstance(s, Moments):
        raise TypeError(f"`s` must be a Moments, not {type(s).__name__}. Use `Moments.from_covariance` or `moments`.")
    p, size = checks.count("n_x", n_x), s.mean.shape[-1]
    if p >= size:
        raise ValueError(f"`n_x` must leave some of the {size} variables for y, but it is {p}.")
    check_moments(s, "s")
    return _of_moments(s, p, size - p, n_components, read_shrinkage(shrinkage))


def manova(x: Any, groups: Any, *, weights: Any = None, counts: Any = None, missing: str = "auto") -> CanonicalTests:
    """One-way MANOVA: the tests of a CCA of ``x`` with indicators of ``groups``, which has a label for each row."""
    table = read_table(x, "x", vector="column")
    labels = read_labels(groups, "groups", table, "x")
    size, (n, p) = labels.max(initial=0) + 1, table.shape[-2:]
    if n - p < 2:
        raise ValueError(f"`x` has {n:,} rows of {p:,} variables, and MANOVA needs more rows than variables.")
    if not 2 <= size <= n - p:
        raise ValueError(
            f"`groups` has {size} different labels, and {n} rows of {p} variables allow from 2 to {n - p}."
        )
    missing = checks.choice("missing", missing, MISSING)
    blocks = read_blocks(table, labels[:, None] == np.arange(1, size), None)
    tables = {"x": blocks["x"], "groups": blocks["y"]}
    return _cca_of_tables(tables, None, read_shrinkage(0.0), weights, counts, missing).tests()
