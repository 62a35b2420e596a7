"""Varimax and its family, by turning every pair of factors at once.

In the turn of two factors, an orthomax criterion is a wave of period π/2, so the best angle has a closed form
(Kaiser, 1958). Near simple structure the pairs hardly interact, and all can take their angles together. A step needs
no value and no search, so it is half of the general one, in time and in the size of its program.
"""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, diagonal, epsilon, full, largest, namespace, total
from .._arrays.members import iterate
from .._solvers.matrix_functions import orthonormalized
from .criteria import Orthomax
from .descent import WIDENING, Reached

_CAUTION = 1.01  # On the curvature, so that rounding does not turn a pair in which the criterion is flat.


class _State(NamedTuple):
    count: Array
    axes: Array
    angles: Array
    products: Array  # Of the factors' loadings, before the turn.
    fourth_moments: Array  # The same of their squares.


def turn_pairs(criterion: Orthomax, factors: Array, starts: Array, tol: float, max_iter: int) -> tuple[Reached, Array]:
    """Where ``starts`` (..., count, m, m) come to, and the criterion's scale."""
    xp, (m, p), batch = namespace(factors), factors.shape[-2:], tuple(factors.shape[:-2])
    kappa, quarter = criterion.kappa(p, m), constant(np.tri(m, k=-1) / 4, factors)

    def step(state: _State, given: tuple[Array, Array]) -> _State:
        factors, ridge = given
        rotated = state.axes @ factors
        squares = rotated * rotated
        products, fourth = rotated @ rotated.mT, squares @ squares.mT
        cubes = (rotated * squares) @ rotated.mT
        sizes, shrunk = diagonal(products)[..., None], kappa * products
        own = _CAUTION / 4 * diagonal(fourth)[..., None] + ridge
        apart = sizes - sizes.mT
        sine = cubes - cubes.mT - apart * shrunk
        cosine = own + own.mT - 1.5 * fourth - kappa / 4 * apart * apart + shrunk * products
        angles = xp.atan2(sine, cosine) * quarter
        angles = angles - angles.mT
        busy = xp.vecdot(angles, angles)[..., None]  # Large turns do interact, so a factor that has many goes slowly.
        turn = angles / (1 + busy + busy.mT)
        return _State(state.count + 1, orthonormalized(state.axes + turn @ state.axes), angles, products, fourth)

    def tolerance(state: _State) -> Array:
        return tol * WIDENING**state.count

    def finished(state: _State) -> Array:
        return ~(largest(state.angles, (-3, -2, -1)) > tolerance(state)) | (state.count >= max_iter)

    factors = factors[..., None, :, :]
    scale = total(xp.sum(factors * factors, axis=-2, keepdims=True) ** 2)[..., 0] / 4 + epsilon(factors) ** 4
    ridge = epsilon(factors) ** 1.5 * scale[..., None, None, None]  # For pairs of empty factors.
    ones = xp.ones_like(starts)
    last = iterate(
        step, finished, _State(full(batch, 0.0, factors), starts, ones, ones, ones), (factors, ridge), cheap=True
    )
    value = xp.sum(kappa * diagonal(last.products) ** 2 - diagonal(last.fourth_moments), axis=-1) / 4
    arrived = largest(last.angles, (-2, -1)) <= tolerance(last)[..., None]
    return Reached(last.axes, value, arrived, full(value.shape, False, value)), scale
