"""Where each row of a parameter table stands in the model's matrices. All of it is worked out once, on the host.

With means, the constant 1 is a last variable and a last factor, on which the intercepts are loadings. A row's value
is in a vector of the table's rows, followed by a zero and a one.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from .._model.parameter_table import COVARIANCE, INTERCEPT, LOADING, ParameterTable, Row


class Directions(NamedTuple):
    """Each parameter moves Σ by c (a b' + b a'), where a and b number the columns of ``Tangents``."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray

    def some(self, where: slice | np.ndarray) -> "Directions":
        return Directions(self.a[where], self.b[where], self.c[where])


class Ends(NamedTuple):
    """What rows connect. A path leads from its ``tail`` to its ``head``. The constant is node p + m."""

    head: np.ndarray
    tail: np.ndarray
    is_path: np.ndarray
    is_covariance: np.ndarray


class Positions(NamedTuple):
    """For each entry of a matrix, its place in the vector of values."""

    loadings: np.ndarray
    higher_order: np.ndarray
    factor_covariances: np.ndarray
    residuals: np.ndarray


class Reflections(NamedTuple):
    """The sets of factors whose signs can change together without breaking a constraint.

    A set has the number of one of its members. The number groups · m stands for none.
    """

    sets: np.ndarray  # (groups · m,): of each factor.
    ends: np.ndarray  # (2, free): a parameter changes its sign if just one of these sets does.
    deciding: np.ndarray  # (p, m): the variables whose total loadings give a factor its sign.


def ends_of(table: ParameterTable, rows: Sequence[Row]) -> Ends:
    lhs, rhs = np.array([row.lhs for row in rows], int), np.array([row.rhs for row in rows], int)
    ops, constant = np.array([row.op for row in rows], str), table.p + table.m
    is_loading, is_covariance = np.isin(ops, LOADING), np.isin(ops, COVARIANCE)
    tail = np.where(is_loading, lhs, np.where(is_covariance, rhs, constant))
    return Ends(np.where(is_loading, rhs, lhs), tail, is_loading | (ops == INTERCEPT), is_covariance)


def directions_of(table: ParameterTable, rows: Sequence[Row]) -> Directions:
    """Thresholds and scale factors are not in Σ, and get c = 0."""
    head, tail, is_path, is_covariance = ends_of(table, rows)
    p, n_variables, n_factors = table.p, table.p + table.has_means, table.m + table.has_means

    def effect(node: np.ndarray) -> np.ndarray:
        return np.where(node < p, node, n_variables + n_factors + node - p)

    b = np.where(is_path, n_variables + tail - p, np.where(is_covariance, effect(tail), 0))
    return Directions(effect(head), b, is_path + is_covariance * np.where(head == tail, 0.5, 1.0))


