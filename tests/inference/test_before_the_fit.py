import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import assert_close, cases, data, quietly, rows, simulate, table, with_holes


@cases("adequacy", lambda case: case["kind"] == "adequacy")
def test_adequacy_map_and_reliability_agree_with_psych(case):
    given, expected, tolerance = data(case["dataset"]), case["expected"], case["tolerance"]
    result = mv.adequacy(given)
    assert_close([result.kmo, *result.kmo_per_variable], [expected["kmo"], *expected["kmo_per_item"]], tolerance)
    assert_close([result.chi_square, result.df, result.p_value], list(expected["sphericity"].values()), tolerance)
    assert_close(mv.parallel_analysis(given, n_resamples=2).eigenvalues, expected["eigenvalues"], tolerance)
    moments = given if isinstance(given, mv.Moments) else mv.moments(given)
    assert_close(
        mv.suggest_n_factors(moments, max_factors=len(expected["map"])).map,
        [expected["map_zero"], *expected["map"]],
        tolerance,
    )
    whole, one = (mv.reliability(mv.efa(given, m), reverse=False) for m in (case["n_factors"], 1))
    found = [whole.total_alpha, whole.total_alpha_standardized, whole.total_omega, one.omega[0], one.alpha[0]]
    assert_close(
        found,
        [expected[k] for k in ("alpha", "alpha_standardized", "omega_total", "omega_one_factor", "alpha")],
        tolerance,
    )


def test_reliability_reverses_and_names_the_reverse_keyed_items():
    pattern = {letter: [f"{letter}{j}" for j in range(1, 6)] for letter in "AC"}
    result = mv.reliability(mv.cfa(table("bfi_complete"), pattern))
    assert result.reverse_keyed == {"A": ["A1"], "C": ["C4", "C5"]}
    items = rows("bfi_complete")[:, :5] * [-1, 1, 1, 1, 1]
    assert_allclose(result.alpha[0], 5 / 4 * (1 - items.var(axis=0).sum() / items.sum(axis=1).var()))
    assert "Reversed in C: C4 and C5" in repr(result)


def test_adequacy_names_columns_that_determine_each_other():
    x = rows("holzinger")
    with pytest.raises(ValueError, match="columns 0, 1 and 9 determine each other"):
        mv.adequacy(np.column_stack([x, x[:, 0] + x[:, 1]]))


def test_wishart_thresholds_equal_those_of_simulated_rows():
    random = np.random.default_rng(0)
    simulated = [np.linalg.eigvalsh(np.corrcoef(random.normal(size=(9, 20))))[::-1] for _ in range(4000)]
    found = mv.parallel_analysis(rows("holzinger")[:20] + random.normal(0, 1e-6, (20, 9)), n_resamples=4000).thresholds
    assert_allclose(found, np.quantile(simulated, 0.95, axis=0), rtol=0.025)


def test_parallel_analysis_counts_only_the_leading_run():
    result = mv.parallel_analysis(mv.Moments.from_covariance(np.eye(10), 100))
    assert (result.eigenvalues > result.thresholds).any() and result.n_factors == 0


def test_the_null_of_polychorics_is_wider_than_pearsons():
    codes = (simulate(300, 8, 2) > 0.8).astype(float)
    ordinal, pearson = (
        mv.parallel_analysis(mv.polychoric(codes), n_resamples=40),
        mv.parallel_analysis(codes, n_resamples=40),
    )
    assert ordinal.thresholds[0] - 1 > 1.5 * (pearson.thresholds[0] - 1)
    assert ordinal.n_factors == pearson.n_factors == 2


@pytest.mark.parametrize(
    "x",
    [simulate(40, 1200, 3), with_holes(simulate(400, 12, 3), 0.1), np.stack([simulate(400, 12, 3)] * 2)],
    ids=["wide", "incomplete", "batch"],
)
def test_parallel_analysis_finds_the_true_number(x):
    assert np.all(mv.parallel_analysis(x, n_resamples=20).n_factors == 3)


@pytest.mark.parametrize("share", [0, 0.05])
def test_every_rule_finds_a_clear_number_of_factors(share):
    x = with_holes(simulate(600, 14, 2, low=0.6), share)
    result = mv.suggest_n_factors(x, max_factors=3)
    assert set(result.n_factors.values()) == {2}
    assert_allclose(result.bic[2], mv.efa(x, 2).goodness_of_fit().bic)
    edge = (1 + np.sqrt(14 / 600)) ** 2
    assert_allclose(result.kaiser_thresholds[1], max(edge, result.parallel_thresholds[1]) if share else edge)
    variances, counts = np.nanvar(x, axis=0), (~np.isnan(x)).sum(axis=0)
    assert_allclose(result.bic[0], counts @ (np.log(2 * np.pi * variances) + 1) + (28 if share else 14) * np.log(600))
    assert len(result.table()) == 4


