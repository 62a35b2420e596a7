"""``CanonicalFit``: the result of a canonical correlation analysis."""

from functools import partial
from typing import Any

from .._arrays.arrays import Array, is_traced, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import record, updated, with_internals
from .._arrays.workspace import Workspace, compute
from .._input import checks
from .._input.sparse import check_no_derivative
from .._input.tables import Table
from .._moments.moments import NO_THEORY, data_notes, data_problems, has_classical_theory, is_unrepaired, was_repaired
from .._report.labels import coding_notes
from .._report.summary import Grid, Report, Summarized, row_labels, whole, without_names
from .constants import columns_used, notes_on_ignored, only_varying
from .fitted import SELECTED, CanonicalPairs, is_sparse, mean_square, standardized_weights
from .new_rows import of_block, project, read_new_blocks
from .probabilistic import log_prob, predicted
from .significance import CanonicalTests, canonical_tests, note_on_tests, sequential_columns
from .sparse_blocks import in_dense_pieces, sparse_variates
from .table import TABLES, both_blocks, one_fit_on_host, pair_labels, pairs_table

_SHOWN = 5  # Pairs whose loadings a summary prints.

_mean_square = kernel(mean_square)


@record
class CanonicalFit(CanonicalPairs, Summarized):
    """The result of ``cca``. Each ``x_`` attribute has a ``y_`` twin; the last axis runs over the k pairs.

    The variates of x are (x − ``x_mean``) times ``x_weights``, and likewise for y.

    Attributes:
        correlations: Of each pair of variates in the sample. Under shrinkage they need not fall.
        x_weights: (..., p, k), in the data's units, giving variates of unit variance.
        x_standardized_weights: The same for standardised columns: times each column's standard deviation, once any
            confounders are removed.
        x_loadings, x_cross_loadings: The correlations of x with its own variates, and with those of y.
        x_variance_explained: The share of x's standardised variance in each of its variates.
        x_redundancy: The share of it that each variate of y explains.
        x_mean, x_rank, x_names, n_obs: Of the data. With ``l1``, the rank is the most that the shape allows.
        shrinkage: (..., 2), for x and for y.
        l1: The strength of the penalty.
        converged: False where a member of a batch, or traced data, had no answer.

    Examples:
        >>> marks = mv.datasets.exam_marks()
        >>> mv.cca(marks["mec", "vec"], marks["alg", "ana", "sta"]).x_loadings[:, 0].round(2)
        array([0.83, 0.93])

    References:
        Hotelling (1936), Relations between two sets of variates. Biometrika 28.
        Stewart and Love (1968), A general canonical correlation index. Psychological Bulletin 70.
    """

    @property
    def n_components(self) -> int:
        return self.correlations.shape[-1]

    @property
    def l1(self) -> Array:
        strengths = self.internals.l1
        return 0 * self.shrinkage[..., 0] if strengths is None else strengths

    @property
    def x_standardized_weights(self) -> Array:
        return standardized_weights(self.x_weights, self.internals.x_scale)

    @property
    def y_standardized_weights(self) -> Array:
        return standardized_weights(self.y_weights, self.internals.y_scale)

    @property
    def x_variance_explained(self) -> Array:
        return compute(_mean_square, self.x_loadings, self.internals.x_varies)

    @property
    def y_variance_explained(self) -> Array:
        return compute(_mean_square, self.y_loadings, self.internals.y_varies)

    @property
    def x_redundancy(self) -> Array:
        return compute(_mean_square, self.x_cross_loadings, self.internals.x_varies)

    @property
    def y_redundancy(self) -> Array:
        return compute(_mean_square, self.y_cross_loadings, self.internals.y_varies)

    def transform(self, x: Any = None, y: Any = None, *, confounds: Any = None) -> Any:
        """The variates ``(u, v)`` of new rows, as the kind of table that they are; given one block, its own alone.

        An empty cell is predicted from the rest of its own block, and a wholly empty row gets NaN.
        """
        if x is None and y is None:
            raise TypeError("Give `x`, `y` or both.")
        tables, results = read_new_blocks(self, x, y, confounds, sparse=True), []
        with self._workspace(tables) as work:
            fit = work.take(self._without_density())
            for side in (side for side in "xy" if side in tables):
                weights, slopes = getattr(fit, f"{side}_weights"), getattr(fit.internals, f"{side}_slopes")
                if (variates := sparse_variates(fit, side, tables)) is None:
                    of_dense = partial(of_block, partial(project, weights, slopes), fit, side, work=work)
                    variates = in_dense_pieces(of_dense, tables, -2)
                results.append(tables[side].beside(work.give(variates), pair_labels(self.n_components)))
        return results[0] if len(results) == 1 else tuple(results)

    def predict(self, x: Any, *, confounds: Any = None) -> Any:
        """The expected y of new rows, in the data's units: ȳ + Cov(y, u) Cov(u)⁻¹ u, for the variates u of x.

        Without shrinkage this is the mean of y given x in probabilistic CCA. It is reduced-rank regression, and with
        all pairs ordinary least squares. Empty cells are treated as in ``transform``.

        Args:
            x: Rows (..., n, p).
            confounds: Their confounders, if the fit had any. What those predict of y is added.

        Returns:
            (..., n, q), as the kind of table that ``x`` is. A column of y that was ignored gets its one value, or zero.

        Examples:
            >>> marks = mv.datasets.exam_marks()
            >>> closed, opened = marks["mec", "vec"], marks["alg", "ana", "sta"]
            >>> mv.cca(closed, opened, 1).predict(closed)[0].round()
            array([69., 66., 63.])

        References:
            Bach and Jordan (2005). A probabilistic interpretation of canonical correlation analysis. Technical Report
            688, Department of Statistics, University of California, Berkeley.
        """
        tables = self._rows_of_model("predict", {"x": x}, confounds)
        with self._workspace(tables) as work:
            fit = work.take(self._without_density())
            of_dense = partial(of_block, partial(predicted, fit), fit, "x", work=work)
            y = work.give(in_dense_pieces(of_dense, tables, -2))
        return tables["x"].beside(y, row_labels(self.y_names, y.shape[-1]))

    def log_prob(self, x: Any, y: Any, *, confounds: Any = None) -> Array:
        """The log-density of each row of x and y together under probabilistic CCA, in the data's units.

        The rows are normal. Each block keeps its own covariance, and between them it is Σx A P B' Σy, for the weights
        A and B and the correlations P of the pairs. With shrinkages c and d, Σx and Σy are the shrunken matrices, and
        the covariance between the blocks is scaled by √((1 − c)(1 − d)), which keeps the whole a covariance matrix.
        A wide block has a diagonal matrix plus what its 32 leading principal components have above the noise.
        The mean over held-out rows compares numbers of pairs.

        Args:
            x, y: Rows (..., n, p) and (..., n, q). A concrete row with empty cells gets the density of the others,
                unless the fit is wide.
            confounds: Their confounders, if the fit had any. The density is conditional on them.

        Returns:
            (..., n).

        Examples:
            >>> marks = mv.datasets.exam_marks()
            >>> closed, opened = marks["mec", "vec"], marks["alg", "ana", "sta"]
            >>> float(mv.cca(closed, opened, 1).log_prob(closed, opened).mean().round(2))
            -19.26

        References:
            Bach and Jordan (2005). A probabilistic interpretation of canonical correlation analysis. Technical Report
            688, Department of Statistics, University of California, Berkeley.
        """
        tables = self._rows_of_model("log_prob", {"x": x, "y": y}, confounds)
        with self._workspace(tables) as work:
            return work.give(in_dense_pieces(partial(log_prob, work.take(without_names(self)), work=work), tables, -1))

    def tests(self, correction: str | None = "auto") -> CanonicalTests:
        """Tests that each pair and all later ones are uncorrelated, for a fit without shrinkage or ``l1``.

        The classical tests assume independent rows, in which one block is normal and its spread does not depend on
        the other. The scaled test does not. Each row or cluster adds a matrix M to the covariance of the variates that
        are tested, so Pillai's sum V has the mean Σ‖M‖² and the variance 2 Σ⟨M, M′⟩², over pairs of different units.
        V is referred to the multiple of a χ² that has those moments.

        Args:
            correction: With "auto", a step keeps its classical p-values where those moments are close to normal
                theory's. Otherwise, and always with clusters, they are the scaled test's. None gives the classical
                ones, as R does. A fit of ``Moments`` has only those, and one of a repaired matrix has none.

        Returns:
            ``CanonicalTests``, with an entry (..., k) for each step.

        Examples:
            >>> marks = mv.datasets.exam_marks()
            >>> mv.cca(marks["mec", "vec"], marks["alg", "ana", "sta"]).tests(correction=None).p_value.round(2)
            array([0.  , 0.93])

        References:
            Rao (1951). An asymptotic expansion of the distribution of Wilks' criterion. Bulletin of the International
            Statistical Institute 33, 177–180.
            Satterthwaite (1946). An approximate distribution of estimates of variance components. Biometrics
            Bulletin 2, 110–114.
        """
        if correction is not None and not (isinstance(correction, str) and correction == "auto"):
            raise ValueError(f'`correction` must be "auto", or None for the classical p-values, not {correction!r}.')
        moments, why = self.internals.moments, NO_THEORY.get(self.internals.kind, "")
        if not why and was_repaired(moments):
            why = "the matrix was repaired, which chose its least eigenvalues, and so the greatest correlations"
        if not is_traced(self.shrinkage) and to_numpy(self.shrinkage).any():
            why = "they do not hold under shrinkage; use `permutation_test`"
        if is_sparse(self):
            why = f"{SELECTED}; use `permutation_test`"
        if not why and not is_traced(self.converged) and not to_numpy(self.converged).any():
            why = "the pairs were not found"
        classical = self.converged if moments is None else has_classical_theory(moments) & is_unrepaired(moments)
        scaled = self.internals.scaled if correction else None
        bare = with_internals(self._without_density(), moments=None, scaled=scaled)
        return updated(compute(canonical_tests, bare, classical), _why=why)

    def table(
        self, what: str = "loadings", *, intervals: Any = None, level: float = 0.95, digits: int | None = None
    ) -> Any:
        """One field of both blocks as a data frame, of the library that the data came in.

        Args:
            what: "loadings", "cross_loadings", "weights" or "standardized_weights".
            intervals: The result of ``standard_errors`` or ``bootstrap``, to add each estimate's interval.
            level: The intervals' coverage.
            digits: Give text cells for a paper, such as "0.62 [0.51, 0.73]", in place of numbers.
        """
        what = checks.choice("what", what, TABLES)
        return pairs_table(one_fit_on_host(self), what, intervals, level, digits)

    def _workspace(self, tables: dict[str, Table]) -> Workspace:
        data = [table.values.example if table.is_sparse else table.values for table in tables.values()]
        if sparse := any(table.is_sparse for table in tables.values()):
            check_no_derivative((self.correlations, data))
        return Workspace(self.correlations, data, host=sparse)

    def _rows_of_model(self, method: str, blocks: dict[str, Any], confounds: Any) -> dict[str, Table]:
        for side, block in blocks.items():
            if block is None:
                raise TypeError(f"`{method}` needs the rows of `{side}`.")
        if self.internals.kind == "polychoric":
            raise ValueError(f"A fit of polychoric correlations has no model of the codes, which `{method}` needs.")
        return read_new_blocks(self, blocks["x"], blocks.get("y"), confounds, sparse=True)

    def _without_density(self) -> "CanonicalFit":
        """Without names, and without the large arrays that only ``log_prob`` reads."""
        return with_internals(without_names(self), x_within=None, y_within=None)

    def _notes(self) -> list[str]:
        notes = [] if self.internals.moments is None else data_notes(self.internals.moments)
        notes += coding_notes(self.x_names, self.y_names)
        notes += notes_on_ignored("x", self.x_names, self.internals.x_varies)
        notes += notes_on_ignored("y", self.y_names, self.internals.y_varies)
        if self.shrinkage.any():
            toward = "" if all(self.internals.standardized) else ", toward the mean variance"
            notes.append(f"Shrinkage {self.shrinkage[0]:g} for x and {self.shrinkage[1]:g} for y{toward}.")
        if self.l1:
            x, y = (", ".join(map(str, (w != 0).sum(axis=0)[: 2 * _SHOWN])) for w in (self.x_weights, self.y_weights))
            notes.append(f"L1 strength {self.l1:g}. Weights that are not zero, by pair: {x} in x; {y} in y.")
        if self.internals.confound_mean is not None:
            notes.append(f"Confounders removed: {len(self.internals.confound_mean)}.")
        if self.internals.clustered:
            notes.append(f"Rows are in {self.internals.n_clusters:,} clusters.")
        return notes

    def _without_names(self) -> "CanonicalFit":
        unnamed = updated(self, x_names=None, y_names=None)
        return with_internals(unnamed, confound_names=None, cluster_column=None, library=None)

    def _is_single(self) -> bool:
        return self.correlations.ndim == 1

    def _report(self) -> Report:
        tests, labels = self.tests(), pair_labels(self.n_components)
        pairs = {
            "correlation": self.correlations,
            "x variance": self.x_variance_explained,
            "y variance": self.y_variance_explained,
        }
        pairs |= {"x redundancy": self.x_redundancy, "y redundancy": self.y_redundancy}
        what = "standardized_weights" if self.l1 else "loadings"
        rows, blocks, shown = both_blocks(self, what)
        parts: list[str | Grid] = [
            *self._notes(),
            Grid(labels[: 2 * _SHOWN], {k: v[: 2 * _SHOWN] for k, v in (pairs | sequential_columns(tests)).items()}),
            Grid(rows, {"block": blocks} | dict(zip(labels[:_SHOWN], shown.T, strict=False)), what.replace("_", " ")),
            note_on_tests(tests),
        ]
        sizes = f"{len(self.x_mean):,} + {len(self.y_mean):,} variables, {len(labels)} pair{'s' * (len(labels) > 1)}"
        problems = [] if self.internals.moments is None else data_problems(self.internals.moments)
        if not self.converged:
            problems.append("The pairs were not found: see that the data are finite and vary, or add shrinkage.")
        return Report(f"Canonical correlation analysis: {sizes}, n = {whole(self.n_obs)}", parts, problems)


def read_blocks_for(fit: CanonicalPairs, x: Any, y: Any, confounds: Any) -> dict[str, Table]:
    """A fit's own rows, for inference: without the columns that it ignored."""
    tables, kept = read_new_blocks(fit, x, y, confounds), columns_used(fit)
    return tables if kept is None else only_varying(tables, kept)
