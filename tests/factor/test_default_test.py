"""The default test of a fit, and of two. `python -m benchmarks.calibration sizes` measures it over many more cases."""

import pickle
from itertools import pairwise

import array_api_strict
import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose

import jaxmv as mv
from benchmarks.calibration.families import FAMILIES
from benchmarks.calibration.sizes import population
from benchmarks.data import cluster_pattern
from tests.structures import case_named, rows_of
from tests.support import THREE, float32, member, quietly, rows, table, with_holes

HS = rows("holzinger")
CLUSTERS, WEIGHTS = np.arange(len(HS)) % 40, np.linspace(0.3, 2, len(HS))
FITS = {
    "efa": lambda x, **options: mv.efa(x, 3, **options),
    "cfa": lambda x, **options: mv.cfa(x, cluster_pattern(9, 3), **options),
}
each_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
each_design = pytest.mark.parametrize(
    "options", [{}, {"weights": WEIGHTS}, {"clusters": CLUSTERS, "weights": WEIGHTS}], ids=["plain", "weights", "both"]
)
with_and_without_holes = pytest.mark.parametrize("x", [HS, with_holes(HS, 0.05)], ids=["complete", "holes"])


def draw(family, p, n, count=400):
    return FAMILIES[family].draw(np.random.default_rng(0), population(p), count, n)


def rejected(test):
    assert not np.isnan(test.p_value).any()
    return np.mean(test.p_value < 0.05)


def scaled(fit):
    found = fit.goodness_of_fit().scaled_chi_square
    assert np.isfinite(np.asarray(found)).all()
    return found


@pytest.mark.parametrize(
    ("family", "p", "n"), [("skewed", 30, 200), ("t7", 30, 100), ("weights", 24, 150), ("clusters", 12, 400)]
)
def test_a_true_model_is_seldom_rejected_where_the_classical_test_fails(family, p, n):
    x, options = draw(family, p, n)
    for fit in mv.efa(x, 3, rotation=None, **options), mv.cfa(x, cluster_pattern(p, 3), **options):
        assert 0.02 <= rejected(fit.goodness_of_fit()) <= 0.09 < rejected(fit.goodness_of_fit(correction=None))


def test_clusters_may_differ_in_a_few_variables_only():
    """Then a few residuals vary far more than the rest, and a test that matched only the mean would reject 11%."""
    x, clusters = draw("normal", 12, 1000).rows, np.arange(1000) // 20
    x[..., ::3] += 0.8 * np.random.default_rng(1).normal(size=(400, 50, 4))[:, clusters]
    assert 0.02 <= rejected(mv.efa(x, 3, rotation=None, clusters=clusters).goodness_of_fit()) <= 0.09


def test_moments_of_many_variables_keep_the_level_and_say_what_they_assume():
    fits = mv.cfa(mv.moments(draw("normal", 30, 80).rows), cluster_pattern(30, 3))
    assert 0.02 <= rejected(fits.goodness_of_fit()) <= 0.09 < rejected(fits.goodness_of_fit(correction=None))
    assert "assuming normal rows" in repr(member(fits, 0)) and "assuming" not in repr(mv.cfa(HS, THREE))


def test_the_statistic_of_moments_is_lavaans_reweighted_least_squares():
    case = case_named("holzinger_three_mlm")
    fit = mv.cfa(mv.moments(rows_of(case)[0]), case["model"])
    assert_allclose(scaled(fit), case["expected"]["chi_square_rls"] * 300 / 301, rtol=1e-5)


def test_without_factors_the_misfit_is_the_sum_of_squared_correlations():
    expected = 300 * np.sum(np.triu(np.corrcoef(HS.T), 1) ** 2)
    assert_allclose(scaled(mv.efa(mv.moments(HS), 0)), expected)


def test_a_false_model_is_found_as_often_as_by_the_classical_test():
    signs = np.resize([1.0, -1.0], 12)
    x = FAMILIES["normal"].draw(np.random.default_rng(0), population(12) + 0.02 * np.outer(signs, signs), 400, 400).rows
    fits = mv.efa(x, 3, rotation=None)
    assert 0.3 < rejected(fits.goodness_of_fit(correction="bartlett")) < rejected(fits.goodness_of_fit()) + 0.05


@pytest.mark.parametrize("family", ["skewed", "clusters"])
def test_true_restrictions_are_seldom_rejected(family):
    (x, options), pattern = draw(family, 9, 400, 300), cluster_pattern(9, 3)
    steps = mv.invariance(x, pattern, np.arange(400) < 160, **options).fits.values()
    pairs = [(narrow, wide) for wide, narrow in pairwise(steps)]
    pairs.append((mv.cfa(x, pattern, **options), mv.efa(x, 3, rotation=None, **options)))
    assert all(0.02 <= rejected(mv.likelihood_ratio_test(*pair)) <= 0.09 for pair in pairs)
    assert rejected(mv.likelihood_ratio_test(*pairs[0], correction=None)) > 0.15


def test_heavy_tails_are_not_taken_for_a_further_factor():
    x = draw("t7", 12, 1000, 1).rows[0]
    with quietly():
        three, four = mv.efa(x, 3), mv.efa(x, 4)
    assert mv.suggest_n_factors(x, max_factors=4).n_factors["likelihood_ratio"] == 3
    assert three.goodness_of_fit(correction="bartlett").p_value < 0.05 < mv.likelihood_ratio_test(three, four).p_value


