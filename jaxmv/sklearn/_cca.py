"""``CCA``, and the way from canonical weights to scikit-learn's."""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from .._canonical.arguments import read_shrinkage
from .._canonical.cca import cca
from .._canonical.result import CanonicalFit
from .._input import checks
from .._input.tables import Table, check_distinct
from .._solvers.two_blocks import padded
from ._base import FLOATS, Columns, Transformer, column_names, frame_problems, intact, is_plain


class Side(NamedTuple):
    """One block of a CCA in scikit-learn's terms, with a row for every column."""

    mean: np.ndarray
    unit: np.ndarray
    weights: np.ndarray
    rotations: np.ndarray
    loadings: np.ndarray
    lengths: np.ndarray  # Signed: jaxmv's unit-variance variates are scikit-learn's scores times these.

    @classmethod
    def of(cls, fit: CanonicalFit, side: str, columns: Columns, scale: bool) -> "Side":
        """scikit-learn deflates a block after each pair, and takes the shortest weights of what remains.

        That orthonormalises the canonical weights A: with A = QR, its weights are Q and its rotations A / diag(R).
        """
        deviations = getattr(fit.internals, f"{side}_scale")
        unit = deviations if scale else np.ones_like(deviations)
        canonical = getattr(fit, f"{side}_weights") * unit[:, None]
        covariances = getattr(fit, f"{side}_loadings") * (deviations / unit)[:, None]
        # Shrinkage correlates the variates, and l1 can leave the last ones without any weights.
        slopes = np.linalg.solve(padded(canonical.T @ covariances), covariances.T).T
        (q, r), present = np.linalg.qr(canonical), canonical.any(axis=0)
        lengths, signs = np.where(present, np.abs(r.diagonal()), 1), np.sign(r.diagonal())
        q = q * np.logical_or.accumulate(canonical != 0, axis=1)  # Rounding would fill in the zeros.
        matrices = map(columns.spread, (q * signs, canonical / lengths, slopes * lengths))
        mean = columns.spread(getattr(fit, f"{side}_mean"), columns.constants)
        return cls(mean, columns.spread(unit, 1), *matrices, lengths=lengths)  # type: ignore[misc]

    def reflected(self, signs: np.ndarray) -> "Side":
        return Side(self.mean, self.unit, *(part * signs for part in self[2:]))

    def rows(self, scores: Any, argument: str) -> np.ndarray:
        scores = check_array(scores, input_name=argument, **FLOATS)
        return scores @ self.loadings.T * self.unit + self.mean


class CCA(RegressorMixin, MultiOutputMixin, Transformer):
    """Canonical correlation analysis, in place of ``sklearn.cross_decomposition.CCA``.

    Each pair of weights a and b maximises corr(Xa, Yb), with scores that do not correlate with the earlier pairs'.

    Scores have scikit-learn's scale and signs. ``result_.transform`` gives variates of unit variance.

    Args:
        n_components: The number of pairs. None means all that the blocks' ranks allow; scikit-learn's default is 2.
        scale: Whether the weights, rotations and loadings refer to standardised columns.
        shrinkage: As for ``cca``. Blocks with as many columns as rows need it, and without it they warn.
        l1, standardize: As for ``cca``, with one strength. The exact zeros of every pair are in the rotations.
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

    Examples:
        >>> from jaxmv.sklearn import CCA
        >>> marks = mv.datasets.exam_marks().values
        >>> CCA().fit(marks[:, :2], marks[:, 2:]).correlations_.round(3)
        array([0.663, 0.041])

    References:
        Hotelling (1936), Relations between two sets of variates. Biometrika 28.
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
        l1: float = 0.0,
        standardize: bool = True,
        missing: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.max_iter = max_iter
        self.tol = tol
        self.copy = copy
        self.shrinkage = shrinkage
        self.l1 = l1
        self.standardize = standardize
        self.missing = missing

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # It predicts each score of y by that of X, with no regression.
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the rows of ``X`` and ``y``, which are paired by position."""
        X, y, scale = intact(X, "X"), intact(y, "y"), checks.flag("scale", self.scale)
        x_names, self._y_names = column_names(X), column_names(y)
        options = (FLOATS | {"ensure_min_samples": 2}, FLOATS | {"ensure_2d": False})
        X, y = validate_data(self, X, y, skip_check_array=is_plain(X) and is_plain(y), validate_separately=options)
        self._one_target, y = y.ndim == 1, y.reshape(len(y), -1).astype(X.dtype, copy=False)
        checks.warn(frame_problems(X, x_names, "X") + frame_problems(y, self._y_names, "y"))
        check_distinct(self._y_names or (), "`y`")
        self._columns = {
            "x": Columns.of(X, getattr(self, "feature_names_in_", None), "X"),
            "y": Columns.of(y, self._y_names, "y"),
        }
        blocks = self._columns["x"].pick(X), self._columns["y"].pick(y)
        l1 = checks.number("l1", self.l1, 0, np.inf, closed=True)
        given = {"l1": l1, "standardize": self.standardize, "missing": self.missing}
        self.result_ = fit = cca(*blocks, self.n_components, shrinkage=self._shrinkage(*blocks), **given)
        first, second = (Side.of(fit, side, self._columns[side], scale) for side in "xy")
        largest = first.weights[np.abs(first.weights).argmax(axis=0), np.arange(fit.n_components)]
        signs = np.copysign(np.ones_like(largest), largest)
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
        y = intact(y, "y")
        names = column_names(y)
        if names and self._y_names and names != self._y_names:
            raise ValueError(f"`y` must have the fit's columns, in their order: {checks.listing(self._y_names)}.")
        y = check_array(y, input_name="y", ensure_2d=False, **FLOATS)
        y = y.reshape(len(y), -1)
        if y.shape[1] != len(self.intercept_):
            raise ValueError(f"`y` has {y.shape[1]} columns, but the fit had {len(self.intercept_)}.")
        checks.warn(frame_problems(y, names, "y"))
        return scores, self._scores("y", y)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and give the scores of both blocks. As in scikit-learn, that suits only a pipeline's last step."""
        self.fit(X, y)
        x_rows, y_rows = (check_array(intact(a, name), ensure_2d=False, **FLOATS) for name, a in (("X", X), ("y", y)))
        return self._scores("x", x_rows), self._scores("y", y_rows.reshape(len(y_rows), -1))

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
        if p + q < n or any(shrinkage) or self.l1:
            return shrinkage
        checks.warn([f"{p} + {q} columns in {n} rows can correlate perfectly whatever the data. Set `shrinkage`."])
        return float(np.finfo(x.values.dtype).eps) ** 0.5
