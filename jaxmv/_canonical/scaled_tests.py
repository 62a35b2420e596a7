"""The scaled tests of complete rows, and whether the classical ones would hold without them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.arrays import NUMPY, Array, arange, as_float, at_least, column_products, namespace, total
from .._arrays.control import on_any_sharding, sum_over_rows, when
from .._arrays.derivatives import is_constant, stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import eigh
from .._arrays.members import over_members
from .._influence.residuals import orthonormal
from .._moments.sample import side_by_side
from .._solvers.distributions import critical_chi_square
from .._solvers.subspace import generic_basis
from .._solvers.whitening import rank_cutoff, whiten
from .fitted import CanonicalPairs, ScaledTests
from .null_moments import ClusterRows, NullMoments, RowSums, WhiteRows, from_each_step, of_clusters, trailing_squares
from .scaling import Shape, scaled_moments, whiten_covariance

_HARMLESS = 0.25  # Of the statistic's standard deviation. A mean that much too high takes a 5% test to 8%.
_EVEN = 0.9  # Of the degrees of freedom. Unrelated normal rows seldom lose 2%, and unequal groups lose up to half.
LEAST_ROWS = 512  # Of a piece, which adds to sums as large as the moments.

_PERFECT = 1 - 1e-6  # A correlation that shows a column in both blocks. Under a trace it is a pair like any other.
_MANY_PAIRS = 0.25  # Of a block's columns. An eigenproblem then repays the products with the rows that it spares.

_MUCH_WORK = 1e8  # Rows times squared columns, above which the rows are screened first.
_SAMPLED = 400  # Rows of that screening. For normal rows their standard error is under a third of a harmless shift.
_PROBES = 8  # Directions in each block along which it sees every row. A narrower block has fewer.
_FALSE_ALARMS = 0.002  # The share of blocks of normal rows in which some row seems to lie far out.


class _Block(NamedTuple):
    """From one block's centred columns, less their ``slopes`` on the confounders, to variates."""

    mean: Array
    slopes: Array | None
    white: Array  # To uncorrelated ones.
    axes: Array  # To the pairs, and then to the white variates less their parts in the pairs.

    def residuals(self, rows: Array, confounds: Array | None) -> Array:
        centred = rows - self.mean[..., None, :]
        return centred if confounds is None else centred - confounds @ self.slopes


def _by_column(rows: Array, axes: Array) -> Array:
    """The product, with each column in one run of memory. NumPy is slow along a short axis."""
    return (axes.mT @ rows.mT).mT


class Whitening(NamedTuple):
    """Variates have unit variance with the divisor n."""

    x: _Block
    y: _Block
    confounds: _Block | None
    correlations: Array
    pillai: Array  # Of each step.
    ranks: tuple[Array, Array]  # Of what each step tests in x and in y.
    spare: Array  # The degrees of freedom that the mean, the confounders and the earlier pairs leave.
    is_shared: Array | None  # Whether each pair but the last is one column in both blocks, if any is.

    def residuals(self, blocks: Sequence[Array]) -> tuple[Array, Array, Array | None]:
        confounds = None if self.confounds is None else self.confounds.residuals(blocks[2], None)
        return self.x.residuals(blocks[0], confounds), self.y.residuals(blocks[1], confounds), confounds

    def rows(self, blocks: Sequence[Array]) -> WhiteRows:
        (x, y, confounds), k = self.residuals(blocks), self.correlations.shape[-1]
        u, v = _by_column(x, self.x.axes), _by_column(y, self.y.axes)
        middles = (u[..., : k - 1] + v[..., : k - 1]) * (2 + 2 * self.correlations[..., None, : k - 1]) ** -0.5
        white = u[..., :0] if self.confounds is None else _by_column(confounds, self.confounds.white)
        shared = middles[..., :0] if self.is_shared is None else middles * self.is_shared[..., None, :]
        return WhiteRows(u, v, white, middles, shared)


def _beyond_pairs(white: Array, pairs: Array, covariance: Array) -> Array:
    """The white variates less their parts in the pairs. Where shapes may change, only as many as are left."""
    rest = white - pairs @ (pairs.mT @ covariance @ white)
    if not is_constant(rest) or pairs.shape[-1] < _MANY_PAIRS * rest.shape[-1]:
        return rest
    values, vectors = eigh(rest.mT @ covariance @ rest)  # Zeros and ones.
    return rest @ vectors[..., (values > 0.5).reshape(-1, values.shape[-1]).any(axis=0)]


