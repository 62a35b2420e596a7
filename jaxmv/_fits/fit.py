"""``FactorFit``, and the two calls that make one."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, is_traced, namespace, nan_unless, outer, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import assemble, record, updated, with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.design import set_apart
from .._input.tables import Table
from .._model.algebra import implied_deviations, low_rank
from .._model.scores import Ingredients
from .._moments.coding import Coding
from .._moments.moments import Moments
from .._report.summary import Report, without_names
from .._rotation.loadings import read_target
from .._rotation.options import read_rotation
from .._rotation.rotate import rotation_problems
from .._structured.modification import ModificationIndices
from . import diagnosis
from .dropped import check_can_drop, columns_used, fit_ignoring, without_ignored
from .fitted import Fitted, Targets, of_first_group
from .goodness import GoodnessOfFit, known_covariances
from .modification import modification_indices
from .orientation import align_model, rotate_model, with_factors
from .parameters import model_text, parameter_grids, parameters_frame
from .pipeline import with_rotation
from .repetition import aligned_alike, check_n_columns, job_of_refit, source_of, summarized_alike
from .routes import Job, Sampling, fit_data
from .schmid_leiman import SchmidLeiman, schmid_leiman_of
from .scoring import fit_ingredients
from .table import loadings_table
from .testing import goodness_of


@record
class FactorFit(Fitted):
    """The result of ``efa`` or ``cfa``: a ``FactorModel``, with how it was found and how well it fits.

    The model is Σ = L Φ L' + Ψ, and F = log det Σ − log det S + tr(S Σ⁻¹) − p.

    Attributes:
        converged: Whether the extraction and the rotation did. An optimum on the floor counts.
        heywood: A mask (..., p) of the variables whose uniqueness is on its floor, or not positive.
        n_iter: Evaluations of the objective, from the start that won.
        discrepancy: The ML fit function F at the estimates; NaN if the sample covariance or Ψ is singular.
            It is computed when it is read.
        n_obs: The number of observations, or their effective number under weights.
        criterion_value, n_best: The rotation's criterion, and how many of its starts reached that value.
        l1: The strength of the L1 penalty, which is zero without one.
        model: The bare model. Its leaves are all floating, so ``jax.grad`` and ``jax.jacrev`` take it whole.

    Examples:
        >>> fit = mv.efa(mv.datasets.holzinger(), 3)
        >>> print(fit.converged, fit.discrepancy.round(3))
        True 0.076

    References:
        Lawley and Maxwell (1971), Factor Analysis as a Statistical Method, 2nd edition.
    """

    @property
    def residuals(self) -> Array:
        """The sample covariances minus the implied ones, on the scale of the loadings.

        NaN where incomplete rows give no sample covariance, as for columns that are never seen together.
        """
        if self.internals.moments is None:
            raise ValueError("A wide fit holds no p×p matrix, so it has no residuals. Fit `moments(x)` to get them.")
        return self._compute(_residuals)

    def determinacy(self, method: str = "regression") -> Array:
        """As ``FactorModel.determinacy``. For wide principal components, NaN where it needs the p×p matrix."""
        found = super().determinacy(method)
        is_wide_components = self.internals.moments is None and self.internals.scoring == "components"
        if is_wide_components and method in ("bartlett", "anderson_rubin"):
            checks.warn([f'A wide fit holds no p×p matrix, so its "{method}" scores have no known determinacy.'])
            return found * np.nan
        return found

    def refit(self, data: Any, *, weights: Any = None, counts: Any = None, clusters: Any = None) -> "FactorFit":
        """Fit other data with the same options, rotation and alignment included. Named columns are matched by name.

        If this is a fit of ``Moments``, rows are summarised as those were: pairwise, listwise, by EM or by
        ``polychoric``.
        """
        named = self.internals.recipe.named
        data, _, clusters = set_apart(data, *named.unless_given(None, clusters))
        if (given := summarized_alike(self, data, weights, counts)) is not None:
            data, weights, counts = given, None, None
        fit = run_fit(data, job_of_refit(self, Sampling(weights, counts, None, clusters, named)))
        check_n_columns(fit.loadings.shape[-2], self.loadings.shape[-2])
        return aligned_alike(self, fit)

    def rotate(
        self, criterion: Any, *, oblique: bool | None = None, normalize: bool | None = None, n_starts: int | None = None
    ) -> "FactorFit":
        """The same fit in another rotation, with the options of ``jaxmv.rotate``; ``None`` undoes the rotation."""
        recipe = self.internals.recipe
        if not recipe.estimator.rotates:
            raise TypeError("A confirmatory fit cannot be rotated: its pattern fixes the factors.")
        chosen = (
            (None, None) if criterion is None else read_rotation(criterion, "criterion", oblique, normalize, n_starts)
        )
        estimator = recipe.estimator.with_rotation(*chosen).for_variables(self.names)
        rotator, p = updated(estimator, penalty=None), self.loadings.shape[-2]
        with Workspace(self.loadings, also=rotator.arrays(p), jax_function=rotator.needs_jax) as work:
            model, rotated = work.give(rotate_model(work.take(without_names(self.model)), rotator.prepared(p, work)))
        no_target = namespace(model.loadings).zeros_like(model.loadings)
        fit = with_rotation(with_factors(self, model, Targets(no_target, no_target)), rotated)
        fit = with_internals(fit, recipe=dataclasses.replace(recipe, estimator=estimator))
        if fit.converged.ndim == 0 and not is_traced(fit):
            checks.warn(rotation_problems(fit.internals.rotation_converged, fit.internals.collapsed))
        return fit

    def align(self, target: Any, *, how: str = "permute") -> "FactorFit":
        """The same fit with its factors brought nearest to ``target``: loadings (..., p, m), or another fit.

        ``how="permute"`` reorders and reflects them. ``how="orthogonal"`` is the Procrustes rotation, after which
        the factors are uncorrelated.
        """
        how = checks.choice("how", how, ("permute", "orthogonal"))
        if not self.internals.recipe.estimator.rotates:
            raise TypeError(
                "A confirmatory fit keeps its pattern's order. To compare it with a target, "
                "use `align(fit.loadings, target)`."
            )
        target = read_target(target, Table(self.loadings, self.names), how)
        if target.ndim > self.loadings.ndim:
            raise ValueError("`target` has batch axes that the fit lacks.")
        with Workspace(self.loadings, also=target) as work:
            model, earlier = work.take((without_names(self.model), self.internals.alignment))
            return with_factors(self, *work.give(align_model(model, earlier, work.array(target), how=how)))

    def schmid_leiman(self) -> SchmidLeiman:
        """An oblique ``efa`` as a general factor and uncorrelated specific ones.

        One ML factor of Φ has loadings γ. The general loadings are Lγ, and the specific ones L diag(√(1 − γ²)).
        Two factors do not identify γ, so their loadings are taken to be of equal size.

        Returns:
            A ``SchmidLeiman``, whose ``loadings`` (..., p, m + 1) have the general factor first.

        Examples:
            >>> mv.efa(mv.datasets.holzinger(), 3, rotation="oblimin").schmid_leiman().second_order_loadings.round(2)
            array([0.51, 0.64, 0.42])

        References:
            Schmid and Leiman (1957), Psychometrika 22, 53–61.
        """
        return schmid_leiman_of(self)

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
        return loadings_table(
            self._concrete("table"), self.internals.recipe.library, sort, threshold, intervals, level, digits
        )

    def parameters(self, errors: Any = None, *, level: float = 0.95) -> Any:
        """A data frame with a row for each parameter, as lavaan's ``parameterEstimates``.

        The columns are ``lhs``, ``op``, ``rhs``, ``group``, ``free``, ``estimate`` and ``standardized``. Estimates
        are in the data's units, with divisor n. ``free`` numbers the free parameters, so equal ones share a number;
        it is zero for the rest. A column that ``constant="ignore"`` left out has no rows.

        Args:
            errors: The result of ``standard_errors`` or ``bootstrap``. It adds ``se`` (zero for what is not free),
                ``standardized_se``, ``z``, ``p_value``, and the interval from ``lower`` to ``upper``.
            level: The intervals' coverage.
        """
        return parameters_frame(without_ignored(self._concrete("parameters"), labelled=True), errors, level)

    def text(self) -> str:
        """A confirmatory fit's model in lavaan's syntax, with every parameter stated."""
        return model_text(self)

    def goodness_of_fit(
        self,
        *rows: Any,
        correction: str | None = "auto",
        weights: Any = None,
        counts: Any = None,
        groups: Any = None,
        clusters: Any = None,
    ) -> GoodnessOfFit:
        """The test of the model, and fit indices.

        χ² is the discrepancy times a multiplier: n − 1 − (2p + 5)/6 − 2m/3 with "bartlett", as ``factanal``, and
        otherwise n, as lavaan. With "auto" it is Bartlett's for ``efa``, and n for ``cfa``; p then comes from
        ``scaled_chi_square``, which allows for the rows' distribution, weights, clusters and empty cells.

        Args:
            rows: The fit's own, for the named corrections and the robust indices.
            correction: "auto"; "bartlett" or None for the classical test; "satorra_bentler" or "yuan_bentler" for
                lavaan's MLM and MLR. A fit by "dwls" or "uls" takes "auto", "scaled_shifted" (lavaan's WLSMV, which
                "auto" differs from only in its p-value), "satorra_bentler" (WLSM), or None for unscaled indices.
            weights, counts, groups, clusters: Those of the fit, when its rows are given.
        """
        if rows:
            check_can_drop(self, "`goodness_of_fit` with rows")
        return goodness_of(without_ignored(self), rows, correction, Sampling(weights, counts, groups, clusters))

    def modification_indices(
        self, *rows: Any, weights: Any = None, counts: Any = None, groups: Any = None, clusters: Any = None
    ) -> ModificationIndices:
        """For a confirmatory fit: what freeing each parameter that is fixed, or held equal to another, would gain.

        With empty cells, a large fit needs its ``rows``, with what it was told of them. So does each member of a batch,
        taken by itself: for the whole batch they are NaN.
        """
        return modification_indices(self, rows, Sampling(weights, counts, groups, clusters))

    def _score_method(self, method: str) -> str:
        method, table = super()._score_method(method), self.internals.recipe.estimator.pattern
        if method != "regression" and table is not None and not table.loadings.any(axis=0).all():
            raise ValueError(f'A higher-order factor has no "{method}" scores. Use method="regression".')
        return method

    def _ordinal_coding(self) -> Coding | None:
        return self.internals.coding

    def _total_variance(self) -> Array:
        return self.internals.total_variance

    def _mean_unknown(self) -> bool:
        return self.internals.kind == "sample" and not is_traced(self.mean) and not to_numpy(self.mean).any()

    def _chosen_columns(self) -> tuple[int, ...] | None:
        return self.internals.recipe.columns

    def _concrete(self, what: str) -> "FactorFit":
        if is_traced(self) or of_first_group(self, self.n_obs).ndim:
            raise ValueError(
                f"`{what}` needs one concrete fit. Take a member of a batch with `jax.tree.map`, outside jit."
            )
        return jax.tree.map(to_numpy, self)

    def _scores_need_inverse(self) -> bool:
        return self.internals.scoring in ("model", "restricted") or (
            self.internals.scoring == "sample" and self.internals.moments is None
        )

    def _ingredients(self, method: str) -> Ingredients:
        return fit_ingredients(self, super()._ingredients(method), self._proper_low_rank, method)

    def _batch_notes(self) -> list[str]:
        notes = super()._batch_notes()
        return notes and [*notes, f"{self.heywood.any(axis=-1).sum():,} with a Heywood case."]

    def _report(self) -> Report:
        if (kept := columns_used(self)) is not None:
            report = without_ignored(self, labelled=True)._report()
            note = f"Ignored, for lack of variance or of values: {checks.columns(self.names, ~kept)}."
            return report._replace(parts=[report.parts[0], note, *report.parts[1:]])
        grids = self._grids() if self.internals.parameters is None else parameter_grids(self)
        return diagnosis.report(self, grids, self.goodness_of_fit())


@kernel
def _residuals(fit: FactorFit) -> Array:
    assert fit.internals.moments is not None
    residuals = fit.internals.moments.covariance / outer(fit.scale, fit.scale) - low_rank(fit).dense()
    return nan_unless(known_covariances(fit), residuals) if fit.internals.full_information else residuals


def quiet_fit(data: Any, job: Job) -> FactorFit:
    if isinstance(data, Moments) and data.internals.listwise:
        job = job._replace(missing="listwise")
    found = fit_ignoring(data, job) if job.estimator.ignores_constants else fit_data(data, job)
    fit = assemble(FactorFit, **vars(found) | {"factor_names": job.factor_names})
    if isinstance(data, Moments) and data.mean.shape[-1] > fit.loadings.shape[-2]:
        return with_internals(fit, recipe=dataclasses.replace(fit.internals.recipe, source=source_of(data)))
    return fit


def run_fit(data: Any, job: Job) -> FactorFit:
    """``quiet_fit``, with one warning for what went wrong in a single concrete fit."""
    try:
        fit = quiet_fit(data, job)
    except checks.NoVarianceError as error:
        if job.estimator.rotates and not job.estimator.ignores_constants:
            raise ValueError(f'{error} Or have `efa` leave such columns out: `constant="ignore"`.') from None
        raise
    estimates = fit.converged, fit.n_obs, fit.loadings, fit.uniquenesses, fit.mean, fit.scale
    if fit.converged.ndim == (fit.internals.n_groups > 1) and not is_traced(estimates):
        checks.warn(diagnosis.all_problems(fit, of_data=not isinstance(data, Moments)))
    return fit
