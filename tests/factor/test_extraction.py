import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxmv as mv
from tests.support import (
    METHODS,
    assert_close,
    cases,
    data,
    factor_models,
    float32,
    hard_problem,
    identified_models,
    implied,
    large_hard_problem,
    load_cases,
    quietly,
    rows,
    seeds,
    simple_model,
    simulate,
    unit_model,
)

EXTRACTION = load_cases("extraction")


def check_extraction(case, convert, tolerance):
    with quietly():
        fit = mv.efa(
            data(case["dataset"], convert),
            case["n_factors"],
            method=case["method"],
            rotation=None,
            min_uniqueness=0.005,
        )
    expected = case["expected"]
    assert fit.converged
    assert bool(fit.heywood.any()) == case["heywood"]
    assert_close(fit.loadings, expected["loadings"], tolerance)
    assert_close(fit.uniquenesses, expected["uniquenesses"], tolerance)
    if case["method"] == "ml":
        test = fit.goodness_of_fit(correction="bartlett")
        assert_close(fit.discrepancy, expected["discrepancy"], tolerance)
        assert test.df == expected["df"]
        if expected["df"]:
            assert_close([test.chi_square, test.p_value], [expected["statistic"], expected["p_value"]], tolerance)
        else:
            assert np.isnan(test.p_value)
    if case["method"] == "minres":
        assert_close((np.asarray(fit.residuals) ** 2).sum() / 2, expected["objective"], tolerance)


@pytest.mark.quick
@cases("extraction")
def test_extractions_agree_with_r(case):
    check_extraction(case, np.asarray, case["tolerance"])


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            c, id=c["id"], marks=() if c["dataset"] == "holzinger" and c["n_factors"] == 3 else pytest.mark.exhaustive
        )
        for c in EXTRACTION
    ],
)
def test_extractions_agree_with_r_in_jax_float32(case):
    check_extraction(case, float32, 2e-3)


def profile(correlation, m):
    """F and its gradient in the log uniquenesses, straight from the textbook."""

    def function(x):
        values, vectors = np.linalg.eigh(correlation * np.exp(-np.add.outer(x, x) / 2))
        rest = (np.arange(len(x)) < len(x) - m) | (values < 1)
        return np.sum(values[rest] - np.log(values[rest]) - 1), vectors[:, rest] ** 2 @ (1 - values[rest])

    return function


def fit_hard(correlation, n, m):
    """The fit, after checking that its convergence is true."""
    with quietly():
        fit = mv.efa(mv.Moments.from_covariance(correlation, n), m, rotation=None, min_uniqueness=0.005)
    value, gradient = profile(np.asarray(correlation), m)(np.log(fit.uniquenesses))
    assert fit.converged
    assert_allclose(fit.discrepancy, value, atol=1e-9)
    assert np.abs(np.where(fit.heywood, np.minimum(gradient, 0), gradient)).max() < 1e-8
    return fit


def test_ml_reaches_the_best_known_optimum_of_hard_problems():
    hard = load_cases("hard_ml")
    excess = [
        fit_hard(c["correlation"], c["n_obs"], c["n_factors"]).discrepancy - c["expected"]["best_discrepancy"]
        for c in hard
    ]
    assert np.mean(np.array(excess) < 1e-6) >= 0.99


def test_ml_matches_a_search_from_many_starts_on_fresh_hard_problems():
    reached = []
    for seed in range(5000, 5050):
        correlation, n, m = hard_problem(seed)
        p, function = len(correlation), profile(correlation, m)
        starts = np.log(np.random.default_rng(seed).uniform(0.02, 1, (8, p)))
        best = min(
            minimize(function, x, jac=True, method="L-BFGS-B", bounds=[(np.log(0.005), 0)] * p).fun for x in starts
        )
        reached.append(fit_hard(correlation, n, m).discrepancy < best + 1e-6)
    assert np.mean(reached) >= 0.98


