"""The studies in their groups, and their tables."""

import sys

import numpy as np

from ..harness.formats import NONE, table, table_row, verdict
from ..harness.workers import WorkerError, in_worker
from . import classical, intervals, resampling
from .studies import Rate, Study

_TITLES = {
    "intervals": "Coverage of 95% intervals",
    "classical": "Rejections of a true null at the 5% level",
    "resampling": "Rejections of a true null at the 5% level, by resampling",
}
_HEADER = ("Study", "Design", "Of", "Rate", "Each parameter", "No answer", "Target")


def catalogue() -> dict[str, dict[str, Study]]:
    modules = zip(_TITLES, (intervals, classical, resampling), strict=True)
    return {group: {study.name: study for study in module.studies()} for group, module in modules}


def _run(group: str, name: str, replications: int) -> list[Rate]:
    return catalogue()[group][name].run(replications)


def _cells(rate: Rate) -> list[str]:
    events, (low, high) = rate.events.reshape(len(rate.events), -1), rate.band
    overall, each, unanswered = np.nanmean(events), np.nanmean(events, axis=0), np.isnan(events).mean()
    return [
        rate.label,
        f"{overall:.1%}",
        f"{each.min():.1%} to {each.max():.1%}" if len(each) > 1 else NONE,
        f"{unanswered:.2%}" if unanswered else NONE,
        f"{low:.0%} to {high:.0%}: {verdict(low <= overall <= high)}",
    ]


def _rows(group: str, study: Study, replications: int) -> list[list[str]]:
    try:
        results = [_cells(rate) for rate in in_worker(_run, group, study.name, replications)]
    except WorkerError as error:
        results = [[f"**failed**: {error}", *[NONE] * 4]]
    rows = [[*(["", ""] if i else [f"`{study.name}`", study.design]), *cells] for i, cells in enumerate(results)]
    print(*map(table_row, rows), sep="\n", file=sys.stderr)  # As progress, and so that a run cut short loses nothing.
    return rows


def sections(chosen: list[str], replications: int) -> list[str]:
    found = [
        f"Each study has {replications:,} replications, so a single rate has a standard error of "
        f"{100 * np.sqrt(0.05 * 0.95 / replications):.1f} points. A field's coverage is the mean over its parameters. "
        "Replications with no answer, such as the error of a uniqueness on its floor, are counted and left out."
    ]
    for group, studies in catalogue().items():
        if rows := [row for name in chosen if name in studies for row in _rows(group, studies[name], replications)]:
            found += [f"## {_TITLES[group]}", table(_HEADER, rows)]
    return found
