"""Rows sorted by the cells that they lack, so that EM does little work for each."""

from typing import NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, constant, is_jax

_MOST_PATTERNS = 64  # Each adds its own products to a compiled program.
_PADDING = 2**12  # Numbers that padding may add to a group: about what a further group costs in overhead.


class Plan(NamedTuple):
    """Row numbers (..., rows), since in a batch every member has its own empty cells. None stands for all rows."""

    complete: Array | None
    common: list[Array]  # For each pattern that so many rows share that their sums are cheaper than they are.
    groups: list[tuple[Array | None, Array | None]]  # The rest, with k distinct columns for each, empty ones first.


def empty_first(empty: np.ndarray) -> np.ndarray:
    """For each row, as many columns as the worst row lacks, with its own empty ones first."""
    p = np.int32(empty.shape[-1])
    ranks = np.sort(np.arange(p, dtype=p.dtype) + p * ~empty, axis=-1)  # Twice as quick as a stable `argsort`.
    return (ranks[..., : max(empty.sum(axis=-1).max(), 1)] % p).astype(np.intp)


def _common_patterns(bits: np.ndarray, rows: np.ndarray, p: int) -> list[np.ndarray]:
    bits = np.ascontiguousarray(bits[rows])
    _, which, counts = np.unique(bits.view(f"V{bits.shape[1]}")[:, 0], return_inverse=True, return_counts=True)
    largest = np.argsort(-counts, kind="stable")[:_MOST_PATTERNS]
    return [rows[which == pattern] for pattern in largest if counts[pattern] >= 2 * p]


def by_count(x: Array, counts: np.ndarray, n_members: int = 1) -> list[np.ndarray]:
    """Rows of ``x`` that lack about as many cells, and at least one. A row that is padded to k costs k² numbers."""
    ratio, padding = (3, 4 * _PADDING) if is_jax(x) else (1.2, _PADDING)  # JAX compiles each group.
    tally, groups = np.bincount(counts) * n_members, []
    sizes = np.flatnonzero(tally[1:])[::-1] + 1
    while len(sizes):
        together = np.cumsum(tally[sizes] * (sizes[0] ** 2 - sizes**2)) <= padding
        together |= sizes * ratio > sizes[0]
        groups.append(np.flatnonzero(np.isin(counts, sizes[together])))
        sizes = sizes[~together]
    return groups


class SortedRows(NamedTuple):
    """Row numbers, as in a ``Plan``."""

    complete: np.ndarray
    common: list[np.ndarray]
    groups: list[np.ndarray]


def sort_rows(x: Array, bits: np.ndarray, p: int) -> SortedRows:
    """The rows of one table ``x``, whose mask of empty cells is packed into ``bits``."""
    counts = np.bitwise_count(bits).sum(axis=-1, dtype=int)
    counts[counts == p] = 0  # A wholly empty row has no weight.
    complete, common = np.flatnonzero(counts == 0), _common_patterns(bits, np.flatnonzero(counts), p)
    for rows in common:
        counts[rows] = 0
    return SortedRows(complete, common, by_count(x, counts))


def _plan_of_batch(x: Array, empty: np.ndarray) -> Plan:
    """Each member's rows are ranked by the cells that they lack. Rows of one rank are padded to the worst of them."""
    n, p = empty.shape[-2:]
    counts = empty.sum(axis=-1) % p  # A wholly empty row has no weight.
    order = np.argsort(counts, axis=-1, kind="stable")
    worst = np.take_along_axis(counts, order, -1).reshape(-1, n).max(axis=0)
    empty = np.take_along_axis(empty & (counts > 0)[..., None], order[..., None], -2)
    ranks = by_count(x, worst, counts.size // n)
    return Plan(order[..., worst == 0], [], [(order[..., some], empty_first(empty[..., some, :])) for some in ranks])


def _plan(x: Array, empty: np.ndarray) -> Plan:
    if empty.ndim > 2:
        return _plan_of_batch(x, empty)
    complete, common, groups = sort_rows(x, np.packbits(empty, axis=1), empty.shape[1])
    return Plan(complete, common, [(rows, empty_first(empty[rows])) for rows in groups])


def plan_for(x: Array, empty: np.ndarray) -> Plan:
    """The plan for a mask of empty cells, with its indices beside ``x``."""
    return jax.tree.map(lambda index: constant(index, x), _plan(x, empty))
