"""The directions in which rows with empty cells move their estimated covariance, on the host."""

import dataclasses
from functools import partial

import numpy as np

from .._arrays.arrays import outer, scatter_sum
from .._arrays.control import slices
from .._arrays.derivatives import directional_derivatives
from .._arrays.linalg import eigenvalues
from .._input.tables import Table
from .._moments.dependence import Basis, coefficients, with_determined_cells
from .._moments.incomplete import conditional_rows, expectation
from .._moments.observations import Observations
from .._moments.pairwise import observed_margins, repaired, shared_rows
from .._moments.sample import standardized, unbiased
from .directions import Directions, gram_root, positions, row_directions, sampled, unpacked
from .refitters import Refitter

MAX_DELTA_EM_VARIABLES = 120  # Six matrices with a row and a column for each moment then take 3 GB.
_RIDGE = 1e-6  # Its inverse is squared in the Jacobian, which leaves four digits.


def _repaired_covariance(covariance: np.ndarray) -> np.ndarray:
    correlation, scale = standardized(covariance)
    return repaired(correlation)[0] * outer(scale, scale)


def _of_basis(rows: Observations, basis: Basis) -> Observations:
    values = with_determined_cells(rows.values, basis.relations)[:, basis.kept]
    kept = Observations(rows.work, {"x": Table(values)}, rows.weights, rows.counts, design=rows.design)
    kept = kept.resolve("fiml")[0]
    return dataclasses.replace(kept, empty=np.isnan(kept.values))


def _of_all_columns(basis: Basis, covariance: np.ndarray, directions: Directions) -> tuple[np.ndarray, Directions]:
    """The moments were estimated on a basis of the columns, and the rest follow it linearly."""
    slopes, (some, size) = coefficients(basis)[0], directions
    return slopes @ covariance @ slopes.T, Directions(lambda where: slopes @ some(where) @ slopes.T, size)


def pairwise_directions(refitter: Refitter, rows: Observations) -> tuple[np.ndarray, Directions]:
    """The pairwise covariance and its directions."""
    assert refitter.moments is not None
    covariance, was_repaired, basis = refitter.moments.covariance, refitter.moments.repair > 0, rows.pairwise_basis
    if not basis.relations:
        return covariance, _pairwise_directions(rows, covariance, was_repaired)
    covariance = covariance[np.ix_(basis.kept, basis.kept)]
    return _of_all_columns(basis, covariance, _pairwise_directions(_of_basis(rows, basis), covariance, was_repaired))


def _pairwise_directions(rows: Observations, covariance: np.ndarray, was_repaired: bool) -> Directions:
    """A row whose cells are u and v, standardised on a pair's own rows, moves their correlation r by
    u v − r (u² + v²)/2. It moves the logarithm of a standard deviation by (z² − 1)/2.
    """
    assert rows.totals.relative is not None
    weights = rows.totals.relative / rows.totals.relative.sum()
    (seen, _, _, z), scale = observed_margins(rows.values, weights), standardized(covariance)[1]
    pairs, (j, k) = shared_rows(z, seen, weights, rows.harmless_pairs("pairwise")), np.triu_indices(len(scale))
    r = pairs.correlation[j, k]

    def effects(z: np.ndarray, seen: np.ndarray) -> np.ndarray:
        u, v = ((z.take(a, 1) - pairs.means[a, b]) / pairs.spreads[a, b] for a, b in ((j, k), (k, j)))
        logs = (z * z - seen) / (2 * pairs.sizes.diagonal())
        own = (u * v - r / 2 * (u * u + v * v)) * seen.take(j, 1) * seen.take(k, 1) / pairs.sizes[j, k]
        return own + r * (logs.take(j, 1) + logs.take(k, 1))

    def lift(changes: np.ndarray) -> np.ndarray:
        moves = unpacked(scale, changes)
        return directional_derivatives(_repaired_covariance, raw, moves) if was_repaired else moves

    raw = pairs.correlation * outer(scale, scale)
    return row_directions(effects, (z, seen), sampled(rows), len(r), lift)


