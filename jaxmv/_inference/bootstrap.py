"""``bootstrap``: resamples are batches of counts for the same rows, fitted from the full fit and aligned to it."""

import math
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, as_float, expand, is_jax, is_traced, namespace, nan_unless, scatter_sum, to_numpy
from .._arrays.control import slices
from .._arrays.kernels import kernel
from .._arrays.records import record, static
from .._arrays.workspace import Workspace
from .._fits.own_rows import latent_moments
from .._fits.routes import Sampling
from .._fits.structure_fit import StructureFit
from .._input import checks
from .._input.design import Design
from .._moments.observations import Observations
from .._report.progress import progress
from .._report.summary import Report, Summarized
from .canonical_refitter import CanonicalRefitter
from .estimates import ErrorInternals, Estimates, Interval, StandardErrors, arrays_of, interval_from
from .identification import any_of, undetermined
from .ignored import of_varying_columns
from .overfitting import Overfitting, overfitting_of
from .own_rows import check_own_rows, read_own_rows
from .refitters import Refitter, batch_of, checked_fit, layout_of, needs_jax, refitter_of
from .replicates import Replicate
from .structures import bootstrap_errors, own_rows_of, resampled, rows_to_resample, structure_layout

MAX_STORED = 250_000_000  # Numbers, which take 2 GB. Three copies are held at the peak.
_MANY_FAILED = 0.05


def _quantiles(draws: Array, levels: list[float]) -> Array:
    """Over the resamples that did not fail."""
    if is_jax(draws):
        return jax.numpy.nanquantile(draws, np.array(levels, draws.dtype), axis=0)
    kept = draws[~np.isnan(draws).reshape(len(draws), -1).any(axis=1)]
    return np.quantile(kept if len(kept) else draws * np.nan, levels, axis=0)


@record
class Bootstrap(Summarized):
    """The result of ``bootstrap``.

    Attributes:
        standard_errors: In fields named as the fit's own.
        replicates: The same fields with a first axis of resamples; NaN for one that failed.
        n_failed: How many of ``n_resamples`` did not converge or had no answer. They are left out.
    """

    standard_errors: StandardErrors
    replicates: Estimates
    n_failed: Array
    n_resamples: int = static()

    def interval(self, level: float = 0.95) -> Interval:
        """Percentile intervals; NaN for an estimate that the data do not determine.

        Resamples overfit a canonical correlation once more, so its interval is that of ``standard_errors``.
        """
        tail = (1 - checks.number("level", level, 0, 1)) / 2
        draws = arrays_of(self.replicates)
        with Workspace(draws, host=not is_jax(self.n_failed), uncompiled=True) as work:
            limits, errors = {}, work.take(arrays_of(self.standard_errors))
            for name, a in work.take(draws).items():
                limits[name] = work.xp.where(work.xp.isnan(errors[name]), np.nan, _quantiles(a, [tail, 1 - tail]))
            return interval_from(limits, self.standard_errors, level, work)

    def _problems(self) -> list[str]:
        problems, failed = [], int(self.n_failed)
        if failed > _MANY_FAILED * self.n_resamples:
            problems.append(
                f"{failed:,} of {self.n_resamples:,} resamples failed and were left out, so errors may be too small."
            )
        return problems

    def _is_single(self) -> bool:
        return self.n_failed.ndim == 0

    def _report(self) -> Report:
        report = self.standard_errors._report()
        return Report(
            report.title,
            [f"{self.n_resamples:,} resamples, of which {self.n_failed} failed.", *report.parts],
            [*report.problems, *self._problems()],
        )


@kernel
def _tally(drawn: Array, *, n: int, dtype: Any) -> Array:
    return scatter_sum(drawn, namespace(drawn).astype(drawn >= 0, dtype), n)


def _draw(random: np.random.Generator, counts: np.ndarray, size: int, work: Workspace) -> Array:
    """How often each row is drawn, (size, n). The draws are the host's, so that a seed means the same everywhere."""
    rows, n = np.flatnonzero(counts).astype(np.int32), len(counts)
    if (counts[rows] != 1).any():
        return work.array(random.multinomial(round(counts.sum()), counts / counts.sum(), size))
    drawn = random.integers(len(rows), size=(size, len(rows)), dtype=np.int32)
    return _tally(work.rows(drawn if len(rows) == n else rows[drawn]), n=n, dtype=work.dtype)


