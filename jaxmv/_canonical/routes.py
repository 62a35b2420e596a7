"""Which kernel a CCA takes: that of the moments or of the rows, with or without a penalty."""

from collections.abc import Callable
from typing import NamedTuple

from .._arrays.arrays import Array, is_array, is_traced, to_numpy
from .._arrays.records import with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._moments.constants import constants_of, with_zeros
from .._moments.moments import Moments
from .._moments.observations import Observations, variances
from .arguments import Options
from .constants import with_levels
from .pairs import from_either, from_moments, from_rows
from .passes import Kernels, from_statistics, row_arguments, statistics_of
from .scaling import Shape
from .sparsity import broadcast, sparse_from_moments, sparse_from_rows, with_plain_members
from .variates import Solved


class Routed(NamedTuple):
    solved: Solved
    joint: Moments | None  # With the batch axes of the rows, to which a path may add. None for wide blocks.
    rows: Observations  # As they were used.


def _along_path(l1: Array | None, sparse: Callable[[], Solved], plain: Callable[[], Solved]) -> Solved:
    if l1 is None:
        return plain()
    return with_plain_members(sparse(), plain()) if is_traced(l1) or not to_numpy(l1).all() else sparse()


def in_workspace(options: Options, work: Workspace) -> Options:
    if options.l1 is not None:
        options = options._replace(l1=work.array(options.l1))
    if any(map(is_array, options.shrinkage)):
        options = options._replace(shrinkage=work.take(options.shrinkage))
    return options


def _of_joint(joint: Moments, options: Options, shape: Shape, plain: Callable[[], Solved]) -> Solved:
    """``plain`` solves it without a penalty."""

    def sparse() -> Solved:
        return sparse_from_moments(
            joint.mean, joint.covariance, joint.n_obs, options.shrinkage, options.l1, shape=shape
        )

    solved = _along_path(options.l1, sparse, plain)
    if options.l1 is not None:
        joint = broadcast(joint, tuple(joint.mean.shape[:-1]), tuple(solved.crowded.shape))
    return solved._replace(pairs=with_internals(solved.pairs, moments=joint))


def pairs_of_moments(joint: Moments, options: Options, shape: Shape) -> Solved:
    """The moments, of x, y and any confounders, and the options are in one library."""
    given = joint.mean, joint.covariance, joint.n_obs, options.shrinkage
    return _of_joint(joint, options, shape, lambda: from_moments(*given, shape=shape)[0])


def fit_pairs(rows: Observations, options: Options, k: int, missing: str, *, resample: bool = False) -> Routed:
    """The pairs, by the route that the rows need.

    Two columns that share too few rows are refused, but in a ``resample``, which may have fewer than the data did.
    """
    options, constants = in_workspace(options, rows.work), None
    if options.constant == "ignore" and not rows.visible:
        constants = constants_of(rows)
    if constants is None or not (is_traced(constants) or to_numpy(constants.mask).any()):
        return _fit_pairs(rows, options, k, missing, None, resample)
    solved, joint, rows = _fit_pairs(with_zeros(rows, constants.mask), options, k, missing, constants.mask, resample)
    return Routed(solved._replace(pairs=with_levels(solved.pairs, constants.levels)), joint, rows)


def _fit_pairs(
    rows: Observations, options: Options, k: int, missing: str, zeros: Array | None, resample: bool
) -> Routed:
    """``zeros`` is a mask of the columns that are to be ignored, and hold zeros."""
    (n, p), q = rows.blocks[0].shape[-2:], rows.blocks[1].shape[-1]
    shape = options.shape(p, q, k, rows.work.epsilon)
    if max(p, q) >= n:
        if rows.are_sparse and options.l1 is not None:
            raise ValueError("`l1` needs wide blocks to be dense. Use `.toarray()`, or `cca_from_moments`.")
        checks.square_limit(n, "Blocks with more columns than rows need it in the rows.", checks.MAX_WHITENED)
    found = statistics_of(rows, shape, missing, zeros, every_pair=not resample)
    if found.moments is None:
        shape = shape._replace(keeps_within=not resample)
    elif found.rows.visible:
        found.rows.check_variances(variances(found.moments), found.moments.n_obs, constant=True)

    def plain() -> Solved:
        return from_statistics(Kernels(from_moments, from_rows, from_either), found, options.shrinkage, shape)

    def sparse() -> Solved:
        return sparse_from_rows(*row_arguments(found.rows), options.shrinkage, options.l1, shape=shape)

    if found.moments is None:
        return Routed(_along_path(options.l1, sparse, plain), None, found.rows)
    return Routed(_of_joint(found.moments, options, shape, plain), found.moments, found.rows)
