import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxmv as mv
from benchmarks.calibration.families import FAMILIES
from benchmarks.calibration.sizes import population
from tests.support import member, quietly, rows, simple_model

MODEL = simple_model(8, 1)


def one_and_two(x):
    with quietly():
        return mv.efa(x, 1), mv.efa(x, 2, rotation=None)


def test_the_p_value_of_one_more_factor_is_its_tail_share_in_samples_of_the_truth():
    """The samples that are tested stand at the median, and at the 5% point, of 600 true nulls."""
    fewer, more = one_and_two(MODEL.sample(600 * 200, seed=1).reshape(600, 200, 8))
    chosen = np.argsort(fewer.discrepancy - more.discrepancy)[[300, 570]]
    test = mv.likelihood_ratio_test(member(fewer, chosen), member(more, chosen), correction=None)
    assert (np.abs(test.p_value - [0.5, 0.05]) < [0.1, 0.03]).all()
    assert scipy.stats.chi2.sf(test.chi_square[1], test.df[1]) < 0.02
    alone = mv.likelihood_ratio_test(member(fewer, chosen[1]), member(more, chosen[1]), correction=None)
    assert_allclose(alone.p_value, test.p_value[1])
    assert "samples of the restricted fit" in repr(alone)


@pytest.mark.exhaustive
def test_skewed_items_in_few_rows_are_seldom_taken_for_a_further_factor():
    """The samples that are tested stand at the 2% and the 9% points of 500 true nulls."""
    x = FAMILIES["skewed"].draw(np.random.default_rng(0), population(60), 500, 200).rows
    fewer, more = mv.efa(x, 3, rotation=None), mv.efa(x, 4, rotation=None)
    chosen = np.argsort(more.goodness_of_fit().scaled_chi_square - fewer.goodness_of_fit().scaled_chi_square)[[10, 45]]
    rare, common = mv.likelihood_ratio_test(member(fewer, chosen), member(more, chosen)).p_value
    assert rare < 0.05 < common


def test_a_factor_that_is_there_is_found():
    assert mv.likelihood_ratio_test(*one_and_two(rows("holzinger"))).p_value < 1e-10


def test_only_factors_that_vanish_need_a_simulation():
    x = rows("holzinger")[:, :6]
    one, two = mv.cfa(x, np.ones((6, 1))), mv.cfa(x, np.repeat(np.eye(2), 3, axis=0))
    merged = mv.likelihood_ratio_test(one, two, correction=None)
    assert_allclose(merged.p_value, scipy.stats.chi2.sf(merged.chi_square, 1))
    assert not merged.simulated and not mv.likelihood_ratio_test(two, mv.efa(x, 2)).simulated
    assert mv.likelihood_ratio_test(one, mv.efa(x, 2)).simulated


@pytest.mark.exhaustive
def test_traced_fits_have_their_ratio_but_no_simulated_p_value_and_no_callback():
    fits = one_and_two(MODEL.sample(400, seed=2).reshape(2, 200, 8))
    test, given = jax.jit(jax.vmap(mv.likelihood_ratio_test)), jax.tree.map(jnp.asarray, fits)
    found = test(*given)
    assert_allclose(found.chi_square, mv.likelihood_ratio_test(*fits).chi_square, rtol=1e-4)
    assert np.isnan(found.p_value).all() and "outside jit" in repr(member(found, 0))
    assert "callback" not in test.lower(*given).as_text()
