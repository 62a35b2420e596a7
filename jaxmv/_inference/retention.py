"""``suggest_n_factors``: several rules for the number of factors, side by side."""

import math
from typing import Any

import numpy as np

from .._arrays.arrays import Array, to_numpy
from .._arrays.records import record, static
from .._arrays.workspace import Workspace
from .._exploratory.exploratory import Exploratory, most_factors
from .._fits.fit import FactorFit, quiet_fit
from .._fits.fitted import statistics_of
from .._fits.routes import Job, Sampling
from .._input import checks
from .._input.frames import make_frame
from .._input.tables import Table
from .._model.estimator import Limits
from .._moments.chunks import is_chunked
from .._moments.moments import Moments
from .._moments.observations import MISSING, Observations
from .._moments.pairwise import observed_margins
from .._moments.reading import read_rows, usable_moments
from .._moments.sample import standardized
from .._report.progress import progress
from .._report.summary import Grid, Report, Summarized, figure, p_value
from .folds import held_out_counts
from .parallel import leading_run, parallel_analysis
from .weight_groups import WeightGroups

_FOLDS, _LEVEL, _AT_LEAST = 5, 0.05, 8
_COLUMNS = ("eigenvalues", "parallel_thresholds", "kaiser_thresholds", "map", "p_value", "bic", "cross_validation")


@record
class Suggestions(Summarized):
    """The result of ``suggest_n_factors``. Entry m of each array is for m factors, from none; NaN if it does not apply.

    Attributes:
        eigenvalues: The m-th of the correlation matrix.
        parallel_thresholds, kaiser_thresholds: What it must exceed under parallel analysis, and under the empirical
            Kaiser criterion (Braeken and van Assen, 2017). With empty cells, unequal weights or polychorics, the
            criterion starts no lower than the first threshold of parallel analysis.
        map: Velicer's mean squared partial correlation, after m components.
        p_value: Of the test of m factors, as ``goodness_of_fit`` gives it by default.
        bic: Of the ML fit.
        cross_validation: The mean log-likelihood of a held-out row, over five folds. A row without which a
            column would be constant is never held out.
    """

    eigenvalues: Array
    parallel_thresholds: Array
    kaiser_thresholds: Array
    map: Array
    p_value: Array
    bic: Array
    cross_validation: Array
    _choices: tuple[tuple[str, int | None], ...] = static()
    _library: str | None = static(default=None)

    @property
    def n_factors(self) -> dict[str, int | None]:
        """Each rule's choice; None where it does not apply, or where every test rejects."""
        return dict(self._choices)

    def table(self) -> Any:
        """The arrays as a data frame, with a row for each number of factors."""
        table = {name: to_numpy(getattr(self, name)) for name in _COLUMNS}
        return make_frame({"n_factors": np.arange(len(table["map"]))} | table, self._library, "n_factors")

    def _is_single(self) -> bool:
        return self.map.ndim == 1

    def _report(self) -> Report:
        rules = Grid(
            [rule.replace("_", " ") for rule in self.n_factors],
            {"factors": [str(m).replace("None", "n/a") for m in self.n_factors.values()]},
        )
        table = {"eigenvalue": self.eigenvalues, "parallel": self.parallel_thresholds, "Kaiser": self.kaiser_thresholds}
        table |= {"MAP": [figure(v, 4) for v in self.map], "test p": list(map(p_value, self.p_value))}
        table |= {"BIC": [figure(v, 1) for v in self.bic], "held-out": self.cross_validation}
        return Report("How many factors", [rules, Grid([str(m) for m in range(len(self.map))], table, "factors")])


def _velicer(correlation: np.ndarray, most: int) -> np.ndarray:
    (values, vectors), p = np.linalg.eigh(correlation), len(correlation)
    result, partial = np.full(most + 1, np.nan), correlation
    for m in range(min(most, p - 2) + 1):
        if partial.diagonal().min() > 1e-10:
            result[m] = ((standardized(partial)[0] ** 2).sum() - p) / (p * (p - 1))
        partial = partial - values[-m - 1] * np.outer(vectors[:, -m - 1], vectors[:, -m - 1])
    return result


def _largest_of_noise(moments: Moments, simulated: float) -> float:
    """The first reference value of the empirical Kaiser criterion: the upper edge of the Marchenko–Pastur law.

    That law is of Pearson correlations of complete rows with equal weights. Other correlations are noisier, and no one
    sample size describes them, so their reference is at least what parallel analysis has ``simulated``.
    """
    n = float(moments.n_obs)
    edge = (1 + math.sqrt(len(moments.mean) / n)) ** 2
    follows_the_law = moments.kind == "sample" and WeightGroups.of(n, moments.internals.unevenness).are_even
    return edge if follows_the_law else max(edge, simulated)


def _unrotated(m: int) -> Exploratory:
    return Exploratory(Limits(), None, None, None, "ml", m, True)


def _fit_of_rows(rows: Observations, estimator: Exploratory, missing: str, counts: Any) -> FactorFit:
    weights, counts = (a if a is None else rows.work.array(a) for a in (rows.weights, counts))
    return quiet_fit(Table(rows.values), Job(estimator, missing, Sampling(weights, counts)))


