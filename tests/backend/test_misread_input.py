"""Input that NumPy would turn into a plausible table of the wrong numbers."""

import io
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from jaxmv.sklearn import CCA, FactorAnalysis
from tests.support import path, rows, simulate, with_holes

ITEMS = pd.read_csv(path("bfi")).dropna().iloc[:300, 15:]  # N1 to O5, from 1 to 6.
X, LETTERS = rows("holzinger"), list("abcdefghi")
FIT = mv.efa(X, 3)


def coded(frame, code, *columns):
    frame = frame.copy()
    frame.loc[frame.index[::50], list(columns)] = code
    return frame


@pytest.mark.parametrize("code", [8, 9, 77, 98, 99, 999, -1, -9, -99])
@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_code_for_no_answer_is_named(code, library):
    with pytest.warns(mv.FitWarning, match=f'has {code} in column "N3"'):
        mv.moments(library(coded(ITEMS, code, "N3").reset_index(drop=True)))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (coded(ITEMS, 9, *ITEMS), '9 in columns "N1", .* and 2 more'),
        (coded(coded(ITEMS, 8, "N1"), 9, "O2"), '8 and 9 in columns "N1" and "O2"'),
        (coded((ITEMS > 3) * 1, 9, "N3"), '9 in column "N3"'),
        (coded(ITEMS - 3, -9, "N3"), '-9 in column "N3"'),
        (coded(ITEMS, 9, "N3").assign(age=np.arange(300) % 60 + 18, height=X[:300, 0]), '9 in column "N3"'),
        (coded(ITEMS, 9, "N3").mask(np.eye(300, 10, dtype=bool)), '9 in column "N3"'),
        (coded(ITEMS - 3 - (ITEMS < 4), -9, "N3"), 'has -9 in column "N3"'),
        (coded(coded((ITEMS > 3) + 1, -1, "N1"), -2, "N3"), '-2 and -1 in columns "N1" and "N3"'),
        (coded(ITEMS.mask(np.eye(300, 10, dtype=bool), ITEMS.mean(), axis=1), -99, "N3"), '-99 in column "N3"'),
        (coded(ITEMS.mask(np.eye(300, 10, dtype=bool), -0.6), -99, "N3"), '-99 in column "N3"'),
        (coded(ITEMS.mask(np.tri(300, 10) < 1, np.linspace(2, 5, 3000).reshape(300, 10)), 9, "O5"), '9 in column "O5"'),
    ],
    ids=[
        *("every item", "two codes", "binary", "bipolar", "beside others", "empty cells", "forced choice"),
        *("rare mirror image", "imputed means", "a mean that the code pulled down", "imputed predictions"),
    ],
)
def test_a_code_is_found_on_any_scale(frame, message):
    with pytest.warns(mv.FitWarning, match=message):
        mv.moments(frame)


READERS = {
    "efa": lambda x: mv.efa(x, 2),
    "cfa": lambda x: mv.cfa(x, {"n": list(x)[:5], "o": list(x)[5:]}),
    "polychoric": mv.polychoric,
    "adequacy": mv.adequacy,
    "parallel_analysis": lambda x: mv.parallel_analysis(x, n_resamples=5),
    "suggest_n_factors": lambda x: mv.suggest_n_factors(x, max_factors=1),
    "scores": lambda x: mv.efa(ITEMS, 2).scores(x),
    "refit": lambda x: mv.efa(ITEMS, 2).refit(x),
    "discrepancy": lambda x: mv.discrepancy(mv.efa(ITEMS, 2), x),
    "bootstrap": lambda x: mv.bootstrap(mv.efa(x.to_numpy(), 2), x, n_resamples=3),
    "standard_errors": lambda x: mv.standard_errors(mv.efa(x.to_numpy(), 2), x),
    "cca": lambda x: mv.cca(x.iloc[:, :5], x.iloc[:, 5:]),
    "cca_cv": lambda x: mv.cca_cv(x.iloc[:, :5], x.iloc[:, 5:]),
    "cca_loss": lambda x: mv.cca_loss(x.iloc[:, :5], x.iloc[:, 5:]),
    "permutation_test": lambda x: mv.permutation_test(
        mv.cca(*np.hsplit(x.to_numpy(), 2)), x.iloc[:, :5], x.iloc[:, 5:], n_resamples=9
    ),
    "chunks": lambda x: mv.moments([x[:150], x[150:]]),
    "manova": lambda x: mv.manova(x, np.arange(300) % 2),
    "FactorAnalysis": lambda x: FactorAnalysis(2).fit_transform(x),
    "CCA": lambda x: CCA().fit_transform(x.iloc[:, :5], x.iloc[:, 5:]),
}


