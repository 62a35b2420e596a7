"""Coordinates for the weights of a block of standardised rows Z, in which its metric is nearly white.

A first whitening comes from a Gram matrix, whose small eigenvalues are rounding. Repeating it on the scores
recovers them. Wide rows use the Gram matrix of the rows, and weights Z'α; or the singular values of Z, where a
small shrinkage needs the digits that the Gram matrix has lost.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, at_least, diagonal, epsilon, eye, namespace, outer
from .._arrays.control import when
from .._arrays.derivatives import Step, change, implicit, is_constant, stop_gradient
from .._arrays.linalg import eigh, inverse, inverse_factor, svd
from .._solvers.matrix_functions import TIE_POWER, as_singular_vectors, as_whitener, polar, reciprocal, root
from .._solvers.two_blocks import padded
from .._solvers.whitening import Whitener, rank_cutoff, whiten_by_cholesky, whiten_by_eigenvalues

# Gaps between correlations are about the shrinkage divided by the number of columns. This many widths of a tie
# is every shrinkage in float32, and those under 4e-4 in float64.
_NEARLY_TIED = 1e6

# Against float64, gradients in float32 were some 2% off where 1 − ρ² of the leading pair was this many rounding
# units of the last pair's, and up to 40% off at a twentieth of that.
_LOST = 30

_DOMINANT = 100  # A shrinkage of this many times an eigenvalue makes the eigenvalue's rounding harmless.


class Basis(NamedTuple):
    scores: Array  # From coordinates to variates.
    metric: Array
    penalty: Array  # The part of the metric that is the shrinkage times the squared length of the weights.
    whitener: Whitener
    shrinkage: Array  # (..., 1, 1).
    null: Array | None  # For wide rows, the combinations of them that vanish. Their coordinates have no effect yet.
    row_axes: Array | None = None  # For wide rows, the eigenvectors of ZZ', with no derivative.


def shrunken(correlation: Array, shrinkage: Array) -> Array:
    return correlation + shrinkage[..., None, None] * (eye(correlation.shape[-1], correlation) - correlation)


class _RowSpace(NamedTuple):
    """Coordinates for the weights Z'α of wide rows."""

    axes: Array  # From coordinates to α, but for its part in ``null``.
    null: Array
    scores: Array
    lengths: Array  # The cross-products of the coordinates' weights.


def _white_axes(values: Array, vectors: Array, cutoff: float, c: Array) -> tuple[Array, Array, Array]:
    """From the eigenpairs of ZZ': the axes in α, a mask of ones for those within the rank, and their scales."""
    kept = values > cutoff * namespace(values).max(values, axis=-1, keepdims=True)
    scales = 1 / root(values * (values + stop_gradient(c)[..., 0] * (1 - values)), kept)[..., None, :]
    return vectors * scales, as_float(kept, values)[..., None, :], scales


def _by_gram(gram: Array, values: Array, vectors: Array, cutoff: float, c: Array) -> _RowSpace:
    axes, spans, _ = _white_axes(values, vectors, cutoff, c)
    # What the null coordinates add is zero but for rounding, so only its derivatives stay.
    scores = gram @ axes
    scores = scores - stop_gradient(scores) * (1 - spans)
    lengths = axes.mT @ scores
    lengths = lengths - stop_gradient(lengths) * (1 - spans.mT * spans)
    return _RowSpace(axes * spans, axes * (1 - spans), scores, lengths)


