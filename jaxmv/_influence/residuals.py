"""What each row, or each cluster, adds to the misfit of a model.

Whitened by the fitted Σ, a centred row is y, and its residual is y y' − I. A model of the means adds a 1 to y. With
empty cells the residual is its expectation: y is completed, and a few orthonormal rows F, which span what the row does
not show, add F'F. The parameters take up the part of a residual that its scores measure, and the rest is misfit.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    arange,
    as_float,
    at_most,
    constant,
    diagonal,
    epsilon,
    eye,
    namespace,
    outer,
    take,
    total,
)
from .._arrays.control import on_any_sharding
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse_factor
from .._model.parameter_table import ParameterTable
from .._structured.layout import layout_of
from .._structured.likelihood import traces
from .._structured.matrices import Tangents, by_pair_of_parameters, entries, with_zero
from .reading import Piece
from .sandwich import Information

_MOST_LEVERAGE = 0.75  # Beyond, the fit follows a unit so closely that its residual shows nothing of its spread.


class Whitening(NamedTuple):
    """Of a fit. Each array has an axis of groups before its own axes, until ``group`` takes one."""

    origin: Array  # (..., p).
    matrix: Array  # C, with C Σ C' = I. With means it has a row and a column for the constant.
    columns: Array  # Those of ``Tangents``, whitened.
    factors: Array = None  # (..., p, m): gives y's scores on the factors, as far as a variable is regressed on them.
    projection: Array | None = None  # Where the loadings are unrestricted: onto what they leave.
    slopes: Array | None = None  # Of a user's structure, in place of the columns: (..., parameters, entries of C Σ C').

    @classmethod
    def of(cls, origin: Array, tangents: Tangents) -> "Whitening":
        matrix = inverse_factor(tangents.covariance)
        return cls(origin, matrix, matrix @ tangents.columns)

    def with_unrestricted(self, loadings: Array, varies: Array | None) -> "Whitening":
        """Variables outside the mask ``varies`` correlate with nothing, and are projected out like the factors."""
        factors = orthonormal(self.matrix @ loadings[..., None, :, :])
        projection = eye(factors.shape[-2], factors) - factors @ factors.mT
        if varies is not None:
            projection = projection * as_float(varies, factors)[..., None, :, None]
        return self._replace(columns=projection @ self.columns, factors=factors, projection=projection)

    def with_factors_of(self, table: ParameterTable) -> "Whitening":
        """Each variable is regressed on its own factors only, so those of a typical variable are averaged."""
        first, (masks, shares) = table.p + table.has_means, _kinds_of_variable(table)
        scores = self.columns[..., : table.p, first : first + table.m]
        factors = orthonormal(scores)
        own = orthonormal((factors.mT @ scores)[..., None, :, :] * constant(masks, scores))
        return self._replace(factors=factors @ namespace(own).sum(own @ own.mT * constant(shares, own), axis=-3))

    def group(self, g: int) -> "Whitening":
        return Whitening(self.origin[..., g, :], *(a if a is None else a[..., g, :, :] for a in self[1:]))

    @property
    def expected(self) -> Array:
        """The mean of y y' if the model holds."""
        return eye(self.matrix.shape[-1], self.matrix) if self.projection is None else self.projection

    def information_by_group(self, n_obs: Array, table: ParameterTable) -> Array:
        """Of complete rows. ``n_obs`` is (..., groups)."""
        gram, which = self.columns.mT @ self.columns, layout_of(table).directions
        return traces(gram, gram, which, which) * (n_obs[..., None, None] / 2)

    def information(self, n_obs: Array, table: ParameterTable) -> Information:
        """A, over all groups."""
        if self.slopes is not None:
            return Information.of(n_obs[0] / 2 * self.slopes[0] @ self.slopes[0].mT)
        return Information.of(by_pair_of_parameters(layout_of(table), self.information_by_group(n_obs, table)))


@lru_cache(maxsize=64)
def _kinds_of_variable(table: ParameterTable) -> tuple[np.ndarray, np.ndarray]:
    """The sets of factors (kinds, 1, m) on which variables load, and the share (kinds, 1, 1) of each."""
    masks, counts = np.unique(table.loadings, axis=0, return_counts=True)
    return masks[:, None, :].astype(float), counts[:, None, None] / table.p


