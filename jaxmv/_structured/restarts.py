"""When one minimum is not enough, and the search from other starts.

A factor whose indicators come from several clusters can settle on any of them, and each choice is a local minimum.
The clusters that it passed over then show in the residuals.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, epsilon, every, full, namespace, summed
from .._arrays.control import select
from .._arrays.members import iterate
from .._solvers.minimize import Minimum, unevaluated
from .layout import Layout
from .starts import N_NEAR_STARTS, N_STARTS

# Of simulated wrong models with a false minimum, 19 in 20 leave more than this. The five scales of bfi leave 0.1.
_UNEXPLAINED = 0.13
_N_AGREEING = N_NEAR_STARTS + 6  # If the starts up to here all end at one minimum, the others are not tried.
_FAR_STEPS = 50  # A far start that needs more is on a ridge.


def fits_poorly(layout: Layout, sample: Array, implied: Array, shares: Array, noise: Array) -> Array:
    """Whether the indicators of some factor have much of their correlations left in the residuals.

    Fourth powers are compared, so that a missed cluster outweighs the many small residuals of any questionnaire.
    The matrices are (..., groups, p, p), in standard units. Sampling alone gives a residual the variance ``noise``.
    """
    p = layout.table.p
    observed, residuals = sample[..., :p, :p], (sample - implied)[..., :p, :p]
    excess = (residuals**2) ** 2 - _UNEXPLAINED * (observed**2) ** 2 - 3 * noise[..., None, None, None] ** 2
    of_variables = summed(excess * shares[..., None, None] * constant(1 - np.eye(p), sample), (-3, -1))
    return ~every(summed(of_variables[..., None] * constant(layout.descendants * 1.0, sample), -2) <= 0)


class Attempt(NamedTuple):
    """The minimum from one start, and the reasons to doubt it."""

    minimum: Minimum
    is_irregular: Array  # Not converged, or on a bound.
    fits_poorly: Array


class _Search(NamedTuple):
    number: Array  # Of the next start.
    count: Array  # Of the starts that are to be tried.
    best: Minimum


def _improves(new: Minimum, old: Minimum) -> Array:
    """Whether ``new`` is lower by more than rounding, or converged where ``old`` did not and is no higher."""
    margin = 1e-9 + 64 * epsilon(new.x) * (new.x.shape[-1] + namespace(new.x).abs(new.value))
    no_higher = ~(new.value > old.value + margin)
    return (new.value < old.value - margin) | new.converged & ~old.converged & no_higher


def least_minimum(
    attempt: Callable[[Any, Array, Array], Attempt], given: Any, x: Array, state: Any, max_iter: Any
) -> Minimum:
    """The best ``attempt(given, number, n_earlier)``, whose minimum has the shapes of ``x`` and ``state``.

    A regular minimum that fits well is taken from the first start. An irregular one calls for the near starts too.
    A poor fit of the best so far calls for the far ones, which count only if they converge.
    An attempt counts its steps from ``n_earlier``, and stops at ``max_iter``.
    """
    xp, batch = namespace(x), tuple(x.shape[:-1])

    def advance(search: _Search, given: Any) -> _Search:
        number, count, best = search
        is_first, is_far = number == 0, number >= N_NEAR_STARTS
        # The members of a batch share ``max_iter``, so a far start is held to fewer steps by counting from higher.
        n_withheld = xp.astype(is_far & (max_iter > _FAR_STEPS), number.dtype) * (max_iter - _FAR_STEPS)
        n_withheld = xp.astype(n_withheld, number.dtype)
        found, is_irregular, is_poor = attempt(given, number, n_withheld)
        found = found._replace(n_iter=found.n_iter - n_withheld)

        is_lower = _improves(found, best)
        is_best = is_first | is_lower & (found.converged | ~is_far)
        is_screening = count == _N_AGREEING
        count = xp.where(is_screening & (is_lower | _improves(best, found)), N_STARTS, count)
        count = xp.where(is_first & is_irregular, N_NEAR_STARTS, count)
        count = xp.where(is_best & is_poor & (count < _N_AGREEING), _N_AGREEING, count)
        following = xp.where(is_first & ~is_irregular, N_NEAR_STARTS, number + 1)
        return _Search(following, count, select(is_best, found, best))

    start = _Search(full(batch, 0, x), full(batch, 1, x), unevaluated(x, state, batch))
    return iterate(advance, lambda search: search.number >= search.count, start, given).best