def test_no_fit_of_a_large_hard_problem_is_worse_than_factanals():
    """Too few factors, or two pairs of near duplicates, among 30 to 400 variables."""
    for case in load_cases("hard_ml_large"):
        correlation, n, m = large_hard_problem(case["seed"])
        assert_allclose(np.linalg.slogdet(correlation)[1], case["log_det"], atol=1e-6)
        with quietly():
            fit = mv.efa(mv.Moments.from_covariance(correlation, n), m, rotation=None, min_uniqueness=0.005)
        assert fit.converged
        assert fit.discrepancy <= (case["factanal_discrepancy"] or np.inf) + 1e-6, case["seed"]


def triad(r12, r13, r23):
    return mv.Moments.from_covariance([[1, r12, r13], [r12, 1, r23], [r13, r23, 1]], 100)


def test_spearmans_triad_is_solved_exactly_and_has_no_test():
    fit = mv.efa(triad(0.67, 0.64, 0.67), 1)
    assert_allclose(fit.loadings[:, 0], [0.8, 0.8375, 0.8], atol=1e-9)
    assert np.isnan(fit.goodness_of_fit().p_value)
    assert "no degrees of freedom" in repr(fit)


def test_the_textbook_heywood_case_stops_on_the_floor_and_warns_once():
    with pytest.warns(mv.FitWarning, match="Heywood case in column 0") as caught:
        fit = mv.efa(triad(0.9, 0.7, 0.4), 1)
    assert [warning.filename for warning in caught] == [__file__]
    assert fit.converged and fit.heywood.tolist() == [True, False, False]
    assert_allclose(fit.uniquenesses, [0.005, 0.1888, 0.5152], atol=1e-4)
    assert_allclose(fit.loadings[:, 0], [0.9975, 0.9007, 0.6963], atol=1e-4)
    assert_allclose(fit.discrepancy, 0.8043, atol=1e-4)


def test_principal_factors_are_unbounded_and_then_have_no_inverse():
    with pytest.warns(mv.FitWarning, match="not positive"):
        fit = mv.efa(triad(0.9, 0.7, 0.4), 1, method="principal_factor")
    assert_allclose(fit.uniquenesses[0], -0.575, atol=1e-8)
    with pytest.raises(ValueError, match=r"positive uniquenesses.*column 0"):
        fit.log_prob(np.zeros((1, 3)))


@pytest.mark.parametrize("method", ["ml", "minres", "principal_factor"])
@pytest.mark.parametrize("p", [6, 40, 90])
def test_the_identity_has_no_loadings(method, p):
    fit = mv.efa(mv.Moments.from_covariance(np.eye(p), 100), 2, method=method)
    assert_allclose(fit.loadings, 0, atol=1e-9)
    assert_allclose(fit.uniquenesses, 1)


@pytest.mark.parametrize("method", ["ml", "minres"])
@pytest.mark.parametrize(("p", "uniqueness"), [(9, 1e-3), (9, 4.8e-3), (9, 1e-6), (40, 1e-3), (80, 1e-3)])
def test_the_floor_does_not_spoil_clean_data(method, p, uniqueness):
    loadings = simple_model(p, 2).loadings
    loadings = loadings * np.sqrt((1 - uniqueness) / (loadings**2).sum(axis=1, keepdims=True))
    fit = mv.efa(mv.Moments.from_covariance(loadings @ loadings.T + uniqueness * np.eye(p), 500), 2, method=method)
    assert_allclose(fit.uniquenesses, uniqueness, rtol=1e-3)
    assert method != "ml" or fit.goodness_of_fit().chi_square < 1e-4


def test_true_heywood_cases_keep_factanals_floor_by_default():
    for case in (c for c in EXTRACTION if c["heywood"] and c["method"] in ("ml", "minres")):
        with pytest.warns(mv.FitWarning, match="Heywood"):
            fit = mv.efa(data(case["dataset"]), case["n_factors"], method=case["method"])
        assert_close(fit.uniquenesses, case["expected"]["uniquenesses"], 1e-6)


def test_a_duplicated_column_gives_two_heywood_cases():
    x = rows("holzinger")
    with pytest.warns(mv.FitWarning, match="columns 3 and 9"):
        fit = mv.efa(np.column_stack([x, x[:, 3]]), 3)
    assert fit.converged
    assert "singular" in repr(fit)


