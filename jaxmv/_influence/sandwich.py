"""The likelihood around a fit of a parameter table, over all its groups: the information A and the scores' variance B.

The estimates move by A⁻¹ times the sum of the rows' scores, so their covariance is A⁻¹ B A⁻¹ (White, 1982).
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, as_float, constant, diagonal, epsilon, full, namespace, outer, plus_diagonal, total
from .._arrays.control import when
from .._arrays.linalg import cholesky, inverse_factor, transposed_product
from .._arrays.records import record, static
from .._model.estimator import Parameters
from .._model.parameter_table import ParameterTable
from .._solvers.directions import restricted
from .._structured.layout import Directions, Layout, layout_of
from .._structured.likelihood import Derivatives
from .._structured.matrices import Matrices, Tangents, by_pair_of_parameters, by_parameter, values_of
from .rows import SampledRows
from .scores import RowLikelihood, variance_of

_ABOVE_ROUNDING = 8  # Rounding units in a ridge. A direction without information then moves a trace by less than 0.1.


@record
class Local:
    """One fit, in the data's units."""

    parameters: Parameters
    n_obs: Array  # (groups,).
    table: ParameterTable = static()
    rotates: bool = static(default=False)  # Whether the table is ``unrotated_table``, which leaves the factors free.

    @property
    def layout(self) -> Layout:
        return layout_of(self.table)

    def tangents(self) -> tuple[Tangents, Array | None]:
        """Of the variables less their fitted means; and those, if the table has them."""
        matrices = Matrices.of(self.layout, values_of(self.layout, self.parameters.values))
        if not self.table.has_means:
            return matrices.tangents(), None
        means = matrices.effects[..., :-1, -1]
        return matrices.about(means).tangents(), means

    def of_rows(self, groups: Sequence[SampledRows], *, own_means: bool = False) -> "Likelihoods":
        """The rows are centred on the fitted means, if there are any and their ``own_means`` are not asked for."""
        tangents, means = self.tangents()
        return Likelihoods(
            [
                RowLikelihood(
                    jax.tree.map(lambda a, g=g: a[g, ...], tangents),
                    rows.mean() if means is None or own_means else means[g, :],
                    rows,
                )
                for g, rows in enumerate(groups)
            ]
        )

    def _pooled(self, hessians: Array) -> Array:
        return by_pair_of_parameters(self.layout, hessians * (self.n_obs[:, None, None] / 2))

    def expected(self) -> Array:
        """A, for complete rows."""
        tangents, which = self.tangents()[0], self.layout.directions
        return self._pooled(Derivatives.at(tangents, tangents.covariance).information(which, which))

    def observed(self, likelihoods: "Likelihoods") -> Array:
        """A, as the Hessian."""
        return self._pooled(likelihoods.hessian(self.layout.directions))

    def variance(self, likelihoods: "Likelihoods", *, centred: bool = False) -> Array:
        """B. A cluster may have rows in several groups."""
        xp, layout = namespace(self.n_obs), self.layout
        scores = [(group.scores(layout.directions, centred=centred), group.rows) for group in likelihoods.groups]
        if layout.table.n_groups == 1 or scores[0][1].clusters is None:
            variances = xp.stack([variance_of(*each) for each in scores])
            return by_pair_of_parameters(layout, variances * self.n_obs[:, None, None] ** 2)
        totals = xp.stack([sum(each) for each, _ in scores], axis=1) * self.n_obs[:, None]
        totals = by_parameter(layout, totals)
        return totals.mT @ totals

    def _turns(self) -> Array:
        """(m(m − 1)/2, free): the changes that rotate the factors, and so leave the likelihood alone."""
        xp, (p, m), values = namespace(self.n_obs), self.table.shape, self.parameters.values
        turns = np.zeros((m * (m - 1) // 2, m, m))
        for turn, (first, second) in zip(turns, combinations(range(m), 2), strict=True):
            turn[first, second], turn[second, first] = 1, -1
        moved = xp.reshape(constant(turns, values) @ xp.reshape(values[: p * m], (m, p)), (len(turns), p * m))
        return xp.concat([moved, xp.zeros_like(moved[:, :1]) * values[p * m :]], axis=-1)

    def regular(self, information: Array, *, on_floors: bool = True) -> "Information":
        """Without the parameters that are on their floors, and with the factors kept from turning."""
        xp, (matrix, unit) = namespace(information), equilibrated(information)
        if self.rotates and self.table.m > 1:
            turns = self._turns() / unit
            turns = turns / xp.sqrt(xp.sum(turns * turns, axis=-1, keepdims=True) + epsilon(unit) ** 2)
            matrix = matrix + turns.mT @ turns
        if not on_floors:
            return Information(matrix, unit)
        free = ~self.parameters.held
        return Information(restricted(matrix, free), unit * as_float(free, unit))


class Likelihoods(NamedTuple):
    """Of the groups, as one ``Curvature``."""

    groups: list[RowLikelihood]

    def _stacked(self, parts: list[Array]) -> Array:
        return namespace(parts[0]).stack(parts) if len(parts) > 1 else parts[0][None, ...]

    def gradient(self, which: Directions) -> Array:
        return self._stacked([group.gradient(which) for group in self.groups])

    def hessian(self, which: Directions) -> Array:
        return self._stacked([group.hessian(which) for group in self.groups])

    def information(self, rows: Directions, columns: Directions, *, groups: slice = slice(None)) -> Array:
        return self._stacked([group.information(rows, columns) for group in self.groups[groups]])

    def own_information(self, which: Directions) -> Array:
        return self._stacked([group.own_information(which) for group in self.groups])


def equilibrated(matrix: Array) -> tuple[Array, Array]:
    """With a unit diagonal, and the factors that gave it."""
    xp = namespace(matrix)
    own = xp.abs(xp.linalg.diagonal(matrix))
    unit = 1 / xp.sqrt(xp.where(own > 0, own, 1.0))
    return matrix * outer(unit, unit), unit


def ridge_for(like: Array) -> float:
    """Above the rounding of an information matrix with a unit diagonal, and below what identifies a parameter."""
    return 1e-11 if epsilon(like) < 1e-10 else 1e-5


class Information(NamedTuple):
    """A is ``matrix`` over the products of the ``unit``. A parameter whose unit is zero does not move."""

    matrix: Array
    unit: Array

    @classmethod
    def of(cls, information: Array) -> "Information":
        return cls(*equilibrated(information))

    def whitener(self, rounding: float = 0.0, ridge: float = 1.0) -> Array:
        """Rows whose squares sum to the inverse of ``matrix``. They magnify no error of the size ``rounding``."""
        added = max(ridge * ridge_for(self.unit), _ABOVE_ROUNDING * rounding)
        return inverse_factor(plus_diagonal(self.matrix, full(tuple(self.unit.shape[-1:]), added, self.unit)))

    def root_of_inverse(self, ridge: float = 1.0) -> Array:
        """Rows whose squares sum to A⁻¹. A direction without information gets a large, finite variance."""
        return self.whitener(ridge=ridge) * self.unit[..., None, :]

    def is_singular(self, root: Array) -> Array:
        """From its ``root_of_inverse``: whether the ridge is all that holds some parameter."""
        xp = namespace(root)
        return xp.any(xp.sum(root * root, axis=0) * ridge_for(root) > 1e-3 * self.unit**2)


def root_of_inverse(local: Local, likelihoods: Likelihoods | None) -> Array:
    """From the Hessian of the rows, if they are given and it is positive definite, and else from its expectation."""
    if likelihoods is None:
        return local.regular(local.expected()).root_of_inverse()
    root = local.regular(local.observed(likelihoods)).root_of_inverse()
    return when(~namespace(root).isfinite(total(root)), lambda: root_of_inverse(local, None), root)


def root_of_sandwich(root: Array, variance: Array) -> Array:
    """Rows whose squares sum to A⁻¹ B A⁻¹, from such a ``root`` of A⁻¹."""
    xp, (matrix, unit) = namespace(root), equilibrated(variance)
    ridge = 16 * epsilon(matrix) * xp.sum(diagonal(matrix))
    factor = cholesky(plus_diagonal(matrix, ridge * xp.ones_like(unit))) / unit[:, None]
    return transposed_product(factor, root.mT @ root)


def trace_of_ratio(information: Information, variance: Array) -> Array:
    """tr(A⁻¹ B)."""
    root = information.root_of_inverse()
    return total(root @ variance * root)
