"""``fit_structure`` and its result."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, is_traced, nan_unless, outer, to_numpy
from .._arrays.records import record, updated
from .._arrays.workspace import Workspace, compute
from .._input import checks
from .._input.checks import Names, columns
from .._input.design import Columns, read_design, set_apart
from .._input.tables import Table, find_columns
from .._model.estimator import Stopping, spread
from .._model.woodbury import LowRank
from .._moments.large_rows import read_observations
from .._moments.moments import Moments, data_notes, data_problems, variables_named
from .._moments.observations import MISSING, Observations
from .._moments.reading import check_moments, read_rows, summarized
from .._report.summary import Grid, Report, Summarized, figure, whole, without_names
from .._structured.user_model import METHODS, OWN_METHOD, Form, Structure, Tree, dense, variances_of
from .efa import read_limits
from .fitted import log_det_or_nan
from .goodness import GoodnessOfFit, likelihood_ratio_line
from .routes import NEEDS_ROWS, Sampling
from .structure_errors import errors_of
from .structure_fitted import StructureFitted, StructureInternals, missing_of, not_identified, structure_of
from .structure_goodness import goodness_of_fit, with_row_statistics
from .structure_sample import (
    Estimate,
    Sample,
    estimate,
    from_rows,
    jax_workspace,
    sample_of,
    statistics_from,
    with_batch,
)
from .structure_statistics import Scaled

_TOLERANCE = 1e-10  # Of the Newton decrement's root: in standard errors of one observation.
_PRINTED = 500  # Parameters, up to which a summary computes errors and the test.
_ASYMMETRY = 1e-4  # In a correlation; more than this is no rounding.


@record
class StructureFit(StructureFitted, Summarized):
    """The result of ``fit_structure``. Batch axes lead every array, those of ``params`` too.

    Attributes:
        params: The estimates, in the pytree of the starting values.
        covariance, mean: Σ and μ at ``params``, in the data's units. Σ estimates S, whose divisor is n − 1.
        discrepancy: The minimum of the fit function. For ML it is NaN if S is singular.
        converged: Whether ``params`` is a local minimum, within ``tol`` or rounding.
        n_iter, n_obs, names: As in a ``FactorFit``.

    Examples:
        >>> tests = mv.datasets.holzinger()["x4", "x5", "x6"]
        >>> fit = mv.fit_structure(lambda v: v["a"] * v["b"] + v["c"] * np.eye(3), dict(a=1, b=1, c=1), tests)
        >>> fit.not_identified()
        ('a', 'b')
    """

    @property
    def covariance(self) -> Array:
        checks.square_limit(self.mean.shape[-1], "The FactorModel that `build(fit.params)` returns does not.")
        return compute(dense, self.internals.covariance)

    @property
    def discrepancy(self) -> Array:
        return self.internals.statistics.discrepancy

    def not_identified(self) -> tuple[str, ...]:
        """The paths of the parameters that can change while Σ and μ stay the same, such as ``loadings[2, 0]``."""
        return not_identified(self)

    def goodness_of_fit(
        self, *rows: Any, correction: str | None = "auto", weights: Any = None, counts: Any = None, clusters: Any = None
    ) -> GoodnessOfFit:
        """The test against unrestricted moments, on as many degrees of freedom as the Jacobian's rank leaves.

        χ² is n F for ML and (n − 1) F for GLS. Other methods have SRMR, but no χ².

        Args:
            rows: The fit's own. The named corrections and the robust indices need them.
            correction: "auto" for the scaled test of a fit by ML, as in ``cfa``; None for the classical one;
                "satorra_bentler" or "yuan_bentler" for lavaan's MLM or MLR.
            weights, counts, clusters: Those of the fit, when its rows are given.
        """
        return goodness_of_fit(self, rows, correction, Sampling(weights, counts, None, clusters))

    def refit(self, data: Any, *, weights: Any = None, counts: Any = None, clusters: Any = None) -> "StructureFit":
        """Fit other data with the same options, starting from ``params``. Named columns are matched by name."""
        own, structure = self.internals, structure_of(self, "refit")
        if own.moments is not None and own.moments.kind == "polychoric" and not isinstance(data, Moments):
            raise TypeError("This is a fit of polychoric correlations, so `refit` needs `polychoric(rows)`.")
        clusters = own.named.unless_given(None, clusters)[1]
        met = missing_of(self)  # A fit of moments repeats the way in which those were made.
        options = _Options(own.missing if met == "fiml" else met, own.stopping, self.names)
        start = own.form.tree.ravel(self.params)
        return _fit(structure.in_dtype, start, data, Sampling(weights, counts, None, clusters), options)

    def _is_single(self) -> bool:
        return self.n_obs.ndim == 0

    def _shapes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("mean", "converged", "n_iter", "n_obs")}

    def _report(self) -> Report:
        own, tree = self.internals, self.internals.form.tree
        method = METHODS.get(own.form.method, "the user's discrepancy")
        notes = [] if own.moments is None else data_notes(own.moments, "full-information ML" if own.fiml else "EM")
        table, last = {"estimate": tree.ravel(self.params)}, []
        if self.structure is not None and self.converged and tree.size <= _PRINTED:
            errors, indices = errors_of(self), self.goodness_of_fit()
            table |= {} if errors.why else {"error": errors.values}
            last = [f"No standard errors: {errors.why}."] * bool(errors.why) + errors.notes(tree)
            shown = {"RMSEA": indices.rmsea, "CFI": indices.cfi, "SRMR": indices.srmr}
            figures = ", ".join(f"{name} {figure(value)}" for name, value in shown.items() if np.isfinite(value))
            last.append(f"{likelihood_ratio_line(indices)} {figures}{'.' * bool(figures)}")
        elif self.structure is None:
            last = ["Standard errors and the test need `build`: pass it to `load`, as `build=`."]
        title = f"Structure: {tree.size:,} parameters, {own.form.p:,} variables, n = {whole(self.n_obs)}"
        described = f"{method[0].upper()}{method[1:]}; discrepancy {figure(self.discrepancy, 4)}."
        return Report(title, [described, *notes, Grid(tree.labels(), table), *last], _problems(self))


def _problems(fit: StructureFit) -> list[str]:
    """Of one concrete fit."""
    own, found = fit.internals, []
    if not to_numpy(fit.converged):
        advice = "Try other starting values, and check that the discrepancy is smooth and has a minimum."
        advice = "Try other starting values, or a larger `max_iter`." if fit.n_iter >= own.stopping.max_iter else advice
        found.append(f"The fit did not converge in {int(fit.n_iter)} iterations. {advice}")
    if isinstance(covariance := jax.tree.map(to_numpy, own.covariance), LowRank):
        vanishing = covariance.diagonal < own.form.epsilon**0.4 / 2 * variances_of(covariance)
        if vanishing.any():
            found.append(f"Heywood case in {columns(fit.names, vanishing)}: the uniqueness is zero or less.")
    return found


class _Options(NamedTuple):
    missing: str
    stopping: Stopping
    names: Names = None
    named: Columns = Columns()


def _check_result(fit: StructureFit, value: Array) -> None:
    """Raise for one concrete fit that could not start, or that the user's function did not mean."""
    own = fit.internals
    if np.isinf(to_numpy(value)):
        if own.form.method == "gls" and own.moments is not None:
            with np.errstate(all="ignore"):
                if np.isnan(log_det_or_nan(*map(to_numpy, (own.moments.correlation, fit.n_obs)))):
                    raise ValueError('`data` has a singular covariance matrix, which "gls" must invert. Use "ml".')
        raise ValueError(
            "The discrepancy or its derivatives are not finite at `params`. "
            "Start where `build` is smooth, and returns a positive definite covariance."
        )
    matrix = to_numpy(own.covariance.core if isinstance(own.covariance, LowRank) else own.covariance)
    sizes = np.sqrt(np.abs(matrix.diagonal()))
    if (np.abs(matrix - matrix.T) > _ASYMMETRY * (outer(sizes, sizes) + np.abs(matrix))).any():
        what = "`factor_correlation`" if isinstance(own.covariance, LowRank) else "matrix"
        raise ValueError(f"`build` returns a {what} that is not symmetric. For a triangular factor L, return L @ L.T.")


