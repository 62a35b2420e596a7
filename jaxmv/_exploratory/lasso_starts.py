"""Where the lasso starts.

Its local optima differ in their rotation, and in which factors they keep: a factor without loadings has no gradient,
so it never returns, and one with strong loadings does not leave even where that would be better. Many starts
therefore descend side by side by EM, and then variations of the best do.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, arange, at_most, constant, diagonal, epsilon, full, largest, namespace, total
from .._arrays.control import repeat
from .._arrays.linalg import svd
from .._moments.operators import Operator
from .._rotation.transform import generic_rotations
from .._solvers.soft_threshold import soft_threshold
from .lasso_objective import Expected, over_factors, packed

_ROTATIONS, _ROTATION_STEPS = 16, 60
_WIDEST, _NARROWEST = 0.5, 0.005  # The corner of |L| is rounded over these shares of the largest loading, in turn.
_EM_STEPS, _ROUNDS = 80, 3  # Enough to rank the starts: docs/zeros.md has the comparison with random ones.
_RISE = 0.1  # Of the strength, at each of the first steps.
_LEAST_LEFT = 0.05  # Of a variance, to a start's uniqueness. EM is slow to leave a smaller one.
_MANY_LOADINGS = 5000  # From here on there are fewer starts and steps, since the factors are well determined.


def _lowest(values: Array, candidates: Array) -> Array:
    """Of ``candidates`` (..., count, a, b). The first of those that tie wins, so that rounding does not choose."""
    xp = namespace(values)
    values = xp.where(xp.isfinite(values), values, xp.inf)
    least = xp.min(values, axis=-1, keepdims=True)
    best = xp.argmax(xp.astype(values <= least + 64 * epsilon(values) * xp.abs(least), xp.int32), axis=-1)
    return xp.take_along_axis(candidates, best[..., None, None, None], axis=-3)[..., 0, :, :]


def sparsest_rotation(loadings: Array) -> Array:
    """The rotation of rows (..., m, p) with the least Σ|L|, which the lasso approaches as its strength vanishes.

    Each step turns the loadings toward their own shrunken copy, which lowers Huber's smooth version of that sum.
    """
    xp, m, loadings = namespace(loadings), loadings.shape[-2], loadings[..., None, :, :]
    narrowing = (_NARROWEST / _WIDEST) ** (1 / _ROTATION_STEPS)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rotated, width = state
        left, _, right = svd(soft_threshold(rotated, width) @ loadings.mT)
        return left @ right @ loadings, width * narrowing

    starts = constant(generic_rotations(_ROTATIONS, m), loadings) @ loadings
    ends, _ = repeat(_ROTATION_STEPS, step, (starts, _WIDEST * largest(starts, (-2, -1))[..., None, None]))
    return _lowest(total(xp.abs(ends)), ends)


def _em_step(expected: Expected, strength: Array, floor: Array) -> Array:
    """One proximal step on the loadings, then the uniquenesses, then each factor's size.

    The last is parameter expansion (Liu, Rubin and Wu, 1998). Without it, EM needs about p steps to find the sizes.
    """
    xp, second = namespace(floor), expected.second
    bound = xp.sum(xp.abs(second), axis=-1, keepdims=True)  # A diagonal matrix that is no less than A.
    ahead = expected.loadings + (expected.cross - second @ expected.loadings) / bound
    loadings = soft_threshold(ahead, strength * expected.uniquenesses / (2 * bound))
    uniquenesses = xp.maximum(expected.squared_residuals(loadings), floor)
    # Newton's step from c = 1 toward the minimum of 2 log c + A/c² + cost·c.
    cost = strength * xp.sum(xp.abs(loadings), axis=-1, keepdims=True)
    size = 1 - (2 - 2 * diagonal(second)[..., None] + cost) / (4 + 3 * cost)
    return packed(loadings * size, xp.log(uniquenesses))


class _Run(NamedTuple):
    last: Array
    trial: Array  # Ahead of it, by Nesterov's momentum.
    age: Array  # Steps since the momentum was last dropped.
    share: Array  # Of the strength, so far. All of it at once would empty a factor before it has found its variables.


def _best_end(operator: Operator, strength: Array, floor: Array, starts: Array) -> Array:
    """The lowest point that EM reaches from ``starts`` (..., count, m + 1, p)."""
    xp = namespace(starts)
    variances, floor = operator.diagonal[..., None, None, :], floor[..., None, None, :]

    def times(rows: Array) -> Array:
        return xp.reshape(operator.times(xp.reshape(rows, (*rows.shape[:-3], -1, rows.shape[-1]))), rows.shape)

    def step(run: _Run) -> _Run:
        new = _em_step(
            Expected.at(run.trial, times, variances), (strength[..., None] * run.share)[..., None, None], floor
        )
        move = new - run.last
        age = xp.where(total(move * (new - run.trial)) > 0, run.age + 1, 0.0)
        return _Run(new, new + (age / (age + 3))[..., None, None] * move, age, at_most(run.share + _RISE, 1.0))

    share = constant(np.where(np.arange(starts.shape[-3]) < 2, 1.0, _RISE), starts)  # The first two need no search.
    n_steps = _EM_STEPS if starts.shape[-2] * starts.shape[-1] < _MANY_LOADINGS else _EM_STEPS // 2
    ends = repeat(n_steps, step, _Run(starts, starts, full(starts.shape[:-2], 0.0, starts), share)).last
    return _lowest(Expected.at(ends, times, variances).objective(strength[..., None]), ends)


def _n_random(p: int, m: int) -> int:
    return 8 if p * m < _MANY_LOADINGS else 1


def n_starts(p: int, m: int) -> int:
    """In one round."""
    return 2 + 2 * m + 3 * _n_random(p, m)


class _Variations(NamedTuple):
    """The starts of each round, along the first axis."""

    mixtures: Array  # (rounds, starts, m, 3m): of the best factors so far, the sparsest, and the plain fit's.
    seeds: Array  # (rounds, starts, 1, p): a variable that takes over the weakest factor, as in a Heywood case.


@lru_cache(maxsize=16)
def _variations(p: int, m: int) -> _Variations:
    random, identity, count = np.random.default_rng(m), np.eye(m), _n_random(p, m)

    def mixture(best: Any = 0, sparsest: Any = 0, plain: Any = 0) -> np.ndarray:
        return np.hstack([part + 0 * identity for part in (best, sparsest, plain)])

    def turn() -> np.ndarray:
        return np.linalg.qr(random.standard_normal((m, m)))[0]

    def some() -> np.ndarray:
        return random.random((m, 1)) < random.uniform(0.3, 1)

    def round_(is_first: bool) -> list[np.ndarray]:
        without_one = [mixture(best=identity - np.diag(one)) for one in identity]
        leading = [mixture(plain=np.diag(first)) for first in np.tri(m)]
        replaced = [mixture(best=identity - np.diag(one), plain=one[:, None] * turn()) for one in identity]
        turned = [mixture(plain=turn()) if is_first else mixture(best=turn()) for _ in range(count)]
        fewer = [mixture(plain=some() * turn()) if j % 2 else mixture(sparsest=some() * identity) for j in range(count)]
        return [mixture(sparsest=identity), *without_one, *(leading if is_first else replaced), *turned, *fewer]

    variables = np.resize(random.permutation(p), (_ROUNDS, count, 1, 1))
    mixtures = np.array([round_(number == 0) for number in range(_ROUNDS)])
    return _Variations(mixtures, (variables == np.arange(p)).astype(float))


def _seeded(loadings: Array, variances: Array, seeds: Array) -> Array:
    """Copies of ``loadings`` (..., 1, m, p) whose weakest factor is most of one variable's residual instead."""
    xp, squares = namespace(loadings), loadings * loadings
    weakest = xp.argmin(xp.sum(squares, axis=-1), axis=-1)[..., None, None]
    is_weakest = weakest == arange(loadings.shape[-2], loadings)[:, None]
    left = variances - over_factors(xp.where(is_weakest, 0.0, squares))
    return xp.where(is_weakest, seeds * xp.sqrt((1 - _LEAST_LEFT) * xp.abs(left)), loadings)


