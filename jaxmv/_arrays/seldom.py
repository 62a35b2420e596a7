"""A branch that stays one under a caller's ``vmap``, which would otherwise run it for every batch."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from .arrays import Array, is_jax
from .control import select, when

T = TypeVar("T")


@custom_vmap
def _any_member(mask: Array) -> Array:
    return jnp.any(mask)


@custom_vmap
def _given_any(mask: Array) -> Array:
    """The mask, where some member of it is known to be true. For a single one that is a constant, and costs nothing."""
    return mask if mask.ndim else jnp.array(True)


_any_member.def_vmap(lambda size, batched, mask: (_any_member(mask), False))
_given_any.def_vmap(lambda size, batched, mask: (mask, True))


def seldom(needed: Array, function: Callable[[], T], otherwise: T) -> T:
    """As ``when``, for work that is large and that most batches do not need."""
    if not is_jax(needed):
        return when(needed, function, otherwise)
    return when(_any_member(needed), lambda: select(_given_any(needed), function(), otherwise), otherwise)
