"""A covariance matrix as a product: held whole, or reached through wide rows that are never copied."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import Array, diagonal, epsilon, full, is_jax, namespace, outer
from .._arrays.control import cut, on_any_sharding, slices
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._input.pieces import Piecewise
from .._input.sparse import SparseRows
from .sparse import sparse_margins

_WIDE_FROM = 1000


def is_wide(n: int, p: int, limit: int) -> bool:
    """Whether products with the rows beat forming the matrix, or are the only way."""
    return p > max(n, _WIDE_FROM) or p > limit


class Dense(NamedTuple):
    matrix: Array

    @property
    def diagonal(self) -> Array:
        return diagonal(self.matrix)

    @property
    def rounding(self) -> Array:
        """The relative error of a product."""
        return full(self.matrix.shape[:-2], epsilon(self.matrix), self.matrix)

    def times(self, rows: Array) -> Array:
        return rows @ self.matrix

    def scaled(self, factors: Array) -> "Dense":
        return Dense(self.matrix * outer(factors, factors))


class Wide(NamedTuple):
    """The covariance of ``x * factors``. Centring happens on the short side, after the product with ``x``."""

    x: Array
    share: Array  # The rows' weights, summing to one.
    inflation: Array  # n / (n − 1).
    factors: Array
    diagonal: Array
    rounding: Array

    def scores(self, rows: Array) -> Array:
        """(..., k, p) to the centred (..., k, n)."""
        rows = rows * self.factors[..., None, :]
        if type(self.x) is np.ndarray and self.x.dtype == rows.dtype:  # OpenBLAS is a fifth quicker this way round.
            scores = (self.x @ rows.mT).mT
        elif self.x.dtype == rows.dtype or is_jax(rows):
            scores = rows @ self.x.mT
        else:
            scores = sum(some @ block.mT for some, block in self._blocks(rows, rows))
        return scores - scores @ self.share[..., None]

    def covariances(self, scores: Array) -> Array:
        """Of centred (..., k, n) with each variable: (..., k, p)."""
        scores = scores * (self.share * self.inflation[..., None])[..., None, :]
        if self.x.dtype == scores.dtype or is_jax(scores):
            return scores @ self.x * self.factors[..., None, :]
        parts = [scores @ block * some for some, block in self._blocks(self.factors[..., None, :], scores)]
        return namespace(scores).concat(parts, axis=-1)

    def times(self, rows: Array) -> Array:
        return self.covariances(self.scores(rows))

    def scaled(self, factors: Array) -> "Wide":
        return self._replace(factors=self.factors * factors, diagonal=self.diagonal * factors * factors)

    def _blocks(self, beside: Array, like: Array) -> Array:
        """Rows of another dtype are converted a few columns at a time. Each block comes with those of ``beside``."""
        pieces = slices(self.x.shape[-1], 16 * self.x.shape[-2], 64, like)
        for some, block in zip(cut(beside, pieces, -1), cut(self.x, pieces, -1), strict=True):
            yield some, namespace(like).astype(block, like.dtype)


Operator = Dense | Wide


def _margins_at_once(x: Array, share: Array) -> tuple[Array, Array]:
    shift = stop_gradient(share[..., None, :] @ x)
    offset = jnp.sum((x - shift) * share[..., None], axis=-2)
    variance = jnp.sum((x - shift) ** 2 * share[..., None], axis=-2) - offset**2
    return shift[..., 0, :] + offset, jnp.where(variance <= 256 * epsilon(share) * offset**2, 0, variance)


def _margins_in_blocks(x: Array, share: Array) -> tuple[Array, Array]:
    xp, weights = namespace(x), share[..., None, :]
    heaviest = int(xp.argmax(xp.sum(xp.reshape(share, (-1, share.shape[-1])), axis=0)))
    shift = xp.astype(stop_gradient(x[..., heaviest : heaviest + 1, :]), share.dtype)
    n, p = x.shape[-2:]
    by_columns = getattr(x, "strides", (1, 0))[-2] < getattr(x, "strides", (1, 0))[-1]
    means, variances = [], []
    across = slices(p, 32 * n if by_columns else 256, like=x)
    for columns, origin in zip(cut(x, across, -1), cut(shift, across, -1), strict=True):
        first = second = 0.0
        down = slices(n, 32 * columns.shape[-1], like=x)
        for block, some in zip(cut(columns, down, -2), cut(weights, down, -1), strict=True):
            centred = xp.astype(block, share.dtype, copy=False) - origin
            first, second = first + some @ centred, second + some @ (centred * centred)
        means.append(origin + first)
        variances.append(second - first * first)
    return xp.concat(means, axis=-1)[..., 0, :], xp.concat(variances, axis=-1)[..., 0, :]


@kernel
def wide_margins(weights: Array, x: Array, n_obs: Array) -> tuple[Array, Array, Array]:
    """Each column's mean and variance, and each row's share of the weight."""
    xp = namespace(weights)
    share = weights / xp.sum(weights, axis=-1, keepdims=True)
    if isinstance(x, SparseRows):
        mean, variance = sparse_margins(x, share)
    else:
        mean, variance = on_any_sharding(_margins_at_once, x, share) if is_jax(x) else _margins_in_blocks(x, share)
    return mean, variance * (n_obs / (n_obs - 1))[..., None], share


def wide_operator(x: Array, share: Array, n_obs: Array, mean: Array, variance: Array) -> Wide:
    xp, batch = namespace(mean), mean.shape[:-1]
    # Products with uncentred rows lose the digits that a large mean takes.
    rounding = epsilon(mean) * xp.sqrt(1 + xp.mean(stop_gradient(mean * mean / variance), axis=-1))
    x = x if isinstance(x, Piecewise) else xp.broadcast_to(x, (*batch, *x.shape[-2:]))
    share = xp.broadcast_to(share, (*batch, share.shape[-1]))
    return Wide(x, share, xp.broadcast_to(n_obs / (n_obs - 1), batch), xp.ones_like(mean), variance, rounding)
