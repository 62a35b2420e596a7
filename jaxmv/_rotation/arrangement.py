"""The order and signs of factors, as signed permutation matrices to multiply loadings by."""

import itertools
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from .._arrays.arrays import Array, arange, as_float, column_products, constant, epsilon, namespace, once, summed
from .._arrays.derivatives import stop_gradient
from .._solvers.assignment import cheapest_assignment

_ENUMERATED = 6  # Up to this many factors, trying every permutation is one small product.


@lru_cache(maxsize=64)
def _nearly_ones(p: int, rounding: float) -> np.ndarray:
    """As a column, falling by a little more than rounding."""
    return 1 + 4 * rounding**0.6 / np.sqrt(np.arange(1, p + 1))[:, None]


def signs(loadings: Array) -> Array:
    """±1 for each column, to make its sum positive. Where that is zero but for rounding, earlier variables decide."""
    loadings = stop_gradient(loadings)
    weights = constant(_nearly_ones(loadings.shape[-2], epsilon(loadings)), loadings)
    return 1 - 2 * as_float(column_products(loadings, weights)[..., 0, :] < 0, loadings)


def _permutation(order: Array, like: Array) -> Array:
    """The matrix whose column j picks column ``order[j]``."""
    return as_float(arange(order.shape[-1], like)[:, None] == order[..., None, :], like)


def by_size(loadings: Array, keep: int = 0) -> Array:
    """Falling sums of squares after the first ``keep`` columns, each with a positive sum."""
    xp, loadings = namespace(loadings), stop_gradient(loadings)
    signed = once(signs(loadings) * summed(loadings * loadings, -2))
    sizes = xp.abs(signed)
    if keep:
        sizes = xp.where(arange(sizes.shape[-1], sizes) < keep, xp.inf, sizes)
    own, others, numbers = sizes[..., :, None], sizes[..., None, :], arange(sizes.shape[-1], sizes)
    ahead = (others > own) | (others == own) & (numbers < numbers[:, None])
    places = xp.sum(as_float(ahead, sizes), axis=-1, keepdims=True)
    return (1 - 2 * as_float(signed < 0, sizes))[..., :, None] * as_float(places == as_float(numbers, sizes), sizes)


def harmless_arrangement(loadings: Array, harmless: Callable[[Array], Array]) -> Array:
    """As much of the conventional order and signs as a user's function allows; ``harmless`` judges a stack of them."""
    xp, m = namespace(loadings), loadings.shape[-1]
    options = [by_size(loadings, keep) for keep in (0, 1, m)]
    stack = xp.stack([*options, xp.abs(options[-1])])
    return xp.take_along_axis(stack, xp.argmax(harmless(stack), axis=0)[None, ..., None, None], axis=0)[0]


@cache
def _orders(m: int) -> tuple[np.ndarray, np.ndarray]:
    orders = np.array(list(itertools.permutations(range(m))), dtype=np.int32)
    return orders, (orders[:, None, :] == np.arange(m)[:, None]).reshape(len(orders), -1).T.astype(float)


def toward(loadings: Array, target: Array) -> Array:
    """The order and signs that bring ``loadings`` nearest to ``target`` in least squares. NaN is a free cell."""
    xp, m = namespace(loadings), loadings.shape[-1]
    loadings, target = stop_gradient((loadings, target))
    given = ~xp.isnan(target)
    products = loadings.mT @ xp.where(given, target, 0.0)
    costs = (loadings * loadings).mT @ as_float(given, loadings) - 2 * xp.abs(products)
    if m <= _ENUMERATED:
        orders, cells = (constant(table, costs) for table in _orders(m))
        best = xp.argmin(xp.reshape(costs, (*costs.shape[:-2], m * m)) @ cells, axis=-1)
        order = xp.reshape(xp.take(orders, xp.reshape(best, (-1,)), axis=0), costs.shape[:-1])
    else:
        order = cheapest_assignment(costs.mT)
    return _permutation(xp.astype(order, arange(1, costs).dtype), costs) * (1 - 2 * as_float(products < 0, costs))
