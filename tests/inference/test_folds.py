import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import quietly, simulate, with_holes

X = simulate(300, 8, 2)


def held_out(x, **options):
    with quietly():
        return mv.suggest_n_factors(x, max_factors=2, **options).cross_validation


@pytest.mark.parametrize(("share", "missing"), [(0, "auto"), (0.05, "auto"), (0.05, "pairwise"), (0.05, "listwise")])
def test_a_rare_column_leaves_cross_validation_its_choice(share, missing):
    x = with_holes(X, share)
    x[7], x[:, 3] = X[7], np.arange(300) == 7
    found = held_out(x, missing=missing)
    assert np.isfinite(found).all() and found.argmax() == 2


def test_a_column_that_is_rare_among_the_rows_of_another_is_cross_validated():
    x = X.copy()
    x[150:, 0], x[:150, 3] = np.nan, np.arange(150) == 7
    assert np.isfinite(held_out(x, missing="pairwise")).all()


def test_a_column_that_varies_only_in_one_row_with_weight_is_cross_validated():
    x, weights = X.copy(), (np.arange(300) < 250).astype(float)
    x[:250, 3] = np.arange(250) == 7
    assert_allclose(held_out(x, weights=weights), held_out(x[:250]), equal_nan=False)


def test_counts_are_held_out_as_repeated_rows_are():
    counts = np.random.default_rng(0).integers(0, 4, 300)
    assert_allclose(held_out(X, counts=counts), held_out(np.repeat(X, counts, axis=0)), equal_nan=False)


def test_a_fold_without_the_rare_cases_has_no_say_in_a_canonical_correlation():
    y = np.isin(np.arange(300), [3, 4]).astype(float)
    x = np.column_stack([y + 1e-4 * X[:, 0], X[:, 1]])
    assert_allclose(mv.cca_cv(x, y, shrinkage=[0.01]).correlations, 1, atol=1e-3)


def test_a_rare_column_costs_cross_validation_no_canonical_pair():
    y = np.column_stack([X[:, 3], np.arange(300) == 7])
    found = mv.cca_cv(X[:, :3], y, 2).correlations
    assert np.isfinite(found).all()
    assert_allclose(found[0], mv.cca_cv(X[:, :3], y[:, :1]).correlations, atol=0.05)


def test_a_block_that_no_fold_can_test_is_refused():
    with pytest.raises(ValueError, match="nearly constant"):
        mv.cca_cv(X, (np.arange(300) == 7).astype(float))
