"""Rotation criteria: functions of the loadings, to be minimised. Values are scaled as GPArotation's.

Below, L is the (p, m) loading matrix and S holds its squares.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from .._arrays.arrays import (
    Array,
    arange,
    as_float,
    column_products,
    column_sums,
    constant,
    diagonal,
    epsilon,
    eye,
    is_array,
    namespace,
    total,
)
from .._arrays.derivatives import stop_gradient
from .._arrays.functions import UserFunction
from .._arrays.linalg import inverse, log_det
from .._arrays.records import record, static
from .._input.checks import Names
from .._input.tables import in_order_of
from .loadings import read_loadings


class Criterion:
    """A built-in criterion states its gradient, which lets libraries without autodiff run it."""

    oblique: ClassVar[bool] = True
    normalize: ClassVar[bool] = False
    n_starts: ClassVar[int] = 8

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def with_curvature(self, factors: Array) -> tuple[Array, Array, Array | None]:
        """As the search takes it, with factors as rows. Also a bound on the second derivative in each loading, where
        that differs enough to guide the search."""
        value, gradient = self.value_and_gradient(factors.mT)
        return value, gradient.mT, None

    def for_variables(self, names: Names) -> "Criterion":
        """With anything that it holds for each variable put in their order."""
        return self

    def __call__(self, loadings: Array) -> Array:
        return self.value_and_gradient(loadings)[0]

    def gradient(self, loadings: Array) -> Array:
        return self.value_and_gradient(loadings)[1]

    def __repr__(self) -> str:
        shown = [f"{name}={value}" for name, value in vars(self).items() if name not in ("target", "names")]
        return f"{type(self).__name__}({', '.join(shown)})"


def _row_sums(x: Array) -> Array:
    return namespace(x).sum(x, axis=-1, keepdims=True)


def _quartic(loadings: Array, squares: Array, weights: Array) -> tuple[Array, Array]:
    """A criterion ΣS∘W / 4 whose W is a symmetric linear function of S."""
    return total(column_products(squares, weights)) / 4, loadings * weights


class Orthomax(Criterion):
    """Orthogonal by default. Rotated obliquely, each is the Crawford–Ferguson criterion that it equals."""

    oblique, normalize, n_starts = False, True, 4

    def kappa(self, p: int, m: int) -> float:
        raise NotImplementedError

    def turns_pairs(self, oblique: bool) -> bool:
        """Whether each pair of factors may be turned by itself. With κ above varimax's, pairs interact too much."""
        return isinstance(self, Varimax | Quartimax) and not oblique

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        return CrawfordFerguson(self.kappa(*loadings.shape[-2:])).value_and_gradient(loadings)


@record
class Varimax(Orthomax):
    """Minus the spread of S within columns, −Σ(S − column mean)² / 4 (Kaiser, 1958).

    S holds the squared loadings.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Varimax()).loadings[0].round(2)
        array([0.28, 0.62, 0.15])

    References:
        Kaiser (1958), The varimax criterion for analytic rotation in factor analysis. Psychometrika 23.
    """

    def kappa(self, p: int, m: int) -> float:
        return 1 / p

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        squares = loadings * loadings
        return _quartic(loadings, squares, column_sums(squares) / loadings.shape[-2] - squares)


@record
class Quartimax(Orthomax):
    """−ΣS² / 4.

    S holds the squared loadings, so this favours variables that load on one factor each.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Quartimax()).loadings[0].round(2)
        array([0.27, 0.63, 0.13])

    References:
        Neuhaus and Wrigley (1954), The quartimax method. British Journal of Statistical Psychology 7.
    """

    def kappa(self, p: int, m: int) -> float:
        return 0.0

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        squares = loadings * loadings
        return _quartic(loadings, squares, -squares)


@record
class Equamax(Orthomax):
    """Crawford–Ferguson with κ = m / 2p.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Equamax()).loadings[0].round(2)
        array([0.28, 0.16, 0.62])

    References:
        Crawford and Ferguson (1970), A general rotation criterion and its use in orthogonal rotation. Psychometrika 35.
    """

    def kappa(self, p: int, m: int) -> float:
        return m / (2 * p)


@record
class Parsimax(Orthomax):
    """Crawford–Ferguson with κ = (m − 1) / (p + m − 2).

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Parsimax()).loadings[0].round(2)
        array([0.28, 0.16, 0.62])

    References:
        Crawford and Ferguson (1970), A general rotation criterion and its use in orthogonal rotation. Psychometrika 35.
    """

    def kappa(self, p: int, m: int) -> float:
        return (m - 1) / (p + max(m - 2, 0))


