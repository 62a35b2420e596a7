"""What the kernel of a fit returns, and the statistics that follow from it when they are asked for."""

import math
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from .._arrays.arrays import (
    NUMPY,
    Array,
    at_least,
    diagonal,
    epsilon,
    eye,
    full,
    is_jax,
    is_torch,
    namespace,
    nan_unless,
)
from .._arrays.control import any_true, when
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import cholesky
from .._arrays.records import assemble, record, static, with_internals
from .._arrays.workspace import compute
from .._influence.spread import Spread
from .._model.algebra import low_rank, n_variables
from .._model.discrepancies import maximum_likelihood
from .._model.estimator import Estimator, Parameters, Recipe, Sample, Selection
from .._model.model import FactorModel
from .._model.woodbury import positive_part
from .._moments.coding import Coding
from .._moments.moments import Moments
from .._moments.operators import Dense
from .._report.summary import without_names
from .._structured.wls import WLSInternals


class FitStatistics(NamedTuple):
    discrepancy: Array
    baseline: Array  # The discrepancy of uncorrelated variables.
    log_likelihood: Array  # For each observation.


class Targets(NamedTuple):
    """What a refit is aligned to. Each is zero without such an alignment, so that all fits have one pytree."""

    target: Array  # Of a Procrustes rotation.
    arranged: Array  # The loadings as an alignment ordered and reflected them.


class Kept(NamedTuple):
    """What a confirmatory fit took from its rows, where its moments would not give it. NaN if that was too much."""

    root: Array  # (free, free): rows whose squares sum to the covariance of the estimates.
    modification: Array | None  # The indices, with empty cells.
    expected_change: Array | None


@record
class FitInternals:
    """What the package keeps about how a fit was made. It is not part of the public interface."""

    extracted: Array  # Whether the estimates converged, whatever the rotation did.
    rotation_converged: Array
    collapsed: Array  # Whether the rotation merged two factors.
    alignment: Targets
    total_variance: Array
    deviance: Array | None  # The solver's own, where it came free.
    statistics: FitStatistics  # Kept where the fit could not give them later. Read them with ``statistics_of``.
    has_statistics: Array
    moments: Moments | None = None  # None for a wide fit. An ignored column has unit variance here.
    n_missing: Array | None = None  # Of a wide fit by full information, which has no moments to count them.
    selection: Selection | None = None  # Under an L1 penalty.
    parameters: Parameters | None = None  # Of a confirmatory fit.
    kept: Kept | None = None
    wls: WLSInternals = None  # type: ignore[assignment]  # Of weighted least squares. Like ``kept``, it spans the groups.
    spread: Spread | None = None  # Of a fit by maximum likelihood. It has no axis of groups.
    n_groups: int = static(default=1)  # If there are several, they are the last batch axis of all but ``kept``.
    group: int = static(default=0)  # Which one this is, once it is taken apart from the others.
    clustered: bool = static(default=False)
    recipe: Recipe = static(default=None)
    full_information: bool = static(default=False)
    scoring: str = static(default="sample")  # Which covariance gives score weights: see ``Estimator.scoring``.

    @property
    def estimator(self) -> Estimator:
        """The recipe's, with the fit's own strength of an L1 penalty: the one that repeats the fit."""
        return self.recipe.estimator.with_strength(None if self.selection is None else self.selection.strength)

    @property
    def kind(self) -> str:
        """Of the moments."""
        return "sample" if self.moments is None else self.moments.kind

    @property
    def coding(self) -> Coding | None:
        return None if self.moments is None else self.moments.internals.coding

    @property
    def shared(self) -> Array:
        """In a fit by full information, the effective number of rows behind each pair of columns."""
        assert self.moments is not None
        return self.moments.internals.shared


@record
class Fitted(FactorModel):
    """The fields of a ``FactorFit``, which describes them."""

    converged: Array = None
    heywood: Array = None
    n_iter: Array = None
    n_obs: Array = None
    criterion_value: Array = None
    n_best: Array = None
    internals: FitInternals = None  # type: ignore[assignment]

    @property
    def model(self) -> FactorModel:
        return assemble(FactorModel, **{name: vars(self)[name] for name in FactorModel.__dataclass_fields__})

    @property
    def discrepancy(self) -> Array:
        return statistics_of(self).discrepancy

    @property
    def l1(self) -> Array:
        selection = self.internals.selection
        return namespace(self.n_obs).zeros_like(self.n_obs) if selection is None else selection.strength

    def _without_names(self) -> Self:
        return with_internals(super()._without_names(), recipe=None)


