"""The unbiased Eckart–Young loss of a batch, and its gradient.

The n centred rows of m views have k units each. Sᵢⱼ = Zᵢ'Zⱼ are their k×k cross-products. For one row, g is the m×m
matrix of the inner products of its outputs, and G is the sum of g over the rows, so that Gᵢⱼ = tr Sᵢⱼ.

The loss is −2 tr C + ‖V‖². The sample covariance estimates C without bias. For ‖V‖², let D(a, b) be the covariance
of rows a and b alone, summed over the views. Then tr D(a, b) D(c, d) is unbiased for any four different rows, and its
mean over all such choices is

    [(n² − 3n + 1) ‖Σᵢ Sᵢᵢ‖² + ‖G‖² + Σᵢⱼ tr(Sᵢⱼ Sᵢⱼ) − n(n − 1) Σ‖g‖²] / [n(n − 1)(n − 2)(n − 3)].

``torch.compile`` traces ``Products.of`` and ``loss``. It cannot follow the package's look-up of namespaces, so these
are handed theirs, and call only what ``torch`` spells as the array API does.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._arrays.arrays import Array, column_sums, eye, namespace, small_product


class _Coefficients(NamedTuple):
    """Of the terms of the loss."""

    covariance: float  # Of the entries of G off its diagonal.
    within: float  # Of ‖Σᵢ Sᵢᵢ‖².
    between: float  # Of ‖G‖² and of Σᵢⱼ tr(Sᵢⱼ Sᵢⱼ).
    by_row: float  # Of Σ‖g‖².


def _coefficients(n: int) -> _Coefficients:
    by_row = 1 / (n - 2) / (n - 3)
    between = by_row / n / (n - 1)
    return _Coefficients(-2 / (n - 1), (n * n - 3 * n + 1) * between, between, -by_row)


class Products(NamedTuple):
    rows: Array  # (..., n, m k), centred.
    blocks: Array  # (..., m, k, m, k): each Sᵢⱼ.
    transposed: Array  # The same of each Sᵢⱼ'.
    within: Array  # Σᵢ Sᵢᵢ.
    by_row: Array  # (..., n, m, m): each g.
    traces: Array  # G.

    @staticmethod
    def of(xp: Any, views: Sequence[Array]) -> "Products":
        """Of views with one shape and dtype."""
        m, (*batch, n, k) = len(views), views[0].shape
        rows = xp.concat(views, axis=-1)
        rows = rows - xp.sum(rows, axis=-2, keepdims=True) / n
        blocks = xp.reshape(rows.mT @ rows, (*batch, m, k, m, k))
        transposed = xp.moveaxis(blocks, (-3, -1), (-1, -3))
        within = blocks[..., 0, :, 0, :]
        for i in range(1, m):
            within = within + blocks[..., i, :, i, :]
        outputs = xp.reshape(rows, (*batch, n, m, k))
        by_row = outputs @ outputs.mT
        return Products(rows, blocks, transposed, within, by_row, xp.sum(by_row, axis=-3))


def loss(xp: Any, products: Products) -> Array:
    rows, blocks, transposed, within, by_row, traces = products
    of = _coefficients(rows.shape[-2])
    covariances = xp.sum(traces, axis=(-2, -1)) - sum(traces[..., i, i] for i in range(traces.shape[-1]))
    between = xp.sum(traces * traces, axis=(-2, -1)) + xp.sum(blocks * transposed, axis=(-4, -3, -2, -1))
    return (
        of.covariance * covariances
        + of.within * xp.sum(within * within, axis=(-2, -1))
        + of.between * between
        + of.by_row * xp.sum(by_row * by_row, axis=(-3, -2, -1))
    )


def gradient(products: Products) -> Array:
    """In the views side by side, by one product with the rows. Autodiff would take two."""
    rows, blocks, transposed, within, by_row, traces = products
    xp, (*batch, n, width), (m, k) = namespace(rows), rows.shape, blocks.shape[-2:]
    of, same_view = _coefficients(n), eye(m, rows)
    in_blocks = (
        4 * of.between * transposed + same_view[:, None, :, None] * (4 * of.within * within)[..., None, :, None, :]
    )
    # G is the sum of every g, so its part joins theirs.
    in_traces = 2 * of.covariance * (1 - same_view) + 4 * of.between * traces
    in_by_row = 4 * of.by_row * by_row + in_traces[..., None, :, :]
    in_rows = xp.reshape(small_product(in_by_row, xp.reshape(rows, (*batch, n, m, k))), rows.shape)
    in_rows += rows @ xp.reshape(in_blocks, (*batch, width, width))
    in_rows -= column_sums(in_rows) / n
    return in_rows


def by_view(side_by_side: Array, n_views: int) -> list[Array]:
    k = side_by_side.shape[-1] // n_views
    return [side_by_side[..., i * k : (i + 1) * k] for i in range(n_views)]


def loss_and_gradients(*views: Array) -> tuple[Array, Callable[[], list[Array]]]:
    """In the form that ``with_gradient`` takes."""
    xp = namespace(views[0])
    products = Products.of(xp, views)
    return loss(xp, products), lambda: by_view(gradient(products), len(views))
