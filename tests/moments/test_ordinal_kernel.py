import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, optimize, special, stats

from jaxmv._moments.bivariate_normal import excess, log_rectangle
from jaxmv._moments.ordinal import correlations_once_cut, latent_correlations

REFERENCE = Path(__file__).parents[1] / "reference"
CASES = json.loads((REFERENCE / "polychoric.json").read_text())


def fit(values, ordinal=True, weights=None):
    values = np.asarray(values, dtype=float)
    p = values.shape[1]
    return latent_correlations(values, np.broadcast_to(ordinal, p), weights, [f'"v{j}"' for j in range(p)])


def from_table(table):
    table = np.asarray(table, dtype=float)
    return fit(np.indices(table.shape).reshape(2, -1).T, weights=table.ravel()).correlation[0, 1]


def edges(counts):
    return np.r_[-np.inf, stats.norm.ppf(np.cumsum(counts)[:-1] / np.sum(counts)), np.inf]


def log_interval(lower, upper):
    lower, upper = np.where(lower > -upper, (-upper, -lower), (lower, upper))
    return special.log_ndtr(upper) + np.log(-np.expm1(special.log_ndtr(lower) - special.log_ndtr(upper)))


def log_cell(x, y, rho):
    """Adaptive quadrature of the density of X times the probability of Y given X."""
    sd = np.sqrt(1 - rho**2)

    def log_density(t):
        return -(t**2) / 2 + log_interval((y[0] - rho * t) / sd, (y[1] - rho * t) / sd)

    grid = np.linspace(*np.clip(x, -12, 12), 1001)
    heights = log_density(grid)
    kept = np.flatnonzero(heights > heights.max() - 40)
    first, last = grid[max(kept[0] - 1, 0)], grid[min(kept[-1] + 1, 1000)]
    area = integrate.quad(lambda t: np.exp(log_density(t) - heights.max()), first, last, epsabs=0, epsrel=1e-10)[0]
    return heights.max() + np.log(area / np.sqrt(2 * np.pi))


def table_likelihood(table, x, y):
    return lambda rho: sum(table[i, j] * log_cell(x[i : i + 2], y[j : j + 2], rho) for i, j in np.argwhere(table))


def peak(likelihood, bounds=(-0.999, 0.999)):
    return optimize.minimize_scalar(lambda rho: -likelihood(rho), bounds=bounds, options={"xatol": 1e-9}).x


