import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxmv as mv
from jaxmv import criteria
from jaxmv._rotation.options import NAMED
from tests.support import (
    assert_close,
    cases,
    factor_models,
    float32,
    identified_models,
    load_cases,
    orthogonal,
    rows,
    seeds,
    simple_model,
    unit_model,
)

HOLZINGER = mv.efa(rows("holzinger"), 3, rotation=None)
names_of_criteria = st.sampled_from(sorted(NAMED))


def check_rotation(case, convert, tolerance):
    with_parameters = {
        "oblimin": lambda: criteria.Oblimin(case["gamma"]),
        "crawford_ferguson": lambda: criteria.CrawfordFerguson(case["kappa"]),
        "target": lambda: criteria.Target(case["target"]),
    }
    criterion = with_parameters.get(case["criterion"], lambda: case["criterion"])()
    result = mv.rotate(convert(case["input"]), criterion, oblique=case["oblique"], normalize=case["normalize"])
    assert result.converged
    for name, expected in case["expected"].items():
        assert_close(getattr(result, name), expected, tolerance)
    assert_close(np.array(case["input"]) @ np.asarray(result.transform), result.loadings, tolerance)


@pytest.mark.quick
@cases("rotation")
def test_rotations_agree_with_gparotation(case):
    check_rotation(case, np.asarray, case["tolerance"])


@pytest.mark.exhaustive
@cases(
    "rotation",
    lambda case: case["criterion"] == "varimax" or (case["dataset"] == "holzinger" and not case["normalize"]),
)
def test_rotations_agree_with_gparotation_in_jax_float32(case):
    check_rotation(case, float32, 2e-3)


@pytest.mark.parametrize("criterion", ["varimax", "geomin", "oblimin"])
def test_default_starts_reach_the_best_known_value_of_hard_problems(criterion):
    problems, reached = {case["id"]: case for case in load_cases("hard_ml")}, []
    for case in load_cases("hard_rotation"):
        problem, m = problems[case["id"]], case["n_factors"]
        root = np.sqrt(problem["expected"]["uniquenesses"])
        values, vectors = np.linalg.eigh(problem["correlation"] / np.outer(root, root))
        result = mv.rotate(root[:, None] * vectors[:, -m:] * np.sqrt(np.maximum(values[-m:] - 1, 0)), criterion)
        reached.append(result.criterion_value < case["expected"][criterion]["best"] + 1e-6)
    assert np.mean(reached) >= 0.99


@pytest.mark.parametrize(("criterion", "p", "m"), [("varimax", 60, 15), ("varimax", 200, 40), ("equamax", 30, 8)])
def test_a_general_factor_among_weak_ones_is_rotated_to_a_stationary_point(criterion, p, m):
    """There the turns of all pairs interact. At an optimum, L'(L³ − γ L mean(L²)) is symmetric."""
    gamma = 1 if criterion == "varimax" else m / 2
    for random in map(np.random.default_rng, range(3)):
        result = mv.rotate(np.c_[random.uniform(0.5, 0.8, p), random.normal(0, 0.1, (p, m - 1))], criterion)
        unit = result.loadings / np.linalg.norm(result.loadings, axis=1, keepdims=True)
        moment = unit.T @ (unit**3 - gamma * unit * np.mean(unit**2, axis=0))
        assert result.converged
        assert_allclose(moment, moment.T, atol=1e-7)


def test_a_stationary_worst_rotation_is_left():
    loadings = [[0.6, 0.5]] * 2 + [[0.6, -0.5]] * 2
    assert_allclose(np.sort(mv.rotate(loadings, "varimax").loadings), [[0.0707, 0.7778]] * 4, atol=1e-4)
    oblique = mv.rotate(loadings, "quartimin")
    assert_allclose(np.sort(oblique.loadings), [[0, 0.7810]] * 4, atol=1e-4)
    assert_allclose(oblique.factor_correlation[0, 1], 0.1803, atol=1e-4)


@pytest.mark.parametrize("name", NAMED)
def test_a_zero_row_stays_zero_and_one_factor_stays_as_it_is(name):
    result = mv.rotate(np.vstack([HOLZINGER.loadings, np.zeros(3)]), name, normalize=True)
    assert result.converged and not result.loadings[-1].any()
    single = mv.rotate(HOLZINGER.loadings[:, :1], name)
    assert_allclose(single.loadings, HOLZINGER.loadings[:, :1])
    assert single.factor_correlation.tolist() == [[1]]


def test_promax_has_rs_factor_correlations():
    correlation = mv.efa(rows("holzinger"), 3, rotation="ProMax").factor_correlation
    assert_allclose(np.sort(np.abs(correlation[np.triu_indices(3, 1)])), [0.2395, 0.3390, 0.3994], atol=1e-4)


