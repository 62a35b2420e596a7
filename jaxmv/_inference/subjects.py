"""What standard errors and the bootstrap need from a fit: its estimates, and how to get them from other data."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, as_float, is_traced, namespace, to_numpy
from .._arrays.control import kernel, select
from .._arrays.derivatives import stop_gradient
from .._arrays.records import record, static
from .._arrays.workspace import Workspace
from .._canonical.cca import PER_PAIR, fit_pairs
from .._canonical.pairs import Shape, from_moments
from .._canonical.result import CanonicalFit, pair_labels
from .._exploratory.extraction import METHODS
from .._fits.fit import FactorFit
from .._fits.orientation import aligned
from .._fits.pipeline import Fields, fit_moments, restrict
from .._fits.routes import fit_rows
from .._input.tables import Table
from .._model.algebra import communalities, residual_correlations
from .._model.estimator import Estimator, Warm
from .._model.model import FactorModel, bare_model
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._report.summary import row_labels
from .._structured.confirmatory import Confirmatory, rescaled
from .directions import Statistics
from .estimates import Layout
from .sufficient import likelihood_scores, products_and_variances

Replicate = tuple[dict[str, Array], Array]
"""Estimates, aligned to the fit's own, and whether they converged."""


def _matching_signs(loadings: Array, reference: Array) -> Array:
    products = stop_gradient(namespace(loadings).sum(loadings * reference, axis=-2, keepdims=True))
    return 1 - 2 * as_float(products < 0, products)


def _factor_estimates(model: FactorModel) -> dict[str, Array]:
    fields = {name: getattr(model, name) for name in ("loadings", "uniquenesses", "factor_correlation")}
    fields["communalities"] = communalities(model)
    if model.residual_pairs:
        fields |= {
            "residual_covariances": model.residual_covariances,
            "residual_correlations": residual_correlations(model),
        }
    return fields


@kernel
def _aligned_estimates(model: FactorModel, own: Array, target: Array, *, confirmatory: bool) -> dict[str, Array]:
    xp = namespace(own)
    if confirmatory:
        flips = _matching_signs(model.loadings, own)[..., 0, :]
        return _factor_estimates(rescaled(model, xp.ones_like(own[..., 0]), flips))
    permuted, turned = aligned(model, own, "permute")[0], xp.any(target != 0)
    if not is_traced(turned) and not turned:
        return _factor_estimates(permuted)
    return _factor_estimates(select(turned, aligned(model, xp.where(turned, target, own), "orthogonal")[0], permuted))


@record
class FactorSubject:
    fit: FactorFit
    estimator: Estimator
    missing: str = static()

    @property
    def moments(self) -> Moments | None:
        return self.fit._moments

    @property
    def centre(self) -> Array:
        """The covariance at which normal theory is evaluated: for ML the fitted one, as the expected information."""
        assert self.moments is not None
        return self.fit.covariance if self.estimator.is_likelihood else self.moments.covariance

    def estimates(self) -> dict[str, Array]:
        return _factor_estimates(self.fit)

    def _warm(self) -> Warm:
        return Warm(self.fit.model, self.fit.heywood)

    def _replicate(self, fields: Fields) -> Replicate:
        rest = {name: fields[name] for name in ("factor_correlation", "residual_covariances")}
        model = bare_model(fields["loadings"], fields["uniquenesses"], **rest, residual_pairs=self.fit.residual_pairs)
        confirmatory = isinstance(self.estimator, Confirmatory)
        estimates = _aligned_estimates(model, self.fit.loadings, self.fit._target, confirmatory=confirmatory)
        return estimates, fields["converged"]

    def of_covariance(self, covariance: Array) -> Replicate:
        xp, shape = namespace(covariance), stop_gradient(covariance).shape
        mean, n_obs = xp.broadcast_to(self.fit.mean, shape[:-1]), xp.broadcast_to(self.fit.n_obs, shape[:-2])
        return self._replicate(fit_moments(mean, covariance, n_obs, self.estimator, self._warm()))

    def of_rows(self, rows: Observations) -> Replicate:
        return self._replicate(fit_rows(rows, self.estimator, self.missing, self._warm()))

    def em_model(self) -> tuple[Array, Array]:
        """The mean and covariance that EM ended on: the fit's own under full information."""
        source: Any = self.fit if self.fit._full_information else self.moments
        return source.mean, source.covariance

    def m_step(self, scatter: Array) -> Array:
        """The covariance that EM takes from a completed scatter."""
        if not self.fit._full_information:
            return scatter
        return restrict(scatter, self._warm(), (self.estimator, self.fit.n_obs))[0]

    def statistics(self) -> Statistics | None:
        """On the host: all that the estimates depend on near the centre, if that is known."""
        fit, method = self.fit, self.estimator.method
        if method == "principal_factor_once" or (method == "ml" and fit.heywood.any()):
            return None  # The first reads S⁻¹ too. On a floor, the fit of the centre need not be the fit itself.
        if isinstance(self.estimator, Confirmatory):
            return likelihood_scores(fit, self.estimator.pattern)
        units = fit.scale * fit.uniquenesses if method == "ml" else fit.scale
        return products_and_variances(self.centre, fit.loadings / units[:, None])

    def inflation(self) -> float:
        return 1.0

    def invalid(self) -> dict[str, Array]:
        """Masks of the estimates that are on a bound, where the delta method says nothing."""
        on_floor = self.fit.heywood & METHODS[self.estimator.method].bounded
        return {"uniquenesses": on_floor, "communalities": on_floor}


