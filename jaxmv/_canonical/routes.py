"""Which kernel a CCA takes: that of the moments or of the rows, with or without a penalty."""

from collections.abc import Callable
from functools import partial

from .._arrays.arrays import Array, is_array, is_traced, to_numpy
from .._arrays.records import with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._model.estimator import spread
from .._moments.moments import Moments
from .._moments.observations import Observations, variances
from .arguments import Options
from .constants import with_levels
from .pairs import TWO_BLOCKS
from .passes import Statistics, from_moments, from_statistics, row_arguments, statistics_of
from .scaling import Shape
from .sparsity import sparse_from_moments, sparse_from_rows, with_plain_members
from .variates import Solved


def in_workspace(options: Options, work: Workspace) -> Options:
    if options.l1 is not None:
        options = options._replace(l1=work.array(options.l1))
    if any(map(is_array, options.shrinkage)):
        options = options._replace(shrinkage=work.take(options.shrinkage))
    return options


def _along_path(l1: Array | None, sparse: Callable[[], Solved], plain: Callable[[], Solved]) -> Solved:
    if l1 is None:
        return plain()
    return with_plain_members(sparse(), plain()) if is_traced(l1) or not to_numpy(l1).all() else sparse()


def pairs_of_moments(
    joint: Moments, options: Options, shape: Shape, plain: Callable[[], Solved] | None = None
) -> Solved:
    """The moments, of x, y and any confounders, and the options are in one library.

    A function ``plain`` solves it without a penalty, for a caller that has the rows too.
    """
    given = joint.mean, joint.covariance, joint.n_obs, options.shrinkage
    plain = plain or (lambda: from_moments(*given, method=TWO_BLOCKS, shape=shape)[0])
    solved = _along_path(options.l1, partial(sparse_from_moments, *given, options.l1, shape=shape), plain)
    joint = joint if options.l1 is None else spread(joint, joint.mean.shape[:-1], tuple(solved.degenerate.shape))
    return solved._replace(pairs=with_internals(solved.pairs, moments=joint))


def fit_pairs(
    rows: Observations, options: Options, k: int, missing: str, *, resample: bool = False
) -> tuple[Solved, Statistics]:
    """The pairs, by the route that the rows need, and what they were found from.

    Two columns that share too few rows are refused, but in a ``resample``, which may have fewer than the data did.
    """
    options = in_workspace(options, rows.work)
    (n, p), q = rows.blocks[0].shape[-2:], rows.blocks[1].shape[-1]
    shape = options.shape(p, q, k, rows.work.epsilon)
    if max(p, q) >= n:
        if rows.are_sparse and options.l1 is not None:
            raise ValueError("`l1` needs wide blocks to be dense. Use `.toarray()`, or `cca_from_moments`.")
        checks.square_limit(n, "Blocks with more columns than rows need it in the rows.", checks.MAX_WHITENED)
    found = statistics_of(rows, shape, missing, every_pair=not resample)
    if found.moments is None:
        shape = shape._replace(keeps_within=not resample)
    elif found.rows.visible:
        found.rows.check_variances(variances(found.moments), found.moments.n_obs, constant=True)

    def sparse() -> Solved:
        return sparse_from_rows(*row_arguments(found.rows), options.shrinkage, options.l1, shape=shape)

    plain = partial(from_statistics, TWO_BLOCKS, found, options.shrinkage, shape)
    if found.moments is None:
        solved = _along_path(options.l1, sparse, plain)
    else:
        solved = pairs_of_moments(found.moments, options, shape, plain)
    return solved._replace(pairs=with_levels(solved.pairs, found.levels)), found
