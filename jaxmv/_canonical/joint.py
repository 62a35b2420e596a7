"""Scaled blocks with fewer columns than rows, known through their joint covariance, each with its whitener.

A block with the correlations R and the shrinkage c has the metric M = (1 − c) R + c I. Forming R squares the
condition number of the rows. Where that has lost digits, the rows are taken to the axes that R gives, and their
covariance there recovers them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, divided, eye, full, namespace, plus_diagonal
from .._arrays.control import on_any_sharding
from .._arrays.derivatives import gram, stop_gradient
from .._arrays.seldom import seldom
from .._moments.moments import Moments
from .._moments.sample import side_by_side, unbiased
from .._solvers.whitening import Whitener, rank_cutoff, whiten, whiten_by_cholesky, whiten_by_eigenvalues
from .bases import floored_eigenpairs, second_cutoff, shrunken
from .scaling import Margins, Sample, ScaledMoments, Shape, block_diagonal, scaled_moments, scaled_rows


class FirstAxes(NamedTuple):
    """Each block's principal axes, scaled to unit variance. A block-diagonal matrix holds them all."""

    matrix: Array
    lengths: Array  # Of its columns.


class Whitened(NamedTuple):
    """In coordinates for the blocks' weights: along the ``axes``, or without those the scaled columns themselves."""

    covariance: Array  # Of the coordinates' variates, block after block.
    whiteners: list[Array]  # Of the metrics.
    ranks: list[Array]
    axes: FirstAxes | None = None

    def weights(self, coordinates: Array) -> Array:
        """Of all the scaled columns."""
        return coordinates if self.axes is None else self.axes.matrix @ coordinates

    def with_columns(self, covariances: Array) -> Array:
        """The covariances of some variates with all the scaled columns, from those with the coordinates."""
        if self.axes is None:
            return covariances
        return self.axes.matrix @ divided(covariances, self.axes.lengths[..., None] ** 2)


class Joint(NamedTuple):
    whitened: Whitened
    margins: list[Margins]
    sample: Sample


def _metrics(shape: Shape, scaled: ScaledMoments) -> list[Array]:
    metrics = []
    for block, own in enumerate(shape.places):
        within = scaled.matrix[..., own, own]
        if shape.ignores_constants:  # As uncorrelated columns, they leave the metric well conditioned.
            within = plus_diagonal(within, as_float(~scaled.margins[block].varies, within))
        metrics.append(shrunken(within, scaled.sample.shrinkage[..., block]))
    return metrics


def _whitened(
    shape: Shape, scaled: ScaledMoments, metrics: list[Array], how: Callable[..., Whitener]
) -> tuple[Whitened, Array]:
    whiteners, ranks, ill_conditioned = [], [], scaled.ill_conditioned
    for metric, width, margins in zip(metrics, shape.widths, scaled.margins, strict=True):
        own = how(metric, rank_cutoff(width, shape.eps), shape.eps)
        whiteners.append(own.matrix)
        ranks.append(own.rank - width + margins.n_varying if shape.ignores_constants else own.rank)
        ill_conditioned = ill_conditioned | own.ill_conditioned
    return Whitened(scaled.matrix, whiteners, ranks), ill_conditioned & scaled.finite


def of_moments(
    shape: Shape, mean: Array, covariance: Array, n_obs: Array, shrinkage: Sequence[Any]
) -> tuple[Joint, Array]:
    """The variables are the blocks and any confounders. Also returns whether the rows would give more digits."""
    scaled = scaled_moments(shape, mean, covariance, n_obs, shrinkage)
    whitened, ill_conditioned = _whitened(shape, scaled, _metrics(shape, scaled), whiten)
    return Joint(whitened, scaled.margins, scaled.sample), ill_conditioned