def _row_sums(rows: Observations, z: np.ndarray, model: np.ndarray, scatter: np.ndarray) -> tuple[np.ndarray, ...]:
    """Sums over the centred rows ``z``: of squared effects on the completed moments, and of C ⊗ (y y' + C/2).

    y is a completed row after a leading one, and C its conditional covariance. Each matrix is an upper triangle, so
    that the mean comes first and then the scatter.
    """
    assert rows.empty is not None
    p, units = len(model), sampled(rows)
    (first, second), places = np.triu_indices(p + 1), positions(p + 1)[1:, 1:].ravel()
    halves, expected = np.where(first == second, 1, 0.5), np.pad(scatter, (1, 0))[first, second]
    gram, spread = np.zeros((2, len(first), len(first)))
    by_cluster = np.zeros((units.n_clusters, len(first)))
    for where, (filled, covariances, cells, _) in conditional_rows(z, model, rows.empty, len(first)):
        y = np.hstack([np.ones((len(filled), 1)), filled])
        products = y.take(first, 1) * y.take(second, 1)
        unknown = scatter_sum(places[cells], covariances.reshape(len(y), -1), len(first)) * halves
        effects = units.by_unit(products + unknown - expected, where)
        if units.clusters is None:
            gram += effects.T @ effects
        else:
            by_cluster += effects
        some = rows.empty[where].any(axis=1)
        spread += (unknown * units.shares[where, None])[some].T @ (products + unknown / 2)[some]
    return (gram + by_cluster.T @ by_cluster)[1:, 1:], spread


def _expectation_slopes(spread: np.ndarray, p: int) -> np.ndarray:
    """The derivative of the completed moments (columns) in the precision K, bordered by −K μ (rows).

    A row's completed moments y y' + C move by −(X + X'), with X = C dK (y y' + C/2).
    """
    (first, second), at = (index[1:] for index in np.triu_indices(p + 1)), positions(p + 1)
    slopes = np.zeros((len(first), len(first)))
    for where in slices(len(first), 4 * len(first)):
        for b, c in (first[where], second[where]), (second[where], first[where]):
            for a, d in (first, second), (second, first):
                slopes[where] -= spread[at[b][:, a], at[c][:, d]]
    return slopes * np.where(first == second, 0.5, 1)[:, None]


def _precision_slopes(model: np.ndarray) -> np.ndarray:
    """The derivative of the bordered precision (columns) in the completed moments (rows): dK = −K dS K."""
    from scipy.linalg import block_diag

    precision, (first, second) = np.linalg.inv(model), np.triu_indices(len(model))
    a, b = precision[first], precision[second]
    slopes = (a[:, first] * b[:, second] + b[:, first] * a[:, second]) * np.where(first == second, 0.5, 1)[:, None]
    return -block_diag(precision, slopes)


def em_directions(refitter: Refitter, rows: Observations) -> tuple[np.ndarray, Directions]:
    """The completed covariance at EM's fixed point, and its directions."""
    assert refitter.moments is not None
    mean, covariance = refitter.moments.mean, refitter.moments.covariance
    if len(mean) > MAX_DELTA_EM_VARIABLES or not rows.basis.relations:
        return _em_directions(rows, mean, covariance)
    basis, kept = rows.basis, rows.basis.kept
    found = _em_directions(_of_basis(rows, basis), mean[kept], covariance[np.ix_(kept, kept)])
    return _of_all_columns(basis, *found)


def _em_directions(rows: Observations, mean: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, Directions]:
    """At a model of this ``mean`` and regular ``covariance``.

    A row moves one step of EM by its own completed moments u, and so moves the fixed point by (I − J)⁻¹ u, where
    J is the Jacobian of that step.
    """
    data, n_obs = rows.incomplete, rows.totals.n_obs
    if (p := len(data.scale)) > MAX_DELTA_EM_VARIABLES:
        raise ValueError(
            f"With empty cells the delta method is limited to {MAX_DELTA_EM_VARIABLES} variables. Use `bootstrap`."
        )
    units = outer(data.scale, data.scale)
    mean, model = (mean - data.centre) / data.scale, covariance * (1 - 1 / n_obs) / units
    if eigenvalues(model)[0] < _RIDGE:  # Some columns determine others, and EM's step needs an inverse.
        model = model + _RIDGE * np.eye(p)
    scatter = expectation(data, mean, model)[1]
    gram, spread = _row_sums(rows, (rows.values - data.centre) / data.scale - mean, model, scatter)
    jacobian = _precision_slopes(model) @ _expectation_slopes(spread, p)
    changes = np.linalg.solve(np.eye(len(gram)) - jacobian.T, gram_root(gram).T).T[:, p:]
    directions = Directions.lifting(unbiased(changes, n_obs), partial(unpacked, data.scale))
    return unbiased(scatter * units, n_obs), directions
