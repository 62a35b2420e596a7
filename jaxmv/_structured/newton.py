"""Newton's method for a loss of which nothing is known but its JAX function.

The Hessian is equilibrated, so the parameters' units do not matter. It may be singular: every step and derivative
is then one of many, all of which agree in the functions that are identified. With few parameters it is decomposed.
With many it is reached through products, by conjugate gradients.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import Array, constant, diagonal, epsilon, eye, full, outer
from .._arrays.control import select
from .._arrays.derivatives import Linear, Step, as_value_of, implicit, linear_map, stop_gradient
from .._arrays.linalg import eigh
from .._arrays.members import over_batch, over_members
from .._model.estimator import Stopping
from .._solvers.conjugate_gradients import conjugate_gradients
from .._solvers.directions import capped
from .._solvers.minimize import Point, Problem, minimize
from .user_losses import Loss

T = TypeVar("T")

_DECOMPOSED = 200  # Parameters, up to which the Hessian costs less than compiling its alternative.
_AT_ONCE = 2**22  # Numbers in a working array of derivatives.
_PROBES = 8  # Random products, which give the size of each row of the Hessian to about a quarter.
_SETTLED = 3  # Steps in a row that promise less than the value's rounding. Each still doubles the right digits.
_MOST_NOISE = 1e-6  # Of the value. Near a singular matrix its rounding has no bound, and must not pass for convergence.
_ALIGNED = 0.9  # The cosine of two steps that go one way. On ridges it is over 0.99; rounding leaves it at random.
_SHRINKING = 0.7  # Of the last decrement. A logarithm that runs off to a limit gives 1/e, and a ridge nearly one.
_JITTER = 0.01  # Of a start, relative. Conjugate gradients would never leave one that has two equal factors.


def along(function: Callable[[Array], T], directions: Array, work: int) -> T:
    """``function`` of each row of ``directions``, in equal pieces that bound memory."""
    count = len(directions)
    n_pieces = min(count, -(-count * work // _AT_ONCE))
    if n_pieces == 1:
        return jax.vmap(function)(directions)
    padded = jnp.pad(directions, ((0, -count % n_pieces), (0, 0)))
    found = jax.lax.map(jax.vmap(function), padded.reshape(n_pieces, -1, directions.shape[-1]))
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], found)


def jacobian(function: Callable[[Array], T], x: Array, work: int) -> T:
    """With the parameters along the first axis."""
    return along(jax.linearize(function, x)[1], eye(len(x), x), work)


class _Quadratic(NamedTuple):
    """The loss around one point."""

    gradient: Array
    times: Linear  # The Hessian's product.
    sizes: Array  # Of the parameters. No step is longer.
    reach: Array
    noise: Array
    unit: Array


class _Newton(NamedTuple):
    step: Array
    decrement: Array  # g'H⁻¹g, twice what a full step promises. It is infinite on a saddle.
    units: Array  # They give the Hessian entries of order one; zero for a parameter that has no effect.


def _has_effect(local: _Quadratic, curvatures: Array) -> Array:
    """``curvatures`` are the Hessian's rows times the sizes. A parameter that cancels has only rounding errors."""
    return (jnp.abs(local.gradient) + curvatures) * local.reach > epsilon(local.noise) * 16 * local.unit


def _by_eigenvectors(local: _Quadratic, work: int) -> _Newton:
    """With absolute eigenvalues. The damping keeps a step within the sizes where the loss is nearly linear."""
    gradient, eps = local.gradient, epsilon(local.gradient)
    hessian, damping = along(local.times, eye(len(gradient), gradient), work), jnp.abs(gradient) / local.sizes
    rows = jnp.abs(hessian) @ local.sizes
    own = jnp.abs(diagonal(hessian)) + damping + eps**0.5 * rows / local.sizes
    units = jnp.where(_has_effect(local, rows), jax.lax.rsqrt(own), 0.0)
    values, vectors = eigh(hessian * outer(units, units))
    slopes, firmness = (gradient * units) @ vectors, jnp.abs(values) + eps**0.75
    decrement = slopes @ (slopes / firmness)
    lengths = -slopes / (firmness + (damping * units**2) @ vectors**2)
    # A symmetric start leads to a saddle, where the gradient does not show the way down.
    # What is not identified bends a little too, in proportion to the distance from the minimum.
    on_saddle = values < -(eps ** (1 / 3)) - 10 * jnp.sqrt(decrement / local.unit)
    lengths = jnp.where(on_saddle, lengths + jnp.copysign(jnp.sqrt(local.unit) / 4, lengths), lengths)
    return _Newton(units * (vectors @ lengths), jnp.where(on_saddle[0], jnp.inf, decrement), units)


def _by_products(local: _Quadratic, work: int, units: Array) -> _Newton:
    """The ``units`` of the last point are improved by a sweep of Bradley and Murray's (2011) equilibration."""
    gradient, damping = local.gradient, jnp.abs(local.gradient) / local.sizes
    signs = constant(np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, len(gradient))), gradient)
    units = jnp.where(units > 0, units, local.sizes)
    rows = jnp.sqrt(jnp.mean((units * along(local.times, signs * units, work)) ** 2, axis=0)) + damping * units**2
    units = jnp.where(rows > 0, units / jnp.sqrt(rows), 0.0)
    tolerance = jnp.clip(jnp.linalg.norm(gradient * units) / jnp.sqrt(local.unit), 1e-3, 0.1)
    step = conjugate_gradients(
        lambda v: local.times(v) + damping * v, -gradient, (0,), lambda r: units**2 * r, tolerance, 250
    )
    return _Newton(step, jnp.maximum(-gradient @ step, jnp.max(gradient * units) ** 2), units)


