"""A local maximum of a'Cb − λ‖a‖₁ − λ‖b‖₁ over a'Ma = b'Mb = 1, from given starts.

For a fixed b, the best a is the normalised minimiser α of the lasso α'Mα/2 − α'Cb + λ‖α‖₁, whose length is
μ = a'Cb − λ‖a‖₁. The sides take turns at one soft-thresholded gradient step on their lasso, with Nesterov's momentum,
which is dropped whenever it opposes the step. Where no entry of Cb exceeds λ, both sides become zero.
Starts are columns, and a number for each start has shape (..., 1, starts).
"""

from functools import partial
from typing import NamedTuple

from .._arrays.arrays import Array, as_float, at_least, column_products, epsilon, is_jax, namespace
from .._arrays.control import any_true
from .._arrays.members import iterate
from .two_blocks import TwoBlocks, first, rows_at

MAX_STEPS = 20_000  # Momentum needs some 25 √κ, so this serves condition numbers κ of nearly a million.
WORKING_SET = 64  # The fewest columns of a side. Below this, NumPy's overhead costs more than the products.
_MAX_ROUNDS = 60  # Of working sets, which can double each time.
_MARGIN = 1.25  # Of a bound on the curvature over the curvature that broke the last bound.

Pair = tuple[Array, Array]


class _Side(NamedTuple):
    weights: Array
    image: Array  # M times them.
    last_weights: Array
    last_image: Array
    curvature: Array  # A bound on that of M along the steps, whose reciprocal is their length.


class _State(NamedTuple):
    x: _Side
    y: _Side
    run: Array  # Steps since the momentum was last dropped.
    count: Array
    converged: Array


class _Moved(NamedTuple):
    side: _Side
    agreement: Array  # Of the gradient step with the whole step.
    converged: Array


def soft_threshold(x: Array, threshold: Array) -> Array:
    xp = namespace(x)
    return x - xp.minimum(xp.maximum(x, -threshold), threshold)


def _over_length(weights: Array, image: Array) -> Array:
    """The factor that gives unit length in the metric, and leaves zeros as they are."""
    xp, squares = namespace(weights), column_products(weights, image)
    return xp.where(squares > 0, squares, xp.inf) ** -0.5


def _moved(blocks: TwoBlocks, side: int, own: _Side, pull: Array, strength: Array, beta: Array, tol: float) -> _Moved:
    xp, (weights, image, last_weights, last_image, curvature) = namespace(pull), own
    length = at_least(column_products(weights, pull - strength * xp.sign(weights)), 0.0)
    back = length * beta
    forward = length + back
    ahead, ahead_image = forward * weights - back * last_weights, forward * image - back * last_image
    found = soft_threshold(ahead * curvature + pull - ahead_image, strength) / curvature
    found_image, step = blocks.metric(side, found), found - ahead
    squares, bend = column_products(step, step), column_products(step, found_image - ahead_image)
    converged = ~(squares > (tol / curvature) ** 2 + (8 * epsilon(pull)) ** 2 * column_products(found, found))
    scale = _over_length(found, found_image)
    found, found_image = found * scale, found_image * scale
    if any_true(too_long := (bend > 1.001 * curvature * squares) & ~converged):
        curvature = xp.where(too_long, _MARGIN * bend / squares, curvature)
        refused = too_long & (length > 0)  # From zero, any length will do.
        found, found_image = xp.where(refused, weights, found), xp.where(refused, image, found_image)
    agreement = column_products(step, found - weights)
    return _Moved(_Side(found, found_image, weights, image, curvature), agreement, converged)


def _step(tol: float, state: _State, given: tuple[TwoBlocks, Array]) -> _State:
    (blocks, strength), xp = given, namespace(state.run)
    beta = state.run / (state.run + 3)  # Nesterov's weight on the last step.
    ahead = state.y.weights + beta * (state.y.weights - state.y.last_weights)
    x = _moved(blocks, 0, state.x, blocks.pull(0, ahead), strength, beta, tol)
    y = _moved(blocks, 1, state.y, blocks.pull(1, x.side.weights), strength, beta, tol)
    converged = x.converged & y.converged
    # Only a step without momentum shows that the weights themselves are at rest.
    run = xp.where((x.agreement + y.agreement < 0) | converged, 0.0, state.run + 1)
    return _State(x.side, y.side, run, state.count + 1, converged & (state.run == 0))


