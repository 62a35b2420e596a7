"""Both blocks with their confounders removed and their columns scaled, and the way from there back to a result."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    arange,
    as_float,
    at_least,
    column_products,
    diagonal,
    epsilon,
    is_array,
    namespace,
    nan_unless,
    outer,
)
from .._arrays.control import any_true
from .._arrays.derivatives import is_constant, stop_gradient
from .._rotation.arrangement import signs
from .._solvers.matrix_functions import as_eigenvectors, reciprocal_root, root
from .._solvers.whitening import rank_cutoff, whiten
from .bases import basis_of
from .fitted import CanonicalInternals, CanonicalPairs, Within

_COMPONENTS = 32  # That a wide block keeps for its density. All of them would be as large as the data.


class Shape(NamedTuple):
    """What is static in a kernel."""

    p: int
    q: int
    k: int
    eps: float  # The rounding unit of the caller's data.
    standardized: tuple[bool, bool] = (True, True)
    ignores_constants: bool = False
    keeps_within: bool = False  # Whether a fit of rows is to hold the covariance within each block.


class Solved(NamedTuple):
    """The pairs, with what explains a failure to find them."""

    pairs: CanonicalPairs
    crowded: Array  # Whether unshrunk blocks fill the space of the rows, and so correlate perfectly whatever the data.
    varies: Array  # Whether each column of x and y has any variance left after the confounders.


class Sample(NamedTuple):
    """All with the batch axes of the result."""

    mean: Array  # Of x, y and any confounders.
    n_obs: Array
    shrinkage: Array  # (..., 2).
    confound_rank: Array

    @classmethod
    def of(cls, mean: Array, n_obs: Array, shrinkage: tuple[Any, Any], confound_rank: Array) -> "Sample":
        xp = namespace(mean)
        zero = xp.zeros_like(stop_gradient(mean[..., 0]))
        both = xp.concat([c + zero[..., None] for c in shrinkage], axis=-1)
        return cls(mean, n_obs + zero, both, confound_rank + zero)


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
    def n_varying(self) -> Array:
        return namespace(self.scale).sum(as_float(self.varies, stop_gradient(self.scale)), axis=-1)


def inverse_scale(variances: Array, least: Array | float = 0.0) -> tuple[Array, Array]:
    """The reciprocal standard deviations, and a mask of the variances above ``least``. The others get zero."""
    varies = stop_gradient(variances) > least
    return reciprocal_root(variances, varies), varies


class ScaledMoments(NamedTuple):
    matrix: Array  # The covariance of the scaled x and y.
    margins: tuple[Margins, Margins]
    sample: Sample
    rough: Array  # Whether the rows would give more digits.
    finite: Array


def scaled_moments(
    shape: Shape, mean: Array, covariance: Array, n_obs: Array, shrinkage: tuple[Any, Any]
) -> ScaledMoments:
    """The variables are x, y and any confounders."""
    xp, eps, size = namespace(covariance), shape.eps, shape.p + shape.q
    finite = xp.isfinite(xp.sum(stop_gradient(covariance), axis=(-2, -1)))
    covariance = xp.where(finite[..., None, None], covariance, 0.0)
    before, rough, slopes, rank = stop_gradient(diagonal(covariance))[..., :size], ~finite & finite, None, 0.0
    if covariance.shape[-1] > size:
        inverse_sd = inverse_scale(diagonal(covariance)[..., size:])[0]
        nuisance = covariance[..., size:, size:] * outer(inverse_sd, inverse_sd)
        matrix, rank, rough = whiten(nuisance, rank_cutoff(nuisance.shape[-1], eps), eps)
        matrix = matrix * inverse_sd[..., None]
        explained = matrix.mT @ covariance[..., size:, :size]
        covariance, slopes = covariance[..., :size, :size] - explained.mT @ explained, matrix @ explained
        rough = rough | xp.any(stop_gradient(diagonal(covariance)) < eps ** (1 / 3) * before, axis=-1)
    variances = diagonal(covariance)
    inverse_sd, varies = inverse_scale(variances, 64 * eps * before)
    scale = root(variances, varies)

    def margins(own: slice, standardized: bool) -> Margins:
        return Margins.of(scale[..., own], varies[..., own], None if slopes is None else slopes[..., own], standardized)

    x, y = margins(slice(0, shape.p), shape.standardized[0]), margins(slice(shape.p, size), shape.standardized[1])
    if not all(shape.standardized):
        inverse_sd = as_float(varies, scale) / xp.concat([x.units, y.units], axis=-1)
    scaled = covariance * outer(inverse_sd, inverse_sd)
    return ScaledMoments(scaled, (x, y), Sample.of(mean, n_obs, shrinkage, rank), rough, finite)


class ScaledRows(NamedTuple):
    rows: tuple[Array, Array]  # Centred, and such that their products are covariances of the scaled columns.
    margins: tuple[Margins, Margins]
    sample: Sample


def rescaled(scratch: Array, factors: Array, offset: Array | None = None) -> Array:
    """(scratch − offset) × factors. NumPy overwrites ``scratch``: a fresh array costs more than the arithmetic."""
    if not is_constant(scratch) or np.broadcast_shapes(scratch.shape, factors.shape) != scratch.shape:
        return (scratch if offset is None else scratch - offset) * factors
    if offset is not None:
        scratch -= offset
    scratch *= factors
    return scratch


def sums_of_squares(z: Array) -> Array:
    return column_products(z, z)[..., 0, :] if is_constant(z) else namespace(z).sum(z * z, axis=-2)


class Centred(NamedTuple):
    mean: Array
    rows: Array  # Weighted, so that their products are covariances.

    @property
    def rounding(self) -> Array:
        """The variance that a constant column may seem to have."""
        return (epsilon(self.rows) * stop_gradient(self.mean)) ** 2 / 16


def centred(blocks: list[Array], weights: Array, n_obs: Array, *, by_column: bool = True) -> list[Centred]:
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
        found.append(Centred((shift + offset)[..., 0, :], rescaled(shifted, roots, offset)))
    return found


def is_crowded(ranks: tuple[Array, Array], shrinkage: tuple[Array, Array], spare: Array) -> Array:
    """Whether two blocks fill the ``spare`` dimensions of the rows, and so correlate perfectly whatever the data."""
    x_plain, y_plain = (stop_gradient(c) == 0 for c in shrinkage)
    used = ranks[0] * as_float(x_plain, spare) + ranks[1] * as_float(y_plain, spare)
    return (used > spare + 1e-6) | (used > spare - 1e-6) & (x_plain != y_plain)


def scaled_rows(
    shape: Shape, blocks: list[Array], weights: Array, n_obs: Array, shrinkage: tuple[Any, Any]
) -> ScaledRows:
    """The blocks are x, y and any confounders."""
    xp, eps = namespace(weights), shape.eps
    # A constant column leaves no answer or, where those are ignored, a block that is wholly constant does.
    parts = centred(blocks, weights, n_obs, by_column=not shape.ignores_constants)
    (means, rows), rounding = zip(*parts, strict=True), [part.rounding for part in parts]
    nuisance, rank = None, 0.0
    if len(rows) > 2:
        to_unit_length = inverse_scale(sums_of_squares(rows[2]), rounding[2])[0]
        confounds, to_slopes = basis_of(rows[2] * to_unit_length[..., None, :], xp.zeros_like(weights[..., 0]), eps)
        nuisance, rank = confounds.scores @ confounds.whitener.matrix, confounds.whitener.rank
    batch = xp.broadcast_arrays(*(mean[..., :1] for mean in means))[0].shape[:-1]

    def batched(a: Array) -> Array:
        return xp.broadcast_to(a, (*batch, a.shape[-1]))

    def adjusted(side: int) -> tuple[Array, Margins]:
        z, least, slopes = rows[side], rounding[side], None
        if nuisance is not None:
            explained, least = nuisance.mT @ z, least + eps ** (4 / 3) * sums_of_squares(stop_gradient(z))
            slopes = to_slopes(confounds.whitener.matrix @ explained) * to_unit_length[..., None]
            z = z - nuisance @ explained
        inverse_sd, varies = inverse_scale(sums_of_squares(z), least)
        scale = 1 / xp.where(batched(varies), inverse_sd, 1.0)
        margins = Margins.of(scale, batched(varies), slopes, shape.standardized[side])
        factors = inverse_sd if margins.sizes is None else inverse_sd * margins.sizes
        return rescaled(z, factors[..., None, :]), margins

    (x, x_margins), (y, y_margins) = adjusted(0), adjusted(1)
    sample = Sample.of(xp.concat(list(map(batched, means)), axis=-1), n_obs, shrinkage, rank)
    return ScaledRows((x, y), (x_margins, y_margins), sample)


def within_rows(z: Array, row_axes: Array | None) -> Within:
    """Of a block's scaled rows, which are wide if they come with the eigenvectors of ZZ'."""
    if row_axes is None:
        return Within(z.mT @ z, None)
    leading = row_axes[..., -min(_COMPONENTS, z.shape[-2]) :]
    if is_array(z) and not is_constant(z):
        leading = as_eigenvectors(leading, z @ z.mT)
    return Within(None, (leading.mT @ z).mT)


class Variates(NamedTuple):
    """One block's variates, of unit variance, in terms of the scaled columns."""

    weights: Array
    covariances: Array  # Of the block's columns with them.
    cross_covariances: Array  # Of the same columns with the variates of the other block.
    rank: Array
    within: Within | None = None


