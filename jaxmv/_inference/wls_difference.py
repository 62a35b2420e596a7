"""The difference test of two fits by weighted least squares (Satorra, 2000), which needs no rows."""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array
from .._arrays.linalg import cholesky
from .._fits.fit import quiet_fit
from .._fits.fitted import Fitted
from .._fits.nested import refuse_better_fit
from .._fits.own_rows import for_each_member
from .._fits.routes import Job
from .._fits.wls_route import root_of_inverse
from .._fits.wls_tests import Linearized, scaled
from .._input.tables import find_columns
from .._model.parameter_table import ParameterTable
from .._report.progress import progress
from .._structured.wls import AnyWLS, Statistic, as_wls
from .._structured.wls_structure import cells_of, weighted_products
from .spare_factors import N_SIMULATIONS, for_simulation, mean_and_variance

_ENOUGH = 1e-4  # In the estimates of a simulated sample, for a statistic that is right to its square.
_SPANNED = 1e-10  # An eigenvalue, against the greatest, of a direction that the restricted model does not have.


def _estimator(fit: Fitted) -> AnyWLS:
    return as_wls(fit.internals.recipe.estimator)


def _places(table: ParameterTable, order: np.ndarray) -> np.ndarray:
    """Of a table's statistics in all groups, when its variables are taken in this ``order``."""
    cells, (first, second) = cells_of(table), np.triu_indices(table.p)
    margins = np.argsort(np.argsort(order)[cells.first[: len(cells.signs)]], kind="stable")
    places = np.concatenate([margins, cells.place[order[first], order[second]]])
    return (len(places) * np.arange(table.n_groups)[:, None] + places).ravel()


def _difference(narrow: Fitted, wide: Fitted, tables: list[ParameterTable], order: np.ndarray) -> Statistic:
    """Its distribution is that of the wide fit's estimates, off the directions in which the narrow model can move."""
    assert wide.internals.kept is not None
    inner, outer = Linearized.of(narrow, tables[0]), Linearized.of(wide, tables[1])
    is_statistic = np.tile(~cells_of(tables[1]).is_unit, tables[1].n_groups) * 1.0
    movable, information = wide.internals.wls.movable, outer.information()
    root = root_of_inverse(weighted_products(outer.jacobian, is_statistic, outer.jacobian), movable)
    crossed = weighted_products(outer.jacobian, is_statistic, inner.jacobian[_places(tables[0], order)])
    allowed = root.T @ (root @ crossed[:, narrow.internals.wls.movable])
    whitening = root_of_inverse(information, movable) @ information
    allowed, errors = whitening @ allowed, whitening @ (wide.internals.kept.root / outer.units.size).T
    basis, sizes, _ = np.linalg.svd(allowed / (np.linalg.norm(allowed, axis=0) + 1e-300), full_matrices=False)
    basis = basis[:, sizes**2 > _SPANNED * sizes.max(initial=0) ** 2]
    errors = errors - basis @ (basis.T @ errors)
    spread = errors @ errors.T * (wide.n_obs - 1).sum() / wide.n_obs.sum()
    value = np.maximum(narrow.internals.wls.model.value - wide.internals.wls.model.value, 0)
    return Statistic(value, np.trace(spread), np.sum(spread * spread))


def _order(restricted: Fitted, full: Fitted) -> np.ndarray:
    """The place in ``restricted`` of each variable of ``full``."""
    if restricted.names and full.names:
        return np.array(find_columns(restricted.names, full.names, "`restricted`"))
    return np.arange(full.loadings.shape[-2])


def added_parameters(restricted: Fitted, full: Fitted) -> int:
    narrow, wide = (fit.internals.recipe.estimator for fit in (restricted, full))
    if narrow.method != wide.method or sorted(as_wls(narrow).categories) != sorted(as_wls(wide).categories):
        raise ValueError("`restricted` and `full` must have the same `method` and the same `ordinal` columns.")
    fewer, more = (estimator.n_parameters(len(as_wls(estimator).codes)) for estimator in (narrow, wide))
    if fewer >= more:
        raise ValueError(f"`restricted` must have fewer parameters than `full`, but it has {fewer - more} more.")
    return more - fewer


class Difference(NamedTuple):
    plain: Array
    df: Array
    scaled: Array
    for_p: Array  # By default it allows for heavy tails, in one group. Steps of invariance hold their size without.


def shifted_difference(restricted: Fitted, full: Fitted, df: int, correction: str | None) -> Difference:
    tables, order = [_estimator(fit).table for fit in (restricted, full)], _order(restricted, full)

    def of_one(index: tuple[int, ...], narrow: Fitted, wide: Fitted) -> Difference:
        if not (narrow.internals.extracted & wide.internals.extracted).all():
            return Difference(np.nan, float(df), np.nan, np.nan)
        gain = narrow.internals.wls.model.value - wide.internals.wls.model.value
        if not index:
            refuse_better_fit(gain / wide.n_obs.sum())
        difference = _difference(narrow, wide, tables, order)
        inflation = wide.internals.wls.inflation if correction == "auto" and wide.internals.n_groups == 1 else 1.0
        for_p = scaled(difference._replace(value=difference.value / inflation), df, correction)
        return Difference(difference.value, float(df), scaled(difference, df, correction), for_p)

    return for_each_member(of_one, restricted, full)


def simulated_differences(restricted: Fitted, full: Fitted, df: int, correction: str) -> tuple[Array, Array]:
    """The mean and variance of the scaled difference in samples from ``restricted``, cut at its thresholds."""
    narrow, wide = (as_wls(for_simulation(_estimator(fit))).to_precision(_ENOUGH) for fit in (restricted, full))
    order, random = _order(restricted, full), np.random.default_rng(0)

    def of_one(index: tuple[int, ...], fit: Fitted) -> tuple[Array, Array]:
        factor, coding, found = cholesky(fit.covariance), fit.internals.coding, []
        thresholds = () if coding is None else coding.thresholds(None)
        for _ in progress(range(N_SIMULATIONS if np.isfinite(factor).all() else 0), "Simulation"):
            x = random.standard_normal((round(float(fit.n_obs)), len(factor))) @ factor.T
            for j, cuts in enumerate(thresholds):
                x[:, j] = np.searchsorted(cuts, x[:, j]) if len(cuts) else x[:, j]
            try:
                fits = quiet_fit(x, Job(narrow, "auto")), quiet_fit(x[:, order], Job(wide, "auto"))
            except ValueError:  # A rare category's column can be constant in a sample.
                continue
            if all(each.converged for each in fits):
                tables = [_estimator(each).table for each in fits]
                found.append(scaled(_difference(*fits, tables, order), df, correction))
        return mean_and_variance(found)

    return for_each_member(of_one, restricted)
