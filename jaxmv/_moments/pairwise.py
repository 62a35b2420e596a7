"""Moments from each pair's own rows, and the repair of a matrix that is put together that way."""

from typing import NamedTuple

from .._arrays.arrays import Array, as_float, diagonal, epsilon, eye, largest, namespace, outer
from .._arrays.control import kernel, when
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import cholesky, eigh
from .._solvers.matrix_functions import as_eigenvectors
from .sample import standardized

_SMALLEST_EIGENVALUE = 1e-4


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

    result = when(~xp.isfinite(cholesky(frozen - 1e-9 * identity)[..., -1, -1]), raised, correlation)
    return result, largest(stop_gradient(result) - frozen, (-2, -1))


def observed_margins(x: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
    """Which cells are seen; each column's mean and standard deviation (divisor n); the standardised cells, or zero."""
    xp = namespace(x)
    present = ~xp.isnan(x)
    seen, weights = as_float(present, x), weights[..., None, :]
    size = weights @ seen
    top = xp.max(xp.where(present, stop_gradient(x), -xp.inf), axis=-2, keepdims=True)  # Exact for a constant.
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


def shared_rows(z: Array, seen: Array, weights: Array) -> SharedRows:
    """Of the standardised cells and the mask that ``observed_margins`` gives."""
    xp, weighted = namespace(z), seen * weights[..., None]
    sizes = weighted.mT @ seen
    means = z.mT @ weighted / sizes
    variances = (z * z).mT @ weighted / sizes - means * means
    spreads = xp.sqrt(xp.where(variances > 64 * epsilon(z), variances, xp.nan))
    products = (z * weights[..., None]).mT @ z / sizes
    return SharedRows(sizes, means, spreads, (products - means * means.mT) / (spreads * spreads.mT))


@kernel
def pairwise_moments(x: Array, weights: Array, squares: Array) -> tuple[Array, Array, Array]:
    """The mean, the covariance and the size of its repair. Correlations are R's ``use="pairwise.complete.obs"``.

    ``squares`` are the rows' terms in the denominator of the effective sample size.
    """
    seen, mean, scale, z = observed_margins(x, weights)
    pairs = shared_rows(z, seen, weights)
    correlation, change = repaired(pairs.correlation)
    scale = scale / namespace(x).sqrt(1 - (squares[..., None, :] @ seen)[..., 0, :] / diagonal(pairs.sizes) ** 2)
    return mean, correlation * outer(scale, scale), change
