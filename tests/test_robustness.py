"""Generated problems, each of which must give a right answer, a true flag or a clear error.

Plain ones run from benign to nearly singular, and from tall to wide. The others combine features: see ``problems.py``
and ``judge.py``. ``python -m tests.test_robustness N [FIRST]`` runs N problems, of which every fourth is plain, and
counts their outcomes. With ``--float32`` they are all plain, and are fitted by JAX.
"""

import argparse
import sys
import warnings
from collections import Counter
from contextlib import suppress
from itertools import combinations

import jax
import numpy as np
import pytest

import jaxmv as mv
from tests import problems
from tests.judge import check_objective, judge
from tests.support import METHODS, quietly

SLICE = range(4, 184)
SHAPES = [(60, 6, 2), (25, 9, 3), (8, 12, 2), (300, 14, 5), (120, 40, 3), (150, 70, 4), (20, 1050, 2)]
ROTATIONS = [None, "varimax", "oblimin", "geomin", "promax", "quartimax", "bentler"]


def generate(seed, n, p, m):
    random = np.random.default_rng(seed)
    true = random.integers(0, m + 2)
    loadings = (
        random.normal(size=(p, true))
        * (random.random((p, true)) < random.uniform(0.3, 1))
        * 10 ** random.uniform(-1, 0.5)
    )
    noise = 10 ** random.uniform(-4, 0, p) if seed % 4 == 1 else 10 ** random.uniform(-4, 0) if seed % 4 == 2 else 1
    x = random.normal(size=(n, true)) @ loadings.T + noise * random.standard_t(random.choice([2, 50]), (n, p))
    if random.random() < 0.25:
        x[:, 0] = x[:, 1:3] @ [1, random.integers(2)] + random.choice([0, 1e-8, 1e-4, 1e-2]) * random.normal(size=n)
    if random.random() < 0.1:
        x = np.round(x / x.std(axis=0))
    return (x + random.choice([0, 30]) * x.std(axis=0)) * 10 ** (random.choice([0, 1, 8]) * random.uniform(-1, 1, p))


def check_factors(x, m, method, rotation, tolerance):
    fit = jax.tree.map(np.asarray, mv.efa(x, m, method=method, rotation=rotation))
    if not fit.converged:
        return "flagged"
    loadings, uniquenesses = (
        (fit.loadings @ np.linalg.cholesky(fit.factor_correlation)).astype(float),
        fit.uniquenesses.astype(float),
    )
    assert np.isfinite(loadings).all() and np.isfinite(uniquenesses).all()
    assert ((uniquenesses > 0) | fit.heywood).all()
    correlation = np.corrcoef(np.asarray(x, float).T)
    # The conditions for a stationary point: (R − Σ) Ψ⁻¹ L = 0 or (R − Σ) L = 0, and a diagonal that is matched.
    fixed = method in ("principal_component", "principal_factor_once")
    residual = correlation - loadings @ loadings.T - np.diag(uniquenesses * (method != "principal_component"))
    weighted = loadings / uniquenesses[:, None] if method == "ml" else loadings
    if method != "principal_factor_once":
        span, sizes, _ = np.linalg.svd(weighted, full_matrices=False)
        # An error in the loadings shows in the residual multiplied by their length.
        assert np.abs(residual @ span[:, sizes > 1e-3]).max(initial=0) < tolerance * max(1, np.linalg.norm(loadings, 2))
    if not fixed:
        assert np.abs(np.where(fit.heywood, np.maximum(residual.diagonal(), 0), residual.diagonal())).max() < tolerance
    return "right"


