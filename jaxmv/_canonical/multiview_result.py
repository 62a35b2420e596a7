"""``MultiviewFit``: the result of ``multiview_cca``."""

from functools import partial
from typing import Any

import numpy as np

from .._arrays.arrays import Array
from .._arrays.records import record, static, updated, with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import Names
from .._input.frames import make_frame
from .._input.tables import Table, read_new_rows, table_problems
from .._moments.moments import Moments, data_notes, data_problems
from .._report.labels import coding_notes
from .._report.summary import Grid, Report, Summarized, row_labels, whole
from .arguments import list_views, view_label
from .constants import notes_on_ignored
from .new_rows import cells_used, of_completed_rows, project
from .scaling import places
from .table import one_fit_on_host, pair_labels

_SHOWN = 5  # Components whose loadings a summary prints.


@record
class MultiviewInternals:
    """What the package keeps about how a fit was made. It is not part of the public interface."""

    moments: Moments | None = None  # Of all the views side by side; None if one is wide.
    varies: list[Array] | None = None  # With constant="ignore", a mask of each view's columns that were used.
    library: str | None = static(default=None)


@record
class MultiviewFit(Summarized):
    """The result of ``multiview_cca``. A list has an entry for each of the m views; the last axis runs over the k
    components.

    Attributes:
        correlations: (..., k), the mean over pairs of views of the correlation of their variates. They need not fall.
        weights: A list of (..., p, k), in the data's units. Centred columns times these are the variates.
        loadings: A list of (..., p, k): the correlations of each view's columns with its own variates.
        pair_correlations: (..., m, m, k), of the variates of each two views.
        variances: (..., m, k), of the variates. They average one, and a view that shares little of a component has
            little variance in it. For two views they are all one.
        means, names: Of each view's columns.
        ranks, shrinkage: (..., m).
        n_obs: The number of rows.
        converged: False where a member of a batch, or traced data, had no answer.

    Examples:
        >>> import jaxmv as mv
        >>> x = mv.datasets.holzinger().values
        >>> mc = mv.multiview_cca([x[:, :3], x[:, 3:6], x[:, 6:]], 2)
        >>> [variates.shape for variates in mc.transform([x[:5, :3], x[:5, 3:6], x[:5, 6:]])]
        [(5, 2), (5, 2), (5, 2)]

    References:
        Kettenring (1971), Canonical analysis of several sets of variables. Biometrika 58.
    """

    correlations: Array
    weights: list[Array]
    loadings: list[Array]
    pair_correlations: Array
    variances: Array
    means: list[Array]
    ranks: Array
    n_obs: Array
    shrinkage: Array
    converged: Array
    internals: MultiviewInternals
    names: tuple[Names, ...] | None = static(default=None)

    @property
    def n_components(self) -> int:
        return self.correlations.shape[-1]

    @property
    def n_views(self) -> int:
        return len(self.weights)

    def transform(self, views: Any) -> list[Any]:
        """The variates (..., n, k) of new rows, each as the kind of table that its view is.

        Each view is projected by itself, and None in the place of one gives None. An empty cell is predicted from
        the rest of its own view, and a wholly empty row gets NaN.
        """
        views = list_views(views)
        if len(views) != self.n_views:
            raise ValueError(
                f"The fit has {self.n_views} views, but `views` holds {len(views)}. Put None for one that you lack."
            )
        given = {i: view for i, view in enumerate(views) if view is not None}
        tables = {
            i: read_new_rows(view, view_label(i), self._names_of(i), self.means[i].shape[-1])
            for i, view in given.items()
        }
        checks.warn([problem for i in given for problem in table_problems(given[i], tables[i], view_label(i))])
        results: list[Any] = [None] * self.n_views
        with Workspace(self.correlations, [table.values for table in tables.values()]) as work:
            for i, table in tables.items():
                checks.batch_shape(fit=self.correlations.shape[:-1], **{view_label(i): table.shape[:-2]})
                results[i] = table.beside(work.give(self._variates(i, table, work)), pair_labels(self.n_components))
        return results

    def table(self, what: str = "loadings") -> Any:
        """The "loadings" or "weights" of all the views, as a data frame with each variable's view."""
        what = checks.choice("what", what, ("loadings", "weights"))
        grid = one_fit_on_host(self)._grid(what, self.n_components)
        return make_frame({"variable": grid.rows, **grid.columns}, self.internals.library, "variable")

    def _names_of(self, view: int) -> Names:
        return self.names[view] if self.names else None

    def _variates(self, view: int, table: Table, work: Workspace) -> Array:
        weights, mean = work.array(self.weights[view]), work.array(self.means[view])
        moments, own = self.internals.moments, places([mean.shape[-1] for mean in self.means])[view]
        varies = None if self.internals.varies is None else work.take(self.internals.varies[view])
        used, function = {view_label(view): cells_used(table, mean, varies, work)}, partial(project, weights, None)
        return of_completed_rows(
            function, used, [mean], varies, lambda: moments and work.array(moments.covariance)[..., own, own]
        )

    def _grid(self, what: str, count: int) -> Grid:
        """The first components of a field, with the views one above another."""
        parts = getattr(self, what)
        rows = [name for i, part in enumerate(parts) for name in row_labels(self._names_of(i), len(part))]
        views = [str(i) for i, part in enumerate(parts) for _ in part]
        values = dict(zip(pair_labels(count), np.concatenate(parts).T, strict=False))
        return Grid(rows, {"view": views} | values, what)

    def _without_names(self) -> "MultiviewFit":
        return with_internals(updated(self, names=None), library=None)

    def _is_single(self) -> bool:
        return self.correlations.ndim == 1

    def _report(self) -> Report:
        moments, k = self.internals.moments, self.n_components
        notes = [] if moments is None else data_notes(moments)
        notes += coding_notes(*(self.names or ()))
        for i, varies in enumerate(self.internals.varies or ()):
            notes += notes_on_ignored(f"view {i}", self._names_of(i), varies)
        if self.shrinkage.any():
            notes.append(f"Shrinkage of each view: {checks.listing(f'{c:g}' for c in self.shrinkage)}.")
        shown = min(k, 2 * _SHOWN)
        variances = {f"variance {i}": own[:shown] for i, own in enumerate(self.variances)}
        parts: list[str | Grid] = [
            *notes,
            Grid(pair_labels(shown), {"correlation": self.correlations[:shown]} | variances),
            self._grid("loadings", min(k, _SHOWN)),
            "A correlation is the mean over pairs of views. A variance shows how much that view takes part.",
        ]
        problems = [] if moments is None else data_problems(moments)
        if not self.converged:
            problems.append("The components were not found: see that the data are finite and vary, or add shrinkage.")
        n_variables = sum(map(len, self.means))
        sizes = f"{n_variables:,} variables in {self.n_views} views, {k} component{'s' * (k > 1)}"
        return Report(f"Multiview CCA: {sizes}, n = {whole(self.n_obs)}", parts, problems)
