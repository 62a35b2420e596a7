"""Checks of options, the wording of column names in messages, and warnings."""

import inspect
import numbers
import operator
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import is_array, is_traced, to_numpy

Names = tuple[str, ...] | None

# Orders of a square matrix, at which a job takes up to 8 GB in float64.
MAX_VARIABLES = 10_000  # Most jobs hold up to ten such matrices.
MAX_ALONE = 20_000  # A model's covariance takes two.
MAX_WHITENED = 5_000  # CCA's losses, its cross-validation and its fit of wide blocks take up to 35.

CONSTANT = "{argument} is constant in {columns}, and a constant has no correlations. Drop it."
NO_VALUES = "{argument} has no values at all in {columns}. Drop what is empty."
LISTWISE_LEAVES_NONE = '`data` has fewer than 2 complete rows, and `missing="listwise"` drops the others. Leave it out.'

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_LISTED = 8


class FitWarning(UserWarning):
    """A result came back with a problem, such as a Heywood case, that its flags and its summary describe.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=mv.FitWarning):
        ...     fit = mv.efa(mv.Moments.from_covariance([[1], [0.8, 1], [0.8, 0.5, 1]], n_obs=100), 1)
        >>> fit.heywood
        array([ True, False, False])
    """


class NoVarianceError(ValueError):
    """Some columns are constant or empty. A function that could ignore them says so as it passes this on."""


def refusal(message: str, argument: str, names: Names, mask: Any) -> ValueError:
    """For the columns in ``mask``; ``message`` has {columns} and {argument}."""
    kind = NoVarianceError if message in (CONSTANT, NO_VALUES) else ValueError
    return kind(message.format(columns=columns(names, mask), argument=f"`{argument}`"))


def warn(problems: Sequence[str]) -> None:
    """One warning for all of a result's problems, attributed to the caller's line."""
    if problems:
        frame, level = inspect.currentframe(), 1
        while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
            frame, level = frame.f_back, level + 1
        warnings.warn(" ".join(problems), FitWarning, stacklevel=level)


def plain(text: str) -> str:
    """Users' text with control characters spelled out, so that a name cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def label(names: Names, column: int) -> str:
    return str(column) if names is None else f'"{plain(names[column])}"'


def listing(items: Iterable[str]) -> str:
    items = list(map(plain, items))
    if len(items) > _LISTED:
        return f"{', '.join(items[:_LISTED])} and {len(items) - _LISTED:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def columns(names: Names, mask: Any) -> str:
    """'column "a"' or 'columns "a" and "b"', for the true entries of ``mask``."""
    chosen = np.flatnonzero(mask).tolist()
    return f"column{'s' * (len(chosen) > 1)} {listing(label(names, j) for j in chosen)}"


def choice(argument: str, value: Any, options: Iterable[str]) -> str:
    """One of ``options``, in any letter case."""
    options = list(options)
    key = value.lower().replace("-", "_").replace(" ", "_") if isinstance(value, str) else None
    if key not in options:
        raise ValueError(f"`{argument}` must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return key


def flag(argument: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{argument}` must be True or False, not {value!r}.")
    return bool(value)


def count(argument: str, value: Any, least: int = 1) -> int:
    """A whole number that fixes a shape."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"`{argument}` sets the shape of the result, so it must be static under jit.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"`{argument}` must be a whole number, not {value!r}.")
    if operator.index(value) < least:
        raise ValueError(f"`{argument}` must be at least {least}, not {value}.")
    return operator.index(value)


def number(argument: str, value: Any, low: float, high: float, *, closed: bool = False) -> Any:
    """A scalar between two limits. An array stays one, to keep its gradient; a traced one cannot be checked."""
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or (is_array(value) and value.ndim == 0)):
        raise TypeError(f"`{argument}` must be a number, not {value!r}.")
    if not is_traced(value):
        seen = float(to_numpy(value))
        if not (low <= seen <= high if closed else low < seen < high):
            limits = (
                f"from {low:g} to {high:g}" if closed else f"above {low:g}" + f" and below {high:g}" * (high < np.inf)
            )
            raise ValueError(f"`{argument}` must be {limits}, not {seen:g}.")
    return float(value) if isinstance(value, numbers.Real) else value


def square_limit(p: int, instead: str, most: int = MAX_VARIABLES) -> None:
    if p > most:
        raise ValueError(f"This needs a {p:,}×{p:,} matrix, and the limit is {most:,}×{most:,}. {instead}")


def generator(seed: Any) -> np.random.Generator:
    """NumPy's generator from an integer or a JAX key, so that draws are the same on every backend."""
    if is_traced(seed):
        raise TypeError("`seed` must be concrete here: an integer, or a JAX key made outside jit.")
    if is_key(seed):
        return np.random.default_rng(np.asarray(jax.random.key_data(seed)))
    return np.random.default_rng(count("seed", seed, 0))


def is_key(seed: Any) -> bool:
    return isinstance(seed, jax.Array) and (seed.ndim == 1 or jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key))


def batch_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The leading axes that several arguments share."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        described = listing(f"`{name}` {tuple(shape)}" for name, shape in shapes.items() if shape)
        raise ValueError(f"The batch axes of {described} do not match.") from None
