"""Parameters in units of the sample's standard deviations, in which a solver's steps and tolerances make sense.

Fixed values and equalities are in the data's units, so they are carried over: each row's standardised value is a
multiple of a free parameter, plus an offset.
"""

from typing import NamedTuple

import numpy as np

from .._arrays.arrays import Array, constant, namespace, take
from .layout import Layout
from .matrices import by_parameter, with_zero
from .pooled import by_row

TYPICAL_LOADING = 0.7


def _factor_deviations(layout: Layout, deviations: Array) -> Array:
    """About each factor's standard deviation: from its fixed variance, or else from its largest fixed loading."""
    xp, (p, m), fixed = namespace(deviations), layout.table.shape, np.abs(layout.fixed).max(axis=0)
    variances = fixed[layout.variance_rows[p:]]
    loadings = np.vstack([fixed[layout.positions.loadings[:p, :m]], fixed[layout.positions.higher_order[:m, :m]]])
    by_marker = loadings.any(axis=0) & (variances == 0)
    found = constant(np.sqrt(np.where(variances > 0, variances, 1.0)), deviations) * xp.ones_like(deviations[..., :1])
    for _ in range((layout.depth + 1) * bool(by_marker.any())):
        indicators = xp.concat([deviations, found], axis=-1)
        largest = xp.max(constant(loadings, found) / indicators[..., None], axis=-2)
        found = xp.where(constant(by_marker, found), TYPICAL_LOADING / largest, found)
    return found


class Units(NamedTuple):
    """A free parameter is ``origin + size * x``, and the rows' standardised values are ``offset + multiplier * x``."""

    origin: Array  # (..., free).
    size: Array
    offset: Array | None  # (..., groups, rows + 2); None where the constraints do not depend on the units.
    multiplier: Array | None

    @classmethod
    def of(cls, layout: Layout, centre: Array, deviations: Array) -> "Units":
        """For variables with this ``centre`` and these ``deviations``, both (..., p)."""
        xp, (p, m), ends = namespace(deviations), layout.table.shape, layout.ends
        nodes = xp.concat([deviations, _factor_deviations(layout, deviations), xp.ones_like(centre[..., :1])], axis=-1)
        head, tail = (np.append(end, [p + m] * 2) for end in (ends.head, ends.tail + (p + m + 1) * ends.is_path))
        sizes = take(nodes, head, -1) * take(xp.concat([nodes, 1 / nodes], axis=-1), tail, -1)
        size = take(sizes, layout.first_row, -1)
        if layout.is_scale_free:
            return cls(xp.zeros_like(size), size, None, None)
        origins = take(with_zero(centre), np.minimum(np.where([*layout.is_intercept, 0, 0], head, p), p), -1)
        origin, sizes = take(origins, layout.first_row, -1), sizes[..., None, :]
        offset = take(with_zero(origin), layout.numbers, -1) + constant(layout.fixed, size) - origins[..., None, :]
        return cls(origin, size, offset / sizes, take(with_zero(size), layout.numbers, -1) / sizes)

    def values(self, layout: Layout, x: Array) -> Array:
        found = take(with_zero(x), layout.numbers, -1)
        return found + constant(layout.fixed, x) if self.offset is None else self.offset + self.multiplier * found

    def gradient(self, layout: Layout, terms: Array, power: int = 1) -> Array:
        """From derivatives in the moving rows (..., groups, moving), those in ``x``."""
        if not layout.is_direct:
            terms = terms * take(self.multiplier, layout.moving, -1) ** power
        return by_parameter(layout, terms)

    def slopes(self, layout: Layout, unit: Array) -> Array:
        """(..., groups, moving): how far each row moves when its parameter moves by its ``unit``."""
        steps = by_row(layout, unit)
        return steps if layout.is_direct else steps * take(self.multiplier, layout.moving, -1)
