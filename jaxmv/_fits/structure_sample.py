"""From users' data to the estimates of their own structure. Moments are summed outside JAX wherever they can be."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, constant, is_traced, namespace, nan_unless, to_numpy, total
from .._arrays.derivatives import carries_derivative, stop_gradient
from .._arrays.kernels import kernel
from .._arrays.members import over_batch
from .._arrays.records import updated, with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._model.estimator import Stopping, spread
from .._moments.moments import Moments
from .._moments.observations import Observations, variances
from .._moments.operators import Dense, is_wide, wide_margins
from .._moments.overlap import too_few
from .._moments.patterns import Plan, plan_for
from .._moments.sample import standardized
from .._structured.estimates import to_divisor_n
from .._structured.newton import Found, minimum_of
from .._structured.user_losses import Complete, Loss, Rows, WithGaps
from .._structured.user_model import Form, Implied, Structure
from .fitted import FitStatistics, log_det_or_nan, log_likelihood_from

_ONE_GROUP = 2**17  # Numbers in the padded covariances of the empty cells.


def jax_workspace(like: Array, *others: Any) -> Workspace:
    """For a user's function. The data, ``like``, set the library of the results, unless anything is traced."""
    if carries_derivative(like):
        raise TypeError("`build` is a JAX function, so it cannot pass gradients to PyTorch. Detach the tensors.")
    staged = jax.device_put(np.zeros(0, bool))  # Under jit this is traced, even if no argument is.
    return Workspace(like, also=[a for a in jax.tree.leaves((others, staged)) if is_traced(a)], jax_function=True)


class Sample(NamedTuple):
    """What a fit takes of its data."""

    n_obs: Array
    moments: Moments | None  # None for wide rows. With empty cells they are EM's, for the test alone.
    rows: Observations | None = None  # As they are used.
    how: str = "complete"  # As ``Observations.resolve`` says.

    def by_rows(self, form: Form) -> bool:
        return self.moments is None or self.is_full_information(form)

    def is_full_information(self, form: Form) -> bool:
        return self.how == "fiml" and form.method == "ml"


def sample_of(rows: Observations, form: Form, missing: str, *, is_resample: bool = False) -> Sample:
    (n, p), is_likelihood = rows.blocks[0].shape[-2:], form.method == "ml" and missing != "pairwise"
    if form.is_low_rank and is_wide(n, p, checks.MAX_VARIABLES) and not rows.are_sparse:
        used, how = rows.resolve(missing)
        weights, n_obs = used.weights_and_size()
        if how == "complete" and used.visible:
            used.check_variances(to_numpy(wide_margins(weights, used.values, n_obs)[1]), n_obs)
        if how == "complete" or is_likelihood:
            return Sample(n_obs, None, used, how)
        used.check_width_for_em(how)
    checks.square_limit(p, "A FactorModel that is fitted to dense rows by ML or ULS does not.")
    saturate = not is_likelihood or (n > p and not is_resample)
    moments, used, how = rows.estimate(missing, saturate=saturate, every_pair=not (is_likelihood or is_resample))
    if used.visible:
        used.check_variances(variances(moments), moments.n_obs)
    if how == "fiml" and is_likelihood and not is_resample:
        moments = with_internals(moments, shared=used.shared)
    return Sample(moments.n_obs, moments, used, how)


def _plan(values: Array, empty: np.ndarray) -> Plan:
    """Few gaps make one group, padded to round sizes: it compiles sooner, and the next sample need not compile."""
    lacking, (n, p) = empty.sum(axis=-1) % empty.shape[-1], empty.shape[-2:]  # A wholly empty row has no weight.
    count, width = (2 ** math.ceil(math.log2(max(a, 1))) for a in (np.count_nonzero(lacking), lacking.max()))
    if empty.ndim > 2 or count * min(width, p) ** 2 > _ONE_GROUP:
        return plan_for(values, empty)
    rows = np.pad(some := np.flatnonzero(lacking), (0, count - len(some)), constant_values=n)
    cells = np.argsort(~empty[rows % n], axis=-1, kind="stable")[:, :width]
    plan = Plan(np.where(lacking == 0, np.arange(n), n), [], [(rows, cells)])
    return jax.tree.map(lambda index: constant(index, values), plan)


def rows_in(work: Workspace, rows: Observations, *, has_gaps: bool, batch: tuple[int, ...] = ()) -> Rows:
    """For a kernel, with these ``batch`` axes."""
    values, weights = work.array(rows.values), work.array(rows.weights_and_size()[0])
    plan = None if rows.empty is None or rows.are_sparse else _plan(values, rows.empty)
    values, plan = spread((values, plan), values.shape[:-2], batch)
    return Rows(values, spread(weights, weights.shape[:-1], batch), plan, has_gaps)


