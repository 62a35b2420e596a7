"""The path from rows to a fit by weighted least squares. The members of a batch are fitted in turn, on the host."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from .._arrays.arrays import diagonal, plus_diagonal, to_numpy
from .._arrays.kernels import kernel
from .._arrays.linalg import cholesky, transposed_product
from .._arrays.records import updated, with_internals
from .._influence.sandwich import Information
from .._influence.sparse_tables import corrected_traces, shown_inflation
from .._influence.wls import Traces, sandwich
from .._input.tables import check_finite
from .._model.estimator import Parameters, Sample, Solution, Warm
from .._model.parameter_table import ParameterTable
from .._moments.groups import stacked
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._moments.operators import Dense
from .._moments.pairwise import repaired
from .._moments.sample import standardized
from .._moments.weights import unevenness_of
from .._structured.estimates import factor_model
from .._structured.layout import layout_of
from .._structured.matrices import values_of
from .._structured.separate import Kind, of_all_groups, of_all_parameters, separate_kinds, warm_at
from .._structured.starts import with_usual_signs
from .._structured.wls import AnyWLS, Statistic, WLSInternals, degrees_of_freedom, echelon
from .._structured.wls_search import (
    Found,
    Starts,
    WeightedSample,
    derived_cells,
    first_values,
    is_derived,
    least_squares,
)
from .._structured.wls_structure import Cells, Implied, Sparse, cells_of, weighted_products
from .fitted import FitStatistics, Fitted, Kept, with_statistics
from .goodness import squared_residuals
from .kept import on_host
from .pipeline import as_reported, is_replicate
from .wls_rows import (
    Group,
    codes_of,
    groups_of,
    influences_of,
    jackknifed,
    rows_on_host,
    sizes_of,
    target_of,
    units_of,
    with_every_category,
)

NO_MOMENTS = 'method="{}" takes its test and errors from the rows, so `data` cannot be moments or chunks.'


class _Member(NamedTuple):
    """One fit. The first three have an axis of groups, if there are several."""

    solution: Solution
    moments: Moments
    statistics: FitStatistics | None
    wls: WLSInternals
    kept: Kept | None


def for_rows(estimator: AnyWLS, rows: Observations, missing: str) -> AnyWLS:
    """With the table of parameters that the categories of these rows call for."""
    if missing == "fiml":
        raise ValueError(
            f'method="{estimator.method}" has no likelihood, so `missing` cannot be "fiml". '
            'By default each pair of columns uses the rows that show both; "listwise" drops incomplete rows.'
        )
    if (p := rows.blocks[0].shape[-1]) != len(estimator.categories):
        raise ValueError(f"`data` has {p} columns, but the fit has {len(estimator.categories)} variables.")
    check_finite(table := rows.tables["data"], "data")
    return estimator.for_codes(codes_of(rows_on_host(rows), estimator.codes, missing), table.names)


def root_of_inverse(information: np.ndarray, movable: np.ndarray) -> np.ndarray:
    """Rows whose squares sum to the inverse of the ``information`` of the ``movable`` parameters."""
    own = Information.of(information[np.ix_(movable, movable)]).root_of_inverse()
    root = np.zeros((len(own), len(movable)))
    root[:, movable] = own
    return root


def _jointly(
    estimator: AnyWLS, target: WeightedSample, sizes: np.ndarray, warm: Warm | None
) -> tuple[Found, np.ndarray]:
    """Also returns a mask of the loadings that are pinned at zero, so that exploratory factors cannot turn."""
    layout, limits = layout_of(estimator.table), jax.tree.map(lambda a: to_numpy(a).item(), estimator.limits)
    (p, m), units, pinned = layout.table.shape, target.units(layout), np.zeros(layout.table.n_free, bool)
    if not layout.table.n_free:
        return Found(units.size, pinned, np.array(True), np.array(0, np.int32), target.weights), pinned
    covariances = target.statistics[:, cells_of(layout.table).place]
    correlation = np.tensordot(sizes / sizes.sum(), standardized(covariances)[0], 1)
    if warm is not None and warm.parameters is not None:
        guess = (warm.parameters.values.reshape(-1, len(pinned))[0] - units.origin) / units.size
    else:
        guess = first_values(layout, target, correlation)
    if estimator.rotates and m:
        minres = jax.tree.map(to_numpy, estimator.with_rotation(None, None))
        sample = Sample.of(np.zeros(p), Dense(repaired(correlation)[0]))
        model = minres.solve(sample, warm).model
        loadings, is_zero = echelon(model.loadings)
        guess[: p * m], pinned[: p * m] = loadings.T.ravel(), is_zero.T.ravel()
        guess[layout.numbers[0, layout.variance_rows[:p]]] = model.uniquenesses
    is_enough = is_replicate(warm) or estimator.rotates  # Minres has tried its own starts.
    starts = Starts(guess, None if is_enough else partial(first_values, layout, target, correlation))
    found = least_squares(layout, target, sizes - 1, starts, pinned, limits)
    return found._replace(x=with_usual_signs(layout, units, found.x, guess if is_replicate(warm) else None)), pinned


def _separately(
    kinds: Sequence[Kind], estimator: AnyWLS, groups: list[Group], target: WeightedSample, warm: Warm | None
) -> Found:
    """Each group is fitted in its own units, and the result is in those of the ``target``."""

    def of_group(table: ParameterTable, number: int, places: np.ndarray) -> Found:
        alone, group = updated(estimator, pattern=table), [groups[number]]
        sample = target_of(group, alone)
        found = _jointly(alone, sample, sizes_of(group), warm_at(warm, places))[0]
        units = sample.units(layout_of(table))
        return found._replace(x=units.origin + units.size * found.x, weights=found.weights[0])

    each = [stacked(list(map(partial(of_group, kind.table), kind.groups, kind.places)), 0) for kind in kinds]
    values, held, converged, n_iter, weights = zip(*each, strict=True)
    units, is_unit = target.units(layout_of(estimator.table)), cells_of(estimator.table).is_unit
    return Found(
        x=(of_all_parameters(kinds, values) - units.origin) / units.size,
        held=of_all_parameters(kinds, held),
        converged=of_all_groups(kinds, converged).all(),
        n_iter=of_all_groups(kinds, n_iter).max(),
        # A search sets only the weights of ordinal variances, which have no units.
        weights=np.where(is_unit, of_all_groups(kinds, [a.T for a in weights]).T, target.weights),
    )


def _corrected(
    traces: Traces, estimator: AnyWLS, measured: list[Group], sizes: np.ndarray
) -> tuple[tuple[float, float], float]:
    """The ``corrected_traces``, and the inflation behind them, from the groups that are ``jackknifed``."""
    inflation = shown_inflation(np.array([group.inflation for group in measured]), sizes, estimator.table.p)
    unevenness = np.array([unevenness_of(group.rows.totals)[1] for group in measured])
    cells, df, light = cells_of(estimator.table), degrees_of_freedom(estimator), sizes / sizes_of(measured)
    clustered = measured[0].influence.clusters is not None
    return corrected_traces(traces, cells, df, unevenness, light, inflation, clustered=clustered), inflation


def _lightest_where_exact(weights: np.ndarray, jacobian: Sparse, cells: Cells) -> np.ndarray:
    """The least weight for each mean and variance that a parameter of its own fits exactly.

    Errors and traces do not depend on those weights. But under ULS they grow with the fourth power of a column's
    unit, and the traces would be lost in their cancellation.
    """
    moves = jacobian != 0
    is_exact = (moves @ (moves.sum(axis=0) == 1)).reshape(weights.shape) & ~cells.is_pair & ~cells.is_unit
    return np.where(is_exact, weights[weights > 0].min(), weights)


def _with_inference(
    member: _Member, estimator: AnyWLS, groups: list[Group], target: WeightedSample, found: Found, pinned: np.ndarray
) -> _Member:
    layout, cells, sizes = layout_of(estimator.table), cells_of(estimator.table), sizes_of(groups)
    units, derived, weights = target.units(layout), is_derived(layout), sizes[:, None] * found.weights
    implied = Implied.of(layout, units.values(layout, found.x))
    jacobian, movable = implied.jacobian(units), ~(derived | found.held | pinned)
    if estimator.method == "uls" and not all(estimator.categories):
        weights = _lightest_where_exact(weights, jacobian[:, movable], cells)
    root = root_of_inverse(weighted_products(jacobian, weights, jacobian), movable)

    def sandwich_of(groups: list[Group], root: np.ndarray) -> tuple[np.ndarray, Traces]:
        return sandwich(influences_of(groups, units_of(target, estimator)), weights, jacobian, root, cells)

    measured = [jackknifed(group, estimator.codes) for group in groups]
    has_heavy_rows = any(own is not group for own, group in zip(measured, groups, strict=True))
    spread, traces = sandwich_of(measured, root)
    lavaans = sandwich_of(groups, root)[1] if has_heavy_rows else traces

    # Matrices of this order can take most of the memory, so each is let go once it is used.
    spread = cholesky(plus_diagonal(spread, np.full(len(spread), 1e-14 * np.trace(spread))))
    errors = np.zeros((len(movable), len(movable)))
    errors[movable] = transposed_product(spread, root)
    del spread, root
    errors *= np.sqrt(sizes.sum() / (sizes - 1).sum())
    variances = np.ravel_multi_index(derived_cells(layout), weights.shape)
    errors[:, derived] = -(jacobian[variances] @ errors.T).T / implied.factors.ravel()[variances]

    residuals = target.statistics - implied.fitted
    squares = np.array([found.weights * residuals**2, found.weights * cells.is_pair * target.statistics**2])
    misfits = squares.sum(axis=-1) * (sizes - 1)
    model, baseline = map(Statistic, misfits.sum(axis=-1), lavaans.first, lavaans.own + lavaans.crossed)
    corrected, inflation = _corrected(traces, estimator, measured, sizes)
    relative = squared_residuals(target.statistics[:, cells.place], implied.fitted[:, cells.place])
    in_data_units = jacobian.multiply(1 / units.size).tocsr()
    wls = WLSInternals(
        values=member.wls.values,
        target=target._replace(weights=found.weights),
        movable=movable,
        information=weighted_products(in_data_units, weights * ~cells.is_unit, in_data_units),
        model=model,
        corrected=Statistic(model.value, *corrected),
        baseline=baseline,
        srmr=sizes @ np.sqrt(relative / (len(cells.first) - len(cells.signs))) / sizes.sum(),
        inflation=np.float64(inflation),
    )
    statistics = FitStatistics(misfits[0] / sizes, misfits[1] / sizes, sizes * np.nan)
    return member._replace(statistics=statistics, wls=wls, kept=Kept(errors * units.size, None, None))


def _fit_member(groups: list[Group], estimator: AnyWLS, warm: Warm | None) -> _Member:
    layout, target, sizes = layout_of(estimator.table), target_of(groups, estimator), sizes_of(groups)
    if kinds := separate_kinds(layout.table):
        found, pinned = _separately(kinds, estimator, groups, target, warm), np.zeros(layout.table.n_free, bool)
    else:
        found, pinned = _jointly(estimator, target, sizes, warm)
    units, moments = target.units(layout), stacked([group.moments for group in groups], 0)
    values = units.origin + units.size * found.x
    model = factor_model(layout, values_of(layout, values), moments.mean, sizes, estimator.standardize)
    heywood = np.append(found.held, False)[layout.numbers[:, layout.variance_rows[: layout.table.p]]]
    common = found.converged, found.n_iter, True, None if estimator.rotates else Parameters(values, found.held)
    converged, n_iter, is_valid, parameters = stacked([jax.tree.map(np.asarray, common)] * len(groups), 0)
    solution = Solution(model, heywood, converged, n_iter, is_valid, parameters=parameters)
    member = _Member(solution, moments, None, WLSInternals(values), None)
    if not is_replicate(warm):
        member = _with_inference(member, estimator, groups, target, found, pinned)
    if len(groups) > 1:
        return member
    solution, moments, statistics = jax.tree.map(lambda a: a[0, ...], member[:3])
    return member._replace(solution=solution, moments=moments, statistics=statistics)


@kernel
def _reported(solution: Solution, moments: Moments, estimator: AnyWLS, warm: Warm | None) -> Fitted:
    return as_reported(estimator, solution, moments.n_obs, diagonal(moments.covariance), warm)


def fit_wls(rows: Observations, estimator: AnyWLS, missing: str, warm: Warm | None) -> Fitted:
    """In a batch, a member whose rows would be refused is NaN, unless all would be."""
    work, rows, earlier = rows.work, rows_on_host(rows), on_host(warm)
    categories = estimator.codes

    def fit(own: Observations) -> _Member:
        with np.errstate(all="ignore"):
            own = with_every_category(own, categories) if is_replicate(warm) else own
            return _fit_member(groups_of(own, categories, missing, first=not is_replicate(warm)), estimator, earlier)

    found = fit(rows) if not rows.batch else _of_batch(fit, rows, are_resamples=is_replicate(warm))
    solution, moments, statistics, wls, kept = work.take(found)
    if missing == "listwise":
        moments = with_internals(moments, listwise=True)
    elif moments.kind == "sample" and np.isnan(rows.values).any():
        moments = updated(moments, kind="pairwise")
    result = _reported(solution, moments, estimator, warm)
    result = with_internals(result, moments=moments, wls=wls, kept=kept, clustered=rows.design.clusters is not None)
    return result if statistics is None else with_statistics(result, statistics)


def _of_batch(fit: Callable[[Observations], _Member], rows: Observations, *, are_resamples: bool) -> _Member:
    members: list[_Member | ValueError] = []
    for index in np.ndindex(rows.batch):
        try:
            members.append(fit(rows.member(index)))
        except ValueError as error:
            members.append(error)
    fitted = [member for member in members if isinstance(member, _Member)]
    if not fitted and not are_resamples:
        raise members[0]  # type: ignore[misc]
    like = fitted[0] if fitted else fit(dataclasses.replace(rows, counts=np.ones(rows.values.shape[-2])))
    blank = jax.tree.map(lambda a: a * np.nan if np.asarray(a).dtype.kind == "f" else np.zeros_like(a), like)
    members = [member if isinstance(member, _Member) else blank for member in members]
    return jax.tree.map(lambda *a: np.reshape(a, (*rows.batch, *np.shape(a[0]))), *members)
