"""``constant="ignore"`` for concrete data: the fit of the other columns, and the way between that and the whole."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, constant, is_traced, take, to_numpy
from .._arrays.records import updated, with_internals
from .._exploratory.exploratory import M, model_in_places
from .._influence.spread import Spread
from .._input.pieces import is_mapped
from .._input.tables import Table
from .._model.estimator import Estimator
from .._model.model import FactorModel
from .._moments.constants import Constants, constants_in, in_places, moments_in_places, numbered, picked
from .._moments.large_rows import read_observations
from .._moments.moments import Moments, variables_at, variables_named
from .._moments.observations import Observations
from .._moments.reading import read_rows, summarized
from .._report.summary import without_names
from .fitted import F, Fitted, Targets
from .ignored import constants_among, with_levels, with_unit_variances
from .large_routes import by_products
from .routes import Job, check_init, fit_data


def columns_used(model: FactorModel) -> np.ndarray | None:
    """A mask, if a concrete model ignores some columns, and the members of a batch all ignore the same."""
    if not model.ignores_constants or is_traced(model.loadings, model.uniquenesses):
        return None
    masks = _masks(model)
    return masks[0] if (masks == masks[0]).all() and not masks.all() else None


def _masks(model: FactorModel) -> np.ndarray:
    masks = (to_numpy(model.uniquenesses) != 0) | to_numpy(model.loadings).any(axis=-1)
    return masks.reshape(-1, masks.shape[-1])


def check_can_drop(model: FactorModel, what: str) -> None:
    """Raise unless it is known which columns ``model`` ignores, and a batch agrees on them."""
    if not model.ignores_constants:
        return
    if is_traced(model.loadings, model.uniquenesses):
        raise TypeError(f'With `constant="ignore"`, {what} needs a concrete fit. Call it outside jit, vmap and grad.')
    if ((masks := _masks(model)) != masks[0]).any():
        raise ValueError(f"The members of this batch ignore different columns. Give them to {what} one at a time.")


def model_of_columns(model: M, kept: np.ndarray) -> M:
    """Of the variables in the mask ``kept``."""
    numbers = np.flatnonzero(kept)
    fields = {name: take(getattr(model, name), numbers, -1) for name in ("uniquenesses", "mean", "scale")}
    names = model.names and tuple(model.names[j] for j in numbers)
    return updated(model, loadings=take(model.loadings, numbers, -2), names=names, **fields)


def _with_residual(spread: Spread | None, change: Callable[[Array, int], Array]) -> Spread | None:
    """With a ``change`` made along both axes of variables."""
    if spread is None or spread.residual is None:
        return spread
    return spread._replace(residual=change(change(spread.residual, -2), -1))


def without_ignored(fit: F, *, labelled: bool = False) -> F:
    """The fit of the ``columns_used``, which finds them among all the columns of the rows that it is given.

    If it is ``labelled``, columns without names are called by their numbers in the whole.
    """
    if (kept := columns_used(fit)) is None:
        return fit
    numbers, (moments, recipe) = np.flatnonzero(kept), (fit.internals.moments, fit.internals.recipe)
    if moments is not None:
        moments = with_internals(
            variables_at(moments, numbers.tolist()), log_likelihood=moments.internals.log_likelihood
        )
    smaller = model_of_columns(updated(fit, names=numbered(fit.names, len(kept))) if labelled else fit, kept)
    return with_internals(
        updated(smaller, heywood=take(fit.heywood, numbers, -1), ignores_constants=False),
        alignment=Targets(*(take(target, numbers, -2) for target in fit.internals.alignment)),
        moments=moments,
        spread=_with_residual(fit.internals.spread, lambda a, axis: take(a, numbers, axis)),
        recipe=dataclasses.replace(
            recipe, estimator=recipe.estimator.for_columns(kept), columns=tuple(numbers.tolist())
        ),
    )


def _with_all_columns(fit: Fitted, kept: np.ndarray, levels: np.ndarray) -> Fitted:
    moments, varies = fit.internals.moments, constant(kept, fit.mean)
    whole = with_internals(
        updated(model_in_places(fit, kept), heywood=in_places(fit.heywood, kept, -1, False), ignores_constants=True),
        alignment=Targets(*(in_places(target, kept, -2) for target in fit.internals.alignment)),
        moments=None if moments is None else with_unit_variances(moments_in_places(moments, kept), varies),
        spread=_with_residual(fit.internals.spread, lambda a, axis: in_places(a, kept, axis)),
    )
    return with_levels(whole, Constants(~varies, None, constant(levels, fit.mean)))


def _stays_whole(rows: Observations, estimator: Estimator) -> bool:
    """Whether the rows are too large to copy without some columns, and can be used as they are."""
    is_large = by_products(rows, estimator) if rows.are_sparse else is_mapped(rows.blocks[0])
    return is_large and not rows.may_have_gaps()


def _check_enough_columns(estimator: Estimator, kept: np.ndarray, missing: str) -> None:
    if not kept.any():
        rows = 'that `missing="listwise"` leaves' if missing == "listwise" else "used"
        raise ValueError(f"Every column of `data` is constant or empty in the rows {rows}, so it has no correlations.")
    if not kept.all() and not estimator.is_identified_by(int(kept.sum())):
        raise ValueError(
            f"`n_factors` is {estimator.m}, but only {kept.sum():,} of the {len(kept):,} columns of `data` vary, "
            f'which is too few for method="{estimator.method}".'
        )


def fit_ignoring(data: Any, job: Job) -> Fitted:
    """As ``fit_data``. One concrete data set is fitted without its constant columns, and so gets every check."""
    estimator, missing, sampling, init, names = job.estimator, job.missing, job.sampling, job.init, job.names
    given = summarized(data, sampling.weights, sampling.counts, missing)
    constants, stays_whole = None, False
    if given is None:
        data = read_rows(data, "data", names, sparse=True)
        rows = read_observations({"data": data}, sampling.weights, sampling.counts, uncompiled=True)
        if not rows.batch and not is_traced(data.values, sampling.weights, sampling.counts):
            constants, stays_whole = constants_among(rows, missing, estimator.m), _stays_whole(rows, estimator)
    else:
        data, sampling = variables_named(given, names, "`data`"), sampling._replace(weights=None, counts=None)
        if data.mean.ndim == 1 and not is_traced(data):
            constants = constants_in(jax.tree.map(to_numpy, without_names(data)))
    if constants is None or is_traced(constants):
        return fit_data(data, Job(estimator, missing, sampling, init, names))

    kept, names = ~to_numpy(constants.mask), data.names or names
    _check_enough_columns(estimator, kept, missing)
    if stays_whole:
        return fit_data(data, Job(estimator, missing, sampling, init, names))
    estimator = estimator.for_variables(names)
    if init is not None:
        check_init(init, names, (*init.loadings.shape[:-2], len(kept), estimator.m))
        init = updated(model_of_columns(init.model if isinstance(init, Fitted) else init, kept), names=None)
    varying: Table | Moments
    if given is None:
        varying = picked(dataclasses.replace(data, names=names), kept)
    else:
        varying = variables_at(updated(data, names=numbered(names, len(kept))), np.flatnonzero(kept).tolist())
    plain = updated(estimator.for_columns(kept), ignores_constants=False)
    fit = fit_data(varying, Job(plain, missing, sampling, init))
    whole = _with_all_columns(updated(fit, names=names), kept, to_numpy(constants.levels))
    return with_internals(whole, recipe=dataclasses.replace(fit.internals.recipe, estimator=estimator))
