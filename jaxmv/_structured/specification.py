"""From what a user states of a model to its whole table. The defaults are those of lavaan's ``cfa``.

With groups, the first has factors of mean zero and, unless there are markers, unit variance. Each equality frees in
the others what it identifies. For ordinal variables that follows Wu and Estabrook (2016).
"""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from itertools import combinations
from typing import NamedTuple

from .._input.checks import Names, label, plain
from .._model.parameter_table import COVARIANCE, FIXED, INTERCEPT, LOADING, SCALE, THRESHOLD, ParameterTable, Row
from .syntax import Modifier

EQUAL = ("thresholds", "loadings", "intercepts", "residuals")


class Stated(NamedTuple):
    row: Row
    modifiers: tuple[Modifier, ...] = ()
    where: str = ""


class Reference(NamedTuple):
    """A label that names a parameter, as in ``equal("f=~x2")*x3``."""

    label: str
    row: Row
    group: int
    where: str


class Specification(NamedTuple):
    p: int
    m: int
    stated: tuple[Stated, ...]
    is_text: bool = False
    marker: bool = False
    oblique: bool = True
    categories: tuple[int, ...] = ()  # Of each variable; zero for a continuous one.
    n_groups: int = 1
    equal: frozenset[str] = frozenset()
    unequal: frozenset[Row] = frozenset()
    references: tuple[Reference, ...] = ()

    def is_ordinal(self, node: int) -> bool:
        return node < len(self.categories) and self.categories[node] > 0

    def kind_of(self, row: Row) -> str | None:
        """Its name in ``EQUAL``, if it has one."""
        if row.op in (LOADING, THRESHOLD):
            return "loadings" if row.op == LOADING else "thresholds"
        if row.lhs < self.p and row.op == INTERCEPT:
            return "intercepts"
        return "residuals" if row.lhs < self.p and row.is_variance and not self.is_ordinal(row.lhs) else None

    def is_equal(self, row: Row) -> bool:
        return self.kind_of(row) in self.equal and row not in self.unequal


class _Cell(NamedTuple):
    """One row in one group."""

    value: float | None  # None if it is free.
    label: Hashable = None


def _all_rows(spec: Specification) -> list[Row]:
    nodes, stated = range(spec.p + spec.m), [item.row for item in spec.stated]
    indicators = {row.rhs for row in stated if row.op == LOADING}
    exogenous = [node for node in nodes[spec.p :] if node not in indicators]
    rows = stated + [Row(j, THRESHOLD, k) for j, size in enumerate(spec.categories) for k in range(size - 1)]
    rows += [Row(node, COVARIANCE, node) for node in nodes]
    rows += [Row(first, COVARIANCE, second) for first, second in combinations(exogenous, 2)]
    rows += [Row(node, SCALE, node) for node in nodes if spec.is_ordinal(node)]
    if spec.n_groups > 1 or any(spec.categories) or any(row.op == INTERCEPT for row in stated):
        rows += [Row(node, INTERCEPT, node) for node in nodes]
    return list(dict.fromkeys(rows))


def needs_markers(spec: Specification, n_groups: int) -> bool:
    """Whether the text constrains a factor in units that it leaves open, so that unit variances would change the model.

    That is a fixed loading, a variance of zero, or a label that ties either across factors or groups.
    """
    settings = [(row, each) for row, modifiers, _ in spec.stated for modifier in modifiers for each in modifier]
    settings += [(reference.row, reference.label) for reference in spec.references]
    has_units = {row.lhs for row, each in settings if row.is_variance and isinstance(each, float) and each}
    tied: dict[str, set[int]] = {}
    for row, each in settings:
        if isinstance(each, str) and (row.op == LOADING or row.is_variance):
            tied.setdefault(each, set()).update(node for node in (row.lhs, row.rhs) if node >= spec.p)
    constrained = {node for nodes in tied.values() if len(nodes) * n_groups > 1 for node in nodes}
    for row, each in settings:
        if isinstance(each, float) and (row.op == LOADING if each else row.is_variance):
            constrained.add(row.lhs)
    return any(node >= spec.p for node in constrained - has_units)


