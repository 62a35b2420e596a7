import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import jaxmv as mv
from tests.support import assert_close, cases, finite_differences, float32, rows, simple_model, simulate, with_holes

SMALL = with_holes(simulate(200, 6, 1), 0.15)


@pytest.mark.quick
@cases("missing")
def test_full_information_agrees_with_lavaan(case):
    x, expected, tolerance = rows("bfi"), case["expected"], case["tolerance"]
    found = mv.moments(x) if case["kind"] == "saturated" else mv.efa(x, case["n_factors"])
    assert found.n_obs == 2800 and "508 empty cells" in repr(found)
    assert_close(found.mean, expected["mean"], tolerance)
    assert_close(found.covariance * 2799 / 2800, expected["covariance"], tolerance)
    if case["kind"] == "efa":
        indices = found.goodness_of_fit(correction=None)
        assert_close(found.uniquenesses, expected["standardized_uniquenesses"], tolerance)
        for name in ("chi_square", "df", "n_parameters", "aic", "bic"):
            assert_close(getattr(indices, name), expected[name], tolerance)
        assert_allclose(indices.log_likelihood, expected["loglik"], atol=1e-3, rtol=0)
        assert np.isfinite(found.scores(x)).all()


@pytest.mark.parametrize(
    "fit", [lambda x: mv.efa(x, 2), lambda x: mv.cfa(x, {"a": range(0, 20, 2), "b": range(1, 20, 2)})]
)
def test_the_likelihood_is_at_its_maximum_when_every_row_has_its_own_pattern(fit):
    x = with_holes(simulate(300, 20, 2), 0.35)
    assert len(np.unique(np.isnan(x), axis=0)) >= 299
    found = fit(x)

    def log_likelihood(mean, covariance):
        seen = ~np.isnan(x)
        return sum(
            multivariate_normal(mean[s], covariance[np.ix_(s, s)]).logpdf(row[s])
            for row, s in zip(x, seen, strict=True)
        )

    mean, covariance, direction = found.mean, found.covariance * 299 / 300, np.cos(np.arange(20))
    assert_allclose(found.goodness_of_fit().log_likelihood, log_likelihood(mean, covariance))
    slope = finite_differences(lambda t: log_likelihood(mean + t * direction, covariance + t * np.diag(direction)))[0]
    assert abs(slope) < 1e-4


