"""A fit's ``Spread``: the one pass over its rows that its tests need."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.arrays import NUMPY, Array, full, is_jax, namespace, outer, to_numpy
from .._arrays.control import from_numpy, slices
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse_factor
from .._arrays.placement import numpy_can_take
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
from .fitted import Fitted, of_first_group

_MOST_PARAMETERS = 600  # Up to which a fit keeps the variance of its scores, which then takes 3 MB.
_MOST_BYTES_FOR_XLA = 2**20  # Of rows. XLA copies them whole, and beyond this NumPy's pieces repay the trip there.


class Estimates(NamedTuple):
    """As much of a fit as whitens its rows."""

    model: FactorModel
    parameters: Parameters | None
    n_obs: Array

    @classmethod
    def of(cls, fit: Fitted) -> "Estimates":
        parameters = fit.internals.parameters
        if parameters is not None:
            parameters = Parameters(*(of_first_group(fit, a, 1) for a in parameters))
        return cls(fit.model, parameters, fit.n_obs)

    def sizes(self, pattern: ParameterTable | None) -> Array:
        """(..., groups)."""
        return self.n_obs if pattern is not None and pattern.n_groups > 1 else self.n_obs[..., None]


@kernel
def whitening_of(estimates: Estimates, *, pattern: ParameterTable | None) -> Whitening:
    """Without a ``pattern``, only the uniquenesses have columns."""
    model, parameters, n_obs = estimates.model, estimates.parameters, estimates.sizes(pattern)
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


class _Test(NamedTuple):
    """What the pass over the rows is to allow for."""

    estimator: Estimator
    clusters: list[Any]  # Of each group's rows.
    is_plain: bool  # Whether the loadings are unrestricted, and the rows complete and independent.


def _of_members(estimates: Estimates, rows: list[RowReader], test: _Test) -> Spread:
    estimator, pattern = test.estimator, test.estimator.pattern
    if test.is_plain:
        return spread_of_unrestricted(estimates.model, rows[0], estimates.n_obs, oblique=estimator.oblique)
    whitening, sizes = _with_factors(estimates, pattern=pattern), estimates.sizes(pattern)
    table = pattern or unrotated_table(rows[0].values.shape[-1], 0)
    return spread_of(whitening, rows, test.clusters, sizes, table, keeps_scores=_keeps_scores(estimator))


def _of_batch(estimates: Estimates, rows: list[RowReader], test: _Test) -> Spread:
    """A few members at a time, unless XLA plans the work."""
    like = estimates.n_obs
    batch = tuple(like.shape[: like.ndim - (len(rows) > 1)])
    if not batch or is_jax(like):
        return _of_members(estimates, rows, test)
    size = 6 * math.prod(batch[1:]) * sum(math.prod(own.values.shape[-2:]) for own in rows)
    parts = []
    for where in slices(batch[0], size, like=like):
        some = jax.tree.map(itemgetter((where, ...)), estimates)
        parts.append(_of_members(some, [own.members(where, len(batch)) for own in rows], test))
    return jax.tree.map(lambda *a: namespace(like).concat(a), *parts)


def _by_numpy(estimates: Estimates, rows: list[RowReader], test: _Test) -> Spread:
    """It spares JAX a compilation, and PyTorch its overhead."""
    like, estimates = estimates.n_obs, jax.tree.map(to_numpy, estimates)
    if test.estimator.pattern is not None:  # On small matrices float64 is the quicker.
        estimates = jax.tree.map(lambda a: a.astype(float) if a.dtype.kind == "f" else a, estimates)
    return from_numpy(_of_batch(estimates, [each.in_numpy() for each in rows], test), like, like.dtype)


def with_spread(fit: Fitted, estimator: Estimator, parts: Sequence[Observations]) -> Fitted:
    """It carries no derivative, so a program that does not read it does none of this work."""
    internals, incomplete = fit.internals, fit.internals.full_information
    if internals.spread is None or internals.moments is None or not (incomplete or internals.moments.kind == "sample"):
        return fit
    estimates, rows = Estimates.of(fit), [RowReader.of(part, incomplete=incomplete) for part in parts]
    clusters, values = [part.design.clusters for part in parts], rows[0].values
    test = _Test(estimator, clusters, is_plain=estimator.pattern is None and clusters[0] is None and not incomplete)
    with np.errstate(all="ignore"):
        if namespace(fit.n_obs) is NUMPY:
            found = _of_batch(estimates, rows, test)
        elif test.is_plain and isinstance(values, jax.Array) and values.nbytes <= _MOST_BYTES_FOR_XLA:
            found = _of_members(estimates, rows, test)
        elif parts[0].are_sparse or numpy_can_take(fit.n_obs, estimates, rows):
            found = _by_numpy(estimates, rows, test)
        else:
            found = _of_batch(*stop_gradient((estimates, rows)), test)
    return with_internals(fit, spread=found)