@kernel
def whitening_of(
    mean: Array, covariance: Array, pairs: CanonicalPairs, bias: Any, *, shape: Shape, spanned: tuple[bool, bool]
) -> Whitening:
    """``bias`` takes the ``covariance`` to the divisor n. A block ``spanned`` by its pairs needs no further axes."""
    xp, size, internals = namespace(mean), shape.size, pairs.internals
    bias = bias + 0 * pairs.n_obs[..., None, None]
    step = as_float(arange(shape.k, mean), mean)
    present = step < xp.minimum(pairs.x_rank, pairs.y_rank)[..., None]
    correlations, n_pairs = xp.where(present, pairs.correlations, 0.0), from_each_step(as_float(present, mean), shape.k)
    scaled = None if all(spanned) else scaled_moments(shape, mean, covariance * bias, pairs.n_obs, (0.0, 0.0))

    def block(side: int, weights: Array, slopes: Array | None) -> tuple[_Block, Array]:
        """Also the rank of what each step tests."""
        own, axes = shape.places[side], xp.where(present[..., None, :], weights / xp.sqrt(bias), 0.0)
        if scaled is None or spanned[side]:
            return _Block(mean[..., own], slopes, axes, axes), n_pairs
        correlation, factors = scaled.matrix[..., own, own], scaled.factors[..., own, None]
        white = whiten(correlation, rank_cutoff(correlation.shape[-1], shape.eps), shape.eps).matrix
        rest = _beyond_pairs(white, axes * scaled.margins[side].scale[..., None], correlation)
        rank = n_pairs + total(rest * (correlation @ rest))[..., None]
        return _Block(mean[..., own], slopes, white * factors, side_by_side([axes, rest * factors])), rank

    x, x_rank = block(0, pairs.x_weights, internals.x_slopes)
    y, y_rank = block(1, pairs.y_weights, internals.y_slopes)
    if scaled is None:
        pillai = from_each_step(correlations**2, shape.k)
    else:  # Of the very axes that the rows are measured along, which can lack a direction that the fit had.
        a, b = (own.axes * margins.scale[..., None] for own, margins in zip((x, y), scaled.margins, strict=True))
        pillai = trailing_squares(a.mT @ scaled.matrix[..., shape.places[0], shape.places[1]] @ b, shape.k)
    confounds = None
    if covariance.shape[-1] > size:
        white = whiten_covariance(covariance[..., size:, size:] * bias, shape.eps).matrix
        confounds = _Block(mean[..., size:], None, white, white)
    spare = (pairs.n_obs - 1 - internals.confound_rank)[..., None] - step
    is_shared = None
    if is_constant(correlations) and (correlations > _PERFECT).any():
        is_shared = correlations[..., :-1] > _PERFECT
    return Whitening(x, y, confounds, correlations, pillai, (x_rank, y_rank), spare, is_shared)


class Piece(NamedTuple):
    """Some rows. Their shares of the weight are columns, as ``RowSums`` takes them."""

    blocks: list[Array]
    shares: Array
    single: Array


def row_sums(whitening: Whitening, piece: Piece) -> RowSums:
    xp, (*batch, k), n = namespace(piece.shares), whitening.correlations.shape, piece.shares.shape[-2]
    width = sum(block.shape[-1] for block in piece.blocks)

    def of_members(given: tuple[Whitening, Piece], _: None) -> RowSums:
        members, rows = given
        # A piece's dozen working arrays stay in the cache, unless its sums would cost more than its rows.
        size = min(32 * width * math.prod(members.spare.shape[:-1]), 8 * LEAST_ROWS)
        return sum_over_rows(
            lambda some: RowSums.of(members.rows(some.blocks), some.shares, some.single, k), rows, size
        )

    if xp is not NUMPY or not batch:
        return of_members((whitening, piece), None)
    piece = jax.tree.map(lambda a: np.broadcast_to(a, (*batch, *a.shape[-2:])), piece)
    return over_members(of_members, tuple(batch), (whitening, piece), None, 16 * min(n, LEAST_ROWS) * width)


def _is_harmless(inflation: Array, df: Array, signal: Array) -> Array:
    """Whether the classical test holds with this ratio of its statistic's mean to that of normal theory.

    Pairs that do correlate raise the ratio for normal rows too, by up to twice their Pillai's sum over df.
    """
    df = at_least(df, 1.0)
    slack = _HARMLESS * namespace(df).sqrt(2 / df)
    return (inflation > 1 - slack) & (inflation < 1 + slack + 2 * signal / df)


