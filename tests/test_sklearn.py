"""The estimators, against scikit-learn's checks and its own classes."""

import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import cross_decomposition, decomposition
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxmv as mv
from jaxmv.sklearn import CCA, FactorAnalysis
from tests.support import quietly, rows, simulate, with_holes

X = rows("holzinger") * np.arange(1, 10)
LEFT, RIGHT = X[:, [0, 1, 3, 4, 6]], X[:, [2, 5, 7, 8]]
CCA_ATTRIBUTES = [f"{side}_{what}_" for side in "xy" for what in ("weights", "loadings", "rotations")]


def their_factors(m, **options):
    return decomposition.FactorAnalysis(m, tol=1e-11, max_iter=20_000, svd_method="lapack", **options)


def their_cca(k, **options):
    return cross_decomposition.CCA(k, tol=1e-20, max_iter=20_000, **options)


@parametrize_with_checks([FactorAnalysis(), CCA()])
def test_estimators_pass_scikit_learns_checks(estimator, check):
    with quietly():  # The checks fit noise, often with two columns.
        check(estimator)


@pytest.mark.parametrize("rotation", [None, "varimax", "quartimax"])
def test_factor_analysis_equals_scikit_learns_up_to_order_and_sign(rotation):
    ours, theirs = FactorAnalysis(3, rotation=rotation).fit(X), their_factors(3, rotation=rotation).fit(X)
    turn = np.round(np.linalg.lstsq(ours.components_.T, theirs.components_.T)[0])
    tolerance = 1e-4 if rotation is None else 2e-2  # scikit-learn's rotation stops early.
    assert_allclose(ours.components_.T @ turn, theirs.components_.T, atol=tolerance)
    assert_allclose(ours.transform(X) @ turn, theirs.transform(X), atol=tolerance)
    assert_allclose(ours.noise_variance_, theirs.noise_variance_, rtol=1e-4)
    assert_allclose(ours.mean_, theirs.mean_)
    assert_allclose(ours.loglike_[-1], theirs.loglike_[-1])
    assert_allclose(ours.score_samples(X), theirs.score_samples(X), rtol=1e-5)
    assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-3)
    assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(FactorAnalysis, decomposition.FactorAnalysis), (CCA, cross_decomposition.CCA)]
)
def test_every_parameter_of_scikit_learns_class_is_accepted(ours, theirs):
    fitted = ours(**theirs(2).get_params()).fit(X[:, :6], X[:, 6:])
    assert list(fitted.get_feature_names_out()) == list(theirs(2).fit(LEFT, RIGHT).get_feature_names_out())


def test_an_oblique_rotation_leaves_the_likelihood_unchanged():
    oblique = FactorAnalysis(3, rotation="oblimin").fit(X)
    assert np.abs(oblique.factor_correlation_[0, 1]) > 0.1
    assert_allclose(oblique.score_samples(X), FactorAnalysis(3).fit(X).score_samples(X))


def test_no_number_of_components_means_the_most_that_are_identified():
    with quietly():
        assert FactorAnalysis().fit(X).components_.shape == (5, 9)
        assert FactorAnalysis().fit(simulate(6, 20, 2)).components_.shape == (4, 20)
    assert CCA().fit(LEFT, RIGHT).x_weights_.shape == (5, 4)
    assert CCA().fit(LEFT, RIGHT[:, [0, 1, 1]]).x_weights_.shape == (5, 2)


@pytest.mark.parametrize(("p", "m"), [(2, 1), (2, 2), (4, 2), (4, 4), (9, 7)])
def test_more_factors_than_are_identified_warn_and_fit_as_well_as_scikit_learns(p, m):
    with pytest.warns(mv.FitWarning) as caught:
        ours = FactorAnalysis(m).fit(X[:, :p])
    assert "identify at most" in str(caught[0].message)
    assert ours.result_.converged
    assert ours.transform(X[:, :p]).shape == (len(X), m)
    assert ours.score(X[:, :p]) > decomposition.FactorAnalysis(m).fit(X[:, :p]).score(X[:, :p]) - 1e-6


def test_zero_factors_are_the_model_of_independent_columns():
    ours, theirs = FactorAnalysis(0).fit(X), their_factors(0).fit(X)
    assert ours.transform(X).shape == (len(X), 0)
    assert_allclose(ours.score_samples(X), theirs.score_samples(X))
    assert_allclose(ours.loglike_[-1], theirs.loglike_[-1])


def test_a_constant_column_gets_no_weight():
    padded = np.insert(X, 2, 7.0, axis=1)
    ours = FactorAnalysis(3).fit(padded)
    assert_allclose(ours.transform(padded), FactorAnalysis(3).fit_transform(X), atol=1e-8)
    assert_allclose(ours.score(padded), their_factors(3).fit(padded).score(padded), rtol=1e-6)
    assert_allclose(ours.loglike_[-1], ours.score(padded) * len(X))
    left, right = np.insert(LEFT, 1, 7.0, axis=1), np.insert(RIGHT, 0, -2.0, axis=1)
    assert_allclose(CCA(2).fit(left, right).predict(left), their_cca(2).fit(left, right).predict(left), atol=1e-6)


def test_a_column_that_only_starts_constant_is_kept():
    late = X.copy()
    late[:100, 0] = 5
    assert FactorAnalysis(2).fit(late).result_.loadings.shape == (9, 2)


def test_errors_count_columns_as_the_caller_does():
    padded = np.insert(X, 0, 7.0, axis=1)
    padded[3, 4] = np.inf
    with pytest.raises(ValueError, match='infinite value in column "4"'):
        FactorAnalysis(2).fit(padded)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("k", [1, 3, 4])
