"""Targets, and whether a result meets them. A target that lacks what it compares with gives no verdict."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .formats import megabytes, seconds, times
from .jobs import FLOOR, OURS, PEER, Outcome, Result

_MEMORY_NOISE = 2e6  # Resident bytes move by about this much with the allocator alone.


class Verdict(NamedTuple):
    target: str
    measured: str
    met: bool


def fastest(results: list[Result]) -> Result | None:
    return min(results, key=lambda result: result.timing.warm, default=None)


def shortfall(result: Result, others: list[Result], tolerance: float) -> np.ndarray | None:
    """For each member of the batch, how far the objective is above the others' best; zero within ``tolerance``."""
    rivals = [other.objective for other in others if other.objective is not None]
    if result.objective is None or not rivals:
        return None
    best = np.full(len(result.objective), np.inf)
    for rival in rivals:  # One may have done only the first members, or failed on some.
        shared = min(len(best), len(rival))
        best[:shared] = np.fmin(best[:shared], rival[:shared])
    excess = np.nan_to_num(result.objective, nan=np.finfo(float).max) - best
    return np.where(excess > tolerance * np.maximum(1, np.abs(best)), excess, 0.0)


def optimum(result: Result, outcome: Outcome) -> Verdict | None:
    """Ours is held against the peers' best, and a peer's against our first."""
    others = outcome.of_role(PEER) if result.contender.role == OURS else outcome.of_role(OURS)[:1]
    excess = shortfall(result, others, result.contender.tolerance)
    if excess is None:
        return None
    where = f" in {np.count_nonzero(excess):,} of {len(excess):,}" if len(excess) > 1 else ""
    measured = f"worse by {excess.max():.1e}{where}" if excess.any() else "as good"
    return Verdict("an optimum as good as any peer's", measured, not excess.any())


@dataclass(frozen=True)
class Target:
    """It applies to those of our contenders whose names start with ``on``."""

    on: str | tuple[str, ...] = field(default="", kw_only=True)

    def judge(self, result: Result, outcome: Outcome) -> Verdict | None:
        raise NotImplementedError


@dataclass(frozen=True)
class Faster(Target):
    """At least ``ratio`` times as fast as the peer named ``than``, or as the fastest.

    With ``or_within``, it is enough to take no more than that many times as long as the bare products.
    """

    ratio: float
    than: str | None = None
    first_call: bool = False
    or_within: float | None = None

    def judge(self, result: Result, outcome: Outcome) -> Verdict | None:
        peer = outcome.named(self.than) if self.than else fastest(outcome.of_role(PEER))
        if peer is None:
            return None
        ratio = peer.timing.warm / (result.timing.first if self.first_call else result.timing.warm)
        target = f"{'first call ' * self.first_call}≥ {times(self.ratio)} {self.than or 'the fastest peer'}"
        if self.or_within is None or (floor := fastest(outcome.of_role(FLOOR))) is None:
            return Verdict(target, times(ratio), ratio >= self.ratio)
        over = result.timing.warm / floor.timing.warm
        target = f"{target}, or time ≤ {times(self.or_within)} {floor.contender.name}"
        return Verdict(target, f"{times(ratio)} and {times(over)}", ratio >= self.ratio or over <= self.or_within)


@dataclass(frozen=True)
class TimeAtMost(Target):
    """At most ``ratio`` times as long as the contender named ``of``, or as itself takes on the baseline job."""

    ratio: float
    of: str | None = None

    def judge(self, result: Result, outcome: Outcome) -> Verdict | None:
        other = outcome.named(self.of) if self.of else outcome.baseline.named(result.contender.name)
        if other is None:
            return None
        ratio, label = result.timing.warm / other.timing.warm, self.of or f"`{outcome.job.baseline}`"
        return Verdict(f"time ≤ {times(self.ratio)} {label}", times(ratio), ratio <= self.ratio)


@dataclass(frozen=True)
class MemoryAtMost(Target):
    """At most ``ratio`` times its own memory on the baseline job."""

    ratio: float

    def judge(self, result: Result, outcome: Outcome) -> Verdict | None:
        other = outcome.baseline.named(result.contender.name)
        if other is None or np.isnan(result.timing.memory):
            return None
        ratio = max(result.timing.memory, _MEMORY_NOISE) / max(other.timing.memory, _MEMORY_NOISE)
        return Verdict(f"memory ≤ {times(self.ratio)}", times(ratio), ratio <= self.ratio)


@dataclass(frozen=True)
class MemoryUnder(Target):
    limit: float

    def judge(self, result: Result, outcome: Outcome) -> Verdict | None:
        memory = result.timing.memory
        if np.isnan(memory):
            return None
        return Verdict(f"memory < {megabytes(self.limit)}", megabytes(memory), memory < self.limit)


@dataclass(frozen=True)
class FirstCallUnder(Target):
    limit: float

    def judge(self, result: Result, outcome: Outcome) -> Verdict:
        first = result.timing.first
        return Verdict(f"first call < {seconds(self.limit)}", seconds(first), first < self.limit)


@dataclass(frozen=True)
class OverheadUnder(Target):
    """Less than ``limit`` seconds longer than the contender named ``over``."""

    limit: float
    over: str

    def judge(self, result: Result, outcome: Outcome) -> Verdict | None:
        if (other := outcome.named(self.over)) is None:
            return None
        extra = result.timing.warm - other.timing.warm
        return Verdict(f"< {seconds(self.limit)} over {self.over}", seconds(extra), extra < self.limit)


def verdicts(result: Result, outcome: Outcome) -> list[Verdict]:
    if result.contender.role != OURS:
        return []
    targets = [target for target in outcome.job.targets if result.contender.name.startswith(target.on)]
    return [verdict for target in targets if (verdict := target.judge(result, outcome))]
