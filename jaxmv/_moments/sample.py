"""The pass over complete rows: a mean and a covariance with the total weight as divisor."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import NUMPY, Array, at_least, diagonal, epsilon, is_jax, namespace, outer
from .._arrays.control import cut, on_any_sharding, slices
from .._arrays.derivatives import gram, stop_gradient
from .._arrays.kernels import kernel

_SPLIT_ORDER = 512
_NARROW = 8  # Below this many columns XLA's product adds rows one by one, which costs float32 three digits.


def side_by_side(blocks: list[Array]) -> Array:
    if len(blocks) == 1:
        return blocks[0]
    xp = namespace(blocks[0])
    batch = np.broadcast_shapes(*(tuple(block.shape[:-2]) for block in blocks))
    return xp.concat([xp.broadcast_to(block, (*batch, *block.shape[-2:])) for block in blocks], axis=-1)


def _in_blocks(blocks: list[Array], weights: Array | None, dtype: Any) -> tuple[Array, Array]:
    """Shift by a typical row, which keeps a large mean from costing digits, and sum a few rows at a time."""
    xp, n = namespace(blocks[0]), blocks[0].shape[-2]

    def joined(parts: Iterable[Array]) -> Array:
        return side_by_side([xp.astype(part, dtype, copy=False) for part in parts])

    if weights is None:
        head = stop_gradient(joined(block[..., : min(n, 32), :] for block in blocks))
        shift = head[..., :1, :] + xp.sum(head - head[..., :1, :], axis=-2, keepdims=True) / head.shape[-2]
    else:
        heaviest = int(xp.argmax(xp.sum(xp.reshape(weights, (-1, n)), axis=0)))
        shift = stop_gradient(joined(block[..., heaviest : heaviest + 1, :] for block in blocks))
    p = shift.shape[-1]
    members = math.prod(
        np.broadcast_shapes(tuple(shift.shape[:-2]), () if weights is None else tuple(weights.shape[:-1]))
    )
    sums = products = None
    pieces = slices(n, 16 * p * members, max(512, 2 * p), shift)
    shares = None if weights is None else cut(weights, pieces, -1)
    for number, parts in enumerate(zip(*(cut(block, pieces, -2) for block in blocks), strict=True)):
        centred = joined(parts) - shift
        share = xp.ones_like(centred[..., :, 0]) if shares is None else shares[number]
        part = gram(centred) if weights is None else (centred * share[..., None]).mT @ centred
        part, row = (xp.astype(a, xp.float64, copy=False) for a in (part, share[..., None, :] @ centred))
        sums, products = (row, part) if sums is None else (sums + row, products + part)
    assert sums is not None and products is not None
    size = n if weights is None else xp.sum(weights, axis=-1)[..., None, None]
    offset = sums / size
    return (shift + offset)[..., 0, :], products / size - offset.mT * offset


def _by_upper_blocks(z: Array) -> Array:
    """XLA has no symmetric product, so on a CPU a large one is done as the upper blocks of a 4×4 grid."""
    parts = jnp.array_split(z, 4, axis=-1)
    upper = {(i, j): parts[i].mT @ parts[j] for i in range(4) for j in range(i, 4)}
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].mT for j in range(4)] for i in range(4)])


def _cross_products(z: Array) -> Array:
    if z.shape[-1] < _SPLIT_ORDER:
        return z.mT @ z
    return jax.lax.platform_dependent(z, cpu=_by_upper_blocks, default=lambda z: z.mT @ z)


def _products(z: Array, share: Array | None) -> Array:
    """z' diag(share) z."""
    weighted = z if share is None else z * share[..., None]
    if z.shape[-1] < _NARROW:
        return jnp.sum(outer(weighted, z), axis=-3)
    return gram(z, _cross_products) if share is None else weighted.mT @ z


def _at_once(dtype: Any, blocks: list[Array], weights: Array | None) -> tuple[Array, Array]:
    """Whole-array operations, which XLA fuses and can shard by rows."""
    x = side_by_side([block.astype(dtype) for block in blocks])
    share = None if weights is None else weights / jnp.sum(weights, axis=-1, keepdims=True)
    size = x.shape[-2] if share is None else 1

    def column_totals(rows: Array) -> Array:
        return jnp.sum(rows if share is None else share[..., None] * rows, axis=-2)

    shift = stop_gradient(column_totals(x)) / size
    centred = x - shift[..., None, :]
    left = column_totals(centred)  # What rounding left of the mean.
    covariance = (_products(centred, share) - outer(left, left) / size) / size
    varies = ~(diagonal(covariance) <= 256 * epsilon(x) / size**2 * left**2)
    return shift + left / size, covariance * outer(varies, varies)


@kernel
def _compiled(blocks: list[Array], weights: Array | None, *, dtype: Any) -> tuple[Array, Array]:
    return on_any_sharding(partial(_at_once, dtype), blocks, weights)


def mean_and_scatter(blocks: list[Array], weights: Array | None, dtype: Any) -> tuple[Array, Array]:
    """The moments of tables that stand side by side. Rows keep their own dtype until a block of them is used."""
    if not is_jax(blocks[0]):
        first, xp = blocks[0], namespace(blocks[0])
        if weights is None and first.ndim > 2 and all(block.shape[:-1] == first.shape[:-1] for block in blocks):
            pieces = slices(first.shape[0], 8 * math.prod(first.shape[1:]), like=first)  # Members go in pieces too.
            if len(pieces) > 1:
                members = zip(*(cut(block, pieces, 0) for block in blocks), strict=True)
                parts = [mean_and_scatter(list(some), None, dtype) for some in members]
                return xp.concat([part[0] for part in parts]), xp.concat([part[1] for part in parts])
        with np.errstate(all="ignore"):
            return _in_blocks(blocks, weights, dtype)
    return _compiled(blocks, weights, dtype=dtype)


def unbiased(scatter: Array, n_obs: Array) -> Array:
    """From the divisor n to n − 1. One observation has no scatter, and keeps none."""
    return scatter * (n_obs / at_least(n_obs - 1, 1e-3))[..., None, None]


def standardized(covariance: Array) -> tuple[Array, Array]:
    """The correlation matrix and the standard deviations."""
    xp = namespace(covariance)
    if xp is NUMPY:
        with np.errstate(all="ignore"):
            scale = np.sqrt(diagonal(covariance))
            return covariance * outer(1 / scale, 1 / scale), scale
    scale = xp.sqrt(diagonal(covariance))
    return covariance * outer(1 / scale, 1 / scale), scale
