"""What a fit minimises: a function of the implied covariance Σ and the sample's S, each up to a constant.

These are the definitions. On JAX a fit needs nothing more: autodiff gives the gradient, the test of convergence and
the derivative of the estimates. Closed forms, for speed and for other libraries, are tested against them.
"""

from collections.abc import Callable

from .._arrays.arrays import Array, namespace, total
from .._moments.operators import Operator
from .woodbury import LowRank

Discrepancy = Callable[[LowRank, Operator], Array]


def maximum_likelihood(sigma: LowRank, sample: Operator) -> Array:
    """log det Σ + tr(Σ⁻¹ S), which is the fit function F plus log det S + p."""
    return sigma.log_det() + sigma.trace_of_solve(sample)


def least_squares(sigma: LowRank, sample: Operator) -> Array:
    """tr(Σ²)/2 − tr(Σ S), which is half the sum of the squared residuals less tr(S²)/2."""
    xp, psi, common = namespace(sigma.core), sigma.diagonal, sigma.columns @ sigma.core
    small = sigma.columns.mT @ common
    communalities = xp.sum(common * sigma.columns, axis=-1)
    squares = total(small * small.mT) + xp.sum(psi * (psi + 2 * communalities), axis=-1)
    return squares / 2 - total(sample.times(sigma.columns.mT) * common.mT) - xp.sum(psi * sample.diagonal, axis=-1)
