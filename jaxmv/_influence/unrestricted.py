"""The ``Spread`` of an exploratory fit of complete rows, in O(npm).

With Q an orthonormal basis of Ψ^(−1/2) L and M = I − QQ', the loadings leave of a centred row x only e = M Ψ^(−1/2) x.
The uniquenesses then leave of e e' the squared norm (e'e)² − (e²)'(M∘M)⁻¹(e²).

Q holds the principal axes of Ψ^(−1/2) L for uncorrelated factors, along which that has the summed squares d. The scores
f = Q'Ψ^(−1/2) x are then uncorrelated, with variances 1 + d, so a row's leverage on the factors is Σ f²/(1 + d).
"""

from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, at_least, divided, epsilon, eye, is_jax, namespace
from .._arrays.control import on_any_sharding, slices
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import eigh, inverse
from .._arrays.records import sum_of_trees
from .._model.algebra import count_true, orthogonal_loadings, padded_uniquenesses, varying
from .._model.model import FactorModel
from .reading import RowReader
from .residuals import Sums, leverage_adjustment, own_shares
from .sandwich import ridge_for
from .spread import Spread, kept_share

# Degrees of freedom for each variable. With more, the diagonal of M∘M moves t by under a tenth of T's deviation.
_DIAGONAL_FROM = 2.5
_IN_CACHE = 16  # Pieces are this much smaller than a working array, since each is passed over often.


class _Maps(NamedTuple):
    """Between a row x in the data's units and its scores f."""

    mean: Array  # (..., 1, p).
    to_scores: Array  # (..., p, m): Ψ^(−1/2) Q.
    from_scores: Array  # (..., p, m): Ψ^(1/2) Q, which takes f to the part of x that it explains.
    score_variances: Array  # (..., m, 1).
    precision: Array  # (..., 1, p): Ψ⁻¹.
    solver: Array  # (M∘M)⁻¹, or one row that stands for it as a diagonal.
    rank: Any  # Of M.


def _solver(to_scores: Array, from_scores: Array, size: Any) -> Array:
    """For ``size`` variables that are not ignored. The units of the two maps cancel in M∘M."""
    xp, (p, m) = namespace(to_scores), to_scores.shape[-2:]
    own = at_least(1 - xp.vecdot(to_scores, from_scores), 64 * epsilon(to_scores))[..., None, :]
    is_enough = (size - m) ** 2 - size - m > 2 * _DIAGONAL_FROM * size
    # The diagonal gives normal rows a mean of 3p, where the whole inverse gives 3p − m.
    by_diagonal = (1 - m / (3 * size)) / (own * own)
    if is_enough is True:
        return by_diagonal
    projection, units = eye(p, own) - to_scores @ from_scores.mT, own * own.mT
    whole = inverse(projection * projection.mT / units + ridge_for(own) * eye(p, own)) / units
    return whole if is_enough is False else xp.where(is_enough, by_diagonal * eye(p, own), whole)


def _maps(model: FactorModel, n_obs: Array, oblique: bool) -> _Maps:
    xp, eps, (size, m) = namespace(n_obs), epsilon(n_obs), model.loadings.shape[-2:]
    units = model.scale * xp.sqrt(1 - 1 / n_obs)[..., None]  # From the divisor n − 1 to n.
    loadings = (orthogonal_loadings(model) if oblique else model.loadings) * units[..., None]
    precision = 1 / (padded_uniquenesses(model) * units * units)
    if (varies := varying(model)) is not None:
        size, precision = count_true(varies, n_obs)[..., None, None], precision * as_float(varies, n_obs)
    weighted = loadings * precision[..., None]
    squares, axes = eigh(loadings.mT @ weighted) if m else (loadings[..., 0, :], eye(0, loadings))
    rounding = eps * (eps + squares[..., -1:])  # As a floor, it keeps an axis without loadings near zero.
    axes = divided(axes, xp.sqrt(at_least(squares, rounding))[..., None, :])
    to_scores, from_scores = weighted @ axes, loadings @ axes
    return _Maps(
        mean=model.mean[..., None, :],
        to_scores=to_scores,
        from_scores=from_scores,
        score_variances=1 + squares[..., None],
        precision=precision[..., None, :],
        solver=_solver(to_scores, from_scores, size),
        rank=size - m,
    )


def _terms(maps: _Maps, x: Array) -> tuple[Array, Array, Array]:
    """Each (..., 1, rows): e'e, what the uniquenesses take of its square, and the leverage on the factors."""
    xp, precision, solver = namespace(maps.solver), maps.precision, maps.solver
    x = xp.astype(x, solver.dtype, copy=False)
    scores = maps.to_scores.mT @ x.mT
    scores -= maps.to_scores.mT @ maps.mean.mT
    squares = scores.mT @ maps.from_scores.mT  # The only array of the rows' size: a second would double the time.
    squares += maps.mean
    squares -= x
    squares *= squares
    lengths = precision @ squares.mT
    if solver.shape[-2] > 1:
        squares *= precision
        taken = xp.vecdot(squares @ solver, squares)[..., None, :]
    elif epsilon(solver) > 1e-10:  # Fourth powers in the data's units could overflow.
        squares *= precision
        squares *= squares
        taken = solver @ squares.mT
    else:
        squares *= squares
        taken = solver * precision * precision @ squares.mT
    return lengths, taken, xp.sum(divided(scores * scores, maps.score_variances), axis=-2, keepdims=True)


def _sums(maps: _Maps, rows: RowReader, where: slice) -> Array:
    """(..., 4), of some rows: what the parameters leave of their squares, and then their ``Sums``."""
    lengths, taken, leverages = _terms(maps, rows.dense(where))
    if rows.shares is None or rows.squares is None:
        own = 1 / rows.values.shape[-2]
        squares = own * own
    else:
        squares = rows.squares[..., None, where]
        own = own_shares(rows.shares[..., None, where], squares)
    restored, fourth = leverage_adjustment(own * (1 + leverages)), lengths * lengths
    each = restored * (fourth - taken), restored * (fourth - 2 * lengths + maps.rank), lengths, lengths * leverages
    return (squares * restored @ namespace(lengths).concat(each, axis=-2).mT)[..., 0, :]


def _spread(model: FactorModel, rows: RowReader, n_obs: Array, oblique: bool) -> Spread:
    maps, n, (p, m) = _maps(model, n_obs, oblique), rows.values.shape[-2], model.loadings.shape[-2:]
    pieces = [slice(0, n)] if is_jax(n_obs) else slices(n, _IN_CACHE * p, 32, n_obs)
    found = sum_of_trees(_sums(maps, rows, where) for where in pieces)
    sums = Sums(found[..., 1], found[..., 2], found[..., 3])
    return Spread(n_obs * found[..., 0] / 2 * kept_share(sums, max(m, 1)), n_obs * sums.of_slopes)


@kernel
def _compiled(model: FactorModel, arrays: Any, n_obs: Array, *, oblique: bool) -> Spread:
    def run(model: FactorModel, arrays: Any, n_obs: Array) -> Spread:
        return _spread(model, RowReader(*arrays), n_obs, oblique)

    return on_any_sharding(run, *stop_gradient((model, arrays, n_obs)))


def spread_of_unrestricted(model: FactorModel, rows: RowReader, n_obs: Array, *, oblique: bool) -> Spread:
    """Unless the model is ``oblique``, its factors are taken to be uncorrelated."""
    if is_jax(n_obs):
        return _compiled(model, (rows.values, rows.shares, rows.squares), n_obs, oblique=oblique)
    return _spread(model, rows, n_obs, oblique)
