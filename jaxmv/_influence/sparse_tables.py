"""What sparse tables, and latent variables that are not normal, do to a weighted sum of squares.

A polychoric correlation of a sparse table varies more than its influence says, so the sum is above tr(UV): by 15% in
200 rows of skewed items. And tr(UVUV) counts each unit with itself, which overstates the spread where degrees of
freedom outnumber units. Both are corrected once either matters, and always with clusters or with no ordinal column.

The excess arises because each residual is weighed by a variance from the same rows. Under uneven weights w, such a
variance rests on (Σw²)²/Σw⁴ rows, which are fewer than the effective size by a factor that is here called unevenness.

Heavy tails, as when some people favour the ends of every scale, raise the sum in samples of any size.
"""

import numpy as np

from .._structured.wls_structure import Cells
from .wls import Traces

# These two are fitted to simulations of 200 and 400 rows of 12 to 30 items, with 2 to 5 categories, even or skewed.
_EXCESS = 6.0  # Of the sum's mean, as a multiple of a correlation's variance, for each threshold up to the third.
_OWN_SHARE = 0.1  # Of the units' own terms, that is kept to cover the error in that excess.

_PHASED_IN = (0.06, 0.08)  # Up to the first excess lavaan's test holds its size, and is left as it is.
_OWN_PHASED_IN = (0.4, 0.5)  # The own terms' share of tr(UVUV). Above these, lavaan's test rejects under 2%.
_MOST_UNEVEN = 3.0  # The excess is a first-order term, and beyond this would overstate what a few heavy rows do.

_NOISE = 2.0  # The standard error of the inflation in normal rows is about this over √(np), by simulation.
_SHOWN = (1.5, 2.5)  # In such errors. Up to the first, the rows give no reason to allow for heavy tails.


def shown_inflation(inflations: np.ndarray, sizes: np.ndarray, p: int) -> float:
    """Of the correlations' variances in all groups, or one where chance would explain it."""
    excess = sizes @ inflations / sizes.sum() - 1
    return 1 + excess * np.interp(excess * np.sqrt(sizes.sum() * p) / _NOISE, _SHOWN, (0, 1))


def corrected_traces(
    traces: Traces,
    cells: Cells,
    df: int,
    unevenness: np.ndarray,
    light: np.ndarray,
    inflation: float,
    *,
    clustered: bool,
) -> tuple[float, float]:
    """The model's tr(UV) and tr(UVUV), for a small sample and the ``shown_inflation``.

    ``unevenness`` is by group, and so is ``light``: the share of the variances that is left without heavy rows. The
    effects of those are measured, so the excess rests on that share alone.
    """
    thresholds = np.bincount(cells.first[: len(cells.signs)], cells.signs < 0, len(cells.place) + 1).clip(max=3)
    sparsity = traces.variances * np.sqrt(thresholds[cells.first] * thresholds[cells.second])
    pairs = sparsity[:, cells.is_pair] * (np.minimum(unevenness, _MOST_UNEVEN) * light)[:, None]
    unabsorbed = traces.first[0] / max(df, 1) / (traces.first[1] / pairs.size)  # Of a correlation's noise.
    excess = _EXCESS * unabsorbed * pairs.mean()
    own_share = traces.own[0] / (traces.own[0] + traces.crossed[0])
    needed = max(np.interp(excess, _PHASED_IN, (0, 1)), np.interp(own_share, _OWN_PHASED_IN, (0, 1)))
    share = 1.0 if clustered or not thresholds.any() else needed
    # The own terms of a few heavy rows do not average out, so more of them are kept.
    kept = max(_OWN_SHARE, 1 - np.sqrt(_MOST_UNEVEN / unevenness.max()))
    square = traces.crossed[0] + (1 - share * (1 - kept)) * traces.own[0]
    scale = inflation * (1 + share * excess)
    return traces.first[0] * scale, square * scale**2
