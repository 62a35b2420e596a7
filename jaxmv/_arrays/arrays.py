"""Array namespaces, and small constructions that every kernel needs."""

import math
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import array_api_compat
import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any
"""An array of NumPy, JAX, PyTorch or another library that follows the array API."""


def _reduction(ufunc: Any) -> Any:
    return lambda x, axis=None, dtype=None, keepdims=False: ufunc.reduce(x, axis, dtype, None, keepdims)


def _filled(shape: tuple[int, ...], value: Any, dtype: Any = float, device: Any = None) -> np.ndarray:
    array = np.empty(shape, dtype)
    array.fill(value)
    return array


def _broadcast(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if x.shape == shape:
        return x
    only_adds_axes = (1,) * (len(shape) - x.ndim) + x.shape == shape
    return x.reshape(shape) if only_adds_axes else np.broadcast_to(x, shape)


# On small arrays NumPy's wrappers around these functions cost more than the work.
NUMPY: Any = SimpleNamespace(
    **vars(np)
    | {
        "sum": _reduction(np.add),
        "max": _reduction(np.maximum),
        "min": _reduction(np.minimum),
        "any": _reduction(np.logical_or),
        "all": _reduction(np.logical_and),
        "zeros_like": lambda x: np.zeros(x.shape, x.dtype),
        "ones_like": lambda x: _filled(x.shape, 1, x.dtype),
        "full": _filled,
        "flip": lambda x, axis: x[(*[slice(None)] * (axis % x.ndim), slice(None, None, -1))],
        "argmin": lambda x, axis=None, keepdims=False: x.argmin(axis, keepdims=keepdims),
        "argmax": lambda x, axis=None, keepdims=False: x.argmax(axis, keepdims=keepdims),
        "broadcast_to": _broadcast,
        "expand_dims": lambda x, axis: x[(*[slice(None)] * (axis % (x.ndim + 1)), None)],
        "squeeze": lambda x, axis: x.squeeze(axis),
        "reshape": lambda x, shape: x.reshape(shape),
        "take": lambda x, index, axis: x.take(index, axis),
        "astype": lambda x, dtype, copy=False: x.astype(dtype, copy=copy),
    }
)

_NAMESPACES: dict[type, Any] = {np.ndarray: NUMPY}
_NUMBERS = (float, int)
_HOST_TYPES = frozenset((np.ndarray, np.float64, np.bool_, *_NUMBERS))  # The commonest, quickest told by type.

_SHORT_AXIS = 32  # The longest that XLA reduces in one loop on a CPU.
_FOLDED_UP_TO = 256  # A longer sum, taken term by term, would cost float32 a digit.
_LIBRARY_SIZE = 4096  # Numbers, from which XLA leaves a reduction to a library, and compiles nothing.


def namespace(x: Array) -> Any:
    """The array API namespace of ``x``."""
    xp = _NAMESPACES.get(type(x))
    if xp is None:
        if isinstance(x, np.ndarray | np.generic):
            xp = NUMPY
        else:
            xp = jnp if isinstance(x, jax.Array | jax.core.Tracer) else array_api_compat.array_namespace(x)
        _NAMESPACES[type(x)] = xp
    return xp


def is_array(x: object) -> bool:
    if type(x) in _NAMESPACES:
        return True
    return type(x) not in _NUMBERS and (isinstance(x, jax.core.Tracer) or array_api_compat.is_array_api_obj(x))


def is_jax(x: Array) -> bool:
    return type(x) not in _HOST_TYPES and namespace(x) is jnp


def is_torch(x: object) -> bool:
    return type(x) not in _HOST_TYPES and array_api_compat.is_torch_array(x)


def is_cupy(x: object) -> bool:
    return type(x) not in _HOST_TYPES and array_api_compat.is_cupy_array(x)


def first_array(tree: Any) -> Array:
    return tree if type(tree) is np.ndarray else next(filter(is_array, jax.tree.leaves(tree)))


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a JAX tracer, whose values cannot be inspected."""
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree_util.tree_leaves(trees))))


def to_numpy(x: Array) -> np.ndarray:
    """The values of a concrete array, on the host and without any gradient."""
    if type(x) is np.ndarray:
        return x
    if not is_array(x) or namespace(x) in (NUMPY, jnp):
        return np.asarray(x)
    if is_torch(x):
        x = x.float() if x.is_floating_point() and x.itemsize < 4 else x  # NumPy has no bfloat16.
        try:
            return x.numpy(force=True)
        except RuntimeError:  # Inside torch.func a tensor has no storage of its own.
            return np.asarray(x.tolist())
    return x.get() if is_cupy(x) else np.from_dlpack(x, device="cpu")


def device_of(x: Array) -> Any:
    """Where to put arrays made for use with ``x``. JAX places them itself, and must not shard them like rows."""
    return None if namespace(x) in (NUMPY, jnp) else x.device


@cache
def _epsilon(finfo: Any, dtype: Any) -> float:
    return float(finfo(dtype).eps)


def epsilon(x: Array) -> float:
    """The rounding unit of a floating array."""
    return _epsilon(namespace(x).finfo, x.dtype)


def constant(values: Any, like: Array) -> Array:
    """Host values beside ``like``; floats take its dtype."""
    values = np.asarray(values)
    if type(like) is np.ndarray and (values.dtype.kind != "f" or values.dtype == like.dtype):
        return values
    dtype = like.dtype if values.dtype.kind == "f" else None
    xp = namespace(like)
    if xp is jnp:  # A fresh copy of a fixed type: JAX remembers an array's type from when x64 was set otherwise.
        values = values.astype(np.int32 if values.dtype.kind == "i" else dtype or values.dtype)
    elif not values.ndim:  # PyTorch cannot change the type of such an array.
        return xp.asarray(values.item(), dtype=dtype, device=device_of(like))
    return xp.asarray(values, dtype=dtype, device=device_of(like), copy=True if is_torch(like) else None)


def full(shape: tuple[int, ...], value: Any, like: Array) -> Array:
    """An array beside ``like`` that is Boolean, integer or floating, as ``value`` is."""
    xp = namespace(like)
    dtype = xp.bool if isinstance(value, bool) else xp.int32 if isinstance(value, int) else like.dtype
    if xp is NUMPY:
        return _filled(shape, value, dtype)
    return xp.full(shape, value, dtype=dtype, device=device_of(like))


@lru_cache(maxsize=64)
def _small_eye(size: int, dtype: np.dtype) -> np.ndarray:
    identity = np.eye(size, dtype=dtype)
    identity.flags.writeable = False
    return identity


def eye(size: int, like: Array) -> Array:
    if type(like) is np.ndarray and size <= 256:
        return _small_eye(size, like.dtype)
    if is_jax(like) and size <= 128:  # XLA would compile a kernel to make it.
        return jnp.asarray(np.eye(size, dtype=like.dtype))
    return namespace(like).eye(size, dtype=like.dtype, device=device_of(like))


def arange(size: int, like: Array) -> Array:
    if is_jax(like) and size <= 128:
        return jnp.asarray(np.arange(size, dtype=jax.dtypes.canonicalize_dtype(int)))
    return namespace(like).arange(size, device=device_of(like))


def as_float(mask: Array, like: Array) -> Array:
    return namespace(like).astype(mask, like.dtype)


def diagonal(matrix: Array) -> Array:
    if type(matrix) is np.ndarray:
        return matrix.diagonal(0, -2, -1)
    xp = namespace(matrix)
    if xp is jnp:  # XLA fuses a strided slice with its neighbours, and cannot fuse a gather.
        return jax.lax.slice_in_dim(jax.lax.collapse(matrix, -2), 0, None, matrix.shape[-1] + 1, axis=-1)
    return xp.linalg.diagonal(matrix)


def plus_diagonal(matrix: Array, values: Array) -> Array:
    is_large = type(matrix) is np.ndarray and matrix.shape[-1] > 256
    if is_large and (values.shape, values.dtype) == (matrix.shape[:-1], matrix.dtype):  # No identity of that size.
        result, index = matrix.copy(), np.arange(matrix.shape[-1])
        result[..., index, index] += values
        return result
    return matrix + eye(matrix.shape[-1], matrix) * values[..., None, :]


def take(x: Array, index: np.ndarray, axis: int) -> Array:
    """Entries at fixed, valid positions, which JAX would otherwise test. The axes of ``index`` replace ``axis``."""
    if type(x) is np.ndarray:
        return x.take(index, axis)
    xp, axis = namespace(x), axis % x.ndim
    if xp is jnp:
        others = [a for a in range(x.ndim) if a != axis]
        numbers = jax.lax.GatherDimensionNumbers(
            tuple(a + (a > axis) * (np.ndim(index) - 1) for a in others), (axis,), (axis,)
        )
        sizes = [1 if a == axis else size for a, size in enumerate(x.shape)]
        return jax.lax.gather(x, np.asarray(index, np.int32)[..., None], numbers, sizes, mode="promise_in_bounds")
    taken = xp.take(x, constant(np.ravel(index), x), axis=axis)
    return taken if np.ndim(index) == 1 else xp.reshape(taken, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def pick(x: Array, index: Array) -> Array:
    """For each member of a batch, the entry at its ``index`` along the first axis after the batch's."""
    if type(x) is np.ndarray and not index.ndim:
        return x[index]
    xp = namespace(x)
    if xp is jnp and not index.ndim:
        return jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
    return xp.squeeze(xp.take_along_axis(x, expand(index, x), axis=index.ndim), axis=index.ndim)


def outer(a: Array, b: Array) -> Array:
    return a[..., :, None] * b[..., None, :]


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def _folded(x: Array, axis: int, filler: float) -> Array:
    """With ``axis`` as two short ones, behind a barrier that keeps XLA from joining them again on a CPU."""
    widths = [(0, -size % _SHORT_AXIS if a == axis else 0, 0) for a, size in enumerate(x.shape)]
    x = jax.lax.pad(x, np.asarray(filler, x.dtype), widths)
    x = x.reshape(*x.shape[:axis], -1, _SHORT_AXIS, *x.shape[axis + 1 :])
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def _reduced(function: Any, neutral: float, x: Array, axis: int | tuple[int, ...]) -> Array:
    """XLA takes three kernels to reduce a long axis, and at most one for several short axes."""
    if is_jax(x) and 0 < x.size < _LIBRARY_SIZE:
        axes = [a % x.ndim for a in (axis if isinstance(axis, tuple) else [axis])]
        for long in sorted((a for a in axes if _SHORT_AXIS < x.shape[a] <= _FOLDED_UP_TO), reverse=True):
            x, axes = _folded(x, long, neutral), [long, *(a + (a >= long) for a in axes)]
        axis = tuple(axes)
    return function(x, axis=axis)


def summed(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    return np.add.reduce(x, axis) if type(x) is np.ndarray else _reduced(namespace(x).sum, 0, x, axis)


def greatest(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """Of floating numbers."""
    return np.maximum.reduce(x, axis) if type(x) is np.ndarray else _reduced(namespace(x).max, -np.inf, x, axis)


def smallest(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    return np.minimum.reduce(x, axis) if type(x) is np.ndarray else _reduced(namespace(x).min, np.inf, x, axis)


def every(mask: Array) -> Array:
    """Whether all entries along the last axis are true."""
    if type(mask) is np.ndarray:
        return np.logical_and.reduce(mask, -1)
    return _reduced(namespace(mask).all, True, mask, -1)


def total(matrix: Array) -> Array:
    """The sum over the last two axes."""
    return summed(matrix, (-2, -1))


def divided(a: Array, b: Array) -> Array:
    """``a / b``. XLA would compile a kernel for 1 / b, if it could see that b is broadcast."""
    if type(a) in _HOST_TYPES or not is_jax(a):
        return a / b
    a, b = jnp.broadcast_arrays(a, b)
    return a / jax.lax.select(a != a, a, b.astype(a.dtype))


def once(x: Array) -> Array:
    """``x``, for several uses. XLA copies cheap operations into each use, and then needs a kernel for every sum and
    quotient that they start from. It does not copy a division, so one by one keeps them all in a single kernel."""
    if type(x) in _HOST_TYPES or not is_jax(x):
        return x
    return once(x.astype(np.float32)) > 0 if x.dtype == bool else divided(x, np.ones((), x.dtype))


def small_product(a: Array, b: Array) -> Array:
    """``a @ b``. For tiny matrices JAX does it elementwise, which XLA fuses: cuBLAS's tiles are far larger."""
    if type(a) is np.ndarray:
        if a.ndim == b.ndim == 2:
            return a.dot(b)  # It starts in half the time.
        # Without the copy, a a' goes to a routine that takes tiny matrices twice as long.
        return a @ (b.copy() if b.base is a and a.ndim > 3 else b)
    if not is_jax(a):
        return a @ b
    sizes = (*a.shape[-2:], b.shape[-1])
    many = math.prod(a.shape[:-2]) >= 128 and math.prod(sizes) <= 1024
    tiny = max(sizes) < 8 and (a.ndim > 2 or min(sizes) <= 3)  # A CPU would call Eigen for each, or compile it anyway.
    if not (many or tiny):
        return a @ b
    return jnp.sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)


def column_sums(x: Array) -> Array:
    """As a row. On a CPU, XLA takes a product with ones up to ten times as fast as a sum over a short, inner axis."""
    if namespace(x) is jnp and (x.ndim > 2 or x.shape[-2] > _FOLDED_UP_TO):
        return jnp.ones((1, x.shape[-2]), x.dtype) @ x
    return summed(x, -2)[..., None, :]


def column_products(a: Array, b: Array) -> Array:
    """The sums of a∘b down the columns, as a row. NumPy then makes no array of their size."""
    if type(a) is not np.ndarray:
        return namespace(a).sum(a * b, axis=-2, keepdims=True) if a.shape[-2] <= _SHORT_AXIS else column_sums(a * b)
    if a.size <= 1024 and a.dtype.kind == "f":
        return np.vecdot(a, b, axis=-2, keepdims=True)  # type: ignore[call-overload]
    return np.einsum("...ij,...ij->...j", a, b)[..., None, :]


def largest(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """The greatest absolute value along ``axis``."""
    if type(x) is np.ndarray:
        if x.size > 2**15:  # Two passes cost less than an array of that size.
            return np.maximum(x.max(axis), -x.min(axis))
        return np.maximum.reduce(np.abs(x), axis)
    return greatest(namespace(x).abs(x), axis)


def column_maxima(x: Array) -> Array:
    """As a row, of the cells that are not NaN. A column with none has −inf."""
    if type(x) is np.ndarray:
        return np.fmax.reduce(x, -2, keepdims=True, initial=-np.inf)
    xp = namespace(x)
    return xp.max(xp.where(xp.isnan(x), -xp.inf, x), axis=-2, keepdims=True)


def at_least(x: Array, bound: Any) -> Array:
    if type(x) in _HOST_TYPES:
        return np.maximum(x, bound)
    return x.clamp(min=bound) if is_torch(x) else namespace(x).maximum(x, bound)


def at_most(x: Array, bound: Any) -> Array:
    if type(x) in _HOST_TYPES:
        return np.minimum(x, bound)
    return x.clamp(max=bound) if is_torch(x) else namespace(x).minimum(x, bound)


def clipped(x: Array, limit: float) -> Array:
    """Within ±``limit``."""
    if type(x) is np.ndarray:
        return np.minimum(np.maximum(x, -limit), limit)
    return x.clamp(-limit, limit) if is_torch(x) else at_most(at_least(x, -limit), limit)


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


def skew(matrix: Array) -> Array:
    return 0.5 * (matrix - matrix.mT)


def expand(mask: Array, like: Array) -> Array:
    """``mask`` with trailing axes added, so that it broadcasts over the leading axes of ``like``."""
    return mask[(...,) + (None,) * (like.ndim - mask.ndim)]


def nan_unless(valid: Array, tree: Any) -> Any:
    """Blank the members of a batch that are not ``valid``, in every floating leaf."""
    xp = namespace(valid)
    if xp is NUMPY and xp.all(valid):
        return tree
    return jax.tree.map(lambda a: xp.where(expand(valid, a), a, xp.nan), tree)


def scatter_sum(index: Array, values: Array, size: int) -> Array:
    """Sum ``values`` (..., n) into ``size`` bins; ``index`` broadcasts against them."""
    xp = namespace(values)
    batch = values.shape[:-1]
    count = int(np.prod(batch))
    index = xp.reshape(index + xp.reshape(arange(count, values) * size, (*batch, 1)), (-1,))
    values = xp.reshape(values, (-1,))
    if xp is jnp:
        sums = jnp.zeros(count * size, values.dtype).at[index].add(values)
    elif is_torch(values):
        sums = values.new_zeros(count * size).index_add(0, index, values)
    elif is_cupy(values):
        import cupy

        sums = cupy.bincount(index, values, count * size).astype(values.dtype)
    elif xp is NUMPY and np.iscomplexobj(values):  # A complex step, which `bincount` does not take.
        sums = scatter_sum(index, values.real, count * size) + 1j * scatter_sum(index, values.imag, count * size)
    else:
        sums = constant(np.bincount(to_numpy(index), to_numpy(values), count * size), values)
    return xp.reshape(sums, (*batch, size))
