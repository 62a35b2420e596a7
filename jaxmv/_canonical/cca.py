"""``cca``, ``cca_from_moments`` and ``manova``."""

import dataclasses
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from .._arrays.arrays import Array, is_traced, to_numpy
from .._arrays.records import assemble, updated, with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.design import Design, read_clusters, set_apart
from .._input.sparse import check_no_derivative
from .._input.tables import read_labels, read_table
from .._model.estimator import spread
from .._moments.large_rows import read_observations
from .._moments.moments import Moments, data_problems, variables_at
from .._moments.observations import MISSING, Observations, variances
from .._moments.reading import check_moments, moments
from .._report.summary import without_names
from .arguments import Options, check_two_rows, n_pairs, read_blocks
from .constants import (
    check_finite_variances,
    check_no_constants,
    constant_error,
    constants_of,
    only_varying,
    with_all_columns,
    with_levels,
)
from .fitted import PER_PAIR, CanonicalPairs, is_sparse
from .independence import likelihood_ratio, unseen_slopes
from .kept import may_be_tested, of_pieces, scaled_tests
from .null_moments import check_cluster_memory
from .passes import n_different, unless_filling
from .result import CanonicalFit
from .routes import fit_pairs, in_workspace, pairs_of_moments
from .scaled_tests import Piece
from .scaling import places
from .significance import CanonicalTests
from .variates import Solved


def _check_columns(fit: CanonicalFit, varies: Array, constant: str | None) -> None:
    """Raise if one concrete data set has no answer because of a constant column. A path repeats ``varies``."""
    flats = np.split(~to_numpy(varies).reshape(-1, varies.shape[-1])[0], [fit.x_mean.shape[-1]])
    for side, names, flat in zip("xy", (fit.x_names, fit.y_names), flats, strict=True):
        if flat.all() if constant == "ignore" else flat.any():
            after = " once the confounders are removed" * (fit.internals.confound_mean is not None)
            raise constant_error(side, names, flat, constant, after)


def _check_rows(fit: CanonicalPairs, degenerate: Array, n_rows: Array) -> None:
    if degenerate:
        x_rank, y_rank, n = (float(to_numpy(a)) for a in (fit.x_rank, fit.y_rank, n_rows))
        raise ValueError(
            f"`x` and `y` have ranks {x_rank:.0f} and {y_rank:.0f} in {n:g} rows, so they would correlate "
            "perfectly whatever the data. Give both blocks some `shrinkage`, or let `cca_cv` choose it."
        )


def _with_counts(solved: Solved, rows: Observations) -> Solved:
    """The kernel has taken the copies of a row for different ones."""
    pairs, n_rows = solved.pairs, n_different(rows)
    ranks = rows.work.xp.stack([pairs.x_rank, pairs.y_rank], axis=-1)
    pairs, degenerate = unless_filling(pairs, ranks, n_rows - pairs.internals.confound_rank, estimates=PER_PAIR)
    if degenerate.ndim == 2 and not is_traced(degenerate):
        _check_rows(pairs, to_numpy(degenerate).any(), n_rows)
    return solved._replace(pairs=pairs)


def _within_ranks(fit: CanonicalFit, trim: bool) -> CanonicalFit:
    """One concrete fit, without the pairs beyond the blocks' ranks or, with ``trim``, those that ``l1`` emptied."""
    k, ranks = fit.n_components, [int(fit.x_rank), int(fit.y_rank)]
    most = min(ranks)
    if trim and is_sparse(fit):
        most = max(1, min(most, int(to_numpy(fit.x_weights).any(axis=0).sum())))
    if k <= most:
        return fit
    if not trim:
        raise ValueError(
            f"`n_components` is {k}, but blocks of ranks {ranks[0]} and {ranks[1]} have only {most} pairs."
        )
    return updated(fit, **{name: getattr(fit, name)[..., :most] for name in PER_PAIR})


def _finished(solved: Solved, options: Options, names: Any, n_components: Any, batch: tuple[int, ...]) -> CanonicalFit:
    """The result, after raising or warning for what can be seen to be wrong. The ``batch`` is that of the data."""
    fit = assemble(CanonicalFit, **vars(solved.pairs) | {"x_names": names[0], "y_names": names[1]})
    visible = not batch and not is_traced(fit.correlations)
    if visible and (fit.converged.ndim or not fit.converged):
        _check_columns(fit, solved.varies, options.constant)
    if visible and not fit.converged.ndim:
        _check_rows(fit, solved.degenerate, fit.n_obs)
        fit = _within_ranks(fit, trim=n_components is None)
        if not fit.converged:
            cure = "Add `shrinkage`, or raise `l1`." if is_sparse(fit) else "See that the data are finite."
            checks.warn([f"The leading pairs did not converge. {cure}"])
    if (joint := fit.internals.moments) is not None and joint.internals.converged is not None:
        fit = updated(fit, converged=fit.converged & joint.internals.converged)
    return fit


