"""The one place where users' tables become arrays with names."""

import dataclasses
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import array_api_compat
import jax
import narwhals.stable.v2 as nw
import numpy as np

from .._arrays.arrays import NUMPY, Array, constant, is_array, is_traced, namespace, to_numpy
from .._arrays.placement import placement
from .checks import Names, columns, listing, warn
from .frames import as_frame, axis_labels, check_header, frame_values, is_xarray, make_frame
from .matrices import CORNER, MARGIN, holds_a_matrix, is_bare_matrix
from .no_answer import no_answer_problems
from .pieces import row_slices
from .sparse import SPARSE_REFUSED, SparseRows, is_sparse


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Rows with named columns, accepted wherever a data frame is.

    ``table["a", "b"]`` picks columns, and any other index picks rows; ``numpy.asarray`` gives the values.

    Args:
        values: The rows, (..., n, p).
        names: The columns' names.
        library, index: Of the data frame that the rows came from, if any.

    Examples:
        >>> table = mv.Table(np.arange(6.0).reshape(2, 3), ("a", "b", "c"))
        >>> np.asarray(table["c", "a"][:1])
        array([[2., 0.]])
    """

    values: Array
    names: Names = None
    library: str | None = None  # Of the frame that the rows came from.
    index: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.values, SparseRows)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(to_numpy(self.values), dtype=dtype, copy=copy)

    def __getitem__(self, key: Any) -> "Table":
        key = [key] if isinstance(key, str) else key
        if isinstance(key, list | tuple) and all(isinstance(name, str) for name in key):
            return self.pick(find_columns(self.names or (), key, "the table"))
        if isinstance(key, tuple | int):
            raise TypeError("Index a table by column names or by a slice of rows; `.values` is the plain array.")
        return Table(self.values[key], self.names)

    def __repr__(self) -> str:
        return f"Table of {self.shape[-2]:,} rows: {listing(self.names or [f'{self.shape[-1]} columns'])}"

    def pick(self, numbers: Sequence[int]) -> "Table":
        if self.is_sparse:
            values = self.values.columns(numbers)
        elif is_sparse(self.values):
            values = self.values.tocsr()[:, list(numbers)]
        else:
            values = namespace(self.values).take(self.values, constant(numbers, self.values), axis=-1)
        return dataclasses.replace(self, values=values, names=self.names and tuple(self.names[j] for j in numbers))

    def chosen(self, numbers: tuple[int, ...] | None) -> "Table":
        """These columns, unless the table is too narrow to be anything but them already."""
        return self.pick(numbers) if numbers and self.shape[-1] > max(len(numbers), *numbers) else self

    def to_frame(self, library: str | None = None) -> Any:
        """As a frame of "pandas", "polars" or "pyarrow"; by default, of the first that is installed."""
        names = self.names or map(str, range(self.shape[-1]))
        return make_frame(dict(zip(names, np.asarray(self).T, strict=True)), library or self.library, self.index)

    def beside(self, values: Array, names: Sequence[str]) -> Any:
        """Results for each row, as the kind of table that these rows came in."""
        if self.library is None or not isinstance(values, np.ndarray) or values.ndim != 2:
            return values
        return dataclasses.replace(self, values=values, names=tuple(names)).to_frame()


def check_distinct(names: Sequence[str], where: str) -> None:
    """Names are kept as text, in which 1 and "1" are the same."""
    if len(set(names)) < len(names):
        repeated = listing(f'"{name}"' for name, count in Counter(names).items() if count > 1)
        raise ValueError(f"Several columns of {where} have a name that prints as {repeated}. Rename them.")


def find_columns(available: Sequence[str], wanted: Sequence[str], where: str) -> list[int]:
    """The positions of named columns. Spaces around a name matter only where they tell two columns apart."""
    positions = {name.strip(): j for j, name in enumerate(available)} | {name: j for j, name in enumerate(available)}
    found = [positions.get(name, positions.get(name.strip(), -1)) for name in wanted]
    if min(found, default=0) < 0:
        has = f"It has {listing(map(repr, available))}." if available else "Its columns have no names: use numbers."
        raise ValueError(f"There is no {columns(tuple(wanted), np.array(found) < 0)} in {where}. {has}")
    if len(set(available)) < len(available):
        taken = {available[j] for j in found}
        check_distinct([name for name in available if name in taken], where)
    return found


def _unmasked(items: Any, argument: str) -> Any:
    """Nested sequences with NaN for their masked cells. NumPy would drop the masks, and the labels of rows too."""
    if isinstance(items, np.ma.MaskedArray):
        return as_array(items, argument)
    if nw.dependencies.is_pandas_series(items) or is_xarray(items):
        labels = axis_labels(items)[-1:] if is_xarray(items) else [items.index]
        if any(own is not None and list(own) != list(range(len(own))) for own in labels):
            raise TypeError(f"`{argument}` is a list of labelled rows. Join them into one data frame first.")
    if isinstance(items, list | tuple | deque) and not set(map(type, items)) <= {float, int}:
        return [_unmasked(item, argument) for item in items]
    return items


def as_array(x: Any, argument: str) -> Array:
    """Real numbers in any array library. A masked cell becomes NaN."""
    if array_api_compat.is_dask_array(x):
        raise TypeError(
            f"`{argument}` is a Dask array. Compute it first, or apply this to each block with `map_blocks`."
        )
    if isinstance(x, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(x), np.nan, as_array(np.asarray(x.filled(0)), argument).astype(float))
    if isinstance(x, np.ndarray) or not is_array(x):
        if hasattr(x, "toarray"):
            raise TypeError(SPARSE_REFUSED.format(argument=argument))
        if isinstance(x, str | bytes | dict) or hasattr(x, "__fspath__") or x is None:
            raise TypeError(f"`{argument}` must be an array or a data frame, not {type(x).__name__}.")
        x = _unmasked(x, argument) if isinstance(x, list | tuple | deque) else x
        try:
            array = np.asarray(x)
        except ValueError:
            raise ValueError(f"The rows of `{argument}` differ in length.") from None
        x = _numeric(array, argument) if array.dtype.kind in "OSU" else array
    xp = namespace(x)
    if x.dtype.kind in "cmM" or x.dtype.names if xp is NUMPY else xp.isdtype(x.dtype, "complex floating"):
        raise TypeError(f"`{argument}` must hold real numbers, not {x.dtype}.")
    return x


def _numeric(array: np.ndarray, argument: str) -> np.ndarray:
    cells = np.atleast_1d(array)
    for j in range(cells.shape[-1]):
        try:
            cells[..., j].astype(float)
        except (TypeError, ValueError):
            where = f"Column {j} of `{argument}`" if array.ndim > 1 else f"`{argument}`"
            raise TypeError(f"{where} holds text, or something else that is not a number.") from None
    return array.astype(float)


def _of_frame(frame: Any, argument: str, wanted: Names) -> Table:
    given = frame.columns
    if not given:
        raise ValueError(f"`{argument}` has no columns.")
    if wanted is not None:
        numbers = find_columns(list(map(str, given)), wanted, f"`{argument}`")
        frame = frame if numbers == list(range(len(given))) else frame[:, numbers]
    (values, names), index = frame_values(frame, argument, wanted), nw.maybe_get_index(frame)
    if wanted is None:
        check_distinct(names, f"`{argument}`")
        check_header(given, values, index, argument)
    return Table(values, names, frame.implementation.value, index)


def _of_array(x: Any, argument: str, vector: str | None) -> Table:
    values = as_array(x, argument)
    labels = axis_labels(x) if is_xarray(x) else [None] * values.ndim
    if values.ndim == 1 and vector == "column":
        values, labels = values[:, None], [*labels, None]
    elif values.ndim == 1 and vector == "row":
        values, labels = values[None, :], [None, *labels]
    if values.ndim < 2 or not values.shape[-1] or 0 in values.shape[:-2]:
        raise ValueError(f"`{argument}` must have shape (..., rows, columns), not {tuple(values.shape)}.")
    if labels[-1] is None:
        return Table(values, index=labels[-2])
    names = tuple(map(str, labels[-1]))
    check_distinct(names, f"`{argument}`")
    return Table(values, names, index=labels[-2])


def _of_table(table: Table, argument: str, vector: str | None, sparse: bool) -> Table:
    """One that a user made may hold a masked array, or SciPy's sparse matrix."""
    if isinstance(table.values, np.ma.MaskedArray):
        return dataclasses.replace(table, values=as_array(table.values, argument))
    if is_sparse(table.values):
        table = dataclasses.replace(table, values=SparseRows.read(table.values, argument, vector))
    if table.is_sparse and not sparse:
        raise TypeError(SPARSE_REFUSED.format(argument=argument))
    return table