@record
class CrawfordFerguson(Criterion):
    """Products of S within rows, weighted 1 − ``kappa``, and within columns (Crawford and Ferguson, 1970).

    With S the squared loadings, it is ((1 − κ) Σ SᵢⱼSᵢₗ + κ Σ SᵢⱼSₖⱼ) / 4, over l ≠ j and k ≠ i.

    Args:
        kappa: κ. Rotated orthogonally, 0 is quartimax and 1 / p is varimax.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.CrawfordFerguson(kappa=0.5)).loadings[0].round(2)
        array([0.12, 0.63, 0.09])

    References:
        Crawford and Ferguson (1970), A general rotation criterion and its use in orthogonal rotation. Psychometrika 35.
    """

    kappa: float = 0.0

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        squares = loadings * loadings
        weights = (1 - self.kappa) * _row_sums(squares) + self.kappa * column_sums(squares) - squares
        return _quartic(loadings, squares, weights)


@record
class Quartimin(Criterion):
    """The sum of products of S within rows, over ordered pairs of factors, divided by 4.

    With S the squared loadings, it is Σ SᵢⱼSᵢₗ / 4, over l ≠ j.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Quartimin()).loadings[0].round(2)
        array([0.19, 0.6 , 0.03])

    References:
        Jennrich and Sampson (1966), Rotation for simple loadings. Psychometrika 31.
    """

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        squares = loadings * loadings
        return _quartic(loadings, squares, _row_sums(squares) - squares)


@record
class Oblimin(Criterion):
    """Quartimin with the share ``gamma`` of each column's mean removed. Above zero, factors can collapse.

    With S the squared loadings, it is Σ Sᵢⱼ (Sᵢₗ − γ times the mean of column l) / 4, over l ≠ j.

    Args:
        gamma: γ. Zero is quartimin, and lower values make the factors correlate less.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Oblimin(gamma=-0.5)).loadings[0].round(2)
        array([0.22, 0.59, 0.05])

    References:
        Jennrich and Sampson (1966), Rotation for simple loadings. Psychometrika 31.
    """

    gamma: float = 0.0

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        squares = loadings * loadings
        others = _row_sums(squares) - squares
        return _quartic(loadings, squares, others - self.gamma / loadings.shape[-2] * column_sums(others))


@record
class Geomin(Criterion):
    """The sum over rows of the geometric mean of S + ``epsilon``.

    With S the squared loadings, it is Σᵢ (∏ⱼ (Sᵢⱼ + ε))^(1/m).

    Args:
        epsilon: ε, which keeps one zero loading from making its row's product zero.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Geomin()).loadings[0].round(2)
        array([0.19, 0.6 , 0.03])

    References:
        Yates (1987), Multivariate Exploratory Data Analysis.
        Browne (2001), An overview of analytic rotation in exploratory factor analysis. Multivariate Behavioral Research
        36.
    """

    n_starts = 30
    epsilon: float = 0.01

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        value, gradient, _ = self.with_curvature(loadings.mT)
        return value, gradient.mT

    def with_curvature(self, factors: Array) -> tuple[Array, Array, Array]:
        xp, m = namespace(factors), factors.shape[-2]
        shifted = factors * factors + self.epsilon
        means = xp.exp(xp.sum(xp.log(shifted), axis=-2, keepdims=True) / m)  # The product would underflow in float32.
        weights = 2 / m * means / shifted
        del shifted  # With one more such array, glibc returns them all to the system at every step.
        return total(means), factors * weights, weights


@record
class Bentler(Criterion):
    """−log det(S'S scaled to a unit diagonal) / 4.

    S holds the squared loadings.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Bentler()).loadings[0].round(2)
        array([0.15, 0.62, 0.  ])

    References:
        Bentler (1977), Factor simplicity index and transformations. Psychometrika 42.
    """

    n_starts = 16

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        xp = namespace(loadings)
        squares = loadings * loadings
        products = squares.mT @ squares
        weights = eye(loadings.shape[-1], loadings) / diagonal(products)[..., None] - inverse(products)
        value = (xp.sum(xp.log(diagonal(products)), axis=-1) - log_det(products)) / 4
        return value, loadings * (squares @ weights)