def cca(
    x: Any,
    y: Any,
    n_components: int | None = None,
    *,
    shrinkage: Any = 0.0,
    l1: Any = 0.0,
    standardize: bool = True,
    confounds: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    missing: str = "auto",
    constant: str = "raise",
) -> CanonicalFit:
    """Canonical correlation analysis: the combinations of x and of y that correlate most.

    With R the correlation matrix, c the shrinkage and λ = ``l1``, each pair of weights maximises
    a'Rb − λ‖a‖₁ − λ‖b‖₁, subject to a'Ma = b'Mb = 1 in each block's metric M = (1 − c) R + c I. The earlier pairs
    are first projected out of the R between the blocks. The weights are then scaled to variates of unit variance.

    Args:
        x, y: Rows (..., n, p) and (..., n, q), as arrays, data frames, SciPy sparse matrices or Dask arrays.
        n_components: How many pairs; by default, the smaller of the blocks' ranks, or all that ``l1`` leaves.
        shrinkage: From 0 to 1, or a pair for x and y. It pulls a block's correlation matrix toward the identity,
            so units never matter. Blocks that together have as many columns as there are rows need it, or ``l1``.
        l1: The strength of a penalty that makes weights exactly zero, on the scale of a correlation: try 0.02 to 0.3.
            A pair that keeps no column is all zeros. An array or a list of strengths is a batch axis. The maximum is
            the best local one from several starts, and derivatives hold its zeros fixed.
        standardize: With False, R is each block's covariance matrix over its mean variance. Shrinkage then pulls it
            toward that variance, and rotating a block changes no variate. It matters only with shrinkage or ``l1``.
        confounds: Rows (..., n, r) to regress out of both blocks.
        weights, counts, missing: As for ``moments``.
        clusters: A label for each row, such as its school, or the name of the column of ``x`` that holds them. Rows
            with one label may depend on each other. The estimates stay as they are; tests and errors allow for it.
        constant: For a column with no variance or no values, "raise" or "ignore". An ignored column gets weights and
            loadings of zero, and all else is as if it had been dropped, under JAX's transformations too.

    Returns:
        A ``CanonicalFit``, with weights of shape (..., p, k) and (..., q, k).

    Examples:
        >>> marks = mv.datasets.exam_marks()
        >>> mv.cca(marks["mec", "vec"], marks["alg", "ana", "sta"]).correlations.round(3)
        array([0.663, 0.041])

    References:
        Hotelling (1936). Relations between two sets of variates. Biometrika 28, 321–377.
        Suo, Minden, Nelson, Tibshirani and Saunders (2017). Sparse canonical correlation analysis. arXiv:1705.10865.
    """
    options, missing = Options.read(shrinkage, l1, standardize, constant), checks.choice("missing", missing, MISSING)
    if any(map(is_dask_array, (x, y, confounds))):
        if clusters is not None:
            raise ValueError("`clusters` needs the rows in memory. Call `compute()` on the Dask arrays.")
        blocks = [x, y] if confounds is None else [x, y, confounds]
        return _cca_of_dask(blocks, n_components, options, weights, counts, missing)
    x, _, labels = set_apart(x, None, clusters)
    rows = read_observations(read_blocks(x, y, confounds, sparse=True), weights, counts, also=options.arrays)
    fit = _cca_of_rows(rows, n_components, options, labels, missing)
    return with_internals(fit, cluster_column=clusters) if isinstance(clusters, str) else fit


def _check_path(options: Options, batch: tuple[int, ...]) -> None:
    if options.l1 is not None:
        checks.batch_shape(x=batch, l1=tuple(options.l1.shape))


