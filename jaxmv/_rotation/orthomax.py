"""Varimax and its family, by turning every pair of factors at once.

In the turn of two factors, an orthomax criterion is a wave of period π/2, so the best angle has a closed form
(Kaiser, 1958). Near simple structure the pairs hardly interact, and all can take their angles together. A step needs
no value and no search, so it is half of the general one, in time and in the size of its program.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    at_least,
    column_products,
    constant,
    diagonal,
    epsilon,
    full,
    is_jax,
    largest,
    namespace,
    once,
    small_product,
    summed,
    total,
)
from .._arrays.members import iterate_after
from .._solvers.matrix_functions import orthonormalized
from .criteria import Orthomax
from .descent import WIDENING, Reached
from .padded import kappa_for

_CAUTION = 1.01  # On the curvature, so that rounding does not turn a pair in which the criterion is flat.
_PLAIN_STEPS = 8  # That a generic start takes before there is anything to test or to extrapolate.
_FARTHEST = 10.0  # Steps' worth of an extrapolation.
_LINEAR = 0.05  # An angle under which a run is near enough to its end to be extrapolated.


class _State(NamedTuple):
    axes: Array
    plain: Array  # The last step as the angles gave it.
    turn: Array  # As it was taken.
    products: Array  # Of the factors' loadings, before the turn.
    fourth_moments: Array  # The same of their squares.
    n_steps: Array


@cache
def _quarters(m: int) -> np.ndarray:
    """Below the diagonal."""
    return np.tri(m, k=-1) / 4


def _extrapolated(plain: Array, state: _State) -> Array:
    """Where pairs do interact, plain steps crawl or swing to and fro. A secant step (Anderson, 1965) cures both."""
    xp, change = namespace(plain), plain - state.plain
    mix = total(change * plain) / total(change * change)
    # From one up, steps are growing as a run leaves a saddle, to which the secant would lead back.
    useful = (mix < 0.99) & ((mix > 0) | (total(plain * plain) < 2 * _LINEAR**2))
    mix = once(xp.where(useful, at_least(mix, -_FARTHEST), 0.0))
    return plain - mix[..., None, None] * (state.turn + change)


def turn_pairs(criterion: Orthomax, factors: Array, starts: Array, tol: Any, max_iter: int) -> tuple[Reached, Array]:
    """Where ``starts`` (..., count, m, m) come to, and the criterion's scale."""
    xp, batch = namespace(factors), tuple(factors.shape[:-2])
    quarters = constant(_quarters(factors.shape[-2]), factors)

    def step(state: _State, given: tuple[Array, Array], under_way: Any) -> _State:
        factors, ridge = given
        rotated, kappa = small_product(state.axes, factors), kappa_for(criterion, factors)
        squares = rotated * rotated
        products, fourth = small_product(rotated, rotated.mT), small_product(squares, squares.mT)
        cubes = small_product(rotated * squares, rotated.mT)
        sizes, shrunk = diagonal(products)[..., None], kappa * products
        own = _CAUTION / 4 * diagonal(fourth)[..., None] + ridge
        apart = sizes - sizes.mT
        sine = cubes - cubes.mT - apart * shrunk
        cosine = own + own.mT - 1.5 * fourth - kappa / 4 * apart * apart + shrunk * products
        angles = xp.atan2(sine, cosine) * quarters
        angles = angles - angles.mT
        busy = xp.vecdot(angles, angles)[..., None]  # Large turns do interact, so a factor that has many goes slowly.
        plain = angles / (1 + busy + busy.mT)
        turn = plain if under_way is False else _extrapolated(plain, state)
        axes = orthonormalized(once(state.axes + small_product(turn, state.axes)))
        return _State(axes, plain, turn, products, fourth, state.n_steps + 1)

    def finished(state: _State) -> Array:
        moving = largest(state.plain, (-3, -2, -1)) > tol * WIDENING**state.n_steps
        return ~moving | (state.n_steps >= max_iter)

    factors = factors[..., None, :, :]
    scale = total(column_products(factors, factors)[..., 0, :] ** 2) / 4 + epsilon(factors) ** 4
    ridge = epsilon(factors) ** 1.5 * scale[..., None, None, None]  # For pairs of empty factors.
    ones = full(starts.shape, 1.0, starts)
    first = _State(starts, ones, ones, ones, ones, full(batch, 0.0, factors))
    n_opening = 0 if starts.shape[-3] == 1 or is_jax(starts) else _PLAIN_STEPS
    last = iterate_after(n_opening, step, finished, first, (factors, ridge))
    kappa = kappa_for(criterion, factors[..., 0, :, :])
    value = summed(kappa * diagonal(last.products) ** 2 - diagonal(last.fourth_moments)) / 4
    arrived = largest(last.plain, (-2, -1)) <= tol * WIDENING**max_iter
    return Reached(last.axes, value, arrived, full(value.shape, False, value)), scale