class Found(NamedTuple):
    variates: tuple[Variates, Variates]
    correlations: Array
    converged: Array
    crowded: Array
    rest: Array | None = None


def reported(found: Found, margins: tuple[Margins, Margins], sample: Sample, shape: Shape) -> Solved:
    """In the data's units, with the signs of convention, and NaN where there is no answer."""
    xp, (x, y), shrinkage = namespace(found.correlations), found.variates, sample.shrinkage
    varies = xp.concat([margins[0].varies, margins[1].varies], axis=-1)
    if shape.ignores_constants:
        usable = xp.any(margins[0].varies, axis=-1) & xp.any(margins[1].varies, axis=-1)
    else:
        usable = xp.all(varies, axis=-1)
    is_valid = usable & ~found.crowded & xp.all((shrinkage >= 0) & (shrinkage <= 1), axis=-1)

    def loadings(covariances: Array, side: int) -> Array:
        sizes = margins[side].sizes
        return covariances if sizes is None else covariances / sizes[..., None]

    def weights(side: int) -> Array:
        own = found.variates[side].weights / margins[side].units[..., None]
        return xp.where(margins[side].varies[..., None], own, 0.0) if shape.ignores_constants else own

    flips = signs(loadings(x.covariances, 0))[..., None, :]
    correlations = xp.where(stop_gradient(found.correlations) > 1, 1.0, found.correlations)
    if shape.ignores_constants:  # Shrinkage can give one block a variate where the other has no columns left for it.
        most = xp.minimum(x.rank, y.rank)[..., None]
        present = as_float(as_float(arange(shape.k, most), most) < most, most)
        flips, correlations = flips * present[..., None, :], correlations * present

    def signed(columns: Array) -> Array:
        return nan_unless(is_valid, columns * flips)

    mean, size = sample.mean, shape.p + shape.q
    internals = CanonicalInternals(
        confound_mean=mean[..., size:] if mean.shape[-1] > size else None,
        confound_rank=sample.confound_rank,
        x_slopes=margins[0].slopes,
        y_slopes=margins[1].slopes,
        x_scale=margins[0].scale,
        y_scale=margins[1].scale,
        x_varies=margins[0].varies if shape.ignores_constants else None,
        y_varies=margins[1].varies if shape.ignores_constants else None,
        x_within=x.within,
        y_within=y.within,
        rest=found.rest,
        standardized=shape.standardized,
    )
    pairs = CanonicalPairs(
        correlations=nan_unless(is_valid, correlations),
        x_weights=signed(weights(0)),
        y_weights=signed(weights(1)),
        x_loadings=signed(loadings(x.covariances, 0)),
        y_loadings=signed(loadings(y.covariances, 1)),
        x_cross_loadings=signed(loadings(x.cross_covariances, 0)),
        y_cross_loadings=signed(loadings(y.cross_covariances, 1)),
        x_mean=mean[..., : shape.p],
        y_mean=mean[..., shape.p : size],
        x_rank=x.rank,
        y_rank=y.rank,
        n_obs=sample.n_obs,
        shrinkage=shrinkage,
        converged=found.converged & is_valid,
        internals=internals,
    )
    return Solved(pairs, found.crowded, varies)
