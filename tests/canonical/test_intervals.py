import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import rows, with_holes


def population(correlations, p, q):
    between = np.zeros((p, q))
    between[range(len(correlations)), range(len(correlations))] = correlations
    return np.block([[np.eye(p), between], [between.T, np.eye(q)]])


def samples(correlations, count, n=100, p=10):
    z = np.random.default_rng(0).normal(size=(count, n, 2 * p)) @ np.linalg.cholesky(population(correlations, p, p)).T
    return zip(z[..., :p], z[..., p:], strict=True)


def coverage(results, truth):
    low, high = np.stack([result.interval().correlations for result in results], axis=1)
    return ((low <= truth) & (truth <= high)).mean(axis=0)


@pytest.mark.parametrize("truth", [[0, 0], [0.4, 0], [0.7, 0.4], [0.7, 0.7]])
def test_intervals_cover_overfitted_correlations(truth):
    assert (coverage((mv.standard_errors(mv.cca(x, y, 2)) for x, y in samples(truth, 80)), truth) >= 0.9).all()


@pytest.mark.parametrize("truth", [0, 0.7])
def test_bootstrap_intervals_cover_them_too(truth):
    results = (mv.bootstrap(mv.cca(x, y, 1), x, y, n_resamples=40) for x, y in samples([truth], 50))
    assert coverage(results, truth) >= 0.9


def test_empty_cells_shrinkage_and_wide_blocks_do_not_make_an_association_of_noise():
    for x, y in samples([], 3, n=60, p=5):
        holes, wide = with_holes(x, 0.15), np.random.default_rng(1).normal(size=(60, 90))
        results = [
            mv.standard_errors(mv.cca(holes, y, 1), holes, y),
            mv.standard_errors(mv.cca(x, y, 1, shrinkage=0.5)),
            mv.standard_errors(mv.cca(x, y, 1, confounds=wide[:, :15])),
            mv.bootstrap(mv.cca(wide, y, 1, shrinkage=0.5), wide, y, n_resamples=10),
        ]
        assert coverage(results, 0) == 1


def test_one_variable_in_each_block_has_fishers_interval():
    fit = mv.cca_from_moments(mv.Moments.from_covariance(population([0.5], 1, 1), 50), 1)
    expected = np.tanh(np.arctanh(0.5) + np.array([-1, 1]) * 1.959964 / np.sqrt(47))
    assert_allclose(mv.standard_errors(fit).interval().correlations[:, 0], expected, rtol=1e-6)


def test_in_a_large_sample_the_interval_is_hotellings():
    truth = np.array([0.7, 0.4, 0.2])
    fit = mv.cca_from_moments(mv.Moments.from_covariance(population(truth, 5, 4), 40_000), 5, 3)
    low, high = mv.standard_errors(fit).interval().correlations
    assert_allclose([truth - low, high - truth], [1.96 * (1 - truth**2) / 200] * 2, rtol=0.06)


def test_an_interval_does_not_depend_on_how_many_pairs_are_kept():
    x, y = next(samples([0.7, 0.6, 0.5], 1, p=4))
    first, every = (mv.standard_errors(mv.cca(x, y, k)).interval().correlations[:, 0] for k in (1, None))
    assert_allclose(first, every)


@pytest.mark.exhaustive
def test_intervals_are_the_same_under_jit():
    fit = mv.cca(*next(samples([0.7], 1, p=3)), 2)
    found = jax.jit(lambda fit: mv.standard_errors(fit).interval())(jax.tree.map(jnp.asarray, fit))
    assert_allclose(found.correlations, mv.standard_errors(fit).interval().correlations, atol=1e-4)


@pytest.mark.parametrize("n_components", [1, None])
@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("n", [100, 101, 301])
def test_a_column_in_both_blocks_has_a_p_value_of_zero(n, shared, n_components):
    both, x, y = np.hsplit(rows("holzinger")[:n], [shared, 5])
    fit = mv.cca(np.c_[both, x], np.c_[y, both], n_components)
    tests = fit.tests()
    overall = [tests.p_value[0], tests.chi_square_p_value[0], tests.hotelling_lawley.p_value, tests.roy.p_value]
    assert_allclose(overall, 0, atol=1e-100)
    assert tests.pillai.p_value < 1e-10 and "<.0001" in repr(tests) and "<.0001" in repr(fit)
    assert_allclose(mv.standard_errors(fit).interval().correlations[:, 0], 1)
    if n_components is None:  # What is left is the analysis of the other columns, given the shared ones.
        assert_allclose(tests.p_value[shared:], mv.cca(x, y, confounds=both).tests().p_value)


@pytest.mark.parametrize("truth", [0, 0.7])
@pytest.mark.parametrize("resampled", [False, True], ids=["delta", "bootstrap"])
def test_intervals_cover_overfitted_redundancies_and_cross_loadings(truth, resampled):
    """Only the first column of a block is related, and the cross-loadings are checked in size, having no sign."""
    covered = []
    for x, y in samples([truth], 30):
        fit = mv.cca(x, y, 1)
        low, high = (mv.bootstrap(fit, x, y, n_resamples=60) if resampled else mv.standard_errors(fit)).interval()
        sizes = truth * np.eye(10, 1) * np.sign(fit.x_cross_loadings)
        redundancy = low.x_redundancy[0] <= truth**2 / 10 <= high.x_redundancy[0]
        covered.append([redundancy, np.mean((low.x_cross_loadings <= sizes) & (sizes <= high.x_cross_loadings))])
    assert (np.mean(covered, axis=0) >= 0.9).all()


@pytest.mark.parametrize("truth", [0.2, 0.6, 0.8])
def test_a_squared_correlation_settles_on_the_curve_that_the_intervals_invert(truth):
    a, b = 0.2, 0.1
    square = max(truth**2, np.sqrt(a * b / (1 - a) / (1 - b)))  # The curve is least there.
    z = np.random.default_rng(0).normal(size=(8, 800, 240)) @ np.linalg.cholesky(population([truth], 160, 80)).T
    found = mv.cca(z[..., :160], z[..., 160:]).correlations[:, 0] ** 2
    assert_allclose(found.mean(), (square * (1 - a) + a) * (square * (1 - b) + b) / square, atol=0.025)
