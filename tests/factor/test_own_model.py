"""``fit_structure``, against lavaan, closed forms and the built-in fits. Each model compiles, so they are few."""

import copy
import dataclasses
import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.structures import CORRECTIONS, case_named, check_fields, rows_of
from tests.support import THREE, assert_close, finite_differences, float32, quietly, simulate, with_holes

slow = pytest.mark.exhaustive

TESTS = mv.datasets.holzinger()[[f"x{j}" for j in range(1, 10)]]
X = np.asarray(TESTS)
INDICES = {name: name for name in ("chi_square", "df", "baseline_chi_square", "cfi", "tli", "rmsea", "srmr", "aic")}
INDICES |= {"log_likelihood": "loglik", "n_parameters": "n_parameters"}


def exploratory(params):
    return mv.FactorModel(params["loadings"], jnp.exp(params["log_uniquenesses"]))


def start_of(p, m, loading=0.5):
    return {"loadings": np.full((p, m), loading), "log_uniquenesses": np.zeros(p)}


def parallel(params, p=3):
    return params["true"] + params["error"] * jnp.eye(p)


def parallel_estimates(covariance):
    """Under ML and ULS alike."""
    p, whole, trace = len(covariance), covariance.sum(), covariance.trace()
    true = (whole - trace) / (p * (p - 1))
    return {"true": true, "error": trace / p - true}


ONES = {"true": 1.0, "error": 1}


@cache
def three_factors():
    return mv.fit_structure(exploratory, start_of(9, 3), TESTS)


def as_lavaans(name):
    """A case's table of parameters, as a function of the free ones. Its Σ has the divisor n − 1, and lavaan's n."""
    case = case_named(name)
    (data, options), table, n = rows_of(case), case["expected"]["parameters"], case["expected"]["n_obs"]
    nodes = list(dict.fromkeys([*case["variables"], *(row["lhs"] for row in table)]))
    free = {row["free"]: row for row in table if row["free"]}
    p, size, numbers = len(case["variables"]), len(nodes), list(free)
    terms = np.zeros((len(free) + 1, 3, size, size))  # Of the paths, the covariances and the intercepts.
    for row in table:
        own, value = (terms[numbers.index(row["free"])], 1) if row["free"] else (terms[-1], row["estimate"])
        i, j = nodes.index(row["lhs"]), nodes.index(row["rhs"] or row["lhs"])
        own[{"=~": (0, j, i), "~~": (1, [i, j], [j, i]), "~1": (2, i, 0)}[row["op"]]] = value

    def build(theta):
        paths, covariance, intercepts = jnp.tensordot(jnp.append(theta, 1), terms, 1)
        effects = (jnp.eye(size) + paths)[:p]
        sigma = effects @ covariance @ effects.T * n / (n - 1)
        return (effects @ intercepts[:, 0], sigma) if any(row["op"] == "~1" for row in table) else sigma

    start = np.array([float(row["op"] == "=~" or row["lhs"] == row["rhs"]) for row in free.values()])
    return case, data, options, mv.fit_structure(build, start, data, **options), list(free.values())


@pytest.mark.parametrize(
    "name",
    [
        "growth_linear",
        *(pytest.param(n, marks=slow) for n in ("holzinger_fixed_values", "holzinger_holes_tau_equivalent")),
    ],
)
def test_estimates_errors_and_indices_are_lavaans(name):
    case, _, _, fit, free = as_lavaans(name)
    assert_close(fit.params, [row["estimate"] for row in free], case["tolerance"])
    assert_close(mv.standard_errors(fit).params, [row["se"] for row in free], case["tolerance"])
    check_fields(fit.goodness_of_fit(), case, INDICES)


