"""The standard errors of a user's structure."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, is_traced, namespace, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import updated
from .._arrays.workspace import Workspace
from .._influence.rows import SampledRows
from .._input.checks import listing
from .._moments.moments import NO_THEORY
from .._moments.observations import Observations
from .._moments.operators import Dense
from .._structured.user_information import Identification, Influence, influence_of, normal_variances
from .._structured.user_losses import Complete
from .._structured.user_model import Tree
from .diagnosis import NOT_CONVERGED, SIZE_UNKNOWN
from .structure_fitted import AtFit, StructureFitted, as_used, of_each_fit, paths_of
from .structure_sample import jax_workspace, rows_in

_CLUSTERED = "the rows are clustered; pass them with their `clusters`, or use `bootstrap`"


def influence_by_unit(
    fit: StructureFitted, at: AtFit, rows: Observations, work: Workspace, observed: bool
) -> Influence:
    """By the units of sampling, so that the sums of squares are variances."""
    has_gaps = fit.internals.fiml or fit.internals.kind == "em"
    data, n_obs = rows_in(work, rows, has_gaps=has_gaps), work.array(fit.n_obs)
    observed = observed or has_gaps or fit.internals.form.method != "ml"
    found = influence_of(at.theta, at.structure, data, n_obs, at.identification, observed=observed)
    sampled = work.take(updated(SampledRows.of([rows])[0], values=None, empty=None))
    return found._replace(gradients=_by_unit(found.gradients, sampled))


@kernel
def _by_unit(gradients: Array, rows: SampledRows) -> Array:
    return rows.by_unit(gradients, slice(None))


def _variances(
    fit: StructureFitted, at: AtFit, rows: Observations | None, work: Workspace, robust: bool, observed: bool
) -> Array:
    own, n_obs = fit.internals, work.array(fit.n_obs)
    if rows is not None and robust:
        gradients, solver = influence_by_unit(fit, at, rows, work, observed)
        return work.xp.sum((gradients @ solver) ** 2, axis=0)
    sample: Any
    if rows is not None:
        sample = rows_in(work, rows, has_gaps=True)
    elif own.form.method == "ml":
        sample = Complete(work.array(fit.mean), None)  # type: ignore[arg-type]
    else:
        assert own.moments is not None
        sample = Complete(work.array(own.moments.mean), Dense(work.array(own.moments.covariance)))
    return normal_variances(at.theta, at.structure, sample, n_obs, at.identification)


class Errors(NamedTuple):
    """Of the parameters as one vector."""

    values: Array
    undetermined: Array
    on_edge: Array
    why: Any = ""  # There are none.

    def notes(self, tree: Tree) -> list[str]:
        reasons = {
            "Not identified, since other values give the same moments": self.undetermined,
            "At the end of their range, and held there for the other errors": self.on_edge & ~self.undetermined,
        }
        return [f"{reason}: {listing(paths)}." for reason, mask in reasons.items() if (paths := paths_of(tree, mask))]


def _why_no_errors(fit: StructureFitted, has_rows: bool) -> str:
    own = fit.internals
    if own.kind in ("pairwise", "polychoric") or (own.kind == "em" and not has_rows):
        return f"{NO_THEORY[own.kind]}; {'pass the rows, or ' * (own.kind == 'em')}use `bootstrap`"
    if not is_traced(fit):
        if np.isnan(to_numpy(fit.n_obs)).all():
            return SIZE_UNKNOWN
        if not to_numpy(fit.converged).any():
            return NOT_CONVERGED
        if np.isfinite(to_numpy(own.errors)).any():
            return ""
    if has_rows:
        return ""
    if own.fiml or (own.moments is None and own.form.method != "ml"):
        return "they need the rows of this fit; pass them, or use `bootstrap`"
    return _CLUSTERED if own.clustered else ""


def errors_of_one(
    fit: StructureFitted, rows: Observations | None, *, robust: bool = True, observed: bool = True
) -> Errors:
    """Without ``rows``, those that the fit kept or else normal theory's."""
    own, why, size = fit.internals, _why_no_errors(fit, rows is not None), fit.internals.form.tree.size
    with jax_workspace(fit.n_obs, fit, rows and (rows.blocks, rows.totals)) as work:
        at = AtFit.of(fit, work, "standard_errors")
        if why or (rows is None and (own.fiml or own.clustered)):
            variances = work.array(own.errors) ** 2 * (math.nan if why else 1.0)
        else:
            variances = _variances(fit, at, rows, work, robust, observed)
        return Errors(*work.give(_masked(variances, at.identification, work.rows(fit.converged), size=size)), None)


@kernel
def _masked(variances: Array, found: Identification, converged: Array, *, size: int) -> tuple[Array, Array, Array]:
    xp, undetermined, on_edge = namespace(variances), found.undetermined[:size], found.on_edge[:size]
    is_valid = converged & ~undetermined & ~on_edge
    return xp.where(is_valid, xp.sqrt(xp.where(is_valid, variances[:size], 1.0)), xp.nan), undetermined, on_edge


def errors_of(fit: StructureFitted, rows: Observations | None = None, *, observed: bool = True) -> Errors:
    def of_one(fit: StructureFitted, rows: Observations | None) -> Errors:
        return errors_of_one(fit, rows and as_used(fit, rows), observed=observed)

    return of_each_fit(of_one, fit, rows)._replace(why=_why_no_errors(fit, rows is not None))
