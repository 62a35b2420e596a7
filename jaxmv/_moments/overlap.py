"""How many rows each pair of columns shares, and whether they are enough to show its correlation."""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, at_least, at_most, epsilon, eye, namespace
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .pairwise import Pairs

# One correlation from fewer rows has a standard error above 0.23, which swamps whatever the whole matrix is used for.
_ENOUGH_ROWS = 20.0
_ENOUGH_SHARE = 0.1  # In a small sample no correlation is precise, and a pair is held only to this share of the rows.
FEWEST_ROWS = 3  # Two rows always correlate ±1.


class Overlap(NamedTuple):
    """Entry (j, k) is of the rows that show both column j and column k."""

    sizes: Array  # Their number, or their effective number under weights.
    constant: Array  # Whether column j is constant in them, as after a skip.


@kernel
def overlap_of(pairs: Pairs) -> Overlap:
    sums, squares = stop_gradient((pairs.sums, pairs.squares))
    xp, totals = namespace(squares), sums.sizes
    sizes = xp.where(totals > 0, totals * (totals / squares), 0.0)
    means, mean_squares = sums.first / totals, sums.second / totals
    return Overlap(sizes, mean_squares - means * means <= max(1e-12, 256 * epsilon(means)) * mean_squares)


def rows_needed(n_obs: Array) -> Array:
    """The fewest rows on which a correlation may rest. Complete rows always have that many."""
    return namespace(n_obs).minimum(at_most(at_least(_ENOUGH_SHARE * n_obs, float(FEWEST_ROWS)), _ENOUGH_ROWS), n_obs)


def falls_short(sizes: Array, n_obs: Array) -> Array:
    """Whether ``sizes`` are fewer rows than that, beyond rounding."""
    return sizes < 0.9999 * rows_needed(n_obs)


def too_few(sizes: Array, n_obs: Array) -> Array:
    """A mask of the pairs that share too few rows."""
    return falls_short(sizes, n_obs[..., None, None]) & (eye(sizes.shape[-1], sizes) == 0)


@kernel
def informative_sizes(overlap: Overlap, n_obs: Array) -> Array:
    """The sizes, with zero where ample rows say nothing of a correlation because one column is constant in them."""
    xp, (sizes, constant) = namespace(n_obs), overlap
    return xp.where((constant | constant.mT) & ~too_few(sizes, n_obs), 0.0, sizes)


def _is_rare(cells: np.ndarray, weights: np.ndarray, n_obs: float) -> bool:
    """Whether a column has one value in all but fewer rows than a correlation needs, as a small group's dummy has.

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
        found[at][j] = _is_rare(x[at][:, j], weights[at], np.broadcast_to(n_obs, batch)[at])
    return found & constant