def read_quietly(
    x: Any, argument: str, wanted: Names = None, *, vector: str | None = None, sparse: bool = False
) -> Table:
    """``read_table`` for a caller that reads several tables, and gathers their ``table_problems`` in one warning."""
    if isinstance(x, Table) or is_sparse(x):
        table = _of_table(x if isinstance(x, Table) else Table(x), argument, vector, sparse)
    elif is_array(x) or is_xarray(x) or (frame := as_frame(x, argument)) is None:
        table = _of_array(x, argument, vector)
    else:
        is_one_row = vector == "row" and nw.dependencies.is_pandas_series(x)
        return _of_frame(as_frame(x.to_frame().T, argument) if is_one_row else frame, argument, wanted)
    if wanted is None or table.names is None:
        return table
    return table.pick(find_columns(table.names, wanted, f"`{argument}`"))


def table_problems(x: Any, table: Table, argument: str) -> list[str]:
    """What to warn of in the frame ``x`` that ``table`` was read from. A ``Table`` has been read before."""
    if isinstance(x, Table) or table.names is None or table.values.ndim != 2:
        return []
    return no_answer_problems(table.values, table.names, argument)


def read_table(
    x: Any, argument: str, wanted: Names = None, *, vector: str | None = None, sparse: bool = False
) -> Table:
    """Rows (..., n, p). Named columns are matched to ``wanted``; a vector can be one "row" or one "column".

    Sparse rows are refused, unless the caller takes ``sparse`` ones.
    """
    table = read_quietly(x, argument, wanted, vector=vector, sparse=sparse)
    warn(table_problems(x, table, argument))
    return table


