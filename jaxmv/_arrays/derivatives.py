"""Derivatives of solvers, on JAX, on PyTorch, and by complex steps on NumPy.

A solver runs with gradients stopped, and ``implicit`` then gives its result the right derivative. On NumPy, an
array that carries derivatives is complex, with one direction along each entry of its first axis. So code that
standard errors pass through is analytic: it takes signs, orders and maxima of stopped values only.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, first_array, is_array, is_jax, is_torch, largest, namespace, total
from .control import keeping_its_constants, keeping_its_rule
from .kernels import full_precision

T = TypeVar("T")
Step = Callable[[Any, Any], Any]
Linear = Callable[[Array], Array]
Solve = Callable[[Linear, Array], Array]
Tangent = Callable[[Any, Any, Any], Any]
Stated = Callable[..., tuple[Array, Callable[[], Sequence[Array]]]]

_COMPLEX_STEP = 2.0**-100
_REAL_STEP = 1e-6  # Of a central difference in float64, on arguments of order one.


def _is_complex(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "c"


def carries_derivative(x: object) -> bool:
    """Whether an array that is not JAX's is being differentiated."""
    if is_torch(x):
        import torch

        tensor: Any = x
        forward = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
        return forward or (tensor.requires_grad and torch.is_grad_enabled())
    return _is_complex(x)


def is_constant(x: Any) -> bool:
    """Whether ``x`` is one NumPy array that carries no derivative, which is the quickest case to tell."""
    return type(x) is np.ndarray and x.dtype.kind != "c"


def _are_constant(tree: Any) -> bool:
    return all(type(leaf) in (float, int, bool) or is_constant(leaf) for leaf in jax.tree_util.tree_leaves(tree))


