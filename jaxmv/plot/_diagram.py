"""``path_diagram``: which parameters are drawn, and as what."""

import textwrap
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from .._fits.fit import FactorFit
from .._fits.group_fit import GroupFit
from .._fits.kept import on_host
from .._fits.parameters import estimated_rows, row_names
from .._fits.tabled import reported_table, row_values
from .._input import checks
from .._model.model import factor_labels_of
from .._report.by_factor import SALIENT
from .._report.summary import row_labels, shortened
from .._structured.layout import layout_of
from ._arrangement import BOX, OVAL, STUB, Arrangement, arrange, bezier
from ._common import BLUE, FONT, LETTER, RED, literal, number, single
from ._sheet import NUMBER_FONT, Arrow, Sheet, along, lengths, measured

_LONGEST_COLUMN = 40  # Variables. More would not fit on a page.
_MOST_VARIABLES = 400  # Their ring is a yard wide.
_LEAST_ARCS = 15  # All the correlations of six factors.
_LEVEL, _UP = np.eye(2)


class _Parameter(NamedTuple):
    """A loading leads from ``tail`` to ``head``. The p variables are numbered first, and then the factors."""

    tail: int
    head: int
    is_loading: bool
    is_fixed: bool
    value: float
    standardized: float
    name: str

    @property
    def is_variance(self) -> bool:
        return self.head == self.tail

    @property
    def size(self) -> float:
        return float(np.clip(np.nan_to_num(abs(self.standardized)), 1e-9, 1))


class _Labelled(NamedTuple):
    """An arrow, with the places that its number may take, best first, and the directions of the text there."""

    arrow: Arrow
    text: str
    places: np.ndarray
    directions: np.ndarray


def _chosen_group(fit: Any, group: Any) -> tuple[FactorFit, int]:
    if not isinstance(fit, GroupFit):
        fit = single(fit, FactorFit, "path_diagram")
        if group is not None:
            raise ValueError("`group` is for a fit with groups, and this one has none.")
        return fit, 0
    if group not in fit.groups:
        raise ValueError(f"`group` must be one of {checks.listing(map(repr, fit.groups))}, not {group!r}.")
    return single(fit, GroupFit, "path_diagram").members, fit.groups.index(group)


def _parameters(fit: FactorFit, group: int, standardized: bool) -> list[_Parameter]:
    """The rows of ``fit.parameters()`` that are loadings or covariances, and are not zero by design."""
    table = reported_table(fit, fit.internals.recipe.estimator)
    layout, names = layout_of(table), row_names(fit)
    raw, scaled = (values.reshape(table.n_groups, -1)[group] for values in row_values(on_host(fit), table))
    is_fixed, (head, tail, _, is_covariance) = ~estimated_rows(fit)[group] & ~table.is_derived, layout.ends
    is_loading, values = layout.is_loading, scaled if standardized else raw
    is_drawn = (is_loading | is_covariance) & ((raw != 0) | layout.is_variance)
    if standardized:  # The variance of a factor that nothing explains is then one, by definition.
        is_drawn &= ~(layout.is_variance & (head >= table.p) & ~np.isin(head, head[is_loading & is_drawn]))
    return [
        _Parameter(tail[j], head[j], is_loading[j], is_fixed[j], values[j], scaled[j], names[j])
        for j in np.flatnonzero(is_drawn)
    ]


def _legible(parameters: list[_Parameter], p: int, m: int, threshold: float) -> tuple[list[_Parameter], list[str]]:
    """Without the weak loadings, and with few enough of the factors' covariances; and what to say of that."""
    kept = [each for each in parameters if not (each.is_loading and abs(each.standardized) < threshold)]
    notes = [f"Loadings under {threshold:g}, when standardised, are left out."] * (len(kept) < len(parameters))
    arcs = [each for each in kept if not each.is_loading and not each.is_variance and each.head >= p]
    if len(arcs) > (limit := max(_LEAST_ARCS, m)):
        weak = set(sorted(arcs, key=lambda each: -each.size)[limit:])
        kept = [each for each in kept if each not in weak]
        notes.append(f"The {limit} strongest of {len(arcs):,} factor correlations are drawn.")
    return kept, notes


def _arranged(parameters: list[_Parameter], p: int, widths: np.ndarray, ring: bool, exploratory: bool) -> Arrangement:
    m = len(widths) - p
    sizes, covary = np.zeros((p + m, m)), np.zeros((m, m), bool)
    for each in parameters:
        if each.is_loading:
            sizes[each.head, each.tail - p] = each.size
        elif each.head >= p and not each.is_variance:
            covary[each.head - p, each.tail - p] = True
    half_width = np.concatenate([np.full(p, max(widths[:p].max() / 2 + 5, 14)), np.maximum(0.56 * widths[p:] + 7, 20)])
    members = sizes[:p] > (SALIENT if exploratory else 0)
    return arrange(sizes, members, covary | covary.T, half_width, ring=ring, sort=exploratory)


