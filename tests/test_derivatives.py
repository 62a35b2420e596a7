"""Implicit derivatives against finite differences of the NumPy route, which never runs the derivative code."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose
from scipy.linalg import hadamard

import jaxmv as mv
from jaxmv._arrays.arrays import constant
from jaxmv._arrays.linalg import solve
from jaxmv._arrays.placement import PLACEMENTS
from tests.support import assert_close, finite_differences, float32, quietly, seeds, simulate, with_holes

X = simulate(80, 6, 2, low=0.6)
GAPS = np.where(np.isnan(with_holes(X, 0.08)), np.nan, 0)
TWO = {"a": [0, 2, 4], "b": [1, 3, 5]}


def blend(*arrays):
    """One number that depends on every entry."""
    return sum(
        (a * a * constant(np.cos(1.7 * np.arange(np.prod(a.shape, dtype=int))).reshape(a.shape), a)).sum()
        for a in arrays
    )


def of_fit(fit):
    return blend(fit.loadings, fit.uniquenesses, fit.factor_correlation, fit.discrepancy)


def ml(x):
    fit = mv.efa(x, 2, weights=1 + x[:, 0] ** 2 / 4)
    return of_fit(fit) + blend(
        fit.log_prob(x[:3]) / 8, fit.scores(x[:3], method="bartlett"), mv.discrepancy(fit, x[10:])
    )


def principal_component(x):
    fit = mv.efa(x, 2, method="principal_component", rotation="promax", standardize=False)
    return of_fit(fit) + blend(fit.scores(x[:3], method="ten_berge"), fit.align(X[:6, :2], how="orthogonal").loadings)


def confirmatory(x):
    fit = mv.cfa(x, TWO, residual_covariances=[(0, 1)])
    return of_fit(fit) + blend(
        fit.residual_covariances, fit.goodness_of_fit(correction=None).p_value, fit.goodness_of_fit().rmsea_interval
    )


def canonical(x):
    fit = mv.cca(x[:, :2], x[:, 2:5], 1, confounds=x[:, 5:])
    shrunken = mv.cca(x[:5, :5], x[:5, 5:], shrinkage=0.3 + x[0, 0] ** 2 / 50)
    return blend(fit.correlations, fit.x_weights, fit.y_loadings, fit.tests().pillai.statistic, shrunken.x_weights)


JOBS = {
    "ml": ml,
    "minres": lambda x: of_fit(mv.efa(x, 2, method="minres", rotation="oblimin", standardize=False)),
    "principal_factor": lambda x: of_fit(mv.efa(x, 2, method="principal_factor", rotation=None)),
    "principal_factor_once": lambda x: of_fit(mv.efa(x, 2, method="principal_factor_once", rotation="geomin")),
    "principal_component": principal_component,
    "cfa": confirmatory,
    "cca": canonical,
    "cca_loss": lambda x: mv.cca_loss(x[:, :3], x[:, 3:], 2, shrinkage=0.1 + x[0, 0] ** 2 / 50),
    "fiml": lambda x: of_fit(mv.efa(x + constant(GAPS, x), 2, rotation=None, missing="fiml")),
    "pairwise": lambda x: blend(mv.moments(x + constant(GAPS, x), missing="pairwise").covariance),
}
EVERY_RUN = {"cca_loss", "pairwise"}


def each_job(*also):
    marks = {name: () if name in EVERY_RUN | set(also) else pytest.mark.exhaustive for name in JOBS}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in marks.items()])


def direction_of(seed, like=X):
    return np.random.default_rng(seed).normal(size=like.shape)


@each_job("ml", "principal_factor", "cca")
def test_jax_derivatives_equal_finite_differences_to_second_order(name, x64):
    """Forward over reverse, so that both modes are tried."""
    job = JOBS[name]
    derivatives = jax.jit(lambda x, d: jax.jvp(jax.value_and_grad(job), (x,), (d,)))

    @settings(max_examples=5)
    @given(seeds)
    def check(seed):
        d, x = direction_of(seed), X + 0.01 * direction_of(seed + 1)
        (_, gradient), (forward, curvature) = derivatives(x, d)
        first, second = finite_differences(lambda t: job(x + t * d), 4e-3)
        assert_close([forward, np.sum(gradient * d), np.sum(curvature * d)], [first, first, second], 1e-5)

    check()


@each_job("minres")
def test_float32_gradients_are_within_a_percent(name):
    gradient = np.asarray(jax.jit(jax.grad(JOBS[name]))(float32(X)))
    # Along itself, which tries its length; and along a random direction, which sees an error's typical entry.
    for d in (gradient / np.linalg.norm(gradient), direction_of(0)):
        expected = finite_differences(lambda t, d=d: JOBS[name](X + t * d))[0]
        assert abs(np.sum(gradient * d) - expected) < 0.01 * np.linalg.norm(gradient)


def test_float32_gradients_hold_where_a_uniqueness_is_small():
    """The likelihood is nearly flat in such a one, so what the solver's tolerance leaves must not be magnified."""
    loadings = np.kron(np.eye(2), np.full((3, 1), 0.7))
    loadings[0, 0] = 0.993
    covariance = loadings @ loadings.T + np.diag(1 - np.sum(loadings**2, axis=1))
    direction = np.cov(X.T)

    def job(covariance):
        fit = mv.efa(mv.Moments.from_covariance(covariance), 2, rotation=None)
        return blend(fit.loadings @ fit.loadings.T, fit.uniquenesses)

    gradient = jax.jit(jax.grad(job))
    for noise in (1e-3, 2e-3, 3e-3, 4e-3):
        sample = covariance + noise * direction
        expected = finite_differences(lambda t, sample=sample: job(sample + t * direction / 100))[0] * 100
        assert_allclose(np.sum(gradient(float32(sample)) * direction), expected, rtol=2e-3)


