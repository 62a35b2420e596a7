"""``permutation_test``: step-down inference for CCA (Winkler, Renaud, Smith and Nichols, 2020)."""

from typing import Any

import numpy as np

from .._backend import checks
from .._backend.arrays import Array, to_numpy
from .._backend.control import slices
from .._backend.records import record, static
from .._backend.tables import read_labels
from .._canonical.result import CanonicalFit, pair_labels
from .._canonical.spectra import complete_blocks, confound_basis, principal_axes
from .._report.progress import progress
from .._report.summary import Grid, Report, Summarized, figure


@record
class PermutationTest(Summarized):
    """The result of ``permutation_test``, with an entry for each pair.

    Attributes:
        p_value: That this and all later correlations are zero. It never falls from one pair to the next, which
            controls the chance of any false rejection.
        statistic: −log Λ of those pairs; under shrinkage, the sum of their squared regularised correlations.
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


def _exchangeable(residuals: list[np.ndarray], design: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Theil's residuals, and the rows that they stand for.

    Residuals from r columns lie in n − r dimensions, so their rows cannot be exchanged. An orthogonal map takes
    them to n − r rows that can, and that stay as close as possible to the rows that are kept.
    """
    from scipy.linalg import qr

    dropped = qr(design.T, mode="r", pivoting=True)[1][: design.shape[1]]
    kept = np.setdiff1d(np.arange(len(design)), dropped)
    left, values, right = np.linalg.svd(design[dropped])
    spread = design[kept] @ (right.T / (1 + values)) @ left.T
    return [e[kept] - spread @ e[dropped] for e in residuals], kept


def _statistics(cross: np.ndarray, steps: int, shrunk: bool) -> np.ndarray:
    """For each step, from what is left of the whitened cross-correlation once the earlier pairs are set aside."""
    if shrunk:
        return np.stack(
            [np.einsum("...ij,...ij->...", cross[..., j:, j:], cross[..., j:, j:]) for j in range(steps)], axis=-1
        )
    gram = cross[..., steps:, :].mT @ cross[..., steps:, :]
    result = np.empty((*cross.shape[:-2], steps))
    for j in reversed(range(steps)):
        gram += cross[..., j, :, None] * cross[..., j, None, :]
        with np.errstate(all="ignore"):
            result[..., j] = -np.linalg.slogdet(np.eye(gram.shape[-1] - j) - gram[..., j:, j:])[1]
    return result


def _orders(random: np.random.Generator, labels: np.ndarray | None, n: int, count: int) -> np.ndarray:
    if labels is None:
        return random.permuted(np.tile(np.arange(n), (count, 1)), axis=1)
    orders = np.empty((count, n), int)
    orders[:, np.argsort(labels, kind="stable")] = np.argsort(labels + random.random((count, n)), axis=1)
    return orders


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
        cc._read(x, y, confounds),
    )
    rows, data, used = complete_blocks(tables, "permutation_test", also=cc)
    if cc.correlations.ndim != 1:
        raise ValueError("`permutation_test` takes one fit, without batch axes.")
    labels = None if blocks is None else read_labels(blocks, "blocks", tables["x"], "x")[used]
    if labels is not None and np.bincount(labels).max() < 2:
        raise ValueError("`blocks` gives every row a label of its own, so no rows can be exchanged.")
    eps, shrinkage, n = rows.work.epsilon, to_numpy(cc.shrinkage).astype(float), len(data[0])
    nuisance = confound_basis(data[2], data[2][:0], eps) if len(data) > 2 else None
    axes = [
        principal_axes(block, block[:0], nuisance, eps, exact=c == 0) for block, c in zip(data, shrinkage, strict=False)
    ]
    u, v = sorted((a.scores * a.damping(c) for a, c in zip(axes, shrinkage, strict=True)), key=lambda a: -a.shape[1])
    left, _, right = np.linalg.svd(u.T @ v)
    u, v, steps, correlations = u @ left, v @ right.T, cc.n_components, to_numpy(cc.correlations)
    first = u[:, 0] @ v[:, 0] / np.linalg.norm(u[:, 0]) / np.linalg.norm(v[:, 0])
    if abs(to_numpy(cc.n_obs) - n) > 1e-3 or abs(first - correlations[0]) > 1e-3 or v.shape[1] < steps:
        raise ValueError(
            "These are not the rows that `cc` was made from, or it was weighted, which no permutation respects."
        )
    if nuisance is not None:
        (u, v), kept = _exchangeable([u, v], np.column_stack([np.full(n, n**-0.5), nuisance[0]]))
        labels, n = None if labels is None else labels[kept], len(kept)

    observed, exceeded = _statistics(u.T @ v, steps, shrinkage.any()), np.zeros(steps)
    for where in progress(slices(n_resamples, 4 * max(n, u.shape[1]) * v.shape[1]), "Permutations"):
        cross = u.T @ v.take(_orders(random, labels, n, where.stop - where.start), axis=0)
        exceeded += (_statistics(cross, steps, shrinkage.any()) >= observed * (1 - 1e-10)).sum(axis=0)
    p_value = np.maximum.accumulate((1 + exceeded) / (1 + n_resamples))
    return rows.work.give(PermutationTest(p_value, observed, correlations, n_resamples))
