"""lavaan's text: what is read, what is refused, and what is written back."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.structures import case_named, fitted, rows_of
from tests.support import load_cases, quietly, table

HS = table("holzinger")
PLAIN = "visual =~ x1 + x2 + x3\ntextual =~ x4 + x5 + x6"


def model_of(fit):
    found = fit.parameters()
    return [list(found[name]) for name in ("lhs", "op", "rhs", "free")], np.asarray(found["estimate"])


def assert_same_model(a, b):
    (rows, estimates), (other_rows, others) = model_of(a), model_of(b)
    assert rows == other_rows
    assert_allclose(estimates, others, atol=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        "visual=~x1+x2+x3;textual=~x4+x5+x6;",
        "\ufeff  # With =~ in it\r\n visual =~ x1 +\r\n\tx2 + x3  ! another\r\n\r\ntextual = ~ x4\n + x5 + x6",
        "visual =~ x1 + x2\nvisual =~ x3\ntextual =~ start(0.5)*x4 + 0.7?x5 + `x6`",
        'visual =~ NA*x1 + "b"*x2 + label("c")*x3\ntextual =~ x4 + d*x5 + x6 + x5',
        {"visual": ["x1", "x2", "x3"], "textual": [3, 4, 5]},
    ],
)
def test_ways_of_typing_one_model_give_one_fit(text):
    assert_same_model(mv.cfa(HS, text), mv.cfa(HS, PLAIN))


def test_a_dict_may_name_factors_as_text_does():
    pattern = {"a": ["x1", "x2", "x3"], "b": ["x4", "x5", "x6"], "c": ["x7", "x8", "x9"], "g": ["a", "b", "c"]}
    text = "\n".join(f"{factor} =~ {' + '.join(items)}" for factor, items in pattern.items())
    assert_same_model(mv.cfa(HS, pattern), mv.cfa(HS, text))


def test_a_label_on_a_marker_fixes_all_that_share_it():
    found = mv.cfa(HS, "f =~ a*x4 + a*x5 + x6", scaling="marker").parameters()
    assert list(found["estimate"][:2]) == [1, 1] and list(found["free"][:3]) == [0, 0, 1]


@pytest.mark.parametrize(
    ("more", "options", "chi_square", "df"),
    [
        ('visual =~ equal("visual=~x2")*x3', {}, 26.2620, 9),
        ('textual =~ equal("visual =~ x2")*x5', {}, 35.5191, 9),
        ('x2 ~~ equal("x1~~x1")*x2', {}, 33.8719, 9),
        ('x2 ~ equal("x1~1")*1', {}, 190.2882, 9),
        ('visual =~ equal(c("visual=~x2", "visual=~x2.g2"))*x3', {"groups": "school"}, 31.9994, 18),
        ('visual =~ equal("visual=~x2")*x3', {"groups": "school", "equal": ["loadings"]}, 41.7898, 21),
    ],
)
def test_equal_names_a_parameter_as_in_lavaan(more, options, chi_square, df):
    """The expected values are lavaan's."""
    result = mv.cfa(table("holzinger_groups"), f"{PLAIN}\n{more}", **options).goodness_of_fit()
    assert_allclose([result.chi_square, result.df], [chi_square, df], atol=1e-4)


def test_equal_follows_a_chain_to_a_label_and_is_saved(tmp_path):
    text = 'f =~ x1 + equal("f=~x3")*x2 + equal("f=~x4")*x3 + a*x4; x2 | equal("x1|t2")*t2'
    codes = mv.Table(np.digitize(HS.values, np.quantile(HS.values, [0.3, 0.7])), HS.names)
    mv.save(mv.cfa(codes, text, ordinal=True), tmp_path / "fit")
    plain = mv.cfa(codes, "f =~ x1 + a*x2 + a*x3 + a*x4; x1 + x2 | b*t2", ordinal=True)
    assert_allclose(mv.load(tmp_path / "fit").refit(codes).covariance, plain.covariance, atol=1e-8)


@pytest.mark.parametrize("name", ["visual=~x4", "visual=~x0", "visual=~x2.g2", "visual=~x1+x2", "x1|t1"])
def test_equal_to_what_the_model_lacks_is_refused(name):
    with pytest.raises(ValueError, match=f'Line 3 of `pattern`: .*"{re.escape(name)}"'):
        mv.cfa(HS, f'{PLAIN}\nvisual =~ equal("{name}")*x3')


def test_a_factor_whose_scale_is_set_twice_is_pointed_out():
    assert 'scaling="marker"' in repr(mv.cfa(HS, "f =~ 1*x1 + x2 + x3", scaling="variance"))
    assert 'scaling="marker"' not in repr(mv.cfa(HS, "f =~ 1*x1 + x2 + x3", scaling="marker"))


@pytest.mark.parametrize(
    ("text", "groups", "scaling"),
    [
        ("i =~ 1*x4 + 1*x5 + 1*x6; s =~ 0*x4 + 1*x5 + 2*x6; x4 ~~ r*x4; x5 ~~ r*x5; x6 ~~ r*x6", None, "marker"),
        ("f =~ x1 + a*x2 + b*x3; g =~ x4 + a*x5 + b*x6", None, "marker"),
        (PLAIN + "; speed =~ x7 + x8 + x9; g =~ visual + textual + speed; visual ~~ 0*visual", None, "marker"),
        (PLAIN + "; visual ~~ v*visual; textual ~~ v*textual", None, "marker"),
        ("f =~ x4 + c(a, a)*x5 + c(b, b)*x6", np.arange(301) % 2, "marker"),
        ("f =~ a*x4 + a*x5 + a*x6 + 0*x1", None, "variance"),
        ("f =~ x4 + 1*x5 + x6; f ~~ 1*f", None, "variance"),
        (PLAIN + "; visual ~~ 0.5*textual; x1 ~~ 0.5*x1", None, "variance"),
    ],
)
def test_text_that_depends_on_the_scaling_means_what_it_does_in_lavaan(text, groups, scaling):
    with quietly():
        assert mv.cfa(HS, text, groups=groups).text() == mv.cfa(HS, text, groups=groups, scaling=scaling).text()


