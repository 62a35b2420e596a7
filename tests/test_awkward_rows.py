"""Particular combinations of features and awkward data, of the kinds that ``problems.py`` generates."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import THREE, quietly, rows, simulate, with_holes

HS = rows("holzinger")
BUT_THE_FIRST = 1.0 * (np.arange(301) > 0)


def with_a_near_duplicate(x, noise):
    return np.c_[x, x[:, 0] + noise * np.random.default_rng(0).normal(size=len(x))]


@pytest.mark.parametrize(
    "estimates",
    [
        lambda x, **how: mv.efa(x, 3, **how).loadings,
        lambda x, **how: mv.cfa(x, THREE, **how).loadings,
        lambda x, **how: mv.cca(x[:, :4], x[:, 4:], **how).correlations,
    ],
    ids=["efa", "cfa", "cca"],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_full_information_disregards_what_a_row_of_no_weight_holds(estimates, batch):
    x = with_holes(HS, 0.05)
    x[0] = 999_999_999
    found = estimates(x, weights=np.broadcast_to(BUT_THE_FIRST, (*batch, 301)))
    assert_allclose(found, np.broadcast_to(estimates(x[1:]), found.shape), atol=1e-6)


def test_cca_refuses_a_column_that_varies_only_in_rows_of_no_weight():
    y = HS[:, 3:].copy()
    y[1:, 2] = 0.1
    with pytest.raises(ValueError, match="`y` is constant in column 2"):
        mv.cca(HS[:, :3], y, weights=BUT_THE_FIRST)


def test_a_likelihood_that_still_rises_has_not_converged():
    """Two indicators share so few rows that both uniquenesses can vanish, and the likelihood has no bound."""
    with pytest.warns(mv.FitWarning, match="did not converge.*share few rows"):
        mv.cfa(with_holes(simulate(6, 4, 1, 134, low=0.8, high=0.95), 0.3, 134), {"f": range(4)})


def test_em_ends_at_a_step_that_uses_up_its_iterations():
    """These weak factors have no finite correlation. Each of 2,000 steps would follow that ridge for `max_iter`."""
    x = with_holes(simulate(100, 6, 2, 8, low=0.1, high=0.3), 0.1)
    with pytest.warns(mv.FitWarning, match="did not converge.*correlation grows without limit"):
        fit = mv.cfa(x, {"f": [0, 2, 4], "g": [1, 3, 5]}, max_iter=50)
    assert fit.n_iter <= 52


@pytest.mark.parametrize("standardize", [True, False])
def test_the_lasso_keeps_near_duplicates_close_where_cells_are_empty(standardize):
    """A few empty cells change the estimates little."""
    x = with_a_near_duplicate(simulate(200, 9, 3), 0.01)
    holed = x.copy()
    holed[:5, 4] = np.nan
    with quietly():
        whole, fit = (mv.efa(each, 3, l1=0.05, standardize=standardize) for each in (x, holed))
    assert fit.converged and whole.heywood[-1] and fit.uniquenesses[-1] < fit.uniquenesses[0]
    assert_allclose(fit.uniquenesses[:-1], whole.uniquenesses[:-1], rtol=0.1)


def nearly_noiseless_with_holes(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(150, 2)) @ random.normal(size=(2, 8)) + 0.002 * random.normal(size=(150, 8))
    return with_holes(x, 0.15)


@pytest.mark.exhaustive
def test_rounding_in_float32_is_not_taken_for_a_rising_likelihood():
    converged = jax.jit(lambda x: mv.efa(x, 2, missing="fiml", rotation=None).converged)
    assert all(converged(nearly_noiseless_with_holes(seed).astype(np.float32)) for seed in range(8))


def test_resamples_of_nearly_noiseless_rows_with_empty_cells_converge():
    x = nearly_noiseless_with_holes(0)
    with quietly():
        resamples = mv.bootstrap(mv.efa(x, 2), x, n_resamples=10)
    assert resamples.n_failed == 0


def test_the_lasso_converges_beside_a_uniqueness_of_a_millionth():
    with quietly():
        fits = [mv.efa(with_a_near_duplicate(simulate(200, 9, 2, seed), 0.002), 3, l1=0.05) for seed in range(5)]
    assert all(fit.converged for fit in fits)


def test_uls_has_a_test_where_one_column_is_in_far_larger_units():
    """As the unit grows, that column's covariances alone fix its loading, so the test has a limit."""
    with quietly():
        found = [
            mv.cfa(x * np.r_[unit, np.ones(8)], THREE, method="uls") for x in (HS, HS[::-1]) for unit in (100, 150)
        ]
    p = np.array([fit.goodness_of_fit().p_value for fit in found])
    assert_allclose(p[:2], p[2:], rtol=1e-5)
    assert_allclose(p[0], p[1], rtol=0.01)


def test_uls_refuses_units_that_rounding_cannot_span():
    with pytest.raises(ValueError, match=r"column 4 is [\d,]+ times that of column 8.*dwls"):
        mv.cfa(HS * np.where(np.arange(9) == 4, 1e4, 1), THREE, method="uls")


@pytest.mark.parametrize("options", [{"ordinal": True}, {"constant": "ignore"}])
def test_listwise_deletion_that_leaves_no_row_is_named_as_the_cause(options):
    x = np.round(HS)
    x[::2, 0] = x[1::2, 1] = np.nan
    with pytest.raises(ValueError, match='`missing="listwise"`'):
        mv.efa(x, 2, missing="listwise", **options)


def test_too_few_distinct_rows_have_no_likelihood_ratio_however_often_they_occur():
    with quietly():
        fits = [mv.efa(HS[first : first + 9], 1, counts=np.full(9, 3)) for first in range(0, 290, 5)]
    assert all(np.isnan(fit.discrepancy) for fit in fits)
