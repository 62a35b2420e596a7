"""One-screen summaries. A result describes itself once, and is rendered as text or as HTML."""

import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import is_array, is_traced, to_numpy
from .._backend.checks import Names

_ROWS, _COLUMNS, _LABEL, _WIDTH = 30, 12, 28, 110


class Grid(NamedTuple):
    """A table whose columns are sequences of numbers or of text."""

    rows: Sequence[str]
    columns: Mapping[str, Any]
    corner: str = ""


class Report(NamedTuple):
    title: str
    parts: Sequence[str | Grid] = ()
    problems: Sequence[str] = ()


def row_labels(names: Names, size: int) -> Sequence[str]:
    return names or [str(j) for j in range(size)]


def figure(value: Any, digits: int = 3) -> str:
    """A number to fixed decimals, or in scientific notation where those would be too many."""
    if isinstance(value, str):
        return value
    value = float(value)
    if math.isnan(value):
        return "n/a"
    return f"{value:.{digits}e}" if abs(value) >= 1e7 else f"{round(value, digits) + 0.0:.{digits}f}"


def whole(value: Any) -> str:
    """A count, which weights can make fractional."""
    value = float(value)
    return "n/a" if math.isnan(value) else f"{value:,.1f}".removesuffix(".0")


def p_value(value: Any) -> str:
    return "<.0001" if value < 1e-4 else figure(value, 4)


def chi_square_line(statistic: Any, df: Any, p: Any) -> str:
    shown = p_value(p)
    return f"χ²({whole(df)}) = {figure(statistic, 2)}, p {'< .0001' if shown[0] == '<' else '= ' + shown}"


def _column(values: Any, chosen: Sequence[int]) -> list[str]:
    cells = [values[i] for i in chosen]
    sizes = [abs(float(cell)) for cell in cells if not isinstance(cell, str) and not math.isnan(cell)]
    if 1e-12 < max(sizes, default=1) < 5e-4:
        return [cell if isinstance(cell, str) else f"{cell:.2e}" for cell in cells]
    return [figure(cell) for cell in cells]


def _plain(text: str) -> str:
    """Users' text with control characters spelled out, so that a name cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cells(grid: Grid) -> list[list[str]]:
    """The header and the rows. A long or wide table loses its middle."""
    size, names = len(grid.rows), list(grid.columns)
    chosen = list(range(size)) if size <= _ROWS else [*range(15), *range(size - 5, size)]
    shown = [[grid.corner, *(grid.rows[i] for i in chosen)]]
    for name in names if len(names) <= _COLUMNS else [*names[: _COLUMNS - 4], None, *names[-2:]]:
        shown.append(["…"] * (len(chosen) + 1) if name is None else [name, *_column(grid.columns[name], chosen)])
    rows = [list(row) for row in zip(*shown, strict=True)]
    if size > _ROWS:
        rows.insert(16, [f"… {size - len(chosen):,} more"] + [""] * (len(shown) - 1))
    return rows


def _text_table(grid: Grid) -> str:
    rows = [[_plain(cell) for cell in row] for row in _cells(grid)]
    rows = [[cell if len(cell) <= _LABEL else f"{cell[: _LABEL - 9]}…{cell[-8:]}" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *(cell.rjust(w) for cell, w in zip(row[1:], widths[1:], strict=True))])
        for row in rows
    )
    return "\n" + "\n".join(line.rstrip() for line in lines) + "\n"


def as_text(report: Report) -> str:
    parts = [*(f"! {problem}" for problem in report.problems), report.title, *report.parts]
    lines = [_text_table(p) if isinstance(p, Grid) else textwrap.fill(_plain(p), _WIDTH) for p in parts]
    return "\n".join(lines).replace("\n\n\n", "\n\n").rstrip()


def _html_table(grid: Grid) -> str:
    head, *body = ([html.escape(cell) for cell in row] for row in _cells(grid))
    right, left = ('style="text-align:right;padding:0.1em 0.7em"', 'style="text-align:left;padding:0.1em 0.7em"')

    def line(row: list[str], tag: str) -> str:
        return f"<tr><th {left}>{row[0]}</th>{''.join(f'<{tag} {right}>{cell}</{tag}>' for cell in row[1:])}</tr>"

    rows = "".join(line(row, "td") for row in body)
    return f'<table style="margin:0.6em 0"><thead>{line(head, "th")}</thead><tbody>{rows}</tbody></table>'


def as_html(report: Report) -> str:
    problems = (
        f'<p style="border-left:4px solid #d55e00;padding-left:0.6em">{html.escape(problem)}</p>'
        for problem in report.problems
    )
    parts = (_html_table(p) if isinstance(p, Grid) else f"<p>{html.escape(p)}</p>" for p in report.parts)
    body = f"{''.join(problems)}<p><strong>{html.escape(report.title)}</strong></p>{''.join(parts)}"
    # The classes keep a notebook from typesetting a name between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="font-variant-numeric:tabular-nums">{body}</div>'


class Summarized:
    """A pytree result that prints its ``_report()``, or its shapes when it is traced, batched or a derivative."""

    def _is_single(self) -> bool:
        """Whether the leaves have the shapes of one result."""
        raise NotImplementedError

    def _report(self) -> Report:
        """Called on a single result whose leaves are NumPy arrays."""
        raise NotImplementedError

    def _shapes(self) -> dict[str, Any]:
        return vars(self)

    def _batch_notes(self) -> list[str]:
        converged = getattr(self, "converged", None)
        if not isinstance(converged, np.ndarray) or converged.dtype != bool:
            return []
        return [f"{converged.sum():,} of {converged.size:,} converged."]

    def _describe(self) -> Report:
        name, leaves = type(self).__name__, jax.tree.leaves(self)
        notes = []
        if leaves and not is_traced(leaves) and all(is_array(a) and a.dtype is not jax.dtypes.float0 for a in leaves):
            host = jax.tree.map(to_numpy, self)
            if host._is_single():
                with np.errstate(all="ignore"):
                    return host._report()
            name, notes = f"{name} with batch axes", host._batch_notes()
        elif is_traced(leaves):
            name += ", traced"
        shapes = {key: value for key, value in self._shapes().items() if key[0] != "_" and hasattr(value, "shape")}
        return Report(name, [*notes, Grid(list(shapes), {"shape": [str(tuple(a.shape)) for a in shapes.values()]})])

    def __repr__(self) -> str:
        return as_text(self._describe())

    def _repr_html_(self) -> str:
        return as_html(self._describe())
