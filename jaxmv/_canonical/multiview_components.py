"""The leading solutions of A a = λ B a, for the covariances A between views and the metrics B within them.

Each view has coordinates of its own, and a whitener W of its metric. With the views' coordinates stacked, the
solutions are W times the leading eigenvectors of T = W'AW, whose diagonal blocks are zero.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, at_least, constant, diagonal, epsilon, eye, namespace, outer, total
from .._arrays.control import cut, when
from .._arrays.derivatives import Step, change, implicit, stop_gradient
from .._arrays.linalg import eigenvalues, eigh, inverse, inverse_factor
from .._solvers.matrix_functions import as_eigenvectors, as_whitener, polar
from .._solvers.whitening import leading_eigenvectors
from .bases import Basis, between_variates, may_fill_the_rows, may_nearly_tie, with_null_parts
from .scaling import block_diagonal, places

_NEAR = 0.9  # Of the greatest possible eigenvalue. Below it, the transform would widen no gap more than fivefold.


def _by_view(stacked: Array, matrices: Sequence[Array]) -> Sequence[Array]:
    """Pieces as long as each of the views' ``matrices`` is wide."""
    return cut(stacked, places([matrix.shape[-1] for matrix in matrices]), -2)


def _times(matrices: Sequence[Array], stacked: Array) -> list[Array]:
    """Each view's matrix times its own rows of ``stacked``."""
    return [matrix @ part for matrix, part in zip(matrices, _by_view(stacked, matrices), strict=True)]


def _stack(parts: Sequence[Array]) -> Array:
    return namespace(parts[0]).concat(parts, axis=-2)


def _between_views(matrix: Array, whiteners: Sequence[Array]) -> Array:
    """With its diagonal blocks set to zero."""
    view = constant(np.repeat(np.arange(len(whiteners)), [w.shape[-1] for w in whiteners]), matrix)
    return namespace(matrix).where(view[:, None] != view, matrix, 0.0)


def of_covariance(covariance: Array, whiteners: Sequence[Array], k: int) -> list[Array]:
    """Each view's coordinates, from the covariance of all their variates."""
    transposed = [w.mT for w in whiteners]
    half = _stack(_times(transposed, covariance))
    whitened = _between_views(_stack(_times(transposed, half.mT)), whiteners)
    return _times(whiteners, as_eigenvectors(leading_eigenvectors(whitened, k), whitened))


def _upper_bound(shrinkage: Array) -> Array:
    """The eigenvalue σ of views that agree perfectly, with weights too short to be penalised. None is greater."""
    shrinkage = stop_gradient(shrinkage)
    gains = at_least(1 - shrinkage, epsilon(shrinkage)) ** -0.5
    return eigenvalues(outer(gains, gains) * (1 - eye(gains.shape[-1], gains)))[..., -1]


def _shrinkages(bases: Sequence[Basis]) -> Array:
    return namespace(bases[0].shrinkage).concat([basis.shrinkage[..., 0] for basis in bases], axis=-1)


def _spectral_transform(whitened: Array, whitener: Array, bases: Sequence[Basis]) -> Array:
    """(σI − T)^(−1/2), which has the eigenvectors of T, and wider gaps between the leading eigenvalues.

    Views that fill the space of the rows have eigenvalues that crowd under σ, by gaps that rounding hides. But σI − T
    needs no subtraction. With variates Uᵢ, their sum S, and shares tᵢ = 1 / (1 + σ(1 − cᵢ)), which add up to one,
    it is the sum of the squares of (Uᵢ − tᵢS) / √tᵢ, plus σ times the penalties.
    """
    xp, identity = namespace(whitened), eye(whitened.shape[-1], whitened)
    bound = _upper_bound(_shrinkages(bases))[..., None, None]
    # Along its own axes, in falling order, the small entries keep their digits in Cholesky's method.
    axes = eigh(stop_gradient(whitened))[1]
    coordinates = _by_view(whitener @ axes, [basis.scores for basis in bases])
    variates = [basis.scores @ a for basis, a in zip(bases, coordinates, strict=True)]
    shares = [1 / (1 + bound * (1 - basis.shrinkage)) for basis in bases]
    summed: Array = sum(variates)
    beyond_rank = as_float(xp.all(stop_gradient(whitener) == 0, axis=-2), axes)[..., None] * axes
    # As a shrinkage moves, σ is held, and the shares no longer add up to one.
    shortfall = bound * (beyond_rank.mT @ beyond_rank) - change(sum(shares)) * (summed.mT @ summed)
    for basis, a, own, share in zip(bases, coordinates, variates, shares, strict=True):
        residuals = own - share * summed
        shortfall = shortfall + residuals.mT @ residuals / share + bound * (a.mT @ basis.penalty @ a)
    factor = inverse_factor(shortfall + epsilon(axes) ** 1.5 * identity).mT
    return axes @ factor @ polar(factor).mT @ axes.mT