def _draw_design(random: np.random.Generator, counts: np.ndarray, design: Design, size: int, work: Workspace) -> Array:
    """Whole clusters are drawn, if there are any. Each group keeps its size, unless a cluster spans groups."""
    if design.groups is None and design.clusters is None:
        return _draw(random, counts, size, work)
    strata, units, times = np.zeros(len(counts), int) if design.groups is None else design.groups, None, counts
    if design.clusters is not None:
        units, own = design.clusters, np.zeros(design.clusters.max() + 1, int)
        own[units] = strata
        strata, times = own * (own[units] == strata).all(), (np.bincount(units, counts) > 0).astype(float)
    drawn = np.zeros((size, len(times)))
    for members in (strata == stratum for stratum in np.unique(strata)):
        drawn[:, members] = _draw(random, times[members], size, Workspace(times))
    return work.array(drawn if units is None else drawn[:, units] * counts)


def _base_counts(rows: Observations, parts: list[Observations], *, given: bool) -> np.ndarray:
    """How often each row counts in the fit, whose groups are these ``parts``."""
    counts = np.ones(rows.blocks[0].shape[-2])
    for group, part in enumerate(parts):
        if part.counts is not None and (given or not is_traced(part.counts)):
            counts[slice(None) if rows.design.groups is None else rows.design.groups == group] = to_numpy(part.counts)
    return counts


def _replicates(refitter: Refitter, rows: Observations, counts: Array) -> Replicate:
    work, moments = rows.work, refitter.moments
    if moments is None or moments.internals.coding is None or getattr(refitter.fit.internals, "wls", None):
        return refitter.of_rows(Observations(work, rows.tables, rows.weights, counts, design=rows.design))
    counts = to_numpy(counts).astype(float)
    covariances = np.full((len(counts), *moments.covariance.shape), np.nan)
    for covariance, drawn in zip(covariances, counts, strict=True):
        if (resample := latent_moments(rows, drawn, moments.internals.coding)) is not None:
            covariance[...] = resample.covariance
    return refitter.of_covariance(work.array(covariances))


@kernel
def _deviations(draws: dict[str, Array], good: Array) -> dict[str, Array]:
    """Standard deviations over the ``good`` resamples."""
    xp = namespace(good)

    def deviation(a: Array) -> Array:
        count, kept = xp.sum(as_float(good, a)), expand(good, a)
        mean = xp.sum(xp.where(kept, a, 0.0), axis=0) / count
        return xp.sqrt(xp.sum(xp.where(kept, a - mean, 0.0) ** 2, axis=0) / xp.where(count > 1, count - 1, xp.nan))

    return {name: deviation(a) for name, a in draws.items()}


def _overfitting(refitter: Refitter, errors: dict[str, Array], resamples: Replicate) -> Overfitting | None:
    """Overfitted correlations crowd together in resamples, and vary too little. Those of fixed variates do not."""
    if not isinstance(refitter, CanonicalRefitter):
        return None
    spreads = errors["correlations"]
    if resamples.own_variates is not None:
        fixed = _deviations({"correlations": resamples.own_variates}, resamples.converged)["correlations"]
        spreads = namespace(fixed).maximum(spreads, fixed)
    return overfitting_of(refitter.fit, spreads)


def _check_storage(n_resamples: int, n_estimates: int) -> None:
    if (stored := n_resamples * n_estimates) > MAX_STORED:
        raise ValueError(
            f"{n_resamples:,} resamples would store {stored:,} numbers, and the limit is {MAX_STORED:,}. "
            "Lower `n_resamples`."
        )


