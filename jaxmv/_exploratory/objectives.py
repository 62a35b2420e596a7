"""Closed forms of maximum likelihood and least squares, with the loadings profiled out, from one spectrum.

Each turns the analysed matrix R and the uniquenesses ψ into B = diag(d) R diag(d) − diag(s). The leading eigenpairs
(λ, ω) of B with λ > 0 are "kept", and K = ω √λ holds the loadings, each row times its d. In both, the gradient in
the objective's ``variables`` is diag(K K' − B), and ``weight`` is all that tells their Hessians apart.
"""

from dataclasses import dataclass
from functools import cached_property
from operator import add
from typing import Any

from .._arrays.arrays import Array, as_float, at_least, diagonal, divided, eye, namespace, plus_diagonal, summed
from .._arrays.linalg import log_det
from .._model.discrepancies import least_squares, maximum_likelihood
from .._moments.operators import Wide


@dataclass(frozen=True)
class Spectrum:
    """Rising eigenvalues of B, with their vectors as rows: all p of them, or the leading few."""

    values: Array
    vectors: Array
    kept: Array

    @property
    def complete(self) -> bool:
        return self.vectors.shape[-2] == self.vectors.shape[-1]

    def kept_sum(self, terms: Array) -> Array:
        return summed(namespace(terms).where(self.kept, terms, 0.0))

    def squares_by(self, weights: Array) -> Array:
        """The diagonal of Σ w ω ω', for a weight w on each vector."""
        return summed(weights[..., None] * self.vectors * self.vectors, -2)

    @cached_property
    def _of_dropped(self) -> Array:
        """Sums over the dropped vectors, of all p, which have no cancellation."""
        xp, dropped = namespace(self.values), as_float(~self.kept, self.values)
        weights = xp.stack([dropped, dropped * self.values], axis=-2)
        return summed(weights[..., None] * (self.vectors * self.vectors)[..., None, :, :], -2)

    @property
    def unexplained(self) -> Array:
        """One minus each variable's leverage."""
        return self._of_dropped[..., 0, :]

    @property
    def residuals(self) -> Array:
        """The diagonal of B − K K'."""
        return self._of_dropped[..., 1, :]

    def gradient(self, diagonal: Array) -> Array:
        """The closed form of the gradient of either objective, given the diagonal of B."""
        if self.complete:
            return -self.residuals
        return self.squares_by(namespace(diagonal).where(self.kept, self.values, 0.0)) - diagonal


class Likelihood:
    """The variables are log ψ, and B = Ψ^(−1/2) R Ψ^(−1/2) − I. The value is the fit function F plus log det R."""

    discrepancy = staticmethod(maximum_likelihood)
    slope = 1.0  # Of ``weight``.
    longest_step = 2.0

    @staticmethod
    def variables(uniquenesses: Array) -> Array:
        return namespace(uniquenesses).log(uniquenesses)

    @staticmethod
    def moved(uniquenesses: Array, step: Array) -> Array:
        """By a step in the variables."""
        return uniquenesses * namespace(step).exp(step)

    @staticmethod
    def scale_and_shift(uniquenesses: Array) -> tuple[Any, Any]:
        xp = namespace(uniquenesses)
        return 1 / xp.sqrt(uniquenesses), xp.ones_like(uniquenesses)

    @staticmethod
    def weight(values: Array) -> Array:
        return values + 1

    @staticmethod
    def unit(variances: Array) -> Array:
        """Of a uniqueness. R is a correlation matrix, so one number serves all variables."""
        return namespace(variances).ones_like(variances[..., :1])

    weighted = staticmethod(divided)
    """Of rows and uniquenesses: the rows times W = diag(d)²."""

    @staticmethod
    def weighted_uniquenesses(rows: Array, uniquenesses: Array) -> Array:
        """Rows times W Ψ."""
        return rows

    @staticmethod
    def margin(uniquenesses: Array) -> Any:
        """The largest of W Ψ, which makes B semidefinite if it is added to every eigenvalue."""
        return 1.0

    @staticmethod
    def unweighted_margin(uniquenesses: Array) -> Array:
        """The margin over W."""
        return uniquenesses

    @staticmethod
    def with_margin(product: Array, rows: Array, uniquenesses: Array) -> Array:
        """Y W (R − Ψ) plus the margin times the rows Y, from the ``product`` Y W R."""
        return product

    @staticmethod
    def diagonal(uniquenesses: Array, variances: Array) -> Array:
        """Of B."""
        scale = Likelihood.scale_and_shift(uniquenesses)[0]
        return variances * scale * scale - 1

    @staticmethod
    def value(uniquenesses: Array, diagonal: Array, spectrum: Spectrum) -> Array:
        xp, values = namespace(uniquenesses), spectrum.values
        kept = xp.where(spectrum.kept, values, 0.0)
        if spectrum.complete:  # The dropped eigenvalues directly, which spares float32 a cancellation.
            return summed(values - kept + xp.log((1 + kept) * uniquenesses))
        return summed(diagonal + xp.log(uniquenesses)) + summed(xp.log1p(kept) - kept)

    @staticmethod
    def linearized(gradient: Array) -> Array:
        """The gradient on a scale where it is linear for a variable without a factor."""
        xp = namespace(gradient)
        return -xp.log1p(at_least(-gradient, -0.999))

    @staticmethod
    def steep(gradient: Array, unexplained: Array, lower: Array, misfit: Array | None = None) -> Array:
        """Whether a uniqueness on its floor is truly small. In a Heywood case its variable all but defines a factor,
        so that the gradient is typically under 0.02 and ``unexplained``, one minus the leverage, is near zero."""
        return (gradient > 0.08) | (unexplained > 0.4)


