"""One pass over data that do not fit in memory: an iterable of chunks, or a Dask array."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from .._arrays.arrays import is_array, is_traced, to_numpy
from .._arrays.derivatives import carries_derivative
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.frames import as_frame, levels
from .._input.tables import Table, read_quietly, table_problems
from .._report.progress import progress
from .large_rows import read_observations
from .moments import Moments, merged, named_as, with_unevenness
from .observations import variances

_FAN_IN = 8
TOO_WIDE = "`efa` and `cca` take wide rows in memory directly, and form no such matrix."


def is_chunked(x: Any) -> bool:
    """Whether ``x`` is a Dask array or yields tables; a list of lists of numbers is one table."""
    if is_array(x):
        return is_dask_array(x)
    if isinstance(x, list | tuple):
        return bool(x) and (len(getattr(x[0], "shape", ())) == 2 or isinstance(x[0], Table))
    if isinstance(x, Iterator):
        return True
    plain = isinstance(x, str | bytes | dict | Table) or hasattr(x, "shape") or hasattr(x, "__array__")
    return isinstance(x, Iterable) and not plain and as_frame(x, "x") is None


def _of_chunk(table: Table, weights: Any, counts: Any, missing: str) -> Moments | None:
    """In float64 where the library has it, so that merging many chunks loses nothing. None without rows."""
    checks.square_limit(table.shape[-1], TOO_WIDE)
    if not table.shape[-2]:
        return None
    rows = read_observations({"x": table}, weights, counts)
    moments = rows.complete_moments()
    if not is_traced(moments) and not np.isfinite(variances(moments)).all():
        rows = rows.resolve(missing if table.is_sparse else "listwise", part=True)[0]
        if missing != "listwise" and to_numpy(rows.n_missing).any():
            empty = np.isnan(to_numpy(table.values).astype(float)).reshape(-1, table.shape[-1])
            rows.refuse(
                empty[~empty.all(axis=1)].any(axis=0),
                "{argument} has empty cells in {columns}. One pass over chunks cannot use incomplete rows: "
                'load the data, or drop those rows with `missing="listwise"`.',
            )
        moments = rows.complete_moments()
    return named_as(moments if weights is None else with_unevenness(moments, rows.totals), table)


def _merged(*parts: Moments | None) -> Moments | None:
    present = [part for part in parts if part is not None]
    return reduce(merged, present) if present else None


def _tables(chunks: Iterable[Any]) -> Iterator[Table]:
    """Each chunk, with the columns of the first that has rows."""
    width, names = None, None
    problems: list[str] = []
    for number, chunk in enumerate(progress(chunks, "Moments")):
        table = read_quietly(chunk, "x", sparse=True)
        if width is not None and table.shape[-1] != width:
            raise ValueError(f"Chunk {number} of `x` has {table.shape[-1]} columns, not {width}.")
        if names and (table.names != names or levels(table.names) != levels(names)):
            table = read_quietly(chunk, "x", names, sparse=True)
        if table.shape[-2]:
            width, names = table.shape[-1], names or table.names
        problems = problems or table_problems(chunk, table, "x")
        yield table
    checks.warn(problems)


def _joined(tables: list[Table], weights: Any, counts: Any) -> Table:
    work = Workspace([table.values for table in tables], also=(weights, counts))
    tables = [table for table in tables if table.shape[-2]] or tables
    values = work.xp.concat([work.array(table.values) for table in tables], axis=-2)
    return Table(work.give(values), tables[0].names, tables[0].library)


def _of_iterable(chunks: Iterable[Any], weights: Any, counts: Any, missing: str) -> tuple[Moments | None, Any]:
    result, start, example = None, 0, None
    extras = {name: a for name, a in (("weights", weights), ("counts", counts)) if a is not None}
    tables = _tables(chunks)
    for table in tables:
        # A chunk without weight has no moments for a derivative to pass through. Reverse mode keeps all rows anyway.
        differentiated = any(is_traced(a) or carries_derivative(a) for a in (table.values, weights, counts))
        if extras and differentiated and not table.is_sparse:
            table = _joined([table, *tables], weights, counts)
        stop = start + table.shape[-2]
        if any(len(a) < stop for a in extras.values()):
            raise ValueError(f"`{'` and `'.join(extras)}` must have one entry for each row of all the chunks.")
        own_weights, own_counts = (a if a is None else a[start:stop] for a in (weights, counts))
        part = _of_chunk(table, own_weights, own_counts, missing)
        result, start = _merged(result, part), stop
        if example is None:
            example = table.values.example if table.is_sparse else table.values[..., :0, :] + 0
    if any(len(a) != start for a in extras.values()):
        raise ValueError(f"`{'` and `'.join(extras)}` must have one entry for each of the {start:,} rows.")
    return result, example


def _of_block(block: Any, weights: Any, counts: Any, missing: str) -> Moments | None:
    return _of_chunk(read_quietly(block, "x", sparse=True), weights, counts, missing)


def _of_dask(x: Any, weights: Any, counts: Any, missing: str) -> tuple[Moments | None, Any]:
    """One task for each block of rows and a tree of merges, so only p×p results travel."""
    import dask
    import dask.array

    if x.ndim != 2:
        raise ValueError(f"A Dask array must have shape (rows, columns), not {x.shape}.")
    checks.square_limit(x.shape[1], TOO_WIDE)
    blocks = x.rechunk({1: -1}).to_delayed().ravel()

    def alongside(argument: str, a: Any) -> Any:
        if a is None:
            return [None] * len(blocks)
        if (a := dask.array.asarray(a)).shape != x.shape[:1]:
            raise ValueError(f"`{argument}` must have one entry for each of {x.shape[0]} rows, not shape {a.shape}.")
        return a.rechunk((x.chunks[0],)).to_delayed()

    jobs = zip(blocks, alongside("weights", weights), alongside("counts", counts), strict=True)
    parts = [dask.delayed(_of_block)(*job, missing) for job in jobs]
    while len(parts) > 1:
        parts = [dask.delayed(_merged)(*parts[i : i + _FAN_IN]) for i in range(0, len(parts), _FAN_IN)]
    return parts[0].compute(), np.empty(0, x.dtype)


def chunked_moments(x: Any, weights: Any, counts: Any, missing: str) -> Moments:
    result, example = (_of_dask if is_dask_array(x) else _of_iterable)(x, weights, counts, missing)
    if result is None or (not is_traced(result) and not to_numpy(result.internals.weight).any()):
        raise ValueError("`x` has no complete rows with weight. An iterator can be read only once.")
    return Workspace(example, also=() if is_dask_array(x) else (weights, counts)).give(result)
