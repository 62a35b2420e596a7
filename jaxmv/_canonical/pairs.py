"""The kernels of CCA: from the joint covariance, or from the rows where that would lose digits or be too large.

Each block is standardised, and has the metric M = (1 − c) R + c I for its shrinkage c. The pairs are the singular
vectors of the cross-correlation after whitening both metrics.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, diagonal, epsilon, eye, namespace, nan_unless, outer
from .._arrays.control import on_any_sharding, when
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._moments.moments import Moments
from .._rotation.arrangement import signs
from .._solvers.matrix_functions import reciprocal_root, root
from .._solvers.whitening import Whitener, leading_singular_vectors, rank_cutoff, whiten
from .bases import Basis, basis_of, beyond_the_span, may_crowd, shrunken, spread_apart
from .fitted import CanonicalInternals, CanonicalPairs


class Shape(NamedTuple):
    p: int
    q: int
    k: int
    eps: float  # The rounding unit of the caller's data.


class Solved(NamedTuple):
    """The pairs, with what explains a failure to find them."""

    pairs: CanonicalPairs
    crowded: Array  # Whether unshrunk blocks fill the space of the rows, and so correlate perfectly whatever the data.
    varies: Array  # Whether each column of x and y has any variance left after the confounders.


class _Sample(NamedTuple):
    """All with the batch axes of the result."""

    mean: Array  # Of x, y and any confounders.
    n_obs: Array
    shrinkage: Array  # (..., 2).
    confound_rank: Array

    @classmethod
    def of(cls, mean: Array, n_obs: Array, shrinkage: tuple[Any, Any], confound_rank: Array) -> "_Sample":
        xp = namespace(mean)
        zero = xp.zeros_like(stop_gradient(mean[..., 0]))
        both = xp.concat([c + zero[..., None] for c in shrinkage], axis=-1)
        return cls(mean, n_obs + zero, both, confound_rank + zero)


class _ByMatrices(NamedTuple):
    """Coordinates for a block's weights, known through matrices of the order of the variables."""

    axes: Array  # From coordinates to the weights of the standardised variables.
    gram: Array  # The covariance of the coordinates' variates.
    with_x: Array  # Their covariance with the standardised x.
    with_y: Array

    def weights(self, a: Array) -> Array:
        return self.axes @ a

    def variance(self, a: Array) -> Array:
        return namespace(a).sum(a * (self.gram @ a), axis=-2)

    def loadings(self, a: Array) -> tuple[Array, Array]:
        return self.with_x @ a, self.with_y @ a


class _ByRows(NamedTuple):
    """The same, known through the rows."""

    basis: Basis
    weights: Callable[[Array], Array]
    x: Array  # Standardised.
    y: Array

    def variance(self, a: Array) -> Array:
        return namespace(a).sum((self.basis.scores @ a) ** 2, axis=-2)

    def loadings(self, a: Array) -> tuple[Array, Array]:
        variates = self.basis.scores @ a
        return self.x.mT @ variates, self.y.mT @ variates

    def as_matrices(self) -> _ByMatrices:
        scores = self.basis.scores
        axes = self.weights(eye(scores.shape[-1], scores))
        return _ByMatrices(axes, scores.mT @ scores, self.x.mT @ scores, self.y.mT @ scores)


class _Block(NamedTuple):
    whitener: Whitener
    scale: Array
    varies: Array  # Whether each column has any variance left after the confounders.
    slopes: Array | None
    coordinates: _ByMatrices | _ByRows

    @property
    def basis(self) -> Basis | None:
        return self.coordinates.basis if isinstance(self.coordinates, _ByRows) else None

    @property
    def n_confounds(self) -> int:
        return 0 if self.slopes is None else self.slopes.shape[-2]

    def without_rows(self) -> "_Block":
        assert isinstance(self.coordinates, _ByRows)
        return self._replace(coordinates=self.coordinates.as_matrices())


