"""What a fit says of itself: its problems, why a test is missing, and its summary."""

import itertools
from collections.abc import Sequence
from operator import itemgetter

import jax
import numpy as np

from .._arrays.arrays import is_traced, to_numpy
from .._arrays.linalg import cholesky
from .._arrays.records import with_internals
from .._exploratory.extraction import METHODS
from .._input.checks import columns, listing
from .._input.design import shown
from .._model.estimator import FLOOR
from .._model.model import factor_labels_of
from .._model.parameter_table import ParameterTable
from .._moments.moments import NO_THEORY, data_notes, data_problems, perfect_pairs, thin_pairs, was_repaired
from .._moments.sample import standardized
from .._report.labels import coding_notes
from .._report.summary import Part, Report, figure, whole
from .._rotation.rotate import rotation_problems
from .._structured.layout import layout_of
from .._structured.wls import AnyWLS
from .._structured.wls_structure import cells_of
from .fitted import Fitted, of_first_group
from .goodness import GoodnessOfFit, likelihood_ratio_line
from .scaled import has_rows

NOT_CONVERGED = "the fit did not converge"
SELECTED = "`l1` chose the zeros from these data; fit `cfa` with that pattern to other rows"
REPAIRED = "the given matrix is singular, to within its rounding"
SIZE_UNKNOWN = "the sample size is unknown (give `n_obs` to `Moments.from_covariance`)"

_NOTES_ON_GROUPS = 4
_RUNAWAY_CORRELATION = 2.0  # Fits that are merely slow, as of near duplicates, end near one.


def each_group(fit: Fitted) -> list[Fitted]:
    """Of one fit of groups, each group's part, as far as what it says of itself needs."""
    joined = with_internals(fit, kept=None, wls=None, spread=None, n_groups=1)
    return [with_internals(jax.tree.map(itemgetter((g, ...)), joined), group=g) for g in range(fit.internals.n_groups)]


def no_theory(fit: Fitted) -> str:
    """Why the fit's likelihood supports no inference, or nothing if it does."""
    return no_likelihood(fit) if fit.internals.selection is None else SELECTED


def no_likelihood(fit: Fitted) -> str:
    """Why the fit has no likelihood for AIC and BIC, or nothing if it has."""
    estimator = fit.internals.recipe.estimator
    if not estimator.is_likelihood and fit.internals.selection is None:
        return "it holds only for maximum likelihood" + " without a penalty" * (estimator.method == "ml")
    return "" if fit.internals.full_information else NO_THEORY.get(fit.internals.kind, "")


def no_test(fit: Fitted) -> str:
    """Why the fit has no likelihood-ratio test, as far as can be seen, or nothing if it has."""
    p, internals = fit.loadings.shape[-2], fit.internals
    n_parameters = internals.recipe.estimator.n_parameters(p)
    if internals.kind == "polychoric" and internals.wls is None and internals.selection is None:
        return f'{NO_THEORY["polychoric"]}; for a test, fit the rows with `ordinal` and method="dwls"'
    if why := no_theory(fit):
        return why
    if n_parameters >= internals.n_groups * p * (p + 1) // 2:
        return "the model has no degrees of freedom"
    if of_first_group(fit, fit.n_obs).ndim or is_traced(fit):
        return ""
    if internals.n_groups > 1:
        return next(filter(None, map(_no_test_of_sample, each_group(fit))), "")
    if internals.full_information and n_parameters >= np.triu(to_numpy(internals.shared) > 0).sum():
        return "the pairs that are seen together leave the model no degrees of freedom"
    return _no_test_of_sample(fit)


def _no_test_of_sample(fit: Fitted) -> str:
    p, internals = fit.loadings.shape[-2], fit.internals
    if not internals.extracted:
        return NOT_CONVERGED
    if np.isnan(n := to_numpy(fit.n_obs)):
        return SIZE_UNKNOWN
    if n <= p:
        return "there are no more rows than variables"
    with jax.ensure_compile_time_eval():  # A concrete fit may be closed over by a traced function.
        discrepancy = to_numpy(fit.discrepancy)
    moments = internals.moments
    if was_repaired(moments):
        return REPAIRED
    if not np.isnan(discrepancy):
        return ""
    if moments is None:
        return "the fit holds no p×p matrix (fit `moments(x)` for one)"
    if not internals.full_information or np.isinf(to_numpy(moments.internals.log_likelihood)):
        return "the sample covariance matrix is singular"
    if thin_pairs(moments):
        return "some columns share too few rows for an unrestricted model"
    return "the unrestricted model has no maximum"


def heavy_tails(fit: Fitted) -> str:
    """Why the errors of one concrete ordinal fit are too small, or nothing."""
    wls = fit.internals.wls
    if wls is None or is_traced(wls) or not (inflation := to_numpy(wls.inflation)) > 1:
        return ""
    return f"these items' heavy tails call for about {inflation**0.5 - 1:.0%} more: use `bootstrap`"


