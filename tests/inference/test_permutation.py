import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import quietly, rows, simulate, with_holes


def test_permutation_agrees_with_normal_theory_on_normal_rows():
    x, y = np.hsplit(simulate(120, 7, 1, low=0.3, high=0.5), [3])
    fit = mv.cca(x, y)
    result = mv.permutation_test(fit, x, y, n_resamples=9999)
    assert_allclose(result.statistic, -np.log(fit.tests().wilks))
    assert_allclose(result.p_value, np.maximum.accumulate(fit.tests().p_value), atol=0.02)


def test_ties_count_at_a_correlation_of_one_and_of_zero():
    """Of the 20 ways to split six rows in half, 2 match the groups. No split does worse than a correlation of zero."""
    group = np.arange(6.0)[:, None] % 2
    for y, exact in ((3 * group + 0.1, 0.1), (np.array([[0.1, 0.1, 0.7, 0.7, 0.3, 0.3]]).T, 1.0)):
        with quietly():
            result = mv.permutation_test(mv.cca(group, y), group, y, n_resamples=9999)
        assert_allclose(result.p_value, exact, atol=0.01)


def rejection_rate(draw, runs=500):
    rejected = 0
    for seed in range(runs):
        x, y, options = draw(np.random.default_rng(seed))
        fit = mv.cca(x, y, 1, confounds=options.get("confounds"))
        rejected += mv.permutation_test(fit, x, y, n_resamples=39, seed=seed, **options).p_value[0] <= 0.05
    return rejected / runs


def test_ten_confounders_leave_the_test_valid():
    def draw(random):
        confounds = random.normal(size=(40, 10))
        x, y = np.hsplit(confounds @ random.normal(size=(10, 8)) + random.normal(size=(40, 8)), 2)
        return x, y, {"confounds": confounds}

    assert 0.03 <= rejection_rate(draw) <= 0.07


@pytest.mark.parametrize("n_confounds", [0, 6])
def test_blocks_absorb_what_their_rows_share(n_confounds):
    def draw(random):
        blocks = np.arange(40) // 8
        x, y = np.hsplit(5 * random.normal(size=(5, 6))[blocks] + random.normal(size=(40, 6)), 2)
        return x, y, {"blocks": blocks} | ({"confounds": random.normal(size=(40, n_confounds))} if n_confounds else {})

    assert 0.03 <= rejection_rate(draw) <= 0.07


def test_a_wide_shrunken_fit_finds_its_one_true_pair():
    x, y = np.hsplit(simulate(60, 200, 1, low=0.2, high=0.4), [120])
    result = mv.permutation_test(mv.cca(x, y, 2, shrinkage=0.5), x, y, n_resamples=199)
    assert result.p_value[0] == 1 / 200 and result.p_value[1] > 0.05


def test_other_rows_or_empty_cells_are_refused():
    x, y = np.hsplit(rows("holzinger"), [3])
    with pytest.raises(ValueError, match="not the rows"):
        mv.permutation_test(mv.cca(x, y), x, y[::-1])
    with pytest.raises(ValueError, match="`x` has empty cells in column"):
        mv.permutation_test(mv.cca(x, y), with_holes(x, 0.01), y)