class Layout:
    def __init__(self, table: ParameterTable) -> None:
        self.table = table
        self.n_variables, self.n_factors = table.p + table.has_means, table.m + table.has_means
        self.ends = ends_of(table, table.rows)
        last_two = np.zeros((table.n_groups, 2))
        self.is_free = np.hstack([table.is_free, last_two])
        self.fixed = np.hstack([table.values, last_two + np.arange(2)])
        self.numbers = np.where(self.is_free, np.hstack([table.numbers, last_two]), table.n_free).astype(int)
        """(groups, rows + 2): each value's place among the free parameters, or one past them."""

        self.is_ever_free = self.is_free.sum(axis=0) > 0
        self.moving = np.flatnonzero(self.is_ever_free)
        """The rows that are free in some group."""
        self.moving_numbers = self.numbers[:, self.moving]
        self.directions = directions_of(table, table.rows).some(self.moving)
        self.is_direct = table.n_groups == 1 and len(self.moving) == table.n_free
        """Whether the moving rows are the free parameters themselves."""

        first = np.unique(self.numbers, return_index=True)[1][: table.n_free]
        self.first_group, self.first_row = np.divmod(first, self.numbers.shape[1])
        """Of each free parameter."""

        # Masks of the rows. A pair is a covariance that is no variance.
        self.is_loading, self.is_intercept = table.has_op(LOADING), table.has_op(INTERCEPT)
        self.is_variance = self.ends.is_covariance & (self.ends.head == self.ends.tail)
        self.is_uniqueness = self.is_variance & (self.ends.head < table.p)
        self.is_pair = self.ends.is_covariance & ~self.is_variance
        self.variance_rows = np.flatnonzero(self.is_variance)[np.argsort(self.ends.head[self.is_variance])]
        """Of each variable, and then each factor."""

    def of_parameters(self, mask: np.ndarray) -> np.ndarray:
        """From a mask of the rows, one of the free parameters."""
        return mask[self.first_row]

    @cached_property
    def is_bounded_loading(self) -> np.ndarray:
        """The loadings of factors whose residual variance is fixed. They would grow without limit in a Heywood case."""
        is_fixed = np.append(self.fixed[0, self.variance_rows] > 0, False)
        return self.is_loading & (self.ends.head >= self.table.p) & is_fixed[self.ends.head]

    @cached_property
    def has_unit_factors(self) -> bool:
        return bool((self.fixed[:, self.variance_rows[self.table.p :]] == 1).all()) and not self.table.has_higher_order

    @cached_property
    def is_scale_free(self) -> bool:
        """Whether it is a plain pattern, whose constraints mean the same in any units of the variables."""
        others = np.delete(self.fixed[:, :-2], self.variance_rows[self.table.p :], axis=1)
        is_plain = self.is_direct and self.has_unit_factors and not self.table.has_means
        return is_plain and not others.any() and bool(self.table.is_free[:, self.is_uniqueness].all())

    @cached_property
    def positions(self) -> Positions:
        (p, m), count, (head, tail, is_path, is_covariance) = self.table.shape, len(self.table.rows), self.ends
        paths, covariances = np.full((2, p + m + 1, p + m + 1), count)
        paths[head[is_path], tail[is_path]] = np.flatnonzero(is_path)
        for first, second in (head, tail), (tail, head):
            covariances[first[is_covariance], second[is_covariance]] = np.flatnonzero(is_covariance)
        variables, factors = np.r_[:p, p + m][: self.n_variables], np.arange(p, p + self.n_factors)
        loadings, residuals = paths[np.ix_(variables, factors)], covariances[np.ix_(variables, variables)]
        loadings[p:, m:] = covariances[-1, -1] = count + 1
        between = np.ix_(factors, factors)
        return Positions(loadings, paths[between], covariances[between], residuals)

    @cached_property
    def depth(self) -> int:
        """The length of the longest chain of paths among the factors, the constant included."""
        links = np.append(self.is_ever_free | self.fixed.any(axis=0), False)[self.positions.higher_order]
        chains, depth = links, 0
        while chains.any():
            chains, depth = chains @ links, depth + 1
        return depth

    @cached_property
    def descendants(self) -> np.ndarray:
        """(p, m): the variables that each factor reaches, directly or through other factors."""
        reached = self.table.loadings
        for _ in range(self.depth):
            reached = reached | reached @ self.table.paths[self.table.p :]
        return reached

    @cached_property
    def first_indicators(self) -> np.ndarray:
        """(p, m): one at the variable that each factor's first loadings lead to."""
        (p, m), first = self.table.shape, dict[int, int]()
        for factor, op, indicator in self.table.nonzero_rows:
            if op == LOADING:
                first.setdefault(factor, indicator)
        mask = np.zeros((p, m))
        for factor, node in first.items():
            while node >= p:
                node = first.get(node, 0)
            mask[node, factor - p] = 1
        return mask

    def _tied_factors(self) -> np.ndarray:
        """(groups · m,): a number that is shared by the factors that have a loading in common."""
        (p, m), sets = self.table.shape, np.arange(self.table.n_groups * self.table.m)
        groups, rows = np.nonzero(self.table.is_free & self.is_loading)
        owners: dict[int, int] = {}
        for factor, number in zip(groups * m + self.ends.tail[rows] - p, self.numbers[groups, rows], strict=True):
            if (owner := owners.setdefault(number, factor)) != factor:
                sets[sets == sets[factor]] = sets[owner]
        return sets

    @cached_property
    def reflections(self) -> Reflections:
        (p, m), sets = self.table.shape, self._tied_factors()
        of_nodes = np.pad(sets.reshape(-1, m), [(0, 0), (p, 1)], constant_values=(none := len(sets)))
        ends = np.stack([of_nodes[:, self.ends.head], of_nodes[:, self.ends.tail]])
        ends = np.where(ends[0] == ends[1], none, ends)
        own = ends[:, self.first_group, self.first_row]
        # A value that is fixed, or equal to another, stops the sets that would change it alone.
        follows = np.pad(own, [(0, 0), (0, 1)], constant_values=none)[:, self.numbers[:, :-2]]
        both = np.concatenate([ends, follows])[:, self.table.is_free | (self.fixed[:, :-2] != 0)]
        stopped = both[(both == both[:, None]).sum(axis=0) == 1]
        deciding = self.first_indicators if self.table.by_first_loading else np.ones((p, m))
        return Reflections(sets, np.where(np.isin(own, stopped), none, own), deciding)


layout_of = lru_cache(maxsize=64)(Layout)
