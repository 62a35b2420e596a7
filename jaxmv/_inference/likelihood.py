"""The variances of what a fit by maximum likelihood reports, from those of its free parameters."""

from collections.abc import Sequence

import jax
import numpy as np

from .._arrays.arrays import Array, is_jax, namespace
from .._arrays.control import slices, when
from .._arrays.derivatives import directional_derivatives
from .._arrays.kernels import kernel
from .._arrays.records import sum_of_trees
from .._fits.fit import FactorFit
from .._fits.tabled import counts_means, reported_table
from .._influence.rows import SampledRows
from .._influence.sandwich import root_of_inverse, root_of_sandwich
from .._report.progress import progress, ticker
from .._structured.layout import layout_of
from .._structured.matrices import MAX_PARAMETERS
from .factor_refitter import FactorRefitter

MAX_VARIABLES = 3_000  # The sandwich holds a dozen matrices of this order, and six between its parameters.
MAX_TOTALS = 150_000_000  # Of the scores, for each cluster, group and parameter. Up to four copies are held.
_FEWEST, _MOST = 32, 512  # Directions in a piece. Between those, as many as a rotation's Hessian has columns.
_WIDER_RIDGE = 16.0  # A variance that only the ridge bounds falls as much, and any other not at all.


def check_size(fit: FactorFit, clusters: np.ndarray | None) -> None:
    """The information is over all the loadings of an exploratory fit, and is formed for each group."""
    estimator, (p, m) = fit.internals.recipe.estimator, fit.loadings.shape[-2:]
    if estimator.pattern is None:
        count = in_a_group = p * (m + 1 + counts_means(fit, estimator))
    else:
        table = reported_table(fit, estimator)
        count, in_a_group = table.n_free, len(layout_of(table).moving)
    n_groups, advice = fit.internals.n_groups, "Use `bootstrap`."
    for size, most, what in (p, MAX_VARIABLES, "variables"), (count, MAX_PARAMETERS, "parameters"):
        if size > most:
            raise ValueError(f"The delta method is limited to {most:,} {what}, not {size:,}. {advice}")
    if in_a_group > (most := int(MAX_PARAMETERS / n_groups**0.5)):
        raise ValueError(
            f"With {n_groups:,} groups the delta method is limited to {most:,} parameters in each, "
            f"not {in_a_group:,}. {advice}"
        )
    if clusters is not None and (n_clusters := int(clusters.max()) + 1) * n_groups * in_a_group > MAX_TOTALS:
        raise ValueError(
            f"For this model the delta method is limited to {MAX_TOTALS // (n_groups * in_a_group):,} `clusters`, "
            f"not {n_clusters:,}. {advice}"
        )


@kernel
def _sums_of_squares(directions: Array, refitter: FactorRefitter) -> dict[str, Array]:
    local = refitter.local()
    slopes = directional_derivatives(lambda x: refitter.of_parameters(local, x), local.parameters.values, directions)
    return {name: namespace(a).sum(a * a, axis=0) for name, a in slopes.items()}


def along(root: Array, refitter: FactorRefitter) -> dict[str, Array]:
    """The estimates' variances, from rows whose squares sum to the covariance of the free parameters."""
    count = root.shape[0]
    if not count:
        return jax.tree.map(lambda a: 0 * a, refitter.estimates())
    p, m = refitter.fit.loadings.shape[-2:]
    size = 8 * refitter.fit.internals.n_groups * (p + m) * (m + 2)
    least = min(max(m * m * refitter.estimator.rotates, _FEWEST), _MOST)
    pieces = [slice(None)] if is_jax(root) and count * size < 2**25 else slices(count, size, least, root)
    return sum_of_trees(_sums_of_squares(root[where, :], refitter) for where in progress(pieces, "Standard errors"))


@kernel
def _root(refitter: FactorRefitter, groups: Sequence[SampledRows] | None, *, observed: bool) -> Array:
    local = refitter.local()
    if groups is None:
        return root_of_inverse(local, None)
    tick = ticker("Sandwich", 3)
    likelihoods = local.of_rows(groups, own_means=not observed and groups[0].empty is None)
    root = root_of_inverse(local, likelihoods if observed else None)
    tick()
    variance = local.variance(likelihoods, centred=not observed)
    tick()
    return root_of_sandwich(root, variance)


def likelihood_variances(
    refitter: FactorRefitter, groups: Sequence[SampledRows] | None, *, observed: bool = True
) -> dict[str, Array]:
    """By the sandwich, from the rows of its ``groups``; or else from what the fit kept, or from normal theory."""
    kept = refitter.fit.internals.kept
    return along(
        kept.root if groups is None and kept is not None else _root(refitter, groups, observed=observed), refitter
    )


@kernel
def without_information(refitter: FactorRefitter) -> dict[str, Array]:
    """Masks of the estimates that move along a direction in which the likelihood is flat."""
    local = refitter.local()
    information = local.regular(local.expected())
    root, xp = information.root_of_inverse(), namespace(local.n_obs)

    def masks() -> dict[str, Array]:
        narrow, wide = along(root, refitter), along(information.root_of_inverse(_WIDER_RIDGE), refitter)
        return {name: (narrow[name] > 2 * wide[name]) & (narrow[name] > 1e-12 * a * a) for name, a in estimates.items()}

    estimates = refitter.estimates()
    return when(information.is_singular(root), masks, {name: xp.zeros_like(a) > 0 for name, a in estimates.items()})
