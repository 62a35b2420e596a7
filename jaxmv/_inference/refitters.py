"""What standard errors and the bootstrap need from any fit: its refitter, and the layout of its estimates."""

import numpy as np

from .._arrays.arrays import epsilon
from .._arrays.workspace import Workspace
from .._canonical.result import CanonicalFit, pair_labels
from .._fits.fit import FactorFit
from .._fits.fitted import of_first_group
from .._fits.group_fit import members_of
from .._fits.parameters import estimated_rows, row_names
from .._fits.repetition import treatment_of_empty_cells
from .._model.model import factor_labels_of
from .._report.summary import row_labels, without_names
from .._structured.layout import layout_of as table_layout
from .canonical_refitter import CanonicalRefitter
from .estimates import Layout
from .factor_refitter import FactorRefitter

Refitter = FactorRefitter | CanonicalRefitter


def checked_fit(fit: object) -> FactorFit | CanonicalFit:
    """A fit of groups comes back as its members."""
    if not isinstance(own := members_of(fit), FactorFit | CanonicalFit):
        raise TypeError(f"`fit` must be the result of `efa`, `cfa` or `cca`, not {type(fit).__name__}.")
    return own


def batch_of(fit: FactorFit | CanonicalFit) -> tuple[int, ...]:
    return tuple((of_first_group(fit, fit.n_obs) if isinstance(fit, FactorFit) else fit.n_obs).shape)


def needs_jax(fit: FactorFit | CanonicalFit) -> bool:
    return isinstance(fit, FactorFit) and fit.internals.recipe.estimator.needs_jax


def refitter_of(fit: FactorFit | CanonicalFit, work: Workspace) -> Refitter:
    if isinstance(fit, CanonicalFit):
        missing = treatment_of_empty_cells(fit.internals.moments, fit.internals.missing)
        return CanonicalRefitter(work.take(without_names(fit)), work.epsilon, epsilon(fit.correlations), missing)
    recipe = fit.internals.recipe
    estimator = fit.internals.estimator.prepared(fit.loadings.shape[-2], work)
    missing = treatment_of_empty_cells(fit.internals.moments, recipe.missing)
    from_more_columns = recipe.columns is not None and not fit.internals.full_information
    return FactorRefitter(work.take(without_names(fit)), estimator, epsilon(fit.loadings), missing, from_more_columns)


def layout_of(fit: FactorFit | CanonicalFit) -> Layout:
    if isinstance(fit, CanonicalFit):
        pairs = tuple(pair_labels(fit.n_components))
        x, y = (
            tuple(row_labels(names, mean.shape[-1]))
            for names, mean in ((fit.x_names, fit.x_mean), (fit.y_names, fit.y_mean))
        )
        return Layout((("correlations", pairs, ("",)), ("x_loadings", x, pairs), ("y_loadings", y, pairs)))
    table = fit.internals.recipe.estimator.pattern
    if table is not None and not table_layout(table).is_scale_free:
        groups = [f", {label}" for label in fit.internals.recipe.labels] or [""]
        rows = tuple(name + group for group in groups for name in row_names(fit))
        return Layout((("parameters", rows, ("",)),), tuple(np.flatnonzero(estimated_rows(fit)).tolist()))
    variables, factors, estimator = (
        tuple(row_labels(fit.names, fit.loadings.shape[-2])),
        factor_labels_of(fit),
        fit.internals.recipe.estimator,
    )
    correlated = (("factor_correlation", factors, factors),) if estimator.oblique else ()
    pairs = tuple(f"{variables[i]}, {variables[j]}" for i, j in fit.residual_pairs)
    return Layout(
        (("loadings", variables, factors), *correlated, *[("residual_covariances", pairs, ("",))] * bool(pairs))
    )
