"""``FactorModel``: x = μ + L f + ε, fitted or built by hand."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from .._arrays.arrays import Array, epsilon, eye, full, is_array, is_jax, is_traced, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import assemble, record, static, updated
from .._arrays.workspace import Workspace, compute
from .._input import checks
from .._input.checks import Names, columns
from .._input.sparse import SparseRows, check_no_derivative, is_sparse
from .._input.tables import Table, as_array, check_finite, read_new_rows, table_problems
from .._moments.coding import Coding
from .._report.by_factor import exploratory_lists
from .._report.summary import Grid, Report, Summarized, is_shown_whole, row_labels, without_names
from .._rotation.rotate import by_factor, factor_labels
from . import algebra
from .hand_built import read_fields
from .scores import SCORE_METHODS, Ingredients, determinacy, score_weights
from .sparse_rows import as_dense, sparse_log_prob, sparse_scores
from .woodbury import LowRank, Pairs, positive_part

_ZERO = 64  # Rounding units, of its variable's variance, at or below which a uniqueness has no inverse.
_GLANCE = 100  # Sparse rows that show whether a table is centred.
_STAND_IN = 1e-3  # The least share of a variance that scores take to be unique, where a method has no floor.


class _Optional:
    """A field that may be left out. It then reads as its default, and is no leaf for an optimiser to train."""

    def __init__(self, default: Callable[[Array], Array]) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return None
        value = vars(model).get(self.name)
        return self.default(model.loadings) if value is None else value

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)[self.name] = value


def _identity(loadings: Array) -> Array:
    return eye(loadings.shape[-1], loadings) + full((*loadings.shape[:-2], 1, 1), 0.0, loadings)


@record
class FactorModel(Summarized):
    """The normal model whose variables, less ``mean`` and over ``scale``, have covariance L Φ L' + Ψ.

    Leading axes are a batch of models. It is a pytree whose leaves are the arguments that were given.

    Args:
        loadings: L, the pattern, (..., p, m).
        uniquenesses: The diagonal of Ψ, (..., p).
        factor_correlation: Φ, (..., m, m); the identity by default.
        mean: (..., p); zero by default.
        scale: (..., p); one by default.
        names: The variables' names, by which the columns of a data frame are matched.

    Examples:
        >>> model = mv.FactorModel(np.array([[0.8], [0.6]]), np.array([0.36, 0.64]))
        >>> model.covariance.round(2)
        array([[1.  , 0.48],
               [0.48, 1.  ]])

    References:
        Lawley and Maxwell (1971), Factor Analysis as a Statistical Method, 2nd edition.
    """

    loadings: Array = None
    uniquenesses: Array = None
    factor_correlation: Array = _Optional(_identity)
    mean: Array = _Optional(lambda loadings: full(loadings.shape[:-1], 0.0, loadings))
    scale: Array = _Optional(lambda loadings: full(loadings.shape[:-1], 1.0, loadings))
    residual_covariances: Array | None = None
    residual_pairs: Pairs = static(default=())
    names: Names = static(default=None)
    factor_names: Names = static(default=None)
    ignores_constants: bool = static(default=False)  # Whether variables without variance are left out of its algebra.

    def __init__(
        self,
        loadings: Any,
        uniquenesses: Any,
        factor_correlation: Any = None,
        mean: Any = None,
        scale: Any = None,
        *,
        residual_covariances: Any = None,
        residual_pairs: Pairs = (),
        names: Sequence[str] | None = None,
        factor_names: Sequence[str] | None = None,
    ) -> None:
        arrays = {
            "uniquenesses": uniquenesses,
            "factor_correlation": factor_correlation,
            "mean": mean,
            "scale": scale,
            "residual_covariances": residual_covariances,
        }
        vars(self).update(read_fields(loadings, arrays, residual_pairs, names, factor_names))

    @property
    def n_factors(self) -> int:
        return self.loadings.shape[-1]

    @property
    def structure(self) -> Array:
        """L Φ: the covariances of the standardised variables with the factors."""
        return self._compute(algebra.structure)

    @property
    def communalities(self) -> Array:
        """The diagonal of L Φ L'."""
        return self._compute(algebra.communalities)

    @property
    def variance_explained(self) -> Array:
        """Each factor's share of the total variance, from the diagonal of Φ L'L."""
        return compute(algebra.variance_explained, without_names(self), self._total_variance())

    @property
    def residual_correlations(self) -> Array | None:
        """``residual_covariances`` over the roots of their pairs' uniquenesses, as lavaan standardises them."""
        return None if self.residual_covariances is None else self._compute(algebra.residual_correlations)

    @property
    def covariance(self) -> Array:
        """Σ, in the data's units."""
        checks.square_limit(
            self.loadings.shape[-2], "`solve`, `log_det`, `log_prob` and `sample` do not.", checks.MAX_ALONE
        )
        return self._compute(algebra.covariance)

    @property
    def log_det(self) -> Array:
        """The log-determinant of Σ, in the data's units."""
        check_uniquenesses(self, "log_det")
        return self._compute(algebra.log_det)

    def solve(self, b: Any) -> Array:
        """Σ⁻¹ b in the data's units, for a vector (p,) or matrices (..., p, k)."""
        b, p = as_array(b, "b"), self.loadings.shape[-2]
        if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != p:
            raise ValueError(f"`b` must have shape ({p},) or (..., {p}, k), not {tuple(b.shape)}.")
        check_uniquenesses(self, "solve")
        with Workspace(self.loadings, b, also=self) as work:
            return work.give(algebra.solve(work.take(without_names(self)), work.array(b)))

    def log_prob(self, x: Any, *, missing: str = "auto") -> Array:
        """The log-density of each row of ``x`` (..., n, p), over the cells that the row has.

        ``x`` may be a SciPy sparse matrix. Under a JAX transformation rows are taken to be complete, unless
        ``missing="fiml"``.
        """
        if self._ordinal_coding() is not None:
            raise ValueError(
                "A fit of polychoric correlations has no density for the codes. Use `fit.model` on latent values."
            )
        check_uniquenesses(self, "log_prob")
        return self._on_rows(algebra.log_prob, sparse_log_prob, x, missing)[1][..., 0]

    def scores(self, x: Any, *, method: str = "regression", missing: str = "auto") -> Any:
        """Factor scores (..., n, m), as the kind of table that ``x`` is; of a SciPy sparse matrix, as an array.

        A row with empty cells is scored from the cells that it has, and one with none gets NaN. So does a
        Bartlett score whose factor the row barely measures, since nothing would bound it, and an Anderson–Rubin
        or ten Berge score to which the row's cells are too few to give unit variance.
        ``method`` is "regression", "bartlett", "anderson_rubin" or "ten_berge".
        """
        table, scores = self._on_rows(_scores, _sparse_scores, x, missing, method=self._score_method(method))
        if self._mean_unknown() and table.values.ndim == 2 and not is_traced(table.values):
            rows = table.values.dense(slice(_GLANCE)) if table.is_sparse else to_numpy(table.values)
            _warn_if_off_centre(rows.astype(float))
        return table.beside(scores, factor_labels_of(self))

    def score_weights(self, method: str = "regression") -> Array:
        """(..., p, m): scores are ``(x - mean) / scale @ weights``."""
        return self._compute(_score_weights, method=self._score_method(method))

    def determinacy(self, method: str = "regression") -> Array:
        """The correlation of each factor with the scores of a complete row.

        For a fit of polychoric correlations, these are the scores of the codes, as ``scores`` returns them.
        """
        return self._compute(_determinacy, method=self._score_method(method))

    def sample(self, n: int, *, seed: Any = 0) -> Array:
        """Draw rows (..., n, p). ``seed`` is an integer or a JAX key; JAX and NumPy draw different streams."""
        *batch, p, m = self.loadings.shape
        shape = (*batch, checks.count("n", n, 0), p + m)
        check_uniquenesses(self, "sample", negative_only=True)
        with Workspace(self.loadings, also=(self, np.zeros(0) if not is_traced(seed) else jax.numpy.zeros(0))) as work:
            model = work.take(without_names(self))
            if is_jax(model.loadings):
                key = seed
                if not checks.is_key(seed):
                    key = jax.random.key(seed if is_traced(seed) else checks.count("seed", seed, 0))
                noise = jax.random.normal(key, shape, work.dtype)
            else:
                noise = work.array(checks.generator(seed).standard_normal(shape))
            return work.give(algebra.sample(model, noise))

    def _without_names(self) -> Self:
        return updated(self, names=None, factor_names=None)

    def _compute(self, function: Callable[..., Array], **options: Any) -> Array:
        return compute(function, without_names(self), **options)

    def _ordinal_coding(self) -> Coding | None:
        return None

    def _mean_unknown(self) -> bool:
        return False

    def _chosen_columns(self) -> tuple[int, ...] | None:
        return None

    def _total_variance(self) -> Array | None:
        """Of the sample, if there is one."""
        return None

    def _on_rows(
        self, function: Callable[..., Array], of_sparse: Callable[..., Array], x: Any, missing: str, **options: Any
    ) -> tuple[Table, Array]:
        missing = checks.choice("missing", missing, ("auto", "fiml"))
        table = read_new_rows(x, "x", self.names, self.loadings.shape[-2], self._chosen_columns(), sparse=True)
        checks.warn(table_problems(x, table, "x"))
        checks.batch_shape(x=table.shape[:-2], loadings=self.loadings.shape[:-2])
        if table.is_sparse:
            check_no_derivative(self)
        data = table.values.example if table.is_sparse else table.values
        with Workspace(self.loadings, data, also=self, host=table.is_sparse) as work:
            model, gaps = work.take(without_names(self)), missing == "fiml"
            stored = table.values.matrix.data if table.is_sparse else table.values
            if not is_traced(stored) and not np.isfinite(_concrete_sum(stored)):
                check_finite(table, "x")
                gaps = True

            apply, coding = partial(function, model, gaps=gaps, **options), model._ordinal_coding()

            def of_dense(rows: Array) -> Array:
                if coding is None:
                    return apply(rows)
                return algebra.by_rows(lambda codes: apply(coding.latent(codes, self.names, "x")), rows, work.dtype)

            if not table.is_sparse:
                result = of_dense(work.rows(table.values))
            elif coding is not None or not len(table):  # The latent value of a zero is not zero.
                result = as_dense(of_dense, table.values, np.arange(len(table)))
            else:
                result = of_sparse(model, table.values, **options)
                if gaps and len(incomplete := np.unique(table.values.cells_with("isnan")[0])):
                    result[..., incomplete, :] = as_dense(of_dense, table.values, incomplete)
            result = work.give(result)
        one_row = (is_array(x) or is_sparse(x)) and x.ndim == 1 and x.shape[0] > 1 == table.shape[-2]
        return table, result[..., 0, :] if one_row else result

    def _score_method(self, method: str) -> str:
        method = checks.choice("method", method, SCORE_METHODS)
        if method in ("bartlett", "anderson_rubin") or self._scores_need_inverse():
            check_uniquenesses(self, f'method="{method}"')
        return method

    def _scores_need_inverse(self) -> bool:
        return True

    def _proper_low_rank(self) -> LowRank:
        """Σ with positive uniquenesses, also for a fit whose scores do not ask for them."""
        sigma = algebra.low_rank(self)
        return sigma if self._scores_need_inverse() else positive_part(sigma, _STAND_IN)[0]

    def _ingredients(self, method: str) -> Ingredients:
        return Ingredients.of(self.loadings, self.factor_correlation, algebra.low_rank(self))

    def _is_single(self) -> bool:
        return self.loadings.ndim == 2

    def _grids(self) -> list[Any]:
        labels, rows = factor_labels_of(self), row_labels(self.names, len(self.loadings))
        shares, correlation = self.variance_explained, self.factor_correlation
        table = by_factor(self.loadings, labels) | {"communality": self.communalities, "uniqueness": self.uniquenesses}
        factors = {"variance explained": shares}
        if (correlation != np.eye(len(labels))).any():
            factors |= by_factor(correlation, labels)
        parts: list[Any] = [Grid(rows, table), Grid(labels, factors)] if labels else [Grid(rows, table)]
        if labels and not is_shown_whole(len(rows), len(table)):
            standardized = self.loadings / algebra.implied_deviations(self)[:, None]
            if np.isfinite(standardized).all():  # A gradient has a model's form, but may have no variances.
                parts = exploratory_lists(standardized, correlation, shares, rows, labels)
        if self.residual_pairs:
            pairs = [f"{rows[i]}, {rows[j]}" for i, j in self.residual_pairs]
            sizes = {"residual covariance": self.residual_covariances, "correlation": self.residual_correlations}
            parts.append(Grid(pairs, sizes))
        return parts

    def _report(self) -> Report:
        p, m = self.loadings.shape
        return Report(f"Factor model of {p:,} variables and {m} factor{'s' * (m != 1)}", self._grids())


