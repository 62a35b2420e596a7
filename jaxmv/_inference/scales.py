"""Which items make up each factor's scale, which of them are reversed, and which factor is the general one."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, arange, as_float, constant, eye, is_traced, namespace, outer, to_numpy
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import eigh
from .._fits.fitted import Fitted
from .._input import checks
from .._input.checks import listing
from .._model.model import factor_labels_of
from .._rotation.criteria import Bifactor, Target
from .._structured.layout import layout_of


class Hierarchy(NamedTuple):
    """What a fit's options say of its factors. A broad factor spans the items of others."""

    members: tuple[tuple[bool, ...], ...] | None = None  # (p, m). None: each item goes with its strongest factor.
    broad: tuple[int, ...] = ()
    general: int | None = None  # The broad factor that hierarchical omega is of.
    is_bifactor_rotation: bool = False  # Then the loadings tell the general factor, since `align` may have moved it.
    by_schmid_leiman: bool = False


class Scales(NamedTuple):
    """Floating masks, and signs."""

    keys: Array  # (..., p, m)
    total_keys: Array  # (..., p, 1)
    broad: Array  # (..., m)
    general: Array  # (..., m)


def _spanning(members: np.ndarray) -> np.ndarray:
    """A mask of the factors that have every item of two others, or of the only other one."""
    m = members.shape[1]
    contains = ~(~members.T @ members) & ~np.eye(m, dtype=bool) & members.any(axis=0)
    return contains.sum(axis=1) >= min(2, m - 1)


def _factor_number(fit: Fitted, general: Any) -> int:
    labels = factor_labels_of(fit)
    if not isinstance(general, str) and checks.count("general", general, 0) < len(labels):
        return int(general)
    if general not in labels:
        raise ValueError(
            f"`general` is {general!r}, but the factors are {listing(map(repr, labels))}, numbered from zero."
        )
    return labels.index(general)


def hierarchy_of(fit: Fitted, general: Any) -> Hierarchy:
    """``general`` is the user's choice of a factor, or None."""
    estimator, chosen = fit.internals.recipe.estimator, None if general is None else _factor_number(fit, general)
    table, named = estimator.pattern, () if chosen is None else (chosen,)
    if fit.n_factors == 1:
        return Hierarchy(None if table is None else tuple(map(tuple, table.loadings.tolist())), general=0)
    if table is None:
        criterion = getattr(estimator, "criterion", None)
        is_bifactor = isinstance(criterion, Bifactor)
        if isinstance(criterion, Target) and not is_traced(criterion.target):
            is_bifactor = int(_spanning(to_numpy(criterion.target) != 0).sum()) == 1
        if chosen is not None:
            return Hierarchy(broad=named, general=chosen)
        return Hierarchy(is_bifactor_rotation=is_bifactor, by_schmid_leiman=estimator.oblique and not is_bifactor)
    members = layout_of(table).descendants
    is_higher_order = table.paths[table.p :].any(axis=0)
    is_lower_order = table.paths[table.p :].any(axis=1) & ~is_higher_order
    broad = np.flatnonzero(is_higher_order | (_spanning(members) & ~is_lower_order)).tolist()
    whole = [j for j in broad if (members[:, j] == members.any(axis=1)).all()]
    if chosen is None and len(whole or broad) == 1:
        chosen = (whole or broad)[0]
    return Hierarchy(tuple(map(tuple, members.tolist())), tuple(sorted({*broad, *named})), chosen)


def _signs(values: Array) -> Array:
    return 1 - 2 * as_float(values < 0, values)


def _first_component(correlation: Array) -> Array:
    """Its signs. Unlike the factors', they do not depend on the rotation."""
    return _signs(eigh(correlation)[1][..., -1])


def _most_overlapping(loadings: Array) -> Array:
    """A mask of the factor whose omission leaves the least quartimin. Of two, that is either, so the first."""
    xp, m, squares = namespace(loadings), loadings.shape[-1], loadings * loadings
    overlap = xp.sum(squares.mT @ squares * (1 - eye(m, loadings)), axis=-1) * float(m > 2)
    return as_float(xp.argmax(overlap, axis=-1)[..., None] == arange(m, loadings), loadings)


def scales_of(fit: Fitted, correlation: Array, hierarchy: Hierarchy) -> Scales:
    loadings, factor_correlation, correlation = stop_gradient((fit.loadings, fit.factor_correlation, correlation))
    xp, m = namespace(loadings), fit.n_factors
    broad = constant(np.isin(range(m), hierarchy.broad).astype(float), loadings)
    general = constant(np.array([j == hierarchy.general for j in range(m)], dtype=float), loadings)
    if hierarchy.is_bifactor_rotation:
        broad = general = _most_overlapping(loadings)
    is_broad = broad[..., None, :] > 0
    if hierarchy.members is None:
        strongest = xp.argmax(xp.where(is_broad, -1.0, xp.abs(loadings)), axis=-1)
        members = as_float((strongest[..., None] == arange(m, loadings)) | is_broad, loadings)
    else:
        members = constant(np.array(hierarchy.members, dtype=float), loadings)
    signs = _signs(loadings)
    if hierarchy.broad or hierarchy.is_bifactor_rotation:
        # Beside a general factor, an item can load against its specific factor and still rise with its scale.
        signs = _first_component(correlation[..., None, :, :] * outer(members.mT, members.mT)).mT
        on_broad = xp.sum(loadings * broad[..., None, :], axis=-1, keepdims=True)
        direction = xp.where(is_broad, loadings @ factor_correlation, xp.where(on_broad != 0, on_broad, loadings))
        signs = signs * _signs(xp.sum(members * signs * direction, axis=-2, keepdims=True))
    return Scales(signs * members, _first_component(correlation)[..., None], broad, general)
