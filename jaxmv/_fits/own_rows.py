"""The rows that a factor fit was made from, when they are passed again. They are known by their moments."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from .._arrays.arrays import epsilon, is_traced, namespace, outer, to_numpy
from .._arrays.records import by_member
from .._arrays.workspace import Workspace
from .._input.checks import batch_shape, listing
from .._input.design import Columns, Design, read_design, set_apart, shown
from .._input.tables import Table
from .._moments.coding import Coding
from .._moments.groups import as_incomplete, split
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._moments.pairwise import observed_margins, shared_rows
from .._moments.reading import polychoric_moments
from .._moments.sample import standardized
from .._report.summary import whole, without_names
from .fitted import Fitted, of_first_group
from .repetition import check_n_columns, own_columns
from .routes import Sampling

T = TypeVar("T")

# In units of 1/√n, the standard error of a correlation. Another sample differs by several.
_ROUNDED = 0.01  # Above what printing the rows to three decimals does.
_OTHER_COLUMNS = 3.0  # For EM's estimates that also drew on columns which the fit left out.

_FLAT = 1e-5  # A standard deviation in a pair's own rows, as a share of the column's, that is only rounding.


def read_same_groups(table: Table, groups: Any, clusters: Any, labels: tuple[Any, ...]) -> Design:
    if (design := read_design(table, groups, clusters)).labels != labels:
        found, own = (listing(map(shown, each)) for each in (design.labels, labels))
        raise ValueError(f"`groups` has the labels {found}, but the fit's are {own}.")
    return design


def set_design_apart(
    rows: tuple[Any, ...], sampling: Sampling, named: Columns, *, grouped: bool, clustered: bool
) -> tuple[Any, Any, Any]:
    """The data, groups and clusters. Those that the fit was given by the names of columns are looked for in those."""
    if len(rows) != 1 or isinstance(rows[0], Moments):
        raise TypeError("Give the rows of this fit as one table.")
    groups, clusters = named.unless_given(sampling.groups, sampling.clusters)
    if (groups is None) == grouped:
        raise TypeError("Pass the fit's `groups` again with its rows." if grouped else "This fit has no `groups`.")
    if clusters is None and clustered:
        raise TypeError("Pass the fit's `clusters` again with its rows.")
    return set_apart(rows[0], groups, clusters)


def read_own_table(fit: Fitted, rows: tuple[Any, ...], sampling: Sampling) -> tuple[Table, Design]:
    named, labels, clustered = fit.internals.recipe.named, fit.internals.recipe.labels, fit.internals.clustered
    data, groups, clusters = set_design_apart(rows, sampling, named, grouped=bool(labels), clustered=clustered)
    table = own_columns(fit, data)
    check_n_columns(table.shape[-1], fit.loadings.shape[-2])
    return table, read_same_groups(table, groups, clusters, labels)


def for_each_member(function: Callable[..., T], *fits: Fitted) -> T:
    """``by_member`` on the host, for the caller."""
    batch = tuple(of_first_group(fits[0], fits[0].n_obs).shape)
    with Workspace(fits[0].n_obs, also=fits, host=True) as work, np.errstate(all="ignore"):
        return work.give(by_member(function, batch, *work.take(tuple(map(without_names, fits)))))


def member_of(rows: Observations, index: tuple[int, ...]) -> Observations:
    """Those of one member of a batch of fits, whose first axes the rows may lack."""
    return rows.member(index[len(index) - len(rows.batch) :]) if rows.batch else rows


def check_batch(rows: Observations, batch: tuple[int, ...]) -> None:
    if batch_shape(rows=rows.batch, fit=batch) != batch:
        raise ValueError(f"The rows have batch axes {rows.batch}, but the fit has {batch}.")


def own_observations(fit: Fitted, rows: tuple[Any, ...], sampling: Sampling) -> Observations:
    """On the host. Whether they give the fit's moments is not yet checked."""
    table, design = read_own_table(fit, rows, sampling)
    read = Observations.read({"data": table}, sampling.weights, sampling.counts, also=fit, host=True)
    check_batch(read, tuple(of_first_group(fit, fit.n_obs).shape))
    return dataclasses.replace(read, design=design)


def refuse_rowless(rows: tuple[Any, ...], sampling: Sampling) -> None:
    described = sampling.weights, sampling.counts, sampling.groups, sampling.clusters
    if not rows and any(given is not None for given in described):
        raise TypeError("`weights`, `counts`, `groups` and `clusters` go with the rows.")


def refuse_new_clusters(fit: Any, clusters: Any) -> None:
    """For a result that follows from what the fit kept of its rows, and so would pass over them."""
    if clusters is not None and not fit.internals.clustered:
        raise TypeError(
            "This fit took its rows to be independent. Give `clusters` to `efa` or `cfa` too, or to `fit_structure`."
        )


