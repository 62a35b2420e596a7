"""``FactorAnalysis``."""

from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from .._arrays.records import record
from .._exploratory.exploratory import Exploratory, most_factors
from .._fits.efa import efa, read_limits
from .._fits.fit import FactorFit, run_fit
from .._fits.fitted import statistics_of
from .._fits.routes import Job
from .._input import checks
from .._input.tables import Table
from .._model.model import FactorModel, bare_model
from .._moments.observations import MISSING
from ._base import FLOATS, Columns, Transformer, column_names, frame_problems, intact, is_plain

_CONSTANT_VARIANCE = 1e-12  # scikit-learn's noise variance for a constant column.


@record
class Unidentified(Exploratory):
    """Maximum likelihood with more factors than the variables identify, which scikit-learn allows."""

    def factor_limit(self, p: int) -> int:
        return p


class FactorAnalysis(Transformer):
    """Maximum-likelihood factor analysis, in place of ``sklearn.decomposition.FactorAnalysis``.

    The rows are normal with covariance W'ΦW + Ψ, for the ``components_`` W and the diagonal ``noise_variance_`` Ψ.

    Args:
        n_components: The number of factors. None means the largest that is identified; scikit-learn's None means
            one for each feature. More than are identified are fitted with a warning.
        tol: Stop when no noise variance would change by more than this share; by default it follows the dtype.
            scikit-learn's is a gain in log-likelihood.
        max_iter: The most evaluations of the objective from one start.
        rotation: None, or any rotation of ``efa``. As in scikit-learn, "varimax" and "quartimax" are without Kaiser
            normalisation.
        min_uniqueness, missing: As for ``efa``. NaN cells are accepted.
        copy, noise_variance_init, svd_method, iterated_power, random_state: Accepted and unused: the fit is
            deterministic, chooses its own starts and never changes its input.

    Attributes:
        components_: The loadings, (n_components, n_features), in the data's units. Each row sums to a positive number.
        noise_variance_, mean_: (n_features,). As in scikit-learn, variances have divisor n.
        factor_correlation_: The identity, unless the rotation is oblique.
        loglike_: A list of one entry, the final log-likelihood.
        n_iter_: Evaluations of the objective.
        result_: The ``FactorFit`` of the columns that vary, whose divisor is n − 1.
            With a factor for every feature it lacks the last, whose loadings are zero.

    Examples:
        >>> from jaxmv.sklearn import FactorAnalysis
        >>> FactorAnalysis(3).fit(mv.datasets.holzinger().values).noise_variance_[:3].round(2)
        array([0.7 , 1.03, 0.69])

    References:
        Jöreskog (1967), Some contributions to maximum likelihood factor analysis. Psychometrika 32.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        tol: float | None = None,
        copy: bool = True,
        max_iter: int = 1000,
        noise_variance_init: Any = None,
        svd_method: str = "randomized",
        iterated_power: int = 3,
        rotation: Any = None,
        random_state: Any = 0,
        min_uniqueness: float | None = None,
        missing: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.tol = tol
        self.copy = copy
        self.max_iter = max_iter
        self.noise_variance_init = noise_variance_init
        self.svd_method = svd_method
        self.iterated_power = iterated_power
        self.rotation = rotation
        self.random_state = random_state
        self.min_uniqueness = min_uniqueness
        self.missing = missing

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the rows of ``X``; ``y`` is ignored."""
        X = intact(X, "X")
        names = column_names(X)
        X = validate_data(self, X, skip_check_array=is_plain(X), ensure_min_samples=2, ensure_min_features=2, **FLOATS)
        checks.warn(frame_problems(X, names, "X"))
        columns = Columns.of(X, getattr(self, "feature_names_in_", None), "X")
        if (empty := np.isnan(X[0])).any() and (empty := empty & np.isnan(X).all(axis=0)).any():
            raise checks.refusal(checks.NO_VALUES, "X", names, empty)
        rows = columns.pick(X)
        n, p = rows.shape
        if self.n_components is None:
            m = max(min(most_factors(p), n - 2), 1)  # n − 1 factors would reproduce n rows with no noise.
        else:
            m = min(checks.count("n_components", self.n_components, 0), X.shape[1])
        fitted = min(m, p - 1)  # So many reproduce any covariance matrix, and further factors get no loadings.
        self.result_ = fit = self._fit_factors(rows, fitted)
        shrink = 1 - 1 / float(fit.n_obs)
        loadings, correlation = fit.loadings * shrink**0.5, fit.factor_correlation
        mean, noise, total = fit.mean, fit.uniquenesses * shrink, fit.n_obs * statistics_of(fit).log_likelihood
        self.components_, self.factor_correlation_ = np.zeros((m, X.shape[1]), X.dtype), np.eye(m, dtype=X.dtype)
        self.components_[:fitted, columns.varies], self.factor_correlation_[:fitted, :fitted] = loadings.T, correlation
        self.noise_variance_ = columns.spread(noise, _CONSTANT_VARIANCE)
        self.mean_ = columns.spread(mean, columns.constants)
        constant_cells = np.sum(~np.isnan(X[:, ~columns.varies]))
        self.loglike_ = [float(total - constant_cells * np.log(2 * np.pi * _CONSTANT_VARIANCE) / 2)]
        self.n_iter_ = int(fit.n_iter)
        self._n_features_out = m
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The expected factors of each row, given the cells that it has."""
        X = self._new_rows(X)
        return self._model().scores(X)

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and give the expected factors of the same rows."""
        self.fit(X)
        return self._model().scores(check_array(intact(X, "X"), **FLOATS))

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-likelihood of each row, over the cells that it has."""
        X = self._new_rows(X)
        return self._model().log_prob(X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows; ``y`` is ignored."""
        return float(np.mean(self.score_samples(X)))

    def get_covariance(self) -> np.ndarray:
        """The covariance matrix that the model implies."""
        return self._model().covariance

    def get_precision(self) -> np.ndarray:
        """The inverse of ``get_covariance()``."""
        return self._model().solve(np.eye(self.n_features_in_, dtype=self.mean_.dtype))

    def _fit_factors(self, rows: Table, m: int) -> FactorFit:
        limits: dict[str, Any] = {
            "min_uniqueness": self.min_uniqueness,
            "tol": self.tol or None,
            "max_iter": self.max_iter,
        }
        p = rows.shape[1]
        if m <= most_factors(p):
            fit = efa(rows, m, rotation=None, standardize=False, missing=self.missing, **limits)
        else:
            problem = f"{p} features identify at most {most_factors(p)} of the factors, so other loadings fit as well."
            checks.warn([problem])
            estimator = Unidentified(
                limits=read_limits(**limits),
                criterion=None,
                penalty=None,
                settings=None,
                method="ml",
                m=m,
                standardize=False,
            )
            fit = run_fit(rows, Job(estimator, checks.choice("missing", self.missing, MISSING)))
        if self.rotation is None:
            return fit
        unnormalized = isinstance(self.rotation, str) and self.rotation.lower() in ("varimax", "quartimax")
        return fit.rotate(self.rotation, normalize=False if unnormalized else None)

    def _model(self) -> FactorModel:
        check_is_fitted(self)
        loadings, correlation = self.components_.T, self.factor_correlation_
        return bare_model(loadings, self.noise_variance_, factor_correlation=correlation, mean=self.mean_)
