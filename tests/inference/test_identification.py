import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import float32, quietly, rows, unit_model

DOUBLET = np.array([[0.9, 0], [0.5, 0], [0, 0.7], [0, 0.7], [0, 0.7], [0, 0.6], [0, 0.5]])
IN_DOUBLET = np.arange(7) < 2


def exact(covariance):
    return mv.Moments.from_covariance(covariance, 500)


def rows_with(covariance):
    """500 rows that have exactly this covariance."""
    z = np.random.default_rng(0).normal(size=(500, len(covariance)))
    return z @ np.linalg.inv(np.linalg.cholesky(np.cov(z.T))).T @ np.linalg.cholesky(covariance).T


@pytest.mark.parametrize(
    "make",
    [
        lambda x: mv.cfa(x, DOUBLET != 0),
        lambda x: mv.cfa(1e4 * x, DOUBLET != 0, standardize=False),
        lambda x: mv.efa(x, 2).align(DOUBLET),
        lambda x: mv.efa(x, 2, method="minres", rotation="oblimin").align(DOUBLET),
    ],
)
def test_two_indicators_fix_only_the_product_of_their_loadings(make):
    with quietly():
        errors = mv.standard_errors(make(rows_with(unit_model(DOUBLET).covariance)))
    assert (np.isnan(errors.loadings) == np.outer(IN_DOUBLET, [True, False])).all()
    assert (np.isnan(errors.uniquenesses) == IN_DOUBLET).all() and "do not determine" in repr(errors)


def test_the_other_factor_has_the_errors_that_it_has_alone():
    errors = mv.standard_errors(mv.cfa(exact(unit_model(DOUBLET).covariance), DOUBLET != 0))
    alone = mv.standard_errors(mv.efa(exact(unit_model(DOUBLET[2:, 1:]).covariance), 1))
    assert_allclose(errors.loadings[2:, 1:], alone.loadings, rtol=1e-6)
    assert "do not determine" not in repr(alone)


def test_a_correlation_with_another_factor_identifies_two_indicators():
    model = mv.FactorModel(DOUBLET, unit_model(DOUBLET).uniquenesses, factor_correlation=[[1, 0.05], [0.05, 1]])
    assert np.isfinite(mv.standard_errors(mv.cfa(exact(model.covariance), DOUBLET != 0)).loadings).all()


def test_a_floor_does_not_make_a_ridge_look_precise():
    """In samples the two loadings slide along their ridge, often until a uniqueness meets its floor."""
    with quietly():
        fits = [mv.cfa(unit_model(DOUBLET).sample(500, seed=seed), DOUBLET != 0) for seed in range(6)]
    assert any(fit.heywood.any() for fit in fits)
    for errors in (mv.standard_errors(fit) for fit in fits if fit.converged):
        assert not (errors.loadings[:2, 0] < 0.1).any() and (errors.loadings[2:, 1] < 0.05).all()


@pytest.mark.parametrize("rotation", ["varimax", "oblimin", None])
def test_variables_spaced_evenly_on_a_circle_have_communalities_but_no_axes(rotation):
    angles = np.arange(8) * np.pi / 8
    model = unit_model(0.7 * np.column_stack([np.cos(angles), np.sin(angles)]))
    errors = mv.standard_errors(mv.efa(exact(model.covariance), 2, rotation=rotation))
    assert np.isnan(errors.loadings).all() and np.isfinite(errors.communalities).all()


def test_tied_canonical_pairs_have_correlations_but_no_weights_of_their_own():
    between = np.diag([0.7, 0.4, 0.4])
    x, y = np.hsplit(rows_with(np.block([[np.eye(3), between], [between, np.eye(3)]])), 2)
    fit, tied = mv.cca(x, y), np.outer([False, True, True], [False, True, True])
    resampled = mv.bootstrap(fit, x, y, n_resamples=20)
    for errors in (mv.standard_errors(fit), mv.standard_errors(fit, x, y), resampled.standard_errors):
        assert (np.isnan(errors.x_weights) == tied).all() and np.isfinite(errors.correlations).all()
    assert (np.isnan(resampled.interval().y_loadings) == tied).all() and "do not determine" in repr(resampled)


def test_a_loosely_solved_fit_is_still_identified():
    assert np.isfinite(mv.standard_errors(mv.efa(rows("holzinger"), 3, tol=1e-2)).loadings).all()


@pytest.mark.exhaustive
def test_a_ridge_is_found_under_jit_in_float32():
    fit = jax.tree.map(jax.numpy.asarray, mv.cfa(exact(float32(unit_model(DOUBLET).covariance)), DOUBLET != 0))
    assert (np.isnan(jax.jit(mv.standard_errors)(fit).uniquenesses) == IN_DOUBLET).all()
