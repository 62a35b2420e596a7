import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import quietly, simulate, with_holes

X = simulate(200, 8, 2, low=0.6) + 3
HOLES, CODES, WIDE = with_holes(X, 0.05), np.digitize(X, [2.5, 3.5]).astype(float), simulate(30, 1100, 1)
PATTERN = {"a": [0, 2, 4], "b": [1, 3, 5]}


def canonical(x):
    return mv.cca(x[:, :3], x[:, 3:6], confounds=x[:, 6:])


FITS = {
    "complete": (X, lambda x: mv.efa(x, 2)),
    "full information": (HOLES, lambda x: mv.efa(x, 2)),
    "EM": (HOLES, lambda x: mv.efa(x, 2, method="minres")),
    "some columns of EM moments": (HOLES, lambda x: mv.cfa(mv.moments(x), PATTERN)),
    "pairwise": (HOLES, lambda x: mv.efa(x, 2, missing="pairwise")),
    "listwise": (HOLES, lambda x: mv.efa(x, 2, missing="listwise")),
    "listwise moments": (HOLES, lambda x: mv.efa(mv.moments(x, missing="listwise"), 2)),
    "polychoric": (with_holes(CODES, 0.05), lambda x: mv.efa(mv.polychoric(x), 2)),
    "wide": (WIDE, lambda x: mv.efa(x, 1)),
    "confounders": (X, canonical),
    "confounders, empty cells": (HOLES, canonical),
    "polychoric cca": (CODES[:, :6], lambda x: mv.cca_from_moments(mv.polychoric(x), 3)),
    "wide cca": (WIDE[:, :50], lambda x: mv.cca(x[:, :40], x[:, 40:48], 2, shrinkage=0.5, confounds=x[:, 48:])),
}


def other_rows(x):
    """One column reversed about its mean, one shuffled, and two exchanged: the first two keep every margin."""
    flipped, shuffled = x.copy(), x.copy()
    flipped[:, 0] = 2 * np.nanmean(x[:, 0]) - x[:, 0]
    seen = ~np.isnan(x[:, 1])
    shuffled[seen, 1] = x[seen, 1][::-1]
    return flipped, shuffled, x[:, [1, 0, *range(2, x.shape[1])]]


def tables(fit, x):
    if isinstance(fit, mv.FactorFit):
        return [x]
    return [block for block in np.hsplit(x, np.cumsum([len(fit.x_mean), len(fit.y_mean)])) if block.size]


@pytest.mark.parametrize("kind", FITS)
def test_every_kind_of_fit_knows_its_own_rows(kind):
    x, make = FITS[kind]
    fit = make(x)
    calls = [lambda x: mv.bootstrap(fit, *tables(fit, x), n_resamples=2)]
    if "wide" not in kind:
        calls.append(lambda x: mv.standard_errors(fit, *tables(fit, x)))
    for call in calls:
        call(np.float32(x[::-1]))
        for other in other_rows(x):
            with pytest.raises(ValueError, match="not the rows that the fit was made from"):
                call(other)


@pytest.mark.parametrize("kind", ["confounders", "wide cca"])
def test_a_permutation_test_knows_the_fits_rows(kind):
    x, make = FITS[kind]
    fit = make(x)

    def call(rows):
        x, y, confounds = tables(fit, rows)
        return mv.permutation_test(fit, x, y, confounds=confounds, n_resamples=9)

    assert_allclose(call(np.float32(x[::-1])).statistic, call(x).statistic, rtol=1e-4)
    for other in other_rows(x):
        with pytest.raises(ValueError, match="not the rows"):
            call(other)


def test_weights_belong_to_their_rows():
    weights = np.linspace(0.5, 2, 200)
    fit = mv.efa(HOLES, 2, weights=weights)
    mv.bootstrap(fit, HOLES[::-1], weights=10 * weights[::-1], n_resamples=2)
    with pytest.raises(ValueError, match="their values differ"):
        mv.bootstrap(fit, HOLES, weights=weights[::-1], n_resamples=2)


def test_a_large_sample_with_one_row_in_a_hundred_replaced_is_refused():
    first, second = np.split(simulate(400_000, 3, 1), 2)
    second = np.r_[first[:198_000], second[198_000:]]
    with pytest.raises(ValueError, match="not the rows"):
        mv.standard_errors(mv.efa(first, 1), second)


@pytest.mark.parametrize("x", [X, HOLES])
def test_fits_of_different_rows_have_no_likelihood_ratio(x):
    pattern = np.tile(np.eye(2), (4, 1))
    restricted = mv.cfa(x, pattern)
    same = [mv.likelihood_ratio_test(restricted, mv.efa(rows, 2)).chi_square for rows in (x, 3 * x[::-1])]
    assert_allclose(*same, rtol=1e-5)
    for other in other_rows(x):
        with quietly(), pytest.raises(ValueError, match="same rows"):
            mv.likelihood_ratio_test(restricted, mv.efa(other, 2))


def resample_counts(n):
    """The first resample of seed 0."""
    return np.bincount(np.random.default_rng(0).integers(n, size=(2, n))[0], minlength=n)


def test_a_resample_of_an_ordinal_cca_is_the_same_analysis_of_the_drawn_rows():
    x = (X[:60] > [4.3, 1.7, 3, 3, 3, 3, 3, 3]).astype(float)
    with quietly():
        fit = mv.cca_from_moments(mv.polychoric(x, empty_cell=0.2), 4)
        expected = mv.cca_from_moments(mv.polychoric(x, empty_cell=0.2, counts=resample_counts(60)), 4)
        result = mv.bootstrap(fit, x[:, :4], x[:, 4:], n_resamples=2)
    assert_allclose(result.replicates.correlations[0], expected.correlations, atol=1e-6)


def test_a_fit_of_em_moments_is_resampled_in_two_stages_too():
    expected = mv.efa(mv.moments(HOLES, counts=resample_counts(200)), 2)
    result = mv.bootstrap(mv.efa(mv.moments(HOLES), 2), HOLES, n_resamples=2)
    assert_allclose(result.replicates.uniquenesses[0], expected.uniquenesses, atol=1e-6)


def test_only_a_resample_without_correlations_counts_as_failed(monkeypatch):
    x = np.column_stack([CODES[:, ::2], np.isin(np.arange(200), [0, 1])])
    with quietly():
        fit = mv.efa(mv.polychoric(x), 1, method="principal_component")
        drawn = np.random.default_rng(0).integers(200, size=(30, 200))
        assert mv.bootstrap(fit, x, n_resamples=30).n_failed == (drawn > 1).all(axis=1).sum() > 0
    monkeypatch.setattr("jaxmv._moments.ordinal.polychoric_pairs", lambda *_, **__: int("a slip"))
    with pytest.raises(ValueError, match="a slip"):
        mv.bootstrap(fit, x, n_resamples=2)
