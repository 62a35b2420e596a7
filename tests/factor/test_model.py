import pickle

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import jaxmv as mv
from tests.support import (
    METHODS,
    assert_close,
    cases,
    float32,
    identified_models,
    implied,
    orthogonal,
    peak_memory,
    rows,
    seeds,
    simple_model,
    table,
    with_holes,
)

PHI = np.array([[1, 0.6], [0.6, 1]])
BASE = simple_model(7, 2)
OBLIQUE = mv.FactorModel(BASE.loadings, BASE.uniquenesses, PHI, mean=np.arange(7.0), scale=np.arange(1.0, 8))
PAIRED = mv.FactorModel(
    BASE.loadings, BASE.uniquenesses, PHI, residual_covariances=[0.2, -0.1], residual_pairs=((0, 1), (1, 4))
)


def dense(model):
    result = implied(model)
    for (i, j), value in zip(
        model.residual_pairs, model.residual_covariances if model.residual_pairs else (), strict=True
    ):
        result[i, j] = result[j, i] = result[i, j] + value
    return result * np.outer(model.scale, model.scale)


@pytest.mark.quick
@pytest.mark.parametrize("model", [BASE, OBLIQUE, PAIRED])
def test_woodbury_equals_dense_algebra(model):
    covariance, x = dense(model), model.sample(5)
    assert_allclose(model.covariance, covariance)
    assert_allclose(model.log_det, np.linalg.slogdet(covariance)[1])
    assert_allclose(model.solve(x.T), np.linalg.solve(covariance, x.T))
    assert_allclose(model.solve(x[0]), np.linalg.solve(covariance, x[0]))
    assert_allclose(model.log_prob(x), multivariate_normal(model.mean, covariance).logpdf(x))
    assert_allclose(model.log_prob(x[0]), multivariate_normal(model.mean, covariance).logpdf(x[0]))


@pytest.mark.parametrize("model", [OBLIQUE, PAIRED])
def test_samples_have_the_models_moments(model):
    z = (model.sample(200_000, seed=3) - model.mean) / model.scale
    assert_allclose(z.mean(axis=0), 0, atol=0.015)
    assert_allclose(np.cov(z.T), dense(model) / np.outer(model.scale, model.scale), atol=0.02)


@pytest.mark.parametrize("model", [OBLIQUE, PAIRED])
def test_an_incomplete_row_is_treated_as_its_own_smaller_model(model):
    x, covariance = with_holes(model.sample(12), 0.25), dense(model)
    found = zip(x, model.log_prob(x), model.scores(x), model.scores(x, method="bartlett"), strict=True)
    for row, log_prob, regression, bartlett in found:
        seen = ~np.isnan(row)
        own, centred, loadings = (
            covariance[np.ix_(seen, seen)],
            (row - model.mean)[seen],
            (model.loadings * model.scale[:, None])[seen],
        )
        weighted = np.linalg.solve(own, loadings)
        assert_allclose(log_prob, multivariate_normal(cov=own).logpdf(centred))
        assert_allclose(regression, centred @ weighted @ PHI)
        assert_allclose(bartlett, np.linalg.solve(loadings.T @ weighted, centred @ weighted), atol=1e-6)


def test_a_wholly_empty_row_has_no_score():
    assert np.isnan(BASE.scores(np.full((1, 7), np.nan))).all()


def test_an_oblique_communality_uses_the_factor_correlation():
    model = mv.FactorModel([[1.1, -0.5], [0.5, 0]], [0.2, 0.75], PHI)
    assert_allclose(model.communalities, [0.8, 0.25])
    assert_allclose(model.structure[0], [0.8, 0.16])
    assert_allclose(model.variance_explained, np.diag(PHI @ model.loadings.T @ model.loadings) / 2)


@given(identified_models(), seeds)
def test_an_orthogonal_transform_changes_nothing_observable(model, seed):
    loadings = model.loadings @ orthogonal(model.n_factors, seed)
    turned = mv.FactorModel(loadings, model.uniquenesses, mean=model.mean, scale=model.scale)
    x = model.sample(40, seed=seed)
    assert_allclose(turned.covariance, model.covariance, atol=1e-12)
    assert_allclose(turned.communalities, model.communalities)
    assert_allclose(turned.log_prob(x), model.log_prob(x))
    assert_allclose(mv.discrepancy(turned, x), mv.discrepancy(model, x))


def test_the_discrepancy_is_the_ml_fit_function():
    x = OBLIQUE.sample(60)
    ratio = np.linalg.solve(dense(OBLIQUE), np.cov(x.T))
    assert_allclose(mv.discrepancy(OBLIQUE, x), np.trace(ratio) - np.linalg.slogdet(ratio)[1] - 7)
    assert_allclose(mv.discrepancy(OBLIQUE, mv.Moments.from_covariance(dense(OBLIQUE))), 0, atol=1e-12)


