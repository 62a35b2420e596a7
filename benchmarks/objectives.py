"""How good an answer is, in plain NumPy that shares no code with any contender. Lower is better.

Each function takes an answer, which is a tuple of arrays, and then the data. Some contenders divide by n and others
by n − 1, so a likelihood is taken at the best multiple of the model's covariance.
"""

from itertools import combinations

import numpy as np
from scipy.special import ndtr, ndtri

Answer = tuple[np.ndarray, ...]

GEOMIN_EPSILON = 0.01


def _standardized(x: np.ndarray) -> np.ndarray:
    z = x - x.mean(axis=-2, keepdims=True, dtype=float)
    z /= np.sqrt(np.einsum("...ij,...ij->...j", z, z))[..., None, :]
    return z


def _woodbury(loadings: np.ndarray, uniquenesses: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """log|Σ| and tr(Σ⁻¹ z'z), without a p×p matrix."""
    weighted = loadings / uniquenesses[..., None]
    core, projected = np.eye(loadings.shape[-1]) + loadings.mT @ weighted, (z @ weighted).mT
    trace = (np.einsum("...ij,...ij->...j", z, z) / uniquenesses).sum(axis=-1)
    trace -= (projected * np.linalg.solve(core, projected)).sum(axis=(-2, -1))
    return np.log(uniquenesses).sum(axis=-1) + np.linalg.slogdet(core)[1], trace


def factor_discrepancy(answer: Answer, x: np.ndarray) -> np.ndarray:
    """The ML fit function F of orthogonal loadings and uniquenesses on the correlation scale; if wide, F + log|R|."""
    loadings, uniquenesses = answer
    z = _standardized(x[: len(loadings)] if x.ndim == 3 else x)
    n, p = z.shape[-2:]
    log_det, trace = _woodbury(loadings, uniquenesses, z)
    return log_det + p * np.log(trace / p) - (np.linalg.slogdet(z.mT @ z)[1] if n > p else 0)


def squared_residuals(answer: Answer, x: np.ndarray) -> float:
    """What minres minimises."""
    return (np.triu(np.corrcoef(x.T) - answer[0] @ answer[0].T, 1) ** 2).sum()


def covariance_discrepancy(answer: Answer, x: np.ndarray) -> float:
    """F of an implied covariance."""
    ratio = np.linalg.solve(answer[0], np.cov(x.T))
    return len(ratio) * np.log(np.trace(ratio) / len(ratio)) - np.linalg.slogdet(ratio)[1]


def observed_deviance(answer: Answer, x: np.ndarray) -> float:
    """Minus twice the mean log-likelihood of the observed cells under a mean and a covariance, up to a constant."""
    (mean, covariance), seen = answer, ~np.isnan(x)
    patterns, which = np.unique(seen, axis=0, return_inverse=True)
    log_det = distance = 0.0
    for index, pattern in enumerate(patterns):
        part, centred = covariance[np.ix_(pattern, pattern)], (x[which == index] - mean)[:, pattern].T
        log_det += centred.shape[1] * np.linalg.slogdet(part)[1]
        distance += (centred * np.linalg.solve(part, centred)).sum()
    return (log_det + seen.sum() * np.log(distance / seen.sum())) / len(x)


def log_density_error(answer: Answer, x: np.ndarray, loadings: np.ndarray, uniquenesses: np.ndarray) -> float:
    """The relative error of a mean log-density."""
    log_det, trace = _woodbury(loadings, uniquenesses, x)
    return abs(answer[0].mean() / (-(x.shape[1] * np.log(2 * np.pi) + log_det + trace / len(x)) / 2) - 1)


def canonical_error(answer: Answer, x: np.ndarray, y: np.ndarray) -> float:
    """The largest distance between the correlation that a pair of weights gives and the exact one, from QR."""
    exact = np.linalg.svdvals(np.linalg.qr(_standardized(x))[0].T @ np.linalg.qr(_standardized(y))[0])
    k = min(weights.shape[1] for weights in answer)
    found = (_standardized(x @ answer[0][:, :k]) * _standardized(y @ answer[1][:, :k])).sum(axis=0)
    return np.abs(np.abs(found) - exact[:k]).max()


def _squares_if_rotated(answer: Answer, unrotated: np.ndarray) -> np.ndarray:
    """The squared loadings; NaN if, with their factor correlation, they are not a rotation of ``unrotated``."""
    loadings, correlation = answer
    same = np.allclose(loadings @ correlation @ loadings.T, unrotated @ unrotated.T, atol=1e-3)
    return loadings**2 if same and np.allclose(np.diag(correlation), 1, atol=1e-3) else np.nan * loadings


def geomin(answer: Answer, unrotated: np.ndarray) -> float:
    return np.exp(np.log(_squares_if_rotated(answer, unrotated) + GEOMIN_EPSILON).mean(axis=1)).sum()


def oblimin(answer: Answer, unrotated: np.ndarray) -> float:
    squares = _squares_if_rotated(answer, unrotated)
    return (squares * (squares.sum(axis=1, keepdims=True) - squares)).sum() / 4


def _cell_probabilities(a: np.ndarray, b: np.ndarray, correlation: float) -> np.ndarray:
    """Between thresholds a and b. Φ₂ is Φ(a)Φ(b) plus the integral of the density over the correlation."""
    nodes, weights = np.polynomial.legendre.leggauss(40)
    r, a, b = correlation * (nodes + 1) / 2, a[:, None, None], b[None, :, None]
    density = np.exp(-(a**2 - 2 * r * a * b + b**2) / (2 * (1 - r**2))) / (2 * np.pi * np.sqrt(1 - r**2))
    cumulative = (ndtr(a) * ndtr(b))[..., 0] + density @ weights * correlation / 2
    return np.diff(np.diff(cumulative, axis=0), axis=1)


def polychoric_deviance(answer: Answer, x: np.ndarray) -> float:
    """Minus the log-likelihood for each row and pair of columns, with thresholds from the margins."""
    indicators = [(column[:, None] == np.unique(column[~np.isnan(column)])).astype(float) for column in x.T]
    cuts = [np.r_[-10, ndtri(shown.sum(axis=0).cumsum()[:-1] / shown.sum()), 10] for shown in indicators]
    terms = [
        (indicators[i].T @ indicators[j] * np.log(_cell_probabilities(cuts[i], cuts[j], answer[0][i, j]))).sum()
        for i, j in combinations(range(x.shape[1]), 2)
    ]
    return -np.mean(terms) / len(x)
