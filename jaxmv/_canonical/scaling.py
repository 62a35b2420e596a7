"""The blocks of a CCA, of two views or more, with their confounders removed and their columns scaled."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, at_least, column_products, diagonal, epsilon, eye, full, namespace, outer
from .._arrays.control import any_true
from .._arrays.derivatives import is_constant, stop_gradient
from .._solvers.matrix_functions import reciprocal_root, root
from .._solvers.whitening import Whitener, rank_cutoff, whiten
from .bases import basis_of


def places(widths: Sequence[int]) -> list[slice]:
    """Of each block, when they stand side by side."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]


def block_diagonal(matrices: Sequence[Array]) -> Array:
    xp, columns = namespace(matrices[0]), places([matrix.shape[-1] for matrix in matrices])
    strips = []
    for matrix, own in zip(matrices, columns, strict=True):
        before, after = (full((*matrix.shape[:-1], n), 0.0, matrix) for n in (own.start, columns[-1].stop - own.stop))
        strips.append(xp.concat([before, matrix, after], axis=-1))
    return xp.concat(strips, axis=-2)


class Shape(NamedTuple):
    """What is static in a kernel."""

    widths: tuple[int, ...]  # Of the blocks, without any confounders.
    k: int
    eps: float  # The rounding unit of the caller's data.
    standardized: tuple[bool, ...] = (True, True)
    ignores_constants: bool = False
    keeps_within: bool = False  # Whether a fit of rows is to hold the covariance within each block.

    @property
    def size(self) -> int:
        return sum(self.widths)

    @property
    def places(self) -> list[slice]:
        return places(self.widths)


class Sample(NamedTuple):
    """All with the batch axes of the result."""

    mean: Array  # Of the blocks and any confounders.
    n_obs: Array
    shrinkage: Array  # (..., blocks).
    confound_rank: Array

    @classmethod
    def of(cls, mean: Array, n_obs: Array, shrinkage: Sequence[Any], confound_rank: Array) -> "Sample":
        xp = namespace(mean)
        zero = xp.zeros_like(stop_gradient(mean[..., 0]))
        by_block = xp.concat([c + zero[..., None] for c in shrinkage], axis=-1)
        return cls(mean, n_obs + zero, by_block, confound_rank + zero)


class Margins(NamedTuple):
    """Of one block's columns, once the confounders are removed."""

    scale: Array  # Their standard deviations; one where they do not vary.
    varies: Array
    slopes: Array | None  # On the confounders.
    sizes: Array | None  # The standard deviations that they are scaled to, unless those are one.

    @classmethod
    def of(cls, scale: Array, varies: Array, slopes: Array | None, standardized: bool) -> "Margins":
        """Without standardising, a block has one unit, in which its mean variance is one."""
        if standardized:
            return cls(scale, varies, slopes, None)
        xp, counted = namespace(scale), as_float(varies, scale)
        shares = counted / at_least(xp.sum(counted, axis=-1, keepdims=True), 1.0)
        mean_variance = xp.sum(shares * scale * scale, axis=-1, keepdims=True)
        return cls(scale, varies, slopes, scale / root(mean_variance, stop_gradient(mean_variance) > 0))

    @property
    def units(self) -> Array:
        """What each column is divided by."""
        return self.scale if self.sizes is None else self.scale / self.sizes

    @property
    def factors(self) -> Array:
        """What each column is multiplied by: zero if it does not vary."""
        return as_float(self.varies, self.scale) / self.units

    @property
    def n_varying(self) -> Array:
        return namespace(self.scale).sum(as_float(self.varies, stop_gradient(self.scale)), axis=-1)


def column_dots(a: Array, b: Array) -> Array:
    return column_products(a, b)[..., 0, :]


def rounding_of(coordinates: Array, eps: float) -> Array:
    """The variance up to which a variate with these coefficients, on columns of about unit variance, has none."""
    frozen = stop_gradient(coordinates)
    return eps * (column_dots(frozen, frozen) + 64 * eps)