@record
class Infomax(Criterion):
    """log m minus the mutual information of rows and columns in the table S / ΣS.

    S holds the squared loadings. The criterion is McKeon's (1968), whose manuscript Browne describes.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Infomax()).loadings[0].round(2)
        array([0.15, 0.02, 0.62])

    References:
        Browne (2001), An overview of analytic rotation in exploratory factor analysis. Multivariate Behavioral Research
        36.
    """

    n_starts = 16

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        xp = namespace(loadings)
        squares = loadings * loadings
        size = total(squares)[..., None, None]
        cells = squares / size + epsilon(stop_gradient(loadings)) ** 2  # So that 0 log 0 is 0.
        surprise = xp.log(cells / _row_sums(cells) / column_sums(cells))
        information = total(cells * surprise)
        value = xp.log(constant(float(loadings.shape[-1]), loadings)) - information
        return value, 2 * loadings * (information[..., None, None] - surprise) / size


@record
class Bifactor(Criterion):
    """Four times quartimin on every factor but the first, which is left general (Jennrich and Bentler, 2011).

    With S the squared loadings, it is Σ SᵢⱼSᵢₗ, over l ≠ j with neither the first.

    Examples:
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Bifactor()).loadings[0].round(2)
        array([ 0.68,  0.12, -0.12])

    References:
        Jennrich and Bentler (2011), Exploratory bi-factor analysis. Psychometrika 76.
    """

    oblique, n_starts = False, 30

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        specific = as_float(arange(loadings.shape[-1], loadings) > 0, loadings)
        value, gradient = Quartimin().value_and_gradient(loadings * specific)
        return 4 * value, 4 * gradient


@record
class Target(Criterion):
    """The sum of squared differences from ``target``, in which NaN leaves a loading free.

    It is a (p, m) array, or a frame or a fit whose variables are matched by name.

    Args:
        target: The loadings to come near, usually zeros and NaN.
        names: The variables' names, for an array.

    Examples:
        >>> target = np.repeat([[0, np.nan, 0], [np.nan, 0, 0], [0, 0, np.nan]], 3, axis=0)
        >>> target[8, 1] = np.nan
        >>> mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Target(target)).loadings[0].round(2)
        array([0.3 , 0.62, 0.12])

    References:
        Browne (1972), Orthogonal rotation to a partially specified target. British Journal of Mathematical and
        Statistical Psychology 25.
    """

    oblique, n_starts = False, 16
    target: Array
    names: Names = static(default=None)

    def __post_init__(self) -> None:
        if not is_array(self.target):
            given = read_loadings(self.target, "target", free_cells=True)
            vars(self).update(target=given.values, names=given.names)

    def for_variables(self, names: Names) -> "Target":
        return Target(in_order_of(names, self.target, self.names, "target"), names) if self.names and names else self

    def value_and_gradient(self, loadings: Array) -> tuple[Array, Array]:
        xp = namespace(loadings)
        misfit = xp.where(xp.isnan(self.target), 0.0, loadings - self.target)
        return total(misfit * misfit), 2 * misfit


@record
class Promax(Criterion):
    """Varimax loadings V, then the least-squares fit of V T to the target sign(V) |V|^``power``.

    Promax minimises no criterion, so its value is NaN. ``normalize`` governs its varimax step, and ``variant`` the fit.

    Args:
        power: Above one.
        variant: "stats" takes V as it is, as R's ``stats::promax``. "psych" normalises the rows in both steps, as
            factor_analyzer, ``psych::fa`` and ``psych::kaiser``. "spss" normalises those of the target alone, as SPSS.

    Examples:
        >>> fit = mv.efa(mv.datasets.holzinger(), 3, rotation=mv.criteria.Promax(variant="psych"))
        >>> fit.factor_correlation[0].round(2)
        array([1.  , 0.26, 0.39])

    References:
        Hendrickson and White (1964), British Journal of Statistical Psychology 17, 65–70.
    """

    normalize, n_starts = True, 4
    power: float = 4.0
    variant: str = static(default="stats")


@record
class Custom(Criterion):
    """A user's JAX function of one loading matrix, with its gradient by autodiff."""

    oblique, n_starts = False, 16
    function: UserFunction

    def value_and_gradient(self, loadings: Array) -> Any:
        return jnp.vectorize(jax.value_and_grad(self.function), signature="(p,m)->(),(p,m)")(loadings)
