"""PyTorch's side of ``derivatives``. It is imported when a tensor first needs a derivative."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from .arrays import Array

Linear = Callable[[Array], Array]


class LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(b: Array, apply: Linear, transpose: Linear) -> Array:
        return apply(b).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Array) -> None:
        _, ctx.map, ctx.transpose = inputs

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Any:
        return LinearMap.apply(cotangent, ctx.transpose, ctx.map), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Array, *_: Any) -> Array:
        return LinearMap.apply(tangent, ctx.map, ctx.transpose)


class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(value: Array, x: Array, gradient: Linear) -> Array:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Array) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])
        ctx.gradient = inputs[2]

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Any:
        return None, cotangent[..., None, None] * ctx.gradient(*ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, _: Any, tangent: Array, __: Any) -> Array:
        return (ctx.gradient(*ctx.saved_tensors) * tangent).sum((-2, -1))


class Gram(torch.autograd.Function):
    @staticmethod
    def forward(z: Array) -> Array:
        return z.mT @ z

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Array) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Array:
        return ctx.saved_tensors[0] @ (cotangent + cotangent.mT)

    @staticmethod
    def jvp(ctx: Any, tangent: Array) -> Array:
        half = ctx.saved_tensors[0].mT @ tangent
        return half + half.mT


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
    tensors = [a for a in leaves if isinstance(a, torch.Tensor)]
    if any(torch.autograd.forward_ad.unpack_dual(a).tangent is not None for a in tensors):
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
