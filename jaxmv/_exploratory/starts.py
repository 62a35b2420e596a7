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
    greatest,
    namespace,
    once,
    pick,
    plus_diagonal,
    smallest,
    summed,
    take,
    total,
)
from .._arrays.linalg import eigh, inverse_factor, last_eigenvectors
from .._model.estimator import spread
from .._solvers.subspace import generic_basis
from .alternation import Position, explore
from .objectives import Objective, Spectrum, matrix_of

_CLEAR_GAP, _GAP_FOR_ONE_VARIABLE = 0.3, 1.8
"""Relative, from the weakest factor to the next: enough for a factor of many variables, and for a Heywood case."""

_HANDICAP = 3e-5  # By which another start must beat the first, which so settles a fit that is exact in many ways.
_NEAR_DUPLICATE = 0.3  # A guessed uniqueness under this share of the mean suggests one.


def best_single_predictor(objective: Objective, matrix: Array, floor: Array) -> Array:
    """The variance that each variable's best predictor leaves: a cheap first guess that notices near duplicates."""
    variances = objective.unit(diagonal(matrix))
    explained = plus_diagonal(matrix * matrix / variances[..., None, :], -variances)
    return smallest(namespace(matrix).maximum(variances[..., None] - explained, floor[..., None]))


def all_predictors(matrix: Array) -> Array:
    """The variance that all other variables leave of each, or half of it where they determine it."""
    xp, variances, p = namespace(matrix), diagonal(matrix), matrix.shape[-1]
    ridge = epsilon(matrix) ** 0.7 * variances
    factor = inverse_factor(plus_diagonal(matrix, ridge).mT)  # LAPACK reads by columns.
    left = 1 / summed(factor * factor, -2)
    return xp.where(left > 16 * p * ridge, left, variances / 2)


def stands_clear(loadings: Array, uniquenesses: Array, leverage: Array, residuals: Array) -> Array:
    """Whether the weakest factor explains so much more than is left that no other choice of factors competes.

    The comparison is of sums of squared loadings, which unlike the likelihood's eigenvalues do not flatter the
    factors that were chosen. One that rests on a few variables, of high leverage, must lead by more.
    """
    xp = namespace(loadings)
    pushed = generic_basis(4, loadings.shape[-1], loadings).mT
    for _ in range(4):
        probe, pushed = pushed, residuals.mT @ pushed
    following = xp.sqrt(total(pushed * pushed) / (total(probe * probe) + 1e-35))
    weakest = eigh(summed(loadings[..., None, :] * loadings[..., None, :, :]))[0][..., 0]
    gap = at_least(_GAP_FOR_ONE_VARIABLE * greatest(leverage) ** 2, _CLEAR_GAP)
    return weakest - following >= gap * (following + summed(uniquenesses) / loadings.shape[-1])


def has_near_duplicates(guess: Array, variances: Array) -> Array:
    """Whether a first guess favours a few variables. They then hold a factor, even if it is of more use elsewhere."""
    return greatest(variances / guess) * summed(guess / variances) > guess.shape[-1] / _NEAR_DUPLICATE


def n_starts(p: int) -> int:
    return 32 if p <= 30 else 16 if p <= 60 else 10


class _Starts(NamedTuple):
    ranks: np.ndarray  # (6, m): which of the leading eigenvectors at the first guess, rising, the first starts take.
    bases: np.ndarray  # (starts − 7, m, p): of the random ones.
    least_leverage: np.ndarray  # (starts − 1, 1): from which a variable starts at its guess, and not at a half.
    multipliers: np.ndarray  # (starts − 1, p): of those uniquenesses.


