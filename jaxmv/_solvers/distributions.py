"""Tail probabilities, from scipy.special on the host and from jax.scipy.special on JAX arrays."""

from typing import Any

import jax.scipy.special
import numpy as np

from .._arrays.arrays import Array, at_least, constant, epsilon, full, is_jax, is_torch, namespace, to_numpy
from .._arrays.control import while_any
from .._arrays.derivatives import carries_derivative, change, stop_gradient

_MIXTURE_TERMS = 65
_SECANTS = 9


def _special(name: str, *args: Array) -> Array:
    """A function that both libraries offer under one name. The last argument sets the library."""
    if is_jax(args[-1]):
        return getattr(jax.scipy.special, name)(*args)
    import scipy.special

    return constant(getattr(scipy.special, name)(*map(to_numpy, args)), args[-1])


def _with_slope(value: Array, x: Array, log_density: Any) -> Array:
    """A tail probability that was computed on the host, with its derivative in ``x`` for PyTorch."""
    if not (is_torch(x) and carries_derivative(x)):
        return value
    slope = -namespace(x).exp(log_density(x))
    return value + (slope + stop_gradient(slope)) / 2 * change(x)  # The trapezoid rule: right to second order.


def chi_square_tail(statistic: Array, df: Array) -> Array:
    xp, half = namespace(statistic), stop_gradient(df) / 2
    return _with_slope(
        _special("gammaincc", half, statistic / 2),
        statistic / 2,
        lambda x: (half - 1) * xp.log(x) - x - _special("gammaln", half),
    )


def critical_chi_square(tail: float, df: float) -> float:
    return float(_special("chdtri", np.asarray(df), np.asarray(tail)))


def f_tail(statistic: Array, df1: Array, df2: Array) -> Array:
    xp, (a, b) = namespace(statistic), stop_gradient((df2 / 2, df1 / 2))
    share = df2 / (df2 + df1 * statistic)
    return _with_slope(
        _special("betainc", a, b, share),
        1 - share,
        lambda x: (b - 1) * xp.log(x) + (a - 1) * xp.log1p(-x) - _special("betaln", a, b),
    )


def _mixture(noncentrality: Array) -> tuple[Array, Array]:
    """A noncentral χ² is a Poisson mixture of central ones: its counts, on a grid that widens with their spread,
    and their log weights up to a constant."""
    xp, mean = namespace(noncentrality), noncentrality[..., None] / 2
    seen = stop_gradient(mean)
    grid = constant(np.arange(_MIXTURE_TERMS) - _MIXTURE_TERMS // 2 + 0.0, seen)
    terms = xp.floor(seen) + xp.ceil(xp.sqrt(seen + 1) / 4) * grid
    counts = at_least(terms, 0.0)
    return counts, xp.where(terms >= 0, counts * xp.log(mean) - _special("gammaln", counts + 1), -xp.inf)


def _average(logs: Array, values: Array) -> Array:
    xp = namespace(logs)
    weights = xp.exp(logs - stop_gradient(xp.max(logs, axis=-1, keepdims=True)))
    return xp.sum(weights * values, axis=-1) / xp.sum(weights, axis=-1)


def _noncentral_cdf(x: Array, df: Array, noncentrality: Array) -> Array:
    counts, logs = _mixture(noncentrality)
    return _average(logs, _special("gammainc", df[..., None] / 2 + counts, x[..., None] / 2))


def _slope(x: Array, df: Array, noncentrality: Array) -> Array:
    """dλ/dx at a fixed probability: the ratio of the densities with df and with df + 2 degrees of freedom."""
    (counts, logs), half = _mixture(noncentrality), x[..., None] / 2
    shapes = df[..., None] / 2 + counts
    return 1 / _average(logs + counts * namespace(x).log(half) - _special("gammaln", shapes), half / shapes)


def _by_secants(x: Array, df: Array, probability: Array) -> Array:
    """On the probit scale, where the distribution function is nearly linear, from the normal approximation."""
    xp, eps = namespace(x), epsilon(x)
    z = _special("ndtri", probability)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, at, before, gap_before, slope = state
        gap = _special("ndtri", xp.clip(_noncentral_cdf(x, df, at + eps), eps, 1 - eps)) - z
        secant = (gap - gap_before) / (at - before)
        slope = xp.where((secant < 0) & (xp.abs(gap - gap_before) > eps**0.6), secant, slope)
        return count + 1, at_least(at - gap / slope, 0.0), at, gap, slope

    spread = xp.sqrt(at_least(4 * x - 2 * df, 2 * df) + 4 * z * z) - 2 * z
    start = at_least(x - df - z * spread, 0.0)
    first = full((), 0, x), start, start, x * xp.nan, -1 / spread
    return while_any(lambda state: state[0] < _SECANTS, step, first)[1]


def noncentrality(statistic: Array, df: Array, probability: Array) -> Array:
    """The noncentrality at which the χ² distribution function of ``statistic`` is ``probability``, or zero."""
    xp = namespace(statistic)
    x, df, probability = xp.broadcast_arrays(*stop_gradient((statistic, df, probability)))
    if is_jax(x):
        found = _by_secants(x, df, probability)
    else:
        found = xp.where(
            _special("gammainc", df / 2, x / 2) <= probability, 0.0, _special("chndtrinc", x, df, probability)
        )
    if not (is_jax(x) or carries_derivative(statistic)):
        return found
    inside = found > 0
    move, x, at = xp.where(inside, change(statistic), 0.0), xp.where(inside, x, 1.0), xp.where(inside, found, 1.0)
    first = _slope(x, df, at)
    return found + (first + _slope(x + move, df, at + first * move)) / 2 * move  # Heun's rule: right to second order.
