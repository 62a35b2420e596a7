"""The likelihood-ratio test that two blocks are unrelated, from rows with empty cells."""

import numpy as np

from .._arrays.arrays import Array, as_float, at_least, constant, nan_unless
from .._moments.incomplete import arrange
from .._moments.moments import Moments
from .._moments.observations import Observations, saturated
from .._moments.patterns import plan_for


def likelihood_ratio(rows: Observations, joint: Moments, p: int, q: int) -> Array:
    """Given any confounders c: twice ℓ(x, y, c) + ℓ(c) − ℓ(x, c) − ℓ(y, c), with Bartlett's small-sample factor."""
    xp, (weights, _, weight, n_obs) = rows.work.xp, rows.totals
    width = rows.values.shape[-1]

    def log_likelihood(*ranges: range) -> Array:
        chosen = np.concatenate(ranges).astype(int)
        x = xp.take(rows.values, constant(chosen, rows.values), axis=-1)
        own = weights * as_float(~xp.all(xp.isnan(x), axis=-1), x)
        plan = None if rows.empty is None else plan_for(x, rows.empty[..., chosen])
        found = saturated(arrange(x, own, plan), n_obs, weight)
        return nan_unless(found._converged, found._log_likelihood) * xp.sum(own, axis=-1) / xp.sum(weights, axis=-1)

    nuisance = range(p + q, width)
    gain = (
        nan_unless(joint._converged, joint._log_likelihood)
        - log_likelihood(range(p), nuisance)
        - log_likelihood(range(p, width))
    )
    if nuisance:
        gain = gain + log_likelihood(nuisance)
    # The factor is Bartlett's for the number of rows that show a typical pair of columns.
    paired = n_obs * xp.mean(rows.incomplete.coverage, axis=-1) ** 2
    return 2 * n_obs * at_least(gain, 0.0) * (1 - (1 + len(nuisance) + (p + q + 1) / 2) / paired)
