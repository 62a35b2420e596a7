"""The metrics M of two blocks of columns and their cross-product C, held as matrices or known through rows.

Weights are columns (..., p, count). Side 0 is the first block, and side 1 the second.
Products are taken transposed, which leaves each column in one run of memory: NumPy is slow along a short axis.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._arrays.arrays import Array, as_float, column_products, diagonal, eye, namespace
from .._arrays.derivatives import stop_gradient
from .._arrays.linalg import inverse_factor, solve


def columns_at(matrix: Array, index: Array) -> Array:
    """The columns of each member at its own positions (..., count)."""
    xp = namespace(matrix)
    if index.ndim == 1:
        return xp.take(matrix, index, axis=-1)
    index = xp.broadcast_to(index[..., None, :], (*matrix.shape[:-1], index.shape[-1]))
    return xp.take_along_axis(matrix, index, axis=-1)


def first(count: int, order: Array) -> Array:
    """The leading positions of an ``order``, or all if it has fewer."""
    return order[..., : min(count, order.shape[-1])]


def rows_at(matrix: Array, index: Array) -> Array:
    return columns_at(matrix.mT, index).mT


def padded(gram: Array) -> Array:
    """A Gram matrix with ones on the diagonal for its vectors of zeros, so that it has an inverse."""
    return gram + eye(gram.shape[-1], gram) * as_float(diagonal(stop_gradient(gram)) == 0, gram)[..., None, :]


def _without_span(matrix: Array, weights: Array, images: Array) -> Array:
    """``matrix`` times the projection I − W (W'MW)⁻¹ W'M, given ``images`` = MW."""
    return matrix - (matrix @ weights) @ solve(padded(weights.mT @ images), images.mT)


class Matrices(NamedTuple):
    metrics: tuple[Array, Array]
    cross: Array

    @property
    def widths(self) -> tuple[int, int]:
        return self.cross.shape[-2], self.cross.shape[-1]

    @property
    def like(self) -> Array:
        return self.cross

    def metric(self, side: int, weights: Array) -> Array:
        return (weights.mT @ self.metrics[side]).mT

    def pull(self, side: int, other: Array) -> Array:
        """The covariance of this side's columns with the variates of the ``other`` side's weights."""
        return (other.mT @ (self.cross if side else self.cross.mT)).mT

    def preconditioner(self, side: int, ridge: Array) -> Callable[[Array], Array]:
        """The map by (M + ridge I)⁻¹."""
        factor = inverse_factor(self.metrics[side] + ridge * eye(self.widths[side], self.cross))
        return lambda b: factor.mT @ (factor @ b)

    def deflated(self, weights: Sequence[Array]) -> "Matrices":
        """With a cross-product of only what is orthogonal to these weights in their metrics."""
        half = _without_span(self.cross.mT, weights[0], self.metric(0, weights[0])).mT
        return Matrices(self.metrics, _without_span(half, weights[1], self.metric(1, weights[1])))

    def restricted(self, index: Sequence[Array]) -> "Matrices":
        x, y = (rows_at(columns_at(metric, own), own) for metric, own in zip(self.metrics, index, strict=True))
        return Matrices((x, y), rows_at(columns_at(self.cross, index[1]), index[0]))


class Rows(NamedTuple):
    """M = (1 − c) Z'Z + c I, for rows Z and a shrinkage c of shape (..., 1, 1)."""

    rows: tuple[Array, Array]
    shrinkages: tuple[Array, Array]
    remainders: tuple[Array, Array]  # C is the product of these, which are the rows until they are deflated.

    @property
    def widths(self) -> tuple[int, int]:
        return self.rows[0].shape[-1], self.rows[1].shape[-1]

    @property
    def like(self) -> Array:
        return self.rows[0]

    def metric(self, side: int, weights: Array) -> Array:
        z, c = self.rows[side], self.shrinkages[side]
        return ((1 - c) * (z @ weights).mT @ z).mT + c * weights

    def pull(self, side: int, other: Array) -> Array:
        return ((self.remainders[1 - side] @ other).mT @ self.remainders[side]).mT

    def cross_norms(self, side: int) -> Array:
        """For each column, the sum of its squares in C, without forming C."""
        own, other = self.remainders[side], self.remainders[1 - side]
        return column_products(own, other @ other.mT @ own)[..., 0, :]

    def preconditioner(self, side: int, ridge: Array) -> Callable[[Array], Array]:
        """None: wide blocks, once whitened, share every direction."""
        return lambda b: b

    def deflated(self, weights: Sequence[Array]) -> "Rows":
        x, y = (_without_span(self.remainders[side], own, self.metric(side, own)) for side, own in enumerate(weights))
        return self._replace(remainders=(x, y))

    def picked(self, index: Sequence[Array]) -> "Rows":
        x, y, *remainders = map(columns_at, (*self.rows, *self.remainders), (*index, *index))
        return Rows((x, y), self.shrinkages, (remainders[0], remainders[1]))

    def restricted(self, index: Sequence[Array]) -> "Rows | Matrices":
        """Some columns, in whichever form has the cheaper products."""
        return self.picked(index).cheapest()

    def cheapest(self) -> "Rows | Matrices":
        if sum(self.widths) > 4 * self.like.shape[-2]:
            return self
        x, y = ((1 - c) * (z.mT @ z) + c * eye(z.shape[-1], z) for z, c in zip(self.rows, self.shrinkages, strict=True))
        return Matrices((x, y), self.remainders[0].mT @ self.remainders[1])


TwoBlocks = Matrices | Rows
