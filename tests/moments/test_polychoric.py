import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxmv as mv
from tests.support import assert_close, cases, rows, simulate, table


@cases("polychoric")
def test_polychorics_agree_with_lavaan(case):
    found = mv.polychoric(table(case["dataset"]), ordinal=case["ordinal"], empty_cell=0)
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
        found = mv.polychoric(np.column_stack([latent > 0, latent[:, 0] > 1]), empty_cell=0)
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


CELLS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@pytest.mark.parametrize(
    ("counts", "by_default", "with_a_fifth"),
    [  # lavaan 0.7: lavCor(x, ordered = names(x)), and with zero.add = c(0.2, 0).
        ([30, 0, 50, 20], 0.701366, 0.779200),
        ([0, 9, 12, 179], -0.018144, -0.199361),
        ([170, 11, 19, 0], -0.176572, -0.334857),
        ([60, 39, 0, 1], 0.095060, 0.388554),
    ],
)
def test_the_empty_cell_of_a_two_by_two_table_is_corrected_as_in_lavaan(counts, by_default, with_a_fifth):
    x = np.repeat(CELLS, counts, axis=0)
    for found in (
        mv.polychoric(x),
        mv.polychoric(CELLS, counts=counts),
        mv.polychoric(x, weights=np.full(len(x), 40.0)),
    ):
        assert_allclose(found.correlation[0, 1], by_default, atol=1e-5)
    assert_allclose(mv.polychoric(x, empty_cell=0.2).correlation[0, 1], with_a_fifth, atol=1e-5)


def test_a_light_neighbour_gives_an_empty_cell_half_of_what_it_has():
    found = mv.polychoric(CELLS, counts=[60, 39, 0, 5], weights=[1, 1, 1, 0.02])
    assert_allclose(found.correlation, mv.polychoric(CELLS, counts=[59.95, 39.05, 0.05, 0.05]).correlation)


def test_identical_binary_items_stay_perfectly_correlated():
    with pytest.warns(mv.FitWarning, match="±1"):
        assert mv.polychoric(CELLS, counts=[30, 0, 0, 20]).correlation[0, 1] > 0.999


@pytest.mark.parametrize("value", [-0.1, 1, 2, np.nan])
def test_a_correction_that_could_empty_another_cell_is_refused(value):
    with pytest.raises(ValueError, match="`empty_cell` must be"):
        mv.polychoric(CELLS, empty_cell=value)


def test_a_repair_leaves_alone_the_correlations_that_take_no_part_in_the_conflict():
    """Two rare items conflict. lavaan's unsmoothed estimate for the first two columns is 0.1633."""
    random = np.random.default_rng(2)
    latent = 0.6 * random.normal(size=(200, 1)) + 0.8 * random.normal(size=(200, 8))
    with pytest.warns(mv.FitWarning, match="not positive definite"):
        found = mv.polychoric(latent > [1.7, -1.5, 1.5, 0, 0, 0.5, -0.5, 1])
    assert np.linalg.eigvalsh(found.correlation)[0] > 0
    assert abs(found.correlation[0, 1] - 0.1633) < 1e-3
