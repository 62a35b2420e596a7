"""SciPy's sparse rows in a CCA. A wide block is known through its products, and its Gram matrix in the rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays.arrays import Array, to_numpy
from .._arrays.linalg import eigh
from .._input.pieces import row_slices
from .._input.sparse import SparseRows, shifted, with_values
from .._input.tables import Table
from .._moments.sparse import add_cross_products, margins_about_origin
from .._solvers.whitening import rank_cutoff
from .bases import Basis, basis_of
from .fitted import CanonicalPairs
from .scaling import Margins, Sample, ScaledRows, Shape, inverse_scale


@dataclasses.dataclass(frozen=True)
class ScaledSparse:
    """Z = (I − N N') diag(roots) (X − offset) diag(factors), with N an orthonormal basis of the confounders."""

    x: SparseRows
    offset: np.ndarray
    roots: np.ndarray  # (n, 1).
    nuisance: np.ndarray  # (n, r).
    factors: np.ndarray

    __array_ufunc__ = None  # NumPy then leaves a product to this class.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    def __rmatmul__(self, rows: np.ndarray) -> np.ndarray:
        rows = (self.adjusted(rows.T) * self.roots).T
        return (rows @ self.x - rows.sum(axis=1, keepdims=True) * self.offset) * self.factors

    def adjusted(self, columns: np.ndarray) -> np.ndarray:
        return columns - self.nuisance @ (self.nuisance.T @ columns)

    def unless_narrow(self) -> "ScaledSparse | np.ndarray":
        """With fewer columns than rows, Z as an array: the scores of its basis take that much memory anyway."""
        if self.x.shape[1] >= self.x.shape[0]:
            return self
        return self.adjusted((self.x.dense(slice(None)) - self.offset) * self.roots) * self.factors

    def gram(self) -> np.ndarray:
        """Z Z'."""
        matrix, mean, n = self.x.matrix, self.offset * self.factors, self.x.shape[0]
        cells, sums = with_values(matrix, matrix.data * self.factors[matrix.indices]), np.zeros((n, n))
        add_cross_products(sums, cells.T.tocsr())
        with_mean = cells @ mean - mean @ mean / 2
        return self.adjusted(self.adjusted((sums - with_mean - with_mean[:, None]) * self.roots * self.roots.T).T)


def sparse_basis(z: ScaledSparse | np.ndarray, shrinkage: Array, eps: float) -> tuple[Basis, Callable[[Array], Array]]:
    """As ``basis_of``. With Z Z' = U Λ U', the n×n matrix U√Λ is a wide Z in other axes, and stands in for it."""
    if isinstance(z, np.ndarray):
        return basis_of(z, shrinkage, eps)
    values, vectors = eigh(z.gram())
    inverse_roots = inverse_scale(values, rank_cutoff(len(values), np.finfo(float).eps) * values[-1])[0]
    basis, to_weights = basis_of(vectors * (values * inverse_roots), shrinkage, eps)
    return basis, lambda a: (((vectors * inverse_roots) @ to_weights(a)).T @ z).T


def scaled_sparse_rows(
    shape: Shape, blocks: list[SparseRows], weights: Array, n_obs: Array, shrinkage: Sequence[Any]
) -> ScaledRows:
    """As ``scaled_rows``."""
    share, inflation = weights / weights.sum(), n_obs / (n_obs - 1)
    roots, nuisance = np.sqrt(share * inflation)[:, None], np.zeros((len(share), 0))
    means, variances, centred = [], [], []
    for x in blocks:
        origin, offset, variance = margins_about_origin(x, share)
        means.append(origin + offset)
        variances.append(variance * inflation)
        centred.append(ScaledSparse(SparseRows(shifted(x.matrix, origin)), offset, roots, nuisance, 1 + 0 * offset))

    rank = 0.0
    if len(blocks) > 2:
        to_unit_length = inverse_scale(variances[2])[0]
        unit_columns = dataclasses.replace(centred[2], factors=to_unit_length).unless_narrow()
        confounds, to_slopes = sparse_basis(unit_columns, np.zeros(()), shape.eps)
        nuisance, rank = confounds.scores @ confounds.whitener.matrix, confounds.whitener.rank

    def adjusted(side: int) -> tuple[Array, Margins]:
        explained, slopes = np.zeros((0, 1)), None
        if len(blocks) > 2:
            explained = nuisance.T @ centred[side]
            slopes = to_slopes(confounds.whitener.matrix @ explained) * to_unit_length[:, None]
        left = variances[side] - np.sum(explained**2, axis=0)
        inverse_sd, varies = inverse_scale(left, 64 * shape.eps * variances[side])
        margins = Margins.of(1 / np.where(varies, inverse_sd, 1.0), varies, slopes, shape.standardized[side])
        return dataclasses.replace(centred[side], nuisance=nuisance, factors=margins.factors).unless_narrow(), margins

    (x, x_margins), (y, y_margins) = adjusted(0), adjusted(1)
    return ScaledRows([x, y], [x_margins, y_margins], Sample.of(np.concatenate(means), n_obs, shrinkage, rank))


def sparse_variates(fit: CanonicalPairs, side: str, tables: dict[str, Table]) -> np.ndarray | None:
    """From the stored cells alone. None unless the block is sparse, complete and not ordinal."""
    if not tables[side].is_sparse or fit.internals.kind == "polychoric":
        return None

    def centred_times(values: Any, mean: Array, weights: np.ndarray) -> np.ndarray:
        values = values if isinstance(values, SparseRows) else to_numpy(values)
        return (weights.mT @ values.mT).mT - mean[..., None, :] @ weights

    weights, slopes = getattr(fit, f"{side}_weights"), getattr(fit.internals, f"{side}_slopes")
    variates = centred_times(tables[side].values, getattr(fit, f"{side}_mean"), weights)
    if slopes is not None:
        variates = variates - centred_times(tables["confounds"].values, fit.internals.confound_mean, slopes @ weights)
    return variates if np.isfinite(variates).all() else None


def in_dense_pieces(function: Callable[[dict[str, Table]], Array], tables: dict[str, Table], axis: int) -> Array:
    """``function`` of the tables, whose rows lie along this ``axis`` of its result. Sparse ones go a few at a time."""
    if not any(table.is_sparse for table in tables.values()):
        return function(tables)

    def piece(table: Table, where: slice) -> Table:
        values = table.values.dense(where) if table.is_sparse else table.values[..., where, :]
        return dataclasses.replace(table, values=values)

    n, width = next(iter(tables.values())).shape[-2], sum(table.shape[-1] for table in tables.values())
    pieces = row_slices(n, width, least=64) or [slice(0)]
    return np.concatenate([function({k: piece(t, where) for k, t in tables.items()}) for where in pieces], axis)
