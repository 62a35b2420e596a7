"""The scaled tests of complete rows, and whether the classical ones would hold without them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._arrays.arrays import (
    Array,
    arange,
    as_float,
    at_least,
    column_products,
    diagonal,
    namespace,
    outer,
)
from .._arrays.control import on_any_sharding, sum_over_rows, when
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._moments.sample import side_by_side
from .._solvers.subspace import generic_basis
from .._solvers.whitening import rank_cutoff, whiten
from .fitted import CanonicalPairs, ScaledTests
from .null_moments import ClusterRows, NullMoments, RowSums, WhiteRows, from_each_step, of_clusters, trailing_sums
from .scaling import Shape, inverse_scale, scaled_moments

_HARMLESS = 0.25  # Of the statistic's standard deviation. A mean that much too high takes a 5% test to 8%.
_EVEN = 0.9  # Of the degrees of freedom. Unrelated normal rows seldom lose 2%, and unequal groups lose up to half.
LEAST_ROWS = 512  # Of a piece, which adds to sums as large as the moments.

_MUCH_WORK = 1e8  # Rows times squared columns, above which a glance at the rows comes first.
_SAMPLED = 400  # Rows of that glance. For normal rows their standard error is under a third of a harmless shift.
_PROBES = 4  # Directions along which the glance sees every row.
_RARELY = 1e4  # A χ²(4) passes 2 log(n times this) in some one of n normal rows about once in 500 tables.


class _Block(NamedTuple):
    """From one block's centred columns, less their ``slopes`` on the confounders, to variates."""

    mean: Array
    slopes: Array | None
    white: Array  # To uncorrelated ones.
    axes: Array  # To the pairs, and then to the white variates less their parts in the pairs.

    def residuals(self, rows: Array, confounds: Array | None) -> Array:
        centred = rows - self.mean[..., None, :]
        return centred if confounds is None else centred - confounds @ self.slopes


class Whitening(NamedTuple):
    """Variates have unit variance with the divisor n."""

    x: _Block
    y: _Block
    confounds: _Block | None
    correlations: Array
    covariance: Array  # Of x and y less the confounders, with the divisor n.
    spare: Array  # The degrees of freedom that the mean and the confounders leave.

    def residuals(self, blocks: Sequence[Array]) -> tuple[Array, Array, Array | None]:
        confounds = None if self.confounds is None else self.confounds.residuals(blocks[2], None)
        return self.x.residuals(blocks[0], confounds), self.y.residuals(blocks[1], confounds), confounds

    def rows(self, blocks: Sequence[Array]) -> WhiteRows:
        (x, y, confounds), k = self.residuals(blocks), self.correlations.shape[-1]
        xp, u, v = namespace(x), x @ self.x.axes, y @ self.y.axes
        middles = (u[..., :k] + v[..., :k]) / xp.sqrt(2 + 2 * self.correlations[..., None, :])
        white = [] if self.confounds is None else [confounds @ self.confounds.white]
        return WhiteRows(u, v, side_by_side([xp.ones_like(middles[..., :1]), *white, middles]))


@kernel
def whitening_of(
    mean: Array, covariance: Array, pairs: CanonicalPairs, bias: Any, *, shape: Shape, spanned: tuple[bool, bool]
) -> Whitening:
    """``bias`` takes the ``covariance`` to the divisor n. A block ``spanned`` by its pairs needs no further axes."""
    xp, p, size = namespace(mean), shape.widths[0], shape.size
    bias = bias + 0 * pairs.n_obs[..., None, None]
    scatter = covariance * bias
    scaled, _, margins, *_ = scaled_moments(shape, mean, scatter, pairs.n_obs, (0.0, 0.0))
    present = as_float(arange(shape.k, scatter), scatter) < xp.minimum(pairs.x_rank, pairs.y_rank)[..., None]

    def whitener(correlation: Array) -> Array:
        return whiten(correlation, rank_cutoff(correlation.shape[-1], shape.eps), shape.eps).matrix

    def block(side: int, own: slice, weights: Array) -> _Block:
        scale, varies, slopes, _ = margins[side]
        axes = weights * scale[..., None] / xp.sqrt(bias)
        axes = white = xp.where(present[..., None, :], axes, 0.0)
        if not spanned[side]:
            white = whitener(scaled[..., own, own])
            axes = side_by_side([axes, white - axes @ (axes.mT @ scaled[..., own, own] @ white)])
        units = (as_float(varies, scale) / scale)[..., None]
        return _Block(mean[..., own], slopes, white * units, axes * units)

    confounds = None
    if scatter.shape[-1] > size:
        inverse_sd = inverse_scale(diagonal(scatter)[..., size:])[0]
        white = whitener(scatter[..., size:, size:] * outer(inverse_sd, inverse_sd)) * inverse_sd[..., None]
        confounds = _Block(mean[..., size:], None, white, white)
    scale = xp.concat([margins[0].scale, margins[1].scale], axis=-1)
    return Whitening(
        x=block(0, slice(0, p), pairs.x_weights),
        y=block(1, slice(p, size), pairs.y_weights),
        confounds=confounds,
        correlations=xp.where(present, pairs.correlations, 0.0),
        covariance=scaled * outer(scale, scale),
        spare=pairs.n_obs - 1 - pairs.internals.confound_rank,
    )


class Piece(NamedTuple):
    """Some rows. Their shares of the weight are columns, as ``RowSums`` takes them."""

    blocks: list[Array]
    shares: Array
    single: Array


