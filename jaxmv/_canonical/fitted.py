"""What the kernels of CCA return."""

from .._arrays.arrays import Array
from .._arrays.records import record, static
from .._input.checks import Names
from .._moments.moments import Moments


@record
class CanonicalInternals:
    """What the package keeps about how a CCA was made. It is not part of the public interface."""

    confound_mean: Array | None
    confound_rank: Array
    x_slopes: Array | None  # On the confounders.
    y_slopes: Array | None
    rest: Array | None  # The whitened cross-correlation less the pairs that were kept, if others remain.
    moments: Moments | None = None  # Of x, y and the confounders; None for wide blocks.
    likelihood_ratio: Array | None = None  # Of no association, from incomplete rows.
    n_unseen: Array | None = None  # Slopes between x and y that no row shows, and that it does not test.
    confound_names: Names = static(default=None)
    missing: str = static(default="auto")
    library: str | None = static(default=None)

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
