"""Data frames to arrays and back, through narwhals."""

import importlib.util
import re
import sys
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .checks import Names, columns, listing, plain

_INDEX_NAME = re.compile(r"|Unnamed: \d+(_level_\d+)?(\.\d+)?|__index_level_\d+__")
_NUMBER_NAME = re.compile(r"\s*(-?\d+(?:\.\d+)?)(?:\.\d+|_duplicated_\d+)?\s*")
_DECIMAL_COMMA = re.compile(r"-?\d[\d.]*,\d[\d,.]*")
_MOST_HEADER_ROWS = 4  # Under the names. Qualtrics adds two, and SurveyMonkey one.


def is_xarray(x: Any) -> bool:
    return "xarray" in sys.modules and isinstance(x, sys.modules["xarray"].DataArray)


def axis_labels(x: Any) -> list[Any]:
    """For each axis of a ``DataArray``, a pandas index: its own, or a coordinate of distinct texts. Otherwise None."""

    def labels(dimension: Any) -> Any:
        if dimension in x.indexes:
            return x.indexes[dimension]
        texts = (own.to_index() for own in x.coords.values() if own.dims == (dimension,) and own.dtype.kind in "OU")
        return next((index for index in texts if index.is_unique), None)

    return [labels(dimension) for dimension in x.dims]


def labelled_as_pandas(x: Any) -> Any:
    """A labelled ``DataArray`` of one or two axes as a series or a frame, and anything else as it is."""
    if not is_xarray(x) or x.ndim > 2 or all(labels is None for labels in axis_labels(x)):
        return x
    native = x.to_pandas()
    for axis, labels in enumerate(axis_labels(x)):
        native = native if labels is None else native.set_axis(labels, axis=axis)
    return native


def as_frame(x: Any, argument: str) -> Any:
    """A narwhals frame, or None if ``x`` is neither a frame nor a series."""
    x = labelled_as_pandas(x)
    try:
        frame: Any = nw.from_native(x, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"`{argument}` repeats a column name. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"`{argument}` is a lazy frame. Collect it first, or pass its chunks to `moments`.")
    if isinstance(frame, nw.Series):
        return frame.alias(frame.name or argument).to_frame()
    return frame if isinstance(frame, nw.DataFrame) else None


def _why_text(name: str, cells: list[str], alone: bool) -> str:
    """The likely reason that a column of a table of numbers was read as text."""
    if alone and any(mark in text for text in [name, *cells[:2]] for mark in ";\t|"):
        return "The file seems to use another separator, or to start with a title: check `sep=` and `skiprows=`."
    words = [cell for cell in cells if not re.fullmatch(r"\s*-?[\d.]+(e[-+]?\d+)?\s*", cell)]
    if not words:
        return "It holds numbers stored as text. Convert it."
    if any(cell.startswith('{"ImportId"') for cell in cells[:2]):
        return "The file is a Qualtrics export, with two more rows of header: read it with `skiprows=[1, 2]`."
    if _DECIMAL_COMMA.fullmatch(words[0]):
        return f'It holds "{words[0]}": read the file with `decimal=","` or `thousands=","`.'
    if len(words) <= _MOST_HEADER_ROWS and words == cells[: len(words)] and len(cells) > len(words) + 1:
        return (
            f'Its numbers start below "{words[-1]}". If the file has more rows of header, as a survey export does, '
            f"read it with `skiprows={list(range(1, len(words) + 1))}`. "
            "Skip a title with `skiprows=` too, and name a mark for empty cells in `na_values=`."
        )
    if len(words) < len(cells) / 2:
        return f'It holds "{words[0]}" among its numbers. If that marks an empty cell, name it in `na_values=`.'
    return "Drop it, or recode it as numbers or as an ordered categorical."


class Ranked(str):
    """The name of a column of ordered labels. It carries them, so that new rows are coded as the fitted ones were."""

    levels: tuple[Any, ...] = ()


def _orders(series: Any) -> list[list[Any]] | None:
    """The ordered categories of a column, or None if it has none. In Arrow, each chunk has its own."""
    native = series.to_native()
    if series.implementation.is_pyarrow() or hasattr(native.dtype, "pyarrow_dtype"):
        import pyarrow

        arrow = native if series.implementation.is_pyarrow() else pyarrow.array(native)
        if not getattr(arrow.type, "ordered", False):
            return None
        return [chunk.dictionary.drop_null().to_pylist() for chunk in getattr(arrow, "chunks", [arrow])]
    if series.dtype in (nw.Categorical, nw.Enum) and nw.is_ordered_categorical(series):
        return [series.cat.get_categories().to_list()]
    return None


def _levels(orders: list[list[Any]], where: str) -> tuple[Any, ...]:
    """The labels that stand for their ranks; none if they are rising numbers, which stand for themselves."""
    if all(all(isinstance(level, int | float) for level in order) and order == sorted(order) for order in orders):
        return ()
    fullest = max(orders, key=len)
    for order in orders:
        if order != [level for level in fullest if level in order]:
            raise ValueError(
                f"{where} has chunks whose ordered labels disagree: {listing(map(repr, fullest))} in one, and "
                f"{listing(map(repr, order))} in another. Give them all the same categories."
            )
    return tuple(fullest)


def _ranks(series: Any, levels: tuple[Any, ...], where: str) -> np.ndarray:
    cells, ranks = series.drop_nulls().to_list(), {level: rank for rank, level in enumerate(levels)}
    if unknown := [cell for cell in cells if cell not in ranks]:
        raise ValueError(f"{where} holds {unknown[0]!r}, which is not among its labels, {listing(map(repr, levels))}.")
    return _with_empty_cells(series, [ranks[cell] for cell in cells])


def _with_empty_cells(series: Any, present: list[Any]) -> np.ndarray:
    values = np.full(len(series), np.nan)
    values[~series.is_null().to_numpy()] = present
    return values


def _numbers(series: Any, name: str, where: str, alone: bool) -> np.ndarray:
    """The cells of a column that has no ordered categories."""
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        return series.cast(nw.Float64).to_numpy()
    if dtype in (nw.Categorical, nw.Enum):
        raise TypeError(
            f"{where} has unordered categories. If they are the value labels of an SPSS or Stata file, read it with "
            "`convert_categoricals=False`. Otherwise give them an order, or recode them as indicators."
        )
    if dtype.is_temporal():
        raise TypeError(f"{where} holds dates or times. Drop it, or convert it to numbers.")
    cells = series.drop_nulls().to_list()
    if all(isinstance(cell, int | float | np.number | np.bool_) for cell in cells):
        return _with_empty_cells(series, cells)
    raise TypeError(f"{where} holds text. {plain(_why_text(name, list(map(str, cells)), alone))}")


def _column(series: Any, name: str, levels: tuple[Any, ...], argument: str, alone: bool) -> tuple[np.ndarray, str]:
    """The cells as numbers, and the name with any labels that were ranked. ``levels`` are a fit's, if it has some."""
    where = f'Column "{plain(name)}" of `{argument}`'
    if not levels:
        orders = _orders(series) if series.dtype in (nw.Categorical, nw.Enum) else None
        if orders is None:
            return _numbers(series, name, where, alone), name
        levels = _levels(orders, where)
    if not levels:
        return _with_empty_cells(series, series.drop_nulls().to_list()), name
    ranked = Ranked(name)
    ranked.levels = levels
    return _ranks(series, levels, where), ranked


def frame_values(frame: Any, argument: str, earlier: Names) -> tuple[np.ndarray, tuple[str, ...]]:
    """The cells as floats, with NaN where they are empty, and the names. ``earlier`` are a fit's for these columns."""
    names = tuple(map(str, frame.columns))
    if not any(isinstance(name, Ranked) for name in earlier or ()):
        # The usual cases, at a tenth of the cost of going column by column.
        native = frame.to_native()
        if frame.implementation.is_pandas():
            if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in set(native.dtypes)):
                values = native.to_numpy()
                return values if values.dtype.kind == "f" else native.to_numpy(float), names
        elif frame.implementation.is_polars() and set(frame.schema.values()) <= {nw.Float64, nw.Int64}:
            return frame.to_numpy(), names
    values = np.empty(frame.shape, np.float32 if set(frame.schema.values()) == {nw.Float32} else np.float64, order="F")
    found, fitted = list(names), levels(earlier or names)
    for j, series in enumerate(frame.iter_columns()):
        values[:, j], found[j] = _column(series, names[j], fitted[j], argument, frame.shape[1] == 1)
    return values, tuple(found)


