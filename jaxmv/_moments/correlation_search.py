"""The correlation at which each of many pairs of columns has its greatest likelihood."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .bivariate_normal import Floats

Indices = NDArray[np.intp]
Likelihood = Callable[[Floats, Indices], tuple[Floats, Floats, Floats]]
"""From Fisher's z and the pairs it is for, to their mean log-likelihoods and its first two derivatives in z."""

BATCH_CELLS = 2**15  # Enough to hide NumPy's overhead, and few enough to stay in cache.
# A pair whose shared rows are unlike its whole margins can have several peaks. Among 7,800 random small and sparse
# pairs, one start missed the highest peak only where the total variation distances summed to over 0.27.
UNLIKE_MARGIN = 0.2
ROUNDING = 1e-13  # Of a mean log-likelihood.

_LARGEST_Z = 12.0  # 1 − ρ is 8e-11.
_LARGEST_START = 0.9
_LARGEST_STEP = 1.0
_LAST_STEP = 1e-6  # Newton's method leaves an error near the square of its last step.
_OTHER_STARTS = (-2.0, -0.7, 0.7, 2.0)


def maximise(
    likelihood: Likelihood, start: Floats, ends: Floats, ceiling: Floats, doubtful: NDArray[np.bool_]
) -> Floats:
    """The correlation in [−1, 1] at which each pair's likelihood is greatest.

    ``start`` is a guess at it. ``ends`` holds the likelihoods at −1 and 1, which are approached too flatly for any
    iteration to arrive. ``ceiling`` is the likelihood of a perfect fit. ``doubtful`` pairs may have several peaks.
    """
    z = np.arctanh(np.clip(start, -_LARGEST_START, _LARGEST_START))
    values = np.full(len(z), -np.inf)
    at_end = ends.max(axis=0)
    unsolved = at_end < ceiling - ROUNDING
    which = np.flatnonzero(unsolved)
    z[which], values[which] = _climb(likelihood, z[which], which)

    which = np.flatnonzero(unsolved & doubtful)
    for other in _OTHER_STARTS if len(which) else ():
        peaks, heights = _climb(likelihood, np.full(len(which), other), which)
        higher = heights > values[which] + ROUNDING
        z[which[higher]], values[which[higher]] = peaks[higher], heights[higher]
    return np.where(at_end >= values - ROUNDING, np.where(ends[1] >= ends[0], 1.0, -1.0), np.tanh(z))


def _climb(likelihood: Likelihood, z: Floats, which: Indices) -> tuple[Floats, Floats]:
    """A peak near each z, and its height: Newton's method inside a bracket.

    A Newton step must be at most half of the step before last. Otherwise the move is to the middle of the bracket, or
    by the largest step towards it. So the loop ends without an iteration limit.
    """
    peaks, heights = np.empty(len(z)), np.empty(len(z))
    active = np.arange(len(z))
    lower, upper = np.full(len(z), -_LARGEST_Z), np.full(len(z), _LARGEST_Z)
    last = before_last = np.full(len(z), 2 * _LARGEST_STEP)
    while len(active):
        value, score, curvature = likelihood(z, which[active])
        rising = np.where(score == 0, z < 0, score > 0)  # The score underflows on the plateau next to ±1.
        lower, upper = np.where(rising, z, lower), np.where(rising, upper, z)
        room = np.minimum(upper - lower, before_last / 2)
        trusted = (curvature < 0) & (np.abs(score) <= -curvature * room)
        bisection = np.clip((lower + upper) / 2 - z, -_LARGEST_STEP, _LARGEST_STEP)
        step = np.divide(-score, curvature, out=bisection, where=trusted)
        peaks[active], heights[active] = z + step, value + np.where(trusted, score * step / 2, 0)
        going = np.abs(step) > _LAST_STEP
        active, z, lower, upper = active[going], (z + step)[going], lower[going], upper[going]
        last, before_last = np.abs(step)[going], last[going]
    return peaks, heights
