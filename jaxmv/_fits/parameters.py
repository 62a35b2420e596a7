"""A fit's parameters one to a row, as lavaan lists them: as a data frame, and for its summary."""

from typing import Any

import jax
import numpy as np

from .._arrays.arrays import to_numpy
from .._input.checks import listing
from .._input.frames import make_frame
from .._model.model import factor_labels_of
from .._model.parameter_table import SCALE, ParameterTable
from .._report.summary import Grid, Part, figure, row_labels
from .._structured.layout import layout_of
from .._structured.syntax import named_rows, write
from .diagnosis import heavy_tails
from .fitted import Fitted
from .kept import on_host
from .overview import confirmatory_lists, is_large
from .tabled import free_parameters, local_of, reported_table, row_values


def _labels(fit: Fitted) -> list[str]:
    return [*row_labels(fit.names, fit.loadings.shape[-2]), *factor_labels_of(fit)]


def _table(fit: Fitted) -> ParameterTable:
    return reported_table(fit, fit.internals.recipe.estimator)


def row_names(fit: Fitted) -> list[str]:
    """Such as "visual =~ x1", for the rows of one group."""
    return [" ".join(row).strip() for row in named_rows(_table(fit).rows, _labels(fit))]


def estimated_rows(fit: Fitted) -> np.ndarray:
    """A mask (groups, rows) of those that are free."""
    table, estimator = _table(fit), fit.internals.recipe.estimator
    layout = layout_of(table)
    is_correlation = layout.ends.is_covariance & (layout.ends.head >= table.p)
    return table.is_free & ~table.is_derived & ~(is_correlation & (estimator.rotates and not estimator.oblique))


def model_text(fit: Fitted) -> str:
    if (table := fit.internals.recipe.estimator.pattern) is None:
        raise TypeError("Only a confirmatory fit has a model to write. Make one: `cfa(data, fit.pattern())`.")
    return write(table, _labels(fit))


def _uncertainty(errors: Any, level: float, estimates: np.ndarray, is_free: np.ndarray) -> dict[str, np.ndarray]:
    from scipy.special import ndtr

    if not hasattr(errors, "interval"):
        raise TypeError("`errors` must be the result of `standard_errors` or of `bootstrap`.")
    spreads = getattr(errors, "standard_errors", errors)
    own = to_numpy(spreads.internals.estimates.get("parameters", np.zeros(0)))
    if own.shape != estimates.shape or not np.allclose(own, estimates, rtol=1e-4, atol=0, equal_nan=True):
        raise ValueError(
            "`errors` belong to other estimates. Compute them from this fit, after any `rotate` or `align`."
        )
    se = np.where(is_free, to_numpy(spreads.parameters), 0.0)
    lower, upper = np.where(is_free, to_numpy(errors.interval(level).parameters), estimates)
    z, standardized = estimates / np.where(se > 0, se, np.nan), to_numpy(spreads.standardized)
    standardized = np.where(standardized < 1e-10, 0.0, standardized)  # Rounding, in what standardising fixes.
    return {
        "se": se,
        "standardized_se": standardized,
        "z": z,
        "p_value": 2 * ndtr(-abs(z)),
        "lower": lower,
        "upper": upper,
    }


def parameters_frame(fit: Fitted, errors: Any, level: float) -> Any:
    """Of one concrete fit."""
    table, recipe = _table(fit), fit.internals.recipe
    estimates, standardized = row_values(on_host(fit), table)
    lhs, op, rhs = (list(column) * table.n_groups for column in zip(*named_rows(table.rows, _labels(fit)), strict=True))
    is_free, numbers = estimated_rows(fit).ravel(), np.ravel(table.numbers)
    columns = {
        "lhs": lhs,
        "op": op,
        "rhs": rhs,
        "group": [label for label in recipe.labels or (None,) for _ in table.rows],
        "free": np.where(is_free, 1 + np.searchsorted(np.unique(numbers[is_free]), numbers), 0),
        "estimate": estimates,
        "standardized": standardized,
    }
    if errors is not None:
        varies = is_free | (np.tile(table.is_derived, table.n_groups) & recipe.estimator.rotates)
        columns |= _uncertainty(errors, level, estimates, varies)
    return make_frame(columns, recipe.library)