def factor_labels_of(model: FactorModel) -> tuple[str, ...]:
    return model.factor_names or factor_labels(model.n_factors)


def check_uniquenesses(model: FactorModel, what: str, *, negative_only: bool = False) -> None:
    """Raise if one concrete model has a uniqueness that ``what`` would have to invert, and cannot."""
    if model.loadings.ndim == 2 and not is_traced(model.loadings, model.uniquenesses):
        uniquenesses, loadings = to_numpy(model.uniquenesses), to_numpy(model.loadings)
        eps = epsilon(model.loadings) if is_jax(model.loadings) else np.finfo(float).eps
        least = _ZERO * eps * np.einsum("ij,ij->i", loadings, loadings)
        bad = uniquenesses < -16 * least if negative_only else uniquenesses <= least
        if model.ignores_constants:
            bad &= (uniquenesses != 0) | loadings.any(axis=-1)
        if bad.any():
            raise ValueError(
                f"`{what}` needs positive uniquenesses, which this model lacks for {columns(model.names, bad)}. "
                'Fit fewer factors, or use method="ml" or "minres".'
            )


@kernel
def _scores(model: FactorModel, x: Array, *, gaps: bool, method: str) -> Array:
    parts = model._ingredients(method)
    if not gaps:
        return algebra.complete_scores(model, x, parts, method)
    is_ordinal = model._ordinal_coding() is not None
    return algebra.incomplete_scores(model, x, parts, model._proper_low_rank(), method, is_ordinal=is_ordinal)