class LeastSquares:
    """The variables are ψ, and B = R − Ψ. The value is half the sum of squared residuals, up to a constant."""

    discrepancy = staticmethod(least_squares)
    slope = 0.0
    longest_step = 0.5

    @staticmethod
    def variables(uniquenesses: Array) -> Array:
        return uniquenesses

    moved = staticmethod(add)
    linearized = variables
    unit = variables

    @staticmethod
    def scale_and_shift(uniquenesses: Array) -> tuple[Any, Any]:
        return namespace(uniquenesses).ones_like(uniquenesses), uniquenesses

    @staticmethod
    def weight(values: Array) -> Array:
        return namespace(values).ones_like(values)

    @staticmethod
    def weighted(rows: Array, uniquenesses: Array) -> Array:
        return rows

    @staticmethod
    def weighted_uniquenesses(rows: Array, uniquenesses: Array) -> Array:
        return rows * uniquenesses

    @staticmethod
    def margin(uniquenesses: Array) -> Any:
        return namespace(uniquenesses).max(uniquenesses, axis=-1, keepdims=True)

    unweighted_margin = margin

    @staticmethod
    def with_margin(product: Array, rows: Array, uniquenesses: Array) -> Array:
        return product + rows * (LeastSquares.margin(uniquenesses) - uniquenesses)

    @staticmethod
    def diagonal(uniquenesses: Array, variances: Array) -> Array:
        return variances - uniquenesses

    @staticmethod
    def value(uniquenesses: Array, diagonal: Array, spectrum: Spectrum) -> Array:
        xp, squares = namespace(uniquenesses), spectrum.values**2
        if spectrum.complete:
            return summed(xp.where(spectrum.kept, 0.0, squares)) / 2
        return (summed(diagonal * diagonal) - spectrum.kept_sum(squares)) / 2

    @staticmethod
    def steep(gradient: Array, unexplained: Array, lower: Array, misfit: Array | None = None) -> Array:
        """Whether the step that the gradient asks for would leave the uniqueness about positive, in a fit so
        close that the floor matters. ``misfit`` is the largest eigenvalue that the factors leave."""
        return (gradient < 1.2 * unexplained * lower) & (misfit < 10 * lower)


Objective = type[Likelihood] | type[LeastSquares]


def optimal_deviance(estimates: tuple[Array, Array]) -> Array:
    """log det Σ + tr(Σ⁻¹ R), from uniquenesses and the loadings, as rows, that are best for them."""
    loadings, uniquenesses = estimates
    xp, gram = namespace(loadings), divided(loadings, uniquenesses[..., None, :]) @ loadings.mT
    own = summed(xp.log(uniquenesses) + 1 / uniquenesses)
    return own + log_det(gram + eye(gram.shape[-1], gram)) - summed(diagonal(gram))


def matrix_of(objective: Objective, matrix: Array, uniquenesses: Array) -> Array:
    """B, from a whole R. It is laid out by columns, as LAPACK reads it."""
    scale, shift = objective.scale_and_shift(uniquenesses)
    return plus_diagonal(matrix * scale[..., :, None] * scale[..., None, :], -shift).mT


def product_of(objective: Objective, operator: Any, uniquenesses: Array) -> Any:
    """The map from rows v to v B."""
    scale, shift = (a[..., None, :] for a in objective.scale_and_shift(uniquenesses))
    scaled = operator.scaled(scale[..., 0, :]) if isinstance(operator, Wide) else None  # Free, and spares two passes.
    return lambda rows: (scaled.times(rows) if scaled else operator.times(rows * scale) * scale) - rows * shift


def hessian(objective: Objective, spectrum: Spectrum, m: int, gap: Array) -> Array:
    """From all eigenpairs (vectors as rows). No two are closer than ``gap``.

    With w the weights, H = diag(Σ_j w_j ω_j²) − Σ_l Σ_j (λ_l w_j + λ_j w_l) / (λ_l − λ_j) (ω_l ∘ ω_j)(ω_l ∘ ω_j)',
    for kept l and dropped j.
    """
    values, vectors, kept = spectrum.values, spectrum.vectors, spectrum.kept
    xp, p = namespace(values), values.shape[-1]
    top, rest = values[..., p - m :, None], values[..., None, :]
    gaps = xp.maximum(top - rest, gap[..., None, None])
    coupling = objective.weight(rest) + rest * (objective.weight(top) + objective.weight(rest)) / gaps
    coupling = xp.where(kept[..., p - m :, None] & ~kept[..., None, :], coupling, 0.0)
    pairs = xp.reshape(vectors[..., p - m :, None, :] * vectors[..., None, :, :], (*values.shape[:-1], m * p, p))
    weighted = pairs * xp.reshape(-coupling, (*values.shape[:-1], m * p, 1))
    return plus_diagonal(weighted.mT @ pairs, spectrum.unexplained + objective.slope * spectrum.residuals)
