"""The moments of ordinal columns as they are scored, with each code replaced by its category's latent mean.

Such a column is a step function u of a standard normal y. With aₖ = E[u Hₖ(y)] for the orthonormal Hermite
polynomials Hₖ, two columns whose latent correlation is ρ have covariance Σₖ aₖ a'ₖ ρᵏ (Mehler's formula). A step of
height d at the threshold τ adds d φ(τ) Hₖ₋₁(τ) / √k to aₖ. And a₁ is both the variance of u and its slope on y.
"""

import math
from collections.abc import Iterator

from .._arrays.arrays import Array, diagonal, eye, namespace, outer
from .._moments.coding import Coding

_TERMS = 100  # The rest of the series is at most ρ¹⁰¹ of the variance: 2·10⁻⁵ at ρ = 0.9, and 0.006 at 0.95.


def steps_of(coding: Coding, values: Array) -> tuple[Array, Array]:
    """The thresholds, and how far the categories' ``values`` rise at each. Both are zero beyond a column's last."""
    xp = namespace(values)
    is_step = ~xp.isnan(coding.cuts[..., :-1])
    return xp.where(is_step, coding.cuts[..., :-1], 0.0), xp.where(is_step, values[..., 1:] - values[..., :-1], 0.0)


def _coefficients(coding: Coding) -> Iterator[Array]:
    """a₁, a₂, ... of each column. A continuous column is y itself."""
    xp, (cuts, heights) = namespace(coding.cuts), steps_of(coding, coding.centres)
    before, term = xp.zeros_like(cuts), heights * xp.exp(-cuts * cuts / 2) / math.sqrt(2 * math.pi)
    yield xp.where(xp.isnan(coding.codes[..., 0]), 1.0, xp.sum(term, axis=-1))
    for k in range(1, _TERMS):
        before, term = term, (cuts * term - math.sqrt(k - 1) * before) / math.sqrt(k)
        yield xp.sum(term, axis=-1) / math.sqrt(k + 1)


def attenuation(coding: Coding) -> Array:
    """The slope of each scored column on its latent variable, which is also the share of the variance that it keeps."""
    return next(_coefficients(coding))


def scored_covariance(coding: Coding, latent: Array) -> Array:
    """The covariance of the scored columns, if that of the latent variables is ``latent``."""
    xp = namespace(latent)
    deviations = xp.sqrt(diagonal(latent))
    identity, units = eye(latent.shape[-1], latent), outer(deviations, deviations)
    correlation = latent / units * (1 - identity)
    result, power = identity * attenuation(coding)[..., None], correlation
    for a in _coefficients(coding):
        result, power = result + outer(a, a) * power, power * correlation
    return result * units
