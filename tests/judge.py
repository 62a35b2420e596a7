"""Whether a generated problem got a right answer, a true flag or a clear error. Anything else fails an assertion."""

import re
import warnings
from dataclasses import replace
from itertools import combinations

import numpy as np
from numpy.testing import assert_allclose

import jaxmv as mv
from tests import oracles
from tests.oracles import Model, Rows

STATIONARY = 1e-5  # A slope in units of its curvature's root. Sampling error is about 0.1.
FLOOR = 0.005


def all_columns(problem):
    return np.c_[problem.x, problem.options["confounds"]] if "confounds" in problem.options else problem.x


def weighted_rows(problem):
    ones = np.ones(len(problem.x))
    rows = Rows(all_columns(problem), problem.options.get("weights", ones), problem.options.get("counts", ones))
    return rows, rows.weights * rows.counts > 0


def kept_columns(problem):
    """A mask of those that `constant="ignore"` leaves."""
    rows, used = weighted_rows(problem)
    if "constant" not in problem.options:
        return np.ones(rows.x.shape[1], bool)
    kept = rows.where(used).n_values() > 1
    if problem.analysis == "efa":
        kept &= rows.counts[used] @ rows.seen[used] >= problem.size + 2
    if problem.options.get("missing") == "listwise":
        kept &= rows.where(used & rows.seen[:, kept].all(axis=1)).n_values() > 1
    return kept


def rows_of_each_group(problem):
    """As a fit uses them, without the ignored columns."""
    rows, used = weighted_rows(problem)
    rows = rows._replace(x=rows.x[:, kept_columns(problem)])
    used &= rows.seen.all(axis=1) if problem.options.get("missing") == "listwise" else rows.seen.any(axis=1)
    groups = problem.options.get("groups", np.zeros(len(used)))
    return [rows.where(used & (groups == group)) for group in np.unique(groups)]


def without_ignored_columns(problem):
    kept = kept_columns(problem)[: problem.x.shape[1]]
    size = int(kept[: problem.size].sum()) if problem.analysis == "cca" else problem.size
    return replace(problem.without("constant"), x=problem.x[:, kept], size=size)


# Refusals


def in_some_group(condition):
    return lambda problem: any(map(condition, rows_of_each_group(problem)))


def in_some_pair(condition):
    def holds(rows):
        pairs = (rows._replace(x=rows.x[:, pair]) for pair in combinations(range(rows.x.shape[1]), 2))
        return any(condition(pair.where(pair.seen.all(axis=1)), rows.size) for pair in pairs)

    return in_some_group(holds)


def lacks_a_category(problem):
    counts = np.array([rows.n_values() for rows in rows_of_each_group(problem)])
    pooled = Rows(*map(np.concatenate, zip(*rows_of_each_group(problem), strict=True)))
    return (counts < pooled.n_values())[:, problem.options["ordinal"]].any()


def has_too_many_factors(problem):
    p, m = kept_columns(problem).sum(), problem.size
    return (p - m) ** 2 < p + m or p <= m


def has_no_spare_rows(problem):
    (rows,) = rows_of_each_group(problem)
    return min(rows.size, len(rows.x)) <= rows.x.shape[1] + 1


def has_a_constant_block(problem):
    return not all(block.any() for block in np.split(kept_columns(problem)[: problem.x.shape[1]], [problem.size]))


def has_unlike_units(problem):
    variances = np.mean([rows.variances() for rows in rows_of_each_group(problem)], axis=0)
    variances[problem.options["ordinal"]] = 1
    return variances.max() > 150**2 * variances.min()


