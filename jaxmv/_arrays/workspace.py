"""Where a call is computed, in which dtype, and how its results go back to the caller's library."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import NUMPY, Array, device_of, epsilon, is_array, is_cupy, is_torch, is_traced, namespace, to_numpy
from .derivatives import carries_derivative
from .kernels import full_precision
from .placement import WITHOUT_FLOAT64, placement

T = TypeVar("T")

_NO_ARRAY: Array = np.empty(0)
_NUMPY_TYPES = (np.ndarray, np.generic)
_FLOAT32_EPSILON = 2.0**-23


@jax.jit
def _zero() -> Array:
    return jnp.zeros((), jnp.int32)


def _is_float(x: Array) -> bool:
    dtype = x.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "V":  # JAX's narrow floats are of that kind.
        return dtype.kind == "f"
    return bool(namespace(x).isdtype(dtype, "real floating"))


def _result_type(arrays: list[Array], like: Array) -> Any:
    """The finest floating type of ``arrays``, and float32 at least. If none has one, the default of their library."""
    xp, one_of_each = namespace(like), {a.dtype: a for a in arrays}.values()
    finest = min(filter(_is_float, one_of_each), key=epsilon, default=None)
    if finest is not None:
        return finest.dtype if epsilon(finest) <= _FLOAT32_EPSILON else xp.float32
    if xp is jnp:
        return jax.dtypes.canonicalize_dtype(float)
    return np.dtype(np.float64) if xp is NUMPY else xp.asarray(0.0, device=device_of(like)).dtype


class Workspace:
    """The library and dtype of one call, as a context.

    JAX input is solved in its own dtype, and other input in float64. CPU tensors that need no gradient are
    solved by NumPy, on the same memory, because PyTorch's overhead on small arrays is several times NumPy's.
    Tensors on a device without float64 are solved on the CPU.

    Args:
        data: Trees whose arrays set the library and the dtype of the results.
        also: Trees whose arrays can set the library, but leave the dtype alone.
        jax_function: Whether a user's JAX function takes part.
        host: Whether the work is NumPy's whatever the input.
        own_dtype: Whether to work in the input's dtype in any library.
        uncompiled: Whether concrete JAX arrays on a CPU go to NumPy too, for a job that is seldom repeated.
    """

    def __init__(
        self,
        *data: Any,
        also: Any = (),
        jax_function: bool = False,
        host: bool = False,
        uncompiled: bool = False,
        own_dtype: bool = False,
    ) -> None:
        main = list(filter(is_array, jax.tree_util.tree_leaves(data)))
        arrays = main + list(filter(is_array, jax.tree_util.tree_leaves(also)))
        foreign = [a for a in arrays if namespace(a) is not NUMPY]
        if len(libraries := {namespace(a).__name__.replace("array_api_compat.", "") for a in foreign}) > 1:
            raise TypeError(
                f"The arguments mix arrays of {' and '.join(sorted(libraries))}. Convert them to one library."
            )
        self._like = like = foreign[0] if foreign else _NO_ARRAY
        self._caller = xp = namespace(like)
        self._result = _result_type([a for a in main if namespace(a) is xp] or foreign[:1], like)
        self.epsilon = float(xp.finfo(self._result).eps)
        """The rounding unit of the caller's data, which can be coarser than that of the work."""

        is_tensor = is_torch(like)
        self.differentiates = gradient = is_tensor and any(map(carries_derivative, foreign))
        if gradient and jax_function:
            raise TypeError(
                "A JAX function (a penalty or a rotation criterion) cannot pass gradients to PyTorch tensors. "
                "Use JAX arrays or a built-in criterion, or detach the tensors."
            )
        if host and (gradient or is_traced(arrays)):
            raise TypeError(
                "This function has no derivative, and needs concrete values: call it outside jit, vmap and grad, "
                "or detach the tensors."
            )
        if is_cupy(like) and not hasattr(type(like), "mT"):
            raise TypeError("CuPy arrays need CuPy 14 or later.")
        moved = is_tensor and like.device.type in WITHOUT_FLOAT64
        self._device = "cpu" if moved else device_of(like)
        may_use_numpy = uncompiled if xp is jnp else is_tensor and not gradient
        if may_use_numpy:
            host = host or moved or (placement(like).numpy_can_help and not is_traced(arrays))
        self.xp = jnp if jax_function else NUMPY if host else xp
        self.dtype = self._result if self.xp is xp and (own_dtype or xp is jnp) else self.xp.float64
        self._zero: Array = _zero() if self.xp is jnp else None
        self._staged = isinstance(self._zero, jax.core.Tracer)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self.xp is jnp:
            self._stack.enter_context(full_precision())
        if self.xp is jnp and self._caller is not jnp:
            self._stack.enter_context(jax.enable_x64(True))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def rows(self, x: Array) -> Array:
        """``x`` in the working library, with its dtype, and without a copy where that can be."""
        xp = self.xp
        if namespace(x) is xp:
            if is_torch(x):
                return x.to(self._device)
            # Under jit, whatever is computed from a closed-over array is traced, so it counts as traced itself.
            return x + self._zero.astype(x.dtype) if self._staged and not isinstance(x, jax.core.Tracer) else x
        if xp in (NUMPY, jnp):
            return xp.asarray(to_numpy(x))
        return xp.asarray(np.array(x), device=self._device)

    def array(self, x: Any) -> Array:
        """Numbers as a floating array of the work."""
        x = self.rows(x if is_array(x) else np.asarray(x, dtype=float))
        if self.xp is jnp:
            return x if x.dtype == self.dtype and not x.weak_type else jax.lax.convert_element_type(x, self.dtype)
        return x if x.dtype == self.dtype else self.xp.astype(x, self.dtype)

    def _ready(self, x: Any) -> Any:
        if self.xp is NUMPY and type(x) in (np.ndarray, np.float64) and x.dtype == self.dtype:
            return x
        if not is_array(x):
            return x
        return self.array(x) if _is_float(x) else self.rows(x)

    def take(self, tree: T) -> T:
        """A tree of the caller's, with its arrays ready for a kernel."""
        return jax.tree.map(self._ready, tree)

    def _as_numpy(self, x: Any) -> Any:
        """A single number becomes a scalar."""
        if not isinstance(x, _NUMPY_TYPES):
            if not is_array(x) or isinstance(x, jax.core.Tracer):
                return x
            x = np.array(x)
        if x.dtype is not self._result and x.dtype.kind == "f":
            x = x.astype(self._result, copy=False)
        return x[()] if type(x) is np.ndarray and not x.ndim else x

    def _as_foreign(self, x: Any) -> Any:
        if not is_array(x) or (self._caller is not jnp and isinstance(x, jax.core.Tracer)):
            return x
        xp, dtype = self._caller, self._result if _is_float(x) else None
        if namespace(x) is not xp:
            return xp.asarray(np.array(x), dtype=dtype, device=self._callers_device())
        x = x if dtype is None or x.dtype == dtype else xp.astype(x, dtype)
        return x.to(self._like.device) if is_torch(x) else x

    def _callers_device(self) -> Any:
        if self._caller is not jnp or is_traced(self._like):
            return device_of(self._like)
        device, *others = self._like.devices()
        return device if self._like.committed and not others else None

    def give(self, tree: T) -> T:
        """A kernel's result in the caller's library, device and dtype."""
        if self.xp is self._caller is jnp:
            return tree
        return jax.tree.map(self._as_numpy if self._caller is NUMPY else self._as_foreign, tree)


def compute(function: Callable[..., T], *args: Any, **options: Any) -> T:
    """Call a kernel on the caller's arrays."""
    with Workspace(args) as work:
        return work.give(function(*work.take(args), **options))