def own_shares(shares: Array, squares: Array) -> Array:
    """Of one occurrence of each row in a mean."""
    return squares / namespace(shares).where(shares > 0, shares, 1.0)


def leverage_adjustment(leverage: Array) -> Array:
    """A unit pulls the means and the loadings towards itself. This gives back to y y' the size that it so loses."""
    return 1 / (1 - at_most(leverage, _MOST_LEVERAGE))


def orthonormal(columns: Array) -> Array:
    """A basis of their span. A column of zeros stays zero."""
    if not columns.shape[-1]:
        return columns
    gram = columns.mT @ columns
    ridge = (gram + epsilon(gram)) * (4 * epsilon(gram) * eye(gram.shape[-1], gram))
    return columns @ inverse_factor(gram + ridge).mT


class _Whitened(NamedTuple):
    rows: Array  # y, (..., rows, p).
    unseen: Array | None  # F, which spans what a row does not show: (..., rows or 1, k, p).
    factors: Array  # (..., rows, m).


def _unseen_of(piece: Piece, matrix: Array) -> Array:
    xp, cells, p = namespace(matrix), piece.cells, piece.values.shape[-1]
    assert cells is not None
    values = piece.values[..., : cells.shape[-2], :]
    cells = xp.broadcast_to(cells, (*values.shape[:-1], cells.shape[-1]))
    empty = xp.take_along_axis(as_float(xp.isnan(values), matrix), cells, axis=-1)
    if matrix.ndim == cells.ndim == 2:
        spanning = xp.reshape(xp.take(matrix.mT, xp.reshape(cells, (-1,)), axis=0), (*cells.shape, p))
    else:
        spanning = as_float(cells[..., None] == arange(p, matrix), matrix) @ matrix.mT[..., None, :, :]
    spanning = spanning * empty[..., None]
    return inverse_factor(spanning @ spanning.mT + eye(cells.shape[-1], matrix) * (1 - empty[..., None])) @ spanning


def _whitened(at: Whitening, piece: Piece) -> _Whitened:
    xp, p, unseen = namespace(at.matrix), at.origin.shape[-1], None
    matrix = at.matrix[..., :p, :p]
    centred = xp.astype(piece.values, at.origin.dtype, copy=False) - at.origin[..., None, :]
    if piece.cells is None:
        rows = centred @ matrix.mT
    else:
        rows, unseen = xp.where(xp.isnan(centred), 0.0, centred) @ matrix.mT, _unseen_of(piece, matrix)
        rows = rows - (rows[..., None, :] @ unseen.mT @ unseen)[..., 0, :]
    factors = rows @ at.factors
    if at.projection is not None:
        rows, unseen = rows @ at.projection, None if unseen is None else _times(unseen, at.projection)
    if at.matrix.shape[-1] > p:
        rows = xp.concat([rows, xp.ones_like(rows[..., :1])], axis=-1)
        unseen = None if unseen is None else with_zero(unseen)
    return _Whitened(rows, unseen, factors)


def _flat(unseen: Array) -> Array:
    return namespace(unseen).reshape(unseen, (*unseen.shape[:-3], -1, unseen.shape[-1]))


def _times(unseen: Array, matrix: Array) -> Array:
    return namespace(unseen).reshape(_flat(unseen) @ matrix, (*unseen.shape[:-1], matrix.shape[-1]))


def _scores(at: Whitening, found: _Whitened, table: ParameterTable) -> Array:
    """(..., moving, rows): of each row's log-likelihood. Whole rows of such a table are quick to gather."""
    if at.slopes is not None:
        residuals = outer(found.rows, found.rows) - at.expected
        residuals = residuals if found.unseen is None else residuals + found.unseen.mT @ found.unseen
        return at.slopes @ residuals.reshape(len(residuals), -1).mT / 2
    xp, (a, b, c), gradients = namespace(at.columns), layout_of(table).directions, at.columns.mT @ found.rows.mT
    scores = take(gradients, a, -2)
    scores *= take(gradients, b, -2)
    scores -= entries(at.columns.mT @ at.columns, a, b)[..., None]
    if found.unseen is not None:
        gradients = _times(found.unseen, at.columns)
        scores += xp.sum(take(gradients, a, -1) * take(gradients, b, -1), axis=-2).mT
    scores *= constant(c[:, None], scores)
    return scores


