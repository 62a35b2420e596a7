"""Symmetric linear systems that are known only through products."""

from collections.abc import Callable
from typing import Any

from .._arrays.arrays import Array, epsilon, full, namespace
from .._arrays.control import while_any


def conjugate_gradients(
    apply: Callable[[Array], Array],
    b: Array,
    axes: tuple[int, ...],
    precondition: Callable[[Array], Array] = lambda r: r,
    tolerance: Any = None,
    max_iter: int = 1000,
) -> Array:
    """Solve ``apply(x) = b``; ``axes`` span one system, and the other axes are a batch.

    A system stops at the first direction without positive curvature, so ``x`` always has ``x·b > 0``.
    """
    xp = namespace(b)
    tolerance = epsilon(b) ** 0.7 if tolerance is None else tolerance

    def dot(u: Array, v: Array) -> Array:
        return xp.sum(u * v, axis=axes, keepdims=True)

    size = xp.max(xp.abs(b), axis=axes, keepdims=True)
    residual = b / xp.where(size > 0, size, 1.0)  # Squares of a small cotangent would underflow.
    direction = precondition(residual)
    energy = dot(residual, direction)
    enough = tolerance**2 * energy

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        active, count, x, residual, direction, energy = state
        product = apply(direction)
        curvature = dot(direction, product)
        convex = active & (curvature > 0)
        length = xp.where(convex, energy / xp.where(convex, curvature, 1.0), 0.0)
        x = xp.where(active & ~convex & (count == 0), direction, x + length * direction)
        residual = residual - length * product
        preconditioned = precondition(residual)
        new_energy = dot(residual, preconditioned)
        active = convex & (new_energy > enough) & (count < max_iter)
        direction = xp.where(active, preconditioned + new_energy / xp.where(active, energy, 1.0) * direction, 0.0)
        return active, count + 1, x, residual, direction, new_energy

    start = (energy > 0, full((), 0, b), xp.zeros_like(b), residual, direction, energy)
    return while_any(lambda state: state[0], step, start)[2] * size