@pytest.mark.parametrize("name", JOBS)
def test_pytorch_passes_gradcheck_and_gradgradcheck(name, torch):
    directions, t = (
        torch.tensor(np.stack([direction_of(0), direction_of(1)], axis=-1)),
        torch.zeros(2, dtype=torch.float64, requires_grad=True),
    )

    def job(t):
        return JOBS[name](torch.tensor(X) + directions @ t)

    assert torch.autograd.gradcheck(job, t, eps=1e-4, atol=1e-5, rtol=1e-4)
    assert torch.autograd.gradgradcheck(job, t, eps=1e-4, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("method", ["ml", "minres", "principal_component"])
@pytest.mark.parametrize("shape", [(200, 70), (30, 1100)], ids=["large", "wide"])
def test_pytorch_differentiates_large_fits(method, shape, torch):
    x = simulate(*shape, 2)
    d, given = direction_of(0, x), torch.tensor(x, requires_grad=True)
    blend(mv.efa(given, 2, method=method).loadings).backward()
    expected = finite_differences(lambda t: blend(mv.efa(x + t * d, 2, method=method, tol=1e-11).loadings))[0]
    assert_close(np.sum(given.grad.numpy() * d), expected, 1e-5)


def test_jax_differentiates_wide_fits(x64):
    x = simulate(30, 1100, 2)
    d, gradient = direction_of(0, x), jax.jit(jax.grad(lambda x: blend(mv.efa(x, 2, rotation=None).loadings)))(x)
    assert_close(
        np.sum(gradient * d),
        finite_differences(lambda t: blend(mv.efa(x + t * d, 2, rotation=None, tol=1e-11).loadings))[0],
        1e-5,
    )


def test_a_tensor_never_loses_its_gradient_silently(torch):
    x = torch.tensor(X, requires_grad=True)
    for call in (
        lambda: mv.efa(x, 2, penalty=lambda m: jnp.sum(m.loadings**2)),
        lambda: mv.polychoric(x),
        lambda: mv.standard_errors(mv.efa(x, 2)),
    ):
        with pytest.raises(TypeError, match="detach"):
            call()
    assert mv.bootstrap(mv.efa(x, 2), x, n_resamples=5).standard_errors.loadings.requires_grad
    assert mv.parallel_analysis(x).eigenvalues.requires_grad
    assert mv.moments([x[:40], x[40:]]).covariance.requires_grad


def block_model(*sizes):
    loadings = np.kron(np.diag(sizes), np.ones((3, 1)))
    return loadings @ loadings.T + np.diag(1 - (loadings**2).sum(axis=1))


def heywood_covariance():
    covariance = block_model(0.7, 0.85)
    covariance[:3, :3] = [[1, 0.9, 0.7], [0.9, 1, 0.4], [0.7, 0.4, 1]]
    return covariance


def test_derivatives_are_right_at_ties_exact_fits_and_bounds(x64):
    def estimates(covariance):
        fit = mv.efa(mv.Moments.from_covariance(covariance), 2, rotation="quartimin").align(
            np.kron(np.eye(2), np.ones((3, 1)))
        )
        return fit.uniquenesses, fit.loadings, fit.factor_correlation

    jacobian, d = jax.jit(jax.jacrev(estimates)), direction_of(0, np.eye(6)) / 10
    for covariance in (block_model(0.7, 0.7), block_model(0.8, 0.6), heywood_covariance()):
        for index, slopes in enumerate(jacobian(covariance)):
            with quietly():
                expected = finite_differences(lambda t, c=covariance, i=index: estimates(c + t * (d + d.T))[i])[0]
            assert_allclose(np.tensordot(slopes, d + d.T), expected, atol=1e-5)
    assert not np.any(jacobian(heywood_covariance())[0][0])


def test_a_perfect_simple_structure_has_its_derivative_from_every_orientation(x64):
    simple, direction = np.kron(np.eye(2), [[0.8], [0.7], [0.6]]) * [1, 0.9], direction_of(0, np.zeros((6, 2)))
    jacobian = jax.jit(jax.jacrev(lambda loadings: mv.rotate(loadings, "quartimin").loadings))
    expected = finite_differences(lambda t: mv.rotate(simple + t * direction, "quartimin").loadings)[0]
    for angle in np.linspace(0, 3, 50):
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        assert_allclose(np.tensordot(jacobian(simple @ turn), direction @ turn), expected, atol=1e-5)


def test_spearmans_loading_has_its_textbook_derivatives_to_third_order(x64):
    def loading(r12):
        correlation = jnp.array([[1, r12, 0.64], [r12, 1, 0.67], [0.64, 0.67, 1]])
        return mv.efa(mv.Moments.from_covariance(correlation), 1, rotation=None).loadings[0, 0]

    def with_next(function):
        return lambda r: (lambda values, slopes: (*values, slopes[-1]))(*jax.jvp(function, (r,), (1.0,)))

    found = jax.jit(with_next(with_next(with_next(lambda r: (loading(r),)))))(0.67)
    assert_allclose(
        found, 0.8 * np.array([1, 1 / 2, -1 / 4, 3 / 8]) / 0.67 ** np.arange(4), atol=1e-7
    )  # l = √(r12 r13 / r23).


def test_the_leading_eigenpair_is_differentiable_beside_a_tie(x64):
    def loadings(covariance):
        return mv.efa(
            mv.Moments.from_covariance(covariance), 1, method="principal_component", standardize=False
        ).loadings

    slopes = jax.jvp(loadings, (jnp.diag(jnp.array([4.0, 1, 1])),), (jnp.ones((3, 3)),))[1]
    assert_allclose(slopes[:, 0], [1 / 4, 2 / 3, 2 / 3])


def test_a_component_does_not_turn_toward_a_dropped_one_that_ties_with_it(x64):
    def common(covariance):
        moments = mv.Moments.from_covariance(covariance)
        loadings = mv.efa(moments, 2, method="principal_component", rotation=None, standardize=False).loadings
        return loadings @ loadings.T

    d = np.cov(X[:, :3].T)
    value, slopes = jax.jvp(common, (np.diag([4.0, 1, 1]),), (d,))
    kept = value[1:, 1:]  # The projector on the component that was chosen from the tie.
    assert_allclose(slopes[1:, 1:], kept @ d[1:, 1:] @ kept, atol=1e-12)


def to_second_order(job, step=4e-3):
    """A function's first two derivatives at zero, by reverse mode, and by finite differences on NumPy."""
    return jax.jit(jax.value_and_grad(jax.grad(job)))(0.0), finite_differences(job, step)


@pytest.mark.parametrize(
    ("rotation", "m"), [("varimax", 4), ("varimax", 7), pytest.param("quartimin", 5, marks=pytest.mark.exhaustive)]
)
def test_rotations_of_few_and_of_many_factors_have_second_derivatives(rotation, m, x64):
    loadings = np.kron(np.diag(np.linspace(0.9, 0.5, m)), np.ones((3, 1)))
    loadings, d = loadings + direction_of(0, loadings) / 20, direction_of(1, loadings) / 10
    assert_close(*to_second_order(lambda t: blend(mv.rotate(loadings + t * d, rotation).loadings)), 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["ml", "minres"])
def test_many_variables_have_second_derivatives_beside_a_uniqueness_on_its_floor(method, x64):
    loadings = np.kron(np.diag([0.7, 0.6]), np.ones((65, 1)))
    loadings[0, 0] = 0.9
    d = np.cov(direction_of(0, np.zeros((130, 400)))) - np.eye(130)
    covariance = loadings @ loadings.T + np.diag(1 - np.sum(loadings**2, axis=1)) + d / 4

    def fit_at(t):
        moments = mv.Moments.from_covariance(covariance + t * d)
        with quietly():
            return mv.efa(moments, 2, method=method, rotation=None, min_uniqueness=0.3, tol=1e-12)

    def job(t):
        fit = fit_at(t)
        return blend(fit.loadings, fit.uniquenesses)

    assert np.flatnonzero(fit_at(0.0).heywood).tolist() == [0]
    assert_close(*to_second_order(job, 0.02), 1e-6)


@pytest.mark.exhaustive
def test_a_fit_of_empty_cells_has_its_second_derivative_under_a_scan(x64):
    d = direction_of(0)

    def job(t):
        return blend(mv.efa(X + GAPS + t * d, 1, rotation=None, missing="fiml").loadings)

    found = jax.jit(jax.grad(jax.grad(lambda t: jax.lax.map(job, t[None])[0])))(0.0)
    assert_close(found, finite_differences(job, 4e-3)[1], 1e-5)


def test_tied_canonical_correlations_have_a_gradient(x64):
    h = hadamard(8)[:, 1:5].astype(float)
    x, y = h[:, :2], 0.6 * h[:, :2] + 0.8 * h[:, 2:]
    assert_allclose(jax.jit(jax.grad(lambda x: mv.cca(x, y).correlations.sum()))(x), 0.1 * h[:, 2:], atol=1e-10)
    gradient, curvature = jax.jit(
        lambda x, d: jax.jvp(jax.grad(lambda x: -mv.cca_loss(x, y, shrinkage=0)), (x,), (d,))
    )(x, d := direction_of(0, x))
    assert_allclose(gradient, 0.1 * h[:, 2:], atol=1e-10)
    assert_allclose(
        np.sum(curvature * d), finite_differences(lambda t: mv.cca(x + t * d, y).correlations.sum())[1], atol=1e-5
    )


@pytest.mark.quick
def test_the_loss_ignores_dead_units_in_float32():
    x = X.copy()
    x[:, 1], x[:, 2] = 0, 0.3
    value, gradient = jax.value_and_grad(lambda x: mv.cca_loss(x[:, :3], x[:, 3:]))(float32(x))
    assert_allclose(value, mv.cca_loss(X[:, :1], X[:, 3:]), atol=1e-5)
    assert np.isfinite(gradient).all() and not gradient[:, 1:3].any()


@pytest.mark.parametrize("name", ["minres", "cca_loss"])
def test_pytorchs_forward_mode_and_functional_transforms_agree_with_backward(name, torch):
    job, x, d = JOBS[name], torch.tensor(X, requires_grad=True), torch.tensor(direction_of(0))
    job(x).backward()
    assert_allclose(torch.func.grad(job)(x.detach()), x.grad, atol=1e-9)
    with torch.autograd.forward_ad.dual_level():
        found = torch.autograd.forward_ad.unpack_dual(job(torch.autograd.forward_ad.make_dual(x.detach(), d)))
    assert_allclose(found.tangent, (x.grad * d).sum())


@pytest.mark.parametrize(
    "job",
    [
        lambda x: mv.efa(x, 1, method="principal_component", rotation=None).loadings[0, 0],
        lambda x: mv.cca_loss(x[:, :2], x[:, 2:4]),
    ],
    ids=["efa", "cca_loss"],
)
def test_second_derivatives_survive_a_scan(job, x64):
    d = direction_of(0)
    found = jax.jit(jax.hessian(lambda t: jax.lax.map(lambda t: job(X + t * d), t[None])[0]))(0.0)
    assert_allclose(found, finite_differences(lambda t: job(X + t * d))[1], atol=1e-6)


def test_wide_weights_can_move_into_directions_that_the_rows_lack(torch):
    x, y = np.hsplit(simulate(15, 50, 2), [30])
    x[1], d, given = x[0], direction_of(0, x), torch.zeros((), dtype=torch.float64, requires_grad=True)
    blend(mv.cca(torch.tensor(x) + given * torch.tensor(d), y, 2, shrinkage=0.3).x_weights).backward()
    assert_allclose(
        given.grad, finite_differences(lambda t: blend(mv.cca(x + t * d, y, 2, shrinkage=0.3).x_weights))[0], rtol=1e-5
    )


def dependent_wide_rows(case):
    """A function of a step along which wide rows that depend on each other come apart."""
    rows = simulate(12, 41, 2)
    rows[1, :20], rows[4, :20], rows[6, 20:] = rows[0, :20], rows[2, :20] + rows[3, :20] - rows[5, :20], rows[7, 20:]
    q, k = {"both wide": (20, 2), "one wide": (3, 3), "tied": (20, 2)}[case]
    if case == "tied":  # Two strong directions that the blocks share, weaker ones of their own, and some to gain.
        h = hadamard(16)[:, 1:].astype(float)
        rows = np.hstack([np.tile(h[:, [0, 1, 0, 1, 2]], 4), np.tile(h[:, [0, 1, 0, 1, 3]], 4), h[:, 4:5]])
    d = direction_of(0, rows)

    def job(t):
        z = t * constant(d, t) + constant(rows, t)
        fit = mv.cca(z[:, :20], z[:, 20 : 20 + q], k, shrinkage=(0.3 + t / 10, 0.6), confounds=z[:, 40:])
        if case == "tied":  # Only the span of the pairs has a derivative.
            return blend(fit.x_weights @ solve(fit.x_weights.mT @ fit.x_weights, fit.x_weights.mT) * 5)
        return blend(fit.correlations, fit.x_weights * 5, fit.y_weights * 5, fit.x_loadings, fit.y_cross_loadings)

    return job


@pytest.mark.parametrize("case", ["both wide", "one wide", "tied"])
def test_pytorchs_second_derivatives_follow_dependent_wide_rows_apart(case, torch):
    job, t = dependent_wide_rows(case), torch.zeros((), dtype=torch.float64, requires_grad=True)
    (first,) = torch.autograd.grad(job(t), t, create_graph=True)
    found = [first.item(), torch.autograd.grad(first, t)[0].item()]
    assert_close(found, finite_differences(lambda t: job(np.array(t)), 4e-3), 1e-6)


@pytest.mark.exhaustive
def test_jax_second_derivatives_follow_dependent_wide_rows_apart(x64):
    job = dependent_wide_rows("both wide")
    found = jax.jit(lambda t: jax.jvp(jax.grad(job), (t,), (1.0,)))(0.0)
    assert_close(found, finite_differences(lambda t: job(np.array(t)), 4e-3), 1e-6)


def crowded_blocks(case, q=20):
    """Twelve rows that float32 holds exactly."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(12, 8 if case == "narrow" else 20)), random.normal(size=(12, q))
    if case == "repeated row":
        x[1] = x[0]
    if case == "smooth":
        x = np.linalg.qr(random.normal(size=(12, 12)))[0] * np.logspace(0, -3, 12) @ x
    return x.astype(np.float32).astype(float), y.astype(np.float32).astype(float)


def crowded_weights(x, y, shrinkage):
    weights = mv.cca(x, y, 2, shrinkage=shrinkage).x_weights
    return blend(weights), weights


CROWDED_GRADIENT = jax.jit(jax.grad(crowded_weights, has_aux=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("case", "q", "shrinkage"),
    [
        ("plain", 20, 1e-4),
        ("plain", 20, 1e-6),
        ("repeated row", 20, 1e-4),
        ("smooth", 20, 1e-4),
        ("smooth", 3, 1e-4),
        ("narrow", 8, 1e-5),
    ],
)
def test_float32_tells_crowded_pairs_apart(case, q, shrinkage):
    x, y = crowded_blocks(case, q)
    gradient, weights = CROWDED_GRADIENT(float32(x), float32(y), shrinkage)
    expected = crowded_weights(x, y, shrinkage)[1]
    assert np.linalg.norm(weights - expected) < 2e-4 * np.linalg.norm(expected)
    directions = np.random.default_rng(1).normal(size=(6, *x.shape))
    steps = [[crowded_weights(x + h * d, y, shrinkage)[0] for h in (-1e-5, 1e-5)] for d in directions]
    slopes = np.diff(steps)[:, 0] / 2e-5
    assert np.linalg.norm(np.tensordot(directions, gradient) - slopes) < 0.005 * np.linalg.norm(slopes)


@pytest.mark.exhaustive
def test_a_gradient_that_float32_cannot_hold_is_nan():
    x, y = crowded_blocks("repeated row")
    gradient, weights = CROWDED_GRADIENT(float32(x), float32(y), 1e-7)
    assert np.isnan(gradient).all() and np.isfinite(weights).all()


def test_a_vanishing_shrinkage_gives_the_shortest_weights_that_agree():
    """In the limit both blocks have the same variates: the least eigenvectors of (XX')⁺ + (YY')⁺."""
    x, y = crowded_blocks("plain")
    zx, zy = ((a - a.mean(axis=0)) / a.std(axis=0) for a in (x, y))
    expected = np.linalg.eigh(sum(np.linalg.pinv(z @ z.T, 1e-10) for z in (zx, zy)))[1][:, 1:3]
    variates = mv.cca(x, y, 2, shrinkage=1e-14).transform(x)
    assert_allclose(np.abs(variates) / 11**0.5, np.abs(expected), atol=1e-9)


def test_pytorchs_second_derivatives_follow_crowded_pairs(torch):
    (x, y), direction = crowded_blocks("smooth"), np.random.default_rng(1).normal(size=(12, 20)) / 1000
    x[1], y[1] = x[0], y[0]
    x[2] = x[3] + 1e-4 * x[2]

    def job(t):
        return crowded_weights(constant(x, t) + t * constant(direction, t), constant(y, t), 1e-5)[0]

    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (first,) = torch.autograd.grad(job(t), t, create_graph=True)
    found = [first.item(), torch.autograd.grad(first, t)[0].item()]
    assert_allclose(found, finite_differences(lambda t: job(np.array(t)), 0.02), rtol=1e-3)


def test_the_float32_loss_has_its_gradient_for_nearly_collinear_outputs(torch):
    _, x, y, _ = behind_a_bottleneck()
    noisy = (np.stack([x, y]) + 0.01 * np.random.default_rng(1).normal(size=(2, *x.shape))).astype(np.float32)
    single, double = (torch.tensor(noisy, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64))
    for both in (single, double):
        mv.cca_loss(*both, 4, shrinkage=1e-5).backward()
    assert (single.grad - double.grad).norm() < 1e-3 * double.grad.norm()


def behind_a_bottleneck():
    """Collinear outputs, and the float64 gradient of their loss. The float32 error grows as one over the shrinkage."""
    random = np.random.default_rng(0)
    x, y = (a @ random.normal(size=(8, 32)) for a in np.hsplit(simulate(256, 16, 3), 2))
    loss = partial(mv.cca_loss, shrinkage=1e-3)
    with jax.enable_x64(True):
        return loss, x, y, np.asarray(jax.grad(loss)(jnp.asarray(x), y))


def test_the_float32_loss_has_its_gradient_behind_a_bottleneck():
    loss, x, y, expected = behind_a_bottleneck()
    assert np.linalg.norm(jax.grad(loss)(float32(x), float32(y)) - expected) < 0.01 * np.linalg.norm(expected)


def test_pytorchs_float32_loss_has_its_gradient_behind_a_bottleneck(torch):
    loss, x, y, expected = behind_a_bottleneck()
    x, y = (torch.tensor(a, dtype=torch.float32, requires_grad=True) for a in (x, y))
    loss(x, y).backward()
    assert np.linalg.norm(x.grad.numpy() - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize(("p", "k"), [(2, 2), (4, 1)])
def test_the_loss_has_its_gradient_in_broadcast_blocks_and_each_shrinkage(p, k, on_host, torch, request):
    if not on_host:
        request.getfixturevalue("as_on_an_accelerator")
    arguments = [np.stack([X[:40, :p], X[40:, :p]]), X[:40, p:], np.array(0.1), np.array(0.3)]

    def loss(x, y, *shrinkage):
        return blend(mv.cca_loss(x, y, k, shrinkage=shrinkage))

    for dtype, tolerance in ((torch.float64, 1e-8), (torch.float32, 1e-4)):
        tensors = [torch.tensor(a, dtype=dtype, requires_grad=True) for a in arguments]
        for j, gradient in enumerate(torch.autograd.grad(loss(*tensors), tensors)):
            d = direction_of(j, arguments[j])
            expected = finite_differences(
                lambda t, j=j, d=d: loss(*(a + t * d if i == j else a for i, a in enumerate(arguments)))
            )[0]
            assert_close(np.sum(gradient.numpy() * d), expected, tolerance)


def test_pytorchs_float32_loss_ignores_dead_units_and_passes_on_a_nan(torch):
    x = np.stack([X, X])
    x[0, :, 1], x[0, :, 2], x[1, 0, 0] = 0, 0.3, np.nan
    given = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    value = mv.cca_loss(given[..., :3], given[..., 3:])
    value.sum().backward()
    assert_allclose(value.detach(), [mv.cca_loss(X[:, :1], X[:, 3:]), np.nan], atol=1e-5)
    assert given.grad[0].isfinite().all() and not given.grad[0, :, 1:3].any()


@pytest.mark.parametrize("name", ["moments", "cca_loss"])
def test_pytorchs_batched_and_repeated_backward_passes_agree(name, torch):
    job = {"moments": lambda x: mv.moments(x).covariance, "cca_loss": JOBS["cca_loss"]}[name]
    x, jacobian = torch.tensor(X, requires_grad=True), torch.autograd.functional.jacobian
    assert_allclose(jacobian(job, x, vectorize=True), jacobian(job, x), atol=1e-12)
    value = job(x).sum()
    assert torch.equal(*(torch.autograd.grad(value, x, retain_graph=True)[0] for _ in range(2)))


@pytest.mark.parametrize("name", ["rows", "weights", "batch", "log_prob"])
def test_pytorchs_backward_pass_is_linear_in_the_rows(name, torch, monkeypatch):
    """The gradient of each piece of a table must not be as large as the table."""
    monkeypatch.setitem(PLACEMENTS, ("torch", "cpu"), PLACEMENTS["torch", "cpu"]._replace(piece=2**12))
    fit = mv.efa(torch.tensor(X), 2)
    job = {
        "rows": lambda x: mv.moments(x).covariance,
        "weights": lambda x: mv.moments(x, weights=1 + x[:, 0] ** 2).covariance,
        "batch": lambda x: mv.moments(x.reshape(-1, 80, 6)).covariance,
        "log_prob": fit.log_prob,
    }[name]

    def allocated(copies):
        value = job(torch.tensor(np.tile(X, (copies, 1)), requires_grad=True)).sum()
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            value.backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert 0 < allocated(128) < 5 * allocated(32)


@pytest.mark.exhaustive
def test_the_discrepancy_of_a_fit_has_a_second_derivative(x64):
    direction = np.random.default_rng(0).standard_normal(X.shape)

    def discrepancy(t):
        return mv.efa(X + t * direction, 1).discrepancy

    assert_allclose(jax.jit(jax.hessian(discrepancy))(0.0), finite_differences(discrepancy)[1], rtol=1e-4)
