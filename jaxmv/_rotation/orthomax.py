"""Varimax and quartimax, by turning every pair of factors at once.

In the turn of two factors, an orthomax criterion is a wave of period π/2, so the best angle has a closed form
(Kaiser, 1958). Near simple structure the pairs hardly interact, and all can take their angles together. Elsewhere
they would crawl or swing to and fro, so the angles are scaled by the rate of Barzilai and Borwein (1988). A step needs
no value and no search, so it is half of the general one, in time and in the size of its program.
"""

import math
from typing import Any, NamedTuple

from .._arrays.arrays import (
    Array,
    column_products,
    diagonal,
    divided,
    epsilon,
    eye,
    full,
    is_jax,
    largest,
    namespace,
    once,
    small_product,
    summed,
    total,
)
from .._arrays.derivatives import stop_gradient
from .._arrays.members import iterate
from .._solvers.matrix_functions import orthonormalized
from .criteria import Orthomax
from .descent import WIDENING, Reached
from .padded import kappa_for

# Up to these the moments are one product: loadings over all starts, or on JAX, whose calls cost little, factors.
_ONE_PRODUCT_UP_TO, _FEW_FACTORS = 2000, 12
_LONGEST_TURN = 1.2  # As a matrix norm. After twice that, one correction might not keep the axes near orthonormal.


class _State(NamedTuple):
    axes: Array
    phases: Array  # Four times the best angle of each pair, before the last step.
    rate: Array  # The multiple of them that it took.
    moments: Any  # Before it too.
    n_steps: Array


def at_unit_scale(factors: Array) -> Array:
    """With communalities whose squares average one, as they do after Kaiser's normalisation."""
    squares = column_products(*stop_gradient((factors, factors))) ** 2
    return divided(factors, (total(squares) / squares.shape[-1] + epsilon(squares) ** 4)[..., None, None] ** 0.25)


def _moments(rotated: Array, at_once: bool) -> Array | tuple[Array, ...]:
    """The sums of a b, a² b² and a³ b over the loadings of each two factors, for ``_unpacked`` to read.

    ``at_once``, they are blocks of one product, which is quicker where calls cost more than their work.
    """
    squares = rotated * rotated
    if at_once:
        powers = namespace(rotated).concat([rotated, squares, rotated * squares], axis=-2)
        return small_product(powers, powers.mT)
    products, fourth = small_product(rotated, rotated.mT), small_product(squares, squares.mT)
    squares *= rotated
    return products, fourth, small_product(squares, rotated.mT)


def _unpacked(moments: Array | tuple[Array, ...], m: int) -> tuple[Array, ...]:
    if isinstance(moments, tuple):
        return moments
    return moments[..., :m, :m], moments[..., m : 2 * m, m : 2 * m], moments[..., 2 * m :, :m]


def _rate(last: _State, phases: Array, negligible: float) -> Array:
    """The last one, over the share of the phases that it removed. For ``negligible`` phases it is a quarter."""
    xp, shape, floor = namespace(phases), (*phases.shape[:-2], -1), negligible**2
    before, now = xp.reshape(last.phases, shape), xp.reshape(phases, shape)
    size = xp.vecdot(before, before)
    rate = (last.rate * size + floor / 4) / (xp.abs(xp.vecdot(before, before - now)) + floor)
    return xp.minimum(rate, _LONGEST_TURN * (xp.vecdot(now, now) + floor) ** -0.5)


def turn_pairs(criterion: Orthomax, factors: Array, starts: Array, tol: float, max_iter: int) -> Reached:
    """Where ``starts`` (..., count, m, m) come to, for factors ``at_unit_scale``. Values are for each variable."""
    xp, (*batch, m, p), eps = namespace(factors), factors.shape, epsilon(factors)
    nearly_three_halves = 1.5 * (1 - eps**0.3)  # Rounding must not turn a pair whose wave is flat.
    least = p * (eps**1.5 + eye(m, factors) / eps)  # Nor may two empty factors turn, or one with itself.
    at_once = m <= _FEW_FACTORS if is_jax(factors) else math.prod(starts.shape[:-1]) * p <= _ONE_PRODUCT_UP_TO

    def step(state: _State, factors: Array) -> _State:
        moments, kappa = _moments(small_product(state.axes, factors), at_once), kappa_for(criterion, factors)
        products, fourth, cubes = _unpacked(moments, m)

        sizes, own = diagonal(products)[..., None], diagonal(fourth)[..., None]
        apart, both, shrunk = sizes - sizes.mT, own + own.mT, kappa * products
        sine = cubes - cubes.mT - apart * shrunk
        cosine = 0.25 * (both - kappa * apart * apart) - nearly_three_halves * fourth + shrunk * products
        phases = xp.atan2(sine, xp.where(both < least, 1.0, cosine))

        rate = once(_rate(state, phases, 4 * tol))
        turn = rate[..., None, None] * phases
        axes = orthonormalized(once(state.axes + small_product(turn, state.axes)))
        return _State(axes, phases, rate, moments, state.n_steps + 1)

    def finished(state: _State) -> Array:
        moving = largest(state.phases, (-3, -2, -1)) > 4 * tol * WIDENING**state.n_steps
        return ~moving | (state.n_steps >= max_iter)

    # Any large phases make the first rate about a quarter. Of the moments, JAX needs the shape, and others nothing.
    quarter, blank = full(starts.shape[:-2], 0.25, starts), _moments(starts, at_once) if is_jax(starts) else None
    unturned = _State(starts, 1e3 * starts, quarter, blank, full(tuple(batch), 0.0, starts))
    last = iterate(step, finished, unturned, once(factors)[..., None, :, :], cheap=True)
    products, fourth, _ = _unpacked(last.moments, m)
    value = summed(kappa_for(criterion, factors) * diagonal(products) ** 2 - diagonal(fourth)) / p
    arrived = largest(last.phases, (-2, -1)) <= 4 * tol * WIDENING**max_iter
    return Reached(last.axes, last.axes, value, arrived, full(value.shape, False, value))
