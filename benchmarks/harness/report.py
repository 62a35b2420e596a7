"""Outcomes as tables."""

from collections.abc import Iterator

from .formats import NONE, bullets, megabytes, seconds, table, times, verdict
from .jobs import OURS, PEER, Outcome, Result
from .verdicts import fastest, optimum, verdicts

LEGEND = (
    "Each row ran in a fresh process, from rows in to result out, with default settings unless it says otherwise. "
    "*First call* includes compilation, but not importing the library. *Warm* is the fastest later call, waited for; "
    "a call of over 1.5 s that compiles nothing runs once. *Memory* is the rise in resident memory at the peak of the "
    "second call; for R, in its heap. *Optimum* comes from one NumPy objective for all contenders, and holds jaxmv "
    "against the best peer, and each peer against jaxmv, to 1e-6 (1e-4 in float32)."
)
TIMING_HEADER = ("First call", "Warm", "Memory", "Optimum")


def label(result: Result) -> str:
    name, share = result.contender.name, result.contender.share
    if result.contender.role == OURS:
        return f"jaxmv, {name}"
    return name if share == 1 else f"{name} (timed on {100 * share:.3g}% of the job, and scaled)"


def timing_cells(result: Result, outcome: Outcome) -> list[str]:
    """The cells under ``TIMING_HEADER``."""
    first, warm, memory = result.timing
    quality = optimum(result, outcome)
    return [seconds(first), seconds(warm), megabytes(memory), quality.measured if quality else NONE]


def _rows(outcome: Outcome) -> Iterator[list[str]]:
    peer = fastest(outcome.of_role(PEER))
    for index, result in enumerate(outcome.results):
        judged = verdicts(result, outcome)
        yield [
            "" if index else f"`{outcome.job.name}`: {outcome.job.title}",
            label(result),
            *timing_cells(result, outcome),
            times(peer.timing.warm / result.timing.warm) if peer else NONE,
            "; ".join(f"{target}: {measured}, {verdict(met)}" for target, measured, met in judged),
        ]


def _summary(outcomes: list[Outcome]) -> list[str]:
    judged = [
        (f"`{outcome.job.name}`", label(result), found)
        for outcome in outcomes
        for result in outcome.of_role(OURS)
        for found in (*verdicts(result, outcome), optimum(result, outcome))
        if found
    ]
    missed = [[job, name, found.target, found.measured] for job, name, found in judged if not found.met]
    sections = ["## Summary", f"{len(judged) - len(missed)} of {len(judged)} checks are met."]
    return [*sections, table(["Job", "Contender", "Missed target", "Measured"], missed)] if missed else sections


def notes(outcomes: list[Outcome]) -> list[str]:
    lines = [line for outcome in outcomes for line in outcome.failed + outcome.skipped]
    return ["## Notes", bullets(lines)] if lines else []


def against_targets(groups: dict[str, list[Outcome]]) -> list[str]:
    """One table of every measurement, then the targets that were missed."""
    header = ["Job", "Contender", *TIMING_HEADER, "Speed over the fastest peer", "Targets"]
    outcomes = [outcome for members in groups.values() for outcome in members]
    return [
        LEGEND,
        table(header, [row for each in outcomes for row in _rows(each)]),
        *_summary(outcomes),
        *notes(outcomes),
    ]
