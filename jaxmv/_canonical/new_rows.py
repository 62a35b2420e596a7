"""Rows for a CCA that has been fitted: read, checked against its columns, and completed where cells are empty."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.arrays import Array, constant, epsilon, eye, is_traced, nan_unless, to_numpy
from .._arrays.kernels import kernel
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import columns
from .._input.tables import Table, check_finite, check_paired, read_new_rows
from .._moments.incomplete import completed_rows
from .._moments.moments import variables_at
from .._moments.sample import side_by_side, standardized
from .._solvers.two_blocks import padded
from .arguments import warn_of_tables
from .fitted import CanonicalPairs
from .scaling import places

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
    warn_of_tables({"x": x, "y": y, "confounds": confounds}, tables)
    check_paired(**tables)
    checks.batch_shape(fit=fit.correlations.shape[:-1], **{name: table.shape[:-2] for name, table in tables.items()})
    return tables


def cells_used(table: Table, mean: Array, varies: Array | None, work: Workspace) -> Table:
    """In the workspace, and with its mean in place of whatever a column holds that the fit ignored."""
    values = work.array(table.values)
    if varies is not None:
        values = work.xp.where(varies[..., None, :], values, mean[..., None, :])
    return Table(values, table.names)


def wide_error(argument: str, table: Table, holes: np.ndarray) -> ValueError:
    where = columns(table.names, holes)
    return ValueError(
        f"`{argument}` has empty cells in {where}, and a wide fit holds no covariance matrix to predict them from."
    )


OfBlocks = Callable[[list[Array], list[Array]], Array]
"""Of one block beside any confounders, and of their means, with a row of results for each row."""


def of_completed_rows(
    function: OfBlocks, tables: dict[str, Table], means: list[Array], varies: Any, covariance: Callable[[], Any]
) -> Array:
    """The first table's columns count where ``varies``. ``covariance`` gives that of all, or None for a wide fit.

    An empty cell is predicted from the rest of its own row, and a row whose block is wholly empty gets NaN.
    """
    blocks = [table.values for table in tables.values()]
    results = function(blocks, means)
    if is_traced(results) or np.isfinite(to_numpy(results)).all():
        return results
    for argument, table in tables.items():
        check_finite(table, argument)
    z = side_by_side([block - mean[..., None, :] for block, mean in zip(blocks, means, strict=True)])
    empty, where = np.isnan(to_numpy(z)), places([block.shape[-1] for block in blocks])
    blank = (empty[..., where[0]] | (False if varies is None else ~to_numpy(varies)[..., None, :])).all(axis=-1)
    holes = empty[~blank].any(axis=0)
    if (matrix := covariance()) is None:
        for (argument, table), place in zip(tables.items(), where, strict=True):
            if holes[place].any():
                raise wide_error(argument, table, holes[place])
    else:  # Columns may be constant, or depend on each other.
        correlation, scale = standardized(padded(matrix))
        ridged, scale = correlation + ridge_for(z) * eye(z.shape[-1], z), scale[..., None, :]
        z = completed_rows(z / scale, ridged, empty) * scale
        results = function([z[..., place] for place in where], [0 * mean for mean in means])
    return nan_unless(constant(~blank, z), results)


def of_block(function: OfBlocks, fit: CanonicalPairs, side: str, tables: dict[str, Table], work: Workspace) -> Array:
    """``of_completed_rows`` for one side of a CCA."""
    p, q, moments = fit.x_mean.shape[-1], fit.y_mean.shape[-1], fit.internals.moments
    own, table = list(range(p) if side == "x" else range(p, p + q)), tables[side]
    if moments is not None and moments.internals.coding is not None:
        latent = moments.internals.coding.pick(own).latent(work.array(table.values), table.names, side)
        table = Table(latent, table.names)
    means, varies = [getattr(fit, f"{side}_mean")], getattr(fit.internals, f"{side}_varies")
    used = {side: cells_used(table, means[0], varies, work)}
    if "confounds" in tables:
        used["confounds"] = cells_used(tables["confounds"], None, None, work)
        means.append(fit.internals.confound_mean)
        own += range(p + q, p + q + means[1].shape[-1])
    return of_completed_rows(function, used, means, varies, lambda: moments and variables_at(moments, own).covariance)


@kernel
def project(weights: Array, slopes: Array | None, blocks: list[Array], means: list[Array]) -> Array:
    """The variates of the first block, less what its ``slopes`` on the second block explain."""
    variates = (blocks[0] - means[0][..., None, :]) @ weights
    return variates if slopes is None else variates - (blocks[1] - means[1][..., None, :]) @ (slopes @ weights)
