"""The derivatives of log det Σ + tr(Σ⁻¹ S) in a model's parameters.

Every parameter moves Σ by c (a b' + b a') for two of a few columns, so the gradient and both Hessians are lookups in
matrices of order p + 2m.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, is_jax, namespace, once, take
from .._arrays.control import slices
from .._arrays.linalg import inverse_factor
from .._moments.deviance import deviance_from
from .layout import Directions
from .matrices import Tangents, entries

Lookups = Callable[[np.ndarray, np.ndarray], list[tuple[Array, Array]]]
"""From the a and the b of some parameters to pairs (X, Y) of matrices, with a column for each parameter."""

_IN_CACHE = 64  # Pieces that are this many times smaller than memory needs stay in the processor's cache.
_NARROWEST = 64  # Columns of a piece. Shorter rows are slow to gather.


def _summed_products(lookups: Lookups, rows: Directions, columns: Directions, like: Array) -> Array:
    """cₛ cₜ Σ X[aₛ, t] Y[bₛ, t], over the pairs of ``lookups``, for each s of ``rows`` and t of ``columns``."""

    def piece(some: Directions) -> Array:
        products = (take(x, rows.a, -2) * take(y, rows.b, -2) for x, y in lookups(some.a, some.b))
        result = next(products)
        for product in products:
            result += product
        return result * constant(rows.c[:, None] * some.c, like)

    size = _IN_CACHE * math.prod(like.shape[:-2]) * len(rows.a)
    if is_jax(like) or len(pieces := slices(len(columns.a), size, _NARROWEST, like)) < 2:
        return piece(columns)
    return namespace(like).concat([piece(columns.some(where)) for where in pieces], axis=-1)


def traces(u: Array, v: Array, rows: Directions, columns: Directions) -> Array:
    """tr(U Σₛ V Σₜ) for each parameter s of ``rows`` and t of ``columns``, U and V being between the columns."""

    def lookups(a: np.ndarray, b: np.ndarray) -> list[tuple[Array, Array]]:
        u_a, u_b = take(u, a, -1), take(u, b, -1)
        if u is v:
            return [(twice := 2 * u_a, u_b), (u_b, twice)]
        v_a, v_b = take(v, a, -1), take(v, b, -1)
        return [(u_a, v_b), (u_b, v_a), (v_a, u_b), (v_b, u_a)]

    return _summed_products(lookups, rows, columns, u)


def own_traces(u: Array, v: Array, which: Directions) -> Array:
    """The diagonal of ``traces``."""
    a, b, c = which
    crossed = entries(u, a, a) * entries(v, b, b) + entries(u, b, b) * entries(v, a, a)
    return (crossed + 2 * entries(u, a, b) * entries(v, a, b)) * constant(c * c, u)


class Derivatives(NamedTuple):
    """The likelihood around one model: W = Σ⁻¹ and the misfit M = W − W S W, both between the columns."""

    deviance: Array
    precision: Array
    misfit: Array
    tangents: Tangents

    @classmethod
    def at(cls, tangents: Tangents, sample: Array) -> "Derivatives":
        factor, p = inverse_factor(tangents.covariance), sample.shape[-1]
        whitened = factor @ tangents.columns
        precision = whitened.mT @ whitened
        weighted = precision[..., :p, :]  # W times the columns, since the first are those of the identity.
        deviance = once(deviance_from(factor, weighted[..., :p], sample))
        return cls(deviance, precision, precision - weighted.mT @ sample @ weighted, tangents)

    def gradient(self, which: Directions) -> Array:
        return constant(2 * which.c, self.misfit) * entries(self.misfit, which.a, which.b)

    def information(self, rows: Directions, columns: Directions, *, groups: slice | None = None) -> Array:
        """The expected Hessian."""
        precision = self.precision if groups is None else self.precision[..., groups, :, :]
        return traces(precision, precision, rows, columns)

    def own_information(self, which: Directions) -> Array:
        """Its diagonal."""
        return own_traces(self.precision, self.precision, which)

    def hessian(self, which: Directions, share: Array | float = 1.0) -> Array:
        """With a ``share`` of the terms in the misfit: none gives the expected Hessian, and all the observed.

        It is the ``traces`` of W and W − 2M, plus those of 2M and the ``second_order`` V, with like terms collected.
        """
        matrices = self.precision, self.misfit * (2 * share), self.tangents.second_order() - self.precision

        def lookups(a: np.ndarray, b: np.ndarray) -> list[tuple[Array, Array]]:
            (w_a, w_b), (m_a, m_b), (v_a, v_b) = ((take(x, a, -1), take(x, b, -1)) for x in matrices)
            twice = 2 * w_b
            return [(w_a, twice - m_b), (twice, w_a), (m_a, v_b), (m_b, v_a), (v_b, m_a)]

        return _summed_products(lookups, which, which, self.misfit)
