"""The ``pattern`` of ``cfa`` and its options, read into a specification."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import is_array, is_traced, to_numpy
from .._input import checks
from .._input.checks import Names, plain
from .._input.frames import as_frame, is_xarray
from .._input.tables import Table, find_columns, in_order_of, read_quietly
from .._model.parameter_table import COVARIANCE, INTERCEPT, LOADING, SCALE, THRESHOLD, Row
from .._moments.chunks import is_chunked
from .._moments.moments import Moments
from .._moments.reading import column_numbers, ordinal_mask, polychoric
from .._report.summary import row_labels
from .._rotation.loadings import read_loadings
from .._rotation.rotate import factor_labels
from .._structured.specification import EQUAL, Reference, Specification, Stated, table_of
from .._structured.syntax import Statement, parameter_called, parse
from .._structured.wls import WLS
from .routes import Sampling
from .wls_route import NO_MOMENTS


class Model(NamedTuple):
    specification: Specification
    columns: tuple[int, ...]  # Of the data, in their order: the model's variables.
    names: Names  # Theirs.
    factors: tuple[str, ...]


def columns_of(data: Any) -> tuple[Names, int]:
    """Their names and their number, without reading a frame's values."""
    if isinstance(data, Moments):
        return data.names, data.mean.shape[-1]
    frame = None if is_array(data) or isinstance(data, Table) or is_xarray(data) else as_frame(data, "data")
    if frame is not None:
        return tuple(map(str, frame.columns)), len(frame.columns)
    table = read_quietly(data, "data", sparse=True)
    return table.names, table.shape[-1]


def read_ordinal(ordinal: Any, data: Any) -> np.ndarray:
    """A mask of the columns of ``data`` that are ordinal; an empty one if none is."""
    if ordinal is None or ordinal is False:
        return np.zeros(0, bool)
    if isinstance(data, Moments) or is_chunked(data):
        raise TypeError(
            "`ordinal` needs one table of rows, and not moments or chunks. "
            "Pass the rows, or fit `polychoric` moments without it."
        )
    mask = ordinal_mask(ordinal, *columns_of(data))
    return mask if mask.any() else mask[:0]


def read_method(method: Any, others: Iterable[str], data: Any, *, ordinal: bool) -> str:
    method = checks.choice("method", method, dict.fromkeys(["auto", *others, *WLS]))
    if method in WLS and (isinstance(data, Moments) or is_chunked(data)):
        raise TypeError(NO_MOMENTS.format(method))
    return method if method != "auto" else "dwls" if ordinal else "ml"


def as_polychoric(data: Any, is_ordinal: np.ndarray, method: str, missing: str, sampling: Sampling) -> Moments:
    """What a method other than weighted least squares fits of ordinal columns."""
    if sampling.groups is not None or sampling.clusters is not None or missing not in ("auto", "pairwise"):
        raise ValueError(
            f'With `ordinal`, method="{method}" fits pairwise polychoric correlations, so it takes no `groups`, '
            '`clusters` or `missing`. Use method="dwls".'
        )
    return polychoric(data, is_ordinal, weights=sampling.weights, counts=sampling.counts)


def _of_loadings(indicators: list[list[int]], columns: Sequence[int], width: int) -> Specification:
    """From each factor's indicators: columns of the data, or other factors, numbered from ``width``."""
    p = len(columns)
    nodes = {column: j for j, column in enumerate(columns)} | {width + k: p + k for k in range(len(indicators))}
    rows = (Row(p + k, LOADING, nodes[item]) for k, items in enumerate(indicators) for item in items)
    return Specification(p, len(indicators), tuple(map(Stated, dict.fromkeys(rows))))


def _of_dict(pattern: Mapping[Any, Any], names: Names, width: int) -> Model:
    factors, indicators = tuple(map(str, pattern)), []
    others = {name: width + k for k, name in enumerate(factors) if name not in (names or ())}
    for factor, items in pattern.items():
        if isinstance(items, str) or not hasattr(items, "__iter__"):
            raise TypeError(f'`pattern` must give factor "{factor}" a list of columns, not {items!r}.')
        items = list(items)
        are_factors = [isinstance(item, str) and item in others for item in items]
        own = [item for item, is_factor in zip(items, are_factors, strict=True) if not is_factor]
        numbers = iter(column_numbers(own, names, width, "pattern"))
        indicators.append([others[a] if b else next(numbers) for a, b in zip(items, are_factors, strict=True)])
    columns = tuple(sorted({item for items in indicators for item in items if item < width}))
    if not columns:
        raise ValueError("`pattern` names no columns.")
    return Model(_of_loadings(indicators, columns, width), columns, None, factors)


