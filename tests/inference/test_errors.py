import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import METHODS, assert_close, cases, data, float32, quietly, rows, simulate, with_holes

HS = rows("holzinger")


@pytest.mark.quick
@cases("standard_errors")
def test_rotated_standard_errors_agree_with_the_reference(case):
    criterion = mv.criteria.Geomin(case["epsilon"]) if case["epsilon"] else case["criterion"]
    fit = mv.efa(data(case["dataset"]), case["n_factors"]).rotate(
        criterion, oblique=case["oblique"], normalize=case["normalize"]
    )
    errors = mv.standard_errors(fit)
    for name in ("loadings", "factor_correlation", "uniquenesses"):
        assert_close(getattr(fit, name), case["expected"][name], case["tolerance"])
        assert_close(getattr(errors, name), case["expected"][f"{name}_se"], case["tolerance"])


def by_influence(estimate, n):
    """The infinitesimal jackknife, by finite differences in each row's weight."""
    steps = 1e-3 * np.eye(n)
    return np.sqrt((((estimate(1 + steps) - estimate(1 - steps)) / 2e-3) ** 2).sum(axis=0))


@pytest.mark.parametrize(
    ("method", "rotation"), list(zip(METHODS[1:], ["oblimin", "promax", None, "bentler"], strict=True))
)
@pytest.mark.parametrize("n", [40, 150])
def test_robust_errors_are_the_influence_of_the_rows(method, rotation, n):
    x = simulate(n, 6, 2, low=0.6)
    fit = mv.efa(x, 2, method=method, rotation=rotation)
    assert_allclose(
        mv.standard_errors(fit, x).loadings, by_influence(lambda w: fit.refit(x, weights=w).loadings, n), rtol=1e-3
    )


def test_robust_errors_of_a_weighted_shrunken_cca_with_confounders():
    x, y, confounds = np.hsplit(HS[:100], [3, 7])
    weights = np.linspace(0.5, 2, 100)
    fit = mv.cca(x, y, 2, shrinkage=0.2, confounds=confounds, weights=weights)
    errors = mv.standard_errors(fit, x, y, confounds=confounds, weights=weights)
    expected = by_influence(
        lambda w: mv.cca(x, y, 2, shrinkage=0.2, confounds=confounds, weights=w * weights).x_loadings, 100
    )
    assert_allclose(errors.x_loadings, expected * np.sqrt(fit.n_obs / (fit.n_obs - 2)), rtol=1e-3)


def test_a_canonical_correlation_has_hotellings_standard_error():
    fit = mv.cca(HS[:, :3], HS[:, 3:])
    assert_allclose(mv.standard_errors(fit).correlations, (1 - fit.correlations**2) / np.sqrt(301))


def test_errors_at_large_p_equal_the_influence_of_the_rows():
    x = simulate(90, 64, 2)
    fit = mv.efa(x, 2, method="minres")
    assert_allclose(
        mv.standard_errors(fit, x).loadings, by_influence(lambda w: fit.refit(x, weights=w).loadings, 90), rtol=2e-3
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda x, **options: mv.efa(x, 2, rotation="oblimin", **options),
        lambda x, **options: mv.efa(x, 2, method="principal_component", standardize=False, **options),
        lambda x, **options: mv.cfa(x, np.tile(np.eye(2), (10, 1)), residual_covariances=[(0, 1)], **options),
    ],
)
def test_errors_of_few_factors_among_many_variables_are_the_influence_of_the_rows(make):
    """The rows have their model's covariance, so that the expected information is the observed one."""
    model = mv.FactorModel(np.tile(np.eye(2), (10, 1)) * np.linspace(0.5, 0.8, 20)[:, None], np.linspace(0.3, 2, 20))
    x = simulate(100, 20, 2) ** 3
    x = x @ np.linalg.inv(np.linalg.cholesky(np.cov(x.T))).T @ np.linalg.cholesky(model.covariance).T
    errors = mv.standard_errors(make(x), x)
    expected = by_influence(lambda w: np.dstack([(fit := make(x, weights=w)).loadings, fit.uniquenesses]), 100)
    assert_allclose(np.c_[errors.loadings, errors.uniquenesses], expected, rtol=1e-3, atol=1e-9)


def test_errors_of_one_pair_among_many_variables_are_the_influence_of_the_rows():
    x, y, confounds = np.hsplit(simulate(150, 25, 3), [12, 24])
    errors = mv.standard_errors(mv.cca(x, y, 1, shrinkage=0.2, confounds=confounds), x, y, confounds=confounds)
    expected = by_influence(lambda w: mv.cca(x, y, 1, shrinkage=0.2, confounds=confounds, weights=w).y_loadings, 150)
    assert_allclose(errors.y_loadings, expected * np.sqrt(150 / 149), rtol=1e-3)


