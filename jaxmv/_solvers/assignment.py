"""The linear assignment problem: SciPy's solver on the host, and shortest augmenting paths in a JAX program."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import Array, constant, is_jax, to_numpy
from .._arrays.control import while_any

_NONE = -1


class _Matching(NamedTuple):
    next_row: Array
    row_of: Array  # For each column.
    row_prices: Array
    column_prices: Array


class _Paths(NamedTuple):
    """Dijkstra's search from a new row, over costs less prices, which are never negative."""

    last: Array  # The column that was reached last.
    distances: Array
    before: Array  # For each column, the one whose row leads to it.
    reached: Array


def _add_row(costs: Array, matching: _Matching) -> _Matching:
    new, row_of, row_prices, column_prices = matching

    def extend(paths: _Paths) -> _Paths:
        started = paths.last != _NONE
        row = jnp.where(started, row_of[paths.last], new)
        through = jnp.where(started, paths.distances[paths.last], 0) + costs[row] - row_prices[row] - column_prices
        shorter = ~paths.reached & (through < paths.distances)
        distances = jnp.where(shorter, through, paths.distances)
        nearest = jnp.argmin(jnp.where(paths.reached, jnp.inf, distances)).astype(jnp.int32)
        before = jnp.where(shorter, paths.last, paths.before)
        return _Paths(nearest, distances, before, paths.reached.at[nearest].set(True))

    nowhere = jnp.full_like(row_of, _NONE)
    start = _Paths(nowhere[0], jnp.full_like(row_prices, jnp.inf), nowhere, nowhere > 0)
    paths = while_any(lambda paths: (paths.last == _NONE) | (row_of[paths.last] != _NONE), extend, start)

    length = paths.distances[paths.last]
    savings = jnp.where(paths.reached, length - paths.distances, 0)
    row_prices = row_prices.at[row_of].add(savings).at[new].add(length)  # A free column saves nothing.

    def shift(state: tuple[Array, Array]) -> tuple[Array, Array]:
        column, rows = state
        earlier = paths.before[column]
        return earlier, rows.at[column].set(jnp.where(earlier == _NONE, new, rows[earlier]))

    shifted = while_any(lambda state: state[0] != _NONE, shift, (paths.last, row_of))[1]
    return _Matching(new + 1, shifted, row_prices, column_prices - savings)


def _by_augmenting_paths(costs: Array) -> Array:
    size = len(costs)
    zero = jnp.zeros(size, costs.dtype)
    empty = _Matching(jnp.zeros((), jnp.int32), jnp.full(size, _NONE, jnp.int32), zero, zero)
    found = while_any(lambda matching: matching.next_row < size, lambda matching: _add_row(costs, matching), empty)
    return jnp.argsort(found.row_of)


def cheapest_assignment(costs: Array) -> Array:
    """For each row of ``costs`` (..., m, m) a column of its own, at the least total cost."""
    if is_jax(costs):
        return jnp.vectorize(_by_augmenting_paths, signature="(m,m)->(m)")(jnp.where(jnp.isfinite(costs), costs, 0))
    from scipy.optimize import linear_sum_assignment

    members = np.nan_to_num(to_numpy(costs)).reshape(-1, *costs.shape[-2:])
    return constant(np.reshape([linear_sum_assignment(member)[1] for member in members], costs.shape[:-1]), costs)