@slow
@pytest.mark.parametrize(
    "name",
    [
        "holzinger_three_mlm",
        "sai_complete_longitudinal_mlm",
        "twolevel_cluster_weights_mlr",
        "holzinger_holes_weights_mlr",
    ],
)
def test_robust_errors_and_named_corrections_are_lavaans(name):
    case, data, options, fit, free = as_lavaans(name)
    information = "expected" if case["estimator"] == "MLM" else "observed"
    errors = mv.standard_errors(fit, data, information=information, **options).params
    if options:  # The fit kept them.
        assert_allclose(mv.standard_errors(fit).params, errors, rtol=1e-9)
    if "weights" in options:  # lavaan's n is the number of rows, and ours is their effective number.
        ratio = (1 - 1 / fit.n_obs) / (1 - 1 / len(data))
        assert_allclose(errors, [row["se"] for row in free], rtol=abs(ratio - 1) * 1.1)
        return
    assert_close(errors, [row["se"] for row in free], case["tolerance"])
    fields = {"scaled_chi_square": "chi_square_scaled", "robust_cfi": "cfi_robust", "robust_rmsea": "rmsea_robust"}
    check_fields(fit.goodness_of_fit(data, correction=CORRECTIONS[case["estimator"]]), case, fields)
    own = mv.cfa(data, case["model"]).goodness_of_fit(data, correction="yuan_bentler")
    for field in fields:
        assert_allclose(getattr(fit.goodness_of_fit(data, correction="yuan_bentler"), field), getattr(own, field), 1e-6)


def test_an_exploratory_model_has_the_fit_and_the_errors_of_efa():
    fit, own = three_factors(), mv.efa(TESTS, 3, standardize=False)
    assert_allclose(fit.covariance, own.covariance, atol=1e-8)
    for field in INDICES:
        ours, theirs = (getattr(each.goodness_of_fit(correction=None), field) for each in (fit, own))
        assert_allclose(ours, theirs, rtol=1e-7)
    for rows in ((), (TESTS,)):
        errors = mv.standard_errors(fit, *rows).params
        assert_allclose(
            errors["log_uniquenesses"] * own.uniquenesses, mv.standard_errors(own, *rows).uniquenesses, 1e-6
        )
        assert np.isnan(errors["loadings"]).all()


def test_parameters_that_are_not_identified_are_named():
    fit = three_factors()
    assert fit.not_identified() == tuple(f"loadings[{j}, {k}]" for j in range(9) for k in range(3))
    for shown in (fit, mv.standard_errors(fit)):
        assert "Not identified, since other values give the same moments: loadings[0, 0]" in repr(shown)


@pytest.mark.parametrize("units", [1e-4, 1e4, np.logspace(-3, 3, 9)])
@pytest.mark.parametrize("loading", [0.0, 0.5])
def test_symmetric_starts_in_the_wrong_units_reach_the_minimum(units, loading):
    fit = mv.fit_structure(exploratory, start_of(9, 3, loading), X * units)
    assert fit.converged
    assert_allclose(fit.discrepancy, mv.efa(X, 3).discrepancy, rtol=1e-9)


def test_a_fit_without_a_minimum_or_cut_short_has_not_converged():
    for data, options in ((X[:, [0, 0, *range(2, 9)]], {}), (X, {"max_iter": 3})):
        with pytest.warns(mv.FitWarning, match="did not converge"):
            fit = mv.fit_structure(exploratory, start_of(9, 3), data, **options)
        assert not fit.converged and np.isfinite(fit.covariance).all()
        assert np.isnan(fit.goodness_of_fit().p_value)


@slow
@pytest.mark.parametrize(("third", "has_minimum"), [(-0.1, False), (-0.01, False), (0.1, True)])
def test_a_ridge_is_no_minimum_in_single_precision(third, has_minimum):
    """The first loading's square is r₁₂ r₁₃/r₂₃. If that is negative, its uniqueness falls for ever."""
    correlation = jnp.array([[1, 0.4, 0.4], [0.4, 1, third], [0.4, third, 1]], jnp.float32)
    moments, start = mv.Moments.from_covariance(correlation, 200), np.full((2, 3), 0.5)
    with quietly():
        fit = mv.fit_structure(lambda v: jnp.outer(v[0], v[0]) + jnp.diag(v[1]), start, moments)
    assert fit.params.dtype == np.float32 and bool(fit.converged) == has_minimum


