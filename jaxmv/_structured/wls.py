"""The estimators that fit thresholds, means and covariances by weighted least squares, and what their fits keep."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array
from .._arrays.records import record, static, updated
from .._exploratory.exploratory import Exploratory
from .._exploratory.extraction import METHODS
from .._input.checks import Names
from .._model.estimator import Estimator
from .._model.parameter_table import ParameterTable
from .confirmatory import Confirmatory
from .identification import check_identified, check_size, check_width
from .specification import Specification, table_of, unrotated_table, with_categories
from .wls_search import WeightedSample

WLS = ("dwls", "uls")
_ABSENT: Any = None

Codes = tuple[tuple[float, ...], ...]
"""The sorted codes of each column's categories; none for a continuous column."""


def binary_codes(is_ordinal: Iterable[object]) -> Codes:
    """They mark the ordinal columns until the rows are read."""
    return tuple((0.0, 1.0) * bool(each) for each in is_ordinal)


class Statistic(NamedTuple):
    """A sum of weighted squares, with its distribution if the model holds: Σ λ χ²(1) for the eigenvalues λ of UV."""

    value: Array
    trace: Array  # Σ λ, its mean.
    trace_of_square: Array  # Σ λ², half its variance.


class WLSInternals(NamedTuple):
    """Of one fit with all its groups. The parameters are those of the estimator's ``table``."""

    values: Array  # In the data's units.
    target: WeightedSample = _ABSENT  # This and the rest are None for a resample.
    movable: Array = _ABSENT  # A mask of the parameters that are not derived, on a floor, or pinned at zero.
    information: Array = _ABSENT  # D'WD, in the data's units.
    model: Statistic = _ABSENT
    corrected: Statistic = _ABSENT  # The model's, for a small sample and for heavy tails.
    baseline: Statistic = _ABSENT  # Of uncorrelated variables.
    srmr: Array = _ABSENT
    inflation: Array = _ABSENT  # Of the correlations' variances, by heavy tails.


def _beyond_the_margins(table: ParameterTable, categories: tuple[int, ...]) -> int:
    """A derived variance counts, as does the unit variance that it fits."""
    return table.n_free - table.n_groups * sum(max(size - 1, 1) for size in categories)


@record
class ConfirmatoryWLS(Confirmatory):
    """Its ``pattern`` is for binary columns, and is not checked, until it is told the codes of its rows."""

    specification: Specification = static()
    factors: tuple[str, ...] = static()
    method: str = static()
    codes: Codes = static()

    @property
    def categories(self) -> tuple[int, ...]:
        return tuple(map(len, self.codes))

    @property
    def table(self) -> ParameterTable:
        return self.pattern

    def for_codes(self, codes: Codes, names: Names) -> "ConfirmatoryWLS":
        specification = with_categories(self.specification, tuple(map(len, codes)), names)
        check_identified(table := table_of(specification).with_means, self.factors, names, by_group=False)
        return updated(self, codes=codes, pattern=table)

    def n_parameters(self, p: int) -> int:
        return _beyond_the_margins(self.pattern, self.categories)

    def describe(self) -> str:
        return super().describe().replace(METHODS["ml"].title, METHODS[self.method].title)


@record
class ExploratoryWLS(Exploratory):
    """Its ``solve``, which sees only moments, is minres. That is the start of a fit of the rows."""

    codes: Codes = static(default=())

    @property
    def categories(self) -> tuple[int, ...]:
        return tuple(map(len, self.codes))

    @property
    def scoring(self) -> str:
        return "restricted"

    @property
    def table(self) -> ParameterTable:
        return unrotated_table(len(self.categories), self.m, self.categories).with_means

    def for_codes(self, codes: Codes, names: Names) -> "ExploratoryWLS":
        check_width(len(codes), by_pairs=True)
        check_size((estimator := updated(self, codes=codes)).table, by_group=False)
        return estimator


AnyWLS = ConfirmatoryWLS | ExploratoryWLS


def as_wls(estimator: Estimator) -> AnyWLS:
    assert isinstance(estimator, AnyWLS)
    return estimator


def degrees_of_freedom(estimator: AnyWLS) -> int:
    p = len(estimator.codes)
    return estimator.n_groups * p * (p + 1) // 2 - estimator.n_parameters(p)


def echelon(loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same factors, turned to have m(m − 1)/2 zeros in the rows that best tell them apart; and a mask of those."""
    from scipy.linalg import qr

    turn, _, order = qr(loadings.T, mode="economic", pivoting=True)
    is_zero = np.argsort(order)[:, None] < np.arange(loadings.shape[1])
    return np.where(is_zero, 0.0, loadings @ turn), is_zero
