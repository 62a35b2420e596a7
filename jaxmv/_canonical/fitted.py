"""What the kernels of CCA return."""

from typing import NamedTuple

from .._arrays.arrays import Array, as_float, at_least, is_traced, namespace, to_numpy
from .._arrays.derivatives import stop_gradient
from .._arrays.records import record, static
from .._input.checks import Names
from .._moments.moments import Moments

SELECTED = "they do not allow for the choice of columns by `l1`"


class Within(NamedTuple):
    """The covariance of one block's scaled columns, or for a wide block its leading part."""

    matrix: Array | None
    components: Array | None  # (..., p, r): the leading principal axes, times their standard deviations.


class ScaledTests(NamedTuple):
    """For each step, Pillai's sum as a χ² that has its mean and variance in rows like those of the fit."""

    chi_square: Array
    df: Array
    inflation: Array  # That mean, as a multiple of normal theory's.
    needed: Array  # Whether the classical test would not hold its size.


@record
class CanonicalInternals:
    """What the package keeps about how a CCA was made. It is not part of the public interface."""

    confound_mean: Array | None
    confound_rank: Array
    x_slopes: Array | None  # On the confounders.
    y_slopes: Array | None
    x_scale: Array  # Standard deviations once the confounders are removed; one for a column that was ignored.
    y_scale: Array
    x_varies: Array | None  # With constant="ignore", a mask of the columns that were used.
    y_varies: Array | None
    x_within: Within | None  # Of a fit that holds no moments.
    y_within: Within | None
    rest: Array | None  # The whitened cross-correlation less the pairs that were kept, if others remain.
    moments: Moments | None = None  # Of x, y and the confounders; None for wide blocks.
    likelihood_ratio: Array | None = None  # Of no association, from incomplete rows.
    n_unseen: Array | None = None  # Slopes between x and y that no row shows, and that it does not test.
    scaled: ScaledTests | None = None  # Of a fit of rows that may have tests.
    l1: Array | None = None
    n_clusters: int = static(default=0)
    cluster_column: str | None = static(default=None)  # Of x, if the clusters were given by name.
    standardized: tuple[bool, ...] = static(default=(True, True))
    confound_names: Names = static(default=None)
    missing: str = static(default="auto")
    library: str | None = static(default=None)

    @property
    def clustered(self) -> bool:
        return self.n_clusters > 0

    @property
    def kind(self) -> str:
        """Of the moments."""
        return "sample" if self.moments is None else self.moments.kind


@record
class CanonicalPairs:
    """The fields of a ``CanonicalFit``, which describes them."""

    correlations: Array
    x_weights: Array
    y_weights: Array
    x_loadings: Array
    y_loadings: Array
    x_cross_loadings: Array
    y_cross_loadings: Array
    x_mean: Array
    y_mean: Array
    x_rank: Array
    y_rank: Array
    n_obs: Array
    shrinkage: Array
    converged: Array
    internals: CanonicalInternals
    x_names: Names = static(default=None)
    y_names: Names = static(default=None)


PER_PAIR = ("correlations", *(f"{side}_{what}" for side in "xy" for what in ("weights", "loadings", "cross_loadings")))
"""The fields whose last axis runs over the pairs."""


def is_sparse(fit: CanonicalPairs) -> bool:
    """Whether any member of a batch has a positive ``l1``, or may have one."""
    return fit.internals.l1 is not None and (is_traced(fit.internals.l1) or bool(to_numpy(fit.internals.l1).any()))


def mean_square(loadings: Array, varies: Array | None) -> Array:
    """Over the columns of a block that were used."""
    xp = namespace(loadings)
    if varies is None:
        return xp.mean(loadings * loadings, axis=-2)
    count = xp.sum(as_float(varies, stop_gradient(loadings)), axis=-1, keepdims=True)
    return xp.sum(loadings * loadings, axis=-2) / at_least(count, 1.0)


def standardized_weights(weights: Array, scale: Array) -> Array:
    return weights * scale[..., None]
