"""The compiled form of each kernel, kept for as long as the process has room.

On a CPU, a compiled fit takes about a thousand memory maps. Linux allows a process 65,530 by default, and XLA
crashes at that limit, so a loop over a hundred model sizes must let go of some.
"""

import gc
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import jax

from .arrays import is_traced

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_CROWDED = 0.6  # Of that limit.
_FEW = 12  # So many programs are always kept, or maps that are not jaxmv's could make every call compile.
_SLOW = 0.02  # Seconds. A call that compiles takes longer.

_compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
_traces = 0


def _make_room() -> None:
    global _traces
    _traces += 1
    if _traces > _FEW and _LIMIT.exists() and _MAPS.read_bytes().count(b"\n") > _CROWDED * int(_LIMIT.read_text()):
        _traces = 0
        _compiled.clear()
        gc.collect()


def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    if (found := _compiled.get(function)) is not None:
        return found

    def traced(options: tuple[tuple[str, Any], ...], *args: Any) -> Any:
        _make_room()
        with jax.default_matmul_precision("highest"):  # A GPU would round float32 products to TF32.
            return function(*args, **dict(options))

    traced.__name__ = function.__name__
    return _compiled.setdefault(function, jax.jit(traced, static_argnums=0))


def call_compiled(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call ``function`` under ``jit``, with static ``options``.

    A caller's ``vmap`` compiles for each batch size without tracing again, which shows only in the time taken.
    """
    traces, started = _traces, perf_counter()
    result = _jitted(function)(tuple(options.items()), *args)
    if traces == _traces and perf_counter() - started > _SLOW and is_traced(args):
        _make_room()
    return result