@cache
def _starts(p: int, m: int) -> _Starts:
    """Local optima differ in which factors they keep, and in their Heywood cases.

    The first start is the guess itself, and the second has neutral uniquenesses. The next give up its first factors,
    which near duplicates hold, or its last. The rest are random, and most put up to m variables next to the floor,
    taking all of them in turn.
    """
    random, count = np.random.default_rng(p), n_starts(p) - 1
    bases = np.linalg.qr(random.standard_normal((count, p, m)))[0].mT.copy()
    multipliers = random.uniform(0.1, 1.5, (count, p))
    turns = iter(np.concatenate([random.permutation(p) for _ in range(count)]))
    for number in range(count):
        if number % 4:
            multipliers[number, [next(turns) for _ in range(1 + random.integers(m))]] = 0.02
    given_up = [(), (), (0,), (1,), (0, 1), (m - 1,)]
    ranks = np.array([sorted(range(p), key=factors.__contains__)[:m] for factors in given_up])
    multipliers[: len(ranks)] = 1
    least_leverage = np.where(np.arange(count) % 2, 0.0, np.inf)
    least_leverage[: len(ranks)] = 0.0, np.inf, 0.2, 0.2, 0.2, 0.2
    return _Starts(ranks.max() - ranks, bases[len(ranks) :], least_leverage[:, None], multipliers)


def _all_starts(objective: Objective, matrix: Array, guess: Array, floor: Array, earlier: Position) -> Position:
    xp, (*batch, m, p) = namespace(matrix), earlier.basis.shape
    table, scale = _starts(p, m), objective.scale_and_shift(guess)[0][..., None, :]
    leading = last_eigenvectors(matrix_of(objective, matrix, guess), int(table.ranks.max()) + 1)
    vectors = take(leading.mT, table.ranks, -2)
    random = spread(constant(table.bases, matrix), (), tuple(batch))
    bases = xp.concat([divided(vectors, scale[..., None, :]), random, earlier.basis[..., None, :, :]], axis=-3)

    leverage = column_products(bases, bases)[..., :-1, 0, :] * scale * scale
    neutral = xp.maximum(guess, diagonal(matrix) / 2)
    fresh = xp.where(leverage >= constant(table.least_leverage, matrix), guess[..., None, :], neutral[..., None, :])
    fresh = xp.maximum(fresh * constant(table.multipliers, matrix), floor[..., None, :])
    return Position(xp.concat([fresh, earlier.uniquenesses[..., None, :]], axis=-2), bases)


def _heights(objective: Objective, variances: Array, ends: Position) -> Array:
    """The objective where ``explore`` has ended, or a little more if a basis is still rough."""
    uniquenesses, basis = ends
    values = eigh(objective.weighted(basis, uniquenesses[..., None, :]) @ basis.mT)[0] - objective.margin(uniquenesses)
    return objective.value(
        uniquenesses, objective.diagonal(uniquenesses, variances), Spectrum(values, basis, values > 0)
    )


def survey(objective: Objective, matrix: Array, earlier: Position, floor: Array, least: Array) -> Position:
    """Many starts descend side by side, an ``earlier`` position among them, and the lowest is returned."""
    xp, variances, (m, p) = namespace(matrix), diagonal(matrix), earlier.basis.shape[-2:]
    guess = all_predictors(matrix)
    # As factanal's. A variable that correlates with nothing starts at its answer, or it would be given a factor.
    guess = once(xp.where(guess < variances, guess * (1 - m / (2 * p)), variances))
    # A guess under the floor means that the floor will drop, and optima are to be compared as they then stand.
    floor = xp.maximum(xp.minimum(guess, floor), least)
    ends = explore(objective, matrix, _all_starts(objective, matrix, guess, floor, earlier), floor)

    variances = variances[..., None, :]
    handicap = _HANDICAP + 16 * epsilon(guess) * summed(objective.weighted(variances, ends.uniquenesses))
    heights = _heights(objective, variances, ends) + handicap * constant(np.arange(n_starts(p)).clip(0, 1.0), guess)
    best = xp.argmin(xp.where(xp.isfinite(heights), heights, xp.inf), axis=-1)
    return Position(pick(ends.uniquenesses, best), pick(ends.basis, best))
