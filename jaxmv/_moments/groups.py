"""The rows of several groups: parted, and their moments side by side on an axis."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from .._arrays.arrays import Array, constant, namespace
from .._input.design import shown
from .observations import Observations

T = TypeVar("T")


def split(rows: Observations) -> list[Observations]:
    """Each group's rows; or all, if there are no groups."""
    design = rows.design
    if design.groups is None:
        return [rows]
    if rows.are_sparse:
        raise TypeError("Sparse rows cannot be fitted in `groups`. Make the model's columns dense with `.toarray()`.")

    def part(numbers: np.ndarray) -> Observations:
        def own(a: Array | None, axis: int) -> Array | None:
            return None if a is None else namespace(a).take(a, constant(numbers, a), axis=axis)

        tables = {name: dataclasses.replace(table, values=own(table.values, -2)) for name, table in rows.tables.items()}
        return Observations(
            rows.work, tables, own(rows.weights, -1), own(rows.counts, -1), design=design.of_rows(numbers)
        )

    return [part(np.flatnonzero(design.groups == group)) for group in range(len(design.labels))]


def in_each_group(function: Callable[[Observations], T], rows: Observations) -> list[T]:
    """``function`` of each group's rows. An error names the group."""
    if rows.design.groups is None:
        return [function(rows)]
    results = []
    for label, part in zip(rows.design.labels, split(rows), strict=True):
        try:
            results.append(function(part))
        except ValueError as error:
            raise ValueError(f"In group {shown(label)}: {error}") from None
    return results


def as_incomplete(rows: Observations) -> Observations:
    """Complete rows, ready to stand beside another group's that have empty cells."""
    if rows.empty is not None:
        return rows
    empty = np.zeros(rows.values.shape, bool)
    return dataclasses.replace(rows.without_rows(empty[..., 0]), empty=empty)  # So each member has its own counts.


def stacked(trees: Sequence[T], n_batch_axes: int) -> T:
    """With the groups as a last batch axis."""

    def stack(*leaves: Any) -> Array:
        return namespace(leaves[0]).stack(leaves, axis=n_batch_axes)

    return jax.tree.map(stack, *trees)
