"""Moments from each pair's own rows, and the repair of a matrix that is put together that way."""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, column_maxima, diagonal, epsilon, eye, largest, namespace, outer
from .._arrays.control import sum_over_rows, when
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import cholesky, eigh
from .._solvers.matrix_functions import as_eigenvectors
from .sample import standardized

_SMALLEST_EIGENVALUE = 1e-4
_SINGULAR = 1e-9  # A matrix with a smaller eigenvalue is repaired.
_SPARING_ROUNDS, _SPARING_UP_TO = 10, 1000  # Each round takes an eigendecomposition, of up to so many variables.
_CONFLICTING = 0.25  # Of the largest change that the plain repair would make.
_LONGEST_STEP = 4.0  # Times that change, which the few correlations that move must exceed to make up for the rest.


@kernel
def repaired(correlation: Array) -> tuple[Array, Array]:
    """A positive definite correlation matrix, by raising the low eigenvalues, and the largest change made."""
    xp, identity = namespace(correlation), eye(correlation.shape[-1], correlation)
    frozen = stop_gradient(correlation)

    def raised() -> Array:
        values, vectors = eigh(frozen)
        low = as_eigenvectors(vectors, correlation) * as_float(values < _SMALLEST_EIGENVALUE, values)[..., None, :]
        deficit = low.mT @ (_SMALLEST_EIGENVALUE * identity - correlation) @ low
        return standardized(correlation + low @ deficit @ low.mT)[0]

    result = when(~xp.isfinite(cholesky(frozen - _SINGULAR * identity)[..., -1, -1]), raised, correlation)
    return result, largest(stop_gradient(result) - frozen, (-2, -1))


def repaired_sparingly(correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As ``repaired``, on the host, but moving first the correlations that conflict most.

    Polychorics are put at odds by a few pairs of rare categories, and the rest should stay as they were estimated. In
    simulations of 8 to 40 binary items this was as near the truth as the plain repair, and left about half untouched.
    """
    moved = correlation.copy()
    for _ in range(_SPARING_ROUNDS if len(moved) <= _SPARING_UP_TO else 0):
        if np.isfinite(cholesky(moved - _SINGULAR * np.eye(len(moved)))[-1, -1]):
            break
        values, vectors = eigh(moved)
        deficit = (vectors * np.maximum(_SMALLEST_EIGENVALUE - values, 0)) @ vectors.T
        step = deficit - np.diag(deficit.diagonal())
        step[np.abs(step) < _CONFLICTING * np.abs(step).max()] = 0
        moved += step * min(np.sum(deficit * deficit) / np.sum(step * deficit), _LONGEST_STEP)
    result = repaired(moved)[0]
    return result, np.abs(result - correlation).max()


def observed_margins(x: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
    """Which cells are seen; each column's mean and standard deviation (divisor n); the standardised cells, or zero."""
    xp = namespace(x)
    present = ~xp.isnan(x)
    seen, weights = as_float(present, x), weights[..., None, :]
    size = weights @ seen
    top = column_maxima(stop_gradient(x))  # Exact for a constant.
    shifted = xp.where(present, x - top, 0.0)
    offset = weights @ shifted / size
    centred = (shifted - offset) * seen
    scale = xp.sqrt(weights @ (centred * centred) / size)
    return seen, (top + offset)[..., 0, :], scale[..., 0, :], centred / scale


class SharedRows(NamedTuple):
    """Entry (j, k) describes column j in the rows that also show column k."""

    sizes: Array  # Their total weight.
    means: Array
    spreads: Array  # Standard deviations; NaN where the column is constant in them.
    correlation: Array


class PairSums(NamedTuple):
    """Entry (j, k) is a weighted sum over the rows that show both columns. Those of several sets of rows add up."""

    sizes: Array  # Of ones.
    first: Array  # Of column j, standardised.
    second: Array  # Of its square.
    products: Array  # Of it times column k.

    @classmethod
    def of(cls, z: Array, seen: Array, weights: Array) -> "PairSums":
        weighted = seen * weights[..., None]
        return cls(weighted.mT @ seen, z.mT @ weighted, (z * z).mT @ weighted, (z * weights[..., None]).mT @ z)

    @classmethod
    def of_cells(cls, z: np.ndarray, weights: np.ndarray) -> "PairSums":
        """On the host, of standardised cells with NaN in the empty ones."""

        def of_some(rows: tuple[np.ndarray, np.ndarray]) -> PairSums:
            return cls.of(np.nan_to_num(rows[0]), 1.0 - np.isnan(rows[0]), rows[1][:, 0])

        return sum_over_rows(of_some, (z, weights[:, None]), 4 * z.shape[1])


class Pairs(NamedTuple):
    """All that pairwise moments, and the check of each pair's rows, need from the rows."""

    mean: Array
    scale: Array
    sums: PairSums
    squares: Array  # (..., p, p): the sums of the rows' terms in the denominator of the effective sample size.


@kernel
def pairs_of(x: Array, weights: Array, squares: Array) -> Pairs:
    seen, mean, scale, z = observed_margins(x, weights)
    return Pairs(mean, scale, PairSums.of(z, seen, weights), (seen * squares[..., None]).mT @ seen)


def shared_rows(z: Array, seen: Array, weights: Array, unrelated: Array | None = None) -> SharedRows:
    """Of the standardised cells and the mask that ``observed_margins`` gives. See ``pairwise_moments``."""
    return _described(PairSums.of(z, seen, weights), unrelated)


def _described(sums: PairSums, unrelated: Array | None) -> SharedRows:
    xp, sizes = namespace(sums.first), sums.sizes
    means = sums.first / sizes
    variances = sums.second / sizes - means * means
    if unrelated is not None:  # Their covariance is zero, so any spread will do.
        variances = xp.where(unrelated, 1.0, variances)
    spreads = xp.sqrt(xp.where(variances > 64 * epsilon(means), variances, xp.nan))
    return SharedRows(sizes, means, spreads, (sums.products / sizes - means * means.mT) / (spreads * spreads.mT))


@kernel
def pairwise_moments(pairs: Pairs, unrelated: Array | None = None) -> tuple[Array, Array, Array]:
    """The mean, the covariance and the size of its repair. Correlations are R's ``use="pairwise.complete.obs"``.

    ``unrelated`` marks the pairs (j, k) in whose rows column j is constant, and whose correlation is taken to be zero.
    """
    correlation, change = repaired(_described(pairs.sums, unrelated).correlation)
    scale = pairs.scale / namespace(change).sqrt(1 - diagonal(pairs.squares) / diagonal(pairs.sums.sizes) ** 2)
    return pairs.mean, correlation * outer(scale, scale), change
