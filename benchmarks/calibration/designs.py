"""The populations, and ways to draw from them."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from ..data import cluster_pattern

TAIL_DEGREES = 8
PATTERN = cluster_pattern(9, 3)


def _with_unit_diagonal(common: np.ndarray) -> np.ndarray:
    return common + np.diag(1 - np.diag(common))


def factor_covariance(correlation: float, p: int = 9) -> np.ndarray:
    """Three variables for each factor, with loadings of 0.8, 0.7 and 0.6."""
    m = p // 3
    loadings = cluster_pattern(p, m) * np.tile([0.8, 0.7, 0.6], m)[:, None]
    return _with_unit_diagonal(loadings @ _with_unit_diagonal(np.full((m, m), correlation)) @ loadings.T)


def canonical_covariance(correlations: Sequence[float], p: int, q: int) -> np.ndarray:
    """Two blocks with these canonical correlations and no others. Columns correlate within each block."""
    k, between = len(correlations), np.zeros((p, q))
    between[:k, :k] = np.diag(correlations)
    mixing = block_diag(*(np.eye(size) + 0.2 for size in (p, q)))
    return mixing @ np.block([[np.eye(p), between], [between.T, np.eye(q)]]) @ mixing.T


def normal(random: np.random.Generator, covariance: np.ndarray, *shape: int) -> np.ndarray:
    return random.standard_normal((*shape, len(covariance))) @ np.linalg.cholesky(covariance).T


def heavy_tailed(random: np.random.Generator, covariance: np.ndarray, *shape: int) -> np.ndarray:
    """Multivariate t, with that covariance."""
    spread = np.sqrt((TAIL_DEGREES - 2) / random.chisquare(TAIL_DEGREES, (*shape, 1)))
    return normal(random, covariance, *shape) * spread


def missing_at_random(random: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """About 20% of the cells go, more where the first column, which stays whole, is high."""
    driver = (x[:, :1] - x[:, 0].mean()) / x[:, 0].std()
    empty = random.random(x.shape) < expit(driver - 1.5)
    empty[:, 0] = False
    return np.where(empty, np.nan, x)


def likert(x: np.ndarray) -> np.ndarray:
    """Five skewed categories of standard normal columns."""
    return np.digitize(x, [-1.6, -1.0, -0.3, 0.6]).astype(float)
