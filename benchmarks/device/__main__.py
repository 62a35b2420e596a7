"""Time JAX, PyTorch and CuPy arrays on the accelerator, or on the CPU without one, beside the peers on the CPU."""

from dataclasses import replace
from functools import partial

from ..harness import command, report, workers
from ..harness.formats import bullets, table, verdict
from ..harness.jobs import Outcome
from ..harness.verdicts import Faster
from .cases import SPEEDUPS_ON_A_GPU, catalogue, shapes
from .libraries import INTERFACES, device_of, host_calls


def _with_targets(outcome: Outcome, accelerated: tuple[str, ...]) -> Outcome:
    if outcome.job.name not in SPEEDUPS_ON_A_GPU:
        return outcome
    target = Faster(SPEEDUPS_ON_A_GPU[outcome.job.name], on=accelerated)
    return replace(outcome, job=replace(outcome.job, targets=[target]))


def _report(groups: dict[str, list[Outcome]], *, quick: bool) -> list[str]:
    found = {interface.name: workers.in_worker(device_of, interface.library) for interface in INTERFACES}
    devices = {name: device for name, device in found.items() if device}
    accelerated = tuple(name for name, device in devices.items() if device.accelerated)
    calls = {name: workers.in_worker(host_calls, *fit) for name, fit in shapes(quick).items()}
    return [
        bullets(f"{name}: on {device.name}." for name, device in devices.items()),
        "Data are on the device before the clock starts, and memory is the host's."
        if accelerated
        else "No accelerator was found. These figures say nothing of a GPU, and its targets are not judged.",
        *report.against_targets(
            {name: [_with_targets(one, accelerated) for one in group] for name, group in groups.items()}
        ),
        "## Round trips inside a fit on JAX arrays",
        table(
            ["Job", "Calls to the host in the program", "Target: none"],
            [[f"`{name}`", str(count), verdict(count == 0)] for name, count in calls.items()],
        ),
    ]


if __name__ == "__main__":
    options = command.parse_jobs(__doc__, catalogue, threads="all")
    workers.configure(options.threads, accelerator=True)
    command.benchmark("Device", catalogue, options, partial(_report, quick=options.quick))
