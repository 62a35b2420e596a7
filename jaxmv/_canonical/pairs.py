"""The kernels of CCA: from the joint covariance, or from the rows where that would lose digits or be too large.

Each block is scaled, and has the metric M = (1 − c) R + c I for its shrinkage c. The pairs are the singular
vectors of the cross-correlation after whitening both metrics.
"""

from collections.abc import Sequence
from typing import Any

from .._arrays.arrays import Array, namespace
from .._input.sparse import SparseRows
from .._solvers.whitening import leading_singular_vectors
from .bases import basis_of, may_fill_the_rows, spectral_transform, with_null_space
from .joint import Joint
from .passes import Method
from .scaling import Shape, block_diagonal, column_dots, inverse_scale, places, rounding_of, scaled_rows
from .sparse_blocks import scaled_sparse_rows, sparse_basis
from .variates import Solved, Variates, reported, within_rows


def _to_unit_variance(coordinates: Array, variances: Array, eps: float) -> Array:
    """A row of factors. They are zero where shrinkage has kept a variate without any variance."""
    return inverse_scale(variances, rounding_of(coordinates, eps))[0][..., None, :]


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
    factors = _to_unit_variance(coordinates, column_dots(coordinates, covariances), shape.eps)
    correlations = column_dots(coordinates[..., u], covariances[..., v]) * factors[..., 0, u] * factors[..., 0, v]
    weights, covariances = blocks.weights(coordinates) * factors, blocks.with_columns(covariances) * factors
    of_x = Variates(weights[..., x, u], covariances[..., x, u], covariances[..., x, v], blocks.ranks[0])
    of_y = Variates(weights[..., y, v], covariances[..., y, v], covariances[..., y, u], blocks.ranks[1])
    return reported(of_x, of_y, correlations, converged, joint.margins, joint.sample, shape, rest=_rest(whitened, left))


def _of_rows(shape: Shape, blocks: list[Array], weights: Array, n_obs: Array, shrinkage: Sequence[Any]) -> Solved:
    xp, is_sparse = namespace(weights), isinstance(blocks[0], SparseRows)
    scaled, basis_for = (scaled_sparse_rows, sparse_basis) if is_sparse else (scaled_rows, basis_of)
    rows, margins, sample, _ = scaled(shape, blocks, weights, n_obs, shrinkage)
    (x, x_weights), (y, y_weights) = (basis_for(rows[i], sample.shrinkage[..., i], shape.eps) for i in (0, 1))
    within = [within_rows(z, own.row_axes) if shape.keeps_within else None for z, own in zip(rows, (x, y), strict=True)]
    x, y = x._replace(row_axes=None), y._replace(row_axes=None)

    matrix = whitened = x.whitener.matrix.mT @ (x.scores.mT @ y.scores) @ y.whitener.matrix
    n_confounds = sample.mean.shape[-1] - shape.size
    if may_fill_the_rows(sum(whitened.shape[-2:]) + n_confounds, 2, x.scores.shape[-2]):
        matrix = spectral_transform(whitened, (x, y), (x.whitener.matrix, y.whitener.matrix))
    left, right, converged = leading_singular_vectors(matrix, shape.k)
    if x.null is None and y.null is None:
        a, b = x.whitener.matrix @ left, y.whitener.matrix @ right
    else:
        a, b = with_null_space((x, y), (left, right), shape.eps)
    u, v = x.scores @ a, y.scores @ b
    a = a * _to_unit_variance(a, column_dots(u, u), shape.eps)
    b = b * _to_unit_variance(b, column_dots(v, v), shape.eps)
    u, v = x.scores @ a, y.scores @ b

    def variates(side: int, own_weights: Array, own: Array, other: Array, rank: Array) -> Variates:
        both = (xp.concat([own, other], axis=-1).mT @ rows[side]).mT  # One pass over the rows.
        return Variates(own_weights, both[..., : shape.k], both[..., shape.k :], rank, within[side])

    of_x, of_y = variates(0, x_weights(a), u, v, x.whitener.rank), variates(1, y_weights(b), v, u, y.whitener.rank)
    return reported(of_x, of_y, column_dots(u, v), converged, margins, sample, shape, rest=_rest(whitened, left))


TWO_BLOCKS = Method(_of_joint, _of_rows)
