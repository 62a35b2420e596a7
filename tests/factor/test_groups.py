"""Constraints and groups: what must hold of them whatever the data."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.structures import fitted
from tests.support import THREE, finite_differences, float32, load_cases, quietly, rows, table, units, with_holes

HS, WHOLE = table("holzinger"), table("holzinger_groups")
SCHOOL = WHOLE["school"].values[:, 0]
TEXT = load_cases("groups")[0]["model"]
FRAME = HS.to_frame("pandas").assign(school=np.where(SCHOOL == 1, "Pasteur", "Grant"))


@settings(max_examples=8)
@given(units(9, 4), st.lists(st.sampled_from([1, -1]), min_size=9, max_size=9))
def test_both_scalings_give_one_covariance_in_any_units(scale, signs):
    x = mv.Table(HS.values * scale * signs, HS.names)
    for text in (TEXT, TEXT + "\ng =~ visual + textual + speed"):
        variance, marker = (mv.cfa(x, text, scaling=scaling) for scaling in ("variance", "marker"))
        assert_allclose(marker.covariance, variance.covariance, rtol=1e-6)
        assert_allclose(marker.parameters()["standardized"], variance.parameters()["standardized"], atol=1e-6)


@pytest.mark.parametrize("ordinal", [False, True])
def test_groups_with_nothing_equal_each_reach_their_own_least_minimum(ordinal):
    """One factor for unrelated clusters has a minimum at each, or at each choice of their signs."""
    random, groups, one = np.random.default_rng(1), np.arange(1200) % 4, np.ones((9, 1), bool)
    x = random.normal(size=(1200, 3)).repeat(3, axis=1) + 0.7 * random.normal(size=(1200, 9))
    x = np.digitize(x, [-1, 0, 1]) if ordinal else x
    together = mv.cfa(x, one, groups=groups, ordinal=ordinal)
    for g in range(4):
        assert_allclose(together.group(g).loadings, mv.cfa(x[groups == g], one, ordinal=ordinal).loadings, atol=1e-6)


@pytest.mark.parametrize("method", ["ml", "dwls"])
def test_so_do_groups_whose_models_differ(method):
    random, groups = np.random.default_rng(1), np.arange(1200) % 4
    x = random.normal(size=(1200, 3)).repeat(3, axis=1) + 0.7 * random.normal(size=(1200, 9))
    text = "f =~ " + " + ".join(HS.names) + "; x1 ~~ {}*x4"
    together = mv.cfa(mv.Table(x, HS.names), text.format("c(0, 0, NA, 0)"), groups=groups, method=method)
    for g, value in enumerate(["0", "0", "NA", "0"]):
        alone = mv.cfa(mv.Table(x[groups == g], HS.names), text.format(value), method=method)
        assert_allclose(together.group(g).covariance, alone.covariance, atol=1e-6)


@pytest.mark.parametrize("method", ["ml", "dwls"])
def test_the_units_of_one_group_do_not_matter_if_nothing_is_equal(method):
    fits = (
        mv.cfa(
            HS.values * np.where(SCHOOL == 1, unit, 1)[:, None], THREE, groups=SCHOOL, scaling="marker", method=method
        )
        for unit in (1, 1000)
    )
    assert_allclose(*(fit.goodness_of_fit().chi_square for fit in fits), rtol=1e-8)


@pytest.mark.parametrize("method", ["ml", "dwls"])
def test_one_group_may_have_no_free_parameter(method):
    text = "f =~ 1*x1 + c(.5, NA)*x2 + c(.5, NA)*x3; f ~~ c(1, NA)*f"
    text += "".join(f"; {name} ~~ c(1, NA)*{name}; {name} ~ c(4, NA)*1" for name in HS.names[:3])
    fit = mv.cfa(HS, text, groups=SCHOOL, method=method)
    assert fit.converged
    assert_allclose(fit.group(fit.groups[0]).mean, 4)


def test_a_member_whose_group_has_no_weight_leaves_the_others_their_errors():
    weights = np.stack([np.ones(301), 1.0 * (SCHOOL == 1)])
    fits = mv.cfa(HS, THREE, groups=SCHOOL, weights=weights)
    errors = mv.standard_errors(fits, HS, groups=SCHOOL, weights=weights).loadings
    assert_allclose(errors[0], mv.standard_errors(mv.cfa(HS, THREE, groups=SCHOOL), HS, groups=SCHOOL).loadings)
    assert np.isnan(errors[1]).all()


def test_a_step_that_fits_better_than_the_one_before_has_no_test():
    """No fit can be relied on to end at a local minimum, so one of other rows stands for it."""
    steps = mv.invariance(HS, THREE, SCHOOL)
    configural, _, scalar, strict = steps.fits.values()
    with quietly():
        astray = mv.cfa(HS.values[:, np.roll(range(9), 1)], THREE, groups=SCHOOL, equal=["loadings"])
    steps = dataclasses.replace(steps, _fits=(configural, astray, scalar, strict))
    assert np.isnan(np.asarray(steps.table()["delta_p_value"])).tolist() == [True, False, True, False]
    assert "The metric fit is at a local minimum" in str(steps)


def test_both_scalings_give_the_same_errors_by_the_delta_method():
    x = with_holes(HS.values, 0.05)
    fits = (mv.cfa(x, THREE, scaling=scaling, missing="pairwise") for scaling in ("variance", "marker"))
    assert_allclose(*(mv.standard_errors(fit, x).loadings for fit in fits), rtol=1e-6, equal_nan=False)


def test_a_batch_may_have_empty_cells_in_only_one_group():
    batch = np.stack([HS.values, HS.values])
    batch[1, 2, 0] = np.nan
    each = [mv.cfa(x, THREE, groups=SCHOOL).discrepancy for x in batch]
    assert_allclose(mv.cfa(batch, THREE, groups=SCHOOL).discrepancy, each, rtol=1e-6)


@pytest.mark.parametrize("holes", [0, 0.1])
@pytest.mark.parametrize("weights", [None, WHOLE["weight"].values[:, 0]])
def test_groups_with_nothing_equal_are_separate_fits(holes, weights):
    x = np.where(SCHOOL[:, None] == 1, with_holes(HS.values, holes), HS.values)
    both = mv.cfa(x, THREE, groups=SCHOOL, weights=weights)
    errors, ratios = mv.standard_errors(both, x, groups=SCHOOL, weights=weights), []
    for number, label in enumerate(both.groups):
        own, told = x[label == SCHOOL], {"weights": None if weights is None else weights[label == SCHOOL]}
        alone = mv.cfa(own, THREE, **told)
        assert_allclose(both.group(label).covariance, alone.covariance, atol=1e-6)
        assert_allclose(both.group(label).mean, alone.mean, atol=1e-6)
        assert_allclose(errors.loadings[number], mv.standard_errors(alone, own, **told).loadings, atol=1e-6)
        ratios.append(alone.goodness_of_fit().chi_square)
    assert_allclose(both.goodness_of_fit().chi_square, sum(ratios), rtol=1e-6)


def test_invariance_is_lavaans_sequence_of_fits():
    steps = mv.invariance(HS, TEXT, SCHOOL)
    found, expected = steps.table(), [case["expected"] for case in load_cases("groups")[:4]]
    assert list(found["step"]) == list(steps.fits) == ["configural", "metric", "scalar", "strict"]
    for field in ("chi_square", "df", "cfi", "rmsea"):
        assert_allclose(found[field], [step[field] for step in expected], atol=1e-4)
        assert_allclose(found[f"delta_{field}"][1:], np.diff([step[field] for step in expected]), atol=1e-4)
    assert "strict" in repr(steps)
    partial = mv.invariance(HS, TEXT, SCHOOL, free=["x3 ~ 1", "x7 ~ 1"]).fits["scalar"]
    assert_allclose(partial.discrepancy, fitted("holzinger_groups_school_partial").discrepancy)


def test_groups_named_by_a_column_are_found_again():
    fit = mv.cfa(FRAME, TEXT, groups="school", equal=["loadings"])
    assert fit.groups == ("Grant", "Pasteur") and set(fit.parameters()["group"]) == set(fit.groups)
    assert_allclose(fit.refit(FRAME[::-1]).discrepancy, fitted("holzinger_groups_school_metric").discrepancy)
    robust, resampled = mv.standard_errors(fit, FRAME), mv.bootstrap(fit, FRAME, n_resamples=150)
    assert_allclose(np.median(resampled.standard_errors.parameters[:9] / robust.parameters[:9]), 1, atol=0.15)
    assert (fit.parameters(resampled)["lower"] <= fit.parameters()["estimate"]).all()
    assert "Pasteur" in repr(fit) and "Pasteur" in repr(robust)
    with pytest.raises(ValueError, match="not the rows"):
        mv.standard_errors(fit, FRAME, groups=FRAME["school"].to_numpy()[::-1])


DAYS = pd.to_datetime(["2020-01-01", "2021-01-01"]).as_unit("ns")


@pytest.mark.parametrize("kind", [pd.Series, np.asarray])
@pytest.mark.parametrize(
    "labels",
    [DAYS, DAYS.tz_localize("Europe/Paris"), DAYS[0] + pd.to_timedelta([1, 2], "ns"), pd.to_timedelta([1, 2], "ns")],
    ids=["nanoseconds", "with a zone", "a nanosecond apart", "durations"],
)
def test_a_group_is_found_by_the_time_that_labels_it(labels, kind):
    groups = kind(labels[(SCHOOL == 2) * 1])
    fit = mv.cfa(HS, TEXT, groups=groups)
    assert_allclose(fit.group(groups[0]).mean, HS.values[SCHOOL == 2].mean(axis=0))
    assert_allclose(mv.reliability(fit).group(groups[0]).alpha, mv.reliability(fit).alpha[1])


def test_a_higher_order_model_and_its_true_group_differences_are_recovered():
    loadings, above = np.kron(np.eye(3), [[0.8], [0.7], [0.6]]), np.array([0.9, 0.7, 0.5])
    z = np.random.default_rng(0).normal(size=(50, 9))
    z = (z - z.mean(axis=0)) @ np.linalg.inv(np.linalg.cholesky(np.cov(z.T, ddof=0))).T

    def exactly(variance, means):
        factors = variance * np.outer(above, above) + np.eye(3)
        return z @ np.linalg.cholesky(loadings @ factors @ loadings.T + 0.5 * np.eye(9)).T + 100 + loadings @ means

    x, pattern = np.vstack([exactly(1, np.zeros(3)), exactly(2, [0.5, -1, 0])]), THREE | {"g": list(THREE)}
    found = mv.cfa(x, pattern, groups=np.arange(100) // 50, equal=["loadings", "intercepts"]).parameters()
    later = found[(found["group"] == 1) & found["lhs"].isin(pattern)].groupby("op")["estimate"]
    assert_allclose(later.get_group("=~"), [*[0.8, 0.7, 0.6] * 3, *above], atol=1e-6)
    assert_allclose(later.get_group("~~"), [1, 1, 1, 2], atol=1e-6)
    assert_allclose(later.get_group("~1"), [0.5, -1, 0, 0], atol=1e-6)


@pytest.mark.parametrize("holes", [0, 0.15])
def test_a_modification_index_is_the_fall_in_chi_square_when_the_misfit_is_small(holes):
    """In a large sample of a model that is nearly true, the score test and the likelihood ratio are alike."""
    model, groups = mv.FactorModel(np.full((5, 1), 0.7), np.full(5, 0.5)), np.arange(6000) % 2
    x = with_holes(model.sample(6000) + np.outer(groups, [0, 0, 0.08, 0, 0]), holes)
    x, text, options = (
        mv.Table(x, tuple("abcde")),
        "f =~ a + b + c + d + e",
        {"groups": groups, "equal": ["loadings", "intercepts"]},
    )
    fit = mv.cfa(x, text, **options)
    found = fit.modification_indices()
    index = dict(zip(zip(found.parameters, found.groups, strict=True), found.index, strict=True))
    freed = {
        (("c", "~1", ""), 1): mv.cfa(x, text, free=["c ~ 1"], **options),
        (("f", "=~", "b"), 1): mv.cfa(x, text, free=["f =~ b"], **options),
        (("a", "~~", "e"), 0): mv.cfa(x, text + "; a ~~ c(NA, 0)*e", **options),
    }
    for key, wider in freed.items():
        assert_allclose(index[key], mv.likelihood_ratio_test(fit, wider).chi_square, rtol=0.05, atol=0.01)
    assert_allclose(fit.modification_indices(x, groups=groups).index, found.index, atol=1e-6)


def changed(column, rows, value):
    frame = FRAME.copy()
    frame.loc[rows, column] = value
    return frame


GRANT = FRAME["school"] == "Grant"


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (changed("school", FRAME.index < 5, "New"), {}, 'group "New": there are only 5 rows'),
        (changed("x2", GRANT, 3.0), {}, 'group "Grant".*constant in column "x2"'),
        (changed("x2", GRANT, np.nan), {}, 'group "Grant".*no values at all in column "x2"'),
        (changed("school", FRAME.index < 3, None), {}, "no label for 3 rows"),
        (changed("school", FRAME.index < 3, " "), {}, "no label for 3 rows"),
        (changed("school", FRAME.index < 30, "grant "), {}, 'both "grant " and "Grant"|both "Grant" and "grant "'),
        (changed("school", GRANT, "Pasteur"), {}, "from 2 to"),
        (FRAME, {"equal": ["loading"]}, "`equal` must be one of"),
        (FRAME, {"equal": ["thresholds"]}, "`ordinal`"),
        (FRAME, {"equal": ["loadings"], "free": ["visual =~ x9"]}, '`free` has "visual =~ x9"'),
        (FRAME, {"groups": None, "equal": ["loadings"]}, "need `groups`"),
        (FRAME, {"groups": pd.Series(SCHOOL[1:])}, "300"),
    ],
)
def test_groups_that_cannot_be_fitted_are_named(frame, options, message):
    with pytest.raises(ValueError, match=message):
        mv.cfa(frame, TEXT, **{"groups": "school"} | options)


def test_a_second_order_loading_of_one_is_a_heywood_case():
    correlation = np.array([[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]])
    moments = mv.Moments.from_covariance(
        mv.FactorModel(np.kron(np.eye(3), np.full((3, 1), 0.7)), np.full(9, 0.5), correlation).covariance, 500
    )
    for scaling in ("variance", "marker"):
        with pytest.warns(mv.FitWarning, match='"visual" would have no variance of its own'):
            mv.cfa(moments, THREE | {"g": list(THREE)}, scaling=scaling)


def test_a_higher_order_factor_has_regression_scores_only():
    fit = mv.cfa(HS, THREE | {"g": list(THREE)})
    assert_allclose(fit.scores(HS)[:, :3], mv.cfa(HS, THREE).scores(HS), atol=1e-6)  # Three factors fit exactly.
    with pytest.raises(ValueError, match="higher-order"):
        fit.scores(HS, method="bartlett")


def test_a_batch_of_grouped_fits_is_each_of_them():
    x = np.stack([HS.values, HS.values**2])
    both = mv.cfa(x, THREE, groups=SCHOOL, equal=["loadings", "intercepts"])
    alone = mv.cfa(x[1], THREE, groups=SCHOOL, equal=["loadings", "intercepts"])
    assert_allclose(both.goodness_of_fit().chi_square[1], alone.goodness_of_fit().chi_square)
    assert_allclose(both.group(2).loadings[1], alone.group(2).loadings, atol=1e-8)
    assert_allclose(mv.standard_errors(both).parameters[1], mv.standard_errors(alone).parameters, atol=1e-8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"scaling": "marker"}, {"groups": SCHOOL}], ids=["marker", "groups"])
def test_the_gradient_follows_a_floor_as_its_variance_changes(x64, options):
    random, x = np.random.default_rng(0), rows("holzinger")[:, :4].copy()
    x[:, 0] = x[:, 1] + x[:, 2] + 0.3 * random.normal(size=301)
    change = x + random.normal(size=x.shape)

    def loss(step):
        return mv.cfa(x + step * change, np.ones((4, 1), bool), **options).discrepancy

    with pytest.warns(mv.FitWarning, match="Heywood"):
        expected = finite_differences(loss)[0]
    assert_allclose(jax.jit(jax.grad(loss))(0.0), expected, rtol=1e-5)


@pytest.mark.torch
def test_a_factors_variance_on_its_floor_follows_the_units():
    torch, random, x = pytest.importorskip("torch"), np.random.default_rng(0), rows("holzinger")[:, :6].copy()
    noise = random.normal(size=(301, 3))
    x[:, 3:] = noise - noise.mean(axis=1, keepdims=True) / 2  # They correlate negatively.
    unit = torch.ones((), dtype=torch.float64, requires_grad=True)
    with pytest.warns(mv.FitWarning, match="Heywood"):
        fit = mv.cfa(unit * torch.tensor(x), "f =~ `0` + `1` + `2`; g =~ 1*`3` + 1*`4` + 1*`5`")
    fit.factor_correlation[0, 1].abs().log().backward()
    assert abs(unit.grad) < 1e-6


@pytest.mark.torch
def test_a_floor_that_has_dropped_during_em_does_not_move_with_the_data():
    torch, random, x = pytest.importorskip("torch"), np.random.default_rng(0), rows("holzinger")[:40].copy()
    x[:, 1] = x[:, 0] + 0.03 * random.normal(size=40)
    x[random.random(x.shape) < 0.1] = np.nan
    change, step = random.normal(size=x.shape), torch.zeros((), dtype=torch.float64, requires_grad=True)
    with pytest.warns(mv.FitWarning, match="Heywood"):
        expected = finite_differences(lambda t: mv.cfa(x + t * change, THREE).uniquenesses[2], 1e-4)[0]
        mv.cfa(torch.tensor(x) + step * torch.tensor(change), THREE).uniquenesses[2].backward()
    assert_allclose(step.grad, expected, rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("holes", [0, 0.1])
def test_a_fit_of_groups_with_constraints_has_the_right_gradient(x64, holes):
    x, change = with_holes(rows("holzinger")[:, :4], holes), np.random.default_rng(0).normal(size=(301, 4))

    def loss(step):
        options = {"groups": SCHOOL, "equal": ["loadings", "intercepts"], "missing": "fiml" if holes else "auto"}
        fit = mv.cfa(x + step * change, "f =~ a*`0` + a*`1` + `2` + `3`; `3` ~~ 1.1*`3`", **options)
        return (fit.loadings**3).sum() + fit.group(2).mean.sum() + fit.discrepancy

    assert_allclose(jax.jit(jax.grad(loss))(0.0), finite_differences(loss)[0], rtol=1e-5)


@pytest.mark.exhaustive
def test_invariance_runs_under_jit_in_float32():
    def ratio(x):
        return mv.cfa(x, THREE, groups=SCHOOL, equal=["loadings", "intercepts"], scaling="marker").goodness_of_fit()

    expected = load_cases("groups")[2]["expected"]
    assert_allclose(jax.jit(ratio)(float32(HS.values)).chi_square, expected["chi_square"], rtol=1e-3)


def test_a_marker_that_is_freed_gives_the_model_of_unit_variances():
    options = {"groups": SCHOOL, "equal": ["loadings", "intercepts"], "free": ["visual =~ x1"]}
    variance, marker = (mv.cfa(HS, TEXT, scaling=scaling, **options) for scaling in ("variance", "marker"))
    assert marker.goodness_of_fit().df == 60 - 1  # The scalar model's, less the one loading.
    assert_allclose(marker.discrepancy, variance.discrepancy, atol=1e-9)


@pytest.mark.parametrize(
    ("term", "free", "message"),
    [
        ("a*x2", ["f =~ x2"], "holds it in every group. Line 1"),
        ("0.5*x2", ["f =~ x2"], "holds it in every group. Line 1"),
        ("x2", ["x3 ~ 0*1"], "with a value or a label"),
        ("x2", ["x3 ~ 1", "x2"], '"x2" has no operator'),
    ],
)
def test_an_entry_of_free_that_would_not_be_honoured_is_refused(term, free, message):
    with pytest.raises(ValueError, match=message):
        mv.cfa(HS, f"f =~ x1 + {term} + x3", groups=SCHOOL, equal=["loadings"], free=free)


def test_a_covariance_that_is_fixed_is_not_blamed():
    with pytest.raises(ValueError, match='parameters of factor "own"'):
        mv.cfa(HS, "f =~ x1 + x2 + x3; own =~ x1; g =~ x4 + x5 + x6; own ~~ 0*f + 0*g")
