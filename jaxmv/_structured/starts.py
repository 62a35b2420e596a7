"""Where the search for a measurement model begins, and which signs its factors end with. All is in ``Units``."""

from functools import lru_cache

import numpy as np

from .._arrays.arrays import (
    Array,
    arange,
    as_float,
    at_least,
    constant,
    diagonal,
    eye,
    namespace,
    outer,
    pick,
    scatter_sum,
    take,
)
from .._arrays.control import any_true, repeat
from .layout import Layout
from .matrices import Matrices, with_zero
from .pooled import newton_step
from .units import TYPICAL_LOADING, Units

N_NEAR_STARTS = 5  # The first guess, and multiples of it.
N_STARTS = 41  # With the far ones, which set each factor at one variable.
_SHRUNK = 0.85  # A factor's loadings against those of a composite, which holds unique parts too.
_LEAST_SCALE = 0.1  # Of a factor against its markers. A marker that seems weaker may only be badly guessed.


def _tie_breaks(p: int, like: Array) -> Array:
    """A column that favours the earlier variables by more than rounding."""
    return constant(np.linspace(1e-4, 1e-6, p)[:, None], like)


def _composites(indicators: np.ndarray, correlation: Array, anchors: Array | None) -> tuple[Array, Array]:
    """Loadings on each factor alone, and the factors' correlations.

    Each factor is a few power steps on its own ``indicators``, begun at the one that correlates most with them.
    But a factor is a variable itself if its column of ``anchors`` (..., p, m) marks one.
    """
    xp, free = namespace(correlation), constant(indicators.astype(float), correlation)
    strength = free * ((correlation * correlation) @ free + _tie_breaks(len(indicators), free))
    vectors = as_float(strength == xp.max(strength, axis=-2, keepdims=True), free)

    def power_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        pushed = free * (correlation @ state[0])
        sizes = xp.sqrt(xp.sum(pushed * pushed, axis=-2, keepdims=True))
        return pushed / sizes, sizes

    vectors, sizes = repeat(4, power_step, (vectors, vectors[..., :1, :]))
    loadings = _SHRUNK * vectors * xp.sqrt(sizes)
    if anchors is not None:
        is_anchored = xp.any(anchors, axis=-2, keepdims=True)
        vectors = xp.where(is_anchored, as_float(anchors, vectors), vectors)
    covariances = vectors.mT @ correlation
    if anchors is not None:
        loadings = xp.where(is_anchored, _SHRUNK * free * covariances.mT, loadings)
    between = covariances @ vectors
    return loadings, between / xp.sqrt(outer(diagonal(between), diagonal(between)))


def _factor_scales(layout: Layout, units: Units, paths: Array, variances: Array, alone: Array) -> Array:
    """The signed standard deviations that bring factors of unit variance nearest to the fixed values."""
    xp, (p, m), positions = namespace(paths), layout.table.shape, layout.positions
    places = np.vstack([positions.loadings[:p, :m], positions.higher_order[:m, :m]])
    is_fixed = (layout.fixed[0] != 0).astype(float)
    markers = take(units.offset[..., 0, :] * constant(is_fixed, paths), places, -1)  # type: ignore[index]
    has_marker = constant(is_fixed[places].any(axis=0), paths)
    has_variance = constant(is_fixed[layout.variance_rows[p:]] > 0, paths)
    scales = first = xp.where(
        xp.sum(alone * constant(layout.first_indicators, paths), axis=-2) < 0, -1.0, xp.ones_like(variances)
    )
    for _ in range(layout.depth + 1):
        indicators = xp.concat([xp.ones_like(alone[..., 0]), scales], axis=-1)[..., None]
        fitted = xp.sum(paths * indicators * markers, axis=-2) / (xp.sum(markers * markers, axis=-2) + 1e-20)
        fitted = xp.where(has_marker, fitted, first)
        size = xp.where(has_variance, 1 / xp.sqrt(variances), at_least(xp.abs(fitted), _LEAST_SCALE))
        scales = xp.where(fitted < 0, -size, size)
    return scales


def first_guess(layout: Layout, units: Units, correlation: Array, anchors: Array | None = None) -> Array:
    """From the groups' common ``correlation``. Intercepts are left at their origin."""
    xp, table, (head, tail, _, is_covariance) = namespace(correlation), layout.table, layout.ends
    (p, m), higher = table.shape, table.paths[table.p :]
    alone, between = _composites(layout.descendants, correlation, anchors)
    shares = table.loadings / np.sqrt(np.maximum(table.loadings.sum(axis=1, keepdims=True), 1))
    paths, identity = alone * constant(shares, alone), eye(m, alone)
    covary = layout.is_ever_free[layout.positions.factor_covariances[:m, :m]] & ~np.eye(m, dtype=bool)
    covariances = between * constant(0.8 * covary * ~np.logical_or.outer(*[higher.any(axis=1)] * 2), alone) + identity
    uniquenesses = xp.abs(1 - xp.sum(paths @ covariances * paths, axis=-1)) + 0.02
    if not layout.is_scale_free:
        above = between * constant(TYPICAL_LOADING * higher / np.maximum(higher.sum(axis=1, keepdims=True), 1), alone)
        variances = 1 - xp.sum(above * above, axis=-1)
        paths, covariances = xp.concat([paths, above], axis=-2), covariances + identity * (variances[..., None] - 1)
        scales = _factor_scales(layout, units, paths, variances, alone)
        paths = paths * outer(xp.concat([xp.ones_like(uniquenesses), scales], axis=-1), 1 / scales)
        covariances = covariances * outer(scales, scales)
    parts = [xp.reshape(a, (*a.shape[:-2], -1)) for a in (paths, covariances)]
    guesses = xp.concat([*parts, uniquenesses, 0 * uniquenesses[..., :1]], axis=-1)
    n_paths = parts[0].shape[-1]
    places = np.where(layout.is_uniqueness, n_paths + m * m + head, guesses.shape[-1] - 1)
    places = np.where(is_covariance & (head >= p), n_paths + (head - p) * m + tail - p, places)
    places = np.where(layout.is_loading, head * m + tail - p, places)
    return take(guesses, places[layout.first_row], -1)