def monotone(n):
    """The last two of four columns are empty in most rows."""
    x = simulate(n, 4, 1)
    x[n // 3 :, 2:] = np.nan
    return x


def test_a_monotone_pattern_has_andersons_closed_form():
    """The margin of the first columns comes from all rows, and the regression on them from the complete ones."""
    x = monotone(90)
    weights = np.stack([np.ones(90), np.linspace(0.5, 2, 90)])
    found = mv.moments(x, weights=weights)
    for member, w in enumerate(weights):
        head, part = np.cov(x[:, :2].T, aweights=w, ddof=0), np.cov(x[:30].T, aweights=w[:30], ddof=0)
        slopes = np.linalg.solve(part[:2, :2], part[:2])
        means = np.average(x[:, :2], axis=0, weights=w), np.average(x[:30], axis=0, weights=w[:30])
        scatter = found.covariance[member] * (1 - 1 / found.n_obs[member])
        assert_allclose(scatter, part + slopes.T @ (head - part[:2, :2]) @ slopes, atol=1e-7)
        assert_allclose(found.mean[member], means[1] + (means[0] - means[1][:2]) @ slopes, atol=1e-7)


def test_gradients_pass_through_a_common_pattern(torch):
    x, direction = monotone(60), simulate(60, 4, 1, seed=3)
    tensor = torch.tensor(x, requires_grad=True)
    mv.moments(tensor).covariance[0, 3].backward()
    expected = finite_differences(lambda t: mv.moments(x + t * direction).covariance[0, 3], 1e-2)[0]
    assert_allclose((tensor.grad.numpy() * direction).sum(), expected, rtol=1e-4)


def test_new_rows_are_completed_in_their_own_order_however_many_cells_they_lack():
    x = with_holes(simulate(900, 24, 2), 0.05)
    x[5], x[7, 2:] = np.nan, np.nan
    fit, moments = mv.cca(x[:, :20], x[:, 20:], 1), mv.moments(x)
    variates = fit.transform(x[:, :20])
    assert np.isnan(variates[5]).all()
    for row in (0, 7, 899):
        seen = np.flatnonzero(~np.isnan(x[row, :20]))
        slopes = np.linalg.solve(moments.covariance[np.ix_(seen, seen)], moments.covariance[seen, :20])
        assert_allclose(variates[row], (x[row] - moments.mean)[seen] @ slopes @ fit.x_weights, atol=1e-6)


def test_common_and_rare_patterns_add_up_to_the_likelihood_of_their_rows():
    x = with_holes(monotone(150), 0.05)
    fit = mv.efa(x, 1)
    seen, covariance = ~np.isnan(x), fit.covariance * (1 - 1 / fit.n_obs)
    expected = sum(
        multivariate_normal(fit.mean[s], covariance[np.ix_(s, s)]).logpdf(row[s])
        for row, s in zip(x, seen, strict=True)
        if s.any()
    )
    assert_allclose(fit.goodness_of_fit().log_likelihood, expected)


def test_a_model_is_fitted_even_where_the_unrestricted_likelihood_is_unbounded():
    x = with_holes(simulate(40, 12, 1), 0.45)
    with pytest.warns(mv.FitWarning, match="no unrestricted covariance"):
        fit, by_moments = mv.efa(x, 1), mv.efa(x, 1, method="minres")
    assert fit.converged and np.isnan(fit.goodness_of_fit().chi_square) and not by_moments.converged


def test_data_missing_at_random_bias_listwise_deletion_but_not_the_default():
    model = simple_model(6, 1, low=0.7, high=0.7)
    x = model.sample(20_000)
    x[(x[:, :1] > 0) & (np.random.default_rng(1).random(x.shape) < 0.5) & (np.arange(6) > 0)] = np.nan
    for method in ("ml", "minres"):
        assert_allclose(mv.efa(x, 1, method=method).loadings, model.loadings, atol=0.02)
    assert np.abs(mv.efa(x, 1, missing="listwise").loadings - model.loadings).max() > 0.08


def test_full_information_runs_under_jit_where_auto_gives_a_flagged_nan():
    expected = mv.efa(SMALL, 1, rotation=None)
    found = jax.jit(lambda x: mv.efa(x, 1, rotation=None, missing="fiml"))(float32(SMALL))
    assert found.converged
    assert_allclose(
        [*found.loadings[:, 0], found.discrepancy], [*expected.loadings[:, 0], expected.discrepancy], atol=2e-4
    )
    assert_allclose(
        jax.jit(lambda x: found.log_prob(x, missing="fiml"))(float32(SMALL)), expected.log_prob(SMALL), atol=2e-3
    )
    blind = jax.jit(lambda x: mv.efa(x, 1, rotation=None))(float32(SMALL))
    assert np.isnan(blind.loadings).all() and not blind.converged


def test_members_with_their_own_gaps_and_weights_have_andersons_means():
    """With one incomplete column, its mean is that of its regression on the others, in the rows that show it."""
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(3, 400, 4)) @ np.triu(np.ones((4, 4))), random.uniform(0.2, 2, (2, 3, 400))
    x[..., 3][random.random((3, 400)) < [[0.0], [0.1], [0.6]]] = np.nan
    found = mv.moments(x, weights=weights).mean[..., 3]
    for i, j in np.ndindex(2, 3):
        design, seen, roots = np.c_[np.ones(400), x[j, :, :3]], ~np.isnan(x[j, :, 3]), np.sqrt(weights[i, j])
        slopes = np.linalg.lstsq((design * roots[:, None])[seen], (x[j, :, 3] * roots)[seen])[0]
        assert_allclose(found[i, j], np.average(design @ slopes, weights=weights[i, j]), atol=1e-7)


def test_a_batch_of_incomplete_tables_equals_a_loop():
    x = np.stack([SMALL, simulate(200, 6, 1, seed=5), np.full((200, 6), np.nan)])
    batch = mv.efa(x, 1)
    assert batch.converged.tolist() == [True, True, False]
    for index in (0, 1):
        assert_allclose(batch.loadings[index], mv.efa(x[index], 1).loadings, atol=1e-7)
        assert_allclose(batch.discrepancy[index], mv.efa(x[index], 1).discrepancy, atol=1e-9)


@pytest.mark.parametrize("x", [SMALL, simulate(200, 6, 1)], ids=["incomplete", "complete"])
@pytest.mark.parametrize("missing", ["auto", "pairwise", "listwise"])
def test_wholly_empty_rows_change_nothing(x, missing):
    padded = np.insert(x, [0, 50, 200], np.nan, axis=0)
    assert repr(mv.efa(padded, 1, missing=missing)) == repr(mv.efa(x, 1, missing=missing))
    assert repr(mv.cca(*np.hsplit(padded, 2), missing=missing)) == repr(mv.cca(*np.hsplit(x, 2), missing=missing))


def test_counts_apply_to_incomplete_rows():
    counts = np.arange(200) % 3
    assert repr(mv.efa(SMALL, 1, counts=counts)) == repr(mv.efa(np.repeat(SMALL, counts, axis=0), 1))


def test_pairwise_moments_are_pandas():
    found = mv.moments(SMALL, missing="pairwise")
    assert_allclose(found.correlation, pd.DataFrame(SMALL).corr())
    assert_allclose(found.covariance.diagonal(), np.nanvar(SMALL, axis=0, ddof=1))


