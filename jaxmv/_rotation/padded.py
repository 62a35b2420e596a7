"""Rotation of loadings in which rows of zeros only hold the places of ignored variables.

Such rows stay zero under any rotation, and most criteria do not notice them. The rest count their rows: the orthomax
family and oblimin. The count is read from the loadings, so that the members of a batch may differ in it.
"""

from typing import Any

from .._arrays.arrays import Array, as_float, at_least, column_sums, namespace, total
from .._arrays.records import record, static
from .criteria import CrawfordFerguson, Criterion, Geomin, Oblimin, Orthomax, Target

_MARK = 1e-30  # Lost in rounding beside any real loading, and still a float32 number.


def marked(loadings: Array, varies: Array | None) -> Array:
    """With no row of zeros for a variable in the mask ``varies``, as an L1 penalty can leave one."""
    return loadings + (_MARK if varies is None else _MARK * as_float(varies, loadings)[..., None])


def _zero_rows(loadings: Array) -> Array:
    """Ones for them, as a column."""
    return as_float(namespace(loadings).all(loadings == 0, axis=-1, keepdims=True), loadings)


def _n_variables(loadings: Array) -> Array:
    """(..., 1, 1)."""
    return at_least(column_sums(1 - _zero_rows(loadings)), 1.0)


@record
class _Padded(Criterion):
    criterion: Any
    is_oblique: bool = static()

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        own, p = self.criterion, _n_variables(loadings)
        if isinstance(own, Oblimin):
            return Oblimin(own.gamma * loadings.shape[-2] / p).value_and_gradient(loadings)
        kappa = own.kappa(p, loadings.shape[-1])
        if not own.turns_pairs(self.is_oblique):
            return CrawfordFerguson(kappa).value_and_gradient(loadings)
        squares = loadings * loadings
        weights = kappa * column_sums(squares) - squares
        return total(squares * weights) / 4, loadings * weights


@record
class _PaddedOrthomax(_Padded, Orthomax):
    """Rotated orthogonally, so that it is searched by turning pairs."""


def skipping_zeros(criterion: Criterion, oblique: bool) -> Criterion:
    """The criterion to search with."""
    if isinstance(criterion, Orthomax) and criterion.turns_pairs(oblique):
        return _PaddedOrthomax(criterion, oblique)
    return _Padded(criterion, oblique) if isinstance(criterion, Orthomax | Oblimin) else criterion


def value_skipping_zeros(criterion: Criterion, oblique: bool, loadings: Array) -> Array:
    """A row of zeros adds a constant to geomin, and to the distance from a target."""
    xp, value = namespace(loadings), skipping_zeros(criterion, oblique)(loadings)
    if isinstance(criterion, Geomin):
        return value - criterion.epsilon * total(_zero_rows(loadings))
    if isinstance(criterion, Target):
        return value - total(_zero_rows(loadings) * xp.where(xp.isnan(criterion.target), 0.0, criterion.target) ** 2)
    return value


def kappa_for(criterion: Orthomax, factors: Array) -> Any:
    """For loadings that are transposed, (..., m, p)."""
    m, p = factors.shape[-2:]
    if isinstance(criterion, _PaddedOrthomax):
        return criterion.criterion.kappa(_n_variables(factors.mT), m)
    return criterion.kappa(p, m)