@pytest.mark.parametrize("name", READERS)
def test_every_reader_of_items_warns_once_of_a_code(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        READERS[name](coded(ITEMS, 9, "N3", "O2"))
    (message,) = (str(w.message) for w in caught if "no answer" in str(w.message))
    assert "N3" in message and "O2" in message


ORDINARY = {
    "counts": lambda r: r.poisson(r.uniform(0.1, 4, 12), (200, 12)),
    "overdispersed counts": lambda r: r.negative_binomial(1, r.uniform(0.3, 0.8, 12), (200, 12)),
    "differences": lambda r: r.poisson(1, (200, 12)) - r.poisson(1, (200, 12)),
    "ages": lambda r: np.c_[r.integers(1, 6, (200, 6)), [*r.integers(18, 23, 199), 66], r.integers(18, 100, 200)],
    "rare categories": lambda r: r.choice(7, (200, 12), p=[0.4, 0.3, 0.2, 0.08, 0.01, 0.005, 0.005]) + 1,
    "skewed nine points": lambda r: np.minimum(r.geometric(0.45, (200, 12)), 9),
    "indicators": lambda r: np.c_[r.integers(0, 2, (200, 6)), r.choice([-1, 1], (200, 3)), r.poisson(1, (200, 2))],
    "mixed scales": lambda r: np.c_[r.integers(1, 6, (200, 6)), r.integers(0, 11, (200, 2))],
    "forced choice": lambda r: r.choice([-3, -2, -1, 1, 2, 3], (200, 12)),
    "skewed forced choice": lambda r: r.choice([-2, -1, 1, 2], (200, 12), p=[0.005, 0.1, 0.4, 0.495]),
    "amounts": lambda r: np.c_[
        r.integers(1, 6, (200, 6)), r.exponential(4, (200, 6)).round(1) * (r.random((200, 6)) < 0.3)
    ],
    "spaced points": lambda r: np.c_[r.choice([1, 3, 9], (200, 4)), r.choice([1, 3, 5, 7, 9], (200, 4))],
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_whole_numbers_are_no_codes(kind):
    for seed in range(20):
        assert mv.moments(pd.DataFrame(ORDINARY[kind](np.random.default_rng(seed)))).n_obs == 200


R, MEAN, SD = np.corrcoef(X.T).round(2), X.mean(axis=0), X.std(axis=0)
LOWER = np.where(np.tri(9), R, np.nan)
PRINTED = {
    "SDs below": np.r_[R, [SD]],
    "means and SDs above": np.r_[[MEAN, SD], R],
    "means and SDs first": np.c_[MEAN, SD, R],
    "covariances": np.c_[np.cov(10 * X.T), MEAN],
    "lower triangle": np.r_[LOWER, [MEAN, SD]],
    "zeros above": np.c_[MEAN, SD, np.tril(R)],
    "blank diagonal, no last column": np.c_[MEAN, SD, np.where(np.tri(9, k=-1), R, np.nan)[:, :-1]],
    "reliabilities on the diagonal": np.c_[MEAN, SD, LOWER - 0.2 * np.eye(9)],
    "two groups": np.where(np.tri(9), R, np.corrcoef(X[:150].T)),
    "both margins": np.r_[np.c_[MEAN, SD, R], [[np.nan, np.nan, *SD / 2]]],
    "some labelled columns": pd.DataFrame(R, LETTERS, LETTERS)[["a", "d", "f", "i"]],
}


@pytest.mark.parametrize("layout", PRINTED)
def test_a_published_table_is_no_rows(layout):
    for read in (lambda x: mv.efa(x, 1), mv.moments, lambda x: mv.cca(x, x)):
        with pytest.raises(ValueError, match="from_covariance"):
            read(PRINTED[layout])


def test_a_few_rows_are_no_published_table():
    random = np.random.default_rng(0)
    for n, p in random.integers(5, 11, (100, 2)):
        proportions = random.random((n, p)).round(2)
        for x in (proportions, random.integers(1, 4, (n, p)), random.normal(size=(n, p)).round(1)):
            assert mv.moments(x + 0.0).n_obs == n


@pytest.fixture
def labelled():
    import xarray

    return xarray.DataArray(X, dims=["row", "item"], coords={"row": np.arange(301), "item": LETTERS})


def test_xarray_columns_are_matched_by_label(labelled):
    aside = labelled.drop_vars("item").assign_coords(name=("item", LETTERS))
    for x in (labelled, aside):
        fit = mv.efa(x, 3)
        assert list(fit.names) == LETTERS
        assert_allclose(fit.scores(x[:, ::-1]), FIT.scores(X), atol=1e-9)
        assert_allclose(fit.scores(x[0, ::-1]), FIT.scores(X[:1]), atol=1e-9)
        assert_allclose(fit.scores(x[:, ::-1].expand_dims(wave=2))[1], FIT.scores(X), atol=1e-9)
    assert_allclose(fit.scores(labelled.drop_vars("item")), FIT.scores(X), atol=1e-9)
    assert mv.cfa(labelled, {"visual": ["a", "b", "c"]}).names == ("a", "b", "c")
    with pytest.raises(ValueError, match="feature names"):
        FactorAnalysis(3).fit(labelled).transform(labelled[:, ::-1])


def test_an_xarray_matrix_and_its_means_are_matched_by_label(labelled):
    matrix = type(labelled)(np.cov(X.T), coords={"first": LETTERS, "second": LETTERS})
    moments = mv.Moments.from_covariance(matrix[::-1], 301, mean=labelled.mean("row")[::-1])
    assert_allclose(moments.covariance, np.cov(X.T))
    assert_allclose(moments.mean, MEAN)


def test_xarray_rows_whose_labels_disagree_are_not_paired(labelled):
    x, y = labelled[:, :3], labelled[::-1, 3:]
    for call in (lambda: mv.cca(x, y), lambda: mv.efa(x, 1, weights=y[:, 0]), lambda: mv.manova(x, y[:, 0] > 3)):
        with pytest.raises(ValueError, match=r"indexes of .* differ"):
            call()


def test_a_list_of_labelled_rows_is_refused():
    frame = pd.DataFrame(X, columns=LETTERS)
    with pytest.raises(TypeError, match="list of labelled rows"):
        mv.efa(frame, 3).scores([frame.iloc[0], frame.iloc[1, ::-1]])


def test_a_mask_marks_empty_cells_however_it_is_wrapped():
    holes = with_holes(X, 0.05)
    masked, expected = np.ma.masked_equal(np.nan_to_num(holes, nan=-99), -99), FIT.scores(holes)
    for x in (list(masked), tuple(masked), [list(row) for row in masked], mv.Table(masked)):
        assert_allclose(FIT.scores(x), expected)
    assert_allclose(FIT.scores([list(masked)])[0], expected)
    assert_allclose(FactorAnalysis(3).fit_transform(masked), FactorAnalysis(3).fit_transform(holes))
    assert_allclose(
        CCA().fit(masked[:, :4], masked[:, 4:]).correlations_, mv.cca(holes[:, :4], holes[:, 4:]).correlations
    )
    with pytest.raises(ValueError, match="no label for 100 rows"):
        mv.manova(X, np.ma.masked_equal(np.arange(301) % 3, 2))


def test_names_that_print_alike_are_refused():
    alike = pd.DataFrame(X, columns=[1, "1", *"cdefghi"])
    fit = mv.efa(alike.set_axis(["1", *"bcdefghi"], axis=1), 3)
    for call in (
        lambda: mv.efa(alike, 3),
        lambda: mv.cfa(alike, {"f": ["1", "c", "d"]}),
        lambda: fit.scores(alike.assign(b=0.0)),
    ):
        with pytest.raises(ValueError, match='prints as "1"'):
            call()


def test_a_series_is_matched_to_columns_that_are_named_by_numbers():
    frame = pd.DataFrame(X, columns=range(1, 10))
    assert_allclose(mv.Moments.from_covariance(frame.cov(), 301, mean=frame.mean()[::-1]).mean, MEAN)


def test_the_estimator_refuses_targets_in_another_order():
    frame = pd.DataFrame(X, columns=LETTERS)
    x, y = frame.iloc[:, :4], frame.iloc[:, 4:]
    with pytest.raises(ValueError, match="the fit's columns"):
        CCA().fit(x, y).transform(x, y.iloc[:, ::-1])


def ordered_chunks(*chunks):
    """A table of the labels' ranks beside Arrow chunks, each of which holds its dictionary once."""
    arrays = [pa.DictionaryArray.from_arrays(list(range(len(labels))), labels, ordered=True) for labels in chunks]
    ranks = [["low", "mid", "high"].index(label) for labels in chunks for label in labels]
    return pa.table({"label": pa.chunked_array(arrays), "rank": ranks})


@pytest.mark.parametrize("form", [lambda t: t, lambda t: t.to_pandas(types_mapper=pd.ArrowDtype)])
def test_arrow_chunks_are_ranked_by_label_or_refused(form):
    assert_allclose(mv.moments(form(ordered_chunks(["mid", "high"], ["low", "mid", "high"]))).mean, 1.2)
    for chunks in ([["low", "high"], ["mid", "high"]], [["low", "mid", "high"], ["high", "low"]]):
        with pytest.raises(ValueError, match=r'"label".*ordered labels disagree'):
            mv.moments(form(ordered_chunks(*chunks)))


@pytest.mark.parametrize("dtype", ["Float64", "float64[pyarrow]", object])
def test_a_frame_with_two_header_rows_scores_its_own_rows(dtype):
    frame = pd.DataFrame(X, columns=pd.MultiIndex.from_product([list("xyz"), [1, 2, 3]])).astype(dtype)
    assert_allclose(mv.efa(frame, 3).scores(frame.iloc[:, ::-1]), FIT.scores(X), atol=1e-9)


def test_value_labels_get_their_cure():
    with pytest.raises(TypeError, match="`convert_categoricals=False`"):
        mv.efa(ITEMS.replace({1: "never", 6: "always"}).astype("category"), 2)


@pytest.mark.parametrize(
    ("extra", "first", "cure"),
    [
        (["I worry"], 1, r"`skiprows=\[1\]`"),
        (["I worry", "Response"], 1, r"`skiprows=\[1, 2\]`"),
        (["Start Date", '"{""ImportId"":""startDate""}"'], "2024-05-01", r"Qualtrics.*`skiprows=\[1, 2\]`"),
    ],
)
def test_extra_rows_of_header_get_their_cure(extra, first, cure):
    header, body = ITEMS.assign(N1=first).to_csv(index=False).split("\n", 1)
    text = "\n".join([header, *(",".join([cell] * 10) for cell in extra), body])
    with pytest.raises(TypeError, match=cure):
        mv.efa(pd.read_csv(io.StringIO(text)), 2)


def test_a_bifactor_pattern_gets_its_cure():
    x = simulate(2000, 12, 3) + np.random.default_rng(1).normal(size=(2000, 1)) * np.linspace(0.4, 1, 12)
    pattern = {"a": range(0, 12, 3), "b": range(1, 12, 3), "c": range(2, 12, 3), "general": range(12)}
    with pytest.raises(ValueError, match=r'"general".*`oblique=False`'):
        mv.cfa(x, pattern)
    assert mv.cfa(x, pattern, oblique=False).converged
