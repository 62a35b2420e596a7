"""lavaan's scaling of the likelihood ratio, on the host. Each divides it by an estimate of its mean over its df.

That mean is tr(A₁⁻¹B₁) − tr(A⁻¹B), where 1 is the unrestricted model. Satorra and Bentler (1994) take the expected
information, both at the fit. Yuan and Bentler (2000) take the observed, each at its own estimates.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array
from .._arrays.linalg import inverse, inverse_factor, log_det
from .._moments.deviance import normal_deviance
from .._structured.confirmatory import bordered
from .._structured.layout import Directions
from .._structured.likelihood import own_traces, traces
from .._structured.matrices import Tangents, by_parameter
from .rows import SampledRows, spread_of_products
from .sandwich import Information, Local, equilibrated, trace_of_ratio
from .scores import RowLikelihood, variance_of

MAX_INCOMPLETE = 120  # Variables. With empty cells, the unrestricted model's information has (p²/2)² entries.


class Correction(NamedTuple):
    """Of a fit and of its baseline."""

    expected: Array  # The mean of the likelihood ratio, if the model holds.
    excess: Array  # How far the ratio of complete rows is above its mean.
    baseline_excess: Array


class Normal(NamedTuple):
    """One group's estimates, with divisor n."""

    mean: np.ndarray
    covariance: np.ndarray

    def second_moments(self, has_means: bool) -> np.ndarray:
        return bordered(self.covariance, 0 * self.mean) if has_means else self.covariance

    def likelihood(self, rows: SampledRows, has_means: bool) -> RowLikelihood:
        """With the entries of Σ, and the means, as its parameters."""
        moments = self.second_moments(has_means)
        return RowLikelihood(Tangents(moments, np.eye(len(moments))), self.mean, rows)


class Restricted(NamedTuple):
    """What the corrections need of a fit, whatever its kind of model."""

    moments: list[Normal]  # As they are fitted, by group. The means are needed only with empty cells.
    has_means: bool
    n_obs: np.ndarray
    trace: float  # tr(A⁻¹B).
    slopes: Callable[[Directions], np.ndarray]  # Of some entries of the second moments: (groups, entries, free).

    @classmethod
    def of_table(cls, local: Local, groups: Sequence[SampledRows], *, observed: bool) -> "Restricted":
        (tangents, means), p = local.tangents(), local.table.p
        likelihoods = local.of_rows(groups, own_means=not observed)
        information = local.regular(local.observed(likelihoods) if observed else local.expected(), on_floors=False)
        trace = trace_of_ratio(information, local.variance(likelihoods, centred=not observed))

        def slopes(cells: Directions) -> np.ndarray:
            (a, b, c), columns = local.layout.directions, tangents.columns
            first, second = columns[:, cells.a], columns[:, cells.b]
            moved = c * (first.take(a, -1) * second.take(b, -1) + first.take(b, -1) * second.take(a, -1))
            return by_parameter(local.layout, _by_group(moved))

        means = np.zeros((len(groups), p)) if means is None else means
        moments = list(map(Normal, means, tangents.covariance[:, :p, :p]))
        return cls(moments, local.table.has_means, local.n_obs, trace, slopes)


def _by_group(slopes: np.ndarray) -> np.ndarray:
    """From (groups, entries, own parameters) to (groups, entries, groups, own parameters), zero between groups."""
    return slopes[:, :, None, :] * np.eye(len(slopes))[:, None, :, None]


def _cells(p: int, has_means: bool, *, diagonal: bool = False) -> Directions:
    a, b = np.triu_indices(p, 0, p + has_means)
    kept = (a == b) | (b == p) if diagonal else slice(None)
    return Directions(a, b, np.where(a == b, 0.5, 1.0)).some(kept)


def _margins(rows: SampledRows) -> Normal:
    """The baseline's estimates: each column's, from the cells that it has."""
    seen = ~np.isnan(rows.values)
    coverage = rows.shares @ seen
    mean = rows.shares @ np.where(seen, rows.values, 0) / coverage
    return Normal(mean, np.diag(rows.shares @ np.where(seen, rows.values - mean, 0) ** 2 / coverage))


def _whole_trace(rows: SampledRows, at: Normal, has_means: bool) -> float:
    """tr(A₁⁻¹B₁) over n for complete rows, with the expected information ``at`` some estimates."""
    whitened = (rows.values - rows.mean()) @ inverse_factor(at.covariance).T
    return spread_of_products(np.c_[whitened, np.ones(len(whitened))] if has_means else whitened, rows)


def _baseline_trace(rows: SampledRows, has_means: bool) -> float:
    """tr(A⁻¹B) over n, of uncorrelated variables."""
    likelihood = _margins(rows).likelihood(rows, has_means)
    cells = _cells(rows.values.shape[-1], has_means, diagonal=True)
    return trace_of_ratio(Information.of(likelihood.hessian(cells) / 2), variance_of(likelihood.scores(cells), rows))


