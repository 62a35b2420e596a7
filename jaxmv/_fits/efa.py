"""``efa`` and ``discrepancy``."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._arrays.arrays import Array, at_least
from .._arrays.derivatives import carries_derivative
from .._arrays.kernels import kernel
from .._arrays.workspace import Workspace
from .._exploratory.exploratory import Exploratory
from .._exploratory.extraction import METHODS
from .._exploratory.lasso import Lasso
from .._input import checks
from .._input.design import Columns, set_apart
from .._input.strengths import read_l1
from .._model.algebra import n_variables, varying
from .._model.estimator import Limits
from .._model.model import FactorModel, check_uniquenesses
from .._moments.moments import variables_at, variables_named
from .._moments.observations import MISSING
from .._moments.operators import Dense
from .._moments.reading import read_rows, summarized, usable_moments
from .._moments.sample import standardized
from .._report.summary import without_names
from .._rotation.criteria import Varimax
from .._rotation.options import read_rotation
from .._structured.wls import WLS, ExploratoryWLS, binary_codes
from .dropped import columns_used, model_of_columns
from .fit import FactorFit, run_fit
from .fitted import deviance_of, log_det_or_nan
from .ignored import padded_covariance
from .patterns import as_polychoric, columns_of, read_method, read_ordinal
from .routes import Job, Sampling


def read_limits(min_uniqueness: Any, tol: Any, max_iter: Any) -> Limits:
    if carries_derivative(min_uniqueness) or carries_derivative(tol):
        raise TypeError("A fit has no derivative in `min_uniqueness` or `tol`: detach the tensor.")
    return Limits(
        0.0 if min_uniqueness is None else checks.number("min_uniqueness", min_uniqueness, 0, 1),
        0.0 if tol is None else checks.number("tol", tol, 0, np.inf),
        max_iter if isinstance(max_iter, jax.core.Tracer) else checks.count("max_iter", max_iter),
    )


def _with_l1(plain: Exploratory, strengths: Array) -> Lasso:
    if plain.method != "ml":
        raise ValueError(f'`l1` needs method="ml", not "{plain.method}".')
    if plain.penalty is not None:
        raise ValueError("`l1` and `penalty` cannot be combined. Give one of them.")
    if not plain.defers:
        raise ValueError(
            "`rotation` would undo the zeros that `l1` makes, whose factors are uncorrelated. Leave it out. "
            "For correlated factors with the same zeros, give `cfa` the pattern `fit.loadings != 0`."
        )
    return Lasso(**vars(plain), strength=strengths)


def efa(
    data: Any,
    n_factors: int,
    *,
    method: str = "auto",
    ordinal: Any = None,
    rotation: Any = "varimax",
    standardize: bool = True,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    missing: str = "auto",
    constant: str = "raise",
    min_uniqueness: float | None = None,
    init: FactorModel | None = None,
    penalty: Callable[[FactorModel], Array] | None = None,
    l1: Any = 0.0,
    max_iter: int = 1000,
    tol: float | None = None,
) -> FactorFit:
    """Exploratory factor analysis: Σ = L Φ L' + Ψ with unrestricted loadings.

    Maximum likelihood minimises F = log det Σ − log det S + tr(S Σ⁻¹) − p, and minres the sum of squares of S − Σ.

    Args:
        data: Rows (..., n, p) as an array, a SciPy sparse matrix or a data frame; a ``Moments``; a Dask array; or
            an iterable of chunks.
        n_factors: m. With 0 the variables are independent, which is the baseline of a sweep.
        method: "ml", "minres", "principal_factor", "principal_factor_once", "principal_component", "dwls" or "uls".
            "auto" is "dwls" with ``ordinal``, and otherwise "ml".
        ordinal: As for ``cfa``. The methods other than "dwls" and "uls" then fit ``polychoric``, without a test.
        rotation: A name, an object from ``criteria``, a JAX function of the loadings, or None.
            ``fit.rotate`` has more options.
        standardize: Whether to analyse the correlation matrix, or to report in the data's units.
        weights: Relative weights of the rows, as floats.
        counts: How often each row occurred.
        clusters: A label for each row's cluster, such as its school, or the name of the column that has them. The
            estimates stay the same. Tests, errors and the bootstrap then take the clusters as what was sampled.
        missing: "auto" or "fiml" (full-information ML; EM moments for the other methods), "pairwise", "listwise"
            or "raise". Under a JAX transformation "auto" means that the rows are complete.
        constant: "raise" or "ignore", for a column with no variance or no values. An ignored one gets zero loadings
            and a uniqueness of zero, and all else is as if it had been dropped, also under a JAX transformation.
            So is a column whose empty cells leave it fewer than m + 2 values, which the factors would fit exactly.
        min_uniqueness: A fixed floor on each uniqueness, as a share of its variance, for ML and minres. By default
            it is 0.005, as in ``factanal``, and drops where the data show that a uniqueness is truly smaller.
        init: An earlier fit or model to start from.
        penalty: A smooth JAX function of the orthogonal ``FactorModel``, added to the ML fit function F. If it
            depends on the orientation, the default rotation is skipped, since that would undo the penalty's work.
        l1: A strength λ for exact zeros: F + λ Σ|L| is minimised over the standardised loadings of uncorrelated
            factors, which are then not rotated. An array of strengths is a batch axis, to choose along by
            ``goodness_of_fit().bic``. Derivatives hold the zeros fixed. Tests and standard errors are NaN.
        max_iter: The most iterations. Four steps of the cheap iteration that comes first count as one.
        tol: Stop when no uniqueness would change by more than this share. By default it follows the dtype.

    Returns:
        A ``FactorFit``, with loadings of shape (..., p, m).

    Examples:
        >>> fit = mv.efa(mv.datasets.holzinger(), 3)
        >>> fit.uniquenesses[:3].round(2)
        array([0.51, 0.75, 0.54])

    References:
        Jöreskog (1967), Some contributions to maximum likelihood factor analysis. Psychometrika 32.
        Harman and Jones (1966), Factor analysis by minimizing residuals (minres). Psychometrika 31.
    """
    named, missing = Columns.of(None, clusters), checks.choice("missing", missing, MISSING)
    data, _, clusters = set_apart(data, None, clusters)
    sampling, is_ordinal = Sampling(weights, counts, None, clusters, named), read_ordinal(ordinal, data)
    method = read_method(method, METHODS, data, ordinal=len(is_ordinal) > 0)
    criterion, settings = (None, None) if rotation is None else read_rotation(rotation, "rotation")
    if penalty is not None and (method != "ml" or not callable(penalty)):
        raise ValueError('`penalty` must be a JAX function of the model, and needs method="ml".')
    if min_uniqueness is not None and not METHODS[method].bounded:
        min_uniqueness = None  # These methods have no floor.
    if init is not None and not isinstance(init, FactorModel):
        raise TypeError(f"`init` must be an earlier fit or a FactorModel, not {type(init).__name__}.")
    m = checks.count("n_factors", n_factors, 0)
    if penalty is not None and not m:
        raise ValueError("`penalty` needs at least one factor. Leave it out of the baseline, `n_factors=0`.")
    estimator = Exploratory(
        read_limits(min_uniqueness, tol, max_iter),
        criterion,
        None if penalty is None else jax.tree_util.Partial(penalty),
        settings,
        method if m or method in WLS else "ml",  # With no factors the others give the maximum of the likelihood.
        m,
        checks.flag("standardize", standardize),
        defers=criterion is None or isinstance(criterion, Varimax),
        ignores_constants=checks.choice("constant", constant, ("raise", "ignore")) == "ignore",
    )
    if (strengths := read_l1(l1)) is not None:
        estimator = _with_l1(estimator, strengths)
    if estimator.ignores_constants and (method in WLS or len(is_ordinal)):
        raise ValueError(
            '`constant="ignore"` does not go with `ordinal`, "dwls" or "uls". '
            "Leave out the items that have only one answer."
        )
    if method in WLS:
        codes = binary_codes(is_ordinal if len(is_ordinal) else [False] * columns_of(data)[1])
        estimator = ExploratoryWLS(**vars(estimator), codes=codes)
    elif len(is_ordinal):
        data, sampling = as_polychoric(data, is_ordinal, method, missing, sampling), Sampling()
    return run_fit(data, Job(estimator, missing, sampling, init))


@kernel
def _discrepancy(model: FactorModel, covariance: Array, n_obs: Array) -> Array:
    varies, p = varying(model), n_variables(model)
    correlation, deviations = standardized(covariance if varies is None else padded_covariance(covariance, varies))
    value = deviance_of(model, Dense(correlation), deviations) - log_det_or_nan(correlation, n_obs, p)
    return at_least(value - p, 0.0)


def _without_columns(model: FactorModel, data: Any, kept: np.ndarray) -> tuple[FactorModel, Any]:
    given = summarized(data, None, None, "auto")
    if given is None:
        table = read_rows(data, "data", model.names, sparse=True)
        _check_width(table.shape[-1], model)
        return model_of_columns(model, kept), table.pick(np.flatnonzero(kept).tolist())
    given = variables_named(given, model.names, "`data`")
    _check_width(given.mean.shape[-1], model)
    return model_of_columns(model, kept), variables_at(given, np.flatnonzero(kept).tolist())


def _check_width(width: int, model: FactorModel) -> None:
    if width != (p := model.loadings.shape[-2]):
        raise ValueError(f"`data` has {width} variables, but the model has {p}.")


def discrepancy(model: FactorModel, data: Any) -> Array:
    """The ML fit function F = log det Σ − log det S + tr(S Σ⁻¹) − p: zero when Σ equals S, NaN if S is singular.

    Args:
        model: A ``FactorModel`` or a fit, which gives Σ.
        data: Rows or a ``Moments``, which give S.

    Returns:
        F, of the batch's shape.

    Examples:
        >>> tests = mv.datasets.holzinger()
        >>> print(mv.discrepancy(mv.efa(tests, 3).model, tests).round(3))
        0.076

    References:
        Jöreskog (1967), Some contributions to maximum likelihood factor analysis. Psychometrika 32.
    """
    if not isinstance(model, FactorModel):
        raise TypeError(f"`model` must be a FactorModel or a fit, not {type(model).__name__}.")
    check_uniquenesses(model, "discrepancy")
    if (kept := columns_used(model)) is not None:
        model, data = _without_columns(model.model if isinstance(model, FactorFit) else model, data, kept)
    moments = variables_named(usable_moments(data, names=model.names), model.names, "`data`")
    _check_width(moments.mean.shape[-1], model)
    with Workspace(model.loadings, moments.covariance, also=model) as work:
        return work.give(_discrepancy(*work.take((without_names(model), moments.covariance, moments.n_obs))))
