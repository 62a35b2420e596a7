"""``constant="ignore"`` where the shapes are fixed: in a batch, under a trace, and for rows too large to copy.

An ignored column becomes a variable of unit variance that correlates with nothing. Its likelihood is then a term of
its own, and no method gives it a loading. ``Limits.varies`` tells the solvers which columns those are.
"""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, eye, namespace, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import updated, with_internals
from .._model.estimator import Estimator
from .._moments.constants import Constants, constants_of, incomplete_moments, rows_with_weight, with_zeros
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._moments.wide_gaps import fewest_rows
from .fitted import F


def _complete_rows(rows: Observations, ignored: Array) -> Array:
    """A mask of those that lack no cell outside the ``ignored`` columns."""
    xp, x = rows.work.xp, rows.blocks[0]
    if not rows.are_sparse:
        return xp.all(~xp.isnan(x) | ignored[..., None, :], axis=-1)
    numbers, columns = x.cells_with("isnan")
    always = np.logical_and.reduce(to_numpy(ignored).reshape(-1, x.shape[1]))
    return rows.work.rows(~np.isin(np.arange(x.shape[0]), numbers[~always[columns]]))


def _nearly_empty(rows: Observations, m: int) -> Array:
    """A mask of the columns whose empty cells leave so few values that m factors would fit them exactly."""
    xp, seen, used = rows.work.xp, ~rows.work.xp.isnan(rows.blocks[0]), rows_with_weight(rows)
    sizes = xp.count_nonzero(seen if used is None else seen & used[..., None], axis=-2)
    return (sizes < fewest_rows(m)) & (xp.max(sizes, axis=-1, keepdims=True) >= fewest_rows(m))


def constants_among(rows: Observations, missing: str, m: int) -> Constants:
    """In the rows that a fit of m factors will use. The empty cells of an ignored column cost no row its place."""
    found = constants_of(rows)
    if not rows.may_have_gaps():
        return found
    if missing != "raise" and not rows.are_sparse:
        found = found._replace(mask=found.mask | _nearly_empty(rows, m))
    if missing != "listwise":
        return found
    listwise = constants_of(rows, _complete_rows(rows, found.mask))
    return listwise._replace(mask=listwise.mask | found.mask)


def ignoring(estimator: Estimator, constants: Constants) -> Estimator:
    return updated(estimator, limits=estimator.limits._replace(varies=~constants.mask))


def ready_to_ignore(rows: Observations, constants: Constants) -> Observations:
    """Without empty cells in the ignored columns. Rows that have none at all are not copied."""
    if rows.are_sparse or not rows.may_have_gaps():
        return rows
    return with_zeros(rows, constants.mask)


@kernel
def padded_covariance(covariance: Array, varies: Array) -> Array:
    both = varies[..., :, None] & varies[..., None, :]
    return namespace(covariance).where(both, covariance, eye(varies.shape[-1], covariance))


def with_unit_variances(moments: Moments, varies: Array) -> Moments:
    return updated(moments, covariance=padded_covariance(moments.covariance, varies))


class Estimated(NamedTuple):
    moments: Moments
    rows: Observations  # As they were used.
    padded: Observations  # The same, for EM: with further rows, of no weight, in which every column varies.
    how: str


def estimate_padded(rows: Observations, varies: Array, missing: str, *, saturate: bool, every_pair: bool) -> Estimated:
    """As ``Observations.estimate``, with unit variance outside the mask ``varies``."""
    rows, how = rows.resolve(missing) if rows.may_have_gaps() else (rows, "complete")
    if how == "complete":
        moments, padded = rows.complete_moments(), rows
    else:
        moments, padded = incomplete_moments(rows, ~varies, missing, every_pair, saturate)
    return Estimated(with_unit_variances(moments, varies), rows, padded, how)


def with_levels(fit: F, constants: Constants) -> F:
    """With its one value as the mean of each ignored column."""
    xp, moments = namespace(fit.mean), fit.internals.moments
    if moments is not None:
        moments = updated(moments, mean=xp.where(constants.mask, constants.levels, moments.mean))
    return with_internals(updated(fit, mean=xp.where(constants.mask, constants.levels, fit.mean)), moments=moments)
