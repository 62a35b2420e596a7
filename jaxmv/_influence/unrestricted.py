"""The ``Spread`` of an exploratory fit of complete rows, in O(npm).

With Q an orthonormal basis of Ψ^(−1/2) L and M = I − QQ', the loadings leave of a centred row x only e = M Ψ^(−1/2) x.
The uniquenesses then leave of e e' the squared norm (e'e)² − (e²)'(M∘M)⁻¹(e²).
"""

from functools import reduce
from operator import add
from typing import Any, NamedTuple

from .._arrays.arrays import Array, as_float, at_least, epsilon, eye, full, is_jax, namespace, once
from .._arrays.control import on_any_sharding, slices
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse, inverse_factor
from .._model.algebra import n_variables, padded_uniquenesses, varying
from .._model.model import FactorModel
from .reading import RowReader
from .residuals import Sums, leverage_adjustment, orthonormal, own_shares
from .sandwich import ridge_for
from .spread import Spread, kept_share

# Degrees of freedom for each variable. With more, the diagonal of M∘M moves t by under a tenth of T's deviation.
_DIAGONAL_FROM = 2.5
_IN_CACHE = 16  # Pieces are this much smaller than a working array, since each is passed over often.
_FOR_EACH_ROW = 64  # Numbers that are allowed for the terms of a row.


class _Maps(NamedTuple):
    """Between a row x in the data's units, and its scores f = Q'Ψ^(−1/2) (x − mean)."""

    to_scores: Array  # (..., m + 1, p). The last row is zero.
    offset: Array  # (..., m + 1, 1): what makes that (f, 1).
    from_scores: Array  # (..., m + 1, p): takes (f, 1) to the part of x that they explain.
    standardizer: Array  # (..., m, m): gives f a unit covariance.
    precision: Array  # (..., p): Ψ⁻¹.
    solver: Array  # (M∘M)⁻¹, or one column that stands for it as a diagonal.


def _solver(basis: Array, n_varying: Any) -> Array:
    xp, (p, m) = namespace(basis), basis.shape[-2:]
    own = at_least(1 - xp.vecdot(basis, basis), 64 * epsilon(basis))[..., None]
    size = n_varying if isinstance(n_varying, int) else n_varying[..., None, None]
    is_enough = (size - m) ** 2 - size - m > 2 * _DIAGONAL_FROM * size
    # The diagonal gives normal rows a mean of 3p, where the whole inverse gives 3p − m.
    by_diagonal = (1 - m / (3 * size)) / (own * own)
    if is_enough is True:
        return by_diagonal
    projection, units = eye(p, basis) - basis @ basis.mT, own * own.mT
    whole = inverse(projection * projection / units + ridge_for(own) * eye(p, own)) / units
    return whole if is_enough is False else xp.where(is_enough, by_diagonal * eye(p, own), whole)


def _maps(model: FactorModel, n_obs: Array) -> _Maps:
    xp, m, varies = namespace(n_obs), model.loadings.shape[-1], varying(model)
    uniquenesses, mean = padded_uniquenesses(model), model.mean[..., None, :]
    loadings, standardizer = model.loadings * uniquenesses[..., None] ** -0.5, model.factor_correlation
    basis = orthonormal(loadings)
    if m:
        within = basis.mT @ loadings
        standardizer = inverse_factor(within @ model.factor_correlation @ within.mT + eye(m, basis))
    variances = uniquenesses * model.scale * model.scale * (1 - 1 / n_obs)[..., None]  # From the divisor n − 1 to n.
    deviations = xp.sqrt(variances)[..., None, :]
    to_scores = xp.concat([basis.mT / deviations, xp.zeros_like(mean)], axis=-2)
    offset = eye(m + 1, basis)[:, m:] - to_scores @ mean.mT
    from_scores = xp.concat([basis.mT * deviations, mean], axis=-2)
    precision = (1.0 if varies is None else as_float(varies, basis)) / variances
    return _Maps(to_scores, offset, from_scores, standardizer, precision, _solver(basis, n_variables(model)))


