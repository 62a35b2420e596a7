"""``likelihood_ratio_test`` of nested fits."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, at_least, full, is_traced, nan_unless, to_numpy
from .._arrays.control import kernel
from .._arrays.records import record, static, updated
from .._arrays.workspace import compute
from .._fits.diagnosis import NOT_CONVERGED, no_test, no_theory
from .._fits.fit import FactorFit
from .._report.summary import Report, Summarized, chi_square_line
from .._solvers.distributions import chi_square_tail


@record
class LikelihoodRatio(Summarized):
    """The result of ``likelihood_ratio_test``; NaN where the fits have no likelihood theory."""

    chi_square: Array
    df: Array
    p_value: Array
    _why: str = static(default="")

    def _is_single(self) -> bool:
        return self.chi_square.ndim == 0

    def _report(self) -> Report:
        if np.isnan(self.chi_square):
            return Report(f"No likelihood-ratio test: {self._why or 'the fits have no valid χ²'}.")
        return Report(f"Likelihood-ratio test: {chi_square_line(self.chi_square, self.df, self.p_value)}")


@kernel
def _test(restricted: FactorFit, unrestricted: FactorFit, *, df: int, valid: bool) -> LikelihoodRatio:
    chi_square = unrestricted.n_obs * at_least(restricted.discrepancy - unrestricted.discrepancy, 0.0)
    chi_square = nan_unless(restricted._extracted & unrestricted._extracted & valid, chi_square)
    degrees = full(chi_square.shape, float(df), chi_square)
    return LikelihoodRatio(chi_square, degrees, chi_square_tail(chi_square, degrees))


def _check_same_data(restricted: FactorFit, unrestricted: FactorFit) -> None:
    same = restricted.loadings.shape[:-1] == unrestricted.loadings.shape[:-1]
    if same and restricted.names and unrestricted.names:
        same = set(restricted.names) == set(unrestricted.names)
    if same and not is_traced(restricted, unrestricted):
        marks: Any = [[to_numpy(a) for a in (fit.n_obs, fit._baseline)] for fit in (restricted, unrestricted)]
        same = np.allclose(marks[0], marks[1], rtol=1e-4, atol=1e-6, equal_nan=True)
    if not same:
        raise ValueError("`restricted` and `full` must be fits of the same rows and the same variables.")


def likelihood_ratio_test(restricted: FactorFit, full: FactorFit) -> LikelihoodRatio:
    """Test a model against one that contains it, such as a pattern against unrestricted loadings.

    χ² is n times the difference of the discrepancies: one multiplier for both, whatever each fit prints alone.
    That the models are nested is the caller's claim. Two exploratory fits with different numbers of factors are
    nested, but on a boundary, where the test rejects too often.
    """
    for name, fit in (("restricted", restricted), ("full", full)):
        if not isinstance(fit, FactorFit):
            raise TypeError(f"`{name}` must be the result of `efa` or `cfa`, not {type(fit).__name__}.")
    _check_same_data(restricted, full)
    fewer, more = (fit._recipe.estimator.n_parameters(fit.loadings.shape[-2]) for fit in (restricted, full))
    if fewer >= more:
        raise ValueError(f"`restricted` must have fewer parameters than `full`, but they have {fewer} and {more}.")
    gap, why = restricted.discrepancy - full.discrepancy, no_theory(restricted) or no_theory(full)
    if gap.ndim == 0 and not is_traced(gap) and to_numpy(gap) < -1e-4 and not why:
        raise ValueError("`restricted` fits better than `full`, so it is not nested in it.")
    result = compute(_test, restricted._bare(), full._bare(), df=more - fewer, valid=not why)
    return updated(result, _why=why or (no_test(restricted) if no_test(full) != NOT_CONVERGED else NOT_CONVERGED))
