"""``rotate``, ``align`` and ``congruence`` for bare loading matrices."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, is_traced, namespace, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import record, static, updated
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import Names
from .._input.tables import in_order_of
from .._report.summary import Grid, Report, Summarized, figure, row_labels
from .._solvers.matrix_functions import polar, reciprocal, root
from .arrangement import toward
from .criteria import Criterion, Custom
from .loadings import read_loadings, read_target
from .options import arrays_in, describe, prepared, read_rotation
from .transform import Settings, find_rotation


def factor_labels(m: int) -> tuple[str, ...]:
    return tuple(f"F{j + 1}" for j in range(m))


def by_factor(matrix: Any, labels: Any) -> dict[str, Any]:
    return dict(zip(labels, matrix.T, strict=True))


def rotation_problems(converged: Any, collapsed: Any) -> list[str]:
    if collapsed:
        return ["The rotation collapsed: its factors became almost identical. Try another criterion or fewer factors."]
    if not converged:
        return ["The rotation did not converge. If the rows differ much in size, normalise or standardise."]
    return []


@record
class Rotation(Summarized):
    """The result of ``rotate``.

    Attributes:
        loadings: The pattern, (..., p, m): the input times ``transform``.
        factor_correlation: (..., m, m).
        transform: (..., m, m).
        criterion_value: At the solution; under Kaiser normalisation, of the normalised rows.
        converged: False too if the factors collapsed.
        collapsed: Whether every start ran toward a singular factor correlation matrix.
        n_best: How many of the ``n_starts`` starts reached the best value. If it is one, try more starts.
    """

    loadings: Array
    factor_correlation: Array
    transform: Array
    criterion_value: Array
    converged: Array
    collapsed: Array
    n_best: Array
    n_starts: int = static()
    names: Names = static(default=None)
    _title: str = static(default="")

    def _is_single(self) -> bool:
        return self.loadings.ndim == 2

    def _report(self) -> Report:
        (p, m), correlation = self.loadings.shape, self.factor_correlation
        parts: list[Any] = [
            f"Criterion {figure(self.criterion_value, 6)}, reached by {self.n_best} of {self.n_starts} starts.",
            Grid(row_labels(self.names, p), by_factor(self.loadings, factor_labels(m))),
        ]
        if (correlation != np.eye(m)).any():
            parts.append(Grid(factor_labels(m), by_factor(correlation, factor_labels(m)), "correlation"))
        return Report(self._title.capitalize(), parts, rotation_problems(self.converged, self.collapsed))


@record
class Alignment(Summarized):
    """The result of ``align``: ``loadings`` is the input times ``transform``. ``numpy.asarray`` gives the loadings."""

    loadings: Array
    transform: Array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(to_numpy(self.loadings), dtype=dtype, copy=copy)

    def _is_single(self) -> bool:
        return self.loadings.ndim == 2

    def _report(self) -> Report:
        p, m = self.loadings.shape
        return Report("Aligned loadings", [Grid(row_labels(None, p), by_factor(self.loadings, factor_labels(m)))])


@kernel
def _rotate(loadings: Array, criterion: Criterion, *, settings: Settings) -> Rotation:
    found = find_rotation(loadings, criterion, settings)
    transform, correlation, *rest = found
    return Rotation(loadings @ transform, correlation, transform, *rest, settings.n_starts)  # type: ignore[call-arg]


def rotate(
    loadings: Any,
    criterion: Any,
    *,
    oblique: bool | None = None,
    normalize: bool | None = None,
    n_starts: int | None = None,
) -> Rotation:
    """Rotate the loadings of uncorrelated factors to the best value that several fixed starts reach.

    It minimises the criterion of L T. T is orthogonal or, if factors may correlate, Φ = (T'T)⁻¹ has a unit diagonal.

    Args:
        loadings: (..., p, m).
        criterion: A name, an object from ``criteria``, or a JAX function of one (p, m) matrix to minimise.
        oblique: Whether factors may correlate. By default they may, except under the orthomax family,
            bifactor, a target or a function.
        normalize: Whether to rotate rows of unit length (Kaiser). By default, for the orthomax family and promax.
        n_starts: By default 4 to 30, as the criterion is prone to local optima.

    Returns:
        A ``Rotation``, with ``loadings`` L T, ``factor_correlation`` Φ and ``transform`` T.

    Examples:
        >>> unrotated = mv.efa(mv.datasets.holzinger(), 3, rotation=None).loadings
        >>> mv.rotate(unrotated, "oblimin").loadings[0].round(2)
        array([0.19, 0.6 , 0.03])

    References:
        Browne (2001), An overview of analytic rotation in exploratory factor analysis. Multivariate Behavioral Research
        36.
    """
    chosen, settings = read_rotation(criterion, "criterion", oblique, normalize, n_starts)
    if hasattr(loadings, "factor_correlation"):
        raise TypeError("`loadings` must be a matrix. To rotate a fit, use `fit.rotate(criterion)`.")
    table = read_loadings(loadings, "loadings")
    chosen, (p, m) = chosen.for_variables(table.names), table.shape[-2:]
    if m > p:
        raise ValueError(f"`loadings` has {p} rows and {m} columns. Variables go in rows: transpose it.")
    with Workspace(table.values, also=arrays_in(chosen, (p, m)), jax_function=isinstance(chosen, Custom)) as work:
        result = work.give(
            _rotate(work.array(table.values), prepared(chosen, settings, (p, m), work), settings=settings)
        )
    if result.converged.ndim == 0 and not is_traced(result):
        checks.warn(rotation_problems(result.converged, result.collapsed))
    return updated(result, names=table.names, _title=describe(chosen, settings))


def aligning(loadings: Array, target: Array, how: str) -> Array:
    """The transform that aligns ``loadings``."""
    return toward(loadings, target) if how == "permute" else polar(loadings.mT @ target)


@kernel
def _align(loadings: Array, target: Array, *, how: str) -> Alignment:
    transform = aligning(loadings, target, how)
    return Alignment(loadings @ transform, transform)


def align(loadings: Any, target: Any, *, how: str = "permute") -> Alignment:
    """Bring ``loadings`` (..., p, m) nearest to ``target`` in least squares.

    It minimises ‖L T − ``target``‖² over the signed permutations T, or over the orthogonal T.

    ``how="permute"`` reorders and reflects the columns, and ignores cells where ``target`` is NaN;
    ``how="orthogonal"`` is the Procrustes rotation.

    Args:
        loadings, target: (..., p, m).
        how: "permute" or "orthogonal".

    Returns:
        An ``Alignment``, with ``loadings`` L T and ``transform`` T.

    Examples:
        >>> target = np.array([[0.8, 0.1], [0.7, 0.2], [0.1, 0.6]])
        >>> mv.align(-target[:, ::-1], target).loadings[0]
        array([0.8, 0.1])

    References:
        Schönemann (1966), A generalized solution of the orthogonal Procrustes problem. Psychometrika 31.
    """
    how = checks.choice("how", how, ("permute", "orthogonal"))
    table = read_loadings(loadings, "loadings")
    target = read_target(target, table, how)
    with Workspace(table.values, also=target) as work:
        return work.give(_align(work.array(table.values), work.array(target), how=how))


@kernel
def _congruence(a: Array, b: Array) -> Array:
    def unit(x: Array) -> Array:
        squares = namespace(x).sum(x * x, axis=-2, keepdims=True)
        return x * reciprocal(root(squares, squares != 0), squares != 0)

    return unit(a).mT @ unit(b)


def congruence(a: Any, b: Any) -> Array:
    """Tucker's coefficient, the cosine, of each column of ``a`` (rows of the result) with each column of ``b``.

    For two columns it is Σab / √(Σa² Σb²).

    Args:
        a, b: Loadings (..., p, m) and (..., p, k). Named variables are matched by name.

    Returns:
        The coefficients, (..., m, k).

    Examples:
        >>> mv.congruence(np.array([[0.6], [0.8]]), np.array([[0.3, 0.8], [0.4, 0.6]])).round(2)
        array([[1.  , 0.96]])

    References:
        Lorenzo-Seva and ten Berge (2006), Tucker's congruence coefficient as a meaningful index of factor similarity.
        Methodology 2.
    """
    one, other = read_loadings(a, "a"), read_loadings(b, "b")
    first, second = one.values, in_order_of(one.names, other.values, other.names, "b")
    if first.shape[-2] != second.shape[-2]:
        raise ValueError(f"`a` has {first.shape[-2]} variables, but `b` has {second.shape[-2]}.")
    checks.batch_shape(a=first.shape[:-2], b=second.shape[:-2])
    with Workspace(first, second) as work:
        return work.give(_congruence(work.array(first), work.array(second)))
