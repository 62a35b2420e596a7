"""From the variates of two scaled blocks to the fields of a ``CanonicalFit``."""

from collections.abc import Sequence
from typing import NamedTuple

from .._arrays.arrays import Array, arange, as_float, divided, is_array, namespace, nan_unless
from .._arrays.derivatives import is_constant, stop_gradient
from .._rotation.arrangement import signs
from .._solvers.matrix_functions import as_eigenvectors
from .fitted import CanonicalInternals, CanonicalPairs, Within
from .scaling import Margins, Sample, Shape, is_degenerate

_COMPONENTS = 32  # That a wide block keeps for its density. All of them would be as large as the data.


class Solved(NamedTuple):
    """The pairs, with what explains a failure to find them."""

    pairs: CanonicalPairs
    degenerate: Array  # Whether unshrunk blocks fill the space of the rows, and correlate perfectly whatever the data.
    varies: Array  # Whether each column of x and y has any variance left after the confounders.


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


def reported(
    x: Variates,
    y: Variates,
    correlations: Array,
    converged: Array,
    margins: Sequence[Margins],
    sample: Sample,
    shape: Shape,
    *,
    rest: Array | None = None,
    l1: Array | None = None,
) -> Solved:
    """In the data's units, with the signs of convention, and NaN where there is no answer."""
    xp, shrinkage, ranks = namespace(correlations), sample.shrinkage, (x.rank, y.rank)
    varies = xp.concat([margins[0].varies, margins[1].varies], axis=-1)
    if shape.ignores_constants:
        usable = xp.any(margins[0].varies, axis=-1) & xp.any(margins[1].varies, axis=-1)
        # Shrinkage gives a constant column a place in the metric, but it adds no rank.
        ranks = xp.minimum(x.rank, margins[0].n_varying), xp.minimum(y.rank, margins[1].n_varying)
    else:
        usable = xp.all(varies, axis=-1)
    if l1 is None:
        spare = sample.n_obs - 1 - sample.confound_rank
        degenerate = is_degenerate(ranks, (shrinkage[..., 0], shrinkage[..., 1]), spare)
        correlations = xp.where(stop_gradient(correlations) < 0, 0.0, correlations)
    else:  # A strength that is traced could not be refused.
        degenerate, usable = xp.zeros_like(converged), usable & (l1 >= 0)
    is_valid = usable & ~degenerate & xp.all((shrinkage >= 0) & (shrinkage <= 1), axis=-1)

    def loadings(covariances: Array, side: int) -> Array:
        sizes = margins[side].sizes
        return covariances if sizes is None else covariances / sizes[..., None]

    def weights(side: int) -> Array:
        own = divided((x, y)[side].weights, margins[side].units[..., None])
        return xp.where(margins[side].varies[..., None], own, 0.0) if shape.ignores_constants else own

    flips = signs(loadings(x.covariances, 0))[..., None, :]
    correlations = xp.where(stop_gradient(correlations) > 1, 1.0, correlations)
    if shape.ignores_constants:  # Shrinkage can give one block a variate where the other has no columns left for it.
        most = xp.minimum(*ranks)[..., None]
        present = as_float(as_float(arange(shape.k, most), most) < most, most)
        flips, correlations = flips * present[..., None, :], correlations * present

    def signed(columns: Array) -> Array:
        return nan_unless(is_valid, columns * flips)

    mean, (x_place, y_place), size = sample.mean, shape.places, shape.size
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
        rest=rest,
        l1=l1,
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
        x_mean=mean[..., x_place],
        y_mean=mean[..., y_place],
        x_rank=ranks[0],
        y_rank=ranks[1],
        n_obs=sample.n_obs,
        shrinkage=shrinkage,
        converged=converged & is_valid,
        internals=internals,
    )
    return Solved(pairs, degenerate, varies)