@record
class CanonicalSubject:
    fit: CanonicalFit
    eps: float = static()
    missing: str = static()

    @property
    def moments(self) -> Moments | None:
        return self.fit._moments

    @property
    def centre(self) -> Array:
        assert self.moments is not None
        return self.moments.covariance

    @property
    def _shrinkage(self) -> tuple[Array, Array]:
        return self.fit.shrinkage[0], self.fit.shrinkage[1]

    def _with_shares(self, fields: Fields) -> dict[str, Array]:
        estimates = {name: fields[name] for name in PER_PAIR}
        for side in "xy":
            for name, source in (("variance_explained", "loadings"), ("redundancy", "cross_loadings")):
                loadings = estimates[f"{side}_{source}"]
                estimates[f"{side}_{name}"] = namespace(loadings).mean(loadings * loadings, axis=-2)
        return estimates

    def estimates(self) -> dict[str, Array]:
        return self._with_shares(vars(self.fit))

    def _replicate(self, fields: Fields) -> Replicate:
        xp = namespace(fields["x_loadings"])
        both = (xp.concat([f["x_loadings"], f["y_loadings"]], axis=-2) for f in (fields, vars(self.fit)))
        flips = _matching_signs(*both)
        return self._with_shares(
            {k: fields[k] if k == "correlations" else fields[k] * flips for k in PER_PAIR}
        ), fields["converged"]

    def of_covariance(self, covariance: Array) -> Replicate:
        fit, frozen = self.fit, stop_gradient(covariance)
        shape = Shape(fit.x_mean.shape[-1], fit.y_mean.shape[-1], fit.n_components, self.eps)
        return self._replicate(from_moments(0 * frozen[..., 0], covariance, fit.n_obs, self._shrinkage, shape=shape)[0])

    def of_rows(self, rows: Observations) -> Replicate:
        return self._replicate(fit_pairs(rows, self._shrinkage, self.fit.n_components, self.missing)[0])

    def em_model(self) -> tuple[Array, Array]:
        assert self.moments is not None
        return self.moments.mean, self.moments.covariance

    def m_step(self, scatter: Array) -> Array:
        return scatter

    def statistics(self) -> Statistics | None:
        from scipy.linalg import block_diag

        weights = self.fit.x_weights, self.fit.y_weights
        confounders = np.eye(len(self.centre) - sum(map(len, weights)))
        columns = block_diag(*weights, confounders)
        return products_and_variances(self.centre, columns) if columns.shape[1] < len(columns) else None

    def inflation(self) -> Array:
        """Of variances, for the degrees of freedom that the confounders take."""
        return self.fit.n_obs / (self.fit.n_obs - self.fit._confound_rank)

    def invalid(self) -> dict[str, Array]:
        return {}


