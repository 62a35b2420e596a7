"""Which estimates the data do not determine.

The fit is repeated from a few displaced starts, on moments that differ by a tiny share of their sampling error. An
estimate that is identified comes back. One on a ridge of the objective or of the rotation's criterion stays where it
was put, and one that belongs to a tied root turns freely. A confirmatory fit has no rotation, so its information
matrix tells as much.
"""

import numpy as np

from .._arrays.arrays import Array, constant, epsilon, expand, is_traced, namespace, outer, symmetric
from .._arrays.control import when
from .._arrays.derivatives import is_constant, stop_gradient
from .._exploratory.exploratory import Exploratory
from .._model.algebra import implied_deviations
from .._moments.sample import standardized
from .._rotation.criteria import Bifactor, Target
from .._structured.matrices import MAX_PARAMETERS
from .canonical_refitter import CanonicalRefitter
from .directions import gram_root
from .factor_refitter import FactorRefitter
from .likelihood import without_information
from .refitters import Refitter
from .variances import variances_of

_REPEATS = 4
_NUDGE = 1e-4  # Of the moments, in standard errors.
_MOVED = 1e-3  # On the standardised scale. Under that nudge it would take a standard error of several units.
_SOLVER_NOISE = 30  # Times the root of the rounding unit: 0.01 in float32.
_PLAINLY_SMALL = 100  # Of n times a standardised variance. A correlation's is at most 1, and a ridge's is over 1e6.
_ANYWHERE = 0.25  # A standardised error whose 95% interval is one unit wide, which marks a ridge.
_PINNED = 3  # How many times smaller a floor must make an error, to count as all that holds the estimate.


def _is_plainly_determined(refitter: FactorRefitter, variances: dict[str, Array]) -> bool:
    """Whether the ``variances`` of a rotated fit by ML are so small that it need not be repeated.

    On the host, a ridge of the likelihood or of the criterion makes them huge. That is not so of a criterion that can
    be flat for any loadings, of the tied axes of an unrotated fit, or where a floor holds an estimate.
    """
    fit, estimator = refitter.fit, refitter.estimator
    if not (isinstance(estimator, Exploratory) and refitter.by_likelihood and is_constant(fit.loadings)):
        return False
    if isinstance(estimator.criterion, Target | Bifactor | None) or fit.heywood.any():
        return False
    spreads = variances["loadings"] / implied_deviations(fit.model)[:, None] ** 2, variances["factor_correlation"]
    return all((fit.n_obs * a < _PLAINLY_SMALL).all() for a in spreads)


def undetermined(refitter: Refitter) -> dict[str, Array]:
    """A mask for each field of the estimates. Wide fits hold no moments to nudge, and get none."""
    if refitter.moments is None:
        return {}
    refitter = stop_gradient(refitter)
    if isinstance(refitter, FactorRefitter) and not refitter.estimator.rotates:
        # Beyond one matrix of all parameters, only the pattern's identification has been checked.
        return without_information(refitter) if refitter.local().table.n_free <= MAX_PARAMETERS else {}
    random, centre = np.random.default_rng(0), refitter.centre
    xp, (correlation, scale) = namespace(centre), standardized(centre)
    factor = gram_root(correlation)  # Through a root, a singular matrix keeps its rank.
    noise = symmetric(constant(random.standard_normal((_REPEATS, *centre.shape)), centre))
    nudges = _NUDGE / xp.sqrt(refitter.fit.n_obs) * (factor.mT @ noise @ factor) * outer(scale, scale)
    repeats, units = refitter.from_displaced_starts(centre + nudges, random), refitter.units()
    limit = max(_MOVED, _SOLVER_NOISE * epsilon(centre) ** 0.5)

    def extent(a: Array) -> Array:
        usable = expand(repeats.converged, a)
        return xp.max(xp.where(usable, a, -xp.inf), axis=0) - xp.min(xp.where(usable, a, xp.inf), axis=0)

    return {name: extent(a) > limit * units.get(name, 1.0) for name, a in repeats.estimates.items()}


def any_of(masks: dict[str, Array], condition: Array) -> Array:
    """Whether ``condition`` holds and any estimate is in ``masks``."""
    xp = namespace(condition)
    return condition & xp.any(xp.stack([condition & ~condition, *(xp.any(mask) for mask in masks.values())]))


def _held_by_a_floor(refitter: FactorRefitter, variances: dict[str, Array]) -> dict[str, Array]:
    """Masks of the estimates that look precise only because a fit slid along a ridge until a floor stopped it."""
    xp, (refitter, variances) = namespace(refitter.fit.loadings), stop_gradient((refitter, variances))
    on_floor = xp.any(refitter.invalid()["uniquenesses"])
    none = {name: xp.zeros_like(a) > 0 for name, a in variances.items()}
    if not is_traced(on_floor) and not on_floor:
        return none

    def masks() -> dict[str, Array]:
        freed, units = variances_of(refitter.off_the_floor(), None, [], True), refitter.units()
        ridge = any_of({name: a > (_ANYWHERE * units.get(name, 1.0)) ** 2 for name, a in freed.items()}, on_floor)
        return {name: ridge & (a > _PINNED**2 * variances[name] + epsilon(a)) for name, a in freed.items()}

    return when(on_floor, masks, none)


def not_identified(refitter: Refitter, variances: dict[str, Array]) -> dict[str, Array]:
    if isinstance(refitter, CanonicalRefitter):
        return undetermined(refitter)
    if _is_plainly_determined(refitter, variances):
        return {}
    masks = undetermined(refitter)
    return {name: masks[name] | held for name, held in _held_by_a_floor(refitter, variances).items()}
