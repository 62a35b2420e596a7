"""A seeded slice of generated problems, from benign to nearly singular.

Each must give a right answer, a true flag or a clear error: no unflagged NaN, and no false convergence.
``python -m tests.test_robustness N`` runs N of them, half in each precision.
"""

import sys
import warnings

import jax
import numpy as np
import pytest

import jaxmv as mv
from tests.support import METHODS, quietly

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


if __name__ == "__main__":
    from collections import Counter

    warnings.simplefilter("error")
    tally = Counter()
    for seed in range(int(sys.argv[1])):
        single = tuple(range(len(SHAPES))) if seed // len(SHAPES) % 2 else None
        try:
            tally.update(zip(["float32" if single else "float64"] * 2, ("efa", "cca"), run(seed, single), strict=True))
        except Exception as error:
            tally["failed"] += 1
            print(seed, bool(single), repr(error)[:200])
    print(*sorted(tally.items(), key=str), sep="\n")
    sys.exit(bool(tally["failed"]))
