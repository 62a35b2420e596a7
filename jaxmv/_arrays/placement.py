"""The one table that says how work is laid out, for each array library on each kind of device."""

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
    side_by_side: bool
    """Whether a batch is solved at once. Otherwise its members go in turn, and none waits for the slowest."""
    piece: int
    """Numbers in one working array, when a job is done in pieces."""
    steps_per_test: int
    """Cheap steps between two tests of convergence. On an accelerator, the host waits for the result of each test."""


_ACCELERATOR = Placement(numpy_can_help=False, side_by_side=True, piece=2**28, steps_per_test=4)

PLACEMENTS = {
    ("numpy", "cpu"): Placement(numpy_can_help=False, side_by_side=True, piece=2**21, steps_per_test=2),
    ("jax", "cpu"): Placement(numpy_can_help=True, side_by_side=False, piece=2**21, steps_per_test=1),
    ("torch", "cpu"): Placement(numpy_can_help=True, side_by_side=True, piece=2**21, steps_per_test=2),
    ("jax", "accelerator"): _ACCELERATOR,
    ("torch", "accelerator"): _ACCELERATOR,
    ("cupy", "accelerator"): _ACCELERATOR,
}


def placement(x: Array) -> Placement:
    """The row for an array. A JAX tracer has no device yet, and gets the CPU's: see ``by_platform``."""
    if type(x) is np.ndarray:
        return PLACEMENTS["numpy", "cpu"]
    if is_jax(x):
        on_cpu = is_traced(x) or all(device.platform == "cpu" for device in x.devices())
        return PLACEMENTS["jax", "cpu" if on_cpu else "accelerator"]
    if is_torch(x):
        return PLACEMENTS["torch", "cpu" if x.is_cpu else "accelerator"]
    return PLACEMENTS["cupy", "accelerator"] if is_cupy(x) else PLACEMENTS["numpy", "cpu"]


def by_platform(function: Callable[..., T], *args: Any) -> T:
    """``function(placement, *args)`` in a JAX program, with the row of whichever platform it is compiled for."""
    cpu, accelerator = (partial(function, PLACEMENTS["jax", kind]) for kind in ("cpu", "accelerator"))
    return jax.lax.platform_dependent(*args, cpu=cpu, default=accelerator)
