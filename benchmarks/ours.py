"""jaxmv as a contender: the interfaces that data come in by, and the answers that objectives read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from .harness.clock import Timing, measure
from .harness.jobs import OURS, Contender, Data, require


def tolerance(float32: bool) -> float:
    return 1e-4 if float32 else Contender.tolerance


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Interface:
    """How a user holds the data and makes the call.

    Attributes:
        convert: From a NumPy array; not timed.
        wait: Returns a result once it is computed.
        transform: Applied to the function, as ``jax.jit`` is.
    """

    name: str
    library: str = "numpy"
    convert: Callable[[np.ndarray], Any] = _unchanged
    wait: Callable[[Any], Any] = _unchanged
    transform: Callable[[Callable], Callable] = _unchanged
    float32: bool = False


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


def _pandas_frame(array: np.ndarray) -> Any:
    import pandas as pd

    return pd.DataFrame(array).add_prefix("x")


def _polars_frame(array: np.ndarray) -> Any:
    import polars as pl

    return pl.from_numpy(array, orient="row").fill_nan(None)


def jitted(interface: Interface) -> Interface:
    return replace(interface, name=f"{interface.name}, jitted", transform=jax.jit)


NUMPY = Interface("NumPy")
JAX32 = Interface("JAX float32", "jax", jax.numpy.asarray, jax.block_until_ready, float32=True)
JAX64 = replace(JAX32, name="JAX float64", float32=False)
TORCH = Interface("PyTorch", "torch", _tensor)
PANDAS = Interface("pandas", "pandas", _pandas_frame)
POLARS = Interface("Polars", "polars", _polars_frame)

ARRAYS = (NUMPY, JAX32, JAX64)


def ours(
    function: Callable[..., Any],
    answer: Callable[[Any], tuple] | None = None,
    interfaces: Iterable[Interface] = ARRAYS,
    *,
    float32: bool = False,
) -> list[Contender]:
    """``function`` of the data through each interface. ``float32`` says that the data themselves are."""

    def through(interface: Interface) -> Contender:
        def run(data: Data, budget: float) -> tuple[Timing, Any]:
            require(interface.library)
            compiles = interface.library == "jax"
            jax.config.update("jax_enable_x64", compiles and not interface.float32)
            arguments, call = interface.wait([interface.convert(a) for a in data]), interface.transform(function)
            timing, result = measure(lambda: interface.wait(call(*arguments)), budget, always_repeat=compiles)
            return timing, answer and answer(result)

        return Contender(interface.name, run, OURS, tolerance=tolerance(float32 or interface.float32))

    return [through(interface) for interface in interfaces]


def _on_host(array: Any) -> np.ndarray:
    library = type(array).__module__.partition(".")[0]
    return np.asarray(array.cpu() if library == "torch" else array.get() if library == "cupy" else array, float)


def fields(*names: str) -> Callable[[Any], tuple]:
    """The answer that consists of these attributes of a result."""
    return lambda result: tuple(_on_host(getattr(result, name)) for name in names)


def itself(result: Any) -> tuple:
    return (_on_host(result),)


def orthogonal_model(fit: Any) -> tuple:
    loadings, correlation, uniquenesses = fields("loadings", "factor_correlation", "uniquenesses")(fit)
    return loadings @ np.linalg.cholesky(correlation), uniquenesses
