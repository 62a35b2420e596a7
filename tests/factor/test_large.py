"""The subspace route and wide rows, against the textbook's dense algebra and scikit-learn."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import FactorAnalysis

import jaxmv as mv
from jaxmv._moments.observations import Observations
from tests.support import METHODS, float32, peak_memory, quietly, simple_model, simulate, with_holes

WIDE = simulate(60, 1100, 3)


def stationarity(fit, x, method):
    """The largest violation of the optimality conditions, and of the loadings being the leading eigenvectors."""
    root = np.sqrt(fit.uniquenesses)[:, None] if method == "ml" else 1
    shift = {"ml": 1, "principal_component": 0}.get(method, fit.uniquenesses)
    matrix = np.corrcoef(x.T) / root / np.transpose(root) - shift * np.eye(x.shape[1])
    values, vectors = np.linalg.eigh(matrix)
    best = vectors[:, -fit.n_factors :] * np.sqrt(values[-fit.n_factors :]) * root
    misfit = np.where(fit.heywood, 0, 1 - fit.communalities - fit.uniquenesses)
    return max(np.abs(misfit).max(), np.abs(best @ best.T - fit.loadings @ fit.loadings.T).max())


@pytest.mark.parametrize("method", ["ml", "minres", "principal_factor", "principal_component"])
@pytest.mark.parametrize(("p", "m"), [(45, 4), (100, 4), (100, 9), (450, 4), (450, 7)])
def test_large_fits_meet_the_optimality_conditions(method, p, m):
    x = simulate(600, p, 4)
    with quietly():
        fit = mv.efa(x, m, method=method)
    assert fit.converged
    assert stationarity(fit, x, method) < 1e-6


def test_near_duplicates_get_their_factor_at_large_p():
    x = simulate(500, 80, 4, low=0.3, high=0.5)
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    with quietly():
        assert mv.efa(x, 4).uniquenesses[:2].max() <= 0.005


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("standardize", [True, False])
def test_wide_and_dense_routes_agree(method, standardize):
    x, weights = 50 + WIDE * np.linspace(1, 2, 1100), np.linspace(0.5, 2, 60)
    wide = mv.efa(x, 3, method=method, standardize=standardize, weights=weights)
    dense = mv.efa(mv.moments(x, weights=weights), 3, method=method, standardize=standardize)
    assert max(leaf.size for leaf in jax.tree.leaves(wide)) == 1100 * 3
    assert_allclose(wide.loadings, dense.loadings, atol=1e-6)
    assert_allclose(wide.uniquenesses, dense.uniquenesses, atol=1e-6)
    assert_allclose(wide.scores(x), dense.scores(x), atol=1e-5)
    assert "1,100 variables" in repr(wide)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("trouble", ["weak", "heywood", "over_factored"])
def test_hard_wide_fits_converge_at_least_as_high_as_scikit_learn(trouble):
    x, m = (
        simulate(60, 1100, 3, low=0.1, high=0.3) if trouble == "weak" else WIDE.copy(),
        7 if trouble == "over_factored" else 3,
    )
    if trouble == "heywood":
        x[:, 0] = mv.efa(x, 3).scores(x)[:, 0]
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    peer = FactorAnalysis(m).fit(x)
    for given in (x, mv.moments(x)):
        with quietly():
            fit = mv.efa(given, m, min_uniqueness=min(0.005, peer.noise_variance_.min()))
        assert fit.converged
        assert fit.goodness_of_fit().log_likelihood / 60 >= peer.score(x) - 1e-7


@pytest.mark.parametrize("seed", range(8))
def test_too_few_wide_factors_are_chosen_as_well_as_by_scikit_learn(seed):
    x = simulate(150, 1100, 7, seed)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    peer = FactorAnalysis(2, svd_method="lapack").fit(x)
    assert mv.efa(x, 2).goodness_of_fit().log_likelihood >= peer.loglike_[-1] - 1e-5


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, np.float32])
def test_a_wide_fit_copies_no_data(convert):
    x = convert(simulate(700, 10_000, 3))
    assert peak_memory(lambda: repr(mv.efa(x, 3))) < x.size * 8 / 4


def test_wide_jax_float32_agrees_with_float64():
    for fit in (mv.efa(float32(WIDE + 20), 3), jax.jit(mv.efa, static_argnums=1)(float32(WIDE + 20), 3)):
        assert fit.converged and fit.loadings.dtype == np.float32 and isinstance(fit.loadings, jax.Array)
        assert_allclose(fit.loadings, mv.efa(WIDE, 3).loadings, atol=2e-3)


def test_a_wide_gradient_forms_no_square_matrix():
    program = jax.make_jaxpr(jax.grad(lambda x: mv.efa(x, 3).loadings.sum()))(float32(WIDE))
    assert "[60,1100]" in str(program) and "1100,1100" not in str(program)


def test_size_limits_refuse_before_memory_is_taken():
    x = np.random.default_rng(0).normal(size=(4, 40_000))
    model = mv.FactorModel(np.ones((40_000, 1)), np.ones(40_000))
    holes, few = with_holes(x, 0.01), simulate(100, 9, 1)
    calls = [
        lambda: mv.moments(x),
        lambda: mv.moments(iter([x])),
        lambda: mv.adequacy(x),
        lambda: mv.polychoric(x),
        lambda: mv.efa(holes, 1, missing="pairwise"),
        lambda: mv.efa(holes[:, :5000], 1, method="minres"),
        lambda: mv.moments(holes[:, :3001]),
        lambda: mv.cfa(holes[:, :3001], np.ones((3001, 1), bool)),
        lambda: mv.moments(holes[:, :7001], missing="pairwise"),
        lambda: mv.moments(x[:, :10_001]),
        lambda: mv.bootstrap(mv.efa(few, 1), few, n_resamples=10**7),
        lambda: mv.cca_loss(x, x),
        lambda: model.covariance,
        lambda: mv.Moments.from_covariance(np.broadcast_to(1.0, (40_000, 40_000))),
    ]

    def refuse_all():
        for call in calls:
            with pytest.raises(ValueError, match="limit"):
                call()

    assert peak_memory(refuse_all) < 3e7


def test_wide_scores_and_densities_copy_no_data():
    x = simulate(700, 10_000, 3)
    model = simple_model(10_000, 3)
    assert peak_memory(lambda: (model.scores(x), model.log_prob(x))) < x.nbytes / 4
    assert_allclose(model.log_prob(x)[-5:], model.log_prob(x[-5:]))


def test_a_large_model_that_lacks_a_pair_is_refused_before_em(monkeypatch):
    x = simulate(600, 501, 10)
    x[:300, 0] = x[300:, 1] = np.nan
    monkeypatch.setattr(Observations, "estimate", None)
    with pytest.raises(ValueError, match=r"Columns 0 and 1 are never observed together.*over 5,000 loadings"):
        mv.efa(x, 10)
