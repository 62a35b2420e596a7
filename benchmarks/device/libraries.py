"""Each array library's accelerator, or its CPU without one. Only workers call these: they claim the device."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ..harness.jobs import NotInstalledError, require
from ..harness.machine import processor
from ..ours import JAX32, Interface, jitted


class Device(NamedTuple):
    name: str
    accelerated: bool


def _to_torch(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array).to("cuda" if torch.cuda.is_available() else "cpu")


def _wait_for_torch(result: Any) -> Any:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result


def _cupy() -> Any:
    require("cupy")
    import cupy

    if not cupy.is_available():
        raise NotInstalledError("a device for CuPy")
    return cupy


def _wait_for_cupy(result: Any) -> Any:
    _cupy().cuda.Device().synchronize()
    return result


UNJITTED = (
    JAX32,
    Interface("PyTorch", "torch", _to_torch, _wait_for_torch, float32=True),
    Interface("CuPy", "cupy", lambda array: _cupy().asarray(array), _wait_for_cupy, float32=True),
)
INTERFACES = (jitted(JAX32), *UNJITTED[1:])


def device_of(library: str) -> Device | None:
    """None if the library cannot be used."""
    cpu = Device(f"the CPU ({processor()})", False)
    try:
        require(library)
        if library == "cupy":
            return Device(_cupy().cuda.runtime.getDeviceProperties(0)["name"].decode(), True)
    except NotInstalledError:
        return None
    if library == "torch":
        import torch

        return Device(torch.cuda.get_device_name(), True) if torch.cuda.is_available() else cpu
    return cpu if jax.default_backend() == "cpu" else Device(jax.devices()[0].device_kind, True)
