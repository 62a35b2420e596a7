"""``efa(l1=)``: whether BIC finds a true pattern, and whether random starts find lower optima."""

import numpy as np

import jaxmv as mv
from jaxmv._exploratory.lasso_newton import Objective, descend
from jaxmv._exploratory.lasso_objective import Expected, packed
from jaxmv._model.estimator import Stopping
from jaxmv._moments.operators import Dense

N_SAMPLES, N_PROBLEMS, N_STARTS = 20, 20, 50
FLOOR = 0.005


def recovery(n: int, p: int, m: int) -> str:
    """A row of the manual's table: exact patterns and wrong loadings, by each kind of BIC."""
    wrong = []
    for seed in range(N_SAMPLES):
        truth = np.random.default_rng(seed).uniform(0.5, 0.8, (p, 1)) * (np.arange(p)[:, None] % 3 == np.arange(m))
        x = mv.FactorModel(truth, 1 - (truth**2).sum(axis=1)).sample(n, seed=seed)
        path = mv.efa(x, m, l1=np.geomspace(0.01, 10, 15))
        indices = path.goodness_of_fit()
        shrunken = indices.n_parameters * np.log(n) - 2 * indices.log_likelihood
        errors = ((mv.align(path.loadings, truth).loadings != 0) != (truth != 0)).sum(axis=(1, 2))
        wrong.append([errors[indices.bic.argmin()], errors[shrunken.argmin()]])
    cells = [f"{np.mean(column == 0):.0%}; {np.mean(column):.1f}" for column in np.array(wrong).T]
    return f"| {n:,} × {p}, {m} factors fitted | {cells[0]} | {cells[1]} |"


def excess(seed: int) -> np.ndarray:
    """Of the fit's objective over the best of the random starts, for several strengths."""
    random, strengths = np.random.default_rng(seed), np.array([0.02, 0.05, 0.1, 0.2, 0.4])
    p, true, n = random.integers(9, 25), random.integers(1, 5), random.choice([30, 100, 500])
    loadings = random.uniform(-1, 1, (p, true)) * (random.random((p, true)) < random.choice([0.3, 0.6, 1]))
    x = mv.FactorModel(loadings, random.uniform(0.05, 1, p)).sample(n, seed=seed)
    m, operator = int(np.clip(true + random.integers(-1, 3), 1, p // 3)), Dense(np.corrcoef(x.T)[None])
    path = mv.efa(x, m, l1=strengths, min_uniqueness=FLOOR)
    own = Expected.of(packed(path.loadings.mT, np.log(path.uniquenesses)[:, None]), operator).objective(strengths)

    each = np.repeat(strengths, N_STARTS)
    starts = packed(random.normal(0, 0.4, (len(each), m, p)), np.log(random.uniform(0.05, 1, (len(each), 1, p))))
    given = Objective(operator, each, np.ones((len(each), m, p), bool))
    with np.errstate(all="ignore"):
        ends = descend(given, starts, np.full((len(each), p), FLOOR), Stopping(1e-6, 60)).parameters
    return own - Expected.of(ends, operator).objective(each).reshape(-1, N_STARTS).min(axis=1)


if __name__ == "__main__":
    for design in ((200, 12, 3), (1000, 12, 3), (1000, 12, 5), (500, 30, 3), (300, 90, 3)):
        print(recovery(*design), flush=True)
    gaps = np.concatenate([excess(seed) for seed in range(N_PROBLEMS)])
    print(
        f"Of {len(gaps)} fits, {N_STARTS} random starts were better in {(gaps > 1e-6).sum()}, "
        f"by at most {gaps.max():.2g}, and worse in {(gaps < -1e-6).sum()}."
    )
