"""From orthogonal loadings and a rotation's options to its transform: normalisation, starts, promax and order."""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    constant,
    epsilon,
    eye,
    full,
    largest,
    namespace,
    total,
)
from .._arrays.control import any_true, select
from .._arrays.derivatives import rsqrt, stop_gradient
from .._arrays.linalg import eigh, inverse, solve
from .._solvers.matrix_functions import polar
from .arrangement import by_size, harmless_arrangement, signs
from .criteria import Bifactor, Criterion, Custom, Orthomax, Promax, Target, Varimax
from .descent import COLLAPSE
from .geometry import unit_rows
from .orthomax import at_unit_scale
from .padded import skipping_zeros, value_skipping_zeros
from .search import generic_rotations, search


class Settings(NamedTuple):
    """The options of a rotation that shape its computation."""

    oblique: bool
    normalize: bool
    n_starts: int
    tol: float = 1e-10  # On the gradient, relative to the criterion's own scale.
    padded: bool = False  # Whether rows of zeros only hold places, and are no variables.


class Rotated(NamedTuple):
    transform: Array
    factor_correlation: Array
    value: Array
    converged: Array
    collapsed: Array
    n_best: Array


def unrotated(loadings: Array) -> Rotated:
    """The identity, as a rotation of ``loadings``."""
    xp, like = namespace(loadings), stop_gradient(loadings)
    batch, m = like.shape[:-2], like.shape[-1]
    identity = eye(m, like) + xp.zeros_like(like[..., :1, :1])
    return Rotated(identity, identity, *(full(batch, value, like) for value in (float("nan"), True, False, 0)))


def _starts(factors: Array, criterion: Criterion, settings: Settings, anchor: Array | None) -> Array:
    """Starting axes, (..., count, m, m): the ones nearest to an ``anchor``, or else generic ones."""
    xp, (*batch, m, _), count = namespace(factors), factors.shape, settings.n_starts
    starts = xp.broadcast_to(constant(generic_rotations(count, m), factors), (*batch, count, m, m))
    if anchor is not None and not settings.oblique:
        return polar(anchor.mT @ factors.mT)[..., None, :, :]
    if anchor is not None:
        # The ridge gives an empty factor, which is last in the anchor, the least of the principal axes.
        ridge = epsilon(factors) ** 0.5 * largest(factors @ factors.mT, (-2, -1))[..., None, None] * eye(m, factors)
        near = unit_rows(solve(anchor.mT @ anchor + ridge, anchor.mT @ factors.mT + xp.flip(ridge, axis=-1)))
        return select(xp.isfinite(total(near)), near, starts[..., 0, :, :])[..., None, :, :]
    if isinstance(criterion, Target):
        target = stop_gradient(criterion.target)
        near = polar(xp.where(xp.isnan(target), 0.0, target).mT @ factors.mT)
        return xp.concat([near[..., None, :, :], starts[..., 1:, :, :]], axis=-3)
    return starts


def _empty_share(like: Array) -> float:
    """The mean share of the communalities under which a factor counts as empty."""
    return max(1e-7, 100 * epsilon(like)) / 2


def _told_apart(factors: Array, variances: Array) -> Array:
    """Varimax is flat on variables that are all alike, as when all factors but one are empty. They are then given
    different lengths, which makes it keep that factor whole. ``variances`` are those of the principal axes, rising."""
    alike = variances[..., -2] < _empty_share(variances) * variances[..., -1]
    if not any_true(alike):
        return factors
    every_other = constant(np.arange(factors.shape[-1]) % 2.0, variances)
    return factors * (1 + as_float(alike, variances)[..., None, None] * every_other)


def _inverse_lengths(loadings: Array) -> Array:
    """Of the rows, as a column. A row that is zero but for rounding counts as of length one."""
    xp, size = namespace(loadings), largest(stop_gradient(loadings), (-2, -1))[..., None, None]
    squares = xp.sum(loadings * loadings, axis=-1, keepdims=True)
    return rsqrt(squares + as_float(stop_gradient(squares) <= (8 * epsilon(size) * size) ** 2, size))


def _promax(loadings: Array, criterion: Promax) -> Array:
    """An empty factor takes no part: a regression on it would blow its rounding up into a copy of another factor."""
    xp, squares = namespace(loadings), stop_gradient(loadings) ** 2
    communalities = xp.sum(squares, axis=-1, keepdims=True)
    shares = squares / xp.where(communalities > 0, communalities, 1.0)
    unused = xp.mean(shares, axis=-2, keepdims=True) <= _empty_share(squares)
    loadings = xp.where(unused, 0.0, loadings)
    target = loadings if criterion.variant == "stats" else loadings * _inverse_lengths(loadings)
    loadings = target if criterion.variant == "psych" else loadings
    frozen = stop_gradient(target)
    sign = xp.sign(frozen)
    size = xp.where(frozen == 0, 1.0, sign * target / largest(frozen, (-2, -1))[..., None, None])
    gram = loadings.mT @ loadings
    empty = eye(frozen.shape[-1], frozen) * as_float(unused, frozen)
    transform = solve(gram + empty, loadings.mT @ (sign * size**criterion.power) + empty)
    back = inverse(transform)
    return transform * xp.sqrt(xp.sum(back * back, axis=-1))[..., None, :]


