"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def assemble(cls: type[T], **fields: Any) -> T:
    """An instance from its fields, with nothing validated."""
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance


def updated(instance: T, **changes: Any) -> T:
    """A copy with some fields changed and nothing validated."""
    return assemble(type(instance), **vars(instance) | changes)


def with_internals(result: T, **changes: Any) -> T:
    """A copy of a result with some fields of its ``internals`` changed."""
    return updated(result, internals=updated(vars(result)["internals"], **changes))


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass and register it. JAX unflattens with placeholders, so that skips ``__init__``."""
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    leaves = tuple(field.name for field in fields if "static" not in field.metadata)
    statics = tuple(field.name for field in fields if "static" in field.metadata)
    keys = tuple(map(jax.tree_util.GetAttrKey, leaves))

    def flatten(instance: T) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        get = vars(instance).get
        return tuple(map(get, leaves)), tuple(map(get, statics))

    def flatten_with_keys(instance: T) -> tuple[Any, tuple[Any, ...]]:
        children, structure = flatten(instance)
        return tuple(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        instance = object.__new__(cls)
        vars(instance).update(zip(leaves + statics, (*children, *structure), strict=True))
        return instance

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
