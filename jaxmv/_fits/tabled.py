"""Any fit as a table of parameters. These take the fit in the working library, and its estimator."""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, as_float, constant, namespace, take
from .._arrays.records import record, updated, with_internals
from .._influence.sandwich import Local
from .._model.algebra import orthogonal_loadings
from .._model.estimator import Estimator, Parameters
from .._model.model import FactorModel
from .._model.parameter_table import SCALE, THRESHOLD, ParameterTable
from .._structured.estimates import exploratory_values, standardized_values, to_divisor_n
from .._structured.layout import layout_of
from .._structured.matrices import values_of, with_zero
from .._structured.specification import unrestricted_table, unrotated_table
from .._structured.wls import ExploratoryWLS, WLSInternals, as_wls
from .fitted import Fitted, of_first_group, with_group_axis


class RowValues(NamedTuple):
    """For each group in turn, one for each row of a table: (..., groups · rows)."""

    parameters: Array
    standardized: Array


def counts_means(fit: Fitted, estimator: Estimator) -> bool:
    """Whether the means are among the parameters, as they are in lavaan with empty cells or clusters."""
    internals = fit.internals
    by_likelihood = estimator.is_likelihood and internals.kind == "sample"
    return estimator.has_means or internals.full_information or (internals.clustered and by_likelihood)


def reported_table(fit: Fitted, estimator: Estimator) -> ParameterTable:
    if isinstance(estimator, ExploratoryWLS):
        return unrestricted_table(*fit.loadings.shape[-2:], estimator.categories).with_means
    table = estimator.pattern or unrestricted_table(*fit.loadings.shape[-2:])
    return table.with_means if counts_means(fit, estimator) else table


def free_parameters(fit: Fitted, table: ParameterTable) -> Parameters:
    """Of a confirmatory fit, in a table that may have the means besides the fit's own parameters."""
    assert fit.internals.parameters is not None
    values, held = (of_first_group(fit, a, 1) for a in fit.internals.parameters)
    if values.shape[-1] == table.n_free:
        return Parameters(values, held)
    xp, never = namespace(values), fit.heywood & ~fit.heywood
    return Parameters(xp.concat([values, fit.mean], axis=-1), xp.concat([held, never], axis=-1))


def confirmatory_values(table: ParameterTable, parameters: Array) -> RowValues:
    xp, layout = namespace(parameters), layout_of(table)
    values = values_of(layout, parameters)
    both = values[..., :-2], standardized_values(layout, values)
    return RowValues(*(xp.reshape(a, (*parameters.shape[:-1], -1)) for a in both))


def _ordinal_exploratory_values(fit: Fitted, table: ParameterTable, model: FactorModel) -> RowValues:
    xp, layout, wls = namespace(fit.n_obs), layout_of(table), fit.internals.wls
    is_ordinal = constant(table.is_ordinal, fit.n_obs)
    scale = model.scale / xp.where(is_ordinal, xp.sqrt(to_divisor_n(fit.n_obs))[..., None], 1.0)  # No divisor applies.
    found = exploratory_values(layout, updated(model, scale=scale), fit.n_obs)
    is_threshold, is_scale = table.has_op(THRESHOLD), table.has_op(SCALE)
    own = constant(is_scale * 1.0, fit.n_obs)
    if wls is not None:  # The thresholds follow the loadings among its parameters, as they do among these rows.
        own = own + take(with_zero(wls.values), np.where(is_threshold, np.arange(len(own)), wls.values.shape[-1]), -1)
    return RowValues(*(xp.where(constant(is_threshold | is_scale, own), own, a) for a in found))


def at_parameters(fit: Fitted, parameters: Array) -> Fitted:
    """An exploratory fit with the thresholds that are among other ``parameters`` of its ``local_of``."""
    return fit if fit.internals.wls is None else with_internals(fit, wls=WLSInternals(parameters))


def row_values(fit: Fitted, table: ParameterTable, model: FactorModel | None = None) -> RowValues:
    """``model`` is an exploratory fit's in another orientation."""
    if fit.internals.parameters is not None:
        return confirmatory_values(table, free_parameters(fit, table).values)
    if table.ordinal:
        return _ordinal_exploratory_values(fit, table, model or fit.model)
    return RowValues(*exploratory_values(layout_of(table), model or fit, fit.n_obs))


def held_rows(fit: Fitted, table: ParameterTable) -> Array:
    """A mask, shaped as ``RowValues``, of the variances that are on their floors."""
    layout = layout_of(table)
    if fit.internals.parameters is None:
        held, places = fit.heywood, np.where(layout.is_uniqueness, layout.ends.head, table.p)
    else:
        held, places = free_parameters(fit, table).held, layout.numbers[:, :-2].ravel()
    return take(with_zero(as_float(held, fit.uniquenesses)), places, -1) > 0


@record
class WLSLocal(Local):
    information: Array = None

    def expected(self) -> Array:
        return self.information


def local_of(fit: Fitted, estimator: Estimator) -> Local:
    """Of one fit by maximum likelihood or weighted least squares."""
    n_obs, wls = with_group_axis(fit, fit.n_obs), fit.internals.wls
    if wls is not None:
        table, layout = as_wls(estimator).table, layout_of(as_wls(estimator).table)
        held = take(held_rows(fit, table), layout.first_group * len(table.rows) + layout.first_row, -1)
        held = held | constant(layout.of_parameters(table.is_derived), held)
        return WLSLocal(Parameters(wls.values, held), n_obs, table, estimator.rotates, wls.information)
    if not estimator.rotates:
        table = reported_table(fit, estimator)
        return Local(free_parameters(fit, table), n_obs, table)
    table = unrotated_table(*fit.loadings.shape)
    table = table.with_means if counts_means(fit, estimator) else table
    model = updated(fit.model, loadings=orthogonal_loadings(fit))
    values, held = row_values(fit, table, model).parameters, held_rows(fit, table)
    return Local(Parameters(*(take(a, layout_of(table).first_row, -1) for a in (values, held))), n_obs, table, True)
