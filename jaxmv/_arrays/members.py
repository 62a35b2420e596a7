"""Solvers over a batch of problems, whose members need different amounts of work.

A solver takes one problem, or a flat batch: a tree whose leaves have the members along their first axis. A leaf with
one member stands for all.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from .arrays import Array, arange, first_array, is_torch, namespace
from .control import by_numpy, repeat, select, slices, varying_as, when, while_any
from .kernels import count_batching, full_precision
from .placement import PLACEMENTS, Placement, by_platform, placement

T = TypeVar("T")

# JAX's shapes are fixed, so it gathers the members that need work into pieces: these fractions of the batch.
# A batch too small for a narrow piece is not gathered: on a GPU, starting the kernels outweighs its work.
_WIDE_PIECE, _NARROW_PIECE = 16, 256
_MOST = 0.8


def take_members(tree: T, index: Array) -> T:
    xp = namespace(index)
    if xp is jnp:
        return jax.tree.map(lambda a: a if a.shape[0] == 1 else a.at[index].get(mode="promise_in_bounds"), tree)
    if is_torch(index):  # The array API's `take` would start four more kernels, to allow for negative numbers.
        return jax.tree.map(lambda a: a if a.shape[0] == 1 else a.index_select(0, index), tree)
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [a if a.shape[0] == 1 else xp.take(a, index, axis=0) for a in leaves])


def _join(parts: list[T], places: list[Array]) -> T:
    xp = namespace(places[0])
    return take_members(jax.tree.map(lambda *a: xp.concat(a), *parts), xp.argsort(xp.concat(places)))


def _split(mask: Array, count: int) -> tuple[Array, Array]:
    """The numbers of the ``count`` true entries, and of the rest. ``nonzero`` would wait for an accelerator."""
    xp = namespace(mask)
    order = xp.argsort(xp.astype(~mask, xp.int8), stable=True)
    return order[:count], order[count:]


def _in_pieces(needed: Array, function: Callable[[Any], T], given: Any, result: T, widths: list[int]) -> T:
    """On JAX: pieces of each width in turn, until a few of the next width would do."""
    order, count = jnp.argsort(~needed, stable=True), jnp.sum(needed, dtype=jnp.int32)

    def piece(width: int, state: tuple[Array, T]) -> tuple[Array, T]:
        start, result = state
        places = start + jnp.arange(width, dtype=jnp.int32)
        members = order[jnp.minimum(places, count - 1)]  # The last piece is filled up with copies of a member.
        found = function(take_members(given, members))
        return start + width, jax.tree.map(lambda whole, part: whole.at[members].set(part), result, found)

    state = (jnp.zeros((), jnp.int32), result)
    for width, left in zip(widths, [*(2 * width for width in widths[1:]), 0], strict=True):
        state = while_any(lambda state, left=left: count - state[0] > left, partial(piece, width), state)  # type: ignore[misc]
    return state[1]


def for_members(needed: Array, function: Callable[[Any], T], given: Any, otherwise: T) -> T:
    """``function(given)`` for the members that need it, at a cost that follows their number. Not differentiable."""
    xp = namespace(needed)
    if not needed.ndim or (xp is jnp and needed.shape[0] < _NARROW_PIECE):
        return when(needed, lambda: function(given), otherwise)
    size = needed.shape[0]
    if xp is jnp:
        return _in_pieces(needed, function, given, otherwise, [size // _WIDE_PIECE, size // _NARROW_PIECE])
    if (count := int(xp.count_nonzero(needed))) in (0, size):
        return function(given) if count else otherwise
    chosen, rest = _split(needed, count)
    return _join([function(take_members(given, chosen)), take_members(otherwise, rest)], [chosen, rest])


def iterate(
    step: Callable[[T, Any], T], finished: Callable[[T], Array], state: T, given: Any, *, cheap: bool = False
) -> T:
    """Apply ``step(state, given)`` to each member until it is ``finished``.

    A ``cheap`` step costs less than a test, and does a finished member no harm. Several are then taken in a row.
    """
    like = first_array(state)
    if namespace(like) is jnp:
        return _iterate_on_jax(step, finished, state, given, cheap)
    xp, stride = namespace(like), placement(like).steps_per_test if cheap else 1
    active = None
    parts: list[T] = []
    places: list[Array] = []
    while True:
        for _ in range(stride):
            state = step(state, given)
        done = finished(state)
        count = int(xp.count_nonzero(done) if done.ndim else bool(done))
        if count == math.prod(done.shape):
            return _join([*parts, state], [*places, active]) if parts else state
        # Setting members aside takes a pass over all, which cheap steps repay only if they are most.
        if count and (not cheap or count > _MOST * done.shape[0]):
            active = arange(done.shape[0], done) if active is None else active
            leaving, staying = _split(done, count)
            parts.append(take_members(state, leaving))
            places.append(xp.take(active, leaving, axis=0))
            state, given = take_members((state, given), staying)
            active = xp.take(active, staying, axis=0)


def iterate_after(
    n_opening: int, step: Callable[[T, Any, Any], T], finished: Callable[[T], Array], state: Any, given: Any
) -> T:
    """``iterate`` of cheap steps, after some opening ones. The state's ``n_steps`` counts up to zero during those.

    ``step(state, given, under_way)`` is told which it is: on JAX by an array, so that one loop serves both, and
    elsewhere by True or False, so that it can skip work.
    """
    state = state._replace(n_steps=state.n_steps - n_opening)
    if namespace(state.n_steps) is not jnp:
        state = repeat(n_opening, lambda state: step(state, given, False), state)
        return iterate(lambda state, given: step(state, given, True), finished, state, given, cheap=True)

    def either(state: Any, given: Any) -> T:
        return step(state, given, state.n_steps >= 0)

    return iterate(either, lambda state: (state.n_steps > 0) & finished(state), state, given, cheap=True)


def _iterate_on_jax(
    step: Callable[[T, Any], T], finished: Callable[[T], Array], state: T, given: Any, cheap: bool
) -> T:
    shape = jax.eval_shape(finished, state).shape
    if not shape:
        return while_any(lambda state: ~finished(state), lambda state: step(state, given), state)
    size = shape[0]
    stride = PLACEMENTS["jax", "accelerator"].steps_per_test if cheap else 1

    def until(left: int, part: tuple[T, Any]) -> T:
        def advance(state: T) -> T:
            return select(finished(state), state, repeat(stride, lambda state: step(state, part[1]), state))

        return while_any(lambda state: jnp.sum(~finished(state)) > left, advance, part[0])

    if size < _NARROW_PIECE:
        return until(0, (state, given))
    stragglers = size // _WIDE_PIECE
    state = until(stragglers, (state, given))
    return _in_pieces(~finished(state), partial(until, 0), (state, given), state, [stragglers])


def over_batch(function: Callable[[Any, Any], T], depth: int) -> Callable[[Any, Any], T]:
    """A JAX ``function(member, shared)`` over ``depth`` leading axes."""
    for _ in range(depth):
        function = jax.vmap(function, in_axes=(0, None))
    return function


def _joining_vmap(solver: Callable[[Any, Any], T], is_batch: bool) -> Callable[[Any, Any], T]:
    """Let ``vmap`` make, or join, the solver's own batch. Otherwise it would run both sides of every branch."""

    def of_batch(where: Placement, data: Any, shared: Any) -> T:
        found = solver(data, shared) if where.side_by_side else jax.lax.map(lambda one: solver(one, shared), data)
        return varying_as(found, data)

    @custom_vmap
    def run(data: Any, shared: Any) -> T:
        with full_precision():
            return by_platform(of_batch, data, shared) if is_batch else solver(data, shared)

    @run.def_vmap
    def mapped(size: int, batched: Any, data: Any, shared: Any) -> tuple[T, Any]:
        def spread(tree: Any, has_axis: Any) -> Any:
            return jax.tree.map(lambda a, b: a if b else jnp.broadcast_to(a, (size, *a.shape)), tree, has_axis)

        count_batching()
        data = spread(data, batched[0])
        if any(jax.tree.leaves(batched[1])):
            result = jax.lax.map(lambda both: run(*both), (data, spread(shared, batched[1])))
        elif is_batch:
            result = run(jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), data), shared)
            result = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), result)
        else:
            result = _joining_vmap(solver, True)(data, shared)
        return result, jax.tree.map(lambda _: True, result)

    return run


def over_members(solver: Callable[[Any, Any], T], batch: tuple[int, ...], data: Any, shared: Any, size: int) -> T:
    """``solver(data, shared)`` for ``data`` whose leading axes are ``batch``. Not differentiable.

    ``size`` is about the number of values that one member works on.
    """
    like = first_array(data)
    xp, count = namespace(like), math.prod(batch)
    if count * size < placement(like).numpy_solves_up_to:
        return by_numpy(lambda data, shared: over_members(solver, batch, data, shared, size), data, shared)
    if xp is jnp:
        solver = _joining_vmap(solver, bool(batch))
    if not batch:
        return solver(data, shared)
    flat = jax.tree.map(lambda a: xp.reshape(a, (count, *a.shape[len(batch) :])), data)
    pieces = [slice(None)] if xp is jnp else slices(count, size, like=like)
    parts = [solver(jax.tree.map(lambda a, s=s: a[s, ...], flat), shared) for s in pieces]
    result = parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: xp.concat(a), *parts)
    return jax.tree.map(lambda a: xp.reshape(a, (*batch, *a.shape[1:])), result)
