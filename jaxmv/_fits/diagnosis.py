"""What a fit says of itself: its problems, why a test is missing, and its summary."""

from typing import Any

import numpy as np

from .._arrays.arrays import is_traced, to_numpy
from .._arrays.linalg import cholesky
from .._exploratory.exploratory import Exploratory
from .._exploratory.extraction import METHODS
from .._input.checks import columns
from .._moments.moments import NO_THEORY, data_notes, data_problems, thin_pairs
from .._report.labels import coding_notes
from .._report.summary import Report, figure, whole
from .._rotation.rotate import rotation_problems
from .._structured.confirmatory import Confirmatory

NOT_CONVERGED = "the fit did not converge"
SIZE_UNKNOWN = "the sample size is unknown (give `n_obs` to `Moments.from_covariance`)"


def no_theory(fit: Any) -> str:
    """Why the fit's likelihood supports no inference, or nothing if it does."""
    estimator = fit._recipe.estimator
    if not estimator.is_likelihood:
        return "it holds only for maximum likelihood" + " without a penalty" * (estimator.method == "ml")
    return "" if fit._full_information else NO_THEORY.get(fit._kind(), "")


def no_test(fit: Any) -> str:
    p = fit.loadings.shape[-2]
    if why := no_theory(fit):
        return why
    if fit._recipe.estimator.n_parameters(p) >= p * (p + 1) // 2:
        return "the model has no degrees of freedom"
    if fit.n_obs.ndim or is_traced(fit):
        return ""
    if not fit._extracted:
        return NOT_CONVERGED
    if np.isnan(n := to_numpy(fit.n_obs)):
        return SIZE_UNKNOWN
    if (
        fit._full_information
        and fit._recipe.estimator.n_parameters(p) >= np.triu(to_numpy(fit._moments._shared) > 0).sum()
    ):
        return "the pairs that are seen together leave the model no degrees of freedom"
    if n > p and fit._full_information and np.isnan(to_numpy(fit.discrepancy)):
        if np.isinf(to_numpy(fit._moments._log_likelihood)):
            return "the sample covariance matrix is singular"
        if thin_pairs(fit._moments):
            return "some columns share too few rows for an unrestricted model"
        return "the unrestricted model has no maximum"
    if n <= p or np.isnan(to_numpy(fit.discrepancy)):
        return "there are no more rows than variables" if n <= p else "the sample covariance matrix is singular"
    return ""


def advice(fit: Any) -> str:
    estimator = fit._recipe.estimator
    if int(fit.n_iter) >= estimator.limits.max_iter:
        return "Try fewer factors, or a larger `max_iter`."
    if estimator.method == "principal_factor" and to_numpy(fit.heywood).any():
        return 'A uniqueness falls without limit: use method="minres".'
    if not estimator.standardize and estimator.method != "ml":
        return "The variances may differ too much for this precision: standardise."
    return "Try fewer factors, a larger `min_uniqueness`, or float64."


def _residuals_are_improper(fit: Any) -> bool:
    residual, (first, second) = np.diag(to_numpy(fit.uniquenesses)), np.array(fit.residual_pairs).T
    residual[first, second] = residual[second, first] = to_numpy(fit.residual_covariances)
    return bool(np.isfinite(residual).all() and np.isnan(cholesky(residual)).any())


def problems(fit: Any) -> list[str]:
    """Of one concrete fit."""
    found, estimator = [], fit._recipe.estimator
    if not fit.converged:
        if not fit._extracted:
            found.append(f"The fit did not converge in {int(fit.n_iter)} iterations. {advice(fit)}")
        if fit._rotation_converged is not None:
            found += rotation_problems(fit._rotation_converged, fit._collapsed)
    if (heywood := to_numpy(fit.heywood)).any():
        what = "is on its floor" if METHODS[estimator.method].bounded else "is not positive"
        found.append(f"Heywood case in {columns(fit.names, heywood)}: the uniqueness {what}.")
    if isinstance(estimator, Confirmatory) and (idle := ~np.any(estimator.pattern.loadings, axis=1)).any():
        found.append(f"The pattern gives {columns(fit.names, idle)} no factor, and so no correlation with any other.")
    if isinstance(estimator, Confirmatory) and np.isnan(cholesky(to_numpy(fit.factor_correlation))).any():
        found.append("The factor correlations are not positive definite: two factors may be one.")
    if fit.residual_pairs and _residuals_are_improper(fit):
        found.append(
            "The residual covariances are not positive definite, so scores seem better than they can be, "
            "and Anderson–Rubin scores may be NaN."
        )
    return found


def report(fit: Any) -> Report:
    (p, m), estimator, indices = fit.loadings.shape, fit._recipe.estimator, fit.goodness_of_fit()
    notes, found = [], problems(fit)
    if fit._moments is not None:
        notes = data_notes(fit._moments, "full-information ML" if fit._full_information else "EM")
        found += data_problems(fit._moments)
    notes += coding_notes(fit.names)
    described = estimator.describe()
    if isinstance(estimator, Exploratory) and estimator.settings is not None and m > 1:
        starts = f"; {fit.n_best} of {estimator.settings.n_starts} starts reached the best rotation"
        described = described + starts if fit.n_best else "maximum likelihood with a penalty, which fixes the rotation"
    if fit._target.any():
        described = f"{METHODS[estimator.method].title}, aligned to a target by an orthogonal rotation"
    scale = "correlation scale" if estimator.standardize else "the data's units"
    test = [indices._test_line()]
    if np.isfinite(indices.rmsea):
        test[0] += f" RMSEA {figure(indices.rmsea)}, CFI {figure(indices.cfi)}, SRMR {figure(indices.srmr)}."
    title = f"{estimator.title}: {m} factor{'s' * (m > 1)}, {p:,} variables, n = {whole(fit.n_obs)}, {scale}"
    return Report(title, [f"{described[0].upper()}{described[1:]}.", *notes, *fit._grids(), *test], found)
