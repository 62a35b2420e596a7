"""``standard_errors``: the delta method through a whole fit, rotation and standardisation included."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import is_torch, is_traced, namespace, to_numpy
from .._arrays.workspace import Workspace
from .._canonical.fitted import SELECTED as COLUMNS_SELECTED
from .._canonical.fitted import is_sparse
from .._canonical.result import CanonicalFit
from .._fits.diagnosis import NOT_CONVERGED, SELECTED, SIZE_UNKNOWN, heavy_tails, no_theory
from .._fits.fit import FactorFit
from .._fits.own_rows import refuse_new_clusters
from .._fits.routes import Sampling
from .._fits.structure_fit import StructureFit
from .._input import checks
from .._input.tables import Table, as_array
from .._moments.moments import NO_THEORY
from .canonical_refitter import CanonicalRefitter
from .estimates import ErrorInternals, StandardErrors
from .identification import any_of, not_identified
from .ignored import of_varying_columns
from .likelihood import check_size
from .overfitting import overfitting_of
from .own_rows import OwnRows, check_own_rows, read_own_rows
from .refitters import batch_of, checked_fit, layout_of, needs_jax, refitter_of
from .structures import structure_errors
from .variances import INCOMPLETE, variances_of

MAX_DELTA_VARIABLES = 300  # The work grows with the fourth power.


def _is_wls(fit: FactorFit | CanonicalFit) -> bool:
    return isinstance(fit, FactorFit) and fit.internals.wls is not None


def _why_not(fit: FactorFit | CanonicalFit, robust: bool) -> str:
    if isinstance(fit, CanonicalFit) and is_sparse(fit):
        return f"{COLUMNS_SELECTED}; use `bootstrap`"
    if isinstance(fit, FactorFit) and fit.internals.selection is not None:
        return SELECTED
    if _is_wls(fit):
        return ""
    kind = fit.internals.kind
    if kind == "polychoric":
        return f"{NO_THEORY[kind]}; use `bootstrap`"
    kept = fit.internals.kept if isinstance(fit, FactorFit) else None
    if not robust and (kept is None or is_traced(kept) or not np.isfinite(to_numpy(kept.root)).all()):
        if kind != "sample":
            return f"{NO_THEORY[kind]}; pass the rows for robust errors, or use `bootstrap`"
        if fit.internals.clustered:
            return "the rows are clustered; pass them with their `clusters`, or use `bootstrap`"
    if isinstance(fit, FactorFit) and fit.internals.recipe.estimator.has_means and no_theory(fit):
        return f"{no_theory(fit)}; use `bootstrap`"
    if not is_traced(fit.n_obs) and np.isnan(to_numpy(fit.n_obs)).all():
        return SIZE_UNKNOWN
    return ""


def _workspace(fit: FactorFit | CanonicalFit, given: Any) -> Workspace:
    """JAX for tracers and for a user's JAX function; an accelerator whose library has autodiff; otherwise the host.

    The formulas for incomplete rows are the host's alone, so those leave an accelerator too.
    """
    work = Workspace(fit.n_obs, also=(fit, given), jax_function=needs_jax(fit), uncompiled=True)
    stays = work.xp is jnp or (is_torch(fit.n_obs) and not work.differentiates)
    if needs_jax(fit) or is_traced(fit, given) or (stays and fit.internals.kind not in INCOMPLETE):
        return work
    return Workspace(fit.n_obs, also=(fit, given), host=True)


def _kept_robust(fit: FactorFit | CanonicalFit) -> bool:
    return isinstance(fit, FactorFit) and (fit.internals.clustered or _is_wls(fit))


def _check_size(fit: FactorFit | CanonicalFit, own: OwnRows | None) -> None:
    moments = fit.internals.moments
    if moments is None:
        raise ValueError("The delta method needs the p×p matrix, which a wide fit does not hold. Use `bootstrap`.")
    if isinstance(fit, FactorFit) and (not no_theory(fit) or _is_wls(fit)):
        check_size(fit, own and own.design.clusters)
    elif moments.mean.shape[-1] > MAX_DELTA_VARIABLES:
        raise ValueError(
            f"For this fit the delta method is limited to {MAX_DELTA_VARIABLES} variables. Use `bootstrap`."
        )


def _is_blank(fit: FactorFit | CanonicalFit) -> bool:
    return isinstance(fit, FactorFit) and not is_traced(fit) and bool(np.isnan(to_numpy(fit.uniquenesses)).all())


def _of_one(fit: FactorFit | CanonicalFit, own: OwnRows | None, observed: bool) -> StandardErrors:
    why, is_blank = _why_not(fit, own is not None), _is_blank(fit)
    if is_blank:  # As a member of a batch can be whose rows allow no fit. Nothing then tells whether they are its own.
        why = why or NOT_CONVERGED
    with _workspace(fit, own and ([table.values for table in own.tables.values()], own.weights, own.counts)) as work:
        refitter, rows, parts = refitter_of(fit, work), None, []
        estimates, xp = refitter.estimates(), work.xp
        if own is not None and why != SIZE_UNKNOWN and not is_blank:
            rows = dataclasses.replace(own.read(), work=work)
            parts = check_own_rows(refitter, rows)
        if why:
            variances = {name: a * xp.nan for name, a in estimates.items()}
        else:
            variances = variances_of(refitter, rows, parts, observed)
        loose = {} if why else not_identified(refitter, variances)
        on_bound, inflation, errors = refitter.invalid(), refitter.inflation(), {}
        never = refitter.converged & ~refitter.converged
        for name, variance in variances.items():
            valid = refitter.converged & ~on_bound.get(name, never) & ~loose.get(name, never)
            varies = variance != 0  # The root of a fixed parameter's zero would make every gradient NaN.
            error = xp.where(varies, xp.sqrt(xp.where(varies, variance, 1.0) * inflation), 0.0)
            errors[name] = xp.where(valid, error, xp.nan)
        if not why and not is_traced(refitter.converged) and not refitter.converged:
            why = NOT_CONVERGED
        title = f"{'robust' if own is not None or _kept_robust(fit) else 'normal-theory'} standard errors"
        if isinstance(fit, FactorFit) and (shortfall := heavy_tails(fit)):
            title = f"lavaan's standard errors; {shortfall}"
        overfitting = None
        if isinstance(refitter, CanonicalRefitter):
            overfitting = overfitting_of(refitter.fit, errors["correlations"])
        internals = ErrorInternals(estimates, any_of(loose, refitter.converged), overfitting, title, why)
        return work.give(StandardErrors(errors, layout_of(fit), internals))


@of_varying_columns
def standard_errors(
    fit: Any,
    *rows: Any,
    confounds: Any = None,
    weights: Any = None,
    counts: Any = None,
    groups: Any = None,
    clusters: Any = None,
    information: str = "observed",
) -> StandardErrors:
    """Standard errors of the estimates of ``efa``, ``cfa`` or ``cca``, as they are reported: rotated and standardised.

    Without rows they assume normal data. For ML that is the expected information, as in lavaan. Given the fit's own
    rows (``x, y`` for a CCA), each estimate's variance is the sum of its squared derivatives in the rows' weights, so
    it holds for any distribution and any misfit. For ML that is the sandwich A⁻¹ B A⁻¹, lavaan's MLR.

    A ``cfa`` of empty cells or clusters keeps what its errors need. Other such fits need the rows, and a fit of
    ``polychoric`` moments needs ``bootstrap``: otherwise the errors are NaN. So are those of a uniqueness on its floor,
    and of the estimates that the data do not determine.

    Args:
        confounds, weights, counts, groups, clusters: Those of the fit, when its rows are given.
        information: For ML with rows, A is the "observed" Hessian, or the "expected" one as in lavaan's MLM.

    Returns:
        Errors in fields named as the fit's own, and ``interval(level)``. Give them to ``fit.parameters`` or
        ``fit.table`` for a data frame.

    Examples:
        >>> tests = mv.datasets.holzinger()
        >>> mv.standard_errors(mv.cfa(tests, "visual =~ x1 + x2 + x3"), tests).loadings[:, 0].round(2)
        array([0.08, 0.06, 0.07])

    References:
        White (1982), Maximum likelihood estimation of misspecified models. Econometrica 50.
    """
    observed = checks.choice("information", information, ("observed", "expected")) == "observed"
    if not rows and any(a is not None for a in (confounds, weights, counts, groups, clusters)):
        raise TypeError("`confounds`, `weights`, `counts`, `groups` and `clusters` go with the rows.")
    if isinstance(fit, StructureFit):
        return structure_errors(fit, rows, confounds, Sampling(weights, counts, groups, clusters), observed)
    fit = checked_fit(fit)
    if isinstance(fit, FactorFit) and _is_wls(fit):
        refuse_new_clusters(fit, clusters)
    own = read_own_rows(fit, rows, confounds, Sampling(weights, counts, groups, clusters)) if rows else None
    _check_size(fit, own)
    if not (batch := batch_of(fit)):
        return _of_one(fit, own, observed)

    def member(a: Any, index: tuple[int, ...], own_axes: int) -> Any:
        return a if a is None or np.ndim(a) == own_axes else as_array(a, "weights")[(*index, ...)]

    def rows_of(own: OwnRows, index: tuple[int, ...]) -> OwnRows:
        tables = {name: Table(member(table.values, index, 2)) for name, table in own.tables.items()}
        return OwnRows(tables, own.design, member(weights, index, 1), member(counts, index, 1))

    results = [
        _of_one(jax.tree.map(lambda a, i=index: a[(*i, ...)], fit), own and rows_of(own, index), observed)
        for index in np.ndindex(batch)
    ]
    xp, structure = namespace(fit.n_obs), jax.tree.structure(min(results, key=lambda result: result.internals.why))
    leaves = zip(*map(jax.tree.leaves, results), strict=True)
    return jax.tree.unflatten(structure, [xp.reshape(xp.stack(parts), (*batch, *parts[0].shape)) for parts in leaves])