def has_an_unknown_correlation(problem):
    """Full information needs no single pair, if the factors are strong and every column is seen often enough."""
    is_ample = all((rows.shares @ rows.seen).min() * rows.size > 30 for rows in rows_of_each_group(problem))
    needs_no_pair = (
        problem.analysis != "cca" and "method" not in problem.options and problem.options["missing"] == "auto"
    )
    p, m = problem.truth.loadings.shape
    are_distinct = np.triu(problem.truth.factor_covariances[0], 1).max() < 0.5
    has_links = problem.analysis == "cfa" or (are_distinct and p - 2 >= 3 * m)  # Three other columns to a factor.
    is_identified = is_ample and has_links and not problem.awkward and problem.size == m
    return in_some_pair(lambda pair, n: not len(pair.x))(problem) and not (needs_no_pair and is_identified)


has_a_constant_pair = in_some_pair(lambda pair, n: (pair.n_values() == 1).any())
has_a_constant = in_some_group(lambda rows: (rows.n_values() < 2).any())

REFUSALS = {
    r"has no complete rows|Every column of `data`": in_some_group(lambda rows: rows.size < 2 or not rows.x.size),
    r"once the confounders are removed": lambda problem: has_no_spare_rows(problem) or has_a_constant(problem),
    r"adds up squares in the data's units": has_unlike_units,
    r"is constant in columns? .?\d+": lambda problem: has_a_constant(problem) or has_a_constant_block(problem),
    r"has no values at all in columns? \d+|is never observed, so": in_some_group(
        lambda rows: (rows.n_values() == 0).any()
    ),
    r"Column \d+ is constant, so": has_a_constant,
    r"are never observed together": has_an_unknown_correlation,
    r"are observed together in only": in_some_pair(lambda pair, n: pair.size < np.clip(n / 10, 3, 20)),
    r"is constant in the rows that show column": has_a_constant_pair,
    r"has fewer than 2 complete rows": in_some_group(lambda rows: min(rows.size, len(rows.x)) < 2),
    r"there are only [\d.]+ rows to use": in_some_group(lambda rows: rows.size <= rows.x.shape[1] + 1e-9),
    r"column \d+ has no row in category": lacks_a_category,
    r"`n_factors` is \d": has_too_many_factors,
    r"would correlate perfectly whatever the data": has_no_spare_rows,
    r"`clusters` has \d different labels": lambda problem: len(set(problem.options["clusters"])) < 4,
    r'method="ml" fits pairwise polychoric': lambda problem: {"ordinal", "l1"} <= problem.features,
    r'`constant="ignore"` does not go with `ordinal`': lambda problem: {"constant", "ordinal"} <= problem.features,
}


def check_refusal(problem, error):
    causes = [cause for cause in REFUSALS if re.search(cause, str(error))]
    assert causes, f"An unknown refusal: {error}"
    assert REFUSALS[causes[0]](problem), f"A refusal that the input does not justify: {error}"
    return f"refused: {causes[0]}"


# Estimates


def model_of_table(fit, p, m):
    """A confirmatory fit's estimates, and a direction for each free parameter."""
    table = fit.parameters()
    n_groups, names = len(getattr(fit, "groups", [0])), [*map(str, range(p)), *dict.fromkeys(table["lhs"][:p])]
    both = Model.zeros(1 + max(table["free"]), n_groups, p=p, m=m)
    for lhs, op, rhs, group, number, estimate in zip(*(table[c].tolist() for c in table.columns[:6]), strict=True):
        j, k = names.index(lhs), names.index(rhs) if rhs in names else None
        if op == "=~":
            cells = [both.loadings[:, :, k, j - p]]
        elif op == "~~" and j >= p:
            cells = [both.factor_covariance[:, :, j - p, k - p], both.factor_covariance[:, :, k - p, j - p]]
        elif op == "~1":
            cells = [both.intercepts[:, :, j] if j < p else both.factor_means[:, :, j - p]]
        elif op == "|":
            cells = [both.thresholds[:, :, j, int(rhs[1:]) - 1]]
        else:
            cells = [(both.residuals if op == "~~" else both.scales)[:, :, j]]
        for cell in cells:
            cell[number, group or 0] = 1
            cell[0, group or 0] = estimate
    return Model(*(a[0] for a in both)), Model(*(a[1:] for a in both))


