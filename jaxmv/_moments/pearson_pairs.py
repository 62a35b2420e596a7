"""Correlations of continuous columns with empty cells, by maximum likelihood with the margins held fixed."""

import numpy as np

from .bivariate_normal import Floats
from .correlation_search import ROUNDING, UNLIKE_MARGIN, Indices, maximise
from .pairwise import PairSums


def pearson_pairs(standardised: Floats, shares: Floats) -> Floats:
    """The correlation of each pair of the (n, p) columns, in the order of ``np.triu_indices(p, 1)``.

    With s and d the mean squares of ``x + y`` and ``x − y`` in the rows that have both, the mean log-likelihood of
    Fisher's z is ``log cosh z − (s exp(−2z) + d exp(2z)) / 8`` and a constant.
    """
    found, upper = PairSums.of_cells(standardised, shares), np.triu_indices(standardised.shape[1], 1)
    squares, products = ((a / found.sizes)[upper] for a in (found.second + found.second.T, 2 * found.products))
    sums, differences = squares + products, squares - products

    def likelihood(z: Floats, which: Indices) -> tuple[Floats, Floats, Floats]:
        s, d = sums[which] * np.exp(-2 * z), differences[which] * np.exp(2 * z)
        return np.log(np.cosh(z)) - (s + d) / 8, np.tanh(z) + (s - d) / 4, np.cosh(z) ** -2 - (s + d) / 2

    variance = (sums + differences) / 4
    start = (sums - differences) / (4 * variance)
    ends = np.where(np.stack([sums, differences]) <= ROUNDING * variance, np.inf, -np.inf)
    return maximise(likelihood, start, ends, np.full(len(start), np.inf), np.abs(variance - 1) > UNLIKE_MARGIN)