def read_new_rows(
    x: Any, argument: str, names: Names, width: int, chosen: tuple[int, ...] | None = None, *, sparse: bool = False
) -> Table:
    """Rows for a fit of ``width`` variables, which may have been the ``chosen`` columns of a wider array.

    The caller warns of their ``table_problems``.
    """
    table = read_quietly(x, argument, names, vector="row" if width > 1 else "column", sparse=sparse).chosen(chosen)
    if table.shape[-1] != width:
        raise ValueError(f"`{argument}` has {table.shape[-1]} columns, but the model has {width} variables.")
    return table


def check_paired(**tables: Table) -> None:
    """Tables whose rows go together must have as many, and the same index where they have one."""
    (first, reference), *others = tables.items()
    for name, table in others:
        if table.shape[-2] != reference.shape[-2]:
            raise ValueError(f"`{first}` has {reference.shape[-2]:,} rows, but `{name}` has {table.shape[-2]:,}.")
    indexed = [(name, table.index) for name, table in tables.items() if table.index is not None]
    for name, index in indexed[1:]:
        if not index.equals(indexed[0][1]):
            raise ValueError(
                f"The indexes of `{indexed[0][0]}` and `{name}` differ, so their rows may not belong together. "
                "Align them, or pass arrays to pair rows by position."
            )


def columns_with(test: str, x: Array) -> np.ndarray:
    """A mask of the columns with a cell that passes ``test``, such as "isnan". Only that leaves an accelerator."""
    found = np.zeros(x.shape[-1], bool)
    if isinstance(x, SparseRows):
        found[x.cells_with(test)[1]] = True
        return found
    xp = namespace(x)
    if xp is NUMPY or placement(x).numpy_can_help:
        rows = to_numpy(x).reshape(-1, x.shape[-1])
        for where in row_slices(*rows.shape):
            found |= getattr(np, test)(rows[where]).any(axis=0)
        return found
    with jax.ensure_compile_time_eval():
        return to_numpy(xp.any(getattr(xp, test)(x), axis=tuple(range(x.ndim - 1))))


def check_finite(table: Table, argument: str) -> None:
    """Name the columns that hold an infinity, where values can be seen and are not one member of a batch."""
    if table.values.ndim == 2 and not is_traced(table.values):
        infinite = columns_with("isinf", table.values)
        if infinite.any():
            raise ValueError(
                f"`{argument}` has an infinite value in {columns(table.names, infinite)}. "
                "Correct it, or set it to NaN to mark an empty cell."
            )


def _looks_like_a_matrix(table: Table) -> bool:
    (n, p), values, size = table.shape[-2:], table.values, CORNER + MARGIN
    is_nearly_square = abs(n - p) <= MARGIN
    has_labelled_rows = table.index is not None and not table.is_sparse and p < n <= CORNER
    if p < 2 or not (is_nearly_square or has_labelled_rows) or is_traced(values):
        return False
    if table.is_sparse:
        values = values.matrix[:size, :size].toarray()
    if n == p and is_bare_matrix(to_numpy(values[..., : min(p, CORNER), : min(p, CORNER)]).astype(float)):
        return True
    if values.ndim != 2:
        return False
    if has_labelled_rows and table.names and table.index.dtype.kind == "O":
        rows = {str(name): i for i, name in enumerate(table.index)}  # Some columns of a matrix with labelled rows.
        if rows.keys() >= set(table.names) and is_bare_matrix(to_numpy(values)[[rows[name] for name in table.names]]):
            return True
    return is_nearly_square and holds_a_matrix(to_numpy(values[: min(n, size), : min(p, size)]).astype(float))


