"""A measurement model as a table of parameters, in which equality is a shared number."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .woodbury import Pairs

LOADING, COVARIANCE, INTERCEPT, THRESHOLD, SCALE = "=~", "~~", "~1", "|", "~*~"
FIXED = -1


class Row(NamedTuple):
    """One parameter, in lavaan's notation. The p variables are numbered first, and then the m factors.

    A covariance has ``lhs <= rhs``. A threshold's ``rhs`` counts from zero. An intercept's or a scale's is its ``lhs``.
    """

    lhs: int
    op: str
    rhs: int

    @property
    def is_variance(self) -> bool:
        return self.op == COVARIANCE and self.lhs == self.rhs


@dataclasses.dataclass(frozen=True)
class ParameterTable:
    """Every group has the same ``rows``. A parameter that has no row is zero."""

    p: int
    m: int
    rows: tuple[Row, ...]
    numbers: tuple[tuple[int, ...], ...]  # For each group and row: its place among the free parameters, or FIXED.
    values: tuple[tuple[float, ...], ...]  # For each group and row: its fixed value, or zero.
    by_first_loading: bool = False  # Whether a factor's first loading is made positive, and not the sum of them.

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    __getstate__ = _fields  # The hash of text differs between processes.

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(self._fields().values()))

    def __hash__(self) -> int:
        return self._hash

    @property
    def shape(self) -> tuple[int, int]:
        return self.p, self.m

    @property
    def n_groups(self) -> int:
        return len(self.numbers)

    @cached_property
    def n_free(self) -> int:
        return max(map(max, self.numbers)) + 1

    @cached_property
    def has_means(self) -> bool:
        return any(row.op == INTERCEPT for row in self.rows)

    @cached_property
    def ordinal(self) -> frozenset[int]:
        """The variables that have thresholds. Their scale factors determine their residual variances."""
        return frozenset(row.lhs for row in self.rows if row.op == THRESHOLD)

    @cached_property
    def is_ordinal(self) -> np.ndarray:
        """(p,)."""
        return np.isin(np.arange(self.p), list(self.ordinal))

    def has_op(self, op: str) -> np.ndarray:
        """A mask of the rows."""
        return np.array([row.op == op for row in self.rows])

    @cached_property
    def is_free(self) -> np.ndarray:
        """(groups, rows)."""
        return np.array(self.numbers) != FIXED

    @cached_property
    def is_derived(self) -> np.ndarray:
        """(rows,): those that are solved for like free parameters, though the others determine them."""
        return np.array([row.is_variance and row.lhs in self.ordinal for row in self.rows])

    @cached_property
    def nonzero_rows(self) -> tuple[Row, ...]:
        used = (self.is_free | (np.array(self.values) != 0)).any(axis=0)
        return tuple(row for row, is_used in zip(self.rows, used, strict=True) if is_used)

    @cached_property
    def paths(self) -> np.ndarray:
        """(p + m, m): where a variable, or a factor, has a loading on a factor."""
        mask = np.zeros((self.p + self.m, self.m), bool)
        for factor, op, indicator in self.nonzero_rows:
            if op == LOADING:
                mask[indicator, factor - self.p] = True
        return mask

    @property
    def loadings(self) -> np.ndarray:
        """(p, m): where a variable has a loading."""
        return self.paths[: self.p]

    @property
    def has_higher_order(self) -> bool:
        return bool(self.paths[self.p :].any())

    @cached_property
    def oblique(self) -> bool:
        """Whether any factors may correlate."""
        covary = any(op == COVARIANCE and self.p <= lhs < rhs for lhs, op, rhs in self.nonzero_rows)
        return covary or self.has_higher_order

    @cached_property
    def pairs(self) -> Pairs:
        """Of variables whose residuals covary."""
        return tuple((lhs, rhs) for lhs, op, rhs in self.nonzero_rows if op == COVARIANCE and lhs < rhs < self.p)

    @cached_property
    def with_means(self) -> "ParameterTable":
        """The same model. If it had no means, its variables' intercepts become its last p free parameters."""
        if self.has_means:
            return self
        p, m, q = self.p, self.m, self.n_free
        rows = (*self.rows, *(Row(node, INTERCEPT, node) for node in range(p + m)))
        numbers = (*self.numbers[0], *range(q, q + p), *[FIXED] * m)
        return dataclasses.replace(self, rows=rows, numbers=(numbers,), values=((*self.values[0], *[0.0] * (p + m)),))
