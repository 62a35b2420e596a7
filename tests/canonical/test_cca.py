import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power

import jaxmv as mv
from tests.support import assert_close, cases, float32, quietly, rows, samples, seeds, simulate, table

X, Y = rows("holzinger")[:, :3], rows("holzinger")[:, 3:]


def by_qr(x, y):
    """As R's cancor."""
    return np.linalg.svd(np.linalg.qr(x - x.mean(axis=0))[0].T @ np.linalg.qr(y - y.mean(axis=0))[0], compute_uv=False)


def residuals(a, confounds):
    design = np.column_stack([np.ones(len(a)), confounds])
    return a - design @ np.linalg.lstsq(design, a)[0]


def check_cca(case, convert, tolerance):
    x, y = (convert(table(case["dataset"])[case[side]].values) for side in "xy")
    fit, expected = mv.cca(x, y), dict(case["expected"])
    tests, steps = fit.tests(correction=None), expected.pop("sequential")
    for name, values in steps.items():
        assert_close(getattr(tests, name.replace("chi_square_df", "df")), values, tolerance)
    assert_close(tests.wilks[0], expected.pop("wilks")["statistic"], tolerance)
    for overall in ("pillai", "hotelling_lawley", "roy"):
        for name, value in expected.pop(overall).items():
            assert_close(getattr(getattr(tests, overall), name), value, tolerance)
    for name, values in expected.items():
        assert_close(getattr(fit, name), values, tolerance)


@pytest.mark.quick
@cases("cca")
def test_cca_agrees_with_r(case):
    check_cca(case, np.asarray, case["tolerance"])


@pytest.mark.exhaustive
@cases("cca")
def test_cca_agrees_with_r_in_jax_float32(case):
    check_cca(case, float32, 2e-3)


def test_frets_heads_have_the_textbook_pairs():
    x, y = np.hsplit(rows("frets"), 2)
    fit = mv.cca(x, y)
    assert_allclose(fit.correlations, [0.7885, 0.0537], atol=1e-4)
    for weights, block, expected in ((fit.x_weights, x, [0.727, 0.687]), (fit.y_weights, y, [0.684, 0.730])):
        standard = weights[:, 0] * block.std(axis=0)
        assert_allclose(standard / np.linalg.norm(standard), expected, atol=1e-3)


def test_variance_explained_is_the_standardised_share():
    covariance = np.diag([100.0, 1, 1, 100])
    covariance[1, 2] = covariance[2, 1] = 0.95
    fit = mv.cca_from_moments(mv.Moments.from_covariance(covariance, 100), 2)
    assert_allclose([fit.correlations[0], fit.x_variance_explained[0]], [0.95, 0.5])
    assert "x variance" in repr(fit) and "0.500" in repr(fit)


def test_later_steps_have_raos_degrees_of_freedom_however_many_pairs_are_kept():
    fit, first = mv.cca(X, Y), mv.cca(X, Y, 1)
    assert_allclose(fit.correlations, [0.554237, 0.184873, 0.132303], atol=1e-6)
    assert_allclose(fit.tests().df2, [826.386, 586, 294], atol=1e-3)
    for whole, part in zip(jax.tree.leaves(fit.tests()), jax.tree.leaves(first.tests()), strict=True):
        assert_allclose(np.ravel(part)[0], np.ravel(whole)[0])


def test_manova_has_the_ratio_of_determinants():
    x, groups = rows("iris")[:, :4], np.repeat(["a", "b", "c"], 50)
    within = sum(np.cov(x[groups == g].T) * 49 for g in "abc")
    assert_allclose(mv.manova(x, groups).wilks[0], np.linalg.det(within) / np.linalg.det(np.cov(x.T) * 149))
    with pytest.raises(ValueError, match="no label for 1 rows"):
        mv.manova(x, [None, *groups[1:]])


@pytest.mark.parametrize("convert", [np.asarray, np.float32, float32])
def test_a_repeated_or_rescaled_column_changes_nothing(convert):
    fit, plain = (
        mv.cca(convert(np.column_stack([X * [1e6, 1, 1e-6], X[:, 0], X.sum(axis=1)])), convert(Y)),
        mv.cca(X, Y),
    )
    tolerance = 1e-9 if convert is np.asarray else 1e-3
    assert_allclose(fit.correlations, plain.correlations, atol=tolerance)
    assert_allclose(fit.tests().df1, plain.tests().df1)
    assert_allclose(fit.tests().p_value, plain.tests().p_value, atol=tolerance)


def test_polynomial_features_keep_their_digits():
    t = np.random.default_rng(0).random(301)
    x = t[:, None] ** np.arange(1, 9)
    assert_allclose(mv.cca(x, Y).correlations, by_qr(x, Y), atol=1e-9, rtol=0)
    assert_allclose(mv.cca(X, Y, confounds=x).correlations, by_qr(residuals(X, x), residuals(Y, x)), atol=1e-9, rtol=0)


