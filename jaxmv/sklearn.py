"""scikit-learn estimators over ``efa`` and ``cca``, which follow scikit-learn's classes of the same names.

Where the functions refuse data that scikit-learn accepts, the estimators accept it too: a constant column gets zero
weight, and a model that the data cannot determine is fitted with a ``FitWarning``.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ._backend import checks
from ._backend.optional import require
from ._backend.records import record, updated
from ._backend.tables import Table
from ._backend.workspace import Workspace
from ._canonical.cca import cca, read_shrinkage
from ._canonical.result import CanonicalFit
from ._factor.efa import efa, read_limits
from ._factor.exploratory import Exploratory, most_factors
from ._factor.fit import FactorFit, run_fit
from ._factor.model import FactorModel, bare_model
from ._moments.observations import MISSING

require("sklearn", "sklearn")

from sklearn.base import (  # noqa: E402
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, validate_data  # noqa: E402

__all__ = ["CCA", "FactorAnalysis"]

_FLOATS = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}  # The fits check values, and name the column.
_CONSTANT_VARIANCE = 1e-12  # scikit-learn's noise variance for a constant column.
_GLANCE = 32  # Rows that show most columns to vary, which spares a pass over the rest.


def _constant(x: np.ndarray) -> np.ndarray:
    """A mask of the columns that hold a single finite value, apart from empty cells."""
    suspects = ~(np.fmax.reduce(x[:_GLANCE]) > np.fmin.reduce(x[:_GLANCE]))
    if suspects.any():
        low, high = np.fmin.reduce(x[:, suspects]), np.fmax.reduce(x[:, suspects])
        suspects[suspects] = (low == high) & np.isfinite(low)
    return suspects


class _Columns(NamedTuple):
    """Which columns of a block go into the fit, and the way back to all of them."""

    varies: np.ndarray
    constants: np.ndarray
    names: checks.Names

    @classmethod
    def of(cls, x: np.ndarray, names: Any, argument: str) -> "_Columns":
        constant = _constant(x)
        if constant.all():
            raise ValueError(f"Every column of `{argument}` is constant, so it has no correlations.")
        if names is None and constant.any():
            names = np.arange(x.shape[1])  # So that messages count columns as the caller does.
        kept = None if names is None else tuple(str(name) for name in np.asarray(names)[~constant])
        return cls(~constant, np.fmax.reduce(x[:, constant]), kept)

    def pick(self, x: np.ndarray) -> Table:
        return Table(x[:, self.varies] if len(self.constants) else x, self.names)

    def spread(self, values: np.ndarray, fill: Any = 0) -> np.ndarray:
        """A row for every column, from one for each that varies."""
        result = np.empty((len(self.varies), *values.shape[1:]), values.dtype)
        result[self.varies], result[~self.varies] = values, fill
        return result


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "raise"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _new_rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_FLOATS | {"ensure_all_finite": self.missing == "raise"})


@record
class _Unidentified(Exploratory):
    """Maximum likelihood with more factors than ``efa`` allows. It borrows the limit of principal components."""

    def prepared(self, p: int, work: Workspace) -> Any:
        return updated(Exploratory.prepared(updated(self, method="principal_component"), p, work), method="ml")


class FactorAnalysis(_Transformer):
    """Maximum-likelihood factor analysis, in place of ``sklearn.decomposition.FactorAnalysis``.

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
        result_: The ``FactorFit`` of the columns that vary, whose divisor is n − 1; None if there are no factors.
            With a factor for every feature it lacks the last, whose loadings are zero.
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
        X = validate_data(self, X, ensure_min_samples=2, ensure_min_features=2, **_FLOATS)
        columns = _Columns.of(X, getattr(self, "feature_names_in_", None), "X")
        rows = columns.pick(X)
        n, p = rows.shape
        if self.n_components is None:
            m = max(min(most_factors(p), n - 2), 1)  # n − 1 factors would reproduce n rows with no noise.
        else:
            m = min(checks.count("n_components", self.n_components, 0), X.shape[1])
        fitted = min(m, p - 1)  # So many reproduce any covariance matrix, and further factors get no loadings.
        self.result_ = fit = self._fit_factors(rows, fitted) if fitted else None
        if fit is None:
            check_array(X, ensure_all_finite="allow-nan")
            loadings, correlation = np.zeros((p, 0), X.dtype), np.eye(0, dtype=X.dtype)
            mean, noise = np.nanmean(rows.values, axis=0), np.nanvar(rows.values, axis=0)
            total = -np.sum(~np.isnan(rows.values) * (np.log(2 * np.pi * noise) + 1)) / 2
        else:
            shrink = 1 - 1 / float(fit.n_obs)
            loadings, correlation = fit.loadings * shrink**0.5, fit.factor_correlation
            mean, noise, total = fit.mean, fit.uniquenesses * shrink, fit.n_obs * fit._log_likelihood
        self.components_, self.factor_correlation_ = np.zeros((m, X.shape[1]), X.dtype), np.eye(m, dtype=X.dtype)
        self.components_[:fitted, columns.varies], self.factor_correlation_[:fitted, :fitted] = loadings.T, correlation
        self.noise_variance_ = columns.spread(noise, _CONSTANT_VARIANCE)
        self.mean_ = columns.spread(mean, columns.constants)
        constant_cells = np.sum(~np.isnan(X[:, ~columns.varies]))
        self.loglike_ = [float(total - constant_cells * np.log(2 * np.pi * _CONSTANT_VARIANCE) / 2)]
        self.n_iter_ = 0 if fit is None else int(fit.n_iter)
        self._n_features_out = m
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The expected factors of each row, given the cells that it has."""
        X = self._new_rows(X)
        return self._model().scores(X)[:, : len(self.components_)]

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
        limits: dict[str, Any] = {"min_uniqueness": self.min_uniqueness, "tol": self.tol or None}
        limits["max_iter"], p = self.max_iter, rows.shape[1]
        if m <= most_factors(p):
            fit = efa(rows, m, rotation=None, standardize=False, missing=self.missing, **limits)
        else:
            problem = f"{p} features identify at most {most_factors(p)} of the factors, so other loadings fit as well."
            checks.warn([problem])
            estimator = _Unidentified(read_limits(**limits), None, None, None, "ml", m, False)
            fit = run_fit(rows, estimator, checks.choice("missing", self.missing, MISSING))
        if self.rotation is None:
            return fit
        unnormalized = isinstance(self.rotation, str) and self.rotation.lower() in ("varimax", "quartimax")
        return fit.rotate(self.rotation, normalize=False if unnormalized else None)

    def _model(self) -> FactorModel:
        check_is_fitted(self)
        loadings, correlation = self.components_.T, self.factor_correlation_
        if not loadings.size:  # A model needs a factor, and one without loadings changes nothing.
            loadings, correlation = np.zeros_like(self.mean_)[:, None], np.eye(1, dtype=self.mean_.dtype)
        return bare_model(loadings, self.noise_variance_, factor_correlation=correlation, mean=self.mean_)


class _Side(NamedTuple):
    """One block of a CCA in scikit-learn's terms, with a row for every column."""

    mean: np.ndarray
    unit: np.ndarray
    weights: np.ndarray
    rotations: np.ndarray
    loadings: np.ndarray
    lengths: np.ndarray  # Signed: jaxmv's unit-variance variates are scikit-learn's scores times these.

    @classmethod
    def of(cls, fit: CanonicalFit, side: str, deviations: np.ndarray, columns: _Columns, scale: bool) -> "_Side":
        """scikit-learn deflates a block after each pair, and takes the shortest weights of what remains.

        That orthonormalises the canonical weights A: with A = QR, its weights are Q and its rotations A / diag(R).
        """
        unit = deviations if scale else np.ones_like(deviations)
        canonical = getattr(fit, f"{side}_weights") * unit[:, None]
        covariances = getattr(fit, f"{side}_loadings") * (deviations / unit)[:, None]
        slopes = np.linalg.solve(canonical.T @ covariances, covariances.T).T  # Shrinkage correlates the variates.
        q, r = np.linalg.qr(canonical)
        lengths, signs = np.abs(r.diagonal()), np.sign(r.diagonal())
        matrices = map(columns.spread, (q * signs, canonical / lengths, slopes * lengths))
        mean = columns.spread(getattr(fit, f"{side}_mean"), columns.constants)
        return cls(mean, columns.spread(unit, 1), *matrices, lengths=lengths)  # type: ignore[misc]

    def reflected(self, signs: np.ndarray) -> "_Side":
        return _Side(self.mean, self.unit, *(part * signs for part in self[2:]))

    def rows(self, scores: Any, argument: str) -> np.ndarray:
        scores = check_array(scores, input_name=argument, **_FLOATS)
        return scores @ self.loadings.T * self.unit + self.mean


