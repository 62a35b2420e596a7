"""Kernels: pure functions of arrays, which JAX compiles and other libraries run as they are."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np

from .arrays import Array, first_array, is_jax, is_torch

F = TypeVar("F", bound=Callable[..., Any])

_PROGRAMS_KEPT = 32
"""Of each kernel. XLA takes up to a thousand memory maps for a fit on a CPU, and Linux allows a process 65,530."""


_n_batchings = 0


def count_batching() -> None:
    """A caller's ``vmap`` compiles a kernel for each batch size without tracing it again. Only its rules can tell."""
    global _n_batchings
    _n_batchings += 1


def full_precision() -> Any:
    """The context for all JAX tracing, derivative and batching rules included. A GPU would round products to TF32."""
    return jax.default_matmul_precision("highest")


def without_autocast(x: Array) -> AbstractContextManager[Any]:
    """The same for PyTorch, whose ``autocast`` would round products to 16 bits."""
    if not is_torch(x):
        return nullcontext()
    import torch

    return torch.autocast(x.device.type, enabled=False)


def kernel(function: F) -> F:
    """Compile ``function`` for JAX arrays, and run it as it is for others. Keyword arguments are static."""
    n_programs = 0  # Less the batchings that came before its cache was last cleared.

    def traced(options: tuple[tuple[str, Any], ...], *args: Any) -> Any:
        nonlocal n_programs
        n_programs += 1
        with full_precision():
            return function(*args, **dict(options))

    traced.__name__ = function.__name__
    compiled: Any = jax.jit(traced, static_argnums=0)

    @wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        nonlocal n_programs
        if not is_jax(like := first_array(args[0])):
            with np.errstate(all="ignore"), without_autocast(like):  # Kernels report through flags, as on JAX.
                return function(*args, **options)
        if n_programs + _n_batchings >= _PROGRAMS_KEPT:
            n_programs = -_n_batchings
            compiled.clear_cache()
        return compiled(tuple(options.items()), *args)

    return cast(F, run)
