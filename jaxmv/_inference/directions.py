"""The sampling covariance of a covariance matrix, written as a sum of squares of symmetric directions."""

from collections.abc import Callable

import numpy as np

from .._backend.arrays import Array, constant, diagonal, epsilon, eye, namespace, outer, scatter_sum
from .._backend.control import slices, sum_over_rows
from .._backend.linalg import cholesky
from .._factor.parameters import entries
from .._moments.incomplete import conditional_rows, em_step, expectation, pack
from .._moments.observations import Observations
from .._moments.sample import standardized, unbiased
from .subjects import Subject

MAX_INCOMPLETE = 80  # Variables: EM's Jacobian has a row and a column for each moment.
_MOST_ENTRIES = 6000  # Of which a root is taken, in place of one direction for each row.
_STEP = 1e-4

Directions = tuple[Callable[[slice], Array], int]
"""A function that makes some of the (count, p, p) directions, and how many there are."""


def _positions(p: int) -> np.ndarray:
    """For each entry of a flat symmetric matrix, its place in the upper triangle."""
    first, second = np.triu_indices(p)
    positions = np.zeros((p, p), int)
    positions[first, second] = positions[second, first] = np.arange(len(first))
    return positions.ravel()


def _unpacked(packed: Array, scale: Array) -> Array:
    xp, p = namespace(packed), scale.shape[-1]
    return xp.reshape(xp.take(packed, constant(_positions(p), packed), axis=-1), (-1, p, p)) * outer(scale, scale)


def _root(gram: Array) -> Array:
    """Rows whose squares sum to a positive semi-definite matrix."""
    ridge = 16 * epsilon(gram) * namespace(gram).sum(diagonal(gram))
    return cholesky(gram + ridge * eye(gram.shape[-1], gram)).mT


def _row_sizes(rows: Observations) -> Array:
    """The factor by which each row's own moments enter the estimate, as a column."""
    xp, (weights, squares, _, _), column = rows.work.xp, rows.totals, rows.values[:, :1]
    return xp.ones_like(column) / column.shape[0] if weights is None else (xp.sqrt(squares) / xp.sum(weights))[:, None]


def normal_directions(covariance: Array, n_obs: Array) -> Directions:
    """With Σ = C C', the entries of C⁻¹ S C⁻ᵀ are uncorrelated: of variance 1/n, and 2/n on the diagonal."""
    xp, (correlation, scale) = namespace(covariance), standardized(covariance)
    factor, (first, second) = _root(correlation) * scale, np.triu_indices(scale.shape[-1])

    def some(where: slice) -> Array:
        a, b = (xp.take(factor, constant(index[where], factor), axis=0) for index in (first, second))
        sizes = constant(np.where(first[where] == second[where], 0.5**0.5, 1.0)[:, None], a)
        half = outer(a * sizes, b) / xp.sqrt(n_obs)
        return half + half.mT

    return some, len(first)


def empirical_directions(rows: Observations) -> Directions:
    """Each row's own effect on S or, where there are more rows than entries, a root of the sum of their squares."""
    xp, moments, (n, p) = rows.work.xp, rows.complete_moments(), rows.values.shape
    (correlation, scale), (first, second) = standardized(moments.covariance), np.triu_indices(p)
    z, sizes = (rows.values - moments.mean) / scale, _row_sizes(rows)

    def effects(part: tuple[Array, Array]) -> Array:
        a, b = (xp.take(part[0], constant(index, z), axis=-1) for index in (first, second))
        return (a * b / (1 - 1 / moments.n_obs) - entries(correlation, first, second)) * part[1]

    if n <= 2 * len(first) or len(first) > _MOST_ENTRIES:
        return lambda where: _unpacked(effects((z[where, :], sizes[where, :])), scale), n
    roots = _root(sum_over_rows(lambda part: (e := effects(part)).mT @ e, (z, sizes), len(first)))
    return lambda where: _unpacked(roots[where, :], scale), len(first)


def incomplete_directions(subject: Subject, rows: Observations) -> tuple[np.ndarray, Directions]:
    """The completed covariance at EM's fixed point, and its directions, on the host.

    A row moves one step of EM by its own completed moments u, and so moves the fixed point by (I − J)⁻¹ u, where
    J is the Jacobian of that step.
    """
    data, n_obs, (restrict, warm, parameters) = rows.incomplete, subject.fit.n_obs, subject.m_step()
    if (p := len(data.scale)) > MAX_INCOMPLETE:
        raise ValueError(
            f"With empty cells the delta method is limited to {MAX_INCOMPLETE} variables. Use `bootstrap`."
        )
    assert subject.moments is not None and rows.empty is not None
    units, (first, second) = outer(data.scale, data.scale), np.triu_indices(p)
    located = subject.moments if warm is None else warm.model
    mean, covariance = (located.mean - data.centre) / data.scale, subject.centre * (1 - 1 / n_obs) / units
    state = pack(*expectation(data, mean, covariance)[:2])
    distinct = np.concatenate([np.arange(p), p + first * p + second])
    moves = _STEP * np.eye(len(distinct))[:, np.concatenate([np.arange(p), p + _positions(p)])]

    def stepped(states: np.ndarray) -> np.ndarray:
        return em_step(restrict, states, (data, warm, parameters))[0][:, distinct]

    pieces = slices(len(distinct), rows.values.size // 4)
    with np.errstate(all="ignore"):
        jacobian = np.concatenate([stepped(state + moves[s]) - stepped(state - moves[s]) for s in pieces]) / (2 * _STEP)
    gram, sizes = 0.0, _row_sizes(rows)
    centred = (rows.values - data.centre) / data.scale - mean
    for where, (z, spreads, cells, _) in conditional_rows(centred, covariance, rows.empty, p * p):
        products = outer(z, z).reshape(len(z), -1) + scatter_sum(cells, spreads.reshape(len(z), -1), p * p) - state[p:]
        effects = np.hstack([z, products])[:, distinct] * sizes[where]
        gram += effects.T @ effects
    roots = np.linalg.solve(np.eye(len(distinct)) - jacobian.T, _root(gram).T).T[:, p:]
    centre = unbiased(state[p:].reshape(p, p) * units, n_obs)
    return centre, (lambda where: unbiased(_unpacked(roots[where], data.scale), n_obs), len(distinct))
