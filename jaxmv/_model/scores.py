"""Factor score weights. L is the pattern, Φ the factor correlations, Θ the residual covariance, and C the
covariance of the standardised variables: the sample's for a fit, and the model's own otherwise."""

from collections.abc import Callable
from typing import NamedTuple

from .._arrays.arrays import Array, as_float, diagonal, eye, namespace, symmetric
from .._arrays.linalg import solve
from .._solvers.matrix_functions import inverse_root, reciprocal_root
from .woodbury import LowRank

SCORE_METHODS = ("regression", "bartlett", "anderson_rubin", "ten_berge")


class Ingredients(NamedTuple):
    """Each product is a function, since a method needs only some and the others may not exist."""

    loadings: Array
    correlation: Array
    over_covariance: Callable[[], Array]  # C⁻¹L.
    over_residuals: Callable[[], Array]  # Θ⁻¹L.
    times_covariance: Callable[[Array], Array]

    @classmethod
    def of(cls, loadings: Array, correlation: Array, sigma: LowRank) -> "Ingredients":
        """With the model's own covariance, whose columns after the loadings are those of residual covariances."""
        m = loadings.shape[-1]

        def over_residuals() -> Array:
            if sigma.columns.shape[-1] == m:
                return loadings / sigma.diagonal[..., None]
            return LowRank(sigma.diagonal, sigma.columns[..., m:], sigma.core[..., m:, m:]).solve(loadings)

        return cls(loadings, correlation, lambda: sigma.solve_columns()[..., :m], over_residuals, sigma.times)


def dual(loadings: Array, weighted: Array) -> Array:
    """B (L'B)⁻¹, the weights along B that are unbiased for L. A factor without loadings gets none."""
    gram = loadings.mT @ weighted
    empty = eye(gram.shape[-1], gram) * as_float(diagonal(gram) == 0, gram)[..., None]
    return solve(gram + empty, weighted.mT).mT


def score_weights(parts: Ingredients, method: str) -> Array:
    if method == "regression":
        return parts.over_covariance() @ parts.correlation
    if method == "ten_berge":
        half = parts.correlation @ inverse_root(parts.correlation)
        weights = parts.over_covariance() @ half
        return weights @ inverse_root(symmetric((parts.loadings @ half).mT @ weights)) @ half
    weighted = parts.over_residuals()
    if method == "bartlett":
        return dual(parts.loadings, weighted)
    return weighted @ inverse_root(symmetric(weighted.mT @ parts.times_covariance(weighted)))


def determinacy(parts: Ingredients, method: str) -> Array:
    """The correlation of each score with its factor."""
    xp, weights = namespace(parts.loadings), score_weights(parts, method)
    variances = xp.sum(weights * parts.times_covariance(weights), axis=-2)
    covariances = xp.sum(weights * (parts.loadings @ parts.correlation), axis=-2)
    return covariances * reciprocal_root(variances, variances != 0)