def _stopped(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.real[:1] if x.dtype.kind == "c" else x
    if is_torch(x):
        return x.detach()
    return jax.lax.stop_gradient(x) if is_array(x) and is_jax(x) else x


def stop_gradient(tree: T) -> T:
    if is_constant(tree):
        return tree
    if hasattr(tree, "dtype"):
        return _stopped(tree)
    return tree if _are_constant(tree) else jax.tree.map(_stopped, tree)


def change(x: Array) -> Array:
    """Zero, with the derivative of ``x``."""
    return x - (x.real if _is_complex(x) else stop_gradient(x))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _known(tangent: Tangent, value: T, inputs: Any) -> T:
    return value


@_known.defjvp
def _known_jvp(tangent: Tangent, primals: tuple[T, Any], tangents: tuple[T, Any]) -> tuple[T, T]:
    value, inputs = _with_tangent(tangent, *primals), primals[1]
    with full_precision():
        return value, tangent(value, inputs, tangents[1])


def _with_tangent(tangent: Tangent, value: T, inputs: Any) -> T:
    """On JAX, a known ``value`` with the derivative ``tangent(value, inputs, their tangents)``, to every order."""
    return keeping_its_rule(partial(_known, tangent), is_free=True)(value, inputs)


def _pushed(function: Callable[[Any], T], x: Any, tangent: Any) -> T:
    return jax.jvp(function, (x,), (tangent,))[1]


def _newton_tangent(make_step: Callable[[T, Any], Step], solution: T, inputs: Any, tangents: Any) -> T:
    step = make_step(*stop_gradient((solution, inputs)))
    pushed = _pushed(partial(step, solution), inputs, tangents)

    def system(tangent: T) -> T:
        moved = _pushed(lambda s: step(s, inputs), solution, tangent)
        return jax.tree.map(jnp.subtract, tangent, moved)

    # The system is the identity here, so solving it is free. Its own derivative is not zero, and stating
    # it makes derivatives of every order right.
    return jax.lax.custom_linear_solve(system, pushed, lambda _, b: b, lambda _, b: b)


def implicit(solution: T, inputs: Any, make_step: Callable[[T, Any], Step]) -> T:
    """Give ``solution``, found with gradients stopped, its derivative in ``inputs``.

    ``make_step(solution, inputs)`` freezes the curvature there and returns Newton's ``step(solution, inputs)``:
    true solutions are its fixed points, and its derivative in the first argument is zero along every move that it
    can make. It is called only when a derivative is asked for, and may close over no array.
    """
    if is_constant(inputs) or _are_constant(inputs):
        return solution
    if is_jax(first_array(solution)):
        return _with_tangent(partial(_newton_tangent, make_step), solution, inputs)
    if not any(map(carries_derivative, jax.tree.leaves(inputs))):
        return solution
    if not is_torch(first_array(solution)):
        return _stepped(solution, inputs, make_step, 1)
    from . import torch_rules

    return torch_rules.implicit(solution, inputs, partial(_stepped, make_step=make_step))


def implicit_by_solve(x: Array, inputs: Any, function: Step, solve: Solve) -> Array:
    """``implicit`` for an ``x = function(x, inputs)`` whose Newton step is known only through autodiff.

    ``solve(system, b)`` inverts a linear map: I − J or its transpose, where J is the derivative in ``x``.
    """

    def tangent(x: Array, inputs: Any, tangents: Any) -> Array:
        pushed = _pushed(partial(function, x), inputs, tangents)
        system = jax.linearize(lambda x: x - function(x, inputs), x)[1]
        return jax.lax.custom_linear_solve(system, pushed, solve, solve)

    def make_step(start: Array, frozen: Any) -> Step:
        from . import torch_rules

        forward, backward = torch_rules.linearize_both_ways(lambda x: x - function(x, frozen), start)
        return lambda x, inputs: (
            x + linear_map(partial(solve, forward), function(x, inputs) - x, partial(solve, backward))
        )

    return _with_tangent(tangent, x, inputs) if is_jax(x) else implicit(x, inputs, make_step)


def as_value_of(function: Callable[[Any], Array], value: Array, inputs: Any) -> Array:
    """Give a known ``value`` the derivatives of ``function(inputs)``, which is called only for those."""
    if is_jax(value):  # Its linear solve fails at the second derivative of a step that ignores the solution.
        return _with_tangent(lambda _, inputs, tangents: _pushed(function, inputs, tangents), value, inputs)
    return implicit(value, inputs, lambda *_: lambda _, inputs: function(inputs))


def _stepped(solution: T, inputs: Any, make_step: Callable[[T, Any], Step], order: int) -> T:
    """The same values. Each step makes one more order of their derivatives right."""
    step = make_step(solution, stop_gradient(inputs))
    for _ in range(order):
        solution = jax.tree.map(lambda a, b: stop_gradient(a) + change(b), solution, step(solution, inputs))
    return solution


def linear_map(apply: Linear, b: Array, transpose: Linear | None = None) -> Array:
    """Apply a frozen linear map, which may loop, to the change in ``b``. It is symmetric without ``transpose``."""
    transpose = transpose or apply
    b = change(b)
    if is_jax(b):
        apply, transpose = keeping_its_constants(apply), keeping_its_constants(transpose)
        return jax.lax.custom_linear_solve(lambda v: v, b, lambda _, v: apply(v), lambda _, v: transpose(v))
    if is_torch(b):
        from . import torch_rules

        return torch_rules.LinearMap.apply(b, lambda zero: zero, apply, transpose)
    return 1j * _COMPLEX_STEP * apply(b.imag / _COMPLEX_STEP) if _is_complex(b) else b


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_gradient_jax(function: Stated, *matrices: Array) -> Array:
    return function(*matrices)[0]


@_with_gradient_jax.defjvp
def _with_gradient_jvp(function: Stated, primals: Any, tangents: Any) -> Any:
    with full_precision():
        value, gradients = function(*primals)
        return value, sum(total(g * t) for g, t in zip(gradients(), tangents, strict=True))


def with_gradient(function: Stated, *matrices: Array) -> Array:
    """A scalar function of matrices that states its own gradient, which spares a backward pass through it.

    ``function`` returns its value, and a function of no arguments for the gradient in each matrix. Both are
    differentiable array code, from which derivatives of higher order follow.
    """
    if is_jax(matrices[0]):
        return keeping_its_rule(partial(_with_gradient_jax, function))(*matrices)
    if not (is_torch(matrices[0]) and any(map(carries_derivative, matrices))):
        return function(*matrices)[0]
    from . import torch_rules

    return torch_rules.with_gradient(function, *matrices)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gram_jax(product: Linear, z: Array) -> Array:
    return product(z)


@_gram_jax.defjvp
def _gram_jvp(product: Linear, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    with full_precision():
        half = primals[0].mT @ tangents[0]
        return product(primals[0]), half + half.mT


def gram(z: Array, product: Linear = lambda z: z.mT @ z) -> Array:
    """z'z, with a derivative that uses its symmetry to take one product in place of two."""
    if is_jax(z):
        return _gram_jax(product, z)
    if not (is_torch(z) and carries_derivative(z)):
        return product(z)
    from . import torch_rules

    return torch_rules.gram(product, z)


@jax.custom_jvp
def _rsqrt_jax(x: Array) -> Array:
    return jax.lax.rsqrt(x)


@_rsqrt_jax.defjvp
def _rsqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = _rsqrt_jax(*primals)
    return value, -0.5 * value * (value * value * tangents[0])


def rsqrt(x: Array) -> Array:
    """1 / √x, with a derivative of products alone. XLA would compile a kernel for each quotient."""
    return _rsqrt_jax(x) if is_jax(x) else 1 / namespace(x).sqrt(x)


def linearize(function: Callable[[Array], Array], x: Array) -> Linear:
    """The derivative of an analytic ``function`` of matrices of order one, as a linear map.

    It also takes several directions at once, along a new first axis.
    """
    if is_jax(x):
        linear = jax.linearize(function, x)[1]
        return lambda direction: (linear if direction.ndim == x.ndim else jax.vmap(linear))(direction)
    xp = namespace(x)

    def difference(direction: Array) -> Array:
        size = largest(direction, (-2, -1))[..., None, None]
        step = _REAL_STEP / xp.where(size > 0, size, 1.0)
        return (function(x + step * direction) - function(x - step * direction)) / (2 * step)

    return difference


def directional_derivatives(function: Callable[[Array], T], x: Array, directions: Array) -> T:
    """The derivative of ``function`` at ``x`` along each entry of the first axis of ``directions``."""
    if is_jax(x):
        return jax.vmap(partial(_pushed, function, x))(directions)
    if is_torch(x):
        from . import torch_rules

        return torch_rules.directional_derivatives(function, x, directions)
    moved = function(x + 1j * _COMPLEX_STEP * directions)
    count = directions.shape[0]
    return jax.tree.map(lambda a: np.broadcast_to(a.imag / _COMPLEX_STEP, (count, *a.shape[1:])), moved)
