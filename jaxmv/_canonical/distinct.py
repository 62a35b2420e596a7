"""The number of different rows, which bounds the ranks that blocks can have without correlating perfectly.

Copies of a row add no dimension, whether they are written out or stated by ``counts``. Blocks that fill the space of
the different rows have a correlation of one, so rows are compared only after such a correlation.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import Array, as_float, is_traced, namespace, nan_unless, summed, to_numpy
from .._arrays.control import on_any_sharding
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.records import updated
from .._arrays.seldom import seldom
from .._input.sparse import SparseRows
from .._moments.observations import Observations

_RUN = 256  # Summed in runs of this length, a long axis takes XLA one loop fewer.


def is_perfect(correlations: Array, rows: Observations) -> Array:
    """Whether they are one but for rounding."""
    return stop_gradient(correlations) > 1 - rows.work.epsilon**0.5


def may_have_copies(rows: Observations, perfect: Array) -> bool:
    """Whether copies of rows could be behind a fit, which has a ``perfect`` correlation or not."""
    return rows.counts is not None or is_traced(perfect) or bool(to_numpy(perfect).any())


def _cells(block: Any) -> np.ndarray:
    """Sparse rows are told apart by a random combination of their cells."""
    if isinstance(block, SparseRows):
        return block.matrix @ np.random.default_rng(0).normal(size=(block.shape[1], 1))
    return to_numpy(block)


def _count_on_host(needed: np.ndarray, used: Array, blocks: list[Any]) -> np.ndarray:
    """Infinite for the members of a batch that are not ``needed``."""
    counts = np.full(needed.shape, np.inf)
    if not needed.any():
        return counts
    cells = [np.broadcast_to(a, (*needed.shape, *a.shape[-2:])) for a in map(_cells, blocks)]
    used = np.broadcast_to(to_numpy(used), cells[0].shape[:-1])
    for member in map(tuple, np.argwhere(needed)):
        values = np.hstack([a[member] for a in cells])[used[member]] + 0.0  # With no negative zero.
        counts[member] = len({row.tobytes() for row in values})
    return counts


def _checksums(block: Array, random: np.random.Generator) -> Array:
    """An integer for each row. Its arithmetic is exact, so copies get the same one in any order of summation."""
    kind, half = np.dtype(f"uint{8 * block.dtype.itemsize}"), 4 * block.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(jnp.where(block == 0, 0.0, block), kind)  # With no negative zero.
    for odd in random.integers(np.iinfo(kind).max, size=(2, block.shape[-1]), dtype=kind) | 1:
        bits = ((bits ^ (bits >> half)) + odd) * odd
    return jnp.sum(bits ^ (bits >> half), axis=-1, dtype=kind)


@kernel
def _count_under_trace(needed: Array, weights: Array | None, blocks: list[Array]) -> Array:
    """As ``_count_on_host``, but a row is known by its checksum. That of a row without weight is zero."""
    unknown = jnp.full(needed.shape, jnp.inf, blocks[0].dtype)

    def count(weights: Array | None, blocks: list[Array]) -> Array:
        random = np.random.default_rng(0)
        checksums: Array = sum(_checksums(block, random) for block in blocks)
        ordered = jnp.sort(checksums if weights is None else jnp.where(weights > 0, checksums, 0), stable=False)
        *batch, n = ordered.shape
        is_new = jnp.diff(ordered, prepend=jnp.zeros((*batch, 1 + -n % _RUN), ordered.dtype)) != 0
        runs = as_float(is_new, unknown).reshape(*batch, -1, _RUN)
        return jnp.broadcast_to(summed(runs, (-2, -1)), needed.shape)

    return seldom(needed, lambda: on_any_sharding(count, weights, blocks), unknown)


def n_different(rows: Observations, perfect: Array) -> Array:
    """Of the rows that have weight, and at most the effective size. Without a ``perfect`` correlation, a bound."""
    weights, n_obs = stop_gradient(rows.weights_and_size())
    xp, is_weighted = namespace(n_obs), rows.totals.relative is not None
    bound = xp.minimum(n_obs, xp.sum(as_float(weights > 0, n_obs), axis=-1)) if is_weighted else n_obs
    if is_traced(perfect):
        blocks = stop_gradient(list(map(rows.work.array, rows.blocks)))
        return xp.minimum(bound, _count_under_trace(perfect, weights if is_weighted else None, blocks))
    return xp.minimum(bound, rows.work.array(_count_on_host(to_numpy(perfect), weights > 0, rows.blocks)))


@kernel
def blanked(fit: Any, degenerate: Array, *, estimates: tuple[str, ...]) -> Any:
    """The ``fit`` with NaN for its ``estimates``, and not converged, where it is ``degenerate``."""
    fields = {name: nan_unless(~degenerate, getattr(fit, name)) for name in estimates}
    return updated(fit, converged=fit.converged & ~degenerate, **fields)