def _by_svd(z: Array, cutoff: float, c: Array) -> _RowSpace:
    """Slower, and accurate for small singular values too.

    As the rows move by E, the coordinates' weights move by E'A, which is large where a singular value is small.
    Its part within the rows' span only renames the coordinates, so it is undone here, and need not cancel later.
    """
    left, singular, right = svd(stop_gradient(z))
    axes, spans, scales = _white_axes(singular**2, left, cutoff, c)
    directions, norms = right.mT * spans, singular[..., None, :] * scales * spans
    moved, identity = change(z), eye(z.shape[-2], z)
    within = moved @ directions
    renamed = inverse(identity + reciprocal(norms, spans > 0).mT * (within.mT @ axes))
    outside = (moved @ moved.mT - within @ within.mT) @ axes @ renamed
    scores = (left * singular[..., None, :] + within) * norms + outside
    lengths = identity * norms**2 + (axes @ renamed).mT @ outside
    return _RowSpace((axes * spans) @ renamed, axes * (1 - spans), scores, lengths)


def _least(eps: float) -> float:
    """The squared singular value, relative to the largest, at which the rank ends."""
    return eps ** (4 / 3)


def _floor(metric: Array, eps: float) -> float:
    """The share of the largest eigenvalue to which a first whitening raises the others."""
    return max(16 * epsilon(metric), 100 * _least(eps))


def second_cutoff(metric: Array, eps: float) -> float:
    """Where the rank ends in a metric that has been whitened once."""
    return _least(eps) / _floor(metric, eps)


def floored_eigenpairs(metric: Array, eps: float) -> tuple[Array, Array]:
    """The eigenvalues, raised above their rounding, and the eigenvectors. No derivative, since any axes would do."""
    values, vectors = eigh(stop_gradient(metric))
    return namespace(values).maximum(values, _floor(metric, eps) * at_least(values[..., -1:], 1.0)), vectors


def _whitener(metric: Array, cutoff: float) -> Whitener:
    """Coordinates without any effect are set aside first, so that Cholesky's method can serve wide rows."""
    frozen = stop_gradient(metric)
    matrix, _, ill_conditioned = whiten_by_cholesky(padded(frozen), cutoff, epsilon(metric))
    used = as_float(diagonal(frozen) != 0, frozen)
    quick = matrix * used[..., None, :], namespace(used).sum(used, axis=-1)
    matrix, rank = when(ill_conditioned, lambda: whiten_by_eigenvalues(frozen, cutoff), quick)
    return Whitener(as_whitener(matrix, metric), rank, ill_conditioned)


def basis_of(z: Array, shrinkage: Array, eps: float) -> tuple[Basis, Callable[[Array], Array]]:
    """The basis, and the map from its coordinates to weights."""
    (n, p), c = z.shape[-2:], shrinkage[..., None, None]
    least = _least(eps)

    def finished(scores: Array, penalty: Array, null: Array | None) -> Basis:
        metric = (1 - c) * (scores.mT @ scores) + penalty
        return Basis(scores, metric, penalty, _whitener(metric, second_cutoff(z, eps)), c, null)

    if p < n:
        values, vectors = floored_eigenpairs(shrunken(z.mT @ z, shrinkage), eps)
        axes = vectors * values[..., None, :] ** -0.5
        return finished(z @ axes, c * (axes.mT @ axes), None), lambda a: axes @ a

    gram = z @ z.mT
    values, vectors = eigh(stop_gradient(gram))

    # Centring leaves one eigenvalue at zero. Any other small one has lost digits, which a small shrinkage needs.
    faint, small = epsilon(z) ** 0.5 * values[..., -1], stop_gradient(shrinkage)
    ill_conditioned = (values[..., min(n - 1, 1)] < faint) & (small > 0) & (small < _DOMINANT * faint)
    quick = _by_gram(gram, values, vectors, max(rank_cutoff(n, epsilon(z)), least), c)
    space = when(ill_conditioned, lambda: _by_svd(z, least, c), quick)

    def weights(a: Array) -> Array:
        if is_constant(z):  # Without derivatives the null part adds nothing. This order of the product is quicker.
            return ((space.axes @ a).mT @ z).mT
        idle = space.null @ a
        return z.mT @ (space.axes @ a) + (z.mT @ idle - stop_gradient(z).mT @ idle)

    return finished(space.scores, c * space.lengths, space.null)._replace(row_axes=vectors), weights