class _Problem(NamedTuple):
    x: _Block
    y: _Block
    cross: Array  # The covariance between the variates of their coordinates.
    sample: _Sample


def _inverse_scale(variances: Array, least: Array | float = 0.0) -> tuple[Array, Array]:
    varies = stop_gradient(variances) > least
    return reciprocal_root(variances, varies), varies


def _solve(problem: _Problem, shape: Shape) -> Solved:
    x, y, cross, sample = problem
    xp, shrinkage = namespace(cross), sample.shrinkage
    whitened = x.whitener.matrix.mT @ cross @ y.whitener.matrix
    spread = whitened
    if x.basis and y.basis and sum(whitened.shape[-2:]) + x.n_confounds >= x.basis.scores.shape[-2]:
        spread = spread_apart(whitened, (x.basis, y.basis), (x.whitener.matrix, y.whitener.matrix))
    left, right, converged = leading_singular_vectors(spread, shape.k)
    if x.basis and y.basis and (x.basis.null is not None or y.basis.null is not None):
        a, b = beyond_the_span((x.basis, y.basis), (left, right), shape.eps)
    else:
        a, b = x.whitener.matrix @ left, y.whitener.matrix @ right

    def unit_weights(block: _Block, own: Array) -> tuple[Array, Array]:
        """Coordinates and weights for variates of unit variance, or zeros where shrinkage has kept one without any."""
        rounding = shape.eps * (xp.sum(stop_gradient(own) ** 2, axis=-2) + 64 * shape.eps)
        own = own * _inverse_scale(block.coordinates.variance(own), rounding)[0][..., None, :]
        return own, block.coordinates.weights(own) / block.scale[..., None]

    (a, x_weights), (b, y_weights) = unit_weights(x, a), unit_weights(y, b)
    x_loadings, y_cross = x.coordinates.loadings(a)
    x_cross, y_loadings = y.coordinates.loadings(b)
    flips, correlations = signs(x_loadings)[..., None, :], xp.sum(a * (cross @ b), axis=-2)
    correlations = xp.where(stop_gradient(correlations) > 1, 1.0, correlations)
    correlations = xp.where(stop_gradient(correlations) < 0, 0.0, correlations)

    spare, plain = sample.n_obs - 1 - sample.confound_rank, stop_gradient(shrinkage) == 0
    used = x.whitener.rank * as_float(plain[..., 0], spare) + y.whitener.rank * as_float(plain[..., 1], spare)
    crowded = (used > spare + 1e-6) | (used > spare - 1e-6) & (plain[..., 0] != plain[..., 1])
    varies = xp.concat([x.varies, y.varies], axis=-1)
    is_valid = xp.all(varies, axis=-1) & ~crowded & xp.all((shrinkage >= 0) & (shrinkage <= 1), axis=-1)

    def reported(columns: Array) -> Array:
        return nan_unless(is_valid, columns * flips)

    mean, size = sample.mean, shape.p + shape.q
    internals = CanonicalInternals(
        confound_mean=mean[..., size:] if mean.shape[-1] > size else None,
        confound_rank=sample.confound_rank,
        x_slopes=x.slopes,
        y_slopes=y.slopes,
        rest=whitened - left @ (left.mT @ whitened) if shape.k < min(whitened.shape[-2:]) else None,
    )
    pairs = CanonicalPairs(
        correlations=nan_unless(is_valid, correlations),
        x_weights=reported(x_weights),
        y_weights=reported(y_weights),
        x_loadings=reported(x_loadings),
        y_loadings=reported(y_loadings),
        x_cross_loadings=reported(x_cross),
        y_cross_loadings=reported(y_cross),
        x_mean=mean[..., : shape.p],
        y_mean=mean[..., shape.p : size],
        x_rank=x.whitener.rank,
        y_rank=y.whitener.rank,
        n_obs=sample.n_obs,
        shrinkage=shrinkage,
        converged=converged & is_valid,
        internals=internals,
    )
    return Solved(pairs, crowded, varies)