def _advice(fit: Fitted) -> str:
    estimator = fit.internals.recipe.estimator
    if estimator.method == "ml" and not estimator.is_likelihood and fit.internals.selection is None:
        return "`penalty` must be smooth: for exact zeros use `l1`. Otherwise try fewer factors or a larger `max_iter`."
    if estimator.pattern is not None and np.abs(to_numpy(fit.factor_correlation)).max() > _RUNAWAY_CORRELATION:
        return "A factor correlation grows without limit, as when a factor's indicators have too little in common."
    if estimator.pattern is not None and estimator.is_likelihood and to_numpy(fit.n_obs).min() <= estimator.pattern.p:
        return "With no more rows than variables, the likelihood may have no maximum."
    groups = [fit] if fit.internals.n_groups == 1 else each_group(fit)
    if fit.internals.full_information and any(thin_pairs(own) for group in groups if (own := group.internals.moments)):
        return "Some columns have few values, or share few rows, which can leave the likelihood no maximum. Drop those."
    if to_numpy(fit.n_iter).max() >= estimator.limits.max_iter:
        return "Try fewer factors, or a larger `max_iter`."
    if estimator.method == "principal_factor" and to_numpy(fit.heywood).any():
        return 'A uniqueness falls without limit: use method="minres".'
    if not estimator.standardize and estimator.method != "ml":
        return "The variances may differ too much for this precision: standardise."
    return "Try fewer factors, a larger `min_uniqueness`, or float64."


def _not_converged(fit: Fitted) -> list[str]:
    """Groups are fitted together, so this is of them all."""
    if to_numpy(fit.internals.extracted).all():
        return []
    return [f"The fit did not converge in {int(to_numpy(fit.n_iter).max())} iterations. {_advice(fit)}"]


def _residuals_are_improper(fit: Fitted) -> bool:
    residual, (first, second) = np.diag(to_numpy(fit.uniquenesses)), np.array(fit.residual_pairs).T
    residual[first, second] = residual[second, first] = to_numpy(fit.residual_covariances)
    return bool(np.isfinite(residual).all() and np.isnan(cholesky(residual)).any())


def _without_variance(fit: Fitted, table: ParameterTable) -> np.ndarray:
    """A mask of the factors whose own variance is on its floor, or that other factors explain wholly."""
    assert fit.internals.parameters is not None
    layout, correlation = layout_of(table), to_numpy(fit.factor_correlation).astype(float)
    held = np.append(to_numpy(fit.internals.parameters.held), False)
    numbers = layout.numbers[fit.internals.group, layout.variance_rows[table.p :]]
    mask, is_zero = held[numbers], layout.fixed[fit.internals.group, layout.variance_rows[table.p :]] == 0
    for factor, above in enumerate(table.paths[table.p :]):
        if above.any() and (numbers[factor] < table.n_free or not is_zero[factor]):
            explained = (
                correlation[factor, above]
                @ np.linalg.lstsq(correlation[np.ix_(above, above)], correlation[above, factor])[0]
            )
            mask[factor] |= explained > 1 - 1.2 * FLOOR
    return mask


def _problems_of_pattern(fit: Fitted, table: ParameterTable) -> list[str]:
    found, idle = [], table.loadings.sum(axis=1) == 0
    idle[list(itertools.chain(*table.pairs))] = False
    if idle.any():
        found.append(f"The pattern gives {columns(fit.names, idle)} no factor, and so no correlation with any other.")
    if table.ordinal and fit.internals.parameters is not None:
        scales = layout_of(table).numbers[fit.internals.group, cells_of(table).scale_rows[:-1]]
        if (unbounded := np.append(to_numpy(fit.internals.parameters.held), False)[scales]).any():
            found.append(
                f"The scale factor of {columns(fit.names, unbounded)} is on its floor: the data do not fix it."
            )
    correlation = to_numpy(fit.factor_correlation)
    if not np.isfinite(correlation).all():
        return found
    if not layout_of(table).has_unit_factors and (empty := _without_variance(fit, table)).any():
        factors = listing(f'"{factor}"' for factor in itertools.compress(factor_labels_of(fit), empty))
        found.append(f"Heywood case among the factors: {factors} would have no variance of its own, or less.")
    elif np.isnan(cholesky(correlation + 1e-6 * table.has_higher_order * np.eye(table.m))).any():
        found.append("The factor correlations are not positive definite: two factors may be one.")
    return found


