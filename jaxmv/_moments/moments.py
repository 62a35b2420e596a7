"""``Moments``: all that most fits need from the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.arrays import Array, constant, diagonal, is_traced, namespace, outer, to_numpy
from .._arrays.control import select
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.records import record, static, updated, with_internals
from .._arrays.workspace import Workspace, compute
from .._input import checks
from .._input.checks import Names, label
from .._input.frames import levels
from .._input.published import read_square
from .._input.tables import Table, find_columns, read_vector
from .._report.labels import coding_notes
from .._report.summary import Grid, Report, Summarized, row_labels, whole, without_names
from .coding import Coding, Thresholds
from .overlap import too_few
from .published import check_covariance, covariance_from
from .sample import standardized, unbiased
from .weights import Totals, unevenness_of

NO_THEORY = {
    "em": "complete-data formulas do not hold for moments estimated from incomplete rows",
    "pairwise": "complete-data formulas do not hold for pairwise moments",
    "polychoric": "normal theory does not hold for polychoric correlations",
}
"""Why classical tests and standard errors are unavailable, for each kind of moments that has none."""


@record
class MomentsInternals:
    """What the package keeps about how moments were estimated. It is not part of the public interface."""

    weight: Array  # The rows' total, which merging needs.
    converged: Array | None = None  # Of EM.
    log_likelihood: Array | None = None  # EM's maximum, for each observation.
    coding: Coding | None = None  # Of ordinal columns.
    shared: Array | None = None  # With empty cells, (..., p, p): the effective number of rows behind each pair.
    unevenness: Array | None = None  # Of `weights`, (..., 2), as `unevenness_of` gives it.
    library: str | None = static(default=None)  # Of the data frame that the rows came in.
    listwise: bool = static(default=False)  # Whether incomplete rows were to be dropped, as they are in a refit.


@record
class Moments(Summarized):
    """Means and covariances. Make one with ``moments``, ``polychoric`` or ``Moments.from_covariance``.

    Attributes:
        mean: (..., p).
        covariance: (..., p, p), with divisor n − 1.
        n_obs: The number of observations, or their effective number under weights; NaN if it is unknown.
        n_missing: How many cells were empty.
        repair: The largest change made to a correlation to make the matrix positive definite.
        names: The variables' names, or None.
        kind: "sample", "em", "pairwise" or "polychoric".

    Examples:
        >>> s = mv.moments(mv.datasets.holzinger())
        >>> s.covariance[0, :3].round(2), int(s.n_obs)
        (array([1.36, 0.41, 0.58]), 301)
    """

    mean: Array
    covariance: Array
    n_obs: Array
    n_missing: Array
    repair: Array
    internals: MomentsInternals
    names: Names = static(default=None)
    kind: str = static(default="sample")

    @classmethod
    def from_covariance(
        cls, cov: Any, n_obs: Any = None, mean: Any = None, names: Sequence[str] | None = None
    ) -> "Moments":
        """Moments from a published covariance or correlation matrix, or from one triangle of it.

        A matrix that is indefinite by no more than rounding its correlations to two decimals could cause is repaired,
        with a warning: its low eigenvalues are raised, and its variances kept. Any other indefinite matrix is refused;
        in a batch or under a JAX transformation it becomes NaN.

        Args:
            cov: (..., p, p), a data frame, or lines of text. Its divisor is taken to be n − 1. Either triangle will
                do: as rows that grow or shrink, or with zeros, NaN or blanks in the other half. Correlations may lack
                their diagonal.
            n_obs: The sample size. Tests and standard errors need it.
            mean: (..., p); zero by default. Scores and ``log_prob`` of raw rows need it.
            names: The variables' names; by default, the columns of a frame.

        Returns:
            ``Moments``, whose ``repair`` is the largest change made to a correlation.

        Examples:
            >>> mv.Moments.from_covariance([[1], [0.67, 1], [0.64, 0.67, 1]], n_obs=33).covariance[0]
            array([1.  , 0.67, 0.64])
        """
        names = names if names is None or isinstance(names, str) else tuple(names)
        told = np.shape(mean)[-1:] if names is None else (len(names),)
        table = read_square(cov, told[0] if told else None)
        p = table.shape[-1]
        if names is not None:
            if isinstance(names, str) or len(names := tuple(map(str, names))) != p or len(set(names)) != p:
                raise ValueError(f"`names` must be {p} different names, one for each variable.")
            table = Table(table.values, tuple(names), table.library)
        mean = np.zeros(p) if mean is None else read_vector(mean, "mean", table.names)
        if mean.shape[-1:] != (p,):
            raise ValueError(f"`mean` must have {p} entries, one for each variable, but its shape is {mean.shape}.")
        if n_obs is not None and np.ndim(n_obs) == 0:
            checks.number("n_obs", n_obs, 1, np.inf)
        with Workspace(table.values, also=(mean, n_obs)) as work:
            matrix, mean, size = map(work.array, (table.values, mean, np.nan if n_obs is None else n_obs))
            batch = checks.batch_shape(cov=matrix.shape[:-2], mean=mean.shape[:-1], n_obs=size.shape)
            is_seen = matrix.ndim == 2 and not is_traced(matrix)
            is_checked = is_seen and check_covariance(to_numpy(matrix).astype(float), table.names, work.epsilon)
            result = work.give(
                _from_covariance(matrix, mean, size, batch=batch, eps=work.epsilon, is_checked=is_checked)
            )
        if not is_checked and not is_traced(result.repair):
            checks.warn(_repair_problems(result))
        return named_as(result, table)

    @property
    def correlation(self) -> Array:
        """(..., p, p)."""
        return compute(lambda covariance: standardized(covariance)[0], self.covariance)

    @property
    def thresholds(self) -> Thresholds | None:
        """For polychoric moments, each column's cuts on its latent normal scale, by position or by name."""
        return None if self.internals.coding is None else self.internals.coding.thresholds(self.names)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together, exactly. Named variables are matched by name."""
        if not isinstance(other, Moments):
            raise TypeError(f"`other` must be a Moments, not {type(other).__name__}. Make one with `moments`.")
        if other.mean.shape[-1] != self.mean.shape[-1]:
            raise ValueError(f"`other` has {other.mean.shape[-1]} variables, not {self.mean.shape[-1]}.")
        for part in (self, other):
            if part.kind != "sample":
                raise ValueError(f"Only moments of complete rows merge exactly, and these are {part.kind} estimates.")
            if not is_traced(part.n_obs) and np.isnan(to_numpy(part.n_obs)).all():
                raise ValueError("Moments cannot be merged without `n_obs`.")
        other = variables_named(other, self.names, "`other`")
        if self.names and other.names and levels(self.names) != levels(other.names):
            raise ValueError("`other` has different categories in an ordered column, so its codes mean something else.")
        return merged(self, other)

    def _without_names(self) -> "Moments":
        return with_internals(updated(self, names=None), library=None, listwise=False)

    def _is_single(self) -> bool:
        return self.covariance.ndim == 2

    def _report(self) -> Report:
        p = len(self.mean)
        labels = row_labels(self.names, p)
        table = {"mean": self.mean, "sd": np.sqrt(diagonal(self.covariance))}
        if p <= 10 and not set(labels) & set(table):
            table |= dict(zip(labels, self.correlation, strict=True))
        title = f"Moments of {p:,} variables, n = {whole(self.n_obs)}"
        return Report(title, [*data_notes(self), *coding_notes(self.names), Grid(labels, table)], data_problems(self))


def named_as(moments: Moments, table: Table) -> Moments:
    """With the names of the ``table`` that they summarise, and its library."""
    return with_internals(updated(moments, names=table.names), library=table.library)


def with_unevenness(moments: Moments, totals: Totals) -> Moments:
    """With what the null of parallel analysis needs to know of the weights behind these ``totals``."""
    found = unevenness_of(totals)
    return with_internals(moments, unevenness=namespace(found).broadcast_to(found, (*moments.n_obs.shape, 2)))


def variables_at(moments: Moments, numbers: Sequence[int]) -> Moments:
    """The moments of some of the variables."""
    xp, index = namespace(moments.mean), constant(numbers, moments.mean)
    shared, coding = moments.internals.shared, moments.internals.coding

    def square(matrix: Array) -> Array:
        return xp.take(xp.take(matrix, index, axis=-1), index, axis=-2)

    part = updated(
        moments,
        mean=xp.take(moments.mean, index, axis=-1),
        covariance=square(moments.covariance),
        names=moments.names and tuple(moments.names[j] for j in numbers),
    )
    shared = None if shared is None else square(shared)
    return with_internals(part, shared=shared, coding=coding and coding.pick(numbers), log_likelihood=None)


def variables_named(moments: Moments, names: Names, where: str) -> Moments:
    """The variables of these ``names``, in their order, if both sides have names."""
    if not names or not moments.names or names == moments.names:
        return moments
    return variables_at(moments, find_columns(moments.names, names, where))


def has_classical_theory(moments: Moments) -> Array:
    """Whether complete-data theory holds. A complete member of a batch with empty cells has it too."""
    return (moments.n_missing == 0) & (moments.kind != "polychoric") | (moments.kind == "sample")


def is_unrepaired(moments: Moments | None) -> Any:
    """A repair chooses the least eigenvalues, and so the determinant, which leaves the matrix no test."""
    return moments is None or ~(moments.repair > 0)


def was_repaired(moments: Moments | None) -> bool:
    """Whether any member of a batch can be seen to have been."""
    return moments is not None and not is_traced(moments.repair) and bool((to_numpy(moments.repair) > 0).any())


def data_notes(moments: Moments, method: str = "EM", *, robust: bool = False) -> list[str]:
    """What a summary says of how single, concrete moments were estimated. A ``robust`` test allows for weights."""
    notes = ["Polychoric correlations."] if moments.kind == "polychoric" else []
    if abs(moments.internals.weight - moments.n_obs) > 1e-5 * moments.n_obs:
        caveat = "" if robust else " Normal theory assumes that the weights are unrelated to the data."
        notes.append(f"Weighted: n is the effective size.{caveat}")
    if moments.n_missing > 0:
        how = {"sample": "their rows were left out", "em": f"all rows used, by {method}"}
        kind = "sample" if moments.internals.listwise else moments.kind
        notes.append(f"{whole(moments.n_missing)} empty cells: {how.get(kind, 'each pair uses its own rows')}.")
    if unknown := thin_pairs(moments):
        notes.append(f"Pairs of columns that share too few rows to have a correlation of their own: {unknown:,}.")
    return notes


def thin_pairs(moments: Moments) -> int:
    """How many pairs of columns share too few rows, in single, concrete moments."""
    if moments.internals.shared is None:
        return 0
    return int(too_few(to_numpy(moments.internals.shared), to_numpy(moments.n_obs)).sum()) // 2


def _repair_problems(moments: Moments) -> list[str]:
    if not (repair := float(to_numpy(moments.repair).max())) > 0:
        return []
    how = f"It was repaired, which changed a correlation by at most {repair:.2g}."
    if moments.kind != "sample":
        return [f"The {moments.kind} correlation matrix was not positive definite. {how}"]
    return [
        f"The given matrix was not positive definite, by no more than rounding could cause. {how} "
        "It is still almost singular, so a factor model has no test of fit, and other tests depend on the repair."
    ]


def data_problems(moments: Moments) -> list[str]:
    problems = _repair_problems(moments)
    if moments.internals.converged is not None and not moments.internals.converged and not thin_pairs(moments):
        problems.append(
            "EM found no unrestricted covariance matrix: the rows show too few cells, or some columns determine others."
        )
    return problems


def perfect_pairs(correlation: np.ndarray, names: Names) -> list[str]:
    """The problem of polychoric correlations of ±1, if there are any."""
    perfect = np.argwhere(np.triu(np.abs(correlation) >= diagonal(correlation), 1)).tolist()
    pairs = [f"({label(names, i)}, {label(names, j)})" for i, j in perfect]
    return [f"Empty cells in the tables of {checks.listing(pairs)} put their estimates at ±1."] if perfect else []


def plain_moments(mean: Array, covariance: Array, n_obs: Array, weight: Array) -> Moments:
    xp, batch = namespace(covariance), covariance.shape[:-2]
    if batch:
        n_obs, weight = xp.broadcast_to(n_obs, batch), xp.broadcast_to(weight, batch)
    return Moments(mean, covariance, n_obs, xp.zeros_like(n_obs), xp.zeros_like(n_obs), MomentsInternals(weight))


@kernel
def _from_covariance(
    matrix: Array, mean: Array, n_obs: Array, *, batch: tuple[int, ...], eps: float, is_checked: bool
) -> Moments:
    xp, p = namespace(matrix), matrix.shape[-1]
    covariance, change = covariance_from(matrix, eps=eps, is_checked=is_checked)
    mean, covariance = xp.broadcast_to(mean, (*batch, p)), xp.broadcast_to(covariance, (*batch, p, p))
    moments = plain_moments(mean + 0, covariance + 0, n_obs, n_obs)
    return updated(moments, repair=moments.repair + change)


def merged(a: Moments, b: Moments) -> Moments:
    """Of the same variables in the same order."""
    both = compute(_merge, without_names(a), without_names(b))
    return with_internals(
        updated(both, names=a.names or b.names), library=a.internals.library, listwise=a.internals.listwise
    )


@kernel
def _merge(a: Moments, b: Moments) -> Moments:
    xp = namespace(a.mean)

    def settled(part: Moments) -> Moments:
        """A part without weight has no moments of its own, and must add nothing."""
        own = (part.mean, part.covariance, part.n_obs)
        blank = (xp.zeros_like(part.mean), xp.zeros_like(part.covariance), xp.ones_like(part.n_obs))
        mean, covariance, n_obs = select(part.internals.weight == 0, blank, own)
        return updated(part, mean=mean, covariance=covariance, n_obs=n_obs)

    a, b = settled(a), settled(b)
    a_weight, b_weight = a.internals.weight, b.internals.weight
    weight = a_weight + b_weight
    first, second, gap = a_weight / weight, b_weight / weight, b.mean - a.mean
    scatter = (first * second)[..., None, None] * outer(gap, gap)
    for share, part in ((first, a), (second, b)):
        scatter = scatter + (share * (1 - 1 / part.n_obs))[..., None, None] * part.covariance
    unweighted = ((a_weight == a.n_obs) | (first == 0)) & ((b_weight == b.n_obs) | (second == 0))
    n_obs = xp.where(unweighted, weight, 1 / (first**2 / a.n_obs + second**2 / b.n_obs))
    both = plain_moments(a.mean + second[..., None] * gap, unbiased(scatter, n_obs), n_obs, weight)

    def unevenness_from(part: Moments, share: Array) -> Array:
        own = 1.0 if part.internals.unevenness is None else part.internals.unevenness
        mean_weight = share * n_obs / part.n_obs
        terms = xp.stack([share * mean_weight**power for power in (2, 3)], axis=-1) * own
        return stop_gradient(xp.where(share[..., None] > 0, terms, 0.0))

    if a.internals.unevenness is not None or b.internals.unevenness is not None:
        both = with_internals(both, unevenness=unevenness_from(a, first) + unevenness_from(b, second))
    return updated(both, n_missing=a.n_missing + b.n_missing)