@pytest.mark.parametrize("shape", [(10, 5, 5), (10, 30, 2)])
def test_blocks_that_fill_the_rows_are_refused(shape):
    random = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"`shrinkage`.*`cca_cv`"):
        mv.cca(random.normal(size=shape[:2]), random.normal(size=shape[::2]))


@pytest.mark.parametrize("analysis", [mv.cca, lambda x, y, **options: mv.multiview_cca([x, y], **options)])
def test_counts_add_no_dimension_for_the_blocks_to_fill(analysis):
    """Ten centred rows span nine dimensions, so blocks of five columns share one. Eleven rows leave them none."""
    x, y = np.random.default_rng(0).normal(size=(2, 11, 5))
    counts = np.array([[0] + [5] * 10, [5] * 11])
    with pytest.raises(ValueError, match="ranks 5 and 5 in 10 rows"):
        analysis(x, y, counts=counts[0])
    both = analysis(x, y, counts=counts)
    assert both.converged.tolist() == [False, True] and np.isnan(both.correlations[0]).all()
    assert_allclose(both.correlations[1], by_qr(x, y), atol=1e-9)
    assert analysis(x, y, counts=counts[0], shrinkage=0.5).converged


def test_one_block_without_shrinkage_may_not_fill_many_rows_in_float32():
    x, y = np.random.default_rng(0).normal(size=(2, 60, 70))
    with pytest.raises(ValueError, match="in 60 rows"):
        mv.cca(float32(x), float32(y), shrinkage=(0.0, 0.3))


@given(samples(40, 10, 3, powers=0), st.integers(1, 5), st.integers(1, 5), seeds)
def test_correlations_survive_invertible_maps_and_variates_are_orthonormal(sample, p, q, seed):
    random, x, y = np.random.default_rng(seed), sample[:, :p], sample[:, -q:]
    fit = mv.cca(x @ random.normal(size=(p, p)) + 5, y @ random.normal(size=(q, q)))
    assert_allclose(fit.correlations, by_qr(x, y), atol=1e-8)
    plain = mv.cca(x, y)
    cross, identity = np.diag(plain.correlations), np.eye(min(p, q))
    assert_allclose(
        np.cov(np.hstack(plain.transform(x, y)).T), np.block([[identity, cross], [cross, identity]]), atol=1e-9
    )


@pytest.mark.parametrize(("n", "p", "q"), [(50, 6, 4), (30, 25, 20), (30, 80, 5), (30, 80, 60)])
def test_shrinkage_has_its_definition_on_every_route(n, p, q):
    z = simulate(n, p + q + 2, 2) * np.arange(1, p + q + 3)
    x, y, confounds = np.hsplit(z, [p, p + q])
    fit = mv.cca(x, y, 3, shrinkage=(0.3, 0.6), confounds=confounds)
    rx, ry = residuals(x, confounds), residuals(y, confounds)
    r = np.corrcoef(rx.T, ry.T)
    wx, wy = (
        fractional_matrix_power(0.7 * r[:p, :p] + 0.3 * np.eye(p), -0.5),
        fractional_matrix_power(0.4 * r[p:, p:] + 0.6 * np.eye(q), -0.5),
    )
    left, values, _ = np.linalg.svd(wx @ r[:p, p:] @ wy)
    u, v = fit.transform(x, y, confounds=confounds)
    expected = rx / rx.std(axis=0) @ wx @ left[:, :3]
    assert_allclose(np.abs(u), np.abs(expected / expected.std(axis=0, ddof=1)), atol=1e-8)
    assert_allclose(fit.correlations, np.sum(u * v, axis=0) / (n - 1))
    assert_allclose(fit.y_cross_loadings, np.corrcoef(ry.T, u.T)[:q, q:], atol=1e-9)
    with quietly():  # The loss warns of blocks that fill the rows.
        assert_allclose(mv.cca_loss(rx, ry, 3, shrinkage=(0.3, 0.6)), -values[:3].sum())
    assert np.isnan(fit.tests().p_value).all() and "permutation_test" in repr(fit)


def test_a_few_pairs_of_large_blocks_equal_the_full_decomposition():
    x, y = np.hsplit(simulate(900, 560, 1), [260])
    fit = mv.cca(x, y, 3)
    assert_allclose(fit.correlations, by_qr(x, y)[:3], atol=1e-9)
    assert_allclose(np.log(fit.tests().wilks[0]), np.log1p(-(by_qr(x, y) ** 2)).sum())


def test_confounders_cost_degrees_of_freedom_and_must_be_given_again():
    confounds = np.column_stack([Y[:, 4:], np.ones(301), Y[:, 4]])
    fit = mv.cca(X, Y[:, :4], confounds=confounds)
    assert_allclose(fit.correlations, by_qr(residuals(X, confounds), residuals(Y[:, :4], confounds)))
    assert fit.tests().roy.df2 == 301 - 1 - 4 - 2
    with pytest.raises(ValueError, match="needs `confounds`"):
        fit.transform(X, Y[:, :4])
    with pytest.raises(ValueError, match="`y` is constant in column 4 once the confounders"):
        mv.cca(X, Y[:, :5], confounds=confounds)


