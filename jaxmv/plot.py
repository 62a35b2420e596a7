"""Plots of results, on matplotlib. Each function draws on ``ax``, or on a new figure, and returns the ``Axes``."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from ._arrays.arrays import to_numpy
from ._arrays.optional import require
from ._canonical.result import CanonicalFit, both_blocks, pair_labels
from ._fits.fit import FactorFit
from ._fits.table import by_strongest_factor
from ._inference.parallel import ParallelAnalysis
from ._input import checks
from ._model.algebra import implied_deviations
from ._model.model import FactorModel, factor_labels_of
from ._report.summary import Summarized, figure, is_single, row_labels, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

plt = require("matplotlib.pyplot", "plot")
patheffects = require("matplotlib.patheffects", "plot")

__all__ = ["biplot", "canonical_loadings", "loadings", "residuals", "scree", "variates"]

Result = TypeVar("Result", bound=Summarized)

_SOURCES = {
    FactorModel: "`efa` or `cfa`, or a FactorModel",
    FactorFit: "`efa` or `cfa`",
    CanonicalFit: "`cca`",
    ParallelAnalysis: "`parallel_analysis`",
}
_BLUE, _RED, _GREY = "#0072b2", "#d55e00", "#8c8c8c"  # Okabe and Ito's, which colour-blind readers can tell apart.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # A name with dollar signs is not a formula.
_SMALLEST_FONT, _FONT = 6.0, 9.0
_LETTER, _LINE = 0.62, 1.15  # The width of a character and the height of a line, in font sizes.
_MOST_ARROWS, _MOST_LABELS = 40, 300
_TURNS = np.radians([0, 35, -35, 70, -70, 105, -105, 140, -140])  # From straight outward: the places a label may take.
_EIGENVALUES = 30
_PAIRS = 5


def _single(result: Any, kind: type[Result], plot: str) -> Result:
    """One concrete result of the right kind, with NumPy leaves."""
    if not isinstance(result, kind):
        raise TypeError(f"`{plot}` needs the result of {_SOURCES[kind]}, not {type(result).__name__}.")
    if not is_single(result):
        raise ValueError(
            f"`{plot}` draws one concrete result. "
            "Take a member of a batch with `jax.tree.map(lambda a: a[0], result)`, outside jit."
        )
    return jax.tree.map(to_numpy, result)


def _position(argument: str, value: Any, size: int) -> int:
    if checks.count(argument, value, 0) >= size:
        raise ValueError(f"`{argument}` counts from 0, and must be below {size} for this fit, not {value}.")
    return int(value)


def _host_rows(result: Any, argument: str) -> np.ndarray:
    if (values := to_numpy(result)).ndim != 2:
        raise ValueError(f"`{argument}` must be one table of rows, with shape (n, p).")
    return values


def _axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    if ax is None:
        return plt.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, plt.Axes):
        raise TypeError(f"`ax` must be one matplotlib Axes, not {type(ax).__name__}.")
    return ax


def _size_in_points(ax: "Axes") -> np.ndarray:
    return np.asarray(ax.bbox.size) * 72 / ax.figure.dpi


def _name_ticks(axis: Any, names: Sequence[str], room: float, **style: Any) -> None:
    """Label cells that are ``room`` points apart: each one if the text can be read, and otherwise every few."""
    size = float(np.clip(room / _LINE, _SMALLEST_FONT, _FONT))
    chosen = range(0, len(names), 1 if room >= size else math.ceil(2 * size / room))
    axis.set_ticks(chosen, [shortened(names[j]) for j in chosen], fontsize=size, **_LITERAL, **style)


def _heat_map(
    ax: "Axes | None",
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    limit: float,
    label: str,
    *,
    square: bool = False,
) -> "Axes":
    """Cells from −limit to limit, with their numbers where those fit. NaN cells stay blank."""
    margin = max(len(shortened(name)) for name in rows[:_MOST_LABELS]) * _LETTER * _FONT / 72
    height = min(1.6 + 0.2 * len(rows), 12.0 if len(rows) <= 110 else 8.0)  # Inches; 110 names fill the tallest.
    height += (margin + 0.5) * square
    ax = _axes(ax, height + 1 if square else min(2 + 0.6 * len(columns), 11) + margin, height)
    image = ax.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    slender = max(20, _size_in_points(ax)[1] / 12)
    bar = ax.figure.colorbar(image, ax=ax, label=label, aspect=slender, ticks=plt.MaxNLocator(4, steps=[1, 2, 5, 10]))
    bar.outline.set_visible(False)
    width, height = _size_in_points(ax) / values.shape[::-1]
    crowded = max(len(shortened(name)) for name in columns[:_MOST_LABELS]) * _LETTER * _FONT > width
    _name_ticks(ax.xaxis, columns, width, rotation=90 if crowded else 0)
    _name_ticks(ax.yaxis, rows, height)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    if (size := min(_FONT - 1, height / _LINE, width / (5 * _LETTER))) >= _SMALLEST_FONT:
        for i, j in np.argwhere(np.isfinite(values)):
            colour = "white" if abs(values[i, j]) > 0.62 * limit else "black"
            text = figure(values[i, j], 2).replace("-", "−")
            ax.text(j, i, text, ha="center", va="center_baseline", fontsize=size, color=colour, in_layout=False)
    return ax


def _largest(values: np.ndarray, at_least: float) -> float:
    return float(np.nanmax(np.abs(values), initial=at_least))


def _cloud(ax: "Axes", points: np.ndarray, colour: str) -> None:
    """Points that get smaller and fainter as they get more, and a bitmap in vector files if they are many."""
    size, alpha = np.clip(400 / len(points) ** 0.55, 1, 24), np.clip(8 / len(points) ** 0.5, 0.04, 0.8)
    ax.scatter(
        points[:, 0], points[:, 1], s=size, alpha=alpha, color=colour, linewidths=0, rasterized=len(points) > 5000
    )


def _name_points(ax: "Axes", points: np.ndarray, names: Sequence[str], limit: float, arrows: bool) -> None:
    """Label points from the outside in, each in the clearest place beside it that no other label has taken."""
    scale, size = min(_size_in_points(ax)) / (2 * limit), _FONT if arrows else _FONT - 2
    marks = scale * (np.linspace(0, 1, 30)[:, None, None] * points if arrows else points).reshape(-1, 2)
    taken = np.zeros((0, 4))  # The centre and the half-sides of each label, in points.
    lengths, halo = np.hypot(*points.T), [patheffects.withStroke(linewidth=2, foreground=ax.get_facecolor())]
    for i in np.argsort(-lengths)[: min(_MOST_LABELS, np.isfinite(lengths).sum())]:
        name, angles = shortened(names[i]), np.arctan2(points[i, 1], points[i, 0]) + _TURNS
        half = np.array([len(name) * _LETTER, _LINE]) * size / 2 + 1
        directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        offsets = directions / np.abs(directions).max(axis=1, keepdims=True) * (half + 1.5)
        centres = (points[i] * scale + offsets)[:, None]
        covered = (np.abs(marks - centres) < half).all(axis=2).sum(axis=1)
        free = ~(np.abs(taken[:, :2] - centres) < taken[:, 2:] + half).all(axis=2).any(axis=1)
        free &= arrows | (covered == 0)  # Over other dots, a label could belong to any of them.
        if free.any():
            outside = (np.abs(centres[:, 0]) + half > limit * scale).any(axis=1)
            best = np.lexsort((covered, outside, ~free))[0]
            taken = np.vstack([taken, [*centres[best, 0], *half]])
            style: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "center", **_LITERAL}
            ax.annotate(name, tuple(points[i]), tuple(offsets[best]), fontsize=size, path_effects=halo, **style)


def scree(result: ParallelAnalysis, *, n_shown: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """The eigenvalues of a ``parallel_analysis`` against their thresholds, with the retained ones filled.

    ``n_shown`` is how many to draw: by default 30, or more if the retained ones need it.
    """
    result = _single(result, ParallelAnalysis, "scree")
    kept = int(result.n_factors)
    shown = max(_EIGENVALUES, kept + 10) if n_shown is None else checks.count("n_shown", n_shown)
    values, thresholds = result.eigenvalues[:shown], result.thresholds[:shown]
    numbers, ax = np.arange(1, len(values) + 1), _axes(ax, 5.6, 3.8)
    ax.plot(numbers, values, "o-", color=_BLUE, markerfacecolor="white", markersize=5, label="Data")
    ax.plot(numbers, thresholds, "--", color=_RED, label="Threshold without factors")
    ax.plot(numbers[:kept], values[:kept], "o", color=_BLUE, markersize=5, label=f"Retained: {kept}")
    ax.set(xlabel="Component", ylabel="Eigenvalue", ylim=(0, None), xlim=(0.4, len(values) + 0.6))
    ax.xaxis.set_major_locator(plt.MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    ax.legend(frameon=False)
    return ax


def loadings(fit: FactorModel, *, sort: bool = False, threshold: float = 0.0, ax: "Axes | None" = None) -> "Axes":
    """A heat map of the standardised loadings.

    Args:
        fit: The result of ``efa`` or ``cfa``, or a ``FactorModel``.
        sort: Group the variables by their strongest factor, strongest first.
        threshold: Leave loadings blank unless they are larger than this. A pattern's fixed zeros are always blank.
    """
    model = _single(fit, FactorModel, "loadings")
    values, names = model.loadings / implied_deviations(model)[:, None], row_labels(model.names, len(model.loadings))
    order = by_strongest_factor(values) if checks.flag("sort", sort) else np.arange(len(values))
    values = np.where(np.abs(values) > checks.number("threshold", threshold, 0, np.inf, closed=True), values, np.nan)
    rows = [names[i] for i in order.tolist()]
    return _heat_map(ax, values[order], rows, factor_labels_of(model), _largest(values, 1), "Standardised loading")


def biplot(fit: FactorModel, x: Any = None, *, factors: Sequence[int] = (0, 1), ax: "Axes | None" = None) -> "Axes":
    """Each variable at its standardised loadings on two factors. Where names would overlap, the outer ones win.

    Args:
        fit: The result of ``efa`` or ``cfa``, or a ``FactorModel``.
        x: Rows whose regression scores to draw behind the loadings, on the top and right scales.
        factors: Which two, counted from 0. Their axes are drawn at right angles even if they correlate.
    """
    model = _single(fit, FactorModel, "biplot")
    if model.n_factors < 2:
        raise ValueError("`biplot` needs two factors, and this fit has one. Use `loadings`.")
    if np.shape(factors) != (2,) or factors[0] == factors[1]:
        raise ValueError(f"`factors` must be two different numbers, such as (0, 1), not {factors!r}.")
    pair = [_position("factors", j, model.n_factors) for j in factors]
    points = model.loadings[:, pair] / implied_deviations(model)[:, None]
    scores = None if x is None else _host_rows(fit.scores(x), "x")[:, pair]
    limit, ax = 1.15 * _largest(points, 1), _axes(ax, 6, 6)
    ax.axhline(0, color=_GREY, linewidth=0.6)
    ax.axvline(0, color=_GREY, linewidth=0.6)
    if scores is not None:
        stretch = 1.05 * _largest(scores, 1) / limit
        _cloud(ax, scores / stretch, _GREY)
        functions = (lambda loading: loading * stretch, lambda score: score / stretch)
        ax.secondary_xaxis("top", functions=functions).set_xlabel("Score")
        ax.secondary_yaxis("right", functions=functions).set_ylabel("Score")
    if arrows := len(points) <= _MOST_ARROWS:
        origin = np.zeros_like(points.T)
        ax.quiver(*origin, *points.T, angles="xy", scale_units="xy", scale=1, width=0.003, headwidth=5, color=_BLUE)
    else:
        _cloud(ax, points, _BLUE)
    ax.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal")
    for axis, j in zip((ax.xaxis, ax.yaxis), pair, strict=True):
        axis.set_label_text(f"Loading on {shortened(factor_labels_of(model)[j])}", **_LITERAL)
        axis.set_major_locator(plt.MaxNLocator(6, steps=[1, 5, 10]))
    _name_points(ax, points, row_labels(model.names, len(points)), limit, arrows)
    return ax


def residuals(fit: FactorFit, *, ax: "Axes | None" = None) -> "Axes":
    """A heat map of the residual correlations below the diagonal.

    The colours span at least ±0.1, the usual mark of a notable residual, so that a good fit looks pale.
    """
    fit = _single(fit, FactorFit, "residuals")
    deviations, names = implied_deviations(fit), row_labels(fit.names, len(fit.loadings))
    if len(names) < 2:
        raise ValueError("`residuals` needs two variables, and this fit has one.")
    values = (fit.residuals / deviations / deviations[:, None])[1:, :-1]
    values = np.where(np.tri(len(values), dtype=bool), values, np.nan)
    return _heat_map(ax, values, names[1:], names[:-1], _largest(values, 0.1), "Residual correlation", square=True)


def variates(
    fit: CanonicalFit, x: Any, y: Any, *, pair: int = 0, confounds: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """One pair of canonical variates, counted from 0, for these rows.

    The title gives their correlation in these rows, so held-out rows show how well the pair generalises.
    """
    pair = _position("pair", pair, _single(fit, CanonicalFit, "variates").n_components)
    if x is None or y is None:
        raise TypeError("`variates` needs the rows of both `x` and `y`.")
    both = np.stack([_host_rows(side, "x")[:, pair] for side in fit.transform(x, y, confounds=confounds)])
    both = both[:, np.isfinite(both).all(axis=0)]
    if both.shape[1] < 2 or not np.ptp(both, axis=1).all():
        raise ValueError("`x` and `y` need at least two rows that differ, to show a correlation.")
    correlation, name, limit = np.corrcoef(both)[0, 1], pair_labels(pair + 1)[pair], 1.08 * _largest(both, 1)
    ax = _axes(ax, 4.6, 4.6)
    _cloud(ax, both.T, _BLUE)
    ax.axline(tuple(both.mean(axis=1)), slope=correlation * both[1].std() / both[0].std(), color=_RED, linewidth=1)
    ax.set(xlabel="Variate of x", ylabel="Variate of y", title=f"{name}: r = {figure(correlation, 2)}")
    ax.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal")
    return ax


def canonical_loadings(fit: CanonicalFit, *, n_shown: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """A heat map of each variable's correlation with its own block's variates: x above the line, and y below.

    ``n_shown`` is how many pairs to draw, by default five.
    """
    fit = _single(fit, CanonicalFit, "canonical_loadings")
    names, _, values = both_blocks(fit, "loadings")
    values, p = values[:, : _PAIRS if n_shown is None else checks.count("n_shown", n_shown)], len(fit.x_mean)
    ax = _heat_map(ax, values, names, pair_labels(values.shape[1]), 1, "Canonical loading")
    ax.axhline(p - 0.5, color="black", linewidth=1.2)
    blocks = ax.secondary_yaxis("right")
    blocks.set_ticks([(p - 1) / 2, (p + len(names) - 1) / 2], ["x", "y"])
    blocks.tick_params(length=0)
    blocks.spines[:].set_visible(False)
    return ax