def check_pairs(x, tolerance):
    p = min(x.shape[1] // 2, 30)
    fit = mv.cca(x[:, :p], x[:, p : 2 * p])
    if not fit.converged:
        return "flagged"
    z = np.asarray(x[:, : 2 * p], float)
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    bases = [
        np.linalg.svd(block, full_matrices=False)[0][:, : int(rank)]
        for block, rank in zip(np.hsplit(z, 2), (fit.x_rank, fit.y_rank), strict=True)
    ]
    np.testing.assert_allclose(fit.correlations, np.linalg.svd(bases[0].T @ bases[1], compute_uv=False), atol=tolerance)
    return "right"


def run(seed, single):
    """``single`` is JAX's float32, in which each shape keeps to one method, since each compiles."""
    number = seed % len(SHAPES) if not single else single[seed % len(single)]
    n, p, m = SHAPES[number]
    x = generate(seed, n, p, m)
    x, tolerance = (jax.numpy.asarray(x, "float32"), 5e-3) if single else (x, 1e-5)
    choice = seed // len(SHAPES)
    method, rotation = ("ml", "varimax") if single else ((METHODS + ["ml"] * 4)[choice % 9], ROTATIONS[choice % 7])
    outcomes = []
    for check in (lambda: check_factors(x, m, method, rotation, tolerance), lambda: check_pairs(x, tolerance)):
        try:
            with quietly():
                outcomes.append(check())
        except ValueError as error:
            assert "constant in column" in str(error) or "`shrinkage`" in str(error), error
            outcomes.append("refused")
    return outcomes


@pytest.mark.parametrize("single", [None, (1,)], ids=["float64", "float32"])
def test_generated_problems_get_a_right_answer_a_flag_or_a_clear_error(single):
    factors, pairs = zip(*(run(seed, single) for seed in range(140)), strict=True)
    assert factors.count("right") >= 0.85 * len(factors)
    shapes = [SHAPES[single[0] if single else seed % len(SHAPES)] for seed in range(140)]
    # A CCA has a closed form, so only blocks that leave no spare rows may go without an answer.
    assert list(pairs) == ["right" if 2 * min(p // 2, 30) < n else "refused" for n, p, _ in shapes]


def test_a_variance_that_float32_leaves_unmatched_is_flagged():
    """Thirteen uniquenesses are under 0.001, and the largest eigenvalue's rounding hides part of the gradient."""
    x = jax.numpy.asarray(generate(1789, *SHAPES[4]), "float32")
    with quietly():
        fit = jax.tree.map(np.asarray, mv.efa(x, 3))
    excess = (fit.loadings.astype(float) ** 2).sum(axis=1) + fit.uniquenesses - 1
    assert not fit.converged or np.where(fit.heywood, -excess, np.abs(excess)).max() < 3e-3


def test_combined_features_get_a_right_answer_a_flag_or_a_clear_error():
    outcomes, met = Counter(), set()
    for seed in SLICE:
        problem = problems.generate(seed)
        try:
            outcome = judge(problem, seed)
        except Exception as error:
            error.add_note(f"Problem {seed}: {problem}")
            raise
        outcomes[outcome] += 1
        met |= set(combinations(sorted(problem.features), 2)) if outcome.startswith("right") else set()
    right = {outcome: count for outcome, count in outcomes.items() if outcome.startswith("right")}
    assert sum(right.values()) > 0.8 * len(SLICE) and len(right) == 7, outcomes
    of_cfa = ["clusters", "counts", "empty cells", "equal", "groups", "ordinal", "weights"]
    of_efa = ["clusters", "constant", "counts", "empty cells", "l1", "weights"]
    assert met >= {*combinations(of_cfa, 2), *combinations(of_efa, 2)}


def test_groups_reach_their_own_minima_where_only_a_later_start_fits_poorly():
    seed = 1102  # Two groups with nothing in common, one of them tiny. The first start ends at a Heywood case.
    problem = problems.generate(seed)
    assert "groups" in problem.features and not problem.options["equal"]
    assert judge(problem, seed).startswith("right")


def nudged(fit):
    """Each estimate is off by a tenth of its sampling error, or less."""

    def moved(a):
        return a * (1 + 3e-3 * np.cos(np.arange(a.size))).reshape(a.shape) if a.dtype == float and a.ndim else a

    return jax.tree.map(moved, fit)


def test_every_oracle_rejects_estimates_that_are_slightly_wrong():
    rejected = set()
    for problem in map(problems.generate, SLICE):
        if problem.awkward or problem.features & {"empty cells", "constant"}:
            continue
        with suppress(ValueError), quietly():
            fit = problem.fit()
            if (
                not np.any(getattr(fit, "heywood", False))
                and (oracle := check_objective(problem, fit, ""))
                and oracle not in rejected
            ):
                with pytest.raises(AssertionError):
                    check_objective(problem, nudged(fit), "")
                rejected.add(oracle)
    assert rejected == {"likelihood", "minres", "uls", "dwls", "singular values", "sparse pairs"}


def outcomes_of(seed, float32):
    if float32 or seed % 4 == 0:
        found = run(seed, tuple(range(len(SHAPES)))) if float32 else run(seed // 4, None)
        return [f"plain {analysis}: {outcome}" for analysis, outcome in zip(("efa", "cca"), found, strict=True)]
    return [judge(problems.generate(seed), seed)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("--float32", action="store_true")
    arguments, tally = parser.parse_args(), Counter()
    warnings.simplefilter("error")
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            tally.update(outcomes_of(seed, arguments.float32))
        except Exception as error:
            tally["failed"] += 1
            problem = "plain" if arguments.float32 or seed % 4 == 0 else problems.generate(seed)
            print(f"{seed}: {problem}\n    {type(error).__name__}: {' '.join(str(error).split())[:240]}", flush=True)
    for outcome, count in sorted(tally.items()):
        print(f"{count:6,}  {outcome}")
    sys.exit(bool(tally["failed"]))
