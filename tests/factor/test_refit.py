import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import float32, orthogonal, quietly, simulate, with_holes

X, OTHER = simulate(300, 9, 3), simulate(300, 9, 3, 1)
FIT = mv.efa(X, 3, rotation="oblimin")
SHUFFLED, TURNED = FIT.loadings[:, [2, 0, 1]] * [1, -1, 1], FIT.loadings @ orthogonal(3, 0)
CODES = pd.DataFrame(with_holes(np.digitize(X, [-0.7, 0, 0.7]).astype(float), 0.1), columns=list("abcdefghi"))
CHANGES = {
    "permute": lambda fit: fit.align(SHUFFLED),
    "orthogonal": lambda fit: fit.align(TURNED, how="orthogonal"),
    "rotate": lambda fit: fit.rotate("geomin"),
    "unrotate": lambda fit: fit.rotate(None),
}
SUMMARIES = {
    "pairwise": lambda x, **options: mv.moments(x, missing="pairwise", **options),
    "listwise": lambda x, **options: mv.moments(x, missing="listwise", **options),
    "em": mv.moments,
    "polychoric": lambda x, **options: mv.polychoric(x, range(1, 9), **options),
}


def assert_same(found, expected, tolerance=1e-6):
    for name in ("loadings", "uniquenesses", "factor_correlation", "n_obs"):
        assert_allclose(getattr(found, name), getattr(expected, name), atol=tolerance)


@pytest.mark.parametrize("first", CHANGES)
@pytest.mark.parametrize("second", CHANGES)
def test_a_refit_repeats_rotations_and_alignments(first, second):
    fit = CHANGES[second](CHANGES[first](FIT))
    assert_same(fit.refit(OTHER).refit(X), fit)


@pytest.mark.parametrize("change", ["permute", "orthogonal"])
def test_a_refit_of_a_batch_aligns_each_member(change):
    both = np.stack([X, OTHER])
    expected = CHANGES[change](mv.efa(both, 3, rotation="oblimin"))
    assert_same(CHANGES[change](FIT).refit(both), expected)
    assert_same(expected.refit(both), expected)
    with pytest.raises(ValueError, match="aligned, and have batch axes"):
        expected.refit(X)


def test_a_refit_of_a_fit_that_was_not_aligned_has_the_conventional_order():
    assert_same(FIT.refit(OTHER[:, ::-1]), mv.efa(OTHER[:, ::-1], 3, rotation="oblimin"))


@pytest.mark.exhaustive
def test_a_traced_fit_repeats_its_alignment():
    refit = jax.jit(lambda fit, x: fit.refit(x))
    for fit in (FIT, CHANGES["permute"](FIT), CHANGES["orthogonal"](FIT)):
        assert_same(refit(fit, float32(X)), fit, 2e-3)


@pytest.mark.parametrize("kind", SUMMARIES)
@pytest.mark.parametrize("method", ["ml", "minres"])
def test_a_refit_summarises_rows_as_the_moments_were(kind, method):
    weights = np.linspace(0.5, 2, 300)
    fit = mv.efa(SUMMARIES[kind](CODES, weights=weights), 3, method=method)
    assert_same(fit.refit(CODES.iloc[:, ::-1].assign(note="text"), weights=weights), fit)


@pytest.mark.parametrize("kind", SUMMARIES)
@pytest.mark.parametrize("x", [CODES, CODES.to_numpy()], ids=["frame", "array"])
def test_columns_outside_a_pattern_keep_their_say_in_a_refit(kind, x):
    pattern = {"first": [0, 3, 6], "last": [2, 5, 8]}
    fit = mv.cfa(SUMMARIES[kind](x), pattern)
    assert_same(fit.refit(x).refit(x), fit)
    own = CODES[list("acdfgi")] if x is CODES else x[:, [0, 2, 3, 5, 6, 8]]
    alone = mv.polychoric(own, range(1, 6)) if kind == "polychoric" else SUMMARIES[kind](own)
    assert_same(fit.refit(own), mv.cfa(alone, {"first": [0, 2, 4], "last": [1, 3, 5]}))


def test_a_refit_of_chunks_drops_the_rows_that_the_moments_did():
    chunks = [CODES[:100], CODES[100:]]
    fit = mv.efa(mv.moments(chunks, missing="listwise"), 3)
    assert_same(fit.refit(chunks), fit)


def test_a_refit_treats_the_empty_cell_of_a_table_as_the_fit_did():
    x = np.column_stack([X[:, 0] > 1.7, X[:, 3] > -1.3, X[:, [1, 2, 4, 5, 6]] > 0]).astype(float)
    x[x[:, 0] == 1, 1] = 1
    with quietly():
        fit = mv.efa(mv.polychoric(x, empty_cell=0.1), 1)
        assert_same(fit.refit(x), fit)


@pytest.mark.parametrize("rows", [X, [X[:100], X[100:]]], ids=["table", "chunks"])
def test_a_refit_is_listwise_although_the_moments_had_no_row_to_drop(rows):
    fit, holes = mv.efa(mv.moments(rows, missing="listwise"), 3), with_holes(OTHER, 0.03)
    assert_same(fit.refit(holes), mv.efa(holes, 3, missing="listwise"))
