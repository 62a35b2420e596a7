"""``adequacy``: whether the correlations are worth factoring."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, eye, full, is_traced, namespace, nan_unless, to_numpy
from .._arrays.kernels import kernel
from .._arrays.linalg import inverse
from .._arrays.records import record, static, updated
from .._arrays.workspace import compute
from .._fits.diagnosis import REPAIRED
from .._fits.fitted import log_det_or_nan
from .._fits.goodness import bartlett_multiplier
from .._input.checks import Names, columns
from .._moments.moments import NO_THEORY, Moments, data_problems, has_classical_theory, is_unrepaired, was_repaired
from .._moments.reading import usable_moments
from .._moments.sample import standardized
from .._report.summary import Grid, Report, Summarized, chi_square_line, figure, row_labels, without_names
from .._solvers.distributions import chi_square_tail


@record
class Adequacy(Summarized):
    """The result of ``adequacy``.

    Attributes:
        kmo, kmo_per_variable: Kaiser–Meyer–Olkin: squared correlations, over those plus squared partial correlations.
        chi_square, df, p_value: Bartlett's test that all correlations are zero; NaN where it is not valid.
    """

    kmo: Array
    kmo_per_variable: Array
    chi_square: Array
    df: Array
    p_value: Array
    names: Names = static(default=None)
    _why: str = static(default="")

    def _is_single(self) -> bool:
        return self.kmo.ndim == 0

    def _report(self) -> Report:
        test = f"No test of sphericity: {self._why or 'the sample size is unknown'}."
        if np.isfinite(self.chi_square):
            test = f"Bartlett's test of sphericity: {chi_square_line(self.chi_square, self.df, self.p_value)}."
        table = Grid(row_labels(self.names, len(self.kmo_per_variable)), {"KMO": self.kmo_per_variable})
        return Report(f"Sampling adequacy: KMO = {figure(self.kmo)}", [test, table])


@kernel
def _adequacy(moments: Moments) -> tuple[Adequacy, Array]:
    covariance, n_obs = moments.covariance, moments.n_obs
    xp, p, correlation = namespace(covariance), covariance.shape[-1], standardized(covariance)[0]
    log_det, off = log_det_or_nan(correlation, n_obs), 1 - eye(p, covariance)
    whole, partial = (xp.sum(a * a * off, axis=-1) for a in (correlation, standardized(inverse(correlation))[0]))
    testable = has_classical_theory(moments) & is_unrepaired(moments)
    chi_square = nan_unless(testable, -bartlett_multiplier(n_obs, p, 0) * log_det)
    df, regular = full(n_obs.shape, p * (p - 1) / 2, n_obs), xp.isfinite(log_det)
    if moments.internals.converged is not None:  # EM stops short of a singular matrix.
        regular = regular & moments.internals.converged
    kmo = nan_unless(regular, (xp.sum(whole, axis=-1) / xp.sum(whole + partial, axis=-1), whole / (whole + partial)))
    return Adequacy(kmo[0], kmo[1], xp.abs(chi_square), df, chi_square_tail(xp.abs(chi_square), df)), regular


def adequacy(data: Any, *, weights: Any = None, counts: Any = None, missing: str = "auto") -> Adequacy:
    """The Kaiser–Meyer–Olkin measure and Bartlett's test of sphericity, of rows or of a ``Moments``.

    KMO = Σr² / (Σr² + Σq²), over the correlations r and the partial correlations q of different variables. The test
    that the correlation matrix R is the identity has χ² = −(n − 1 − (2p + 5) / 6) log det R, on p(p − 1) / 2 degrees of
    freedom.

    Args:
        data: As for ``efa``.
        weights, counts, missing: As for ``moments``.

    Returns:
        An ``Adequacy``, with ``kmo``, ``kmo_per_variable``, ``chi_square``, ``df`` and ``p_value``.

    Examples:
        >>> found = mv.adequacy(mv.datasets.holzinger())
        >>> print(found.kmo.round(3), found.chi_square.round(1))
        0.752 904.1

    References:
        Kaiser and Rice (1974), Little Jiffy, Mark IV. Educational and Psychological Measurement 34.
        Bartlett (1950), Tests of significance in factor analysis. British Journal of Psychology, Statistical Section 3.
    """
    moments = usable_moments(data, weights, counts, missing)
    if (p := moments.mean.shape[-1]) < 2:
        raise ValueError("`data` has one column, so it has no correlations.")
    result, regular = compute(_adequacy, without_names(moments))
    if regular.ndim == 0 and not is_traced(moments) and not regular:
        if to_numpy(moments.n_obs) <= p:
            raise ValueError(f"`data` has no more rows than its {p} columns, so it has no partial correlations.")
        if moments.internals.converged is not None and not moments.internals.converged:
            raise ValueError(f"`data` has no partial correlations. {' '.join(data_problems(moments))}")
        null = np.abs(np.linalg.eigh(to_numpy(moments.correlation))[1][:, 0])
        raise ValueError(
            f"In `data`, {columns(moments.names, null > 1e-3 * null.max())} determine each other. Drop one."
        )
    why = NO_THEORY.get(moments.kind, REPAIRED if was_repaired(moments) else "")
    return updated(result, names=moments.names, _why=why)
