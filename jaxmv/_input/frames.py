"""Data frames to arrays and back, through narwhals."""

import importlib.util
import re
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .checks import Names, columns, listing, plain

_INDEX_NAME = re.compile(r"|Unnamed: \d+(_level_\d+)?(\.\d+)?|__index_level_\d+__")
_NUMBER_NAME = re.compile(r"\s*(-?\d+(?:\.\d+)?)(?:\.\d+|_duplicated_\d+)?\s*")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def as_frame(x: Any, argument: str) -> Any:
    """A narwhals frame, or None if ``x`` is neither a frame nor a series."""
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
    if _DECIMAL_COMMA.fullmatch(words[0]):
        return f'It holds "{words[0]}": read the file with `decimal=","` or `thousands=","`.'
    if len(words) == 1 and words[0] == cells[0] and len(cells) > 2:
        return f'Its first cell, "{words[0]}", is no number. If it is the header, skip the title with `skiprows=`.'
    if len(words) < len(cells) / 2:
        return f'It holds "{words[0]}" among its numbers. If that marks an empty cell, name it in `na_values=`.'
    return "Drop it, or recode it as numbers or as an ordered categorical."


class Ranked(str):
    """The name of a column of ordered labels. It carries them, so that new rows are coded as the fitted ones were."""

    levels: tuple[Any, ...] = ()


def _named(series: Any, earlier: str | None) -> str:
    """Categories that are rising numbers stand for themselves, and any others for their ranks."""
    levels = getattr(earlier, "levels", ())
    if not levels and series.dtype in (nw.Categorical, nw.Enum) and nw.is_ordered_categorical(series):
        levels = tuple(series.cat.get_categories().to_list())
        if all(isinstance(level, int | float) for level in levels) and list(levels) == sorted(levels):
            levels = ()
    if not levels:
        return str(series.name)
    name = Ranked(series.name)
    name.levels = levels
    return name


def _ranks(series: Any, levels: tuple[Any, ...], where: str) -> np.ndarray:
    cells, ranks = series.drop_nulls().to_list(), {level: rank for rank, level in enumerate(levels)}
    if unknown := [cell for cell in cells if cell not in ranks]:
        raise ValueError(f"{where} holds {unknown[0]!r}, which is not among its labels, {listing(map(repr, levels))}.")
    return _spread(series, [ranks[cell] for cell in cells])


def _spread(series: Any, present: list[Any]) -> np.ndarray:
    values = np.full(len(series), np.nan)
    values[~series.is_null().to_numpy()] = present
    return values


def _column(series: Any, name: str, argument: str, alone: bool) -> np.ndarray:
    dtype, where = series.dtype, f'Column "{plain(str(series.name))}" of `{argument}`'
    if isinstance(name, Ranked):
        return _ranks(series, name.levels, where)
    if dtype.is_numeric() or dtype == nw.Boolean:
        return series.cast(nw.Float64).to_numpy()
    if dtype in (nw.Categorical, nw.Enum):
        if nw.is_ordered_categorical(series):
            return _spread(series, series.drop_nulls().to_list())
        raise TypeError(f"{where} has unordered categories. Give them an order, or recode them as indicators.")
    if dtype.is_temporal():
        raise TypeError(f"{where} holds dates or times. Drop it, or convert it to numbers.")
    cells = series.drop_nulls().to_list()
    if all(isinstance(cell, int | float | np.number | np.bool_) for cell in cells):
        return _spread(series, cells)
    raise TypeError(f"{where} holds text. {plain(_why_text(str(series.name), list(map(str, cells)), alone))}")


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
    found = []
    for j, series in enumerate(frame.iter_columns()):
        found.append(_named(series, earlier[j] if earlier else None))
        values[:, j] = _column(series, found[j], argument, frame.shape[1] == 1)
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
