"""Which covariance a fit's scores rest on: the implied Σ, or the sample's S."""

from collections.abc import Callable
from functools import cache

from .._arrays.arrays import Array, namespace, outer, total
from .._arrays.control import select
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import cholesky, inverse, solve
from .._model.categories import attenuation, scored_covariance
from .._model.scores import Ingredients, Product, dual
from .._model.woodbury import LowRank
from .._moments.coding import Coding
from .fitted import Fitted, fit_statistics
from .goodness import known_covariances

# The mean squared error that S⁻¹ may add to a score. That costs a determinacy about 0.01. It adds under 0.006 on the
# Holzinger and bfi data, and on 40 simulated items 0.005 with 100 rows, 0.1 with 60 and 7 with 45.
_EXCESS_ERROR = 0.02


def _sample_serves(sample: Array, implied: Array, loadings: Array, correlation: Array) -> Array:
    """Whether Thurstone's weights S⁻¹LΦ are usable. A nearly singular S fills them with noise.

    Their errors must have a possible covariance, and under the model they must be nearly as small as those of Σ⁻¹LΦ.
    """
    xp, structure = namespace(sample), loadings @ correlation
    weighted = solve(sample, loadings)
    errors = correlation - structure.mT @ weighted @ correlation
    noise = weighted - solve(implied, loadings)
    excess = total(noise @ correlation * (implied @ noise)) / loadings.shape[-1]
    return xp.isfinite(cholesky(errors)[..., -1, -1]) & (excess < _EXCESS_ERROR)


def _product(latent: Callable[[], Array], coding: Coding | None) -> Product:
    """By the covariance of the columns as they are scored, which is formed only if a method needs it."""
    matrix = cache(lambda: latent() if coding is None else scored_covariance(coding, latent()))
    return lambda b: matrix() @ b


def fit_ingredients(fit: Fitted, own: Ingredients, structure: Callable[[], LowRank], method: str) -> Ingredients:
    """The model's ``own`` ingredients, with what the fit knows of its sample. ``structure`` gives Σ."""
    loadings, correlation, coding = own.loadings, own.correlation, fit.internals.coding
    moments, scoring = fit.internals.moments, fit.internals.scoring
    if scoring == "components":  # S⁻¹L in closed form, which is also right where S is singular.
        own = own._replace(over_covariance=lambda: dual(loadings, loadings) @ inverse(correlation))

    def times_components(b: Array) -> Array:
        return loadings @ (correlation @ (loadings.mT @ b))

    if moments is None and scoring == "components":
        return own._replace(times_covariance=times_components, times_standard=times_components)
    if moments is None or (scoring == "model" and coding is None):
        return own

    def implied() -> Array:
        return structure().dense()

    def sample() -> Array:
        matrix = moments.covariance / outer(fit.scale, fit.scale)
        # A full-information fit can exist where the unrestricted matrix does not.
        if not fit.internals.full_information:
            return matrix
        return select(has_inverse(), namespace(matrix).where(known_covariances(fit), matrix, implied()), implied())

    @cache
    def has_inverse() -> Array:
        return namespace(loadings).isfinite(fit_statistics(fit).baseline)

    @cache
    def sample_or_implied() -> Array:
        serves = _sample_serves(*stop_gradient((sample(), implied(), loadings, correlation)))
        return select(serves & has_inverse(), sample(), implied())

    if coding is not None:
        slopes, times_implied = loadings * attenuation(coding)[..., None], _product(implied, coding)
        own = own._replace(slopes=slopes, times_covariance=times_implied, times_standard=times_implied)
    times_sample = _product(sample, coding)
    if scoring == "model":
        return own
    if scoring == "restricted":  # Anderson–Rubin weights invert no covariance, so S can make them exact.
        return own._replace(times_standard=times_sample) if method == "anderson_rubin" else own
    if scoring == "components":
        return own._replace(times_covariance=times_sample, times_standard=times_sample)
    return own._replace(
        over_covariance=lambda: solve(sample_or_implied(), loadings),
        times_covariance=_product(sample_or_implied, coding),
        times_standard=times_sample,
    )
