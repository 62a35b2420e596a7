"""Telling a covariance or correlation matrix, bare or as a journal prints it, from rows of observations."""

from collections.abc import Iterator
from itertools import product

import numpy as np

MARGIN = 6
"""The most rows or columns beside a printed matrix: N, mean, SD, skewness, kurtosis and reliability."""

CORNER = 200
"""The most variables that are looked at."""

_FRACTIONS = 0.75  # The least share of covariances that are no whole numbers. Of correlations, a few print as 0.00.


def _halves(square: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    i, j = np.triu_indices(square.shape[-1], 1)
    return square[..., i, j], square[..., j, i]


def is_bare_matrix(square: np.ndarray) -> bool:
    """Whether ``square`` (..., p, p) has a positive diagonal, and is symmetric or triangular."""
    (above, below), variances = _halves(square), square.diagonal(0, -2, -1)
    if not (variances > 0).all():
        return False
    halved = square.shape[-1] > 3 and any(not np.nan_to_num(half).any() for half in (above, below))
    return halved or np.allclose(above, below, rtol=1e-3, atol=1e-6 * variances.min())


def _is_printed_matrix(square: np.ndarray) -> bool:
    """Its diagonal may be blank or hold reliabilities, and its halves may be those of two groups.

    Some window of a small table of ratings is symmetric by chance, so the entries must look like covariances too.
    """
    above, below = _halves(square)
    sd = np.sqrt(np.fmax(square.diagonal(), 1))
    if not np.isfinite(sd).all() or (np.abs(square) > 1.001 * np.outer(sd, sd)).any():
        return False
    filled = [not np.isnan(half).any() and np.mean(half != np.round(half)) > _FRACTIONS for half in (above, below)]
    if all(filled) and len(square) == 3:  # Three pairs of rounded proportions match too easily.
        return bool((square.diagonal() >= 1).all()) and np.allclose(above, below, rtol=1e-3, atol=0)
    if all(filled):
        return bool((square.diagonal() == 1).all()) or np.allclose(above, below, rtol=1e-3, atol=0)
    if not any(filled) or len(square) < 4:
        return False
    other = below if filled[0] else above
    return bool(np.isnan(other).all() or (not other.any() and (square.diagonal() >= 1).all()))


def _windows(table: np.ndarray) -> Iterator[np.ndarray]:
    """The squares that a margin could leave, unless their first cells already rule them out."""
    (n, p), first = table.shape, np.nan_to_num(table[: MARGIN + 2, : MARGIN + 2]).tolist()
    for i, j in product(range(min(MARGIN + 1, n - 2)), range(min(MARGIN + 1, p - 2))):
        size, above, below = min(n - i, p - j), first[i][j + 1], first[i + 1][j]
        mirrored = abs(above - below) <= 1e-3 * abs(below) or above == 0 or below == 0
        if max(n, p) - size <= MARGIN and (mirrored or first[i][j] == 1):
            yield table[i : i + min(size, CORNER), j : j + min(size, CORNER)]


def holds_a_matrix(table: np.ndarray) -> bool:
    """Whether ``table`` (n, p) is a matrix with a few rows or columns of other statistics on any side."""
    return any(map(_is_printed_matrix, _windows(table)))
