"""PyTorch's side of ``derivatives``. It is imported when a tensor first needs a derivative."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import torch

from .arrays import Array
from .control import on_host
from .kernels import without_autocast

Linear = Callable[[Array], Array]


def _has_tangent(tensors: Iterable[Array]) -> bool:
    return any(torch.autograd.forward_ad.unpack_dual(a).tangent is not None for a in tensors)


class LinearMap(torch.autograd.Function):
    """``value`` is ``apply``, or a quicker way to the same result."""

    @staticmethod
    def forward(b: Array, value: Linear, apply: Linear, transpose: Linear) -> Array:
        return value(b).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Array) -> None:
        ctx.map, ctx.transpose = inputs[2:]

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Any:
        return LinearMap.apply(cotangent, ctx.transpose, ctx.transpose, ctx.map), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Array, *_: Any) -> Array:
        return LinearMap.apply(tangent, ctx.map, ctx.map, ctx.transpose)


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(product: Linear, z: Array) -> Array:
        return on_host(product, z)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Array) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Any:
        return None, ctx.saved_tensors[0] @ (cotangent + cotangent.mT)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Array) -> Array:
        half = ctx.saved_tensors[0].mT @ tangent
        return half + half.mT


def gram(product: Linear, z: Array) -> Array:
    return product(z) if _has_tangent([z]) else _Gram.apply(product, z)


class _WithGradient(torch.autograd.Function):
    """No graph is recorded, unless the gradient is to be differentiated again."""

    @staticmethod
    def forward(function: Any, *matrices: Array) -> Any:
        return on_host(function, *matrices)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function, ctx.gradients = inputs[0], output[1]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, cotangent: Array, _: None) -> Any:
        matrices = ctx.saved_tensors  # This raises if one has been changed since.
        gradients, ctx.gradients = ctx.gradients, None  # A loss that is kept must not keep its working arrays.
        with without_autocast(cotangent):
            if torch.is_grad_enabled():
                gradients = ctx.function(*matrices)[1]
            elif gradients is None:
                gradients = on_host(ctx.function, *matrices)[1]
            return None, *(cotangent[..., None, None] * g for g in gradients())


def with_gradient(function: Any, *matrices: Array) -> Array:
    return (function(*matrices) if _has_tangent(matrices) else _WithGradient.apply(function, *matrices))[0]


class _Lazy(torch.autograd.Function):
    """Known values, whose Newton steps wait for ``backward``: one, or two if that is to be differentiated again."""

    @staticmethod
    def forward(values: list[Array], stepped: Callable[..., list[Array]], *inputs: Array) -> tuple[Array, ...]:
        return tuple(a.clone() for a in values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.stepped = inputs[1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Any:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, since one input may be a function of another.
            inputs = [
                a.view_as(a) if again and a.requires_grad else a.detach().requires_grad_() for a in ctx.saved_tensors
            ]
            pairs = [
                pair for pair in zip(ctx.stepped(inputs, 1 + again), cotangents, strict=True) if pair[0].requires_grad
            ]
            outputs, weights = zip(*pairs, strict=True)
            return None, None, *torch.autograd.grad(outputs, inputs, weights, create_graph=again, allow_unused=True)


def implicit(solution: Any, inputs: Any, stepped: Callable[..., Any]) -> Any:
    """``stepped(solution, inputs, order=)`` is the solution with derivatives that are right to that order."""
    (values, shape), (leaves, structure) = jax.tree.flatten(solution), jax.tree.flatten(inputs)
    if _has_tangent(a for a in leaves if isinstance(a, torch.Tensor)):
        return stepped(solution, inputs, order=2)
    live = [j for j, a in enumerate(leaves) if isinstance(a, torch.Tensor) and a.requires_grad]

    def at(aliases: list[Array], order: int) -> list[Array]:
        given = dict(enumerate(leaves)) | dict(zip(live, aliases, strict=True))
        return jax.tree.leaves(stepped(solution, jax.tree.unflatten(structure, given.values()), order=order))

    return jax.tree.unflatten(shape, _Lazy.apply(values, at, *(leaves[j] for j in live)))


def linearize_both_ways(function: Linear, x: Array) -> tuple[Linear, Linear]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = function(x)

    def push(v: Array) -> Array:
        with torch.enable_grad():
            probe = torch.zeros_like(y, requires_grad=True)
            return torch.autograd.grad(torch.autograd.grad(y, x, probe, create_graph=True), probe, v)[0]

    return push, lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0]


def directional_derivatives(function: Callable[[Array], Any], x: Array, directions: Array) -> Any:
    """By forward mode, with a copy of ``x`` for each direction."""
    forward = torch.autograd.forward_ad

    def tangent(a: Array) -> Array:
        found = forward.unpack_dual(a).tangent
        return torch.zeros_like(a) if found is None else found

    with forward.dual_level():
        return jax.tree.map(tangent, function(forward.make_dual(x + torch.zeros_like(directions), directions)))
