"""What a refit of other data gives."""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array

Fingerprint = tuple[np.ndarray, np.ndarray]
"""Standardised numbers as some rows give them, and as the fit has them."""


class Replicate(NamedTuple):
    estimates: dict[str, Array]  # Aligned to the fit's own.
    converged: Array
    own_variates: Array | None = None  # For a CCA with moments, the correlations under the fit's own weights.