def _sparse_scores(model: FactorModel, x: SparseRows, *, method: str) -> Array:
    return sparse_scores(model, x, _score_weights(model, method=method))


@kernel
def _score_weights(model: FactorModel, *, method: str) -> Array:
    return score_weights(model._ingredients(method), method)


@kernel
def _determinacy(model: FactorModel, *, method: str) -> Array:
    return determinacy(model._ingredients(method), method)


def bare_model(loadings: Array, uniquenesses: Array, **fields: Any) -> FactorModel:
    """A model from a kernel's own arrays, with nothing checked."""
    blank = dict.fromkeys(("factor_correlation", "mean", "scale", "residual_covariances", "names", "factor_names"))
    return assemble(
        FactorModel,
        loadings=loadings,
        uniquenesses=uniquenesses,
        **blank | {"residual_pairs": (), "ignores_constants": False} | fields,
    )


def _warn_if_off_centre(z: np.ndarray) -> None:
    if len(z) >= 10 and np.median(np.abs(np.nan_to_num(z).mean(axis=0) / (np.nan_to_num(z).std(axis=0) + 1e-300))) > 1:
        checks.warn(["The fit has no means, and these rows are not centred. Standardise them, or fit their moments."])


def _concrete_sum(x: Array) -> np.ndarray:
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        return to_numpy(x.sum() if hasattr(x, "sum") else to_numpy(x).sum())
