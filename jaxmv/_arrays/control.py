"""Compilation and control flow. JAX traces these once; other libraries run them, and skip finished work."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap, sequential_vmap

from .arrays import Array, arange, expand, is_array, is_jax, is_on_accelerator, is_torch, namespace, to_numpy
from .programs import call_compiled

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

TENSORS_ON_HOST = True
"""Whether solvers take CPU tensors to NumPy. Tests turn it off, to run the code that a GPU would."""

SOLVES_SIDE_BY_SIDE = False
"""Whether JAX solves a batch at once on a CPU too. Tests turn it on, to run the code that a GPU would."""

CHUNK = 2**21
"""Numbers in one working array when a job is done in pieces: 16 MiB of float64."""

_DEVICE_CHUNK = 2**27  # On a GPU, small pieces would cost more to launch than to compute.


def keeping_its_rule(function: F) -> F:
    """Shield a ``custom_jvp`` function. Reverse mode through a scan would inline it, and later derivatives would
    then miss its rule. A checkpoint is not inlined, and one that saves everything recomputes nothing."""
    return cast(F, jax.checkpoint(function, prevent_cse=False, policy=jax.checkpoint_policies.everything_saveable))


def first_array(tree: Any) -> Array:
    return tree if type(tree) is np.ndarray else next(filter(is_array, jax.tree.leaves(tree)))


def kernel(function: F) -> F:
    """Compile ``function`` for JAX arrays, and run it as it is for others. Keyword arguments are static."""

    @wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if is_jax(first_array(args[0])):
            return call_compiled(function, args, options)
        with np.errstate(all="ignore"):  # Kernels report through flags, as they must on JAX.
            return function(*args, **options)

    return cast(F, run)


def on_any_sharding(function: Any, *args: Any) -> Any:
    """Call ``function`` on arrays whose rows may lie along explicit mesh axes; its result is replicated."""
    meshes = [jax.typeof(a).sharding.mesh for a in jax.tree.leaves(args) if isinstance(a, jax.Array)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=jax.P())(*args)


def _goes_to_host(x: Array) -> bool:
    return TENSORS_ON_HOST and is_torch(x) and x.is_cpu


def _by_numpy(function: Callable[..., T], *args: Any) -> T:
    """``function`` of CPU tensors, on their own memory. Any functions in its result go the same way."""
    import torch

    def back(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic):
            return partial(_by_numpy, leaf) if callable(leaf) else leaf
        shareable = isinstance(leaf, np.ndarray) and leaf.flags.writeable and min(leaf.strides, default=0) >= 0
        return torch.from_numpy(leaf if shareable else np.array(leaf))

    with np.errstate(all="ignore"):
        return jax.tree.map(back, function(*jax.tree.map(lambda a: to_numpy(a) if is_torch(a) else a, args)))


def on_host(function: Callable[..., T], *frozen: Any) -> T:
    """Work on stopped values, which NumPy does for CPU tensors: its overhead is a fraction of PyTorch's."""
    return _by_numpy(function, *frozen) if _goes_to_host(first_array(frozen)) else function(*frozen)


def perhaps(mask: Array) -> bool:
    """False only if no entry is true, which lets work be skipped. JAX cannot tell while it traces."""
    xp = namespace(mask)
    return xp is jnp or bool(xp.count_nonzero(mask))


def select(mask: Array, chosen: T, other: T) -> T:
    """For each member of a batch, its part of one tree or of the other."""
    xp = namespace(mask)
    if xp is not jnp:
        count = int(xp.count_nonzero(mask))
        if count in (0, math.prod(mask.shape)):
            return chosen if count else other
    return jax.tree.map(lambda a, b: xp.where(expand(mask, a), a, b), chosen, other)


def when(needed: Array, function: Callable[[], T], otherwise: T) -> T:
    """``function()`` for the members that need it, not called at all if none does. Differentiable."""
    xp = namespace(needed)
    if xp is jnp:
        return jax.lax.cond(jnp.any(needed), lambda: select(needed, function(), otherwise), lambda: otherwise)
    return select(needed, function(), otherwise) if perhaps(needed) else otherwise


