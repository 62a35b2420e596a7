"""Geomin beside GPArotation, from the same number of starts."""

from .. import problems
from ..harness.jobs import Job
from ..harness.verdicts import Faster


def jobs(quick: bool) -> list[Job]:
    targets = [Faster(10, on="NumPy"), Faster(20, on="JAX")]
    return [
        problems.rotation("geomin-small", "geomin", 25, 5, 30, targets=targets),
        problems.rotation("geomin-medium", "geomin", 100, 10, 30, targets=targets),
        problems.rotation("geomin-large", "geomin", *((300, 15) if quick else (2000, 30)), 30),
    ]
