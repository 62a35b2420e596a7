"""``invariance``: the usual sequence of ever stricter models of several groups."""

from collections.abc import Sequence
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np

from .._arrays.arrays import to_numpy
from .._arrays.records import record, static
from .._fits.cfa import cfa
from .._fits.group_fit import GroupFit
from .._fits.nested import fits_better
from .._fits.wls_tests import indices_on_scale_of
from .._input.frames import make_frame
from .._report.summary import Grid, Report, Summarized, figure, is_single, p_value, whole
from .comparison import LikelihoodRatio, likelihood_ratio_test, ratio_of

CONTINUOUS_STEPS = {
    "configural": (),
    "metric": ("loadings",),
    "scalar": ("loadings", "intercepts"),
    "strict": ("loadings", "intercepts", "residuals"),
}
ORDINAL_STEPS = {
    "configural": (),
    "thresholds": ("thresholds",),
    "loadings": ("thresholds", "loadings"),
    "intercepts": ("thresholds", "loadings", "intercepts"),
}


@record
class Invariance(Summarized):
    """The result of ``invariance``. ``fits`` holds each step's ``GroupFit``, by the step's name."""

    _fits: tuple[GroupFit, ...]
    _steps: tuple[str, ...] = static()

    @property
    def fits(self) -> dict[str, GroupFit]:
        return dict(zip(self._steps, self._fits, strict=True))

    def _columns(self) -> dict[str, Any]:
        if not is_single(self):
            raise ValueError("A table shows one set of fits. Take a member of the batch first, outside jit.")
        indices = [fit.goodness_of_fit() for fit in self._fits]

        def column(results: Sequence[Any], field: str) -> np.ndarray:
            return np.array([np.nan if each is None else float(to_numpy(getattr(each, field))) for each in results])

        fields = ("chi_square", "df", "scaled_chi_square", "p_value", "cfi", "tli", "rmsea", "srmr", "aic", "bic")
        columns = {field: column(indices, field) for field in fields}
        steps = zip(pairwise(self._fits), np.diff(columns["df"]), self._improve(columns["chi_square"]), strict=True)
        tests = [
            self._step(narrow, wide, int(df)) if df > 0 and not improves else None
            for (wide, narrow), df, improves in steps
        ]
        columns |= {f"delta_{field}": column([None, *tests], field) for field in fields[:4]}
        before = {field: np.r_[np.nan, columns[field][:-1]] for field in ("cfi", "rmsea", "srmr")}
        if self._is_by_wls():
            rescaled = [indices_on_scale_of(wide.members, narrow.members) for wide, narrow in pairwise(self._fits)]
            before |= {field: column([None, *rescaled], field) for field in ("cfi", "rmsea")}
        return columns | {f"delta_{field}": columns[field] - before[field] for field in before}

    def _improve(self, chi_squares: np.ndarray) -> np.ndarray:
        """For each step after the first, whether it fits better than the one before, as after a local minimum."""
        return fits_better(np.diff(chi_squares) / float(to_numpy(self._fits[0].n_obs)))

    def _step(self, narrow: GroupFit, wide: GroupFit, df: int) -> LikelihoodRatio:
        if self._is_by_wls():
            return likelihood_ratio_test(narrow, wide)
        # It would spend most of its time on making sure that the fits are of the same rows.
        return ratio_of(narrow.members, wide.members, df, scaled=True)[0]

    def _is_by_wls(self) -> bool:
        return self._fits[0].members.internals.wls is not None

    def table(self) -> Any:
        """A data frame with a row for each step. The ``delta_`` columns compare a step with the one before it."""
        library = self._fits[0].members.internals.recipe.library
        return make_frame({"step": list(self._steps), **self._columns()}, library)

    def _is_single(self) -> bool:
        return self._fits[0].n_obs.ndim == 0

    def _report(self) -> Report:
        found, first = self._columns(), self._fits[0]

        def cells(field: str, shown: Any = figure) -> list[str]:
            return ["" if field.startswith("delta") and not j else shown(a) for j, a in enumerate(found[field])]

        two_places = partial(figure, digits=2)
        tested = "scaled_chi_square" if self._is_by_wls() else "chi_square"  # The indices' own.
        columns = {"χ²": cells(tested, two_places), "df": cells("df", whole)}
        columns |= {name: cells(name.lower()) for name in ("CFI", "RMSEA", "SRMR")}
        columns |= {"Δχ²": cells("delta_scaled_chi_square", two_places), "Δdf": cells("delta_df", whole)}
        columns |= {"p": cells("delta_p_value", p_value), "ΔCFI": cells("delta_cfi"), "ΔRMSEA": cells("delta_rmsea")}
        problems = [
            f"The {step} fit {'has a Heywood case' if fit.converged else 'did not converge'}."
            for step, fit in self.fits.items()
            if not fit.converged or fit.heywood.any()
        ]
        problems += [
            f"The {wide} fit is at a local minimum, since the {narrow} one is better. Its tests do not hold."
            for wide, narrow in compress(pairwise(self._steps), self._improve(found["chi_square"]))
        ]
        title = f"Measurement invariance: {len(first.groups)} groups, n = {whole(first.n_obs)}"
        note = "Δχ² is the scaled difference from the step before, and p is its test."
        if self._is_by_wls():
            note += " Each step's χ² has its own scale, so ΔCFI and ΔRMSEA put the step before on that scale too."
        return Report(title, [Grid(self._steps, columns), note], problems)


