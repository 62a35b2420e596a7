"""The estimator behind ``efa(l1=)``: maximum likelihood with a penalty on the sizes of the standardised loadings."""

import math
from typing import Any, NamedTuple, Self

import jax

from .._arrays.arrays import Array, as_float, at_most, epsilon, full, namespace, total
from .._arrays.control import any_true, select
from .._arrays.derivatives import implicit, stop_gradient
from .._arrays.linalg import eigh
from .._arrays.members import over_members
from .._arrays.records import record, static, updated
from .._arrays.workspace import Workspace
from .._input import checks
from .._model.algebra import count_true
from .._model.estimator import Limits, Sample, Selection, Solution, Start, Stopping, Warm, spread
from .._model.model import bare_model
from .._moments.operators import Operator, Wide
from .._rotation.arrangement import by_size, signs
from .._rotation.transform import Rotated, unrotated
from .exploratory import Exploratory
from .extraction import Extracted, extract
from .lasso_newton import Conditions, LocalMinimum, Objective, descend, newton_step
from .lasso_objective import Expected, packed
from .lasso_starts import PlainLoadings, best_start, n_starts, sparsest_rotation

_LEAST_POWER = 0.4  # Of the rounding unit: how far a floor may drop. The gradient's error grows as 1/ψ².
_STAND_IN = 1.0  # For a strength of zero, whose result is not used: this one is quickly solved.


class _Member(NamedTuple):
    """One problem, as ``lasso_objective`` lays it out."""

    strength: Array
    floor: Array
    start: Array
    allowed: Array
    plain_loadings: PlainLoadings | None  # None for no search beyond the start.
    operator: Operator | None  # None where all members share one, which is then never copied.


def _minimum_of(member: _Member, shared: tuple[Operator | None, Stopping]) -> LocalMinimum:
    (common, stopping), start = shared, member.start
    operator = member.operator or jax.tree.map(lambda a: a[(None,) * member.strength.ndim + (...,)], common)
    if member.plain_loadings is not None:
        start = best_start(operator, member.strength, member.floor, start, member.plain_loadings)
    return descend(Objective(operator, member.strength, member.allowed), start, member.floor, stopping)


def _parameters(solution: Start | Extracted) -> Array:
    loadings, uniquenesses = stop_gradient((solution.loadings, solution.uniquenesses))
    return packed(loadings.mT, namespace(loadings).log(uniquenesses)[..., None, :])


def _minimum(
    operator: Operator,
    strength: Array,
    start: Array,
    floor: Array,
    limits: Limits,
    *,
    keep_zeros: bool = False,
    plain_loadings: PlainLoadings | None = None,
) -> Extracted:
    """The minimum for each ``strength``, differentiable in it and in the ``operator`` with the zeros held."""
    xp, batch, (m, p) = namespace(floor), tuple(strength.shape), start[..., :-1, :].shape[-2:]
    frozen, own = stop_gradient(operator), tuple(operator.diagonal.shape[:-1])
    start = xp.broadcast_to(start, (*batch, m + 1, p))
    member = _Member(
        stop_gradient(strength),
        xp.broadcast_to(floor, (*batch, p)),
        start,
        (start[..., :-1, :] != 0) | (not keep_zeros),
        spread(plain_loadings, own, batch),
        spread(frozen, own, batch) if own else None,
    )
    size = 16 * m * p * (1 if plain_loadings is None else n_starts(p, m))
    if own:
        size += p * (frozen.x.shape[-2] if isinstance(frozen, Wide) else p)
    shared = None if own else frozen, stop_gradient(limits).stopping(floor, 1e-9)
    found = over_members(_minimum_of, batch, member, shared, size)

    rows = found.parameters[..., :-1, :]
    signs = packed(xp.sign(rows), xp.zeros_like(rows[..., :1, :]))
    conditions = Conditions(operator, strength, signs, packed(rows != 0, ~found.on_floor[..., None, :]))
    expected = Expected.of(implicit(found.parameters, conditions, newton_step), operator)
    loadings, uniquenesses = expected.loadings.mT, expected.uniquenesses[..., 0, :]
    return Extracted(loadings, uniquenesses, found.on_floor, found.converged, found.n_iter, expected.deviance())


def _best_minimum(
    operator: Operator, strength: Array, plain: Extracted, init: Start | None, floor: Array, limits: Limits
) -> Extracted:
    xp, start = namespace(floor), _parameters(plain)
    rows, size = start[..., :-1, :], 64 * math.prod(start.shape[-2:])
    # The starts mix the principal axes, which unlike the solver's own do not depend on the order of the variables.
    rows = xp.flip(eigh(rows * xp.exp(-start[..., -1:, :]) @ rows.mT)[1], axis=-1).mT @ rows
    rows = rows * signs(rows.mT)[..., None]
    sparsest = over_members(lambda rows, _: sparsest_rotation(rows), tuple(floor.shape[:-1]), rows, None, size)
    start = packed(sparsest, start[..., -1:, :])
    if init is not None:  # Such as a failed fit in a scan, a start can hold NaN.
        start = xp.where(xp.isfinite(total(_parameters(init)))[..., None, None], _parameters(init), start)
    return _minimum(operator, strength, start, floor, limits, plain_loadings=PlainLoadings(sparsest, rows))


