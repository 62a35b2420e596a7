"""What a CCA of any number of blocks takes from its rows: their moments, the rows themselves, or both."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, is_traced, namespace, nan_unless, to_numpy
from .._arrays.control import on_any_sharding
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.records import updated
from .._arrays.seldom import seldom
from .._input import checks
from .._moments.constants import constants_of, incomplete_moments, with_zeros
from .._moments.moments import Moments
from .._moments.observations import Observations
from .bases import may_fill_the_rows, may_nearly_tie
from .joint import Joint, of_either, of_moments
from .scaling import Shape, degenerate_pairs

_EM_NEEDS_ROWS = 'EM needs more rows than columns. Use `missing="pairwise"` or "listwise".'


class Statistics(NamedTuple):
    moments: Moments | None  # None for complete rows of which a block is wide.
    rows: Observations  # As they were used.
    are_complete: bool
    levels: Array | None  # The one value of each constant column, where those are ignored and now hold zeros.


def _resolved(rows: Observations, missing: str) -> tuple[Observations, str]:
    """Finite sums show that no cell is empty, which spares the copies that a search for them makes."""
    if not is_traced(rows.blocks) and not rows.are_sparse:
        with np.errstate(all="ignore"):
            if all(rows.work.xp.isfinite(rows.work.xp.sum(rows.work.array(block))) for block in rows.blocks):
                return rows, "complete"
    return rows.resolve(missing)


def statistics_of(rows: Observations, shape: Shape, missing: str, *, every_pair: bool) -> Statistics:
    """In a batch or under a trace, the columns to be ignored become zeros. Otherwise they have been dropped."""
    ignored = levels = None
    if shape.ignores_constants and not rows.visible:
        constants = constants_of(rows)
        if is_traced(constants) or to_numpy(constants.mask).any():
            rows, ignored, levels = with_zeros(rows, constants.mask), constants.mask, constants.levels
    if max(shape.widths) >= rows.blocks[0].shape[-2]:
        rows, how = _resolved(rows, missing)
        if how == "complete":
            return Statistics(None, rows, True, levels)
        if how == "fiml":
            if rows.empty is None:
                raise ValueError(_EM_NEEDS_ROWS)
            holes = rows.empty.reshape(-1, rows.empty.shape[-1]).any(axis=0)
            rows.refuse(holes, "{argument} has empty cells in {columns}, and " + _EM_NEEDS_ROWS)
    checks.square_limit(shape.size, "Complete blocks with more columns than rows do not.")
    resolved, how = (rows, "complete") if ignored is None else _resolved(rows, missing)
    if how != "complete":
        return Statistics(*incomplete_moments(resolved, ignored, missing, every_pair=every_pair), False, levels)
    moments, rows, how = rows.estimate(missing, every_pair=every_pair)
    return Statistics(moments, rows, how == "complete", levels)


def row_arguments(rows: Observations) -> tuple[Array, list[Array], Array]:
    """The weights, the blocks and the effective number of rows."""
    weights, n_obs = rows.weights_and_size()
    return weights, rows.blocks if rows.are_sparse else list(map(rows.work.array, rows.blocks)), n_obs


def n_different(rows: Observations) -> Array:
    """Of the rows that have weight. The copies that ``counts`` make of them add no dimension."""
    weights, n_obs = rows.weights_and_size()
    return namespace(n_obs).minimum(n_obs, namespace(n_obs).sum(as_float(weights > 0, n_obs), axis=-1))


@kernel
def unless_filling(fit: Any, ranks: Array, n_rows: Array, *, estimates: tuple[str, ...]) -> tuple[Any, Array]:
    """The ``fit`` without its ``estimates`` where two blocks fill so many different rows; and a mask of those pairs."""
    degenerate = degenerate_pairs(ranks, fit.shrinkage, n_rows)
    is_valid = ~namespace(ranks).any(degenerate, axis=(-2, -1))
    blanked = {name: nan_unless(is_valid, getattr(fit, name)) for name in estimates}
    return updated(fit, converged=fit.converged & is_valid, **blanked), degenerate


class Method(NamedTuple):
    """How the variates of two blocks, or of several views, are found."""

    of_joint: Callable[[Joint, Shape], Any]
    of_rows: Callable[..., Any]  # Of the shape, the blocks, the weights, the number of rows and the shrinkage.


@kernel
def from_moments(
    mean: Array, covariance: Array, n_obs: Array, shrinkage: Sequence[Any], *, method: Method, shape: Shape
) -> tuple[Any, Array]:
    """Also returns whether the rows would give more digits."""
    joint, ill_conditioned = of_moments(shape, mean, covariance, n_obs, shrinkage)
    rank = sum(joint.whitened.ranks) + joint.sample.confound_rank
    filled = may_fill_the_rows(rank, len(shape.widths), stop_gradient(n_obs))
    return method.of_joint(joint, shape), ill_conditioned | filled & may_nearly_tie(joint.sample.shrinkage)


@kernel
def _from_rows(weights: Array, blocks: list[Array], *rest: Any, method: Method, shape: Shape) -> Any:
    return on_any_sharding(partial(method.of_rows, shape), blocks, weights, *rest)


@kernel
def _from_rows_where(needed: Array, solved: Any, weights: Array, blocks: list[Array], *rest: Any, **static: Any) -> Any:
    blocks = [namespace(needed).broadcast_to(block, (*needed.shape, *block.shape[-2:])) for block in blocks]
    return seldom(needed, lambda: _from_rows(weights, blocks, *rest, **static), solved)


@kernel
def _from_either(moments: Moments, *rest: Any, method: Method, shape: Shape) -> Any:
    return method.of_joint(of_either(shape, moments, *rest), shape)


def from_statistics(method: Method, statistics: Statistics, shrinkage: Sequence[Any], shape: Shape) -> Any:
    """The solution, from the moments wherever they have the digits for it."""
    moments, rows = statistics.moments, statistics.rows
    if moments is None:
        return _from_rows(*row_arguments(rows), shrinkage, method=method, shape=shape)
    may_use_rows = statistics.are_complete and not rows.are_sparse
    fills_the_rows = moments.mean.shape[-1] >= rows.blocks[0].shape[-2]
    # Concrete moments show whether the rows are needed, which spares compiling their route.
    if not may_use_rows or fills_the_rows or not is_traced(moments.covariance, shrinkage):
        given = moments.mean, moments.covariance, moments.n_obs, shrinkage
        solved, needs_rows = from_moments(*given, method=method, shape=shape)
        if not may_use_rows or not (is_traced(needs_rows) or to_numpy(needs_rows).any()):
            return solved
        if fills_the_rows:  # Such blocks need their rows to the end.
            return _from_rows_where(needs_rows, solved, *row_arguments(rows), shrinkage, method=method, shape=shape)
    blocks = list(map(rows.work.array, rows.blocks))
    return _from_either(moments, blocks, rows.totals.relative, shrinkage, method=method, shape=shape)