def may_fill_the_rows(width: Any, n_blocks: int, n_rows: Any) -> Any:
    """Whether blocks of this total width can have a variate in common whatever the data."""
    return width > (n_blocks - 1) * (n_rows - 1)


def may_nearly_tie(shrinkage: Array) -> Array:
    """Whether this shrinkage (..., 2) could leave the correlations of blocks that fill the rows too close to part."""
    most = namespace(shrinkage).max(stop_gradient(shrinkage), axis=-1)
    return (most > 0) & (most < _NEARLY_TIED * epsilon(most) ** TIE_POWER)


def spectral_transform(whitened: Array, bases: Sequence[Basis], whiteners: Sequence[Array]) -> Array:
    """A matrix with the singular vectors of the whitened cross-correlation T, and wider gaps between its values.

    Blocks that fill the space of the rows have correlations ρ that differ by less than their shrinkages c and d,
    which rounding hides. With κ = (1 − c)(1 − d), the matrix T (I − κ T'T)^(−1/2) has the values ρ / √(1 − κρ²).
    And I − κ T'T needs no subtraction: it is y's penalty, plus the loss of the ridge regression of y on x.
    """
    if whitened.shape[-2] < whitened.shape[-1]:
        return spectral_transform(whitened.mT, bases[::-1], whiteners[::-1]).mT
    xp, (x, y) = namespace(whitened), bases
    nearly_tied = may_nearly_tie(xp.concat([x.shrinkage[..., 0], y.shrinkage[..., 0]], axis=-1))

    def shortfall(axes: Array) -> Array:
        """I − κ T'T along these axes, within the rank of y."""
        own, slopes = whiteners[1] @ axes, whiteners[0] @ (whitened @ axes)
        residuals = y.scores @ own - (1 - x.shrinkage) * (x.scores @ slopes)
        loss = residuals.mT @ residuals + (1 - x.shrinkage) * (slopes.mT @ x.penalty @ slopes)
        return own.mT @ y.penalty @ own + (1 - y.shrinkage) * loss

    def transformed() -> Array:
        identity, eps = eye(whitened.shape[-1], whitened), epsilon(whitened)
        is_zero = xp.all(stop_gradient(y.whitener.matrix) == 0, axis=-2, keepdims=True)
        beyond_rank = identity * as_float(is_zero, identity)
        # Along its own axes, in falling order, the small entries keep their digits in Cholesky's method.
        axes = eigh(-stop_gradient(shortfall(identity)) - beyond_rank)[1]
        within = shortfall(axes)
        whole = within + (beyond_rank @ axes).mT @ (beyond_rank @ axes) + eps**1.5 * identity
        factor = inverse_factor(whole).mT
        least, most = xp.min(stop_gradient(diagonal(whole)), axis=-1), xp.max(stop_gradient(diagonal(within)), axis=-1)
        lost = nearly_tied & (least < _LOST * eps * most)
        return _without_derivative(lost, whitened @ axes @ factor @ polar(factor).mT @ axes.mT)

    return when(nearly_tied, transformed, whitened)


def _scaling_step(*_: Any) -> Step:
    return lambda _, inputs: inputs[0] * inputs[1]


def _without_derivative(lost: Array, matrix: Array) -> Array:
    """The same values, with a derivative of NaN for the members of a batch that are ``lost``."""
    xp = namespace(matrix)
    scale = xp.where(lost, xp.nan, as_float(~lost, stop_gradient(matrix)))[..., None, None]
    return implicit(stop_gradient(matrix), (matrix, scale), _scaling_step)


def between_variates(variates: Sequence[Array]) -> Array:
    """Their covariances, summed over the ordered pairs of different blocks."""
    summed: Array = sum(variates)
    return sum(own.mT @ (summed - own) for own in variates)