class _Solution(NamedTuple):
    coordinates: Array  # Stacked.
    correction: Array  # What each eigenvector gains in null coordinates, so that the span holds the solution.


class _Problem(NamedTuple):
    bases: Sequence[Basis]
    vectors: Array  # The leading eigenvectors of T.
    nearly_tied: Array | None  # Whether they were found after the transform; None where the shapes rule that out.


def _with_null_parts(bases: Sequence[Basis], coordinates: Array, eps: float) -> tuple[Array, Array]:
    """The coordinates with their null parts solved, and those parts alone."""
    whole, null = with_null_parts(bases, _by_view(coordinates, [basis.scores for basis in bases]), 1, eps)
    return _stack(whole), _stack(null)


def _correction_step(eps: float, *_: Any) -> Step:
    """Solve within the corrected span, and correct that again.

    Wide rows that depend on each other gain directions when they move, and the weights follow into those. Until
    the rows move, a correction has no effect.
    """

    def step(solution: _Solution, problem: _Problem) -> _Solution:
        bases, start = problem.bases, stop_gradient(problem.vectors)
        whitener = stop_gradient(block_diagonal([basis.whitener.matrix for basis in bases]))
        span = whitener + solution.correction @ start.mT
        metric = span.mT @ _stack(_times([basis.metric for basis in bases], span))
        within_span = as_whitener(as_float(stop_gradient(metric) > 0.5, metric), metric)
        whitener = span @ within_span
        whitened = between_variates(_times([basis.scores for basis in bases], whitener))
        if problem.nearly_tied is not None:
            whitened = when(problem.nearly_tied, partial(_spectral_transform, whitened, whitener, bases), whitened)
        vectors = within_span @ as_eigenvectors(start, whitened)
        coordinates, null_parts = _with_null_parts(bases, span @ vectors, eps)
        present = diagonal(stop_gradient(start.mT @ vectors)) > 0.5  # A component beyond the ranks has no vector.
        absent = eye(start.shape[-1], start) * as_float(~present, start)[..., None]
        return _Solution(coordinates, null_parts @ inverse(start.mT @ vectors + absent))

    return step


def of_bases(bases: Sequence[Basis], k: int, eps: float) -> Sequence[Array]:
    """Each view's coordinates in its basis."""
    frozen = stop_gradient(bases)
    xp, whiteners = namespace(bases[0].scores), [basis.whitener.matrix for basis in frozen]
    white = xp.concat([basis.scores @ basis.whitener.matrix for basis in frozen], axis=-1)
    whitened = _between_views(white.mT @ white, whiteners)
    vectors, nearly_tied = leading_eigenvectors(whitened, k), None
    if may_fill_the_rows(white.shape[-1], len(bases), white.shape[-2]):
        shrinkage, first = _shrinkages(frozen), vectors[..., :1]
        nearly_tied = may_nearly_tie(shrinkage) & (total(first * (whitened @ first)) > _NEAR * _upper_bound(shrinkage))

        def told_apart() -> Array:
            return leading_eigenvectors(_spectral_transform(whitened, block_diagonal(whiteners), frozen), k)

        vectors = when(nearly_tied, told_apart, vectors)
    solution = _Solution(*_with_null_parts(frozen, _stack(_times(whiteners, vectors)), eps))
    moving = [basis._replace(whitener=own.whitener) for basis, own in zip(bases, frozen, strict=True)]
    solution = implicit(solution, _Problem(moving, vectors, nearly_tied), partial(_correction_step, eps))
    return _by_view(solution.coordinates, whiteners)
