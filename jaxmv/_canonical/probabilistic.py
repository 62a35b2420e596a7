"""Probabilistic CCA (Bach and Jordan, 2005): normal blocks that are related only through their variates.

The scaled columns have the covariance S. With shrinkages c and d, the model is fitted to a matrix whose blocks are
the metrics M = (1 − c) S + c I and N = (1 − d) S + d I, and between them κ S with κ² = (1 − c)(1 − d): the covariance
of rows to which noise was added. It keeps M and N, and the correlations between the variates u and v. So its density
is p(x) p(y) p(u, v) / (p(u) p(v)).

Most eigenvalues of a wide block's S are noise, of size p/n. New rows would vary far less along those axes than the
model expects, and every further pair would seem to help. There S is replaced by a diagonal matrix and the part of its
leading components that is above the noise.
"""

import math
from typing import NamedTuple

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    at_least,
    constant,
    diagonal,
    eye,
    is_traced,
    namespace,
    nan_unless,
    outer,
    plus_diagonal,
    to_numpy,
)
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse_factor, solve
from .._arrays.workspace import Workspace
from .._input.checks import columns
from .._input.tables import Table, check_finite
from .._model.woodbury import LowRank
from .._moments.incomplete import conditional_rows
from .._moments.sample import side_by_side
from .._solvers.matrix_functions import reciprocal, root
from .._solvers.two_blocks import padded
from .bases import shrunken
from .fitted import CanonicalPairs, Within, standardized_weights
from .new_rows import cells_used, project, wide_error
from .scaling import Margins

_LOG_TWO_PI = math.log(2 * math.pi)
_SINGULAR = 64  # Rounding units. A variable with no more than this share of variance of its own has none.
_NOISE_STEPS = 4  # Of the noise's level, which each brings nearer by about the share that the components have of n.
_NO_DENSITY = (
    "This fit has no density, since some columns determine others: a block has a redundant column, "
    "or a pair correlates perfectly. Give both blocks some `shrinkage`."
)


@kernel
def predicted(fit: CanonicalPairs, blocks: list[Array], means: list[Array]) -> Array:
    """The least-squares regression of y on the variates of x and on any confounders."""
    internals = fit.internals
    among_variates = standardized_weights(fit.x_weights, internals.x_scale).mT @ fit.x_loadings
    slopes = solve(padded(among_variates), (fit.y_cross_loadings * internals.y_scale[..., None]).mT)
    y = fit.y_mean[..., None, :] + project(fit.x_weights, internals.x_slopes, blocks, means) @ slopes
    return y if internals.y_slopes is None else y + (blocks[1] - means[1][..., None, :]) @ internals.y_slopes


class _Block(NamedTuple):
    """In terms of its scaled columns. One that was ignored is always zero, and has a variance of one."""

    units: Array
    used: Array  # One for a column that varies, and zero for one that was ignored.
    covariance: Array | LowRank
    weights: Array  # Of variates that the model takes to be uncorrelated and of unit variance, or zero.


class _Model(NamedTuple):
    x: _Block
    y: _Block
    cross: Array  # The correlations of u with v.


def _above_noise(components: Array, n_columns: Array, df: Array) -> Array:
    """Each variance less the most that noise of variance ψ gives a component, which is ψ (1 + √(p/df))².

    ψ is the mean variance that these leave. That of the scaled columns is one.
    """
    xp, p = namespace(components), n_columns[..., None]
    variances, edge = xp.sum(components * components, axis=-2), (1 + xp.sqrt(p / df[..., None])) ** 2
    excess = 0 * variances
    for _ in range(_NOISE_STEPS):
        excess = at_least(variances - edge * (1 - xp.sum(excess, axis=-1, keepdims=True) / p), 0.0)
    above = stop_gradient(excess) > 0
    return components * (root(excess * reciprocal(variances, above), above) * as_float(above, excess))[..., None, :]


