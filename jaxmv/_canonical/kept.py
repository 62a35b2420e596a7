"""The scaled tests that a CCA takes from its rows as it is made, since it will not hold them."""

from collections.abc import Iterable, Iterator
from functools import partial, reduce

import jax
import numpy as np

from .._arrays.arrays import NUMPY, Array, is_traced, to_numpy
from .._arrays.control import select, slices
from .._arrays.workspace import Workspace
from .._moments.moments import has_classical_theory
from .._moments.observations import Observations
from .arguments import Options
from .fitted import CanonicalPairs, ScaledTests
from .null_moments import ClusterRows
from .scaled_tests import (
    LEAST_ROWS,
    Piece,
    Whitening,
    of_complete_rows,
    repays_screening,
    row_sums,
    tests_from,
    whitening_of,
)
from .scaling import Shape
from .score_tests import of_incomplete_rows, of_traced_rows


def may_be_tested(options: Options) -> bool:
    """Whether any member of a batch may be without shrinkage and ``l1``."""
    return not any(a is not None and not is_traced(a) and to_numpy(a).all() for a in options.arrays)


def _shape_of(pairs: CanonicalPairs, eps: float) -> Shape:
    return Shape((pairs.x_mean.shape[-1], pairs.y_mean.shape[-1]), pairs.correlations.shape[-1], eps)


def _whitening(pairs: CanonicalPairs, eps: float) -> Whitening:
    k, ranks = pairs.correlations.shape[-1], (pairs.x_rank, pairs.y_rank)
    spanned = False, False
    if not is_traced(ranks):
        most = np.minimum(k, np.minimum(*map(to_numpy, ranks)))
        spanned = bool((to_numpy(ranks[0]) == most).all()), bool((to_numpy(ranks[1]) == most).all())
    joint = pairs.internals.moments
    assert joint is not None
    bias = (1 - 1 / joint.n_obs)[..., None, None]
    return whitening_of(joint.mean, joint.covariance, pairs, bias, shape=_shape_of(pairs, eps), spanned=spanned)


def of_pieces(pairs: CanonicalPairs, pieces: Iterable[Piece]) -> ScaledTests:
    """On the host, of independent, complete rows that come a few at a time."""
    with Workspace(pairs.correlations, host=True) as work, np.errstate(all="ignore"):
        whitening = _whitening(work.take(pairs), work.epsilon)
        sums = reduce(partial(jax.tree.map, np.add), (row_sums(whitening, p) for p in pieces if len(p.shares)))
        return work.give(tests_from(whitening, sums.null_moments(), False))


def _dense_pieces(rows: Observations) -> Iterator[Piece]:
    shares, single = map(to_numpy, _shares(rows, rows.work))
    for where in slices(len(shares), 8 * sum(block.shape[-1] for block in rows.blocks), LEAST_ROWS):
        yield Piece([block.dense(where) for block in rows.blocks], shares[where], single[where])


def _shares(rows: Observations, work: Workspace) -> tuple[Array, Array]:
    xp, n = work.xp, rows.blocks[0].shape[-2]
    if rows.totals.relative is None:
        return (even := work.array(np.full((n, 1), 1 / n))), even
    relative, squares = work.array(rows.totals.relative), work.array(rows.totals.squares)
    whole = xp.sum(relative, axis=-1, keepdims=True)
    return (relative / whole)[..., None], (squares / xp.where(relative > 0, relative, 1.0) / whole)[..., None]


def _of_blocks(pairs: CanonicalPairs, blocks: list[Array], rows: Observations, work: Workspace) -> ScaledTests:
    n, width, clusters = blocks[0].shape[-2], sum(block.shape[-1] for block in blocks), rows.design.clusters
    xp, eps, joint = work.xp, rows.work.epsilon, pairs.internals.moments
    assert joint is not None
    screen = repays_screening(n, width) and clusters is None and rows.totals.relative is None
    # NumPy promotes float32 rows as it goes, which spares a copy of them.
    as_they_are = joint.kind == "sample" and xp is NUMPY and all(work.rows(a).dtype == np.float32 for a in blocks)
    piece = Piece(list(map(work.rows if as_they_are else work.array, blocks)), *_shares(rows, work))
    members = None if clusters is None else ClusterRows.of(clusters, n, piece.shares)
    if joint.kind == "sample":
        return of_complete_rows(_whitening(pairs, eps), piece, members, screen=screen)
    found = None
    if joint.kind == "em":
        incomplete = of_traced_rows if rows.empty is None else partial(of_incomplete_rows, empty=rows.empty)
        found = incomplete(joint, piece, members, shape=_shape_of(pairs, eps))
    is_complete = has_classical_theory(joint)
    if found is None or is_traced(is_complete) or xp.any(is_complete):
        filled = piece._replace(blocks=[xp.where(xp.isnan(block), 0.0, block) for block in piece.blocks])
        complete = of_complete_rows(_whitening(pairs, eps), filled, members, screen=False)
        found = complete if found is None else select(is_complete, complete, found)
    return found


def scaled_tests(pairs: CanonicalPairs, rows: Observations) -> ScaledTests:
    """Of a fit in the working library, from its rows as it used them."""
    if rows.are_sparse and rows.design.clusters is None:
        return of_pieces(pairs, _dense_pieces(rows))
    blocks = [block.dense(slice(None)) for block in rows.blocks] if rows.are_sparse else rows.blocks
    with np.errstate(all="ignore"):
        if rows.work.xp is NUMPY:
            return _of_blocks(pairs, blocks, rows, rows.work)
        with Workspace(pairs.correlations, also=(blocks, rows.totals), uncompiled=True) as work:
            return work.give(_of_blocks(work.take(pairs), blocks, rows, work))
