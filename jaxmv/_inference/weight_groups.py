"""Made-up rows of two weights, which stand for the weighted rows behind some moments."""

from typing import NamedTuple

import numpy as np

_EVEN = 1e-3  # Weights of a smaller relative variance change no threshold, and float32 rounding stays below it.
_LIGHTEST = 1e-6  # Of the mean weight. Rounding could make a lighter one negative.


class WeightGroups(NamedTuple):
    counts: np.ndarray  # Of the rows in each group, the light one first.
    weights: np.ndarray  # Of one row in each, on any scale.

    @classmethod
    def of(cls, n_obs: float, unevenness: np.ndarray | None) -> "WeightGroups":
        """The groups whose weights have the same sums of their first four powers, but for rounding to whole rows.

        That is two-point Gaussian quadrature. Equal weights give one group.
        """
        if unevenness is None or not unevenness[0] - 1 > _EVEN:
            return cls(np.array([round(n_obs)]), np.ones(1))
        variance = unevenness[0] - 1
        lean = (unevenness[1] - 3 * unevenness[0] + 2) / variance
        offsets = (lean + np.array([-1, 1]) * np.sqrt(lean**2 + 4 * variance)) / 2
        shares = np.abs(offsets[::-1]) / np.ptp(offsets)
        weights = np.maximum(1 + offsets, _LIGHTEST)
        return cls(shares * n_obs / weights, weights).at_most(np.inf)

    @property
    def are_even(self) -> bool:
        return len(self.counts) == 1

    def at_most(self, n_rows: float) -> "WeightGroups":
        """With whole rows, no more than that in a group. Each group keeps its part of a correlation's variance."""
        counts = np.clip(self.counts, 1, n_rows).round().astype(int)
        return WeightGroups(counts, self.weights * np.sqrt(self.counts / counts))

    def of_each_row(self) -> np.ndarray:
        """The weights, with a mean of one."""
        return np.repeat(self.weights / np.average(self.weights, weights=self.counts), self.counts)
