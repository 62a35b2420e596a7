"""``GroupFit``."""

from typing import Any

import jax

from .._arrays.arrays import Array, namespace
from .._arrays.records import assemble, record, updated
from .._input.design import group_number, set_apart
from .._model.coded import CodedModel
from .._model.model import FactorModel
from .._report.summary import Report, Summarized, without_names
from .._structured.modification import ModificationIndices
from . import diagnosis
from .fit import FactorFit, run_fit
from .fitted import of_first_group, over_groups
from .goodness import GoodnessOfFit
from .own_rows import read_same_groups
from .parameters import parameter_grids
from .repetition import job_of_refit, own_columns
from .routes import Sampling


@record
class GroupFit(Summarized):
    """The result of ``cfa`` with ``groups``: one measurement model for each group, fitted together.

    In each group, Σ = Λ Φ Λ' + Θ and μ = ν + Λ α, with that group's values of the parameters that are not shared.

    Its methods are those of ``FactorFit``. Those that take the rows take ``groups`` too, unless the fit was given
    the name of their column.

    Attributes:
        groups: The labels, sorted.
        loadings, uniquenesses, factor_correlation, heywood: As in a ``FactorFit``, with an axis of groups in front
            of their own. Each group's factors have unit variance here: ``parameters`` has what the groups share.
        converged, n_iter, discrepancy: Of the whole fit. The discrepancy is the groups', averaged by their sizes.
        n_obs: Of all groups together.

    Examples:
        >>> tests = mv.datasets.holzinger()
        >>> fit = mv.cfa(tests, "visual =~ x1 + x2 + x3", groups=["a", "b"] * 150 + ["a"], equal=["loadings"])
        >>> fit.groups, fit.loadings.shape, int(fit.goodness_of_fit().df)
        (('a', 'b'), (2, 3, 1), 2)

    References:
        Jöreskog (1971), Simultaneous factor analysis in several populations. Psychometrika 36.
    """

    members: FactorFit  # Its last batch axis is the groups. It is not part of the public interface.

    groups = property(lambda self: self.members.internals.recipe.labels)
    loadings = property(lambda self: self.members.loadings)
    uniquenesses = property(lambda self: self.members.uniquenesses)
    factor_correlation = property(lambda self: self.members.factor_correlation)
    heywood = property(lambda self: self.members.heywood)
    n_iter = property(lambda self: of_first_group(self.members, self.members.n_iter))
    n_obs = property(lambda self: over_groups(self.members, self.members.n_obs))
    names = property(lambda self: self.members.names)
    factor_names = property(lambda self: self.members.factor_names)

    @property
    def converged(self) -> Array:
        return namespace(self.n_obs).all(self.members.converged, axis=-1)

    @property
    def discrepancy(self) -> Array:
        return over_groups(self.members, self.members.n_obs * self.members.discrepancy) / self.n_obs

    def group(self, label: Any) -> FactorModel:
        """That group's model, for its ``covariance``, ``log_prob`` or ``scores``. Those are standardised within it."""
        place = (*[slice(None)] * self.n_obs.ndim, group_number(label, self.groups), ...)
        model, coding = self.members.model, self.members.internals.coding
        return jax.tree.map(
            lambda a: a[place], model if coding is None else assemble(CodedModel, **vars(model), coding=coding)
        )

    def parameters(self, errors: Any = None, *, level: float = 0.95) -> Any:
        return self.members.parameters(errors, level=level)

    def text(self) -> str:
        return self.members.text()

    def goodness_of_fit(self, *rows: Any, correction: str | None = "auto", **of_rows: Any) -> GoodnessOfFit:
        return self.members.goodness_of_fit(*rows, correction=correction, **of_rows)

    def modification_indices(self, *rows: Any, **of_rows: Any) -> ModificationIndices:
        return self.members.modification_indices(*rows, **of_rows)

    def refit(
        self, data: Any, *, groups: Any = None, weights: Any = None, counts: Any = None, clusters: Any = None
    ) -> "GroupFit":
        """Fit other rows of the same groups, with the same options."""
        fit, recipe = self.members, self.members.internals.recipe
        data, groups, clusters = set_apart(data, *recipe.named.unless_given(groups, clusters))
        if groups is None:
            raise TypeError("`refit` needs the `groups` of the new rows.")
        table = own_columns(fit, data)
        sampling = Sampling(weights, counts, read_same_groups(table, groups, None, self.groups), clusters, recipe.named)
        return GroupFit(run_fit(table, job_of_refit(fit, sampling)))

    def _without_names(self) -> "GroupFit":
        return updated(self, members=without_names(self.members))

    def _is_single(self) -> bool:
        return self.members.loadings.ndim == 3

    def _shapes(self) -> dict[str, Any]:
        return vars(self.members)

    def _report(self) -> Report:
        return diagnosis.report_of_groups(self.members, parameter_grids(self.members), self.goodness_of_fit())


def members_of(fit: Any) -> Any:
    """A ``GroupFit`` as its ``members``, and anything else as it is."""
    return fit.members if isinstance(fit, GroupFit) else fit