def _deviations(fit: CanonicalFit, x: Table, y: Table) -> list[np.ndarray]:
    """The standard deviations behind the fit's loadings. A wide fit holds none, and used only complete rows."""
    if fit._moments is not None:
        return np.split(np.sqrt(fit._moments.covariance.diagonal()), [x.shape[1]])
    complete = ~np.isnan(x.values.sum(axis=1) + y.values.sum(axis=1))
    blocks = (block.values if complete.all() else block.values[complete] for block in (x, y))
    return [block.std(axis=0, ddof=1).astype(fit.correlations.dtype) for block in blocks]


def _targets(y: Any) -> np.ndarray:
    return check_array(y, input_name="y", ensure_2d=False, **_FLOATS)


class CCA(RegressorMixin, MultiOutputMixin, _Transformer):
    """Canonical correlation analysis, in place of ``sklearn.cross_decomposition.CCA``.

    Scores have scikit-learn's scale and signs. ``result_.transform`` gives variates of unit variance.

    Args:
        n_components: The number of pairs. None means all that the blocks' ranks allow; scikit-learn's default is 2.
        scale: Whether the weights, rotations and loadings refer to standardised columns.
        shrinkage: As for ``cca``. Blocks with as many columns as rows need it, and without it they warn.
        missing: As for ``cca``. NaN cells are accepted.
        max_iter, tol, copy: Accepted and unused: the pairs are found directly, and the input is never changed.

    Attributes:
        x_rotations_, y_rotations_: (n_features, n_components): the scores are the scaled rows times these.
        x_weights_, y_weights_: The rotations, orthonormalised in order.
        x_loadings_, y_loadings_: The slopes of the scaled columns on their block's scores.
        coef_, intercept_: ``predict`` is the centred ``X`` times ``coef_.T``, plus ``intercept_``.
        correlations_: The canonical correlations.
        n_iter_: 1 for each pair.
        result_: The ``CanonicalFit`` of the columns that vary.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        scale: bool = True,
        max_iter: int = 500,
        tol: float = 1e-6,
        copy: bool = True,
        shrinkage: Any = 0.0,
        missing: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.max_iter = max_iter
        self.tol = tol
        self.copy = copy
        self.shrinkage = shrinkage
        self.missing = missing

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # It predicts each score of y by that of X, with no regression.
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the rows of ``X`` and ``y``, which are paired by position."""
        y_names, scale = getattr(y, "columns", None), checks.flag("scale", self.scale)
        options = (_FLOATS | {"ensure_min_samples": 2}, _FLOATS | {"ensure_2d": False})
        X, y = validate_data(self, X, y, validate_separately=options)
        self._one_target, y = y.ndim == 1, y.reshape(len(y), -1).astype(X.dtype, copy=False)
        self._columns = {
            "x": _Columns.of(X, getattr(self, "feature_names_in_", None), "X"),
            "y": _Columns.of(y, y_names, "y"),
        }
        blocks = self._columns["x"].pick(X), self._columns["y"].pick(y)
        self.result_ = fit = cca(*blocks, self.n_components, shrinkage=self._shrinkage(*blocks), missing=self.missing)
        first, second = (
            _Side.of(fit, side, deviations, self._columns[side], scale)
            for side, deviations in zip("xy", _deviations(fit, *blocks), strict=True)
        )
        signs = np.sign(first.weights[np.abs(first.weights).argmax(axis=0), np.arange(fit.n_components)])
        first, second = first.reflected(signs), second.reflected(signs)
        self._sides = {"x": first, "y": second}
        self.x_weights_, self.x_rotations_, self.x_loadings_ = first.weights, first.rotations, first.loadings
        self.y_weights_, self.y_rotations_, self.y_loadings_ = second.weights, second.rotations, second.loadings
        self.intercept_, self.correlations_ = second.mean, fit.correlations
        self.n_iter_, self._n_features_out = [1] * fit.n_components, fit.n_components
        return self

    @property
    def coef_(self) -> np.ndarray:
        """(n_targets, n_features). It is formed on request, since for two wide blocks it is large."""
        check_is_fitted(self)
        x, y = self._sides["x"], self._sides["y"]
        return (y.loadings * y.unit[:, None]) @ (x.rotations.T / x.unit)

    def transform(self, X: Any, y: Any = None, copy: bool = True) -> Any:
        """The scores of ``X``, or those of both blocks if ``y`` is given."""
        scores = self._scores("x", self._new_rows(X))
        if y is None:
            return scores
        y = _targets(y)
        y = y.reshape(len(y), -1)
        if y.shape[1] != len(self.intercept_):
            raise ValueError(f"`y` has {y.shape[1]} columns, but the fit had {len(self.intercept_)}.")
        return scores, self._scores("y", y)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and give the scores of both blocks. As in scikit-learn, that suits only a pipeline's last step."""
        return self.fit(X, y).transform(X, y)

    def inverse_transform(self, X: Any, y: Any = None) -> Any:
        """Rows in the data's units, from the scores of ``X``, or of both blocks."""
        check_is_fitted(self)
        rows = self._sides["x"].rows(X, "X")
        return rows if y is None else (rows, self._sides["y"].rows(y, "y"))

    def predict(self, X: Any, copy: bool = True) -> np.ndarray:
        """The rows of ``y`` whose scores equal those of ``X``."""
        scores = self._scores("x", self._new_rows(X))
        predicted = self._sides["y"].rows(scores, "X")
        return predicted[:, 0] if self._one_target else predicted

    def _scores(self, side: str, rows: np.ndarray) -> np.ndarray:
        return self.result_.transform(**{side: self._columns[side].pick(rows)}) / self._sides[side].lengths

    def _shrinkage(self, x: Table, y: Table) -> Any:
        """Too few rows leave the pairs undetermined. A trace of shrinkage picks short weights among them."""
        (n, p), q, shrinkage = x.shape, y.shape[1], read_shrinkage(self.shrinkage)
        if p + q < n or any(shrinkage):
            return shrinkage
        checks.warn([f"{p} + {q} columns in {n} rows can correlate perfectly whatever the data. Set `shrinkage`."])
        return float(np.finfo(x.values.dtype).eps) ** 0.5