def _arrangement(loadings: Array, normalized: Array, criterion: Criterion) -> Array:
    """The conventional order and signs, as far as the criterion is indifferent to them."""
    xp, m = namespace(loadings), loadings.shape[-1]
    if isinstance(criterion, Target):
        signed = xp.any(xp.abs(criterion.target) > 0, axis=-2)
        return xp.where(signed, eye(m, loadings), by_size(loadings, m))
    if not isinstance(criterion, Custom):
        return by_size(loadings, int(isinstance(criterion, Bifactor)))
    value, gradient = criterion.value_and_gradient(normalized)
    noise = 64 * epsilon(value) * (xp.abs(value) + total(xp.abs(gradient * normalized)))
    return harmless_arrangement(loadings, lambda options: criterion(normalized @ options) <= value + noise)


def _of_one_factor(loadings: Array, criterion: Criterion, n_starts: int) -> Rotated:
    """It can only be reflected, which most criteria do not notice."""
    result = unrotated(loadings)
    result = result._replace(n_best=result.n_best + n_starts)
    if not isinstance(criterion, Target | Custom):
        return result
    kept, flipped = stop_gradient((criterion(loadings), criterion(-loadings)))
    return result._replace(transform=select(flipped < kept, -result.transform, result.transform))


def _searched(loadings: Array, criterion: Criterion, settings: Settings, anchor: Array | None) -> Rotated:
    """The best of the starts, with its factors in any order, and without its value.

    The search turns the principal axes, with their conventional signs, so no rotation of the input matters.
    """
    xp, frozen, oblique = namespace(loadings), stop_gradient(loadings), settings.oblique
    variances, principal = eigh(frozen.mT @ frozen)
    factors = principal.mT @ loadings.mT
    sign = signs(factors.mT)[..., None]
    factors = sign * factors

    starts = _starts(stop_gradient(factors), criterion, settings, anchor)
    if settings.normalize and isinstance(criterion, Varimax):
        factors = _told_apart(factors, variances)
    if not settings.normalize and not oblique and isinstance(criterion, Orthomax):
        factors = at_unit_scale(factors)
    if settings.padded:
        criterion = skipping_zeros(criterion, oblique)
    best, n_best = search(factors, starts, criterion, oblique, settings.tol)
    transform = principal @ (sign * best.dual.mT)
    correlation = best.axes @ best.axes.mT if oblique else eye(frozen.shape[-1], frozen) + xp.zeros_like(principal)
    return Rotated(transform, correlation, None, best.converged, best.collapsed, n_best)


def _with_promax(loadings: Array, varimax: Rotated, criterion: Promax) -> Rotated:
    transform = varimax.transform @ _promax(loadings @ varimax.transform, criterion)
    axes = inverse(transform)
    collapsed = total(stop_gradient(transform) ** 2) > COLLAPSE
    return varimax._replace(transform=transform, factor_correlation=axes @ axes.mT, collapsed=collapsed)


def _value(criterion: Criterion, settings: Settings, rotated: Array) -> Array:
    if isinstance(criterion, Promax):
        return full(rotated.shape[:-2], float("nan"), stop_gradient(rotated))
    return value_skipping_zeros(criterion, settings.oblique, rotated) if settings.padded else criterion(rotated)


def find_rotation(loadings: Array, criterion: Criterion, settings: Settings, anchor: Array | None = None) -> Rotated:
    """Rotate orthogonal ``loadings``; with an ``anchor``, from the one start that is nearest to those loadings.

    Cells that are not finite are kept out of the search and of its derivative, and it has then not converged.
    """
    xp, m, given = namespace(loadings), loadings.shape[-1], stop_gradient(loadings)
    is_finite = xp.isfinite(given)
    normalized = loadings = xp.where(is_finite, loadings, 0.0)
    if settings.normalize:
        weights = _inverse_lengths(loadings)
        normalized = loadings * weights
        anchor = None if anchor is None else anchor * stop_gradient(weights)

    if m == 1:
        found = _of_one_factor(normalized, criterion, settings.n_starts)
    elif isinstance(criterion, Promax):
        varimax = _searched(normalized, Varimax(), settings._replace(oblique=False), anchor)
        found = _with_promax(loadings, varimax, criterion)
    else:
        found = _searched(normalized, criterion, settings, anchor)

    rotated = normalized @ found.transform
    order = _arrangement(given @ stop_gradient(found.transform), *stop_gradient((rotated, criterion)))
    correlation = found.factor_correlation
    if settings.oblique:
        identity = eye(m, order)
        correlation = order.mT @ correlation @ order * (1 - identity) + identity
    is_valid = xp.all(is_finite, axis=(-2, -1)) & xp.isfinite(total(stop_gradient(found.transform))) & ~found.collapsed
    return found._replace(
        transform=found.transform @ order,
        factor_correlation=correlation,
        value=_value(criterion, settings, rotated),
        converged=found.converged & is_valid,
    )
