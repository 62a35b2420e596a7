"""The path from users' data to a kernel: through their moments, as wide rows, or by full information."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, epsilon, is_traced, to_numpy
from .._arrays.records import updated, with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import Names
from .._input.design import Columns, read_design
from .._model.algebra import padded_uniquenesses
from .._model.estimator import Estimator, Recipe, Warm
from .._model.model import FactorModel, bare_model
from .._moments.constants import constants_in, shared_beside
from .._moments.large_rows import read_observations
from .._moments.moments import Moments, variables_at, variables_named
from .._moments.observations import Observations, variances
from .._moments.operators import is_wide, wide_margins
from .._moments.reading import check_moments, read_rows, summarized
from .._report.summary import without_names
from .._structured.wls import AnyWLS
from .fitted import Fitted, fit_statistics, with_statistics
from .group_route import fit_groups
from .identification import MAX_LOADINGS
from .ignored import constants_among, estimate_padded, ignoring, ready_to_ignore, with_levels, with_unit_variances
from .kept import with_kept
from .large_routes import by_products, fit_with_gaps
from .pipeline import fit_estimated, fit_incomplete, fit_wide, is_replicate
from .wls_route import NO_MOMENTS, fit_wls, for_rows

SIX_DIGITS = 1e-6  # As a fit's tolerance: far below sampling error, and about what float32 holds.
_NOT_IDENTIFIED = (
    "The other pairs do not identify this model. Drop columns, fit fewer factors, or fix more loadings with `cfa`."
)
NEEDS_ROWS = "`groups` and `clusters` label the rows of one table, so `data` cannot be moments or chunks."


class Sampling(NamedTuple):
    """What the caller says of the rows, as it was given."""

    weights: Any = None
    counts: Any = None
    groups: Any = None
    clusters: Any = None
    named: Columns = Columns()


class Job(NamedTuple):
    """What a fit is asked for, whatever the form of its data."""

    estimator: Estimator
    missing: str
    sampling: Sampling = Sampling()
    init: FactorModel | None = None
    names: Names = None  # Of the columns to take,
    chosen: tuple[int, ...] | None = None  # or else their numbers, or else all.
    factor_names: Names = None


def _as_precise_as_needed(estimator: Estimator, work: Workspace, warm: Warm | None) -> Estimator:
    """Work in float64 need not reach its own precision for a resample, or for a result in float32."""
    if work.dtype == work.xp.float64 and (is_replicate(warm) or work.epsilon > 1e-10):
        return estimator.to_precision(SIX_DIGITS)
    return estimator


def _margins(rows: Observations) -> tuple[Any, Array]:
    weights, n_obs = rows.weights_and_size()
    return wide_margins(weights, rows.blocks[0], n_obs), n_obs


def _fit_wide_rows(rows: Observations, estimator: Estimator, missing: str, warm: Warm | None) -> Fitted | None:
    """None if the rows have empty cells to estimate in a way that takes a p×p matrix."""
    margins, n_obs = _margins(rows)
    if is_traced(rows.blocks):
        may_have_gaps = missing not in ("auto", "raise")
    elif is_traced(margins):
        may_have_gaps = rows.may_have_gaps()
    else:
        may_have_gaps = not np.isfinite(to_numpy(margins[1])).all()
    if may_have_gaps:
        if (fit := fit_with_gaps(rows, estimator, missing, warm)) is not None:
            return fit
        rows, how = rows.resolve(missing)
        if how != "complete":
            rows.check_width_for_em(how)
            return None
        margins, n_obs = _margins(rows)
    if rows.visible:
        varies = estimator.limits.varies
        rows.check_variances(to_numpy(margins[1]) + (0 if varies is None else ~to_numpy(varies)), n_obs)
    return fit_wide(margins, rows.blocks[0], n_obs, estimator, warm)


def _check_every_pair(rows: Observations, how: str) -> None:
    if how == "fiml":
        rows.check_width_for_em(how)
        cure = f"A model of over {MAX_LOADINGS:,} loadings needs every pair."
        rows.check_pairs(thin=False, harmless=rows.harmless_pairs(how), cure=cure)


def _fit_one_group(
    rows: Observations, estimator: Estimator, missing: str, warm: Warm | None
) -> tuple[Fitted, list[Observations]]:
    """Also returns the rows, as they were used."""
    n, p = rows.blocks[0].shape[-2:]
    if by_products(rows, estimator):
        if estimator.m >= n:
            raise ValueError(f"`n_factors` is {estimator.m}, but {n} rows span at most {n - 1} dimensions.")
        if (fit := _fit_wide_rows(rows, estimator, missing, warm)) is not None:
            return fit, [rows]
    checks.square_limit(p, "`efa` on complete rows does not.")
    likelihood, first = estimator.method == "ml" and missing != "pairwise", not is_replicate(warm)
    saturate, every_pair = not likelihood or (n > p and first), first and not likelihood
    if likelihood and first and p * estimator.m > MAX_LOADINGS and rows.visible and rows.may_have_gaps():
        _check_every_pair(*rows.resolve(missing))
    if (varies := estimator.limits.varies) is None:
        moments, rows, how = rows.estimate(missing, saturate=saturate, every_pair=every_pair)
        padded = rows
    else:
        moments, rows, padded, how = estimate_padded(rows, varies, missing, saturate=saturate, every_pair=every_pair)
    if rows.visible:
        rows.check_variances(variances(moments), moments.n_obs)
    if how != "fiml" or not likelihood:
        return fit_estimated(moments, _as_precise_as_needed(estimator, rows.work, warm), warm), [rows]
    if not first:
        return fit_incomplete(moments, padded.incomplete, estimator, warm, None)[0], [rows]
    moments = with_internals(moments, shared=shared_beside(varies, rows.shared, moments.n_obs))
    rare = rows.harmless_pairs(how)
    known = None if rare is None else shared_beside(varies, rows.shared_with(rare), moments.n_obs)
    fit, identified = fit_incomplete(moments, padded.incomplete, estimator, warm, known)
    if rows.visible and not is_traced(identified) and not to_numpy(identified).all():
        rows.check_pairs(thin=False, harmless=rare, cure=_NOT_IDENTIFIED)
    return fit, [rows]


def fit_rows(rows: Observations, estimator: Estimator, missing: str, warm: Warm | None) -> Fitted:
    if isinstance(estimator, AnyWLS):
        return fit_wls(rows, estimator, missing, warm)
    constants = constants_among(rows, missing, estimator.m) if estimator.ignores_constants else None
    if constants is not None:
        rows, estimator = ready_to_ignore(rows, constants), ignoring(estimator, constants)
    fit, parts = (_fit_one_group if rows.design.groups is None else fit_groups)(rows, estimator, missing, warm)
    fit = fit if constants is None else with_levels(fit, constants)
    return fit if is_replicate(warm) else with_kept(fit, estimator, parts)


def _fit_summary(moments: Moments, estimator: Estimator, warm: Warm | None) -> Fitted:
    if not estimator.ignores_constants:
        return fit_estimated(moments, estimator, warm)
    constants = constants_in(moments)
    fit = fit_estimated(with_unit_variances(moments, ~constants.mask), ignoring(estimator, constants), warm)
    return with_levels(fit, constants)


def check_init(init: FactorModel, names: Names, shape: tuple[int, ...]) -> None:
    if tuple(init.loadings.shape) not in (shape, shape[-2:]):
        raise ValueError(f"`init` has loadings of shape {tuple(init.loadings.shape)}, but this fit's are {shape}.")
    if names and init.names and names != init.names:
        raise ValueError("`init` was fitted to other columns, or to the same columns in another order.")


def _warm(init: FactorModel | None, names: Names, shape: tuple[int, ...], work: Workspace) -> Warm | None:
    if init is None:
        return None
    check_init(init, names, shape)
    model = bare_model(init.loadings, padded_uniquenesses(init), factor_correlation=init.factor_correlation)
    return Warm(work.take(model), heywood=None, trusted=False)


def _given_back(fit: Fitted, work: Workspace) -> Fitted:
    """In the caller's library. If that rounds the moments, the statistics are taken first, since they would suffer."""
    if work.epsilon > epsilon(fit.loadings):
        fit = with_statistics(fit, fit_statistics(fit))
    return work.give(fit)