def _of_moments(
    shape: Shape, mean: Array, covariance: Array, n_obs: Array, shrinkage: tuple[Any, Any]
) -> tuple[_Problem, Array]:
    """The variables are x, y and any confounders. Also returns whether the rows would give more digits."""
    xp, (p, q, _, eps) = namespace(covariance), shape
    finite = xp.isfinite(xp.sum(stop_gradient(covariance), axis=(-2, -1)))
    covariance, size = xp.where(finite[..., None, None], covariance, 0.0), p + q
    before, rough, slopes, rank = stop_gradient(diagonal(covariance))[..., :size], ~finite & finite, None, 0.0
    if covariance.shape[-1] > size:
        inverse_sd = _inverse_scale(diagonal(covariance)[..., size:])[0]
        nuisance = covariance[..., size:, size:] * outer(inverse_sd, inverse_sd)
        matrix, rank, rough = whiten(nuisance, rank_cutoff(nuisance.shape[-1], eps), eps)
        matrix = matrix * inverse_sd[..., None]
        explained = matrix.mT @ covariance[..., size:, :size]
        covariance, slopes = covariance[..., :size, :size] - explained.mT @ explained, matrix @ explained
        rough = rough | xp.any(stop_gradient(diagonal(covariance)) < eps ** (1 / 3) * before, axis=-1)
    sample = _Sample.of(mean, n_obs, shrinkage, rank)
    inverse_sd, varies = _inverse_scale(diagonal(covariance), 64 * eps * before)
    correlation, scale = covariance * outer(inverse_sd, inverse_sd), root(diagonal(covariance), varies)

    def block(where: slice, side: int) -> _Block:
        own = correlation[..., where, where]
        whitener = whiten(shrunken(own, sample.shrinkage[..., side]), rank_cutoff(own.shape[-1], eps), eps)
        own_slopes = None if slopes is None else slopes[..., where]
        identity = xp.broadcast_to(eye(own.shape[-1], own), own.shape)
        coordinates = _ByMatrices(identity, own, correlation[..., :p, where], correlation[..., p:, where])
        return _Block(whitener, scale[..., where], varies[..., where], own_slopes, coordinates)

    x, y = block(slice(0, p), 0), block(slice(p, size), 1)
    filled = x.whitener.rank + y.whitener.rank + rank >= stop_gradient(n_obs)
    rough = rough | filled & may_crowd(sample.shrinkage)
    return _Problem(x, y, correlation[..., :p, p:], sample), (rough | x.whitener.rough | y.whitener.rough) & finite


class _Columns(NamedTuple):
    """A block's centred rows, in columns of unit length."""

    z: Array
    inverse_sd: Array
    varies: Array
    slopes: Array | None = None  # On the confounders that were removed.

    @classmethod
    def of(cls, rows: Array, least: Array) -> "_Columns":
        inverse_sd, varies = _inverse_scale(namespace(rows).sum(rows * rows, axis=-2), least)
        return cls(rows * inverse_sd[..., None, :], inverse_sd, varies)


