"""Dummies whose rows all have an empty cell in some other column."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import simulate, with_holes

WHOLE = simulate(300, 6, 1)
ALONE = np.arange(300) == 7
X = WHOLE.copy()
X[7, 0] = np.nan


def test_a_site_of_one_incomplete_row_is_as_good_as_left_out():
    found = mv.cca(X[:, :3], X[:, 3:], confounds=ALONE)
    assert found.converged
    assert_allclose(found.correlations, mv.cca(X[~ALONE, :3], X[~ALONE, 3:]).correlations, atol=2e-3)


def test_a_site_that_never_asked_an_item_can_be_removed_under_any_coding():
    sites, x = np.eye(3)[np.arange(300) % 3], WHOLE.copy()
    x[2::3, 0] = np.nan
    first, second = (mv.cca(x[:, :3], x[:, 3:], confounds=c).correlations for c in (sites[:, 1:], sites[:, :2]))
    assert_allclose(first, second, atol=1e-6)
    assert_allclose(first[0], mv.cca(WHOLE[:, :3], WHOLE[:, 3:], confounds=sites).correlations[0], atol=0.03)


@pytest.mark.parametrize("row", [0, 7], ids=["group without a dummy", "group with a dummy"])
def test_manova_tests_only_the_means_that_some_row_shows(row):
    x, groups = WHOLE.copy(), np.arange(300) % 2
    x[row, :2], groups[row] = np.nan, 2
    assert mv.manova(x, groups).df[0] == 2 * 6 - 2
    assert mv.manova(np.c_[x, x[:, 1] + x[:, 2]], groups).df[0] == 2 * 6 - 2
    assert mv.manova(np.stack([x, WHOLE]), groups).df[:, 0].tolist() == [10, 12]


def test_manova_names_groups_that_no_row_can_compare():
    groups = np.arange(300) % 2
    with pytest.raises(ValueError, match=r"of `groups` is constant.*No row shows"):
        mv.manova(np.where(groups[:, None], np.nan, WHOLE), groups)


def test_a_rare_column_has_nearly_the_moments_of_the_complete_rows():
    x = np.c_[with_holes(X, 0.03), ALONE]
    expected = np.corrcoef(np.c_[WHOLE, ALONE].T)[-1]
    assert_allclose(mv.moments(x).correlation[-1], expected, atol=3 / 300**0.5)
    assert_allclose(mv.moments(np.stack([x, x])).correlation[1], mv.moments(x).correlation, equal_nan=False, atol=1e-4)


@pytest.mark.parametrize("with_total", [False, True])
def test_pairwise_a_site_of_one_incomplete_row_is_nearly_as_if_left_out(with_total):
    x, y = np.c_[X[:, :3], X[:, :3].sum(axis=1)][:, : 3 + with_total], X[:, 3:]
    found, expected = mv.cca(x, y, confounds=ALONE, missing="pairwise"), mv.cca(x[~ALONE], y[~ALONE])
    assert_allclose(found.correlations, expected.correlations, atol=0.01)
    errors = mv.standard_errors(found, x, y, confounds=ALONE).correlations
    assert_allclose(errors[0], mv.standard_errors(expected, x[~ALONE], y[~ALONE]).correlations[0], rtol=0.2)


@pytest.mark.parametrize("missing", ["auto", "pairwise"])
def test_a_rare_column_whose_row_is_incomplete_leaves_the_rules_their_choice(missing):
    x = with_holes(simulate(400, 12, 2), 0.03)
    x[:, 3], x[7, 9] = np.arange(400) == 7, np.nan
    found = mv.suggest_n_factors(x, max_factors=3, missing=missing)
    assert np.isfinite(found.cross_validation).all()
    assert found.n_factors["parallel_analysis"] == found.n_factors["cross_validation"] == 2


def test_a_rare_column_does_not_lower_the_thresholds_of_parallel_analysis():
    """The first eigenvalue of a correlation matrix is at least one."""
    x = with_holes(np.random.default_rng(0).normal(size=(300, 12)), 0.3)
    x[:, 3] = ALONE
    assert mv.parallel_analysis(x, n_resamples=20, quantile=0.5).thresholds[0] > 1


@pytest.mark.filterwarnings("ignore:Heywood")
def test_a_spare_factor_on_a_rare_column_is_not_refused():
    x = simulate(400, 12, 2)
    x[:, 3], x[7, 8:] = np.arange(400) == 7, np.nan
    assert all(np.isfinite(mv.efa(x, m).loadings).all() for m in (3, 4))
