"""Noise must show no factors, however it is weighted, counted or skipped."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from jaxmv._inference import nulls, parallel
from tests.support import quietly, simulate

WEIGHTS = np.random.default_rng(1).lognormal(0, 1.2, 300)


def noise(count, p=10):
    return np.random.default_rng(0).normal(size=(count, len(WEIGHTS), p))


def largest(moments):
    return np.linalg.eigvalsh(moments.correlation)[..., -1]


@pytest.mark.parametrize(
    "analyse",
    [
        lambda x, **options: mv.parallel_analysis(x, weights=WEIGHTS, **options),
        lambda x, **options: mv.parallel_analysis(x[None], weights=WEIGHTS, **options),
        lambda x, **options: mv.parallel_analysis(mv.moments(x, weights=WEIGHTS), **options),
        lambda x, **options: mv.parallel_analysis(np.split(x, 3), weights=WEIGHTS, **options),
    ],
    ids=["rows", "batch", "moments", "chunks"],
)
def test_one_in_twenty_samples_of_weighted_noise_passes_the_threshold(analyse):
    x = noise(1000)
    first = largest(mv.moments(x, weights=WEIGHTS))
    # The two simulations give the rate a standard error of 0.01.
    assert 0.02 < np.mean(first > analyse(x[0], n_resamples=1000).thresholds[..., 0]) < 0.08


@pytest.mark.parametrize(
    "summarize",
    [
        lambda x: mv.polychoric(x.round().clip(-1, 1), weights=WEIGHTS),
        lambda x: mv.moments(np.where(np.eye(*x.shape), np.nan, x), weights=WEIGHTS, missing="pairwise"),
    ],
    ids=["polychoric", "pairwise"],
)
def test_the_null_of_other_weighted_moments_is_that_of_weighted_noise(summarize):
    x = noise(150)
    with quietly():
        first = [largest(summarize(z)) for z in x]
    median = mv.parallel_analysis(summarize(x[0]), quantile=0.5, n_resamples=300).thresholds[0]
    assert_allclose(median, np.median(first), atol=0.375 * np.std(first))  # Three standard errors.


def test_merged_moments_have_the_null_of_all_their_rows():
    x, counts = noise(1)[0], np.arange(300) % 3
    weights = np.concatenate([WEIGHTS[:200], np.ones(100)])
    merged = mv.moments(x[:200], weights=WEIGHTS[:200], counts=counts[:200]).merge(
        mv.moments(x[200:], counts=counts[200:])
    )
    whole = mv.moments(np.repeat(x, counts, axis=0), weights=np.repeat(weights, counts))
    assert_allclose(mv.parallel_analysis(merged).thresholds, mv.parallel_analysis(whole).thresholds)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(whole)) == 10 * 10


@pytest.mark.exhaustive
def test_weighted_moments_from_jit_have_the_same_null():
    x = noise(1)[0]
    summarize = jax.jit(lambda x, w: mv.moments(x[:99], weights=w[:99]).merge(mv.moments(x[99:], weights=w[99:])))
    found, expected = map(mv.parallel_analysis, (summarize(x, WEIGHTS), mv.moments(x, weights=WEIGHTS)))
    assert_allclose(found.thresholds, expected.thresholds, rtol=1e-3)


def skipping(x):
    x[75:, :4] = np.nan
    return x


@pytest.mark.parametrize(
    "given",
    [skipping, lambda x: mv.moments(skipping(x), missing="pairwise"), lambda x: mv.polychoric((x > 0.5) * 1)],
    ids=["skipped", "skipped moments", "polychoric"],
)
def test_the_empirical_kaiser_criterion_finds_factors_and_not_noise(given):
    def found(x):
        return mv.suggest_n_factors(given(x), max_factors=1).n_factors["empirical_kaiser"]

    with quietly():
        assert np.count_nonzero([found(x) for x in noise(6)]) <= 1
        assert found(simulate(300, 10, 2, low=0.7)) == 2


def test_many_rows_of_common_answers_are_not_shuffled(monkeypatch):
    x = np.random.default_rng(0).integers(1, 6, (30_000, 5)).astype(float)
    weights = np.random.default_rng(1).uniform(0.2, 2, len(x))
    monkeypatch.setattr(parallel, "shuffled_null", None)
    for rows, options in ((x, {"weights": weights}), (x[:50], {"counts": np.full(50, 20_000)})):
        expected = mv.parallel_analysis(mv.Moments.from_covariance(np.eye(5), mv.moments(rows, **options).n_obs))
        assert_allclose(mv.parallel_analysis(rows, **options).thresholds[0] - 1, expected.thresholds[0] - 1, rtol=0.15)


def test_many_rows_of_rare_answers_are_still_shuffled():
    """Columns with a single one correlate −1/(n − 1), unless two of the ones meet."""
    n = 30_000
    thresholds = mv.parallel_analysis(np.eye(n, 5), n_resamples=10).thresholds
    assert_allclose(thresholds[0], 1 + 1 / (n - 1))


def test_the_null_of_polychorics_does_not_grow_with_the_counts():
    x = (noise(1, 4)[0] > 0) * 1
    few, many = (mv.polychoric(x, counts=np.full(300, times)) for times in (4, 40_000))
    groups = parallel.WeightGroups.of(many.n_obs, None)
    assert nulls.ordinal_null(many.n_obs, groups, many.internals.coding, None).size < 10_000
    wide, narrow = (mv.parallel_analysis(moments).thresholds[0] - 1 for moments in (few, many))
    assert_allclose(wide / narrow, 100, rtol=0.15)


def test_the_null_of_very_wide_rows_has_the_eigenvalues_of_normal_ones():
    x = np.random.default_rng(0).normal(size=(400, 50, 500))
    z = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    spectra = np.linalg.eigvalsh(z @ z.mT / 50)[:, :0:-1]
    found = mv.parallel_analysis(x[0], n_resamples=400, quantile=0.5).thresholds
    # The difference of two medians of 400 has a standard error of 0.09 deviations.
    assert (np.abs(found - np.median(spectra, axis=0)) < 0.35 * spectra.std(axis=0)).all()


def test_shuffles_of_long_columns_forget_the_order_of_the_rows():
    x = np.random.default_rng(0).binomial(3, 0.3, size=(1000, 600, 4)).astype(float)
    first = largest(mv.moments(x))
    thresholds = mv.parallel_analysis(np.sort(x[0], axis=0), n_resamples=1000).thresholds
    assert 0.02 < np.mean(first > thresholds[0]) < 0.08