def _text(value: float, standardized: bool) -> str:
    """In the data's units, a number that is very small or very large keeps three digits."""
    is_plain = standardized or value == 0 or np.isnan(value) or 0.01 <= abs(value) < 1000
    return number(value) if is_plain else f"{value:.3g}".replace("-", "−")


def _variance(node: int, nodes: Arrangement, p: int, is_residual: bool, half_text: float) -> tuple[np.ndarray, ...]:
    """The points of a residual's short arrow or of a factor's loop; and the places and directions for its number."""
    centre, axis = nodes.centre(node), nodes.axis(node)
    up = np.array([-axis[1], axis[0]])
    if node < p and not nodes.has_two_sides:
        tip = nodes.end(node, 1)
        return np.array([tip + STUB * axis, tip]), np.array([tip + (STUB + half_text + 2) * axis]), np.array([axis])
    top = centre + (BOX if node < p else OVAL) * up
    if is_residual:
        points, clearance = np.array([top + 0.85 * STUB * up, top]), half_text + 4
    else:
        points = bezier(top - 5 * axis, top - 15 * axis + 18 * up, top + 15 * axis + 18 * up, top + 5 * axis)
        clearance = half_text + 10
    sides = np.array([[-1], [1]]) * (1 if node < p else -1)  # A general factor's arrows come steeply from the right.
    return points, top + 7.5 * up + sides * clearance * axis, np.array([axis, axis])


def _on_line(points: np.ndarray, shares: np.ndarray, is_ring: bool) -> tuple[np.ndarray, np.ndarray]:
    """The places at these shares of its length. On a ring, text follows the line."""
    distances = shares * lengths(points)[-1]
    steps = along(points, distances + 1) - along(points, distances - 1)
    directions = steps / np.hypot(*steps.T)[:, None] if is_ring else np.array([_LEVEL] * len(shares))
    return along(points, distances), directions


def _by_nearness(best: float, low: float, high: float) -> np.ndarray:
    shares = np.append(best, np.linspace(low, high, 28))
    return shares[np.argsort(np.abs(shares - best), kind="stable")]


def _drawn(each: _Parameter, nodes: Arrangement, p: int, explained: set[int], text: str) -> _Labelled:
    width, half_text = 0.35 + 1.35 * each.size, len(text) * LETTER * NUMBER_FONT / 2
    colour = to_rgba(RED if each.value < 0 else plt.rcParams["text.color"], 0.85)
    is_residual = each.is_variance and (each.head < p or each.head in explained)
    if each.is_variance:
        points, places, directions = _variance(each.head, nodes, p, is_residual, half_text)
        width = 0.7
    elif each.is_loading:
        points = nodes.path(each.tail, each.head)
        length = lengths(points)[-1]
        is_fanned = each.head < p and (nodes.is_ring or nodes.offset[each.tail] > 0)  # Then they part only at the end.
        best = 1 - (half_text + (16 if nodes.is_ring else 36)) / length if is_fanned else 0.62
        shares = _by_nearness(best, max(0.15, 1 - 260 / length), 0.93)
        places, directions = _on_line(points, shares, nodes.is_ring)
        if nodes.is_cross[each.head, each.tail - p]:  # Where lines cross, the colour says whose a number is.
            colour = to_rgba(BLUE)
        elif nodes.is_central(each.tail) and each.head < p:  # It runs behind the other factors.
            colour = to_rgba(colour, 0.3)
    else:
        is_outside = each.head < p and not nodes.has_two_sides
        side = 1 if is_outside or nodes.offset[each.head] > 0 else -1
        if is_outside:  # From beyond the residuals' own numbers.
            nodes = nodes._replace(half_width=nodes.half_width + STUB + 2 * half_text + 2)
        points = nodes.arc(each.tail, each.head, side, 24 if nodes.is_ring else 16)
        places, directions = _on_line(points, _by_nearness(0.5, 0.15, 0.85), is_ring=False)
    arrow = Arrow(points, colour, width, each.is_fixed, not each.is_loading and not is_residual, each.name)
    return _Labelled(arrow, text, places, directions)


def _extent(nodes: Arrangement, arrows: list[_Labelled]) -> np.ndarray:
    """Points that span the drawing."""
    ends = np.array([nodes.end(node, side) for node in range(len(nodes.row)) for side in (-1, 1)])
    points = [ends + OVAL * _UP, ends - OVAL * _UP]
    for each in arrows:
        half_text = len(each.text) * LETTER * NUMBER_FONT / 2 * each.directions[:1]
        points += [each.arrow.points, each.places[:1] + half_text, each.places[:1] - half_text]
    return np.vstack(points)


