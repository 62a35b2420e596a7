"""What must hold of every analysis, whichever features are combined, with and without empty cells."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmv as mv
from tests.support import METHODS, assert_close, factor_models, quietly, seeds, simulate, with_holes

N = 150
PATTERN = {"even": [0, 2, 4, 6], "odd": [1, 3, 5, 7]}
NEW_ROWS = with_holes(3 + simulate(10, 8, 2) * np.arange(1, 9), 0.1)
SCORES = ["regression", "bartlett", "anderson_rubin", "ten_berge"]

with_and_without_holes = pytest.mark.parametrize("holes", [0, 0.06], ids=["complete", "incomplete"])
truths = factor_models(8, 2, powers=0)
treatments = st.sampled_from(["auto", "pairwise", "listwise"])


def examples(count):
    """Without shrinking, which would take hundreds of fits."""
    return settings(max_examples=count, phases=["generate"])


def draw(truth, seed, holes, n=N):
    return with_holes(3 + (truth.sample(n, seed=seed) - truth.mean) * np.arange(1, 9), holes, seed)


def coded(x):
    """Four categories in each column, by cuts that do not depend on the rows."""
    return np.clip(np.floor((x - 3) / np.arange(1, 9)), -2, 1)


def of_moments(moments):
    return moments.mean, moments.covariance, moments.n_obs, moments.n_missing


def of_factors(fit, correction="auto"):
    indices, reliability = fit.goodness_of_fit(correction=correction), mv.reliability(fit)
    estimates = fit.loadings, fit.uniquenesses, fit.factor_correlation, fit.n_obs, fit.residuals, fit.determinacy()
    return *estimates, indices.p_value, indices.bic, indices.srmr, reliability.alpha, reliability.omega


def of_tests(tests):
    return tests.p_value, tests.df, tests.chi_square_p_value, tests.pillai.p_value, tests.roy.p_value


def of_pairs(fit):
    return fit.correlations, fit.x_weights, fit.y_redundancy, *of_tests(fit.tests())


def blocks(x):
    return x[:, :3], x[:, 3:6]


def polychorics(x, missing, **how):
    moments = mv.polychoric(np.c_[coded(x)[:, :6], x[:, 6:]], range(6), **how)
    return *of_moments(moments), *of_factors(mv.efa(moments, 2))


def manova(x, **options):
    return of_tests(mv.manova(x[:, :3], np.digitize(np.nan_to_num(x[:, 4]), [0, 5]), **options))


def adequacy(x, **options):
    found = mv.adequacy(x, **options)
    return found.kmo_per_variable, found.chi_square


def parallel_analysis(x, **options):
    found = mv.parallel_analysis(x, n_resamples=5, **options)
    return found.eigenvalues, found.thresholds


def suggest_n_factors(x, **options):
    found = mv.suggest_n_factors(x[:, ::2], max_factors=1, **options)
    return found.eigenvalues, found.parallel_thresholds, found.map, found.p_value, found.bic, found.cross_validation


def likelihood_ratio_test(x, **options):
    test = mv.likelihood_ratio_test(mv.cfa(x, PATTERN, **options), mv.efa(x, 2, **options))
    return test.chi_square, test.p_value


def factor_errors(x, missing, **how):
    fit = mv.cfa(x, PATTERN, missing=missing, **how)
    return mv.standard_errors(fit).loadings, mv.standard_errors(fit, x, **how).loadings


def canonical_errors(x, missing, **how):
    fit = mv.cca(*blocks(x), missing=missing, **how)
    errors = mv.standard_errors(fit, *blocks(x), **how)
    return errors.x_loadings, errors.interval().correlations


def bootstrap(x, missing, **how):
    fit = mv.efa(x[:, ::2], 1, missing=missing, **how)
    return (mv.bootstrap(fit, x[:, ::2], n_resamples=3, **how).replicates.loadings,)


ANALYSES = {
    "moments": lambda x, **options: of_moments(mv.moments(x, **options)),
    "chunks": lambda x, missing, **how: of_moments(mv.moments(np.split(x, [40, 41]), missing="listwise", **how)),
    "polychoric": polychorics,
    "ml": lambda x, **options: of_factors(mv.efa(x, 2, rotation="oblimin", **options)),
    "minres": lambda x, **options: of_factors(mv.efa(x, 2, method="minres", standardize=False, **options)),
    "cfa": lambda x, **options: of_factors(mv.cfa(x, PATTERN, residual_covariances=[(0, 1)], **options)),
    "discrepancy": lambda x, **options: (mv.discrepancy(mv.efa(x, 2, **options), mv.moments(x, **options)),),
    "scores": lambda x, **options: tuple(
        mv.cfa(x, PATTERN, **options).scores(NEW_ROWS, method=method) for method in ("regression", "ten_berge")
    ),
    "cca": lambda x, **options: of_pairs(mv.cca(*blocks(x), confounds=x[:, 6:], **options)),
    "shrunken cca": lambda x, **options: of_pairs(mv.cca(*blocks(x), shrinkage=0.3, **options)),
    "cca_from_moments": lambda x, **options: of_pairs(mv.cca_from_moments(mv.moments(x, **options), 3)),
    "manova": manova,
    "adequacy": adequacy,
    "parallel_analysis": parallel_analysis,
    "parallel_analysis of codes": lambda x, **options: parallel_analysis(coded(x), **options),
    "suggest_n_factors": suggest_n_factors,
    "likelihood_ratio_test": likelihood_ratio_test,
    "errors of cfa": factor_errors,
    "errors of cca": canonical_errors,
}


def assert_same(found, expected, tolerance=1e-5):
    assert any(np.isfinite(a).any() for a in expected)
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, tolerance)


def likelihood_where_needed(name, missing):
    return "auto" if (name, missing) == ("likelihood_ratio_test", "pairwise") else missing


@with_and_without_holes
@pytest.mark.parametrize("name", ANALYSES)
@examples(12)
@given(truth=truths, seed=seeds, missing=treatments, weighted=st.booleans())
def test_counts_equal_repeated_rows(name, holes, truth, seed, missing, weighted):
    random, x, missing = np.random.default_rng(seed), draw(truth, seed, holes), likelihood_where_needed(name, missing)
    counts, weights = random.integers(0, 4, N), random.uniform(0.5, 2, N) if weighted else None
    with quietly():
        found = ANALYSES[name](x, missing=missing, counts=counts, weights=weights)
        weights = weights.repeat(counts) if weighted else None
        assert_same(found, ANALYSES[name](x.repeat(counts, axis=0), missing=missing, weights=weights))


@with_and_without_holes
@pytest.mark.parametrize("name", [*ANALYSES, "bootstrap"])
@examples(9)
@given(
    truth=truths,
    seed=seeds,
    missing=treatments,
    how=st.sampled_from([("weights", 1.0), ("weights", 0.3), ("counts", 1)]),
)
def test_equal_weights_equal_none(name, holes, truth, seed, missing, how):
    analysis, x, missing = (
        ANALYSES.get(name, bootstrap),
        draw(truth, seed, holes),
        likelihood_where_needed(name, missing),
    )
    argument, value = how
    with quietly():
        assert_same(analysis(x, missing=missing, **{argument: np.full(N, value)}), analysis(x, missing=missing))


def canonical_tests(x, y, confounds, **options):
    fit = mv.cca(x, y, confounds=confounds, **options)
    return fit.correlations, *of_tests(fit.tests())


def canonical_tests_of_moments(x, y, confounds, **options):
    fit = mv.cca_from_moments(mv.moments(np.c_[x, y], **options), x.shape[1])
    return fit.correlations, *of_tests(fit.tests())


def canonical_intervals(x, y, confounds, missing, **how):
    fit = mv.cca(x, y, confounds=confounds, missing=missing, **how)
    resampled = mv.bootstrap(fit, x, y, confounds=confounds, n_resamples=4, **how)
    errors = mv.standard_errors(fit, x, y, confounds=confounds, **how)
    return errors.correlations, errors.interval().correlations, resampled.replicates.correlations


def permutations(x, y, confounds, **options):
    """Of the complete rows, which it needs."""
    x, y, confounds = (a[np.isfinite(np.c_[x, y, confounds]).all(axis=1)] for a in (x, y, confounds))
    fit = mv.cca(x, y, confounds=confounds)
    return (mv.permutation_test(fit, x, y, confounds=confounds, n_resamples=19).p_value[0],)


TESTS = {
    "cca": canonical_tests,
    "cca_from_moments": canonical_tests_of_moments,
    "manova": lambda x, y, confounds, **options: of_tests(mv.manova(np.c_[x, y], np.arange(N) % 3, **options)),
    "intervals": canonical_intervals,
    "permutation_test": permutations,
}


@with_and_without_holes
@pytest.mark.parametrize("name", TESTS)
@examples(18)
@given(
    truth=truths,
    seed=seeds,
    missing=treatments,
    weighted=st.booleans(),
    block=st.integers(0, 2),
    terms=st.integers(1, 3),
)
def test_a_redundant_column_changes_no_test(name, holes, truth, seed, missing, weighted, block, terms):
    random, plain = np.random.default_rng(seed), np.hsplit(draw(truth, seed, holes), [3, 6])
    sources, padded = plain[block][:, :terms], list(plain)
    redundant = 7 + sources @ random.uniform(0.5, 2, sources.shape[1])
    padded[block] = np.insert(plain[block], random.integers(3), redundant, axis=1)
    options = {"missing": missing, "weights": random.uniform(0.5, 2, N) if weighted else None}
    assert_same(TESTS[name](*padded, **options), TESTS[name](*plain, **options))


SOURCES = {
    "rows": lambda x, missing, **how: (x, {"missing": missing, **how}),
    "moments": lambda x, missing, **how: (mv.moments(x, missing=missing, **how), {}),
    "polychoric": lambda x, missing, **how: (mv.polychoric(x, **how), {}),
}
MODELS = {
    **{method: lambda x, method=method, **options: mv.efa(x, 2, method=method, **options) for method in METHODS},
    "oblique": lambda x, **options: mv.efa(x, 2, rotation="geomin", standardize=False, **options),
    "cfa": lambda x, **options: mv.cfa(x, PATTERN, **options),
    "cfa of some columns": lambda x, **options: mv.cfa(x, {"even": [0, 2, 4], "odd": [1, 5, 7]}, **options),
    "wrong cfa": lambda x, **options: mv.cfa(x, {"all": range(8)}, residual_covariances=[(1, 3)], **options),
}
models = st.sampled_from(list(MODELS))


def fitted(source, model, x, missing, **how):
    data, options = SOURCES[source](x, missing, **how)
    return MODELS[model](data, **options)


@with_and_without_holes
@pytest.mark.parametrize("source", SOURCES)
@examples(36)
@given(
    truth=truths, seed=seeds, model=models, missing=treatments, argument=st.sampled_from([None, "weights", "counts"])
)
def test_a_refit_of_the_same_rows_is_the_same_fit(source, holes, truth, seed, model, missing, argument):
    x, sizes = coded(draw(truth, seed, holes)), np.random.default_rng(seed).integers(1, 4, N)
    how = {None: {}, "weights": {"weights": sizes / 2}, "counts": {"counts": sizes}}[argument]
    with quietly():
        fit = fitted(source, model, x, missing, **how)
        if "cfa" not in model and seed % 2:
            fit = fit.align(-fit.loadings[:, ::-1])
        correction = None if source == "moments" else "auto"  # A refit has rows to scale its test by.
        assert_same(of_factors(fit.refit(x, **how), correction), of_factors(fit, correction))


@with_and_without_holes
@pytest.mark.parametrize("source", SOURCES)
@examples(45)
@given(truth=truths, seed=seeds, model=models, missing=treatments, n=st.sampled_from([30, 60, N]))
def test_no_determinacy_exceeds_one(source, holes, truth, seed, model, missing, n):
    """A proper factor's determinacy of exactly one would be an excess that was cut off."""
    with quietly():
        fit = fitted(source, model, coded(draw(truth, seed, holes, n)), missing)
    residual = fit.covariance / np.outer(fit.scale, fit.scale) - fit.structure @ fit.loadings.T
    proper = all(np.linalg.eigvalsh(matrix)[0] > 0 for matrix in (residual, fit.factor_correlation))
    found = np.array([fit.determinacy(method) for method in SCORES[: None if proper else 1]])
    assert (found > 0).all() and (found <= 1).all()
    assert (found < 1).all() or model == "principal_component" or not proper