def inverse_scale(variances: Array, least: Array | float = 0.0) -> tuple[Array, Array]:
    """The reciprocal standard deviations, and a mask of the variances above ``least``. The others get zero."""
    varies = stop_gradient(variances) > least
    return reciprocal_root(variances, varies), varies


def whiten_covariance(covariance: Array, eps: float) -> Whitener:
    inverse_sd = inverse_scale(diagonal(covariance))[0]
    found = whiten(covariance * outer(inverse_sd, inverse_sd), rank_cutoff(covariance.shape[-1], eps), eps)
    return found._replace(matrix=found.matrix * inverse_sd[..., None])


class ScaledMoments(NamedTuple):
    matrix: Array  # The covariance of the scaled blocks.
    factors: Array  # That scaled their columns.
    margins: list[Margins]
    sample: Sample
    ill_conditioned: Array  # Whether the rows would give more digits.
    finite: Array


def scaled_moments(
    shape: Shape, mean: Array, covariance: Array, n_obs: Array, shrinkage: Sequence[Any]
) -> ScaledMoments:
    """The variables are the blocks and any confounders."""
    xp, eps, size = namespace(covariance), shape.eps, shape.size
    finite = xp.isfinite(xp.sum(stop_gradient(covariance), axis=(-2, -1)))
    covariance = xp.where(finite[..., None, None], covariance, 0.0)
    before, ill_conditioned, slopes, rank = stop_gradient(diagonal(covariance))[..., :size], ~finite & finite, None, 0.0
    if covariance.shape[-1] > size:
        matrix, rank, ill_conditioned = whiten_covariance(covariance[..., size:, size:], eps)
        explained = matrix.mT @ covariance[..., size:, :size]
        covariance, slopes = covariance[..., :size, :size] - explained.mT @ explained, matrix @ explained
        nearly_explained = stop_gradient(diagonal(covariance)) < eps ** (1 / 3) * before
        ill_conditioned = ill_conditioned | xp.any(nearly_explained, axis=-1)
    variances = diagonal(covariance)
    inverse_sd, varies = inverse_scale(variances, 64 * eps * before)
    scale = root(variances, varies)

    margins = [
        Margins.of(scale[..., own], varies[..., own], None if slopes is None else slopes[..., own], standardized)
        for own, standardized in zip(shape.places, shape.standardized, strict=True)
    ]
    if not all(shape.standardized):
        inverse_sd = xp.concat([own.factors for own in margins], axis=-1)
    scaled = covariance * outer(inverse_sd, inverse_sd)
    return ScaledMoments(scaled, inverse_sd, margins, Sample.of(mean, n_obs, shrinkage, rank), ill_conditioned, finite)


class ScaledRows(NamedTuple):
    rows: list[Array]  # Centred, and such that their products are covariances of the scaled columns.
    margins: list[Margins]
    sample: Sample
    nuisance: Array | None = None  # An orthonormal basis of the confounders, with zeros beyond their rank.


def _rescaled(scratch: Array, factors: Array, offset: Array | None = None) -> Array:
    """(scratch − offset) × factors. NumPy overwrites ``scratch``: a fresh array costs more than the arithmetic."""
    if not is_constant(scratch) or np.broadcast_shapes(scratch.shape, factors.shape) != scratch.shape:
        return (scratch if offset is None else scratch - offset) * factors
    if offset is not None:
        scratch -= offset
    scratch *= factors
    return scratch


class _Centred(NamedTuple):
    mean: Array
    rows: Array  # Weighted, so that their products are covariances.

    @property
    def rounding(self) -> Array:
        """The variance that a constant column may seem to have."""
        return (epsilon(self.rows) * stop_gradient(self.mean)) ** 2 / 16


