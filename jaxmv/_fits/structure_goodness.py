"""Which statistic a user's structure is tested by, and what its fit takes from the rows as it is made."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, epsilon, is_traced, namespace, to_numpy
from .._arrays.linalg import inverse_factor
from .._arrays.records import updated, with_internals
from .._arrays.workspace import Workspace, compute
from .._influence.corrections import Correction, Normal, Restricted
from .._influence.rows import SampledRows
from .._moments.moments import NO_THEORY, is_unrepaired, was_repaired
from .._moments.observations import Observations
from .._structured.user_information import slopes_of
from .._structured.user_model import Implied
from .diagnosis import NOT_CONVERGED, REPAIRED, SIZE_UNKNOWN
from .goodness import GoodnessOfFit, explained
from .kept import on_host
from .own_rows import refuse_new_clusters
from .routes import Sampling
from .scaled import ASSUMING_NORMAL, SCALED, Misfit
from .structure_errors import errors_of_one, influence_by_unit
from .structure_fitted import (
    MAX_RANK,
    AtFit,
    F,
    StructureFitted,
    as_used,
    identification_of,
    missing_of,
    n_estimated,
    of_each_fit,
    read_own_rows,
    structure_of,
)
from .structure_sample import Sample, jax_workspace
from .structure_statistics import (
    Scaled,
    Tested,
    can_scale,
    goodness_of,
    misfit_of_normal_rows,
    scaled_statistic,
    second_moments,
    slopes_of_moments,
    with_statistic,
)
from .testing import NAMED, correction_by, name_for_indices, read_correction, with_correction

_MOST_KEPT = 600  # Parameters, up to which a fit of empty cells or clusters finds its errors as it is made.
NONE_FOR_CLUSTERS = "none that allows for the clusters; pass the rows and a `correction`"


def _in_library_of(fit: StructureFitted, a: Any) -> Array:
    return Workspace(fit.n_obs, host=True).give(np.asarray(a, float))


def _slopes(fit: StructureFitted, theta: np.ndarray) -> Implied:
    structure = structure_of(fit, "goodness_of_fit")
    with jax.enable_x64(structure.dtype == np.float64):
        return on_host(slopes_of(jax.device_put(theta.astype(structure.dtype)), structure.in_dtype(structure.dtype)))


def _scaled_of_one(fit: StructureFitted, rows: Observations) -> Scaled:
    own = fit.internals
    if not to_numpy(fit.converged) or not to_numpy(fit.n_obs) > max(own.form.p, 3):
        return Scaled(*np.full(3, math.nan))
    theta = own.form.tree.ravel(fit.params)
    fitted, moments = on_host((Implied(fit.mean, own.covariance), own.moments))
    reach = 1 + np.abs(theta) + to_numpy(own.deviations).max() ** 2
    with np.errstate(all="ignore"):
        return Scaled(*map(np.float64, scaled_statistic(rows, moments, fitted, _slopes(fit, theta), reach)))


def _scaled_from(fit: StructureFitted, rows: Observations) -> Scaled:
    own = fit.internals
    if own.moments is None or own.kind != "sample" or not can_scale(own.form, rows):
        return own.scaled
    return Scaled(*(_in_library_of(fit, a) for a in of_each_fit(_scaled_of_one, fit, rows)))


def with_row_statistics(fit: F, sample: Sample) -> F:
    """A concrete fit holds no rows, so it takes its default test from them now, and any errors that need them."""
    own, rows = fit.internals, sample.rows
    assert rows is not None
    fit = with_internals(fit, scaled=_scaled_from(fit, rows))
    if (own.fiml or own.clustered) and own.kind == "sample" and n_estimated(fit) <= _MOST_KEPT and not rows.are_sparse:
        robust = own.clustered or rows.weights is not None
        errors = of_each_fit(partial(errors_of_one, robust=robust), fit, rows)
        fit = with_internals(fit, errors=errors.values)
    return fit


def _correction_of_one(fit: StructureFitted, rows: Observations, name: str) -> Correction:
    own, rows, n = fit.internals, as_used(fit, rows), on_host(fit.n_obs)
    ratios = n * on_host(own.statistics.discrepancy), n * on_host(own.statistics.baseline)
    if not (to_numpy(fit.converged) and np.isfinite(ratios[0])):
        return Correction(*np.full(3, math.nan))
    with jax_workspace(fit.n_obs, fit) as work:
        at = AtFit.of(fit, work, "goodness_of_fit")
        at = at._replace(identification=at.identification._replace(on_edge=at.identification.on_edge & False))
        gradients, solver = on_host(influence_by_unit(fit, at, rows, work, name != "satorra_bentler"))
    groups, moments, fitted = on_host((SampledRows.of([rows]), own.moments, Implied(fit.mean, own.covariance)))
    normal = Normal(fitted.mean, second_moments(fitted, n, False))
    trace = np.sum(gradients @ solver * gradients) / 2
    if own.clustered and not (own.form.has_means or own.fiml):  # As in lavaan, the means then count as parameters.
        whitened = (groups[0].values - fitted.mean) @ inverse_factor(normal.covariance).T
        trace += np.sum(groups[0].by_unit(whitened, slice(None)) ** 2)
    restricted = Restricted(
        moments=[normal],
        has_means=own.form.has_means or own.fiml or own.clustered,
        n_obs=n[None],
        trace=n * trace,
        slopes=lambda cells: slopes_of_moments(_slopes(fit, to_numpy(at.theta)), n)[:, cells.a, cells.b].T[None],
    )
    return correction_by(name, restricted, groups, moments, ratios)


def _can_correct(fit: StructureFitted) -> bool:
    return fit.internals.form.method == "ml" and fit.internals.moments is not None and not is_traced(fit)


def correction_of(fit: StructureFitted, rows: Observations, correction: str | None) -> Correction:
    if not _can_correct(fit):
        raise ValueError(f'For a structure, `correction="{correction}"` needs a concrete fit by ML, and no wide rows.')
    with np.errstate(all="ignore"):
        name = name_for_indices(correction, fit.internals.fiml)
        found = of_each_fit(partial(_correction_of_one, name=name), fit, rows)
    return Correction(*(_in_library_of(fit, a) for a in found))


def no_theory(fit: StructureFitted) -> str:
    """Why its discrepancy has no χ², or nothing if it has."""
    if fit.internals.form.method not in ("ml", "gls"):
        return "it holds only for maximum likelihood and generalised least squares"
    return NO_THEORY.get(fit.internals.kind, "")


def _no_test(fit: StructureFitted, result: GoodnessOfFit) -> str:
    if (why := no_theory(fit)) or fit.n_obs.ndim or is_traced(result):
        return why
    n, df = to_numpy(fit.n_obs), to_numpy(result.df)
    reasons = {
        NOT_CONVERGED: not to_numpy(fit.converged),
        SIZE_UNKNOWN: np.isnan(n),
        REPAIRED: was_repaired(fit.internals.moments),
        "there are no more rows than variables": n <= fit.internals.form.p,
        f"the rank of the Jacobian is limited to {MAX_RANK:,} parameters": np.isnan(df),
        "the model has no degrees of freedom": df <= 0,
        "the unrestricted model has no maximum": np.isnan(to_numpy(result.chi_square)),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _classical(fit: StructureFitted) -> GoodnessOfFit:
    own, valid, nan = fit.internals, not no_theory(fit), fit.n_obs * math.nan
    rank = identification_of(fit, "goodness_of_fit").rank if n_estimated(fit) <= MAX_RANK else nan
    statistics = own.statistics if valid else own.statistics._replace(log_likelihood=nan)
    testable = fit.converged & valid & is_unrepaired(fit.internals.moments)
    tested = Tested(fit.n_obs, rank, testable, statistics, Implied(fit.mean, own.covariance), own.moments)
    result = compute(goodness_of, tested, form=own.form, fiml=own.fiml, clustered=own.clustered)
    return explained(result, _no_test(fit, result))


def is_kept(fit: StructureFitted) -> bool:
    """Whether it has taken its test from its rows. Under a trace that cannot be seen."""
    return not is_traced(fit.internals.scaled) and bool(np.isfinite(to_numpy(fit.internals.scaled.expected)).any())


def structure_misfit(fit: StructureFitted, df: Array) -> Misfit | None:
    """As it was kept, or else for normal rows. None where moments cannot give that."""
    own = fit.internals
    if is_kept(fit):
        return Misfit(*own.scaled)
    if own.form.method != "ml" or own.moments is None or own.fiml or own.clustered or no_theory(fit):
        return None
    given = own.moments, Implied(fit.mean, own.covariance), fit.n_obs * own.statistics.discrepancy
    return Misfit(compute(misfit_of_normal_rows, *given, has_means=own.form.has_means, rounding=epsilon(fit.n_obs)), df)


def is_testable(fit: StructureFitted) -> Array:
    """With empty cells, whether or not an unrestricted model has a maximum."""
    own = fit.internals
    has_ratio = namespace(fit.n_obs).isfinite(own.statistics.discrepancy) & is_unrepaired(own.moments)
    return fit.converged & (fit.n_obs > own.form.p) & (has_ratio | own.fiml)


def goodness_of_fit(fit: StructureFitted, rows: tuple[Any, ...], correction: Any, sampling: Sampling) -> GoodnessOfFit:
    correction = read_correction(correction, rows, sampling)
    if correction == "auto" and is_kept(fit):
        refuse_new_clusters(fit, sampling.clusters)
    result = _classical(fit)
    if rows and not no_theory(fit) and (correction in NAMED or _can_correct(fit)):
        read = read_own_rows(fit, rows, sampling)
        result = with_correction(result, result, correction_of(fit, read, correction), correction, fit.n_obs, 1)
        if correction == "auto" and not is_kept(fit):
            fit = with_internals(fit, scaled=_scaled_from(fit, read.resolve(missing_of(fit))[0]))
    if correction != "auto":
        return result
    if (misfit := structure_misfit(fit, result.df)) is not None:
        test = SCALED if is_kept(fit) else SCALED + ASSUMING_NORMAL
        return updated(compute(with_statistic, result, misfit, is_testable(fit)), test=test)
    if fit.internals.clustered:
        nan = result.df * math.nan
        return updated(result, scaled_chi_square=nan, p_value=nan, test=NONE_FOR_CLUSTERS)
    return result
