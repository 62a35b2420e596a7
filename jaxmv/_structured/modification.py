"""Modification indices: the score test of each parameter that a model fixes, or holds equal to another."""

from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._arrays.arrays import Array, constant, epsilon, namespace, take, to_numpy
from .._arrays.control import slices
from .._arrays.records import record, static
from .._input.checks import Names
from .._input.frames import make_frame
from .._model.parameter_table import COVARIANCE, LOADING, SCALE, ParameterTable, Row
from .._report.progress import progress
from .._report.summary import Grid, Report, Summarized, row_labels
from .layout import Directions, Ends, Layout, directions_of, ends_of, layout_of
from .pooled import inverse_by_group
from .syntax import named_rows

_REDUNDANT = 1e-6  # The share of its information that a parameter must keep, after the free ones, to be identified.
_MOST_WORK = 10**13  # Multiplications, which take about ten minutes on one core.


class Curvature(Protocol):
    """Derivatives of a fit function, for one observation of each group (..., groups, ...)."""

    def gradient(self, which: Directions) -> Array: ...
    def information(self, rows: Directions, columns: Directions, *, groups: slice = ...) -> Array: ...
    def own_information(self, which: Directions) -> Array: ...


class Candidates(NamedTuple):
    rows: tuple[Row, ...]
    ends: Ends
    directions: Directions
    chosen: np.ndarray  # The places, in (groups, rows) flattened, at which there is something to free.


@lru_cache(maxsize=16)
def candidates_of(table: ParameterTable) -> Candidates:
    """Loadings, factor covariances and residual covariances that are left out, and then the table's constraints."""
    (p, m), layout, present = table.shape, layout_of(table), set(table.rows)
    absent = [Row(p + k, LOADING, j) for j in range(p) for k in range(m)]
    absent += [Row(j, COVARIANCE, k) for j in range(p, p + m) for k in range(j + 1, p + m)]
    numbers = layout.numbers[:, :-2]
    uses = np.bincount(numbers.ravel(), minlength=table.n_free + 1)
    is_first = np.zeros(numbers.shape, bool)
    is_first[layout.first_group, layout.first_row] = True
    # Of two that are equal, freeing either is the same test.
    held = np.where(table.is_free, uses[numbers] > 1 + is_first, ~layout.is_variance | (not layout.is_scale_free))
    held &= ~table.has_op(SCALE)
    own = dict(zip(table.rows, held.T, strict=True))
    absent += [Row(j, COVARIANCE, k) for j in range(p) for k in range(j + 1, p)]
    rows = [row for row in dict.fromkeys([*absent, *table.rows]) if row not in present or own[row].any()]
    mask = np.array([own.get(row, [True] * table.n_groups) for row in rows], bool).reshape(-1, table.n_groups)
    return Candidates(tuple(rows), ends_of(table, rows), directions_of(table, rows), np.flatnonzero(mask.T))


