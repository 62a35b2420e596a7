import io

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import names, path, rows

BFI, HS = pd.read_csv(path("bfi")), pd.read_csv(path("holzinger"))
FIT = mv.efa(rows("bfi"), 5, rotation="oblimin")


@pytest.mark.quick
@pytest.mark.parametrize(
    "read", [pd.read_csv, pl.read_csv, pyarrow.csv.read_csv, lambda p: pd.read_csv(p).convert_dtypes()]
)
def test_a_questionnaire_simply_works(read):
    frame = read(path("bfi"))
    fit = mv.efa(frame, 5, rotation="oblimin")
    assert fit.n_obs == 2800 and list(fit.names) == names("bfi") and "N1" in repr(fit)
    assert_allclose(fit.loadings, FIT.loadings, atol=1e-9)
    scores = fit.scores(frame)
    assert type(scores) is type(fit.table()) is type(frame)
    assert_allclose(nw.from_native(scores).to_numpy(), FIT.scores(rows("bfi")), atol=1e-8)


def test_new_rows_are_matched_by_name_and_keep_their_index():
    fit, new = mv.efa(HS, 3), HS.iloc[[9, 2], ::-1].assign(note="text")
    assert fit.scores(new).index.tolist() == [9, 2]
    assert_allclose(fit.scores(new), fit.scores(rows("holzinger")[[9, 2]]))
    assert_allclose(fit.scores(HS.iloc[9][::-1]), fit.scores(new)[:1])
    assert_allclose(fit.refit(HS.iloc[:, ::-1]).loadings, fit.loadings)
    with pytest.raises(ValueError, match='no column "x4" in `x`'):
        fit.scores(HS.drop(columns="x4"))
    pairs = mv.cca(HS.iloc[:, :3], HS.iloc[:, 3:])
    u, v = pairs.transform(new, new)
    assert u.index.tolist() == v.index.tolist() == [9, 2] and pairs.table().loc["x4", "block"] == "y"


def test_a_covariance_frame_keeps_its_names_whatever_the_order_of_its_rows():
    moments = mv.Moments.from_covariance(HS.cov().iloc[::-1], 301, mean=HS.mean()[::-1])
    assert_allclose(mv.efa(moments, 3).scores(HS), mv.efa(HS, 3).scores(HS), atol=1e-8)


def test_booleans_and_ordered_categories_are_numbers():
    codes = np.digitize(rows("holzinger")[:, :4], [2, 5]).astype(float)
    codes[0, 1] = np.nan
    words = [None if np.isnan(c) else ["low", "mid", "high"][int(c)] for c in codes[:, 1]]
    columns = {"a": codes[:, 0] > 1, "c": codes[:, 2], "d": codes[:, 3]}
    expected = mv.moments(np.column_stack([*columns.values(), codes[:, 1]])).covariance
    in_pandas = pd.DataFrame(columns | {"b": pd.Categorical(words, ["low", "mid", "high"], ordered=True)})
    in_polars = pl.DataFrame(columns | {"b": pl.Series(words, dtype=pl.Enum(["low", "mid", "high"]))})
    for frame in (in_pandas, in_pandas.astype({"a": "boolean", "c": object}), in_polars):
        assert_allclose(mv.moments(frame).covariance, expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("word", "holds text"),
        (pd.Timestamp(2020, 1, 1), "holds dates"),
        (pd.Categorical(np.arange(301) % 2), "has unordered categories"),
    ],
)
def test_a_column_that_is_not_numbers_is_named(column, message):
    with pytest.raises(TypeError, match=f'Column "extra" of `data` {message}'):
        mv.efa(HS.assign(extra=column), 3)
    assert mv.cfa(HS.assign(extra=column), {"visual": ["x1", "x2", "x3"]}).converged


def test_frames_whose_indexes_disagree_are_not_paired():
    x, y = HS.iloc[:, :3], HS.iloc[::-1, 3:]
    for call in (lambda: mv.cca(x, y), lambda: mv.efa(x, 1, weights=y["x4"]), lambda: mv.manova(x, y["x4"] > 3)):
        with pytest.raises(ValueError, match=r"indexes of .* differ"):
            call()


