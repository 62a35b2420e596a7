"""Which kernel a table of rows goes to: through its moments, as wide rows, or by full information."""

from typing import Any

import numpy as np

from .._backend import checks
from .._backend.arrays import Array, is_traced, to_numpy
from .._moments.observations import Observations, variances
from .._moments.operators import is_wide, wide_margins
from .estimator import Estimator, Warm
from .exploratory import Exploratory
from .pipeline import Fields, fit_estimated, fit_incomplete, fit_wide, is_replicate


def _margins(rows: Observations) -> tuple[Any, Array]:
    weights, n_obs = rows.weights_and_size()
    return wide_margins(weights, rows.blocks[0], n_obs), n_obs


def _fit_wide_rows(rows: Observations, estimator: Estimator, missing: str, warm: Warm | None) -> Fields | None:
    """None if the rows have empty cells to estimate, which takes a p×p matrix."""
    margins, n_obs = _margins(rows)
    if missing not in ("auto", "raise") if is_traced(margins) else not np.isfinite(to_numpy(margins[1])).all():
        rows, how = rows.resolve(missing)
        if how != "complete":
            return None
        margins, n_obs = _margins(rows)
    if rows.visible:
        rows.check_variances(to_numpy(margins[1]), n_obs)
    return fit_wide(margins, rows.blocks[0], n_obs, estimator, warm) | {"_moments": None}


def fit_rows(rows: Observations, estimator: Estimator, missing: str, warm: Warm | None) -> Fields:
    n, p = rows.blocks[0].shape[-2:]
    if isinstance(estimator, Exploratory) and is_wide(n, p, checks.MAX_VARIABLES):
        if estimator.m >= n:
            raise ValueError(f"`n_factors` is {estimator.m}, but {n} rows span at most {n - 1} dimensions.")
        if (fields := _fit_wide_rows(rows, estimator, missing, warm)) is not None:
            return fields
    checks.square_limit(p, "`efa` on complete rows does not.")
    likelihood = estimator.method == "ml"
    moments, rows, how = rows.estimate(missing, saturate=not likelihood or (n > p and not is_replicate(warm)))
    if rows.visible:
        rows.check_variances(variances(moments), moments.n_obs)
    if how == "fiml" and likelihood:
        return fit_incomplete(moments, rows.incomplete, estimator, warm) | {
            "_moments": moments,
            "_full_information": True,
        }
    return fit_estimated(moments, estimator, warm)
