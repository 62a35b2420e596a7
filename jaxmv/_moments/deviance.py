"""The normal deviance log det Σ + tr(Σ⁻¹ S) of a dense Σ. ``_model/discrepancies.py`` has it for a low-rank one."""

from .._arrays.arrays import Array, diagonal, namespace, summed, total
from .._arrays.linalg import inverse_factor


def deviance_from(factor: Array, precision: Array, scatter: Array) -> Array:
    """From the ``inverse_factor`` of Σ, and Σ⁻¹."""
    return total(precision * scatter) - 2 * summed(namespace(factor).log(diagonal(factor)))


def normal_deviance(covariance: Array, scatter: Array) -> Array:
    factor = inverse_factor(covariance)
    return deviance_from(factor, factor.mT @ factor, scatter)
