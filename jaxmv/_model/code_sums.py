"""The covariances of ordinal items' codes, from those of the normal variables behind them (Green and Yang, 2009).

A code is a sum of steps, one at each threshold. Two steps at t and u, of variables whose correlation is ρ, have the
covariance Φ₂(t, u; ρ) − Φ(t) Φ(u). For ρ ≥ 0 that is the integral from 0 to asin ρ of
exp(−(t − u)² / 2cos²θ − tu / (1 + sin θ)) / 2π (Sheppard, 1900).
"""

import math

from numpy.polynomial.legendre import leggauss

from .._arrays.arrays import Array, as_float, eye, is_jax, namespace, outer
from .._arrays.control import slices
from .._arrays.derivatives import stop_gradient
from .._moments.coding import Coding
from .categories import steps_of

_N_NODES = 20  # Crowded toward the upper limit, they err by 2·10⁻⁵ at worst, which is at ρ = ±1.


def _step_covariances(cuts: Array, heights: Array, correlation: Array, rows: slice) -> Array:
    """For some ``rows``, summed over each pair's steps. A correlation beyond ±1, as of a Heywood case, counts as ±1."""
    correlation = correlation[..., rows, :]
    xp, frozen = namespace(cuts), stop_gradient(correlation)
    sign, is_inside = 1 - 2 * as_float(frozen < 0, frozen), ~(xp.abs(frozen) >= 1)
    limit = xp.where(is_inside, xp.asin(xp.where(is_inside, sign * correlation, 0.0)), math.pi / 2)
    t, u = cuts[..., rows, None, :, None], sign[..., None, None] * cuts[..., None, :, None, :]
    gaps, products = (t - u) ** 2 / 2, t * u
    integral = xp.zeros_like(gaps)
    for node, weight in zip(*(a.tolist() for a in leggauss(_N_NODES)), strict=True):
        rest = (1 - node) / 2
        angle = (limit * (1 - rest * rest))[..., None, None]
        integral = integral + weight * rest * xp.exp(-gaps / xp.cos(angle) ** 2 - products / (1 + xp.sin(angle)))
    both = heights[..., rows, None, :, None] * heights[..., None, :, None, :]
    return sign * limit / (2 * math.pi) * xp.sum(both * integral, axis=(-2, -1))


def code_covariance(coding: Coding, latent: Array, deviations: Array, *, is_whole: bool) -> Array:
    """What a part of the latent covariance, or the whole, gives to the codes. Continuous columns stay as they are.

    ``deviations`` are those of the latent variables, on the scale of ``latent``.
    """
    xp, (cuts, heights) = namespace(latent), steps_of(coding, coding.codes)
    correlation, is_ordinal = latent / outer(deviations, deviations), ~xp.isnan(coding.codes[..., 0])
    densities = xp.exp(-cuts * cuts / 2) / math.sqrt(2 * math.pi)
    slopes = xp.where(is_ordinal, xp.sum(heights * densities, axis=-1), deviations)
    if is_whole:  # Exactly, since the arcsine would magnify rounding.
        correlation = xp.where(eye(latent.shape[-1], latent) > 0, 1.0, correlation)
    both_ordinal = is_ordinal[..., :, None] & is_ordinal[..., None, :]
    p, n_steps = cuts.shape[-2:]
    pieces = [slice(None)] if is_jax(latent) else slices(p, 16 * math.prod(latent.shape[:-1]) * n_steps**2, like=latent)
    of_steps = xp.concat([_step_covariances(cuts, heights, correlation, rows) for rows in pieces], axis=-2)
    return xp.where(both_ordinal, of_steps, correlation * outer(slopes, slopes))