TEXT = path("bfi").read_text()
HEADER, BODY = TEXT.split("\n", 1)


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\n" + "," * 24 + "\n", 3),
        HEADER.replace(",", " , ") + "\n" + BODY,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
    ],
    ids=["empty rows", "spaces", "windows"],
)
def test_a_harmless_way_of_saving_gives_the_same_fit(text):
    fit = mv.efa(pd.read_csv(io.StringIO(text)), 5, rotation="oblimin")
    assert_allclose(fit.scores(BFI), FIT.scores(rows("bfi")), atol=1e-7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace(",", ";"), "`sep=`"),
        ("Big five\n" + TEXT, "`skiprows=`"),
        ("Big five" + "," * 24 + "\n" + TEXT, "`skiprows=`"),
        (BFI.to_csv(), "`index_col=0`"),
        (TEXT.replace("\n", ",\n"), "stray separator"),
        (BODY, "`header=None`"),
        (BFI.to_csv(index=False, na_rep="-"), "`na_values=`"),
        (HEADER + "\n" + BODY.replace("\n", ",\n"), "`index_col=False`"),
    ],
    ids=[
        "semicolons",
        "title",
        "padded title",
        "index",
        "trailing comma",
        "no header",
        "dashes",
        "trailing comma in rows",
    ],
)
def test_a_misread_file_gets_its_cause(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mv.efa(pd.read_csv(io.StringIO(text)), 5)


def test_a_table_sorts_hides_and_adds_intervals():
    fit = mv.efa(HS, 3)
    errors = mv.standard_errors(fit)
    numbers = fit.table(sort=True, threshold=0.3, intervals=errors)
    assert numbers.index[:3].tolist() == ["x5", "x4", "x6"] and np.isnan(numbers.loc["x5", "F2"])
    assert_allclose(numbers.loc["x5", "F1_high"], fit.loadings[4, 0] + 1.959964 * errors.loadings[4, 0])
    text = fit.table(threshold=0.3, intervals=errors, digits=2)
    assert text.loc["x5", "F1"] == "{:.2f} [{:.2f}, {:.2f}]".format(*numbers.loc["x5", ["F1", "F1_low", "F1_high"]])
    assert text.loc["x5", "F2"] == ""


def test_loadings_targets_and_patterns_are_matched_by_name():
    fit = mv.efa(HS, 3, rotation="oblimin")
    shuffled = fit.table(sort=True)
    assert_allclose(mv.congruence(fit, shuffled).diagonal(), 1)
    assert_allclose(fit.rotate(mv.criteria.Target(shuffled), oblique=True).loadings, fit.loadings, atol=1e-7)
    assert_allclose(
        mv.efa(pl.from_pandas(HS), 3).align(mv.efa(pl.from_pandas(HS), 3).table(sort=True)).loadings,
        mv.efa(HS, 3).loadings,
    )
    model = mv.FactorModel(shuffled, fit.table()["uniqueness"], fit.factor_correlation)
    assert_allclose(model.covariance.diagonal(), 1)
    assert_allclose(mv.cfa(HS, shuffled.iloc[:, :3].abs() > 0.3).discrepancy, mv.cfa(HS, fit.pattern()).discrepancy)
    with pytest.raises(ValueError, match="could be a position or a name"):
        mv.cfa(HS.set_axis(range(1, 10), axis=1), {"visual": [1, 2, 3]})


def test_new_rows_keep_the_fits_coding_of_ordered_labels():
    words = pd.CategoricalDtype(list("abcdef"), ordered=True)
    frame = BFI.iloc[:, :5].dropna().map(lambda code: "abcdef"[int(code) - 1]).astype(words)
    new = frame[frame["A1"] != "a"]
    for fit in (mv.efa(frame, 1), mv.efa(mv.polychoric(frame), 1)):
        assert_allclose(fit.scores(new.assign(A1=new["A1"].cat.remove_unused_categories())), fit.scores(new))
        with pytest.raises(ValueError, match=r'"A1".*not among its labels'):
            fit.scores(BFI)


def test_numbered_items_are_no_row_of_data():
    assert (
        mv.moments(HS.set_axis(["1.8", "1.9", "1.10", "2.1", "2.2", "2.3", "3.1", "3.2", "4.1"], axis=1)).n_obs == 301
    )


def test_a_table_refuses_the_intervals_of_other_loadings():
    fit = mv.efa(HS, 3)
    with pytest.raises(ValueError, match="other loadings"):
        fit.rotate("oblimin").table(intervals=mv.standard_errors(fit))
