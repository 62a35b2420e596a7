"""Folds for the cross-validation of a factor model, each of which leaves rows that can be fitted."""

import numpy as np

from .._canonical.cross_validation import assign_folds
from .._moments.observations import Observations

_MOST_DEALT = 10**6  # Observations that are dealt one by one. Beyond that, a multinomial draw is as even.
_FIRST_ROWS = 200  # In so few, nearly every column is seen to vary, and needs no further look.


def _dealt(counts: np.ndarray, n_folds: int, random: np.random.Generator) -> np.ndarray:
    """The copies of a row go to folds as separate rows would. A fractional count cannot be split, and stays whole."""
    copies = (counts > 0 if (counts % 1).any() else counts).astype(int)
    if copies.sum() > _MOST_DEALT and copies.max() > 1:
        held = random.multinomial(copies, np.full(n_folds, 1 / n_folds)).T
    else:
        row = np.repeat(np.arange(len(copies)), copies)
        cell = assign_folds(np.arange(len(row)), n_folds, random) * len(copies) + row
        held = np.bincount(cell, minlength=n_folds * len(copies)).reshape(n_folds, -1)
    return held * (counts / np.maximum(copies, 1))


def _vary_in_each(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    """A mask of the columns that vary in the rows of every ``train`` mask."""
    ranges = ((np.fmin.reduce(x[mask], initial=np.inf), np.fmax.reduce(x[mask], initial=-np.inf)) for mask in train)
    return np.all([bottom < top for bottom, top in ranges], axis=0)


def _indispensable(x: np.ndarray, among: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Of the rows ``among``, those with the least and the greatest value of each column that a fold leaves constant."""
    first = among[:_FIRST_ROWS]
    rare = x[:, ~_vary_in_each(x[first], train[:, first])][among]
    rare = rare[:, _vary_in_each(rare, np.ones((1, len(rare)), bool)) & ~_vary_in_each(rare, train[:, among])]
    return among[np.concatenate([np.nanargmin(rare, axis=0), np.nanargmax(rare, axis=0)])]


def held_out_counts(rows: Observations, n_folds: int, random: np.random.Generator) -> np.ndarray:
    """How much of each row's count each fold holds out: (folds, n).

    A correlation needs each column to vary in the rows that show the other. Rows that see to that are never held out.
    """
    x, seen = rows.values, ~np.isnan(rows.values)
    counts = seen.any(axis=1) * (1.0 if rows.counts is None else rows.work.array(rows.counts))
    if rows.weights is not None:
        counts = counts * (rows.work.array(rows.weights) > 0)
    held = _dealt(counts, n_folds, random)
    for shown in {column.tobytes(): column for column in seen.T}.values():
        held[:, _indispensable(x, np.flatnonzero(shown & (counts > 0)), held < counts)] = 0
    return held