def _fitted(found: Estimate, sample: Sample, form: Form, options: _Options, end: Workspace) -> StructureFit:
    """In the library of ``end``. It is blank where the search could not start."""
    (theta, value, converged, n_iter), implied, variances = end.take(found)
    batch, fiml = tuple(value.shape), sample.is_full_information(form)
    moments, n_obs = end.take(sample.moments), end.array(sample.n_obs)
    moments, n_obs = moments and spread(moments, moments.n_obs.shape, batch), spread(n_obs, n_obs.shape, batch)
    if moments is not None and moments.internals.converged is not None and not fiml:
        converged = converged & moments.internals.converged
    extra = end.take(from_rows(sample, form))
    statistics = statistics_from(value, variances, n_obs, moments, extra, form=form, fiml=fiml)
    theta, implied, statistics = nan_unless(end.xp.isfinite(value), (theta, implied, statistics))
    internals = StructureInternals(
        covariance=implied.covariance,
        deviations=end.xp.sqrt(variances),
        statistics=statistics,
        moments=moments,
        scaled=Scaled(*[n_obs * math.nan] * 3),
        errors=theta * math.nan,
        stopping=options.stopping,
        form=form,
        missing=options.missing,
        named=options.named,
        fiml=fiml,
        clustered=sample.rows is not None and sample.rows.design.clusters is not None,
    )
    return StructureFit(
        form.tree.unravel(theta), implied.mean, converged, n_iter, n_obs, None, internals, options.names
    )


