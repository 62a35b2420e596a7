"""The time and the memory that a call takes."""

import contextlib
import ctypes
import gc
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

SLOW_SECONDS = 1.5  # A call this long is not repeated, unless it compiled: warming up is lost in it.


class Timing(NamedTuple):
    """Seconds for the first call and for the fastest later one, and bytes at the peak of the second."""

    first: float
    warm: float
    memory: float


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _reset_peak() -> int | None:
    """The resident bytes, from which the peak starts again; None outside Linux."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise pages that an earlier call freed hide what this one needs.
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _status_bytes("VmRSS")


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _watched(call: Callable[[], Any]) -> tuple[float, float, Any]:
    before = _reset_peak()
    seconds, result = _timed(call)
    return seconds, math.nan if before is None else max(_status_bytes("VmHWM") - before, 0), result


def measure(call: Callable[[], Any], budget: float, *, always_repeat: bool = False) -> tuple[Timing, Any]:
    """Call once, then again until ``budget`` seconds are spent. Also returns the first call's result."""
    first, memory, result = _watched(call)
    if first > SLOW_SECONDS and not always_repeat:
        return Timing(first, first, memory), result
    second, memory, _ = _watched(call)
    times = [second]
    while sum(times) < budget or (len(times) < 3 and second < SLOW_SECONDS / 2):
        times.append(_timed(call)[0])
    return Timing(first, min(times), memory), result