def test_an_indefinite_pairwise_matrix_is_repaired_and_the_summary_says_by_how_much():
    t, noise, gap = np.arange(10.0), np.cos(np.arange(10)), np.full(10, np.nan)
    x = np.hstack([[t, t + noise, gap], [gap, t, t + noise], [t, gap, noise - t]]).T
    with pytest.warns(mv.FitWarning, match="repaired"):
        found = mv.moments(x, missing="pairwise")
    assert np.linalg.eigvalsh(found.correlation)[0] > 0
    assert_allclose(found.repair, np.abs(found.correlation - pd.DataFrame(x).corr().to_numpy()).max())
    assert f"{found.repair:.2g}" in repr(found)


@pytest.mark.parametrize(
    "estimate", [lambda x: mv.efa(x, 1, method="minres"), mv.polychoric, lambda x: mv.efa(x, 1, ordinal=True)]
)
def test_a_pair_that_was_never_observed_is_named(estimate):
    x = np.sign(SMALL)
    x[:100, 1] = x[100:, 4] = np.nan
    with pytest.raises(ValueError, match="Columns 1 and 4 are never observed together"):
        estimate(x)


def test_complete_data_tests_are_withheld_from_estimated_moments():
    for fit in (mv.efa(mv.moments(SMALL), 1), mv.efa(SMALL, 1, missing="pairwise")):
        assert np.isnan(fit.goodness_of_fit().p_value) and "complete-data formulas" in repr(fit)
    assert np.isnan(mv.adequacy(SMALL).p_value)


def test_cca_of_incomplete_rows_uses_em_and_the_observed_data_test():
    x, y = np.hsplit(SMALL, 2)
    fit, joint = mv.cca(x, y), mv.moments(SMALL)
    assert_allclose(fit.correlations, mv.cca_from_moments(joint, 3).correlations)
    assert np.isnan(fit.tests(correction=None).p_value[1:]).all() and np.isnan(fit.tests().pillai.p_value)
    row = x[np.isnan(x).sum(axis=1) == 1][:1]
    seen = ~np.isnan(row[0])
    filled = joint.covariance[:3, :3][:, seen] @ np.linalg.solve(
        joint.covariance[:3, :3][np.ix_(seen, seen)], (row[0] - joint.mean[:3])[seen]
    )
    assert_allclose(fit.transform(row)[0], filled @ fit.x_weights, atol=1e-7)


def test_the_printed_tests_of_incomplete_rows_keep_their_level():
    model = simple_model(6, 1)
    x = model.sample(1000 * 150).reshape(1000, 150, 6)
    x[(x[..., :1] > 0) & (np.random.default_rng(1).random(x.shape) < 0.4) & (np.arange(6) > 0)] = np.nan
    fits = mv.efa(x, 1, rotation=None)
    assert 0.03 <= np.mean(fits.goodness_of_fit(correction="bartlett").p_value < 0.05) <= 0.07
    # The mean of 1,000 draws of χ²(9) has a standard error of 0.134.
    assert abs(fits.goodness_of_fit().scaled_chi_square.mean() - 9) < 3 * 0.134
    unrelated = np.roll(x[..., 3:], 1, axis=0)
    assert 0.03 <= np.mean(mv.cca(x[..., :3], unrelated).tests().p_value[:, 0] < 0.05) <= 0.07


def test_a_pair_without_information_is_flagged_in_a_batch_and_named_alone():
    apart, skipped = SMALL.copy(), np.round(simulate(200, 4, 1))
    apart[:100, 1] = apart[100:, 4] = np.nan
    assert mv.efa(np.stack([SMALL, apart]), 1, method="minres").converged.tolist() == [True, False]
    skipped[skipped[:, 0] != 0, 2] = np.nan
    for call in (lambda: mv.moments(skipped, missing="pairwise"), lambda: mv.polychoric(skipped)):
        with pytest.raises(ValueError, match="Column 0 is constant in the rows that show column 2"):
            call()


def test_a_complete_member_keeps_its_statistics_beside_an_incomplete_one():
    x = np.stack([simulate(200, 6, 1), SMALL])
    for statistic in (
        lambda x: mv.efa(x, 1).goodness_of_fit().aic,
        lambda x: mv.adequacy(x).p_value,
        lambda x: mv.cca(x[..., :3], x[..., 3:]).tests().f,
    ):
        assert_allclose(statistic(x)[0], statistic(x[0]), rtol=1e-6)


def test_an_empty_row_needs_no_weight():
    weights = np.linspace(1, 2, 200)
    padded = mv.moments(np.vstack([SMALL, [np.nan] * 6]), weights=np.append(weights, np.nan))
    assert_allclose(padded.covariance, mv.moments(SMALL, weights=weights).covariance, atol=1e-8)


def test_a_bartlett_score_of_a_skipped_scale_is_nan():
    x = rows("holzinger").copy()
    fit = mv.efa(x, 3, rotation="oblimin")
    x[:, 6:] = np.nan
    scores = fit.scores(x, method="bartlett")
    assert np.isnan(scores).all(axis=0).tolist() == np.isnan(scores).any(axis=0).tolist() == [False, False, True]
