"""Codes for "no answer", such as 9 or −99, that were left among the answers to rating scales."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from .checks import Names, columns, listing

_TOP = 10  # The usual rating scales lie within −10 and 10.
_FAR = 50  # So far from a scale, a code needs no other evidence.
_HIGHEST_START = 3  # A scale starts by 1, and an item may leave two points unused. Ages and years start later.
_CUSTOMARY = re.compile(r"-\d+|[789]|9+[5-9]|([5-9])\1+")  # Survey archives' codes: −1, 8, 97, 77, 999 and the like.
_GLANCE = 32  # Rows that show most columns to be no ratings, which spares a pass over the rest.
_LEAST_NEGATIVE = 0.05  # Of the answers to a scale such as −3 to 3. Codes for no answer are usually rarer.

# A count tapers off, and may hold a lone 9. A scale ends in a point that is well used, in several items.
_PEERS = 3
_WELL_USED = 5


class _Item(NamedTuple):
    """A column that holds the points of a rating scale, and perhaps some codes apart from them."""

    column: int
    low: int
    high: int
    at_high: int  # How many rows chose the highest point.
    codes: dict[int, int]  # How many rows hold each.


def _any_gap(values: np.ndarray) -> bool:
    """Whether any column skips a whole number, with all that lies off the scales as one far point on each side."""
    far = _TOP + 2
    points = np.where(np.abs(values) > _TOP, np.copysign(far, values), values) + far + 1
    points[points > np.floor(points)] = np.nan  # An imputed value closes no gap.
    used = np.bitwise_or.reduce(1 << np.fmax(points, 0).astype(np.int32)) >> 1  # A bit for each; NaN's is shifted out.
    return bool(((used + (used & -used)) & used).any())


def _as_item(column: int, cells: np.ndarray) -> _Item | None:
    """A minority of fractions may be imputed: one mean, which codes can pull anywhere, or values on the scale."""
    cells = cells[np.isfinite(cells)]
    whole = cells == np.floor(cells)
    (found, counts), imputed = np.unique(cells[whole], return_counts=True), np.unique(cells[~whole])
    if len(found) > 3 * _TOP or 2 * whole.sum() <= len(cells):
        return None
    values = [int(value) for value in found]
    runs = [run.tolist() for run in np.split(np.array(values, object), np.flatnonzero(np.diff(found) > 1) + 1)]
    codes = []
    for end, apart in ((0, lambda code: code < 0), (-1, lambda code: code > 0)):
        while len(runs) > 1 and all(apart(code) and _CUSTOMARY.fullmatch(str(code)) for code in runs[end]):
            codes += runs.pop(end)
    points = [point for run in runs for point in run]
    if len(points) <= len(runs) or len(runs) > 2 or not -_TOP <= points[0] <= _HIGHEST_START or points[-1] > _TOP:
        return None
    if len(imputed) > 1 and not points[0] - 1 < imputed[0] < imputed[-1] < points[-1] + 1:
        return None
    times = dict(zip(values, counts.tolist(), strict=True))
    return _Item(column, points[0], points[-1], times[points[-1]], {code: times[code] for code in codes})


def _without_mirrored_points(items: list[_Item], n_rows: int) -> list[_Item]:
    """A forced choice, such as −3 to −1 and 1 to 3, skips zero. Its negative half is no set of codes."""
    for top in sorted({item.high for item in items if item.low == 1}, reverse=True):
        within, mirror = [item for item in items if item.low >= 1 and item.high <= top], range(-top, 0)
        answers = [sum(item.codes.get(point, 0) for item in within) for point in mirror]
        if all(answers) and sum(answers) >= _LEAST_NEGATIVE * n_rows * len(within):
            return [
                item._replace(codes={code: n for code, n in item.codes.items() if code not in mirror})
                if item in within
                else item
                for item in items
            ]
    return items


def _stray_codes(values: np.ndarray) -> dict[int, list[int]]:
    """For each column that has some, the codes that stand apart from the scales of the table."""
    head = values[:_GLANCE]
    whole = np.flatnonzero(2 * (head > np.floor(head)).sum(axis=0) < len(head))
    if len(whole) < 2 or not _any_gap(values if len(whole) == values.shape[1] else values[:, whole]):
        return {}
    items = [item for j in whole.tolist() if (item := _as_item(j, values[:, j]))]
    if len(items) < 2:
        return {}
    items = _without_mirrored_points(items, len(values))
    lowest = min(item.low for item in items)
    tops = Counter(item.high for item in items if item.at_high >= _WELL_USED)
    ceilings = [high for high, count in tops.items() if count >= min(_PEERS, values.shape[1])]
    tapering = [item.high for item in items if item.at_high < _WELL_USED]
    ceilings = [high for high in ceilings if tops[high] > sum(top > high for top in tapering)]

    def stands_apart(code: int, item: _Item) -> bool:
        if abs(code) > _FAR:
            return True
        if code < 0:  # Differences of counts taper off below zero too.
            return code < lowest - 1 and (lowest >= 0 or bool(ceilings))
        could_be_a_tail = item.low <= 0 and item.at_high < 2 * _WELL_USED and item.codes[code] < _WELL_USED
        return not could_be_a_tail and any(item.high <= high < code - 1 for high in ceilings)

    found = {item.column: [code for code in item.codes if stands_apart(code, item)] for item in items}
    return {column: codes for column, codes in found.items() if codes}


def no_answer_problems(values: np.ndarray, names: Names, argument: str) -> list[str]:
    """What to warn of, if rows (n, p) of rating scales hold codes that stand apart from the scales."""
    stray = _stray_codes(values)
    if not stray:
        return []
    codes = sorted({code for own in stray.values() for code in own})
    where = columns(names, [j in stray for j in range(values.shape[1])])
    return [
        f"`{argument}` has {listing(map(str, codes))} in {where}, apart from the rest of the rating scale, and such "
        f'a value counts as an answer. If it means "no answer", set it to NaN: `na_values={codes}` in `read_csv`.'
    ]
