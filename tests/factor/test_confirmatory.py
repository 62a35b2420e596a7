import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import given
from numpy.testing import assert_allclose

import jaxmv as mv
from jaxmv._fits.patterns import read_model
from jaxmv._solvers.distributions import noncentrality
from jaxmv._structured.layout import layout_of
from jaxmv._structured.likelihood import Derivatives
from jaxmv._structured.matrices import Matrices, by_pair_of_parameters, by_parameter, values_of
from jaxmv._structured.specification import table_of
from tests.support import (
    THREE,
    assert_close,
    cases,
    data,
    factor_models,
    float32,
    implied,
    load_cases,
    member,
    quietly,
    rows,
    table,
    unit_model,
)

INDICES = [
    "chi_square",
    "df",
    "p_value",
    "n_parameters",
    "baseline_chi_square",
    "baseline_df",
    "cfi",
    "tli",
    "rmsea",
    "srmr",
    "aic",
    "bic",
]


def check_indices(indices, expected, tolerance):
    assert_close([getattr(indices, name) for name in INDICES], [expected[name] for name in INDICES], tolerance)
    assert_close(indices.rmsea_interval, [expected["rmsea_lower"], expected["rmsea_upper"]], tolerance)
    assert_close(indices.log_likelihood, expected["loglik"], tolerance)


@cases("adequacy", lambda case: case["kind"] == "fit")
def test_exploratory_fit_indices_agree_with_lavaan(case):
    fit = mv.efa(data(case["dataset"]), case["n_factors"])
    check_indices(fit.goodness_of_fit(correction=None), case["expected"], case["tolerance"])


@pytest.mark.quick
@cases("cfa")
def test_cfa_agrees_with_lavaan(case):
    given, expected, tolerance = table(case["dataset"]), case["expected"], case["tolerance"]
    for standardize in (True, False):
        options = {"oblique": not case["orthogonal"], "residual_covariances": case["residual_covariances"]}
        fit = mv.cfa(given, case["pattern"], standardize=standardize, **options)
        errors = mv.standard_errors(fit, *[given] * (case["estimator"] != "ML"), information=case["information"])
        assert list(fit.names) == case["variables"] and fit.factor_names == tuple(case["pattern"])
        check_indices(fit.goodness_of_fit(correction=None), expected, tolerance)
        wanted, ratio = (expected["standardized"], 1) if standardize else (expected, 1 - 1 / fit.n_obs)
        units = {"loadings": ratio**0.5, "factor_correlation": 1, "uniquenesses": ratio}
        for name, unit in (units | ({"residual_covariances": ratio} if fit.residual_pairs else {})).items():
            ours = "residual_correlations" if standardize and name == "residual_covariances" else name
            assert_close(getattr(fit, ours) * unit, wanted[name], tolerance)
            assert_close(getattr(errors, ours) * unit, wanted[f"{name}_se"], tolerance)
    found = fit.modification_indices()
    assert_close(found.table()["index"][:5], [entry["mi"] for entry in expected["modification_indices"]], tolerance)
    for entry in expected["modification_indices"]:
        place = found.parameters.index((entry["lhs"], entry["op"], entry["rhs"]))
        unit = 1 if entry["rhs"] in case["pattern"] else ratio if entry["op"] == "~~" else ratio**0.5
        assert_close([found.index[place], found.expected_change[place] * unit], [entry["mi"], entry["epc"]], tolerance)


def test_cfa_and_its_indices_run_under_jit_and_vmap_in_float32():
    x, expected = rows("holzinger"), load_cases("cfa")[0]["expected"]
    indices = jax.jit(jax.vmap(lambda x: mv.cfa(x, THREE).goodness_of_fit()))(float32(np.stack([x[::-1], x])))
    check_indices(member(indices, 1), expected, 2e-3)


@given(factor_models(cross=0))
def test_cfa_recovers_a_true_model_whatever_its_signs(truth):
    pattern = truth.loadings != 0
    fit = mv.cfa(mv.Moments.from_covariance(truth.covariance), pattern)
    assert_allclose(fit.covariance / np.outer(truth.scale, truth.scale), implied(truth), atol=1e-8)
    assert (fit.loadings.sum(axis=0) > -1e-9).all() and not fit.loadings[~pattern].any()


def test_the_closed_form_derivatives_equal_autodiff_of_the_discrepancy(x64):
    text = "f =~ a + x*b + x*c; g =~ c + d + e; h =~ f + g; a ~~ e; a ~ 0; f ~ 1; h ~ 0.5*1"
    layout = layout_of(table_of(read_model(text, (), tuple("abcde"), 5).specification))
    x, which = rows("holzinger")[:, :5] - 4, layout.directions
    theta = np.random.default_rng(0).uniform(0.2, 0.5, layout.table.n_free)
    with_one = np.c_[x, np.ones(len(x))]
    local = Derivatives.at(Matrices.of(layout, values_of(layout, theta)).tangents(), with_one.T @ with_one / len(x))

    def deviance(theta):
        moments = Matrices.of(layout, values_of(layout, theta)).tangents().covariance[0]
        mean = moments[:5, 5]
        covariance = moments[:5, :5] - mean[:, None] * mean
        return -2 * jax.scipy.stats.multivariate_normal.logpdf(x, mean, covariance).mean()

    assert_allclose(by_parameter(layout, local.gradient(which)), jax.jit(jax.grad(deviance))(theta), atol=1e-9)
    assert_allclose(
        by_pair_of_parameters(layout, local.hessian(which)), jax.jit(jax.hessian(deviance))(theta), atol=1e-8
    )


