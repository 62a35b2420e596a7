"""What a CCA of any number of blocks takes from its rows: their moments, the rows themselves, or both."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, is_traced, namespace, to_numpy
from .._arrays.kernels import kernel
from .._arrays.seldom import seldom
from .._input import checks
from .._moments.constants import incomplete_moments
from .._moments.moments import Moments
from .._moments.observations import Observations
from .scaling import Shape

_EM_NEEDS_ROWS = 'EM needs more rows than columns. Use `missing="pairwise"` or "listwise".'


class Statistics(NamedTuple):
    moments: Moments | None  # None for complete rows of which a block is wide.
    rows: Observations  # As they were used.
    are_complete: bool


def _resolved(rows: Observations, missing: str) -> tuple[Observations, str]:
    """Finite sums show that no cell is empty, which spares the copies that a search for them makes."""
    if not is_traced(rows.blocks) and not rows.are_sparse:
        with np.errstate(all="ignore"):
            if all(rows.work.xp.isfinite(rows.work.xp.sum(rows.work.array(block))) for block in rows.blocks):
                return rows, "complete"
    return rows.resolve(missing)


def statistics_of(
    rows: Observations, shape: Shape, missing: str, zeros: Array | None, *, every_pair: bool
) -> Statistics:
    """``zeros`` is a mask of the columns that are to be ignored, and hold zeros."""
    if max(shape.widths) >= rows.blocks[0].shape[-2]:
        rows, how = _resolved(rows, missing)
        if how == "complete":
            return Statistics(None, rows, True)
        if how == "fiml":
            if rows.empty is None:
                raise ValueError(_EM_NEEDS_ROWS)
            holes = rows.empty.reshape(-1, rows.empty.shape[-1]).any(axis=0)
            rows.refuse(holes, "{argument} has empty cells in {columns}, and " + _EM_NEEDS_ROWS)
    checks.square_limit(shape.size, "Complete blocks with more columns than rows do not.")
    resolved, how = (rows, "complete") if zeros is None else _resolved(rows, missing)
    if how != "complete":
        return Statistics(*incomplete_moments(resolved, zeros, missing, every_pair=every_pair), False)
    moments, rows, how = rows.estimate(missing, every_pair=every_pair)
    return Statistics(moments, rows, how == "complete")


def row_arguments(rows: Observations) -> tuple[Array, list[Array], Array]:
    """The weights, the blocks and the effective number of rows."""
    weights, n_obs = rows.weights_and_size()
    return weights, rows.blocks if rows.are_sparse else list(map(rows.work.array, rows.blocks)), n_obs


class Kernels(NamedTuple):
    """Of one method, for each way that the blocks are known."""

    from_moments: Callable[..., tuple[Any, Array]]  # With whether the rows would give more digits.
    from_rows: Callable[..., Any]
    from_either: Callable[..., Any]


@kernel
def _from_rows_where(
    ill_conditioned: Array, solved: Any, weights: Array, blocks: list[Array], *rest: Any, from_rows: Any, shape: Shape
) -> Any:
    blocks = [
        namespace(ill_conditioned).broadcast_to(block, (*ill_conditioned.shape, *block.shape[-2:])) for block in blocks
    ]
    return seldom(ill_conditioned, lambda: from_rows(weights, blocks, *rest, shape=shape), solved)


def from_statistics(kernels: Kernels, statistics: Statistics, shrinkage: Sequence[Any], shape: Shape) -> Any:
    """The solution, from the moments wherever they have the digits for it."""
    moments, rows, are_complete = statistics
    if moments is None:
        return kernels.from_rows(*row_arguments(rows), shrinkage, shape=shape)
    may_use_rows, fills_the_rows = (
        are_complete and not rows.are_sparse,
        moments.mean.shape[-1] >= rows.blocks[0].shape[-2],
    )
    # Concrete moments show whether the rows are needed, which spares compiling their route.
    if not may_use_rows or fills_the_rows or not is_traced(moments.covariance, shrinkage):
        solved, ill_conditioned = kernels.from_moments(
            moments.mean, moments.covariance, moments.n_obs, shrinkage, shape=shape
        )
        if not may_use_rows or not (is_traced(ill_conditioned) or to_numpy(ill_conditioned).any()):
            return solved
        if fills_the_rows:  # Such blocks need their rows to the end.
            given = *row_arguments(rows), shrinkage
            return _from_rows_where(ill_conditioned, solved, *given, from_rows=kernels.from_rows, shape=shape)
    blocks = list(map(rows.work.array, rows.blocks))
    return kernels.from_either(moments, rows.totals.relative, blocks, shrinkage, shape=shape)
