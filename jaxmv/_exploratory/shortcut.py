"""A cheap iteration that all but solves an extraction whose factors are strong, ahead of the safe optimiser.

With B and K as in ``objectives`` and factors as rows, K ← (K B K')^(−1/2) K B is a step of subspace iteration that
also scales K, at the price of one small Cholesky factor. Between such steps, x moves against the gradient over a
diagonal curvature. Nothing is safeguarded: a run that stops contracting is thrown away, and one that does not is
still checked, and if need be finished, by the optimiser.
"""

from typing import Any, NamedTuple

from .._arrays.arrays import Array, diagonal, full, largest, namespace, total
from .._arrays.control import iterate
from .._arrays.linalg import eigenvalues, inverse_factor
from .._solvers.subspace import generic_basis
from .objectives import Objective, stands_clear

_CONTRACTION = 0.55  # The error must stay under a bound that shrinks by this much at each step.
_FIRST_BOUND = 8.0
_USEFUL = 1e-3


class _State(NamedTuple):
    done: Array
    loadings: Array
    x: Array
    error: Array
    bound: Array


def _improved(k: Array, product: Array) -> Array:
    return inverse_factor(k @ product.mT) @ product


def _leads(objective: Objective, matrix: Array, x: Array, loadings: Array) -> Array:
    """Whether, at the first guess, every factor found stands clear of what they leave. With too few factors, the
    iteration settles on whichever it meets first."""
    xp, (scale, shift) = namespace(x), objective.scale_and_shift(x[:, None, :])
    k, v = loadings * scale, generic_basis(2, x.shape[-1], x)
    for _ in range(3):
        before, v = v, (v * scale) @ matrix * scale - v * shift - (v @ k.mT) @ k
    following = xp.sqrt(total(v * v) / total(before * before))
    return stands_clear(eigenvalues(k @ k.mT)[:, 0], following, shift[:, 0, :])


def shortcut(
    objective: Objective, m: int, matrix: Array, x: Array, lower: Array, loadings: Array | None, tol: Any
) -> tuple[tuple[Array, Array], Array]:
    """For a flat batch: x and the loadings as rows, and whether they are worth starting from."""
    xp, variances, scale = namespace(matrix), diagonal(matrix), objective.scale_and_shift(x[:, None, :])[0]
    if loadings is None:  # B is indefinite on a generic subspace, so the first steps leave out its shift.
        k = generic_basis(m, matrix.shape[-1], matrix) @ matrix * scale
        for _ in range(2):
            k = _improved(k, (k * scale) @ matrix * scale)
    else:
        k = loadings * scale
    axes = inverse_factor(k @ k.mT) @ k
    leverage = xp.sum(axes * axes, axis=-2)
    # The expected Hessian's diagonal plus half of the rest of its row, which centres the iteration's spectrum.
    rate = 1 / ((1 - leverage) * (1 - leverage / 2))

    def advance(state: _State, given: tuple[Array, ...]) -> _State:
        matrix, variances, rate, lower = given
        scale, shift = objective.scale_and_shift(state.x[:, None, :])
        k = state.loadings * scale
        k = _improved(k, (k * scale) @ matrix * scale - k * shift)
        step = rate * objective.straightened(xp.sum(k * k, axis=-2) - objective.diagonal(state.x, variances))
        x, error = xp.maximum(state.x - step, lower), largest(step)
        return _State(~((error > tol) & (error < state.bound)), k / scale, x, error, _CONTRACTION * state.bound)

    bound = full(x.shape[:1], _FIRST_BOUND, x)
    found = iterate(advance, _State(bound < 0, k / scale, x, bound, bound), (matrix, variances, rate, lower))
    useful = found.error < _USEFUL
    if loadings is None:
        useful = useful & _leads(objective, matrix, x, found.loadings)
    return (found.x, found.loadings), useful