def _workspace_options(job: Job, estimator: Estimator, p: int) -> dict[str, Any]:
    host = isinstance(estimator, AnyWLS)
    return {"also": (estimator.arrays(p), job.init), "jax_function": estimator.needs_jax, "host": host}


def _fit_table(data: Any, job: Job) -> Fitted:
    weights, counts, groups, clusters, named = job.sampling
    table = read_rows(data, "data", job.names, sparse=not isinstance(job.estimator, AnyWLS))
    table = table if job.names and table.names else table.chosen(job.chosen)
    (n, p), names = table.shape[-2:], table.names or job.names
    # XLA would copy wide rows, and its products on a CPU are slower than NumPy's on the same memory.
    uncompiled, options = is_wide(n, p, checks.MAX_VARIABLES), _workspace_options(job, job.estimator, p)
    rows = read_observations({"data": table}, weights, counts, uncompiled=uncompiled, **options)
    if groups is not None or clusters is not None:
        rows = dataclasses.replace(rows, design=read_design(table, groups, clusters))
    estimator = job.estimator.for_variables(names)
    if isinstance(estimator, AnyWLS):
        estimator = for_rows(estimator, rows, job.missing)
    with rows.work as work:
        ready = estimator.prepared(p, work)
        warm = _warm(job.init, names, (*ready.batch_with(rows.batch), p, estimator.m), work)
        fit = _given_back(fit_rows(rows, ready, job.missing, warm), work)
    recipe = Recipe(estimator, job.missing, job.chosen, table.library, labels=rows.design.labels, named=named)
    return with_internals(updated(fit, names=names), recipe=recipe)


def _fit_moments(given: Moments, job: Job) -> Fitted:
    if job.sampling.groups is not None or job.sampling.clusters is not None:
        raise TypeError(NEEDS_ROWS)
    if isinstance(job.estimator, AnyWLS):
        raise TypeError(NO_MOMENTS.format(job.estimator.method))
    if job.names and given.names:
        given = variables_named(given, job.names, "`data`")
    elif job.chosen is not None and given.mean.shape[-1] > max(len(job.chosen), *job.chosen):
        given = variables_at(given, job.chosen)
    check_moments(given, "data", constant=job.estimator.ignores_constants)
    p, names = given.mean.shape[-1], given.names or job.names
    estimator = job.estimator.for_variables(names)
    with Workspace(given.covariance, **_workspace_options(job, estimator, p)) as work:
        moments, ready = work.take(without_names(given)), estimator.prepared(p, work)
        warm = _warm(job.init, names, (*ready.batch_with(moments.n_obs.shape), p, estimator.m), work)
        fit = _given_back(_fit_summary(moments, _as_precise_as_needed(ready, work, warm), warm), work)
    recipe = Recipe(estimator, job.missing, job.chosen, given.internals.library, named=job.sampling.named)
    return with_internals(updated(fit, names=names), recipe=recipe)


def fit_data(data: Any, job: Job) -> Fitted:
    """A fit in the caller's library, from rows, chunks or a ``Moments``."""
    given = summarized(data, job.sampling.weights, job.sampling.counts, job.missing)
    return _fit_table(data, job) if given is None else _fit_moments(given, job)