def test_fewer_rows_than_variables_fit_without_a_test():
    with quietly():
        fit = mv.efa(simulate(10, 20, 2), 2)
    assert fit.converged and np.isfinite(fit.loadings).all()
    assert np.isnan(fit.goodness_of_fit().chi_square)
    assert "no more rows than variables" in repr(fit)


def test_a_determinant_that_underflows_is_still_right():
    correlation = np.full((200, 200), 0.9) + 0.1 * np.eye(200)
    assert_allclose(mv.efa(mv.Moments.from_covariance(correlation), 1).log_det, -453.021, atol=1e-3)


def test_principal_components_have_no_chi_square():
    assert np.isnan(mv.efa(rows("holzinger"), 3, method="principal_component").goodness_of_fit().chi_square)


def test_principal_components_of_s_are_scaled_eigenvectors():
    x = rows("holzinger") * [100, *[1] * 8]
    values, vectors = np.linalg.eigh(np.cov(x.T))
    fit = mv.efa(x, 2, method="principal_component", rotation=None, standardize=False)
    assert_allclose(np.abs(fit.loadings), np.abs(vectors * np.sqrt(values))[:, :-3:-1], atol=1e-9)
    assert_allclose(mv.efa(x, 3).uniquenesses[0], 0.5125, atol=1e-4)


def test_too_few_iterations_are_reported():
    with pytest.warns(mv.FitWarning, match="did not converge in 2 iterations"):
        assert not mv.efa(rows("holzinger"), 3, max_iter=2).converged


@pytest.mark.parametrize("p", [48, 120, 200, 420])
def test_near_duplicates_do_not_take_a_factor_that_is_of_more_use_elsewhere(p):
    """Any model bounds the optimum: here the true one, which leaves the pair's own correlation unexplained."""
    loadings = np.array([0.8, 0.8, 0.55]) * (np.arange(p)[:, None] % 3 == np.arange(3))
    loadings[1] = loadings[0] = 0.3 * loadings[0]
    truth = unit_model(loadings)
    correlation = truth.covariance.copy()
    correlation[0, 1] = correlation[1, 0] = 0.99
    given = mv.Moments.from_covariance(correlation)
    with quietly():
        assert mv.efa(given, 3).discrepancy <= mv.discrepancy(truth, given)


@pytest.mark.parametrize("p", [30, 120])
def test_near_duplicates_do_not_take_the_only_factor(p):
    truth = mv.FactorModel(np.full((p, 1), 0.6), np.full(p, 0.64))
    correlation = truth.covariance.copy()
    correlation[0, 1] = correlation[1, 0] = 0.995
    given = mv.Moments.from_covariance(correlation)
    assert mv.efa(given, 1).discrepancy <= mv.discrepancy(truth, given)


@pytest.mark.parametrize("p", [45, 120, 201])
@pytest.mark.parametrize("strongest", range(3))
def test_too_few_factors_keep_the_strongest(p, strongest):
    """With uncorrelated clusters, each cluster's own factor is a local optimum."""
    loadings = np.where(np.arange(3) == strongest, 0.63, 0.6) * (np.arange(p)[:, None] % 3 == np.arange(3))
    given = mv.Moments.from_covariance(unit_model(loadings).covariance)
    assert_allclose(mv.efa(given, 1).loadings[:, 0], loadings[:, strongest], atol=1e-5)


@pytest.mark.parametrize("p", [12, 40, 80])
@pytest.mark.parametrize("method", ["ml", "minres"])
def test_a_spare_factor_of_an_exact_model_stays_empty(p, method):
    fit = mv.efa(mv.Moments.from_covariance(0.36 + 0.64 * np.eye(p), 1000), 2, method=method)
    assert fit.converged
    assert_allclose(fit.loadings, np.tile([0.6, 0], (p, 1)), atol=1e-3)