def _with_likelihood_ratio(solved: Solved, joint: Moments, rows: Observations, p: int, q: int) -> Solved:
    """For EM's moments."""
    pairs, ratio, n_unseen = solved.pairs, likelihood_ratio(rows, joint, p, q), unseen_slopes(rows, joint, p, q)
    if rows.visible and n_unseen is not None and to_numpy(n_unseen >= pairs.x_rank * pairs.y_rank).all():
        rows.check_pairs(cure="No row shows how the blocks are related.")
    ratio, n_unseen = spread((ratio, n_unseen), rows.batch, tuple(solved.degenerate.shape))
    return solved._replace(pairs=with_internals(pairs, likelihood_ratio=ratio, n_unseen=n_unseen))


def _of_observations(rows: Observations, n_components: Any, options: Options, missing: str) -> CanonicalFit:
    """In the working library."""
    x, y, *_ = rows.tables.values()
    (n, p), q = x.shape[-2:], y.shape[-1]
    k = n_pairs(n_components, min(p, q, n - 1))
    if rows.design.clusters is not None and max(p, q) < n and may_be_tested(options):
        check_cluster_memory(int(rows.design.clusters.max()) + 1, p, q, k)
    try:
        solved, (joint, rows, *_) = fit_pairs(rows, options, k, missing)
    except ValueError:
        if options.constant == "raise" and rows.visible:  # Where such a column is the cause, say what serves it.
            check_no_constants(rows)
        raise
    if joint is None and rows.visible and not (rows.are_sparse or is_traced(solved) or to_numpy(solved.varies).all()):
        check_finite_variances(rows)
    if rows.counts is not None and options.l1 is None:
        solved = _with_counts(solved, rows)
    if joint is not None and joint.kind != "sample":
        if joint.kind == "em":
            solved = _with_likelihood_ratio(solved, joint, rows, p, q)
        if rows.visible:
            checks.warn(data_problems(joint))
    fit = _finished(solved, options, (x.names, y.names), n_components, rows.batch)
    if joint is None or not may_be_tested(options):
        return fit
    return with_internals(fit, scaled=scaled_tests(without_names(fit), rows))


def _without_constants(rows: Observations, n_components: Any, options: Options, missing: str) -> CanonicalFit:
    """Of one concrete data set."""
    constants, x, y = constants_of(rows), rows.tables["x"], rows.tables["y"]
    kept = ~to_numpy(constants.mask)
    varying = dataclasses.replace(rows, tables=only_varying(rows.tables, kept))
    fit = with_all_columns(_of_observations(varying, n_components, options, missing), kept, x.shape[-1])
    return updated(with_levels(fit, constants.levels), x_names=x.names, y_names=y.names)


def _cca_of_rows(rows: Observations, n_components: Any, options: Options, clusters: Any, missing: str) -> CanonicalFit:
    """Their tables are the two blocks and any confounders, each under the name of its argument."""
    x, y, *confounds = rows.tables.values()
    if rows.are_sparse:
        check_no_derivative(options.arrays)
        if rows.batch:
            raise ValueError("A CCA of sparse rows takes one vector of `weights` or `counts`, without batch axes.")
    check_two_rows(x)
    n_clusters = 0
    if (clusters := read_clusters(clusters, x, "x")) is not None:
        rows, n_clusters = dataclasses.replace(rows, design=Design(clusters=clusters)), int(clusters.max()) + 1
    _check_path(options, rows.batch)
    route = _without_constants if options.constant == "ignore" and rows.visible else _of_observations
    fit = rows.work.give(route(rows, n_components, options, missing))
    confound_names, library = confounds[0].names if confounds else None, x.library or y.library
    return with_internals(fit, confound_names=confound_names, n_clusters=n_clusters, missing=missing, library=library)


def _of_moments(given: Moments, p: int, q: int, n_components: Any, options: Options) -> CanonicalFit:
    k, batch = n_pairs(n_components, min(p, q)), tuple(given.mean.shape[:-1])
    names = (given.names[:p], given.names[p : p + q]) if given.names else (None, None)
    _check_path(options, batch)
    with Workspace(given.covariance, also=options.arrays) as work:
        joint, shape = work.take(without_names(given)), options.shape(p, q, k, work.epsilon)
        solved = pairs_of_moments(joint, in_workspace(options, work), shape)
        fit = work.give(_finished(solved, options, names, n_components, batch))
    missing = "listwise" if given.internals.listwise else "auto"
    return with_internals(fit, missing=missing, library=given.internals.library)


