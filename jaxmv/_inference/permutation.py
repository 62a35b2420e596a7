"""``permutation_test``: step-down inference for CCA (Winkler, Renaud, Smith and Nichols, 2020)."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays.arrays import Array, diagonal, to_numpy
from .._arrays.control import slices
from .._arrays.linalg import cholesky
from .._arrays.records import record, static
from .._canonical.result import CanonicalFit, pair_labels, read_blocks_for
from .._canonical.spectra import complete_blocks, confound_basis, principal_axes
from .._input import checks
from .._input.tables import read_labels
from .._report.progress import progress
from .._report.summary import Grid, Report, Summarized, figure
from .exchange import exchangeable, shuffles
from .own_rows import is_fit_of
from .refitters import refitter_of

_RIDGE = 1e-12  # Keeps Λ positive at a correlation of one.
_ROUNDING = 1e-14  # In a squared correlation.
_HOPELESS = 0.5  # Under shrinkage each step costs its own permutations, so they stop at a p-value above this.


@record
class PermutationTest(Summarized):
    """The result of ``permutation_test``, with an entry for each pair.

    Attributes:
        p_value: That this and all later correlations are zero. It never falls from one pair to the next, which
            controls the chance of any false rejection. Under shrinkage, pairs after one above 0.5 get 1.
        statistic: −log Λ of those pairs; under shrinkage, the square of its own regularised correlation.
    """

    p_value: Array
    statistic: Array
    correlations: Array
    n_resamples: int = static()

    def _is_single(self) -> bool:
        return self.p_value.ndim == 1

    def _report(self) -> Report:
        table = {
            "correlation": self.correlations,
            "statistic": self.statistic,
            "p": [figure(p, 4) for p in self.p_value],
        }
        return Report(
            f"Step-down test from {self.n_resamples:,} permutations", [Grid(pair_labels(len(self.p_value)), table)]
        )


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


def _largest_root(cross: np.ndarray) -> np.ndarray:
    return np.linalg.eigvalsh(cross.mT @ cross)[..., -1:]


class _Permuter(NamedTuple):
    labels: np.ndarray
    n_resamples: int
    random: np.random.Generator

    def test(
        self, u: np.ndarray, v: np.ndarray, nuisance: np.ndarray, statistic: Any, slack: Any = _ROUNDING
    ) -> tuple[np.ndarray, np.ndarray]:
        """A statistic of u'v, and its p-values, in which values within ``slack`` of it count as ties.

        What u and v owe to the blocks and the nuisance stays fixed.
        """
        whole, labels = u.T @ v, self.labels
        if nuisance.shape[1]:
            both, labels = exchangeable(np.hstack([u, v]), nuisance, labels)
            u, v = np.hsplit(both, [u.shape[1]])
        fixed, observed, exceeded = whole - u.T @ v, statistic(whole), np.zeros(1)
        for where in progress(slices(self.n_resamples, 4 * max(u.shape) * v.shape[1]), "Permutations"):
            cross = fixed + u.T @ v.take(shuffles(self.random, labels, where.stop - where.start), axis=0)
            exceeded = exceeded + (statistic(cross) >= observed * (1 - 1e-10) - slack).sum(axis=0)
        return observed, (1 + exceeded) / (1 + self.n_resamples)

    def shrunken(self, u: np.ndarray, v: np.ndarray, nuisance: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Wide blocks span nearly all rows, so dropping a pair leaves the same hole in both, which would count as
        association. Earlier variates are therefore treated as confounders too."""
        statistic, p_value = np.array([(u[:, j] @ v[:, j]) ** 2 for j in range(steps)]), np.ones(steps)
        for j in range(steps):
            p_value[j] = self.test(u[:, j:], v[:, j:], np.hstack([nuisance, u[:, :j], v[:, :j]]), _largest_root)[1][0]
            if p_value[j] > _HOPELESS:
                break
        return statistic, p_value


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

    It stays valid with confounders, because rows are permuted in a basis of the residuals' own dimension. The fit's
    shrinkage is taken as given: one that ``cca_cv`` chose on the same rows makes the test a little liberal.

    Args:
        x, y, confounds: The fit's own rows, complete and unweighted.
        blocks: A label for each row. Rows are exchanged only within a label, such as a site or a family.
    """
    if not isinstance(cc, CanonicalFit):
        raise TypeError(f"`cc` must be the result of `cca`, not {type(cc).__name__}. From `cca_cv`, pass its `.fit`.")
    n_resamples, random, tables = (
        checks.count("n_resamples", n_resamples),
        checks.generator(seed),
        read_blocks_for(cc, x, y, confounds),
    )
    rows, data, used = complete_blocks(tables, "permutation_test", also=cc)
    if cc.correlations.ndim != 1:
        raise ValueError("`permutation_test` takes one fit, without batch axes.")
    labels = np.zeros(len(data[0]), int) if blocks is None else read_labels(blocks, "blocks", tables["x"], "x")[used]
    if np.bincount(labels).max() < 2:
        raise ValueError("`blocks` gives every row a label of its own, so no rows can be exchanged.")
    if cc.internals.moments is not None and cc.internals.moments.kind == "polychoric":
        raise ValueError("`permutation_test` permutes the rows as numbers, so it cannot test polychoric correlations.")
    if not is_fit_of(refitter_of(cc, rows.work), rows):
        raise ValueError(
            "These are not the rows that `cc` was made from, or it was weighted, which no permutation respects."
        )
    eps, shrinkage = rows.work.epsilon, to_numpy(cc.shrinkage).astype(float)
    nuisance = confound_basis(data[2], data[2][:0], eps) if len(data) > 2 else None
    axes = [
        principal_axes(block, block[:0], nuisance, eps, exact=c == 0) for block, c in zip(data, shrinkage, strict=False)
    ]
    u, v = sorted((a.scores * a.damping(c) for a, c in zip(axes, shrinkage, strict=True)), key=lambda a: -a.shape[1])
    left, _, right = np.linalg.svd(u.T @ v)
    u, v, steps, correlations = u @ left, v @ right.T, cc.n_components, to_numpy(cc.correlations)
    if v.shape[1] < steps:
        raise ValueError(f"In this dtype the rows have only {v.shape[1]} of the {steps} pairs. Pass them as they were.")
    permuter, basis = _Permuter(labels, n_resamples, random), u[:, :0] if nuisance is None else nuisance[0]
    if shrinkage.any():
        statistic, p_value = permuter.shrunken(u, v, basis, steps)
    else:
        slack = _ROUNDING * v.shape[1] / (1 + _RIDGE - diagonal(u[:, :steps].T @ v[:, :steps]) ** 2)
        statistic, p_value = permuter.test(u, v, basis, partial(_wilks, steps=steps), slack)
    return rows.work.give(PermutationTest(np.maximum.accumulate(p_value), statistic, correlations, n_resamples))
