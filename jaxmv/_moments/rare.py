"""Nearly constant columns, such as the dummy of a small group, whose few other rows may all lack some cell."""

import numpy as np

from .overlap import falls_short


def is_rare(cells: np.ndarray, weights: np.ndarray, n_obs: float) -> bool:
    """Whether a column has one value in all but fewer rows than a correlation needs.

    Whatever those rows hold in another column, they can move its correlation with this one but little.
    """
    seen = ~np.isnan(cells)
    sizes = np.bincount(np.unique(cells[seen], return_inverse=True)[1], weights[seen]) * n_obs / weights.sum()
    return bool(falls_short(sizes.sum() - sizes.max(), np.asarray(sizes.sum())))


def rare_pairs(x: np.ndarray, weights: np.ndarray, n_obs: np.ndarray, constant: np.ndarray) -> np.ndarray:
    """Of the pairs (..., j, k) in which column j is ``constant``, those in which it is nearly so in all its rows."""
    batch, found = constant.shape[:-2], np.zeros_like(constant)
    x, weights = np.broadcast_to(x, (*batch, *x.shape[-2:])), np.broadcast_to(weights, (*batch, x.shape[-2]))
    varies = ~np.diagonal(constant, axis1=-2, axis2=-1)
    for *member, j in np.argwhere(constant.any(axis=-1) & varies):
        at = tuple(member)
        found[at][j] = is_rare(x[at][:, j], weights[at], np.broadcast_to(n_obs, batch)[at])
    return found & constant
