"""Columns that others determine, such as a full set of dummies or a total, in rows with empty cells.

Their covariance matrix is singular, so the likelihood has no maximum. EM then runs on a basis of the columns, and
the moments of the rest follow linearly.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, constant, namespace, symmetric, to_numpy
from .._arrays.linalg import cholesky, eigh
from .incomplete import Completed, arrange, saturated, singular_share
from .pairwise import observed_margins, pairs_of, pairwise_moments, shared_rows
from .patterns import plan_for
from .sample import standardized

# EM stops short of a singular limit, so its matrix only suggests relations, which the rows then confirm.
_SUSPECT_SHARE = 1e-3  # Of a column's variance that earlier columns leave unexplained.
_ROUNDING = 1e-13  # A smaller share is rounding error, and to divide by it would spoil the later columns.
_SUSPECT_SLOPE = 1e-4  # Standardised.
_SPARE_ROWS = 10  # Beyond its coefficients, on which a relation must hold. With few, discrete columns agree by chance.
_PAIRWISE_NOISE = 3.0  # In units of 1/√n: how far the pairs' differing rows can lift an eigenvalue of zero.
_SETS_TRIED = 8  # For each relation. They bound the work on a matrix that is only noisy.


class Relation(NamedTuple):
    """``x[column] = x @ slopes + intercept``, in every row that shows the columns involved."""

    column: int
    slopes: np.ndarray
    intercept: float


class Basis(NamedTuple):
    """The columns that no relation drops. A relation may use columns that later ones drop."""

    kept: np.ndarray
    relations: list[Relation]


def em_of_columns(x: Array, weights: Array, columns: np.ndarray, planned: bool = True) -> Completed:
    """Saturated EM of some columns. The log-likelihood is for each observation of the whole table."""
    xp = namespace(x)
    x = xp.take(x, constant(columns, x), axis=-1)
    own = weights * as_float(~xp.all(xp.isnan(x), axis=-1), x)
    found = saturated(arrange(x, own, plan_for(x, to_numpy(xp.isnan(x))) if planned else None))
    return found._replace(log_likelihood=found.log_likelihood * xp.sum(own, axis=-1) / xp.sum(weights, axis=-1))


def with_determined_cells(x: Array, relations: list[Relation]) -> Array:
    """Fill each cell that is the only empty one of a relation, so that dropping another of them loses nothing."""
    xp = namespace(x)
    for column, slopes, intercept in relations:
        terms = slopes - np.eye(1, len(slopes), column)[0]
        lacking = xp.isnan(x) & constant(terms != 0, x)
        alone = xp.sum(as_float(lacking, x), axis=-1, keepdims=True) == 1
        rest = xp.where(xp.isnan(x), 0.0, x) @ constant(terms[:, None], x) + intercept
        x = xp.where(lacking & alone, -rest / constant(np.where(terms == 0, 1, terms), x), x)
    return x


def _could_be_chance(table: np.ndarray, weight: float, total: float) -> bool:
    """Whether too few rows, of this ``weight``, stand behind a relation.

    Any k different rows have one in k columns, however often they are repeated. Dummies have no more rows than that,
    but theirs are most of the data, or each is common.
    """
    k = table.shape[1]
    if weight < k + _SPARE_ROWS:
        return True
    return weight < min(total / 2, k * _SPARE_ROWS) and len(np.unique(table, axis=0)) <= k


def _confirmed(x: np.ndarray, weights: np.ndarray, column: int, others: np.ndarray, exact: float) -> Relation | None:
    """The regression of a column on some others, in the rows that show them all, if it leaves no residual."""
    table = x[:, [*others, column]]
    rows = ~np.isnan(table).any(axis=1)
    if _could_be_chance(table[rows], weights[rows].sum(), weights.sum()):
        return None
    mean, scale = table[rows].mean(axis=0), np.nanstd(table, axis=0)
    z = (table[rows] - mean) / scale
    found, _, rank, _ = np.linalg.lstsq(z[:, :-1], z[:, -1], rcond=exact**0.5)
    if not np.sum((z[:, -1] - z[:, :-1] @ found) ** 2) < exact * np.sum(z[:, -1] ** 2):
        return None
    if not (needed := np.abs(found) > exact).all():  # More rows show fewer columns, and it must hold in those too.
        return _confirmed(x, weights, column, others[needed], exact)
    if rank < len(others):
        return None
    slopes = np.zeros(x.shape[1])
    slopes[others] = found * scale[-1] / scale[:-1]
    return Relation(column, slopes, float(mean[-1] - mean[:-1] @ slopes[others]))


def _relations_in(
    covariance: np.ndarray, columns: np.ndarray, x: np.ndarray, weights: np.ndarray, exact: float
) -> list[Relation]:
    """Regress each of the ``columns`` on the independent ones before it, by sweeping their covariance matrix."""
    swept, relations = standardized(covariance)[0], []
    independent = np.zeros(len(columns), bool)
    for j, column in enumerate(columns.tolist()):
        pivot, slopes = swept[j, j], swept[:, j].copy()
        if pivot < _SUSPECT_SHARE:
            others = columns[independent & (np.abs(slopes) > _SUSPECT_SLOPE)]
            if (relation := _confirmed(x, weights, column, others, exact)) is not None:
                relations.append(relation)
                continue
        if pivot > _ROUNDING:
            row = swept[j] / pivot
            swept -= np.outer(slopes, row)
            swept[j], independent[j] = row, True
    return relations


def _relations_by_em(x: np.ndarray, weights: np.ndarray, columns: np.ndarray, exact: float) -> list[Relation]:
    found = em_of_columns(x, weights, columns)
    return [] if found.converged else _relations_in(found.scatter, columns, x, weights, exact)


def _leading(seen: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The first columns in this ``order``, as many as leave more whole rows than columns.

    So few rows only suggest a relation. More show the columns that it involves, and must confirm it.
    """
    whole = np.logical_and.accumulate(seen[:, order], axis=1).sum(axis=0)
    return np.sort(order[whole > np.arange(len(order)) + 1])


