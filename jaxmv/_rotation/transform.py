"""From orthogonal loadings and a rotation's options to its transform: normalisation, starts, promax and order."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    constant,
    diagonal,
    divided,
    epsilon,
    eye,
    full,
    greatest,
    largest,
    namespace,
    once,
    total,
)
from .._arrays.control import any_true, select
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import eigh, inverse, solve
from .._solvers.matrix_functions import polar, root
from .arrangement import by_size, harmless_arrangement, signs
from .criteria import Bifactor, Criterion, Custom, Promax, Target, Varimax
from .descent import COLLAPSE
from .geometry import unit_rows
from .padded import skipping_zeros, value_skipping_zeros
from .search import search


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


@cache
def generic_rotations(count: int, m: int) -> np.ndarray:
    """Fixed draws from the uniform distribution on orthogonal matrices."""
    q, r = np.linalg.qr(np.random.default_rng(m).standard_normal((count, m, m)))
    return q * np.sign(r.diagonal(0, 1, 2))[:, None, :]


def _starts(loadings: Array, criterion: Criterion, settings: Settings, anchor: Array | None) -> tuple[Array, Array]:
    """Starting axes, and generic ones. Both are relative to the principal axes, so no rotation of the input matters."""
    xp, m = namespace(loadings), loadings.shape[-1]
    gram = loadings.mT @ loadings
    principal = eigh(gram)[1]
    principal = (principal * signs(loadings @ principal)[..., None, :]).mT[..., None, :, :]
    starts = constant(generic_rotations(settings.n_starts, m), loadings) @ principal
    generic = starts[..., 0, :, :]
    if anchor is not None:
        products = anchor.mT @ loadings
        ridge = (epsilon(gram) ** 0.5 * largest(gram, (-2, -1)))[..., None, None]
        near = unit_rows(solve(anchor.mT @ anchor + ridge * eye(m, gram), products + ridge * eye(m, gram)))
        near = select(xp.isfinite(total(near)), near, generic) if settings.oblique else polar(products)
        return near[..., None, :, :], generic
    if isinstance(criterion, Target):
        near = polar(xp.where(xp.isnan(criterion.target), 0.0, criterion.target).mT @ loadings)
        starts = xp.concat([near[..., None, :, :], starts[..., 1:, :, :]], axis=-3)
    return starts, generic


def _empty_share(like: Array) -> float:
    """The mean share of the communalities under which a factor counts as empty."""
    return max(1e-7, 100 * epsilon(like)) / 2


def _told_apart(loadings: Array) -> Array:
    """Varimax is flat on rows that are all alike, as when all factors but one are empty. Rows of rank one are
    therefore given different lengths, which makes it keep that factor whole."""
    xp, frozen, p = namespace(loadings), stop_gradient(loadings), loadings.shape[-2]
    gram = frozen.mT @ frozen
    alike = total(gram * gram) > (1 - 2 * _empty_share(gram)) * xp.sum(diagonal(gram), axis=-1) ** 2
    if not any_true(alike):
        return loadings
    return loadings * (1 + as_float(once(alike), gram)[..., None, None] * constant(np.arange(p)[:, None] % 2.0, gram))


def _row_lengths(loadings: Array) -> Array:
    """As a column. A row that is zero but for rounding counts as of length one."""
    squares = namespace(loadings).sum(loadings * loadings, axis=-1, keepdims=True)
    seen = stop_gradient(squares)
    return root(squares, seen > (8 * epsilon(seen)) ** 2 * greatest(seen, -2)[..., None])


def _promax(loadings: Array, criterion: Promax) -> Array:
    """An empty factor takes no part: a regression on it would blow its rounding up into a copy of another factor."""
    xp, squares = namespace(loadings), stop_gradient(loadings) ** 2
    communalities = xp.sum(squares, axis=-1, keepdims=True)
    shares = squares / xp.where(communalities > 0, communalities, 1.0)
    unused = xp.mean(shares, axis=-2, keepdims=True) <= _empty_share(squares)
    loadings = xp.where(unused, 0.0, loadings)
    target = loadings if criterion.variant == "stats" else loadings / _row_lengths(loadings)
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
    """The best of the starts, with its factors in any order, and without its value."""
    xp, oblique = namespace(loadings), settings.oblique
    starts, generic = _starts(stop_gradient(loadings), stop_gradient(criterion), settings, anchor)
    if settings.normalize and isinstance(criterion, Varimax):
        loadings = _told_apart(loadings)
    if settings.padded:
        criterion = skipping_zeros(criterion, oblique)
    identity = eye(loadings.shape[-1], generic)
    factors = identity @ loadings.mT  # The product lays each factor's loadings side by side in memory.
    axes, converged, collapsed, n_best = search(factors, starts, generic, criterion, oblique, settings.tol)
    if oblique:
        return Rotated(inverse(axes), axes @ axes.mT, None, converged, collapsed, n_best)
    return Rotated(axes.mT, identity + xp.zeros_like(generic), None, converged, collapsed, n_best)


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
    """Rotate orthogonal ``loadings``; with an ``anchor``, from the one start that is nearest to those loadings."""
    xp, m = namespace(loadings), loadings.shape[-1]
    normalized, lengths = loadings, None
    if settings.normalize:
        lengths = _row_lengths(loadings)
        normalized = divided(loadings, lengths)
        anchor = None if anchor is None else anchor / stop_gradient(lengths)

    if m == 1:
        found = _of_one_factor(normalized, criterion, settings.n_starts)
    elif isinstance(criterion, Promax):
        varimax = _searched(normalized, Varimax(), settings._replace(oblique=False), anchor)
        found = _with_promax(loadings, varimax, criterion)
    else:
        found = _searched(normalized, criterion, settings, anchor)

    rotated = normalized @ found.transform
    order = _arrangement(*stop_gradient((rotated if lengths is None else rotated * lengths, rotated, criterion)))
    correlation = found.factor_correlation
    if settings.oblique:
        identity = eye(m, order)
        correlation = order.mT @ correlation @ order * (1 - identity) + identity
    is_valid = xp.isfinite(total(stop_gradient(found.transform))) & ~found.collapsed
    return found._replace(
        transform=found.transform @ order,
        factor_correlation=correlation,
        value=_value(criterion, settings, rotated),
        converged=found.converged & is_valid,
    )
