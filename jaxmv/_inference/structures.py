"""What ``standard_errors`` and ``bootstrap`` do with the result of ``fit_structure``."""

from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, is_traced, namespace, to_numpy
from .._arrays.records import record, updated
from .._arrays.workspace import Workspace
from .._fits.own_rows import latent_moments
from .._fits.routes import SIX_DIGITS, Sampling
from .._fits.structure_errors import Errors, errors_of
from .._fits.structure_fit import StructureFit
from .._fits.structure_fitted import (
    MAX_RANK,
    as_used,
    identification_of,
    missing_of,
    n_estimated,
    read_own_rows,
    structure_of,
)
from .._fits.structure_sample import Sample, estimate, jax_workspace, sample_of
from .._moments.moments import plain_moments
from .._moments.observations import Observations
from .._report.summary import Report
from .._structured.newton import Found
from .estimates import ErrorInternals, Layout, StandardErrors


@record
class StructureErrors(StandardErrors):
    """They name the parameters that have none."""

    _found: Errors = None  # type: ignore[assignment]

    def _report(self) -> Report:
        report, tree = super()._report(), self._layout.tree
        assert tree is not None
        return report._replace(problems=self._found.notes(tree))


def structure_layout(fit: StructureFit) -> Layout:
    tree = fit.internals.form.tree
    return Layout((("params", tree.labels(), ("",)),), tree=tree)


def _as_result(fit: StructureFit, errors: Errors, kind: str) -> StructureErrors:
    estimates = fit.internals.form.tree.ravel(fit.params)
    estimates = estimates if is_traced(estimates) else Workspace(fit.n_obs, host=not is_traced(fit)).give(estimates)
    undetermined = namespace(errors.undetermined).any(errors.undetermined, axis=-1)
    internals = ErrorInternals({"params": estimates}, undetermined, None, f"{kind} standard errors", errors.why)
    found = errors._replace(values=None, why=None)
    return StructureErrors({"params": errors.values}, structure_layout(fit), internals, found)


def own_rows_of(fit: StructureFit, rows: tuple[Any, ...], confounds: Any, sampling: Sampling) -> Observations:
    return read_own_rows(fit, rows if confounds is None else (), sampling)


def structure_errors(
    fit: StructureFit, rows: tuple[Any, ...], confounds: Any, sampling: Sampling, observed: bool
) -> StandardErrors:
    errors = errors_of(fit, own_rows_of(fit, rows, confounds, sampling) if rows else None, observed=observed)
    return _as_result(fit, errors, "robust" if rows or fit.internals.clustered else "normal-theory")


def rows_to_resample(fit: StructureFit, rows: Observations) -> Observations:
    """As the fit used them."""
    structure_of(fit, "bootstrap")
    if fit.n_obs.ndim or is_traced(fit, rows.blocks, rows.totals):
        raise ValueError("`bootstrap` takes one concrete fit of a structure and its rows, without batch axes.")
    return as_used(fit, rows)


def resampled(fit: StructureFit, rows: Observations, counts: Array) -> Found:
    """On the host: a fit for each of the ``counts``, from the fit's own estimates."""
    own, batch = fit.internals, tuple(counts.shape[:1])
    if own.moments is not None and (coding := own.moments.internals.coding) is not None:
        each = [latent_moments(rows, drawn, coding) for drawn in to_numpy(counts)]
        covariances = np.stack([np.full((own.form.p,) * 2, np.nan) if m is None else m.covariance for m in each])
        n_obs = np.full(batch, float(fit.n_obs))
        sample = Sample(n_obs, plain_moments(0 * covariances[..., 0], covariances, n_obs, n_obs))
    else:
        drawn = Observations(rows.work, rows.tables, rows.weights, counts)
        sample = sample_of(drawn, own.form, missing_of(fit), is_resample=True)
    with jax_workspace(fit.n_obs) as work:
        structure, stopping = structure_of(fit, "bootstrap").in_dtype(work.dtype), own.stopping
        stopping = stopping._replace(tol=max(stopping.tol, SIX_DIGITS))
        found = estimate(work, structure, own.form.tree.ravel(fit.params), sample, stopping, batch).found
    found = jax.tree.map(to_numpy, found)
    if own.fiml or sample.moments is None or sample.moments.internals.converged is None:
        return found
    return found._replace(converged=found.converged & to_numpy(sample.moments.internals.converged))


def bootstrap_errors(fit: StructureFit, deviations: np.ndarray) -> StandardErrors:
    """Resamples stay near the fit in what is not identified, so their spread there means nothing."""
    undetermined = on_edge = np.zeros(len(deviations), bool)
    if n_estimated(fit) <= MAX_RANK:
        found = identification_of(fit, "bootstrap")
        undetermined, on_edge = (to_numpy(a)[: len(deviations)] for a in (found.undetermined, found.on_edge))
    errors = Errors(np.where(undetermined | on_edge, np.nan, deviations), undetermined, on_edge)
    return _as_result(updated(fit, n_obs=to_numpy(fit.n_obs)), errors, "bootstrap")
