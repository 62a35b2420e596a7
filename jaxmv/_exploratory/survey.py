"""The choice among local optima: many starts descend a little way, side by side, and only the lowest goes on.

With B as in ``objectives``, each start holds an x and a basis U of m rows. A step moves U toward the leading
subspace of B, and x against the gradient, both with momentum. That takes one product with R and one m×m inverse,
about a twentieth of a Newton step. Nothing is safeguarded: a start that diverges just loses.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    arange,
    at_least,
    at_most,
    column_products,
    constant,
    diagonal,
    epsilon,
    eye,
    full,
    namespace,
)
from .._arrays.control import for_members, while_any
from .._arrays.linalg import eigh, inverse_factor, solve_definite, solve_symmetric
from .._solvers.directions import capped
from .objectives import CLEAR_GAP, Objective, Spectrum, matrix_of, stands_clear

SURVEYED_UP_TO = 150
"""Variables. With more, a survey would cost several times the fit."""

_STEPS = 44
_STILL = 4  # Steps before x moves, in which each basis finds the variables that its start has made strong.
_MOMENTUM = 0.6
_RATE = 1.8  # Stable with that momentum, since 1 − h bounds the sum of a row of the expected Hessian.
_SHIFT = 0.45  # Of the bound below the spectrum of B. It centres the eigenvalues that a step should damp.
_RIDGE = 1e-3  # On the expected Hessian, which is singular where a model is not identified.
_HANDICAP = 3e-5  # By which another start must beat the first, which so settles a fit that is exact in many ways.
_WIDEST_GAP = 0.75  # No first guess with a gap of over 0.7 led astray, unless it had near duplicates.
_LOPSIDED = 0.3  # Of the mean share. A uniqueness guessed to be smaller suggests near duplicates.


class _State(NamedTuple):
    count: Array
    x: Array
    basis: Array
    x_step: Array
    basis_step: Array


def n_starts(p: int) -> int:
    return 32 if p <= 30 else 16 if p <= 60 else 8


@cache
def _starts(p: int, m: int) -> tuple[np.ndarray, np.ndarray]:
    """Multipliers of the first guess's uniquenesses, and bases for all starts but the first.

    Local optima differ mostly in their Heywood cases, so three starts in four put up to m variables next to
    the floor, taking all of them in turn.
    """
    random, count = np.random.default_rng(p), n_starts(p)
    multipliers = random.uniform(0.1, 1.5, (count, p))
    turns = iter(np.concatenate([random.permutation(p) for _ in range(count)]))
    for number in range(count):
        if number % 4:
            multipliers[number, [next(turns) for _ in range(1 + random.integers(m))]] = 0.02
    bases = np.linalg.qr(random.standard_normal((count - 1, p, m)))[0].mT.copy()
    multipliers[0] = 1
    return multipliers, bases


def _times(objective: Objective, matrix: Array, x: Array, basis: Array) -> Array:
    """U B for every start, as one product with R."""
    xp, (scale, shift) = namespace(x), objective.scale_and_shift(x)
    stacked = xp.reshape(basis * scale, (basis.shape[0], -1, basis.shape[-1]))
    return xp.reshape(stacked @ matrix, basis.shape) * scale - basis * shift


def _descend(objective: Objective, matrix: Array, x: Array, basis: Array, lower: Array) -> tuple[Array, Array]:
    """Arrays are (members, starts, 1 or m, p)."""
    xp, variances = namespace(x), diagonal(matrix)[:, None, None, :]
    cap, margin = objective.unit(variances), _SHIFT * xp.max(objective.scale_and_shift(x)[1], axis=-1, keepdims=True)

    def advance(state: _State) -> _State:
        count, x, basis, x_step, basis_step = state
        product = _times(objective, matrix, x, basis)
        shifted = product + margin * basis
        dual = solve_symmetric(shifted @ basis.mT, shifted)  # It spans the next subspace, and dual U' = I.
        leverage, explained = column_products(dual, basis), column_products(dual, product)
        downhill = (objective.diagonal(x, variances) - explained) / at_least(1 - leverage, 1e-4)
        step = xp.maximum(xp.minimum(_MOMENTUM * x_step + _RATE * downhill, cap), -cap)
        moved = xp.where(count < _STILL, x, xp.maximum(x + step, lower))
        basis_step = (basis @ basis.mT) @ dual - basis + _MOMENTUM * basis_step
        return _State(count + 1, moved, basis + basis_step, moved - x, basis_step)

    start = _State(full((), 0, x), xp.maximum(x, lower), basis, xp.zeros_like(x), xp.zeros_like(basis))
    return while_any(lambda state: state.count < _STEPS, advance, start)[1:3]


def _lowest(objective: Objective, given: tuple[Array, ...]) -> tuple[Array, Array]:
    """The x of the start that has come lowest, and rows that span its loadings."""
    matrix, x, lower, leading = given
    xp, (members, m, p) = namespace(x), leading.shape
    multipliers, bases = (constant(table, x) for table in _starts(p, m))
    guess, number = objective.uniquenesses(x[:, None, :]), arange(multipliers.shape[0], x)[:, None]
    neutral = xp.maximum(guess, diagonal(matrix)[:, None, :] / 2)  # It favours no near duplicates.
    x = objective.variables(xp.where((number % 2 == 0) & (number > 0), neutral, guess) * multipliers)[:, :, None, :]
    basis = xp.concat([leading[:, None, ...], xp.broadcast_to(bases, (members, *bases.shape))], axis=1)
    x, basis = _descend(objective, matrix, x, basis, lower[:, None, None, :])

    basis = inverse_factor(basis @ basis.mT) @ basis
    values = eigh(_times(objective, matrix, x, basis) @ basis.mT)[0]
    diagonals = objective.diagonal(x[..., 0, :], diagonal(matrix)[:, None, :])
    value = objective.value(x[..., 0, :], diagonals, Spectrum(values, basis, values > 0))
    handicap = _HANDICAP + 16 * epsilon(x) * xp.sum(xp.abs(diagonals), axis=-1)
    value = xp.where(number[:, 0] > 0, value + handicap, value)
    best = xp.argmin(xp.where(xp.isfinite(value), value, xp.inf), axis=-1)[:, None, None, None]
    x, basis = (xp.take_along_axis(a, best, axis=1)[:, 0, ...] for a in (x, basis))
    return x[:, 0, :], basis / objective.scale_and_shift(x)[0]


def is_lopsided(objective: Objective, x: Array, variances: Array) -> Array:
    """Whether a guess favours a few variables. They then hold a factor firmly, even if it is of more use elsewhere."""
    xp, shares = namespace(x), objective.uniquenesses(x) / variances
    return xp.min(shares, axis=-1) < (_LOPSIDED / x.shape[-1]) * xp.sum(shares, axis=-1)


def survey(objective: Objective, m: int, matrix: Array, x: Array, lower: Array) -> tuple[Array, Array]:
    """For a flat batch: a better x than the first guess, and rows that span its loadings.

    Where the last factor stands well clear of the next, there is one optimum, and this is just a scoring step.
    """
    xp, p = namespace(x), x.shape[-1]
    (scale, shift), variances, identity = objective.scale_and_shift(x), diagonal(matrix), eye(p, x)
    values, vectors = eigh(matrix_of(objective, matrix, x, identity))
    leading = vectors.mT[:, p - m :, :]
    loadings, projector = leading * xp.sqrt(at_least(values[:, p - m :, None], 0.0)), leading.mT @ leading
    gradient = xp.sum(loadings * loadings, axis=-2) - objective.diagonal(x, variances)
    step = solve_definite((identity - projector) ** 2 + _RIDGE * identity, gradient[..., None])[..., 0]
    step = objective.straightened(capped(step, objective.unit(variances) * (objective.longest_step / 3)))
    scored = xp.maximum(x - step, lower), leading / scale[:, None, :]

    gap = at_most(at_least(2.5 * xp.max(diagonal(projector), axis=-1) ** 2, CLEAR_GAP), _WIDEST_GAP)
    in_doubt = ~stands_clear(values[:, p - m], values[:, p - m - 1], shift, gap) | is_lopsided(objective, x, variances)
    return for_members(in_doubt, partial(_lowest, objective), (matrix, x, lower, leading), scored)
