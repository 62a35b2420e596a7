"""Tests of canonical correlations: the F approximations of R's ``summary.manova``, or scaled ones in their place."""

from typing import Any

import numpy as np

from .._arrays.arrays import Array, arange, as_float, at_least, diagonal, epsilon, eye, namespace, nan_unless, total
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.linalg import log_det, solve
from .._arrays.records import record, static, updated
from .._report.summary import Grid, Report, Summarized, chi_square_line, figure, p_value, whole
from .._solvers.distributions import chi_square_tail, f_tail
from .fitted import CanonicalPairs, ScaledTests


@record
class FTest:
    """A multivariate statistic with its F approximation."""

    statistic: Array
    f: Array
    df1: Array
    df2: Array
    p_value: Array

    def __repr__(self) -> str:
        return f"FTest({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


@record
class CanonicalTests(Summarized):
    """Entry j of each array tests that correlations j, j + 1, ... are all zero, so the first tests Σ12 = 0.

    A test that is not valid for the fit is NaN. With empty cells the one classical statistic is the first step's
    ``chi_square``, the observed-data likelihood ratio, and the first five steps have scaled tests.

    Attributes:
        wilks: Λ.
        chi_square, df, chi_square_p_value: Bartlett's approximation.
        f, df1, df2, p_value: Rao's.
        pillai, hotelling_lawley, roy: Overall tests. Roy's F is an upper bound, so its p-value is a lower bound.
        scaled_chi_square, scaled_df: Where they are not NaN, every p-value of that step comes from this test, since
            the classical ones would not hold their size. The classical statistics stay as they are.
    """

    wilks: Array
    chi_square: Array
    df: Array
    chi_square_p_value: Array
    f: Array
    df1: Array
    df2: Array
    p_value: Array
    pillai: FTest
    hotelling_lawley: FTest
    roy: FTest
    scaled_chi_square: Array
    scaled_df: Array
    _of_rows: bool = static(default=False)  # Whether the rows were asked if normal theory holds.
    _why: str = static(default="")

    def _is_single(self) -> bool:
        return self.wilks.ndim == 1

    def _report(self) -> Report:
        title, note = "Tests of canonical correlations", note_on_tests(self)
        if not (columns := sequential_columns(self)):
            return Report(title, [note])
        steps = Grid([f"{j + 1} on" for j in range(len(self.wilks))], columns, "pairs")
        if np.isnan(self.f[0]):
            return Report(title, [steps, note])
        tests = self.pillai, self.hotelling_lawley, self.roy
        statistic, *rest = zip(*(vars(test).values() for test in tests), strict=True)
        roy = "Roy (p is a lower bound)" if np.isnan(self.scaled_df[0]) else "Roy"
        overall = Grid(["Pillai", "Hotelling–Lawley", roy], {"statistic": statistic} | _f_columns(*rest))
        return Report(title, [steps, overall, note])


def note_on_tests(tests: CanonicalTests) -> str:
    """What a summary says of the sequential tests, or in their place."""
    is_scaled, each = ~np.isnan(tests.scaled_df), "that this and all later correlations are zero"
    if not np.isnan(tests.f[0]):
        note = f"Each row of tests is Rao's, {each}."
        if is_scaled.any():
            return f"{note} Where a scaled χ² is shown, p comes from that, since F would not hold its size."
        return note if tests._of_rows else f"{note} They assume independent, normal rows."
    if np.isnan(tests.chi_square[0]) and not is_scaled.any():
        return f"No classical tests: {tests._why or 'the sample is too small, or of unknown size'}."
    further = f"Each scaled χ² tests {each}." if is_scaled.any() else f"No further tests: {tests._why}."
    if is_scaled[0]:
        return further
    line = chi_square_line(tests.chi_square[0], tests.df[0], tests.p_value[0])
    return f"Observed-data likelihood-ratio test of no association: {line}. {further}"


def sequential_columns(tests: CanonicalTests) -> dict[str, Any]:
    """Those that the fit has."""
    columns = {}
    if not np.isnan(tests.f[0]):
        columns = {"Wilks": tests.wilks} | _f_columns(tests.f, tests.df1, tests.df2, tests.p_value)
    if np.isnan(tests.scaled_df).all():
        return columns
    columns.pop("p", None)
    scaled = {"scaled χ²": tests.scaled_chi_square, "df": tests.scaled_df}
    blanked = {name: ["" if np.isnan(a) else figure(a, 1) for a in values] for name, values in scaled.items()}
    return columns | blanked | {"p": list(map(p_value, tests.p_value))}


def _f_columns(f: Any, df1: Any, df2: Any, p: Any) -> dict[str, Any]:
    return {"F": f, "df1": list(map(whole, df1)), "df2": list(map(whole, df2)), "p": list(map(p_value, p))}


def _f_test(statistic: Array, ratio: Array, df1: Array, df2: Array, valid: Array) -> FTest:
    xp, valid = namespace(statistic), valid & (df1 > 0) & (df2 > 0)
    df1, df2 = xp.where(valid, df1, 1.0), xp.where(valid, df2, 1.0)
    f = ratio * df2 / df1
    return nan_unless(valid, FTest(statistic, f, df1, df2, f_tail(f, df1, df2)))


