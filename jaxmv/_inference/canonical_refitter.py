"""A CCA's estimates, and how to get them from other rows or moments."""

import jax
import numpy as np

from .._arrays.arrays import Array, as_float, diagonal, largest, namespace, to_numpy
from .._arrays.derivatives import stop_gradient
from .._arrays.records import record, static, updated, with_internals
from .._canonical.arguments import Options
from .._canonical.constants import columns_used, in_places, with_varying_columns
from .._canonical.fitted import PER_PAIR, CanonicalPairs, is_sparse, mean_square, standardized_weights
from .._canonical.result import CanonicalFit
from .._canonical.routes import fit_pairs, pairs_of_moments
from .._moments.moments import Moments, plain_moments
from .._moments.observations import Observations
from .._moments.sample import standardized
from .directions import Statistics
from .replicates import Fingerprint, Replicate
from .sufficient import products_and_variances


def _matching_signs(loadings: Array, reference: Array) -> Array:
    products = stop_gradient(namespace(loadings).sum(loadings * reference, axis=-2, keepdims=True))
    return 1 - 2 * as_float(products < 0, products)


@record
class CanonicalRefitter:
    """It works without the columns that the fit ignored, and gives the estimates their places back."""

    fit: CanonicalFit
    eps: float = static()  # That of the rows, which decides the ranks.
    fit_eps: float = static()
    missing: str = static()
    kept: tuple[bool, ...] | None = static(default=None)  # A mask over x and y, if any column was ignored.
    n_x: int = static(default=0)  # Of its entries.
    from_more_columns = False

    def __post_init__(self) -> None:
        fit = self.fit if is_sparse(self.fit) else with_internals(self.fit, l1=None)
        if (kept := columns_used(fit)) is not None:
            vars(self).update(kept=tuple(kept.tolist()), n_x=len(fit.x_mean))
            fit = with_varying_columns(fit, kept)
        vars(self).update(fit=fit)

    @property
    def moments(self) -> Moments | None:
        return self.fit.internals.moments

    @property
    def centre(self) -> Array:
        assert self.moments is not None
        return self.moments.covariance

    @property
    def converged(self) -> Array:
        return self.fit.converged

    @property
    def _options(self) -> Options:
        shrinkage, internals = self.fit.shrinkage, self.fit.internals
        constant = "raise" if internals.x_varies is None else "ignore"
        return Options((shrinkage[0], shrinkage[1]), internals.l1, internals.standardized, constant)

    @property
    def _n_pairs(self) -> int:
        """A traced fit can have more pairs than it has columns that vary. Those are zero."""
        return min(self.fit.n_components, len(self.fit.x_mean), len(self.fit.y_mean))

    def _in_places(self, side: str, values: Array) -> Array:
        """With a row of zeros for each column of this block that was ignored."""
        if self.kept is None:
            return values
        return in_places(values, np.array(self.kept[: self.n_x] if side == "x" else self.kept[self.n_x :]), -2)

    def _with_shares(self, pairs: CanonicalPairs) -> dict[str, Array]:
        estimates = {"correlations": pairs.correlations}
        for side in "xy":
            scale, varies = (getattr(pairs.internals, f"{side}_{name}") for name in ("scale", "varies"))
            own = {name: getattr(pairs, f"{side}_{name}") for name in ("weights", "loadings", "cross_loadings")}
            own["standardized_weights"] = standardized_weights(own["weights"], scale)
            estimates |= {f"{side}_{name}": self._in_places(side, values) for name, values in own.items()}
            estimates[f"{side}_variance_explained"] = mean_square(own["loadings"], varies)
            estimates[f"{side}_redundancy"] = mean_square(own["cross_loadings"], varies)
        return estimates

    def estimates(self) -> dict[str, Array]:
        return self._with_shares(self.fit)

    def _own_variates(self, covariance: Array) -> Array:
        """The correlation of each of the fit's own pairs, under another covariance of x, y and the confounders."""
        xp, fit = namespace(covariance), self.fit
        a, b = fit.x_weights, fit.y_weights
        u, v = [a, 0 * b], [0 * a, b]
        if fit.internals.confound_mean is not None:
            u, v = [*u, -fit.internals.x_slopes @ a], [*v, -fit.internals.y_slopes @ b]  # type: ignore[operator]
        both = xp.concat([xp.concat(u), xp.concat(v)], axis=-1)
        k = a.shape[-1]
        return diagonal(standardized(both.mT @ covariance @ both)[0][..., :k, k:])

    def _replicate(self, pairs: CanonicalPairs, covariance: Array | None) -> Replicate:
        xp, found = namespace(pairs.x_loadings), np.arange(self.fit.n_components) < self._n_pairs
        pairs = updated(pairs, **{name: in_places(getattr(pairs, name), found, -1) for name in PER_PAIR})
        flips = _matching_signs(*(xp.concat([fit.x_loadings, fit.y_loadings], axis=-2) for fit in (pairs, self.fit)))
        flipped = updated(pairs, **{name: getattr(pairs, name) * flips for name in PER_PAIR if name != "correlations"})
        own = None if covariance is None else self._own_variates(stop_gradient(covariance))
        return Replicate(self._with_shares(flipped), pairs.converged, own)

    def of_covariance(self, covariance: Array) -> Replicate:
        fit, options, frozen = self.fit, self._options, stop_gradient(covariance)
        covariance = covariance if options.l1 is None else frozen  # No error is taken from its derivative.
        shape = options.shape(len(fit.x_mean), len(fit.y_mean), self._n_pairs, self.eps)
        joint = plain_moments(0 * frozen[..., 0], covariance, fit.n_obs, fit.n_obs)
        return self._replicate(pairs_of_moments(joint, options, shape).pairs, covariance)

    def of_rows(self, rows: Observations) -> Replicate:
        pairs = fit_pairs(rows, self._options, self._n_pairs, self.missing, resample=True)[0].pairs
        moments = pairs.internals.moments
        return self._replicate(pairs, None if moments is None else moments.covariance)

    def from_displaced_starts(self, covariances: Array, random: np.random.Generator) -> Replicate:
        """A decomposition has no start."""
        return self.of_covariance(covariances)

    def units(self) -> dict[str, Array]:
        """Of the weights: the largest standardised weight of the same variate."""
        p, q, scale = len(self.fit.x_mean), len(self.fit.y_mean), standardized(self.centre)[1][:, None]
        units: dict[str, Array] = {}
        for side, sd in (("x", scale[:p]), ("y", scale[p : p + q])):
            greatest = largest(getattr(self.fit, f"{side}_weights") * sd, -2)
            units |= {f"{side}_weights": self._in_places(side, greatest / sd), f"{side}_standardized_weights": greatest}
        return units

    def fingerprints_in(self, rows: Observations) -> list[Fingerprint]:
        """The correlations of every column with the fit's own variates."""
        used = rows.resolve(self.missing)[0]
        fit, shares = jax.tree.map(to_numpy, self.fit), to_numpy(used.weights_and_size()[0]).astype(float)
        x, y, *nuisance = (to_numpy(used.work.array(block)) for block in used.blocks)
        x, y, shares = x - fit.x_mean, y - fit.y_mean, shares / shares.sum() / (1 - 1 / fit.n_obs)
        if nuisance:
            confounds = nuisance[0] - fit.internals.confound_mean
            x, y = x - confounds @ fit.internals.x_slopes, y - confounds @ fit.internals.y_slopes
        variates = shares[:, None] * np.hstack([x @ fit.x_weights, y @ fit.y_weights])
        known = [np.hstack([fit.x_loadings, fit.x_cross_loadings]), np.hstack([fit.y_cross_loadings, fit.y_loadings])]
        with np.errstate(all="ignore"):
            seen = [block.T @ variates / np.sqrt(shares @ block**2)[:, None] for block in (x, y)]
        return list(zip(seen, known, strict=True))

    def statistics(self) -> Statistics | None:
        from scipy.linalg import block_diag

        weights = self.fit.x_weights[:, : self._n_pairs], self.fit.y_weights[:, : self._n_pairs]
        confounders = np.eye(len(self.centre) - sum(map(len, weights)))
        columns = block_diag(*weights, confounders)
        return products_and_variances(self.centre, columns) if columns.shape[1] < len(columns) else None

    def inflation(self) -> Array:
        """Of variances, for the degrees of freedom that the confounders take."""
        return self.fit.n_obs / (self.fit.n_obs - self.fit.internals.confound_rank)

    def invalid(self) -> dict[str, Array]:
        """The delta method does not allow for the choice of columns by ``l1``."""
        l1 = self.fit.internals.l1
        return {} if l1 is None else dict.fromkeys(self.estimates(), l1 >= 0)