def _covariance(fit: CanonicalPairs, number: int, margins: Margins) -> Array | LowRank:
    """Of one block under the model."""
    internals, c, used = fit.internals, fit.shrinkage[..., number], as_float(margins.varies, margins.scale)
    within = internals.y_within if number else internals.x_within
    if internals.moments is not None:
        p, joint = fit.x_mean.shape[-1], internals.moments.covariance
        size = p + fit.y_mean.shape[-1]
        own = slice(p, size) if number else slice(0, p)
        matrix = joint[..., own, own] - (0.0 if margins.slopes is None else joint[..., own, size:] @ margins.slopes)
        within = Within(matrix * outer(used / margins.units, used / margins.units), None)
    assert within is not None
    if within.matrix is not None:
        return shrunken(plus_diagonal(within.matrix, 1 - used), c)
    loadings = _above_noise(within.components, margins.n_varying, fit.n_obs - 1 - internals.confound_rank)
    variances = used * (margins.scale / margins.units) ** 2 + (1 - used)
    unique = variances - namespace(c).sum(loadings * loadings, axis=-1)
    core = (1 - c)[..., None, None] * eye(loadings.shape[-1], loadings)
    return LowRank(unique + c[..., None] * (1 - unique), loadings, core)


def _times(covariance: Array | LowRank, b: Array) -> Array:
    return covariance.times(b) if isinstance(covariance, LowRank) else covariance @ b


def _block(fit: CanonicalPairs, number: int) -> tuple[_Block, Array]:
    """Also the matrix that makes the fit's own variates orthonormal in the metric."""
    side, c = "xy"[number], fit.shrinkage[..., number, None, None]
    scale, varies, slopes = (getattr(fit.internals, f"{side}_{name}") for name in ("scale", "varies", "slopes"))
    varies = stop_gradient(scale) > 0 if varies is None else varies
    margins = Margins.of(scale, varies, slopes, fit.internals.standardized[number])
    covariance, weights = _covariance(fit, number, margins), getattr(fit, f"{side}_weights") * margins.units[..., None]
    in_sample = getattr(fit, f"{side}_loadings") * (scale / margins.units)[..., None]
    in_metric, in_model = (
        inverse_factor(padded(weights.mT @ images))
        for images in (in_sample + c * (weights - in_sample), _times(covariance, weights))
    )
    return _Block(margins.units, as_float(varies, scale), covariance, weights @ in_model.mT), in_metric


@kernel
def _model(fit: CanonicalPairs) -> _Model:
    xp, (x, x_whitener), (y, y_whitener) = namespace(fit.correlations), _block(fit, 0), _block(fit, 1)
    kept = xp.sqrt((1 - fit.shrinkage[..., :1, None]) * (1 - fit.shrinkage[..., 1:, None]))
    cross = standardized_weights(fit.x_weights, fit.internals.x_scale).mT @ fit.x_cross_loadings
    return _Model(x, y, kept * (x_whitener @ cross @ y_whitener.mT))


def _joined(x: Array, y: Array, cross: Array) -> Array:
    xp = namespace(cross)
    return xp.concat([xp.concat([x, cross], axis=-1), xp.concat([cross.mT, y], axis=-1)], axis=-2)


def _deviance(z: Array, covariance: Array | LowRank, eps: float) -> Array:
    """z'Σ⁻¹z + log det Σ for each row; NaN where Σ is singular."""
    xp = namespace(z)
    if isinstance(covariance, LowRank):
        return -2 * covariance.log_density()(z, None) - z.shape[-1] * _LOG_TWO_PI
    factor = inverse_factor(covariance)
    inflation = xp.max(stop_gradient(xp.sum(factor * factor, axis=-2) * diagonal(covariance)), axis=-1)
    log_det = nan_unless(inflation < 1 / (_SINGULAR * eps), -2 * xp.sum(xp.log(diagonal(factor)), axis=-1))
    return xp.sum((z @ factor.mT) ** 2, axis=-1) + log_det[..., None]


