"""What the plots share: the checks of their arguments, their colours, and how users' names are set."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes

from .._arrays.arrays import to_numpy
from .._canonical.result import CanonicalFit
from .._fits.fit import FactorFit
from .._fits.group_fit import GroupFit
from .._inference.parallel import ParallelAnalysis
from .._input import checks
from .._model.model import FactorModel
from .._report.summary import Summarized, figure, is_single

Result = TypeVar("Result", bound=Summarized)

_SOURCES = {
    FactorModel: "`efa` or `cfa`, or a FactorModel",
    FactorFit: "`efa` or `cfa`",
    GroupFit: "`cfa` with groups",
    CanonicalFit: "`cca`",
    ParallelAnalysis: "`parallel_analysis`",
}
BLUE, RED, GREY = "#0072b2", "#d55e00", "#8c8c8c"  # Okabe and Ito's, which colour-blind readers can tell apart.
SMALLEST_FONT, FONT = 6.0, 9.0
LETTER, LINE = 0.62, 1.15  # The width of a character and the height of a line, in font sizes.
MOST_LABELS = 300
_NOT_FOR_TEXT = ("Last Resort", ".", "cm")  # Boxes for every character, the system's own, and TeX's encodings.


def single(result: Any, kind: type[Result], plot: str) -> Result:
    """One concrete result of the right kind, with NumPy leaves."""
    if not isinstance(result, kind):
        advice = " Pass `fit.group(label)`." * (kind is FactorModel and isinstance(result, GroupFit))
        raise TypeError(f"`{plot}` needs the result of {_SOURCES[kind]}, not {type(result).__name__}.{advice}")
    if not is_single(result):
        raise ValueError(
            f"`{plot}` draws one concrete result. "
            "Take a member of a batch with `jax.tree.map(lambda a: a[0], result)`, outside jit."
        )
    return jax.tree.map(to_numpy, result)


def position(argument: str, value: Any, size: int) -> int:
    if checks.count(argument, value, 0) >= size:
        raise ValueError(f"`{argument}` counts from 0, and must be below {size} for this fit, not {value}.")
    return int(value)


def axes_for(ax: Axes | None, width: float, height: float) -> Axes:
    if ax is None:
        return plt.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be one matplotlib Axes, not {type(ax).__name__}.")
    return ax


def size_in_points(ax: Axes) -> np.ndarray:
    return np.asarray(ax.bbox.size) * 72 / ax.figure.dpi


def largest(values: np.ndarray, at_least: float) -> float:
    return float(np.nanmax(np.abs(values), initial=at_least))


def number(value: float) -> str:
    """To two decimals, with a true minus sign."""
    return figure(value, 2).replace("-", "−")


def _lacking(characters: set[str], font_file: str) -> set[str]:
    font = font_manager.get_font(font_file)
    return {character for character in characters if not font.get_char_index(ord(character))}


def literal(names: Iterable[str]) -> dict[str, Any]:
    """The style of text that shows ``names`` as they are.

    Dollar signs make no formula. Characters that the usual font lacks, such as CJK, come from installed ones.
    """
    families = list(plt.rcParams["font.family"])
    missing = {character for name in names for character in name if character.isprintable()}
    for family in families:
        missing = _lacking(missing, font_manager.findfont(font_manager.FontProperties(family=[family])))
    # The list is in no fixed order, and a bold face may lack what the regular one has. The last of a name is kept.
    manager = font_manager.fontManager
    faces = sorted(manager.ttflist, key=lambda font: -manager.score_weight("normal", font.weight))
    upright = {font.name: font.fname for font in faces if font.style == "normal"}
    for family in sorted(upright) if missing else ():
        if not family.startswith(_NOT_FOR_TEXT) and (rest := _lacking(missing, upright[family])) != missing:
            families.append(family)
            if not (missing := rest):
                break
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def spread(places: np.ndarray, gap: float) -> np.ndarray:
    """The nearest places, in least squares, that keep their order and are at least ``gap`` apart."""
    from scipy.optimize import isotonic_regression

    order, steps, moved = np.argsort(places, kind="stable"), gap * np.arange(len(places)), np.empty(len(places))
    if len(places):
        moved[order] = isotonic_regression(places[order] - steps).x + steps
    return moved
