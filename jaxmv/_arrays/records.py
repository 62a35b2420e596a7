"""Frozen dataclasses that are pytrees, and two loops over trees."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import add, itemgetter
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from .arrays import is_array, namespace

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def _holding(cls: type[T], fields: dict[str, Any]) -> T:
    instance = object.__new__(cls)
    object.__setattr__(instance, "__dict__", fields)
    return instance


def assemble(cls: type[T], **fields: Any) -> T:
    """An instance from its fields, with nothing validated."""
    return _holding(cls, fields)


def updated(instance: T, **changes: Any) -> T:
    """A copy with some fields changed and nothing validated."""
    return _holding(type(instance), vars(instance) | changes)


def with_internals(result: T, **changes: Any) -> T:
    """A copy of a result with some fields of its ``internals`` changed."""
    return updated(result, internals=updated(vars(result)["internals"], **changes))


def sum_of_trees(trees: Iterable[T]) -> T:
    """Leaf by leaf, with no more than two of them in memory."""
    return reduce(partial(jax.tree.map, add), trees)


def by_member(function: Callable[..., T], batch: tuple[int, ...], *trees: Any) -> T:
    """``function`` of each index of the ``batch`` and of those members of the ``trees``, stacked along its axes."""

    def stacked(*parts: Any) -> Any:
        xp = namespace(parts[0]) if is_array(parts[0]) else np
        return xp.reshape(xp.stack(parts), (*batch, *np.shape(parts[0])))

    found = [function(index, *jax.tree.map(itemgetter((*index, ...)), trees)) for index in np.ndindex(batch)]
    return jax.tree.map(stacked, *found)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass and register it. JAX unflattens with placeholders, so that skips ``__init__``."""
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    leaves = tuple(field.name for field in fields if "static" not in field.metadata)
    statics = tuple(field.name for field in fields if "static" in field.metadata)
    names, keys = leaves + statics, tuple(map(jax.tree_util.GetAttrKey, leaves))

    def flatten(instance: T) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        get = vars(instance).get
        return tuple(map(get, leaves)), tuple(map(get, statics))

    def flatten_with_keys(instance: T) -> tuple[Any, tuple[Any, ...]]:
        children, structure = flatten(instance)
        return tuple(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        return _holding(cls, dict(zip(names, (*children, *structure), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