def check_not_a_matrix(table: Table, argument: str) -> None:
    """A covariance matrix passed as rows would give a plausible fit."""
    if _looks_like_a_matrix(table):
        raise ValueError(
            f"`{argument}` looks like a covariance or correlation matrix, not rows of observations. "
            "Wrap it, without any means or SDs beside it: `Moments.from_covariance(matrix, n_obs)`."
        )


def read_labels(x: Any, argument: str, rows: Table, name: str) -> np.ndarray:
    return coded_labels(x, argument, rows, name)[0]


def python_labels(labels: np.ndarray) -> list[Any]:
    """``tolist`` would make integers of nanoseconds. Times that are finer than Python's stay NumPy's."""
    if labels.dtype.kind not in "mM" or np.datetime_data(labels.dtype)[0] not in ("ns", "ps", "fs", "as"):
        return labels.tolist()
    rounded = labels.astype(f"{labels.dtype.kind}8[us]")
    return rounded.tolist() if np.array_equal(rounded, labels, equal_nan=True) else list(labels)


def _numbered(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of each row's label, in the order in which the labels appear; and the first row of each."""
    if labels.dtype.kind == "O":
        seen: dict[Any, int] = {}
        labels = np.array([seen.setdefault(cell, len(seen)) for cell in labels.tolist()])
    _, first, codes = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes], np.sort(first)


def coded_labels(x: Any, argument: str, rows: Table, name: str) -> tuple[np.ndarray, list[Any]]:
    """Group labels of any type, one for each row of ``rows``, as 0, 1, 2, ...; and the label that each stands for."""
    if is_traced(x):
        raise TypeError(f"`{argument}` sets the number of groups, so it must be concrete under jit.")
    frame = None if is_array(x) else as_frame(x, argument)
    if frame is not None:
        labels, is_null = frame.to_numpy(), frame.select(nw.all().is_null()).to_numpy()
        labels = np.where(is_null, None, labels) if is_null.any() else labels
    elif isinstance(x, np.ma.MaskedArray):
        labels = np.array(x.tolist(), dtype=object)  # With None for a masked label.
    else:
        labels = to_numpy(x) if is_array(x) else np.asarray(x, dtype=object)
    if labels.ndim != 1 and labels.shape[1:] != (1,):
        raise ValueError(f"`{argument}` must hold one label for each row, but its shape is {labels.shape}.")
    index = None if frame is None else nw.maybe_get_index(frame)
    check_paired(**{name: rows, argument: Table(labels.reshape(-1, 1), index=index)})
    labels = labels.ravel()
    if labels.dtype.kind == "O":
        empty = sum(cell is None or cell is np.ma.masked or cell != cell for cell in labels.tolist())
    else:
        empty = np.count_nonzero(labels != labels)
    if empty:
        raise ValueError(f"`{argument}` has no label for {empty:,} rows. Label them, or drop them.")
    codes, first = _numbered(labels)
    if frame is not None and getattr(frame.schema.dtypes()[0], "time_zone", None):  # NumPy has dropped the zone.
        return codes, [cell for (cell,) in frame[first.tolist(), :].rows()]
    return codes, python_labels(labels[first])


def in_order_of(names: Names, values: Array, own: Names, argument: str) -> Array:
    """``values`` (..., p, k), whose rows have their ``own`` names, in the order of ``names`` if both are known."""
    if not names or not own or names == own:
        return values
    return read_table(Table(values.mT, own), argument, names).values.mT


def read_vector(x: Any, argument: str, names: Names) -> Array:
    """A value for each variable. A pandas series that is indexed by names is put in the order of ``names``."""
    if is_xarray(x) and x.ndim == 1:
        x = x.to_numpy() if axis_labels(x)[0] is None else x.to_series().set_axis(axis_labels(x)[0])
    if names and nw.dependencies.is_pandas_series(x):
        named = all(isinstance(name, str) for name in x.index) or set(map(str, x.index)) == set(names)
        if named and list(x.index) != list(range(len(x))):
            return read_table(x, argument, tuple(map(str, names)), vector="row").values[0]
    return as_array(x, argument)
