"""``efa(l1=)``: whether BIC finds a true pattern, and whether random starts find lower optima."""

import numpy as np
from scipy.optimize import minimize

import jaxmv as mv

N_SAMPLES, N_PROBLEMS, N_STARTS = 20, 20, 20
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


def _objective(parameters: np.ndarray, correlation: np.ndarray, strength: float) -> tuple[float, np.ndarray]:
    """Up to a constant, with its gradient. A row of parameters is ψ, and the loadings' positive and negative parts."""
    table = parameters.reshape(len(correlation), -1)
    positive, negative = np.hsplit(table[:, 1:], 2)
    loadings = positive - negative
    covariance = loadings @ loadings.T + np.diag(table[:, 0])
    precision = np.linalg.inv(covariance)
    value = np.linalg.slogdet(covariance)[1] + np.sum(precision * correlation) + strength * table[:, 1:].sum()
    slope = precision - precision @ correlation @ precision
    return value, np.c_[slope.diagonal(), strength + 2 * slope @ loadings, strength - 2 * slope @ loadings].ravel()


def _parameters(loadings: np.ndarray, uniquenesses: np.ndarray) -> np.ndarray:
    return np.c_[uniquenesses, loadings.clip(0), (-loadings).clip(0)].ravel()


def excess(seed: int) -> np.ndarray:
    """Of the fit's objective over the best that L-BFGS-B finds from random starts, for several strengths."""
    random, strengths = np.random.default_rng(seed), np.array([0.02, 0.05, 0.1, 0.2, 0.4])
    p, true, n = random.integers(9, 25), random.integers(1, 5), random.choice([30, 100, 500])
    loadings = random.uniform(-1, 1, (p, true)) * (random.random((p, true)) < random.choice([0.3, 0.6, 1]))
    x = mv.FactorModel(loadings, random.uniform(0.05, 1, p)).sample(n, seed=seed)
    m, correlation = int(np.clip(true + random.integers(-1, 3), 1, p // 3)), np.corrcoef(x.T)
    path = mv.efa(x, m, l1=strengths, min_uniqueness=FLOOR)
    bounds = [(least, None) for least in _parameters(np.zeros((p, m)), np.full(p, FLOOR))]

    def from_a_random_start(strength: float) -> float:
        start = _parameters(random.normal(0, 0.4, (p, m)), random.uniform(0.05, 1, p))
        return minimize(_objective, start, (correlation, strength), jac=True, bounds=bounds, tol=1e-11).fun

    best = [min(from_a_random_start(strength) for _ in range(N_STARTS)) for strength in strengths]
    ends = map(_parameters, path.loadings, path.uniquenesses)
    return np.array([_objective(own, correlation, each)[0] for own, each in zip(ends, strengths, strict=True)]) - best


if __name__ == "__main__":
    for design in ((200, 12, 3), (1000, 12, 3), (1000, 12, 5), (500, 30, 3), (300, 90, 3)):
        print(recovery(*design), flush=True)
    gaps = np.concatenate([excess(seed) for seed in range(N_PROBLEMS)])
    print(
        f"Of {len(gaps)} fits, {N_STARTS} random starts were better in {(gaps > 1e-6).sum()}, "
        f"by at most {gaps.max():.2g}, and worse in {(gaps < -1e-6).sum()}."
    )