Subject = FactorSubject | CanonicalSubject


def check_fit(fit: Any) -> None:
    if not isinstance(fit, FactorFit | CanonicalFit):
        raise TypeError(f"`fit` must be the result of `efa`, `cfa` or `cca`, not {type(fit).__name__}.")


def needs_jax(fit: FactorFit | CanonicalFit) -> bool:
    return isinstance(fit, FactorFit) and fit._recipe.estimator.needs_jax


def subject_of(fit: FactorFit | CanonicalFit, work: Workspace) -> Subject:
    missing = fit._missing if isinstance(fit, CanonicalFit) else fit._recipe.missing
    if fit._moments is not None and fit._moments.kind in ("pairwise", "polychoric"):
        missing = "pairwise"  # A fit of such a ``Moments`` was not told so.
    if isinstance(fit, CanonicalFit):
        return CanonicalSubject(work.take(fit._bare()), work.epsilon, missing)
    estimator = fit._recipe.estimator.prepared(fit.loadings.shape[-2], work)
    return FactorSubject(work.take(fit._bare()), estimator, missing)


def layout_of(fit: FactorFit | CanonicalFit) -> Layout:
    if isinstance(fit, CanonicalFit):
        pairs = tuple(pair_labels(fit.n_components))
        x, y = (
            tuple(row_labels(names, mean.shape[-1]))
            for names, mean in ((fit.x_names, fit.x_mean), (fit.y_names, fit.y_mean))
        )
        return Layout((("correlations", pairs, ("",)), ("x_loadings", x, pairs), ("y_loadings", y, pairs)))
    variables, factors, estimator = (
        tuple(row_labels(fit.names, fit.loadings.shape[-2])),
        fit._factor_labels(),
        fit._recipe.estimator,
    )
    options = estimator.pattern if isinstance(estimator, Confirmatory) else getattr(estimator, "settings", None)
    correlated = (("factor_correlation", factors, factors),) if options is not None and options.oblique else ()
    pairs = tuple(f"{variables[i]}, {variables[j]}" for i, j in fit.residual_pairs)
    return Layout(
        (("loadings", variables, factors), *correlated, *[("residual_covariances", pairs, ("",))] * bool(pairs))
    )


def read_own_rows(fit: FactorFit | CanonicalFit, rows: tuple[Any, ...], confounds: Any) -> dict[str, Table]:
    """The tables that a fit was made from: one for a factor model; x, y and any confounders for a CCA."""
    if isinstance(fit, CanonicalFit):
        if len(rows) not in (2, 3) or (len(rows) == 3 and confounds is not None):
            raise TypeError("Give the rows of this CCA as `x, y`, and any `confounds`.")
        return fit._read(rows[0], rows[1], rows[2] if len(rows) == 3 else confounds)
    if len(rows) != 1 or confounds is not None or isinstance(rows[0], Moments):
        raise TypeError("Give the rows of this fit as one table.")
    table = fit._own_columns(rows[0])
    if table.shape[-1] != (p := fit.loadings.shape[-2]):
        raise ValueError(f"`data` has {table.shape[-1]} columns, but the fit has {p} variables.")
    return {"data": table}


def check_own_rows(subject: Subject, rows: Observations) -> Observations:
    """The rows as the fit used them, after making sure that they are the fit's own."""
    moments, (used, how) = subject.moments, rows.resolve(subject.missing)
    if not used.visible or is_traced(subject):
        return used
    n_obs, own = float(to_numpy(used.totals.n_obs)), float(to_numpy(subject.fit.n_obs))
    same = abs(n_obs - own) <= 1e-4 * own
    if same and how == "complete" and moments is not None and moments.kind == "sample":
        seen, known = (to_numpy(m.covariance) for m in (used.complete_moments(), moments))
        same = bool((np.abs(seen - known) <= 1e-3 * np.sqrt(np.outer(known.diagonal(), known.diagonal()))).all())
    if not same:
        raise ValueError(
            f"These are not the rows that the fit was made from (n = {n_obs:g} here, {own:g} there). "
            "Pass the same rows, with the same `weights` and `counts`."
        )
    return used
