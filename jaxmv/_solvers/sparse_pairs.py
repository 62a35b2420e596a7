"""Sparse singular vectors of a cross-product C in two metrics M: their starts, their sequence and their derivatives.

Each pair maximises a'Cb − λ‖a‖₁ − λ‖b‖₁ over a'Ma = b'Mb = 1, after the earlier pairs are projected out of C.
"""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, arange, as_float, constant, epsilon, full, largest, namespace, take
from .._arrays.control import any_true, cut, repeat, slices
from .._arrays.derivatives import Step, implicit, linear_map, stop_gradient
from .._arrays.members import over_members
from .conjugate_gradients import conjugate_gradients
from .matrix_functions import reciprocal_root
from .soft_threshold import WORKING_SET, Pair, local_maximum, objective, proximal_ascent, scattered
from .two_blocks import Matrices, Rows, TwoBlocks, columns_at, first, rows_at

TOLERANCE = 1e-10  # On the conditions for an optimum, in units of correlation.
ROUGH = 1e-4  # The objective is then right to about the square of this, which is enough to compare optima.

_START_RANKS = np.array([0, 1, 2, 3, 5, 8, 13, 21, 34, 55])  # Spread out, since the strongest columns are often alike.
_POWER_STEPS = 12
_SURVEY_STEPS = 20
_SCREENED = 4096  # Of a side's columns whose entries of C are all looked at, where there are over this many squared.


class SparsePairs(NamedTuple):
    x_weights: Array  # (..., p, k), of unit length in the metric, or zero.
    y_weights: Array
    converged: Array


def _falling(values: Array) -> Array:
    return namespace(values).argsort(-values, axis=-1, stable=True)


def _peaks(blocks: TwoBlocks) -> list[Array]:
    """For each side, the greatest absolute entry of C that each column has; zero if it was screened out."""
    if isinstance(blocks, Matrices):
        return [largest(blocks.cross, -1), largest(blocks.cross, -2)]
    xp, (x, y), (p, q) = namespace(blocks.like), blocks.remainders, blocks.widths
    if p * q > _SCREENED**2:
        orders = [_falling(blocks.cross_norms(side)) for side in (0, 1)]
        peaks = _peaks(blocks.picked([first(_SCREENED, order) for order in orders]))
        return [scattered(own[..., None], order)[..., 0] for own, order in zip(peaks, orders, strict=True)]
    pieces = (some.mT @ y for some in cut(x, slices(p, q * math.prod(x.shape[:-2]), like=x), -1))
    x_peaks, y_peaks = zip(*((largest(piece, -1), largest(piece, -2)) for piece in pieces), strict=True)
    return [xp.concat(x_peaks, axis=-1), reduce(xp.maximum, y_peaks)]


def _dense_start(blocks: TwoBlocks, strength: Array, start: Array) -> Pair:
    """Roughly the pair without a penalty, from y's weights ``start``.

    A direction whose variance is under λ² costs more in penalty than it can gain, so that is the ridge.
    """
    xp, ridge = namespace(start), strength**2 + epsilon(start) ** 0.5
    solvers = [blocks.preconditioner(side, ridge) for side in (0, 1)]

    def regressed(side: int, other: Array) -> Array:
        weights = solvers[side](blocks.pull(side, other))
        size = largest(weights, -2)[..., None, :]
        return weights / xp.where(size > 0, size, 1.0)

    b = repeat(_POWER_STEPS, lambda b: regressed(1, regressed(0, b)), start)
    return regressed(0, b), b


def _best(blocks: TwoBlocks, strength: Array, pair: Pair) -> Pair:
    xp, values = namespace(strength), objective(blocks, strength, pair)
    # Of starts that reach one optimum, the first is taken on every machine.
    near = values >= xp.max(values, axis=-1, keepdims=True) - 64 * epsilon(values)
    winner = xp.argmax(as_float(near, values), axis=-1)
    return columns_at(pair[0], winner), columns_at(pair[1], winner)


def _finalists(blocks: TwoBlocks, strength: Array) -> Pair:
    """Two starts, after a few steps among the likeliest columns: the best from a single column, and the dense pair."""
    xp, peaks = namespace(strength), _peaks(blocks)
    ranks = _START_RANKS[blocks.widths[1] > _START_RANKS]
    chosen = take(_falling(peaks[1]), ranks, -1)
    singles = as_float(arange(blocks.widths[1], strength)[:, None] == chosen[..., None, :], strength)
    dense = _dense_start(blocks, strength, singles @ constant(1 / (1.0 + ranks[:, None]), singles))
    a = xp.concat([xp.zeros_like(dense[0]) @ singles[..., :1, :], dense[0]], axis=-1)
    b = xp.concat([singles, dense[1]], axis=-1)
    orders = None
    if max(blocks.widths) > 2 * WORKING_SET:
        places = [
            xp.minimum(*(xp.argsort(_falling(size), axis=-1) for size in (peak, xp.abs(weights[..., 0]))))
            for peak, weights in zip(peaks, dense, strict=True)
        ]
        orders = [xp.argsort(place, axis=-1, stable=True) for place in places]
        index = [first(2 * WORKING_SET, order) for order in orders]
        blocks, a, b = blocks.restricted(index), rows_at(a, index[0]), rows_at(b, index[1])
    (a, b), _ = proximal_ascent(blocks, strength, (a, b), ROUGH, _SURVEY_STEPS)
    best = _best(blocks, strength, (a[..., :-1], b[..., :-1]))
    a, b = xp.concat([best[0], a[..., -1:]], axis=-1), xp.concat([best[1], b[..., -1:]], axis=-1)
    return (a, b) if orders is None else (scattered(a, orders[0]), scattered(b, orders[1]))


