"""What ``fit_structure`` minimises, for one sample, as a JAX function of the parameters.

Σ(θ) estimates S, whose divisor is n − 1. The likelihood of the rows is therefore that of Σ(θ) (n − 1)/n.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._arrays.arrays import Array, diagonal, epsilon, eye, outer, total
from .._arrays.control import keeping_its_rule
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import full_precision
from .._arrays.linalg import cholesky, inverse_factor
from .._arrays.records import record, static
from .._model.discrepancies import least_squares, maximum_likelihood
from .._model.woodbury import LowRank, seen_cells
from .._moments.incomplete import Incomplete, arrange, expectation, saturated
from .._moments.operators import Dense, Operator, wide_operator
from .._moments.pairwise import observed_margins
from .._moments.patterns import Plan
from .estimates import to_divisor_n
from .user_model import Covariance, Form, Implied, Structure, scaled, variances_of

_ROUNDINGS = 8  # Of its terms' total size: a bound on the error of a value, with room to spare.


class OfLowRank(NamedTuple):
    """A model's covariance in the place of a sample's."""

    structure: LowRank

    @property
    def diagonal(self) -> Array:
        return variances_of(self.structure)

    def times(self, rows: Array) -> Array:
        return self.structure.times(rows.mT).mT

    def scaled(self, factors: Array) -> "OfLowRank":
        return OfLowRank(self.structure.scaled(factors))


def as_operator(covariance: Covariance) -> Array:
    return OfLowRank(covariance) if isinstance(covariance, LowRank) else Dense(covariance)


class Complete(NamedTuple):
    mean: Array
    covariance: Operator

    @property
    def variances(self) -> Array:
        return self.covariance.diagonal


class WithGaps(NamedTuple):
    """The margins are of the cells that are seen, and only set a start and a scale."""

    mean: Array
    variances: Array
    values: Array  # The rows themselves, for the Woodbury algebra,
    shares: Array
    arranged: Incomplete | None  # or else by their patterns.


@record
class Rows:
    """Rows that a fit takes as they are, and through whose weights any fit's influence is found."""

    values: Array
    weights: Array
    plan: Plan | None = None
    has_gaps: bool = static(default=False)

    def _arranged(self, shares: Array) -> Incomplete:
        if self.plan is None or self.plan.complete is None:
            return arrange(self.values, shares, self.plan)
        # A plan may be padded with the number of one more row, which has no weight.
        return arrange(jnp.concat([self.values, self.values[:1]]), jnp.pad(shares, (0, 1)), self.plan)

    def sample(self, form: Form, n_obs: Array) -> Complete | WithGaps:
        x, shares = self.values, self.weights / jnp.sum(self.weights)
        if self.has_gaps and form.method == "ml":
            _, mean, deviations, _ = observed_margins(*stop_gradient((x, shares)))
            if form.is_low_rank:
                return WithGaps(mean, deviations**2, x, shares, None)
            return WithGaps(mean, deviations**2, None, None, self._arranged(shares))
        if self.has_gaps:
            found = saturated(self._arranged(shares))
            return Complete(found.mean, Dense(found.scatter / to_divisor_n(n_obs)))
        mean = shares @ x
        centred, weights = x - mean, shares / to_divisor_n(n_obs)
        if not form.is_low_rank:
            return Complete(mean, Dense((centred.T * weights) @ centred))
        return Complete(mean, wide_operator(centred, shares, n_obs, 0 * mean, weights @ centred**2))


class Value(NamedTuple):
    value: Array
    size: Array  # Of the terms that it sums, with what their conditioning adds.


@jax.custom_jvp
def _inverted(covariance: Array) -> tuple[Array, Array]:
    """The inverse and the log-determinant; NaN outside the positive definite cone."""
    factor = inverse_factor(covariance)
    return factor.mT @ factor, -2 * jnp.sum(jnp.log(diagonal(factor)))