def model_of_factors(fit, kept, n):
    """An exploratory fit's estimates with divisor n, and a direction for each loading, uniqueness and mean."""
    loadings, (p, m) = fit.loadings[kept] @ np.linalg.cholesky(fit.factor_correlation), fit.loadings[kept].shape
    units, directions = fit.scale[kept] * np.sqrt(1 - 1 / n), Model.zeros(p * (m + 2), 1, p=p, m=m)
    model = Model.zeros(1, p=p, m=m)
    model.loadings[0], model.residuals[0] = loadings * units[:, None], fit.uniquenesses[kept] * units**2
    model.factor_covariance[0], model.intercepts[0], model.scales[0] = np.eye(m), fit.mean[kept], 1 / units
    directions.loadings[: p * m, 0] = np.eye(p * m).reshape(-1, p, m) * units[:, None]
    directions.residuals[p * m : -p, 0] = directions.intercepts[-p:, 0] = np.eye(p)
    return model, directions


def true_model(problem, groups, like):
    """The generating parameters, as a point that the fit could have chosen."""
    truth, kept = problem.truth, kept_columns(problem)
    loadings, covariances = truth.loadings[kept], truth.factor_covariances
    if problem.analysis == "efa":
        loadings = np.pad(loadings @ np.linalg.cholesky(covariances[0]), ((0, 0), (0, 1)))[:, : problem.size]
        covariances = np.eye(problem.size)
    floors = 2 * FLOOR * np.max([rows.variances() for rows in groups], axis=0)
    return like._replace(
        loadings=loadings + 0 * like.loadings,
        factor_covariance=covariances + 0 * like.factor_covariance,
        residuals=np.maximum(truth.residuals[kept], floors) + 0 * like.residuals,
        intercepts=truth.intercepts[kept] + 0 * like.intercepts,
        factor_means=truth.factor_means if len(groups) > 1 else like.factor_means,
    )


def check_stationary(slopes, on_floor, rounding=0):
    """On a floor, the objective may rise as the parameter does."""
    relative = slopes.values / np.maximum(slopes.units, 1e-300)
    worst = np.where(on_floor, -relative, np.abs(relative))[slopes.units > 1e-6 * slopes.units.min()].max()
    assert worst < STATIONARY + rounding, f"Not stationary: a slope of {worst:.1e}"


def on_floors(directions, heywood, said):
    """A mask of the directions that raise a variance which the fit says is on its floor."""
    of_factors = np.einsum("dgkk->d", directions.factor_covariance) * ("Heywood case among the factors" in said)
    return (directions.residuals * heywood).any(axis=(1, 2)) | (of_factors > 0)