def row_sums(whitening: Whitening, piece: Piece) -> RowSums:
    k, width = whitening.correlations.shape[-1], sum(block.shape[-1] for block in piece.blocks)

    def of(some: Piece) -> RowSums:
        return RowSums.of(whitening.rows(some.blocks), some.shares, some.single, k)

    return sum_over_rows(of, piece, 8 * min(width * math.prod(whitening.spare.shape), LEAST_ROWS))


def null_moments_of(whitening: Whitening, piece: Piece, clusters: ClusterRows | None) -> NullMoments:
    if clusters is None:
        return row_sums(whitening, piece).null_moments()
    return of_clusters(whitening.rows(piece.blocks), piece.shares, clusters, whitening.correlations.shape[-1])


def _pillai(whitening: Whitening) -> Array:
    p = whitening.x.mean.shape[-1]
    cross = whitening.covariance[..., :p, p:]
    return trailing_sums((whitening.x.axes.mT @ cross @ whitening.y.axes) ** 2, whitening.correlations.shape[-1])


def _is_harmless(inflation: Array, df: Array, signal: Array) -> Array:
    """Whether the classical test holds with this ratio of its statistic's mean to that of normal theory.

    Pairs that do correlate raise the ratio for normal rows too, by up to twice their Pillai's sum over df.
    """
    df = at_least(df, 1.0)
    slack = _HARMLESS * namespace(df).sqrt(2 / df)
    return (inflation > 1 - slack) & (inflation < 1 + slack + 2 * signal / df)


def tests_from(whitening: Whitening, null: NullMoments, scatter: Array, clustered: bool) -> ScaledTests:
    """``scatter`` is that of the residuals of x and y in the rows, without the variance of their empty cells."""
    xp, p, k = namespace(scatter), whitening.x.mean.shape[-1], whitening.correlations.shape[-1]

    def rank(axes: Array, own: Array) -> Array:
        return (xp.sum(axes * (own @ axes), axis=-2, keepdims=True) @ from_each_step(axes.shape[-1], k, own))[..., 0, :]

    x_rank, y_rank = rank(whitening.x.axes, scatter[..., :p, :p]), rank(whitening.y.axes, scatter[..., p:, p:])
    df = x_rank * y_rank
    pillai, mean = _pillai(whitening), xp.where(null.mean > 0, null.mean, 1.0)
    spare = whitening.spare[..., None] - as_float(arange(k, df), df)
    inflation = mean * spare / xp.where(df > 0, df, 1.0)
    # The degrees of freedom as a share of those of normal rows. Pairs that do correlate lower it for those too.
    evenness = null.df * (1 - x_rank / spare) * (1 - y_rank / spare) / xp.where(df > 0, df, 1.0)
    is_even = evenness * (1 + 8 * at_least(pillai - mean, 0.0) ** 2 / at_least(df, 1.0) ** 1.5) > _EVEN
    needed = ~(_is_harmless(inflation, df, pillai) & is_even) | clustered
    return ScaledTests(pillai / mean * null.df, null.df, inflation, needed)


def _of_complete(whitening: Whitening, piece: Piece, clusters: ClusterRows | None) -> ScaledTests:
    return tests_from(
        whitening, null_moments_of(whitening, piece, clusters), whitening.covariance, clusters is not None
    )


def repays_a_glance(n: int, width: int) -> bool:
    return n * width**2 > _MUCH_WORK and n > 10 * _SAMPLED


def _is_plain_at_a_glance(whitening: Whitening, blocks: list[Array]) -> Array:
    """Whether the rows' lengths in the two blocks are unrelated, at a small part of the cost of measuring them all.

    A sample of rows shows a dependence that runs through them. It would miss a few rows that lie far out, but those
    matter only if they do so in both blocks, so the narrower is searched along a few directions.
    """
    xp, n, (p, q) = namespace(blocks[0]), blocks[0].shape[-2], (block.shape[-1] for block in blocks[:2])

    def lengths(variates: Array) -> Array:
        """Squared, of each column, over their mean."""
        squares = column_products(variates, variates)[..., 0, :]
        return squares / xp.mean(squares, axis=-1, keepdims=True)

    x, y, _ = whitening.residuals([block[..., :: n // _SAMPLED, :] for block in blocks])
    inflation = xp.mean(lengths(whitening.x.white.mT @ x.mT) * lengths(whitening.y.white.mT @ y.mT), axis=-1)

    side, rows = (whitening.x, blocks[0]) if p <= q else (whitening.y, blocks[1])
    probes = generic_basis(_PROBES, side.white.shape[-1], side.white) @ side.white.mT
    probed = xp.astype(probes, rows.dtype) @ rows.mT  # Centring or converting the rows would cost a copy.
    probed = probed - xp.astype(probes @ side.mean[..., None], rows.dtype)
    if whitening.confounds is not None and side.slopes is not None:
        probed = probed - probes @ side.slopes.mT @ whitening.confounds.residuals(blocks[2], None).mT
    is_near = xp.max(lengths(probed), axis=-1) < 2 * math.log(_RARELY * n) / _PROBES
    return is_near & _is_harmless(inflation, p * q + 0 * inflation, _pillai(whitening)[..., 0])


@kernel
def of_complete_rows(whitening: Whitening, piece: Piece, clusters: ClusterRows | None, *, glance: bool) -> ScaledTests:
    def tests(whitening: Whitening, piece: Piece) -> ScaledTests:
        if not glance:
            return _of_complete(whitening, piece, clusters)
        ones = namespace(piece.shares).ones_like(whitening.correlations)
        plain = _is_plain_at_a_glance(*stop_gradient((whitening, piece.blocks)))
        return when(~plain, lambda: _of_complete(whitening, piece, None), ScaledTests(ones, ones, ones, ones < 0))

    return on_any_sharding(tests, whitening, piece)
