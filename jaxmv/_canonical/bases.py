"""Coordinates for the weights of a block of standardised rows Z, in which its metric is nearly white.

A first whitening comes from a Gram matrix, whose small eigenvalues are rounding. Repeating it on the scores
recovers them. Wide rows use the Gram matrix of the rows, and weights Z'α.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, at_least, diagonal, epsilon, eye, namespace, outer
from .._arrays.derivatives import Step, implicit, stop_gradient
from .._arrays.linalg import eigh, inverse
from .._solvers.matrix_functions import as_singular_vectors, as_whitener, reciprocal, root
from .._solvers.whitening import Whitener, rank_cutoff, whiten


class Basis(NamedTuple):
    scores: Array  # From coordinates to variates.
    metric: Array
    whitener: Whitener
    shrinkage: Array  # (..., 1, 1).
    null: Array | None  # For wide rows, the combinations of them that vanish. Their coordinates have no effect yet.


def shrunken(correlation: Array, shrinkage: Array) -> Array:
    return correlation + shrinkage[..., None, None] * (eye(correlation.shape[-1], correlation) - correlation)


def basis_of(z: Array, shrinkage: Array, eps: float) -> tuple[Basis, Callable[[Array], Array]]:
    """The basis, and the map from its coordinates to weights."""
    xp, (n, p), c = namespace(z), z.shape[-2:], shrinkage[..., None, None]
    least = eps ** (4 / 3)  # The squared singular value, relative to the largest, at which the rank ends.
    clip = max(16 * epsilon(z), 100 * least)

    def finished(scores: Array, metric: Array, null: Array | None) -> Basis:
        return Basis(scores, metric, whiten(metric, least / clip, epsilon(z)), c, null)

    if p < n:
        values, vectors = eigh(stop_gradient(shrunken(z.mT @ z, shrinkage)))
        axes = vectors / xp.sqrt(xp.maximum(values, clip * at_least(values[..., -1:], 1.0)))[..., None, :]
        scores = z @ axes
        return finished(scores, (1 - c) * (scores.mT @ scores) + c * (axes.mT @ axes), None), lambda a: axes @ a

    gram = z @ z.mT
    values, vectors = eigh(stop_gradient(gram))
    kept = values > max(rank_cutoff(n, epsilon(z)), least) * values[..., -1:]
    sizes, spans = values * (values + stop_gradient(c)[..., 0] * (1 - values)), as_float(kept, values)
    axes, null = vectors / root(sizes, kept)[..., None, :], vectors * (1 - spans)[..., None, :]
    # What the null coordinates add is zero but for rounding, so only its derivatives stay.
    scores = gram @ axes
    scores = scores - stop_gradient(scores) * (1 - spans)[..., None, :]
    metric = (1 - c) * (scores.mT @ scores) + c * (axes.mT @ scores)
    metric = metric - stop_gradient(metric) * (1 - outer(spans, spans))

    def weights(a: Array) -> Array:
        idle = null @ a
        return z.mT @ (axes @ (a * spans[..., None])) + (z.mT @ idle - stop_gradient(z).mT @ idle)

    return finished(scores, metric, null), weights


def _with_null_parts(bases: tuple[Basis, Basis], coordinates: list[Array], spans: list[Array], eps: float) -> Any:
    """Each block's coordinates, with their null part solved, and the tilt of its span that would include that part.

    For variates U and V with U'V = Λ, the optimal weights Z'α have c α = V Λ⁻¹ − (1 − c) U.
    """
    variates = [basis.scores @ a for basis, a in zip(bases, coordinates, strict=True)]
    values = variates[0].mT @ variates[1]  # Not diagonal once tied pairs move.
    present = as_float(stop_gradient(diagonal(values)) > eps, values)
    both = outer(present, present)
    back = inverse(values * both + eye(values.shape[-1], values) * (1 - both)) * both

    def solved(side: int) -> tuple[Array, Array | None]:
        a, (_, metric, _, c, null) = coordinates[side], bases[side]
        if null is None:
            return a, None
        pull = variates[1 - side] @ (back.mT if side else back) - (1 - c) * variates[side]
        part = null.mT @ pull * reciprocal(c, stop_gradient(c) > 0)
        spanning = as_float(namespace(a).all(stop_gradient(null) == 0, axis=-2), a)[..., None]
        return a * spanning + part, part @ (a.mT @ metric @ spans[side])

    return solved(0), solved(1)


def _tilting_step(eps: float, *_: Any) -> Step:
    """Solve the pairs within the tilted spans, and tilt again. A tilt has no effect until the rows move."""

    def step(solution: Any, inputs: Any) -> Any:
        bases, vectors = inputs
        spans, whiteners = [], []
        for basis, (_, tilt) in zip(bases, solution, strict=True):
            span = stop_gradient(basis.whitener.matrix) + (0.0 if tilt is None else tilt)
            metric = span.mT @ basis.metric @ span
            spans.append(span)
            whiteners.append(span @ as_whitener(as_float(stop_gradient(metric) > 0.5, metric), metric))
        whitened = (bases[0].scores @ whiteners[0]).mT @ (bases[1].scores @ whiteners[1])
        left, right = as_singular_vectors(stop_gradient(vectors[0]), stop_gradient(vectors[1]), whitened)
        return _with_null_parts(bases, [whiteners[0] @ left, whiteners[1] @ right], spans, eps)

    return step


def beyond_the_span(bases: tuple[Basis, Basis], vectors: tuple[Array, Array], eps: float) -> tuple[Array, Array]:
    """The coordinates of the pairs whose whitened ``vectors`` are known, where a block is wide.

    Rows that depend on each other gain directions when they move, and the weights follow into those.
    """
    x, y = (basis._replace(whitener=stop_gradient(basis.whitener)) for basis in bases)
    frozen, vectors = stop_gradient((bases, vectors))
    spans = [basis.whitener.matrix for basis in frozen]
    solution = _with_null_parts(frozen, [spans[0] @ vectors[0], spans[1] @ vectors[1]], spans, eps)
    (a, _), (b, _) = implicit(solution, ((x, y), vectors), partial(_tilting_step, eps))
    return a, b