def _search(tol: float, given: tuple[TwoBlocks, Array], _: None) -> tuple[Pair, Array]:
    blocks, strength = given
    xp = namespace(strength)
    pair, converged = local_maximum(blocks, strength, _finalists(blocks, strength), ROUGH)
    pair = _best(blocks, strength, pair)
    if tol < ROUGH:
        pair, converged = local_maximum(blocks, strength, pair, max(tol, 4 * epsilon(strength)))
    return pair, xp.all(converged, axis=(-2, -1))


def _batch_of(blocks: TwoBlocks, strength: Array) -> tuple[int, ...]:
    return np.broadcast_shapes(*(tuple(a.shape[:-2]) for a in jax.tree.leaves((blocks, strength))))


def leading_pair(blocks: TwoBlocks, strength: Array, tol: float) -> tuple[Pair, Array]:
    """The best pair that is found, for a ``strength`` (..., 1, 1), and whether it converged. Not differentiable."""
    xp, batch, (p, q) = namespace(strength), _batch_of(blocks, strength), blocks.widths
    given = jax.tree.map(lambda a: xp.broadcast_to(a, (*batch, *a.shape[-2:])), stop_gradient((blocks, strength)))
    height = blocks.like.shape[-2] if isinstance(blocks, Rows) else p + q
    return over_members(partial(_search, tol), batch, given, None, (height + 16 * len(_START_RANKS)) * (p + q))


def _newton_step(start: Pair, frozen: tuple[TwoBlocks, Array]) -> Step:
    """Among the weights that are not zero, with their signs fixed, and along the constraints."""
    xp, p = namespace(start[0]), start[0].shape[-2]
    signs = [xp.sign(weights) for weights in start]

    def dot(u: Array, v: Array) -> Array:
        return xp.sum(u * v, axis=-2, keepdims=True)

    def lengths_and_slopes(pair: Any, given: tuple[TwoBlocks, Array]) -> tuple[list[Array], Array]:
        """The multipliers μ, and Cb − λ sign(a) − μ M a above its twin."""
        blocks, strength = given
        pulls = [blocks.pull(side, pair[1 - side]) - strength * signs[side] for side in (0, 1)]
        lengths = [dot(pair[side], pulls[side]) for side in (0, 1)]
        slopes = [(pulls[i] - lengths[i] * blocks.metric(i, pair[i])) * xp.abs(signs[i]) for i in (0, 1)]
        return lengths, xp.concat(slopes, axis=-2)

    blocks, lengths = frozen[0], lengths_and_slopes(start, frozen)[0]
    used, zeros = xp.abs(xp.concat(signs, axis=-2)), [xp.zeros_like(weights) for weights in start]

    def by_side(x: Array, y: Array) -> Array:
        return xp.concat([xp.concat([x, zeros[0]], axis=-1), xp.concat([zeros[1], y], axis=-1)], axis=-2)

    normals = by_side(blocks.metric(0, start[0]), blocks.metric(1, start[1])) * used
    squares = dot(normals, normals)
    axes = normals * reciprocal_root(squares, squares > 0)

    def tangent(v: Array) -> Array:
        return v * used - axes @ (axes.mT @ v)

    def curvature(v: Array) -> Array:
        """Minus the Hessian of the Lagrangian. The normals get a curvature of one, so that it is definite."""
        along = tangent(v)
        parts = along[..., :p, :], along[..., p:, :]
        bent = [lengths[i] * blocks.metric(i, parts[i]) - blocks.pull(i, parts[1 - i]) for i in (0, 1)]
        return tangent(xp.concat(bent, axis=-2)) + (v - along)

    def newton(slopes: Array) -> Array:
        return tangent(conjugate_gradients(curvature, tangent(slopes), (-2, -1), max_iter=5000))

    def step(pair: Pair, given: tuple[TwoBlocks, Array]) -> Pair:
        unit = []
        for side in (0, 1):
            weights = pair[side] * xp.abs(signs[side])
            squares = dot(weights, given[0].metric(side, weights))
            unit.append(weights * reciprocal_root(squares, stop_gradient(squares) > 0))
        move = linear_map(newton, lengths_and_slopes(unit, given)[1])
        return unit[0] + move[..., :p, :], unit[1] + move[..., p:, :]

    return step


class _Sequence(NamedTuple):
    found: SparsePairs
    place: Array  # (k,): a one for the next pair.
    alive: Array  # Whether the last pair was not zero. After one that is, C stays as it is, and so all are.


def sparse_pairs(blocks: TwoBlocks, strength: Array, k: int, tol: float = TOLERANCE) -> SparsePairs:
    """``k`` pairs in turn, for a positive ``strength`` (..., 1, 1). Derivatives hold the zeros fixed."""
    xp, batch, like = namespace(strength), _batch_of(blocks, strength), stop_gradient(blocks.like)

    def with_next(state: _Sequence, remaining: TwoBlocks) -> _Sequence:
        pair, converged = leading_pair(remaining, strength, tol)
        a, b = implicit(pair, (remaining, strength), _newton_step)
        x, y, so_far = state.found
        found = SparsePairs(x + a * state.place, y + b * state.place, so_far & converged)
        return _Sequence(found, xp.roll(state.place, 1), xp.any(pair[0] != 0, axis=(-2, -1)))

    def advance(state: _Sequence) -> _Sequence:
        return with_next(state, blocks.deflated(state.found[:2])) if any_true(state.alive) else state

    x, y = (full((*batch, width, k), 0.0, like) for width in blocks.widths)
    yes = full(batch, True, like)
    start = _Sequence(SparsePairs(x, y, yes), constant(np.eye(1, k)[0], like), yes)
    return (with_next(start, blocks) if k == 1 else repeat(k, advance, start)).found