def test_a_uniqueness_that_vanishes_is_reported_and_keeps_its_degree_of_freedom():
    with pytest.warns(mv.FitWarning, match="Heywood"):
        fit = mv.fit_structure(exploratory, start_of(9, 3), simulate(40, 9, 1, seed=7))
    assert fit.converged and fit.goodness_of_fit().df == 12
    logs = fit.params["log_uniquenesses"]
    assert (np.isnan(mv.standard_errors(fit).params["log_uniquenesses"]) == (logs < -15)).all()


def parallel_tests(params, means=False):
    return (jnp.full(3, params["mean"]), parallel(params)) if means else parallel(params)


@pytest.mark.parametrize(
    ("holes", "means", "options"),
    [
        (0, False, {"clusters": np.arange(301) % 40, "weights": np.linspace(0.3, 2, 301)}),
        pytest.param(0.1, False, {}, marks=slow),
        pytest.param(0.1, True, {"clusters": np.arange(301) % 40}, marks=slow),
    ],
)
def test_a_structure_has_the_tests_of_the_same_model_in_cfa(holes, means, options):
    """Only ``cfa`` knows of the factor, and allows for each row's leverage on it: about 1/n."""
    x = type(TESTS)(with_holes(X[:, :3] - X[:, :3].mean(axis=0) + [0, 0.1, 0], holes), TESTS.names[:3])
    model = "f =~ 1*x1 + 1*x2 + 1*x3; x1 ~~ e*x1; x2 ~~ e*x2; x3 ~~ e*x3" + "; x1 + x2 + x3 ~ m*1" * means
    own = mv.cfa(x, model, scaling="marker", **options)
    fit = mv.fit_structure(lambda params: parallel_tests(params, means), ONES | {"mean": 0.0}, x, **options)
    assert_allclose(fit.goodness_of_fit().scaled_chi_square, own.goodness_of_fit().scaled_chi_square, rtol=0.03)
    ours, theirs = (each.goodness_of_fit(x, correction="yuan_bentler", **options) for each in (fit, own))
    for field in ("scaled_chi_square", "robust_cfi", "robust_rmsea"):
        assert_allclose(getattr(ours, field), getattr(theirs, field), rtol=1e-4, equal_nan=False)
    free = mv.cfa(x, "f =~ x1 + x2 + x3" + "; x1 + x2 + x3 ~ 1" * means, **options)
    assert_allclose(*(mv.likelihood_ratio_test(each, free).scaled_chi_square for each in (fit, own)), rtol=0.1)


def test_the_statistic_of_moments_is_reweighted_least_squares():
    fit = three_factors().refit(mv.moments(TESTS))
    residuals = np.linalg.solve(fit.covariance, np.cov(X.T)) - np.eye(9)
    assert_allclose(fit.goodness_of_fit().scaled_chi_square, 300 * np.trace(residuals @ residuals) / 2, rtol=1e-8)
    assert "assuming normal rows" in repr(fit) and "assuming" not in repr(three_factors())


def test_a_second_call_compiles_nothing(caplog):
    three_factors()
    with jax.log_compiles():
        mv.fit_structure(lambda params: exploratory(params), start_of(9, 3, 0.4), X[:200], max_iter=500)
    assert "Compiling" not in caplog.text


def test_refit_matches_columns_by_name():
    refit = three_factors().refit(TESTS[:200][TESTS.names[::-1]])
    assert_allclose(refit.covariance, mv.efa(X[:200], 3).covariance, atol=1e-7)


def test_a_ratio_between_a_structure_and_cfa_is_that_of_the_built_in_fits():
    restricted = mv.cfa(TESTS, THREE)
    ours, own = (
        mv.likelihood_ratio_test(restricted, full, correction=None) for full in (three_factors(), mv.efa(TESTS, 3))
    )
    assert_allclose([ours.chi_square, ours.df, ours.p_value], [own.chi_square, own.df, own.p_value], rtol=1e-6)
    with pytest.raises(ValueError, match="fewer identified parameters"):
        mv.likelihood_ratio_test(three_factors(), restricted)
    with pytest.raises(ValueError, match="same rows"):
        mv.likelihood_ratio_test(mv.cfa(TESTS[:200], THREE), three_factors())