F = TypeVar("F", bound=Fitted)


def of_first_group(fit: Fitted, a: Array, n_own_axes: int = 0) -> Array:
    """What the groups have in common, without their axis."""
    return a if fit.internals.n_groups == 1 else a[(..., 0, *[slice(None)] * n_own_axes)]


def with_group_axis(fit: Fitted, a: Array, n_own_axes: int = 0) -> Array:
    return a if fit.internals.n_groups > 1 else a[(..., None, *[slice(None)] * n_own_axes)]


def over_groups(fit: Fitted, a: Array) -> Array:
    """The sum of one number for each group."""
    return a if fit.internals.n_groups == 1 else namespace(a).sum(a, axis=-1)


def log_det_or_nan(correlation: Array, n_obs: Array, n_variables: Any = None) -> Array:
    """NaN for a matrix that is singular within rounding, with a derivative that stays finite."""
    xp, p = namespace(correlation), correlation.shape[-1]
    first = correlation if is_torch(correlation) else stop_gradient(correlation)
    pivots = diagonal(cholesky(first))
    # A zero pivot is rounded to ε‖β‖², for the slopes β that determine its column. float64 has room for large ones.
    least = max(16 * epsilon(pivots), 1e-12) * p**0.5
    regular = (xp.min(pivots, axis=-1) ** 2 > least) & ~(n_obs <= (p if n_variables is None else n_variables))
    if first is not correlation or (is_torch(first) and any_true(~regular)):
        pivots = diagonal(cholesky(xp.where(regular[..., None, None], correlation, eye(p, pivots))))
    return xp.where(regular, 2 * xp.sum(xp.log(pivots), axis=-1), xp.nan)


def deviance_of(model: FactorModel, correlation: Dense, deviations: Array) -> Array:
    """log det Σ + tr(Σ⁻¹ R) with both on the sample's correlation scale; NaN unless Ψ is positive."""
    structure, positive = positive_part(low_rank(model).scaled(model.scale / deviations), 64 * epsilon(deviations))
    deviance = nan_unless(positive, maximum_likelihood(structure, correlation))
    # An ignored variable has unit variance on both sides, and adds one to the trace.
    return deviance - (deviations.shape[-1] - n_variables(model)) if model.ignores_constants else deviance


def log_likelihood_from(deviance: Array, deviations: Array, n_obs: Array, p: Any) -> Array:
    """For each observation, from the deviance of p variables on the scale of correlations."""
    xp = namespace(deviations)
    to_divisor_n = xp.log1p(-1 / xp.where(n_obs > 1, n_obs, 2.0))
    return -(deviance + 2 * xp.sum(xp.log(deviations), axis=-1) + p * (to_divisor_n + math.log(2 * math.pi))) / 2


def _from_moments(fit: Fitted, moments: Moments) -> FitStatistics:
    sample, deviance = Sample.of(moments.mean, Dense(moments.covariance)), fit.internals.deviance
    assert isinstance(sample.correlation, Dense)
    if deviance is None:
        deviance = deviance_of(fit, sample.correlation, sample.deviations)
    deviance = nan_unless(sample.is_valid, deviance)
    p = n_variables(fit)
    baseline = -log_det_or_nan(sample.correlation.matrix, fit.n_obs, p)
    discrepancy = at_least(deviance + baseline - p, 0.0)
    return FitStatistics(discrepancy, baseline, log_likelihood_from(deviance, sample.deviations, fit.n_obs, p))


@kernel
def fit_statistics(fit: Fitted) -> FitStatistics:
    """``statistics_of`` a fit that is in the working library."""
    internals, moments = fit.internals, fit.internals.moments
    if moments is None or internals.full_information:
        return internals.statistics
    return when(~internals.has_statistics, lambda: _from_moments(fit, moments), internals.statistics)


def statistics_of(fit: Fitted) -> FitStatistics:
    is_known = fit.internals.has_statistics
    if namespace(is_known) is NUMPY and np.all(is_known):
        return fit.internals.statistics
    return compute(fit_statistics, without_names(fit))


def with_statistics(fit: F, statistics: FitStatistics) -> F:
    return with_internals(fit, statistics=statistics, has_statistics=full(fit.n_obs.shape, True, fit.n_obs))


def ready_for_tests(fit: F) -> F:
    """With its statistics, for a job that reads them several times. XLA sees to that itself."""
    return fit if is_jax(fit.n_obs) else with_statistics(fit, statistics_of(fit))
