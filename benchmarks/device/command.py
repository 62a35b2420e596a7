"""Check the answers of JAX, PyTorch and CuPy arrays on the accelerator, then time them beside the peers on the CPU."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jaxmv as mv

from ..harness import command, report, workers
from ..harness.formats import bullets, table, verdict
from ..harness.jobs import Outcome
from ..harness.verdicts import Faster
from . import answers, counting
from .cases import SPEEDUPS_ON_A_GPU, catalogue, many_small
from .libraries import INTERFACES, device_of

_BY_NAME = {interface.name: interface for interface in INTERFACES}
_CHECKS_AT_ONCE = 8  # They mostly compile, on the host. Each holds about half a gigabyte of the device.


def _error(interface: str, check: str) -> float:
    return answers.error_of(check, _BY_NAME[interface].convert)


def _product_errors(interface: str) -> tuple[float, float]:
    return answers.product_errors(_BY_NAME[interface].convert)


def _round_trips(interface: str, quick: bool) -> int:
    x = _BY_NAME[interface].convert(*many_small(quick))
    if _BY_NAME[interface].library == "jax":
        return counting.jax_waits(lambda x: mv.efa(x, 3), x)
    return counting.torch_work(lambda: mv.efa(x, 3)).waits


def _answers(names: list[str]) -> tuple[list[str], bool]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _CHECKS_AT_ONCE)) as pool:
        running = {
            check: [pool.submit(workers.in_worker, _error, name, check) for name in names] for check in answers.CHECKS
        }
    rows, passed = [], []
    for check, futures in running.items():
        errors = [future.result() for future in futures]
        passed.append(all(error <= answers.LIMIT for error in errors))
        rows.append([check, *(f"{error:.0e}" for error in errors), f"{answers.LIMIT:.0e}: {verdict(passed[-1])}"])
    products = [workers.in_worker(_product_errors, name) for name in names]
    passed.append(all(found <= answers.TF32_LIMIT < control for found, control in products))
    cells = (f"{found:.0e} ({control:.0e})" for found, control in products)
    rows.append(["products (TF32's, which must fail)", *cells, f"{answers.TF32_LIMIT:.0e}: {verdict(passed[-1])}"])
    header = ["Check", *(name.removesuffix(", jitted") for name in names), "Limit"]
    return ["## Errors against NumPy in float64", table(header, rows)], all(passed)


def _with_targets(outcome: Outcome, accelerated: tuple[str, ...]) -> Outcome:
    target = Faster(SPEEDUPS_ON_A_GPU[outcome.job.name], on=accelerated)
    return replace(outcome, job=replace(outcome.job, targets=[target]))


def main() -> None:
    flags = {"--cpu": "use the CPU for a library that has no accelerator"}
    options = command.parse_jobs(__doc__, catalogue, threads="all", flags=flags)
    workers.configure(options.threads, accelerator=True)
    found = {interface.name: workers.in_worker(device_of, interface.library) for interface in INTERFACES}
    devices = {name: device for name, device in found.items() if device and (device.accelerated or options.cpu)}
    if not devices:
        sys.exit("No library has an accelerator. To run on the CPU, pass --cpu.")
    sections = [bullets(f"{name}: {f'on {devices[name].name}' if name in devices else 'left out'}." for name in found)]

    checked, right = _answers(list(devices))
    if not right:
        command.publish("Device", [*sections, *checked], options)
        sys.exit("An answer is wrong, so nothing was timed.")
    print(*checked, sep="\n\n", file=sys.stderr)  # The times take minutes more.

    counted = [name for name in devices if _BY_NAME[name].library != "cupy"]
    trips = [[name, str(workers.in_worker(_round_trips, name, options.quick))] for name in counted]
    sections += [*checked, "## Round trips in `many-small`", table(["Library", "Waits for the device"], trips)]

    def timings(groups: dict[str, list[Outcome]]) -> list[str]:
        used = tuple(name.removesuffix(", jitted") for name, device in devices.items() if device.accelerated)
        used += tuple(f"{name}, jitted" for name in used)
        judged = {name: [_with_targets(one, used) for one in group] for name, group in groups.items()}
        note = "Data are on the device before the clock starts, and memory is the host's."
        return [*sections, note, *report.against_targets(judged)]

    command.benchmark("Device", catalogue, options, timings)
