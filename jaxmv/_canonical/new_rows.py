"""Rows for a CCA that has been fitted: read, checked against its columns, and completed where cells are empty."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.arrays import Array, constant, epsilon, eye, is_traced, nan_unless, to_numpy
from .._arrays.kernels import kernel
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import columns
from .._input.tables import Table, check_finite, check_paired, read_new_rows, table_problems
from .._moments.incomplete import completed_rows
from .._moments.moments import variables_at
from .._moments.sample import side_by_side, standardized
from .._solvers.two_blocks import padded
from .fitted import CanonicalPairs

# A prediction from a precision matrix can be off by the rounding unit over the square of this. At 4e-10, cells of
# columns that determine each other were off by several standard deviations.
LEAST_RIDGE = 2e-7


def ridge_for(like: Array) -> float:
    """What correlations need added, so that columns which depend on each other can predict an empty cell."""
    return max(epsilon(like) ** 0.6, LEAST_RIDGE)


def read_new_blocks(fit: CanonicalPairs, x: Any, y: Any, confounds: Any, *, sparse: bool = False) -> dict[str, Table]:
    """Rows for this fit, checked against its columns and against each other."""
    if (confounds is None) != (fit.internals.confound_mean is None):
        needs = "was made with confounders, so it needs" if confounds is None else "has no confounders, so it takes no"
        raise ValueError(f"This fit {needs} `confounds`.")
    given = {
        "x": (x, fit.x_names, fit.x_mean),
        "y": (y, fit.y_names, fit.y_mean),
        "confounds": (confounds, fit.internals.confound_names, fit.internals.confound_mean),
    }
    tables = {
        k: read_new_rows(a, k, names, mean.shape[-1], sparse=sparse)
        for k, (a, names, mean) in given.items()
        if a is not None
    }
    checks.warn([problem for k in tables for problem in table_problems(given[k][0], tables[k], k)])
    check_paired(**tables)
    checks.batch_shape(fit=fit.correlations.shape[:-1], **{name: table.shape[:-2] for name, table in tables.items()})
    return tables


def cells_used(fit: CanonicalPairs, side: str, table: Table, work: Workspace) -> Table:
    """In the workspace, and with its mean in place of whatever a column holds that the fit ignored."""
    values, varies = work.array(table.values), getattr(fit.internals, f"{side}_varies")
    if varies is not None:
        values = work.xp.where(varies[..., None, :], values, getattr(fit, f"{side}_mean")[..., None, :])
    return Table(values, table.names)


def wide_error(argument: str, table: Table, holes: np.ndarray) -> ValueError:
    where = columns(table.names, holes)
    return ValueError(
        f"`{argument}` has empty cells in {where}, and a wide fit holds no covariance matrix to predict them from."
    )


def of_completed_rows(
    function: Callable[[list[Array], list[Array]], Array],
    fit: CanonicalPairs,
    side: str,
    tables: dict[str, Table],
    work: Workspace,
) -> Array:
    """``function`` of one block beside any confounders, and of their means, with a row of results for each row.

    An empty cell is predicted from the rest of its own block, and a wholly empty row gets NaN.
    """
    p, q, moments = fit.x_mean.shape[-1], fit.y_mean.shape[-1], fit.internals.moments
    own, table, nuisance = list(range(p) if side == "x" else range(p, p + q)), tables[side], tables.get("confounds")
    if moments is not None and moments.internals.coding is not None:
        latent = moments.internals.coding.pick(own).latent(work.array(table.values), table.names, side)
        table = Table(latent, table.names)
    table = cells_used(fit, side, table, work)
    blocks, means = [table.values], [getattr(fit, f"{side}_mean")]
    if nuisance is not None:
        blocks, means = [*blocks, work.array(nuisance.values)], [*means, fit.internals.confound_mean]
        own += range(p + q, p + q + nuisance.shape[-1])
    results = function(blocks, means)
    if is_traced(results) or np.isfinite(to_numpy(results)).all():
        return results
    for argument, given in ((side, table), ("confounds", nuisance or table)):
        check_finite(given, argument)
    z = side_by_side([block - mean[..., None, :] for block, mean in zip(blocks, means, strict=True)])
    empty, width, varies = np.isnan(to_numpy(z)), table.shape[-1], getattr(fit.internals, f"{side}_varies")
    blank = (empty[..., :width] | (False if varies is None else ~to_numpy(varies)[..., None, :])).all(axis=-1)
    if moments is None:
        if (holes := empty[~blank].any(axis=0))[:width].any():
            raise wide_error(side, table, holes[:width])
        if holes.any() and nuisance is not None:
            raise wide_error("confounds", nuisance, holes[width:])
        return results
    z = completed(z, variables_at(moments, own).covariance, empty)
    blocks = [z[..., :width], z[..., width:]][: len(means)]
    return nan_unless(constant(~blank, z), function(blocks, [0 * mean for mean in means]))


def completed(centred: Array, covariance: Array, empty: np.ndarray) -> Array:
    """With the ``empty`` cells predicted. Columns may be constant, or depend on each other."""
    identity = eye(covariance.shape[-1], centred)
    correlation, scale = standardized(padded(covariance))
    ridged, scale = correlation + ridge_for(centred) * identity, scale[..., None, :]
    return completed_rows(centred / scale, ridged, empty) * scale


@kernel
def project(weights: Array, slopes: Array | None, blocks: list[Array], means: list[Array]) -> Array:
    """The variates of the first block, less what its ``slopes`` on the second block explain."""
    variates = (blocks[0] - means[0][..., None, :]) @ weights
    return variates if slopes is None else variates - (blocks[1] - means[1][..., None, :]) @ (slopes @ weights)