def _read(data: Table | Moments, form: Form, sampling: Sampling, options: _Options) -> Sample:
    if isinstance(data, Moments):
        data = variables_named(data, options.names, "`data`")
        _check_width(form, data.mean.shape[-1])
        check_moments(data, "data")
        if form.has_means and not is_traced(data) and not to_numpy(data.mean).any():
            checks.warn(["`build` has a model of the means, but `data` has none. They were taken to be zero."])
        return Sample(data.n_obs, without_names(data))
    if data.names and data.names != options.names:
        data = data.pick(find_columns(data.names, options.names or (), "`data`"))
    _check_width(form, data.shape[-1])
    read = read_observations if data.is_sparse else Observations.read
    rows = read({"data": data}, sampling.weights, sampling.counts, uncompiled=True)
    rows = dataclasses.replace(rows, design=read_design(data, None, sampling.clusters))
    with rows.work:
        return sample_of(rows, form, options.missing)


def _fit(
    traced_in: Callable[[Any], Structure], start: Array, data: Any, sampling: Sampling, options: _Options
) -> StructureFit:
    """``traced_in`` gives the structure in a dtype, which the data decide."""
    options = options._replace(named=Columns.of(None, sampling.clusters))
    data, _, clusters = set_apart(data, None, sampling.clusters)
    if (given := summarized(data, sampling.weights, sampling.counts, options.missing)) is None:
        data = read_rows(data, "data", options.names, sparse=True)
        like = data.values.example if data.is_sparse else data.values
    elif clusters is None:
        data, like = given, given.covariance
    else:
        raise TypeError(NEEDS_ROWS)
    others = (start, sampling.weights, sampling.counts, given)
    with jax_workspace(like, others) as work:
        structure = traced_in(work.dtype)
    if is_traced(structure):  # Then JAX gives the results, in the dtype of what is traced.
        with jax_workspace(like, others, structure) as work:
            structure = structure.in_dtype(work.dtype)
    options = options._replace(names=options.names or structure.names or data.names)
    sample = _read(data, structure.form, sampling._replace(clusters=clusters), options)
    own = sample.n_obs.shape if sample.rows is None else sample.rows.batch
    batch = checks.batch_shape(data=tuple(own), params=tuple(start.shape[:-1]))
    with work:
        found = estimate(work, structure, start, sample, options.stopping, batch)
    # Concrete results are finished by NumPy, which compiles nothing.
    with Workspace(like, also=found if is_traced(found) else (), host=not is_traced(found)) as end:
        fit, structure = _fitted(found, sample, structure.form, options, end), with_batch(structure, batch)
    if not batch and not is_traced(fit):
        _check_result(fit, found.found.value)
        checks.warn(_problems(fit) + (data_problems(sample.moments) if given is None and sample.moments else []))
    if sample.rows is not None and not is_traced(fit):
        fit = with_row_statistics(updated(fit, structure=structure), sample)
    return updated(end.give(updated(fit, structure=None)), structure=structure)