def check_header(given: list[Any], values: np.ndarray, index: Any, argument: str) -> None:
    """Refuse the misreadings of a file that leave a table of numbers: a saved index, a shift, and a lost header."""
    if not len(values) or not all(isinstance(name, str) for name in given):
        return
    unnamed = [bool(_INDEX_NAME.fullmatch(name.strip())) for name in given]
    if any(unnamed):
        raise ValueError(
            f"`{argument}` has no header for {columns(tuple(given), unnamed)}. If that is a saved row index, read "
            "the file with `index_col=0` (PyArrow: `preserve_index=False`). "
            "If it comes from a stray separator, drop it; otherwise name it."
        )
    if index is not None and index.name is None and not index.is_unique and np.isnan(values[:, -1]).all():
        raise ValueError(
            f"`{argument}` has an empty last column and an index that repeats, as when each row of a file ends in a "
            "separator, which shifts every column. Read the file with `index_col=False`."
        )
    if len(given) > 2 and all(matches := [_NUMBER_NAME.fullmatch(name) for name in given]):
        header = np.array([float(match[1]) for match in matches if match])
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        outline = [tuple(map(int, re.findall(r"\d+", name))) for name in given]  # Items 1.9, 1.10, 2.1 are in order.
        ordered = outline == sorted(outline) or (np.diff(header) > 0).all() or (np.diff(header) < 0).all()
        if not ordered and (np.abs(header - (low + high) / 2) <= high - low).all():
            raise ValueError(
                f"The column names of `{argument}` look like a row of data. "
                "Read the file with `header=None`, or rename the columns."
            )


def make_frame(data: dict[str, Any], library: str | None, index: Any = None) -> Any:
    """A frame of the named library, or of the first one installed. ``index`` is a pandas index or a column's name."""
    library = library or next(filter(importlib.util.find_spec, ("pandas", "polars", "pyarrow")), None)
    if library is None:
        raise ImportError("Tables need a data frame library. Install pandas, or jaxmv with its `pandas` extra.")
    native = nw.from_dict(data, backend=library).to_native()  # type: ignore[arg-type]
    if index is None or not nw.dependencies.is_pandas_like_dataframe(native):
        return native
    return native.set_index(index) if isinstance(index, str) else native.set_axis(index)


def levels(names: Names) -> list[tuple[Any, ...]]:
    return [getattr(name, "levels", ()) for name in names or ()]
