"""Groups that share no parameter, as in a configural model.

Each is fitted by itself, from starts of its own, since its least minimum need not be like the others'.
"""

import dataclasses
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, namespace, take
from .._arrays.records import updated
from .._model.estimator import Warm
from .._model.parameter_table import FIXED, ParameterTable


class Kind(NamedTuple):
    """Groups with the same model, each with its own values of the parameters."""

    table: ParameterTable  # Of any one of them.
    groups: np.ndarray
    places: np.ndarray  # (groups, that table's free parameters): their numbers among those of all groups.


@lru_cache(maxsize=64)
def separate_kinds(table: ParameterTable) -> tuple[Kind, ...]:
    """All the groups, by their models. It is empty if they must be fitted jointly, or if there is only one."""
    places = [sorted(set(numbers) - {FIXED}) for numbers in table.numbers]
    if table.n_groups == 1 or sum(map(len, places)) > table.n_free:
        return ()
    by_model: dict[ParameterTable, list[int]] = {}
    for group, (numbers, values) in enumerate(zip(table.numbers, table.values, strict=True)):
        from_zero = {number: rank for rank, number in enumerate(places[group])}
        own = tuple(from_zero.get(number, FIXED) for number in numbers)
        by_model.setdefault(dataclasses.replace(table, numbers=(own,), values=(values,)), []).append(group)
    return tuple(
        Kind(model, np.array(groups), np.array([places[g] for g in groups], int)) for model, groups in by_model.items()
    )


def warm_at(warm: Warm | None, places: np.ndarray) -> Warm | None:
    """Of a fit in which each group has a copy of all the parameters: with only those at these ``places``."""
    if warm is None:
        return None
    return updated(warm, parameters=jax.tree.map(lambda a: take(a[..., 0, :], places, -1), warm.parameters))


def _in_order(parts: Sequence[Array], numbers: Sequence[np.ndarray]) -> Array:
    return take(namespace(parts[0]).concat(parts, axis=-1), np.argsort(np.concatenate(numbers, axis=None)), -1)


def of_all_groups(kinds: Sequence[Kind], parts: Sequence[Array]) -> Array:
    """(..., groups), from each kind's (..., its groups)."""
    return _in_order(parts, [kind.groups for kind in kinds])


def of_all_parameters(kinds: Sequence[Kind], parts: Sequence[Array]) -> Array:
    """(..., free), from each kind's (..., its groups, its free parameters)."""
    flat = [namespace(a).reshape(a, (*a.shape[:-2], a.shape[-2] * a.shape[-1])) for a in parts]
    return _in_order(flat, [kind.places for kind in kinds])
