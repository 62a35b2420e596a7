"""Varimax and its family, by turning every pair of factors at once.

In the turn of two factors, an orthomax criterion is a wave of period π/2, so the best angle has a closed form
(Kaiser, 1958). Near simple structure the pairs hardly interact, and all can take their angles together. A step needs
no value and no search, so it is half of the general one, in time and in the size of its program.
"""

from typing import NamedTuple

from .._arrays.arrays import (
    Array,
    column_products,
    diagonal,
    divided,
    epsilon,
    expand,
    eye,
    full,
    largest,
    namespace,
    once,
    small_product,
    summed,
    total,
)
from .._arrays.members import iterate
from .._solvers.matrix_functions import orthonormalized
from .criteria import Orthomax
from .descent import WIDENING, Reached, inner
from .padded import kappa_for

_SLOW_RUN = 80  # After n steps, the momentum is (n / (n + this))².


class _State(NamedTuple):
    axes: Array
    turn: Array  # The last step's angle for each pair.
    products: Array  # Of the factors' loadings, before the turn.
    fourth_moments: Array  # The same of their squares.
    n_steps: Array


def _at_unit_scale(factors: Array) -> Array:
    """With squared communalities that sum to four, which bounds the size of quartimax by one."""
    scale = total(column_products(factors, factors) ** 2) / 4 + epsilon(factors) ** 4
    return divided(factors, scale[..., None, None] ** 0.25)


def turn_pairs(criterion: Orthomax, factors: Array, starts: Array, tol: float, max_iter: int) -> Reached:
    """Where ``starts`` (..., count, m, m) come to, with values for factors of unit scale."""
    xp, batch, m = namespace(factors), tuple(factors.shape[:-2]), factors.shape[-2]
    nearly_three_halves = 1.5 * (1 - epsilon(factors) ** 0.3)  # Rounding must not turn a pair whose wave is flat.
    ridge = 2 * epsilon(factors) ** 1.5 + 8 * eye(m, factors)  # Nor may two empty factors turn, or one with itself.

    def step(state: _State, factors: Array) -> _State:
        rotated, kappa = small_product(state.axes, factors), kappa_for(criterion, factors)
        squares = rotated * rotated
        products = small_product(rotated, rotated.mT)
        fourth = small_product(squares, squares.mT)
        cubes = small_product(rotated * squares, rotated.mT)

        sizes, own = diagonal(products)[..., None], diagonal(fourth)[..., None]
        apart, shrunk = sizes - sizes.mT, kappa * products
        sine = cubes - cubes.mT - apart * shrunk
        cosine = 0.25 * (own + own.mT - kappa * apart * apart) - nearly_three_halves * fourth + shrunk * products
        phases = xp.atan2(sine, cosine + ridge)

        # The best angle is a quarter of the phase. Large turns do interact, so many at once are shortened.
        angles = divided(phases, once(4.0 + 0.25 / m * inner(phases, phases))[..., None, None])
        # A run is long where small turns interact too, and crawl or swing to and fro. Momentum cures both.
        carried = expand(state.n_steps**2, angles) * state.turn
        turn = angles + divided(carried, expand((state.n_steps + _SLOW_RUN) ** 2, angles))
        axes = orthonormalized(once(state.axes + small_product(turn, state.axes)))
        return _State(axes, turn, products, fourth, state.n_steps + 1)

    def finished(state: _State) -> Array:
        moving = largest(state.turn, (-3, -2, -1)) > tol * WIDENING**state.n_steps
        return ~moving | (state.n_steps >= max_iter)

    first = _State(starts, starts, starts, starts, full(batch, 0.0, starts))  # A first step uses only the axes.
    last = iterate(step, finished, first, _at_unit_scale(factors)[..., None, :, :], cheap=True)
    value = summed(kappa_for(criterion, factors) * diagonal(last.products) ** 2 - diagonal(last.fourth_moments)) / 4
    arrived = largest(last.turn, (-2, -1)) <= tol * WIDENING**max_iter
    return Reached(last.axes, last.axes, value, arrived, full(value.shape, False, value))
