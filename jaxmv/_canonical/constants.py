"""``constant="ignore"`` for a CCA: its errors, and the places of the ignored columns in its result."""

from typing import Any, TypeVar

import numpy as np

from .._arrays.arrays import Array, is_traced, take, to_numpy
from .._arrays.records import updated, with_internals
from .._input.checks import Names, columns
from .._input.tables import Table
from .._moments.constants import constants_of, in_places, moments_in_places, picked
from .._moments.moments import variables_at
from .._moments.observations import Observations
from .fitted import CanonicalPairs, Within
from .scaling import places

Pairs = TypeVar("Pairs", bound=CanonicalPairs)

_CURE = 'Drop it, or pass `constant="ignore"`.'


def constant_error(side: str, names: Names, mask: np.ndarray, option: str | None, after: str = "") -> ValueError:
    """For the constant columns of one block, under this value of the ``option``."""
    cure = _CURE if option == "raise" and not mask.all() else "Drop it."
    return ValueError(
        f"`{side}` is constant in {columns(names, mask)}{after}, and a constant has no correlations. {cure}"
    )


def check_finite_variances(rows: Observations) -> None:
    """Raise for a column of complete rows whose squares overflow. The kernels of wide rows take it for a constant."""
    with np.errstate(all="ignore"):
        variances = [np.nanvar(to_numpy(rows.work.array(block)), axis=-2) for block in rows.blocks]
    rows.check_variances(np.concatenate(variances), rows.totals.n_obs, constant=True)


def check_no_constants(rows: Observations) -> None:
    """Raise for one concrete data set in which ``constant="ignore"`` would leave some columns out, but not all."""
    found, p = constants_of(rows), rows.blocks[0].shape[-1]
    for side, own in (("x", slice(0, p)), ("y", slice(p, None))):
        mask, empty, names = to_numpy(found.mask)[own], to_numpy(found.empty)[own], rows.tables[side].names
        if empty.any() and not mask.all():
            raise ValueError(f"`{side}` has no values at all in {columns(names, empty)}. {_CURE}") from None
        if mask.any() and not mask.all():
            raise constant_error(side, names, mask, "raise") from None


def only_varying(tables: dict[str, Table], kept: np.ndarray) -> dict[str, Table]:
    """With the columns in the mask ``kept``, which runs over all tables but the confounders."""
    blocks, varying = {name: table for name, table in tables.items() if name != "confounds"}, dict(tables)
    for (name, table), own in zip(blocks.items(), places([table.shape[-1] for table in blocks.values()]), strict=True):
        if not kept[own].any():
            raise ValueError(f"Every column of `{name}` is constant or empty, so it has no correlations.")
        varying[name] = picked(table, kept[own])
    return varying


def notes_on_ignored(block: str, names: Names, varies: np.ndarray | None) -> list[str]:
    """What a summary says of one block."""
    if varies is None or varies.all():
        return []
    return [f"Ignored in {block}, as constant or empty: {columns(names, ~varies)}."]


def _with_columns(fit: Pairs, side: str, change: Any) -> Pairs:
    """After ``change(values, axis, value for an ignored column)`` of each field that runs over a block's columns."""
    own = {f"{side}_{name}": -2 for name in ("weights", "loadings", "cross_loadings")} | {f"{side}_mean": -1}
    fit = updated(fit, **{name: change(getattr(fit, name), axis, 0.0) for name, axis in own.items()})
    changed = {}
    for name, fill in ((f"{side}_scale", 1.0), (f"{side}_varies", False), (f"{side}_slopes", 0.0)):
        values = getattr(fit.internals, name)
        changed[name] = None if values is None else change(values, -1, fill)
    if (within := getattr(fit.internals, f"{side}_within")) is not None:
        matrix, components = (None if a is None else change(a, -2, 0.0) for a in within)
        changed[f"{side}_within"] = Within(None if matrix is None else change(matrix, -1, 0.0), components)
    return with_internals(fit, **changed)


def _with_confounders(kept: np.ndarray, fit: CanonicalPairs) -> np.ndarray:
    mean = fit.internals.confound_mean
    return np.pad(kept, (0, 0 if mean is None else mean.shape[-1]), constant_values=True)


def with_all_columns(fit: Pairs, kept: np.ndarray, p: int) -> Pairs:
    """From the fit of the columns in the mask ``kept``, of which the first ``p`` entries are for x."""
    for side, own in zip("xy", np.split(kept, [p]), strict=True):
        fit = _with_columns(fit, side, lambda values, axis, fill, own=own: in_places(values, own, axis, fill))
    if (moments := fit.internals.moments) is None:
        return fit
    return with_internals(fit, moments=moments_in_places(moments, _with_confounders(kept, fit)))


def with_levels(fit: Pairs, levels: Array | None) -> Pairs:
    """The means of any constant columns, which were zero."""
    if levels is None:
        return fit
    p = fit.x_mean.shape[-1]
    return updated(fit, x_mean=fit.x_mean + levels[..., :p], y_mean=fit.y_mean + levels[..., p:])


def columns_used(fit: CanonicalPairs) -> np.ndarray | None:
    """A mask over x and y, for the inference on a fit that ignored some columns; otherwise None."""
    masks = fit.internals.x_varies, fit.internals.y_varies
    if masks[0] is None:
        return None
    if is_traced(masks):
        raise TypeError('Inference on a fit with `constant="ignore"` needs a concrete fit: call it outside jit.')
    used = np.concatenate([to_numpy(mask).reshape(-1, mask.shape[-1]) for mask in masks if mask is not None], axis=-1)
    if (used != used[0]).any():
        raise ValueError("The members of this batch ignore different columns. Take them one at a time.")
    whole_block = not used[0, : fit.x_mean.shape[-1]].any() or not used[0, fit.x_mean.shape[-1] :].any()
    return None if used.all() or whole_block else used[0]


def with_varying_columns(fit: Pairs, kept: np.ndarray) -> Pairs:
    """The inverse of ``with_all_columns``."""
    for side, own in zip("xy", np.split(kept, [fit.x_mean.shape[-1]]), strict=True):
        fit = _with_columns(fit, side, lambda values, axis, _, own=own: take(values, np.flatnonzero(own), axis))
    if (moments := fit.internals.moments) is None:
        return fit
    return with_internals(fit, moments=variables_at(moments, np.flatnonzero(_with_confounders(kept, fit)).tolist()))