@_inverted.defjvp
def _inverted_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    with full_precision():
        precision, log_det = keeping_its_rule(_inverted)(*primals)
        return (precision, log_det), (-precision @ tangents[0] @ precision, jnp.vdot(precision, tangents[0]))


def _off_zero(sigma: LowRank) -> LowRank:
    """Woodbury's formula has no digits left for a uniqueness near zero, so one levels off while some are left."""
    variances = variances_of(sigma)
    shares = jnp.sqrt((sigma.diagonal / variances) ** 2 + epsilon(variances) ** 1.1)
    return sigma._replace(diagonal=jnp.where(sigma.diagonal >= 0, shares * variances, jnp.nan))


def _conditioning(sigma: LowRank) -> Array:
    """The size of the terms that cancel in Woodbury's formula; NaN outside the positive definite cone.

    A positive determinant does not show that: two eigenvalues can change sign in one step.
    """
    sigma = stop_gradient(sigma)
    gram, identity = (sigma.columns.T / sigma.diagonal) @ sigma.columns, eye(len(sigma.core), sigma.core)
    root = cholesky(gram + 16 * epsilon(gram) * (1 + jnp.trace(gram)) * identity)
    return jnp.sum(variances_of(sigma) / sigma.diagonal) + 0 * total(cholesky(identity + root.T @ sigma.core @ root))


def _deviance(implied: Implied, sample: Complete, units: Array, n_obs: Array) -> Value:
    """log det Σ + tr(Σ⁻¹ S) and the means' term, of the variables times ``units``."""
    sigma, covariance = scaled(implied.covariance, units), sample.covariance.scaled(units)
    gap = None if implied.mean is None else (sample.mean - implied.mean) * units / jnp.sqrt(to_divisor_n(n_obs))
    if isinstance(sigma, LowRank):
        sigma = _off_zero(sigma)
        of_means = 0.0 if gap is None else gap @ sigma.solve(gap[:, None])[:, 0]
        return Value(maximum_likelihood(sigma, covariance) + of_means, _conditioning(sigma))
    assert isinstance(covariance, Dense)
    precision, log_det = keeping_its_rule(_inverted)(sigma)
    products = covariance.matrix if gap is None else covariance.matrix + outer(gap, gap)
    return Value(log_det + jnp.vdot(precision, products), total(jnp.abs(precision * sigma)))


@jax.custom_jvp
def _observed_deviance(rows: Incomplete, mean: Array, sigma: Array) -> Array:
    return -2 * expectation(rows, mean, sigma)[2]


