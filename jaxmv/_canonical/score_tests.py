"""The scaled tests of rows with empty cells.

For each step, the rows are completed under its hypothesis. The covariance of the later pairs in the completed rows
is then the slope of the likelihood in those pairs, and is tested as that of complete rows would be.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, arange, as_float, constant, diagonal, eye, namespace, outer, scatter_sum
from .._arrays.control import on_any_sharding, repeat
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._moments.incomplete import conditional_rows
from .._moments.moments import Moments
from .._moments.sample import side_by_side
from .fitted import CanonicalPairs, ScaledTests
from .new_rows import LEAST_RIDGE, ridge_for
from .null_moments import ClusterRows, from_each_step
from .pairs import TWO_BLOCKS
from .passes import from_moments
from .scaled_tests import Piece, tests_of_rows, whitening_of
from .scaling import Shape, inverse_scale

_MOST_TESTS = 5  # Each takes its own passes over the incomplete rows.
# From the unrestricted estimates, which fit the noise between the blocks, toward those under a hypothesis. With 60
# columns, 200 rows and 5% of the cells empty, one step leaves a bias of 1.2 standard deviations, and four 0.1.
_EM_STEPS = 4
# Rows for each column, below which the likelihood ratio is not trusted. At three, with 5% of the cells empty, it
# rejects 14% of unrelated normal blocks.
_AMPLE = 20


def _completed(z: Array, model: Array, shares: Array, empty: np.ndarray | None) -> tuple[Array, Array]:
    """Centred rows with their empty cells predicted, and the mean covariance of those cells about the predictions."""
    xp, size = namespace(z), z.shape[-1]
    inverse_sd, varies = inverse_scale(diagonal(model))
    scale, ridge = 1 / xp.where(varies, inverse_sd, 1.0), xp.where(varies, ridge_for(z), 1.0 + 0 * inverse_sd)
    correlation = model * outer(inverse_sd, inverse_sd) + eye(size, z) * ridge[..., None, :]
    empty = np.broadcast_to(True if empty is None else empty, z.shape)
    holes = xp.isnan(z)  # They are kept out of the division, whose derivative they would make NaN.
    z = xp.where(holes, xp.nan, xp.where(holes, 0.0, z) / scale[..., None, :])
    numbers, parts, spread = [], [], 0.0
    for where, (filled, covariances, cells, _) in conditional_rows(z, correlation, empty):
        weighted = covariances * xp.take(shares, constant(where, z), axis=-2)[..., None]
        cells, weighted = xp.reshape(cells, (*cells.shape[:-2], -1)), xp.reshape(weighted, (*weighted.shape[:-3], -1))
        spread = spread + scatter_sum(cells, weighted, size * size)
        numbers.append(where)
        parts.append(filled)
    rows = xp.take(xp.concat(parts, axis=-2), constant(np.argsort(np.concatenate(numbers)), z), axis=-2)
    scale = scale * as_float(varies, scale)  # A constant must not gain a variance from rounding.
    return rows * scale[..., None, :], xp.reshape(spread, model.shape) * outer(scale, scale)


class _Completion(NamedTuple):
    """Rows whose empty cells are filled, with the pairs of the moments that complete rows would be expected to have."""

    rows: Array
    mean: Array
    scatter: Array
    pairs: CanonicalPairs


def _em_step(
    last: _Completion, rows: Array, shares: Array, earlier: Array, empty: np.ndarray | None, shape: Shape
) -> _Completion:
    """Under the hypothesis that only the ``earlier`` pairs correlate."""
    pairs, p, size = last.pairs, shape.widths[0], shape.size
    xp, internals, identity = namespace(rows), pairs.internals, eye(rows.shape[-1], rows)
    x, y = pairs.x_loadings * internals.x_scale[..., None], pairs.y_loadings * internals.y_scale[..., None]
    allowed = (x * (pairs.correlations * earlier)[..., None, :]) @ y.mT
    if internals.x_slopes is not None:
        allowed = allowed + internals.x_slopes.mT @ last.scatter[..., size:, p:size]
    tested = identity[:, :p] @ (last.scatter[..., :p, p:size] - allowed) @ identity[p:size, :]
    z, spread = _completed(rows - last.mean[..., None, :], last.scatter - tested - tested.mT, shares, empty)
    shift = shares.mT @ z
    mean, scatter = last.mean + shift[..., 0, :], (z * shares).mT @ z - shift.mT * shift + spread
    pairs = from_moments(mean, scatter, pairs.n_obs, (0.0, 0.0), method=TWO_BLOCKS, shape=shape)[0].pairs
    return _Completion(xp.where(xp.isnan(rows), z + last.mean[..., None, :], rows), mean, scatter, pairs)


def _of_completion(found: _Completion, piece: Piece, clusters: ClusterRows | None, shape: Shape) -> ScaledTests:
    p, size = shape.widths[0], shape.size
    whitening = whitening_of(found.mean, found.scatter, found.pairs, 1.0, shape=shape, spanned=(False, False))
    piece = piece._replace(blocks=[found.rows[..., :p], found.rows[..., p:size], found.rows[..., size:]])
    # The completed rows lack the variance of their empty cells, so they count for less than the blocks' ranks.
    x, y = ((piece.shares.mT @ a**2)[..., 0, :] for a in whitening.rows(piece.blocks)[:2])
    whitening = whitening._replace(ranks=(from_each_step(x, shape.k), from_each_step(y, shape.k)))
    return tests_of_rows(whitening, piece, clusters)


def of_incomplete_rows(
    joint: Moments, piece: Piece, clusters: ClusterRows | None, *, empty: np.ndarray | None, shape: Shape
) -> ScaledTests:
    """The steps that are not tested have NaN."""
    xp, rows = namespace(joint.mean), side_by_side(piece.blocks) + 0 * joint.mean[..., None, :]
    unknown, places = xp.nan * stop_gradient(joint.mean[..., : shape.k]), arange(shape.k, rows)
    # The ridge lends a redundant column a variance of its own, which must not count as a direction to test.
    shape = shape._replace(k=min(shape.k, _MOST_TESTS), eps=max(shape.eps, LEAST_RIDGE / 2), ignores_constants=True)
    scatter = joint.covariance * (1 - 1 / joint.n_obs)[..., None, None]
    pairs = from_moments(joint.mean, scatter, joint.n_obs, (0.0, 0.0), method=TWO_BLOCKS, shape=shape)[0].pairs
    start = _Completion(rows, joint.mean, scatter, pairs)

    def with_next_test(state: tuple[Array, ScaledTests]) -> tuple[Array, ScaledTests]:
        j, found = state
        earlier = as_float(places[: shape.k] < j, rows)
        completion = repeat(_EM_STEPS, lambda last: _em_step(last, rows, piece.shares, earlier, empty, shape), start)
        own = _of_completion(completion, piece, clusters, shape)
        own = jax.tree.map(lambda a: xp.take(a, xp.reshape(j, (1,)), axis=-1), own)
        return j + 1, jax.tree.map(partial(xp.where, places == j), own, found)

    untested = ScaledTests(unknown, unknown, unknown, xp.isnan(unknown))
    found = repeat(shape.k, with_next_test, (places[0, ...], untested))[1]
    is_small = joint.n_obs < _AMPLE * (pairs.x_rank + pairs.y_rank)
    return found._replace(needed=found.needed | is_small[..., None])


@kernel
def of_traced_rows(joint: Moments, piece: Piece, clusters: ClusterRows | None, *, shape: Shape) -> ScaledTests:
    """The same, where the empty cells cannot be seen."""
    return on_any_sharding(partial(of_incomplete_rows, empty=None, shape=shape), joint, piece, clusters)