def with_batch(structure: Structure, batch: tuple[int, ...]) -> Structure:
    """What it closes over gets a fit's batch axes, as it does under ``vmap``, so that a member can be taken out."""
    return spread(structure, structure.batch, batch)


class Estimate(NamedTuple):
    found: Found  # Of the user's parameters alone.
    implied: Implied  # As ``build`` returned it, with any unrestricted means.
    variances: Array  # The sample's.


def _estimate(member: tuple[Array, Structure, Rows | Complete, Array], stopping: Stopping) -> Estimate:
    start, structure, data, n_obs = member
    sample = data.sample(structure.form, n_obs) if isinstance(data, Rows) else data
    if isinstance(sample, WithGaps) and not structure.form.has_means:
        start = jax.numpy.concat([start, sample.mean])
    found = minimum_of(Loss(structure, sample, n_obs), start, stopping)
    implied = structure.as_built(found.x)
    implied = implied._replace(mean=sample.mean) if implied.mean is None else implied
    return Estimate(found._replace(x=found.x[: structure.form.tree.size]), implied, sample.variances)


@kernel
def _estimates(start: Array, structure: Structure, data: Rows | Complete, n_obs: Array, stopping: Stopping) -> Estimate:
    return over_batch(_estimate, n_obs.ndim)((start, structure, data, n_obs), stopping)


def estimate(
    work: Workspace, structure: Structure, start: Array, sample: Sample, stopping: Stopping, batch: tuple[int, ...]
) -> Estimate:
    """On JAX, in its ``work``."""

    def ready(a: Array, n_own_axes: int) -> Array:
        return work.array(spread(a, a.shape[: a.ndim - n_own_axes], batch))

    data: Rows | Complete
    if sample.by_rows(structure.form):
        assert sample.rows is not None
        data = rows_in(work, sample.rows, has_gaps=sample.how == "fiml", batch=batch)
        data = updated(data, plan=None) if structure.form.is_low_rank else data
    else:
        assert sample.moments is not None
        data = Complete(ready(sample.moments.mean, 1), Dense(ready(sample.moments.covariance, 2)))
    return _estimates(ready(start, 1), with_batch(structure, batch), data, ready(sample.n_obs, 0), stopping)


def _of_full_information(value: Array, moments: Moments | None, independent: Array | None) -> FitStatistics:
    xp, nan = namespace(value), value * math.nan
    if moments is None or moments.internals.converged is None or (shared := moments.internals.shared) is None:
        return FitStatistics(nan, nan, -value / 2)
    saturated = moments.internals.log_likelihood
    # A few shared rows can be fitted exactly, so that there is no true maximum.
    thin = xp.any(too_few(shared, moments.n_obs) & (shared > 0), axis=(-2, -1))
    saturated = nan_unless(moments.internals.converged & ~thin & xp.isfinite(saturated), saturated)
    return FitStatistics(value + 2 * saturated, 2 * (saturated - independent), -value / 2)


@kernel
def statistics_from(
    value: Array,
    variances: Array,
    n_obs: Array,
    moments: Moments | None,
    extra: Array | None,
    *,
    form: Form,
    fiml: bool,
) -> FitStatistics:
    """From the ``value`` of a ``Loss``. ``extra`` is what ``from_rows`` gives."""
    xp, nan = namespace(value), value * math.nan
    if fiml:
        return _of_full_information(value, moments, extra)
    if form.method == "uls" and form.is_low_rank:
        return FitStatistics(value + (extra if moments is None else total(moments.covariance**2) / 2), nan, nan)
    if form.method != "ml":
        return FitStatistics(value, nan, nan)
    baseline = nan if moments is None else -log_det_or_nan(standardized(moments.covariance)[0], n_obs)
    # The loss took the variances as constants, so they carry no derivative here either.
    deviations = xp.sqrt(stop_gradient(variances))
    moved = xp.sum(xp.log(stop_gradient(variances) / variances), axis=-1)
    return FitStatistics(
        value + moved + baseline - form.p, baseline, log_likelihood_from(value, deviations, n_obs, form.p)
    )


def from_rows(sample: Sample, form: Form) -> Array | None:
    """With empty cells, the log-likelihood of independent columns. For ULS of wide rows, tr(S²)/2."""
    if (rows := sample.rows) is None:
        return None
    if sample.is_full_information(form):
        return None if sample.moments is None else rows.incomplete.independent
    if sample.moments is not None or form.method != "uls":
        return None
    xp, weights = rows.work.xp, rows.weights_and_size()[0]
    shares = weights / xp.sum(weights, axis=-1, keepdims=True)
    centred = (rows.values - shares[..., None, :] @ rows.values) / xp.sqrt(to_divisor_n(sample.n_obs))[..., None, None]
    return (shares[..., None, :] @ (centred @ centred.mT) ** 2 @ shares[..., None])[..., 0, 0] / 2
