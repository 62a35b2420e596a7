"""``cca``, ``cca_from_moments`` and ``manova``."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, is_traced, to_numpy
from .._arrays.records import assemble
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import Names, columns
from .._input.tables import Table, read_labels, read_table
from .._moments.chunks import is_dask
from .._moments.moments import Moments, data_problems
from .._moments.observations import MISSING, Observations, variances
from .._moments.reading import check_moments, moments
from .arguments import check_two_rows, n_pairs, read_blocks, read_shrinkage
from .independence import likelihood_ratio
from .pairs import Fields, Shape, from_moments, from_rows, from_rows_where
from .result import CanonicalFit
from .significance import CanonicalTests

PER_PAIR = ("correlations", *(f"{side}_{what}" for side in "xy" for what in ("weights", "loadings", "cross_loadings")))


def fit_pairs(
    rows: Observations, shrinkage: tuple[Any, Any], k: int, missing: str, *, every_pair: bool = False
) -> tuple[Fields, Observations]:
    """The fields of a fit, by the route that the rows need, and the rows as they were used.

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
            return from_rows(*row_arguments(rows), shape=shape) | {"_moments": None}, rows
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
    fields, rough = from_moments(joint.mean, joint.covariance, joint.n_obs, shrinkage, shape=shape)
    if how == "complete" and (is_traced(rough) or to_numpy(rough).any()):
        fields = from_rows_where(rough, fields, *row_arguments(rows), shape=shape)
    return fields | {"_moments": joint}, rows


def _explain_failure(fields: Fields, crowded: Array, varies: Array, statics: dict[str, Any]) -> None:
    """Raise if one concrete fit has no answer because of a constant column, or of too few rows."""
    for side, flat in zip("xy", np.split(~to_numpy(varies), [fields["x_mean"].shape[-1]]), strict=True):
        if flat.any():
            after = " once the confounders are removed" * (fields["_confound_mean"] is not None)
            where = columns(statics[f"{side}_names"], flat) + after
            raise ValueError(checks.CONSTANT.format(argument=f"`{side}`", columns=where))
    if crowded:
        x_rank, y_rank, n = (float(to_numpy(fields[name])) for name in ("x_rank", "y_rank", "n_obs"))
        raise ValueError(
            f"`x` and `y` have ranks {x_rank:.0f} and {y_rank:.0f} in {n:g} rows, so they would correlate "
            "perfectly whatever the data. Give both blocks some `shrinkage`, or let `cca_cv` choose it."
        )


def _within_ranks(fields: Fields, trim: bool) -> Fields:
    """One concrete fit, without the pairs beyond the blocks' ranks."""
    k, ranks = fields["correlations"].shape[-1], [int(fields["x_rank"]), int(fields["y_rank"])]
    if k <= (most := min(ranks)):
        return fields
    if not trim:
        raise ValueError(
            f"`n_components` is {k}, but blocks of ranks {ranks[0]} and {ranks[1]} have only {most} pairs."
        )
    return fields | {name: fields[name][..., :most] for name in PER_PAIR}


def _finished(fields: Fields, work: Workspace, trim: bool, **statics: Any) -> CanonicalFit:
    """The result, after raising or warning for what can be seen to be wrong."""
    crowded, varies, found = fields.pop("_crowded"), fields.pop("_varies"), fields["converged"]
    if (joint := fields["_moments"]) is not None and joint._converged is not None:
        fields["converged"] = found & joint._converged
    if crowded.ndim == 0 and not is_traced(fields["correlations"]):
        if not found:
            _explain_failure(fields, crowded, varies, statics)
        fields = _within_ranks(fields, trim)
        if not found:
            checks.warn(["The leading pairs did not converge. Ask for all pairs, with `n_components=None`."])
    defaults = {"_likelihood_ratio": None, "_confound_names": None, "_missing": "auto"}
    return assemble(CanonicalFit, **defaults | work.give(fields) | statics)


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
    tables = read_blocks(x, y, confounds)
    rows = Observations.read(tables, weights, counts, also=shrinkage)
    (n, p), q = tables["x"].shape[-2:], tables["y"].shape[-1]
    check_two_rows(tables["x"])
    fields, rows = fit_pairs(rows, shrinkage, n_pairs(n_components, min(p, q, n - 1)), missing, every_pair=True)
    if (joint := fields["_moments"]) is not None and joint.kind != "sample":
        if joint.kind == "em":
            fields["_likelihood_ratio"] = likelihood_ratio(rows, joint, p, q)
        if rows.visible:
            checks.warn(data_problems(joint))
    names = {
        "x_names": tables["x"].names,
        "y_names": tables["y"].names,
        "_confound_names": tables.get("confounds", Table(None)).names,
    }
    return _finished(
        fields,
        rows.work,
        n_components is None,
        **names,
        _missing=missing,
        _library=tables["x"].library or tables["y"].library,
    )


def _of_moments(given: Moments, p: int, q: int, n_components: Any, shrinkage: tuple[Any, Any]) -> CanonicalFit:
    k = n_pairs(n_components, min(p, q))
    with Workspace(given.covariance, also=shrinkage) as work:
        joint = work.take(given._bare())
        fields = from_moments(
            joint.mean, joint.covariance, joint.n_obs, work.take(shrinkage), shape=Shape(p, q, k, work.epsilon)
        )[0]
        names: dict[str, Names] = {
            "x_names": given.names and given.names[:p],
            "y_names": given.names and given.names[p : p + q],
        }
        statics = {"_library": given._library, "_missing": "listwise" if given._listwise else "auto"}
        return _finished(fields | {"_moments": joint}, work, n_components is None, **names, **statics)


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
    indicators = labels[:, None] == np.arange(1, size)
    return cca(table, indicators, weights=weights, counts=counts, missing=missing).tests()