def with_categories(spec: Specification, categories: tuple[int, ...], names: Names) -> Specification:
    """For columns of so many ``categories``, which must have the thresholds that it speaks of."""
    spoken_of = [(each.row, each.where) for each in spec.stated] + [(each.row, each.where) for each in spec.references]
    for row, where in (*spoken_of, *((row, "In `free`") for row in spec.unequal)):
        if row.op == THRESHOLD and row.rhs >= (size := categories[row.lhs]) - 1:
            column = label(names, row.lhs)
            raise ValueError(f"{where}: column {column} has {size} categories, and so no threshold t{row.rhs + 1}.")
    return spec._replace(categories=categories)


def _free_scales(spec: Specification, loadings: list[Row], anchors: set[int], thresholds: Counter[int]) -> set[int]:
    """The ordinal variables whose units the later groups can differ in, given what is held equal.

    Two equal ``thresholds`` compare a variable's units. With fewer, equal ``loadings`` carry the units over from the
    other indicators. Where none of those has any to give, the first keeps a scale of one, and the rest follow it.
    """
    free = {node for node, count in thresholds.items() if count > 1}
    linked: list[set[int]] = []
    for row in loadings if "thresholds" in spec.equal else ():
        joined = [nodes for nodes in linked if nodes & {row.lhs, row.rhs}]
        linked = [nodes for nodes in linked if nodes not in joined] + [{row.lhs, row.rhs}.union(*joined)]
    for nodes in linked:
        items = sorted(node for node in nodes if node < spec.p)
        has_units = any(node in free or not spec.is_ordinal(node) for node in items)
        has_units |= sum(node in anchors and thresholds[node] > 0 for node in items) > 1
        free.update(items if has_units else items[1:])
    return free


def _defaults(spec: Specification, rows: list[Row]) -> Callable[[Row, bool], float | None]:
    """A function of a row and whether its group is a later one, for the value that it has without a modifier."""
    stated, loadings = {item.row for item in spec.stated}, [row for row in rows if row.op == LOADING]
    markers = set({row.lhs: row for row in reversed(loadings)}.values()) if spec.marker else set()
    sizes, uses = Counter(row.lhs for row in loadings), Counter(row.rhs for row in loadings)
    alone = {row.rhs for row in loadings if sizes[row.lhs] == uses[row.rhs] == 1 and not spec.is_ordinal(row.rhs)}
    equal_loadings = [row for row in loadings if spec.is_equal(row)]
    scaled = {row.lhs for row in equal_loadings}
    anchors = {row.lhs for row in rows if row.op == INTERCEPT and spec.is_equal(row)}
    located = {row.lhs for row in loadings if row.rhs in anchors}
    equal_thresholds = Counter(row.lhs for row in rows if row.op == THRESHOLD and spec.is_equal(row))
    free_scales = _free_scales(spec, equal_loadings, anchors, equal_thresholds)

    def default(row: Row, is_later: bool) -> float | None:
        node, is_factor = row.lhs, row.lhs >= spec.p
        if row.op == LOADING:
            is_released = is_later and row in spec.unequal and node in scaled  # The equal loadings set the scale.
            return 1.0 if row in markers and not is_released else None
        if row.is_variance and is_factor:
            return None if spec.marker or (is_later and node in scaled) else 1.0
        if row in stated or row.op == THRESHOLD:
            return None
        if row.op == COVARIANCE:
            return 0.0 if (not spec.oblique if is_factor else node in alone) else None
        if row.op == SCALE:
            return None if is_later and node in free_scales else 1.0
        if is_factor:
            return None if is_later and node in located else 0.0
        if spec.is_ordinal(node):
            return None if is_later and equal_thresholds[node] and node not in anchors else 0.0
        return None

    return default