def _of_mask(pattern: Any, names: Names, width: int) -> Model:
    if is_traced(pattern):
        raise TypeError("`pattern` sets the shape of the problem, so it must be concrete under jit.")
    frame, table = None if is_array(pattern) else as_frame(pattern, "pattern"), read_loadings(pattern, "pattern")
    mask = to_numpy(in_order_of(names, table.values, table.names, "pattern"))
    if mask.ndim != 2 or len(mask) != width or not mask.size or ((mask != 0) & (mask != 1)).any():
        raise ValueError(
            "`pattern` must be text in lavaan's syntax, a dict of factors' columns, "
            f"or a Boolean array of shape ({width}, factors)."
        )
    own = () if frame is None else tuple(str(name) for name in frame.columns if name != "variable")
    specification = _of_loadings([np.flatnonzero(column).tolist() for column in mask.T], range(width), width)
    return Model(specification, tuple(range(width)), None, own[: mask.shape[1]] or factor_labels(mask.shape[1]))


def _row_of(statement: Statement, nodes: dict[str, int], p: int) -> Row:
    lhs, op, rhs, _, where = statement
    if op == THRESHOLD:
        if not (rhs[:1] == "t" and rhs[1:].isdecimal() and len(rhs) < 4 and int(rhs[1:])):
            raise ValueError(f'{where}: thresholds are called t1, t2 and so on, not "{plain(rhs)}".')
        return Row(nodes[lhs], op, int(rhs[1:]) - 1)
    if op == SCALE and lhs != rhs:
        raise ValueError(f"{where}: a scale factor has one variable on both sides.")
    first, second = nodes[lhs], nodes[lhs if op == INTERCEPT else rhs]
    if op == COVARIANCE and (first < p) != (second < p):
        name = plain(lhs if first < p else rhs)
        raise ValueError(f'{where}: a column cannot covary with a factor. Give it one of its own: "own =~ {name}".')
    return Row(min(first, second), op, max(first, second)) if op == COVARIANCE else Row(first, op, second)


def _named_in(statement: Statement) -> tuple[str, ...]:
    return (statement.lhs,) if statement.op in (INTERCEPT, THRESHOLD) else (statement.lhs, statement.rhs)


def _references(statements: Sequence[Statement], nodes: dict[str, int], p: int) -> tuple[Reference, ...]:
    labels = {each: where for *_, modifiers, where in statements for each in chain(*modifiers) if isinstance(each, str)}
    references = []
    for label, where in labels.items():
        if (called := parameter_called(label, where)) is not None:
            statement, group = called
            if not all(name in nodes for name in _named_in(statement)):
                raise ValueError(f'{where}: the model has no parameter "{plain(label)}".')
            references.append(Reference(label, _row_of(statement, nodes, p), group, where))
    return tuple(references)


def _of_text(text: str, names: Names, width: int) -> Model:
    statements, places = parse(text, "pattern"), {}
    factors = tuple(dict.fromkeys(statement.lhs for statement in statements if statement.op == LOADING))
    if not factors:
        raise ValueError('`pattern` defines no factor. Write, for example, "visual =~ x1 + x2 + x3".')
    available = row_labels(names, width)
    for statement in statements:
        for name in _named_in(statement):
            if name not in factors and name not in places:
                try:
                    (places[name],) = find_columns(available if names or name.isdecimal() else (), [name], "the data")
                except ValueError as error:
                    raise ValueError(f"{statement.where}: {error}") from None
    if not places:
        raise ValueError("`pattern` names no columns.")
    columns = tuple(sorted(places.values()))
    nodes = {name: j for j, name in enumerate([*(available[j] for j in columns), *factors])}
    stated = tuple(Stated(_row_of(each, nodes, len(columns)), each.modifiers, each.where) for each in statements)
    references = _references(statements, nodes, len(columns))
    specification = Specification(len(columns), len(factors), stated, is_text=True, references=references)
    return Model(specification, columns, None, factors)


def _check_indicators(model: Model) -> None:
    specification, factors = model.specification, model.factors
    below: list[set[int]] = [set() for _ in factors]
    for (factor, op, indicator), _, _ in specification.stated:
        if op == LOADING:
            below[factor - specification.p].add(indicator - specification.p)
    for name, own in zip(factors, below, strict=True):
        if len(own) < 2 - specification.is_text:
            has = "one indicator" if own else "no indicators"
            raise ValueError(f'The model is not identified: factor "{name}" has {has}. Give it more, or drop it.')
    left = set(range(len(factors)))
    while ends := {k for k in left if not below[k] & left or not any(k in below[j] for j in left)}:
        left -= ends
    for (factor, op, indicator), _, where in specification.stated if left else ():
        if op == LOADING and {factor - specification.p, indicator - specification.p} <= left:
            raise ValueError(
                f'{where or "In `pattern`"}: factor "{plain(factors[factor - specification.p])}" is '
                "among its own indicators. If it has a column's name, rename it."
            )


