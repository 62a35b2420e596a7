"""A discrepancy is one function. Closed forms agree with its autodiff, and a changed one needs none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxmv as mv
from jaxmv._exploratory.extraction import METHODS
from jaxmv._exploratory.objectives import LeastSquares, Likelihood, Spectrum, hessian, matrix_of
from jaxmv._model.discrepancies import maximum_likelihood
from jaxmv._model.woodbury import LowRank
from jaxmv._moments.operators import Dense
from tests.support import finite_differences, rows, samples, seeds

P, M = 6, 2
X = rows("holzinger")[:, :P]


@pytest.mark.parametrize("objective", [Likelihood, LeastSquares])
def test_the_closed_forms_are_autodiffs_with_the_loadings_profiled_out(objective, x64):
    def discrepancy(theta, x, matrix):
        sigma = LowRank(objective.moved(x, theta[:P]), theta[P:].reshape(P, M), jnp.eye(M))
        return objective.discrepancy(sigma, Dense(matrix))

    by_autodiff = jax.jit(lambda *at: (*jax.value_and_grad(discrepancy)(*at), jax.hessian(discrepancy)(*at)))

    @given(samples(200, P, M), seeds)
    def check(sample, seed):
        matrix = np.corrcoef(sample.T)
        x = np.random.default_rng(seed).uniform(0.3, 0.7, P)
        values, vectors = np.linalg.eigh(matrix_of(objective, matrix, x))
        spectrum = Spectrum(values, vectors.T, np.arange(P) >= P - M)
        loadings = vectors[:, -M:] * np.sqrt(values[-M:]) / objective.scale_and_shift(x)[0][:, None]
        value, gradient, second = by_autodiff(np.r_[np.zeros(P), loadings.ravel()], x, matrix)

        diagonal = objective.diagonal(x, np.ones(P))
        constant = P if objective is Likelihood else -np.sum(matrix**2) / 2
        assert_allclose(objective.value(x, diagonal, spectrum) + constant, value, atol=1e-12)
        assert_allclose(np.r_[spectrum.gradient(diagonal), np.zeros(P * M)], gradient, atol=1e-12)
        profiled = second[:P, :P] - second[:P, P:] @ np.linalg.pinv(second[P:, P:], 1e-10) @ second[P:, :P]
        assert_allclose(hessian(objective, spectrum, M, np.array(1e-12)), profiled, atol=1e-9)

    check()


def with_a_prior(sigma, sample):
    """An inverse-gamma prior on each uniqueness."""
    return maximum_likelihood(sigma, sample) + 0.05 * jnp.sum(jnp.log(sigma.diagonal) + 0.5 / sigma.diagonal)


def by_scipy(matrix):
    def posterior(theta):
        loadings, uniquenesses = theta[P:].reshape(P, M), np.exp(theta[:P])
        sigma = loadings @ loadings.T + np.diag(uniquenesses)
        value = np.linalg.slogdet(sigma)[1] + np.trace(np.linalg.solve(sigma, matrix))
        return value + 0.05 * np.sum(np.log(uniquenesses) + 0.5 / uniquenesses)

    start = np.r_[np.full(P, -0.7), np.kron(np.eye(M), np.full((3, 1), 0.7)).ravel()]
    theta = minimize(posterior, start, jac="3-point", tol=1e-10).x
    return np.exp(theta[:P]), theta[P:].reshape(P, M)


def test_a_prior_added_to_the_fit_function_is_minimised_and_differentiated(monkeypatch, x64):
    monkeypatch.setitem(METHODS, "map", METHODS["ml"]._replace(title="posterior mode", discrepancy=with_a_prior))
    matrix = np.corrcoef(X.T)
    uniquenesses, loadings = by_scipy(matrix)
    assert np.abs(uniquenesses - mv.efa(X, M).uniquenesses).max() > 0.005

    fit = mv.efa(X, M, method="map")
    assert fit.converged and isinstance(fit.loadings, np.ndarray)
    assert_allclose(fit.uniquenesses, uniquenesses, atol=1e-6)
    assert_allclose(fit.loadings, mv.rotate(loadings, "varimax").loadings, atol=1e-6)
    assert np.isnan(fit.goodness_of_fit().chi_square)

    direction = np.zeros((P, P))
    direction[0, 1] = direction[1, 0] = 1
    slope = jax.jacfwd(
        lambda t: mv.efa(mv.Moments.from_covariance(matrix + t * direction), M, method="map").uniquenesses
    )
    expected = finite_differences(lambda t: by_scipy(matrix + t * direction)[0], step=0.01)[0]
    assert_allclose(jax.jit(slope)(0.0), expected, atol=1e-4)