def _terms(maps: _Maps, x: Array) -> Array:
    """(..., 3, rows): e'e, what the uniquenesses take of its square, and the squared standardised scores."""
    xp, precision, solver = namespace(maps.solver), maps.precision[..., None], maps.solver
    x = xp.astype(x, solver.dtype, copy=False)
    scores = maps.to_scores @ x.mT
    scores += maps.offset
    squares = scores.mT @ maps.from_scores
    squares -= x
    squares *= squares
    lengths = squares @ precision
    if solver.shape[-1] > 1:
        squares *= precision.mT
        taken = xp.vecdot(squares @ solver, squares)[..., None]
    elif epsilon(solver) > 1e-10:  # Fourth powers in the data's units could overflow.
        squares *= precision.mT
        squares *= squares
        taken = squares @ solver
    else:
        squares *= squares
        taken = squares @ (solver * precision * precision)
    scores = maps.standardizer @ scores[..., :-1, :]
    return xp.concat([lengths.mT, taken.mT, xp.sum(scores * scores, axis=-2, keepdims=True)], axis=-2)


def _sums(maps: _Maps, rows: RowReader, where: slice, rank: Any, n_obs: Array) -> Array:
    """(..., 4), of some rows: what the parameters leave of their squares, and then their ``Sums``."""
    xp, (n, p), first = namespace(n_obs), rows.values.shape[-2:], where.start
    pieces = [slice(0, n)] if is_jax(n_obs) else slices(where.stop - first, _IN_CACHE * p, 32, n_obs)
    parts = [_terms(maps, rows.dense(slice(first + each.start, first + each.stop))) for each in pieces]
    terms = parts[0] if len(parts) == 1 else xp.concat(parts, axis=-1)
    lengths, taken, leverages = terms[..., 0, :], terms[..., 1, :], terms[..., 2, :]
    if rows.shares is None or rows.squares is None:
        own, squares = 1 / n, full((terms.shape[-1],), 1 / n**2, n_obs)
    else:
        own, squares = own_shares(rows.shares[..., where], rows.squares[..., where]), rows.squares[..., where]
    restored = once(leverage_adjustment(own * (1 + leverages)))
    lengths, twice = restored * lengths, restored * restored
    fourth = lengths * lengths
    each = fourth - twice * taken, fourth - 2 * restored * lengths + twice * rank, lengths, lengths * leverages
    return (xp.concat([a[..., None, :] for a in each], axis=-2) @ squares[..., None])[..., 0]


def _spread(model: FactorModel, rows: RowReader, n_obs: Array) -> Spread:
    maps, n, m = _maps(model, n_obs), rows.values.shape[-2], model.loadings.shape[-1]
    runs = [slice(0, n)] if is_jax(n_obs) else slices(n, _FOR_EACH_ROW, like=n_obs)
    rank = (n_variables(model) - m)[..., None] if model.ignores_constants else n_variables(model) - m
    found = reduce(add, (_sums(maps, rows, where, rank, n_obs) for where in runs))
    sums = Sums(found[..., 1], found[..., 2], found[..., 3])
    return Spread(n_obs * found[..., 0] / 2 * kept_share(sums, max(m, 1)), n_obs * sums.of_slopes)


@kernel
def _compiled(model: FactorModel, arrays: Any, n_obs: Array) -> Spread:
    def run(model: FactorModel, arrays: Any, n_obs: Array) -> Spread:
        return _spread(model, RowReader(*arrays), n_obs)

    return on_any_sharding(run, *stop_gradient((model, arrays, n_obs)))


def spread_of_unrestricted(model: FactorModel, rows: RowReader, n_obs: Array) -> Spread:
    if is_jax(n_obs):
        return _compiled(model, (rows.values, rows.shares, rows.squares), n_obs)
    return _spread(model, rows, n_obs)
