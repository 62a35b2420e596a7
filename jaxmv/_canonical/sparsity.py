"""The kernels of CCA with an L1 penalty on the weights of the scaled columns."""

from functools import partial
from typing import Any

import numpy as np

from .._arrays.arrays import Array, namespace
from .._arrays.control import on_any_sharding, select
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import eigh
from .._arrays.records import updated, with_internals
from .._model.estimator import spread
from .._solvers.sparse_pairs import sparse_pairs
from .._solvers.two_blocks import Matrices, Rows, TwoBlocks
from .bases import shrunken
from .fitted import PER_PAIR, Within
from .scaling import Margins, Sample, Shape, inverse_scale, scaled_moments, scaled_rows
from .variates import Solved, Variates, reported, within_rows

_OVERWHELMING = 1e9  # A strength that leaves no weights, and so costs the solver nothing.


def blocks_of_rows(x: Array, y: Array, shrinkage: Array) -> Rows:
    """Of scaled rows, for a ``shrinkage`` (..., 2)."""
    return Rows((x, y), (shrinkage[..., :1, None], shrinkage[..., 1:, None]), (x, y))


def _solve(
    plain: TwoBlocks, shrunk: TwoBlocks, margins: list[Margins], sample: Sample, l1: Array, shape: Shape
) -> Solved:
    """The metrics of ``plain`` are the covariances."""
    xp, own = namespace(l1), tuple(sample.n_obs.shape)
    batch = np.broadcast_shapes(own, tuple(l1.shape))
    l1, sample = xp.broadcast_to(l1, batch), spread(sample, own, batch)
    *weights, converged = sparse_pairs(shrunk, xp.where(l1 > 0, l1, _OVERWHELMING)[..., None, None], shape.k)
    covariances = [plain.metric(side, weights[side]) for side in (0, 1)]
    for side in (0, 1):
        factors = inverse_scale(xp.sum(weights[side] * covariances[side], axis=-2))[0][..., None, :]
        weights[side], covariances[side] = weights[side] * factors, covariances[side] * factors
    most = xp.ceil(stop_gradient(sample.n_obs)) - 1 - sample.confound_rank  # NaN for moments of unknown size.

    def variates(side: int) -> Variates:
        rank = xp.where(most < margins[side].n_varying, most, margins[side].n_varying)
        return Variates(weights[side], covariances[side], plain.pull(side, weights[1 - side]), rank)

    x, y = variates(0), variates(1)
    correlations, margins = xp.sum(x.weights * x.cross_covariances, axis=-2), [_with_batch(m, batch) for m in margins]
    return reported(x, y, correlations, converged, margins, sample, shape, l1=l1)


def _with_batch(margins: Margins, batch: tuple[int, ...]) -> Margins:
    slopes = None if margins.slopes is None else spread(margins.slopes, tuple(margins.slopes.shape[:-2]), batch)
    return spread(margins._replace(slopes=None), tuple(margins.scale.shape[:-1]), batch)._replace(slopes=slopes)


@kernel
def sparse_from_moments(
    mean: Array, covariance: Array, n_obs: Array, shrinkage: tuple[Any, Any], l1: Array, *, shape: Shape
) -> Solved:
    scaled, (x, y) = scaled_moments(shape, mean, covariance, n_obs, shrinkage), shape.places
    plain = Matrices((scaled.matrix[..., x, x], scaled.matrix[..., y, y]), scaled.matrix[..., x, y])
    of_x, of_y = (shrunken(own, scaled.sample.shrinkage[..., side]) for side, own in enumerate(plain.metrics))
    return _solve(plain, plain._replace(metrics=(of_x, of_y)), scaled.margins, scaled.sample, l1, shape)


def _within(z: Array, batch: tuple[int, ...]) -> Within:
    row_axes = eigh(stop_gradient(z @ z.mT))[1] if z.shape[-1] >= z.shape[-2] else None
    return spread(within_rows(z, row_axes), tuple(z.shape[:-2]), batch)


@kernel
def sparse_from_rows(
    weights: Array, blocks: list[Array], n_obs: Array, shrinkage: tuple[Any, Any], l1: Array, *, shape: Shape
) -> Solved:
    rows, margins, sample, _ = on_any_sharding(partial(scaled_rows, shape), blocks, weights, n_obs, shrinkage)
    plain, shrunk = (blocks_of_rows(rows[0], rows[1], c) for c in (0 * sample.shrinkage, sample.shrinkage))
    solved = _solve(plain, shrunk.cheapest(), margins, sample, l1, shape)
    if not shape.keeps_within:
        return solved
    x, y = (_within(z, tuple(solved.degenerate.shape)) for z in rows)
    return solved._replace(pairs=with_internals(solved.pairs, x_within=x, y_within=y))


@kernel
def with_plain_members(sparse: Solved, plain: Solved) -> Solved:
    """The members of a path whose strength is zero take the plain fit."""
    is_plain, own, batch = sparse.pairs.internals.l1 == 0, tuple(plain.degenerate.shape), tuple(sparse.degenerate.shape)

    def chosen(of_plain: Array, of_sparse: Array) -> Array:
        return select(is_plain, spread(of_plain, own, batch), of_sparse)

    names = (*PER_PAIR, "x_rank", "y_rank", "converged")
    pairs = updated(sparse.pairs, **{a: chosen(getattr(plain.pairs, a), getattr(sparse.pairs, a)) for a in names})
    pairs = with_internals(pairs, rest=spread(plain.pairs.internals.rest, own, batch))
    return Solved(pairs, chosen(plain.degenerate, sparse.degenerate), sparse.varies)