def _errors(fit: Fitted) -> tuple[np.ndarray | None, str]:
    """Of the free parameters, if the fit alone gives valid ones; and a note on them."""
    internals, estimator = fit.internals, fit.internals.recipe.estimator
    moments = internals.moments
    assert moments is not None
    local, ask = local_of(fit, estimator), "For errors, pass `standard_errors(fit, rows)` to `fit.parameters`."
    is_weighted = abs(moments.internals.weight - moments.n_obs).max() > 1e-5 * moments.n_obs.max()
    if not internals.extracted.all() or np.isnan(fit.n_obs).any() or free_parameters(fit, local.table).held.any():
        return None, ""
    if internals.kept is not None and np.isfinite(internals.kept.root).all():
        root = internals.kept.root
    elif internals.kind == "polychoric":
        return None, "For errors, pass `bootstrap(fit, rows)` to `fit.parameters`."
    elif internals.kind != "sample" or internals.clustered or is_weighted or local.table.n_free > 2000:
        return None, ask
    else:
        root = local.regular(local.expected()).root_of_inverse()
    errors = np.sqrt(np.sum(root * root, axis=0))
    errors[errors * np.sqrt(local.expected().diagonal()) > 1e4] = np.nan  # The data do not determine them.
    if shortfall := heavy_tails(fit):
        return errors, f"Errors are lavaan's, and {shortfall}."
    robust = internals.clustered or is_weighted or not estimator.is_likelihood
    return errors, "Errors are robust." if robust else "Errors assume normal rows."


def _scaled_twice(fit: Fitted, table: ParameterTable) -> list[str]:
    """Text that was written for markers has another meaning beside unit variances."""
    layout, labels = layout_of(table), _labels(fit)
    marked = layout.ends.tail[layout.is_loading & (layout.fixed[0, :-2] != 0)]
    twice = [
        f'"{labels[factor]}"' for factor in np.unique(marked) if layout.fixed[0, layout.variance_rows[factor]] == 1
    ]
    advice = 'That restricts the model. If the loadings were only to set the scale, pass `scaling="marker"`.'
    return [f"Both a loading and the variance are fixed for {listing(twice)}. {advice}"] if twice else []


def parameter_grids(fit: Fitted) -> list[Part]:
    """Of one confirmatory fit on the host. Each kind of parameter has a table, without those that are zero."""
    fit, table, labels = on_host(fit), _table(fit), fit.internals.recipe.labels
    if is_large(table):
        return [*confirmatory_lists(fit, table), *_scaled_twice(fit, table)]
    layout, names, (errors, note) = layout_of(table), named_rows(table.rows, _labels(fit)), _errors(fit)
    estimates, standardized = jax.tree.map(lambda a: a.reshape(table.n_groups, -1), row_values(fit, table))
    spreads = np.append(np.full(table.n_free, np.nan) if errors is None else errors, np.nan)[layout.numbers[:, :-2]]
    is_free, ends = estimated_rows(fit), layout.ends
    others = np.where(table.is_derived, "derived", "fixed")
    is_unit = (layout.is_variance | table.has_op(SCALE)) & (estimates == 1).all(axis=0)
    shown = is_free.any(axis=0) | (estimates != 0).any(axis=0) & ~is_unit
    kinds = {
        "loadings": layout.is_loading,
        "factor covariances": ends.is_covariance & (ends.head >= table.p),
        "residuals": ends.is_covariance & (ends.head < table.p),
        "intercepts": layout.is_intercept,
        "thresholds and scales": ~ends.is_path & ~ends.is_covariance,
    }

    def error(group: int, row: int) -> str:
        return str(others[row]) if not is_free[group, row] else "" if errors is None else figure(spreads[group, row])

    grids: list[Part] = []
    for kind, mask in kinds.items():
        rows = np.flatnonzero(mask & shown).tolist()
        columns: dict[str, Any] = {
            f"group {label}": [figure(estimates[g, j]) + f" ({error(g, j)})" * bool(error(g, j)) for j in rows]
            for g, label in enumerate(labels)
        }
        if not labels:
            columns = {"estimate": estimates[0, rows], "error": [error(0, j) for j in rows]}
            columns["standardised"] = standardized[0, rows]
        if rows:
            left, ops, right = zip(*(names[j] for j in rows), strict=True)
            grids.append(Grid(left, {"": ops} | ({" ": right} if any(right) else {}) | columns, kind, is_whole=True))
    return [*grids, *_scaled_twice(fit, table), *[note] * bool(note)]
