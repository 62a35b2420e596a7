"""A confirmatory fit's modification indices: from its moments, from what it kept of incomplete rows, or from those."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, constant, diagonal, epsilon, namespace, nan_unless, take
from .._arrays.kernels import kernel
from .._arrays.records import updated
from .._arrays.workspace import compute
from .._influence.rows import SampledRows
from .._model.model import factor_labels_of
from .._model.parameter_table import ParameterTable
from .._moments.observations import Observations
from .._report.summary import without_names
from .._structured.confirmatory import bordered
from .._structured.estimates import to_divisor_n
from .._structured.layout import layout_of
from .._structured.likelihood import Derivatives
from .._structured.matrices import Matrices, values_of
from .._structured.modification import ModificationIndices, on_scale, score_tests
from .._structured.wls_structure import cells_of
from . import diagnosis
from .fitted import Fitted, of_first_group, with_group_axis
from .kept import on_host
from .own_rows import checked_groups, read_own_table
from .routes import Sampling
from .tabled import free_parameters, local_of, reported_table
from .wls_tests import wls_score_tests


def _of_moments(fit: Fitted, table: ParameterTable, matrices: Matrices) -> tuple[Array, Array]:
    moments, n_obs = fit.internals.moments, with_group_axis(fit, fit.n_obs)
    assert moments is not None
    sample = with_group_axis(fit, moments.covariance, 2) * to_divisor_n(n_obs)[..., None, None]
    if table.has_means:
        means = with_group_axis(fit, fit.mean, 1)
        sample, matrices = bordered(sample, with_group_axis(fit, moments.mean, 1) - means), matrices.about(means)
    return score_tests(layout_of(table), Derivatives.at(matrices.tangents(), sample), n_obs)


@kernel
def _indices(
    fit: Fitted, known: tuple[Array, Array] | None, *, table: ParameterTable, valid: bool
) -> ModificationIndices:
    xp, layout = namespace(fit.n_obs), layout_of(table)
    values = values_of(layout, free_parameters(fit, table).values)
    matrices = Matrices.of(layout, values)
    index, change = known or _of_moments(fit, table, matrices)
    scale = with_group_axis(fit, fit.scale * xp.sqrt(to_divisor_n(fit.n_obs))[..., None], 1)
    if table.ordinal:  # Its loadings are of a variable of unit variance, whatever its scale factor.
        factors = take(values, cells_of(table).scale_rows[:-1], -1)
        scale = xp.where(constant(table.is_ordinal, scale), 1 / factors, scale)
    units = xp.concat([scale, xp.sqrt(diagonal(matrices.factor_covariance(table.m)))], axis=-1)
    usable = of_first_group(fit, fit.internals.extracted) & valid
    return nan_unless(usable, ModificationIndices(index, on_scale(table, change, units), table))


def _of_rows(fit: Fitted, rows: tuple[Any, ...], sampling: Sampling) -> tuple[Array, Array]:
    table, design = read_own_table(fit, rows, sampling)
    read = Observations.read({"data": table}, sampling.weights, sampling.counts, also=fit, host=True)
    if read.batch or of_first_group(fit, fit.n_obs).ndim:
        raise ValueError("With its rows, `modification_indices` takes one fit, without batch axes.")
    own = on_host(without_names(fit))
    parts = checked_groups(own, dataclasses.replace(read, design=design), "fiml", epsilon(fit.loadings))
    with np.errstate(all="ignore"):
        local = local_of(own, fit.internals.recipe.estimator)
        found = score_tests(local.layout, local.of_rows(SampledRows.of(parts)), local.n_obs)
    return jax.tree.map(lambda a: constant(a, fit.n_obs), found)


def modification_indices(fit: Fitted, rows: tuple[Any, ...], sampling: Sampling) -> ModificationIndices:
    recipe, kept, incomplete = fit.internals.recipe, fit.internals.kept, fit.internals.full_information
    if recipe.estimator.pattern is None:
        raise TypeError("Modification indices belong to a confirmatory fit. Make one: `cfa(data, fit.pattern())`.")
    known, is_wls = None, fit.internals.wls is not None
    if is_wls:
        known = wls_score_tests(fit)
    elif incomplete and rows:
        known = _of_rows(fit, rows, sampling)
    elif incomplete and kept is not None:
        known = kept.modification, kept.expected_change
    valid = is_wls or (not diagnosis.no_theory(fit) and (known is not None or not incomplete))
    result = compute(_indices, without_names(fit), known, table=reported_table(fit, recipe.estimator), valid=valid)
    return updated(
        result, names=fit.names, factor_names=factor_labels_of(fit), _labels=recipe.labels, _library=recipe.library
    )