def test_the_estimates_outlive_the_function():
    fit = three_factors()
    assert copy.deepcopy(fit).goodness_of_fit().df == 12
    for bare in (pickle.loads(pickle.dumps(fit)), dataclasses.replace(fit, structure=None)):
        assert_allclose(bare.covariance, fit.covariance)
        assert "loadings[0, 0]" in repr(bare)
        for use in (bare.goodness_of_fit, lambda bare=bare: bare.refit(X), lambda bare=bare: mv.standard_errors(bare)):
            with pytest.raises(ValueError, match="needs `build`"):
                use()
    assert all(len(X) not in np.shape(leaf) for leaf in jax.tree.leaves(fit))


@pytest.mark.parametrize(
    ("build", "params", "options", "error", "message"),
    [
        (None, ONES, {}, TypeError, "must be a function"),
        (parallel, {"true": "1", "error": 1}, {}, TypeError, r"params\['true'\]"),
        (parallel, {"true": np.nan, "error": 1}, {}, ValueError, "not finite"),
        (parallel, {}, {}, ValueError, "no numbers"),
        (lambda v: np.exp(v) * np.eye(3), 1.0, {}, TypeError, "jax.numpy"),
        (lambda v: v * jnp.ones(3), 1.0, {}, ValueError, "square"),
        (lambda v: {"covariance": v}, 1.0, {}, TypeError, "not dict"),
        (lambda v: v * jnp.eye(4), 1.0, {}, ValueError, "3 columns"),
        (lambda v: (jnp.ones(2), v * jnp.eye(3)), 1.0, {}, ValueError, "mean of shape"),
        (lambda v: (v, jnp.eye(3)), 1.0, {"method": jnp.vdot}, ValueError, "only covariances"),
        (parallel, ONES, {"method": "wls"}, ValueError, "`method`"),
        (parallel, {"true": -1.0, "error": 1.0}, {}, ValueError, "positive definite"),
        pytest.param(lambda v: v * jnp.tri(3), 1.0, {}, ValueError, "not symmetric", marks=slow),
    ],
)
def test_bad_input_is_named(build, params, options, error, message):
    with pytest.raises(error, match=message):
        mv.fit_structure(build, params, X[:, :3], **options)


def test_counts_are_repeated_rows_and_other_rows_are_refused():
    counts = np.random.default_rng(0).integers(0, 3, len(X))
    fit = mv.fit_structure(parallel, ONES, X[:, :3], counts=counts)
    assert fit.params == pytest.approx(parallel_estimates(np.cov(X[:, :3].T, fweights=counts)), rel=1e-9)
    with pytest.raises(ValueError, match="not the rows"):
        mv.standard_errors(fit, X[:, :3])


@slow
def test_least_squares_has_its_closed_forms():
    x, n = X[:, 3:6], len(X)
    covariance, centred = np.cov(x.T), x - x.mean(axis=0)
    of_rows = np.array([parallel_estimates(np.outer(row, row))["true"] for row in centred])
    weights = (1 - np.eye(3)) / 6
    for method in ("uls", lambda implied, sample: 1e6 * jnp.sum((implied - sample) ** 2)):
        fit = mv.fit_structure(parallel, ONES, x, method)
        assert fit.params == pytest.approx(parallel_estimates(covariance), rel=1e-9)
        normal = np.sqrt(2 * np.trace(weights @ covariance @ weights @ covariance) / n)
        assert_allclose(mv.standard_errors(fit).params["true"], normal, rtol=1e-8)
        assert_allclose(mv.standard_errors(fit, x).params["true"], of_rows.std() * n**0.5 / (n - 1), rtol=1e-8)
        assert np.isnan(fit.goodness_of_fit().chi_square) and fit.goodness_of_fit().df == 4
    whitener = np.linalg.inv(np.linalg.cholesky(covariance))
    design = np.stack([(whitener @ a @ whitener.T).ravel() for a in (np.ones((3, 3)), np.eye(3))], axis=1)
    estimates, (squares,) = np.linalg.lstsq(design, np.eye(3).ravel())[:2]
    fit = mv.fit_structure(parallel, ONES, x, "gls")
    assert_allclose([fit.params["true"], fit.params["error"]], estimates, rtol=1e-9)
    assert_allclose(fit.goodness_of_fit().chi_square, (n - 1) * squares / 2, rtol=1e-9)


