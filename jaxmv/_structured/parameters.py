"""The free parameters of a confirmatory model, and the derivatives of the likelihood in them.

Every parameter moves Σ by c (a b' + b a'), where a and b are columns of [I, L Φ, L]: a unit vector and a column of
L Φ for a loading, two columns of L for a factor correlation, and two unit vectors for a residual (co)variance.
So the gradient and both Hessians are lookups in matrices of order p + 2m.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, diagonal, eye, namespace, outer, take, total
from .._arrays.linalg import inverse_factor
from .._model.algebra import low_rank
from .._model.estimator import Pattern
from .._model.model import FactorModel, bare_model


class Directions(NamedTuple):
    """Host arrays: the columns a and b, and the coefficient c, of some parameters."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray


def directions_of(p: int, m: int, loadings: np.ndarray, correlations: np.ndarray, residuals: np.ndarray) -> Directions:
    """From three (count, 2) arrays of indices."""
    a, b = np.concatenate([loadings + np.array([0, p]), correlations + p + m, residuals]).astype(int).T
    return Directions(a, b, np.where(a == b, 0.5, 1.0))


@cache
def directions(pattern: Pattern) -> Directions:
    p, m = pattern.shape
    residuals = np.array([(i, i) for i in range(p)] + list(pattern.pairs))
    return directions_of(p, m, np.argwhere(pattern.loadings), np.argwhere(np.tri(m, k=-1) * pattern.oblique), residuals)


@cache
def _positions(pattern: Pattern) -> tuple[np.ndarray, np.ndarray]:
    """Where each loading and each factor correlation is in the parameters followed by zero and one."""
    (p, m), (a, b, _) = pattern.shape, directions(pattern)
    table = np.full((p + 2 * m, p + 2 * m), len(a))
    table[a, b] = table[b, a] = np.arange(len(a))
    return table[:p, p : p + m].ravel(), (table[p + m :, p + m :] + np.eye(m, dtype=int)).ravel()


def unpack(pattern: Pattern, theta: Array) -> FactorModel:
    xp, (p, m), first = namespace(theta), pattern.shape, pattern.first_uniqueness
    batch, zero = theta.shape[:-1], xp.zeros_like(theta[..., :1])
    padded = xp.concat([theta, zero, zero + 1], axis=-1)
    loadings, correlation = (take(padded, index, -1) for index in _positions(pattern))
    return bare_model(
        xp.reshape(loadings, (*batch, p, m)),
        theta[..., first : first + p],
        factor_correlation=xp.reshape(correlation, (*batch, m, m)),
        residual_covariances=theta[..., first + p :] if pattern.pairs else None,
        residual_pairs=pattern.pairs,
    )


def pack(pattern: Pattern, model: FactorModel) -> Array:
    xp, first = namespace(model.loadings), pattern.first_uniqueness
    batch = model.loadings.shape[:-2]
    flat = xp.concat([xp.reshape(a, (*batch, -1)) for a in (model.loadings, model.factor_correlation)], axis=-1)
    index = np.unique(np.concatenate(_positions(pattern)), return_index=True)[1][:first]
    rest = [] if model.residual_covariances is None else [model.residual_covariances]
    return xp.concat([take(flat, index, -1), model.uniquenesses, *rest], axis=-1)


def columns_of(model: FactorModel) -> Array:
    xp, p = namespace(model.loadings), model.loadings.shape[-2]
    identity = xp.broadcast_to(eye(p, model.loadings), (*model.loadings.shape[:-1], p))
    return xp.concat([identity, model.loadings @ model.factor_correlation, model.loadings], axis=-1)


def entries(matrix: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    """``matrix[..., rows, columns]``."""
    xp = namespace(matrix)
    flat = xp.reshape(matrix, (*matrix.shape[:-2], -1))
    return take(flat, rows * matrix.shape[-1] + columns, -1)


def traces(u: Array, v: Array, rows: Directions, columns: Directions) -> Array:
    """tr(U Σ_s V Σ_t) for each parameter s of ``rows`` and t of ``columns``, U and V being in the extended basis."""
    # Columns first, while the matrices are small: gathering whole rows is several times faster.
    u_a, u_b, v_a, v_b = (take(w, index, -1) for w in (u, v) for index in (columns.a, columns.b))
    result = take(u_a, rows.a, -2) * take(v_b, rows.b, -2) + take(u_b, rows.a, -2) * take(v_a, rows.b, -2)
    result = result + take(u_b, rows.b, -2) * take(v_a, rows.a, -2) + take(u_a, rows.b, -2) * take(v_b, rows.a, -2)
    return result * outer(constant(rows.c, u), constant(columns.c, u))


class Derivatives(NamedTuple):
    """The likelihood around one model: W = Σ⁻¹ and the misfit W − W R W, both in the extended basis."""

    deviance: Array
    precision: Array
    misfit: Array
    correlation: Array

    @classmethod
    def at(cls, model: FactorModel, sample: Array) -> "Derivatives":
        xp, factor = namespace(sample), inverse_factor(low_rank(model).dense())
        precision, columns = factor.mT @ factor, columns_of(model)
        deviance = total(precision * sample) - 2 * xp.sum(xp.log(diagonal(factor)), axis=-1)
        weighted = precision @ columns
        extended = columns.mT @ weighted
        return cls(deviance, extended, extended - weighted.mT @ sample @ weighted, model.factor_correlation)

    def gradient(self, which: Directions) -> Array:
        return 2 * constant(which.c, self.misfit) * entries(self.misfit, which.a, which.b)

    def information(self, rows: Directions, columns: Directions) -> Array:
        """The expected Hessian."""
        return traces(self.precision, self.precision, rows, columns)

    def hessian(self, which: Directions, share: Array | float = 1.0) -> Array:
        """With a ``share`` of the terms in the misfit: none gives the expected Hessian, and all the observed."""
        m, misfit = self.correlation.shape[-1], self.misfit * share
        identity = eye(misfit.shape[-1], misfit)
        structure, pattern = identity[:, -2 * m : -m], identity[:, -m:]
        link = structure @ pattern.mT
        second = structure @ self.correlation @ structure.mT + link + link.mT
        return traces(self.precision, self.precision - 2 * misfit, which, which) + 2 * traces(
            misfit, second, which, which
        )