def _read_pairs(given: Sequence[Any], names: Names, width: int, chosen: tuple[int, ...]) -> tuple[Stated, ...]:
    rows: list[Row] = []
    for pair in given:
        items = [] if isinstance(pair, str) or not hasattr(pair, "__iter__") else list(pair)
        both = column_numbers(items, names, width, "residual_covariances")
        if len(both) != 2 or both[0] == both[1] or not set(both) <= set(chosen):
            raise ValueError(f"`residual_covariances` must hold pairs of different columns of `pattern`, not {pair!r}.")
        first, second = sorted(map(chosen.index, both))
        if (row := Row(first, COVARIANCE, second)) in rows:
            raise ValueError(f"`residual_covariances` has the pair {pair!r} twice.")
        rows.append(row)
    return tuple(map(Stated, rows))


def read_model(pattern: Any, residual_covariances: Any, names: Names, width: int) -> Model:
    """For data whose ``width`` columns have these ``names``."""
    read = _of_text if isinstance(pattern, str) else _of_dict if isinstance(pattern, Mapping) else _of_mask
    model = read(pattern, names, width)
    _check_indicators(model)
    pairs = _read_pairs(() if residual_covariances is None else residual_covariances, names, width, model.columns)
    return model._replace(
        specification=model.specification._replace(stated=model.specification.stated + pairs),
        names=names and tuple(names[j] for j in model.columns),
    )


def _texts(given: Any, argument: str) -> list[str]:
    is_many = hasattr(given, "__iter__") and not isinstance(given, str)
    texts = [] if given is None else list(given) if is_many else [given]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"`{argument}` must be text, or a list of texts, not {given!r}.")
    return texts


def _held_equal(specification: Specification, row: Row) -> str:
    """Where the text gives the ``row`` one value or label for all groups; empty if it does not."""
    for stated, modifiers, where in specification.stated:
        if stated == row and any(len(set(modifier)) == 1 and None not in modifier for modifier in modifiers):
            return where
    return ""


def with_groups(model: Model, n_groups: int, equal: Any, free: Any) -> Specification:
    """The specification for so many groups, with the kinds of parameters that are ``equal``, but for the ``free``."""
    kinds = frozenset(checks.choice("equal", kind, EQUAL) for kind in _texts(equal, "equal"))
    specification, texts = model.specification, _texts(free, "free")
    for row, _, where in specification.stated:
        if row.op in (THRESHOLD, SCALE) and not specification.is_ordinal(row.lhs):
            raise ValueError(f"{where}: only a column that is named in `ordinal` has thresholds or a scale factor.")
    if n_groups == 1:
        if kinds or texts:
            raise ValueError("`equal` and `free` compare groups, so they need `groups`.")
        return specification
    if "thresholds" in kinds and not any(specification.categories):
        raise ValueError('`equal` has "thresholds", which only the columns that are named in `ordinal` have.')
    if "residuals" in kinds and specification.categories and all(specification.categories):
        raise ValueError(
            '`equal` has "residuals", which applies to continuous columns only, and there are none. '
            "An ordinal column's residual variance follows from its loadings and its scale."
        )
    specification = specification._replace(n_groups=n_groups, equal=kinds)
    nodes = {name: j for j, name in enumerate([*row_labels(model.names, specification.p), *model.factors])}
    rows, unequal = table_of(specification).rows, set()
    for statement in (statement for text in texts for statement in parse(text, "free")):
        has = f'`free` has "{plain(" ".join(statement[:3]).strip())}"'
        named = _row_of(statement, nodes, specification.p) if set(_named_in(statement)) <= set(nodes) else None
        is_threshold = named is not None and named.op == THRESHOLD and specification.is_ordinal(named.lhs)
        if named is None or not (is_threshold or named in rows) or specification.kind_of(named) is None:
            raise ValueError(f"{has}, which is not a loading, threshold, intercept or residual variance of this model.")
        if statement.modifiers:
            raise ValueError(f"{has} with a value or a label. Put those in `pattern`.")
        if where := _held_equal(specification, named):
            raise ValueError(f"{has}, but one value or label holds it in every group. {where}: remove it, or use c().")
        unequal.add(named)
    return specification._replace(unequal=frozenset(unequal))