def while_any(unfinished: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """Step the whole state for as long as any entry of ``unfinished(state)`` is true."""
    xp = namespace(first_array(state))
    if xp is jnp:
        return jax.lax.while_loop(lambda s: jnp.any(unfinished(s)), step, state)
    while perhaps(unfinished(state)):
        state = step(state)
    return state


def take_members(tree: T, index: Array) -> T:
    """Members of a flat batch. A leaf with one member stands for all, and is kept."""
    xp = namespace(index)
    take = (lambda a: a.take(index, 0)) if isinstance(index, np.ndarray) else lambda a: xp.take(a, index, axis=0)
    return jax.tree.map(lambda a: a if a.shape[0] == 1 else take(a), tree)


def _join(parts: list[T], places: list[Array]) -> T:
    xp = namespace(places[0])
    return take_members(jax.tree.map(lambda *a: xp.concat(a), *parts), xp.argsort(xp.concat(places)))


def for_members(needed: Array, function: Callable[[Any], T], given: Any, otherwise: T) -> T:
    """``function(given)`` for the members of a flat batch that need it. Not differentiable."""
    xp = namespace(needed)
    if xp is jnp:
        return when(needed, lambda: function(given), otherwise)
    if (count := int(xp.count_nonzero(needed))) in (0, needed.shape[0]):
        return function(given) if count else otherwise
    chosen, rest = xp.nonzero(needed)[0], xp.nonzero(~needed)[0]
    return _join([function(take_members(given, chosen)), take_members(otherwise, rest)], [chosen, rest])


def iterate(step: Callable[[T, Any], T], state: T, given: Any = None) -> T:
    """Apply ``step(state, given)`` to each member of a flat batch until its ``state.done``.

    Every leaf of ``state`` has the batch as its first axis, and so has every leaf of ``given`` that is not shared.
    """
    current: Any = state
    xp, size = namespace(current.done), current.done.shape[0]
    if xp is jnp:
        advance = (lambda s: step(s, given)) if size == 1 else lambda s: select(s.done, s, step(s, given))
        return while_any(lambda s: ~s.done, advance, current)
    active, parts, places = arange(size, current.done), [], []
    while (count := int(xp.count_nonzero(current.done))) < active.shape[0]:
        if count:
            finished, going = xp.nonzero(current.done)[0], xp.nonzero(~current.done)[0]
            part, place = take_members((current, active), finished)
            parts.append(part)
            places.append(place)
            current, given, active = take_members((current, given, active), going)
        current = step(current, given)
    return _join([*parts, current], [*places, active]) if parts else current


def over_batch(function: Callable[[Any, Any], T], depth: int) -> Callable[[Any, Any], T]:
    """A JAX ``function(member, shared)`` over ``depth`` leading axes."""
    for _ in range(depth):
        function = jax.vmap(function, in_axes=(0, None))
    return function


def each_member(function: Callable[[Any, Any], T], depth: int) -> Callable[[Any, Any], T]:
    """As ``over_batch``, for solvers. A CPU takes members one at a time, under a caller's ``vmap`` too, so that none
    waits for the slowest or pays for another's branches."""
    return over_batch(sequential_vmap(function) if jax.default_backend() == "cpu" else function, depth)


def _with_one_batch_axis(function: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """Let a caller's ``vmap`` join the flat batch. Otherwise it would turn every branch into a run of both sides."""
    joining = custom_vmap(function)

    @joining.def_vmap
    def joined(size: int, batched: Any, data: Any, shared: Any) -> tuple[T, Any]:
        if any(jax.tree.leaves(batched[1])):
            result = jax.vmap(function, jax.tree.map(lambda b: 0 if b else None, tuple(batched)))(data, shared)
        else:
            data = jax.tree.map(lambda a, b: a if b else jnp.broadcast_to(a, (size, *a.shape)), data, batched[0])
            result = joining(jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), data), shared)
            result = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    return joining


def over_members(function: Callable[[Any, Any], T], batch: tuple[int, ...], data: Any, shared: Any, size: int) -> T:
    """Call a solver that takes one flat batch axis on ``data`` whose leading axes are ``batch``.

    ``size`` is about the number of values that one member works on.
    """
    like, count = first_array(data), math.prod(batch)
    xp = namespace(like)
    if xp is jnp and not SOLVES_SIDE_BY_SIDE and jax.default_backend() == "cpu":
        return each_member(partial(_alone, function), len(batch))(data, shared)
    if _goes_to_host(like):
        return _by_numpy(lambda data, shared: over_members(function, batch, data, shared, size), data, shared)
    if xp is jnp:
        function = _with_one_batch_axis(function)
    if not batch:
        return _alone(function, data, shared)
    flat = jax.tree.map(lambda a: xp.reshape(a, (count, *a.shape[len(batch) :])), data)
    pieces = [slice(None)] if xp is jnp else slices(count, size, like=like)
    parts = [function(jax.tree.map(lambda a, s=s: a[s, ...], flat), shared) for s in pieces]
    return jax.tree.map(lambda *a: xp.reshape(xp.concat(a), (*batch, *a[0].shape[1:])), *parts)


def _alone(function: Callable[[Any, Any], T], member: Any, shared: Any) -> T:
    return jax.tree.map(lambda a: a[0, ...], function(jax.tree.map(lambda a: a[None, ...], member), shared))


def slices(count: int, size: int, least: int = 1, like: Array | None = None) -> list[slice]:
    """Cut ``count`` items of ``size`` numbers each into pieces that bound memory, on the device of ``like``."""
    chunk = _DEVICE_CHUNK if like is not None and is_on_accelerator(like) else CHUNK
    width = max(least, chunk // max(size, 1))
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


def best_of_starts(
    run: Callable[[Any, Array], T],
    given: Any,
    count: int,
    suspect: Callable[[T], Array],
    better: Callable[[T, T], Array],
) -> T:
    """``run(given, numbers)`` from start 0 and then, for the members whose result is ``suspect``, from ``count``.

    JAX takes starts in turn, which compiles the solver once; other libraries take them as a batch, which pays
    Python's overhead once.
    """
    like = first_array(given)
    zero = arange(1, like)
    if count == 1:
        return run(given, zero)
    if is_jax(like):
        traced = jax.jit(run)

        def again(state: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
            number, doubted, best = state
            result = traced(given, number)
            doubted = jnp.where(number == 0, suspect(result), doubted)
            return number + 1, doubted, select((number == 0) | doubted & better(result, best), result, best)

        blank = jax.tree.map(jnp.zeros_like, traced.eval_shape(given, zero))
        return while_any(lambda s: s[1] & (s[0] < count), again, (zero, jnp.ones(like.shape[0], bool), blank))[2]

    def restart(part: tuple[Any, T]) -> T:
        given, best = part
        members = first_array(best).shape[0]
        jobs = arange(members * (count - 1), like)
        results = run(take_members(given, jobs % members), 1 + jobs // members)
        for start in range(0, jobs.shape[0], members):
            result = jax.tree.map(lambda a, s=start: a[s : s + members, ...], results)
            best = select(better(result, best), result, best)
        return best

    first = run(given, zero)
    return for_members(suspect(first), restart, (given, first), first)