def resolved_groups(rows: Observations, missing: str) -> list[Observations]:
    """Each group's rows, as a fit uses them."""
    parts = [part.resolve(missing)[0] for part in split(rows)]
    return list(map(as_incomplete, parts)) if any(part.empty is not None for part in parts) else parts


def _has_correlations(values: np.ndarray) -> bool:
    """Whether every column varies, also within the rows that it shares with each other column."""
    if not (np.fmax.reduce(values, initial=-np.inf) > np.fmin.reduce(values, initial=np.inf)).all():
        return False
    if not np.isnan(values).any():
        return True
    ones = np.ones(len(values))
    with np.errstate(all="ignore"):
        seen, _, _, z = observed_margins(values, ones)
        return bool((shared_rows(z, seen, ones).spreads > _FLAT).all())


def latent_moments(rows: Observations, counts: Any, coding: Coding) -> Moments | None:
    """Polychoric moments of the tables side by side, with the options behind ``coding``; None if there are none."""
    joined = Observations.read({"x": Table(rows.values)}, rows.weights, counts, host=True)
    relative, _, _, n_obs = joined.totals
    present = joined.values if relative is None else joined.values[relative > 0]
    if not (n_obs >= 2 and _has_correlations(present)):
        return None
    return polychoric_moments(joined, np.array(coding.sizes) > 0, coding.empty_cell)[0]


def agree(seen: np.ndarray, known: np.ndarray, tolerance: Any) -> bool:
    return bool(((np.abs(seen - known) <= tolerance) | np.isnan(seen) & np.isnan(known)).all())


def _same_moments(seen: Moments, known: Moments, tolerance: float, rounding: float) -> bool:
    seen, known = jax.tree.map(to_numpy, (seen, known))
    scale = standardized(known.covariance)[1]
    offset = rounding * np.abs(known.mean)
    mean_unknown = not known.mean.any()  # As from a published matrix.
    same_mean = mean_unknown or agree(seen.mean, known.mean, tolerance * scale + offset)
    return same_mean and agree(seen.covariance, known.covariance, tolerance * outer(scale, scale))


def tolerance_of_correlations(n_obs: float, rounding: float) -> float:
    """How far those of a fit's own rows may be from the fit's, where either was rounded to the unit ``rounding``."""
    return max(_ROUNDED / n_obs**0.5, rounding**0.5)


def rounding_of(rows: Observations) -> float:
    """The coarsest rounding unit that the rows have been through."""
    values = [table.values for table in rows.tables.values()]
    return max([rows.work.epsilon, *(epsilon(a) for a in values if namespace(a).isdtype(a.dtype, "real floating"))])


def has_moments(rows: Observations, known: Moments, missing: str, fit_eps: float, *, of_more_columns: bool) -> bool:
    """Whether concrete rows give the ``known`` moments, which may be a part of those ``of_more_columns``."""
    if known.internals.coding is not None:
        seen = latent_moments(rows, rows.counts, known.internals.coding)
    else:
        seen = rows.estimate(missing, saturate=known.internals.converged is not None)[0]
    n_obs = float(to_numpy(known.n_obs))
    if seen is None or not abs(float(to_numpy(seen.n_obs)) - n_obs) <= 1e-4 * n_obs:
        return False
    rounding = max(fit_eps, rounding_of(rows))
    tolerance = tolerance_of_correlations(n_obs, rounding)
    if of_more_columns:
        tolerance += float(to_numpy(known.repair)) + float(to_numpy(seen.repair))
        tolerance += _OTHER_COLUMNS / n_obs**0.5 * (known.kind == "em")
    return _same_moments(seen, known, tolerance, rounding)


def not_own_rows(parts: list[Observations], n_obs: Any) -> ValueError:
    here, there = whole(sum(to_numpy(part.totals.n_obs) for part in parts)), whole(to_numpy(n_obs).sum())
    how = "their values differ" if here == there else f"n = {here} here, {there} there"
    return ValueError(
        f"These are not the rows that the fit was made from ({how}). "
        "Pass the same rows, coded the same way, with the same `weights` and `counts`."
    )


def checked_groups(fit: Fitted, rows: Observations, missing: str, fit_eps: float) -> list[Observations]:
    """``resolved_groups``, after making sure that each has the fit's moments, where EM found any."""
    parts, moments = resolved_groups(rows, missing), fit.internals.moments
    if moments is None or not rows.visible or is_traced(fit):
        return parts
    for group, part in enumerate(split(rows)):
        known = moments if len(parts) == 1 else jax.tree.map(lambda a, g=group: a[g, ...], moments)
        is_known = known.internals.converged is None or known.internals.converged
        if is_known and not has_moments(part, known, missing, fit_eps, of_more_columns=False):
            raise not_own_rows(parts, fit.n_obs)
    return parts
