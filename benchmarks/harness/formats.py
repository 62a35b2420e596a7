"""Numbers and tables, as Markdown."""

import math
from collections.abc import Iterable, Sequence

NONE = "–"


def _figure(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def seconds(value: float) -> str:
    return f"{_figure(value)} s" if value >= 1 else f"{_figure(1e3 * value)} ms"


def megabytes(value: float) -> str:
    if math.isnan(value):
        return NONE
    return "<1 MB" if value < 1e6 else f"{value / 1e6:,.0f} MB"


def times(ratio: float) -> str:
    return f"{_figure(ratio)}x"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(table_row, (header, ["---"] * len(header), *rows)))


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in dict.fromkeys(lines))
