"""The ``groups`` and ``clusters`` of rows: a label for each, or the name of a column that holds them."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import is_array
from .checks import listing, plain
from .frames import as_frame
from .tables import Table, coded_labels, find_columns, python_labels

MAX_GROUPS = 200


class Design(NamedTuple):
    """For each row, the number of its group and of its cluster."""

    groups: np.ndarray | None = None
    labels: tuple[Any, ...] = ()  # Of the groups, sorted.
    clusters: np.ndarray | None = None

    def of_rows(self, rows: np.ndarray) -> "Design":
        """Of some rows of one group."""
        return Design(clusters=None if self.clusters is None else self.clusters[rows])


class Columns(NamedTuple):
    """The names by which a fit was given its groups and clusters, so that it can find them again."""

    groups: str | None = None
    clusters: str | None = None

    @classmethod
    def of(cls, groups: Any, clusters: Any) -> "Columns":
        return cls(*(given if isinstance(given, str) else None for given in (groups, clusters)))

    def unless_given(self, groups: Any, clusters: Any) -> tuple[Any, Any]:
        return self.groups if groups is None else groups, self.clusters if clusters is None else clusters


def _take_column(data: Any, name: str, argument: str) -> tuple[Any, Any]:
    """The column, and ``data`` without it."""
    frame = None if is_array(data) or isinstance(data, Table) else as_frame(data, "data")
    names = getattr(data, "names", None) if frame is None else list(map(str, frame.columns))
    if not names or (frame is None and not isinstance(data, Table)):
        raise ValueError(f'`{argument}` names the column "{plain(name)}", but `data` is not a table with names.')
    (place,) = find_columns(names, [name], "`data`")
    if frame is None:
        return data.values[..., place], data.pick([j for j in range(len(names)) if j != place])
    return frame[:, [place]].to_native(), frame.drop([frame.columns[place]]).to_native()


def set_apart(data: Any, groups: Any, clusters: Any) -> tuple[Any, Any, Any]:
    """The three again, with each column that is named taken out of ``data``."""
    if isinstance(groups, str) and isinstance(clusters, str) and groups == clusters:
        raise ValueError("`groups` and `clusters` name one column. A group needs many clusters.")
    if isinstance(groups, str):
        groups, data = _take_column(data, groups, "groups")
    if isinstance(clusters, str):
        clusters, data = _take_column(data, clusters, "clusters")
    return data, groups, clusters


def shown(label: Any) -> str:
    return f'"{plain(str(label))}"'


def group_number(label: Any, labels: tuple[Any, ...]) -> int:
    """The place of a ``label`` among those of the groups."""
    if isinstance(label, np.datetime64 | np.timedelta64) and label not in labels:
        (label,) = python_labels(np.array([label]))
    if label not in labels:
        known = f"There are {listing(map(repr, labels))}." if labels else "The fit has no groups."
        raise ValueError(f"There is no group {label!r}. {known}")
    return labels.index(label)


def _check_text(codes: np.ndarray, labels: list[Any], argument: str) -> None:
    seen: dict[str, str] = {}
    for number, label in enumerate(labels):
        if not isinstance(label, str):
            continue
        if not label.strip():
            raise ValueError(
                f"`{argument}` has no label for {(codes == number).sum():,} rows. Label them, or drop them."
            )
        if (
            other := seen.setdefault(label.strip().casefold() if argument == "groups" else label.strip(), label)
        ) != label:
            raise ValueError(
                f"`{argument}` has both {shown(other)} and {shown(label)}. Spell them alike, or rename one."
            )


def _read_groups(groups: Any, table: Table) -> tuple[np.ndarray, tuple[Any, ...]]:
    codes, labels = coded_labels(groups, "groups", table, "data")
    _check_text(codes, labels, "groups")
    if not 1 < len(labels) <= MAX_GROUPS:
        raise ValueError(f"`groups` must have from 2 to {MAX_GROUPS} different labels, but it has {len(labels):,}.")
    labels = [int(label) if isinstance(label, float) and label.is_integer() else label for label in labels]
    is_numeric = all(isinstance(label, int | float) for label in labels)
    order = sorted(range(len(labels)), key=lambda j: labels[j] if is_numeric else str(labels[j]))
    return np.argsort(order)[codes], tuple(labels[j] for j in order)


def read_clusters(clusters: Any, table: Table, name: str = "data") -> np.ndarray | None:
    if clusters is None:
        return None
    codes, labels = coded_labels(clusters, "clusters", table, name)
    _check_text(codes, labels, "clusters")
    if len(labels) < 4:
        raise ValueError(f"`clusters` has {len(labels)} different labels, too few to show how clusters vary.")
    return codes


def read_design(table: Table, groups: Any, clusters: Any) -> Design:
    """``groups`` may be a design that has been read already."""
    if not isinstance(groups, Design):
        groups = Design() if groups is None else Design(*_read_groups(groups, table))
    return groups._replace(clusters=read_clusters(clusters, table))