def proximal_ascent(blocks: TwoBlocks, strength: Array, start: Pair, tol: float, max_steps: int) -> tuple[Pair, Array]:
    """The weights, and for each start whether its conditions for an optimum hold within ``tol``."""
    xp, zero = namespace(strength), namespace(strength).zeros_like(start[0][..., :1, :])

    def at_rest(side: int) -> _Side:
        image = blocks.metric(side, start[side])
        scale = _over_length(start[side], image)
        return _Side(start[side] * scale, image * scale, start[side] * scale, image * scale, zero + 1)

    def finished(state: _State) -> Array:
        return xp.all(state.converged, axis=(-2, -1)) | (state.count >= max_steps)

    state = _State(at_rest(0), at_rest(1), zero, zero[..., 0, 0], zero > 0)
    state = iterate(partial(_step, tol), finished, state, (blocks, strength))
    return (state.x.weights, state.y.weights), state.converged


def objective(blocks: TwoBlocks, strength: Array, pair: Pair) -> Array:
    """For each column of weights; minus infinity where they are zero."""
    xp, (a, b) = namespace(strength), pair
    sizes = [xp.sum(xp.abs(weights), axis=-2, keepdims=True) for weights in pair]
    value = column_products(a, blocks.pull(0, b)) - strength * (sizes[0] + sizes[1])
    return xp.where((sizes[0] > 0) & (sizes[1] > 0), value, -xp.inf)


def scattered(weights: Array, order: Array) -> Array:
    """The weights of all columns, from those of the first few in this ``order``."""
    xp, lacking = namespace(weights), order.shape[-1] - weights.shape[-2]
    zeros = xp.broadcast_to(xp.zeros_like(weights[..., :1, :]), (*weights.shape[:-2], lacking, weights.shape[-1]))
    return rows_at(xp.concat([weights, zeros], axis=-2), xp.argsort(order, axis=-1))


def _excess(blocks: TwoBlocks, side: int, strength: Array, pair: Pair) -> Array:
    """(..., p): how far the slope at a weight of zero exceeds λ, for any start; infinite where one is not zero."""
    xp, own, pull = namespace(strength), pair[side], blocks.pull(side, pair[1 - side])
    length = column_products(own, pull - strength * xp.sign(own))
    slope = pull - length * blocks.metric(side, own)
    return xp.max(xp.where(own != 0, xp.inf, xp.abs(slope) - strength), axis=-1)


def local_maximum(blocks: TwoBlocks, strength: Array, pair: Pair, tol: float) -> tuple[Pair, Array]:
    """``proximal_ascent`` to the end. Where shapes may change, it works on the columns that are in use or nearly so."""
    xp, converged = namespace(strength), None
    if is_jax(strength) or max(blocks.widths) <= 2 * WORKING_SET:
        return proximal_ascent(blocks, strength, pair, tol, MAX_STEPS)
    for _ in range(_MAX_ROUNDS):
        excess = [_excess(blocks, side, strength, pair) for side in (0, 1)]
        wanted = xp.concat([(e > max(tol, 16 * epsilon(e))) & xp.isfinite(e) for e in excess], axis=-1)
        if converged is not None and not xp.any(wanted & xp.any(converged, axis=-1)):
            return pair, converged
        orders = [xp.argsort(-e, axis=-1) for e in excess]
        n_used = [int(xp.max(xp.sum(as_float(xp.isinf(e), e), axis=-1))) for e in excess]
        index = [first(max(WORKING_SET, 2 * used), order) for order, used in zip(orders, n_used, strict=True)]
        start = rows_at(pair[0], index[0]), rows_at(pair[1], index[1])
        (a, b), converged = proximal_ascent(blocks.restricted(index), strength, start, tol, MAX_STEPS)
        pair = scattered(a, orders[0]), scattered(b, orders[1])
    assert converged is not None
    return pair, converged & ~converged