class _State(NamedTuple):
    """The last point that was accepted."""

    x: Array
    value: Array
    decrement: Array
    units: Array
    n_settled: Array
    n_rejected: Array  # Since then.


def _is_on_ridge(x: Array, step: Array, decrement: Array, last: _State) -> Array:
    """Whether the steps keep their direction and their promise, however small that is beside the value's rounding."""
    before, after = (a / (1 + jnp.abs(x)) for a in (x - last.x, step))
    is_aligned = before @ after > _ALIGNED * jnp.linalg.norm(before) * jnp.linalg.norm(after)
    return is_aligned & (jnp.max(jnp.abs(after)) > epsilon(x) ** (2 / 3)) & (decrement > _SHRINKING * last.decrement)


class Found(NamedTuple):
    x: Array
    value: Array  # Infinite if the loss is not defined at the start.
    converged: Array
    n_iter: Array


def _search(member: tuple[Array, Loss], stopping: Stopping) -> tuple[Found, Array]:
    start, loss = member
    unit, work, is_small = loss.unit, loss.work, len(start) <= _DECOMPOSED

    def gradient_of(x: Array) -> tuple[Array, tuple[Array, Array]]:
        both, gradient = jax.value_and_grad(loss.with_noise, has_aux=True)(x)
        return gradient, both

    def evaluate(_: None, x: Array, last: _State, memory: None) -> Point:
        gradient, times, (value, noise) = jax.linearize(gradient_of, x, has_aux=True)
        sizes = 1 + jnp.abs(x)
        local = _Quadratic(gradient, times, sizes, sizes + loss.reach, noise, unit)
        step, decrement, units = _by_eigenvectors(local, work) if is_small else _by_products(local, work, last.units)
        accepted = (value <= last.value + noise) & jnp.isfinite(value + gradient @ step)
        is_within_noise = decrement <= jnp.minimum(noise, _MOST_NOISE * (unit + jnp.abs(value)))
        is_within_noise &= ~_is_on_ridge(x, step, decrement, last)
        n_settled = jnp.where(is_within_noise, last.n_settled + (decrement <= last.decrement), 0)
        stationary = (decrement <= stopping.tol**2 * unit) | (n_settled >= _SETTLED)
        here = _State(x, value, decrement, units, n_settled, jnp.zeros_like(n_settled))
        state = select(accepted, here, last._replace(n_rejected=last.n_rejected + 1))
        return Point(jnp.where(accepted, value, jnp.nan), noise, stationary, state, capped(step, local.sizes))

    def move(x: Array, step: Array, last: _State) -> Array:
        """Each rejection shortens the step by more than the last, so that one far outside the cone gets back."""
        return x + step * jnp.exp2(-(last.n_rejected * (last.n_rejected - 1) / 2).astype(x.dtype))

    if not is_small:
        shifts = constant(np.random.default_rng(1).uniform(-_JITTER, _JITTER, len(start)), start)
        start = start + shifts * jnp.where(start == 0, _JITTER, start)
    never, zero = full((), jnp.inf, start), full((), 0, start)
    problem = Problem(evaluate, lambda _, x, point, memory, length: (point.derivatives, None), move)
    found = minimize(problem, None, start, _State(start, never, never, 0 * start, zero, zero), None, stopping.max_iter)
    return Found(found.state.x, found.state.value, found.converged, found.n_iter), found.state.units


def _search_each(data: tuple[Array, Loss], stopping: Stopping) -> tuple[Found, Array]:
    """A user's function sees one set of parameters at a time."""
    return over_batch(_search, data[0].ndim - 1)(data, stopping)


def _newton_step(solution: Array, frozen: tuple[Loss, Array]) -> Step:
    loss, units = frozen
    if len(solution) <= _DECOMPOSED:
        values, vectors = eigh(jacobian(jax.grad(loss), solution, loss.work) * outer(units, units))
        inverses, vectors = jnp.where(values > epsilon(values) ** 0.75, 1 / values, 0.0), units[:, None] * vectors
        # As one matrix, the inverse of an eigenvalue that is nearly zero would round the others away.
        return lambda x, live: x - vectors @ (inverses * (jax.grad(live[0])(x) @ vectors))

    def solve(b: Array) -> Array:
        times = jax.linearize(jax.grad(loss), solution)[1]
        return conjugate_gradients(times, b, (0,), lambda r: units**2 * r, epsilon(b) ** 0.55)

    return lambda x, live: x - linear_map(solve, jax.grad(live[0])(x))


def minimum_of(loss: Loss, start: Array, stopping: Stopping) -> Found:
    """With the derivatives of the minimum in the leaves of the ``loss``."""
    found, units = over_members(_search_each, (), *stop_gradient(((start, loss), stopping)), 0)
    x = implicit(found.x, (loss, units), _newton_step)
    return found._replace(x=x, value=as_value_of(lambda both: both[0](both[1]), found.value, (loss, x)))