@pytest.mark.parametrize("holes", [0, 0.05])
def test_a_difference_of_normal_rows_is_near_the_likelihood_ratio_even_if_the_restriction_is_false(holes):
    covariance = population(9)
    covariance[[0, 8], [8, 0]] += 0.1
    x = with_holes(FAMILIES["normal"].draw(np.random.default_rng(0), covariance, 1, 5000).rows[0], holes)
    test = mv.likelihood_ratio_test(mv.cfa(x, THREE), mv.cfa(x, THREE, residual_covariances=[(0, 8)]))
    assert test.chi_square > 50
    assert_allclose(test.scaled_chi_square, test.chi_square, rtol=0.15)


@pytest.mark.parametrize("name", ["holzinger", "holzinger_holes"])
def test_a_difference_depends_on_neither_the_order_nor_the_units_of_the_columns(name):
    x, wide = table(name), "a =~ x1 + x2 + x3; b =~ x4 + x5 + x6"
    x = x[["x1", "x2", "x3", "x4", "x5", "x6"]]
    other = x[list(x.names[::-1])]
    other = type(other)(other.values * np.arange(1, 7) + 5, other.names)
    one = "g =~ x1 + x2 + x3 + x4 + x5 + x6"
    found = [
        mv.likelihood_ratio_test(narrow, mv.cfa(x, wide)).scaled_chi_square
        for narrow in (mv.cfa(x, one), mv.cfa(other, one), mv.efa(other, 1))
    ]
    assert_allclose(found[1:], found[0], rtol=1e-4, equal_nan=False)


@each_fit
@each_design
@with_and_without_holes
def test_the_statistic_depends_on_neither_the_order_of_rows_nor_units_nor_the_batch(fit, options, x):
    order = np.random.default_rng(0).permutation(len(x))
    moved = x[order] * 10.0 ** np.arange(-4, 5) + 7
    found = scaled(fit(np.stack([moved, moved[::-1]]), **{name: a[order] for name, a in options.items()}))
    assert_allclose(found[0], scaled(fit(x, **options)), rtol=1e-5)


@pytest.mark.parametrize("rotation", ["varimax", "oblimin", "promax"])
def test_the_statistic_does_not_depend_on_the_rotation(rotation):
    assert_allclose(scaled(mv.efa(HS, 3, rotation=rotation)), scaled(mv.efa(HS, 3, rotation=None)), rtol=1e-10)


@each_fit
@with_and_without_holes
def test_copies_of_a_row_in_its_own_cluster_add_no_evidence(fit, x):
    once, thrice = fit(x, clusters=np.arange(len(x))), fit(x.repeat(3, axis=0), clusters=np.arange(len(x)).repeat(3))
    assert_allclose(scaled(thrice), scaled(once), rtol=1e-5)
    assert_allclose(scaled(once), scaled(fit(x)), rtol=0.15)


@each_fit
@each_design
def test_sparse_rows_have_the_test_of_dense_ones(fit, options):
    x = np.where(np.median(HS, axis=0) < HS, HS, 0.0)
    assert_allclose(scaled(fit(scipy.sparse.csr_array(x), **options)), scaled(fit(x, **options)), rtol=1e-6)


@pytest.mark.parametrize("missing", ["auto", "listwise"])
def test_mapped_rows_have_the_test_of_loaded_ones(tmp_path, missing):
    np.save(tmp_path / "rows.npy", x := with_holes(draw("skewed", 12, 8000, 1).rows[0], 0.01))
    for options in {}, {"clusters": np.arange(8000) % 700}:
        both = (mv.efa(a, 3, missing=missing, **options) for a in (np.load(tmp_path / "rows.npy", mmap_mode="r"), x))
        assert_allclose(*map(scaled, both), rtol=1e-5)


def test_columns_that_nearly_determine_each_other_are_tested_in_float32():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 2)) @ random.normal(size=(2, 10)) + 1e-3 * random.normal(size=(500, 10))
    assert_allclose(scaled(mv.efa(x.astype(np.float32), 2)), scaled(mv.efa(x, 2)), rtol=0.1)


def test_the_summary_shows_the_scaled_test_beside_the_classical_statistic():
    fit = mv.cfa(HS, THREE)
    test = fit.goodness_of_fit()
    assert_allclose(test.p_value, scipy.stats.chi2.sf(test.scaled_chi_square, 24))
    assert f"χ²(24) = {test.scaled_chi_square:.2f}" in repr(fit) and "unscaled χ²(24) = 85.31" in repr(fit)
    assert "unrelated" not in repr(mv.efa(HS, 3, weights=WEIGHTS))
    assert "unrelated" in repr(mv.efa(mv.moments(HS, weights=WEIGHTS), 3))


@each_fit
def test_a_fit_keeps_as_much_of_many_rows_as_of_few_or_of_none(fit):
    few, many, none = fit(HS), fit(np.tile(HS, (20, 1))), fit(mv.moments(HS))
    assert jax.tree.structure(few) == jax.tree.structure(many) == jax.tree.structure(none)
    assert len(pickle.dumps(many)) < len(pickle.dumps(few)) + 100


@each_design
@with_and_without_holes
def test_any_array_library_gives_the_statistic(options, x):
    found = mv.efa(array_api_strict.asarray(x), 3, **options).goodness_of_fit().scaled_chi_square
    assert_allclose(float(found), scaled(mv.efa(x, 3, **options)), rtol=1e-6)


@pytest.mark.exhaustive
@each_fit
@pytest.mark.parametrize(
    ("x", "options"),
    [(HS, {}), (with_holes(HS, 0.05), {"missing": "fiml", "clusters": CLUSTERS})],
    ids=["plain", "all"],
)
def test_a_compiled_fit_has_the_same_test(fit, x, options):
    with quietly():
        found = jax.jit(jax.vmap(lambda x: fit(x, **options).goodness_of_fit().scaled_chi_square))(float32(x[None]))
    assert_allclose(found[0], scaled(fit(x, **options)), rtol=5e-3)
