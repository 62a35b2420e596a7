"""Control flow. JAX traces these once; other libraries run them, and skip finished work."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import NUMPY, Array, constant, expand, first_array, is_array, is_jax, is_torch, namespace, to_numpy
from .placement import PLACEMENTS, placement

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def keeping_its_rule(function: F, *, is_free: bool = False) -> F:
    """Shield a ``custom_jvp`` function. Reverse mode through a scan would inline it, and later derivatives would
    then miss its rule. A checkpoint is not inlined, and one that saves everything recomputes nothing.

    One whose value ``is_free`` saves nothing, which spares XLA a kernel for each array that it would.
    """
    policy = None if is_free else jax.checkpoint_policies.everything_saveable
    return cast(F, jax.checkpoint(function, prevent_cse=False, policy=policy))


def on_any_sharding(function: Any, *args: Any) -> Any:
    """Call ``function`` on arrays whose rows may lie along explicit mesh axes; its result is replicated."""
    meshes = [jax.typeof(a).sharding.mesh for a in jax.tree.leaves(args) if isinstance(a, jax.Array)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=jax.P())(*args)


def by_numpy(function: Callable[..., T], *args: Any, like: Array | None = None) -> T:
    """``function`` of PyTorch or CuPy arrays, on a CPU on their own memory. Functions in its result go the same way."""
    like = first_array(args) if like is None else like
    xp, device = namespace(like), like.device

    def back(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic):
            return partial(by_numpy, leaf, like=xp.zeros(0, device=device)) if callable(leaf) else leaf
        shareable = isinstance(leaf, np.ndarray) and leaf.flags.writeable and min(leaf.strides, default=0) >= 0
        return xp.asarray(leaf if shareable else np.array(leaf), device=device)

    with np.errstate(all="ignore"):
        return jax.tree.map(back, function(*jax.tree.map(lambda a: to_numpy(a) if is_array(a) else a, args)))


_unchanged = jax.jit(lambda tree: tree)  # It takes arrays to JAX five times as fast as ``device_put``.


def from_numpy(tree: T, like: Array, dtype: Any) -> T:
    """Floating arrays of the host, beside a concrete one that lies on one device."""
    if not is_jax(like):
        return jax.tree.map(lambda a: constant(a, like), tree)
    tree = jax.tree.map(lambda a: np.asarray(a, dtype), tree)
    return jax.device_put(tree, *like.devices()) if like.committed else _unchanged(tree)


def on_host(function: Callable[..., T], *frozen: Any) -> T:
    """Work on stopped values, which NumPy does for CPU tensors: its overhead is a fraction of PyTorch's."""
    like = first_array(frozen)
    return by_numpy(function, *frozen) if is_torch(like) and placement(like).numpy_can_help else function(*frozen)


def any_true(mask: Array) -> bool:
    """Whether any entry may be true, which lets work be skipped. JAX cannot tell while it traces."""
    xp = namespace(mask)
    return xp is jnp or bool(xp.count_nonzero(mask) if mask.ndim else mask)


def select(mask: Array, chosen: T, other: T) -> T:
    """For each member of a batch, its part of one tree or of the other."""
    xp = namespace(mask)
    if xp is NUMPY:  # Looking costs less than choosing. On an accelerator it would be a wait.
        count = np.count_nonzero(mask) if mask.ndim else int(mask)
        if count in (0, math.prod(mask.shape)):
            return chosen if count else other
    return jax.tree.map(lambda a, b: a if a is b else xp.where(expand(mask, a), a, b), chosen, other)


def only_if(mask: Array | bool, x: Array) -> Array:
    """``x`` for the members in a mask and zero for the rest; or for all, at no cost, if it is True."""
    return x if mask is True else namespace(x).where(expand(mask, x), x, 0.0)


def _in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _varying_axes(tree: Any) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(a).manual_axis_type.varying for a in jax.tree.leaves(tree)))


