"""The rows that a fit was made from. A fit holds none, so they are known by what they reproduce of it."""

from typing import Any

import jax
import numpy as np

from .._arrays.arrays import epsilon, is_traced, namespace, outer, to_numpy
from .._canonical.result import CanonicalFit, read_blocks_for
from .._fits.fit import FactorFit
from .._fits.repetition import own_columns
from .._input.tables import Table
from .._moments.coding import Coding
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._moments.pairwise import observed_margins, shared_rows
from .._moments.reading import polychoric_moments
from .._moments.sample import standardized
from .._report.summary import whole
from .refitters import Refitter

# In units of 1/√n, the standard error of a correlation. Another sample differs by several.
_ROUNDED = 0.01  # Above what printing the rows to three decimals does.
_SOLVED_AGAIN = 0.25  # For a second run of a solver, which may stop elsewhere.
_OTHER_COLUMNS = 3.0  # For EM's estimates that also drew on columns which the fit left out.

_FLAT = 1e-5  # A standard deviation in a pair's own rows, as a share of the column's, that is only rounding.


def read_own_rows(fit: FactorFit | CanonicalFit, rows: tuple[Any, ...], confounds: Any) -> dict[str, Table]:
    """The tables that a fit was made from: one for a factor model; x, y and any confounders for a CCA."""
    if isinstance(fit, CanonicalFit):
        if len(rows) not in (2, 3) or (len(rows) == 3 and confounds is not None):
            raise TypeError("Give the rows of this CCA as `x, y`, and any `confounds`.")
        return read_blocks_for(fit, rows[0], rows[1], rows[2] if len(rows) == 3 else confounds)
    if len(rows) != 1 or confounds is not None or isinstance(rows[0], Moments):
        raise TypeError("Give the rows of this fit as one table.")
    table = own_columns(fit, rows[0])
    if table.shape[-1] != (p := fit.loadings.shape[-2]):
        raise ValueError(f"`data` has {table.shape[-1]} columns, but the fit has {p} variables.")
    return {"data": table}


def _has_correlations(values: np.ndarray) -> bool:
    """Whether every column varies, also within the rows that it shares with each other column."""
    if not (np.fmax.reduce(values, initial=-np.inf) > np.fmin.reduce(values, initial=np.inf)).all():
        return False
    if not np.isnan(values).any():
        return True
    ones = np.ones(len(values))
    with np.errstate(all="ignore"):
        seen, _, _, z = observed_margins(values, ones)
        return bool((shared_rows(z, seen, ones).spreads > _FLAT).all())


def latent_moments(rows: Observations, counts: Any, coding: Coding) -> Moments | None:
    """Polychoric moments of the tables side by side, with the options behind ``coding``; None if there are none."""
    joined = Observations.read({"x": Table(rows.values)}, rows.weights, counts, host=True)
    relative, _, _, n_obs = joined.totals
    present = joined.values if relative is None else joined.values[relative > 0]
    if not (n_obs >= 2 and _has_correlations(present)):
        return None
    return polychoric_moments(joined, np.array(coding.sizes) > 0, coding.empty_cell)[0]


def _agree(seen: np.ndarray, known: np.ndarray, tolerance: Any) -> bool:
    return bool(((np.abs(seen - known) <= tolerance) | np.isnan(seen) & np.isnan(known)).all())


def _same_moments(seen: Moments, known: Moments, tolerance: float, rounding: float) -> bool:
    seen, known = jax.tree.map(to_numpy, (seen, known))
    scale = standardized(known.covariance)[1]
    offset = rounding * np.abs(known.mean)
    mean_unknown = not known.mean.any()  # As from a published matrix.
    return (mean_unknown or _agree(seen.mean, known.mean, tolerance * scale + offset)) and _agree(
        seen.covariance, known.covariance, tolerance * outer(scale, scale)
    )


def _reproduces_moments(refitter: Refitter, rows: Observations, error: float, rounding: float) -> bool:
    known = refitter.moments
    assert known is not None
    if known.internals.coding is not None:
        seen = latent_moments(rows, rows.counts, known.internals.coding)
    else:
        seen = rows.estimate(refitter.missing, saturate=known.internals.converged is not None)[0]
    if seen is None:
        return False
    tolerance = max(_ROUNDED * error, rounding**0.5)
    if refitter.from_more_columns:
        tolerance += float(to_numpy(known.repair)) + float(to_numpy(seen.repair))
        tolerance += _OTHER_COLUMNS * error * (known.kind == "em")
    return _same_moments(seen, known, tolerance, rounding)


def _reproduces_estimates(refitter: Refitter, rows: Observations, error: float, rounding: float) -> bool:
    """For a wide fit, and for full information where the unrestricted model has no maximum."""
    tolerance = max(_SOLVED_AGAIN * error, rounding**0.5)
    return all(_agree(seen, known, tolerance) for seen, known in refitter.fingerprints_in(rows))


def is_fit_of(refitter: Refitter, rows: Observations) -> bool:
    """Whether a fit was made from these concrete rows, in any order and any dtype."""
    used = rows.resolve(refitter.missing)[0]
    n_obs, own = float(to_numpy(used.totals.n_obs)), float(to_numpy(refitter.fit.n_obs))
    if not abs(n_obs - own) <= 1e-4 * own:
        return False
    rounding = max(refitter.fit_eps, rows.work.epsilon, *map(_rounding, rows.tables.values()))
    known = refitter.moments
    if known is not None and (known.internals.converged is None or known.internals.converged):
        return _reproduces_moments(refitter, rows, own**-0.5, rounding)
    if known is None or refitter.fit.converged:
        return _reproduces_estimates(refitter, rows, own**-0.5, rounding)
    # An EM that found no maximum can stop anywhere, so only the count of empty cells is left to compare.
    return refitter.from_more_columns or bool(np.isclose(to_numpy(used.n_missing), to_numpy(known.n_missing)))


def _rounding(table: Table) -> float:
    floating = namespace(table.values).isdtype(table.values.dtype, "real floating")
    return epsilon(table.values) if floating else 0.0


def check_own_rows(refitter: Refitter, rows: Observations) -> Observations:
    """The rows as the fit used them, after making sure that they are the fit's own."""
    used = rows.resolve(refitter.missing)[0]
    if used.visible and not is_traced(refitter) and not is_fit_of(refitter, rows):
        n_obs, own = whole(to_numpy(used.totals.n_obs)), whole(to_numpy(refitter.fit.n_obs))
        how = "their values differ" if n_obs == own else f"n = {n_obs} here, {own} there"
        raise ValueError(
            f"These are not the rows that the fit was made from ({how}). "
            "Pass the same rows, coded the same way, with the same `weights` and `counts`."
        )
    return used