def test_a_bifactor_pattern_is_recovered():
    pattern = np.column_stack([np.ones(12, bool), np.arange(12)[:, None] // 4 == np.arange(3)])
    loadings = pattern * np.random.default_rng(1).uniform(0.3, 0.65, pattern.shape)
    truth = unit_model(loadings)
    assert_allclose(
        mv.cfa(mv.Moments.from_covariance(truth.covariance), pattern, oblique=False).loadings, loadings, atol=1e-7
    )


def test_the_floor_spares_clean_data_and_holds_a_heywood_case():
    loadings = np.full((5, 1), 0.999**0.5)
    clean = mv.Moments.from_covariance(loadings @ loadings.T + 0.001 * np.eye(5))
    assert_allclose(mv.cfa(clean, {"g": range(5)}).uniquenesses, 0.001, rtol=1e-6)
    with pytest.warns(mv.FitWarning, match="Heywood case in column 0"):
        fit = mv.cfa(mv.Moments.from_covariance([[1, 0.9, 0.7], [0.9, 1, 0.4], [0.7, 0.4, 1]]), {"g": range(3)})
    assert_allclose(fit.discrepancy, 0.8043, atol=1e-4)


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        (np.array([[1, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]], bool), {}, 'factor "F2" has one indicator'),
        ({"a": [0, 1], "b": [2, 3]}, {"oblique": False}, 'not identified.*factor "a"'),
        ({"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]}, {}, "not identified"),
        ({"a": [0, 1, 2]}, {"residual_covariances": [(0, 1)]}, "not identified"),
        ({"a": [0, 1, 7]}, {}, "names column 7"),
        ({"a": ["x1", "x2", "x3"]}, {}, "have no names"),
        ({"a": [0, 1, 2]}, {"residual_covariances": [(0, 3)]}, "pairs of different columns"),
        (np.ones((3, 1), bool), {}, r"shape \(4, factors\)"),
    ],
)
def test_a_pattern_that_cannot_be_fitted_is_explained(pattern, options, message):
    with pytest.raises(ValueError, match=message):
        mv.cfa(rows("holzinger")[:, :4], pattern, **options)


def test_a_pattern_picks_its_columns_for_fitting_scoring_and_refitting():
    x = rows("holzinger")
    fit, alone = mv.cfa(x, {"textual": [5, 3, 4]}), mv.cfa(x[:, 3:6], np.ones((3, 1), bool))
    assert_allclose(fit.scores(x), alone.scores(x[:, 3:6]))
    assert_allclose(fit.refit(x).loadings, alone.loadings)


def test_a_pattern_is_tested_against_free_loadings_on_one_multiplier():
    x = rows("holzinger")
    free = mv.efa(x, 3, rotation="oblimin")
    test = mv.likelihood_ratio_test(mv.cfa(x, THREE), free)
    by_lavaan = [
        next(c for c in load_cases(f) if c["id"] == i)["expected"]
        for f, i in (("cfa", "holzinger_three"), ("adequacy", "holzinger_fit_3"))
    ]
    assert_allclose(
        [test.chi_square, test.df], [by_lavaan[0][k] - by_lavaan[1][k] for k in ("chi_square", "df")], atol=1e-4
    )
    assert mv.cfa(x, free.pattern()).discrepancy < mv.cfa(x, THREE).discrepancy
    with pytest.raises(ValueError, match="fewer parameters"):
        mv.likelihood_ratio_test(free, mv.cfa(x, THREE))
    with pytest.raises(ValueError, match="same rows"):
        mv.likelihood_ratio_test(mv.cfa(x[1:], THREE), free)


def test_the_noncentrality_on_jax_is_scipys(x64):
    df = np.array([1, 2, 5, 24, 200, 5000.0])[:, None, None]
    statistic, probability = df * np.array([0.2, 1, 1.3, 2, 4.5, 10, 300])[:, None], np.array([0.05, 0.95])
    found = np.asarray(jax.jit(noncentrality)(statistic, df, probability))
    central = scipy.stats.chi2.cdf(statistic, df)
    assert ((found == 0) == (central <= probability)).all()
    assert_allclose(scipy.stats.ncx2.cdf(statistic, df, found), np.minimum(probability, central), atol=1e-8)


def test_a_fit_that_did_not_converge_has_no_tests_and_an_idle_variable_is_named():
    x = rows("holzinger")
    with pytest.warns(mv.FitWarning, match="did not converge"):
        short = mv.cfa(x, THREE, max_iter=2)
    assert np.isnan(
        [short.goodness_of_fit().chi_square, mv.likelihood_ratio_test(short, mv.efa(x, 3)).chi_square]
    ).all()
    with pytest.warns(mv.FitWarning, match="columns 1 and 8 no factor"):
        mv.cfa(x, mv.efa(x, 3).pattern(0.6))


@pytest.mark.torch
def test_a_modification_index_has_a_gradient_beside_those_that_do_not_exist():
    torch, x = pytest.importorskip("torch"), rows("holzinger")[:, :6]
    direction = np.random.default_rng(0).normal(size=x.shape)

    def indices(x):
        return mv.cfa(x, {"f": [0, 1, 2, 3], "g": [4, 5]}).modification_indices().index

    assert np.isnan(indices(x)).any()
    indices(tensor := torch.tensor(x, requires_grad=True)).nansum().backward()
    expected = np.nansum(indices(x + 1e-5 * direction) - indices(x - 1e-5 * direction)) / 2e-5
    assert_allclose((tensor.grad.numpy() * direction).sum(), expected, rtol=1e-4)


@pytest.mark.parametrize(("n", "seed"), [(3, 10), (4, 16)])
def test_a_likelihood_that_grows_towards_a_singular_matrix_has_not_converged(n, seed):
    """Factors that correlate beyond one let Σ vanish in a direction in which so few rows do not vary."""
    x = np.random.default_rng(seed).normal(size=(n, 7))
    with pytest.warns(mv.FitWarning, match="no more rows than variables"):
        fit = mv.cfa(x, np.arange(7)[:, None] % 2 == np.arange(2), max_iter=200)
    assert not fit.converged


@pytest.mark.parametrize("convert", [np.asarray, float32])
def test_one_factor_for_two_unrelated_clusters_takes_the_one_of_the_greater_likelihood(convert):
    """It fits one cluster exactly, and leaves F = −log det of the other's correlations. The first guess takes the six
    items, which leaves 3.58, although the three leave 3.20. The second member of the batch has a true model.
    """
    three, six, nine = (r + (1 - r) * np.eye(size) for r, size in [(0.9, 3), (0.6, 6), (0.5, 9)])
    moments = mv.Moments.from_covariance(convert(np.stack([scipy.linalg.block_diag(three, six), nine])), n_obs=300)
    fit = mv.cfa(moments, np.ones((9, 1), bool))
    assert fit.converged.all()
    assert_allclose(fit.discrepancy, [-np.linalg.slogdet(six)[1], 0], atol=1e-4)
    assert_allclose(fit.loadings[0, :, 0], [0.9**0.5] * 3 + [0] * 6, atol=1e-4)


def test_near_duplicates_in_two_factors_give_one_minimum_in_any_order_of_the_columns():
    random, pattern = np.random.default_rng(2), np.eye(3, dtype=bool)[np.arange(12) // 4]
    factors = 0.84 * random.normal(size=(500, 3)) + 0.55 * random.normal(size=(500, 1))
    x = 0.7 * factors @ pattern.T + 0.7 * random.normal(size=(500, 12))
    x[:, 0] = x[:, 7] + 0.5 * random.normal(size=500)
    with quietly():
        assert_allclose(mv.cfa(x, pattern).discrepancy, mv.cfa(x[:, ::-1], pattern[::-1]).discrepancy, rtol=1e-8)


def test_a_further_start_that_runs_away_does_not_displace_a_minimum():
    """Two items have changed places. From some starts the likelihood rises as a factor correlation grows past 100."""
    random, pattern = np.random.default_rng(51), np.kron(np.eye(3), np.ones((3, 1)))
    loadings = pattern * random.uniform(0.5, 0.8, (9, 1))
    common = loadings @ (0.2 + 0.8 * np.eye(3)) @ loadings.T
    x = random.normal(size=(300, 9)) @ np.linalg.cholesky(np.where(np.eye(9), 1, common)).T
    with pytest.warns(mv.FitWarning, match="two factors may be one"):
        fit = mv.cfa(x, pattern[[3, 1, 2, 0, 4, 5, 6, 7, 8]] > 0)
    assert fit.converged and np.abs(fit.factor_correlation).max() < 2


def test_duplicate_columns_converge_on_a_floor_however_low():
    x = rows("holzinger")[:, [0, 0, 1, 2, 3, 4]]
    with pytest.warns(mv.FitWarning, match="Heywood"):
        assert mv.cfa(x, np.ones((6, 1), bool), min_uniqueness=1e-12).converged


@pytest.mark.parametrize("fit", [lambda x: mv.efa(x, 3), lambda x: mv.cfa(x, THREE)], ids=["efa", "cfa"])
def test_a_fit_takes_no_statistics_until_they_are_read(fit, monkeypatch):
    monkeypatch.setattr("jaxmv._fits.fitted.log_det_or_nan", lambda *_: 1 / 0)
    made = fit(np.asarray(mv.datasets.holzinger()))
    with pytest.raises(ZeroDivisionError):
        made.goodness_of_fit()
