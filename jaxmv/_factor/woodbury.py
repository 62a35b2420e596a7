"""Algebra with Σ = Ψ + U M U' at O(p m²), on the model's own standardised scale.

U holds the loadings and M the factor correlations. A residual covariance adds two unit columns to U, which makes
M indefinite, so nothing here takes a root of M. With G = U'Ψ⁻¹U, Σ⁻¹ = Ψ⁻¹ − Ψ⁻¹ U M (I + G M)⁻¹ U'Ψ⁻¹.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, as_float, constant, diagonal, eye, namespace, outer, total
from .._backend.linalg import general_log_det, inverse, solve
from .._moments.operators import Operator

Pairs = tuple[tuple[int, int], ...]


def pair_columns(pairs: Pairs, p: int, like: Array) -> tuple[Array, Array]:
    """The unit vectors of the first and of the second variable of each pair, as columns."""
    first, second = (constant((np.arange(p)[:, None] == side).astype(float), like) for side in np.array(pairs).T)
    return first, second


class LowRank(NamedTuple):
    diagonal: Array
    columns: Array
    core: Array

    def with_pairs(self, pairs: Pairs, covariances: Array | None) -> "LowRank":
        if covariances is None:
            return self
        xp, (p, m), count = namespace(self.core), self.columns.shape[-2:], len(pairs)
        units = xp.concat(pair_columns(pairs, p, self.core), axis=-1)
        columns = xp.concat([self.columns, xp.broadcast_to(units, (*self.columns.shape[:-1], 2 * count))], axis=-1)
        identity = eye(m + 2 * count, self.core)
        corner = (identity[:, m : m + count] * covariances[..., None, :]) @ identity[m + count :, :]
        return LowRank(self.diagonal, columns, identity[:, :m] @ self.core @ identity[:m, :] + corner + corner.mT)

    def dense(self) -> Array:
        return (
            self.columns @ self.core @ self.columns.mT
            + eye(self.columns.shape[-2], self.core) * self.diagonal[..., None]
        )

    def times(self, b: Array) -> Array:
        return self.diagonal[..., None] * b + self.columns @ (self.core @ (self.columns.mT @ b))

    def _parts(self) -> tuple[Array, Array]:
        """Ψ⁻¹U and I + G M."""
        weighted = self.columns / self.diagonal[..., None]
        return weighted, eye(self.core.shape[-1], self.core) + weighted.mT @ self.columns @ self.core

    def solve(self, b: Array) -> Array:
        weighted, small = self._parts()
        return b / self.diagonal[..., None] - weighted @ (self.core @ solve(small, weighted.mT @ b))

    def solve_columns(self) -> Array:
        """Σ⁻¹U, without the cancellation that ``solve`` would meet at small uniquenesses."""
        weighted, small = self._parts()
        return solve(small, weighted.mT).mT

    def log_det(self) -> Array:
        xp = namespace(self.core)
        return xp.sum(xp.log(self.diagonal), axis=-1) + general_log_det(self._parts()[1])

    def deviance(self, sample: Operator) -> Array:
        """log det Σ + tr(Σ⁻¹ S)."""
        xp, (weighted, small) = namespace(self.core), self._parts()
        explained = total(self.core * solve(small, sample.times(weighted.mT) @ weighted))
        return self.log_det() + xp.sum(sample.diagonal / self.diagonal, axis=-1) - explained

    def _row_grams(self, seen: Array) -> Array:
        """G of each row's own observed variables, (..., n, r, r)."""
        xp, r = namespace(seen), self.core.shape[-1]
        terms = outer(self.columns / self.diagonal[..., None], self.columns)
        grams = seen @ xp.reshape(terms, (*terms.shape[:-2], r * r))
        return xp.reshape(grams, (*grams.shape[:-1], r, r))

    def _posterior(self, z: Array, seen: Array | None, unshrunk: Array | None = None) -> tuple[Array, Array, Array]:
        """For each row: a = U'Σ⁻¹z, the expected factors M a, and I + G M."""
        weighted, small = self._parts()
        if seen is None:
            a = solve(small, (z @ weighted).mT).mT
            return a, a @ self.core, small[..., None, :, :]
        prior = eye(self.core.shape[-1], z) * (1.0 if unshrunk is None else unshrunk)
        small = prior + self._row_grams(seen) @ self.core[..., None, :, :]
        a = solve(small, (z @ weighted)[..., None])[..., 0]
        return a, a @ self.core, small

    def log_prob(self, z: Array, seen: Array | None) -> Array:
        """Of centred rows that hold zero where they are not ``seen``. The sum of squares has no cancellation."""
        xp, (a, factors, small) = namespace(z), self._posterior(z, seen)
        residual = factors @ self.columns.mT
        residual -= z
        logs = xp.log(2 * math.pi * self.diagonal)[..., None]
        if seen is None:
            constants = xp.sum(logs, axis=-2)
        else:
            residual, constants = residual * seen, (seen @ logs)[..., 0]
        squares = xp.vecdot(residual, residual * (1 / self.diagonal)[..., None, :]) + xp.sum(a * factors, axis=-1)
        return -(constants + general_log_det(small) + squares) / 2

    def _flat_prior(self, unbiased: int, like: Array) -> Array | None:
        return constant(np.where(np.arange(self.core.shape[-1]) < unbiased, 1e-9, 1.0), like) if unbiased else None

    def filled(self, z: Array, seen: Array, unbiased: int = 0) -> Array:
        """Rows with each empty cell predicted from the rest; the first ``unbiased`` factors get a flat prior."""
        return z + (1 - seen) * (self._posterior(z, seen, self._flat_prior(unbiased, z))[1] @ self.columns.mT)

    def unbiased_errors(self, seen: Array, unbiased: int) -> Array:
        """The error variances of those factors' estimates, for each row."""
        small = self._posterior(seen, seen, self._flat_prior(unbiased, seen))[2]
        return namespace(seen).abs(diagonal(self.core[..., None, :, :] @ inverse(small))[..., :unbiased])


def positive_part(structure: LowRank, least: float) -> tuple[LowRank, Array]:
    """With each uniqueness at least ``least`` of its variance, and whether all were already."""
    xp = namespace(structure.core)
    variances = xp.sum(structure.columns @ structure.core * structure.columns, axis=-1) + structure.diagonal
    sound = structure.diagonal > least * variances
    return structure._replace(diagonal=xp.where(sound, structure.diagonal, least * variances)), xp.all(sound, axis=-1)


def seen_cells(z: Array) -> tuple[Array, Array]:
    """``z`` with zero in its empty cells, and ones where it has none."""
    xp = namespace(z)
    empty = xp.isnan(z)
    return xp.where(empty, 0.0, z), as_float(~empty, z)