@slow
@pytest.mark.parametrize(("share", "method"), [(0.0, "ml"), (0.1, "ml"), (0.1, "uls")])
def test_the_bootstrap_agrees_with_the_sandwich(share, method):
    x = with_holes(X[:, 3:6], share)
    fit = mv.fit_structure(parallel, ONES, x, method)
    found = mv.bootstrap(fit, x, n_resamples=400)
    assert found.standard_errors.params == pytest.approx(mv.standard_errors(fit, x).params, rel=0.12)
    assert found.replicates.params["true"].shape == (400,) and "true" in repr(found)
    for interval in (found.interval(), found.standard_errors.interval()):
        low, high = interval
        assert low.params["true"] < fit.params["true"] < high.params["true"]


def test_clusters_that_a_fit_did_not_have_are_refused_and_not_passed_over():
    x, clusters = X[:, 3:6], np.arange(301) % 40
    fit = mv.fit_structure(parallel, ONES, x)
    with pytest.raises(TypeError, match="took its rows to be independent"):
        fit.goodness_of_fit(x, clusters=clusters)
    with pytest.raises(TypeError, match="took its rows to be independent"):
        mv.likelihood_ratio_test(fit, mv.efa(x, 1), x, clusters=clusters)
    with pytest.raises(ValueError, match="Only one of `restricted` and `full` has `clusters`"):
        mv.likelihood_ratio_test(fit, mv.efa(x, 1, clusters=clusters))


@slow
def test_the_scaled_test_holds_its_size_in_skewed_clusters():
    random, clusters = np.random.default_rng(0), np.arange(800) // 8
    shared, own = (random.exponential(size=(300, n, 5)) for n in (100, 800))
    parts = shared[:, clusters] + own
    x = parts[..., :1] + parts[..., 1:]
    fits = mv.fit_structure(lambda params: parallel(params, 4), ONES, x, clusters=clusters)
    assert 0.02 < np.mean(fits.goodness_of_fit().p_value < 0.05) < 0.12
    assert np.mean(fits.goodness_of_fit(correction=None).p_value < 0.05) > 0.5
    assert_allclose(mv.standard_errors(fits).params["true"].mean(), fits.params["true"].std(), rtol=0.15)


@slow
@pytest.mark.parametrize(("p", "m"), [(9, 3), (105, 2)])
def test_identified_functions_have_their_derivatives_though_the_loadings_turn_freely(x64, p, m):
    x, direction = simulate(300, p, m), np.random.default_rng(0).normal(size=(300, p))

    def entry(t):
        def build(params):
            return mv.FactorModel(params["loadings"], jnp.exp(params["log_uniquenesses"]).at[0].set(0.5 + t))

        fit = mv.fit_structure(build, start_of(p, m), x + t * direction)
        return fit.covariance[0, m] + fit.params["log_uniquenesses"][1] + fit.discrepancy

    first, second = finite_differences(jax.jit(entry))
    assert_allclose(jax.jit(lambda t: jax.jvp(jax.grad(entry), (t,), (1.0,)))(0.0), [first, second], rtol=1e-5)


@slow
def test_a_closure_can_be_mapped_and_the_fits_used_outside():
    x = X[:, 3:6]

    def fit_at(unit):
        return mv.fit_structure(lambda params: unit * parallel(params), ONES, x)

    units, plain = jnp.array([1.0, 2.0]), fit_at(1.0)
    fits = jax.jit(jax.vmap(fit_at))(units)
    assert_allclose(fits.params["true"] * units, plain.params["true"], rtol=1e-5)
    assert_allclose(mv.standard_errors(fits).params["true"] * units, mv.standard_errors(plain).params["true"], 1e-4)
    ours, own = (fit.goodness_of_fit(x).scaled_chi_square for fit in (fits, plain))
    assert_allclose(ours, own, rtol=1e-3)
    slope = jax.grad(lambda x: plain.refit(x).params["true"])(float32(x))
    assert_allclose(slope, jax.grad(lambda x: parallel_estimates(jnp.cov(x.T))["true"])(float32(x)), atol=1e-6)


