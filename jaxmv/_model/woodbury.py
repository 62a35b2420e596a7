"""Algebra with Σ = Ψ + U M U' at O(p m²), on the model's own standardised scale.

U holds the loadings and M the factor correlations. A residual covariance adds two unit columns to U, which makes
M indefinite, so nothing here takes a root of M. With G = U'Ψ⁻¹U, Σ⁻¹ = Ψ⁻¹ − Ψ⁻¹ U M (I + G M)⁻¹ U'Ψ⁻¹.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, constant, diagonal, eye, namespace, outer, plus_diagonal, total
from .._arrays.linalg import general_log_det, inverse, solve
from .._moments.operators import Operator

Pairs = tuple[tuple[int, int], ...]


class LowRank(NamedTuple):
    diagonal: Array
    columns: Array
    core: Array

    def scaled(self, factors: Array) -> "LowRank":
        """The covariance of the variables times ``factors``."""
        return LowRank(self.diagonal * factors * factors, self.columns * factors[..., None], self.core)

    def with_pairs(self, pairs: Pairs, covariances: Array | None) -> "LowRank":
        if covariances is None:
            return self
        xp, (p, m), count = namespace(self.core), self.columns.shape[-2:], len(pairs)
        # The unit vectors of each pair's first variable, and then of each second.
        units = constant((np.arange(p)[:, None] == np.array(pairs).T.ravel()).astype(float), self.core)
        columns = xp.concat([self.columns, xp.broadcast_to(units, (*self.columns.shape[:-1], 2 * count))], axis=-1)
        identity = eye(m + 2 * count, self.core)
        corner = (identity[:, m : m + count] * covariances[..., None, :]) @ identity[m + count :, :]
        return LowRank(self.diagonal, columns, identity[:, :m] @ self.core @ identity[:m, :] + corner + corner.mT)

    def dense(self) -> Array:
        return plus_diagonal(self.columns @ self.core @ self.columns.mT, self.diagonal)

    def variances(self) -> Array:
        return namespace(self.core).sum(self.columns @ self.core * self.columns, axis=-1) + self.diagonal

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

    def trace_of_solve(self, sample: Operator) -> Array:
        """tr(Σ⁻¹ S)."""
        xp, (weighted, small) = namespace(self.core), self._parts()
        explained = total(self.core * solve(small, sample.times(weighted.mT) @ weighted))
        return xp.sum(sample.diagonal / self.diagonal, axis=-1) - explained

    def _posterior(self, unbiased: int = 0) -> Callable[[Array, Array | None], tuple[Array, Array, Array]]:
        """From rows to a = U'Σ⁻¹z, the expected factors M a, and I + G M, each over the row's own variables.

        The first ``unbiased`` factors get a flat prior.
        """
        xp, r, (weighted, whole) = namespace(self.core), self.core.shape[-1], self._parts()
        prior = constant(np.diag(np.where(np.arange(r) < unbiased, 1e-9, 1.0)), self.core)

        @cache
        def terms() -> Array:
            return xp.reshape(outer(weighted, self.columns), (*weighted.shape[:-1], r * r))

        def of(z: Array, seen: Array | None) -> tuple[Array, Array, Array]:
            if seen is None:
                a, small = solve(whole, (z @ weighted).mT).mT, whole[..., None, :, :]
            else:
                grams = seen @ terms()
                small = prior + xp.reshape(grams, (*grams.shape[:-1], r, r)) @ self.core[..., None, :, :]
                a = solve(small, (z @ weighted)[..., None])[..., 0]
            return a, a @ self.core, small

        return of

    def log_density(self) -> Callable[[Array, Array | None], Array]:
        """Of centred rows that hold zero where they are not seen. The sum of squares has no cancellation."""
        xp, posterior = namespace(self.core), self._posterior()
        logs, inverse_sd = xp.log(2 * math.pi * self.diagonal)[..., None], 1 / xp.sqrt(self.diagonal)[..., None, :]

        def of(z: Array, seen: Array | None) -> Array:
            a, factors, small = posterior(z, seen)
            residual = factors @ self.columns.mT
            residual -= z  # In place, since a fresh array of this size costs more than the arithmetic.
            residual *= inverse_sd if seen is None else inverse_sd * seen
            constants = xp.sum(logs, axis=-2) if seen is None else (seen @ logs)[..., 0]
            return -(constants + general_log_det(small) + xp.vecdot(residual, residual) + xp.vecdot(a, factors)) / 2

        return of

    def completion(self, unbiased: int) -> Callable[[Array, Array], tuple[Array, Array | None]]:
        """From rows to the same with each empty cell predicted, and the error variances of the unbiased factors."""
        xp, posterior = namespace(self.core), self._posterior(unbiased)

        def of(z: Array, seen: Array) -> tuple[Array, Array | None]:
            _, factors, small = posterior(z, seen)
            filled = z + (1 - seen) * (factors @ self.columns.mT)
            if not unbiased:
                return filled, None
            return filled, xp.abs(diagonal(self.core[..., None, :, :] @ inverse(small))[..., :unbiased])

        return of


def positive_part(structure: LowRank, least: float) -> tuple[LowRank, Array]:
    """With each uniqueness at least ``least`` of its variance, and whether all were already."""
    xp = namespace(structure.core)
    variances = structure.variances()
    positive = structure.diagonal > least * variances
    raised = xp.where(positive, structure.diagonal, least * variances)
    return structure._replace(diagonal=raised), xp.all(positive, axis=-1)


def seen_cells(z: Array) -> tuple[Array, Array]:
    """``z`` with zero in its empty cells, and ones where it has none."""
    xp = namespace(z)
    empty = xp.isnan(z)
    return xp.where(empty, 0.0, z), as_float(~empty, z)