def tests_from(whitening: Whitening, null: NullMoments, clustered: bool) -> ScaledTests:
    xp, pillai, spare, (x_rank, y_rank) = namespace(null.mean), whitening.pillai, whitening.spare, whitening.ranks
    df, mean = x_rank * y_rank, xp.where(null.mean > 0, null.mean, 1.0)
    inflation = mean * spare / xp.where(df > 0, df, 1.0)
    # The degrees of freedom as a share of those of normal rows. Pairs that do correlate lower it for those too.
    evenness = null.df * (1 - x_rank / spare) * (1 - y_rank / spare) / xp.where(df > 0, df, 1.0)
    is_even = evenness * (1 + 8 * at_least(pillai - mean, 0.0) ** 2 / at_least(df, 1.0) ** 1.5) > _EVEN
    needed = ~(_is_harmless(inflation, df, pillai) & is_even) | clustered
    return ScaledTests(pillai / mean * null.df, null.df, inflation, needed)


def tests_of_rows(whitening: Whitening, piece: Piece, clusters: ClusterRows | None) -> ScaledTests:
    if clusters is None:
        return tests_from(whitening, row_sums(whitening, piece).null_moments(), False)
    null = of_clusters(
        whitening.rows(piece.blocks), piece.shares, piece.single, clusters, whitening.correlations.shape[-1]
    )
    return tests_from(whitening, null, True)


def repays_screening(n: int, width: int) -> bool:
    return n * width**2 > _MUCH_WORK and n > 10 * _SAMPLED


def _passes_screening(whitening: Whitening, blocks: list[Array]) -> Array:
    """Whether the rows' lengths in the two blocks are unrelated, at a small part of the cost of measuring them all.

    A sample of rows shows a dependence that runs through them. It would miss a few rows that lie far out, so both
    blocks are searched for those along a few directions. Far out in one, a row need hardly stand out in the other.
    """
    xp, n, (p, q) = namespace(blocks[0]), blocks[0].shape[-2], (block.shape[-1] for block in blocks[:2])

    def lengths(variates: Array) -> Array:
        """Squared, of each column, over their mean."""
        squares = column_products(variates, variates)[..., 0, :]
        return squares / xp.mean(squares, axis=-1, keepdims=True)

    x, y, _ = whitening.residuals([block[..., :: n // _SAMPLED, :] for block in blocks])
    inflation = xp.mean(lengths(whitening.x.white.mT @ x.mT) * lengths(whitening.y.white.mT @ y.mT), axis=-1)

    def is_near(side: _Block, rows: Array) -> Array:
        """Along orthonormal directions of the white variates, a normal row's squared length is χ²."""
        n_probes = min(_PROBES, side.white.shape[-1])
        directions = generic_basis(n_probes, side.white.shape[-1], side.white)
        probes = orthonormal(directions.mT).mT @ side.white.mT
        probed = xp.astype(probes, rows.dtype) @ rows.mT  # Centring or converting the rows would cost a copy.
        probed = probed - xp.astype(probes @ side.mean[..., None], rows.dtype)
        if whitening.confounds is not None and side.slopes is not None:
            probed = probed - probes @ side.slopes.mT @ whitening.confounds.residuals(blocks[2], None).mT
        return xp.max(lengths(probed), axis=-1) < critical_chi_square(_FALSE_ALARMS / n, n_probes) / n_probes

    are_near = is_near(whitening.x, blocks[0]) & is_near(whitening.y, blocks[1])
    return are_near & _is_harmless(inflation, p * q + 0 * inflation, whitening.pillai[..., 0])


@kernel
def of_complete_rows(whitening: Whitening, piece: Piece, clusters: ClusterRows | None, *, screen: bool) -> ScaledTests:
    def tests(whitening: Whitening, piece: Piece) -> ScaledTests:
        if not screen:
            return tests_of_rows(whitening, piece, clusters)
        ones = namespace(piece.shares).ones_like(whitening.correlations)
        plain = _passes_screening(*stop_gradient((whitening, piece.blocks)))
        return when(~plain, lambda: tests_of_rows(whitening, piece, None), ScaledTests(ones, ones, ones, ones < 0))

    return on_any_sharding(tests, whitening, piece)