def satorra_bentler(fit: Restricted, groups: Sequence[SampledRows], ratios: tuple[float, float]) -> Correction:
    """``ratios`` are the likelihood ratios of the fit and of its baseline."""
    whole = [_whole_trace(rows, at, fit.has_means) for rows, at in zip(groups, fit.moments, strict=True)]
    baseline = [
        _whole_trace(rows, _margins(rows), fit.has_means) - _baseline_trace(rows, fit.has_means) for rows in groups
    ]
    expected = fit.n_obs @ whole - fit.trace
    return Correction(expected, ratios[0] - expected, ratios[1] - fit.n_obs @ baseline)


class _Unrestricted(NamedTuple):
    """Of incomplete rows, for one observation, between the ``cells``."""

    cells: Directions
    information: np.ndarray
    variance: np.ndarray  # Of the estimates.

    @classmethod
    def of(cls, rows: SampledRows, estimates: Normal, n_obs: float, is_normal: bool) -> "_Unrestricted":
        if (p := len(estimates.mean)) > MAX_INCOMPLETE:
            raise ValueError(
                f"With empty cells this correction is limited to {MAX_INCOMPLETE} variables, and there are {p}. "
                "The default test needs no rows, and has no such limit."
            )
        likelihood, cells = estimates.likelihood(rows, True), _cells(p, True)
        matrix, unit = equilibrated(information := likelihood.hessian(cells) / 2)
        precision = inverse(estimates.second_moments(True))
        complete = own_traces(precision, precision, cells)
        unseen = information.diagonal() < 1e-8 * complete  # Pairs of columns that no row shows.
        unit = unit * ~unseen
        covariance = inverse(np.where(unseen[:, None] | unseen, np.eye(len(unit)), matrix)) * np.outer(unit, unit)
        if is_normal:
            return cls(cells, information, covariance)
        return cls(cells, information, covariance @ (n_obs * variance_of(likelihood.scores(cells), rows)) @ covariance)


def _discrepancy(model: Normal, sample: Normal) -> float:
    gap = sample.mean - model.mean
    deviance = normal_deviance(model.covariance, sample.covariance + np.outer(gap, gap))
    return deviance - log_det(sample.covariance) - len(gap)


def _excess(
    models: list[Normal], slopes: np.ndarray, samples: list[Normal], wholes: list[_Unrestricted], n_obs: np.ndarray
) -> float:
    """Of Zhang and Savalei (2023): the complete-data ratio between the EM and the fitted moments, less its mean.

    ``slopes`` are (groups, cells, free). The mean is tr(Q'W Q V), where Q = I − D (D'A₁D)⁻¹ D'A₁.
    """
    ratio = own = 0.0
    information = between = weighted = variance = np.zeros((slopes.shape[-1],) * 2)
    for model, slope, sample, whole, n in zip(models, slopes, samples, wholes, n_obs, strict=True):
        precision = inverse(sample.second_moments(True))
        weight = traces(precision, precision, whole.cells, whole.cells) / 2
        pulled, pushed = slope.T @ whole.information, slope.T @ weight
        ratio, own = ratio + n * _discrepancy(model, sample), own + np.sum(weight * whole.variance)
        spread = n * pulled @ whole.variance
        information, weighted = information + n * pulled @ slope, weighted + n * pushed @ slope
        between, variance = between + spread @ pushed.T, variance + spread @ pulled.T
    matrix, unit = equilibrated(information)
    solver = np.linalg.pinv(matrix, 1e-10, hermitian=True) * np.outer(unit, unit)
    return ratio - own + 2 * np.sum(solver * between) - np.sum(solver @ weighted * (variance @ solver))


def yuan_bentler(
    fit: Restricted,
    groups: Sequence[SampledRows],
    ratios: tuple[float, float],
    samples: list[Normal],
    *,
    is_normal: bool = False,
) -> Correction:
    """``samples`` are the unrestricted estimates. If the rows are taken to be normal, only empty cells add excess."""
    if all(rows.empty is None for rows in groups):
        whole = fit.n_obs @ [_whole_trace(rows, at, fit.has_means) for rows, at in zip(groups, samples, strict=True)]
        expected = whole - fit.trace
        of_baseline = whole - fit.n_obs @ [_baseline_trace(rows, fit.has_means) for rows in groups]
        return Correction(expected, ratios[0] - expected, ratios[1] - of_baseline)
    wholes = [_Unrestricted.of(*each, is_normal) for each in zip(groups, samples, fit.n_obs, strict=True)]
    cells, p = wholes[0].cells, len(samples[0].mean)
    margins = np.eye(len(cells.a))[:, (cells.a == cells.b) | (cells.b == p)]
    apart = _by_group(np.stack([margins] * len(groups))).reshape(len(groups), len(cells.a), -1)
    return Correction(
        sum(np.sum(each.information * each.variance) for each in wholes) - fit.trace,
        _excess(fit.moments, fit.slopes(cells), samples, wholes, fit.n_obs),
        _excess(list(map(_margins, groups)), apart, samples, wholes, fit.n_obs),
    )
