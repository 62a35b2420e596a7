"""``efa(l1=)``. Expected values follow from the objective, written here with whole matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import jaxmv as mv
from jaxmv._arrays.placement import PLACEMENTS
from tests.support import (
    finite_differences,
    float32,
    hard_problem,
    member,
    peak_memory,
    quietly,
    rows,
    simulate,
    with_holes,
)

X = rows("holzinger")
R = np.corrcoef(X.T)
PATH = np.array([0.0, 1e-4, 0.02, 0.15, 0.4, 3.0])


def value_and_slopes(loadings, uniquenesses, correlation):
    """log det Σ + tr(Σ⁻¹R), and its gradients in the loadings and in the logarithms of the uniquenesses."""
    sigma = loadings @ loadings.T + np.diag(uniquenesses)
    precision = np.linalg.inv(sigma)
    slope = precision - precision @ correlation @ precision
    value = np.linalg.slogdet(sigma)[1] + np.sum(precision * correlation)
    return value, 2 * slope @ loadings, slope.diagonal() * uniquenesses


def assert_optimal(fit, correlation, strength, tolerance=1e-7):
    _, in_loadings, in_logs = value_and_slopes(fit.loadings, fit.uniquenesses, correlation)
    zero = fit.loadings == 0
    assert fit.converged
    assert_allclose(in_loadings[~zero], -strength * np.sign(fit.loadings[~zero]), atol=tolerance)
    assert (np.abs(in_loadings[zero]) <= strength + tolerance).all()
    assert_allclose(in_logs[~fit.heywood], 0, atol=tolerance)
    assert (in_logs[fit.heywood] > -tolerance).all()


def with_the_zeros_of(loadings, x):
    with quietly():  # Some variables have no factor.
        return mv.cfa(x, loadings[:, loadings.any(axis=0)] != 0, oblique=False)


def test_every_member_of_a_path_is_optimal_and_is_the_fit_of_its_strength():
    path = mv.efa(X, 3, l1=PATH)
    assert_array_equal(path.l1, PATH)
    for j, strength in enumerate(PATH):
        assert_optimal(member(path, j), R, strength)
        assert_allclose(path.loadings[j], mv.efa(X, 3, l1=strength).loadings, atol=1e-7)
    zeros = (path.loadings == 0).sum(axis=(1, 2))
    assert zeros[0] == 0 and zeros[1] >= 3 and zeros[-1] == 27 and (np.diff(zeros) >= 0).all()


@pytest.mark.parametrize("seed", [1, 2, 3, 8, 13])
def test_heywood_cases_and_near_duplicates_are_optimal_too(seed):
    correlation, n, m = hard_problem(seed)
    path = mv.efa(mv.Moments.from_covariance(correlation, n), m, l1=PATH[2:5])
    for j, strength in enumerate(PATH[2:5]):
        assert_optimal(member(path, j), correlation, strength, 1e-6)


@pytest.mark.parametrize("rows_", [X, with_holes(X, 0.1)], ids=["complete", "incomplete"])
def test_zero_strength_is_the_plain_fit(rows_):
    plain, path = mv.efa(rows_, 3), mv.efa(rows_, 3, l1=[0.0, 1e-7])
    assert_allclose(path.loadings[0], plain.loadings, atol=1e-7)
    assert_allclose(path.covariance[1], plain.covariance, atol=1e-5)
    assert_allclose(path.goodness_of_fit().bic[0], plain.goodness_of_fit().bic)
    assert mv.efa(rows_, 3, l1=0).goodness_of_fit().p_value == plain.goodness_of_fit().p_value


@pytest.mark.parametrize("strength", [0.03, 0.3, 0.55])
def test_no_random_start_of_scipy_finds_a_lower_optimum(strength):
    def objective(theta):  # The loadings are a difference of two positive parts.
        value, slope, in_logs = value_and_slopes((theta[:27] - theta[27:54]).reshape(9, 3), np.exp(theta[54:]), R)
        return value + strength * theta[:54].sum(), np.r_[strength + slope.ravel(), strength - slope.ravel(), in_logs]

    starts = np.random.default_rng(0).uniform(0, 0.7, (10, 63)) - (np.arange(63) >= 54)
    bounds = [(0, 2)] * 54 + [(np.log(0.005), 1)] * 9
    best = min(minimize(objective, start, jac=True, bounds=bounds).fun for start in starts)
    fit = mv.efa(X, 3, l1=strength)
    assert value_and_slopes(fit.loadings, fit.uniquenesses, R)[0] + strength * np.abs(fit.loadings).sum() < best + 1e-9


def test_units_and_counts_do_not_change_the_zeros():
    fit, units = mv.efa(X, 3, l1=0.15), 10.0 ** np.arange(-4, 5)
    raw = mv.efa(X * units, 3, l1=0.15, standardize=False, rotation=None)
    standardized = raw.loadings / (fit.scale * units)[:, None]
    assert_allclose(mv.align(standardized, fit.loadings).loadings, fit.loadings, atol=1e-8)
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    repeated = mv.efa(np.repeat(X, counts, axis=0), 3, l1=0.15)
    assert_allclose(mv.efa(X, 3, l1=0.15, counts=counts).loadings, repeated.loadings, atol=1e-8)


def test_strengths_broadcast_against_a_batch_of_weights():
    weights = np.random.default_rng(0).uniform(0.5, 2, (2, len(X)))
    fits = mv.efa(X, 3, l1=PATH[2:5, None], weights=weights)
    assert fits.loadings.shape == (3, 2, 9, 3)
    covariance = np.cov(X.T, aweights=weights[1])
    deviations = np.sqrt(covariance.diagonal())
    assert_optimal(member(fits, (2, 1)), covariance / np.outer(deviations, deviations), PATH[4])


def test_wide_rows_are_optimal():
    x = simulate(40, 1100, 2)
    path = mv.efa(x, 2, l1=[0.5, 5.0])
    assert path.internals.moments is None and (path.loadings[1] == 0).mean() > 0.3
    assert_optimal(member(path, 1), np.corrcoef(x.T), 5.0)
    model = mv.FactorModel(path.loadings, path.uniquenesses, mean=path.mean, scale=path.scale * np.sqrt(1 - 1 / 40))
    assert_allclose(path.goodness_of_fit().log_likelihood, model.log_prob(x).sum(axis=-1))


@pytest.mark.exhaustive
def test_wide_rows_are_not_copied_for_each_strength():
    x = simulate(1000, 1100, 1)
    assert peak_memory(lambda: mv.efa(x, 1, l1=[0.5, 1.0, 2.0, 5.0])) < 3 * x.nbytes  # Copies would be over four.


def test_with_empty_cells_the_likelihood_of_the_seen_cells_is_penalised():
    x, n = with_holes(X, 0.15), len(X)
    path = mv.efa(x, 3, l1=[0.15, 0.4])
    fit = member(path, 0)

    def deviance(loadings):  # Of an observation, under the maximum's divisor n.
        model = mv.FactorModel(loadings, fit.uniquenesses, mean=fit.mean, scale=fit.scale * np.sqrt(1 - 1 / n))
        return -2 * model.log_prob(x).mean(axis=-1)

    steps = 1e-5 * np.eye(27).reshape(27, 9, 3)
    slopes = ((deviance(fit.loadings + steps) - deviance(fit.loadings - steps)) / 2e-5).reshape(9, 3)
    zero = fit.loadings == 0
    assert_allclose(slopes[~zero], -0.15 * np.sign(fit.loadings[~zero]), atol=1e-6)
    assert zero.any() and (np.abs(slopes[zero]) <= 0.15).all()
    same_zeros = with_the_zeros_of(path.loadings[1], x)
    assert_allclose(path.goodness_of_fit().bic[1], same_zeros.goodness_of_fit().bic, atol=1e-4)


def test_bic_is_that_of_the_best_model_with_the_same_zeros():
    fit, n = mv.efa(X, 3, l1=0.3), len(X)
    indices = fit.goodness_of_fit()
    assert indices.n_parameters == np.count_nonzero(fit.loadings) + 9
    assert_allclose(indices.bic, with_the_zeros_of(fit.loadings, X).goodness_of_fit().bic)
    own = multivariate_normal(fit.mean, fit.covariance * (1 - 1 / n)).logpdf(X).sum()
    assert_allclose(indices.log_likelihood, own)
    assert fit.rotate("quartimax").goodness_of_fit().bic == pytest.approx(indices.bic)


def test_bic_recovers_a_true_pattern_and_empties_a_spare_factor():
    truth = 0.7 * (np.arange(12)[:, None] % 3 == np.arange(4))
    x = mv.FactorModel(truth, np.full(12, 0.51)).sample(5 * 2000).reshape(5, 2000, 12)
    paths = mv.efa(x, 4, l1=np.geomspace(0.02, 0.5, 6)[:, None])
    chosen = paths.loadings[paths.goodness_of_fit().bic.argmin(axis=0), np.arange(5)]
    wrong = (mv.align(chosen, truth).loadings != 0) != (truth != 0)
    assert wrong.sum() <= 1  # BIC admits one of 120 null cross-loadings with a chance of 0.6% each.


def test_a_member_of_a_path_refits_and_prints_with_its_own_strength():
    fit = member(mv.efa(X, 3, l1=PATH), 3)
    assert_optimal(fit.refit(X[:200]), np.corrcoef(X[:200].T), PATH[3])
    assert f"At l1 = 0.15, {(fit.loadings == 0).sum()} of 27 loadings are zero" in repr(fit)


def test_a_path_of_polychoric_correlations_scores_the_codes():
    codes = np.digitize((X - X.mean(axis=0)) / X.std(axis=0), [-0.7, 0, 0.7])
    path = mv.efa(mv.polychoric(codes), 3, l1=[0.05, 0.2])
    assert_allclose(path.scores(codes)[1], member(path, 1).scores(codes), atol=1e-12)


def test_tests_and_errors_are_nan_and_say_why():
    fit = mv.efa(X, 3, l1=0.15)
    indices, errors = fit.goodness_of_fit(), mv.standard_errors(fit, X)
    ratios = [mv.likelihood_ratio_test(fit, mv.efa(X, 3)), mv.likelihood_ratio_test(mv.efa(X, 2), fit)]
    assert np.isnan([indices.chi_square, indices.p_value, indices.rmsea, *(r.p_value for r in ratios)]).all()
    assert np.isnan(errors.loadings).all() and np.isnan(errors.uniquenesses).all()
    for result in (fit, indices, errors, *ratios):
        assert "`l1` chose the zeros" in repr(result)


def test_the_bootstrap_chooses_the_zeros_again_in_each_resample():
    resamples = mv.bootstrap(mv.efa(X, 3, l1=0.15), X, n_resamples=30)
    chosen = (resamples.replicates.loadings != 0).mean(axis=0)
    assert resamples.n_failed == 0 and ((chosen > 0) & (chosen < 1)).any() and (chosen.max(axis=1) == 1).all()


def test_units_do_not_change_the_resamples_of_a_heywood_case():
    x = np.c_[X[:60], X[:60, :3].sum(axis=1) + 0.1 * X[60:120, 0]] * np.arange(1, 11)
    with quietly():
        fits = [mv.efa(x, 2, l1=0.03, standardize=standardize) for standardize in (True, False)]
        found = [mv.bootstrap(fit, x, n_resamples=20).replicates for fit in fits]
    assert fits[0].heywood[-1]
    assert_allclose(*(each.uniquenesses / each.communalities for each in found), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"l1": [0.1, -0.1]}, ValueError, "`l1` must be finite and at least 0, not -0.1"),
        ({"l1": np.nan}, ValueError, "`l1` must be finite"),
        ({"l1": []}, ValueError, "`l1` has no strengths"),
        ({"l1": True}, TypeError, "`l1` must be a number or an array"),
        ({"l1": 0.1, "method": "minres"}, ValueError, '`l1` needs method="ml"'),
        ({"l1": 0.1, "rotation": "oblimin"}, ValueError, "`rotation` would undo the zeros"),
        ({"l1": 0.1, "penalty": sum}, ValueError, "cannot be combined"),
        ({"l1": [0.1, 0.2], "weights": np.ones((3, len(X)))}, ValueError, r"`data` \(3,\) and `l1` \(2,\)"),
    ],
)
def test_bad_options_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        mv.efa(X, 3, **options)


@pytest.mark.parametrize("size", [jnp.abs, lambda a: jnp.sqrt(a * a), lambda a: jnp.maximum(a[0], -a[0])])
def test_a_penalty_with_a_corner_is_pointed_to_l1(size):
    with pytest.raises(ValueError, match="use `l1=strength`"):
        mv.efa(X, 3, penalty=lambda model: 0.1 * size(model.loadings).sum())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "size",
    [lambda a: jnp.abs(a) ** 3, lambda a: jnp.logaddexp(a, -a), lambda a: jnp.sqrt(a * a + 1e-12), lambda a: a + 1],
)
def test_a_smooth_penalty_is_traced_without_complaint(size):
    jax.eval_shape(lambda x: mv.efa(x, 3, penalty=lambda model: size(model.loadings).sum()).loadings, float32(X))


DIRECTION = np.random.default_rng(0).standard_normal(X.shape)
MIX = np.random.default_rng(1).standard_normal((9, 3))
MIXED_PATH = np.array([0.0, 0.15, 0.6])  # The plain fit, one with zeros, and one with empty factors.


def moved(t, x, convert=np.asarray):
    """A number that depends on everything, as the data and the positive strengths move with ``t``."""
    fit = mv.efa(convert(x) + t * convert(DIRECTION), 3, l1=convert(MIXED_PATH) * (1 + t))
    return (fit.loadings * convert(MIX)).sum() + (fit.uniquenesses**2).sum() + fit.goodness_of_fit().bic.sum() / 100


@pytest.mark.parametrize(
    "x", [X, pytest.param(with_holes(X, 0.05), marks=pytest.mark.exhaustive)], ids=["complete", "incomplete"]
)
def test_pytorch_differentiates_in_the_data_and_the_strengths(torch, x):
    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    moved(t, x, torch.tensor).backward()
    assert_allclose(t.grad, (moved(1e-4, x) - moved(-1e-4, x)) / 2e-4, rtol=1e-4)


@pytest.mark.exhaustive
def test_jax_gives_two_derivatives_with_the_zeros_held(x64):
    slope = jax.value_and_grad(lambda t: moved(t, X, jnp.asarray))
    (value, first), (_, second) = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
    assert_allclose(value, moved(0.0, X))
    assert_allclose([first, second], finite_differences(lambda t: moved(t, X))[:2], rtol=1e-3)


@pytest.mark.exhaustive
def test_vmap_over_strengths_in_float32_finds_the_same_zeros():
    strengths = np.array([0.0, 0.02, 0.15, 0.4, -1.0])
    fits, path = jax.jit(jax.vmap(lambda s: mv.efa(float32(X), 3, l1=s)))(strengths), mv.efa(X, 3, l1=strengths[:4])
    assert_array_equal(fits.converged, strengths >= 0)
    assert_array_equal(fits.loadings[:4] == 0, path.loadings == 0)
    assert_allclose(fits.loadings[:4], path.loadings, atol=1e-3)
    assert np.isnan(fits.loadings[4]).all()
    assert_allclose(member(jax.tree.map(np.asarray, fits), 2).refit(X).loadings, path.loadings[2], atol=1e-6)


def test_an_accelerators_code_gives_the_same_path(torch, as_on_an_accelerator, monkeypatch):
    row = PLACEMENTS["torch", "cpu"]._replace(numpy_solves_up_to=0)
    monkeypatch.setitem(PLACEMENTS, ("torch", "cpu"), row)
    path = mv.efa(torch.tensor(X), 3, l1=torch.tensor(MIXED_PATH))
    assert_allclose(path.loadings, mv.efa(X, 3, l1=MIXED_PATH).loadings, atol=1e-7)