def _axes_of(metrics: list[Array], eps: float) -> FirstAxes:
    xp, (values, vectors) = namespace(metrics[0]), zip(*(floored_eigenpairs(m, eps) for m in metrics), strict=True)
    lengths = 1 / xp.sqrt(xp.concat(values, axis=-1))
    return FirstAxes(block_diagonal(vectors) * lengths[..., None, :], lengths)


def _whitened_again(shape: Shape, covariance: Array, axes: FirstAxes, shrinkage: Array) -> Whitened:
    whiteners, ranks = [], []
    for block, own in enumerate(shape.places):
        c, within = shrinkage[..., block, None, None], covariance[..., own, own]
        penalty = c * eye(within.shape[-1], within) * axes.lengths[..., None, own] ** 2
        whitener, rank = whiten_by_eigenvalues((1 - c) * within + penalty, second_cutoff(within, shape.eps))
        whiteners.append(whitener)
        ranks.append(rank)
    return Whitened(covariance, whiteners, ranks, axes)


def _of_rows(
    shape: Shape, scaled: ScaledMoments, metrics: list[Array], blocks: list[Array], weights: Array | None
) -> Whitened:
    xp, sample, axes = namespace(scaled.matrix), scaled.sample, _axes_of(metrics, shape.eps)
    centred = side_by_side(blocks) - stop_gradient(sample.mean)[..., None, :]
    scores = (centred * scaled.factors[..., None, :]) @ axes.matrix
    if weights is None:
        n = scores.shape[-2]
        offset = xp.sum(scores, axis=-2, keepdims=True) / n  # What rounding left of the mean.
        covariance = (gram(scores) - n * offset.mT * offset) / (n - 1)
    else:
        share = (weights / xp.sum(weights, axis=-1, keepdims=True))[..., None, :]
        scores = scores - share @ scores
        covariance = unbiased((scores.mT * share) @ scores, sample.n_obs)
    return _whitened_again(shape, covariance, axes, sample.shrinkage)


def _of_residuals(
    shape: Shape, blocks: list[Array], weights: Array | None, n_obs: Array, shrinkage: Sequence[Any]
) -> Joint:
    """Of a column that the confounders nearly explain, the moments have lost even the variance."""
    weights = full((blocks[0].shape[-2],), 1.0, n_obs) if weights is None else weights
    rows, margins, sample, _ = scaled_rows(shape, blocks, weights, n_obs, shrinkage)
    axes = _axes_of([shrunken(z.mT @ z, sample.shrinkage[..., i]) for i, z in enumerate(rows)], shape.eps)
    covariance = gram(side_by_side(rows) @ axes.matrix)
    return Joint(_whitened_again(shape, covariance, axes, sample.shrinkage), margins, sample)


def of_either(
    shape: Shape, moments: Moments, blocks: list[Array], weights: Array | None, shrinkage: Sequence[Any]
) -> Joint:
    """From the moments, or from their rows for the members of a batch to which those give more digits."""
    scaled = scaled_moments(shape, moments.mean, moments.covariance, moments.n_obs, shrinkage)
    xp, metrics = namespace(scaled.matrix), _metrics(shape, scaled)
    quick, ill_conditioned = _whitened(shape, scaled, metrics, whiten_by_cholesky)
    identity = xp.broadcast_to(eye(shape.size, scaled.matrix), scaled.matrix.shape)
    quick = quick._replace(axes=FirstAxes(identity, full(scaled.factors.shape, 1.0, identity)))
    if len(blocks) == len(shape.widths):
        given = scaled, metrics, blocks, weights
        whitened = seldom(ill_conditioned, lambda: on_any_sharding(partial(_of_rows, shape), *given), quick)
        return Joint(whitened, scaled.margins, scaled.sample)
    blocks = [xp.broadcast_to(block, (*ill_conditioned.shape, *block.shape[-2:])) for block in blocks]
    of_residuals = partial(on_any_sharding, partial(_of_residuals, shape), blocks, weights, moments.n_obs, shrinkage)
    return seldom(ill_conditioned, of_residuals, Joint(quick, scaled.margins, scaled.sample))
