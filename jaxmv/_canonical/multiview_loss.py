"""``multiview_loss``: the Eckart–Young loss (Chapman, Wells and Lawry Aguila, 2024)."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._arrays.arrays import Array, is_torch, namespace
from .._arrays.control import on_any_sharding
from .._arrays.derivatives import with_gradient
from .._arrays.kernels import kernel
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.tables import check_paired
from .arguments import check_several, list_views, read_views, view_label
from .multiview_objective import loss_and_gradients

_LEAST_ROWS = 4  # A covariance takes two rows, and an unbiased product of two covariances takes two more.


@kernel
def _loss(views: list[Array]) -> Array:
    views = namespace(views[0]).broadcast_arrays(*views)
    return on_any_sharding(partial(with_gradient, loss_and_gradients), *views)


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
    from .multiview_torch import loss_of_tensors

    return loss_of_tensors(views)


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
        arrays = [work.array(view) for view in arrays]
        return work.give(_of_tensors(arrays) if is_torch(arrays[0]) else _loss(arrays))