@kernel
def canonical_tests(cc: CanonicalPairs, classical: Array) -> CanonicalTests:
    xp, squares = namespace(cc.correlations), cc.correlations**2
    n, q, p = cc.n_obs - cc.internals.confound_rank, cc.x_rank, cc.y_rank
    valid = xp.all(cc.shrinkage == 0, axis=-1) & cc.converged
    if cc.internals.l1 is not None:
        valid = valid & (cc.internals.l1 == 0)
    perfect = squares >= 1  # Its statistics are infinite, which must not reach the derivatives of later steps.
    below = xp.where(perfect, 0.0, squares)
    logs, odds = xp.where(perfect, -xp.inf, xp.log1p(-below)), xp.where(perfect, xp.inf, below / (1 - below))
    pillai, hotelling = xp.sum(squares, axis=-1), xp.sum(odds, axis=-1)
    logs = xp.flip(xp.cumulative_sum(xp.flip(logs, axis=-1), axis=-1), axis=-1)
    if cc.internals.rest is not None:  # The pairs that were not kept count too.
        rest = cc.internals.rest if cc.internals.rest.shape[-1] <= cc.internals.rest.shape[-2] else cc.internals.rest.mT
        gram = rest.mT @ rest
        remainder = eye(gram.shape[-1], gram) - gram
        rest_logs = log_det(remainder)
        singular = xp.isnan(rest_logs)  # One of them is perfect.
        logs, pillai = logs + xp.where(singular, -xp.inf, rest_logs)[..., None], pillai + total(rest * rest)
        hotelling = hotelling + xp.where(singular, xp.inf, xp.sum(diagonal(solve(remainder, gram)), axis=-1))

    step = as_float(arange(squares.shape[-1], squares), squares)
    rows, columns = at_least(p[..., None] - step, 0.0), at_least(q[..., None] - step, 0.0)
    df, multiplier = rows * columns, (n - 1 - (p + q + 1) / 2)[..., None]
    power = xp.sqrt(xp.where(df > 2, (df * df - 4) / xp.where(df > 2, rows**2 + columns**2 - 5, 1.0), 1.0))
    usual = valid[..., None] & (df > 0) & classical[..., None]
    rao = _f_test(xp.exp(logs), xp.expm1(-logs / power), df, multiplier * power - df / 2 + 1, usual)
    chi_square = xp.where(usual, -multiplier * logs, xp.nan)
    if cc.internals.likelihood_ratio is not None:
        by_likelihood = (valid & ~classical)[..., None] & (step == 0)
        chi_square = xp.where(by_likelihood, cc.internals.likelihood_ratio[..., None], chi_square)
    if cc.internals.n_unseen is not None:
        df = xp.where(step == 0, df - cc.internals.n_unseen[..., None], df)
        chi_square = xp.where(df > 0, chi_square, xp.nan)
    chi_square_p = chi_square_tail(chi_square, at_least(df, 1.0))

    s, most, overall = xp.minimum(p, q), xp.maximum(p, q), valid & classical
    spare, roy = n - 2 - p - q, odds[..., 0]
    unknown = xp.full_like(stop_gradient(chi_square), xp.nan)
    tests = CanonicalTests(
        wilks=rao.statistic,
        chi_square=chi_square,
        df=df,
        chi_square_p_value=chi_square_p,
        f=rao.f,
        df1=rao.df1,
        df2=rao.df2,
        p_value=xp.where(classical[..., None], rao.p_value, chi_square_p),
        pillai=_f_test(pillai, pillai / at_least(s - pillai, 0.0), p * q, s * (spare + s + 1), overall),
        hotelling_lawley=_f_test(hotelling, hotelling / s, p * q, s * spare + 2, overall),
        roy=_f_test(roy, roy, most, n - 1 - most, overall),
        scaled_chi_square=unknown,
        scaled_df=unknown,
    )
    if cc.internals.scaled is None:
        return tests
    testable = valid if cc.internals.likelihood_ratio is not None else overall
    # No rows of any distribution correlate perfectly by chance, so the classical p of zero holds there.
    imperfect = (1 - squares > epsilon(squares) ** 0.5) | xp.isnan(tests.p_value)
    return _with_scaled_tests(tests, cc.internals.scaled, testable[..., None] & (df > 0) & imperfect)


def _scaled_tail(chi_square: Array, df: Array) -> Array:
    """These degrees of freedom move with the data. The slope in them has no closed form, so it is a difference."""
    at, fixed = stop_gradient((chi_square, df))
    step = epsilon(df) ** 0.25 * fixed**0.5 / (1 + fixed**-0.5)
    slope = (chi_square_tail(at, fixed + step) - chi_square_tail(at, fixed - step)) / (2 * step)
    return chi_square_tail(chi_square, df) + slope * (df - fixed)


def _with_scaled_tests(tests: CanonicalTests, scaled: ScaledTests, testable: Array) -> CanonicalTests:
    """They replace the p-values that would not hold, and give those that classical theory lacks."""
    xp = namespace(testable)
    used = testable & (scaled.needed | xp.isnan(tests.p_value)) & xp.isfinite(scaled.chi_square)
    chi_square, df = xp.where(used, scaled.chi_square, 1.0), xp.where(used, scaled.df, 1.0)
    tail = _scaled_tail(chi_square, df)

    def overall(test: FTest) -> FTest:
        return updated(test, p_value=xp.where(used[..., 0] & ~xp.isnan(test.f), tail[..., 0], test.p_value))

    return updated(
        tests,
        p_value=xp.where(used, tail, tests.p_value),
        chi_square_p_value=xp.where(used & ~xp.isnan(tests.chi_square), tail, tests.chi_square_p_value),
        pillai=overall(tests.pillai),
        hotelling_lawley=overall(tests.hotelling_lawley),
        roy=overall(tests.roy),
        scaled_chi_square=xp.where(used, chi_square, xp.nan),
        scaled_df=xp.where(used, df, xp.nan),
        _of_rows=True,
    )
