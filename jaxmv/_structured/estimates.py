"""What is reported of a table's values, which are in the data's units: a factor model, and standardised values."""

import numpy as np

from .._arrays.arrays import Array, constant, diagonal, eye, namespace, outer, take
from .._model.algebra import implied_deviations
from .._model.model import FactorModel, bare_model
from .._model.parameter_table import SCALE
from .._solvers.matrix_functions import reciprocal_root
from .layout import Layout
from .matrices import Matrices, with_zero


def to_divisor_n(n_obs: Array) -> Array:
    """The ratio of a covariance with divisor n to one with n − 1. It is one if n is unknown."""
    return 1 - 1 / namespace(n_obs).where(n_obs > 1, n_obs, np.inf)


def _roots(variances: Array) -> tuple[Array, Array]:
    """Standard deviations and their inverses. Both are zero for a variance that is fixed at zero."""
    inverses = reciprocal_root(variances, variances != 0)
    return variances * inverses, inverses


def factor_model(layout: Layout, values: Array, mean: Array, n_obs: Array, standardize: bool) -> FactorModel:
    """Each group's model, with factors of unit variance and the divisor n − 1. ``mean`` serves if it has none."""
    xp, table, matrices = namespace(values), layout.table, Matrices.of(layout, values, with_residuals=False)
    (p, m), pairs = table.shape, table.pairs
    loadings, correlation = matrices.loadings[..., :p, :m], matrices.factor_covariance(m)
    uniquenesses = take(values, layout.variance_rows[:p], -1)
    if not layout.has_unit_factors:
        (deviations, inverses), identity = _roots(diagonal(correlation)), eye(m, values)
        loadings = loadings * deviations[..., None, :]
        correlation = correlation * outer(inverses, inverses) * (1 - identity) + identity
    scale = xp.ones_like(uniquenesses)
    factors = scale / xp.sqrt(to_divisor_n(n_obs))[..., None]
    mean = matrices.effects[..., :p, m] if table.has_means else mean
    if standardize or table.ordinal:
        deviations = xp.sqrt(xp.sum(loadings @ correlation * loadings, axis=-1) + uniquenesses)
    if standardize:
        scale, factors = factors * deviations, 1 / deviations
    if table.ordinal:  # Its codes are scored as a standard normal variable.
        is_ordinal = constant(table.is_ordinal, values)
        scale, mean = xp.where(is_ordinal, 1.0, scale), xp.where(is_ordinal, 0.0, mean)
        factors = xp.where(is_ordinal, 1 / deviations, factors)
    covariances = None
    if pairs:
        first, second = np.array(pairs).T
        covariances = take(values, layout.positions.residuals[first, second], -1)
        covariances = covariances * take(factors, first, -1) * take(factors, second, -1)
    return bare_model(
        loadings * factors[..., None],
        uniquenesses * factors * factors,
        factor_correlation=correlation,
        mean=mean,
        scale=scale,
        residual_covariances=covariances,
        residual_pairs=pairs,
    )


def standardized_values(layout: Layout, values: Array) -> Array:
    """(..., groups, rows), as lavaan's ``std.all``. A covariance is divided by its own two residual deviations."""
    xp, (p, m), matrices = namespace(values), layout.table.shape, Matrices.of(layout, values, with_residuals=False)
    head, tail, is_path, is_covariance = layout.ends
    loadings, covariance = matrices.loadings[..., :p, :m], matrices.factor_covariance(m)
    residual = take(values, layout.variance_rows, -1)
    whole = xp.sum(loadings @ covariance * loadings, axis=-1) + residual[..., :p]
    deviations, inverses = _roots(xp.concat([whole, diagonal(covariance)], axis=-1))
    choices = xp.concat([inverses, _roots(residual)[1], deviations, xp.ones_like(whole[..., :1])], axis=-1)
    nodes, is_pair, is_scale = p + m, layout.is_pair, layout.table.has_op(SCALE)
    of_head = head + nodes * is_pair + 2 * nodes * is_scale
    of_tail = np.where(is_covariance, tail + nodes * is_pair, np.where(is_path, tail + 2 * nodes, 3 * nodes))
    return values[..., :-2] * take(choices, of_head, -1) * take(choices, of_tail, -1)


def exploratory_values(layout: Layout, model: FactorModel, n_obs: Array) -> tuple[Array, Array]:
    """Of a fitted ``model``, in a table that has all its loadings: the rows' values, and the same standardised."""
    xp, (p, m), head, tail = namespace(model.loadings), layout.table.shape, layout.ends.head, layout.ends.tail
    batch, start = model.loadings.shape[:-2], (p + m) * m
    correlation = xp.reshape(xp.broadcast_to(model.factor_correlation, (*batch, m, m)), (*batch, m * m))
    places = np.select(
        [layout.is_intercept, layout.is_uniqueness],
        [start + p + np.minimum(head, p), start + head],
        head * m + tail - p,
    )

    def times(factors: Array, mean: Array) -> Array:
        loadings = xp.reshape(model.loadings * factors[..., None], (*batch, p * m))
        parts = [loadings, correlation, model.uniquenesses * factors * factors, xp.broadcast_to(mean, (*batch, p))]
        return take(with_zero(xp.concat(parts, axis=-1)), places, -1)

    to_data, deviations = model.scale * xp.sqrt(to_divisor_n(n_obs))[..., None], implied_deviations(model)
    return times(to_data, model.mean), times(1 / deviations, model.mean / (to_data * deviations))