def path_diagram(
    fit: FactorFit | GroupFit,
    *,
    group: Any = None,
    standardized: bool = True,
    threshold: float | None = None,
    layout: str = "auto",
    caption: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The path diagram of Σ = Λ Φ Λ' + Θ, with the numbers of ``fit.parameters()``.

    Boxes are variables, and ovals are factors. An arrow is a loading, a two-headed arc is a covariance, a short
    arrow is a residual variance, and a loop is a factor's variance. Lines are thicker as their standardised value is
    larger, and dashed if the parameter is fixed. Cross-loadings are blue, and other negative values orange. Means
    and thresholds are not drawn.

    A general factor stands across the variables from the others. Where over six factors correlate, only as many
    arcs are drawn as there are factors, and at least 15. Each line and number has its parameter, such as
    "visual =~ x1", as its ``gid``.

    Args:
        fit: The result of ``efa`` or ``cfa``.
        group: The label of the group to draw, for a fit with groups.
        standardized: Whether to show the standardised estimates (lavaan's ``std.all``), or those in the data's units.
        threshold: Leave out loadings whose standardised size is smaller. By default 0.3 for ``efa``, and 0 for ``cfa``.
        layout: "column" or "ring". With "auto", over 40 variables make a ring.
        caption: Whether to say below the diagram what it shows, and what it leaves out.
        ax: The diagram, with its text, is scaled to fit. A new figure has the size that gives names of 9 points.

    Returns:
        The ``Axes``.

    Examples:
        >>> fit = mv.cfa(mv.datasets.holzinger(), "visual =~ x1 + x2 + x3; textual =~ x4 + x5 + x6")
        >>> [text.get_text() for text in mv.plot.path_diagram(fit).texts if text.get_gid() == "visual =~ x1"]
        ['0.78']

    References:
        Wright (1934), The method of path coefficients. Annals of Mathematical Statistics 5.
    """
    fit, place = _chosen_group(fit, group)
    (p, m), exploratory = fit.loadings.shape[-2:], fit.internals.recipe.estimator.rotates
    if p > _MOST_VARIABLES:
        raise ValueError(f"`path_diagram` has room for {_MOST_VARIABLES} variables, not {p:,}. Use `loadings`.")
    layout, caption = checks.choice("layout", layout, ("auto", "column", "ring")), checks.flag("caption", caption)
    threshold = SALIENT * exploratory if threshold is None else checks.number("threshold", threshold, 0, 1, closed=True)
    parameters, notes = _legible(_parameters(fit, place, checks.flag("standardized", standardized)), p, m, threshold)
    notes = [
        *[f"Group {shortened(str(group))}."] * (group is not None),
        "Standardised estimates." if standardized else "Estimates in the data's units.",
        *["Dashed: fixed."] * any(each.is_fixed for each in parameters),
        *notes,
    ]

    names = [shortened(name) for name in (*row_labels(fit.names, p), *factor_labels_of(fit))]
    style = literal([*names, *notes])
    widths = np.array([measured(name, FONT, style) for name in names])
    nodes = _arranged(
        parameters, p, widths, layout == "ring" or (layout == "auto" and p > _LONGEST_COLUMN), exploratory
    )
    explained = {each.head for each in parameters if each.is_loading}
    parameters.sort(key=lambda each: (not each.is_variance, -each.size))  # The first get the best places for numbers.
    arrows = [_drawn(each, nodes, p, explained, _text(each.value, standardized)) for each in parameters]

    extent = _extent(nodes, arrows)
    lines = textwrap.wrap(" ".join(notes), int(np.ptp(extent[:, 0]) / (0.55 * NUMBER_FONT))) * caption
    sheet = Sheet(ax, extent, style, len(lines) + caption)
    for node, name in enumerate(names):
        half_sides = np.array([nodes.half_width[node], BOX if node < p else OVAL])
        sheet.node(name, nodes.centre(node), nodes.axis(node), half_sides, oval=node >= p)
    for each in arrows:
        sheet.arrow(each.arrow)
    unwritten = sum(not sheet.number(each.text, each.arrow, each.places, each.directions) for each in arrows)
    if caption:
        lines += [f"Numbers left out for lack of room: {unwritten:,}."] * bool(unwritten)
        sheet.text("\n".join(lines), sheet.caption_at, NUMBER_FONT, alpha=0.7, va="center", gid="caption")
    return sheet.ax