def test_cca_equals_scikit_learns_signs_included(k, scale):
    ours, theirs = CCA(k, scale=scale).fit(LEFT, RIGHT), their_cca(k, scale=scale).fit(LEFT, RIGHT)
    for name in [*CCA_ATTRIBUTES, "coef_", "intercept_"]:
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6, err_msg=name)
    scores = theirs.transform(LEFT, RIGHT)
    assert_allclose(ours.transform(LEFT, RIGHT), scores, atol=1e-6)
    assert_allclose(np.hstack(ours.inverse_transform(*scores)), np.hstack(theirs.inverse_transform(*scores)), atol=1e-6)
    assert_allclose(ours.predict(LEFT), theirs.predict(LEFT), atol=1e-6)
    assert_allclose(ours.correlations_, np.corrcoef(*scores, rowvar=False).diagonal(k))


def test_one_target_is_predicted_as_a_vector():
    target = RIGHT[:, 0]
    assert_allclose(CCA().fit(LEFT, target).predict(LEFT), their_cca(1).fit(LEFT, target).predict(LEFT), strict=True)


@pytest.mark.parametrize("n", [20, 200])
def test_shrunken_scores_follow_the_rotations_and_invert_by_least_squares(n):
    x, y = np.split(simulate(n, 36, 3) * np.arange(1, 37), [30], axis=1)
    fitted = CCA(3, shrinkage=0.5).fit(x, y)
    scores, centred = fitted.transform(x), x - x.mean(axis=0)
    assert_allclose(scores, centred / x.std(axis=0, ddof=1) @ fitted.x_rotations_, atol=1e-9)
    assert_allclose(fitted.inverse_transform(scores) - x.mean(axis=0), scores @ np.linalg.lstsq(scores, centred)[0])


def test_too_few_rows_for_cca_warn_that_the_correlations_mean_nothing():
    with pytest.warns(mv.FitWarning, match="whatever the data"):
        fitted = CCA(1).fit(LEFT[:7], RIGHT[:7])
    assert_allclose(fitted.correlations_, 1, atol=1e-6)


def test_empty_cells_are_fitted_by_full_information():
    holed = with_holes(X, 0.05)
    factors, pairs = FactorAnalysis(3).fit(holed), CCA(2).fit(holed[:, :4], holed[:, 4:])
    assert_allclose(factors.loglike_[-1], mv.efa(holed, 3).goodness_of_fit().log_likelihood)
    assert_allclose(factors.score(holed) * len(X), factors.loglike_[-1])
    assert_allclose(pairs.correlations_, mv.cca(holed[:, :4], holed[:, 4:], 2).correlations)
    assert np.isfinite(factors.transform(holed)).all()
    assert np.isfinite(pairs.predict(holed[:, :4])).all()
    with pytest.raises(ValueError, match="NaN"):
        FactorAnalysis(3, missing="raise").fit(X).transform(holed)


def test_float32_stays_float32():
    x = X.astype(np.float32)
    factors, pairs = FactorAnalysis(3).fit(x), CCA(2).fit(x[:, :4], x[:, 4:])
    arrays = [factors.components_, factors.noise_variance_, factors.score_samples(x), factors.get_precision()]
    arrays += [getattr(pairs, name) for name in CCA_ATTRIBUTES] + [pairs.coef_, pairs.predict(x[:, :4])]
    assert {a.dtype for a in arrays} == {np.dtype(np.float32)}


def test_a_grid_search_finds_the_true_number_of_factors():
    pipeline = make_pipeline(StandardScaler(), FactorAnalysis())
    with quietly():
        search = GridSearchCV(pipeline, {"factoranalysis__n_components": range(6)}, cv=3, error_score="raise")
        assert search.fit(simulate(600, 15, 3)).best_params_ == {"factoranalysis__n_components": 3}


def test_a_grid_search_prefers_shrinkage_for_few_rows():
    def correlation(estimator, x, y):
        return np.corrcoef(*estimator.transform(x, y), rowvar=False)[0, 1]

    search = GridSearchCV(CCA(1), {"shrinkage": [0.0, 0.8]}, scoring=correlation, cv=3, error_score="raise")
    assert search.fit(*np.split(simulate(60, 30, 1), 2, axis=1)).best_params_ == {"shrinkage": 0.8}


def test_names_and_the_index_survive_cloning_and_pickling():
    frame = mv.datasets.holzinger().to_frame("pandas").rename(index=str)
    estimator = clone(FactorAnalysis(2, rotation=mv.criteria.Oblimin(0.1)).set_output(transform="pandas"))
    restored = pickle.loads(pickle.dumps(estimator.fit(frame)))
    scores = restored.transform(frame)
    assert scores.equals(estimator.transform(frame))
    assert scores.index.equals(frame.index)
    assert restored.result_.names == tuple(frame.columns)
    pairs = pickle.loads(pickle.dumps(CCA().fit(frame[["x1", "x2"]], frame[["x3", "x4"]])))
    assert (pairs.result_.x_names, pairs.result_.y_names) == (("x1", "x2"), ("x3", "x4"))


def test_a_missing_scikit_learn_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "jaxmv.sklearn")
    with pytest.raises(ImportError, match=r"jaxmv\[sklearn\]"):
        import jaxmv.sklearn  # noqa: F401


@pytest.mark.parametrize("name", ["CCA", "FactorAnalysis", "_Columns", "_Side", "_Unidentified"])
def test_the_classes_that_released_pickles_name_are_found(name):
    assert isinstance(pickle.loads(f"cjaxmv.sklearn\n{name}\n.".encode()), type)
