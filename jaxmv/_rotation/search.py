"""The search for the best axes, as ``geometry`` defines them, with the starts as a batch."""

from functools import cache, partial

import numpy as np

from .._arrays.arrays import Array, arange, constant, epsilon, full, namespace, once, pick, total
from .._arrays.derivatives import Step, implicit, stop_gradient
from .._arrays.members import over_members, take_members
from .._solvers.matrix_functions import orthonormalized
from .criteria import Criterion, Custom, Orthomax, Target
from .descent import Reached, Rows, descend
from .geometry import newton_step
from .orthomax import turn_pairs

_MAX_ITER = 3000
_SURVEY_TOLERANCE = 5e-4  # Enough to rank the starts; only the best goes on.
_SURVEY_ITER = 400
_SURVEY_ROWS = 2000  # With over twice as many variables, the starts are ranked on a fixed sample of them.
_APART_FROM = 2000  # Loadings. From here on, starts go a few at a time, to stay in the cache and wait for no other.
_SAME_VALUE = 1e-5
_TIE = 1e-9  # Values this close, relative to the scale, count as equal.


@cache
def generic_rotations(count: int, m: int) -> np.ndarray:
    """Fixed draws from the uniform distribution on orthogonal matrices."""
    q, r = np.linalg.qr(np.random.default_rng(m).standard_normal((count, m, m)))
    return q * np.sign(r.diagonal(0, 1, 2))[:, None, :]


@cache
def _handicaps(count: int) -> np.ndarray:
    """In ties. They rise from zero toward two, and fastest among the first starts."""
    return 2 - 2 / np.arange(1, count + 1)


def _best(ends: Reached, scale: Array | float = 1.0) -> tuple[Reached, Array]:
    """Of starts along the last batch axis: the best one, and how many are as good.

    Later starts have a handicap, so that rounding does not choose among equals. A start that failed is last, and so
    is one that collapsed unless all did.
    """
    xp, tie = namespace(ends.value), (_TIE + 64 * epsilon(ends.value)) * scale
    failed = xp.isnan(ends.value) | ends.collapsed & ~xp.all(ends.collapsed, axis=-1, keepdims=True)
    values = xp.where(failed, xp.inf, ends.value)
    winner = xp.argmin(values + tie * constant(_handicaps(values.shape[-1]), values), axis=-1)
    excess = values - xp.min(values, axis=-1, keepdims=True)
    n_best = xp.sum(xp.astype(excess <= _SAME_VALUE * scale, xp.int32), axis=-1, dtype=xp.int32)
    return Reached(*(pick(a, winner) for a in ends)), n_best


def _with_scale(criterion: Criterion, factors: Array) -> Rows:
    """The scale is about what the criterion changes by for each radian, at axes that are nothing special."""
    xp, m = namespace(factors), factors.shape[-2]
    factors = once(factors)  # XLA would lay them out again for each use.
    rotated = constant(generic_rotations(1, m)[0], factors) @ factors
    gradient = criterion.with_curvature(rotated)[1]
    least = float(xp.finfo(factors.dtype).smallest_normal) ** 0.5  # For loadings that are all zero.
    return Rows(factors, once(total(xp.abs(rotated * gradient)) / m**0.5 + least))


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


def _search(oblique: bool, tol: float, given: tuple[Array, Array], criterion: Criterion) -> tuple[Reached, Array]:
    factors, starts = given
    xp, count, p = namespace(factors), starts.shape[-3], factors.shape[-1]
    sample = factors
    if p > 2 * _SURVEY_ROWS and count > 1 and not isinstance(criterion, Target | Custom):
        chosen = np.sort(np.random.default_rng(0).choice(p, _SURVEY_ROWS, replace=False))
        sample = xp.take(factors, constant(chosen, factors), axis=-1)

    if isinstance(criterion, Orthomax):
        if sample is factors:
            return _best(turn_pairs(criterion, factors, starts, tol, _MAX_ITER))
        leader, n_best = _best(turn_pairs(criterion, sample, starts, _SURVEY_TOLERANCE, _MAX_ITER))
        return _best(turn_pairs(criterion, factors, leader.axes[..., None, :, :], tol, _MAX_ITER))[0], n_best

    rows = _with_scale(criterion, factors)
    axes, n_best = starts[..., 0, :, :], full(rows.scale.shape, 1, factors)
    if count > 1:
        surveyed = rows if sample is factors else _with_scale(criterion, sample)
        leader, n_best = _best(_survey(oblique, criterion, surveyed, starts), surveyed.scale[..., None])
        axes = leader.axes
    best = descend(oblique, criterion, rows, axes, tol, _MAX_ITER)
    if oblique:  # The descent inverts Φ, which costs twice the digits that inverting X would.
        return best._replace(dual=_dual_step(best.dual, best.axes)(best.dual, best.axes)), n_best
    return best._replace(axes=orthonormalized(best.axes)), n_best


def _dual_step(start: Array, axes: Array) -> Step:
    """Newton's step toward X⁻ᵀ."""
    return lambda dual, axes: dual + start - dual @ axes.mT @ start


def search(factors: Array, starts: Array, criterion: Criterion, oblique: bool, tol: float) -> tuple[Reached, Array]:
    """The best end of the ``starts`` (..., count, m, m), and how many are as good.

    Its axes and their dual are differentiable in the ``factors`` (..., m, p) and the criterion.
    """
    frozen, fixed = stop_gradient((factors, criterion))
    size = 8 * starts.shape[-3] * frozen.shape[-2] * frozen.shape[-1]
    solver = partial(_search, oblique, max(tol, (32 if isinstance(criterion, Orthomax) else 8) * epsilon(frozen)))
    best, n_best = over_members(solver, frozen.shape[:-2], (frozen, starts), fixed, size)
    axes = implicit(best.axes, (factors, criterion), partial(newton_step, oblique))
    return best._replace(axes=axes, dual=implicit(best.dual, axes, _dual_step) if oblique else axes), n_best
