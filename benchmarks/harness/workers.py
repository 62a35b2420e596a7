"""Each measurement gets a process of its own: limits on threads hold there, and a first call is really the first."""

import multiprocessing
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

TIME_LIMIT_SECONDS = 300

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "MC_CORES")
_DISTORTING = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_X64")

# A fork server imports the libraries once, and never computes with them.
_FORKS = "forkserver" in multiprocessing.get_all_start_methods()
_CONTEXT = multiprocessing.get_context("forkserver" if _FORKS else "spawn")


class WorkerError(Exception):
    """A worker raised, died or ran out of time."""


def configure(threads: str, *, accelerator: bool = False, preload: Sequence[str] = ()) -> None:
    """Set what every later worker inherits. ``threads`` is "1" or "all"."""
    for name in _THREAD_COUNTS + _DISTORTING:
        os.environ.pop(name, None)
    if threads == "1":
        os.environ.update(dict.fromkeys(_THREAD_COUNTS, "1"))
        if hasattr(os, "sched_setaffinity"):  # XLA has no variable for this: it counts the CPUs that it may use.
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    if accelerator:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or the first worker takes most of the device.
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
    if _FORKS:
        _CONTEXT.set_forkserver_preload(["jaxmv", *preload])


def _work(reply: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    warnings.simplefilter("ignore")
    try:
        reply.send(function(*arguments))
    except Exception as error:
        traceback.print_exc()
        reply.send(WorkerError(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"))


def in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)`` in a fresh process. All of them must be picklable."""
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_work, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        result = receiver.recv() if receiver.poll(TIME_LIMIT_SECONDS) else WorkerError("ran out of time")
    except EOFError:
        result = WorkerError("the process died")
    finally:
        process.kill()
        process.join()
        receiver.close()
    if isinstance(result, WorkerError):
        raise result
    return result
