"""The ``weights`` and ``counts`` of rows: read, checked and combined."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, is_array, is_traced, namespace, to_numpy
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._input.frames import as_frame
from .._input.tables import Table, as_array, check_paired, read_table


class Totals(NamedTuple):
    relative: Array | None  # Each row's weight times its count, on a scale near one; None if there are neither.
    squares: Array | None  # Each row's term in the sum of squared weights, on the same scale.
    weight: Any  # Of all rows, on the caller's scale.
    n_obs: Any  # The effective size.

    def shares(self) -> tuple[Array | None, Array | None]:
        """Of each row in a mean, and what it adds to that mean's variance. None if all rows have the same."""
        if self.relative is None:
            return None, None
        whole = namespace(self.relative).sum(self.relative, axis=-1, keepdims=True)
        return self.relative / whole, self.squares / whole / whole


def _is_one_dense_table(table: Table) -> bool:
    return table.values.ndim == 2 and not table.is_sparse and not is_traced(table.values)


def read_weights(given: Any, argument: str, tables: dict[str, Table]) -> Array | None:
    """``weights`` or ``counts``: (..., n), non-negative and finite."""
    if given is None:
        return None
    frame = None if is_array(given) else as_frame(given, argument)
    if frame is None:
        values = as_array(given, argument)
        whole_numbers = namespace(values).isdtype(values.dtype, "integral")
    else:
        table = read_table(frame.rename({frame.columns[0]: argument}).to_native(), argument)
        check_paired(**tables, **{argument: table})
        values = table.values[:, 0] if table.shape[1] == 1 else table.values.ravel()
        whole_numbers = frame.schema.dtypes()[0].is_integer()
    if whole_numbers and argument == "weights":
        raise TypeError(
            "Integer `weights` could be frequencies or relative weights. "
            "Pass frequencies as `counts`, or convert relative `weights` to floats."
        )
    n = next(iter(tables.values())).shape[-2]
    if values.shape[-1:] != (n,):
        raise ValueError(f"`{argument}` must have one entry for each of {n:,} rows, not shape {tuple(values.shape)}.")
    if values.ndim == 1 and not is_traced(values):
        seen = to_numpy(values)
        if np.isnan(seen).any() and all(map(_is_one_dense_table, tables.values())):
            blank = np.all([np.isnan(to_numpy(t.values)).all(axis=1) for t in tables.values()], axis=0)
            values = namespace(values).where(constant(blank, values), 0.0, values)  # An empty row has no weight either.
            seen = to_numpy(values)
        if (bad := ~(np.isfinite(seen) & (seen >= 0))).any():
            row = np.argmax(bad)
            raise ValueError(f"`{argument}` must be finite and not negative, but row {row} has {seen[row]}.")
    return values


@kernel
def totals_of(weights: Array, counts: Array) -> Totals:
    xp = namespace(weights)
    is_valid = xp.all((weights >= 0) & (counts >= 0), axis=-1, keepdims=True)
    combined = xp.where(is_valid, weights * counts, xp.nan)
    weight = xp.sum(combined, axis=-1)
    unit = weight / xp.sum(xp.where(weights > 0, counts, 0.0), axis=-1)  # Squares of raw weights could overflow.
    relative = combined / unit[..., None]
    squares = relative * weights / unit[..., None]
    size = xp.sum(relative, axis=-1)
    return Totals(relative, squares, weight, size * (size / xp.sum(squares, axis=-1)))


@kernel
def unevenness_of(totals: Totals) -> Array:
    """(..., 2): the weighted means of the squares and cubes of the weights, scaled to a weighted mean of one.

    Both are one for equal weights. The effective size gives a correlation's variance, and these give its tails.
    """
    relative, squares = stop_gradient((totals.relative, totals.squares))
    xp = namespace(relative)
    share, square_share = (a / xp.sum(a, axis=-1, keepdims=True) for a in (relative, squares))
    scaled = square_share / xp.where(share > 0, share, 1.0)
    return xp.stack([xp.sum(square_share * scaled**power, axis=-1) for power in (1, 2)], axis=-1)