class PlainLoadings(NamedTuple):
    """Of the fit without a penalty, as rows (..., m, p)."""

    sparsest: Array
    unrotated: Array


def best_start(operator: Operator, strength: Array, floor: Array, first: Array, plain: PlainLoadings) -> Array:
    """Parameters near the best optimum that is found, from the parameters ``first`` and the ``plain`` fit."""
    xp, (m, p) = namespace(first), plain.unrotated.shape[-2:]
    variances = operator.diagonal[..., None, None, :]

    def round_(state: tuple[Array, _Variations]) -> tuple[Array, _Variations]:
        best, table = state
        own = best[..., :-1, :]
        mixed = table.mixtures[0, ...] @ xp.concat([own, plain.sparsest, plain.unrotated], axis=-2)[..., None, :, :]
        loadings = xp.concat([mixed, _seeded(own[..., None, :, :], variances, table.seeds[0, ...])], axis=-3)
        left = xp.maximum(variances - over_factors(loadings * loadings), _LEAST_LEFT * variances)
        starts = xp.concat([best[..., None, :, :], packed(loadings, xp.log(left))], axis=-3)
        return _best_end(operator, strength, floor, starts), _Variations(*(xp.roll(a, -1, axis=0) for a in table))

    return repeat(_ROUNDS, round_, (first, _Variations(*(constant(a, first) for a in _variations(p, m)))))[0]