def invariance(
    data: Any, pattern: Any, groups: Any, *, ordinal: Any = None, free: Sequence[str] = (), **options: Any
) -> Invariance:
    """Test whether a measurement model means the same in several groups.

    A step's likelihood ratio is n (F − F₀), for its discrepancy F and that of the step before, F₀.

    The configural model has the same pattern in each group. The metric one adds equal loadings, the scalar one equal
    intercepts, and the strict one equal residual variances. Each is tested against the one before.

    With ordinal columns the steps add equal thresholds, loadings and intercepts. Thresholds alone restrict only items
    of four or more categories, and loadings only those of three or more. A step that restricts nothing has no test.
    The scaled indices of two steps differ by their scales alone, so their changes are taken at the later step's scale.

    Args:
        data, pattern, groups, ordinal: As for ``cfa``.
        free: Parameters that stay unequal in every step, such as ``["x3 ~ 1"]``, for partial invariance.
        options: Any other of ``cfa``'s, but ``equal``.

    Returns:
        An object with ``fits``, by the step's name, and ``table()``. It prints the usual table.

    Examples:
        >>> tests = mv.datasets.holzinger()
        >>> steps = mv.invariance(tests, "visual =~ x1 + x2 + x3; speed =~ x7 + x8 + x9", [0, 1] * 150 + [0])
        >>> [int(fit.goodness_of_fit().df) for fit in steps.fits.values()]
        [16, 20, 24, 30]

    References:
        Meredith (1993), Measurement invariance, factor analysis and factorial invariance. Psychometrika 58.
        Wu and Estabrook (2016), Identification of confirmatory factor analysis models of different levels of
        invariance for ordered categorical outcomes. Psychometrika 81.
    """
    if groups is None:
        raise TypeError("`groups` must be a label for each row, or the name of the column that has them.")
    if "equal" in options:
        raise TypeError("`invariance` chooses `equal` for each step. For one choice of your own, call `cfa`.")
    fit = partial(cfa, data, pattern, groups=groups, ordinal=ordinal, free=free, **options)
    configural = fit()
    steps = CONTINUOUS_STEPS if configural.members.internals.coding is None else ORDINAL_STEPS
    return Invariance((configural, *(fit(equal=equal) for equal in steps.values() if equal)), tuple(steps))
