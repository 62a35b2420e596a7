"""Geomin beside GPArotation, from the same number of starts."""

from .. import problems
from ..harness.jobs import Job


def jobs(quick: bool) -> list[Job]:
    targets = problems.faster(12, 25)
    return [
        problems.rotation("geomin-small", "geomin", 25, 5, 30, targets=targets),
        problems.rotation("geomin-medium", "geomin", 100, 10, 30, targets=targets),
        problems.rotation("geomin-large", "geomin", *((300, 15) if quick else (2000, 30)), 30),
    ]
