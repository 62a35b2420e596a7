"""Rows that can be exchanged, from residuals that cannot.

Residuals from r columns lie in n − r dimensions, and are neither independent nor alike. An orthogonal map takes
them to n − r rows that are, and that stay as close as possible to the rows that are kept (Theil's residuals).
"""

import numpy as np


def _block_sums(a: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.zeros((labels.max(initial=0) + 1, a.shape[1]))
    np.add.at(sums, labels, a)
    return sums


def _without_means(a: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Theil's residuals from each block's own mean, which drop its first row."""
    _, firsts, labels, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    a = a - (_block_sums(a, labels) / sizes[:, None])[labels]
    return np.delete(a - (a[firsts] / (1 + np.sqrt(sizes))[:, None])[labels], firsts, axis=0), np.delete(labels, firsts)


def _with_zero_means(a: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse: each block gains a row, so that even a pair still has two rows to exchange."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    sums, roots = _block_sums(a, labels)[: len(sizes)], np.sqrt(sizes + 1)[:, None]
    rows = np.concatenate([a - (sums * (1 - 1 / roots) / sizes[:, None])[labels], -sums / roots])
    return rows, np.concatenate([labels, np.arange(len(sizes))])


def exchangeable(u: np.ndarray, v: np.ndarray, nuisance: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """The parts of u and v that are orthogonal to the blocks and to ``nuisance``, as exchangeable rows with labels.

    The nuisance is fitted within blocks. Fitted across them, it would carry the blocks' effects into every row.
    """
    from scipy.linalg import qr

    if not nuisance.shape[1]:
        return u, v, labels
    p, size = u.shape[1], u.shape[1] + v.shape[1]
    both, labels = _without_means(np.hstack([u, v, nuisance / np.linalg.norm(nuisance, axis=0)]), labels)
    a, (design, sizes, _) = both[:, :size], np.linalg.svd(both[:, size:], full_matrices=False)
    if (design := design[:, sizes > 1e-7]).shape[1]:
        a = a - design @ (design.T @ a)
        dropped = qr(design.T, mode="r", pivoting=True)[1][: design.shape[1]]
        left, values, right = np.linalg.svd(design[dropped])
        a = np.delete(a - design @ (right.T / (1 + values)) @ (left.T @ a[dropped]), dropped, axis=0)
        labels = np.delete(labels, dropped)
    a, labels = _with_zero_means(a, labels)
    return a[:, :p], a[:, p:], labels


def shuffles(random: np.random.Generator, labels: np.ndarray, count: int) -> np.ndarray:
    """``count`` orders of the rows, in each of which a row moves only within its block."""
    if not labels.any():
        return random.permuted(np.tile(np.arange(len(labels)), (count, 1)), axis=1)
    orders = np.empty((count, len(labels)), int)
    orders[:, np.argsort(labels, kind="stable")] = np.argsort(labels + random.random(orders.shape), axis=1)
    return orders
