"""The variances of a fit's estimates, by the route that suits the fit.

Their sampling covariance is written as a sum of squares of directions: in the parameters of a fit by ML, and otherwise
in S. The variance of an estimate is then the sum of its squared derivatives along them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import Array, namespace
from .._arrays.control import slices
from .._arrays.derivatives import directional_derivatives
from .._arrays.kernels import kernel
from .._arrays.records import sum_of_trees
from .._influence.rows import SampledRows
from .._moments.observations import Observations
from .directions import Directions, empirical_directions, normal_directions
from .factor_refitter import FactorRefitter
from .incomplete import em_directions, pairwise_directions
from .likelihood import likelihood_variances
from .refitters import Refitter
from .sufficient import saves_work, sufficient_directions

INCOMPLETE = ("em", "pairwise")
_AT_ONCE = 32  # Directions, at the least: each piece pays for one fit and its curvature.


@kernel
def _sums_of_squares(centre: Array, directions: Array, refitter: Refitter) -> dict[str, Array]:
    slopes = directional_derivatives(
        lambda covariance: refitter.of_covariance(covariance).estimates, centre, directions
    )
    return {name: namespace(a).sum(a * a, axis=0) for name, a in slopes.items()}


def _directions(refitter: Refitter, rows: Observations | None) -> tuple[Array, Directions]:
    """The covariance to differentiate at, and the directions in which sampling moves it."""
    if rows is not None and rows.empty is not None:
        return (pairwise_directions if refitter.missing == "pairwise" else em_directions)(refitter, rows)
    assert refitter.moments is not None
    centre, n_obs = refitter.centre if rows is None else refitter.moments.covariance, refitter.fit.n_obs
    statistics = refitter.statistics() if isinstance(centre, np.ndarray) and refitter.fit.converged else None
    if statistics is not None and saves_work(statistics):
        return centre, sufficient_directions(statistics, centre, n_obs, rows)
    return centre, normal_directions(centre, n_obs) if rows is None else empirical_directions(rows)


def _through_moments(refitter: Refitter, rows: Observations | None) -> dict[str, Array]:
    with np.errstate(all="ignore"):
        centre, (some, count) = _directions(refitter, rows)
    pieces = slices(count, 4 * centre.shape[-1] ** 2, least=_AT_ONCE, like=centre)
    return sum_of_trees(_sums_of_squares(centre, some(where), refitter) for where in pieces)


def _through_weights(refitter: Refitter, rows: Observations) -> dict[str, Array]:
    """For incomplete rows under JAX: by reverse mode in each row's count."""
    if rows.design.clusters is not None:
        raise TypeError("Errors of clusters with empty cells need concrete rows. Call `standard_errors` outside jit.")
    counts = rows.work.array(np.ones(rows.blocks[0].shape[-2]) if rows.counts is None else rows.counts)

    def estimates(counts: Array) -> dict[str, Array]:
        counted = Observations(rows.work, rows.tables, rows.weights, counts, design=rows.design)
        return refitter.of_rows(counted).estimates

    slopes = jax.jacrev(estimates)(counts)
    return {name: jnp.sum(counts * a * a, axis=-1) for name, a in slopes.items()}


def variances_of(
    refitter: Refitter, rows: Observations | None, parts: list[Observations], observed: bool
) -> dict[str, Array]:
    """``parts`` are the groups of the ``rows``, as the fit used them."""
    assert refitter.moments is not None
    if isinstance(refitter, FactorRefitter) and refitter.fit.internals.wls is not None:
        return likelihood_variances(refitter, None)
    if rows is not None and rows.work.xp is jnp and refitter.moments.kind in INCOMPLETE:
        return _through_weights(refitter, parts[0] if len(parts) == 1 else rows)
    if isinstance(refitter, FactorRefitter) and refitter.by_likelihood:
        return likelihood_variances(refitter, SampledRows.of(parts) if parts else None, observed=observed)
    return _through_moments(refitter, parts[0] if parts else None)
