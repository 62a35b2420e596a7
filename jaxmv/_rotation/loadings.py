"""Loading matrices as users pass them: arrays, frames, or results that have some."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, is_array, is_traced, to_numpy
from .._input import checks
from .._input.checks import label
from .._input.frames import as_frame
from .._input.tables import Table, in_order_of, read_quietly


def read_loadings(given: Any, argument: str, *, free_cells: bool = False) -> Table:
    """(..., p, m), with the names of its rows: a result's, a frame's index, or its column "variable"."""
    frame, names = None if is_array(given) else as_frame(given, argument), None
    if frame is None and hasattr(given, "loadings"):
        given, names = given.loadings, getattr(given, "names", None)
    elif frame is not None and "variable" in frame.columns:
        frame, names = frame.drop("variable"), tuple(map(str, frame["variable"].to_list()))
    table = read_quietly(given if frame is None else frame, argument, vector="column")
    if table.index is not None and all(isinstance(name, str | tuple) for name in table.index):
        names = tuple(map(str, table.index))
    if frame is not None and (table.names or ())[-2:] == ("communality", "uniqueness"):  # From ``fit.table()``.
        table = table.pick(range(table.shape[-1] - 2))
    if table.values.ndim == 2 and not is_traced(table.values):
        seen = to_numpy(table.values).astype(float)
        if (bad := np.isinf(seen) if free_cells else ~np.isfinite(seen)).any():
            row = label(names, int(np.argmax(bad.any(axis=1))))
            raise ValueError(f"`{argument}` has a value that is not finite in row {row}.")
    return Table(table.values, names)


def read_target(given: Any, like: Table, how: str) -> Array:
    """Loadings to align to, with named variables put in the order of ``like``."""
    target = read_loadings(given, "target", free_cells=how == "permute")
    if target.shape[-2:] != like.shape[-2:]:
        raise ValueError(f"`target` must have the loadings' shape {like.shape[-2:]}, not {target.shape[-2:]}.")
    checks.batch_shape(loadings=like.shape[:-2], target=target.shape[:-2])
    return in_order_of(like.names, target.values, target.names, "target")