def test_a_users_criterion_gets_standard_errors():
    x = HS[:, :6]
    own = mv.efa(x, 2, rotation=lambda loadings: -jnp.sum(loadings**4))
    expected = mv.standard_errors(mv.efa(x, 2).rotate("quartimax", normalize=False)).loadings
    assert_allclose(mv.standard_errors(own).loadings, expected, atol=1e-7)


def test_robust_errors_of_incomplete_rows_are_their_influence():
    x = with_holes(simulate(80, 4, 1, low=0.6), 0.1)
    fit = mv.efa(x, 1)
    assert np.isnan(mv.standard_errors(fit).loadings).all() and "robust errors" in repr(mv.standard_errors(fit))
    assert_allclose(
        mv.standard_errors(fit, x).loadings, by_influence(lambda w: fit.refit(x, weights=w).loadings, 80), rtol=1e-3
    )


def test_errors_follow_an_alignment_and_a_batch():
    fit = mv.efa(HS, 3)
    errors = mv.standard_errors(fit)
    assert_allclose(mv.standard_errors(fit.align(-fit.loadings[:, ::-1])).loadings, errors.loadings[:, ::-1], atol=1e-7)
    assert_allclose(mv.standard_errors(mv.efa(np.stack([HS[::-1], HS]), 3)).loadings[1], errors.loadings, atol=1e-7)
    low, high = errors.interval(0.9)
    assert_allclose(high.loadings - low.loadings, 2 * 1.6448536 * errors.loadings)


def test_errors_that_are_not_valid_are_nan_with_a_reason():
    ordinal = mv.standard_errors(mv.efa(mv.polychoric(rows("lsat6")), 1))
    assert np.isnan(ordinal.loadings).all() and "`bootstrap`" in repr(ordinal)
    with quietly():
        heywood = mv.efa(HS, 4)
    assert (np.isnan(mv.standard_errors(heywood).uniquenesses) == heywood.heywood).all() and heywood.heywood.any()


@pytest.mark.parametrize("function", [mv.standard_errors, mv.bootstrap])
def test_rows_that_are_not_the_fits_own_are_refused(function):
    for fit in (mv.efa(HS[1:], 3), mv.efa(HS, 3, weights=np.linspace(1, 2, 301)), mv.efa(2 * HS, 3)):
        with pytest.raises(ValueError, match="not the rows that the fit was made from"):
            function(fit, HS)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: mv.efa(x, 2),
        lambda x: mv.efa(x, 2, rotation="oblimin"),
        lambda x: mv.cfa(x, {"a": [0, 2, 4, 6], "b": [1, 3, 5, 7]}),
    ],
)
def test_an_aligned_bootstrap_agrees_with_the_sandwich(make):
    """The two factors are equally strong and have loadings that sum to nothing, so both order and signs vary."""
    x = simulate(1500, 8, 2, low=0.7, high=0.7) * [1, 1, 1, 1, -1, -1, -1, -1]
    fit = make(x)
    result = mv.bootstrap(fit, x, n_resamples=600)
    assert result.n_failed == 0
    assert_allclose(result.standard_errors.loadings, mv.standard_errors(fit, x).loadings, rtol=0.15, atol=1e-12)
    low, high = result.interval().loadings
    assert_allclose(high - low, 3.92 * result.standard_errors.loadings, rtol=0.15, atol=1e-12)


def test_a_bootstrap_of_a_cca_agrees_with_the_sandwich_and_with_itself_on_any_backend():
    x, y = np.hsplit(simulate(800, 6, 1), 2)
    fit = mv.cca(x, y, 1)
    result = mv.bootstrap(fit, x, y, n_resamples=600, seed=jax.random.key(1))
    assert_allclose(result.standard_errors.x_weights, mv.standard_errors(fit, x, y).x_weights, rtol=0.15)
    again = mv.bootstrap(
        jax.tree.map(jnp.asarray, fit), float32(x), float32(y), n_resamples=600, seed=jax.random.key(1)
    )
    assert isinstance(again.interval().x_weights, jax.Array)
    assert_allclose(again.interval().x_weights, result.interval().x_weights, atol=1e-4)


