"""``parallel_analysis``: eigenvalues against those of data without factors (Horn, 1965)."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, constant, is_traced, namespace, to_numpy
from .._arrays.control import kernel, slices
from .._arrays.linalg import eigenvalues
from .._arrays.records import record
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.tables import Table
from .._moments.chunks import is_chunked
from .._moments.moments import Moments
from .._moments.observations import MISSING, Observations
from .._moments.operators import is_wide
from .._moments.pairwise import observed_margins, pairwise_moments
from .._moments.reading import read_rows, usable_moments
from .._moments.sample import standardized
from .._report.progress import progress
from .._report.summary import Grid, Report, Summarized
from .nulls import Null, normal_null, ordinal_null, shuffled_null, smaller_gram

_FEW_VALUES = 10  # A column with no more is discrete, and its margin shapes the null.


@record
class ParallelAnalysis(Summarized):
    """The result of ``parallel_analysis``.

    Attributes:
        n_factors: The length of the leading run of eigenvalues that exceed their thresholds.
        eigenvalues: Of the correlation matrix, falling; only the first n − 1 if there are no more rows than columns.
        thresholds: The chosen quantile of each under the null.
    """

    n_factors: Array
    eigenvalues: Array
    thresholds: Array

    def _is_single(self) -> bool:
        return self.n_factors.ndim == 0

    def _report(self) -> Report:
        shown = min(len(self.eigenvalues), self.n_factors + 3)
        table = Grid([str(j + 1) for j in range(shown)], {"eigenvalue": self.eigenvalues, "threshold": self.thresholds})
        return Report(f"Parallel analysis suggests {self.n_factors} factor{'s' * int(self.n_factors != 1)}", [table])


def leading_run(above: Array) -> Array:
    xp = namespace(above)
    return xp.sum(xp.astype(xp.cumulative_sum(xp.astype(~above, xp.int32), axis=-1) == 0, xp.int32), axis=-1)


@kernel
def _falling(matrix: Array) -> Array:
    return namespace(matrix).flip(eigenvalues(matrix), axis=-1)


def _thresholds(null: Null, n_resamples: int, quantile: float, seed: Any) -> np.ndarray:
    random, pieces = checks.generator(seed), progress(slices(n_resamples, null.size), "Parallel analysis")
    return np.quantile(
        np.concatenate([_falling(null.draw(random, s.stop - s.start)) for s in pieces]), quantile, axis=0
    )


def _is_discrete(x: np.ndarray) -> bool:
    head = np.sort(x[:1000], axis=0)
    return bool(((np.diff(head, axis=0) > 0).sum(axis=0) < min(_FEW_VALUES, len(head) // 2)).any())


def _matrix_and_null(table: Table, missing: str) -> tuple[Array, Null] | None:
    """For plain rows whose null is not the normal one, or that are too wide for moments."""
    (n, p), rows = table.shape, Observations.read({"data": table}, None, None, host=True)
    how, x = "complete", rows.values
    if not np.isfinite(x).all():
        rows, how = rows.resolve(missing)
        x = rows.values[to_numpy(rows.totals.relative) > 0]
    if how == "complete" and not _is_discrete(x) and not is_wide(n, p, checks.MAX_VARIABLES):
        return None
    checks.square_limit(min(n, p), "Use fewer rows or fewer columns.")
    with np.errstate(all="ignore"):
        rows.check_variances(observed_margins(x, np.ones(len(x)))[2] ** 2, len(x))
    if how == "complete":
        return smaller_gram(x), shuffled_null(x) if _is_discrete(x) else normal_null(len(x), p)
    return standardized(pairwise_moments(x, np.ones(len(x)), np.ones(len(x)))[1])[0], shuffled_null(x)


def _null_sizes(moments: Moments, n_rows: int | None) -> np.ndarray:
    """For each member of a batch, the number of rows that a correlation rests on."""
    if is_traced(moments.n_obs):
        if n_rows is None:
            raise TypeError("The null needs a concrete sample size: under jit, pass plain rows.")
        return np.array(float(n_rows))
    sizes, holes = to_numpy(moments.n_obs).astype(float), to_numpy(moments.n_missing) * (moments.kind != "sample")
    if not (sizes >= 3).any():
        raise ValueError(
            "Parallel analysis needs the sample size, and at least 3 rows. Give `n_obs` to `Moments.from_covariance`."
        )
    with np.errstate(all="ignore"):  # A member of a batch without rows has NaN eigenvalues, whatever its null.
        return np.where(sizes >= 3, sizes * (1 - holes / (sizes * moments.mean.shape[-1])) ** 2, np.nanmax(sizes))


def parallel_analysis(
    data: Any,
    *,
    n_resamples: int = 100,
    quantile: float = 0.95,
    seed: Any = 0,
    weights: Any = None,
    counts: Any = None,
    missing: str = "auto",
) -> ParallelAnalysis:
    """Count the leading eigenvalues of the correlation matrix that exceed those of uncorrelated data.

    The null suits the data. It is normal for continuous rows and for plain moments; for rows with discrete columns
    or empty cells, it shuffles each column, and correlations are pairwise; for ``polychoric`` moments, it cuts
    normal variables at the same thresholds, and takes their polychorics.
    """
    missing = checks.choice("missing", missing, MISSING)
    options = checks.count("n_resamples", n_resamples), checks.number("quantile", quantile, 0, 1), seed
    size = special = None
    if not isinstance(data, Moments) and not is_chunked(data):
        data = read_rows(data, "data")
        if weights is None and counts is None:
            size = data.shape[-2]
            if data.values.ndim == 2 and not is_traced(data.values) and not Workspace(data.values).differentiates:
                special = _matrix_and_null(data, missing)
    if special is not None:
        work, kept = Workspace(data.values, host=True), min(data.shape[-2] - 1, data.shape[-1])
        values, thresholds = _falling(special[0])[:kept], _thresholds(special[1], *options)[:kept]
        return work.give(ParallelAnalysis(leading_run(values > thresholds), values, thresholds))

    moments = usable_moments(data, weights, counts, missing)
    p = moments.mean.shape[-1]
    sizes = _null_sizes(moments, size)
    distinct, index = np.unique(sizes, return_inverse=True)
    kept = max(min(p, round(distinct[0]) - 1), 1)
    nulls = (normal_null(n, p) if moments._coding is None else ordinal_null(n, moments._coding) for n in distinct)
    limits = np.stack([_thresholds(null, *options)[:kept] for null in nulls])[index.reshape(sizes.shape)]
    with Workspace(moments.covariance, uncompiled=True) as work:
        values = _falling(standardized(work.array(moments.covariance))[0])[..., :kept]
        thresholds = constant(limits, values) + 0 * values
        return work.give(ParallelAnalysis(leading_run(values > thresholds), values, thresholds))
