"""A job is one problem, the contenders that solve it, and the targets that jaxmv should meet."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .clock import Timing
from .formats import seconds
from .workers import WorkerError, in_worker

Data = tuple[np.ndarray, ...]

OURS, PEER, FLOOR = "jaxmv", "peer", "floor"


class NotInstalledError(Exception):
    """A contender cannot run here. The message names what it lacks."""


def require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise NotInstalledError(module)


@dataclass(frozen=True)
class Contender:
    """One way to do a job.

    Attributes:
        run: From the data and a budget of seconds, the timing and the answer that the job's objective reads.
        role: ``OURS``, ``PEER``, or ``FLOOR`` for the bare products that any solution needs.
        share: The part of the job's fits or resamples that it does. Its times are divided by that.
        tolerance: How far its objective may be above the best, relative to max(1, |best|).
    """

    name: str
    run: Callable[[Data, float], tuple[Timing, Any]]
    role: str = PEER
    share: float = 1.0
    tolerance: float = 1e-6


@dataclass(frozen=True)
class Job:
    """One problem.

    Attributes:
        data: Makes the same arrays in every worker.
        objective: Of an answer and the data. Lower is better; a batch has a value for each member.
        targets: From ``verdicts``.
        baseline: The name of the job whose cost this one's is compared with.
    """

    name: str
    title: str
    data: Callable[[], Data]
    contenders: Sequence[Contender]
    objective: Callable[..., Any] | None = None
    targets: Sequence[Any] = ()
    baseline: str | None = None


Catalogue = Callable[[bool], dict[str, list[Job]]]  # From whether the run is quick, to the jobs of each group.


class Result(NamedTuple):
    contender: Contender
    timing: Timing
    objective: np.ndarray | None


@dataclass(frozen=True)
class Outcome:
    """The results of one job, with notes on the contenders that gave none."""

    job: Job
    results: list[Result]
    skipped: list[str]
    failed: list[str]
    baseline: "Outcome | None"

    def of_role(self, role: str) -> list[Result]:
        return [result for result in self.results if result.contender.role == role]

    def named(self, name: str) -> Result | None:
        return next((result for result in self.results if result.contender.name == name), None)


def by_name(groups: dict[str, list[Job]]) -> dict[str, Job]:
    return {job.name: job for jobs in groups.values() for job in jobs}


def _attempt(catalogue: Catalogue, quick: bool, name: str, index: int) -> tuple[Timing, Any] | NotInstalledError:
    """Jobs hold closures, which cannot be sent, so the worker looks its own up."""
    job = by_name(catalogue(quick))[name]
    contender, data = job.contenders[index], job.data()
    try:
        timing, answer = contender.run(data, 0.05 if quick else 0.3)
    except NotInstalledError as error:
        return error
    timing = timing._replace(first=timing.first / contender.share, warm=timing.warm / contender.share)
    if job.objective is None or answer is None:
        return timing, None
    return timing, np.atleast_1d(job.objective(answer, *data))


def run_job(catalogue: Catalogue, quick: bool, job: Job, baseline: Outcome | None) -> Outcome:
    print(f"{job.name}: {job.title}", file=sys.stderr, flush=True)
    outcome = Outcome(job, [], [], [], baseline)
    for index, contender in enumerate(job.contenders):
        try:
            reply = in_worker(_attempt, catalogue, quick, job.name, index)
        except WorkerError as error:
            outcome.failed.append(f"`{job.name}`, {contender.name}, failed: {error}")
            continue
        if isinstance(reply, NotInstalledError):
            outcome.skipped.append(f"Skipped {contender.name}: {reply} is not installed.")
        else:
            outcome.results.append(Result(contender, *reply))
            print(f"  {contender.name}: {seconds(reply[0].first)}, then {seconds(reply[0].warm)}", file=sys.stderr)
    return outcome
