"""What a call asks of a device, by count. These figures are the same on a CPU, and noise does not move them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax

_TORCH_WAITS = {"_local_scalar_dense", "nonzero", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "equal"}


@dataclass
class Work:
    operators: int = 0  # Without views, which start no kernel.
    waits: int = 0  # For a value, a shape or an error code that the host needs.
    largest_fetch: int = 0  # Numbers that go to the host at once.


def torch_work(call: Callable[[], Any]) -> Work:
    import torch
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode  # The documented way to see every operator.

    work = Work()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            work.operators += not function.is_view and name != "_unsafe_view"
            work.waits += name in _TORCH_WAITS
            return function(*args, **(kwargs or {}))

    class Fetches(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.Tensor.numpy, torch.Tensor.tolist):
                work.waits += 1
                work.largest_fetch = max(work.largest_fetch, math.prod(args[0].shape))
            return function(*args, **(kwargs or {}))

    with Operators(), Fetches():
        call()
    return work


def jax_waits(function: Callable[..., Any], *args: Any) -> int:
    """How often XLA reads a loop's or a branch's condition in one call. On a GPU each is a round trip.

    A copy of the program is compiled that reports each one. Loops of a fixed length read none.
    """
    waits, while_loop, cond = [], jax.lax.while_loop, jax.lax.cond

    def counted(condition: Any) -> Any:
        jax.debug.callback(lambda _: waits.append(1), condition)
        return condition

    def counting_loop(unfinished: Callable, *rest: Any) -> Any:
        return while_loop(lambda state: counted(unfinished(state)), *rest)

    jax.clear_caches()
    with mock.patch.multiple(
        jax.lax, while_loop=counting_loop, cond=lambda needed, *rest: cond(counted(needed), *rest)
    ):
        jax.block_until_ready(jax.jit(lambda *args: function(*args))(*args))
    jax.effects_barrier()
    jax.clear_caches()
    return len(waits)
