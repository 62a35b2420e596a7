"""The matrices of a measurement model, and how its parameters move them.

With loadings Λ, loadings B of factors on factors, R = (I − B)⁻¹, and residual covariances Ψ of the factors and Θ of
the variables: Φ = R Ψ R' and Σ = Λ Φ Λ' + Θ. With means, Σ holds the second moments of the variables and of the
constant 1, whose likelihood is that of the mean and the covariance together. The groups are an axis.
"""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, eye, full, namespace, outer, scatter_sum, take
from .layout import Layout

MAX_PARAMETERS = 10_000  # In one matrix. A fit holds up to eight such, and stays within 8 GB.


def entries(matrix: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    """``matrix[..., rows, columns]``."""
    flat = namespace(matrix).reshape(matrix, (*matrix.shape[:-2], -1))
    return take(flat, rows * matrix.shape[-1] + columns, -1)


def with_zero(x: Array) -> Array:
    return namespace(x).concat([x, full((*x.shape[:-1], 1), 0.0, x)], axis=-1)


def values_of(layout: Layout, parameters: Array) -> Array:
    """(..., groups, rows + 2), from the free parameters (..., free)."""
    return take(with_zero(parameters), layout.numbers, -1) + constant(layout.fixed, parameters)


class Matrices(NamedTuple):
    loadings: Array  # Λ.
    reach: Array | None  # R, or None for the identity.
    factor_residuals: Array  # Ψ.
    residuals: Array | None  # Θ.

    @classmethod
    def of(cls, layout: Layout, values: Array, *, with_residuals: bool = True) -> "Matrices":
        positions, reach = layout.positions, None
        if layout.depth:
            paths, identity = take(values, positions.higher_order, -1), eye(layout.n_factors, values)
            reach = identity + paths
            for _ in range(layout.depth - 1):
                reach = identity + paths @ reach
        residuals = take(values, positions.residuals, -1) if with_residuals else None
        loadings = take(values, positions.loadings, -1)
        return cls(loadings, reach, take(values, positions.factor_covariances, -1), residuals)

    @property
    def effects(self) -> Array:
        """Λ R: what each factor adds to each variable, by every path. The constant's column holds the means."""
        return self.loadings if self.reach is None else self.loadings @ self.reach

    def factor_covariance(self, m: int) -> Array:
        """Of the first ``m`` factors."""
        own = self.factor_residuals[..., :m, :m]
        return own if self.reach is None else self.reach[..., :m, :m] @ own @ self.reach[..., :m, :m].mT

    def about(self, origin: Array) -> "Matrices":
        """Of a model with means, for the variables less ``origin``."""
        constant_factor = eye(self.loadings.shape[-1], origin)[-1, :]
        return self._replace(loadings=self.loadings - outer(with_zero(origin), constant_factor))

    def tangents(self) -> "Tangents":
        xp, effects = namespace(self.loadings), self.effects
        weighted = effects @ self.factor_residuals
        structure = weighted if self.reach is None else weighted @ self.reach.mT
        size = effects.shape[-2]
        identity = xp.broadcast_to(eye(size, effects), (*effects.shape[:-1], size))
        columns = xp.concat([identity, structure, effects], axis=-1)
        return Tangents(weighted @ effects.mT + self.residuals, columns, self)


class Tangents(NamedTuple):
    """Σ, and the columns [I, Λ Φ, Λ R]. Every parameter moves Σ by c (a b' + b a') for two of them.

    A loading has a unit vector or a column of Λ R, and one of Λ Φ. A covariance has two of the former.
    """

    covariance: Array
    columns: Array
    matrices: Matrices | None = None  # None if Σ is linear in the parameters.

    def second_order(self) -> Array | float:
        """V, such that the second derivative of tr(M Σ) is twice ``traces`` of M and V. It is zero between two a's."""
        if self.matrices is None:
            return 0.0
        r, identity = self.matrices.loadings.shape[-1], eye(self.columns.shape[-1], self.columns)
        structure, effects = identity[:, -2 * r : -r], identity[:, -r:]
        reached = effects if self.matrices.reach is None else effects @ self.matrices.reach.mT
        half = structure @ (self.matrices.factor_covariance(r) @ structure.mT / 2 + reached.mT)
        return half + half.mT


def by_parameter(layout: Layout, terms: Array) -> Array:
    """Sum terms of the moving rows (..., groups, moving) for each free parameter."""
    if layout.is_direct:
        return terms[..., 0, :]
    flat = namespace(terms).reshape(terms, (*terms.shape[:-2], -1))
    return scatter_sum(constant(layout.moving_numbers.ravel(), flat), flat, layout.table.n_free + 1)[..., :-1]


def pair_sums(places: np.ndarray, terms: Array, size: int) -> Array:
    """Sum terms (..., groups, k, k) into a matrix of order ``size``, at the ``places`` (groups, k) of their rows."""
    xp, batch = namespace(terms), terms.shape[:-3]
    cells = constant((places[:, :, None] * size + places[:, None, :]).ravel(), terms)
    return xp.reshape(scatter_sum(cells, xp.reshape(terms, (*batch, len(cells))), size * size), (*batch, size, size))


def check_whole_matrix(count: int) -> None:
    """Of the free parameters of all groups."""
    if count > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {count:,} free parameters, and the limit is {MAX_PARAMETERS:,}. Only maximum likelihood in "
            "several groups goes beyond, and then without clusters, derivatives or lavaan's corrections."
        )


def by_pair_of_parameters(layout: Layout, terms: Array) -> Array:
    """Sum terms (..., groups, moving, moving) for each pair of free parameters."""
    if layout.is_direct:
        return terms[..., 0, :, :]
    check_whole_matrix(layout.table.n_free)
    return pair_sums(layout.moving_numbers, terms, layout.table.n_free + 1)[..., :-1, :-1]
