"""``cca_loss``: the deep CCA objective (Andrew, Arora, Bilmes and Livescu, 2013)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, diagonal, epsilon, eye, full, namespace, outer, total
from .._arrays.control import on_any_sharding, when
from .._arrays.derivatives import stop_gradient, with_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse_factor
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.tables import check_paired, read_quietly, table_problems
from .._solvers.matrix_functions import partial_polar, reciprocal_root, widened
from .arguments import check_two_rows, n_pairs, read_shrinkage

_ROUGH = 1e-5  # Rounding times the largest variance inflation. The gradient is off by some ten times that.


class _Block(NamedTuple):
    """Centred rows X, with the metric M = (X'X) ∘ kept and a whitener W of it, which is zero for a dead unit."""

    rows: Array
    between: Array  # X'X without its diagonal.
    kept: Array  # One on the diagonal, and one minus the shrinkage off it.
    whitener: Array

    @classmethod
    def of(cls, block: Array, shrinkage: Array) -> "_Block":
        xp, (n, p) = namespace(block), block.shape[-2:]
        rows = block - stop_gradient(block[..., :1, :])  # Exactly zero for a dead unit.
        rows -= full((1, n), 1 / n, rows) @ rows
        products, identity = rows.mT @ rows, eye(p, rows)
        squares, apart = diagonal(products), 1 - identity
        alive = stop_gradient(squares) > float(xp.finfo(rows.dtype).smallest_normal) ** 0.5
        inverse_sd = reciprocal_root(squares, alive)
        between = products * apart
        factor = inverse_factor(widened(identity + between * outer(inverse_sd * (1 - shrinkage[..., 0]), inverse_sd)))
        whitener = xp.astype(factor, rows.dtype, copy=False).mT * inverse_sd[..., None]

        def again() -> Array:
            """Whitened rows show the small eigenvalues that were rounding in X'X."""
            scores, lengths = rows @ whitener, (whitener.mT * squares[..., None, :]) @ whitener
            metric = (1 - shrinkage) * (scores.mT @ scores) + shrinkage * lengths
            dead = identity * as_float(~alive, rows)[..., None, :]
            return whitener @ inverse_factor(metric + dead).mT

        inflation = xp.max(xp.sum(stop_gradient(factor) ** 2, axis=-2), axis=-1)
        whitener = when(inflation * epsilon(rows) > _ROUGH, again, whitener)
        return cls(rows, between, 1 - shrinkage * apart, whitener)

    def gradients(self, other: "_Block", whitened: Array, polar: Array) -> tuple[Array, Array]:
        """Of the loss, in this block's rows and in its shrinkage."""
        weights = self.whitener @ polar
        in_metric = self.whitener @ whitened @ weights.mT
        in_rows = self.rows @ (in_metric * self.kept)
        in_rows -= other.rows @ (other.whitener @ weights.mT)
        return in_rows, total(in_metric * self.between)[..., None, None] / -2


def _loss_and_gradients(k: int, x: Array, y: Array, x_shrinkage: Array, y_shrinkage: Array) -> tuple[Array, Callable]:
    """With T = Wx' X'Y Wy = U S V' and P = U V' over the leading pairs, the loss is −tr(P'T).

    Its gradient is −Wx P Wy' in X'Y, and Wx T P' Wx' / 2 in the metric of X.
    """
    first, second = _Block.of(x, x_shrinkage), _Block.of(y, y_shrinkage)
    # The rows themselves are whitened. In their cross-product, rounding would grow by 1 / c, not by its root.
    whitened = (first.rows @ first.whitener).mT @ (second.rows @ second.whitener)
    polar = partial_polar(whitened, k)

    def gradients() -> tuple[Array, ...]:
        of_x, of_y = first.gradients(second, whitened, polar), second.gradients(first, whitened.mT, polar.mT)
        return of_x[0], of_y[0], of_x[1], of_y[1]

    return -total(polar * whitened), gradients


@kernel
def _loss(x: Array, y: Array, shrinkage: tuple[Any, Any], *, k: int) -> Array:
    zero = full((1, 1), 0.0, x)
    loss = partial(with_gradient, partial(_loss_and_gradients, k))
    return on_any_sharding(loss, x, y, *(zero + c for c in shrinkage))


def _too_few_rows(n: int, p: int, q: int) -> list[str]:
    """What to warn of, if the units fill the space of the rows.

    Shrinkage is no cure: with 16 + 16 units in 16 rows, noise scores 94% of what equal blocks do at 0.1, and 78% at 1.
    """
    if p + q < n:
        return []
    return [
        f"`x` and `y` have {p:,} and {q:,} units in {n:,} rows, so some combinations of them correlate perfectly "
        "whatever they hold, and `cca_loss` rewards noise. Use `multiview_loss`, which is unbiased in small batches, "
        f"or batches of many more than {p + q:,} rows."
    ]


def cca_loss(x: Any, y: Any, n_components: int | None = None, *, shrinkage: Any = 1e-4) -> Array:
    """Minus the sum of the leading regularised canonical correlations of two batches of outputs (..., n, units).

    They are the singular values of Mx^(−1/2) Rxy My^(−1/2), where M = (1 − c) R + c I for the shrinkage c.

    Value and gradient stay finite in float32, at tied correlations and with dead units. ``shrinkage`` is as for
    ``cca``. A NaN in the input gives NaN, so that a training loop need not wait on a check.

    A batch overstates its correlations, so it needs many more rows than units. This warns where the two blocks
    together have as many units as rows. For small batches, use ``multiview_loss``.

    Args:
        x, y: (..., n, p) and (..., n, q), with the same rows.
        n_components: How many correlations to sum; by default, all.
        shrinkage: From 0 to 1, or a pair for x and y.

    Returns:
        The loss, of shape (...), in the input's array library.

    Examples:
        >>> marks = mv.datasets.exam_marks().values
        >>> print(mv.cca_loss(marks[:, :2], marks[:, 2:], 1).round(3))
        -0.663

    References:
        Andrew, Arora, Bilmes and Livescu (2013), Deep canonical correlation analysis. ICML.
    """
    shrinkage = read_shrinkage(shrinkage)
    first, second = read_quietly(x, "x", vector="column"), read_quietly(y, "y", vector="column")
    check_paired(x=first, y=second)
    checks.batch_shape(x=first.shape[:-2], y=second.shape[:-2])
    checks.square_limit(max(first.shape[-1], second.shape[-1]), "`cca` takes wide blocks.", checks.MAX_WHITENED)
    check_two_rows(first)
    k = n_pairs(n_components, min(first.shape[-1], second.shape[-1]))
    problems = table_problems(x, first, "x") + table_problems(y, second, "y")
    checks.warn(problems + _too_few_rows(first.shape[-2], first.shape[-1], second.shape[-1]))
    with Workspace(first.values, second.values, also=shrinkage, own_dtype=True) as work:
        return work.give(_loss(work.array(first.values), work.array(second.values), work.take(shrinkage), k=k))
