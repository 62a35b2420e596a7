"""Leading eigenpairs of a symmetric matrix that is known through products, refined from a warm basis.

Vectors are rows, (..., k, p), which BLAS multiplies up to twice as fast as columns. Eigenvalues rise.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, at_least, at_most, constant, diagonal, epsilon, eye, full, largest, namespace
from .._arrays.control import select, while_any
from .._arrays.linalg import eigh, inverse_factor

GUARDS = 4
"""Extra vectors. They set the gap that governs convergence when the last wanted eigenvalue has close neighbours."""

_MAX_DEGREE = 16
_SHORT = 128


class Refined(NamedTuple):
    values: Array
    vectors: Array
    error: Array  # In the wanted vectors, each scaled by the root of its eigenvalue.
    value_error: Array  # In each eigenvalue.
    gain: Array  # What the correction added to each eigenvalue.


@cache
def _noise_tables(count: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2, count, side))


def generic_basis(count: int, size: int, like: Array) -> Array:
    """Fixed pseudo-random rows of about unit length. Long ones come from two short tables, to keep programs small."""
    if size <= _SHORT:
        return constant(_noise_tables(count, size)[0] / math.sqrt(size), like)
    xp, side = namespace(like), math.isqrt(size - 1) + 1
    tables = constant(_noise_tables(count, max(side, count)), like)
    rows = xp.reshape(tables[0, :, : -(-size // tables.shape[-1]), None] * tables[1, :, None, :], (count, -1))
    return rows[:, :size] / math.sqrt(size)


def refine(
    times: Callable[[Array], Array],
    basis: Array,
    wanted: int,
    bottom: Array,
    rounding: Array,
    accuracy: Array,
    squared_norm: Array | None = None,
) -> Refined:
    """One Rayleigh–Ritz step, then a Chebyshev correction of the lowest degree that reaches ``accuracy``.

    Each Ritz vector u gets a correction t, orthogonal to all of them, that approaches the solution of
    (λ − B) t = B u − λ u. Unlike a filter on the basis itself, this stays well conditioned however strong the
    leading eigenvalues are. ``bottom`` bounds the spectrum below; ``rounding`` is the relative error of ``times``.
    What the Ritz values leave of B's ``squared_norm`` (Frobenius) bounds it too, far better if B is nearly of low rank.
    """
    xp, count = namespace(basis), basis.shape[-2]
    first = count - wanted

    def norms(rows: Array) -> Array:
        return xp.vecdot(rows, rows)

    product, gram = times(basis), basis @ basis.mT
    whiten = inverse_factor(gram + eye(count, gram) * (epsilon(gram) * diagonal(gram))[..., None])
    values, rotation = eigh(whiten @ (basis @ product.mT) @ whiten.mT)
    rotation = rotation.mT @ whiten
    vectors = rotation @ basis
    del basis  # Each is k×p, and for wide data such arrays are most of the memory.
    residual = rotation @ product
    del product
    residual -= values[..., None] * vectors

    noise = (8 * rounding * (values[..., -1] - bottom))[..., None]
    if squared_norm is not None:
        closer = at_most(values[..., 0], 0.0) - xp.sqrt(squared_norm * (1 + 64 * rounding) - norms(values))
        bottom = xp.where(closer > bottom, closer, bottom)
    radius = (values[..., :1] - bottom[..., None]) / 2
    centre = values[..., :1] - radius
    reach = values - centre + 16 * noise
    ratio = radius / reach
    top = residual[..., first:, :]
    size = xp.sqrt(at_least(values[..., first:] + xp.sqrt(norms(top)), 0.0))
    excess = at_least(largest(top) - noise * largest(vectors[..., first:, :], (-2, -1))[..., None], 0.0)
    before = size * excess / (values[..., first:] - values[..., :1] + 16 * noise)

    def judged(degree: Array, correction: Array, previous: Array, weight: Array, damping: Array) -> tuple[Array, ...]:
        rough = xp.max(before * damping[..., first:], axis=-1) > accuracy
        unfinished = rough & (xp.max(norms(correction), axis=-1) < 1) & (degree < _MAX_DEGREE)
        return unfinished, degree, correction, previous, weight, damping

    def raise_degree(state: tuple[Array, ...]) -> tuple[Array, ...]:
        unfinished, degree, correction, previous, weight, damping = state
        weight = 1 / (1 - ratio * ratio * weight / 4)
        moved = times(correction)
        moved = moved - (moved @ vectors.mT) @ vectors - centre[..., None] * correction
        following = weight[..., None] * ((residual + moved) / reach[..., None] - previous) + previous
        raised = judged(degree + 1, following, correction, weight, damping * ratio * weight / 2)
        # A correction that has grown large must stop there, whatever the rest of its batch needs.
        return raised if math.prod(unfinished.shape) == 1 else select(unfinished, raised, state)

    start = judged(
        full(values.shape[:-1], 1, values),
        residual * (1 / reach[..., None]),
        xp.broadcast_to(0 * reach[..., None], residual.shape),
        xp.full_like(ratio, 2.0),
        ratio,
    )
    _, _, correction, _, _, damping = while_any(lambda state: state[0], raise_degree, start)

    lengths, gain = norms(correction), xp.vecdot(residual, correction)
    error = before * damping[..., first:] + at_most(size, 1.0) * lengths[..., first:]
    # A vector of next to no weight, like a spare factor of an exact fit, may point anywhere among its equals.
    error = xp.max(xp.minimum(error, 10 * size**3), axis=-1)
    vectors += correction
    vectors *= 1 / xp.sqrt(1 + lengths)[..., None]
    return Refined(values + gain, vectors, error, xp.abs(gain) * (damping + lengths), gain)