@partial(_observed_deviance.defjvp, symbolic_zeros=True)
def _by_fishers_identity(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Its gradient is that of the completed rows, which spares compiling a backward pass through the E-step."""
    rows, mean, sigma = primals
    with full_precision():
        completed, scatter, log_likelihood = expectation(rows, mean, sigma)
        precision, gap = keeping_its_rule(_inverted)(sigma)[0], completed - mean
        gradients = -2 * precision @ gap, precision - precision @ (scatter + outer(gap, gap)) @ precision
        pairs = zip(gradients, tangents[1:], strict=True)
        change = sum(jnp.vdot(g, t) for g, t in pairs if not isinstance(t, SymbolicZero))
        (leaves, structure), moves = jax.tree.flatten(rows), jax.tree.leaves(tangents[0])
        if moved := {j: t for j, t in enumerate(moves) if not isinstance(t, SymbolicZero)}:

            def of_rows(some: dict[int, Array]) -> Array:
                changed = jax.tree.unflatten(structure, [some.get(j, leaf) for j, leaf in enumerate(leaves)])
                return -2 * expectation(changed, mean, sigma)[2]

            change += jax.jvp(of_rows, ({j: leaves[j] for j in moved},), (moved,))[1]
        return -2 * log_likelihood, change


def _full_information(implied: Implied, sample: WithGaps, n_obs: Array) -> Value:
    """−2 times the mean log-density of the cells that are seen."""
    shrinkage = jnp.sqrt(to_divisor_n(n_obs))
    if (rows := sample.arranged) is None:
        sigma = _off_zero(implied.covariance.scaled(shrinkage + 0 * sample.mean))
        cells, seen = seen_cells(sample.values)
        densities = sigma.log_density()((cells - implied.mean) * seen, seen)
        return Value(-2 * sample.shares @ densities, _conditioning(sigma))
    sigma = scaled(implied.covariance, shrinkage / rows.scale)
    value = _observed_deviance(rows, (implied.mean - rows.centre) / rows.scale, sigma)
    return Value(value, total(jnp.abs(_inverted(stop_gradient(sigma))[0] * sigma)))


def _squares(implied: Implied, sample: Complete, *, whitened: bool) -> Value:
    """Half the sum of the squared residuals, and the squares of the means'. For a low rank it lacks tr(S²)/2."""
    gap = 0 * sample.mean if implied.mean is None else sample.mean - implied.mean
    if isinstance(implied.covariance, LowRank):
        return Value(least_squares(implied.covariance, sample.covariance) + gap @ gap, jnp.sum(sample.variances**2))
    assert isinstance(sample.covariance, Dense)
    matrix = sample.covariance.matrix
    residuals = matrix - implied.covariance
    if not whitened:
        return Value(total(residuals**2) / 2 + gap @ gap, total(jnp.abs(residuals * matrix)))
    precision = keeping_its_rule(_inverted)(matrix)[0]
    relative = precision @ residuals
    return Value(jnp.vdot(relative, relative.T) / 2 + gap @ precision @ gap, total(jnp.abs(precision * matrix)))


@record
class Loss:
    """The discrepancy, up to a constant; NaN wherever it is not defined."""

    structure: Structure
    sample: Complete | WithGaps
    n_obs: Array

    def _own(self, covariance: Array) -> Array:
        assert self.structure.discrepancy is not None and isinstance(self.sample, Complete)
        assert isinstance(self.sample.covariance, Dense)
        return self.structure.discrepancy((covariance, self.sample.covariance.matrix))

    def _of(self, implied: Implied) -> Value:
        method, sample = self.structure.form.method, self.sample
        if isinstance(sample, WithGaps):
            return _full_information(implied, sample, self.n_obs)
        if method == "ml":
            return _deviance(implied, sample, jax.lax.rsqrt(stop_gradient(sample.variances)), self.n_obs)
        if self.structure.discrepancy is None:
            return _squares(implied, sample, whitened=method == "gls")
        return Value(self._own(implied.covariance), self.structure.form.p * self.unit)

    def __call__(self, x: Array) -> Array:
        return self._of(self.structure(x)).value

    def with_noise(self, x: Array) -> tuple[Array, Array]:
        """The value, and a bound on its rounding error."""
        value, size = self._of(self.structure(x))
        return value, _ROUNDINGS * epsilon(x) * (jnp.abs(value) + size + self.unit)

    @property
    def unit(self) -> Array:
        """About what the value gains when one variance is doubled."""
        frozen, form = stop_gradient(self), self.structure.form
        if form.method == "uls":
            return jnp.min(frozen.sample.variances) ** 2
        if self.structure.discrepancy is None:
            return jnp.ones_like(self.n_obs)
        apart = frozen.sample.covariance.matrix + jnp.diag(frozen.sample.variances)  # type: ignore[union-attr]
        return jnp.abs(frozen._own(2 * apart) - frozen._own(apart)) / form.p

    @property
    def reach(self) -> Array:
        """How far a parameter that is now small may have to move, since it may be a variance."""
        return jnp.max(stop_gradient(self.sample.variances))

    @property
    def work(self) -> int:
        """About how many numbers one derivative holds at a time."""
        form = self.structure.form
        if not form.is_low_rank:
            return max(form.p**2, *(a.size for a in jax.tree.leaves(self.sample)))
        return self.sample.values.size if isinstance(self.sample, WithGaps) else form.p * (1 + (form.n_factors or 0))
