"""A fit's ``Spread``: the one pass over its rows that its tests need."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.arrays import NUMPY, Array, full, is_jax, is_traced, namespace, outer, to_numpy
from .._arrays.control import from_numpy, slices
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse_factor
from .._arrays.placement import placement
from .._arrays.records import with_internals
from .._influence.reading import RowReader
from .._influence.residuals import Whitening
from .._influence.sandwich import Local
from .._influence.spread import Spread, spread_of
from .._influence.unrestricted import spread_of_unrestricted
from .._model.algebra import low_rank, varying
from .._model.estimator import Estimator, Parameters
from .._model.model import FactorModel
from .._model.parameter_table import ParameterTable
from .._moments.observations import Observations
from .._structured.estimates import to_divisor_n
from .._structured.specification import unrotated_table
from .fitted import Fitted, of_first_group, with_group_axis

_MOST_PARAMETERS = 600  # Up to which a fit keeps the variance of its scores, which then takes 3 MB.
_MOST_BYTES_FOR_XLA = 2**20  # Of rows. XLA copies them whole, and beyond this NumPy's pieces repay the trip there.


class Estimates(NamedTuple):
    """As much of a fit as whitens its rows."""

    model: FactorModel
    parameters: Parameters | None
    n_obs: Array  # (..., groups).

    @classmethod
    def of(cls, fit: Fitted, convert: Callable[[Array], Array] | None = None) -> "Estimates":
        own = fit.model, fit.internals.parameters, fit.n_obs
        model, parameters, n_obs = own if convert is None else jax.tree.map(convert, own)
        if parameters is not None:
            parameters = Parameters(*(of_first_group(fit, a, 1) for a in parameters))
        return cls(model, parameters, with_group_axis(fit, n_obs))


@kernel
def whitening_of(estimates: Estimates, *, pattern: ParameterTable | None) -> Whitening:
    """Without a ``pattern``, only the uniquenesses have columns."""
    model, parameters, n_obs = estimates
    if pattern is None or parameters is None:
        covariance = low_rank(model).dense() * outer(model.scale, model.scale) * to_divisor_n(n_obs)[..., None]
        matrix = inverse_factor(covariance)[..., None, :, :]
        return Whitening(model.mean[..., None, :], matrix, matrix * model.scale[..., None, None, :])
    means = model.mean if pattern.n_groups > 1 else model.mean[..., None, :]
    return Whitening.of(means, Local(parameters, n_obs, pattern).tangents()[0])


@kernel
def _with_factors(estimates: Estimates, *, pattern: ParameterTable | None) -> Whitening:
    whitening, model = whitening_of(estimates, pattern=pattern), estimates.model
    if pattern is None:
        return whitening.with_unrestricted(model.loadings * model.scale[..., None], varying(model))
    return whitening.with_factors_of(pattern)


def _keeps_scores(estimator: Estimator) -> bool:
    return estimator.pattern is not None and 0 < estimator.pattern.n_free <= _MOST_PARAMETERS


def without_rows(estimator: Estimator, n_obs: Array) -> Spread | None:
    """Of a fit of moments, which has the pytree of a fit of rows."""
    if not estimator.is_likelihood:
        return None
    batch = tuple(n_obs.shape[: n_obs.ndim - (estimator.n_groups > 1)])
    zero = full(batch, 0.0, n_obs)
    if estimator.pattern is None or not _keeps_scores(estimator):
        return Spread(zero, zero)
    shape = (*batch, estimator.pattern.n_free, estimator.pattern.n_free)
    scores = namespace(n_obs).broadcast_to(zero[..., None, None], shape)
    return Spread(zero, zero, scores, zero, unit=full(shape[:-1], 1.0, n_obs), kept=zero)


def _is_plain(rows: list[RowReader], clusters: list[Any], estimator: Estimator) -> bool:
    """Whether the loadings are unrestricted, and the rows complete and independent."""
    return estimator.pattern is None and clusters[0] is None and not rows[0].incomplete


def _of_members(estimates: Estimates, rows: list[RowReader], clusters: list[Any], estimator: Estimator) -> Spread:
    pattern, n_obs = estimator.pattern, estimates.n_obs
    if _is_plain(rows, clusters, estimator):
        return spread_of_unrestricted(estimates.model, rows[0], n_obs[..., 0])
    whitening = _with_factors(estimates, pattern=pattern)
    table = pattern or unrotated_table(rows[0].values.shape[-1], 0)
    return spread_of(whitening, rows, clusters, n_obs, table, keeps_scores=_keeps_scores(estimator))


def _of_batch(estimates: Estimates, rows: list[RowReader], clusters: list[Any], estimator: Estimator) -> Spread:
    like, batch = estimates.n_obs, tuple(estimates.n_obs.shape[:-1])
    if not batch or is_jax(like):
        return _of_members(estimates, rows, clusters, estimator)
    size = 6 * math.prod(batch[1:]) * sum(math.prod(own.values.shape[-2:]) for own in rows)
    parts = [
        _of_members(
            jax.tree.map(lambda a, s=where: a[s, ...], estimates),
            [own.members(where, len(batch)) for own in rows],
            clusters,
            estimator,
        )
        for where in slices(batch[0], size, like=like)
    ]
    return jax.tree.map(lambda *a: namespace(like).concat(a), *parts)


def _numpy_can_help(like: Array, given: Any) -> bool:
    """It spares JAX a compilation, and PyTorch its overhead."""
    if not placement(like).numpy_can_help or is_traced(given):
        return False
    return not is_jax(like) or len(like.devices()) == 1


def _by_numpy(fit: Fitted, rows: list[RowReader], clusters: list[Any], estimator: Estimator) -> Spread:
    like, estimates = fit.n_obs, Estimates.of(fit, to_numpy)
    if estimator.pattern is not None:  # On small matrices float64 is the quicker.
        estimates = jax.tree.map(lambda a: a.astype(float) if a.dtype.kind == "f" else a, estimates)
    found = _of_batch(estimates, [each.in_numpy() for each in rows], clusters, estimator)
    return from_numpy(found, like, like.dtype)


def with_spread(fit: Fitted, estimator: Estimator, parts: Sequence[Observations]) -> Fitted:
    """It carries no derivative, so a program that does not read it does none of this work."""
    internals, incomplete = fit.internals, fit.internals.full_information
    if internals.spread is None or internals.moments is None or not (incomplete or internals.kind == "sample"):
        return fit
    rows = [RowReader.of(part, incomplete=incomplete) for part in parts]
    clusters = [part.design.clusters for part in parts]
    is_whole = type(parts[0]) is Observations and not parts[0].are_sparse
    is_small = is_whole and is_jax(fit.n_obs) and rows[0].values.nbytes <= _MOST_BYTES_FOR_XLA
    with np.errstate(all="ignore"):
        if is_small and _is_plain(rows, clusters, estimator):
            found = spread_of_unrestricted(fit.model, rows[0], fit.n_obs)
        elif namespace(fit.n_obs) is NUMPY:
            found = _of_batch(Estimates.of(fit), rows, clusters, estimator)
        elif parts[0].are_sparse or _numpy_can_help(fit.n_obs, (fit.model, fit.n_obs, rows)):
            found = _by_numpy(fit, rows, clusters, estimator)
        else:
            found = _of_batch(*stop_gradient((Estimates.of(fit), rows)), clusters, estimator)
    return with_internals(fit, spread=found)
