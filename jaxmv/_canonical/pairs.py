"""The kernels of CCA: from the joint covariance, or from the rows where that would lose digits or be too large.

Each block is scaled, and has the metric M = (1 − c) R + c I for its shrinkage c. The pairs are the singular
vectors of the cross-correlation after whitening both metrics.
"""

from collections.abc import Sequence
from typing import Any

from .._arrays.arrays import Array, column_products, namespace
from .._arrays.control import on_any_sharding
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._input.sparse import SparseRows
from .._moments.moments import Moments
from .._solvers.whitening import leading_singular_vectors
from .bases import basis_of, beyond_the_span, may_crowd, spread_apart
from .joint import Joint, of_either, of_moments
from .scaling import Sample, Shape, block_diagonal, inverse_scale, is_crowded, places, rounding_of, scaled_rows
from .sparse_blocks import scaled_sparse_rows, sparse_basis
from .variates import Found, Solved, Variates, reported, within_rows


def _dots(a: Array, b: Array) -> Array:
    return column_products(a, b)[..., 0, :]


def _to_unit_variance(coordinates: Array, variances: Array, eps: float) -> Array:
    """A row of factors. They are zero where shrinkage has kept a variate without any variance."""
    return inverse_scale(variances, rounding_of(coordinates, eps))[0][..., None, :]


def _found(
    x: Variates, y: Variates, correlations: Array, converged: Array, rest: Array | None, sample: Sample
) -> Found:
    xp, shrinkage = namespace(correlations), sample.shrinkage
    spare = sample.n_obs - 1 - sample.confound_rank
    crowded = is_crowded((x.rank, y.rank), (shrinkage[..., 0], shrinkage[..., 1]), spare)
    return Found((x, y), xp.where(stop_gradient(correlations) < 0, 0.0, correlations), converged, crowded, rest)


def _rest(whitened: Array, left: Array) -> Array | None:
    """What the pairs that were kept leave of the whitened cross-correlation."""
    return whitened - left @ (left.mT @ whitened) if left.shape[-1] < min(whitened.shape[-2:]) else None


def _of_joint(joint: Joint, shape: Shape) -> Solved:
    (x, y), k, blocks = shape.places, shape.k, joint.whitened
    whitened = blocks.whiteners[0].mT @ blocks.covariance[..., x, y] @ blocks.whiteners[1]
    left, right, converged = leading_singular_vectors(whitened, k)

    # The columns of what follows are the variates u of x, and then the variates v of y.
    u, v = places([k, k])
    coordinates = block_diagonal([blocks.whiteners[0] @ left, blocks.whiteners[1] @ right])
    covariances = blocks.covariance @ coordinates
    factors = _to_unit_variance(coordinates, _dots(coordinates, covariances), shape.eps)
    correlations = _dots(coordinates[..., u], covariances[..., v]) * factors[..., 0, u] * factors[..., 0, v]
    weights, covariances = blocks.weights(coordinates) * factors, blocks.with_columns(covariances) * factors
    of_x = Variates(weights[..., x, u], covariances[..., x, u], covariances[..., x, v], blocks.ranks[0])
    of_y = Variates(weights[..., y, v], covariances[..., y, v], covariances[..., y, u], blocks.ranks[1])
    found = _found(of_x, of_y, correlations, converged, _rest(whitened, left), joint.sample)
    return reported(found, joint.margins, joint.sample, shape)


def _of_rows(shape: Shape, blocks: list[Array], weights: Array, n_obs: Array, shrinkage: Sequence[Any]) -> Solved:
    is_sparse, xp = isinstance(blocks[0], SparseRows), namespace(weights)
    rows, margins, sample, _ = (scaled_sparse_rows if is_sparse else scaled_rows)(
        shape, blocks, weights, n_obs, shrinkage
    )
    basis_for = sparse_basis if is_sparse else basis_of
    (x, x_weights), (y, y_weights) = (basis_for(rows[i], sample.shrinkage[..., i], shape.eps) for i in (0, 1))
    within = [within_rows(z, own.row_axes) if shape.keeps_within else None for z, own in zip(rows, (x, y), strict=True)]
    x, y = x._replace(row_axes=None), y._replace(row_axes=None)

    spread = whitened = x.whitener.matrix.mT @ (x.scores.mT @ y.scores) @ y.whitener.matrix
    n_confounds = sample.mean.shape[-1] - shape.size
    if sum(whitened.shape[-2:]) + n_confounds >= x.scores.shape[-2]:
        spread = spread_apart(whitened, (x, y), (x.whitener.matrix, y.whitener.matrix))
    left, right, converged = leading_singular_vectors(spread, shape.k)
    if x.null is None and y.null is None:
        a, b = x.whitener.matrix @ left, y.whitener.matrix @ right
    else:
        a, b = beyond_the_span((x, y), (left, right), shape.eps)
    u, v = x.scores @ a, y.scores @ b
    a, b = a * _to_unit_variance(a, _dots(u, u), shape.eps), b * _to_unit_variance(b, _dots(v, v), shape.eps)
    u, v = x.scores @ a, y.scores @ b

    def variates(side: int, own_weights: Array, own: Array, other: Array, rank: Array) -> Variates:
        both = rows[side].mT @ xp.concat([own, other], axis=-1)  # One pass over the rows.
        if shape.ignores_constants:  # Shrinkage would count them.
            rank = xp.minimum(rank, margins[side].n_varying)
        return Variates(own_weights, both[..., : shape.k], both[..., shape.k :], rank, within[side])

    of_x, of_y = variates(0, x_weights(a), u, v, x.whitener.rank), variates(1, y_weights(b), v, u, y.whitener.rank)
    return reported(_found(of_x, of_y, _dots(u, v), converged, _rest(whitened, left), sample), margins, sample, shape)


@kernel
def from_moments(
    mean: Array, covariance: Array, n_obs: Array, shrinkage: Sequence[Any], *, shape: Shape
) -> tuple[Solved, Array]:
    """Also returns whether the rows would give more digits."""
    joint, ill_conditioned = of_moments(shape, mean, covariance, n_obs, shrinkage)
    filled = sum(joint.whitened.ranks) + joint.sample.confound_rank >= stop_gradient(n_obs)
    return _of_joint(joint, shape), ill_conditioned | filled & may_crowd(joint.sample.shrinkage)


@kernel
def from_rows(weights: Array, blocks: list[Array], n_obs: Array, shrinkage: Sequence[Any], *, shape: Shape) -> Solved:
    return on_any_sharding(lambda *args: _of_rows(shape, *args), blocks, weights, n_obs, shrinkage)


@kernel
def from_either(
    moments: Moments, weights: Array | None, blocks: list[Array], shrinkage: Sequence[Any], *, shape: Shape
) -> Solved:
    """From the moments, or from their rows for the members of a batch to which those give more digits."""
    return _of_joint(of_either(shape, moments, blocks, weights, shrinkage), shape)