def test_a_single_indicator_is_its_factor():
    fit = mv.cfa(HS, "f =~ x1 + x2 + x3; own =~ x4")
    assert_allclose([fit.loadings[3, 1], fit.uniquenesses[3]], [1, 0], atol=1e-9)
    assert_allclose(fit.discrepancy, mv.cfa(HS, "f =~ x1 + x2 + x3 + x4").discrepancy, atol=1e-9)


def test_a_model_with_nothing_free_is_tested_as_it_stands():
    fit = mv.cfa(HS, "f =~ 1*x1 + 0.5*x2; x1 ~~ 0.4*x1; x2 ~~ 1*x2", scaling="variance")
    ratio = np.linalg.solve([[1.4, 0.5], [0.5, 1.25]], np.cov(HS.values[:, :2].T, ddof=0))
    result = fit.goodness_of_fit()
    assert_allclose([result.chi_square, result.df], [301 * (np.trace(ratio) - np.log(np.linalg.det(ratio)) - 2), 3])
    assert "fixed" in repr(fit) and not mv.standard_errors(fit).loadings.any()


@pytest.mark.parametrize("name", [case["id"] for file in ("constrained", "groups") for case in load_cases(file)])
def test_a_model_written_back_is_the_same_model_under_any_options(name):
    case, fit = case_named(name), fitted(name)
    rows, told = rows_of(case)
    options = {"ordinal": case["ordinal"]} if "ordinal" in case else {}
    again = mv.cfa(rows, fit.text(), scaling="marker" if case["std_lv"] else "variance", **options, **told)
    assert sorted(again.text().splitlines()) == sorted(fit.text().splitlines())
    assert_allclose(again.discrepancy, fit.discrepancy, atol=1e-9)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("textual ~ visual", "regression.*`fit_structure`"),
        ("x1 ~ 1 + x7", "regression.*`fit_structure`"),
        ("speed =~ x7 + x8 +", 'nothing follows "\\+"'),
        ("speed =~ x7 x8", "should be one name"),
        ("speed =~ x7 + x88", 'no column "x88"'),
        ("speed = x7 + x8", 'no operator "="'),
        ("speed =~ c(1, 2)*x7 + x8", "2 entries, but there are no `groups`"),
        ("speed =~ (1*x7 + x8", "never closed"),
        ("speed =~ __import__('os')*x7", "should be a number, NA, a label"),
        ("speed =~ 1e999*x7", "should be a number"),
        ("speed =~ x7 + x8 @", "has no meaning here"),
        ("d := a - b", "defined parameters"),
        ("a == b", "one label"),
        ("x7 ~~ visual", "cannot covary with a factor"),
        ("x1 ~~ -1*x1", "below zero"),
        ("visual =~ 1*x2 + 2*x2", "two values"),
        ("x1 | t1", "named in `ordinal`"),
        ("x1 =~ x1 + x7", "among its own indicators"),
        ('efa("e")*a + efa("e")*b =~ x7 + x8', "Use `efa`"),
    ],
)
def test_a_fault_in_the_text_is_given_with_its_line(line, message):
    with pytest.raises(ValueError, match=f"Line 4 of `pattern`: .*{message}"):
        mv.cfa(HS, f"{PLAIN}\n\n{line}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f =~ x1 + x2 + x3; f ~~ NA*f", 'parameters of factor "f"'),
        ("f =~ x1 + x2 + x3; f ~ 1", 'mean of factor "f"'),
        (PLAIN + "; g =~ visual + textual", 'factor "g"'),
        ("a =~ 1*x1 + 1*x2 + 1*x3; b =~ 2*x1 + 2*x2 + 2*x3; a ~~ NA*a; b ~~ NA*b", 'factor "a" and factor "b"'),
    ],
)
def test_constraints_that_leave_a_model_unidentified_are_explained(text, message):
    with pytest.raises(ValueError, match=f"not identified.*{message}"):
        mv.cfa(HS, text)


NAMES = st.sampled_from(["x1", "x2", "x3", "x4", "x5", "f", "g", "1"])
TERMS = st.tuples(st.sampled_from(["", "", "", "", "a*", "NA*", "0*", "1*", "-0.5*", "30*"]), NAMES).map("".join)
LINES = st.tuples(
    NAMES, st.sampled_from([" =~ ", " ~~ ", " ~ "]), st.lists(TERMS, min_size=1, max_size=3).map("+".join)
)
SCRAPS = st.sampled_from([*"+*(),~=|;\n#`\"' -.?:0", "c(", "x1", "f", "NA", "t1", "=~", "é", "\0"])


@settings(max_examples=300)
@given(st.lists(LINES.map("".join), max_size=3), st.lists(SCRAPS, max_size=6), st.booleans())
def test_random_text_gives_a_model_or_a_clear_error(lines, scraps, is_garbled):
    text = "\n".join(["f =~ x1 + x2 + x3", "g =~ x4 + x5 + x6", *lines]) + "".join(scraps) * is_garbled
    try:
        with quietly():
            fit = mv.cfa(HS, text, max_iter=30)
    except ValueError as error:
        assert re.search(r"`pattern`|not identified", str(error))
    else:
        assert repr(fit) and (not fit.converged or np.isfinite(fit.discrepancy))
