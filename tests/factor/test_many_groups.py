"""Models of many groups, whose own parameters are eliminated group by group."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmv as mv
from benchmarks.data import cluster_pattern
from jaxmv._fits.patterns import read_model, with_groups
from jaxmv._structured.layout import layout_of
from jaxmv._structured.pooled import inverse_by_group, newton_step, partition_of
from jaxmv._structured.specification import table_of
from tests.support import peak_memory

N_GROUPS, NAMES = 18, tuple("abcdef")
TWO = "h =~ a + b + c; g =~ d + e + f"
IN_PAIRS = ", ".join(f"pair{group // 2}" for group in range(N_GROUPS))
MODELS = {
    "nothing equal": (TWO, []),
    "scalar": (TWO, ["loadings", "intercepts"]),
    "equal in pairs, within groups, or fixed in some": (
        f"{TWO}; h =~ c({IN_PAIRS})*b; a ~~ v*a; d ~~ v*d; c ~~ c(0, {', '.join(['NA'] * (N_GROUPS - 1))})*e",
        [],
    ),
}


def sample(n_groups, size, p=6, m=2):
    random, pattern = np.random.default_rng(0), cluster_pattern(p, m)
    groups = np.arange(n_groups * size) % n_groups
    factors = random.normal(size=(len(groups), m)) + 0.5 * random.normal(size=(len(groups), 1))
    factors += 0.2 * random.normal(size=(n_groups, m))[groups]
    return factors @ (0.8 * pattern.T) + 0.6 * random.normal(size=(len(groups), p)), pattern, groups


@pytest.mark.parametrize("name", MODELS)
def test_elimination_gives_the_step_and_the_inverse_of_the_whole_matrix(name, monkeypatch):
    monkeypatch.setattr("jaxmv._structured.pooled._WHOLE_UP_TO", 0)
    text, equal = MODELS[name]
    table = table_of(with_groups(read_model(text, (), NAMES, 6), N_GROUPS, equal, ()))
    layout, random = layout_of.__wrapped__(table), np.random.default_rng(0)
    assert partition_of(layout) is not None
    roots = random.normal(size=(*layout.moving_numbers.shape, 60))
    terms, is_of = roots @ roots.mT / 60, (layout.moving_numbers[..., None] == np.arange(table.n_free)) * 1.0
    whole = (is_of.mT @ terms @ is_of).sum(axis=0)
    assert_allclose(inverse_by_group(layout, terms, 1e-14), is_of @ np.linalg.inv(whole) @ is_of.mT, atol=1e-10)

    gradient, free = random.normal(size=table.n_free), random.random(table.n_free) < 0.8
    step = newton_step(layout, terms, gradient, free)
    assert_allclose(step[free], -np.linalg.solve(whole[np.ix_(free, free)], gradient[free]), atol=1e-10)
    assert not step[~free].any()
    assert newton_step(layout, terms - 0.5 * np.eye(terms.shape[-1]), gradient, free) @ gradient < 0


@pytest.mark.parametrize("ordinal", [False, True])
def test_many_groups_with_nothing_equal_are_separate_fits(ordinal):
    x, pattern, groups = sample(N_GROUPS, 400)
    x = np.digitize(x, [-0.5, 0.5]) if ordinal else x
    fit = mv.cfa(x, pattern, groups=groups, ordinal=ordinal)
    indices = fit.modification_indices()
    for group in (0, N_GROUPS - 1):
        alone = mv.cfa(x[groups == group], pattern, ordinal=ordinal)
        assert_allclose(fit.loadings[group], alone.loadings, atol=1e-7)
        own = indices.index[np.equal(indices.groups, group)]
        assert_allclose(np.nanmax(own), np.nanmax(alone.modification_indices().index), rtol=1e-5)


def test_a_batch_of_many_groups_is_fitted_member_by_member():
    x, pattern, groups = sample(30, 60)
    both = mv.cfa(np.stack([x[::-1] ** 3, x]), pattern, groups=groups, equal=["loadings"], max_iter=50)
    assert_allclose(both.loadings[1], mv.cfa(x, pattern, groups=groups, equal=["loadings"]).loadings, atol=1e-7)


@pytest.mark.exhaustive
def test_many_groups_give_the_same_fit_under_jit():
    x, pattern, groups = sample(40, 200)
    options = {"groups": groups, "equal": ["loadings", "intercepts"]}
    traced = jax.jit(lambda x: mv.cfa(x, pattern, **options).loadings)(x.astype(np.float32))
    assert_allclose(traced, mv.cfa(x, pattern, **options).loadings, atol=1e-3)


@pytest.mark.parametrize(
    ("more", "equal", "message"),
    [
        ("g ~~ NA*g", [], 'the parameters of .*factor "g"'),
        ("g ~ NA*1", ["loadings", "intercepts"], 'the mean of factor "g"'),
    ],
)
def test_what_many_groups_do_not_identify_is_named(more, equal, message):
    x, _, groups = sample(40, 20)
    with pytest.raises(ValueError, match=message):
        mv.cfa(mv.Table(x, NAMES), f"{TWO}; {more}", groups=groups, equal=equal)


@pytest.mark.parametrize(
    ("p", "m", "n_groups", "message"),
    [
        (5001, 3, 1, "5,001 variables, and the limit is 5,000"),
        (450, 150, 1, "12,075 free parameters, and the limit is 10,000"),
        (1200, 3, 40, "1,200 variables, and the limit with 40 groups is 1,106"),
        (400, 1, 40, "1,202 parameters in each group, and the limit with 40 groups is 1,106"),
    ],
)
def test_a_model_past_the_limits_is_refused_before_its_matrices_are_made(p, m, n_groups, message):
    x, pattern, groups = sample(n_groups, 2, p, m)
    options = {"groups": groups, "equal": ["loadings", "intercepts", "residuals"]} if n_groups > 1 else {}

    def refused():
        with pytest.raises(ValueError, match=message):
            mv.cfa(x, pattern, **options)

    assert peak_memory(refused) < 50e6


@pytest.mark.parametrize("options", [{"method": "dwls"}, {"clusters": [0, 0, 1, 1]}])
def test_clusters_and_weighted_least_squares_are_refused_over_2000_variables(options):
    x, pattern, _ = sample(1, 4, 2001, 3)
    with pytest.raises(
        ValueError, match="2,001 variables, and the limit with clusters or weighted least squares is 2,000"
    ):
        mv.cfa(x, pattern, **options)


@pytest.fixture(scope="module")
def survey():
    """80 groups of 148 parameters."""
    x, pattern, groups = sample(80, 150, 40, 8)
    return x, pattern, groups, mv.cfa(x, pattern, groups=groups)


def test_groups_may_have_more_parameters_than_one_matrix_could_hold(survey):
    x, pattern, groups, fit = survey
    test, alone = fit.goodness_of_fit(), mv.cfa(x[groups == 79], pattern)
    assert (test.n_parameters, test.df) == (80 * 148, 80 * (860 - 148))
    assert abs(test.scaled_chi_square - test.df) < 4 * np.sqrt(2 * test.df)
    assert_allclose(fit.loadings[79], alone.loadings, atol=1e-7)
    indices = fit.modification_indices()
    last = indices.index[np.equal(indices.groups, 79)]
    assert_allclose(np.nanmax(last), np.nanmax(alone.modification_indices().index), rtol=1e-5)
    assert peak_memory(lambda: repr(fit)) < 50e6


def test_the_bootstrap_serves_where_the_delta_method_is_refused(survey):
    x, _, groups, fit = survey
    assert (mv.bootstrap(fit, x, groups=groups, n_resamples=2).standard_errors.uniquenesses > 0).all()


@pytest.mark.parametrize("job", ["clusters", "dwls", "errors", "corrections", "ties in pairs"])
def test_what_needs_one_matrix_of_that_many_parameters_is_refused(survey, job):
    x, pattern, groups, fit = survey

    def tied_in_pairs():
        each = [f"f{j // 5} =~ c(a{j}, a{j}{', NA' * 78})*x{j}" for j in range(40)]
        each += [f"x{j} ~~ c(b{j}, b{j}{', NA' * 78})*x{j}; x{j} ~ c(c{j}, c{j}{', NA' * 78})*1" for j in range(40)]
        each += [f"x{j} ~~ c(d{j}, d{j}{', NA' * 78})*x{j + 5}" for j in range(10)]
        return mv.cfa(mv.Table(x, [f"x{j}" for j in range(40)]), "; ".join(each), groups=groups, scaling="variance")

    jobs = {
        "clusters": lambda: mv.cfa(x, pattern, groups=groups, clusters=np.arange(len(x)) // 7),
        "dwls": lambda: mv.cfa(x, pattern, groups=groups, method="dwls"),
        "errors": lambda: mv.standard_errors(fit, x, groups=groups),
        "corrections": lambda: fit.goodness_of_fit(x, groups=groups),
        "ties in pairs": tied_in_pairs,
    }

    def refused():
        with pytest.raises(ValueError, match="10,000"):
            jobs[job]()

    assert peak_memory(refused) < 200e6


def test_modification_indices_that_would_take_hours_are_refused(survey, monkeypatch):
    monkeypatch.setattr("jaxmv._structured.modification._MOST_WORK", 10**9)
    with pytest.raises(ValueError, match=r"2.0e\+09 multiplications"):
        survey[-1].modification_indices()


def test_the_memory_for_modification_indices_grows_as_the_groups_do():
    fits = [mv.cfa(x, pattern, groups=groups) for x, pattern, groups in (sample(count, 200) for count in (20, 80))]
    few, many = (peak_memory(fit.modification_indices) for fit in fits)
    assert many < 6 * few


def test_tied_parameters_of_pairwise_moments_get_the_errors_of_the_likelihood_if_one_cell_is_empty():
    x = sample(1, 2000)[0]
    x[0, 0] = np.nan
    table, text = mv.Table(x, NAMES), "h =~ a + k*b + k*c; g =~ d + e + f"
    pairwise, fiml = (mv.standard_errors(mv.cfa(table, text, missing=how), table) for how in ("pairwise", "fiml"))
    assert_allclose(pairwise.uniquenesses, fiml.uniquenesses, rtol=0.05)
