"""Blocks of complete rows on the host, reduced to principal axes, for jobs that solve many related CCAs."""

from typing import Any, NamedTuple

import numpy as np

from .._input.tables import Table, check_finite
from .._moments.observations import Observations
from .scaling import ScaledRows, Shape, places, scaled_rows


class Axes(NamedTuple):
    """Scores on the principal axes of a scaled block, scaled so that their Gram matrix is diag(values)."""

    values: np.ndarray
    scores: np.ndarray
    held_out: np.ndarray

    def damping(self, shrinkage: float) -> np.ndarray:
        """The diagonal of the whitener of (1 − c) R + c I on these axes."""
        return 1 / np.sqrt((1 - shrinkage) * self.values + shrinkage)


def complete_blocks(tables: dict[str, Table], what: str, **options: Any) -> tuple[Observations, list[np.ndarray], Any]:
    """The blocks in float64 without their wholly empty rows, and the mask of the rows that stay."""
    rows = Observations.read(tables, None, None, host=True, **options)
    if rows.batch:
        raise ValueError(f"`{what}` takes one data set, without batch axes.")
    for argument, table in tables.items():
        check_finite(table, argument)
    blocks = [rows.work.array(block) for block in rows.blocks]
    empty = np.concatenate([np.isnan(block) for block in blocks], axis=1)
    used = ~empty.all(axis=1)
    rows.refuse(
        empty[used].any(axis=0),
        f"{{argument}} has empty cells in {{columns}}, and `{what}` needs complete rows. Drop those rows.",
    )
    return rows, blocks if used.all() else [block[used] for block in blocks], used


def scaled_blocks(blocks: list[np.ndarray], standardized: tuple[bool, ...], eps: float) -> ScaledRows:
    """Of x, y and any confounders."""
    n, shape = len(blocks[0]), Shape((blocks[0].shape[1], blocks[1].shape[1]), 0, eps, standardized)
    with np.errstate(all="ignore"):
        return scaled_rows(shape, blocks, np.ones(n), np.asarray(float(n)), (0.0, 0.0))


def scaled_like(fitted: ScaledRows, blocks: list[np.ndarray]) -> list[np.ndarray]:
    """Other rows of x and y, with the means, slopes and units of those that were ``fitted``."""
    where = places([block.shape[1] for block in blocks])
    centred = [block - fitted.sample.mean[own] for block, own in zip(blocks, where, strict=True)]
    return [
        (own if margins.slopes is None else own - centred[2] @ margins.slopes) * margins.factors
        for own, margins in zip(centred, fitted.margins, strict=False)
    ]


def principal_axes(train: np.ndarray, test: np.ndarray, eps: float, exact: bool) -> Axes:
    """Of the scaled rows ``train``. With ``exact``, small axes keep their digits, at the cost of an SVD."""
    if exact:
        left, roots, right = np.linalg.svd(train, full_matrices=False)
        kept = roots > eps ** (2 / 3) * roots[0]
        return Axes(roots[kept] ** 2, left[:, kept] * roots[kept], test @ right[kept].T)
    wide = train.shape[1] > len(train)
    values, vectors = np.linalg.eigh(train @ train.T if wide else train.T @ train)
    kept = values > max(1e-13, eps ** (4 / 3)) * values[-1]
    values, vectors = values[kept], vectors[:, kept]
    if wide:
        return Axes(values, vectors * np.sqrt(values), test @ train.T @ vectors / np.sqrt(values))
    return Axes(values, train @ vectors, test @ vectors)