def _cca_of_dask(
    blocks: list[Any], n_components: Any, options: Options, weights: Any, counts: Any, missing: str
) -> CanonicalFit:
    import dask.array

    blocks = [a[:, None] if a.ndim == 1 else a for a in map(dask.array.asarray, blocks)]
    if np.isnan([a.shape[0] for a in blocks]).any():
        raise ValueError("The Dask arrays have unknown numbers of rows. Call `compute_chunk_sizes()` on them.")
    if len(lengths := {a.shape[0] for a in blocks}) > 1:
        raise ValueError(f"`x`, `y` and `confounds` must have the same number of rows, not {sorted(lengths)}.")
    joined, widths = dask.array.concatenate(blocks, axis=1), [a.shape[1] for a in blocks]
    joint = moments(joined, weights=weights, counts=counts, missing=missing)
    fit = _of_moments(joint, widths[0], widths[1], n_components, options)
    if fit.converged.ndim or not may_be_tested(options):
        return fit
    weights, counts = (np.ones(len(joined)) if a is None else np.asarray(a, float) for a in (weights, counts))
    single = weights[:, None] / to_numpy(joint.internals.weight)

    def complete_rows(where: slice) -> Piece:
        values = np.asarray(joined[where], float)
        used = ~np.isnan(values).any(axis=1)
        own = single[where][used]
        return Piece(np.hsplit(values[used], np.cumsum(widths[:-1])), own * counts[where][used, None], own)

    return with_internals(fit, scaled=of_pieces(without_names(fit), map(complete_rows, places(joined.chunks[0]))))


def cca_from_moments(
    s: Moments,
    n_x: int,
    n_components: int | None = None,
    *,
    shrinkage: Any = 0.0,
    l1: Any = 0.0,
    standardize: bool = True,
    constant: str = "raise",
) -> CanonicalFit:
    """``cca`` of the first ``n_x`` variables of a ``Moments`` with the rest, with the same options.

    Without shrinkage or ``l1``, the correlations are the singular values of Rxx^(−1/2) Rxy Ryy^(−1/2).

    Moments square the condition number of the rows, so nearly collinear columns keep more digits in ``cca``.

    Args:
        s: The ``Moments`` of both blocks, with x first.
        n_x: How many variables x has.
        n_components, shrinkage, l1, standardize, constant: As for ``cca``.

    Returns:
        A ``CanonicalFit``.

    Examples:
        >>> mv.cca_from_moments(mv.moments(mv.datasets.frets()), 2).correlations.round(2)
        array([0.79, 0.05])

    References:
        Hotelling (1936), Relations between two sets of variates. Biometrika 28.
    """
    if not isinstance(s, Moments):
        raise TypeError(f"`s` must be a Moments, not {type(s).__name__}. Use `Moments.from_covariance` or `moments`.")
    p, size = checks.count("n_x", n_x), s.mean.shape[-1]
    if p >= size:
        raise ValueError(f"`n_x` must leave some of the {size} variables for y, but it is {p}.")
    options = Options.read(shrinkage, l1, standardize, constant)
    _check_moments(s, options)
    return _of_moments(s, p, size - p, n_components, options)


def _check_moments(s: Moments, options: Options) -> None:
    """As ``check_moments``, with the option for variances of zero."""
    if s.covariance.ndim == 2 and not is_traced(s) and (flat := variances(s) == 0).any() and not flat.all():
        if options.constant == "raise":
            raise constant_error("s", s.names, flat, options.constant)
        s = variables_at(s, np.flatnonzero(~flat).tolist())
    check_moments(s, "s")


def manova(
    x: Any,
    groups: Any,
    *,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    missing: str = "auto",
    correction: str | None = "auto",
) -> CanonicalTests:
    """One-way MANOVA: the tests of a CCA of ``x`` with indicators of ``groups``, which has a label for each row.

    Wilks' Λ = det W / det(W + B) = ∏(1 − r²), for the sums of products W within groups and B between them, and the
    canonical correlations r. By default the groups need not have equal covariances.

    Args:
        weights, counts, clusters, missing, correction: As for ``cca`` and its ``tests``.

    Returns:
        A ``CanonicalTests``. The first entry of each of its arrays tests that all the groups have the same means.

    Examples:
        >>> school = mv.datasets.holzinger_groups().values[:, -1]
        >>> mv.manova(mv.datasets.holzinger(), school).wilks.round(3)
        array([0.762])

    References:
        Wilks (1932), Certain generalizations in the analysis of variance. Biometrika 24.
    """
    x, _, clusters = set_apart(x, None, clusters)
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
    rows = read_observations({"x": blocks["x"], "groups": blocks["y"]}, weights, counts)
    return _cca_of_rows(rows, None, Options(), clusters, missing).tests(correction)
