"""``multiview_loss``: the Eckart–Young loss (Chapman, Wells and Lawry Aguila, 2024).

The n centred rows of m views have k units each. Sᵢⱼ = Zᵢ'Zⱼ are their k×k cross-products. For one row, g is the m×m
matrix of the inner products of its outputs, and G is the sum of g over the rows, so that Gᵢⱼ = tr Sᵢⱼ.

The loss is −2 tr C + ‖V‖². The sample covariance estimates C without bias. For ‖V‖², let D(a, b) be the covariance
of rows a and b alone, summed over the views. Then tr D(a, b) D(c, d) is unbiased for any four different rows, and its
mean over all such choices is

    [(n² − 3n + 1) ‖Σᵢ Sᵢᵢ‖² + ‖G‖² + Σᵢⱼ tr(Sᵢⱼ Sᵢⱼ) − n(n − 1) Σ‖g‖²] / [n(n − 1)(n − 2)(n − 3)].

``torch.compile`` traces ``_Products.of`` and ``_value``. It cannot follow the package's look-up of namespaces, so
these are handed theirs, and call only what ``torch`` spells as the array API does.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._arrays.arrays import Array, column_sums, eye, namespace, small_product
from .._arrays.control import cut, on_any_sharding
from .._arrays.derivatives import with_gradient
from .._arrays.kernels import kernel
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.tables import check_paired
from .arguments import check_several, list_views, read_views, view_label
from .scaling import places

_LEAST_ROWS = 4  # A covariance takes two rows, and an unbiased product of two covariances takes two more.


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


class _Products(NamedTuple):
    rows: Array  # (..., n, m k), centred.
    blocks: Array  # (..., m, k, m, k): each Sᵢⱼ.
    transposed: Array  # The same of each Sᵢⱼ'.
    within: Array  # Σᵢ Sᵢᵢ.
    by_row: Array  # (..., n, m, m): each g.
    traces: Array  # G.

    @staticmethod
    def of(xp: Any, views: Sequence[Array]) -> "_Products":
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
        return _Products(rows, blocks, transposed, within, by_row, xp.sum(by_row, axis=-3))


def _value(xp: Any, products: _Products) -> Array:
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


def _gradient(products: _Products) -> Array:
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


def _loss_and_gradients(*views: Array) -> tuple[Array, Callable[[], Sequence[Array]]]:
    """In the form that ``with_gradient`` takes."""
    xp, where = namespace(views[0]), places([view.shape[-1] for view in views])
    products = _Products.of(xp, views)
    return _value(xp, products), lambda: cut(_gradient(products), where, -1)


@kernel
def _loss(views: list[Array]) -> Array:
    views = namespace(views[0]).broadcast_arrays(*views)
    return on_any_sharding(partial(with_gradient, _loss_and_gradients), *views)


def _check_shapes(views: Sequence[Array]) -> None:
    check_several(len(views))
    n, k = views[0].shape[-2:]
    for number, view in enumerate(views):
        if view.shape[-2] != n:
            raise ValueError(f"`views[0]` has {n:,} rows, but `{view_label(number)}` has {view.shape[-2]:,}.")
        if view.shape[-1] != k:
            raise ValueError(
                f"`views[0]` has {k:,} columns, but `{view_label(number)}` has {view.shape[-1]:,}. The loss pairs "
                "the views' outputs unit by unit, so each needs as many. For the data themselves, use `multiview_cca`."
            )
    if n < _LEAST_ROWS:
        raise ValueError(
            f"The views have {n} row{'s' * (n != 1)}, and an unbiased loss needs at least {_LEAST_ROWS}. "
            "Drop a last batch that is smaller, as with `drop_last=True`."
        )
    if any(view.shape != views[0].shape for view in views):
        shapes = {view_label(number): tuple(view.shape[:-2]) for number, view in enumerate(views)}
        checks.batch_shape(**shapes)
    checks.square_limit(len(views) * k, "Give the views fewer outputs.")


def _plain_tensors(views: Any) -> list[Array] | None:
    """The views, if all are real PyTorch tensors of rows. ``torch.compile`` can trace this, and not ``read_views``."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    if isinstance(views, torch.Tensor) and views.ndim > 2:
        views = views.unbind()
    if not isinstance(views, (list, tuple)) or not views:
        return None
    if not all(
        isinstance(view, torch.Tensor) and view.ndim and view.numel() and not view.is_complex() for view in views
    ):
        return None
    return [view[:, None] if view.ndim == 1 else view for view in views]


def _of_tensors(views: Sequence[Array]) -> Array:
    """Of real tensors with the same rows and units. Half precision is raised to float32."""
    import torch

    dtype = torch.float32
    for view in views:
        dtype = torch.promote_types(dtype, view.dtype if view.is_floating_point() else torch.get_default_dtype())
    if any(view.dtype != dtype or view.shape != views[0].shape for view in views):
        views = torch.broadcast_tensors(*(view.to(dtype) for view in views))
    with torch.autocast(views[0].device.type, enabled=False):
        # The compiler makes its own backward pass.
        if not torch.compiler.is_compiling() and any(view.requires_grad for view in views):
            return with_gradient(_loss_and_gradients, *views)
        return _value(torch, _Products.of(torch, views))


def multiview_loss(views: Any) -> Array:
    """The Eckart–Young loss of several networks' outputs, estimated without bias from one batch.

    With C = Σ Cov(Zᵢ, Zⱼ) over the ordered pairs of different views and V = Σ Var(Zᵢ), the loss is −2 tr C + ‖V‖².
    Over linear maps its minimum is −Σλ², for the k leading eigenvalues λ of ``multiview_cca``, which for two views
    are the canonical correlations. The outputs then span the leading variates, in no particular order.

    The value and its gradient are unbiased at any batch of four or more independent rows. Nothing is decomposed
    or inverted, so dead units do no harm, and it works under ``torch.func.vmap``, ``torch.compile`` and autocast.
    It is computed in the input's dtype, and at least in float32. A NaN in the input gives NaN.

    Args:
        views: A list of two or more batches of outputs (..., n, k), with the same rows and the same number of
            units; or one array whose first axis runs over the views.

    Returns:
        The loss, of shape (...), in the views' array library.

    Examples:
        >>> import numpy as np, jaxmv as mv
        >>> z = np.array([[0.0], [0.0], [1.0], [1.0]])
        >>> round(float(mv.multiview_loss([z, z])), 3)
        -0.667

    References:
        Chapman, J., Wells, L. and Lawry Aguila, A. (2024). Unconstrained stochastic CCA: unifying multiview and
        self-supervised learning. arXiv:2310.01012.
    """
    if (tensors := _plain_tensors(views)) is not None:
        _check_shapes(tensors)
        return _of_tensors(tensors)
    tables = read_views(list_views(views))
    check_paired(**tables)
    arrays = [table.values for table in tables.values()]
    _check_shapes(arrays)
    with Workspace(arrays, own_dtype=True) as work:
        return work.give(_loss([work.array(view) for view in arrays]))