def test_a_collapse_is_never_returned_as_converged():
    with pytest.warns(mv.FitWarning, match="collapsed"):
        result = mv.rotate(HOLZINGER.loadings, criteria.Oblimin(1.5))
    assert result.collapsed and not result.converged
    with pytest.warns(mv.FitWarning, match="collapsed"):
        assert not mv.efa(rows("holzinger"), 3, rotation=criteria.Oblimin(1.5)).converged


def test_promax_flags_a_collapse():
    nearly_rank_one = np.linspace(0.4, 0.8, 12)[:, None] * [1, 0] + [0, 0.002] * np.cos(np.arange(12))[:, None]
    with pytest.warns(mv.FitWarning, match="collapsed"):
        result = mv.rotate(nearly_rank_one, "promax", normalize=False)
    assert abs(result.factor_correlation[0, 1]) > 0.999 and result.collapsed and not result.converged


@pytest.mark.parametrize("true", [1, 2])
def test_promax_leaves_the_spare_factor_of_an_exact_model_empty(true):
    loadings = np.linspace(0.8, 0.4, 12)[:, None] * (np.arange(12)[:, None] % true == range(true + 1))
    matrix = unit_model(loadings).covariance
    fit = mv.efa(mv.Moments.from_covariance(matrix, 1000), true + 1, rotation="promax")
    assert_allclose(fit.loadings, loadings, atol=1e-3)
    assert_allclose(fit.factor_correlation, np.eye(true + 1), atol=1e-6)