def degrees_of_freedom(problem, groups):
    p, m, equal = groups[0].x.shape[1], problem.size, problem.options.get("equal", ())
    n_moments = sum(np.triu(1.0 * rows.seen.T @ rows.seen > 0).sum() for rows in groups)
    if problem.analysis == "efa":
        return n_moments - (p * (m + 1) - m * (m - 1) // 2)
    n_equal = {"loadings": p - m, "intercepts": p - m, "residuals": p}
    return n_moments - len(groups) * (2 * p + m * (m - 1) // 2) + (len(groups) - 1) * sum(map(n_equal.get, equal))


def check_likelihood(problem, fit, said):
    groups, kept, strength = rows_of_each_group(problem), kept_columns(problem), problem.options.get("l1", 0)
    (p, m), n = (kept.sum(), problem.size), sum(rows.size for rows in groups)
    if problem.analysis == "efa":
        model, directions = model_of_factors(fit, kept, n)
    else:
        model, directions = model_of_table(fit, p, m)
        model = model if len(groups) > 1 else model._replace(intercepts=fit.mean[None])
    slopes = oracles.likelihood_slopes(groups, model, directions)
    if strength:
        slopes.values[: p * m] = oracles.lasso_violation(slopes.values[: p * m], model.loadings.ravel(), strength)
        slopes.units[: p * m] += 1
    rounding = 1e-15 * np.linalg.cond([oracles.standardized(each) for each in model.covariance()]).max()
    check_stationary(slopes, on_floors(directions, fit.heywood[..., kept], said), rounding)
    for name in set(problem.options.get("equal", ())):
        assert (getattr(model, name) == getattr(model, name)[0]).all(), f"The groups' {name} differ"

    truth, test = true_model(problem, groups, model), fit.goodness_of_fit()
    found, generating = (oracles.total_deviance(groups, each) for each in (model, truth))
    penalty = strength * (np.abs(model.loadings) - np.abs(truth.loadings)) * model.scales[..., None]
    excess = found + penalty.sum() - generating
    assert excess < 1e-8, f"Worse than the generating parameters, by {excess:.1e}"
    assert_allclose(fit.n_obs, n, err_msg="n_obs")
    assert_allclose(test.log_likelihood, -n * found / 2, atol=1e-5 + n * rounding, err_msg="log_likelihood")
    if not strength:
        assert test.df == degrees_of_freedom(problem, groups) or has_a_constant_pair(problem), f"df of {test.df}"
    return "likelihood"


def sample_covariance(problem):
    """In any units, or None if it is singular. EM's is jaxmv's own, once that is shown to be the maximum."""
    (rows,) = rows_of_each_group(problem)
    if rows.seen.all():
        return np.cov(rows.x.T, aweights=rows.shares)
    if problem.options["missing"] == "pairwise":
        correlation = oracles.pairwise_correlation(rows)
        return correlation if np.linalg.eigvalsh(correlation)[0] > 1e-8 else None
    found = mv.moments(rows.x, weights=rows.weights, counts=rows.counts)
    covariance = found.covariance * (1 - 1 / rows.size)
    if np.linalg.eigvalsh(oracles.standardized(covariance))[0] < 1e-9:
        return None
    distance = oracles.distance_from_the_maximum(rows, found.mean, covariance)
    assert distance < 100 * STATIONARY, f"EM stopped at a slope of {distance:.1e}"
    return covariance


def check_minres(problem, fit):
    kept = kept_columns(problem)
    if (covariance := sample_covariance(problem)) is None:
        return None
    loadings = fit.loadings[kept] @ np.linalg.cholesky(fit.factor_correlation)
    residual = oracles.standardized(covariance) - loadings @ loadings.T - np.diag(fit.uniquenesses[kept])
    slopes = np.r_[(residual @ loadings).ravel(), -residual.diagonal()]
    check_stationary(oracles.Slopes(slopes, np.ones(len(slopes))), np.r_[0 * loadings.ravel(), fit.heywood[kept]])
    return "minres"


def check_least_squares(problem, fit, said):
    groups, (p, m) = rows_of_each_group(problem), problem.pattern.shape
    statistics = [oracles.polychorics(rows) for rows in groups]
    if not all(each.are_regular for each in statistics) or "floor" in said or "Heywood" in said:
        return None
    if problem.analysis == "efa":
        model, directions = model_of_factors(fit, np.ones(p, bool), np.inf)
        model = model._replace(thresholds=statistics[0].thresholds[None])
    else:
        model, directions = model_of_table(fit, p, m)
    check_stationary(oracles.squares_slopes(groups, statistics, model, directions, problem.options["method"]), False)
    return problem.options["method"]


def check_pairs(problem, fit):
    kept = kept_columns(problem)[: problem.x.shape[1]]
    if (covariance := sample_covariance(problem)) is None or np.linalg.cond(oracles.standardized(covariance)) > 1e11:
        return None
    correlation, p = (
        oracles.standardized(oracles.partial_covariance(covariance, kept.sum())),
        kept[: problem.size].sum(),
    )
    shrinkage, strength = problem.options.get("shrinkage", 0), problem.options.get("l1", 0)
    weights = np.r_[fit.x_standardized_weights, fit.y_standardized_weights]
    assert not weights[~kept].any(), "An ignored column has a weight"
    if not strength:
        assert_allclose(fit.correlations, oracles.canonical_correlations(correlation, p, shrinkage), atol=1e-5)
        return "singular values"
    if not weights.any():
        assert np.abs(correlation[:p, p:]).max() < 2 * strength + 1e-9, "One column of each block beats no columns"
        return "sparse pairs"
    blocks, first = (slice(p), slice(p, None)), weights[kept, 0]
    metric = (1 - shrinkage) * correlation + shrinkage * np.eye(len(first))
    for own in blocks:
        first[own] /= np.sqrt(first[own] @ metric[own, own] @ first[own])
    for own, other in (blocks, blocks[::-1]):
        pull = correlation[own, other] @ first[other]
        multiplier = pull @ first[own] - strength * np.abs(first[own]).sum()
        violation = oracles.lasso_violation(multiplier * metric[own, own] @ first[own] - pull, first[own], strength)
        assert violation.max() < STATIONARY, f"Not stationary: a slope of {violation.max():.1e}"
    return "sparse pairs"


def check_objective(problem, fit, said):
    """The name of the oracle that the estimates satisfy, or None if there is none for them."""
    options = problem.options
    if "ordinal" in options:
        has_plain_rows = "weights" not in options and all(rows.seen.all() for rows in rows_of_each_group(problem))
        has_oracle = options["method"] == "uls" or (options["method"] == "dwls" and has_plain_rows)
        has_oracle &= len(options["ordinal"]) == problem.x.shape[1]
        return check_least_squares(problem, fit, said) if has_oracle else None
    if options.get("missing") == "pairwise" and (has_a_constant_pair(problem) or "a total" in problem.awkward):
        return None
    if problem.analysis == "cca":
        return check_pairs(problem, fit)
    if "method" in options:
        return check_minres(problem, fit)
    return None if options.get("missing") == "pairwise" else check_likelihood(problem, fit, said)


# Equivalences


def restated(problem, random):
    """The same problem: with rows repeated by their counts and shuffled, and without what should not matter."""
    rows, used = weighted_rows(problem)
    other = without_ignored_columns(problem).without("counts")
    other = other.with_rows(random.permutation(np.repeat(np.flatnonzero(used), rows.counts[used].astype(int))))
    if "weights" in other.options:
        other = replace(other, options=other.options | {"weights": other.options["weights"] * 7})
    return other.without("clusters") if random.random() < 0.5 else other


def unique_shares(fit):
    variances = np.sum(fit.loadings @ fit.factor_correlation * fit.loadings, axis=-1) + fit.uniquenesses
    return fit.uniquenesses / np.where(variances == 0, 1, variances)


def outline(problem, fit):
    """What equivalent problems must agree on."""
    if problem.analysis == "cca":
        return fit.correlations
    return np.ravel(unique_shares(fit)[..., kept_columns(problem)])


def p_value(problem, fit):
    return (fit.tests() if problem.analysis == "cca" else fit.goodness_of_fit()).p_value


def tolerance(fit):
    """How far a floor drops depends on the way there."""
    return FLOOR if np.any(getattr(fit, "heywood", False)) else 1e-4


def check_equivalence(problem, fit, errors, random):
    other = restated(problem, random)
    try:
        again = other.fit()
    except ValueError as error:
        assert "`clusters` has" in str(error), f"Only the restated problem is refused: {error}"
        return
    if not again.converged:  # On a floor that keeps dropping, rounding decides.
        assert np.any(getattr(fit, "heywood", False)), "Only the restated problem does not converge"
        return
    if problem.analysis != "cca" and "l1" not in problem.options:
        assert_allclose(again.discrepancy, fit.discrepancy, rtol=1e-5, atol=1e-7, err_msg="restated discrepancy")
    assert_allclose(outline(other, again), outline(problem, fit), atol=tolerance(fit), err_msg="restated estimates")
    if other.features >= problem.features & {"clusters"}:
        assert_allclose(p_value(other, again), p_value(problem, fit), atol=1e-4, err_msg="restated test")
        if errors is not None:
            assert_allclose(checked_errors(other, again), errors, rtol=1e-2, atol=1e-5, err_msg="restated errors")


def check_separate_groups(problem, fit):
    alone = problem.without("groups", "equal", "clusters")
    fits = [alone.with_rows(problem.options["groups"] == label).fit() for label in fit.groups]
    if all(each.converged and not each.heywood.any() for each in fits):  # Heywood cases have many local optima.
        assert_allclose(
            unique_shares(fit), list(map(unique_shares, fits)), atol=tolerance(fit), err_msg="separate groups"
        )


# Reports


def check_report(problem, fit):
    """A missing test has a stated reason."""
    summary, p = str(fit), np.ravel(p_value(problem, fit))
    assert not re.search(r"\bnan\b", summary), "The summary shows NaN"
    if np.isnan(p[0]):
        reason = re.search(r"No (?:likelihood-ratio test|classical tests): ([^.]*)", summary)
        assert reason and not re.search("no valid χ²|or of unknown size", reason[1]), "No test, and no reason"
    assert not ((p < 0) | (p > 1)).any(), "A p-value is no probability"


def checked_errors(problem, fit):
    errors = mv.standard_errors(fit, *problem.data, **problem.of_rows)
    values = errors.correlations if problem.analysis == "cca" else errors.loadings[..., kept_columns(problem), :]
    assert np.isfinite(values).all() or re.search("No standard errors|determine", str(errors)), "Errors of NaN"
    assert not (values < 0).any(), "A negative error"
    return values


def implies_a_singular_matrix(fit):
    unique = fit.uniquenesses[..., None] * np.eye(fit.loadings.shape[-2])
    covariances = np.reshape(fit.loadings @ fit.factor_correlation @ fit.loadings.mT + unique, (-1, *unique.shape[-2:]))
    return any(np.linalg.eigvalsh(oracles.standardized(each))[0] < 1e-13 for each in covariances)


def judge(problem, seed=0):
    """The outcome in a few words."""
    random = np.random.default_rng(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        warnings.simplefilter("always", mv.FitWarning)
        try:
            fit = problem.fit()
        except ValueError as error:
            return check_refusal(problem, error)
        said = " ".join(str(warning.message) for warning in caught)
        check_report(problem, fit)
        if not fit.converged:
            assert said, "No convergence, and no warning"
            assert problem.awkward or "empty cells" in problem.features, "A plain problem does not converge"
            flag = re.search(r"(?<=iterations\. )[^,.]*|EM [^:.]*|[Tt]he rotation [^:.]*", said)
            assert flag, f"No convergence, and a warning of something else: {said}"
            return f"flagged: {flag[0]}"
        assert np.isfinite(outline(problem, fit)).all(), "Estimates of NaN"
        if "factor correlations are not positive definite" in said and implies_a_singular_matrix(fit):
            return "flagged: factor correlations that leave the likelihood no bound"
        if problem.analysis != "cca":
            assert fit.heywood.any() == ("Heywood case in" in said), "A Heywood case without a warning"
            assert (unique_shares(fit)[fit.heywood] < 10 * FLOOR).all(), "A false Heywood case"
        oracle = None if "EM" in said else check_objective(problem, fit, said)
        errors = checked_errors(problem, fit) if random.random() < 0.25 else None
        if oracle is None or random.random() < 0.3:
            check_equivalence(problem, fit, errors, random)
        if problem.options.get("equal") == () and "repaired" not in said:
            check_separate_groups(problem, fit)
    return f"right, by {oracle or 'an equivalence'}"
