"""The kernels of multiview CCA: from the joint covariance, or from the rows where that would lose digits or be large.

As in CCA, each view is standardised, and has the metric M = (1 − c) R + c I for its shrinkage c.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, arange, as_float, column_products, diagonal, eye, namespace, nan_unless, outer
from .._arrays.control import cut
from .._arrays.derivatives import stop_gradient
from .._rotation.arrangement import signs
from .._solvers.matrix_functions import reciprocal, reciprocal_root, root
from .bases import basis_of
from .joint import Joint
from .multiview_components import of_bases, of_covariance
from .multiview_result import MultiviewFit, MultiviewInternals
from .passes import Method
from .scaling import Margins, Sample, Shape, degenerate_pairs, rounding_of, scaled_rows


class Solved(NamedTuple):
    """The fit, with what explains a failure."""

    fit: MultiviewFit
    degenerate: Array  # (..., m, m): whether two views fill the space of the rows, and so agree whatever the data.
    varies: Array  # Whether each column, of all the views, has a finite variance above zero.


class _View(NamedTuple):
    """One view's part of the solution, for which w'Mw adds up to one over the views."""

    margins: Margins
    rank: Array
    weights: Array  # w, of the standardised columns.
    covariances: Array  # Of those columns with the variates.
    rounding: Array  # The variance up to which a variate has none.


def _reported(shape: Shape, views: Sequence[_View], covariances: Array, sample: Sample) -> Solved:
    """``covariances`` (..., k, m, m) are those between the views' variates, for each component."""
    xp, m, shrinkage = namespace(covariances), len(views), sample.shrinkage
    variances, c = diagonal(covariances).mT, shrinkage[..., None]
    present = stop_gradient(variances) > xp.stack([view.rounding for view in views], axis=-2)
    inverse_sd = reciprocal_root(variances, present)
    pairs = covariances * outer(inverse_sd.mT, inverse_sd.mT)
    pairs = xp.where(xp.abs(stop_gradient(pairs)) > 1, xp.sign(stop_gradient(pairs)), pairs)
    correlations = xp.sum(pairs * (1 - eye(m, pairs)), axis=(-2, -1)) / (m * (m - 1))

    # A variate's variance becomes m w'Mw. That is one for two views, as in CCA, and without shrinkage it is one factor
    # for all the views, which keeps the optimum.
    lengths = xp.concat([column_products(view.weights, view.weights) for view in views], axis=-2)
    kept = present | (stop_gradient(c) == 0)
    gains = root(m * (1 - c + c * lengths * reciprocal(variances, present)), kept) * as_float(kept, variances)

    ranks = xp.stack([view.rank for view in views], axis=-1)
    masks = [view.margins.varies for view in views]
    varies = xp.concat(masks, axis=-1)
    is_valid = xp.all(varies, axis=-1)
    if shape.ignores_constants:  # Shrinkage gives a constant column a place in the metric, but it adds no rank.
        ranks = xp.minimum(ranks, xp.stack([view.margins.n_varying for view in views], axis=-1))
        is_valid = xp.all(ranks > 0, axis=-1)
    degenerate = degenerate_pairs(ranks, shrinkage, sample.n_obs)
    is_valid = is_valid & ~xp.any(degenerate, axis=(-2, -1))
    is_valid = is_valid & xp.all((shrinkage >= 0) & (shrinkage <= 1), axis=-1)
    is_valid = is_valid & xp.all(xp.isfinite(stop_gradient(variances)), axis=(-2, -1))

    loadings = [view.covariances * inverse_sd[..., i, None, :] for i, view in enumerate(views)]
    weights = [view.weights * view.margins.factors[..., None] * gains[..., i, None, :] for i, view in enumerate(views)]
    flips = signs(loadings[0])[..., None, :]
    if shape.ignores_constants:  # Components beyond the second greatest rank are zero.
        exists = as_float(as_float(arange(shape.k, ranks), ranks) < xp.sort(ranks, axis=-1)[..., -2:-1], ranks)
        flips, correlations = flips * exists[..., None, :], correlations * exists
        pairs, variances = pairs * exists[..., None, None], variances * exists[..., None, :]
    fit = MultiviewFit(
        correlations=nan_unless(is_valid, correlations),
        weights=nan_unless(is_valid, [own * flips for own in weights]),
        loadings=nan_unless(is_valid, [own * flips for own in loadings]),
        pair_correlations=nan_unless(is_valid, xp.moveaxis(pairs, -3, -1)),
        variances=nan_unless(is_valid, variances * gains**2),
        means=list(cut(sample.mean, shape.places, -1)),
        ranks=ranks,
        n_obs=sample.n_obs,
        shrinkage=shrinkage,
        converged=is_valid,
        internals=MultiviewInternals(varies=masks if shape.ignores_constants else None),
    )
    return Solved(fit, degenerate, varies)


def _of_joint(joint: Joint, shape: Shape) -> Solved:
    xp, blocks = namespace(joint.sample.mean), joint.whitened
    coordinates = of_covariance(blocks.covariance, blocks.whiteners, shape.k)
    # (..., k, all coordinates, m): the covariance of each with each view's variate.
    parts = cut(blocks.covariance, shape.places, -1)
    with_variates = xp.stack([(part @ a).mT for part, a in zip(parts, coordinates, strict=True)], axis=-1)
    by_view = cut(with_variates, shape.places, -2)
    covariances = xp.concat([a.mT[..., None, :] @ own for a, own in zip(coordinates, by_view, strict=True)], axis=-2)
    weights = blocks.weights(xp.concat(coordinates, axis=-2))
    with_columns = blocks.with_columns(xp.concat([own[..., i].mT for i, own in enumerate(by_view)], axis=-2))
    rounding = [rounding_of(a, shape.eps) for a in coordinates]
    by_column = cut(weights, shape.places, -2), cut(with_columns, shape.places, -2)
    views = list(map(_View, joint.margins, blocks.ranks, *by_column, rounding))
    return _reported(shape, views, covariances, joint.sample)


def _of_rows(shape: Shape, blocks: list[Array], weights: Array, n_obs: Array, shrinkage: Sequence[Any]) -> Solved:
    xp = namespace(weights)
    batch = np.broadcast_shapes(tuple(weights.shape[:-1]), *(tuple(block.shape[:-2]) for block in blocks))
    blocks = [xp.broadcast_to(block, (*batch, *block.shape[-2:])) for block in blocks]
    rows, margins, sample, _ = scaled_rows(shape, blocks, weights, n_obs, shrinkage)
    found = [basis_of(z, sample.shrinkage[..., i], shape.eps) for i, z in enumerate(rows)]
    bases, to_weights = zip(*found, strict=True)
    views, variates = [], []
    for i, (basis, a) in enumerate(zip(bases, of_bases(bases, shape.k, shape.eps), strict=True)):
        variates.append((basis.scores @ a).mT)
        with_columns, rounding = (variates[i] @ rows[i]).mT, rounding_of(basis.metric @ a, shape.eps)
        views.append(_View(margins[i], basis.whitener.rank, to_weights[i](a), with_columns, rounding))
    by_component = xp.stack(variates, axis=-1)
    return _reported(shape, views, by_component.mT @ by_component, sample)


SEVERAL_VIEWS = Method(_of_joint, _of_rows)