def with_null_parts(bases: Sequence[Basis], coordinates: Sequence[Array], length: float, eps: float) -> Any:
    """Each block's whole coordinates, and their null parts, for eigenvectors whose a'Ma add up to this ``length``.

    A wide block's optimal weights Z'α have c α = (S − U) Λ⁻¹ − (1 − c) U, for its variates U and the sum S of all.
    """
    xp, variates = namespace(coordinates[0]), [basis.scores @ a for basis, a in zip(bases, coordinates, strict=True)]
    summed, values = sum(variates), between_variates(variates) / length  # Not diagonal once tied pairs move.
    present = as_float(stop_gradient(diagonal(values)) > eps, values)
    both = outer(present, present)
    back = inverse(padded(values * both)) * both

    def solved(basis: Basis, a: Array, own: Array) -> tuple[Array, Array]:
        c, null = basis.shrinkage, basis.null
        if null is None:
            return a, xp.zeros_like(a)
        pull = (summed - own) @ back - (1 - c) * own
        # In a direction that the rows barely span, α is a coordinate times a large scale, which would magnify the
        # coordinate's rounding. The condition for the optimum gives it anew, for a pair that correlates well.
        penalties = stop_gradient(diagonal(basis.penalty))[..., None]
        correction = stop_gradient(basis.scores.mT @ pull - basis.penalty @ a) * reciprocal(penalties, penalties > 0.9)
        a = a + correction * as_float(stop_gradient(diagonal(values)) > 0.5, a)[..., None, :]
        spans = as_float(xp.all(stop_gradient(null) == 0, axis=-2), a)[..., None]
        null_part = null.mT @ pull * reciprocal(c, stop_gradient(c) > 0)
        return a * spans + null_part, null_part

    return zip(*map(solved, bases, coordinates, variates), strict=True)


def _with_corrections(bases: Sequence[Basis], coordinates: list[Array], spans: list[Array], eps: float) -> Any:
    """Each block's whole coordinates, and the correction of its span that would include their null part."""
    solved = with_null_parts(bases, coordinates, 2, eps)
    return [
        (whole, None if basis.null is None else null @ (a.mT @ basis.metric @ span))
        for basis, a, span, whole, null in zip(bases, coordinates, spans, *solved, strict=True)
    ]


def _correction_step(eps: float, *_: Any) -> Step:
    """Solve the pairs within the corrected spans, and correct those again. That changes only the derivatives."""

    def step(solution: Any, inputs: Any) -> Any:
        bases, vectors = inputs
        spans, whiteners = [], []
        for basis, (_, correction) in zip(bases, solution, strict=True):
            span = stop_gradient(basis.whitener.matrix) + (0.0 if correction is None else correction)
            metric = span.mT @ basis.metric @ span
            spans.append(span)
            whiteners.append(span @ as_whitener(as_float(stop_gradient(metric) > 0.5, metric), metric))
        whitened = (bases[0].scores @ whiteners[0]).mT @ (bases[1].scores @ whiteners[1])
        matrix = spectral_transform(whitened, bases, whiteners)
        left, right = as_singular_vectors(stop_gradient(vectors[0]), stop_gradient(vectors[1]), matrix)
        return _with_corrections(bases, [whiteners[0] @ left, whiteners[1] @ right], spans, eps)

    return step


def with_null_space(bases: tuple[Basis, Basis], vectors: tuple[Array, Array], eps: float) -> tuple[Array, Array]:
    """The coordinates of the pairs whose whitened ``vectors`` are known, where a block is wide.

    Rows that depend on each other gain directions when they move, and the weights follow into those.
    """
    x, y = (basis._replace(whitener=stop_gradient(basis.whitener)) for basis in bases)
    frozen, vectors = stop_gradient((bases, vectors))
    spans = [basis.whitener.matrix for basis in frozen]
    solution = _with_corrections(frozen, [spans[0] @ vectors[0], spans[1] @ vectors[1]], spans, eps)
    (a, _), (b, _) = implicit(solution, ((x, y), vectors), partial(_correction_step, eps))
    return a, b