def varying_as(tree: T, other: Any) -> T:
    """Inside ``shard_map``, ``tree`` typed as differing between devices wherever any of ``other`` does."""
    if not _in_shard_map():
        return tree
    wanted = _varying_axes(other)
    return jax.tree.map(lambda a: jax.lax.pcast(a, tuple(wanted - _varying_axes(a)), to="varying"), tree)


def keeping_its_constants(function: Callable[[T], T]) -> Callable[[T], T]:
    """Inside ``shard_map``, a linear solve types all that it holds as varying, which breaks the use of a constant.

    A ``jit`` hides from it the constants that ``function`` makes. Those that it closes over need ``varying_as``.
    """
    return jax.jit(function) if _in_shard_map() else function


def _as_carry(step: Callable[[T], T], state: T) -> tuple[Callable[[T], T], T]:
    """A JAX loop must keep its types. Inside ``shard_map``, a constant start has not the type that data give it."""
    if not _in_shard_map():
        return step, state
    state = varying_as(state, state if _varying_axes(state) else step(state))
    return (lambda state: varying_as(step(state), state)), state


def when(needed: Array, function: Callable[[], T], otherwise: T) -> T:
    """``function()`` for the members that need it, not called at all if none does. Differentiable."""
    if namespace(needed) is not jnp:
        if not any_true(needed):
            return otherwise
        return select(needed, function(), otherwise) if needed.ndim else function()
    branch, otherwise = _as_carry(
        lambda rest: select(needed, function(), rest) if needed.ndim else function(), otherwise
    )
    return jax.lax.cond(jnp.any(needed), branch, lambda rest: rest, otherwise)


def while_any(unfinished: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """Step the whole state for as long as any entry of ``unfinished(state)`` is true."""
    if is_jax(first_array(state)):
        return jax.lax.while_loop(lambda state: jnp.any(unfinished(state)), *_as_carry(step, state))
    while any_true(unfinished(state)):
        state = step(state)
    return state


def repeat(count: int, step: Callable[[T], T], state: T) -> T:
    """A fixed number of steps, for which the host never waits on an accelerator."""
    if count > 1 and is_jax(first_array(state)):
        step, state = _as_carry(step, state)
        return jax.lax.fori_loop(0, count, lambda _, state: step(state), state)
    for _ in range(count):
        state = step(state)
    return state


def slices(count: int, size: int, least: int = 1, like: Array | None = None) -> list[slice]:
    """Cut ``count`` items of ``size`` numbers each into pieces that bound memory, on the device of ``like``."""
    piece = (PLACEMENTS["numpy", "cpu"] if like is None else placement(like)).piece
    width = max(least, piece // max(size, 1))
    return [slice(start, min(start + width, count)) for start in range(0, count, width)]


def cut(x: Array, pieces: list[slice], axis: int) -> Sequence[Array]:
    """Views of all the ``slices`` of an axis. PyTorch would give each slice a gradient as large as the whole."""
    if len(pieces) == 1:
        return [x]
    if is_torch(x):
        return x.split([where.stop - where.start for where in pieces], axis)
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, where, ...)] for where in pieces]


def sum_over_rows(function: Callable[[Any], T], rows: Any, size: int) -> T:
    """Add up ``function`` of pieces of ``rows``, whose leaves are (..., n, columns), in bounded memory."""
    first = first_array(rows)
    pieces = slices(first.shape[-2], size, like=first)
    if len(pieces) == 1:
        return function(rows)

    def add(a: T, b: T) -> T:
        return jax.tree.map(lambda a, b: a + b, a, b)

    if not is_jax(first):
        leaves, structure = jax.tree.flatten(rows)
        parts = zip(*(cut(a, pieces, -2) for a in leaves), strict=True)
        return reduce(add, (function(jax.tree.unflatten(structure, part)) for part in parts))
    last, width = function(jax.tree.map(lambda a: a[..., pieces[-1], :], rows)), pieces[0].stop

    @jax.checkpoint
    def numbered(number: Array) -> T:
        return function(jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, number * width, width, -2), rows))

    return jax.lax.scan(lambda sums, i: (add(sums, numbered(i)), None), last, jnp.arange(len(pieces) - 1))[0]