def score_tests(layout: Layout, curvature: Curvature, n_obs: Array) -> tuple[Array, Array]:
    """Each candidate's index and expected change, in the data's units; NaN if it would not be identified."""
    table, free = layout.table, layout.directions
    if (work := table.n_groups * (len(free.a) * sum(table.shape)) ** 2 // 2) > _MOST_WORK:
        raise ValueError(
            f"The modification indices of this model would take {work:.1e} multiplications, and the limit is "
            f"{_MOST_WORK:.0e}. Fit fewer of the scales, or of the groups."
        )
    xp, sizes, (*_, every, chosen) = namespace(n_obs), n_obs[..., None], candidates_of(table)
    between = inverse_by_group(layout, sizes[..., None] * curvature.information(free, free), 16 * epsilon(sizes))

    def flat(a: Array) -> Array:
        return xp.reshape(a, (*a.shape[:-2], -1))

    gradient, own = flat(sizes * curvature.gradient(every)), flat(sizes * curvature.own_information(every))
    taken = [own[..., :0]]
    # A piece is some whole groups or a part of one, so the pieces are in the order of ``flat``.
    pieces = product(slices(table.n_groups, len(free.a) * len(every.a)), slices(len(every.a), len(free.a)))
    for groups, where in progress(list(pieces), "Modification indices"):
        cross = sizes[..., groups, :, None] * curvature.information(free, every.some(where), groups=groups)
        taken.append(flat(xp.sum(between[..., groups, :, :] @ cross * cross, axis=-2)))
    index, change = tests_of_scores(gradient, own, xp.concat(taken, axis=-1))
    return take(index, chosen, -1), take(change, chosen, -1)


def tests_of_scores(gradient: Array, own: Array, taken: Array) -> tuple[Array, Array]:
    """The index and the change, from two derivatives. The free parameters have ``taken`` some of the second."""
    xp, left = namespace(own), own - taken
    usable = left > max(_REDUNDANT, 1e3 * epsilon(own)) * own
    change = -gradient / xp.where(usable, left, 1.0)  # NaN comes last, or it would spoil the others' derivatives.
    return xp.where(usable, -gradient * change / 2, xp.nan), xp.where(usable, change, xp.nan)


def on_scale(table: ParameterTable, change: Array, units: Array) -> Array:
    """Changes in the data's units, for variables and factors divided by ``units`` (..., groups, p + m)."""
    xp, (_, ends, _, chosen) = namespace(change), candidates_of(table)
    units = xp.concat([units, xp.ones_like(units[..., :1])], axis=-1)
    tails = take(units, ends.tail, -1)
    factors = xp.where(constant(ends.is_path, units), tails, 1 / tails) / take(units, ends.head, -1)
    return change * take(xp.reshape(factors, (*factors.shape[:-2], -1)), chosen, -1)


@record
class ModificationIndices(Summarized):
    """One entry for each of ``parameters``; NaN for one that would leave the model unidentified.

    A parameter that is held equal to others is listed too. Its index is that of letting it alone differ.

    Attributes:
        index: The expected fall in χ² if that parameter alone were freed.
        expected_change: How far its estimate would move, on the scale of the fit's loadings.
    """

    index: Array
    expected_change: Array
    _table: ParameterTable = static()
    names: Names = static(default=None)
    factor_names: tuple[str, ...] = static(default=())
    _labels: tuple[Any, ...] = static(default=())
    _library: str | None = static(default=None)

    @property
    def parameters(self) -> list[tuple[str, str, str]]:
        """In lavaan's notation: (factor, "=~", variable), (a, "~~", b) for a covariance, or (a, "~1", "")."""
        return self._named(slice(None))

    @property
    def groups(self) -> list[Any]:
        """The group of each of ``parameters``, if the fit has groups."""
        rows, *_, chosen = candidates_of(self._table)
        return [self._labels[group] for group in chosen // len(rows)] if self._labels else []

    def _named(self, which: Any) -> list[tuple[str, str, str]]:
        rows, *_, chosen = candidates_of(self._table)
        labels = [*row_labels(self.names, self._table.p), *self.factor_names]
        return named_rows([rows[place % len(rows)] for place in chosen[which]], labels)

    def _sorted(self, most: int | None = None) -> dict[str, Any]:
        index, change = to_numpy(self.index), to_numpy(self.expected_change)
        if index.ndim != 1:
            raise ValueError("A table shows one fit. Take a member of the batch first.")
        order = np.argsort(-index, kind="stable")[: np.isfinite(index).sum()][:most]
        named, groups = self._named(order), self.groups
        columns: dict[str, Any] = {name: [row[j] for row in named] for j, name in enumerate(("lhs", "op", "rhs"))}
        if groups:
            columns["group"] = [groups[place] for place in order]
        return columns | {"index": index[order], "expected_change": change[order]}

    def table(self) -> Any:
        """A data frame, with the largest index first."""
        return make_frame(self._sorted(), self._library)

    def _is_single(self) -> bool:
        return self.index.ndim == 1

    def _report(self) -> Report:
        found = self._sorted(10)
        rows = [" ".join(parts).strip() for parts in zip(found["lhs"], found["op"], found["rhs"], strict=True)]
        if not rows:
            why = "they need a likelihood, and a parameter that could be freed"
            return Report("Modification indices", [f"None: {why}. A large fit with empty cells needs its rows."])
        columns = {"group": list(map(str, found["group"]))} if self._labels else {}
        columns |= {"index": found["index"], "expected change": found["expected_change"]}
        return Report("Largest modification indices", [Grid(rows, columns)])
