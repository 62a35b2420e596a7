"""What ``refit`` repeats beyond the estimator: the way from rows to moments, and an alignment."""

from typing import Any

import numpy as np

from .._arrays.arrays import is_array, is_traced, to_numpy
from .._arrays.workspace import Workspace
from .._input.frames import as_frame
from .._input.tables import Table
from .._model.estimator import Source
from .._moments.chunks import is_chunked
from .._moments.moments import Moments
from .._moments.reading import moments, polychoric, read_rows
from .._report.summary import without_names
from .fitted import F, Fitted, Targets
from .orientation import realign_model, with_factors
from .routes import Job, Sampling


def source_of(given: Moments) -> Source:
    coding = given.internals.coding
    return Source(given.names, (False,) * given.mean.shape[-1] if coding is None else tuple(map(bool, coding.sizes)))


def treatment_of_empty_cells(own: Moments | None, asked: str) -> str:
    """The ``missing`` that the rows behind a fit's ``own`` moments met. A fit of a ``Moments`` was not ``asked``."""
    if own is None:
        return asked
    if own.kind == "sample" or own.internals.listwise:
        return "listwise" if not is_traced(own.n_missing) and to_numpy(own.n_missing).any() else asked
    return "fiml" if own.kind == "em" else "pairwise"


def missing_of_refit(fit: Fitted) -> str:
    """It stays as it was asked for where that leads to the same treatment, so that a refit has the same pytree."""
    asked = fit.internals.recipe.missing
    met = treatment_of_empty_cells(fit.internals.moments, asked)
    is_as_asked = fit.internals.kind == "polychoric" or fit.internals.wls is not None
    return asked if is_as_asked or (asked, met) == ("auto", "fiml") else met


def job_of_refit(fit: Fitted, sampling: Sampling) -> Job:
    chosen = fit.internals.recipe.columns
    return Job(fit.internals.estimator, missing_of_refit(fit), sampling, None, fit.names, chosen, fit.factor_names)


def check_n_columns(width: int, p: int) -> None:
    if width != p:
        raise ValueError(f"`data` has {width} columns, but the fit has {p} variables.")


def own_columns(fit: Fitted, data: Any) -> Table:
    """The columns of ``data`` that the fit has."""
    return read_rows(data, "data", fit.names).chosen(fit.internals.recipe.columns)


def _has_columns(data: Any, source: Source) -> bool:
    frame = None if is_array(data) or isinstance(data, Table) else as_frame(data, "data")
    names = getattr(data, "names", None) if frame is None else list(map(str, frame.columns))
    if names and source.names:
        return set(source.names) <= set(names)
    return (len(names) if names else np.shape(data)[-1]) == len(source.ordinal)


def summarized_alike(fit: Fitted, data: Any, weights: Any, counts: Any) -> Moments | None:
    """The moments of ``data`` as the fit's own were made, where a fit of the rows would not come to the same."""
    own, source, missing = fit.internals.moments, fit.internals.recipe.source, missing_of_refit(fit)
    if own is None or fit.internals.full_information or fit.internals.wls is not None or isinstance(data, Moments):
        return None
    if own.kind != "polychoric" and (is_chunked(data) or (own.kind == "sample" and missing != "listwise")):
        return None
    if source is not None and _has_columns(data, source):
        table, ordinal = read_rows(data, "data", source.names), source.ordinal
    elif own.kind == "polychoric" or (own.kind == "em" and fit.internals.recipe.estimator.method == "ml"):
        table, ordinal = own_columns(fit, data), source_of(own).ordinal
    else:
        return None
    check_n_columns(table.shape[-1], len(ordinal))
    if (coding := own.internals.coding) is not None:
        return polychoric(table, ordinal, weights=weights, counts=counts, empty_cell=coding.empty_cell)
    return moments(table, weights=weights, counts=counts, missing="fiml" if own.kind == "em" else missing)


def aligned_alike(fit: Fitted, new: F) -> F:
    """``new``, aligned as ``fit`` was."""
    targets = fit.internals.alignment
    if not is_traced(targets):
        targets = Targets(*map(to_numpy, targets))
        if not any(target.any() for target in targets):
            return new
    own, other = tuple(fit.loadings.shape[:-2]), tuple(new.loadings.shape[:-2])
    if own and other[-len(own) :] != own:
        if is_traced(targets):
            return new
        raise ValueError(
            f"These fits are aligned, and have batch axes {own}, but `data` has {other}. Refit one member."
        )
    with Workspace(new.loadings, also=targets) as work:
        return with_factors(new, *work.give(realign_model(*work.take((without_names(new.model), targets)))))
