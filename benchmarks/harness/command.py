"""The command line that every benchmark shares."""

import argparse
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from .jobs import Catalogue, Outcome, by_name, run_job
from .machine import describe


def parse(
    description: str, names: dict[str, Collection[str]], *, threads: str = "1", flags: dict[str, str] | None = None
) -> argparse.Namespace:
    """``names`` lists the members of each group. In the result, ``chosen`` holds the members that were asked for."""
    listing = "\n".join(f"  {group}: {' '.join(members)}" for group, members in names.items())
    parser = argparse.ArgumentParser(
        description=description, epilog=f"names:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="groups, or members of them; by default, all")
    parser.add_argument("--threads", choices=["1", "all"], default=threads, help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that everything works")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the Markdown here")
    for flag, meaning in (flags or {}).items():
        parser.add_argument(flag, action="store_true", help=meaning)
    options = parser.parse_args()
    if unknown := set(options.names).difference(names, *names.values()):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from\n{listing}")
    options.chosen = [
        member
        for group, members in names.items()
        for member in members
        if not options.names or {group, member} & set(options.names)
    ]
    return options


def parse_jobs(description: str, catalogue: Catalogue, **options: Any) -> argparse.Namespace:
    names = {group: [job.name for job in jobs] for group, jobs in catalogue(False).items()}
    return parse(description, names, **options)


def run_jobs(catalogue: Catalogue, options: argparse.Namespace) -> dict[str, list[Outcome]]:
    """The outcomes in each group of the chosen jobs, and of their baselines."""
    groups = catalogue(options.quick)
    jobs, done = by_name(groups), {}

    def outcome(name: str) -> Outcome:
        if name not in done:
            job = jobs[name]
            done[name] = run_job(catalogue, options.quick, job, outcome(job.baseline) if job.baseline else None)
        return done[name]

    for name in options.chosen:
        outcome(name)
    found = {group: [done[job.name] for job in members if job.name in done] for group, members in groups.items()}
    return {group: outcomes for group, outcomes in found.items() if outcomes}


def publish(title: str, sections: list[str], options: argparse.Namespace, *, peers: bool = True) -> None:
    warning = ["This was a quick, scaled-down run. The targets are set for the full one."] if options.quick else []
    text = "\n\n".join([f"# {title}", describe(peers=peers), *warning, *sections])
    print(text)
    if options.output:
        options.output.write_text(text + "\n", encoding="utf-8")


def benchmark(
    title: str,
    catalogue: Catalogue,
    options: argparse.Namespace,
    report: Callable[[dict[str, list[Outcome]]], list[str]],
) -> None:
    """Run, print, and exit with status 1 if a contender failed. A missed target is a finding, not a failure."""
    groups = run_jobs(catalogue, options)
    publish(title, report(groups), options)
    sys.exit(any(outcome.failed for outcomes in groups.values() for outcome in outcomes))
