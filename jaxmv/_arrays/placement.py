"""The one table that says how work is laid out, for each array library on each kind of device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .arrays import Array, is_cupy, is_jax, is_torch, is_traced

T = TypeVar("T")


class Placement(NamedTuple):
    numpy_can_help: bool
    """Whether NumPy can read the arrays where they lie. It then takes the work for which its overhead is least."""
    numpy_solves_up_to: float
    """Numbers in a solver's work up to which NumPy runs it wherever the arrays lie. On an accelerator, each of a small
    problem's thousand operations takes longer to start than NumPy takes to do it. JAX solves its own."""
    side_by_side: bool
    """Whether a batch is solved at once. Otherwise its members go in turn, and none waits for the slowest."""
    piece: int
    """Numbers in one working array, when a job is done in pieces."""
    steps_per_test: int
    """Cheap steps between two tests of convergence. On an accelerator, the host waits for the result of each test."""


PLACEMENTS = {
    ("numpy", "cpu"): Placement(False, 0, True, 2**21, 2),
    ("jax", "cpu"): Placement(True, 0, False, 2**21, 1),
    ("jax", "accelerator"): Placement(False, 0, True, 2**27, 4),
    ("torch", "cpu"): Placement(True, math.inf, True, 2**21, 2),
    ("torch", "accelerator"): Placement(False, 2**17, True, 2**27, 4),
    ("cupy", "accelerator"): Placement(False, 2**17, True, 2**27, 4),
}

WITHOUT_FLOAT64 = ("mps",)
"""PyTorch's devices whose tensors go to the CPU for the work, and whose results go back."""


def placement(x: Array) -> Placement:
    """The row for an array. A JAX tracer has no device yet, and gets the CPU's: see ``by_platform``."""
    if type(x) is np.ndarray:
        return PLACEMENTS["numpy", "cpu"]
    if is_jax(x):
        on_cpu = isinstance(x, jax.core.Tracer) or next(iter(x.sharding.device_set)).platform == "cpu"
        return PLACEMENTS["jax", "cpu" if on_cpu else "accelerator"]
    if is_torch(x):
        return PLACEMENTS["torch", "cpu" if x.is_cpu else "accelerator"]
    return PLACEMENTS["cupy", "accelerator"] if is_cupy(x) else PLACEMENTS["numpy", "cpu"]


def numpy_can_take(x: Array, *others: Any) -> bool:
    """Whether NumPy can read an array where it lies, on one device, and whether it and the ``others`` are concrete."""
    if is_traced(x, others) or not placement(x).numpy_can_help:
        return False
    return not is_jax(x) or len(x.sharding.device_set) == 1


def by_platform(function: Callable[..., T], *args: Any) -> T:
    """``function(placement, *args)`` in a JAX program, with the row of whichever platform it is compiled for."""
    cpu, accelerator = (partial(function, PLACEMENTS["jax", kind]) for kind in ("cpu", "accelerator"))
    return jax.lax.platform_dependent(*args, cpu=cpu, default=accelerator)
