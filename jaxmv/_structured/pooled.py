"""Algebra with a Hessian that is a sum over groups, each group's term being between its own moving rows.

Most parameters belong to one group, and meet the other groups only through the shared ones. With many groups they
are eliminated within each, which leaves the Schur complement between the shared ones. Time and memory then grow in
proportion to the number of groups.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, diagonal, epsilon, eye, largest, namespace, outer, take, total
from .._arrays.linalg import eigh, inverse, inverse_factor
from .._arrays.members import for_members
from .._solvers.directions import newton, restricted
from .layout import Layout
from .matrices import MAX_PARAMETERS, by_pair_of_parameters, by_parameter, entries, pair_sums, with_zero

# Free parameters, and groups, up to which the whole matrix was measured to be as quick.
_WHOLE_UP_TO, _FEW_GROUPS = 300, 3


class Partition(NamedTuple):
    """Of the moving rows. A row is tied if, in any group, its parameter stands somewhere else too."""

    own: np.ndarray
    tied: np.ndarray
    shared: np.ndarray  # The parameters of the tied rows, and then one past all, which stands for a fixed value.
    places: np.ndarray  # (groups, tied): among the shared.
    order: np.ndarray  # Of the moving rows, among the own followed by the tied.


@lru_cache(maxsize=64)
def partition_of(layout: Layout) -> Partition | None:
    """None if the whole matrix serves as well."""
    numbers, count = layout.moving_numbers, layout.table.n_free
    if count <= (MAX_PARAMETERS if layout.table.n_groups <= _FEW_GROUPS else _WHOLE_UP_TO):
        return None
    is_tied = ((np.bincount(numbers.ravel())[numbers] > 1) & (numbers < count)).any(axis=0)
    own, tied = np.flatnonzero(~is_tied), np.flatnonzero(is_tied)
    shared = np.union1d(numbers[:, tied], [count])
    places = np.searchsorted(shared, numbers[:, tied])
    return Partition(own, tied, shared, places, np.argsort(np.r_[own, tied])) if len(own) else None


def by_row(layout: Layout, x: Array) -> Array:
    """(..., groups, moving), from a number for each free parameter. It is zero where a row is fixed."""
    return x[..., None, :] if layout.is_direct else take(with_zero(x), layout.moving_numbers, -1)


def unit_of(layout: Layout, terms: Array, least: float = 0.0) -> Array:
    """(..., groups, moving): what gives the sum of ``terms`` a unit diagonal, wherever that is over the ``least``."""
    xp, own = namespace(terms), by_parameter(layout, diagonal(terms))
    return by_row(layout, 1 / xp.sqrt(xp.where(own > least, own, 1.0)))


def _between(matrix: Array, places: np.ndarray) -> Array:
    """(..., groups, k, k): the entries of a ``matrix`` between each group's ``places`` (groups, k)."""
    return entries(matrix, places[:, :, None], places[:, None, :])


class Elimination(NamedTuple):
    """Of each group's term [[A, B], [B', C]], with the own rows first."""

    partition: Partition
    own_inverse: Array  # A⁻¹.
    slopes: Array  # A⁻¹B.
    complement: Array  # The groups' C − B'A⁻¹B, summed between the shared parameters.

    @classmethod
    def of(cls, partition: Partition, terms: Array, free: Array, invert: Callable[[Array], Array]) -> "Elimination":
        """The own rows that are not ``free`` (..., groups, moving) have zeros in A⁻¹."""
        own, tied = partition.own, partition.tied
        of_own, is_free = take(terms, own, -2), take(free, own, -1)
        crossed, kept = take(of_own, tied, -1), as_float(is_free, terms)
        own_inverse = invert(restricted(take(of_own, own, -1), is_free)) * outer(kept, kept)
        slopes = own_inverse @ crossed
        left = take(take(terms, tied, -2), tied, -1) - crossed.mT @ slopes
        return cls(partition, own_inverse, slopes, pair_sums(partition.places, left, len(partition.shared)))

    def following(self, change: Array) -> Array:
        """How the moving rows follow ``change`` (..., groups, tied, k) in the tied ones, at the least cost."""
        return take(namespace(change).concat([-self.slopes @ change, change], axis=-2), self.partition.order, -2)

    def of_own(self, a: Array, axis: int) -> Array:
        """With an ``axis`` of the own rows, spread over the moving rows."""
        xp, places = namespace(a), np.minimum(self.partition.order, len(self.partition.own))
        return take(xp.concat([a, xp.zeros_like(take(a, np.zeros(1, int), axis))], axis=axis), places, axis)


def _absolute_inverse(matrices: Array) -> Array:
    """As in ``newton``, a matrix that is not positive definite gets its absolute eigenvalues."""
    xp = namespace(matrices)
    factor = inverse_factor(flat := xp.reshape(matrices, (-1, *matrices.shape[-2:])))

    def reflected(some: Array) -> Array:
        values, vectors = eigh(some)
        sizes = xp.abs(values) + epsilon(values) ** 0.75 * largest(values)[..., None]
        return (vectors / sizes[..., None, :]) @ vectors.mT

    return xp.reshape(for_members(~xp.isfinite(total(factor)), reflected, flat, factor.mT @ factor), matrices.shape)


def newton_step(layout: Layout, terms: Array, gradient: Array, free: Array) -> Array:
    """``newton`` for the Hessian of these ``terms`` (..., groups, moving, moving), whose diagonal is of order one."""
    if (partition := partition_of(layout)) is None:
        return newton(by_pair_of_parameters(layout, terms), gradient, free)
    xp, is_free = namespace(gradient), with_zero(as_float(free, gradient))
    parts = Elimination.of(partition, terms, take(is_free, layout.moving_numbers, -1) > 0, _absolute_inverse)
    pull = take(by_row(layout, gradient), partition.own, -1)[..., None]
    passed_on = xp.concat([xp.zeros_like(pull), parts.slopes.mT @ pull], axis=-2)[..., 0]
    reduced = with_zero(gradient - by_parameter(layout, take(passed_on, partition.order, -1)))
    shared = newton(parts.complement, take(reduced, partition.shared, -1), take(is_free, partition.shared, -1) > 0)
    steps = parts.following(take(shared, partition.places, -1)[..., None]) - parts.of_own(parts.own_inverse @ pull, -2)
    return entries(steps[..., 0], layout.first_group, np.searchsorted(layout.moving, layout.first_row))


def inverse_by_group(layout: Layout, terms: Array, ridge: float) -> Array:
    """The inverse of the sum of ``terms``, between each group's moving rows. It is zero where a row is fixed.

    The ``ridge`` is a share of the diagonal. It keeps a parameter without information from spoiling the others.
    """
    numbers, unit = layout.moving_numbers, unit_of(layout, terms)
    terms = terms * outer(unit, unit)

    def invert(matrix: Array) -> Array:
        return inverse(matrix + ridge * eye(matrix.shape[-1], matrix))

    if layout.is_direct:
        between = invert(terms)
    elif (partition := partition_of(layout)) is None:
        between = _between(invert(pair_sums(numbers, terms, layout.table.n_free + 1)), numbers)
    else:
        parts = Elimination.of(partition, terms, unit > 0, invert)
        of_shared = parts.following(parts.following(_between(invert(parts.complement), partition.places)).mT)
        between = of_shared + parts.of_own(parts.of_own(parts.own_inverse, -1), -2)
    return between * outer(unit, unit)
