"""Where an extraction starts, whether another optimum may be lower, and the survey of starts that then decides."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    at_least,
    column_products,
    constant,
    diagonal,
    divided,
    epsilon,
    eye,
    greatest,
    namespace,
    once,
    pick,
    plus_diagonal,
    summed,
    total,
)
from .._arrays.linalg import eigh, inverse_factor
from .._solvers.subspace import generic_basis
from .alternation import Position, explore, ritz_pairs, ritz_value
from .objectives import Objective, matrix_of

_CLEAR_GAP, _GAP_FOR_ONE_VARIABLE = 0.3, 1.8
"""Relative, from the weakest factor to the next: enough for a factor of many variables, and for a Heywood case."""

_HANDICAP = 3e-5  # By which another start must beat the first, which so settles a fit that is exact in many ways.
_NEAR_DUPLICATE = 0.3  # A guessed uniqueness under this share of the mean suggests one.


def best_single_predictor(matrix: Array) -> Array:
    """The variance that each variable's best predictor leaves: a cheap first guess that notices near duplicates."""
    variances = diagonal(matrix)
    explained = divided(matrix * matrix, variances[..., None, :])
    return variances - greatest(plus_diagonal(explained, -variances))


def all_predictors(matrix: Array) -> Array:
    """The variance that all other variables leave of each, or half of it where they determine it."""
    xp, variances, p = namespace(matrix), diagonal(matrix), matrix.shape[-1]
    ridge = epsilon(matrix) ** 0.7 * variances
    factor = inverse_factor(plus_diagonal(matrix, ridge))
    left = 1 / summed(factor * factor, -2)
    return xp.where(left > 16 * p * ridge, left, variances / 2)


def stands_clear(loadings: Array, uniquenesses: Array, leverage: Array, residuals: Array) -> Array:
    """Whether the weakest factor explains so much more than is left that no other choice of factors competes.

    The comparison is of sums of squared loadings, which unlike the likelihood's eigenvalues do not flatter the
    factors that were chosen. One that rests on a few variables, of high leverage, must lead by more.
    """
    xp = namespace(loadings)
    probe = generic_basis(4, loadings.shape[-1], loadings) @ residuals @ residuals @ residuals
    pushed = probe @ residuals
    following = xp.sqrt(total(pushed * pushed) / (total(probe * probe) + 1e-35))
    weakest = eigh(loadings @ loadings.mT)[0][..., 0]
    gap = at_least(_GAP_FOR_ONE_VARIABLE * greatest(leverage) ** 2, _CLEAR_GAP)
    return weakest - following >= gap * (following + summed(uniquenesses) / loadings.shape[-1])


def has_near_duplicates(guess: Array, variances: Array) -> Array:
    """Whether a first guess favours a few variables. They then hold a factor, even if it is of more use elsewhere."""
    return greatest(variances / guess) * summed(guess / variances) > guess.shape[-1] / _NEAR_DUPLICATE


def n_starts(p: int) -> int:
    return 32 if p <= 30 else 16 if p <= 60 else 10


class _Starts(NamedTuple):
    choices: np.ndarray  # (starts, m, p): which eigenvectors at the first guess a start takes,
    bases: np.ndarray  # or else its basis, which then does not depend on the signs that a library gives those.
    trusted: np.ndarray  # (starts, 1, 1): the leverage from which a variable starts at its guess, and not at a half.
    multipliers: np.ndarray  # (starts, 1, p): of those uniquenesses.


@cache
def _starts(p: int, m: int) -> _Starts:
    """Local optima differ in which factors they keep, and in their Heywood cases.

    The first start is the guess itself. The next give up its first factors, which near duplicates hold, or its last.
    The rest are random, and most put up to m variables next to the floor, taking all of them in turn.
    """
    random, count = np.random.default_rng(p), n_starts(p) - 1
    bases = np.linalg.qr(random.standard_normal((count, p, m)))[0].mT.copy()
    choices = np.zeros_like(bases)
    trusted = np.where(np.arange(count) % 2, 0.0, 2.0)
    multipliers = random.uniform(0.1, 1.5, (count, 1, p))
    turns = iter(np.concatenate([random.permutation(p) for _ in range(count)]))
    for number in range(count):
        if number % 4:
            multipliers[number, 0, [next(turns) for _ in range(1 + random.integers(m))]] = 0.02
    for number, left_out in enumerate([(), (), (0,), (1,), (0, 1), (m - 1,)]):
        ranks = sorted(range(p), key=left_out.__contains__)[:m]
        choices[number], bases[number], multipliers[number] = np.eye(p)[::-1][ranks], 0, 1
        trusted[number] = 0.2 if left_out else 2.0 * number
    return _Starts(choices, bases, trusted[:, None, None], multipliers)


def survey(objective: Objective, matrix: Array, earlier: Position, floor: Array, least: Array) -> Position:
    """Many starts descend side by side, an ``earlier`` position among them, and the lowest is returned."""
    xp, variances, (m, p) = namespace(matrix), diagonal(matrix), earlier.basis.shape[-2:]
    table = _Starts(*(constant(part, matrix) for part in _starts(p, m)))
    guess = all_predictors(matrix)
    # As factanal's. A variable that correlates with nothing starts at its answer, or it would be given a factor.
    guess = once(xp.where(guess < variances, guess * (1 - m / (2 * p)), variances))
    # A guess under the floor means that the floor will drop, and optima are to be compared as they then stand.
    floor = xp.maximum(xp.minimum(guess, floor), least)
    x = objective.variables(guess)
    vectors = table.bases + table.choices @ eigh(matrix_of(objective, matrix, x, eye(p, matrix)))[1].mT[..., None, :, :]

    guess, neutral = guess[..., None, None, :], xp.maximum(guess, variances / 2)[..., None, None, :]
    uniquenesses = xp.where(column_products(vectors, vectors) >= table.trusted, guess, neutral) * table.multipliers
    fresh = Position(
        xp.maximum(uniquenesses[..., 0, :], floor[..., None, :]),
        divided(vectors, objective.scale_and_shift(x)[0][..., None, None, :]),
    )
    starts = Position(
        xp.concat([fresh.uniquenesses, earlier.uniquenesses[..., None, :]], axis=-2),
        xp.concat([fresh.basis, earlier.basis[..., None, :, :]], axis=-3),
    )
    ends = explore(objective, matrix, starts, floor)

    values, axes = ritz_pairs(objective, matrix, ends)
    uniquenesses, variances = ends.uniquenesses, variances[..., None, :]
    heights = ritz_value(objective, variances, uniquenesses, values, axes)
    handicap = _HANDICAP + 16 * epsilon(x) * summed(objective.weighted(variances, uniquenesses))
    heights = heights + handicap * constant(np.arange(n_starts(p)).clip(0, 1.0), x)
    best = xp.argmin(xp.where(xp.isfinite(heights), heights, xp.inf), axis=-1)
    return Position(pick(uniquenesses, best), pick(axes, best))
