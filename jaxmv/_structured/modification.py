"""Modification indices: the score test of each parameter that a confirmatory model holds at zero."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, constant, namespace, outer, to_numpy
from .._arrays.control import slices
from .._arrays.kernels import kernel
from .._arrays.linalg import solve
from .._arrays.records import record, static, updated
from .._arrays.workspace import compute
from .._input.checks import Names
from .._input.frames import make_frame
from .._model.estimator import Pattern
from .._model.model import FactorModel, factor_labels_of
from .._moments.moments import Moments
from .._report.summary import Grid, Report, Summarized, row_labels, without_names
from .parameters import Derivatives, Directions, directions, directions_of, entries

_REDUNDANT = 1e-6  # The share of its information that a parameter must keep, after the free ones, to be identified.


def _candidates(pattern: Pattern) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    p, m = pattern.shape
    residuals = np.triu(np.ones((p, p), bool), 1)
    for i, j in pattern.pairs:
        residuals[i, j] = residuals[j, i] = False
    correlations = np.triu(np.ones((m, m), bool), 1) & (not pattern.oblique)
    return np.argwhere(~np.array(pattern.loadings)), np.argwhere(correlations), np.argwhere(residuals)


@record
class ModificationIndices(Summarized):
    """One entry for each of ``parameters``; NaN for one that would leave the model unidentified.

    Attributes:
        index: The expected fall in χ² if that parameter alone were freed.
        expected_change: Its expected estimate, on the scale of the fit.
    """

    index: Array
    expected_change: Array
    _pattern: Pattern = static()
    names: Names = static(default=None)
    factor_names: tuple[str, ...] = static(default=())
    _library: str | None = static(default=None)

    @property
    def parameters(self) -> list[tuple[str, str, str]]:
        """In lavaan's notation: (factor, "=~", variable) for a loading, and (a, "~~", b) for a covariance."""
        return list(zip(*self._named(slice(None)).values(), strict=True))

    def _named(self, which: Any) -> dict[str, list[str]]:
        (p, _), (loadings, correlations, residuals) = self._pattern.shape, _candidates(self._pattern)
        names = np.array([*row_labels(self.names, p), *self.factor_names], dtype=object)
        lhs, rhs = np.concatenate([loadings[:, ::-1] + [p, 0], correlations + p, residuals])[which].T
        return {
            "lhs": names[lhs].tolist(),
            "op": np.where((lhs >= p) & (rhs < p), "=~", "~~").tolist(),
            "rhs": names[rhs].tolist(),
        }

    def _sorted(self, most: int | None = None) -> dict[str, Any]:
        index, change = to_numpy(self.index), to_numpy(self.expected_change)
        if index.ndim != 1:
            raise ValueError("A table shows one fit. Take a member of the batch first.")
        order = np.argsort(-index, kind="stable")[: np.isfinite(index).sum()][:most]
        return self._named(order) | {"index": index[order], "expected_change": change[order]}

    def table(self) -> Any:
        """A data frame, with the largest index first."""
        return make_frame(self._sorted(), self._library)

    def _is_single(self) -> bool:
        return self.index.ndim == 1

    def _report(self) -> Report:
        lhs, op, rhs, index, change = self._sorted(10).values()
        rows = [" ".join(parts) for parts in zip(lhs, op, rhs, strict=True)]
        if not rows:
            return Report(
                "Modification indices", ["None: they need complete rows and a parameter that could be freed."]
            )
        return Report("Largest modification indices", [Grid(rows, {"index": index, "expected change": change})])


@kernel
def _indices(model: FactorModel, moments: Moments, *, pattern: Pattern, valid: bool) -> ModificationIndices:
    xp, free = namespace(model.loadings), directions(pattern)
    local = Derivatives.at(model, moments.covariance / outer(model.scale, model.scale))
    every = directions_of(*pattern.shape, *_candidates(pattern))
    w, information = local.precision, local.information(free, free)
    own = 2 * (entries(w, every.a, every.a) * entries(w, every.b, every.b) + entries(w, every.a, every.b) ** 2)
    inverse = solve(information, constant(np.eye(len(free.a)), w))
    shared = [own[..., :0]]
    for where in slices(len(every.a), len(free.a)):
        cross = local.information(Directions(*(a[where] for a in every)), free)
        shared.append(xp.sum(cross @ inverse * cross, axis=-1))
    left = own - xp.concat(shared, axis=-1)
    floor = max(_REDUNDANT, 1e3 * float(xp.finfo(w.dtype).eps))
    gradient, usable = local.gradient(every), (left > floor * own) & valid
    change = -gradient / xp.where(usable, left, 1.0)
    index = -moments.n_obs[..., None] * gradient * change / 2
    return ModificationIndices(xp.where(usable, index, xp.nan), xp.where(usable, change, xp.nan), pattern)


def modification_indices(
    model: FactorModel, moments: Moments, pattern: Pattern, library: str | None
) -> ModificationIndices:
    """Of the confirmatory ``model`` that was fitted to these ``moments``. Its table is a frame of that ``library``."""
    result = compute(_indices, without_names(model), moments, pattern=pattern, valid=moments.kind == "sample")
    return updated(result, names=model.names, factor_names=factor_labels_of(model), _library=library)