@pytest.mark.parametrize("p", [70, 200])
@pytest.mark.parametrize("method", ["ml", "minres", "principal_factor"])
def test_a_spare_factor_takes_no_part_of_unequal_loadings(p, method):
    loadings = np.linspace(0.8, 0.4, p)[:, None] * [1, 0]
    matrix = unit_model(loadings).covariance
    assert_allclose(mv.efa(mv.Moments.from_covariance(matrix, 1000), 2, method=method).loadings, loadings, atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_nearly_exact_members_of_a_batch_do_not_drive_each_other_to_nan(seed):
    loadings = np.random.default_rng(seed).uniform(0.3, 0.85, (70, 1))
    matrix = unit_model(loadings).covariance
    matrices = np.stack([matrix.round(digits) for digits in (2, 3, 4, 5)])
    fit = mv.efa(mv.Moments.from_covariance(matrices, 1000), 4, rotation=None)
    assert_allclose(fit.covariance, matrices, rtol=0, atol=0.01)


@pytest.mark.parametrize("digits", [15, 5, 4])
@pytest.mark.parametrize("method", ["ml", "minres"])
@pytest.mark.parametrize("true", [1, 2, 3])
def test_two_spare_factors_converge_on_an_exact_or_rounded_matrix(true, method, digits):
    loadings = np.random.default_rng(true).uniform(0.3, 0.85, (70, 1)) * (np.arange(70)[:, None] % true == range(true))
    matrix = unit_model(loadings).covariance.round(digits)
    fit = mv.efa(mv.Moments.from_covariance(matrix, 1000), true + 2, method=method, rotation=None)
    assert fit.converged
    assert_allclose(fit.covariance, matrix, rtol=0, atol=max(2 * 10.0**-digits, 1e-6))


def test_a_warm_start_reaches_the_same_fit_sooner():
    x = rows("bfi_complete")
    earlier, cold = mv.efa(x, 5, rotation="oblimin", standardize=False), mv.efa(x[5:], 5)
    warm = mv.efa(x[5:], 5, init=earlier)
    assert_allclose(warm.loadings, cold.loadings, atol=1e-7)
    assert mv.efa(x, 5, init=earlier).n_iter == 1 < warm.n_iter < cold.n_iter


@given(identified_models())
def test_every_iterated_method_recovers_the_covariance_of_a_true_model(model):
    for method in METHODS[:3]:
        fit = mv.efa(mv.Moments.from_covariance(model.covariance), model.n_factors, method=method, standardize=False)
        assert_allclose(implied(fit), model.covariance, atol=1e-6)


@given(factor_models(powers=0), seeds)
def test_ml_is_equivariant_to_scaling_and_to_the_order_of_variables(model, seed):
    x, random = model.sample(400, seed=seed), np.random.default_rng(seed)
    order, units = random.permutation(x.shape[1]), 10 ** random.uniform(-8, 8, x.shape[1])
    with quietly():
        fit, other = mv.efa(x, model.n_factors), mv.efa((x * units)[:, order], model.n_factors)
    assert_allclose(other.loadings, fit.loadings[order], atol=1e-6)
    assert_allclose(other.scale, (fit.scale * units)[order])


@given(identified_models(), seeds)
def test_all_principal_components_reproduce_the_covariance(model, seed):
    x = model.sample(50, seed=seed)
    with pytest.warns(mv.FitWarning, match="not positive"):
        fit = mv.efa(x, x.shape[1], method="principal_component", rotation=None, standardize=False)
    assert_allclose(fit.loadings @ fit.loadings.T, np.cov(x.T), atol=1e-9)
    assert_allclose(np.cov(fit.scores(x).T), np.eye(x.shape[1]), atol=1e-8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_factors": 6}, ValueError, "at most 5"),
        ({"n_factors": 6, "method": "minres"}, ValueError, "at most 5"),
        ({"n_factors": -1}, ValueError, "`n_factors` must be at least 0"),
        ({"n_factors": 2.0}, TypeError, "`n_factors` must be a whole number"),
        ({"method": "pca"}, ValueError, "`method` must be one of.*principal_component"),
        ({"missing": "drop"}, ValueError, "`missing` must be one of"),
        ({"min_uniqueness": 2}, ValueError, "`min_uniqueness` must be above 0 and below 1"),
        ({"standardize": "no"}, TypeError, "`standardize` must be True or False"),
        ({"init": mv.FactorModel(np.ones((9, 1)), np.ones(9))}, ValueError, "`init` has loadings of shape"),
        ({"penalty": sum, "method": "minres"}, ValueError, 'needs method="ml"'),
    ],
)
def test_a_wrong_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        mv.efa(rows("holzinger"), **{"n_factors": 2} | options)