def _check_width(form: Form, p: int) -> None:
    if p != form.p:
        raise ValueError(f"`data` has {p:,} columns, but `build` returns a model of {form.p:,} variables.")


def fit_structure(
    build: Callable[[Any], Any],
    params: Any,
    data: Any,
    method: Any = "ml",
    weights: Any = None,
    clusters: Any = None,
    missing: str = "auto",
    *,
    counts: Any = None,
    max_iter: int = 1000,
    tol: float | None = None,
) -> StructureFit:
    """Fit your own covariance structure: find the θ for which Σ(θ) is nearest to the sample's S.

    S has the divisor n − 1, and Σ(θ) is in the data's units. With d = x̄ − μ(θ), or zero if the means are unrestricted:

    - "ml" minimises F = log det Σ − log det S + tr(S Σ⁻¹) − p + d' Σ⁻¹ d n/(n − 1);
    - "gls" minimises F = tr((I − S⁻¹ Σ)²)/2 + d' S⁻¹ d;
    - "uls" minimises F = tr((S − Σ)²)/2 + d' d.

    Newton's method on autodiff's derivatives finds a local minimum. The result is differentiable in the data and in
    what ``build`` closes over. Where parameters are not identified, that holds for the functions of them that are.

    Args:
        build: A JAX function of ``params`` that returns a ``FactorModel``, a covariance matrix, or
            ``(mean, covariance)``. A FactorModel without a ``mean`` leaves the means unrestricted. One of many
            variables is fitted without a p×p matrix, and its ``names``, if it has any, pick the columns.
        params: Starting values: any pytree of arrays and numbers.
        data: As for ``efa``. Unless it is JAX's, the work is in float64.
        method: "ml", "gls", "uls", or a smooth JAX function ``(implied, sample)`` of the two covariance matrices.
        weights, clusters, missing, counts: As for ``efa``. With empty cells ML is by full information, and the other
            methods fit EM's moments.
        max_iter: The most steps.
        tol: Stop when the rest of the way, in standard errors of one observation, is less. By default it is 1e-10,
            or as near as rounding allows.

    Returns:
        A ``StructureFit``, which ``standard_errors``, ``bootstrap`` and ``likelihood_ratio_test`` take.

    Examples:
        >>> def parallel(params):
        ...     return params["true"] + params["error"] * np.eye(3)
        >>> tests = mv.datasets.holzinger()["x4", "x5", "x6"]
        >>> fit = mv.fit_structure(parallel, {"true": 1.0, "error": 1.0}, tests)
        >>> float(fit.params["true"].round(2)), int(fit.goodness_of_fit().df)
        (1.01, 4)

    References:
        Jöreskog (1970), A general method for analysis of covariance structures. Biometrika 57.
        Shapiro (1986), Asymptotic theory of overparameterized structural models. Journal of the American Statistical
        Association 81.
    """
    if not callable(build):
        raise TypeError(f"`build` must be a function of the parameters, not {type(build).__name__}.")
    method, tree = method if callable(method) else checks.choice("method", method, METHODS), Tree.of(params)
    limits = read_limits(None, tol, max_iter)
    if is_traced(limits):
        raise TypeError("`max_iter` and `tol` must be static under jit.")
    options = _Options(checks.choice("missing", missing, MISSING), Stopping(float(limits.tol) or _TOLERANCE, max_iter))

    def traced_in(dtype: Any) -> Structure:
        structure = Structure.trace(build, method, tree, dtype)
        if structure.form.has_means and structure.form.method == OWN_METHOD:
            raise ValueError("A function as `method` sees only covariances, so `build` must not return a mean.")
        return structure

    return _fit(traced_in, tree.ravel(params), data, Sampling(weights, counts, None, clusters), options)
