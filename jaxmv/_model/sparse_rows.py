"""Scores and densities of sparse rows, from their stored cells. The model is NumPy's."""

import math
from collections.abc import Callable

import numpy as np

from .._arrays.linalg import inverse
from .._input.pieces import row_slices
from .._input.sparse import SparseRows, shifted, with_values
from .algebra import Model, low_rank, n_variables, varying

_FAR = 100  # A squared mean of so many variances would cost a sum of squares two digits. Such a column is nearly full.


def sparse_scores(model: Model, x: SparseRows, weights: np.ndarray) -> np.ndarray:
    """(..., n, m), from the score ``weights`` of the standardised variables."""
    weights = weights / model.scale[..., None]
    return (weights.mT @ x.mT).mT - model.mean[..., None, :] @ weights


def sparse_log_prob(model: Model, x: SparseRows) -> np.ndarray:
    """As one column. With z = x − μ and Σ = Ψ + U M U', z'Σ⁻¹z is z'Ψ⁻¹z less a quadratic form in U'Ψ⁻¹z."""
    sigma, varies = low_rank(model).scaled(model.scale), varying(model)
    variances = sigma.variances()
    first = (0,) * (variances.ndim - 1)
    origin = np.where(model.mean[first] ** 2 > _FAR * variances[first], model.mean[first], 0.0)
    mean, precision = (model.mean - origin)[..., None, :], 1 / sigma.diagonal[..., None, :]
    precision = precision if varies is None else precision * varies[..., None, :]
    weighted = sigma.columns.mT * precision
    form = sigma.core @ inverse(np.eye(sigma.core.shape[-1]) + weighted @ sigma.columns @ sigma.core)

    parts = []
    for _, piece in x.pieces():
        piece = shifted(piece, origin)
        cells, squares = SparseRows(piece).mT, SparseRows(with_values(piece, piece.data**2)).mT
        own = precision @ squares - 2 * ((mean * precision) @ cells) + (mean * precision) @ mean.mT
        pull = weighted @ cells - weighted @ mean.mT
        parts.append(own - np.sum(pull * (form @ pull), axis=-2, keepdims=True))
    distances = np.concatenate(parts, axis=-1).mT
    return -(distances + (sigma.log_det() + n_variables(model) * math.log(2 * math.pi))[..., None, None]) / 2


def as_dense(function: Callable[[np.ndarray], np.ndarray], x: SparseRows, numbers: np.ndarray) -> np.ndarray:
    """``function`` of the rows with these ``numbers``, which are made dense a few at a time."""
    pieces = row_slices(len(numbers), x.shape[1], least=8) or [slice(0)]
    return np.concatenate([function(x.dense(numbers[where]).astype(float)) for where in pieces], axis=-2)