def _apply_modifiers(spec: Specification, cells: dict[Row, list[_Cell]]) -> None:
    said: dict[tuple[Row, int, bool], float | str] = {}
    for row, modifiers, where in spec.stated:
        for modifier in modifiers:
            if len(modifier) not in (1, spec.n_groups):
                groups = f"are {spec.n_groups} groups" if spec.n_groups > 1 else "are no `groups`"
                raise ValueError(f"{where}: c() has {len(modifier)} entries, but there {groups}.")
            if row.is_variance and spec.is_ordinal(row.lhs):
                raise ValueError(f"{where}: an ordinal variable's residual variance follows from its scale (~*~).")
            for group, setting in enumerate(modifier * (spec.n_groups // len(modifier))):
                is_label = isinstance(setting, str)
                if setting is not None and said.setdefault((row, group, is_label), setting) != setting:
                    raise ValueError(f"{where}: one parameter is given two {'labels' if is_label else 'values'}.")
                if isinstance(setting, float) and setting < 0 and (row.is_variance or row.op == SCALE):
                    raise ValueError(f"{where}: a variance or a scale cannot be fixed below zero.")
                if isinstance(setting, str):
                    cells[row][group] = cells[row][group]._replace(label=setting)
                elif setting is not None or (row, group, False) not in said:
                    cells[row][group] = cells[row][group]._replace(value=setting)


def _follow(reference: Reference, spec: Specification, cells: dict[Row, list[_Cell]]) -> None:
    """Give the cells that bear the ``reference`` and the one that it names a single label."""
    label, row, group, where = reference
    if group >= spec.n_groups or (row not in cells and not (row.op == THRESHOLD and spec.is_ordinal(row.lhs))):
        raise ValueError(f'{where}: the model has no parameter "{plain(label)}".')
    if row not in cells:  # The number of categories is not known yet.
        return
    if (own := cells[row][group].label) is None:
        cells[row][group] = cells[row][group]._replace(label=label)
        return
    for each in cells.values():
        each[:] = [cell._replace(label=own) if cell.label == label else cell for cell in each]


@lru_cache(maxsize=64)
def table_of(spec: Specification) -> ParameterTable:
    rows = _all_rows(spec)
    default = _defaults(spec, rows)
    cells = {row: [_Cell(default(row, group > 0)) for group in range(spec.n_groups)] for row in rows}
    _apply_modifiers(spec, cells)
    for row in filter(spec.is_equal, rows):
        if all(cell == _Cell(None) for cell in cells[row]):
            cells[row] = [_Cell(None, row)] * spec.n_groups
    for reference in spec.references:
        _follow(reference, spec, cells)

    fixed: dict[Hashable, float] = {}  # A label that is on a fixed parameter fixes all that have it.
    for cell in (cell for row in rows for cell in cells[row] if cell.label is not None and cell.value is not None):
        if fixed.setdefault(cell.label, cell.value) != cell.value:  # type: ignore[arg-type]
            raise ValueError(f'In `pattern`, the label "{cell.label}" is on parameters with different fixed values.')

    places: dict[Hashable, int] = {}
    numbers, values = [], []
    for group in range(spec.n_groups):
        own = [fixed.get(cells[row][group].label, cells[row][group].value) for row in rows]
        keys = [cells[row][group].label or (group, row) for row in rows]
        pairs = zip(own, keys, strict=True)
        numbers.append(tuple(places.setdefault(key, len(places)) if value is None else FIXED for value, key in pairs))
        values.append(tuple(value or 0.0 for value in own))
    return ParameterTable(spec.p, spec.m, tuple(rows), tuple(numbers), tuple(values), spec.is_text)


@cache
def unrestricted_table(p: int, m: int, categories: tuple[int, ...] = ()) -> ParameterTable:
    """Of an exploratory model, rotated or not: all its loadings and factor correlations are free."""
    stated = tuple(Stated(Row(p + k, LOADING, j)) for k in range(m) for j in range(p))
    return table_of(Specification(p, m, stated, categories=categories))


@cache
def unrotated_table(p: int, m: int, categories: tuple[int, ...] = ()) -> ParameterTable:
    """The same with uncorrelated factors. Its first p·m parameters are the loadings, factor by factor."""
    stated = tuple(Stated(row) for row in unrestricted_table(p, m).rows if row.op == LOADING)
    return table_of(Specification(p, m, stated, oblique=False, categories=categories))
