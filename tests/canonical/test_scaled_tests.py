"""CCA's default tests, and its errors, for rows that are not normal, independent and equally weighted."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.stats import chi2

import jaxmv as mv
from benchmarks.calibration.families import FAMILIES
from benchmarks.calibration.sizes import ANALYSES, p_values, two_halves
from jaxmv._canonical import scaled_tests
from tests.support import simulate, with_holes

RANDOM = np.random.default_rng(0)
HEAVY = FAMILIES["t7"].draw(RANDOM, two_halves(10, 0.6), 1, 240).rows[0]
LABELS = np.repeat(np.arange(30), [2, 5, 17] * 10)


def fitted(z, k=None, **options):
    return mv.cca(z[..., :3], z[..., 3:8], k, confounds=z[..., 8:], **options)


@pytest.mark.parametrize(
    ("name", "rows"),
    [(name, rows) for name, each in ANALYSES.items() if "cca" in name for rows in each.families if rows != "empty"],
)
def test_a_true_hypothesis_is_rejected_at_about_its_level(name, rows):
    analysis, random = ANALYSES[name], np.random.default_rng(0)
    default, _ = p_values(analysis.test, FAMILIES[rows], analysis.covariance(12), 200, random, 400)
    assert 0.02 <= np.mean(default < 0.05) <= 0.09


@pytest.mark.parametrize("design", ["measured", "sites", "weights", "clusters", "the clusters' dummies"])
def test_so_it_is_with_heavy_tails_and_a_confounder_for_every_five_rows(design):
    random = np.random.default_rng(0)
    z = random.normal(size=(800, 200, 70)) / np.sqrt(random.chisquare(7, (800, 200, 1)))
    sites = np.arange(200) % 40
    fit = mv.cca(
        z[..., :15],
        z[..., 15:30],
        1,
        confounds=np.eye(40)[sites] if design in ("sites", "the clusters' dummies") else z[..., 30:],
        weights=np.exp(0.5 * random.normal(size=200)) if design == "weights" else None,
        clusters=sites if "clusters" in design else None,
    )
    p_value = fit.tests().p_value
    assert 0.02 <= np.mean(p_value < 0.05) <= 0.09


@pytest.mark.parametrize("step", [0, 1])
def test_so_it_is_where_cells_are_empty_by_selection(step):
    random = np.random.default_rng(step)
    z = FAMILIES["t7"].draw(random, two_halves(4, 0.9 * step), 300, 300).rows
    z[..., 2][(z[..., 0] > 0) & (random.random(z.shape[:2]) < 0.5)] = np.nan
    assert 0.02 <= np.mean(mv.cca(z[..., :2], z[..., 2:]).tests().p_value[:, step] < 0.05) <= 0.09


@pytest.mark.parametrize(("sizes", "spreads"), [((15, 40, 95), (2, 1, 1)), ((50, 50, 50, 50), (3, 1, 1, 1))])
def test_manova_needs_no_equal_covariances(sizes, spreads):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    x = np.random.default_rng(0).normal(size=(1000, len(groups), 5)) * np.array(spreads)[groups, None]
    default, classical = (np.mean(mv.manova(x, groups, correction=c).p_value[:, 0] < 0.05) for c in ("auto", None))
    assert 0.02 <= default <= 0.08 < classical


def test_normal_rows_keep_the_classical_p_values():
    z = FAMILIES["normal"].draw(np.random.default_rng(0), two_halves(12, 0.5), 200, 500).rows
    fit = mv.cca(z[..., :6], z[..., 6:])
    assert np.mean(fit.tests().p_value == fit.tests(correction=None).p_value) > 0.97


def test_one_column_in_each_block_gives_the_score_test_with_hc2():
    pair = HEAVY[:, [0, 9]] * np.abs(HEAVY[:, 4:5])  # So far from normal that the classical test is not kept.
    u, v = (pair - pair.mean(axis=0)).T
    terms = (u * v) ** 2
    df = 1 / (1 - np.sum(terms**2) / terms.sum() ** 2)
    expected = chi2.sf((u @ v) ** 2 / terms.sum() * 239 / 240 * df, df)
    assert_allclose(mv.cca(u, v).tests().p_value, expected)


def test_the_correction_changes_no_statistic_and_is_shown():
    fit = fitted(HEAVY, clusters=LABELS)
    default, classical = fit.tests(), fit.tests(correction=None)
    assert_allclose([default.wilks, default.f, default.df2], [classical.wilks, classical.f, classical.df2])
    assert_allclose(default.p_value, chi2.sf(default.scaled_chi_square, default.scaled_df))
    assert default.pillai.p_value == default.roy.p_value == default.p_value[0] > classical.p_value[0]
    assert "30 clusters" in repr(fit) and "scaled χ²" in repr(default) and "assume" in repr(classical)
    assert "scaled χ²" in repr(fitted(with_holes(HEAVY, 0.05))) and "scaled χ²" in repr(
        fitted(with_holes(HEAVY, 0.05)).tests()
    )
    with pytest.raises(ValueError, match="`correction` must be"):
        fit.tests("bartlett")


@pytest.mark.parametrize("holes", [0, 0.05])
@pytest.mark.parametrize("clusters", [None, LABELS, np.arange(240) % 220])
def test_the_tests_depend_on_neither_the_pairs_kept_nor_the_batch_nor_ignored_columns(clusters, holes):
    z, options = with_holes(HEAVY, holes), {"clusters": clusters, "weights": np.linspace(0.5, 3, 240)}
    expected = fitted(z, **options).tests().p_value
    assert np.isfinite(expected).all()
    assert_allclose(fitted(z, 2, **options).tests().p_value, expected[:2], rtol=1e-5)
    both = fitted(np.stack([z, HEAVY]), **options).tests().p_value
    assert_allclose(both, [expected, fitted(HEAVY, **options).tests().p_value], rtol=1e-4)
    x = np.c_[np.ones(240), z[:, :3]][None]
    ignoring = mv.cca(x, z[:, 3:8], confounds=z[:, 8:], constant="ignore", **options)
    assert_allclose(ignoring.tests().p_value[0, :3], expected, rtol=1e-4)


def test_sparse_and_dask_rows_have_the_tests_of_dense_ones():
    x, y, weights = HEAVY[:, :4], HEAVY[:, 4:], np.linspace(0.5, 3, 240)
    for options in ({"weights": weights}, {"clusters": LABELS}):
        assert_allclose(mv.cca(csr_array(x), y, **options).tests().p_value, mv.cca(x, y, **options).tests().p_value)
    chunked = pytest.importorskip("dask.array").from_array(x, chunks=(70, 4))
    assert_allclose(mv.cca(chunked, y, weights=weights).tests().p_value, mv.cca(x, y, weights=weights).tests().p_value)


@pytest.mark.parametrize("flaw", ["none", "heavy tails", "one row"])
def test_a_large_table_is_measured_where_it_needs_to_be(flaw):
    random = np.random.default_rng(0)
    z = random.normal(5, 1, size=(8000, 120))
    if flaw == "heavy tails":
        z = (z - 5) / np.sqrt(random.chisquare(12, (8000, 1)))
    if flaw == "one row":
        z[1] += 8 * random.normal(size=120)
    fit = mv.cca(z[:, :60], z[:, 60:], 1)
    assert fit.tests().p_value > 0.01
    assert (fit.tests(correction=None).p_value < 1e-3) == (flaw != "none") == np.isfinite(fit.tests().scaled_df)


@pytest.mark.parametrize("q", [1, 2, 5, 10])
def test_beside_a_narrow_block_far_rows_are_measured_and_normal_rows_are_not(q, monkeypatch):
    z = np.random.default_rng(q).normal(size=(20_000, 80 + q))
    far = z.copy()
    far[1:11] *= np.repeat([30, 2], [80, q])  # In the narrow block these rows hardly stand out.
    assert np.isfinite(mv.cca(far[:, :80], far[:, 80:], 1).tests().scaled_df)
    monkeypatch.setattr(scaled_tests, "tests_of_rows", lambda *_: pytest.fail("The screening found a flaw."))
    assert np.isnan(mv.cca(z[:, :80], z[:, 80:], 1).tests().scaled_df)


def test_a_jitted_program_without_tests_does_none_of_their_work():
    def program(read):
        return jax.jit(lambda z: read(fitted(z))).lower(HEAVY.astype(np.float32)).as_text()

    assert "of_complete_rows" in program(lambda fit: fit.tests().p_value)
    assert not any(name in program(lambda fit: fit.x_weights) for name in ("of_complete_rows", "whitening_of"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [{}, {"clusters": np.arange(240) % 220}, {"missing": "fiml"}], ids=["rows", "clusters", "empty cells"]
)
def test_jit_and_vmap_give_the_same_tests(options):
    z = with_holes(HEAVY, 0.05 * ("missing" in options))
    found = jax.jit(jax.vmap(lambda z: fitted(z, **options).tests().p_value))(z[None].astype(np.float32))
    assert_allclose(found[0], fitted(z, **options).tests().p_value, atol=2e-3)


@pytest.mark.torch
@pytest.mark.parametrize("holes", [0, 0.05])
@pytest.mark.parametrize("clusters", [None, LABELS])
def test_a_scaled_p_value_has_its_derivative(clusters, holes):
    z, step = with_holes(HEAVY, holes), 1e-4 * np.random.default_rng(0).normal(size=HEAVY.shape)
    tensor = pytest.importorskip("torch").tensor(z, requires_grad=True)
    fitted(tensor, clusters=clusters).tests().p_value[1].backward()
    up, down = (fitted(z + move, clusters=clusters).tests().p_value[1] for move in (step, -step))
    assert_allclose(np.sum(tensor.grad.numpy() * step), (up - down) / 2, rtol=1e-3)


@pytest.mark.parametrize("n", [30, 150])
@pytest.mark.parametrize(("holes", "missing"), [(0, "auto"), (0.05, "auto"), (0.05, "pairwise")])
@pytest.mark.parametrize("analysis", ["cca", "minres"])
def test_copies_of_a_row_in_one_cluster_add_nothing_to_its_precision(analysis, holes, missing, n):
    def errors(z, **how):
        if analysis == "cca":
            blocks = z[:, :4], z[:, 4:]
            return mv.standard_errors(mv.cca(*blocks, 1, missing=missing, **how), *blocks, **how).x_loadings
        return mv.standard_errors(mv.efa(z, 1, method="minres", missing=missing, **how), z, **how).loadings

    z = with_holes(simulate(n, 9, 1, low=0.6), holes)
    found = errors(np.tile(z, (3, 1)), clusters=np.tile(np.arange(n), 3))
    assert_allclose(found, errors(z) * (n / (n - 1)) ** 0.5, rtol=1e-4, equal_nan=False)


def test_intervals_cover_the_correlation_of_clustered_rows():
    samples, options = FAMILIES["clusters"].draw(np.random.default_rng(0), two_halves(12, 0.8), 150, 400)
    x, y, truth = samples[..., :6], samples[..., 6:], 0.8 * 2.94 / (2.94 + 0.51)
    low, high = mv.standard_errors(mv.cca(x, y, 1, **options), x, y, **options).interval().correlations
    assert 0.9 <= np.mean((low <= truth) & (truth <= high)) <= 0.99


def test_a_clustered_fit_asks_for_its_clusters():
    x, y = HEAVY[:, :4], HEAVY[:, 4:]
    for fit in (mv.cca(x, y, clusters=LABELS), mv.cca_cv(x, y, shrinkage=[0.0], clusters=LABELS).fit):
        assert np.isnan(mv.standard_errors(fit).correlations).all() and "clustered" in repr(mv.standard_errors(fit))
        for function in (mv.standard_errors, mv.bootstrap):
            with pytest.raises(TypeError, match="`clusters` again"):
                function(fit, x, y)
        with pytest.raises(ValueError, match="clusters as `blocks`"):
            mv.permutation_test(fit, x, y)
        assert mv.permutation_test(fit, x, y, blocks=LABELS, n_resamples=99).p_value[0] < 0.05


def test_clusters_may_be_a_column_of_x():
    x, y = pytest.importorskip("pandas").DataFrame(HEAVY[:, :4], columns=list("abcd")), HEAVY[:, 4:]
    named, labelled = mv.cca(x.assign(school=LABELS), y, clusters="school"), mv.cca(x, y, clusters=LABELS)
    assert_allclose(named.tests().p_value, labelled.tests().p_value)
    found = mv.bootstrap(named, x.assign(school=LABELS), y, n_resamples=20).interval()
    expected = mv.bootstrap(labelled, x, y, clusters=LABELS, n_resamples=20).interval()
    assert_allclose(found.correlations, expected.correlations, equal_nan=False)
    assert mv.permutation_test(named, x.assign(school=LABELS), y, blocks="school", n_resamples=99).p_value[0] < 0.05


def test_a_wide_column_whose_variance_overflows_is_not_called_constant():
    x, y = np.hsplit(np.random.default_rng(0).normal(size=(20, 54)), [50])
    x[:, 3] *= 1e200
    for call in (lambda: mv.multiview_cca([x, y], 1, 0.5), lambda: mv.cca(x, y, 1, shrinkage=0.5, constant="ignore")):
        with pytest.raises(ValueError, match="no finite variance in column 3"):
            call()


def test_clustered_tests_that_would_not_fit_in_memory_are_refused():
    x, y = np.random.default_rng(0).normal(size=(2, 1200, 500))
    with pytest.raises(ValueError, match="fewer `n_components`"):
        mv.cca(x, y, clusters=np.arange(1200) // 4)


@pytest.mark.parametrize("seed", range(3))
def test_a_column_that_confounders_make_redundant_changes_no_step_of_incomplete_rows(seed):
    z = with_holes(np.random.default_rng(seed).normal(size=(200, 8)), 0.08, seed)
    x, y, confounds = np.hsplit(z, [3, 6])
    found = mv.cca(np.c_[x, x[:, 0] + 3 * confounds[:, 0]], y, confounds=confounds)
    assert_allclose(found.tests().p_value, mv.cca(x, y, confounds=confounds).tests().p_value, atol=1e-5)