@pytest.mark.parametrize("method", ["ml", "minres"])
def test_the_spare_factor_of_exact_clusters_is_empty_whatever_their_loadings(method):
    """One that kept a small loading would fit as well, and promax would make it a copy of another."""
    for random in map(np.random.default_rng, range(20)):
        loadings = random.uniform(0.4, 0.85, (15, 1)) * (np.arange(15)[:, None] // 5 == range(4))
        matrix = unit_model(loadings).covariance
        fit = mv.efa(mv.Moments.from_covariance(matrix, 200), 4, method=method, rotation="promax")
        assert_allclose(mv.align(fit.loadings, loadings).loadings, loadings, atol=1e-3)


@pytest.mark.parametrize("criterion", ["varimax", "quartimax", "equamax"])
@pytest.mark.parametrize("size", [1e-8, 1e-7, 1e-6, 1e-5])
def test_two_factors_that_are_all_but_empty_do_not_keep_a_rotation_from_converging(criterion, size):
    clusters = np.kron(np.eye(3), np.linspace(0.4, 0.8, 5)[:, None])
    for random in map(np.random.default_rng, range(4)):
        assert mv.rotate(np.c_[clusters, random.normal(0, size, (15, 2))], criterion).converged


def test_promax_takes_no_factor_for_empty_because_its_variables_are_small():
    """The first cluster is uncorrelated with the others, so its scale cannot matter to them."""
    loadings = np.kron(np.linalg.cholesky([[1, 0, 0], [0, 1, 0.5], [0, 0.5, 1]]), [[0.8], [0.7], [0.6]])
    scales = np.repeat([1e4, 1, 1], 3)[:, None]
    even, uneven = (np.triu(mv.rotate(a, "promax").factor_correlation, 1).max() for a in (loadings, scales * loadings))
    assert_allclose([even, uneven], 0.5, atol=0.01)


def test_the_result_counts_the_starts_that_reach_the_best_value():
    assert mv.rotate(HOLZINGER.loadings, "varimax", n_starts=7).n_best == 7
    case = min((c for c in load_cases("rotation") if c["criterion"] == "geomin"), key=lambda c: c["starts_at_best"])
    result = mv.rotate(case["input"], "geomin", oblique=case["oblique"], normalize=case["normalize"], n_starts=100)
    assert abs(result.n_best - case["starts_at_best"]) < 25 and result.n_best < 100


def test_raw_varimax_copes_with_rows_of_very_different_size():
    loadings = simple_model(12, 4).loadings * np.logspace(0, 4, 12)[:, None]
    assert mv.rotate(loadings, "varimax", normalize=False).converged


def test_a_target_keeps_its_order_and_signs():
    wanted = mv.rotate(HOLZINGER.loadings, "oblimin").loadings[:, [2, 0, 1]] * [1, -1, 1]
    target = np.where(np.eye(9, 3) > 0, np.nan, wanted)
    assert_allclose(mv.rotate(HOLZINGER.loadings, criteria.Target(target), oblique=True).loadings, wanted, atol=1e-7)


def test_a_users_function_is_a_criterion():
    own = mv.rotate(HOLZINGER.loadings, lambda loadings: -jnp.sum(loadings**4) / 4)
    built_in = mv.rotate(HOLZINGER.loadings, "quartimax", normalize=False)
    assert isinstance(own.loadings, np.ndarray)
    assert_allclose(own.loadings, built_in.loadings, atol=1e-7)
    wanted = -built_in.loadings[:, ::-1]  # A function that cares for order and signs keeps them.
    assert_allclose(mv.rotate(HOLZINGER.loadings, lambda a: jnp.sum((a - wanted) ** 2)).loadings, wanted, atol=1e-7)


@given(identified_models(), names_of_criteria, st.booleans(), seeds)
def test_a_rotation_keeps_the_common_part_and_ignores_the_inputs_orientation(model, name, oblique, seed):
    options = {"oblique": (oblique and name != "bifactor") or name == "promax"}
    loadings = np.random.default_rng(seed).normal(model.loadings, 0.02)  # Exact ties would leave several answers.
    result = mv.rotate(loadings, name, **options)
    assert_allclose(result.loadings @ result.factor_correlation @ result.loadings.T, loadings @ loadings.T, atol=1e-10)
    assert (result.loadings.sum(axis=0) > 0).all()
    assert (np.diff((result.loadings**2).sum(axis=0)[int(name == "bifactor") :]) <= 0).all()
    turned = mv.rotate(loadings @ orthogonal(model.n_factors, seed), name, **options)
    assert_allclose(turned.loadings, result.loadings, atol=1e-5)


@pytest.mark.parametrize(
    "criterion",
    [
        *(make() for name, make in NAMED.items() if name != "promax"),
        criteria.Oblimin(0.3),
        criteria.CrawfordFerguson(0.4),
        criteria.Target(np.where(np.eye(9, 3), np.nan, 0.1)),
    ],
    ids=repr,
)
def test_closed_form_gradients_equal_autodiff(criterion, x64):
    gradient = jax.jit(jax.grad(lambda loadings: criterion(loadings)))

    @given(factor_models(9, 3), seeds)
    def check(model, seed):
        loadings = model.loadings @ orthogonal(3, seed)
        assert_allclose(criterion.gradient(loadings), gradient(loadings), atol=1e-10)

    check()


def test_a_fit_rotates_from_any_rotation_to_any_other():
    x = rows("holzinger")
    oblique = mv.efa(x, 3).rotate("geomin")
    assert_allclose(oblique.loadings, mv.efa(x, 3, rotation="geomin").loadings, atol=1e-7)
    assert_allclose(oblique.refit(x).factor_correlation, oblique.factor_correlation, atol=1e-7)
    assert_allclose(oblique.rotate(None).loadings, HOLZINGER.loadings, atol=1e-9)
    assert_allclose(oblique.log_prob(x), HOLZINGER.log_prob(x))
    assert_allclose(oblique.variance_explained.sum(), HOLZINGER.communalities.mean())


@pytest.mark.parametrize("m", [3, 8])
def test_alignment_undoes_a_signed_permutation_on_numpy_and_under_vmap(m):
    target, random = simple_model(24, m).loadings, np.random.default_rng(0)
    shuffled = np.stack([target[:, random.permutation(m)] * random.choice([-1, 1], m) for _ in range(3)])
    assert_allclose(mv.align(shuffled, target).loadings, [target] * 3)
    assert_allclose(
        jax.jit(jax.vmap(lambda a: mv.align(a, target).loadings))(float32(shuffled)), [target] * 3, atol=1e-6
    )


def test_procrustes_undoes_a_rotation_and_congruence_is_the_cosine():
    target = HOLZINGER.loadings
    assert_allclose(mv.align(target @ orthogonal(3, 1), target, how="orthogonal"), target, atol=1e-12)
    assert_allclose(mv.congruence([[1, 0], [1, 0]], [[2], [0]]), [[0.5**0.5], [0]])
    assert_allclose(jax.jit(mv.congruence)(target, -target).diagonal(), -1, atol=1e-6)


@pytest.mark.parametrize("how", ["permute", "orthogonal"])
def test_aligning_an_oblique_fit_keeps_its_covariance(how):
    fit = HOLZINGER.rotate("oblimin")
    target = -fit.loadings[:, ::-1] if how == "permute" else HOLZINGER.loadings
    assert_allclose(fit.align(target, how=how).loadings, target, atol=1e-9)
    assert_allclose(fit.align(target, how=how).covariance, fit.covariance)


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        ("varimx", "one of 'varimax', 'quartimax'"),
        ("target", "criteria.Target"),
        (criteria.Geomin(-1), "`epsilon` must be above 0"),
        (criteria.Geomin, "Pass an instance"),
        (criteria.Target(np.zeros((9, 2))), r"shape \(9, 3\)"),
    ],
)
def test_a_wrong_criterion_is_explained(criterion, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mv.rotate(HOLZINGER.loadings, criterion)