class Sums(NamedTuple):
    """Over the units of sampling, which are rows or clusters, of what each adds to a group's mean residual."""

    squares: Array  # The squared norms of their residuals.
    of_mean: Array  # The summed variances of the mean of y.
    of_slopes: Array  # The same of its slopes on the factors.
    fourth_powers: Array | None = None  # Of the same norms, which say among how many units the squares are shared.
    residual: Array | None = None  # The mean residual itself, where empty cells keep the moments from giving it.


@kernel
def of_rows(at: Whitening, piece: Piece, *, table: ParameterTable) -> tuple[Sums, Array]:
    """Also the variance of the mean score."""

    def run(at: Whitening, piece: Piece) -> tuple[Sums, Array]:
        xp, found, residual = namespace(at.matrix), _whitened(at, piece), None
        (rows, unseen, factors), expected = found, at.expected
        lengths = xp.vecdot(rows, rows)
        squares = lengths * (lengths - 2) + total(expected * expected)[..., None]
        if unseen is not None:
            between, across = unseen @ unseen.mT, (unseen @ rows[..., None])[..., 0]
            squares = squares + total(between * between) + 2 * xp.sum(across * across - diagonal(between), axis=-1)
            share = xp.sum(piece.shares, axis=-1, keepdims=True)
            weighted = unseen * (share if unseen.shape[-3] == 1 else piece.shares)[..., None, None]
            residual = (rows * piece.shares[..., None]).mT @ rows - share[..., None] * expected
            residual = residual + _flat(weighted).mT @ _flat(unseen)
        leverages = xp.vecdot(factors, factors)
        restored = leverage_adjustment(own_shares(piece.shares, piece.squares) * (1 + leverages))
        lengths = piece.squares * restored * (lengths - float(table.has_means))
        sizes = xp.sqrt(piece.squares) * restored
        squares = sizes * sizes * squares
        sums = (xp.sum(a, axis=-1) for a in (squares, lengths, lengths * leverages, squares * squares))
        scores = _scores(at, found, table)
        scores *= sizes[..., None, :]
        return Sums(*sums)._replace(residual=residual), scores @ scores.mT

    return on_any_sharding(run, at, piece)


class Totals(NamedTuple):
    """What each cluster adds to a group's means: (..., clusters, entries)."""

    residuals: Array
    scores: Array
    slopes: Array  # Of y on the constant, and then on each factor.


@kernel
def of_clusters(at: Whitening, piece: Piece, is_real: Array, membership: Array, *, table: ParameterTable) -> Totals:
    """The piece holds ``Runs``, and ``membership`` (clusters, runs) has a one for the cluster of each."""

    def run(at: Whitening, piece: Piece, is_real: Array, membership: Array) -> Totals:
        xp, found, count = namespace(at.matrix), _whitened(at, piece), membership.shape[-1]
        shares = (piece.shares * is_real)[..., None]

        def products(left: Array, right: Array) -> Array:
            left, right = (xp.reshape(a, (*a.shape[:-2], count, -1, a.shape[-1])) for a in (left, right))
            sums = left.mT @ right
            return membership @ xp.reshape(sums, (*sums.shape[:-2], -1))

        expected = xp.reshape(at.expected, (*at.expected.shape[:-2], 1, -1))
        residuals = products(found.rows * shares, found.rows) - products(shares, xp.ones_like(shares)) * expected
        if found.unseen is not None:
            unseen = xp.broadcast_to(found.unseen, (*found.rows.shape[:-1], *found.unseen.shape[-2:]))
            residuals = residuals + products(_flat(unseen * shares[..., None]), _flat(unseen))
        regressors = xp.concat([shares + 0 * found.rows[..., :1], shares * found.factors], axis=-1)
        slopes = products(regressors, found.rows[..., : table.p])
        return Totals(residuals, products(shares, _scores(at, found, table).mT), slopes)

    return on_any_sharding(run, at, piece, is_real, membership)