def _of_structure(fit: StructureFit, given: Observations, n_resamples: int, random: np.random.Generator) -> Bootstrap:
    used = rows_to_resample(fit, given)
    _check_storage(n_resamples, fit.internals.form.tree.size)
    base, parts = _base_counts(given, [used], given=True), []
    for s in progress(slices(n_resamples, math.prod(given.blocks[0].shape) // 2), "Bootstrap"):
        parts.append(resampled(fit, given, _draw_design(random, base, given.design, s.stop - s.start, given.work)))
    draws, good = np.concatenate([part.x for part in parts]), np.concatenate([part.converged for part in parts])
    errors = bootstrap_errors(fit, _deviations({"params": draws}, good)["params"])
    replicates = Estimates({"params": nan_unless(good, draws)}, structure_layout(fit))
    result = Workspace(fit.n_obs, host=True).give(Bootstrap(errors, replicates, np.sum(~good), n_resamples))
    checks.warn(result._problems())
    return result


@of_varying_columns
def bootstrap(
    fit: Any,
    *rows: Any,
    n_resamples: int = 1000,
    seed: Any = 0,
    confounds: Any = None,
    weights: Any = None,
    counts: Any = None,
    groups: Any = None,
    clusters: Any = None,
) -> Bootstrap:
    """Resample the rows of one fit of ``efa``, ``cfa`` or ``cca``, and refit with its options.

    A standard error is the standard deviation of the resamples' estimates. An interval at level 1 − α runs from their
    α/2 quantile to their 1 − α/2 quantile, except for a canonical correlation, which resamples overfit.

    Each resample starts from the fit, and its factors are aligned to the fit's in order and sign. Empty cells and
    polychoric correlations are estimated afresh in each. A long run shows a progress bar on a terminal or in a
    notebook.

    Args:
        rows: The fit's own: one table, or ``x, y`` for a CCA.
        confounds, weights, counts, groups, clusters: Those of the fit. Rows are drawn within their groups, and
            clusters are drawn whole.

    Returns:
        A ``Bootstrap``, with ``standard_errors`` and ``replicates`` in fields named as the fit's own, and
        ``interval(level)``.

    Examples:
        >>> tests = mv.datasets.holzinger()["x4", "x5", "x6"]
        >>> mv.bootstrap(mv.efa(tests, 1), tests, n_resamples=200).replicates.loadings.shape
        (200, 3, 1)

    References:
        Efron and Tibshirani (1993), An Introduction to the Bootstrap.
    """
    n_resamples, random = checks.count("n_resamples", n_resamples, 2), checks.generator(seed)
    if isinstance(fit, StructureFit):
        return _of_structure(
            fit, own_rows_of(fit, rows, confounds, Sampling(weights, counts, groups, clusters)), n_resamples, random
        )
    fit = checked_fit(fit)
    own = read_own_rows(fit, rows, confounds, Sampling(weights, counts, groups, clusters))
    given = own.read(also=fit, jax_function=needs_jax(fit), uncompiled=True)
    if batch_of(fit) or given.batch:
        raise ValueError("`bootstrap` takes one fit and its rows, without batch axes.")
    with given.work as work:
        refitter, xp = refitter_of(fit, work), work.xp
        estimates = refitter.estimates()
        _check_storage(n_resamples, sum(math.prod(a.shape) for a in estimates.values()))
        base = _base_counts(given, check_own_rows(refitter, given), given=counts is not None)
        size = len(base) * sum(table.shape[-1] for table in own.tables.values())
        parts = (
            _replicates(refitter, given, _draw_design(random, base, own.design, s.stop - s.start, work))
            for s in progress(slices(n_resamples, size // 2, like=given.blocks[0]), "Bootstrap")
        )
        resamples = jax.tree.map(lambda *a: xp.concat(a), *parts)
        draws, good, loose = resamples.estimates, resamples.converged, undetermined(refitter)
        layout, n_failed = layout_of(fit), xp.count_nonzero(~good, axis=0)
        deviations = _deviations(draws, good)
        deviations |= {name: xp.where(mask, xp.nan, deviations[name]) for name, mask in loose.items()}
        overfitting, is_undetermined = (
            _overfitting(refitter, deviations, resamples),
            any_of(loose, refitter.converged),
        )
        internals = ErrorInternals(estimates, is_undetermined, overfitting, "bootstrap standard errors")
        errors = StandardErrors(deviations, layout, internals)
        result = work.give(Bootstrap(errors, Estimates(nan_unless(good, draws), layout), n_failed, n_resamples))
    if not is_traced(result):
        checks.warn(result._problems())
    return result
