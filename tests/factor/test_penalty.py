import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxmv as mv
from tests.support import finite_differences, float32, implied, rows

X = rows("holzinger")[:, :6]
R = np.corrcoef(X.T)


def sparse(weight, xp=jnp):
    return lambda model: weight * xp.sum(xp.sqrt(model.loadings**2 + 0.01))


def by_scipy(penalty, start):
    def objective(theta):
        model = mv.FactorModel(theta[:12].reshape(6, 2), np.exp(theta[12:]))
        ratio = np.linalg.solve(implied(model), R)
        return np.trace(ratio) - np.linalg.slogdet(ratio)[1] + penalty(model)

    theta = minimize(objective, np.r_[start.loadings.ravel(), np.log(start.uniquenesses)], jac="3-point", tol=1e-9).x
    return theta[:12].reshape(6, 2), np.exp(theta[12:])


def test_a_penalised_fit_is_the_minimum_and_keeps_its_orientation():
    weight = np.zeros(1)

    def penalty(model):  # One function object that reads a value which changes must not go stale.
        return jnp.sum(weight * sparse(1.0)(model))

    for value in (0.05, 0.1):
        weight = np.array([value])
        fit = mv.efa(X, 2, penalty=penalty)
        loadings, uniquenesses = by_scipy(sparse(weight[0], np), mv.efa(X, 2))
        assert isinstance(fit.loadings, np.ndarray) and fit.loadings.dtype == np.float64
        assert_allclose(fit.loadings, loadings, atol=1e-5)
        assert_allclose(fit.uniquenesses, uniquenesses, atol=1e-5)
    assert np.isnan(fit.goodness_of_fit().chi_square)
    assert not jax.config.jax_enable_x64


def test_a_fit_is_differentiable_in_what_its_penalty_closes_over(x64):
    """One penalty fixes the orientation and one leaves it to the rotation, as ``mix`` is one or zero."""

    @jax.jit
    def value_and_slope(weight, mix):
        def loadings(weight):
            return mv.efa(
                X, 2, penalty=lambda m: sparse(mix * weight)(m) + weight * jnp.sum(m.uniquenesses**2)
            ).loadings

        return jax.jvp(loadings, (weight,), (1.0,))

    for mix in (0.0, 1.0):
        expected = finite_differences(lambda t, mix=mix: value_and_slope(0.05 + t, mix)[0])[0]
        assert_allclose(value_and_slope(0.05, mix)[1], expected, atol=1e-5)
    rotated = value_and_slope(0.05, 0.0)[0]
    assert_allclose(mv.rotate(np.asarray(rotated), "varimax").loadings, rotated, atol=1e-7)


@pytest.mark.parametrize(
    ("penalty", "message"),
    [(lambda m: m.loadings, "must return one number"), (lambda m: np.linalg.norm(m.loadings), "jax.numpy")],
)
def test_a_penalty_that_is_no_scalar_jax_function_is_explained(penalty, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mv.efa(X, 2, penalty=penalty)


def test_a_hand_built_model_trains_with_optax_to_the_ml_fit():
    z, optimizer = float32((X - X.mean(axis=0)) / X.std(axis=0)), optax.adam(0.01)
    model = mv.FactorModel(float32(np.random.default_rng(0).normal(0, 0.1, (6, 2))), float32(np.ones(6)))

    def step(state, _):
        updates, memory = optimizer.update(jax.grad(lambda m: -m.log_prob(z).mean())(state[0]), state[1])
        return (optax.apply_updates(state[0], updates), memory), None

    trained = jax.lax.scan(step, (model, optimizer.init(model)), length=1500)[0][0]
    assert len(jax.tree.leaves(trained)) == 2
    assert_allclose(trained.covariance, implied(mv.efa(X, 2)), atol=5e-3)
