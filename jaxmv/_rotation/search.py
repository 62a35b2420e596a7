"""The search for the best axes, as ``geometry`` defines them, with the starts as a batch."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, arange, constant, epsilon, namespace, pick
from .._arrays.derivatives import implicit, stop_gradient
from .._arrays.members import over_members, take_members
from .._solvers.matrix_functions import orthonormalized, root
from .criteria import Criterion, Custom, Orthomax, Target
from .descent import Reached, Rows, descend, inner
from .geometry import measure, newton_step
from .orthomax import turn_pairs

_MAX_ITER = 3000
_SURVEY_TOLERANCE = 5e-4  # Enough to rank the starts; only the best goes on.
_SURVEY_ITER = 400
_SURVEY_ROWS = 2000  # With over twice as many variables, the starts are ranked on a fixed sample of them.
_APART_FROM = 2000  # Loadings. From here on, starts go a few at a time, to stay in the cache and wait for no other.
_SAME_VALUE = 1e-5
_TIE = 1e-9  # Values this close, relative to the scale, count as equal.


class Found(NamedTuple):
    axes: Array
    converged: Array
    collapsed: Array
    n_best: Array


class _Given(NamedTuple):
    factors: Array  # The loadings, (..., m, p).
    starts: Array  # (..., count, m, m).


@cache
def generic_rotations(count: int, m: int) -> np.ndarray:
    """Fixed draws from the uniform distribution on orthogonal matrices."""
    q, r = np.linalg.qr(np.random.default_rng(m).standard_normal((count, m, m)))
    return q * np.sign(r.diagonal(0, 1, 2))[:, None, :]


def _best(ends: Reached) -> tuple[Array, Array, Array]:
    """Of starts along the last batch axis: the best one's axes, whether it converged, and how many are as good.

    The first of those that tie wins, so that rounding does not choose among equals. A start that failed is last, and
    so is one that collapsed unless all did.
    """
    xp = namespace(ends.value)
    failed = xp.isnan(ends.value) | ends.collapsed & ~xp.all(ends.collapsed, axis=-1, keepdims=True)
    values = xp.where(failed, xp.inf, ends.value)
    excess = values - xp.min(values, axis=-1, keepdims=True)
    winner = xp.argmax(xp.astype(excess <= _TIE + 64 * epsilon(values), xp.int32), axis=-1)
    n_best = xp.sum(xp.astype(excess <= _SAME_VALUE, xp.int32), axis=-1, dtype=xp.int32)
    return pick(ends.axes, winner), pick(ends.converged, winner), n_best


def _survey(oblique: bool, criterion: Criterion, rows: Rows, starts: Array) -> Reached:
    """Where each start comes to at a loose tolerance. All starts of all members make one flat batch."""
    xp, (*batch, count, m, _), p = namespace(starts), starts.shape, rows.factors.shape[-1]
    starts = xp.reshape(starts, (-1, m, m))
    rows = Rows(xp.reshape(rows.factors, (-1, m, p)), xp.reshape(rows.scale, (-1,)))
    rows = take_members(rows, arange(starts.shape[0], starts) // count)

    def run(part: tuple[Rows, Array], criterion: Criterion) -> Reached:
        return descend(oblique, criterion, *part, _SURVEY_TOLERANCE, _SURVEY_ITER)

    if m * p < _APART_FROM:
        ends = run((rows, starts), criterion)
    else:
        rows = Rows(*(xp.broadcast_to(a, (starts.shape[0], *a.shape[1:])) for a in rows))
        ends = over_members(run, starts.shape[:1], (rows, starts), criterion, 64 * m * p)
    return Reached(*(xp.reshape(a, (*batch, count, *a.shape[1:])) for a in ends))


def _search(oblique: bool, tol: float, given: _Given, criterion: Criterion) -> Found:
    factors, starts = given
    xp, count, p = namespace(factors), starts.shape[-3], factors.shape[-1]
    sample = factors
    if p > 2 * _SURVEY_ROWS and count > 1 and not isinstance(criterion, Target | Custom):
        chosen = np.sort(np.random.default_rng(0).choice(p, _SURVEY_ROWS, replace=False))
        sample = xp.take(factors, constant(chosen, factors), axis=-1)

    if isinstance(criterion, Orthomax):
        ends = turn_pairs(criterion, sample, starts, tol if sample is factors else _SURVEY_TOLERANCE, _MAX_ITER)
        axes, converged, n_best = _best(ends)
        if sample is not factors:
            axes, converged, _ = _best(turn_pairs(criterion, factors, axes[..., None, :, :], tol, _MAX_ITER))
        return Found(axes, converged, ends.collapsed[..., 0], n_best)

    def with_scale(factors: Array) -> Rows:
        generic = constant(generic_rotations(1, factors.shape[-2])[0], factors)
        moment = measure(criterion, False, generic, factors).moment
        size = inner(moment, moment)
        return Rows(factors, root(size, size > 0))

    rows = with_scale(factors)
    axes, n_best = starts[..., 0, :, :], xp.astype(xp.ones_like(rows.scale), xp.int32)
    if count > 1:
        surveyed = rows if sample is factors else with_scale(sample)
        axes, _, n_best = _best(_survey(oblique, criterion, surveyed, starts))
    best = descend(oblique, criterion, rows, axes, tol, _MAX_ITER)
    return Found(best.axes if oblique else orthonormalized(best.axes), best.converged, best.collapsed, n_best)


def search(factors: Array, starts: Array, criterion: Criterion, oblique: bool, tol: float) -> Found:
    """The best axes reached from ``starts``, differentiable in the factors and the criterion."""
    frozen, fixed = stop_gradient((factors, criterion))
    size = 8 * starts.shape[-3] * frozen.shape[-2] * frozen.shape[-1]
    solver = partial(_search, oblique, max(tol, (32 if isinstance(criterion, Orthomax) else 8) * epsilon(frozen)))
    found = over_members(solver, frozen.shape[:-2], _Given(frozen, starts), fixed, size)
    return found._replace(axes=implicit(found.axes, (factors, criterion), partial(newton_step, oblique)))