@kernel
def _log_density(scaled: list[Array], model: _Model, *, eps: float) -> Array:
    """In the data's units, of complete, scaled rows."""
    xp, blocks = namespace(model.cross), (model.x, model.y)
    variates = side_by_side([z @ block.weights for z, block in zip(scaled, blocks, strict=True)])
    identity = xp.broadcast_to(eye(model.cross.shape[-1], variates), model.cross.shape)
    deviance = _deviance(variates, _joined(identity, identity, model.cross), eps) - xp.sum(variates**2, axis=-1)
    for z, block in zip(scaled, blocks, strict=True):
        jacobian = xp.sum(block.used * (2 * xp.log(block.units) + _LOG_TWO_PI), axis=-1, keepdims=True)
        deviance = deviance + _deviance(z, block.covariance, eps) + jacobian
    return -deviance / 2


@kernel
def _scaled(rows: Array, mean: Array, confounds: Array | None, slopes: Array | None, block: _Block) -> Array:
    residuals = rows - mean[..., None, :] - (0.0 if confounds is None else confounds @ slopes)
    return residuals * (block.used / block.units)[..., None, :]


def _of_cells_seen(scaled: list[Array], model: _Model, eps: float) -> Array:
    """p(seen) = p(seen, empty) / p(empty | seen), here at the expected values of the empty cells."""
    xp, (x, y, cross), z = namespace(model.cross), model, side_by_side(scaled)
    between = _times(x.covariance, x.weights) @ cross @ _times(y.covariance, y.weights).mT
    covariance, empty = _joined(x.covariance, y.covariance, between), np.isnan(to_numpy(z))
    numbers, parts = zip(*conditional_rows(z, covariance, empty), strict=True)
    order, p = constant(np.argsort(np.concatenate(numbers)), z), scaled[0].shape[-1]
    completed = xp.take(xp.concat([filled for filled, *_ in parts], axis=-2), order, axis=-2)
    log_precisions = xp.take(xp.concat([log_dets for *_, log_dets in parts], axis=-1), order, axis=-1)
    units = xp.concat([x.units, y.units], axis=-1)[..., None]
    jacobian = (constant(empty.astype(float), z) @ (2 * xp.log(units) + _LOG_TWO_PI))[..., 0]
    return _log_density([completed[..., :p], completed[..., p:]], model, eps=eps) + (jacobian - log_precisions) / 2


def log_prob(fit: CanonicalPairs, tables: dict[str, Table], work: Workspace) -> Array:
    """Of the rows of x and y, given any confounders, over the cells that each row has."""
    model, nuisance, confounds = _model(fit), tables.get("confounds"), None
    if nuisance is not None:
        confounds = work.array(nuisance.values) - fit.internals.confound_mean[..., None, :]  # type: ignore[index]
    x = cells_used(tables["x"], fit.x_mean, fit.internals.x_varies, work)
    y = cells_used(tables["y"], fit.y_mean, fit.internals.y_varies, work)
    scaled = [
        _scaled(x.values, fit.x_mean, confounds, fit.internals.x_slopes, model.x),
        _scaled(y.values, fit.y_mean, confounds, fit.internals.y_slopes, model.y),
    ]
    found = _log_density(scaled, model, eps=work.epsilon)
    if is_traced(found) or np.isfinite(to_numpy(found)).all():
        return found
    holes = {}
    for argument, table in (tables | {"x": x, "y": y}).items():
        check_finite(table, argument)
        holes[argument] = np.isnan(to_numpy(table.values)).reshape(-1, table.shape[-1]).any(axis=0)
    if nuisance is not None and holes["confounds"].any():
        where = columns(nuisance.names, holes["confounds"])
        raise ValueError(f"`confounds` has empty cells in {where}, and the density is conditional on them.")
    for side in "xy":
        if holes[side].any() and fit.internals.moments is None:
            raise wide_error(side, tables[side], holes[side])
    if holes["x"].any() or holes["y"].any():
        with np.errstate(all="ignore"):
            found = _of_cells_seen(scaled, model, work.epsilon)
    if fit.converged.ndim == 0 and fit.converged and np.isnan(to_numpy(found)).all():
        raise ValueError(_NO_DENSITY)
    return found
