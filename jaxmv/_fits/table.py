"""A fit's loadings as a data frame, ready for a paper."""

from typing import Any

import numpy as np

from .._arrays.arrays import to_numpy
from .._input import checks
from .._input.frames import make_frame
from .._model.algebra import implied_deviations
from .._model.model import factor_labels_of
from .._report.summary import figure, row_labels
from .fitted import Fitted


def by_strongest_factor(loadings: np.ndarray) -> np.ndarray:
    """The order of variables that groups them by factor, strongest first. Those without loadings come last."""
    sizes = np.abs(loadings) if loadings.size else np.zeros((len(loadings), 1))
    return np.lexsort((-sizes.max(axis=1), sizes.argmax(axis=1), ~sizes.any(axis=1)))


def loadings_table(
    fit: Fitted, library: str | None, sort: bool, threshold: float, intervals: Any, level: float, digits: int | None
) -> Any:
    deviations = implied_deviations(fit)[:, None]
    shown = np.abs(fit.loadings) >= checks.number("threshold", threshold, 0, np.inf, closed=True) * deviations
    pattern = fit.internals.recipe.estimator.pattern
    if digits is not None and pattern is not None:  # For a paper, a loading that a pattern fixes is left empty.
        shown &= np.array(pattern.loadings)
    parts = {"": fit.loadings}
    if intervals is not None:
        if not hasattr(intervals, "interval"):
            raise TypeError("`intervals` must be the result of `standard_errors` or of `bootstrap`.")
        parts["_low"], parts["_high"] = to_numpy(intervals.interval(level).loadings)
        own = to_numpy(getattr(intervals, "standard_errors", intervals).internals.estimates["loadings"])
        if own.shape != fit.loadings.shape or not np.allclose(own, fit.loadings, rtol=1e-4, atol=0, equal_nan=True):
            raise ValueError("`intervals` belong to other loadings. Compute them after any `rotate` or `align`.")
    table: dict[str, Any] = {"variable": np.array(row_labels(fit.names, len(shown)), dtype=object)}
    totals = {"communality": fit.communalities, "uniqueness": fit.uniquenesses}
    if clash := set(factor_labels_of(fit)) & {*table, *totals}:
        raise ValueError(f'The table has a column of its own called "{clash.pop()}". Rename that factor.')
    for j, factor in enumerate(factor_labels_of(fit)):
        if digits is None:
            table |= {factor + end: np.where(shown[:, j], values[:, j], np.nan) for end, values in parts.items()}
            continue
        cells = zip(
            *([figure(v, checks.count("digits", digits, 0)) for v in a[:, j]] for a in parts.values()), strict=True
        )
        text = [value + (" [{}, {}]".format(*limits) if limits else "") for value, *limits in cells]
        table[factor] = np.where(shown[:, j], np.array(text, dtype=object), "")
    for name, values in totals.items():
        table[name] = values if digits is None else np.array([figure(v, digits) for v in values], dtype=object)
    order = by_strongest_factor(fit.loadings / deviations) if checks.flag("sort", sort) else slice(None)
    table = {name: a[order].tolist() if a.dtype == object else a[order] for name, a in table.items()}
    return make_frame(table, library, "variable")
