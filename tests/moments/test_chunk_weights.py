"""Derivatives through a chunk that has no weight."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import finite_differences, float32, simulate

X = simulate(12, 3, 1)
WEIGHTS = np.r_[np.zeros(4), np.linspace(1, 2, 4), np.zeros(4)]


def covariance(x, weights):
    return mv.moments((x[start : start + 4] for start in (0, 4, 8)), weights=weights).covariance[0, 1]


def by_definition(weights):
    """NumPy's ``aweights``, which refuses the negative weights that a central difference takes."""
    share = weights / weights.sum()
    z = X - share @ X
    return share @ (z[:, 0] * z[:, 1]) / (1 - share @ share)


SLOPES = [finite_differences(lambda t, row=row: by_definition(WEIGHTS + t * row))[0] for row in np.eye(12)]


def test_pytorch_gives_the_weights_of_a_weightless_chunk_their_derivative(torch):
    x, weights = (torch.tensor(a, requires_grad=True) for a in (X, WEIGHTS))
    covariance(x, weights).backward()
    assert_allclose(weights.grad, SLOPES, atol=1e-9)
    assert not x.grad[:4].any()


@pytest.mark.exhaustive
def test_jax_gives_the_weights_of_a_weightless_chunk_their_derivative():
    assert_allclose(jax.grad(covariance, 1)(X, float32(WEIGHTS)), SLOPES, atol=1e-5)
    assert not jax.grad(covariance)(float32(X), WEIGHTS)[:4].any()