def with_nearest_means(layout: Layout, units: Units, x: Array, means: Array) -> Array:
    """``x`` with the intercepts that best give the groups' ``means``, which are linear in them."""
    xp, which = namespace(x), layout.directions
    tangents = Matrices.of(layout, units.values(layout, x)).tangents()
    effects = take(tangents.columns[..., :-1, :], which.a, -1) * constant(layout.is_intercept[layout.moving] * 1.0, x)
    gaps = tangents.covariance[..., :-1, -1] - means
    gradient = units.gradient(layout, (gaps[..., None, :] @ effects)[..., 0, :])
    slopes = effects * units.slopes(layout, xp.ones_like(x))[..., None, :]
    is_intercept = xp.broadcast_to(constant(layout.of_parameters(layout.is_intercept), x), x.shape)
    return x + newton_step(layout, slopes.mT @ slopes, gradient, is_intercept)


@lru_cache(maxsize=64)
def _near_starts(layout: Layout) -> np.ndarray:
    """Multipliers of the first guess: other sizes of loadings, a few other signs, and weaker correlations.

    The last has larger variances, in case fixed covariances leave the others no positive definite Σ.
    """
    random, loadings = np.random.default_rng(0), layout.of_parameters(layout.is_loading)
    shape = (N_NEAR_STARTS - 1, loadings.sum())
    multipliers = np.ones((N_NEAR_STARTS, layout.table.n_free))
    multipliers[1:, loadings] = random.uniform(0.3, 1.1, shape) * random.choice([-1, 1, 1, 1, 1], shape)
    multipliers[1:, layout.of_parameters(layout.is_pair)] = random.random((N_NEAR_STARTS - 1, 1))
    if layout.fixed[:, :-2][:, layout.is_pair].any():
        multipliers[-1, layout.of_parameters(layout.is_variance)] = 30
    return multipliers


@lru_cache(maxsize=64)
def _anchors(layout: Layout) -> np.ndarray:
    """(starts, m): the variable at which each start sets each factor. The near starts have p, which is none.

    The far ones are of three kinds: an indicator of each factor, any variable for each, and one variable for all.
    The last finds minima at which several factors describe one cluster.
    """
    random, (p, m), count = np.random.default_rng(0), layout.table.shape, N_STARTS - N_NEAR_STARTS

    def in_turn(variables: np.ndarray) -> np.ndarray:
        rounds = [random.permutation(variables) for _ in range(count // len(variables) + 1)]
        return np.concatenate(rounds)[: count // 3]

    anchors = np.full((N_STARTS, m), p)
    own, any_variable, shared = np.split(anchors[N_NEAR_STARTS:], 3)
    for factor, indicators in enumerate(layout.descendants.T):
        own[:, factor] = in_turn(np.flatnonzero(indicators))
        any_variable[:, factor] = in_turn(np.arange(p))
    shared[:] = in_turn(np.arange(p))[:, None]
    return anchors


def _nearest_to_others(layout: Layout, correlation: Array) -> Array:
    """Anchors for the first far start: each factor's indicator that correlates most with the variables outside it.

    Near duplicates in two factors can take both for themselves, which few other starts would find.
    """
    xp, is_own = namespace(correlation), constant(layout.descendants * 1.0, correlation)
    strength = is_own * ((correlation**2) ** 4 @ (1 - is_own) + _tie_breaks(layout.table.p, correlation))
    return strength == xp.max(strength, axis=-2, keepdims=True)


def numbered_start(layout: Layout, units: Units, correlation: Array, number: Array) -> Array:
    """For each member of a flat batch, one of the ``N_STARTS``. Number 0 is the ``first_guess``."""
    if not any_true(number > 0):
        return first_guess(layout, units, correlation)
    xp, variables = namespace(correlation), arange(layout.table.p, correlation)

    def row_of(table: np.ndarray) -> Array:
        rows, index = constant(table, correlation), xp.astype(number, variables.dtype)
        return xp.take(rows, index, axis=0) if number.ndim else pick(rows, index)

    multipliers = np.vstack([_near_starts(layout), np.ones((N_STARTS - N_NEAR_STARTS, layout.table.n_free))])
    anchors = variables[:, None] == row_of(_anchors(layout))[..., None, :]
    anchors = xp.where((number == N_NEAR_STARTS)[..., None, None], _nearest_to_others(layout, correlation), anchors)
    return first_guess(layout, units, correlation, anchors) * row_of(multipliers)


def with_usual_signs(layout: Layout, units: Units, x: Array, like: Array | None = None) -> Array:
    """``x`` with its factors reflected, where the constraints allow: by convention, or to agree with another."""
    xp, (p, m), (sets, ends, deciding) = namespace(x), layout.table.shape, layout.reflections
    if (ends == len(sets)).all():
        return x

    def effects(x: Array) -> Array:
        return Matrices.of(layout, units.values(layout, x), with_residuals=False).effects[..., :p, :m]

    sums = xp.sum(effects(x) * (constant(deciding, x) if like is None else effects(like)), axis=-2)
    sums = xp.reshape(sums, (*x.shape[:-1], -1))
    if (sets != np.arange(len(sets))).any():
        sums = scatter_sum(constant(sets, sums), sums, len(sets))
    turns = take(with_zero(sums), ends, -1) < 0
    return xp.where(turns[..., 0, :] != turns[..., 1, :], -x, x)
