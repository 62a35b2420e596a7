"""The gap of each case to its peer, the worst first: condensed to a row for each case, and then in full."""

from ..harness.formats import NONE, megabytes, seconds, table, times
from ..harness.jobs import FLOOR, OURS, PEER, Outcome, Result
from ..harness.report import LEGEND, TIMING_HEADER, label, notes, timing_cells
from ..harness.verdicts import fastest, optimum

_INTERFACES = ("NumPy", "pandas", "Polars", "estimator", "PyTorch", "JAX eager", "JAX jitted")
_EXPLANATION = (
    "Warm time over that of the fastest peer that reaches the same optimum, so **above 1x is a loss**. Where no peer "
    "reaches it, the fastest one is used, marked †. Where there is no peer, the cell is the time. ‡ marks an optimum "
    "that is worse than a peer's. The first call and the memory are the worst of any interface. *Over BLAS* is NumPy's "
    "time over that of the bare cross-products of the data. JAX arrays are float32, its default; the others keep the "
    "data's type."
)


def _as_good(result: Result, outcome: Outcome) -> bool:
    return (found := optimum(result, outcome)) is None or found.met


def _rival(outcome: Outcome) -> tuple[Result | None, list[str]]:
    """The peer to compare with, and the cells that name it and give its time."""
    everyone = outcome.of_role(PEER)
    equals = [peer for peer in everyone if _as_good(peer, outcome)]
    rival = fastest(equals or everyone)
    return rival, [label(rival) + " †" * (not equals), seconds(rival.timing.warm)] if rival else [NONE] * 2


def _gap(result: Result, outcome: Outcome) -> float:
    rival = _rival(outcome)[0]
    return result.timing.warm / rival.timing.warm if rival else 0.0


def _over_blas(result: Result | None, outcome: Outcome) -> str:
    floor = fastest(outcome.of_role(FLOOR))
    return times(result.timing.warm / floor.timing.warm) if result and floor else NONE


def _condensed(outcomes: list[Outcome]) -> str:
    interfaces = [name for name in _INTERFACES if any(outcome.named(name) for outcome in outcomes)]

    def cell(result: Result | None, outcome: Outcome) -> str:
        if result is None:
            return NONE
        gap = _gap(result, outcome)
        return (times(gap) if gap else seconds(result.timing.warm)) + " ‡" * (not _as_good(result, outcome))

    def row(outcome: Outcome) -> list[str]:
        own = outcome.of_role(OURS)
        slowest = max(own, key=lambda result: result.timing.first)
        return [
            f"`{outcome.job.name}`",
            *_rival(outcome)[1],
            *(cell(outcome.named(name), outcome) for name in interfaces),
            f"{seconds(slowest.timing.first)} ({slowest.contender.name})",
            megabytes(max(result.timing.memory for result in own)),
            _over_blas(outcome.named("NumPy"), outcome),
        ]

    timed = [outcome for outcome in outcomes if outcome.of_role(OURS)]
    timed.sort(key=lambda outcome: -max(_gap(result, outcome) for result in outcome.of_role(OURS)))
    header = ["Case", "Peer", "Peer's time", *interfaces, "Slowest first call", "Peak memory", "Over BLAS"]
    return table(header, map(row, timed))


def _in_full(outcomes: list[Outcome]) -> str:
    def row(result: Result, outcome: Outcome) -> list[str]:
        gap = _gap(result, outcome)
        own = [f"`{outcome.job.name}`", result.contender.name, *timing_cells(result, outcome)]
        return [*own, *_rival(outcome)[1], times(gap) if gap else NONE, _over_blas(result, outcome)]

    pairs = [(result, outcome) for outcome in outcomes for result in outcome.of_role(OURS)]
    header = ["Case", "Interface", *TIMING_HEADER, "Peer", "Peer's time", "Gap", "Over BLAS"]
    return table(header, [row(*pair) for pair in sorted(pairs, key=lambda pair: -_gap(*pair))])


def ranking(groups: dict[str, list[Outcome]]) -> list[str]:
    outcomes = [outcome for members in groups.values() for outcome in members]
    return [
        _EXPLANATION,
        _condensed(outcomes),
        table(["Case", "Problem"], [[f"`{outcome.job.name}`", outcome.job.title] for outcome in outcomes]),
        "## Every measurement",
        LEGEND,
        _in_full(outcomes),
        *notes(outcomes),
    ]