def _held_out(rows: Observations, estimator: Exploratory | None, missing: str, held: np.ndarray) -> float:
    """The folds are one batch of fits, each without the counts (folds, n) that are ``held`` out of it."""
    x = rows.values
    weights = np.ones(len(x)) if rows.weights is None else rows.work.array(rows.weights)
    train = (1.0 if rows.counts is None else rows.work.array(rows.counts)) - held
    fold, row = np.nonzero(held)
    with np.errstate(all="ignore"):
        if estimator is None:
            _, mean, scale, _ = observed_margins(x, train * weights)
            terms = ((x[row] - mean[fold]) / scale[fold]) ** 2 + np.log(2 * math.pi * scale[fold] ** 2)
            scores = -np.where(np.isnan(x[row]), 0, terms).sum(axis=1) / 2
        else:
            scores = _fit_of_rows(rows, estimator, missing, train).model.log_prob(x)[fold, row]
        shares = held[fold, row] * weights[row]
        return float(scores @ shares / shares.sum())


def _likelihood_rules(moments: Moments, rows: Observations | None, most: int, missing: str, seed: Any) -> np.ndarray:
    """The p-value, the BIC and the held-out likelihood of ML fits with up to ``most`` factors."""
    n, p = float(moments.n_obs), len(moments.mean)
    tests, bic, held_out = result = np.full((3, most + 1), np.nan)
    if rows is not None:
        held = held_out_counts(rows, _FOLDS, checks.generator(seed))
        held_out[0] = _held_out(rows, None, missing, held)

    def fitted(m: int) -> FactorFit:
        if rows is None or moments.kind == "pairwise":
            return quiet_fit(moments, Job(_unrotated(m), missing))
        return _fit_of_rows(rows, _unrotated(m), missing, rows.counts)

    for m in progress(range(1, min(most, most_factors(p)) + 1), "Fits"):
        fit = fitted(m)
        indices = fit.goodness_of_fit()
        tests[m], bic[m] = indices.p_value, indices.bic
        if m == 1:  # No factors is the baseline model of any fit.
            tests[0] = fitted(0).goodness_of_fit().p_value
            independent = -np.sum(np.log(2 * math.pi * (1 - 1 / n) * moments.covariance.diagonal()) + 1) / 2
            if rows is not None and fit.internals.full_information:
                independent = rows.resolve(missing)[0].incomplete.independent
            bic[0] = bic[1] + 2 * n * (statistics_of(fit).log_likelihood - independent) - p * math.log(n)
        if rows is not None:
            held_out[m] = _held_out(rows, _unrotated(m), missing, held)
    return result


def _best(values: np.ndarray) -> int | None:
    return int(np.nanargmin(values)) if np.isfinite(values).sum() > 1 else None


def suggest_n_factors(
    data: Any,
    *,
    max_factors: int | None = None,
    seed: Any = 0,
    weights: Any = None,
    counts: Any = None,
    missing: str = "auto",
) -> Suggestions:
    """Parallel analysis, the empirical Kaiser criterion, Velicer's MAP, sequential tests of fit at 5%, BIC
    and, given rows, cross-validated likelihood, for one data set.

    MAP is the mean squared partial correlation after m components, and BIC = −2 log L + k log n for k parameters. Each
    chooses the m at which it is least.

    The table runs to ``max_factors``: by default eight, or three more than parallel analysis finds.

    Returns:
        A ``Suggestions``, with each rule's choice in ``n_factors``, and what it rests on in ``table()``.

    Examples:
        >>> mv.suggest_n_factors(mv.datasets.holzinger(), max_factors=3).map[1:].round(3)
        array([0.08 , 0.063, 0.068])

    References:
        Horn (1965), A rationale and test for the number of factors in factor analysis. Psychometrika 30.
        Velicer (1976), Determining the number of components from the matrix of partial correlations. Psychometrika 41.
        Braeken and van Assen (2017), An empirical Kaiser criterion. Psychological Methods 22.
    """
    missing, rows = checks.choice("missing", missing, MISSING), None
    if not isinstance(data, Moments) and not is_chunked(data):
        data = read_rows(data, "data")
        rows = Observations.read({"data": data}, weights, counts, host=True)
    given = usable_moments(data, weights, counts, missing)
    if given.covariance.ndim != 2:
        raise ValueError("`suggest_n_factors` takes one data set, without batch axes.")
    work = Workspace(given.covariance, host=True)
    moments, options = work.take(given), {"weights": weights, "counts": counts, "missing": missing}
    parallel = work.take(
        parallel_analysis(data, seed=seed, **options) if rows else parallel_analysis(moments, seed=seed)
    )
    p, found = len(moments.mean), len(parallel.eigenvalues)
    most = (
        max(_AT_LEAST, int(parallel.n_factors) + 3) if max_factors is None else checks.count("max_factors", max_factors)
    )
    most = min(most, found - 1)
    left = p - np.concatenate([[0], np.cumsum(parallel.eigenvalues)[:-1]])
    kaiser = np.maximum(left / (p - np.arange(found)) * _largest_of_noise(moments, float(parallel.thresholds[0])), 1)

    if rows is not None and missing == "listwise":
        rows = rows.resolve(missing)[0]
    tests, bic, held_out = _likelihood_rules(moments, rows, most, missing, seed)

    velicer, passed = _velicer(moments.correlation, most), np.flatnonzero(tests > _LEVEL)
    choices = {
        "parallel_analysis": int(parallel.n_factors),
        "empirical_kaiser": int(leading_run(parallel.eigenvalues > kaiser)),
        "map": _best(velicer),
        "likelihood_ratio": int(passed[0]) if len(passed) else None,
        "bic": _best(bic),
        "cross_validation": _best(-held_out),
    }
    values, limits, kaiser = (
        np.concatenate([[np.nan], a[:most]]) for a in (parallel.eigenvalues, parallel.thresholds, kaiser)
    )
    return work.give(
        Suggestions(
            values, limits, kaiser, velicer, tests, bic, held_out, tuple(choices.items()), given.internals.library
        )
    )