def test_the_total_alpha_is_keyed_as_psych_keys_it_whatever_the_rotation():
    for rotation in ("varimax", "oblimin"):
        assert_allclose(mv.reliability(mv.efa(rows("bfi"), 5, rotation=rotation)).total_alpha, 0.82, atol=0.005)


def test_bic_finds_no_factor_in_wide_noise():
    assert mv.suggest_n_factors(np.random.default_rng(0).normal(size=(20, 25)), max_factors=2).n_factors["bic"] == 0


def skipped(seed, n=200):
    """Noise, of which three quarters of the rows skip a block."""
    x = np.random.default_rng(seed).normal(size=(n, 8))
    x[n // 4 :, :4] = np.nan
    return x


def three_forms(seed):
    """Noise in three blocks, of which each row lacks one."""
    x = np.random.default_rng(seed).normal(size=(240, 9))
    return np.where(np.arange(240)[:, None] % 3 == np.arange(9) // 3, np.nan, x)


@pytest.mark.parametrize("noise", [skipped, three_forms])
@pytest.mark.parametrize(
    "summarize",
    [mv.moments, lambda x: mv.moments(x, missing="pairwise"), lambda x: mv.polychoric(x.round().clip(-1, 1))],
    ids=["em", "pairwise", "polychoric"],
)
def test_the_null_of_moments_is_that_of_noise_with_the_same_empty_cells(noise, summarize):
    with quietly():
        first = [np.linalg.eigvalsh(summarize(noise(seed)).correlation)[-1] for seed in range(60)]
    median = mv.parallel_analysis(summarize(noise(0)), quantile=0.5, n_resamples=60).thresholds[0]
    # Each median has a standard error of 1.25 σ/√60, so this is three of their difference.
    assert_allclose(median, np.median(first), atol=0.7 * np.std(first))


@pytest.mark.parametrize("x", [skipped(0), simulate(200, 8, 2).round()], ids=["incomplete", "discrete"])
def test_parallel_analysis_takes_counts_as_repeated_rows_and_equal_weights_as_none(x):
    def thresholds(x, **options):
        return mv.parallel_analysis(x, n_resamples=5, **options).thresholds

    counts = np.arange(200) % 3
    assert_allclose(thresholds(x, counts=counts), thresholds(np.repeat(x, counts, axis=0)))
    assert_allclose(thresholds(x, weights=np.full(200, 0.3)), thresholds(x))


def test_weights_and_batches_keep_the_null_of_a_skipped_block():
    x, weights = np.stack([skipped(seed) for seed in range(300)]), np.random.default_rng(0).uniform(0.2, 2, 200)
    with quietly():
        first = np.linalg.eigvalsh(mv.moments(x, weights=weights, missing="pairwise").correlation)[:, -1]
    for given in (x[0], x[:2]):
        found = mv.parallel_analysis(given, weights=weights, quantile=0.5, n_resamples=300).thresholds[..., 0]
        assert_allclose(found, np.median(first), atol=0.3 * first.std())


def test_moments_of_incomplete_rows_hold_nothing_for_each_row():
    x = skipped(0)
    for found in (mv.moments(x), mv.moments(x, missing="pairwise"), mv.polychoric(x.round().clip(-1, 1))):
        assert max(np.size(leaf) for leaf in jax.tree.leaves(found)) == 8 * 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("missing", ["fiml", "listwise"])
def test_parallel_analysis_of_traced_rows_keeps_their_empty_cells(missing):
    x = simulate(400, 6, 2)
    x[100:, :3] = np.nan
    analysis = jax.jit(lambda x: mv.parallel_analysis(x, n_resamples=500, missing=missing))
    found, expected = analysis(jax.numpy.asarray(x)), mv.parallel_analysis(x, n_resamples=500, missing=missing)
    assert_allclose(found.eigenvalues, expected.eigenvalues, atol=1e-4)
    assert_allclose(found.thresholds, expected.thresholds, atol=0.04)
    assert found.n_factors == 2 and "callback" not in analysis.lower(jax.numpy.asarray(x)).as_text()