def _of_rows(shape: Shape, blocks: list[Array], weights: Array, n_obs: Array, shrinkage: tuple[Any, Any]) -> _Problem:
    xp, eps = namespace(weights), shape.eps
    share = (weights / xp.sum(weights, axis=-1, keepdims=True))[..., None, :]
    # A weight of zero has no root to differentiate, so it is given one far below rounding.
    roots = xp.sqrt((share + epsilon(share) ** 1.5 / share.shape[-1]) * (n_obs / (n_obs - 1))[..., None, None]).mT
    means, rows = [], []
    for block in blocks:
        shift = stop_gradient(share) @ stop_gradient(block)
        finite = xp.isfinite(shift)  # A column that is not finite counts as constant.
        block, shift = xp.where(finite, block, 0.0), xp.where(finite, shift, 0.0)
        offset = share @ (block - shift)
        means.append((shift + offset)[..., 0, :])
        rows.append(((block - shift) - offset) * roots)

    rounding = [(epsilon(share) * stop_gradient(mean)) ** 2 / 16 for mean in means]
    nuisance, rank = None, 0.0
    if len(rows) > 2:
        confounders = _Columns.of(rows[2], rounding[2])
        confounds, to_slopes = basis_of(confounders.z, xp.zeros_like(share[..., 0, 0]), eps)
        nuisance, rank = confounds.scores @ confounds.whitener.matrix, confounds.whitener.rank
    batch = xp.broadcast_arrays(*(mean[..., :1] for mean in means))[0].shape[:-1]
    sample = _Sample.of(
        xp.concat([xp.broadcast_to(a, (*batch, a.shape[-1])) for a in means], axis=-1), n_obs, shrinkage, rank
    )

    def adjusted(side: int) -> _Columns:
        z, least = rows[side], rounding[side]
        if nuisance is None:
            return _Columns.of(z, least)
        explained, least = nuisance.mT @ z, least + eps ** (4 / 3) * xp.sum(stop_gradient(z) ** 2, axis=-2)
        slopes = to_slopes(confounds.whitener.matrix @ explained) * confounders.inverse_sd[..., None]
        return _Columns.of(z - nuisance @ explained, least)._replace(slopes=slopes)

    x, y = adjusted(0), adjusted(1)

    def block_of(own: _Columns, side: int) -> tuple[_Block, Array]:
        basis, to_weights = basis_of(own.z, sample.shrinkage[..., side], eps)
        varies = xp.broadcast_to(own.varies, (*batch, own.varies.shape[-1]))
        scale = 1 / xp.where(varies, own.inverse_sd, 1.0)
        return _Block(basis.whitener, scale, varies, own.slopes, _ByRows(basis, to_weights, x.z, y.z)), basis.scores

    (x_block, x_scores), (y_block, y_scores) = block_of(x, 0), block_of(y, 1)
    return _Problem(x_block, y_block, x_scores.mT @ y_scores, sample)


@kernel
def from_moments(
    mean: Array, covariance: Array, n_obs: Array, shrinkage: tuple[Any, Any], *, shape: Shape
) -> tuple[Solved, Array]:
    """Also returns whether the rows would give more digits."""
    problem, rough = _of_moments(shape, mean, covariance, n_obs, shrinkage)
    return _solve(problem, shape), rough


@kernel
def from_rows(weights: Array, blocks: list[Array], n_obs: Array, shrinkage: tuple[Any, Any], *, shape: Shape) -> Solved:
    return on_any_sharding(lambda *args: _solve(_of_rows(shape, *args), shape), blocks, weights, n_obs, shrinkage)


@kernel
def from_either(
    joint: Moments, weights: Array, blocks: list[Array], n_obs: Array, shrinkage: tuple[Any, Any], *, shape: Shape
) -> Solved:
    """From the moments, or from their rows for the members of a batch to which those give more digits."""
    xp = namespace(weights)
    problem, rough = _of_moments(shape, joint.mean, joint.covariance, joint.n_obs, shrinkage)
    blocks = [xp.broadcast_to(block, (*rough.shape, *block.shape[-2:])) for block in blocks]
    if joint.mean.shape[-1] >= weights.shape[-1]:  # Blocks that fill the space of the rows need them to the end.
        return when(rough, lambda: from_rows(weights, blocks, n_obs, shrinkage, shape=shape), _solve(problem, shape))

    def reduced(*args: Any) -> _Problem:
        x, y, cross, sample = _of_rows(shape, *args)
        return _Problem(x.without_rows(), y.without_rows(), cross, sample)

    return _solve(when(rough, lambda: on_any_sharding(reduced, blocks, weights, n_obs, shrinkage), problem), shape)
