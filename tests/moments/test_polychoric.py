import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxmv as mv
from tests.support import assert_close, cases, rows, simulate, table


@cases("polychoric")
def test_polychorics_agree_with_lavaan(case):
    found = mv.polychoric(table(case["dataset"]), ordinal=case["ordinal"])
    assert_close(found.correlation, case["expected"]["correlation"], case["tolerance"])
    for name, thresholds in case["expected"]["thresholds"].items():
        assert_close(found.thresholds[name], thresholds, case["tolerance"])


def test_counts_of_response_patterns_give_the_same_moments():
    patterns, counts = np.unique(rows("lsat6"), axis=0, return_counts=True)
    assert repr(mv.polychoric(patterns, counts=counts)) == repr(mv.polychoric(rows("lsat6")))


def test_scores_are_on_the_latent_scale_whatever_the_codes():
    codes = np.digitize(simulate(500, 6, 1), [-0.5, 1]).astype(float)
    fit, recoded = mv.efa(mv.polychoric(codes), 1), 10**codes
    assert_allclose(fit.refit(recoded).scores(recoded), fit.scores(codes))
    top = np.mean(codes == 2, axis=0)
    assert_allclose(fit.scores(np.full((1, 6), 2))[0], norm.pdf(norm.isf(top)) / top @ fit.score_weights())
    assert np.isnan(fit.goodness_of_fit().p_value)
    with pytest.raises(ValueError, match="Column 3 of `x` holds 9, a category"):
        fit.scores([[0, 1, 2, 9, 0, 0]])


def test_a_perfect_table_is_repaired_and_named():
    latent = simulate(200, 3, 1)
    with pytest.warns(mv.FitWarning, match=r"\(0, 3\)"):
        found = mv.polychoric(np.column_stack([latent > 0, latent[:, 0] > 1]))
    assert np.linalg.eigvalsh(found.correlation)[0] > 0 and found.correlation[0, 3] > 0.9


@pytest.mark.parametrize("ordinal", [None, [], [0], [1]])
def test_a_column_that_is_constant_beside_its_partner_is_named(ordinal):
    x = mv.Table(np.array([[1, 0.3], [2, 0.3], [np.nan, 4]]), ("v0", "v1"))
    with pytest.raises(ValueError, match='Column "v1" is constant in the rows that show column "v0"'):
        mv.polychoric(x, ordinal)


def test_a_resample_as_counts_equals_its_rows_as_weights():
    x, counts = rows("bfi")[:300, :6], np.random.default_rng(0).multinomial(300, np.full(300, 1 / 300))
    assert_allclose(mv.polychoric(x, counts=counts).correlation, mv.polychoric(x, weights=counts / 7).correlation)


def test_a_continuous_column_is_refused_by_name():
    with pytest.raises(ValueError, match=r'"age".*50'):
        mv.polychoric(table("bfi_mixed"))