@slow
@pytest.mark.parametrize("share", [0.0, 0.05])
def test_thousands_of_variables_have_the_fit_of_efa(share):
    x = with_holes(simulate(60, 5000, 2), share)
    with quietly():
        fit, own = mv.fit_structure(exploratory, start_of(5000, 2), x), mv.efa(x, 2, standardize=False)
    assert fit.converged and max(np.size(leaf) for leaf in jax.tree.leaves(fit)) == 15_000
    assert_allclose(np.exp(fit.params["log_uniquenesses"]), own.uniquenesses, rtol=1e-5)
    assert_allclose(fit.goodness_of_fit().log_likelihood, own.goodness_of_fit().log_likelihood, rtol=1e-9)


@slow
def test_a_vanishing_uniqueness_among_many_variables_leaves_a_true_discrepancy():
    random = np.random.default_rng(1)
    x = 0.4 * random.normal(size=(300, 1)) + random.normal(size=(300, 120))
    x[:, 0] = x[:, 1:].mean(axis=1) + 0.02 * random.normal(size=300)
    with pytest.warns(mv.FitWarning, match="Heywood"):
        fit = mv.fit_structure(exploratory, start_of(120, 1), float32(x))
    ratio = np.linalg.solve(np.asarray(fit.covariance, float), np.cov(x.T))
    assert fit.converged
    assert_allclose(fit.discrepancy, ratio.trace() - np.linalg.slogdet(ratio)[1] - 120, rtol=1e-3)


@slow
def test_wide_rows_have_the_errors_of_a_closed_form():
    n, p = 50, 3000
    x = mv.FactorModel(np.ones((p, 1)), np.full(p, 2.0)).sample(n)
    fit = mv.fit_structure(lambda v: mv.FactorModel(jnp.full((p, 1), v[0]), jnp.full(p, v[1])), [0.5, 0.5], x)
    centred = x - x.mean(axis=0)
    within = centred.var(axis=1, ddof=1) * n / (n - 1)
    assert_allclose(fit.params[1], within.mean(), rtol=1e-8)
    assert_allclose(mv.standard_errors(fit).params[1], within.mean() * (2 / (n * (p - 1))) ** 0.5, rtol=1e-6)
    assert_allclose(mv.standard_errors(fit, x).params[1], within.std() / n**0.5, rtol=1e-6)


def test_a_strict_array_library_gets_its_own_arrays():
    strict = pytest.importorskip("array_api_strict")
    x = strict.asarray(X[:, :3])
    fit = mv.fit_structure(parallel, ONES, x)
    ratio = mv.likelihood_ratio_test(fit, mv.efa(x, 1), correction=None)
    assert type(fit.params["true"]) is type(ratio.p_value) is type(x)
    assert_allclose(float(ratio.chi_square), float(fit.goodness_of_fit().chi_square))  # One factor fits exactly.


@slow
def test_float32_tensors_get_the_simulated_p_of_a_spare_factor(torch):
    x = torch.tensor(X[:, :6], dtype=torch.float32)
    ratio = mv.likelihood_ratio_test(mv.fit_structure(exploratory, start_of(6, 1), x), mv.efa(x, 2))
    assert ratio.simulated and ratio.p_value.dtype == torch.float32
    assert ratio.p_value < 1e-6  # The visual and the verbal tests are two factors.


def test_tensors_come_back_as_tensors(torch):
    x = torch.tensor(X[:, :3], dtype=torch.float32)
    fit = mv.fit_structure(parallel, ONES, x)
    results = (
        fit.params["true"],
        fit.covariance,
        fit.goodness_of_fit(x).p_value,
        mv.standard_errors(fit, x).params["true"],
    )
    assert all(a.dtype == torch.float32 for a in results)
    with pytest.raises(TypeError, match="cannot pass gradients to PyTorch"):
        mv.fit_structure(parallel, ONES, x.requires_grad_())
