"""Ordinal and mixed columns by weighted least squares, against lavaan and against simulated truth."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmv as mv
from benchmarks.calibration.families import FAMILIES
from benchmarks.calibration.sizes import population
from benchmarks.data import FIVE_CATEGORIES, cluster_pattern
from jaxmv._input.tables import Table
from jaxmv._structured.layout import layout_of
from jaxmv._structured.wls_structure import Implied
from tests.structures import case_named, check_fields, check_parameters, fitted, rows_of
from tests.support import assert_close, load_cases, peak_memory, quietly, table, with_holes

CASES = [
    case
    for name in ("ordinal", "groups", "omega")
    for case in load_cases(name)
    if "ordinal" in case and "estimator" in case
]
UNSCALED = ["chi_square", "df", "n_parameters", "baseline_chi_square", "baseline_df", "srmr"]
INDICES = ["cfi", "tli", "rmsea"]


def each(keep=lambda case: True):
    chosen = list(filter(keep, CASES))
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


@each()
def test_estimates_and_errors_agree_with_lavaan(case):
    fit = fitted(case["id"])
    if case.get("rotation") == "none":  # lavaan's is the echelon form.
        target = np.full(fit.loadings.shape, np.nan)
        target[0, 1] = 0
        fit = fit.rotate(mv.criteria.Target(target), oblique=False)
        expected = [row["estimate"] for row in case["expected"]["parameters"] if row["op"] == "=~"]
        fit = fit.align(np.reshape(expected, (2, -1)).T)
    check_parameters(case, fit.parameters(mv.standard_errors(fit)))


@each()
def test_the_test_and_the_indices_agree_with_lavaan(case):
    fit, (rows, told) = fitted(case["id"]), rows_of(case)
    result, unscaled = fit.goodness_of_fit(rows, **told), fit.goodness_of_fit(correction=None)
    check_fields(result, case, {name: name for name in UNSCALED})
    check_fields(result, case, {name: f"{name}_scaled" for name in [*INDICES, "p_value"]})
    check_fields(result, case, {"scaled_chi_square": "chi_square_scaled"})
    check_fields(result, case, {f"robust_{name}": f"{name}_robust" for name in INDICES})
    check_fields(unscaled, case, {name: name for name in INDICES})
    assert_close(
        unscaled.rmsea_interval, [case["expected"][f"rmsea_{a}"] for a in ("lower", "upper")], case["tolerance"]
    )
    assert np.isnan(unscaled.p_value)


@each(lambda case: "nested_in" in case)
def test_difference_tests_agree_with_lavaan(case):
    test, expected = (
        mv.likelihood_ratio_test(fitted(case["id"]), fitted(case["nested_in"])),
        case["expected"]["difference"],
    )
    assert_close([test.chi_square, test.df], [expected["chi_square"], expected["df"]], case["tolerance"])
    assert_close(
        [test.scaled_chi_square, test.p_value], list(expected["satorra_2000_shifted"].values()), case["tolerance"]
    )


def latent_rows(n, p, seed, m=3):
    """Of correlated factors with simple structure, and that pattern."""
    pattern = (np.arange(p) * m // p)[:, None] == np.arange(m)
    loadings = pattern * np.resize([0.6, 0.7, 0.8, 0.7], p)[:, None]
    correlation = loadings @ (0.3 + 0.7 * np.eye(m)) @ loadings.T
    np.fill_diagonal(correlation, 1)
    return np.random.default_rng(seed).standard_normal((n, p)) @ np.linalg.cholesky(correlation).T, pattern


def items(n, p=9, seed=0, cuts=(-1, 0, 0.7), m=3):
    latent, pattern = latent_rows(n, p, seed, m)
    return np.digitize(latent, cuts).astype(float), pattern


def summary(fit):
    errors, test = mv.standard_errors(fit), fit.goodness_of_fit(correction="scaled_shifted")
    return np.r_[fit.loadings.ravel(), errors.standardized, test.scaled_chi_square, test.cfi]


def test_modification_indices_agree_with_lavaan():
    found = fitted("holzinger_cut_mixed").modification_indices().table()[:3]
    assert list(found["rhs"]) == ["x9", "x8", "x3"]
    assert_close(found["index"], [18.89204, 17.96389, 8.66636], 1e-4)
    assert_close(found["expected_change"][0], 0.54495, 1e-4)  # Its sepc.all.


def test_weighted_estimates_and_errors_agree_with_lavaan():
    x = table("bfi_keyed_complete")["N1", "N2", "N3", "N4", "N5"]
    weights = 1 + (x.values[:, 0] + np.arange(1, len(x) + 1)) % 4 / 2
    fit = mv.cfa(x, "N =~ N1 + N2 + N3 + N4 + N5", ordinal=True, weights=weights)
    assert_close(fit.loadings[:, 0], [0.870358, 0.831315, 0.759347, 0.621991, 0.540889], 1e-5)
    assert_close(mv.standard_errors(fit).loadings[:, 0], [0.008357, 0.009265, 0.010247, 0.014221, 0.016147], 1e-5)


def test_the_hessian_is_the_derivative_of_the_gradient():
    fit = fitted("bfi_keyed_complete_gender_wlsmv_intercepts").members
    layout = layout_of(fit.internals.recipe.estimator.table)
    random, units = np.random.default_rng(0), fit.internals.wls.target.units(layout)
    x, step = fit.internals.wls.values, 1e-5 * random.standard_normal(layout.table.n_free)
    pull = random.standard_normal(fit.internals.wls.target.weights.shape)
    below, here, above = (Implied.of(layout, units.values(layout, x + sign * step)) for sign in (-1, 0, 1))
    assert_allclose(here.jacobian(units) @ step, (above.fitted - below.fitted).ravel() / 2, atol=1e-12)
    change = (above.jacobian(units) - below.jacobian(units)).T @ pull.ravel() / 2
    moved = here.second_order(here.slopes(), pull) @ units.slopes(layout, step)[..., None]
    assert_allclose(units.gradient(layout, moved[..., 0]), change, atol=1e-11)


def test_counts_are_repeated_rows():
    (x, pattern), counts = items(100), np.arange(100) % 4
    with quietly():
        repeated = mv.cfa(np.repeat(x, counts, axis=0), pattern, ordinal=True)
        counted = mv.cfa(x, pattern, ordinal=True, counts=counts)
    assert_allclose(summary(counted), summary(repeated), atol=1e-7)
    assert "small sample" in counted.goodness_of_fit().test
    assert_allclose(counted.goodness_of_fit().p_value, repeated.goodness_of_fit().p_value)


@pytest.mark.parametrize("groups", [None, np.arange(400) % 2])
def test_copies_within_a_cluster_add_no_information(groups):
    (x, pattern), twice = items(400), np.arange(800) // 2
    once = mv.cfa(x, pattern, ordinal=True, groups=groups)
    copies = mv.cfa(x[twice], pattern, ordinal=True, groups=None if groups is None else groups[twice], clusters=twice)
    assert_allclose(summary(copies), summary(once), rtol=0.004, atol=1e-6)


def test_rows_in_pieces_give_the_same_errors_and_nearly_the_same_test(monkeypatch):
    x, pattern = items(4000)
    whole = summary(mv.cfa(x, pattern, ordinal=True))
    monkeypatch.setattr("jaxmv._influence.wls._AT_ONCE", 100_000)
    pieces = summary(mv.cfa(x, pattern, ordinal=True))
    assert_allclose(pieces[:-2], whole[:-2], atol=1e-9)
    assert_allclose(pieces[-2:], whole[-2:], rtol=0.02)


def test_the_test_of_more_statistics_than_rows_is_that_of_the_rows_doubled():
    x, pattern = items(120, 15)  # They have 165 statistics.
    once, twice = (mv.cfa(a, pattern, ordinal=True).internals.wls for a in (x, np.vstack([x, x])))
    assert_allclose([once.model[1:], once.baseline[1:]], [twice.model[1:], twice.baseline[1:]], rtol=1e-7)


def test_no_matrix_between_all_pairs_is_formed():
    x, pattern = items(300, 100, m=5)
    assert peak_memory(lambda: mv.cfa(x, pattern, ordinal=True)) < 8 * 4950**2 / 2


@pytest.mark.exhaustive
def test_the_default_test_holds_its_size_in_a_small_sample_of_skewed_items():
    fits = []
    with quietly():
        for seed in range(200):
            x, pattern = items(200, 12, seed, stats.norm.ppf([0.75, 0.9, 0.97]))
            fits.append(mv.cfa(x, pattern, ordinal=True))
    default, lavaans = (
        np.mean([fit.goodness_of_fit(correction=name).p_value < 0.05 for fit in fits])
        for name in ("auto", "scaled_shifted")
    )
    assert 0.02 <= default <= 0.09 < lavaans


@pytest.mark.exhaustive
@pytest.mark.parametrize(("p", "shares", "spread"), [(12, [0.5, 0.75, 0.9, 0.97], 0.6), (36, [0.6], 0.0)])
def test_the_default_test_holds_its_size_with_uneven_weights_or_many_items(p, shares, spread):
    found = []
    with quietly():
        for seed in range(150):
            x, pattern = items(200, p, seed, stats.norm.ppf(shares))
            weights = np.random.default_rng([seed, 1]).lognormal(0, spread, 200) if spread else None
            fit = mv.cfa(x, pattern, ordinal=True, weights=weights)
            found.append([fit.goodness_of_fit(correction=name).p_value for name in ("auto", "scaled_shifted")])
    default, lavaans = np.mean(np.array(found) < 0.05, axis=0)
    assert 0.02 <= default <= 0.09
    assert not 0.02 <= lavaans <= 0.09


@pytest.mark.exhaustive
def test_the_default_test_holds_its_size_beside_one_heavy_row():
    weights, found = np.r_[30.0, np.ones(299)], []
    with quietly():
        for seed in range(100):
            fit = mv.cfa(*items(300, 12, seed, stats.norm.ppf([0.75, 0.9, 0.97])), ordinal=True, weights=weights)
            found.append([fit.goodness_of_fit(correction=name).p_value for name in ("auto", "scaled_shifted")])
    default, lavaans = np.mean(np.array(found) < 0.05, axis=0)
    assert 0.01 <= default <= 0.12 and lavaans > 0.3


def test_heavy_rows_have_the_same_test_in_any_order_beside_empty_cells_and_counts():
    (x, pattern), weights, counts = items(300, 9), np.r_[40.0, 40, 15, 0, np.ones(296)], 1 + np.arange(300) // 200
    x[::7, 2] = np.nan
    forward = mv.cfa(x, pattern, ordinal=True, weights=weights, counts=counts)
    backward = mv.cfa(x.repeat(counts, 0)[::-1], pattern, ordinal=True, weights=weights.repeat(counts)[::-1])
    assert_allclose(forward.goodness_of_fit().p_value, backward.goodness_of_fit().p_value, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("ordinal", [None, [0]])
def test_the_error_of_a_heavy_tailed_variance_is_that_of_a_mean_of_squares(ordinal):
    x = latent_rows(2000, 3, 0, m=1)[0]
    x[:, 0], x[:, 1:] = x[:, 0] > 0, stats.t.ppf(stats.norm.cdf(x[:, 1:]), 6)
    fit = mv.cfa(Table(x, ("u", "v", "w")), "a =~ u + v; b =~ w", ordinal=ordinal, method="dwls")
    found = fit.parameters(mv.standard_errors(fit))
    (row,) = np.flatnonzero((found["lhs"] == "b") & (found["op"] == "=~"))
    squares = (x[:, 2] - x[:, 2].mean()) ** 2  # That loading is the column's standard deviation.
    assert_allclose(found["se"][row], squares.std(ddof=1) / (2 * np.sqrt(2000 * squares.mean())), rtol=1e-5)


@pytest.mark.parametrize(
    ("cuts", "df"),
    [
        (np.linspace(-1, 1, 6)[:, None], [18, 18, 18, 22]),
        ([-0.5, 0.6], [18, 18, 23, 28]),
        ([-1, 0, 1], [18, 24, 29, 34]),
    ],
)
def test_groups_that_differ_only_in_their_factor_and_residuals_are_invariant(cuts, df):
    random, groups, loadings = np.random.default_rng(0), np.arange(20_000) % 2, np.array([6, 7, 8, 7, 6, 7]) / 10
    factor = random.standard_normal(20_000) * (1 + 0.3 * groups) + 0.4 * groups
    noise = random.standard_normal((20_000, 6)) * 0.7 * (1 + np.outer(groups, [0.5, 0, -0.3, 0, 0.3, 0]))
    x = ((np.outer(factor, loadings) + noise)[..., None] > cuts).sum(axis=-1)
    steps = mv.invariance(x, np.ones((6, 1), bool), groups, ordinal=True)
    found = steps.table()
    assert list(found["step"]) == ["configural", "thresholds", "loadings", "intercepts"]
    assert list(found["df"]) == df
    assert np.nanmin([found["p_value"], found["delta_p_value"]]) > 0.005
    last = steps.fits["intercepts"].parameters()
    assert_allclose(last["estimate"][(last["lhs"] == "F1") & (last["op"] == "~1")], [0, 0.4], atol=0.06)


def test_a_heywood_case_stays_on_its_floor():
    correlation = np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])  # The first loading would be 1.13.
    x = np.digitize(np.random.default_rng(0).multivariate_normal(np.zeros(3), correlation, 2000), [-0.5, 0.5])
    with pytest.warns(mv.FitWarning, match="Heywood case in column 0"):
        fit = mv.efa(x, 1, ordinal=True)
    assert fit.converged
    assert 0 < fit.uniquenesses[0] <= 0.005


def test_unweighted_least_squares_is_minres():
    x = items(500)[0]
    minres = mv.efa(mv.polychoric(x), 2, method="minres")
    assert_allclose(mv.efa(x, 2, ordinal=True, method="uls").loadings, minres.loadings, atol=1e-7)
    assert_allclose(mv.efa(x, 2, ordinal=True, method="minres").loadings, minres.loadings)


def test_the_bootstrap_agrees_with_the_errors_and_survives_a_lost_category():
    x = items(600, 6, m=2)[0]
    x[np.argmax(x.sum(axis=1)), 0] = 9
    fit = mv.efa(x, 2, ordinal=True, rotation="oblimin")
    resampled = mv.bootstrap(fit, x, n_resamples=100)
    assert resampled.n_failed == 0
    assert_allclose(resampled.standard_errors.loadings, mv.standard_errors(fit, x).loadings, rtol=0.3)
    with pytest.raises(ValueError, match="not the rows that the fit was made from"):
        mv.standard_errors(fit, x[:, [0, 1, 2, 3, 5, 4]])


def test_a_group_and_a_member_of_a_batch_score_their_codes_as_their_own_fit_does():
    (x, pattern), groups = items(800), np.arange(800) // 400
    x[400:] = items(400, seed=1, cuts=(-0.5, 0.5, 1))[0]
    own = mv.cfa(x[400:], pattern, ordinal=True)
    assert_allclose(mv.cfa(x, pattern, ordinal=True, groups=groups).group(1).scores(x), own.scores(x), atol=1e-7)
    assert_allclose(mv.cfa(x.reshape(2, 400, 9), pattern, ordinal=True).scores(x)[1], own.scores(x), atol=1e-7)


@pytest.mark.parametrize("missing", ["auto", "listwise"])
def test_a_refit_repeats_the_options_and_takes_the_new_categories(missing):
    x = with_holes(items(600)[0], 0.03, 0)
    fit = partial(mv.efa, n_factors=3, ordinal=[0, 1, 2, 3], method="uls", missing=missing)
    assert_allclose(summary(fit(x).refit(x.clip(max=2))), summary(fit(x.clip(max=2))))


def test_a_difference_test_does_not_depend_on_the_order_of_the_columns():
    case = case_named("bfi_keyed_complete_efa_unrotated")
    rows = rows_of(case)[0]
    narrow = mv.cfa(rows, "C =~ C1 + C2 + C3 + C4 + C5; N =~ N1 + N2 + N3 + N4 + N5", ordinal=True)
    wide = fitted(case["id"]), mv.efa(rows[case["variables"][::-1]], 2, ordinal=True)
    assert_allclose(*(mv.likelihood_ratio_test(narrow, fit).scaled_chi_square for fit in wide), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.arange(300) < 100}, 'In group "True": column "c" has no row in category 3'),
        ({"groups": np.arange(300) % 2, "equal": ["residuals"]}, "continuous columns only"),
        ({"groups": np.arange(300) % 2, "equal": ["loadings", "intercepts"]}, 'only with equal "thresholds"'),
        ({"groups": np.arange(300) % 2, "equal": ["thresholds"], "free": ["b | t4"]}, "no threshold t4"),
        ({"groups": np.arange(300) % 2, "method": "ml"}, "takes no `groups`"),
        ({"missing": "fiml"}, "has no likelihood"),
    ],
)
def test_what_an_ordinal_fit_cannot_do_is_refused(options, message):
    x, pattern = items(300)
    x[:100, 2] = x[:100, 2].clip(max=2)
    with pytest.raises(ValueError, match=message):
        mv.cfa(Table(x, tuple("abcdefghi")), pattern, ordinal=True, **options)


def test_default_p_values_are_uniform_where_some_people_favour_the_ends_of_every_scale():
    """The mean of 30 uniform numbers has a standard deviation of 0.053."""
    pattern, found = cluster_pattern(9, 3), []
    for x in FAMILIES["t7"].draw(np.random.default_rng(0), population(9), 30, 500).rows:
        items = np.digitize(x, FIVE_CATEGORIES)
        narrow, wide = mv.cfa(items, pattern, ordinal=True), mv.efa(items, 3, ordinal=True, rotation=None)
        found.append(
            [
                [
                    narrow.goodness_of_fit(correction=c).p_value,
                    mv.likelihood_ratio_test(narrow, wide, correction=c).p_value,
                ]
                for c in ("auto", "scaled_shifted")
            ]
        )
    default, lavaans = np.mean(found, axis=0)
    assert (abs(default - 0.5) < 0.13).all() and (lavaans < 0.37).all()
    assert "heavy tails" in narrow.goodness_of_fit().test
    assert all("use `bootstrap`" in " ".join(str(each).split()) for each in (narrow, mv.standard_errors(wide)))


def test_a_category_that_a_group_lacks_is_named_by_its_label():
    x, pattern = items(300)
    x[:100, 2] = x[:100, 2].clip(max=2)
    labels = ["never", "seldom", "often", "always"]
    frame = pd.DataFrame(x).apply(lambda codes: pd.Categorical.from_codes(codes.astype(int), labels, ordered=True))
    with pytest.raises(ValueError, match='no row in category "always"'):
        mv.cfa(frame.add_prefix("x"), pattern, ordinal=True, groups=np.arange(300) < 100)


def test_true_restrictions_leave_the_cfi_of_a_misfitting_model_and_false_ones_lower_it():
    x = items(2000, cuts=(-1.2, -0.5, 0, 0.5, 1.2))[0]
    one_factor, groups = np.ones((9, 1), bool), np.arange(4000) < 2000
    copies = mv.invariance(np.tile(x, (2, 1)), one_factor, groups, ordinal=True).table()
    # In two copies T is the same at each step, so only the added degrees of freedom can move the index, and upwards.
    assert np.diff(copies["cfi"]).min() < -0.01
    assert all(0 < change < 0.005 for change in copies["delta_cfi"][1:])
    shifted = np.vstack([x, np.c_[items(2000, cuts=(-2, -1.3, -0.8, -0.3, 0.4))[0][:, :1], x[:, 1:]]])
    assert list(mv.invariance(shifted, one_factor, groups, ordinal=True).table()["delta_cfi"])[-1] < -0.01


def test_an_ordinal_fit_is_not_compared_with_one_by_maximum_likelihood():
    x, pattern = items(300)
    with pytest.raises(ValueError, match="the same `method`"):
        mv.likelihood_ratio_test(mv.cfa(x, pattern, ordinal=True), mv.efa(x, 3))


@pytest.mark.parametrize("ordinal", [None, True])
def test_clusters_that_a_fit_lacks_are_not_passed_over(ordinal):
    (x, pattern), clusters = items(300), np.arange(300) // 3
    narrow, wide = mv.cfa(x, pattern, ordinal=ordinal), mv.efa(x, 3, ordinal=ordinal)
    calls = [narrow.goodness_of_fit, partial(mv.likelihood_ratio_test, narrow, wide)]
    for call in calls + [partial(mv.standard_errors, narrow)] * bool(ordinal):
        with pytest.raises(TypeError, match="Give `clusters` to `efa` or `cfa` too"):
            call(x, clusters=clusters)
    with pytest.raises(ValueError, match=r"Only one .* has `clusters`"):
        mv.likelihood_ratio_test(mv.cfa(x, pattern, ordinal=ordinal, clusters=clusters), wide)


def test_summaries_of_ordinal_fits_give_advice_that_holds():
    x, pattern = items(300)
    assert "Normal theory" not in str(mv.cfa(x, pattern, ordinal=True, weights=np.linspace(1, 2, 300)))
    assert "`bootstrap(fit, rows)`" in str(mv.cfa(x, pattern, ordinal=True, method="ml"))
    assert 'method="dwls"' in str(mv.efa(x, 3, ordinal=True, method="minres"))


@pytest.mark.parametrize("ordinal", [None, True])
def test_text_makes_the_first_loading_positive_and_a_dict_the_sum(ordinal):
    x = Table(items(300, 4, m=1)[0] * [-1, 1, 1, 1], tuple("abcd"))
    by_text, by_dict = (mv.cfa(x, model, ordinal=ordinal) for model in ("f =~ a + b + c + d", {"f": list("abcd")}))
    assert list(np.sign(by_text.loadings[:, 0])) == [1, -1, -1, -1]
    assert_allclose(by_dict.loadings, -by_text.loadings, atol=1e-5)


def test_two_factors_across_three_clusters_reach_the_least_of_several_minima():
    random, half = np.random.default_rng(9), np.arange(12) // 6
    rows = np.digitize(random.normal(size=(300, 3))[:, np.arange(12) % 3] + random.normal(size=(300, 12)), [-1, 0, 1])
    observed, pairs = mv.polychoric(rows).correlation, np.triu_indices(12, 1)

    def residuals(x):
        return (observed - np.outer(x[:12], x[:12]) * np.where(half[:, None] == half, 1, x[12]))[pairs]

    minima = [optimize.least_squares(residuals, start).cost for start in random.uniform(-1, 1, (30, 13))]
    with pytest.warns(mv.FitWarning, match="two factors may be one"):
        fit = mv.cfa(rows, half[:, None] == range(2), ordinal=True, method="uls")
    with_fit = residuals(np.r_[fit.loadings.sum(axis=1), fit.factor_correlation[0, 1]])
    assert max(minima) > 1.01 * min(minima)
    assert_allclose(with_fit @ with_fit / 2, min(minima), rtol=1e-6)
