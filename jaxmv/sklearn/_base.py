"""What the estimators share: their tags, their input, and the treatment of constant columns."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._input import checks
from .._input.frames import labelled_as_pandas
from .._input.no_answer import no_answer_problems
from .._input.tables import Table, as_array

FLOATS = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}  # The fits check values, and name the column.
_GLANCE = 32  # Rows that show most columns to vary, which spares a pass over the rest.


def is_plain(x: Any) -> bool:
    """Whether scikit-learn's checks would return ``x`` as it is. They take as long as a small fit."""
    return type(x) is np.ndarray and x.dtype in (np.float64, np.float32) and x.ndim == 2 and min(x.shape) > 1


def intact(x: Any, argument: str) -> Any:
    """``x`` in a form whose masks and labels scikit-learn's checks keep."""
    return as_array(x, argument) if isinstance(x, np.ma.MaskedArray | list | tuple) else labelled_as_pandas(x)


def column_names(x: Any) -> checks.Names:
    """Those of a frame, as text."""
    names = getattr(x, "column_names", None) if not hasattr(x, "iloc") else None  # Arrow's `columns` are the cells.
    names = names or getattr(x, "columns", None)
    return None if names is None else tuple(map(str, names))


def frame_problems(values: np.ndarray, names: checks.Names, argument: str) -> list[str]:
    return no_answer_problems(values, names, argument) if names else []


def _constant(x: np.ndarray) -> np.ndarray:
    """A mask of the columns that hold a single finite value, apart from empty cells."""
    suspects = ~(np.fmax.reduce(x[:_GLANCE]) > np.fmin.reduce(x[:_GLANCE]))
    if suspects.any():
        low, high = np.fmin.reduce(x[:, suspects]), np.fmax.reduce(x[:, suspects])
        suspects[suspects] = (low == high) & np.isfinite(low)
    return suspects


class Columns(NamedTuple):
    """Which columns of a block go into the fit, and the way back to all of them."""

    varies: np.ndarray
    constants: np.ndarray
    names: checks.Names

    @classmethod
    def of(cls, x: np.ndarray, names: Any, argument: str) -> "Columns":
        constant = _constant(x)
        if constant.all():
            raise ValueError(f"Every column of `{argument}` is constant, so it has no correlations.")
        if names is None and constant.any():
            names = np.arange(x.shape[1])  # So that messages count columns as the caller does.
        kept = None if names is None else tuple(str(name) for name in np.asarray(names)[~constant])
        return cls(~constant, np.fmax.reduce(x[:, constant]), kept)

    def pick(self, x: np.ndarray) -> Table:
        return Table(x[:, self.varies] if len(self.constants) else x, self.names)

    def spread(self, values: np.ndarray, fill: Any = 0) -> np.ndarray:
        """A row for every column, from one for each that varies."""
        if not len(self.constants):
            return values.copy()
        result = np.empty((len(self.varies), *values.shape[1:]), values.dtype)
        result[self.varies], result[~self.varies] = values, fill
        return result


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "raise"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _new_rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = intact(X, "X")
        rows = validate_data(self, X, reset=False, **FLOATS | {"ensure_all_finite": self.missing == "raise"})
        checks.warn(frame_problems(rows, column_names(X), "X"))
        return rows