def problems(fit: Fitted) -> list[str]:
    """Of one concrete fit."""
    found, estimator = [], fit.internals.recipe.estimator
    if not to_numpy(fit.converged):
        found += _not_converged(fit)
        if fit.internals.rotation_converged is not None:
            found += rotation_problems(fit.internals.rotation_converged, fit.internals.collapsed)
    if np.count_nonzero(heywood := to_numpy(fit.heywood)):
        what = "is on its floor" if METHODS[estimator.method].bounded else "is not positive"
        found.append(f"Heywood case in {columns(fit.names, heywood)}: the uniqueness {what}.")
    if isinstance(estimator, AnyWLS) and fit.internals.moments is not None and fit.internals.coding is not None:
        found += perfect_pairs(standardized(to_numpy(fit.internals.moments.covariance))[0], fit.names)
    if estimator.pattern is not None:
        found += _problems_of_pattern(fit, estimator.pattern)
    if fit.residual_pairs and _residuals_are_improper(fit):
        found.append(
            "The residual covariances are not positive definite, so scores seem better than they can be, "
            "and Anderson–Rubin scores may be NaN."
        )
    return found


def all_problems(fit: Fitted, *, of_data: bool = True) -> list[str]:
    """Of one concrete fit, and of how its moments were estimated. One that only some groups have names them."""
    if fit.internals.n_groups == 1:
        moments = fit.internals.moments
        is_estimated = moments is not None and (moments.kind != "sample" or to_numpy(moments.repair) > 0)
        return problems(fit) + (data_problems(moments) if of_data and moments and is_estimated else [])
    found = [all_problems(with_internals(part, extracted=np.True_)) for part in each_group(fit)]
    common = _not_converged(fit) + [problem for problem in found[0] if all(problem in own for own in found)]
    labelled = zip(fit.internals.recipe.labels, found, strict=True)
    return common + [
        f"In group {shown(label)}: {each}" for label, own in labelled for each in own if each not in common
    ]


def _test_line(indices: GoodnessOfFit) -> str:
    line = likelihood_ratio_line(indices)
    if np.isfinite(indices.rmsea):
        line += f" RMSEA {figure(indices.rmsea)}, CFI {figure(indices.cfi)}, SRMR {figure(indices.srmr)}."
    return line


def _notes(fit: Fitted, group: Fitted) -> list[str]:
    """On the data of one ``group`` of the fit, which may be all of it."""
    internals, notes, robust = group.internals, [], fit.internals.wls is not None or has_rows(fit)
    if internals.moments is not None:
        method = "full-information ML" if internals.full_information else "EM"
        notes = data_notes(internals.moments, method, robust=robust)
    if internals.n_missing:
        notes.append(f"{whole(internals.n_missing)} empty cells: all rows used, by full-information ML.")
    return notes


def _title(fit: Fitted) -> str:
    (p, m), title = fit.loadings.shape[-2:], fit.internals.recipe.estimator.title
    return f"{title}: {m} factor{'s' * (m != 1)}, {p:,} variables, n = {whole(fit.n_obs.sum())}"


def report_of_groups(fit: Fitted, grids: Sequence[Part], indices: GoodnessOfFit) -> Report:
    described, labels = fit.internals.recipe.estimator.describe(), list(map(shown, fit.internals.recipe.labels))
    sizes = listing(f"{label} (n = {whole(n_obs)})" for label, n_obs in zip(labels, fit.n_obs, strict=True))
    groups = zip(labels, each_group(fit), strict=True)
    notes = [f"In {label}: {note}" for label, group in groups for note in _notes(fit, group)][:_NOTES_ON_GROUPS]
    heading = f"{described.capitalize()}. Groups: {sizes}."
    parts = [heading, *notes, *coding_notes(fit.names), *grids, _test_line(indices)]
    return Report(_title(fit), parts, all_problems(fit))


def report(fit: Fitted, grids: Sequence[Part], indices: GoodnessOfFit) -> Report:
    (p, m), estimator = fit.loadings.shape, fit.internals.recipe.estimator
    notes = [*_notes(fit, fit), *coding_notes(fit.names)]
    described = estimator.describe()
    if estimator.settings is not None and m > 1:
        starts = f"; {fit.n_best} of {estimator.settings.n_starts} starts reached the best rotation"
        described = described + starts if fit.n_best else "maximum likelihood with a penalty, which fixes the rotation"
    if (selection := fit.internals.selection) is not None and selection.strength > 0:
        described = described if fit.n_best else "maximum likelihood with an L1 penalty, which fixes the rotation"
        notes.append(f"At l1 = {selection.strength:.3g}, {(fit.loadings == 0).sum():,} of {p * m:,} loadings are zero.")
    if fit.internals.alignment.target.any():
        described = f"{METHODS[estimator.method].title}, aligned to a target by an orthogonal rotation"
    scale = ", correlation scale" if estimator.standardize else ", the data's units"
    parts = [f"{described[0].upper()}{described[1:]}.", *notes, *grids, _test_line(indices)]
    return Report(_title(fit) + scale * estimator.rotates, parts, all_problems(fit))
