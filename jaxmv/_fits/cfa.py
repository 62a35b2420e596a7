"""``cfa``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._input import checks
from .._input.design import Columns, read_design, set_apart
from .._moments.large_rows import read_observations
from .._moments.observations import MAX_EM_VARIABLES, MISSING
from .._moments.reading import read_rows, summarized
from .._structured.confirmatory import Confirmatory
from .._structured.identification import check_identified, check_width
from .._structured.specification import needs_markers, table_of
from .._structured.wls import WLS, ConfirmatoryWLS, binary_codes
from .efa import read_limits
from .fit import run_fit
from .group_fit import GroupFit
from .patterns import as_polychoric, columns_of, read_method, read_model, read_ordinal, with_groups
from .routes import NEEDS_ROWS, Job, Sampling


def _check_width_for_em(data: Any, names: checks.Names, subset: tuple[int, ...] | None, missing: str) -> None:
    """Before the check of identification, which is slow for so many variables."""
    table = read_rows(data, "data", names, sparse=True)
    rows = read_observations({"data": table if names and table.names else table.chosen(subset)}, None, None)
    if rows.visible and rows.may_have_gaps():
        rows.check_width_for_em(rows.resolve(missing)[1])


def cfa(
    data: Any,
    pattern: Any,
    *,
    oblique: bool = True,
    residual_covariances: Sequence[Sequence[Any]] = (),
    scaling: str = "auto",
    groups: Any = None,
    equal: Sequence[str] = (),
    free: Sequence[str] = (),
    ordinal: Any = None,
    method: str = "auto",
    standardize: bool = True,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    missing: str = "auto",
    min_uniqueness: float | None = None,
    max_iter: int = 1000,
    tol: float | None = None,
) -> Any:
    """Confirmatory factor analysis: Σ = Λ Φ Λ' + Θ and μ = ν + Λ α, with parameters that are free, fixed or equal.

    Maximum likelihood minimises F = log det Σ − log det S + tr(S Σ⁻¹) − p + (x̄ − μ)' Σ⁻¹ (x̄ − μ), averaged over
    any groups by their sizes. The means are restricted only if the model speaks of them, or has groups.

    Ordinal columns are cuts of normal variables. Their thresholds and polychoric correlations s are fitted by
    weighted least squares, Σ (n − 1) w (s − σ)², with w the inverse variance of each statistic. The test is scaled
    and shifted, and the errors are robust: lavaan's WLSMV, in its delta parameterisation.

    Args:
        data: As for ``efa``. Columns that ``pattern`` does not name are left out; the rest keep their order.
        pattern: ``{"visual": ["x1", "x2", "x3"], ...}`` with names or column numbers, where an entry may also name
            other factors; a Boolean (p, m) array that is true where a loading is free; or text in lavaan's syntax for
            measurement models, with ``=~``, ``~~``, ``~ 1``, fixed values, labels, ``NA*`` and ``c()``.
        oblique: Whether the factors correlate, where ``pattern`` does not say.
        residual_covariances: Pairs of columns whose residuals covary. ``fit.residual_covariances`` follows them.
        scaling: "variance" fixes each factor's (residual) variance at one, as lavaan's ``std.lv``. "marker" fixes its
            first loading at one, as lavaan does by default. "auto" is "variance", unless text fixes loadings, or ties
            them across factors or groups, without fixing the factor's variance. The two would then be different
            models, and the text means what it does in lavaan.
        groups: A label for each row, or the name of the column that has them. The first in sorted order is the
            reference.
        equal: What the groups share: any of "thresholds", "loadings", "intercepts" and "residuals". The later groups'
            factors then get free variances (with loadings) and means (with intercepts).
        free: Parameters that stay unequal, such as ``["x3 ~ 1", "visual =~ x2"]``.
        ordinal: True, or the names or numbers of the ordinal columns. Each pair uses the rows that show both. Such a
            fit is made on the host, outside JAX's transformations.
        method: "auto" is "dwls" with ``ordinal``, and otherwise "ml". "uls" has w = 1 (lavaan's ULSMV). "ml" fits
            ordinal columns through ``polychoric``, without a test.
        standardize: Whether ``fit.loadings`` and the like are of variables of unit implied variance (lavaan's
            ``std.all``), or in the data's units. Their factors always have unit variance.
        weights, counts, clusters, missing, min_uniqueness, max_iter, tol: As for ``efa``.

    Returns:
        A ``FactorFit`` or, with ``groups``, a ``GroupFit``. ``fit.parameters()`` has the estimates as lavaan's.

    Examples:
        >>> fit = mv.cfa(mv.datasets.holzinger(), "visual =~ x1 + x2 + x3; textual =~ x4 + x5 + x6")
        >>> fit.loadings[:3, 0].round(2)
        array([0.78, 0.43, 0.57])

    References:
        Jöreskog (1969), A general approach to confirmatory maximum likelihood factor analysis. Psychometrika 34.
        Sörbom (1974), A general method for studying differences in factor means and factor structure between
        groups. British Journal of Mathematical and Statistical Psychology 27.
        Muthén (1984), A general structural equation model with dichotomous, ordered categorical, and continuous
        latent variable indicators. Psychometrika 49.
    """
    missing, named = checks.choice("missing", missing, MISSING), Columns.of(groups, clusters)
    data, groups, clusters = set_apart(data, groups, clusters)
    is_ordinal = read_ordinal(ordinal, data)
    method = read_method(method, ["ml"], data, ordinal=len(is_ordinal) > 0)
    if (given := summarized(data, weights, counts, missing)) is not None:
        data, weights, counts = given, None, None
    names, width = columns_of(data)
    model = read_model(pattern, residual_covariances, names, width)
    subset, n_groups = model.columns if len(model.columns) < width else None, 1
    is_ordinal = is_ordinal[list(model.columns)] if is_ordinal.any() else np.zeros(len(model.columns), bool)
    if method == "ml" and is_ordinal.any():
        data = read_rows(data, "data", model.names).chosen(subset)
        data = as_polychoric(data, is_ordinal, method, missing, Sampling(weights, counts, groups, clusters))
        weights = counts = None
    if groups is not None:
        if given is not None:
            raise TypeError(NEEDS_ROWS)
        data = read_rows(data, "data", model.names)
        groups = read_design(data, groups, None)
        n_groups = len(groups.labels)
    check_width(len(model.columns), n_groups, by_pairs=method in WLS or clusters is not None)
    scaling = checks.choice("scaling", scaling, ("auto", "variance", "marker"))
    marker = needs_markers(model.specification, n_groups) if scaling == "auto" else scaling == "marker"
    specification = model.specification._replace(marker=marker, oblique=checks.flag("oblique", oblique))
    if method in WLS:
        specification = specification._replace(categories=tuple(map(len, codes := binary_codes(is_ordinal))))
    specification = with_groups(model._replace(specification=specification), n_groups, equal, free)
    limits, standardize = read_limits(min_uniqueness, tol, max_iter), checks.flag("standardize", standardize)
    estimator = Confirmatory(limits, table_of(specification), standardize)
    if method in WLS:
        estimator = ConfirmatoryWLS(
            **vars(estimator), specification=specification, factors=model.factors, method=method, codes=codes
        )
    else:
        if given is None and missing in ("auto", "fiml") and len(model.columns) > MAX_EM_VARIABLES:
            _check_width_for_em(data, model.names, subset, missing)
        check_identified(estimator.pattern, model.factors, model.names, by_group=clusters is None)
    sampling = Sampling(weights, counts, groups, clusters, named)
    fit = run_fit(data, Job(estimator, missing, sampling, names=model.names, chosen=subset, factor_names=model.factors))
    return GroupFit(fit) if n_groups > 1 else fit