def check_scores(case, convert, tolerance):
    x = convert(rows(case["dataset"]))
    fit = mv.efa(x, case["n_factors"], rotation=case["rotation"])
    own = mv.FactorModel(
        *(convert(case[k]) for k in ("loadings", "uniquenesses", "factor_correlation")), fit.mean, fit.scale
    )
    # R's rotation is good to 1e-6, so only the model built from its own loadings can be held to the tighter limit.
    for model, limit in ((own, tolerance), (fit, max(tolerance, 1e-6))):
        assert_close(model.score_weights(case["method"]), case["expected"]["weights"], limit)
        assert_close(model.scores(x[:5], method=case["method"]), case["expected"]["scores"], limit)


@cases("scores")
def test_scores_agree_with_psych(case):
    check_scores(case, np.asarray, case["tolerance"])


@pytest.mark.exhaustive
@cases("scores")
def test_scores_agree_with_psych_in_jax_float32(case):
    check_scores(case, float32, 2e-3)


@pytest.mark.parametrize("method", METHODS)
def test_an_exploratory_fits_scores_use_the_sample_covariance(method):
    x = rows("holzinger")
    fit, correlation = mv.efa(x, 3, method=method, rotation="oblimin"), np.corrcoef(x.T)
    weights = np.linalg.solve(correlation, fit.structure)
    assert_allclose(fit.score_weights(), weights, atol=1e-8)
    assert_allclose(fit.determinacy(), np.sqrt(np.diag(fit.structure.T @ weights)))
    assert_allclose(np.cov(fit.scores(x, method="ten_berge").T), fit.factor_correlation, atol=1e-8)
    assert_allclose(np.cov(fit.scores(x, method="anderson_rubin").T), np.eye(3), atol=1e-8)
    assert_allclose(fit.residuals, correlation - implied(fit), atol=1e-12)


def test_woodbury_forms_no_square_matrix():
    model = simple_model(5000, 3)
    x = model.sample(3)
    assert peak_memory(lambda: (model.log_prob(x), model.solve(x.T), model.log_det, model.scores(x), repr(model))) < 5e6


@pytest.mark.parametrize("share", [0, 0.1])
def test_many_rows_give_what_each_gives_alone(share):
    model = simple_model(3000, 3)
    x = with_holes(model.sample(50), share).astype(np.float32)
    for method in (model.log_prob, model.scores, lambda x: model.scores(x, method="bartlett")):
        assert_allclose(method(x), [method(row) for row in x], rtol=1e-6)


def test_the_density_keeps_its_digits_at_a_large_mean_and_tiny_uniquenesses():
    """With equal loadings, the sum of a row and its contrasts are independent. The rows are exact in binary."""
    p, uniqueness, contrast = 4000, 2.0**-40, np.resize([1.0, -1.0], 4000)
    model = mv.FactorModel(np.ones((p, 1)), np.full(p, uniqueness), mean=np.full(p, 2.0**30))
    factor, noise = np.arange(40.0) / 16, np.arange(40.0) % 3 * 2.0**-20
    x = 2.0**30 + factor[:, None] + noise[:, None] * contrast
    squares = p * factor**2 / (p + uniqueness) + p * noise**2 / uniqueness
    log_det = np.log(p + uniqueness) + (p - 1) * np.log(uniqueness)
    assert_allclose(model.log_prob(x), -(p * np.log(2 * np.pi) + log_det + squares) / 2, rtol=1e-12)


def test_a_fit_is_frozen_and_survives_pickling():
    fit = mv.efa(table("holzinger"), 3, rotation="oblimin")
    copy = pickle.loads(pickle.dumps(fit))
    assert repr(copy) == repr(fit) == repr(copy.refit(table("holzinger")))
    with pytest.raises(AttributeError):
        fit.loadings = None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 1)), np.ones(2)), r"`uniquenesses` must end in shape \(3,\)"),
        ((np.ones((3, 1)), [1, -1, 1]), "`uniquenesses` must be positive, and is not for column 1"),
        ((np.ones((3, 2)), np.ones(3), [[1, 2], [2, 1]]), "positive definite"),
        (([[np.nan]], [1]), "`loadings` has a value that is not finite"),
    ],
)
def test_an_impossible_model_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        mv.FactorModel(*arguments)


def test_a_float32_fit_on_the_host_has_the_discrepancy_of_its_unrounded_moments():
    random = np.random.default_rng(0)
    x = random.standard_normal((300, 7)) + random.standard_normal((300, 1))
    x[:, 1] = x[:, 0] + 1e-4 * x[:, 1]  # The rounding of its covariance matrix would swamp the determinant.
    x = x.astype(np.float32)
    with pytest.warns(mv.FitWarning, match="Heywood"):
        fit = mv.efa(x, 1, min_uniqueness=0.05)
    ratio = np.linalg.solve(fit.covariance.astype(float), np.cov(x.T.astype(float)))
    assert_allclose(fit.discrepancy, np.trace(ratio) - np.linalg.slogdet(ratio)[1] - 7, rtol=1e-4)