def _seen_with_one(seen: np.ndarray, correlation: np.ndarray) -> Iterator[np.ndarray]:
    """For each column, those that all its rows show. A total is usually empty wherever one of its items is."""
    together, complete = seen.T.astype(float) @ seen, np.asarray(seen.all(axis=0))
    sizes = together.diagonal()
    tried = sizes < _SPARE_ROWS
    for column in np.argsort(sizes):
        beside = np.flatnonzero(together[column] == sizes[column])
        if tried[column] or np.sum(~complete[beside]) == 1:
            continue
        yield _leading(seen, beside[np.lexsort((-np.abs(correlation[column, beside]), complete[beside]))])
        tried[beside] |= (sizes[column] >= len(beside) + _SPARE_ROWS) | (sizes[beside] == sizes[column])


def _likely_sets(x: np.ndarray, weights: np.ndarray, blocks: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of columns that enough rows show whole.

    They are all, or each block, or those that one column needs, or those most involved in a low pairwise eigenvalue.
    """
    seen, p = ~np.isnan(x), x.shape[1]
    if (n_whole := seen.all(axis=1).sum()) > p:
        yield np.arange(p)
    if n_whole >= p + _SPARE_ROWS:
        return
    if len(own := np.unique(blocks)) > 1:
        for block in (np.flatnonzero(blocks == number) for number in own):
            yield from (block[chosen] for chosen in _likely_sets(x[:, block], weights, blocks[block]))
    present, _, _, z = observed_margins(x, weights)
    correlation = np.nan_to_num(shared_rows(z, present, weights).correlation)
    yield from _seen_with_one(seen, correlation)
    values, vectors = eigh(correlation)
    low = vectors[:, values < _PAIRWISE_NOISE / len(x) ** 0.5]
    for column in np.argsort(-np.sum(low * low, axis=1))[: _SETS_TRIED * bool(low.size)]:
        yield _leading(seen, np.argsort(-np.abs(low @ low[column])))


def _relations_by_whole_rows(
    x: np.ndarray, weights: np.ndarray, columns: np.ndarray, exact: float, blocks: np.ndarray
) -> list[Relation]:
    for chosen in _likely_sets(x.take(columns, 1), weights, blocks[columns]):
        if len(some := columns[chosen]) < 2:
            continue
        whole = x.compress(~np.isnan(x).take(some, 1).any(axis=1), 0).take(some, 1)
        z = whole - whole.mean(axis=0)
        regular = (cholesky(standardized(z.T @ z)[0]).diagonal() ** 2 > _SUSPECT_SHARE).all()
        if not regular and (found := _relations_in(z.T @ z, some, x, weights, exact)):
            return found
    return []


def find_basis(x: Array, weights: np.ndarray, preferred: np.ndarray, blocks: np.ndarray, *, by_em: bool) -> Basis:
    """Of one concrete table. The ``preferred`` columns are kept before others, and then those with more values.

    ``weights`` are on the scale of counts. Without ``by_em`` the search is quicker, and starts from whole rows:
    those of the table, and of each of the ``blocks``, which has a number for each column.
    """
    exact = singular_share(x)
    search = _relations_by_em if by_em else partial(_relations_by_whole_rows, blocks=blocks)
    x, weights = to_numpy(x)[weights > 0].astype(float), weights[weights > 0].astype(float)
    top, bottom = np.fmax.reduce(x, initial=-np.inf), np.fmin.reduce(x, initial=np.inf)
    if np.isinf(top).any() or (top == bottom).all():  # Nothing can be estimated.
        return Basis(np.arange(len(top)), [])
    order = np.lexsort((weights @ np.isnan(x), ~preferred))
    relations = [Relation(int(j), np.zeros(len(order)), float(top[j])) for j in np.flatnonzero(top == bottom)]
    kept = order[(top != bottom)[order]]
    while more := search(x, weights, kept, exact):
        relations += more
        x, kept = with_determined_cells(x, more), kept[~np.isin(kept, [relation.column for relation in more])]
    return Basis(np.sort(kept), relations)


def coefficients(basis: Basis) -> tuple[np.ndarray, np.ndarray]:
    """The slopes (p, kept) and the intercepts that give every column from those that are kept."""
    p = len(basis.kept) + len(basis.relations)
    slopes, intercepts = np.eye(p)[:, basis.kept], np.zeros(p)
    for relation in reversed(basis.relations):
        slopes[relation.column] = relation.slopes @ slopes
        intercepts[relation.column] = relation.slopes @ intercepts + relation.intercept
    return slopes, intercepts


def _of_all_columns(mean: Array, covariance: Array, basis: Basis) -> tuple[Array, Array]:
    slopes, intercepts = (constant(a, mean) for a in coefficients(basis))
    return (slopes @ mean[..., None])[..., 0] + intercepts, symmetric(slopes @ covariance @ slopes.mT)


def em_on_basis(x: Array, weights: Array, basis: Basis) -> Completed:
    """The likelihood of a singular distribution is infinite."""
    found = em_of_columns(with_determined_cells(x, basis.relations), weights, basis.kept)
    mean, scatter = _of_all_columns(found.mean, found.scatter, basis)
    return found._replace(
        mean=mean, scatter=scatter, log_likelihood=namespace(x).full_like(found.log_likelihood, np.inf)
    )


def pairwise_on_basis(
    x: Array, weights: Array, squares: Array, basis: Basis, unrelated: np.ndarray | None
) -> tuple[Array, Array, Array]:
    """As ``pairwise_moments``, in which columns with different rows would break a relation, and so gain a direction."""
    kept = namespace(x).take(with_determined_cells(x, basis.relations), constant(basis.kept, x), axis=-1)
    own = None if unrelated is None else constant(unrelated[np.ix_(basis.kept, basis.kept)], x)
    mean, covariance, change = pairwise_moments(pairs_of(kept, weights, squares), own)
    return *_of_all_columns(mean, covariance, basis), change
