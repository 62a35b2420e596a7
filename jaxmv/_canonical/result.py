"""``CanonicalFit``: the result of a canonical correlation analysis."""

from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, constant, epsilon, eye, is_traced, namespace, nan_unless, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import record, updated, with_internals
from .._arrays.workspace import Workspace, compute
from .._input import checks
from .._input.checks import columns
from .._input.frames import make_frame
from .._input.tables import Table, check_finite, check_paired, read_new_rows, table_problems
from .._moments.incomplete import completed_rows
from .._moments.moments import NO_THEORY, data_notes, data_problems, has_classical_theory, variables_at
from .._moments.sample import side_by_side, standardized
from .._report.labels import coding_notes
from .._report.summary import Grid, Report, Summarized, row_labels, whole, without_names
from .fitted import CanonicalPairs
from .significance import CanonicalTests, canonical_tests, explained, sequential_columns, why_no_tests

_SHOWN = 5  # Pairs whose loadings a summary prints.


def pair_labels(k: int) -> list[str]:
    return [f"CC{j + 1}" for j in range(k)]


@record
class CanonicalFit(CanonicalPairs, Summarized):
    """The result of ``cca``. Each ``x_`` attribute has a ``y_`` twin; the last axis runs over the k pairs.

    Attributes:
        correlations: Of each pair of variates in the sample. Under shrinkage they need not fall.
        x_weights: (..., p, k), in the data's units, giving variates of unit variance.
        x_loadings, x_cross_loadings: The correlations of x with its own variates, and with those of y.
        x_variance_explained: The share of x's standardised variance in each of its variates.
        x_redundancy: The share of it that each variate of y explains.
        x_mean, x_rank, x_names, n_obs: Of the data.
        shrinkage: (..., 2), for x and for y.
        converged: False where a member of a batch, or traced data, had no answer.
    """

    @property
    def n_components(self) -> int:
        return self.correlations.shape[-1]

    @property
    def x_variance_explained(self) -> Array:
        return compute(_mean_square, self.x_loadings)

    @property
    def y_variance_explained(self) -> Array:
        return compute(_mean_square, self.y_loadings)

    @property
    def x_redundancy(self) -> Array:
        return compute(_mean_square, self.x_cross_loadings)

    @property
    def y_redundancy(self) -> Array:
        return compute(_mean_square, self.y_cross_loadings)

    def transform(self, x: Any = None, y: Any = None, *, confounds: Any = None) -> Any:
        """The variates ``(u, v)`` of new rows, as the kind of table that they are; given one block, its own alone.

        An empty cell is predicted from the rest of its own block, and a wholly empty row gets NaN.
        """
        if x is None and y is None:
            raise TypeError("Give `x`, `y` or both.")
        tables = read_blocks_for(self, x, y, confounds)
        with Workspace(self.correlations, [table.values for table in tables.values()]) as work:
            fit, nuisance = work.take(without_names(self)), tables.get("confounds")
            sides = [side for side in "xy" if side in tables]
            variates = [work.give(fit._variates(side, tables[side], nuisance, work)) for side in sides]
        results = [
            tables[side].beside(v, pair_labels(self.n_components)) for side, v in zip(sides, variates, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def tests(self) -> CanonicalTests:
        """Sequential and overall tests of the correlations, which assume normal rows and no shrinkage."""
        why = NO_THEORY.get(self.internals.kind, "")
        if not is_traced(self.shrinkage) and to_numpy(self.shrinkage).any():
            why = "they do not hold under shrinkage; use `permutation_test`"
        if not why and not is_traced(self.converged) and not to_numpy(self.converged).any():
            why = "the pairs were not found"
        moments = self.internals.moments
        classical = self.converged if moments is None else has_classical_theory(moments)
        tests = compute(canonical_tests, with_internals(without_names(self), moments=None), classical)
        return explained(tests, why)

    def table(self, what: str = "loadings") -> Any:
        """The "loadings", "cross_loadings" or "weights" of both blocks, as a data frame."""
        what = checks.choice("what", what, ("loadings", "cross_loadings", "weights"))
        if is_traced(self) or self.correlations.ndim != 1:
            raise ValueError(
                "`table` needs one concrete fit. Take a member of a batch with `jax.tree.map`, outside jit."
            )
        rows, blocks, values = both_blocks(jax.tree.map(to_numpy, self), what)
        table = {"variable": rows, "block": blocks} | dict(zip(pair_labels(self.n_components), values.T, strict=True))
        return make_frame(table, self.internals.library, "variable")

    def _variates(self, side: str, table: Table, nuisance: Table | None, work: Workspace) -> Array:
        p, q, moments = self.x_mean.shape[-1], self.y_mean.shape[-1], self.internals.moments
        own, blocks = list(range(p) if side == "x" else range(p, p + q)), [work.array(table.values)]
        if moments is not None and moments.internals.coding is not None:
            blocks = [moments.internals.coding.pick(own).latent(blocks[0], table.names, side)]
        means, weights, slopes = (
            [getattr(self, f"{side}_mean")],
            getattr(self, f"{side}_weights"),
            getattr(self.internals, f"{side}_slopes"),
        )
        if nuisance is not None:
            blocks, means = [*blocks, work.array(nuisance.values)], [*means, self.internals.confound_mean]
            own += range(p + q, p + q + nuisance.shape[-1])
        variates = _project(blocks, means, weights, slopes)
        if is_traced(variates) or np.isfinite(to_numpy(variates)).all():
            return variates
        for argument, given in ((side, table), ("confounds", nuisance or table)):
            check_finite(given, argument)
        z = side_by_side([block - mean[..., None, :] for block, mean in zip(blocks, means, strict=True)])
        empty, width = np.isnan(to_numpy(z)), table.shape[-1]
        blank = empty[..., :width].all(axis=-1)
        if moments is None:
            if (holes := empty[~blank].any(axis=0)).any():
                where = (
                    f"`{side}` has empty cells in {columns(table.names, holes[:width])}"
                    if holes[:width].any()
                    else "`confounds` has empty cells"
                )
                raise ValueError(f"{where}, and a wide fit holds no covariance matrix to predict them from.")
            return variates
        correlation, scale = standardized(variables_at(moments, own).covariance + eye(len(own), z) * 1e-30)
        z = (
            completed_rows(z / scale[..., None, :], correlation + epsilon(z) ** 0.6 * eye(len(own), z), empty)
            * scale[..., None, :]
        )
        blocks = [z[..., :width], z[..., width:]][: len(means)]
        variates = _project(blocks, [0 * mean for mean in means], weights, slopes)
        return nan_unless(constant(~blank, z), variates)

    def _without_names(self) -> "CanonicalFit":
        return with_internals(updated(self, x_names=None, y_names=None), confound_names=None, library=None)

    def _is_single(self) -> bool:
        return self.correlations.ndim == 1

    def _report(self) -> Report:
        tests, labels = self.tests(), pair_labels(self.n_components)
        notes = [] if self.internals.moments is None else data_notes(self.internals.moments)
        notes += coding_notes(self.x_names, self.y_names)
        if self.shrinkage.any():
            notes.append("Shrinkage {:g} for x and {:g} for y.".format(*self.shrinkage))
        if self.internals.confound_mean is not None:
            notes.append(f"Confounders removed: {len(self.internals.confound_mean)}.")
        pairs = {
            "correlation": self.correlations,
            "x variance": self.x_variance_explained,
            "y variance": self.y_variance_explained,
        }
        pairs |= {"x redundancy": self.x_redundancy, "y redundancy": self.y_redundancy}
        rows, blocks, loadings = both_blocks(self, "loadings")
        parts: list[str | Grid] = [
            *notes,
            Grid(
                labels[: 2 * _SHOWN],
                {
                    k: v[: 2 * _SHOWN]
                    for k, v in (pairs | ({} if why_no_tests(tests) else sequential_columns(tests))).items()
                },
            ),
            Grid(rows, {"block": blocks} | dict(zip(labels[:_SHOWN], loadings.T, strict=False)), "loadings"),
            why_no_tests(tests) or "Each row of tests is Rao's, that this and all later correlations are zero.",
        ]
        sizes = f"{len(self.x_mean):,} + {len(self.y_mean):,} variables, {len(labels)} pair{'s' * (len(labels) > 1)}"
        problems = [] if self.internals.moments is None else data_problems(self.internals.moments)
        problems += (
            []
            if self.converged
            else ["The pairs were not found: see that the data are finite and vary, or add shrinkage."]
        )
        return Report(f"Canonical correlation analysis: {sizes}, n = {whole(self.n_obs)}", parts, problems)


def read_blocks_for(fit: CanonicalPairs, x: Any, y: Any, confounds: Any) -> dict[str, Table]:
    """Rows for this fit, checked against its columns and against each other."""
    if (confounds is None) != (fit.internals.confound_mean is None):
        needs = "was made with confounders, so it needs" if confounds is None else "has no confounders, so it takes no"
        raise ValueError(f"This fit {needs} `confounds`.")
    given = {
        "x": (x, fit.x_names, fit.x_mean),
        "y": (y, fit.y_names, fit.y_mean),
        "confounds": (confounds, fit.internals.confound_names, fit.internals.confound_mean),
    }
    tables = {k: read_new_rows(a, k, names, mean.shape[-1]) for k, (a, names, mean) in given.items() if a is not None}
    checks.warn([problem for k in tables for problem in table_problems(given[k][0], tables[k], k)])
    check_paired(**tables)
    checks.batch_shape(fit=fit.correlations.shape[:-1], **{name: table.shape[:-2] for name, table in tables.items()})
    return tables


def both_blocks(fit: CanonicalPairs, what: str) -> tuple[list[str], list[str], np.ndarray]:
    """The names, the blocks and the values of a field of x above its twin of y."""
    x, y = getattr(fit, f"x_{what}"), getattr(fit, f"y_{what}")
    rows = [*row_labels(fit.x_names, len(x)), *row_labels(fit.y_names, len(y))]
    return rows, ["x"] * len(x) + ["y"] * len(y), np.concatenate([x, y])


@kernel
def _mean_square(loadings: Array) -> Array:
    return namespace(loadings).mean(loadings * loadings, axis=-2)


@kernel
def _project(blocks: list[Array], means: list[Array], weights: Array, slopes: Array | None) -> Array:
    variates = (blocks[0] - means[0][..., None, :]) @ weights
    return variates if slopes is None else variates - (blocks[1] - means[1][..., None, :]) @ (slopes @ weights)
