"""Whether the pairs of columns that are seen together identify a factor model.

They do if they fix the correlations that it implies for the other pairs. Counting parameters is not enough: columns
that link two sets only through one factor leave the other factors of those sets free to turn against each other.

A change X of the loadings moves the correlations by X L' + L X', and a pair's n rows measure its own with a variance
of about 1/n. Least squares then gives the variance of each implied correlation.
"""

import numpy as np

from .._arrays.arrays import Array, as_float, constant, diagonal, epsilon, eye, full, namespace, take
from .._arrays.control import when
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import cholesky, eigh, inverse
from .._model.algebra import implied_deviations, orthogonal_loadings
from .._model.estimator import Estimator
from .._model.model import FactorModel
from .._model.parameter_table import ParameterTable
from .._moments.overlap import rows_needed
from .._structured.layout import layout_of

MAX_LOADINGS = 5_000  # The check inverts a matrix of this order.

_PRIOR_ROWS = 0.01  # The information that is given to every direction, so that a free one has a large, finite variance.
_CHANCE_LINK = 10.0  # Beyond one for each linking column: what a χ² on a few degrees of freedom seldom exceeds.
_OPEN_CORRELATION = 0.15  # That of two items with loadings of 0.4, the least that usually counts as belonging.


def _allowed_changes(pattern: ParameterTable, loadings: Array, correlation: Array) -> Array:
    """The X, as a column (p·m), that each free loading and each factor covariance amounts to, equalities aside."""
    xp, (p, m) = namespace(loadings), pattern.shape
    layout = layout_of(pattern)
    variables, factors = np.nonzero(layout.is_ever_free[layout.positions.loadings[:p, :m]])
    first, second = np.nonzero(np.tri(m, k=-1) * pattern.oblique + np.eye(m) * (not layout.has_unit_factors))

    by_loading = take(eye(p, loadings), variables, -1)[:, None, :] * take(correlation, factors, -1)[..., None, :, :]
    by_correlation = take(loadings, first, -1)[..., :, None, :] * take(eye(m, loadings), second, -1)
    return xp.reshape(xp.concat([by_loading, by_correlation], axis=-1), (*loadings.shape[:-2], p * m, -1))


def _implied_variances(model: FactorModel, sizes: Array, estimator: Estimator) -> Array:
    """(..., p, p), from the number of rows behind each correlation that bears on the loadings."""
    xp, (*batch, p, m) = namespace(sizes), model.loadings.shape
    loadings = model.loadings / implied_deviations(model)[..., None]
    same = eye(p, sizes)[:, None, :, None]
    within = ((sizes[..., :, None, :] * loadings.mT[..., None, :, :]) @ loadings[..., None, :, :])[..., None, :]
    crossed = loadings.mT[..., None, :, :, None] * loadings[..., :, None, None, :]  # At (i, k, j, l): L_jk L_il.
    information = xp.reshape(same * within + sizes[..., :, None, :, None] * crossed, (*batch, p * m, p * m))

    def inverted(matrix: Array) -> Array:
        prior = _PRIOR_ROWS + 16 * epsilon(matrix) * xp.max(diagonal(matrix), axis=-1)
        return inverse(matrix + prior[..., None, None] * eye(matrix.shape[-1], matrix))

    if estimator.pattern is not None:
        changes = _allowed_changes(estimator.pattern, loadings, model.factor_correlation)
        covariance = changes @ inverted(changes.mT @ information @ changes) @ changes.mT
    else:
        covariance = inverted(information)
    covariance = xp.reshape(covariance, (*batch, p, m, p, m))
    own = xp.sum((loadings[..., None, :, :] @ xp.sum(covariance * same, axis=-2)) * loadings[..., None, :, :], axis=-1)
    return own + own.mT + 2 * xp.sum(covariance * crossed, axis=(-3, -1))


def _unlinked_parts(model: FactorModel, shared: Array) -> Array:
    """(..., p, p): how much of each correlation could come from factors that no linking column shows.

    Columns with the same partners can be turned or reflected together in those factors, at no cost in fit. A fit
    may stop where small changes do cost, as when it gives one factor to two scales that never meet. The links show
    a direction v if Σ n (l'v)², over their loadings l, is more than the χ² that chance would make it.
    """
    xp, seen = namespace(shared), as_float(shared > 0, shared)
    loadings = orthogonal_loadings(model) / implied_deviations(model)[..., None]
    other_partners = seen @ (1 - seen) + (1 - seen) @ seen > 0
    links = xp.where(other_partners, shared, 0.0)
    evidence, directions = eigh((links[..., :, None, :] * loadings.mT[..., None, :, :]) @ loadings[..., None, :, :])
    by_chance = xp.sum(as_float(links > 0, links), axis=-1, keepdims=True) + _CHANCE_LINK
    unshown = directions * as_float(evidence < by_chance, links)[..., None, :]
    lengths = xp.sqrt(xp.sum((loadings[..., None, :, :] @ unshown) ** 2, axis=-1))  # At (j, k): k's, in j's directions.
    return diagonal(lengths)[..., None] * lengths


def _is_connected(seen: Array) -> Array:
    """Sets of columns that nothing connects could have their signs reversed apart, which no small change reveals."""
    xp, p = namespace(seen), seen.shape[-1]
    laplacian = eye(p, seen) * xp.sum(seen, axis=-1, keepdims=True) - seen
    # Without one column, its pivots are conductances: at least 1/p if there is a path, and otherwise zero.
    return xp.all(diagonal(cholesky(laplacian[..., 1:, 1:])) ** 2 > 0.5 / p, axis=-1)


def is_identified(model: FactorModel, shared: Array, n_obs: Array, estimator: Estimator) -> Array:
    """From the number of rows that each pair shares. A model that is too large to check needs every pair."""
    xp, p, (model, n_obs) = namespace(shared), shared.shape[-1], stop_gradient((model, n_obs))
    seen = shared > 0
    every_pair = xp.all(seen, axis=(-2, -1))
    if not estimator.m:  # Independence fixes every correlation.
        return every_pair | True
    if p * estimator.m > MAX_LOADINGS:
        return every_pair
    spent = np.eye(p, dtype=bool)  # A uniqueness or a residual covariance uses up its own entry.
    for i, j in estimator.pairs:
        spent[i, j] = spent[j, i] = True

    def check() -> Array:
        variances = _implied_variances(model, shared * constant(1.0 - spent, shared), estimator)
        # As many as an observed pair needs. With 12 items in 300 rows, well-linked designs were worth 23 rows or more,
        # and those that sampling error alone identified were mostly worth under 3.
        fixed = (variances * rows_needed(n_obs)[..., None, None] < 1) & constant(~spent, shared)
        if estimator.rotates:  # A pattern keeps its factors from turning.
            fixed = fixed & (_unlinked_parts(model, shared) < _OPEN_CORRELATION)
        return xp.all(seen | fixed, axis=(-2, -1)) & _is_connected(as_float(seen, shared))

    return when(~every_pair, check, full(every_pair.shape, True, shared))
