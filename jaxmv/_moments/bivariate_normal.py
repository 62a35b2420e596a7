"""Probabilities of the standard bivariate normal distribution.

A correlation ρ is given as Fisher's ``z = atanh(ρ)``, which keeps ``1 − |ρ|`` exact near ±1. Then the second variable,
standardised given the first, is ``(y − ρx) / √(1 − ρ²) = y cosh z − x sinh z``.
"""

import numpy as np
from numpy.polynomial.legendre import leggauss
from numpy.typing import NDArray
from scipy.special import erfcx, ndtr, owens_t

Floats = NDArray[np.float64]

FAR = 50.0  # Stands for an infinite threshold: the quantile of the smallest float64 is −38.5.

# Gauss-Legendre rules, each with the largest |ρ| at which it takes Sheppard's integral to within 1e-15.
_SHEPPARD_RULES = [(0.3, leggauss(6)), (0.75, leggauss(12)), (0.925, leggauss(20))]
_RECTANGLE_RULE = leggauss(40)
_NEGLIGIBLE_SQUARE = 72.0  # The density falls by a factor of epsilon when the squared distance grows by this much.
_WHOLE_LINE = 9.0  # The normal tail beyond this is 1e-19.
_TINY = np.finfo(np.float64).tiny


def interval(lower: Floats, upper: Floats, width: Floats) -> tuple[Floats, Floats, Floats]:
    """``log P``, ``φ(lower) / P`` and ``φ(upper) / P`` for ``P = Φ(upper) − Φ(lower)``, however far into a tail.

    ``width`` is ``upper − lower``, which the caller can find without cancellation.
    """
    near = np.maximum(np.maximum(lower, -upper), -_WHOLE_LINE)
    decay = np.exp(-width * np.maximum(near + width / 2, 0))
    mills = np.sqrt(np.pi / 2) * (erfcx(near / np.sqrt(2)) - decay * erfcx((near + width) / np.sqrt(2)))
    mills = np.maximum(mills, _TINY)
    log_probability = np.log(mills) - (near**2 + np.log(2 * np.pi)) / 2
    reflected = lower < -upper
    return log_probability, np.where(reflected, decay, 1) / mills, np.where(reflected, 1, decay) / mills


def category_moments(edges: Floats) -> tuple[Floats, Floats]:
    """The probability and the mean of a standard normal between successive edges along the first axis."""
    log_probability, at_lower, at_upper = interval(edges[:-1], edges[1:], np.diff(edges, axis=0))
    return np.exp(log_probability), at_lower - at_upper


def excess(x: Floats, y: Floats, z: Floats) -> Floats:
    """``Φ₂(x, y; ρ) − Φ(x) Φ(y)`` to an absolute 1e-15, with one correlation for each index of the last axis."""
    strong = np.abs(np.tanh(z)) > _SHEPPARD_RULES[-1][0]
    result = _sheppard(x, y, np.where(strong, 0, np.tanh(z)))
    if strong.any():
        result[..., strong] = _owen(x[..., strong], y[..., strong], z[strong])
    return result


def _sheppard(x: Floats, y: Floats, rho: Floats) -> Floats:
    """``∫ exp((xy sin θ − (x² + y²) / 2) / cos² θ) dθ / 2π`` from 0 to ``asin ρ``."""
    largest = np.abs(rho).max()
    nodes, weights = next(rule for limit, rule in _SHEPPARD_RULES if largest <= limit)
    angle = np.arcsin(rho)
    sines = np.sin(np.outer((nodes + 1) / 2, angle))
    product, squares = x * y, (x**2 + y**2) / 2
    total, term = np.zeros_like(product), np.empty_like(product)
    for weight, sine, secant_squared in zip(weights, sines, 1 / (1 - sines**2), strict=True):
        np.multiply(product, sine, out=term)  # In place, since most of the solver's time is spent here.
        term -= squares
        term *= secant_squared
        np.exp(term, out=term)
        term *= weight
        total += term
    return total * (angle / (4 * np.pi))


def _owen(x: Floats, y: Floats, z: Floats) -> Floats:
    """The same by Owen's T function, whose accuracy does not fall as ρ nears ±1."""
    x, y = np.where(x == 0, 1e-100, x), np.where(y == 0, 1e-100, y)  # The formula divides by both, and is continuous.
    cosh, sinh = np.cosh(z), np.sinh(z)
    wedges = owens_t(x, y / x * cosh - sinh) + owens_t(y, x / y * cosh - sinh)
    return (ndtr(x) + ndtr(y) - (x * y < 0)) / 2 - wedges - ndtr(x) * ndtr(y)


def log_rectangle(x: Floats, y: Floats, z: Floats) -> Floats:
    """``log P(x[0] < X < x[1], y[0] < Y < y[1])`` for finite bounds of shape (2, m), however small P is.

    For ρ ≥ 0, ``X = aU + bV`` and ``Y = aU − bV`` with independent U and V. Given V, U lies in an interval whose ends
    have slope ``b / a ≤ 1``. So the integrand over V is positive, and smooth between the rectangle's corners.
    """
    y, z = np.where(z < 0, -y[::-1], y), np.abs(z)
    a, b = 1 / np.sqrt(1 + np.exp(-2 * z)), 1 / np.sqrt(1 + np.exp(2 * z))
    radius = np.sqrt(_least_squared_distance(x, y, z) + _NEGLIGIBLE_SQUARE)

    # Only the part of the rectangle within the radius matters. Each side is a half-plane ±aU + slope V ≥ bound.
    bounds, slopes = np.stack([x[0], -x[1], y[0], -y[1]]), np.stack([b, -b, -b, b])
    chords = a * np.sqrt(np.maximum(radius**2 - bounds**2, 0))
    first = np.where(-slopes * radius >= bounds, -radius, slopes * bounds - chords).max(axis=0)
    last = np.where(slopes * radius >= bounds, radius, slopes * bounds + chords).min(axis=0)
    first, last = np.maximum(first, (x[0] - y[1]) / (2 * b)), np.minimum(last, (x[1] - y[0]) / (2 * b))

    corners = np.clip(np.sort((x - y) / (2 * b), axis=0), first, last)
    breaks = np.stack([first, *corners, last])[..., None]
    nodes, weights = _RECTANGLE_RULE
    half = np.diff(breaks, axis=0) / 2
    v = breaks[:-1] + half * (nodes + 1)
    shift = b[:, None] * v
    lower = np.maximum(x[0, :, None] - shift, y[0, :, None] + shift) / a[:, None]
    upper = np.minimum(x[1, :, None] - shift, y[1, :, None] + shift) / a[:, None]
    terms = interval(lower, upper, np.maximum(upper - lower, 0))[0] - v**2 / 2
    terms += np.log(np.maximum(half * weights, _TINY))
    peak = terms.max(axis=(0, 2))
    return peak + np.log(np.exp(terms - peak[:, None]).sum(axis=(0, 2)) / np.sqrt(2 * np.pi))


def _least_squared_distance(x: Floats, y: Floats, z: Floats) -> Floats:
    """The squared Mahalanobis distance from the origin to each rectangle."""

    def to_sides(x: Floats, y: Floats) -> Floats:
        nearest = np.clip(np.tanh(z) * x, y[0], y[1])
        return np.min(x**2 + (nearest * np.cosh(z) - x * np.sinh(z)) ** 2, axis=0)

    inside = (x[0] * x[1] <= 0) & (y[0] * y[1] <= 0)
    return np.where(inside, 0, np.minimum(to_sides(x, y), to_sides(y, x)))
