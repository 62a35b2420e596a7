"""One table of every case and interface, the worst gap first."""

from ..harness.formats import NONE, seconds, table, times
from ..harness.jobs import FLOOR, OURS, PEER, Outcome, Result
from ..harness.report import LEGEND, TIMING_HEADER, label, notes, timing_cells
from ..harness.verdicts import fastest, optimum

_EXPLANATION = (
    "*Gap* is jaxmv's warm time over that of the fastest peer that reaches the same optimum, so above 1x is a loss. "
    "Where none does, it is over the fastest peer, marked †. *Over BLAS* is the same ratio to the bare cross-products "
    "of the data. JAX arrays are float32, its default; the others keep the data's type."
)
_HEADER = ("Case", "Interface", *TIMING_HEADER, "Peer", "Peer's time", "Gap", "Over BLAS")


def _rival(outcome: Outcome) -> tuple[Result | None, str]:
    everyone = outcome.of_role(PEER)
    equals = [peer for peer in everyone if (found := optimum(peer, outcome)) is None or found.met]
    return (fastest(equals), "") if equals else (fastest(everyone), " †")


def _ranked_row(result: Result, outcome: Outcome) -> tuple[float, list[str]]:
    (rival, mark), floor, warm = _rival(outcome), fastest(outcome.of_role(FLOOR)), result.timing.warm
    gap = warm / rival.timing.warm if rival else 0.0
    return gap, [
        f"`{outcome.job.name}`",
        result.contender.name,
        *timing_cells(result, outcome),
        *([label(rival) + mark, seconds(rival.timing.warm), times(gap)] if rival else [NONE] * 3),
        times(warm / floor.timing.warm) if floor else NONE,
    ]


def ranking(groups: dict[str, list[Outcome]]) -> list[str]:
    outcomes = [outcome for members in groups.values() for outcome in members]
    rows = [_ranked_row(result, outcome) for outcome in outcomes for result in outcome.of_role(OURS)]
    return [
        LEGEND,
        _EXPLANATION,
        table(_HEADER, [row for _, row in sorted(rows, reverse=True)]),
        "## Cases",
        table(["Case", "Problem"], [[f"`{outcome.job.name}`", outcome.job.title] for outcome in outcomes]),
        *notes(outcomes),
    ]