def questionnaire(n=300, missing=0.15):
    """Four ordinal columns of different sizes among two continuous ones."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(n, 6)) + rng.normal(size=(n, 1)) * [1, -1, 2, 0.5, 1, -1]
    for j, k in (0, 4), (2, 2), (3, 30), (5, 3):
        values[:, j] = np.digitize(values[:, j], np.linspace(-1, 1.5, k - 1))
    values[rng.random(values.shape) < missing] = np.nan
    return values, np.array([True, False, True, True, False, True])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_correlations_and_thresholds_match_lavaan(case):
    data = np.genfromtxt(REFERENCE / "data" / f"{case['dataset']}.csv", delimiter=",", names=True)
    names = data.dtype.names
    latent = fit(data.tolist(), np.isin(names, case["ordinal"]))
    assert_allclose(latent.correlation, case["expected"]["correlation"], rtol=0, atol=case["tolerance"])
    for name, thresholds in zip(names, latent.thresholds, strict=True):
        assert_allclose(thresholds, case["expected"]["thresholds"].get(name, []), rtol=0, atol=case["tolerance"])


@pytest.mark.parametrize("rho", [-0.999, -0.93, -0.5, 0.1, 0.3, 0.749, 0.92, 0.99])
def test_the_bivariate_integral_matches_quadrature(rho):
    x, y = np.array([[0, 0], [0, -1], [1, 0], [-2, -2.1], [1.5, -0.7], [3, 4]]).T
    expected = np.exp([log_cell((-np.inf, a), (-np.inf, b), rho) for a, b in zip(x, y, strict=True)])
    found = excess(x, y, np.full(6, np.arctanh(rho))) + special.ndtr(x) * special.ndtr(y)
    assert_allclose(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("rho", [-0.999, -0.6, 0.0, 0.4, 0.97, 0.999])
def test_rectangles_keep_their_relative_accuracy_far_into_the_tails(rho):
    x = np.array([[-50, -2], [5, 50], [-1, 1], [2, 2.001], [-50, 0], [6, 7]]).T
    y = np.array([[2, 50], [6, 50], [-0.5, 2], [-3, -1], [-50, 0.5], [-0.1, 0.1]]).T
    expected = [log_cell(a, b, rho) for a, b in zip(x.T, y.T, strict=True)]
    assert_allclose(log_rectangle(x, y, np.full(6, np.arctanh(rho))), expected, rtol=1e-10, atol=1e-9)


@pytest.mark.parametrize("discordant", [1e-5, 1e-3, 0.05, 0.3, 0.5, 0.9, 1 - 1e-4])
def test_a_median_split_has_sheppards_closed_form(discordant):
    found = from_table([[1 - discordant, discordant], [discordant, 1 - discordant]])
    assert_allclose(np.arccos(found), np.pi * discordant, rtol=1e-6)


@pytest.mark.parametrize(
    ("x", "y", "rho"),
    [([-1, 0.2], [-0.9, 0, 2], 0.999), ([4.5], [5], 0.3), ([3.5], [3], -0.5), ([-6, 0], [5, 5.5], -0.95)],
)
def test_exact_cell_probabilities_give_back_their_correlation(x, y, rho):
    x, y = np.r_[-np.inf, x, np.inf], np.r_[-np.inf, y, np.inf]
    table = [[log_cell(x[i : i + 2], y[j : j + 2], rho) for j in range(len(y) - 1)] for i in range(len(x) - 1)]
    assert_allclose(from_table(np.exp(table)), rho, atol=1e-6)


@pytest.mark.parametrize(
    "table",
    [
        [[1e5, 10, 1], [10, 1e5, 10], [0, 10, 1e5]],  # The stray row's probability underflows at the estimate.
        [[0, 3, 9], [4, 0, 1], [7, 2, 0]],
        [[1e6, 3], [2, 1]],
    ],
)
def test_sparse_tables_get_the_peak_of_their_likelihood(table):
    table = np.array(table)
    expected = peak(table_likelihood(table, edges(table.sum(axis=1)), edges(table.sum(axis=0))), (-0.99, 0.99999))
    assert_allclose(from_table(table), expected, atol=2e-7)


@pytest.mark.parametrize(
    "table", [np.eye(2), np.eye(50), [[40, 10], [0, 50]], [[5, 3, 0], [0, 2, 7]], [[1, 0], [1e9, 1]]]
)
def test_a_table_without_discordant_rows_has_a_correlation_of_one(table):
    assert from_table(table) == 1
    assert from_table(np.flipud(table)) == -1


def test_a_copy_with_other_empty_cells_has_a_correlation_of_one():
    values = np.repeat([[0, 0, 1], [1, 1, 0], [0, np.nan, 1], [1, 1, np.nan]], [30, 40, 3, 5], axis=0)
    assert_array_equal(fit(values).correlation, [[1, 1, -1], [1, 1, -1], [-1, -1, 1]])


def test_a_column_and_its_own_bins_have_a_correlation_near_one():
    x = stats.norm.ppf((np.arange(200) + 0.5) / 200)
    assert_array_equal(fit(np.c_[x, x > 0, x < 1], [False, True, True]).correlation[0], [1, 1, -1])
    assert 0.999 < fit(np.c_[x, x + 0.02 * (-1) ** np.arange(200) > 0], [False, True]).correlation[0, 1] < 1


def test_the_higher_of_two_peaks_is_found():
    # The shared rows crowd the middle of both margins, which makes a correlation of zero a trough.
    table, x_alone, y_alone = np.array([[1, 0, 2], [3, 48, 3], [1, 3, 0]]), [60, 40, 170], [160, 20, 180]
    values = np.r_[np.indices((3, 3)).reshape(2, -1).T, np.c_[range(3), [np.nan] * 3], np.c_[[np.nan] * 3, range(3)]]
    likelihood = table_likelihood(table, edges(table.sum(axis=1) + x_alone), edges(table.sum(axis=0) + y_alone))
    expected = max(peak(likelihood, (-0.999, 0)), peak(likelihood, (0, 0.999)), key=likelihood)
    assert_allclose(fit(values, weights=np.r_[table.ravel(), x_alone, y_alone]).correlation[0, 1], expected, atol=1e-6)


def test_pairs_use_their_shared_rows_and_thresholds_use_whole_margins():
    values, ordinal = questionnaire()
    values[0, 1] = 60  # An outlier.
    latent = fit(values, ordinal)
    bounds = {j: edges(np.bincount(values[~np.isnan(values[:, j]), j].astype(int))) for j in (0, 2)}

    def shared(*columns):
        return values[~np.isnan(values[:, columns]).any(axis=1)][:, columns].T

    table = stats.contingency.crosstab(*shared(0, 2)).count
    assert_allclose(latent.correlation[0, 2], peak(table_likelihood(table, bounds[0], bounds[2])), atol=1e-6)

    x, y = shared(1, 0)
    x, y = (x - np.nanmean(values[:, 1])) / np.nanstd(values[:, 1]), y.astype(int)
    expected = peak(lambda rho: log_interval(*(bounds[0][[y, y + 1]] - rho * x) / np.sqrt(1 - rho**2)).sum())
    assert_allclose(latent.correlation[0, 1], expected, atol=1e-6)

    assert_allclose(latent.correlation[1, 4], np.corrcoef(shared(1, 4))[0, 1])
    assert_allclose(latent.mean, np.where(ordinal, 0, np.nanmean(values, axis=0)))
    assert_allclose(latent.sd, np.where(ordinal, 1, np.nanstd(values, axis=0)))
    assert_array_equal(latent.correlation, latent.correlation.T)


def test_pearson_is_accurate_when_the_shared_rows_are_a_tight_cluster():
    values = np.random.default_rng(0).normal(size=(20, 2))
    values[:10] = 1e8, np.nan
    assert_allclose(fit(values, False).correlation[0, 1], np.corrcoef(values[10:].T)[0, 1], atol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e300])
def test_weights_on_any_scale_are_repeated_rows(scale):
    values, ordinal = questionnaire()
    counts = np.random.default_rng(1).integers(0, 70, len(values))
    values[0], counts[0] = 99, 0
    weighted, repeated = fit(values, ordinal, counts * float(scale)), fit(np.repeat(values, counts, axis=0), ordinal)
    for found, expected in zip(weighted, repeated, strict=True):
        assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-9)


@pytest.mark.parametrize("code", [-1, 0.5, 9])
def test_a_category_of_negligible_weight_changes_nothing(code):
    values, ordinal = questionnaire(missing=0)
    values[0, 0] = code
    found = fit(values, ordinal, np.r_[1e-30, np.ones(len(values) - 1)])
    assert_allclose(found.correlation, fit(values[1:], ordinal).correlation, atol=1e-7)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_only_the_order_of_codes_matters_and_units_do_not(scale):
    values, ordinal = questionnaire()
    recoded = np.asfortranarray(np.where(ordinal, values**3 / 7 - 2.5, (values + 3) * scale))
    recoded.flags.writeable = False
    latent = fit(recoded, ordinal)
    assert_allclose(latent.correlation, fit(values, ordinal).correlation, atol=1e-10)
    assert_array_equal(latent.categories[0], np.arange(4) ** 3 / 7 - 2.5)
    assert latent.categories[1].shape == latent.thresholds[1].shape == (0,)


def test_a_pair_does_not_depend_on_the_other_columns():
    rng = np.random.default_rng(0)
    values = np.digitize(rng.normal(size=(200, 190)) + rng.normal(size=(200, 1)), [-1, 1])
    some = [0, 1, 90, 188, 189]
    assert_allclose(fit(values).correlation[np.ix_(some, some)], fit(values[:, some]).correlation, atol=1e-10)


def test_tables_that_are_cut_and_solved_together_equal_their_codes_solved_alone():
    latent = np.random.default_rng(0).normal(size=(3, 5, 40))
    cuts = [[-1, 0, 1], [], [-9, 0, 1e-9, 1.5, 9], [0.3], []]  # The third has categories that stay empty.
    for found, columns in zip(correlations_once_cut(latent, cuts), latent, strict=True):
        coded = [np.digitize(column, own) if own else column for column, own in zip(columns, cuts, strict=True)]
        assert_allclose(found, fit(np.transpose(coded), list(map(bool, cuts))).correlation, atol=1e-9)
    assert np.isfinite(correlations_once_cut(latent[:, :2], [[9], [0]])).all()


@pytest.mark.parametrize("ordinal", [True, False])
def test_one_column_has_a_correlation_of_one(ordinal):
    assert_array_equal(fit([[0], [1]], ordinal).correlation, [[1]])


def test_memory_is_a_small_multiple_of_the_data():
    values = np.random.default_rng(0).integers(0, 5, (40_000, 40)).astype(float)
    values[:, 0] = np.arange(len(values)) % 50
    tracemalloc.start()
    try:
        fit(values)
        assert tracemalloc.get_traced_memory()[1] < 2 * values.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ordinal", [True, False, [True, False]])
@pytest.mark.parametrize(
    ("column", "weights", "message"),
    [
        ([1, 1, np.nan, 1], None, 'Column "v1" is constant'),
        ([1, 1, 2, 1], np.array([1.0, 1, 0, 1]), 'Column "v1" is constant'),
        ([np.nan] * 4, None, 'Column "v1" is never observed'),
        ([1, 2, 1, 2], np.zeros(4), 'Column "v0" is never observed'),
    ],
)
def test_columns_without_a_correlation_are_named(column, weights, message, ordinal):
    with pytest.raises(ValueError, match=message):
        fit(np.c_[[1, 2, np.nan, np.nan], column], ordinal, weights)


def test_more_than_fifty_categories_are_refused_by_name():
    with pytest.raises(ValueError, match=r'Column "v1" has 51 categories.*Leave it out of `ordinal=`'):
        fit(np.c_[np.arange(51) % 2, np.arange(51)])
