"""``FactorFit``, and the two calls that make one."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, is_traced, nan_unless, outer, to_numpy
from .._arrays.control import kernel
from .._arrays.records import assemble, record, static, updated
from .._arrays.workspace import Workspace
from .._exploratory.exploratory import Exploratory
from .._input import checks
from .._input.checks import Names
from .._input.tables import Table
from .._model.algebra import implied_deviations
from .._model.estimator import Estimator, Recipe
from .._model.model import FactorModel
from .._model.scores import Ingredients
from .._moments.coding import Coding
from .._moments.moments import Moments, data_problems
from .._moments.reading import read_rows
from .._report.summary import Report
from .._rotation.loadings import read_target
from .._rotation.options import read_rotation
from .._rotation.rotate import rotation_problems
from .._structured.confirmatory import Confirmatory
from .._structured.modification import ModificationIndices, modification_indices
from . import diagnosis
from .goodness import GoodnessOfFit, goodness, known_covariances
from .orientation import align_fit, rotate_fit
from .repetition import aligned_alike, missing_of_refit, source_of, summarized_alike
from .routes import fit_data
from .scoring import fit_ingredients
from .table import loadings_table


@record
class FactorFit(FactorModel):
    """The result of ``efa`` or ``cfa``: a ``FactorModel``, with how it was found and how well it fits.

    Attributes:
        converged: Whether the extraction and the rotation did. An optimum on the floor counts.
        heywood: A mask (..., p) of the variables whose uniqueness is on its floor, or not positive.
        n_iter: Evaluations of the objective, from the start that won.
        discrepancy: The ML fit function F at the estimates; NaN if the sample covariance or Ψ is singular.
        n_obs: The number of observations, or their effective number under weights.
        criterion_value, n_best: The rotation's criterion, and how many of its starts reached that value.
    """

    converged: Array = None
    heywood: Array = None
    n_iter: Array = None
    discrepancy: Array = None
    n_obs: Array = None
    criterion_value: Array = None
    n_best: Array = None
    _extracted: Array = None
    _rotation_converged: Array = None
    _collapsed: Array = None
    _total_variance: Array = None
    _baseline: Array = None  # The discrepancy of uncorrelated variables.
    _log_likelihood: Array = None  # For each observation.
    _target: Array = None  # Of a Procrustes alignment; zero without one.
    _arranged: Array = None  # The loadings as an alignment ordered and reflected them; zero without one.
    _moments: Moments | None = None  # None for a wide fit.
    _recipe: Recipe = static(default=None)
    _full_information: bool = static(default=False)
    _scoring: str = static(default="sample")  # Which covariance gives score weights: see ``Estimator.scoring``.

    @property
    def model(self) -> FactorModel:
        """The bare model. Its leaves are all floating, so ``jax.grad`` and ``jax.jacrev`` take it whole."""
        return assemble(FactorModel, **{name: vars(self)[name] for name in FactorModel.__dataclass_fields__})

    @property
    def residuals(self) -> Array:
        """The sample covariances minus the implied ones, on the scale of the loadings.

        NaN where incomplete rows give no sample covariance, as for columns that are never seen together.
        """
        if self._moments is None:
            raise ValueError("A wide fit holds no p×p matrix, so it has no residuals. Fit `moments(x)` to get them.")
        return self._compute(_residuals)

    def determinacy(self, method: str = "regression") -> Array:
        """As ``FactorModel.determinacy``. For wide principal components, NaN where it needs the p×p matrix."""
        found = super().determinacy(method)
        if self._moments is None and self._scoring == "components" and method in ("bartlett", "anderson_rubin"):
            checks.warn([f'A wide fit holds no p×p matrix, so its "{method}" scores have no known determinacy.'])
            return found * np.nan
        return found

    def refit(self, data: Any, *, weights: Any = None, counts: Any = None) -> "FactorFit":
        """Fit other data with the same options, rotation and alignment included. Named columns are matched by name.

        If this is a fit of ``Moments``, rows are summarised as those were: pairwise, listwise, by EM or by
        ``polychoric``.
        """
        if (given := summarized_alike(self, data, weights, counts)) is not None:
            data, weights, counts = given, None, None
        recipe, missing = self._recipe, missing_of_refit(self)
        fit = run_fit(data, recipe.estimator, missing, weights, counts, names=self.names, chosen=recipe.columns)
        if fit.loadings.shape[-2] != (p := self.loadings.shape[-2]):
            raise ValueError(f"`data` has {fit.loadings.shape[-2]} columns, but the fit has {p} variables.")
        return aligned_alike(self, updated(fit, factor_names=self.factor_names))

    def rotate(
        self, criterion: Any, *, oblique: bool | None = None, normalize: bool | None = None, n_starts: int | None = None
    ) -> "FactorFit":
        """The same fit in another rotation, with the options of ``jaxmv.rotate``; ``None`` undoes the rotation."""
        recipe = self._recipe
        if not isinstance(recipe.estimator, Exploratory):
            raise TypeError("A confirmatory fit cannot be rotated: its pattern fixes the factors.")
        chosen = (
            (None, None) if criterion is None else read_rotation(criterion, "criterion", oblique, normalize, n_starts)
        )
        estimator = updated(recipe.estimator, criterion=chosen[0], settings=chosen[1], defers=False).for_variables(
            self.names
        )
        rotator = updated(estimator, penalty=None)
        with Workspace(
            self.loadings, also=rotator.arrays(self.loadings.shape[-2]), jax_function=rotator.needs_jax
        ) as work:
            model = work.take(self.model._bare())
            fields = work.give(
                rotate_fit(model, work.rows(self._extracted), rotator.prepared(model.loadings.shape[-2], work))
            )
        fit = updated(self, **fields, _recipe=dataclasses.replace(recipe, estimator=estimator))
        if fit.converged.ndim == 0 and not is_traced(fit):
            checks.warn(rotation_problems(fit._rotation_converged, fit._collapsed))
        return fit

    def align(self, target: Any, *, how: str = "permute") -> "FactorFit":
        """The same fit with its factors brought nearest to ``target``: loadings (..., p, m), or another fit.

        ``how="permute"`` reorders and reflects them. ``how="orthogonal"`` is the Procrustes rotation, after which
        the factors are uncorrelated.
        """
        how = checks.choice("how", how, ("permute", "orthogonal"))
        if isinstance(self._recipe.estimator, Confirmatory):
            raise TypeError(
                "A confirmatory fit keeps its pattern's order. To compare it with a target, "
                "use `align(fit.loadings, target)`."
            )
        target = read_target(target, Table(self.loadings, self.names), how)
        if target.ndim > self.loadings.ndim:
            raise ValueError("`target` has batch axes that the fit lacks.")
        with Workspace(self.loadings, also=target) as work:
            fields = align_fit(work.take(self.model._bare()), work.array(self._target), work.array(target), how=how)
            return updated(self, **work.give(fields))

    def pattern(self, threshold: float = 0.3) -> np.ndarray:
        """A pattern for ``cfa``: the Boolean (p, m) mask of standardised loadings of at least ``threshold`` in size."""
        fit = self._concrete("pattern")
        deviations = implied_deviations(fit)[:, None]
        return np.abs(fit.loadings) >= checks.number("threshold", threshold, 0, 1, closed=True) * deviations

    def table(
        self,
        *,
        sort: bool = False,
        threshold: float = 0.0,
        intervals: Any = None,
        level: float = 0.95,
        digits: int | None = None,
    ) -> Any:
        """The loadings, communalities and uniquenesses as a data frame, of the library that the data came in.

        Args:
            sort: Group the variables by their strongest factor, strongest first.
            threshold: Leave loadings empty whose standardised size is smaller than this.
            intervals: The result of ``standard_errors`` or ``bootstrap``, to add each loading's interval.
            level: The intervals' coverage.
            digits: Give text cells for a paper, such as "0.62 [0.51, 0.73]", in place of numbers.
        """
        return loadings_table(self._concrete("table"), self._recipe.library, sort, threshold, intervals, level, digits)

    def goodness_of_fit(self, *, correction: str | None = "auto") -> GoodnessOfFit:
        """The likelihood-ratio test and fit indices.

        χ² is the discrepancy times a multiplier: n with ``correction=None``, as lavaan, or n − 1 − (2p + 5)/6 − 2m/3
        with "bartlett", as ``factanal``. "auto" is Bartlett's for ``efa``, and n for ``cfa``.
        """
        estimator = self._recipe.estimator
        correction = correction and checks.choice("correction", correction, ("auto", "bartlett"))
        result = self._compute(
            goodness,
            bartlett=correction == "bartlett" or (correction == "auto" and isinstance(estimator, Exploratory)),
            valid=not diagnosis.no_theory(self),
            n_parameters=estimator.n_parameters(self.loadings.shape[-2]),
            means=self._full_information,
        )
        return updated(result, _why=diagnosis.no_test(self))

    def modification_indices(self) -> ModificationIndices:
        """For a confirmatory fit of complete data: what freeing each fixed parameter would gain."""
        estimator = self._recipe.estimator
        if not isinstance(estimator, Confirmatory):
            raise TypeError("Modification indices belong to a confirmatory fit. Make one: `cfa(data, fit.pattern())`.")
        result = self._compute(modification_indices, pattern=estimator.pattern, valid=self._kind() == "sample")
        return updated(result, names=self.names, factor_names=self._factor_labels(), _library=self._recipe.library)

    def _bare(self) -> "FactorFit":
        return updated(super()._bare(), _recipe=None)

    def _kind(self) -> str:
        return "sample" if self._moments is None else self._moments.kind

    def _ordinal_coding(self) -> Coding | None:
        return None if self._moments is None else self._moments._coding

    def _mean_unknown(self) -> bool:
        return self._kind() == "sample" and not is_traced(self.mean) and not to_numpy(self.mean).any()

    def _chosen_columns(self) -> tuple[int, ...] | None:
        return self._recipe.columns

    def _own_columns(self, data: Any) -> Table:
        return read_rows(data, "data", self.names).chosen(self._recipe.columns)

    def _concrete(self, what: str) -> "FactorFit":
        if is_traced(self) or self.loadings.ndim != 2:
            raise ValueError(
                f"`{what}` needs one concrete fit. Take a member of a batch with `jax.tree.map`, outside jit."
            )
        return jax.tree.map(to_numpy, self)

    def _scores_need_inverse(self) -> bool:
        return self._scoring in ("model", "restricted") or (self._scoring == "sample" and self._moments is None)

    def _ingredients(self, method: str) -> Ingredients:
        return fit_ingredients(self, super()._ingredients(method), method)

    def _batch_notes(self) -> list[str]:
        notes = super()._batch_notes()
        return notes and [*notes, f"{self.heywood.any(axis=-1).sum():,} with a Heywood case."]

    def _report(self) -> Report:
        return diagnosis.report(self)


@kernel
def _residuals(fit: FactorFit) -> Array:
    assert fit._moments is not None
    residuals = fit._moments.covariance / outer(fit.scale, fit.scale) - fit._low_rank().dense()
    return nan_unless(known_covariances(fit), residuals) if fit._full_information else residuals


def quiet_fit(
    data: Any,
    estimator: Estimator,
    missing: str,
    weights: Any = None,
    counts: Any = None,
    *,
    init: Any = None,
    names: Names = None,
    chosen: tuple[int, ...] | None = None,
) -> FactorFit:
    """Fit the columns of ``data`` that have these ``names``, or failing names the ``chosen`` ones, or all."""
    if isinstance(data, Moments) and data._listwise:
        missing = "listwise"
    fields = fit_data(data, estimator, missing, weights, counts, init, names, chosen)
    if isinstance(data, Moments) and data.mean.shape[-1] > fields["loadings"].shape[-2]:
        fields["_recipe"] = dataclasses.replace(fields["_recipe"], source=source_of(data))
    return assemble(FactorFit, **fields, _arranged=fields["_target"])  # Both start as zeros.


def run_fit(data: Any, *args: Any, **options: Any) -> FactorFit:
    """``quiet_fit``, with one warning for what went wrong in a single concrete fit."""
    fit = quiet_fit(data, *args, **options)
    if fit.converged.ndim == 0 and not is_traced(fit):
        fresh = not isinstance(data, Moments) and fit._kind() != "sample" and fit._moments is not None
        checks.warn(diagnosis.problems(fit) + (data_problems(fit._moments) if fresh else []))  # type: ignore[arg-type]
    return fit