def _centred(blocks: list[Array], weights: Array, n_obs: Array, *, by_column: bool = True) -> list[_Centred]:
    """A column that is not finite counts as constant. Unless ``by_column``, so does the rest of its block."""
    xp, found = namespace(weights), []
    share = (weights / xp.sum(weights, axis=-1, keepdims=True))[..., None, :]
    # A weight of zero has no root to differentiate, so it is given one far below rounding.
    least = 0.0 if is_constant(share) else epsilon(share) ** 1.5 / share.shape[-1]
    roots = xp.sqrt((share + least) * (n_obs / (n_obs - 1))[..., None, None]).mT
    for block in blocks:
        shift = stop_gradient(share) @ stop_gradient(block)
        finite = xp.isfinite(shift) if by_column else xp.all(xp.isfinite(shift), axis=-1, keepdims=True)
        if any_true(~finite):
            block, shift = xp.where(finite, block, 0.0), xp.where(finite, shift, 0.0)
        shifted = block - shift
        offset = share @ shifted  # What rounding left of the mean.
        found.append(_Centred((shift + offset)[..., 0, :], _rescaled(shifted, roots, offset)))
    return found


def is_degenerate(ranks: tuple[Array, Array], shrinkage: tuple[Array, Array], spare: Array) -> Array:
    """Whether two blocks fill the ``spare`` dimensions of the rows, and so correlate perfectly whatever the data."""
    x_plain, y_plain = (stop_gradient(c) == 0 for c in shrinkage)
    used = ranks[0] * as_float(x_plain, spare) + ranks[1] * as_float(y_plain, spare)
    excess = used - spare  # The margin would be lost if it were added to a large number.
    return (excess > 1e-6) | (excess > -1e-6) & (x_plain != y_plain)


def degenerate_pairs(ranks: Array, shrinkage: Array, n_obs: Array) -> Array:
    """``is_degenerate`` for each two of the blocks along the last axis."""
    spare = stop_gradient(n_obs)[..., None, None] - 1
    both_ranks, both_shrinkages = ((a[..., :, None], a[..., None, :]) for a in (ranks, shrinkage))
    return is_degenerate(both_ranks, both_shrinkages, spare) & (eye(ranks.shape[-1], ranks) == 0)


def scaled_rows(
    shape: Shape, blocks: list[Array], weights: Array, n_obs: Array, shrinkage: Sequence[Any]
) -> ScaledRows:
    """Any confounders are the last of the ``blocks``."""
    xp, eps, m = namespace(weights), shape.eps, len(shape.widths)
    # A constant column leaves no answer or, where those are ignored, a block that is wholly constant does.
    parts = _centred(blocks, weights, n_obs, by_column=not shape.ignores_constants)
    (means, rows), rounding = zip(*parts, strict=True), [part.rounding for part in parts]
    nuisance, rank = None, 0.0
    if len(rows) > m:
        to_unit_length = inverse_scale(column_dots(rows[m], rows[m]), rounding[m])[0]
        confounds, to_slopes = basis_of(rows[m] * to_unit_length[..., None, :], xp.zeros_like(weights[..., 0]), eps)
        nuisance, rank = confounds.scores @ confounds.whitener.matrix, confounds.whitener.rank
    batch = xp.broadcast_arrays(*(mean[..., :1] for mean in means))[0].shape[:-1]

    def batched(a: Array) -> Array:
        return xp.broadcast_to(a, (*batch, a.shape[-1]))

    def adjusted(side: int) -> tuple[Array, Margins]:
        z, least, slopes = rows[side], rounding[side], None
        if nuisance is not None:
            explained, least = nuisance.mT @ z, least + eps ** (4 / 3) * stop_gradient(column_dots(z, z))
            slopes = to_slopes(confounds.whitener.matrix @ explained) * to_unit_length[..., None]
            z = z - nuisance @ explained
        inverse_sd, varies = inverse_scale(column_dots(z, z), least)
        scale = 1 / xp.where(batched(varies), inverse_sd, 1.0)
        margins = Margins.of(scale, batched(varies), slopes, shape.standardized[side])
        factors = inverse_sd if margins.sizes is None else inverse_sd * margins.sizes
        return _rescaled(z, factors[..., None, :]), margins

    scaled, margins = zip(*map(adjusted, range(m)), strict=True)
    sample = Sample.of(xp.concat(list(map(batched, means)), axis=-1), n_obs, shrinkage, rank)
    return ScaledRows(list(scaled), list(margins), sample, nuisance)
