"""``multiview_loss`` of tensors, by a route that ``torch.func`` and ``torch.compile`` can follow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._arrays.arrays import NUMPY, Array, namespace
from .._arrays.derivatives import carries_derivative
from .._arrays.placement import placement
from .multiview_objective import Products, by_view, gradient, loss


def _loss_and_gradient(xp: Any, views: Sequence[Array]) -> tuple[Array, Array]:
    products = Products.of(xp, views)
    return loss(xp, products), gradient(products)


def _recorded_gradient(views: Sequence[Array]) -> Array:
    """One that can be differentiated again."""
    with torch.autocast(views[0].device.type, enabled=False):
        return gradient(Products.of(torch, views))


class _Loss(torch.autograd.Function):
    """The loss, with its gradient as a second output, so that no graph is recorded for a step of training."""

    @staticmethod
    def forward(*views: Array) -> tuple[Array, Array]:
        if not placement(views[0]).numpy_can_help:
            with torch.autocast(views[0].device.type, enabled=False):
                return _loss_and_gradient(namespace(views[0]), views)
        with np.errstate(all="ignore"):
            value, slopes = _loss_and_gradient(NUMPY, [view.numpy(force=True) for view in views])
        return torch.from_numpy(np.asarray(value)), torch.from_numpy(slopes)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[1], *inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Array, _: Any) -> Any:
        slopes, *views = ctx.saved_tensors
        if cotangent is None:
            return (None,) * len(views)
        if torch.is_grad_enabled():
            slopes = _recorded_gradient(views)
        return tuple(cotangent[..., None, None] * part for part in by_view(slopes, len(views)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Array) -> Any:
        parts = zip(by_view(_recorded_gradient(ctx.saved_tensors), len(tangents)), tangents, strict=True)
        return sum((part * tangent).sum((-2, -1)) for part, tangent in parts if tangent is not None), None

    @staticmethod
    def vmap(info: Any, axes: Any, *views: Array) -> Any:
        """The mapped axis becomes a leading batch axis."""
        leading = [
            view.expand(info.batch_size, *view.shape) if axis is None else view.movedim(axis, 0)
            for view, axis in zip(views, axes, strict=True)
        ]
        return _Loss.apply(*leading), (0, 0)


def loss_of_tensors(views: Sequence[Array]) -> Array:
    """Of real tensors with the same rows and units. Half precision is raised to float32."""
    dtype = torch.float32
    for view in views:
        dtype = torch.promote_types(dtype, view.dtype if view.is_floating_point() else torch.get_default_dtype())
    if any(view.dtype != dtype or view.shape != views[0].shape for view in views):
        views = torch.broadcast_tensors(*(view.to(dtype) for view in views))
    # The compiler makes its own backward pass. Forward mode cannot be nested through a stated rule.
    if not torch.compiler.is_compiling() and any(view.requires_grad and carries_derivative(view) for view in views):
        return _Loss.apply(*views)[0]
    with torch.autocast(views[0].device.type, enabled=False):
        return loss(torch, Products.of(torch, views))