def test_cross_validation_equals_a_fit_for_each_fold_and_grid_point():
    x, y, confounds = np.hsplit(simulate(40, 72, 2), [50, 70])
    groups, grid = np.arange(40) % 4, (0.1, 0.9)
    result = mv.cca_cv(x, y, 2, shrinkage=grid, n_folds=4, groups=groups, confounds=confounds)
    expected = np.zeros((2, 2))
    for i, j, fold in np.ndindex(2, 2, 4):
        train = groups != fold
        fit = mv.cca(x[train], y[train], 2, shrinkage=(grid[i], grid[j]), confounds=confounds[train])
        u, v = fit.transform(x[~train], y[~train], confounds=confounds[~train])
        expected[i, j] += np.corrcoef(u.T, v.T).diagonal(2).mean() / 4
    assert_allclose(result.scores, expected, atol=1e-8)
    assert_allclose(result.fit.shrinkage, np.take(grid, np.unravel_index(expected.argmax(), (2, 2))))
    with pytest.raises(ValueError, match="4 groups"):
        mv.cca_cv(x, y, groups=groups)


@pytest.mark.parametrize("run", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.exhaustive)], ids=["host", "jit"])
def test_a_nearly_collinear_member_of_a_batch_keeps_its_digits_beside_shared_blocks(run):
    x, y, confounds = np.stack([X, X]), Y[:, :4], Y[:, 4:]
    x[1, :, 1] = X[:, 0] + 1e-3 * X[:, 1]
    x, y, confounds = (a.astype(np.float32) for a in (x, y, confounds))
    found = run(lambda x, y, confounds: mv.cca(x, y, confounds=confounds))(x, y, confounds)
    for member, correlations in zip(x, found.correlations, strict=True):
        expected = by_qr(*(residuals(a.astype(float), confounds) for a in (member, y)))
        assert_allclose(correlations, expected, atol=2e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-3)])
def test_shrinkage_does_not_scale_the_difference_of_two_equal_columns_up_to_a_variate(dtype, tolerance):
    for x, y in np.random.default_rng(0).normal(size=(10, 2, 400, 40)).astype(dtype):
        x[:, 3] = x[:, 4]
        weights = mv.cca(x, y, shrinkage=0.1).x_weights
        assert_allclose(np.var(x @ weights, axis=0, ddof=1), np.arange(40) < 39, atol=tolerance)
        assert not weights[:, -1].any()


@pytest.mark.parametrize("n_confounds", [0, 2])
def test_a_total_beside_its_items_gets_the_shortest_standardised_weights(n_confounds):
    x, y, confounds = np.column_stack([X, X[:, 0] + X[:, 1]]), Y[:, :4], Y[:, 4 : 4 + n_confounds]
    left = residuals(x, confounds)
    redundant = np.array([1, 1, 0, -1]) * left.std(axis=0)  # The standardised weights that give no variate.
    fit = mv.cca(x, y, confounds=confounds if n_confounds else None)
    assert_allclose(redundant @ fit.x_standardized_weights, 0, atol=1e-7)
    wide = np.random.default_rng(0).normal(size=(len(x), 400))
    for views, shrinkage in (([left, y], 0), ([left, y, wide], [0, 0, 0.5])):
        weights = mv.multiview_cca(views, 2, shrinkage).weights[0]
        assert_allclose(redundant @ (weights * left.std(axis=0)[:, None]), 0, atol=1e-7)


def test_a_repaired_matrix_has_no_tests():
    impossible = np.array([[1, 0, 0.71], [0, 1, 0.71], [0.71, 0.71, 1]])  # The squared multiple correlation is 1.008.
    with quietly():
        alone = mv.cca_from_moments(mv.Moments.from_covariance(impossible, 100), 2)
        both = mv.cca_from_moments(
            mv.Moments.from_covariance(np.stack([impossible, (impossible + np.eye(3)) / 2]), 100), 2
        )
    assert np.isnan([alone.tests().p_value[0], alone.tests().chi_square[0], alone.tests().pillai.p_value]).all()
    assert "No classical tests: the matrix was repaired" in repr(alone)
    assert np.isnan(both.tests().p_value[:, 0]).tolist() == [True, False]


@pytest.mark.exhaustive
def test_under_vmap_a_nearly_collinear_member_keeps_its_digits_and_its_gradient(x64):
    x = np.stack([X, X])
    x[1, :, 1] = X[:, 0] + 1e-7 * X[:, 1]
    found = jax.jit(jax.vmap(jax.value_and_grad(lambda y, x: mv.cca(x, y).correlations[0]), (None, 0)))(Y, x)
    step = 1e-5 * np.random.default_rng(0).normal(size=Y.shape)
    slope = (by_qr(X, Y + step)[0] - by_qr(X, Y - step)[0]) / 2  # Both members span the columns of X.
    assert_allclose(found[0], by_qr(X, Y)[0], atol=1e-8)
    assert_allclose(np.sum(found[1] * step, axis=(1, 2)), slope, rtol=1e-5)