@record
class Lasso(Exploratory):
    """A member of zero strength takes the plain fit, rotation included."""

    strength: Any = None  # Its axes are batch axes. A recipe has none: each member of a fit keeps its own.
    unshrunk: bool = static(default=False)  # Whether to keep the zeros of the start, and lift the penalty.

    @property
    def is_likelihood(self) -> bool:
        return False

    @property
    def scoring(self) -> str:
        return "restricted"

    def batch_with(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        return checks.batch_shape(data=tuple(batch), l1=tuple(self.strength.shape))

    def with_strength(self, strength: Array | None) -> Self:
        return updated(self, strength=strength)

    def without_shrinkage(self) -> Self:
        return updated(self, unshrunk=True)

    def arrays(self, p: int) -> Any:
        return super().arrays(p), self.strength

    def prepared(self, p: int, work: Workspace) -> Self:
        ready = super().prepared(p, work)
        return ready if self.strength is None else updated(ready, strength=work.array(self.strength))

    def _extract(
        self, operator: Operator, strength: Array, start: Start | None, unit: Array
    ) -> tuple[Extracted, Array]:
        """The estimates, and the ``Selection.gain``, which a fit that only follows another does not need."""
        xp, own, batch = namespace(strength), tuple(unit.shape[:-1]), tuple(strength.shape)
        variances, limits = stop_gradient(operator.diagonal), self.limits
        floor, least = (share * variances for share in stop_gradient(limits).bounds(variances))
        least = xp.maximum(least, at_most(floor, epsilon(floor) ** _LEAST_POWER))
        penalized, zero = stop_gradient(strength) > 0, xp.zeros_like(strength)
        positive = xp.where(penalized, strength, _STAND_IN)
        if not self.m:
            return spread(extract(operator, "ml", 0, limits, None), own, batch), zero
        if start is not None and start.trusted:
            floor, applied = start.floors(floor, least), zero if self.unshrunk else positive
            found = _minimum(operator, applied, _parameters(start), floor, limits, keep_zeros=self.unshrunk)
            if any_true(~penalized):
                found = select(penalized, found, extract(spread(operator, own, batch), "ml", self.m, limits, start))
            return found, zero

        plain = extract(operator, "ml", self.m, limits, None)
        floor = stop_gradient(Start(plain.loadings, plain.uniquenesses, plain.heywood, True)).floors(floor, least)
        found = _best_minimum(operator, positive, plain, start, floor, limits)
        found = found._replace(loadings=found.loadings @ by_size(found.loadings * unit[..., None]))
        unshrunk = _minimum(operator, zero, _parameters(found), floor, limits, keep_zeros=True)
        assert found.deviance is not None and unshrunk.deviance is not None
        gain = xp.where(penalized, (found.deviance - unshrunk.deviance) / 2, 0.0)
        return select(penalized, found, spread(plain, own, batch)), gain

    def solve(self, sample: Sample, warm: Warm | None) -> Solution:
        mean, operator, deviations, is_valid, _ = sample
        xp, own, p = namespace(deviations), tuple(is_valid.shape), deviations.shape[-1]
        batch, ones = self.batch_with(own), xp.ones_like(deviations)
        unit, scale = (ones, deviations) if self.standardize else (deviations, ones)
        strength = self.strength + full(batch, 0.0, deviations)
        start = None if warm is None else warm.start(stop_gradient(operator.diagonal))
        found, gain = self._extract(operator, strength, start, unit)

        mean, scale, is_valid = spread((mean, scale, is_valid), own, batch)
        is_valid = is_valid & (strength >= 0) & (strength < xp.inf)  # A traced strength was not checked.
        nonzero, penalized = found.loadings != 0, strength > 0
        if (varies := self.limits.varies) is not None:
            nonzero, p = nonzero & varies[..., None], count_true(varies, strength)
        most = 1.0 * self.n_parameters(p)
        n_parameters = xp.where(penalized, at_most(total(as_float(nonzero, strength)) + p, most), most)
        return Solution(
            bare_model(found.loadings * unit[..., None], found.uniquenesses * unit * unit, mean=mean, scale=scale),
            found.heywood,
            found.converged & is_valid,
            found.n_iter,
            is_valid,
            found.deviance,
            penalty=(0 if self.unshrunk else strength) * total(xp.abs(found.loadings)),
            pinned=penalized,
            selection=Selection(strength, n_parameters, gain),
            unit=spread(stop_gradient(unit), own, batch),
        )

    def orient(self, solution: Solution, anchor: Array | None) -> Rotated:
        """The default rotation is only for the members of zero strength."""
        model, pinned = solution.model, solution.pinned
        if pinned is None or not self.defers:
            return super().orient(solution, anchor)
        if not any_true(~pinned):
            return unrotated(model.loadings)
        # A rotation of empty factors has no derivative, and its NaN would reach the members that do not use it.
        guarded = updated(model, loadings=select(pinned, stop_gradient(model.loadings), model.loadings))
        return super().orient(solution._replace(model=guarded), anchor)
