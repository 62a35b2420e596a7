"""``permutation_test``: step-down inference for CCA (Winkler, Renaud, Smith and Nichols, 2020)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, diagonal
from .._arrays.control import slices
from .._arrays.linalg import cholesky
from .._arrays.records import record, static
from .._canonical.fitted import is_sparse
from .._canonical.result import CanonicalFit, pair_labels, read_blocks_for
from .._canonical.sparsity import blocks_of_rows
from .._canonical.spectra import complete_blocks, principal_axes, scaled_blocks
from .._input import checks
from .._input.design import set_apart
from .._input.tables import read_labels
from .._report.progress import progress
from .._report.summary import Grid, Report, Summarized, figure
from .._solvers.soft_threshold import objective
from .._solvers.sparse_pairs import ROUGH, leading_pair
from .exchange import exchangeable, shuffles
from .own_rows import is_fit_of
from .refitters import refitter_of

_RIDGE = 1e-12  # Keeps Λ positive at a correlation of one.
_ROUNDING = 1e-14  # In a squared correlation.
_HOPELESS = 0.5  # With shrinkage or l1 each step costs its own permutations, so they stop at a p-value above this.

Steps = tuple[np.ndarray, np.ndarray]
"""The statistic and the p-value of each step."""


@record
class PermutationTest(Summarized):
    """The result of ``permutation_test``, with an entry for each pair.

    Attributes:
        p_value: That this and all later correlations are zero. It never falls from one pair to the next, which
            controls the chance of any false rejection. With shrinkage or ``l1``, pairs after one above 0.5 get 1.
        statistic: −log Λ of those pairs; under shrinkage, the square of its own regularised correlation; with
            ``l1``, its penalised objective once the earlier variates are removed, or NaN if no column is kept.
    """

    p_value: Array
    statistic: Array
    correlations: Array
    n_resamples: int = static()

    def _is_single(self) -> bool:
        return self.p_value.ndim == 1

    def _report(self) -> Report:
        p_values = [figure(p, 4) for p in self.p_value]
        columns = {"correlation": self.correlations, "statistic": self.statistic, "p": p_values}
        table = Grid(pair_labels(len(p_values)), columns)
        return Report(f"Step-down test from {self.n_resamples:,} permutations", [table])


def _wilks(cross: np.ndarray, steps: int) -> np.ndarray:
    """−log Λ for each step, from what is left of the whitened cross-correlation C once earlier pairs are set aside.

    Λ is a minor of [[I, C], [C', I]]. With the pairs from last to first, one Cholesky factor holds them all.
    """
    q, rest = cross.shape[-1], cross[..., steps:, :]
    joint = np.zeros((*cross.shape[:-2], q + steps, q + steps))
    joint[..., :q, :q], joint[..., q:, :q] = -rest.mT @ rest, cross[..., :steps, :]
    joint[..., :q, q:] = joint[..., q:, :q].mT
    joint += (1 + _RIDGE) * np.eye(q + steps)
    order = [*range(steps, q), *(k for j in reversed(range(steps)) for k in (j, q + j))]
    pivots = diagonal(cholesky(joint.take(order, -2).take(order, -1)))
    return -2 * np.cumsum(np.log(pivots), axis=-1)[..., ::-2][..., :steps]


def _has_root(cross: np.ndarray, least: float) -> np.ndarray:
    """Whether a squared singular value reaches ``least``. Cholesky's method tells far sooner than finding it."""
    from scipy.linalg.lapack import dpotrf

    shortfalls = least * np.eye(cross.shape[-1]) - cross.mT @ cross
    return np.array([dpotrf(own.T, overwrite_a=True, clean=False)[1] > 0 for own in shortfalls])


def _tied(observed: Any, slack: Any = _ROUNDING) -> Any:
    """The least value that counts as reaching the ``observed`` one."""
    return observed * (1 - 1e-10) - slack


class _Permuter(NamedTuple):
    labels: np.ndarray
    n_resamples: int
    random: np.random.Generator

    def p_values(self, rows: np.ndarray, labels: np.ndarray, size: int, reaches: Callable[[np.ndarray], Any]) -> Any:
        """``reaches`` tells which permutations of the ``rows`` reach the observed statistic. Each takes ``size``."""
        exceeded = 0
        for where in progress(slices(self.n_resamples, 4 * size), "Permutations"):
            exceeded += reaches(rows.take(shuffles(self.random, labels, where.stop - where.start), axis=0)).sum(axis=0)
        return (1 + exceeded) / (1 + self.n_resamples)

    def of_cross_products(self, u: np.ndarray, v: np.ndarray, nuisance: np.ndarray, reaches: Callable) -> Any:
        """The p-values of a statistic of u'v. What u and v owe to the blocks and the nuisance stays fixed."""
        whole = u.T @ v
        u, v, labels = exchangeable(u, v, nuisance, self.labels)
        fixed = whole - u.T @ v
        return self.p_values(v, labels, max(u.shape) * v.shape[1], lambda permuted: reaches(fixed + u.T @ permuted))

    def shrunken(self, u: np.ndarray, v: np.ndarray, nuisance: np.ndarray, steps: int) -> Steps:
        """Wide blocks span nearly all rows, so dropping a pair leaves the same hole in both, which would count as
        association. Earlier variates are therefore treated as confounders too."""
        statistic, p_value = np.array([(u[:, j] @ v[:, j]) ** 2 for j in range(steps)]), np.ones(steps)
        for j in range(steps):
            earlier, reaches = np.hstack([nuisance, u[:, :j], v[:, :j]]), partial(_has_root, least=_tied(statistic[j]))
            p_value[j] = self.of_cross_products(u[:, j:], v[:, j:], earlier, reaches)
            if p_value[j] > _HOPELESS:
                break
        return statistic, p_value

    def refitting(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, fit: CanonicalFit) -> tuple[float, float]:
        """The objective of the leading sparse pair, and its p-value when each permutation chooses its own columns."""
        x, y, labels = exchangeable(x, y, nuisance, self.labels)
        strength = np.full((1, 1), float(fit.l1))

        def best(y: np.ndarray) -> np.ndarray:
            blocks = blocks_of_rows(x, y, fit.shrinkage).cheapest()
            with np.errstate(all="ignore"):
                return objective(blocks, strength, leading_pair(blocks, strength, ROUGH)[0])[..., 0, 0]

        if (observed := float(best(y))) == -np.inf:
            return np.nan, 1.0
        return observed, self.p_values(y, labels, x.size + y.size, lambda y: best(y) >= observed - 10 * ROUGH**2)

    def sparse(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, fit: CanonicalFit) -> Steps:
        """Of scaled rows. Earlier variates are treated as confounders, as under shrinkage."""
        u = x @ (fit.x_standardized_weights if fit.internals.standardized[0] else fit.x_weights)
        v = y @ (fit.y_standardized_weights if fit.internals.standardized[1] else fit.y_weights)
        statistic, p_value = np.full(fit.n_components, np.nan), np.ones(fit.n_components)
        for j in range(fit.x_weights.any(axis=0).sum()):
            statistic[j], p_value[j] = self.refitting(x, y, np.hstack([nuisance, u[:, :j], v[:, :j]]), fit)
            if p_value[j] > _HOPELESS:
                break
        return statistic, p_value

    def dense(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, fit: CanonicalFit, eps: float) -> Steps:
        """Of scaled rows. They are whitened once, since no permutation changes a block's own metric."""
        axes = [(principal_axes(z, z[:0], eps, exact=c == 0), c) for z, c in zip((x, y), fit.shrinkage, strict=True)]
        u, v = sorted((own.scores * own.damping(c) for own, c in axes), key=lambda scores: -scores.shape[1])
        left, _, right = np.linalg.svd(u.T @ v)
        u, v, steps = u @ left, v @ right.T, fit.n_components
        if v.shape[1] < steps:
            raise ValueError(
                f"In this dtype the rows have only {v.shape[1]} of the {steps} pairs. Pass them as they were."
            )
        if fit.shrinkage.any():
            return self.shrunken(u, v, nuisance, steps)
        slack = _ROUNDING * v.shape[1] / (1 + _RIDGE - diagonal(u[:, :steps].T @ v[:, :steps]) ** 2)
        statistic = _wilks(u.T @ v, steps)
        return statistic, self.of_cross_products(u, v, nuisance, lambda c: _wilks(c, steps) >= _tied(statistic, slack))


def permutation_test(
    cc: CanonicalFit,
    x: Any,
    y: Any,
    *,
    confounds: Any = None,
    blocks: Any = None,
    n_resamples: int = 999,
    seed: Any = 0,
) -> PermutationTest:
    """Test each pair of a CCA by permutation, after setting the earlier pairs aside. The work is done on the host.

    A step has p = (1 + b) / (1 + ``n_resamples``), where b permutations reach its statistic, or an earlier step's p if
    that is larger. For a plain CCA the statistic is −Σ log(1 − r²), over that pair and the later ones.

    It stays valid with confounders, because rows are permuted in a basis of the residuals' own dimension. The fit's
    shrinkage and ``l1`` are taken as given: ones that ``cca_cv`` chose on the same rows make the test a little liberal.
    With ``l1`` every permutation is fitted afresh, so the test allows for the choice of columns.

    Args:
        x, y, confounds: The fit's own rows, complete and unweighted.
        blocks: A label for each row. Rows are exchanged only within a label, such as a site or a family. A fit
            with ``clusters`` needs them here, and is then tested for association within them.

    Returns:
        A ``PermutationTest``, with a ``p_value`` and a ``statistic`` for each pair.

    Examples:
        >>> marks = mv.datasets.exam_marks()
        >>> x, y = marks["mec", "vec"], marks["alg", "ana", "sta"]
        >>> mv.permutation_test(mv.cca(x, y), x, y).correlations.round(3)
        array([0.663, 0.041])

    References:
        Winkler, Renaud, Smith and Nichols (2020), Permutation inference for canonical correlation analysis. NeuroImage
        220.
    """
    if not isinstance(cc, CanonicalFit):
        raise TypeError(f"`cc` must be the result of `cca`, not {type(cc).__name__}. From `cca_cv`, pass its `.fit`.")
    n_resamples, random = checks.count("n_resamples", n_resamples), checks.generator(seed)
    x, _, own_clusters = set_apart(x, None, cc.internals.cluster_column)
    tables = read_blocks_for(cc, x, y, confounds)
    blocks = own_clusters if isinstance(blocks, str) and blocks == cc.internals.cluster_column else blocks
    rows, data, used = complete_blocks(tables, "permutation_test", also=cc)
    if cc.correlations.ndim != 1:
        raise ValueError("`permutation_test` takes one fit, without batch axes.")
    labels = np.zeros(len(used), int) if blocks is None else read_labels(blocks, "blocks", tables["x"], "x")
    if labels.max() + 1 < cc.internals.n_clusters:
        raise ValueError(
            "`cc` has clusters, and rows of different clusters cannot be exchanged. Pass the clusters as `blocks` to "
            "test the association within them, or use `cc.tests()`."
        )
    if np.bincount(labels := labels[used]).max() < 2:
        raise ValueError("`blocks` gives every row a label of its own, so no rows can be exchanged.")
    if cc.internals.kind == "polychoric":
        raise ValueError("`permutation_test` permutes the rows as numbers, so it cannot test polychoric correlations.")
    refitter = refitter_of(cc, rows.work)
    if not is_fit_of(refitter, rows):
        raise ValueError(
            "These are not the rows that `cc` was made from, or it was weighted, which no permutation respects."
        )
    eps, fit, permuter = rows.work.epsilon, refitter.fit, _Permuter(labels, n_resamples, random)
    assert isinstance(fit, CanonicalFit)
    scaled = scaled_blocks(data, fit.internals.standardized, eps)
    x, y = scaled.rows
    basis = x[:, :0] if scaled.nuisance is None else scaled.nuisance[:, scaled.nuisance.any(axis=0)]
    statistic, p_value = permuter.sparse(x, y, basis, fit) if is_sparse(fit) else permuter.dense(x, y, basis, fit, eps)
    return rows.work.give(PermutationTest(np.maximum.accumulate(p_value), statistic, fit.correlations, n_resamples))
