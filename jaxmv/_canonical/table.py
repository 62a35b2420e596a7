"""A CCA's loadings or weights as a data frame, ready for a paper."""

from typing import Any

import jax
import numpy as np

from .._arrays.arrays import to_numpy
from .._input import checks
from .._input.frames import make_frame
from .._report.summary import figure, is_single, row_labels
from .fitted import CanonicalPairs

TABLES = ("loadings", "cross_loadings", "weights", "standardized_weights")


def pair_labels(k: int) -> list[str]:
    return [f"CC{j + 1}" for j in range(k)]


def one_fit_on_host(fit: Any) -> Any:
    if not is_single(fit):
        raise ValueError("`table` needs one concrete fit. Take a member of a batch with `jax.tree.map`, outside jit.")
    return jax.tree.map(to_numpy, fit)


def _stacked(fields: Any, what: str) -> np.ndarray:
    return np.concatenate([to_numpy(getattr(fields, f"{side}_{what}")) for side in "xy"], axis=-2)


def both_blocks(fit: CanonicalPairs, what: str) -> tuple[list[str], list[str], np.ndarray]:
    """The names, the blocks and the values of a field of x above its twin of y."""
    p, q = len(fit.x_mean), len(fit.y_mean)
    return [*row_labels(fit.x_names, p), *row_labels(fit.y_names, q)], ["x"] * p + ["y"] * q, _stacked(fit, what)


def _limits(intervals: Any, level: float, what: str, values: np.ndarray) -> np.ndarray:
    """(2, p + q, k), after making sure that the ``intervals`` are of these ``values``."""
    if not hasattr(intervals, "interval"):
        raise TypeError("`intervals` must be the result of `standard_errors` or of `bootstrap`.")
    estimates = getattr(intervals, "standard_errors", intervals).internals.estimates
    own = [to_numpy(estimates[name]) for name in (f"x_{what}", f"y_{what}") if name in estimates]
    matches = own and np.concatenate(own, axis=-2).shape == values.shape
    if not matches or not np.allclose(np.concatenate(own), values, rtol=1e-4, atol=0, equal_nan=True):
        raise ValueError("`intervals` belong to another fit.")
    return _stacked(intervals.interval(level), what)


def pairs_table(fit: CanonicalPairs, what: str, intervals: Any, level: float, digits: int | None) -> Any:
    rows, blocks, values = both_blocks(fit, what)
    parts = {"": values}
    if intervals is not None:
        parts["_low"], parts["_high"] = _limits(intervals, level, what, values)
    table: dict[str, Any] = {"variable": rows, "block": blocks}
    for j, pair in enumerate(pair_labels(values.shape[-1])):
        if digits is None:
            table |= {pair + end: part[:, j] for end, part in parts.items()}
            continue
        texts = ([figure(value, checks.count("digits", digits, 0)) for value in part[:, j]] for part in parts.values())
        cells = zip(*texts, strict=True)
        table[pair] = [value + (" [{}, {}]".format(*limits) if limits else "") for value, *limits in cells]
    return make_frame(table, fit.internals.library, "variable")