def test_a_bootstrap_estimates_empty_cells_polychorics_and_wide_fits_afresh():
    latent = simulate(400, 5, 1)
    complete = mv.standard_errors(mv.efa(latent, 1)).loadings.mean()
    holes, codes, wide = with_holes(latent, 0.3), np.digitize(latent, [0]), simulate(400, 1100, 1)
    for x, fit in ((holes, mv.efa(holes, 1)), (codes, mv.efa(mv.polychoric(codes), 1))):
        assert 1.15 < mv.bootstrap(fit, x, n_resamples=150).standard_errors.loadings.mean() / complete < 2
    fit = mv.efa(wide, 1)  # With so many indicators a loading is a correlation with a known factor.
    found = mv.bootstrap(fit, wide, n_resamples=30).standard_errors.loadings
    assert_allclose(found.mean(), np.mean(1 - fit.loadings**2) / 20, rtol=0.1)


def test_resampling_a_table_of_patterns_is_resampling_its_people():
    patterns, counts = np.unique(rows("lsat6"), axis=0, return_counts=True)
    fit = mv.efa(patterns, 1, counts=counts, method="principal_component")
    expected = mv.standard_errors(fit.refit(rows("lsat6")), rows("lsat6")).loadings
    assert_allclose(mv.standard_errors(fit, patterns, counts=counts).loadings, expected)
    assert_allclose(mv.bootstrap(fit, patterns, counts=counts).standard_errors.loadings, expected, rtol=0.25)


def test_failed_resamples_are_counted_and_left_out():
    x = np.column_stack([simulate(60, 4, 1), np.arange(60) == 0])  # A resample without row 0 has a constant column.
    with pytest.warns(mv.FitWarning, match="resamples failed"):
        result = mv.bootstrap(mv.efa(x, 1, method="principal_component"), x, n_resamples=300)
    assert result.n_failed == np.isnan(result.replicates.loadings[:, 0, 0]).sum()
    assert abs(result.n_failed / 300 - np.exp(-1)) < 0.08
    assert np.isfinite(result.interval().loadings).all()


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_run_shows_progress_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("jaxmv._report.progress._DELAY", 0)
    mv.bootstrap(mv.efa(HS, 1), HS, n_resamples=5)
    assert ("Bootstrap" in stream.getvalue()) == terminal


@pytest.mark.parametrize(("method", "missing"), [("minres", "auto"), ("principal_component", "pairwise")])
def test_robust_errors_of_estimated_moments_are_the_influence_of_the_rows(method, missing):
    x = with_holes(simulate(80, 4, 1, low=0.6), 0.1)
    fit = mv.efa(x, 1, method=method, missing=missing)
    expected = by_influence(lambda w: fit.refit(x, weights=w).loadings, 80)
    assert_allclose(mv.standard_errors(fit, x).loadings, expected, rtol=1e-3)


def test_robust_errors_follow_the_repair_of_weighted_pairwise_moments():
    x, weights = with_holes(simulate(60, 16, 1, low=0.8, high=0.9), 0.4), np.linspace(0.5, 2, 60)
    options = {"method": "principal_component", "missing": "pairwise"}
    with pytest.warns(mv.FitWarning, match="repaired"):
        fit = mv.efa(x, 1, weights=weights, **options)
    expected = by_influence(lambda w: mv.efa(x, 1, weights=w * weights, **options).loadings, 60)
    assert_allclose(mv.standard_errors(fit, x, weights=weights).loadings, expected, rtol=1e-3)


def test_a_fit_of_pairwise_moments_is_resampled_pairwise():
    x = with_holes(simulate(80, 4, 1, low=0.6), 0.2)
    direct, by_moments = mv.efa(x, 1, missing="pairwise"), mv.efa(mv.moments(x, missing="pairwise"), 1)
    assert_allclose(mv.standard_errors(by_moments, x).loadings, mv.standard_errors(direct, x).loadings)
    assert_allclose(*(mv.bootstrap(fit, x, n_resamples=5).replicates.loadings for fit in (by_moments, direct)))


def test_confounders_widen_the_errors():
    x, y, confounds = np.hsplit(np.random.default_rng(0).normal(size=(100, 24)), [2, 4])
    fit = mv.cca(x, y, confounds=confounds)
    assert_allclose(mv.standard_errors(fit).correlations, (1 - fit.correlations**2) / np.sqrt(100 - 20))


def test_a_redundant_column_changes_no_robust_error_of_incomplete_rows():
    x, y = np.hsplit(with_holes(simulate(200, 6, 2), 0.1), 2)
    plain, padded = (mv.standard_errors(mv.cca(a, y, 2), a, y) for a in (x, np.c_[x, x.sum(axis=1)]))
    assert_allclose(padded.correlations, plain.correlations, rtol=1e-3)
