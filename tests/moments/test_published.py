import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import float32, quietly, simulate

NAMES = ["a", "b", "c", "d"]
R = np.array([[1, 0.3, -0.5, 0], [0.3, 1, 0.1, 0.45], [-0.5, 0.1, 1, 0.2], [0, 0.45, 0.2, 1]])
BELOW = np.tri(4, k=-1, dtype=bool)
CSV = ",a,b,c,d\na,—,,,\nb,.30*,—,,\nc,−.50**,.10,—,\nd,.00,.45**,.20,—\n"
FORMS = {
    "rows that grow": [list(R[i, : i + 1]) for i in range(4)],
    "rows that shrink": [R[i, i:] for i in range(4)],
    "an empty first row": [list(R[i, :i]) for i in range(4)],
    "rows that grow, without a diagonal": [list(R[i, :i]) for i in range(1, 4)],
    "rows that shrink, without a diagonal": [list(R[i, i + 1 :]) for i in range(3)],
    "zeros above": np.tril(R),
    "zeros below": np.triu(R),
    "zeros above and on the diagonal": np.tril(R, -1),
    "NaN above": np.where(BELOW.T, np.nan, R),
    "NaN on the diagonal": R + np.diag([np.nan] * 4),
    "None": np.where(BELOW, R, None).tolist(),
    "blank text": np.where(BELOW.T, "", R.astype(str)),
    "lines": "1\n.3 1\n-.5 .1 1\n0 .45 .2 1",
    "a frame": pd.DataFrame(np.where(BELOW.T, np.nan, R), NAMES, NAMES),
    "a frame in another order": pd.DataFrame(np.where(BELOW.T, np.nan, R), NAMES, NAMES).iloc[::-1],
    "a frame without its empty row and column": pd.DataFrame(np.where(BELOW, R, np.nan), NAMES, NAMES).iloc[1:, :-1],
    "the same of an upper triangle": pd.DataFrame(np.triu(R, 1), NAMES, NAMES).iloc[:-1, 1:],
    "a journal's table": pd.read_csv(io.StringIO(CSV), index_col=0),
    "names in the first column": pd.read_csv(io.StringIO(CSV)),
    "polars": pl.read_csv(io.StringIO(CSV)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_triangle_stands_for_the_whole_matrix(form):
    moments = mv.Moments.from_covariance(FORMS[form], 100)
    assert_allclose(moments.covariance, R, atol=0)
    assert moments.repair == 0 and moments.names == (tuple(NAMES) if hasattr(FORMS[form], "columns") else None)


def test_a_triangle_of_covariances_keeps_its_variances():
    assert mv.Moments.from_covariance([[4], [1, 9]]).covariance.tolist() == [[4, 1], [1, 9]]
    with pytest.raises(ValueError, match="no variance for columns 0 and 1"):
        mv.Moments.from_covariance([[None, None], [2.5, None]])


def test_names_or_means_tell_small_variances_from_correlations():
    triangle = [[0.25], [0.1, 0.2]]
    with pytest.raises(ValueError, match="covariances of 2 variables, or the correlations of 3"):
        mv.Moments.from_covariance(triangle)
    assert mv.Moments.from_covariance(triangle, mean=[0, 0]).covariance[1].tolist() == [0.1, 0.2]
    assert mv.Moments.from_covariance(triangle, names=NAMES[:3]).covariance[2].tolist() == [0.1, 0.2, 1]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1], [0.3, 1], [0.2, 1]], "have 1, 2 and 2 entries"),
        ([[1], ["o.3", 1]], "holds 'o.3'"),
        (np.abs(R - np.eye(4)), "variance of zero"),
        ([[1, 0, 0.2], [0.3, 1, 0], [0.2, 0.1, 1]], "not symmetric"),
        ([[1], [0.9, 1], [0.9, 0.55, 1]], "rounding does not explain"),
    ],
)
def test_what_is_no_triangle_of_a_covariance_matrix_is_refused(matrix, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mv.Moments.from_covariance(matrix)


def rounded(p, seed=0):
    """Of half as many rows as variables, so that it was singular."""
    return np.corrcoef(simulate(p // 2, p, 2, seed).T).round(2)


@pytest.mark.parametrize("p", [8, 30, 200])
def test_a_matrix_that_rounding_left_indefinite_is_repaired_and_says_so(p):
    printed, deviations = rounded(p), np.linspace(1, 20, p)
    with pytest.warns(mv.FitWarning, match="It was repaired"):
        moments = mv.Moments.from_covariance(np.tril(printed * np.outer(deviations, deviations)), 300)
    assert np.linalg.eigvalsh(printed)[0] < 0 < np.linalg.eigvalsh(moments.correlation)[0]
    assert_allclose(moments.covariance.diagonal(), deviations**2)
    assert_allclose(moments.repair, np.abs(moments.correlation - printed).max())
    assert moments.repair < 0.02 and "repaired" in str(moments)


def test_a_fit_of_a_repaired_matrix_says_so():
    with quietly():
        assert "repaired" in str(mv.efa(mv.Moments.from_covariance(rounded(8), 300), 1))


def test_a_repaired_matrix_has_no_test_of_fit():
    with quietly():
        matrices = np.stack([np.corrcoef(simulate(100, 8, 2).T), rounded(8)])
        batch, alone = (mv.efa(mv.Moments.from_covariance(a, 300), 1) for a in (matrices, matrices[1]))
    test = batch.goodness_of_fit()
    assert np.isnan([test.chi_square, test.p_value, test.rmsea, test.cfi]).tolist() == [[False, True]] * 4
    assert "singular, to within its rounding" in str(alone.goodness_of_fit())


def test_a_repaired_matrix_has_no_test_of_sphericity():
    with quietly():
        matrices = np.stack([np.corrcoef(simulate(100, 8, 2).T), rounded(8)])
        batch, alone = (mv.adequacy(mv.Moments.from_covariance(a, 300)) for a in (matrices, matrices[1]))
    assert np.isnan([batch.chi_square, batch.p_value]).tolist() == [[False, True]] * 2
    assert "No test of sphericity: the given matrix is singular" in str(alone)


@pytest.mark.exhaustive
def test_a_repaired_matrix_has_no_test_of_a_users_structure():
    with quietly():
        fit = mv.fit_structure(lambda r: r + (1 - r) * np.eye(8), 0.3, mv.Moments.from_covariance(rounded(8), 300))
    test = fit.goodness_of_fit()
    assert fit.converged and np.isnan(test.p_value) and "singular, to within its rounding" in str(test)


def test_a_wrong_sign_in_a_large_matrix_is_not_taken_for_rounding():
    matrix = np.full((60, 60), 0.55) + 0.45 * np.eye(60)
    matrix[7, 3] = matrix[3, 7] = -0.55
    with pytest.raises(ValueError, match="not positive semi-definite"):
        mv.Moments.from_covariance(matrix)


@pytest.mark.parametrize("in_jax", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_each_member_of_a_batch_is_completed_repaired_or_blanked(in_jax):
    proper = np.corrcoef(simulate(100, 8, 2).T)
    batch = np.stack([np.triu(proper), rounded(8), 1.5 * np.eye(8) - 0.5])
    with quietly():
        alone = mv.Moments.from_covariance(batch[1])
        call = jax.jit(jax.vmap(mv.Moments.from_covariance)) if in_jax else mv.Moments.from_covariance
        found = call(float32(batch) if in_jax else batch)
    assert_allclose(found.covariance, [proper, alone.covariance, np.full((8, 8), np.nan)], atol=1e-5)
    assert_allclose(found.repair, [0, alone.repair, 0], atol=1e-5)
